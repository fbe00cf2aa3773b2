"""The rule for subgroups, against scipy and statsmodels, and by its error rates."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from statsmodels.stats.multitest import multipletests

from segrely.metrics.statistics import subgroups as rule
from segrely.metrics.summaries.subgroups import as_fields, contrast


def cell_of(own, others):
    values, is_own = np.concatenate([own, others]), np.arange(len(own) + len(others)) < len(own)
    return contrast(values[None], np.arange(values.size), is_own, ~is_own)


def judged(own, others, metric="dice", lacks=""):
    found = rule.judged(as_fields([[cell_of(own, others)]]), metric, lacks)
    return {name: each.item() for name, each in found.items()}


def with_moments(n, mean, sd):
    return mean + sd * stats.zscore(np.arange(n), ddof=1)


def test_where_the_bounds_play_no_part_it_is_welchs_test_or_students():
    wide, narrow = with_moments(45, 0.4998, 0.001), with_moments(90, 0.5001, 0.0005)
    welch, found = stats.ttest_ind(wide, narrow, equal_var=False), judged(wide, narrow)
    assert [found["low"], found["high"]] == pytest.approx([*welch.confidence_interval()], rel=1e-4)
    assert found["p"] == pytest.approx(welch.pvalue / 2 / 0.8, rel=1e-4)
    assert judged(narrow, wide)["p"] == pytest.approx(welch.pvalue / 2 / 0.2, rel=1e-4)
    assert judged(wide, narrow, "ece")["p"] == pytest.approx(welch.pvalue / 2 / 0.2, rel=1e-4)
    small = with_moments(12, 0.4995, 0.001)
    student = stats.ttest_ind(small, narrow, alternative="less")
    assert judged(small, narrow)["p"] == pytest.approx(student.pvalue / 0.8, rel=1e-2)


def test_against_a_known_mean_the_interval_is_wilsons():
    own = np.array([0.05, 0.1, 0.4, 0.55, 0.75, 0.85, 0.9, 0.94, 0.95, 0.97])
    mean, factor = own.mean(), stats.t.ppf(0.975, 9)
    size = mean * (1 - mean) / stats.sem(own) ** 2

    def excess(true):
        return abs(true - mean) - factor * np.sqrt(true * (1 - true) / size)

    ends = [optimize.brentq(excess, *span) - 0.8 for span in ((0, mean), (mean, 1))]
    found = judged(own, with_moments(50_000, 0.8, 0.01))
    assert [found["low"], found["high"]] == pytest.approx(ends, abs=1e-3)


def test_a_small_levels_p_is_that_of_permutations_of_skewed_scores():
    random = np.random.RandomState(0)
    others, own = random.beta(3, 0.8, 600), with_moments(12, 0.62, 0.25)
    everyone = np.concatenate([own, others])
    share = (random.choice(everyone, (200_000, 12)).mean(axis=1) <= own.mean()).mean()
    assert judged(own, others)["p"] * 0.8 == pytest.approx(share, rel=0.3)
    assert stats.ttest_ind(own, others, alternative="less").pvalue < share / 2


def test_a_small_level_in_which_a_third_fail_is_named_and_one_with_a_single_failure_is_not():
    others = np.random.RandomState(0).beta(8, 1.5, 500)
    failing = np.repeat([0.1, 0.87], [5, 9])
    assert stats.ttest_ind(failing, others, equal_var=False).pvalue * 10 > 0.05
    assert judged(failing, others)["p"] * 50 < 0.04
    assert judged(failing, others)["answer"] == "yes"
    lone = np.repeat([0.0, 0.84], [1, 4])
    assert stats.ttest_ind(lone, others).pvalue < 0.01
    assert judged(lone, others)["answer"] == "unclear"


def test_sites_combine_as_in_a_regression_with_a_term_for_each():
    random, sizes = np.random.RandomState(0), [(12, 40), (30, 25), (50, 11)]
    sites = [
        [random.normal(0.5 + 0.1 * site + 0.02 * side, 0.03, n) for side, n in enumerate(own)]
        for site, own in enumerate(sizes)
    ]
    rows = [(s, 1 - side, x) for s, own in enumerate(sites) for side in (0, 1) for x in own[side]]
    table = pd.DataFrame(rows, columns=["site", "level", "dice"])
    found = rule.within_sites(as_fields([[cell_of(*own)] for own in sites] + [[{}]]))
    common = smf.ols("dice ~ level + C(site)", table).fit().params["level"]
    apart = smf.ols("dice ~ 0 + C(site) + level:C(site)", table).fit(cov_type="HC2")
    weights = stats.hmean(sizes, axis=1)
    combined = apart.t_test([0, 0, 0, *weights / weights.sum()])
    assert found["difference"].item() == pytest.approx(common)
    assert found["se"].item() == pytest.approx(combined.sd.item())
    assert (found["sites"].item(), found["n"].item(), found["others"].item()) == (3, 92, 76)


def test_a_patient_with_cases_on_both_sides_is_one_unit():
    random = np.random.RandomState(0)
    first = random.normal(0.5, 0.01, 45)
    second = first + random.normal(0.0002, 0.001, 45)
    is_first = np.arange(90) < 45
    cell = contrast(np.append(first, second)[None], np.arange(90) % 45, is_first, ~is_first)
    found = rule.judged(as_fields([[cell]]), "dice")
    ends = stats.ttest_rel(first, second).confidence_interval()
    assert [found["low"].item(), found["high"].item()] == pytest.approx([*ends], rel=1e-3)


def test_repeat_scans_add_no_certainty():
    values, is_own = np.random.RandomState(0).beta(6, 1, 30), np.arange(30) < 12
    once = contrast(values[None], np.arange(30), is_own, ~is_own)
    thrice = (each.repeat(3) for each in (np.arange(30), is_own, ~is_own))
    assert contrast(values.repeat(3)[None], *thrice) == pytest.approx(once | {"n": 36})


def test_all_levels_are_one_family_of_holms():
    others = with_moments(100, 0.8, 0.05)
    cells = [cell_of(with_moments(50, mean, 0.05), others) for mean in (0.77, 0.78, 0.79, 0.83)]
    found = rule.judged(as_fields([[*cells, cell_of(others[:4], others)]]), "dice")
    expected = multipletests(found["p"][:4], method="holm")[1] / 0.8
    assert found["p_holm"][:4] == pytest.approx(expected)
    assert found["reason"][4] == "too_few_patients"


@pytest.mark.parametrize(
    ("loss", "sd", "answers"),
    [
        (0.05, 0.01, ("yes", "yes")),
        (0.005, 0.002, ("slightly", "unclear")),
        (0, 0.002, ("none_seen", "unclear")),
        (0, 0, ("none_seen", "unclear")),
        (0.02, 0.1, ("unclear", "unclear")),
    ],
)
def test_the_answers_are_those_of_the_verdicts_and_missing_masks_get_no_favourable_one(
    loss, sd, answers
):
    sides = with_moments(20, 0.8 - loss, sd), with_moments(20, 0.8, sd)
    assert tuple(judged(*sides, lacks=each)["answer"] for each in ("", "missing_masks")) == answers


SCORES = st.lists(st.floats(0, 1, width=16), min_size=5, max_size=20)


@given(SCORES, SCORES)
def test_two_levels_mirror_each_other_whatever_their_scores(first, second):
    found, other = judged(first, second), judged(second, first)
    assert -1 <= found["low"] <= found["difference"] <= found["high"] <= 1
    assert (found["low"], found["high"]) == pytest.approx((-other["high"], -other["low"]), abs=1e-6)
    assert 0 <= found["p"] <= found["p_holm"] <= 1


def at_once(values, is_own):
    """What `contrast` gives, for many cohorts along the first axes."""

    def moments(cases):
        n = cases.sum(axis=-1)
        mean, squares = (np.einsum("...p,...lp->...l", values**k, cases) / n for k in (1, 2))
        return n, mean, np.sqrt((squares - mean**2).clip(min=0) / (n - 1))

    with np.errstate(divide="ignore", invalid="ignore"):
        (n, mean, se), (others, rest, others_se) = moments(is_own), moments(~is_own)
    found = {"patients": n, "mean": mean, "se": se, "others": others, "others_se": others_se}
    return found | {"difference": mean - rest, "both": 0 * n}


@pytest.mark.parametrize(
    ("sites", "patients"),
    [(1, 60), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((1, 200), (4, 80)))],
)
@pytest.mark.parametrize("shape", [(60, 15), (6, 1), (1.5, 0.3)], ids=["even", "skewed", "wide"])
def test_at_most_one_run_in_twenty_names_a_level_that_does_not_differ(shape, sites, patients):
    random, size, named = np.random.RandomState(0), (sites, 2000, patients), False
    shares = (0.15, 0.25, 0.6), (0.5, 0.5)
    columns = [(random.choice(len(own), size, p=own), len(own)) for own in shares]
    is_own = np.stack([own == level for own, count in columns for level in range(count)], axis=2)
    for metric in rule.SHARES:
        values = random.beta(*shape[:: -rule.WORSE[metric]], size)
        named |= (rule.judged(at_once(values, is_own), metric)["p_holm"] <= 0.05).any(axis=-1)
    assert 0.005 < named.mean() <= 0.05


def with_other_regions(random, count, loss=0.0):
    """The level mostly has the hard region, and the others mostly lack it."""
    is_own = np.arange(count) < count / 3
    values = random.normal([[0.9], [0.85], [0.5]], 0.03, (3, count)) + random.normal(0, 0.03, count)
    values[2, random.rand(count) < np.where(is_own, 0.1, 0.8)] = np.nan
    values -= loss * is_own
    return values, is_own, contrast(values, np.arange(count), is_own, ~is_own)


def test_regions_combine_as_in_a_regression_with_a_term_for_each():
    values, is_own, cell = with_other_regions(np.random.RandomState(0), 60, 0.04)
    regions, cases = np.indices(values.shape).reshape(2, -1)
    table = pd.DataFrame({"dice": values.ravel(), "region": regions, "own": 1 * is_own[cases]})
    fit = smf.ols("dice ~ own + C(region)", table).fit()
    assert cell["difference"] == pytest.approx(fit.params["own"])
    assert cell["mean"] == pytest.approx(np.nanmean(values[:, is_own]))


@pytest.mark.parametrize("loss", [0, 0.04])
def test_the_interval_holds_where_a_level_has_the_hard_regions(loss):
    random = np.random.RandomState(0)
    cells = [with_other_regions(random, 45, loss)[2] for _ in range(400)]
    found = rule.judged(as_fields([cells]), "dice")
    assert 0.93 < np.mean((found["low"] < -loss) & (-loss < found["high"])) < 0.995


def test_sides_that_share_no_region_are_not_compared():
    is_own = np.arange(20) < 10
    values = np.where([is_own, ~is_own], np.random.RandomState(0).rand(2, 20), np.nan)
    assert "difference" not in contrast(values, np.arange(20), is_own, ~is_own)
