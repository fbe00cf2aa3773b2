"""Breaking points and blind ranges: their numbers, their error rates, and their edge cases."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from statsmodels.stats.multitest import multipletests

from segrely.metrics.pooling.limits import limits_of
from segrely.metrics.statistics import verdicts as rule
from segrely.schemas.conditions import CLEAN, parse_condition

SIMULATION = runpy.run_path(str(Path(__file__).parents[3] / "scripts/simulate_breaking.py"))
moments = SIMULATION["moments"]
LEVELS = (0.5, 1, 2, 4, 8)
FALLS = (0, 0.02, 0.1, 0.3, 0.5)
NAN = np.nan


def site(falls=FALLS, rises=(0,) * 5, patients=20, sd=0.01, spread=0.02, seed=0):
    """Each patient's changes, and signals after and before, with exactly those means."""
    noise = np.random.RandomState(seed).standard_normal((2, len(falls), patients))
    noise -= noise.mean(axis=-1, keepdims=True)
    after = 0.1 * (1 + np.array(rises)[:, None] + spread * noise[1])
    return sd * noise[0] - np.array(falls)[:, None], after, np.full_like(after, 0.1)


def limits(*sites, kind="blur", levels=LEVELS, missing=False, alter=None):
    """Uncertainty's rows of `limits.csv`, by site."""
    change, after, before = map(np.array, zip(*sites, strict=True))
    effects = {rule.FELL: moments(change)} | {q: moments(after, before) for q in rule.NOTICED}
    effects = {q: {k: v.copy() for k, v in own.items()} for q, own in effects.items()}
    if alter:
        alter(effects)
    baselines = dict.fromkeys(effects, moments(before[:, 0]))
    figures = rule.SiteMoments(effects, baselines, np.full(len(sites), missing))
    own = rule.site_verdicts(figures)
    results = [SimpleNamespace(site=str(n), model="m") for n in range(len(sites))]
    conditions = [CLEAN, *(parse_condition(f"{kind}-{level}") for level in levels)]
    overall, _ = rule.federation_verdicts(figures, own)
    table = limits_of(conditions, results, figures, own, overall).table
    return table[table["signal"] == "uncertainty"].set_index("site")


def assert_row(row, **expected):
    for name, value in expected.items():
        same = value if isinstance(value, str) else pytest.approx(value, nan_ok=True, rel=1e-5)
        assert row[name] == same, name


