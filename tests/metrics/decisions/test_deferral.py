"""Deferral against plain computations on small inputs, with many ties."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from segrely.core.image.boxes import Crop
from segrely.core.task.brats import BRATS
from segrely.metrics.decisions import deferral_statistics
from segrely.metrics.decisions.deferral import deferral_tables, patient_folds
from segrely.metrics.decisions.deferral_statistics import deferral_statistics_of
from segrely.metrics.decisions.strata import Strata, chow_statistics, sensitivity_statistics
from segrely.metrics.disclosure.results_document import tree_of
from segrely.metrics.scores.reliability import RelevantVoxels, reliability
from segrely.metrics.summaries.cohort import with_winners
from segrely.schemas.results.sections import RESULT_SECTIONS
from segrely.schemas.study import BUDGETS
from tests.helpers import blobs, region_of

SHAPE = (26, 19, 11)
FULL = np.ones((3, 3, 3))
seeds = st.integers(0, 10_000)


def make_case(seed):
    """The reference, and counts of probability and SD on a few levels."""
    random = np.random.RandomState(seed)
    reference = blobs(seed, SHAPE, 0.02)
    predicted = (reference & blobs(seed + 1, SHAPE, 0.6)) | blobs(seed + 2, SHAPE, 0.008)
    doubt = random.randint(0, 5, SHAPE) * 6000 + 5000 * (predicted != reference)
    probability = np.where(predicted, 65535 - doubt, doubt).astype(np.uint16)
    return reference, probability, (random.randint(0, 4, SHAPE) * 4096).astype(np.uint16)


def relevant_of(reference, probability, deviation):
    return RelevantVoxels(
        region_of(reference), Crop(probability), {"disagreement": Crop(deviation)}
    )


def tables_of(cases, folds=None, second=None):
    def evidence(case):
        relevant = relevant_of(*case)
        found = deferral_statistics_of(relevant, BUDGETS, full=True) | chow_statistics(relevant)
        strata = Strata(Crop(case[0]), None if second is None else Crop(second), None)
        return found | strata.statistics(relevant, BUDGETS)

    found = [(str(n), {("ensemble", "WT"): evidence(case)}) for n, case in enumerate(cases)]
    return deferral_tables(lambda _: found, ["clean"], BUDGETS, folds)


def plainly(reference, probability, deviation, threshold=0.5):
    p = probability / 65535
    doubt = np.minimum(probability, 65535 - probability) / 65535
    predicted = p >= threshold
    near = ndimage.binary_dilation(predicted, iterations=2)
    domains = {
        "prediction": near,
        "relevant": near | ndimage.binary_dilation(reference, iterations=2),
    }
    signals = {"uncertainty": doubt, "disagreement": (deviation / 65535) ** 2}
    return reference != predicted, domains, signals


def deferred_shares(scores, costs, budget):
    """Each unit's share that is deferred, walking down the distinct scores."""
    shares, left = np.zeros(len(scores)), budget * costs.sum()
    for score in sorted(set(scores), reverse=True):
        tied = scores == score
        shares[tied] = np.clip(left / costs[tied].sum(), 0, 1)
        left -= costs[tied].sum()
    return shares


