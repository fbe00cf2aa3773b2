"""Models of other tasks, against nnU-Net's own predictor."""

import numpy as np
import pytest
import torch

from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Volume
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.model.nnunet.members import load_members
from segrely.model.passes.heads import Heads
from segrely.prep.phantoms import write_task_phantoms
from tests.helpers import DEMO_ENSEMBLE, reorient, rewrite
from tests.model.stock import our_prediction, random_model, stock_in_float32, stock_prediction

pytestmark = pytest.mark.slow

ORGANS = {"labels": {"background": 0, **{f"organ {n}": n for n in range(1, 13)}}}
KIDNEY = {
    "labels": {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumour": 2},
    "regions_class_order": [1, 3, 2],
}
SEEN = {"percentile_00_5": -80, "percentile_99_5": 700, "mean": 150, "std": 210}


@pytest.mark.parametrize(
    ("dataset", "channels", "codes"), [(ORGANS, "CT", "RAS"), (KIDNEY, "PET CT", "AIL")]
)
def test_ct_agrees_with_stock_in_the_files_own_orientation(tmp_path, dataset, channels, codes):
    names = channels.split()
    task = task_of({"channels": names, **dataset}, "test")
    write_task_phantoms(tmp_path / "raw", task, 1, seed=0)
    scans = sorted(tmp_path.glob("raw/*/*_000?.nii.gz"))
    # nnU-Net crops a border of zeros, though in CT they are water.
    rewrite(
        scans[-1], lambda scan: scan * (np.arange(len(scan)) > 2)[:, None, None].astype(scan.dtype)
    )
    for path in scans:
        reorient(path, codes)
    model = random_model(
        tmp_path / "model",
        dataset,
        channels=channels,
        inputs=len(names),
        plans={"foreground_intensity_properties_per_channel": {"0": SEEN, "1": SEEN}},
        normalization_schemes=[
            "CTNormalization" if n == "CT" else "ZScoreNormalization" for n in names
        ],
        use_mask_for_norm=[False] * len(names),
        spacing=[3, 3, 3],
    )
    ours = our_prediction([model], tmp_path / "raw", task=task).predictions["single"]
    with stock_in_float32():
        mask, heads = stock_prediction(model, scans)
    stored = read_grid(scans[0])
    mask, *heads = (Volume(each, stored).reoriented("LPS").stored for each in (mask, *heads))
    by_stock = our_prediction([model], tmp_path / "raw", task=task, stock=True).predictions[
        "single"
    ]
    assert np.mean(by_stock.labels != mask) < 0.03  # Its float16 underflows in the corners.
    found = as_fractions(np.stack(list(ours.probabilities.values())))
    np.testing.assert_allclose(found, heads[-len(found) :], atol=1e-4)
    assert len(np.unique(mask)) > 2
    assert np.mean(ours.labels != mask) < 1e-4


def test_the_outside_of_a_sure_region_keeps_its_digits_among_many_heads():
    task = task_of({"channels": ["CT"], **ORGANS, "regions": {"a": 1, "b": 2, "c": [2, 3, 4]}}, "t")
    logits = torch.randn(13, 1, 1, 500, generator=torch.Generator().manual_seed(0)) * 8
    logits[1, ..., 0] = logits[5, ..., 0] = 40
    heads, exact = Heads(False, tuple(range(13)), task), logits.double().softmax(dim=0)
    found = heads.outside(heads.sides(logits))
    for outside, labels in zip(found, task.region_labels.values(), strict=True):
        expected = exact[[head for head in range(13) if head not in labels]].sum(dim=0)
        np.testing.assert_allclose(outside, expected, rtol=1e-4, atol=2e-7 * (len(labels) > 1))


def test_a_model_of_another_task_is_refused_with_both_shown(tmp_path):
    task = task_of({"channels": ["CT"], "labels": {"left": 1, "right": 2}}, "test")
    swapped = random_model(
        tmp_path, {"labels": {"background": 0, "right": 1, "left": 2}}, channels="CT", inputs=1
    )
    with pytest.raises(InputError, match=r"(?s)dataset.json: .*right=1, left=2.*left=1, right=2"):
        load_members([swapped], task=task)
    with pytest.raises(InputError, match=r"(?s)right=1.*BraTS, has .*FLAIR"):
        load_members([swapped], task=BRATS)
    with pytest.raises(InputError, match=r"(?s)t1n.*left=1"):
        load_members([DEMO_ENSEMBLE], task=task)