def test_the_point_and_its_ends_are_where_scipys_t_intervals_cross_the_break():
    own = site(sd=0.03)
    ends = np.array(stats.ttest_1samp(-own[0], 0, axis=1).confidence_interval())

    def crossing(falls, scale):
        return optimize.brentq(lambda x: np.interp(scale(x), scale(LEVELS), falls) - 0.05, 0.5, 8)

    assert_row(
        limits(own).loc["0"],
        break_level=1 + 0.03 / 0.08,
        break_low=crossing(ends[1], np.log),
        break_high=crossing(ends[0], lambda x: np.power(x, 8.0)),
        holds_to=1,
        broken_at=2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_blind_levels_are_those_of_scipys_tests_with_holms_correction(seed):
    change, after, before = own = site((0, 0.06, 0.07, 0.1, 0.2), (0.03,) * 5, 20, 0.03, 0.12, seed)
    broken = stats.ttest_1samp(change, -0.05, axis=1, alternative="less").pvalue
    quiet = stats.ttest_1samp(after - 1.1 * before, 0, axis=1, alternative="less").pvalue
    fell = stats.ttest_1samp(change, 0, axis=1, alternative="less").pvalue
    is_blind = multipletests(broken, 0.025, "holm")[0]
    for p in (broken, fell):
        is_tested = p <= 0.25
        is_blind &= is_tested
        is_blind[is_tested] &= multipletests(np.maximum(p, quiet)[is_tested], 0.025, "holm")[0]
    first = np.append(np.array(LEVELS)[is_blind], NAN)[0]
    assert_row(limits(own).loc["0"], blind_levels=is_blind.sum(), blind_from=first)


@pytest.mark.parametrize(
    ("falls", "breaks", "found", "low", "high"),
    [
        ((0, 0, 0, 0.01, 0.02), "none_seen", "not_reached", 8, NAN),
        ((0.2, 0.3, 0.4, 0.5, 0.6), "yes", "at_first_level", NAN, 0.5),
        ((0.051,) * 5, "unclear", "at_first_level", NAN, NAN),
        ((0.049,) * 5, "unclear", "not_reached", NAN, NAN),
    ],
)
def test_nothing_is_said_beyond_the_tested_levels(falls, breaks, found, low, high):
    row = limits(site(falls)).loc["0"]
    assert_row(row, breaks=breaks, break_found=found, break_level=NAN)
    assert_row(row, break_low=low, break_high=high)


def test_a_model_that_breaks_and_recovers_has_broken():
    assert_row(limits(site((0, 0.1, 0, 0, 0))).loc["0"], break_level=0.75, break_high=1)


def test_a_ladder_that_descends_has_its_ends_in_the_order_of_numbers():
    row = limits(site(), kind="jpeg", levels=(80, 50, 25, 10, 5)).loc["0"]
    assert_row(row, break_level=100 / (2 + 2 * 0.375), holds_to=50, broken_at=25)
    assert 25 < row["break_low"] < row["break_level"] < row["break_high"] < 50
    row = limits(site(), kind="gamma", levels=(0.8, 0.5, 0.25, 0.2, 0.1)).loc["0"]
    assert_row(row, ladder="gamma_down", break_level=0.5 * 0.5**0.375)


@pytest.mark.parametrize(
    ("rises", "blind", "blind_from", "blind_to", "notices", "stops"),
    [
        ((0, 0, 0, 0.05, 0.3), "yes", 2, 4, 8, NAN),
        ((0, 0.2, 0.3, 0.4, 0.5), "none_seen", NAN, NAN, 1, NAN),
        ((0, 0, 0.3, 0.3, -0.2), "yes", 8, 8, 2, 8),
        ((0, 0, 0.099, 0.3, 0.3), "unclear", NAN, NAN, 4, NAN),
    ],
)
def test_signals_along_a_ladder(rises, blind, blind_from, blind_to, notices, stops):
    row = limits(site(rises=rises)).loc["0"]
    assert_row(row, blind=blind, blind_from=blind_from, blind_to=blind_to)
    assert_row(row, notices_at=notices, stops_noticing_at=stops)


def test_a_warning_that_a_small_site_shows_late_makes_no_blind_range():
    small, large = (site(rises=(0, 0, 0.2, 0.2, 2), patients=n, spread=0.4) for n in (10, 200))
    assert_row(limits(small).loc["0"], notices_at=8, blind="unclear", broken_at=2)
    assert_row(limits(large).loc["0"], notices_at=2, blind="none_seen")


def test_a_level_is_blind_only_where_the_verdicts_find_a_silent_failure():
    def with_p(p):
        own = site((0.02, 0.02, 0.02, 0.02, 0.3), (0.1,) * 5, spread=0.1)
        own[1][4] += stats.t.ppf(p, 19) * stats.sem(own[1][4])
        return limits(own).loc["0", "blind"]

    # One level may be blind, but five may be silent.
    assert (with_p(0.004), with_p(0.006)) == ("yes", "unclear")


def test_missing_masks_leave_only_how_late_it_breaks_at_most():
    table = limits(site(rises=(0, 1, 1, 1, 1)), missing=True)
    for name in ("0", "all"):
        assert_row(table.loc[name], break_found="unknown", break_low=NAN, holds_to=NAN, broken_at=2)
        assert_row(table.loc[name], notices_at=NAN, blind="unclear", reason="missing_masks")
        assert 1 < table.loc[name, "break_high"] < 2


def test_no_line_is_drawn_across_a_withheld_level():
    def withhold(effects):
        for values in effects[rule.FELL].values():
            values[:, 1] = NAN

    row = limits(site(), alter=withhold).loc["0"]
    assert_row(row, break_found="unknown", break_low=0.5, break_high=2)


def test_vanished_masks_are_no_warning():
    def vanish(effects):
        signal = effects[rule.NOTICED[0]]
        signal["vanished"] = np.array([[0, 0, 0, 0, 20.0]])
        signal["n"][:, 4] = signal["patients"][:, 4] = 0

    row = limits(site(rises=(0, 1, 1, 1, 1)), alter=vanish).loc["0"]
    assert_row(row, notices_at=1, blind="unclear", reason="empty_masks")


def test_sound_sites_hide_no_frail_one():
    sound = [site((0,) * 5, (0.5,) * 5, seed=n) for n in range(1, 20)]
    table = limits(site(), *sound)
    assert_row(table.loc["all"], break_found="not_reached", breaks="yes", broken_at=2, holds_to=1)
    assert_row(table.loc["all"], blind="yes", blind_from=2, blind_to=8)
    for column in ("named_frail", "named_blind"):
        assert table.index[table[column].fillna(False)].tolist() == ["0"]


def test_a_site_that_only_seems_broken_keeps_the_federation_from_holding():
    sound = [site((0,) * 5, seed=n) for n in range(1, 20)]
    assert limits(site((0, 0, 0, 0, 0.051)), *sound).loc["all", "breaks"] == "unclear"


@settings(max_examples=15)
@given(
    st.lists(st.floats(-0.02, 0.12), min_size=5, max_size=5),
    st.lists(st.floats(-0.1, 0.3), min_size=5, max_size=5),
    st.sampled_from([4, 8, 30]),
)
def test_the_interval_holds_the_estimate_and_one_site_pools_to_itself(falls, rises, patients):
    table = limits(site(falls, rises, patients, sd=0.02, spread=0.1))
    row = table.loc["0"]
    known = [0.5, *row[["break_low", "break_level", "break_high"]].dropna(), 8]
    assert known == sorted(known)
    own, pooled = (table.loc[name, :"reason"] for name in ("0", "all"))
    pd.testing.assert_series_equal(own, pooled, check_names=False)


def test_error_rates():
    for curve in ("As the eighth power", "It peaks at 0.1, and recovers"):
        assert SIMULATION["coverage"](200, 1, 30, SIMULATION["CURVES"][curve]) >= 0.94
    nulls = list(SIMULATION["NEVER_BLIND"].values())
    assert max(SIMULATION["blind_share"](300, 1, 10, *null) for null in nulls) <= 0.05
    assert SIMULATION["naive_share"](100, 1, 10, *nulls[0]) > 0.5
    assert SIMULATION["blind_share"](100, 1, 30, *SIMULATION["TRULY_BLIND"]) > 0.9