def units_of(unit, domain):
    if unit == "voxel":
        return np.arange(domain.sum())
    if unit == "patch":
        return np.ravel_multi_index(tuple(np.argwhere(domain).T // 8), (9, 9, 9))
    return ndimage.label(domain, FULL)[0][domain] if unit == "component" else np.zeros(domain.sum())


def brute_force(cases, signal, policy, unit, domain, budget):
    """Capture and ERR, with one budget for these cases."""
    parts, errors, voxels = [], 0, 0
    for case in cases:
        wrong, domains, signals = plainly(*case)
        inside = domains[domain]
        score = signals[signal] * (
            2 * signals["uncertainty"] if policy == "confidence_aware" else 1
        )
        numbers = np.unique(units_of(unit, inside), return_inverse=True)[1]
        sizes = np.bincount(numbers)
        parts.append(
            [
                np.bincount(numbers, score[inside]) / sizes,
                np.bincount(numbers, wrong[inside]),
                sizes,
            ]
        )
        errors, voxels = errors + wrong.sum(), voxels + domains["relevant"].sum()
    scores, held, sizes = np.hstack(parts)
    costs = np.ones(len(sizes)) if unit == "case" else sizes
    scores = {"random": 0 * scores, "oracle": held / costs}.get(policy, scores)
    shares = deferred_shares(scores, costs, budget)
    left = (errors - shares @ held) / (voxels - shares @ sizes)
    return shares @ held / errors, 1 - left / (errors / voxels)


@pytest.mark.parametrize("seed", [0, 50])
def test_every_policy_unit_domain_and_scope_equals_brute_force(seed):
    cases = [make_case(seed + 3 * number) for number in range(3)]
    table = tables_of(cases)["deferral"]
    assert set(table["unit"]) == {"voxel", "patch", "component", "case"}
    for row in table[table["budget"].isin([0.05, 0.5])].itertuples():
        groups = [cases] if row.scope == "site" else [[case] for case in cases]
        choice = row.signal, row.policy, row.unit, row.domain, row.budget
        expected = np.mean([brute_force(group, *choice) for group in groups], axis=0)
        assert [row.capture, row.err] == pytest.approx(expected, abs=1e-9), row


@settings(max_examples=8)
@given(seeds)
def test_the_oracle_bounds_all_random_gets_its_share_and_capture_never_falls(seed):
    cases = [make_case(seed + 3 * number) for number in range(3)]
    table = tables_of(cases, {"0": 0, "1": 1, "2": 2})["deferral"]
    assert set(table["policy"]) == {"raw", "confidence_aware", "learned", "random", "oracle"}
    for (_, _, domain, scope), rows in table.groupby(["signal", "unit", "domain", "scope"]):
        curves = rows.pivot(index="budget", columns="policy", values="capture").astype(float)
        assert curves.le(curves["oracle"] + 1e-12, axis=0).all(axis=None)
        assert (curves.diff().iloc[1:] >= -1e-12).all(axis=None)
        inside, errors = np.transpose(
            [(w[d[domain]].sum(), w.sum()) for w, d, _ in (plainly(*c) for c in cases)]
        )
        reach = inside.sum() / errors.sum() if scope == "site" else np.mean(inside / errors)
        assert curves["random"].tolist() == pytest.approx(np.multiply(BUDGETS, reach))


def test_one_patients_curves_do_not_leave_among_cases_without_the_region():
    nothing = np.zeros(SHAPE, np.uint16)
    table = tables_of([make_case(0), *[(nothing > 0, nothing, nothing)] * 5])["deferral"]
    assert table["patients"].max() == 6
    section = RESULT_SECTIONS["deferral_headline"]
    assert {cell["n"] for _, cell in section.cells(tree_of(table, section, 5, task=BRATS))} == {
        None
    }


def captured(signal, domain, sought, budget=0.2):
    shares = deferred_shares(signal[domain], np.ones(domain.sum()), budget)
    return shares @ sought[domain] / sought.sum()


def test_strata_a_second_rater_and_chows_rule_equal_brute_force():
    reference, *_ = case = make_case(1)
    second = np.roll(reference, 1, axis=0)
    tables, (wrong, domains, signals) = tables_of([case], second=second), plainly(*case)
    thin = reference & ~ndimage.binary_opening(reference)
    edge = ndimage.binary_dilation(reference, iterations=2) & ~ndimage.binary_erosion(
        reference, iterations=2
    )
    masks = {
        "thin": thin,
        "boundary": edge & ~thin,
        "rest": ~edge,
        "raters_differ": second != reference,
    }
    shares = tables["error_shares"].set_index("stratum")["share"].to_dict()
    assert shares == pytest.approx({name: mask[wrong].mean() for name, mask in masks.items()})
    assert len(tables["strata"]) == 4 * 2 * len(BUDGETS)
    for row in tables["strata"].itertuples():
        sought = wrong & masks[row.stratum]
        assert row.capture == pytest.approx(
            captured(signals[row.signal], domains["relevant"], sought, row.budget)
        )
    p = case[1] / 65535
    for row in tables["chow"].itertuples():
        deferred = np.where(p >= 0.5, 1 - p, p * int(row.miss_cost)) > row.review_cost
        deferred &= domains[row.domain]
        assert [row.deferred, row.capture] == pytest.approx(
            [deferred[domains[row.domain]].mean(), deferred[wrong].mean()]
        )


def test_each_variation_of_the_protocol_equals_brute_force():
    reference, probability, deviation = case = make_case(2)
    evidence = sensitivity_statistics(
        relevant_of(*case),
        region_of(reference),
        Crop(probability),
        {"disagreement": Crop(deviation)},
    )
    found = {key[3:]: value.item() for key, value in evidence.items() if key[2] == "disagreement"}

    def capture(reference=reference, threshold=0.5, weights=1):
        wrong, domains, signals = plainly(reference, probability, deviation, threshold)
        return captured(signals["disagreement"], domains["relevant"], wrong * weights)

    expected = {("threshold", str(level)): capture(threshold=level) for level in (0.3, 0.5, 0.7)}
    redrawn = {
        "eroded": ndimage.binary_erosion,
        "dilated": ndimage.binary_dilation,
        "as_drawn": np.copy,
    }
    expected |= {
        ("reference", name): capture(change(reference)) for name, change in redrawn.items()
    }
    targets = {"all": 1, "missed": reference, "false": ~reference}
    expected |= {("target", name): capture(weights=mask) for name, mask in targets.items()}
    expected |= {
        ("miss_cost", str(cost)): capture(weights=np.where(reference, cost, 1)) for cost in (1, 3)
    }
    for width in (1, 2, 3):
        outer, inner = (
            change(reference, iterations=width)
            for change in (ndimage.binary_dilation, ndimage.binary_erosion)
        )
        expected["boundary_width", str(width)] = capture(weights=outer & ~inner)
    errors = plainly(*case)[0].sum()
    expected |= {("fix_rate", str(q)): errors * (1 - q * capture()) for q in (1.0, 0.9, 0.75)}
    assert found == pytest.approx(expected)


def test_the_table_says_when_the_winner_changes():
    values = {("measure", "capture"): (0.6, 0.5), ("measure", "auroc"): (0.8, 0.9)}
    values |= {("fix_rate", "1.0"): (10, 20), ("fix_rate", "0.9"): (15, 15)}
    rows = [
        {"condition": "clean", "region": "WT", "predictor": "ensemble", "signal": signal}
        | {"factor": factor, "setting": setting, "value": value}
        for (factor, setting), pair in values.items()
        for signal, value in zip(("uncertainty", "disagreement"), pair, strict=True)
    ]
    winners = with_winners(pd.DataFrame(rows)).query("winner")
    assert set(winners[["setting", "signal", "changed"]].itertuples(index=False, name=None)) == {
        *(("capture", "uncertainty", False), ("auroc", "disagreement", True)),
        *(
            ("1.0", "uncertainty", False),
            ("0.9", "uncertainty", False),
            ("0.9", "disagreement", False),
        ),
    }


def test_the_fit_is_scikit_learns():
    random = np.random.RandomState(0)
    features = deferral_statistics.features_of_bins(random.randint(32**2, size=400), 32)
    wrong = random.uniform(size=400) < features[0] * features[1]
    weights = deferral_statistics.fit_weights(
        deferral_statistics.training_table(features, np.ones(400), wrong)
    )
    peer = LogisticRegression(fit_intercept=False, tol=1e-10).fit(
        deferral_statistics.design_of(features).T, wrong
    )
    np.testing.assert_allclose(weights, peer.coef_[0], atol=1e-4)


def test_the_learned_policy_never_sees_the_labels_of_the_patient_that_it_scores(monkeypatch):
    def weights_by_patient(cases):
        seen, calls = defaultdict(list), []
        with monkeypatch.context() as patch:
            patch.setattr(
                deferral_statistics,
                "error_logits",
                lambda w, features: calls.append(w) or features[0],
            )
            tables_of(cases, {"0": 0, "1": 1, "2": 2})
        for number, weights in enumerate(calls):
            seen[number * len(cases) // len(calls)].append(weights)
        return seen

    cases = [make_case(3 * number) for number in range(3)]
    before = weights_by_patient(cases)
    after = weights_by_patient([(blobs(99, SHAPE, 0.1), *cases[0][1:]), *cases[1:]])
    np.testing.assert_array_equal(after[0], before[0])
    assert not np.allclose(after[1], before[1])
    assert patient_folds({"b": [2], "z": [1], "a": [3]}) == {"z": 0, "b": 1, "a": 2}


def test_the_learned_policy_finds_a_signal_that_points_the_wrong_way():
    cases = []
    for number in range(3):
        reference, probability, _ = make_case(3 * number)
        is_right = reference == (probability > 32767)
        cases.append((reference, probability, (100 + 9000 * is_right).astype(np.uint16)))
    table = tables_of(cases, {"0": 0, "1": 1, "2": 2})["deferral"]
    rows = table.query(
        "signal == 'disagreement' and unit == 'voxel' and scope == 'case' and budget == 0.2"
    )
    capture = rows[rows["domain"] == "relevant"].set_index("policy")["capture"]
    assert (capture["raw"], capture["learned"]) == (0, pytest.approx(capture["oracle"]))


@given(seeds)
def test_label_free_signals_do_not_change_with_the_reference(seed):
    reference, probability, deviation = make_case(seed)
    one, other = (
        reliability(mask, probability, deviation).scores
        for mask in (reference, blobs(seed + 9, SHAPE))
    )
    for signal in ("uncertainty", "disagreement"):
        assert one[f"{signal}_near_prediction"] == other[f"{signal}_near_prediction"]
    assert one["uncertainty"] != other["uncertainty"]
