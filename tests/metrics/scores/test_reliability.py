import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from segrely.metrics.scores.reliability import (
    aurc,
    auroc,
    bin_totals,
    calibration_error,
    levels_of,
    reliability,
)
from segrely.metrics.scores.reliability import stored_uncertainty as uncertainty
from tests.helpers import blobs

VECTORS = json.loads((Path(__file__).parents[2] / "golden/expected.json").read_text())[
    "reliability"
]


@pytest.mark.parametrize("name", VECTORS)
def test_golden_vectors(name):
    vector = VECTORS[name]
    probability = np.array(vector["p"])
    doubt, wrong = uncertainty(probability), (probability >= 0.5) != np.array(vector["reference"])
    levels = levels_of(doubt, wrong)
    scores = calibration_error(bin_totals(levels)), auroc(levels), aurc(levels)
    expected = [float(vector[key]) for key in ("ece", "auroc", "aurc")]
    assert scores == pytest.approx(expected, abs=1e-6, nan_ok=True)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=6))
def test_aurc_is_the_mean_over_all_orders_of_ties(voxels):
    areas = []
    for order in itertools.permutations(voxels):
        errors = [wrong for _, wrong in sorted(order, key=lambda voxel: voxel[0])]
        areas.append(np.mean(np.cumsum(errors) / np.arange(1, len(errors) + 1)))
    signal, wrong = map(np.array, zip(*voxels, strict=True))
    assert aurc(levels_of(signal, wrong)) == pytest.approx(np.mean(areas))


@given(st.integers(0, 10_000))
def test_maps_are_scored_on_the_relevant_mask(seed):
    random = np.random.RandomState(seed)
    reference, predicted = blobs(seed, share=0.03), blobs(seed + 1, share=0.02)
    doubt = random.uniform(0.001, 0.49, reference.shape)
    deviation = random.uniform(0, 0.5, reference.shape).round(1)
    probability = np.where(predicted, 1 - doubt, doubt)
    scores = reliability(reference, probability, deviation).scores

    relevant = ndimage.binary_dilation(reference | predicted, iterations=2)
    near = ndimage.binary_dilation(predicted, iterations=2)
    wrong, confidence = (reference != predicted)[relevant], 1 - doubt[relevant]
    bins = np.digitize(confidence, np.linspace(0, 1, 16))
    gaps = [(bins == b).mean() * abs((confidence - ~wrong)[bins == b].mean()) for b in set(bins)]
    expected = {
        "relevant_voxels": relevant.sum(),
        "ece": sum(gaps),
        "brier": brier_score_loss(reference[relevant], probability[relevant]),
        "log_loss": log_loss(reference[relevant], probability[relevant]),
        "auroc": roc_auc_score(wrong, doubt[relevant]),
        "auroc_disagreement": roc_auc_score(wrong, deviation[relevant]),
        "uncertainty": doubt[relevant].mean(),
        "disagreement": (deviation[relevant] ** 2).mean(),
        "uncertainty_near_prediction": doubt[near].mean(),
        "disagreement_near_prediction": (deviation[near] ** 2).mean(),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-9)


def test_stored_counts_tie_p_with_one_minus_p():
    counts = np.arange(65536).astype(np.uint16)
    np.testing.assert_array_equal(uncertainty(counts), uncertainty(counts[::-1]))


@pytest.mark.parametrize(("count", "relevant"), [(32767, 0), (32768, 8)])
def test_a_stored_half_is_tumour_and_an_empty_mask_is_undefined(count, relevant):
    scores = reliability(np.zeros((2, 2, 2), bool), np.full((2, 2, 2), count, np.uint16)).scores
    assert scores["relevant_voxels"] == relevant
    assert np.isnan([scores["ece"], scores["aurc"], scores["uncertainty"]]).all() == (not relevant)


@pytest.mark.parametrize("value", [np.nan, -0.1, 1.1])
def test_what_is_not_a_probability_is_refused(value):
    with pytest.raises(ValueError, match="outside 0 to 1"):
        reliability(np.ones((2, 2, 2), bool), np.full((2, 2, 2), value))


def test_entropy_and_mutual_information_against_scipy_and_scikit_learn():
    random = np.random.RandomState(0)
    probability, root = random.uniform(size=(2, 6, 5, 4))
    reference = random.uniform(size=probability.shape) < probability
    scores = reliability(reference, probability, None, root).scores
    assert scores["relevant_voxels"] == probability.size
    entropy = stats.bernoulli(probability).entropy().mean() / np.log(2)
    wrong = reference != (probability >= 0.5)
    assert scores["entropy"] == pytest.approx(entropy)
    assert scores["mutual_information"] == pytest.approx(np.mean(root**2))
    auroc = roc_auc_score(wrong.ravel(), root.ravel())
    assert scores["auroc_mutual_information"] == pytest.approx(auroc)


def test_a_sample_of_voxels_is_seeded_close_to_all_and_leaves_label_free_signals_whole():
    random = np.random.RandomState(0)
    probability = random.uniform(size=(40, 40, 30))
    reference = random.uniform(size=probability.shape) < probability**2
    whole, sampled, again, other = (
        reliability(reference, probability, voxels=voxels, seed=seed)
        for voxels, seed in ((None, 0), (20_000, 0), (20_000, 0), (20_000, 1))
    )
    assert sampled.bin_totals[0].sum() == 20_000
    assert whole.scores["auroc"] != sampled.scores["auroc"] != other.scores["auroc"]
    assert sampled.scores == again.scores == pytest.approx(whole.scores, abs=0.015)
    label_free = "uncertainty_near_prediction"
    assert sampled.scores[label_free] == whole.scores[label_free]
