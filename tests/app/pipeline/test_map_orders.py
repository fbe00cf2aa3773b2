"""The order of axes in nnU-Net's probabilities, and the order of very sure log-odds."""

import itertools
import json
import pickle

import nibabel as nib
import numpy as np
import pytest
from scipy import special, stats

from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid
from segrely.core.image.probability_codes import as_fractions
from segrely.core.task.brats import BRATS
from segrely.core.task.schemes import BRATS2023
from segrely.metrics.scores.reliability import reliability
from segrely.schemas.predictions.folder import PredictionFolder
from segrely.schemas.predictions.map_files import read_map
from segrely.schemas.predictors import SINGLE
from tests.helpers import reorient, save

LABELS = {"labels": {"background": 0, "necrosis": 1, "edema": 2, "enhancing": 3}}
CLASSES = special.softmax(np.random.RandomState(0).normal(0, 3, (4, 6, 6, 7)), axis=0)
ORIENTATIONS = [
    "".join(codes)
    for axes in itertools.permutations(("LR", "PA", "SI"))
    for codes in itertools.product(*axes)
]


def write_output(folder, codes, *, is_ras, classes=CLASSES):
    """`classes` are in LPS order."""
    reorient(save(folder / "a.nii.gz", classes.argmax(axis=0).astype(np.uint8)), codes)
    lps, wanted = map(nib.orientations.axcodes2ornt, ("LPS", "RAS" if is_ras else codes))
    turn = nib.orientations.ornt_transform(lps, wanted)
    heads = [nib.orientations.apply_orientation(each, turn).T for each in classes]
    np.savez(folder / "a.npz", probabilities=np.float32(heads))


def enhancing(folder):
    grid = read_grid(mask := folder / "a.nii.gz").reoriented("LPS")
    found = PredictionFolder(folder, [SINGLE], BRATS2023, BRATS).read("a", grid, mask)
    return found[SINGLE].maps.probabilities["ET"].values


@pytest.mark.parametrize("is_ras", [False, True])
@pytest.mark.parametrize("source", ["plans.json", "dataset.json", "a.pkl"])
def test_probabilities_are_turned_as_their_reader_is_declared(tmp_path, source, is_ras):
    reader = "SimpleITKIOWithReorient" if is_ras else "SimpleITKIO"
    properties = {"sitk_stuff": {"original_orientation": "LPS"} if is_ras else {}}
    content = {
        "plans.json": json.dumps({"image_reader_writer": reader}).encode(),
        "dataset.json": json.dumps({**LABELS, "overwrite_image_reader_writer": reader}).encode(),
        "a.pkl": pickle.dumps(properties),
    }
    (tmp_path / source).write_bytes(content[source])
    for codes in ORIENTATIONS:
        write_output(tmp_path, codes, is_ras=is_ras)
        assert np.allclose(enhancing(tmp_path), CLASSES[3])


@pytest.mark.parametrize("codes", ["LPS", "RAI", "ARS", "SPL"])
def test_an_order_that_nothing_declares_must_be_borne_out_by_the_mask(tmp_path, codes):
    write_output(tmp_path, codes, is_ras=False)
    assert np.allclose(enhancing(tmp_path), CLASSES[3])
    nothing_found = np.concatenate([CLASSES[:1] + 9, CLASSES[1:]]) / 10
    for classes in (CLASSES, nothing_found):
        write_output(tmp_path, codes, is_ras=True, classes=classes)
        with pytest.raises(InputError, match=r"reorienting readers(?s:.*)plans\.json"):
            enhancing(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 15), ("f4", 1e3), ("f4", 1e30), ("f8", 1e200), ("i2", 300)]
)
def test_log_odds_of_any_size_rank_the_errors(tmp_path, dtype, scale):
    random = np.random.RandomState(0)
    log_odds = (random.normal(0, scale, (12, 12, 12))).astype(dtype)
    if dtype != "i2":
        log_odds[0, 0, :4] = np.inf, -np.inf, 0.5, -3
    sureness = np.abs(log_odds.astype(float))
    wrong = random.rand(*log_odds.shape) < 0.5 * np.exp(-sureness / scale)
    path = save(tmp_path / "a-logodds.nii.gz", log_odds)
    values = as_fractions(read_map(path, read_grid(path), path).values)
    assert np.abs(values - special.expit(log_odds.astype(float))).max() < 1e-9
    pairs = stats.mannwhitneyu(sureness[~wrong], sureness[wrong]).statistic
    scores = reliability((log_odds >= 0) != wrong, values).scores
    assert scores["relevant_voxels"] == wrong.size
    assert scores["auroc"] == pytest.approx(pairs / wrong.sum() / (~wrong).sum(), abs=1e-12)


def test_log_odds_within_32_are_read_in_steps(tmp_path):
    path = save(tmp_path / "a-logodds.nii.gz", np.float32([[[-np.inf, -32, -1, 0.5, 31]]]))
    stored = read_map(path, read_grid(path), path).values
    assert stored.ravel().tolist() == [-32768, -32768, -1024, 512, 31 * 1024]
