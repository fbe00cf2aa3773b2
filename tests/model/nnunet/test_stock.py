"""Models that only nnU-Net's own predictor can run."""

import json

import numpy as np
import pytest

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.prep.intake.search import find_cases
from segrely.schemas.predictors import PredictorSettings
from tests.model.stock import (
    FLAT,
    REGIONS,
    our_prediction,
    random_model,
    region_maps,
    softmax_regions,
    stock_in_float32,
    stock_prediction,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def case(cohort):
    return find_cases(cohort / "Phantom-00001", BRATS, references="unread").complete_cases()[0]


def assert_equals_stock(output, mask, heads):
    (ours,) = output.predictions.values()
    np.testing.assert_allclose(region_maps(ours.probabilities), softmax_regions(heads), atol=2e-5)
    assert np.count_nonzero(ours.labels != mask) <= 0.002 * np.count_nonzero(mask)


def test_a_2d_model_runs_with_the_warning(case, tmp_path, caplog, capsys):
    model = random_model(tmp_path, network=FLAT, patch_size=[48, 40], spacing=[4, 4])
    output = our_prediction([model], case.scans[0].parent, stock=True)
    assert "unpickles" in caplog.text
    assert capsys.readouterr().out == ""
    assert_equals_stock(output, *stock_prediction(model, case.scans))
    with pytest.raises(InputError, match="--stock: it cannot run tta"):
        our_prediction([model], case.scans[0].parent, PredictorSettings(("tta",)), stock=True)


def test_a_cascade_runs_its_first_stage_and_is_one_member(case, tmp_path):
    first = random_model(tmp_path / "all/t__p__low", spacing=[8] * 3, next_stage="child")
    second = random_model(tmp_path / "all/t__p__child", seed=1, inputs=7, previous_stage="low")
    plans = json.loads((second / "plans.json").read_text())
    plans["configurations"]["low"] = {"inherits_from": "parent", "spacing": [8] * 3}
    (second / "plans.json").write_text(json.dumps(plans))
    rough = stock_prediction(first, case.scans)[0].T[None].astype(np.int8)
    output = our_prediction([tmp_path / "all"], case.scans[0].parent, stock=True)
    assert_equals_stock(output, *stock_prediction(second, case.scans, previous=rough))
    first.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="first stage of the cascade"):
        our_prediction([second], case.scans[0].parent, stock=True)


def test_both_ways_agree_on_channels_orientation_region_heads_and_mirroring(case, tmp_path):
    options = {
        "channels": "t1c t1 t2f t2",
        "plans": {"image_reader_writer": "NibabelIOWithReorient"},
    }
    models = [
        random_model(tmp_path / str(n), REGIONS, seed=n, mirror=(1,), **options) for n in range(2)
    ]
    ours = our_prediction(models, case.scans[0].parent, mirroring=True).predictions["ensemble"]
    with stock_in_float32():
        output = our_prediction(models, case.scans[0].parent, mirroring=True, stock=True)
    for maps in ("probabilities", "disagreement_sd"):
        found, expected = (getattr(p, maps) for p in (output.predictions["ensemble"], ours))
        np.testing.assert_allclose(region_maps(found), region_maps(expected), atol=1e-4)
