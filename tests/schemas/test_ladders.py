"""Ladders of levels, and the preset that climbs them."""

import numpy as np
import pytest

from segrely.app.benchmark.kit import is_storable
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.schemas.conditions import parse_condition
from segrely.schemas.ladders import climbs, ladders_of
from segrely.schemas.study import PRESETS, load_study, preset_for

GAMMAS = ["gamma_down", "gamma_up"]


def task(channels):
    return task_of({"channels": channels, "labels": {"organ": 1}}, "test")


@pytest.mark.parametrize(
    ("own", "names"),
    [
        (BRATS, ["noise", "bias", "blur", *GAMMAS]),
        (task(["CT"]), ["noise", "blur"]),
        (task(["PET"]), ["noise", "blur"]),
        (task("rgb"), ["noise", "blur", *GAMMAS, "light", "jpeg"]),
    ],
)
def test_limits_alone_climbs_and_fits_a_cubes_parameters(own, names):
    study = preset_for("limits", own)
    ladders = ladders_of(study.conditions)
    assert [ladder.name for ladder in ladders] == names
    assert sum(len(ladder.rungs) for ladder in ladders) == len(study.conditions) - 1
    for ladder in ladders:
        doses = ladder.dose(ladder.levels)
        assert 1.49 < min(doses[1:] / doses[:-1]) <= max(doses[1:] / doses[:-1]) < 2.34
        np.testing.assert_allclose(ladder.level(doses), ladder.levels)
    assert [name for name in PRESETS if climbs(preset_for(name, own).conditions)] == ["limits"]
    assert is_storable(study.as_document())


def test_a_ladder_holds_first_draws_that_alter_a_scan():
    names = ["gamma-2", "gamma-1", "gamma-0.5", "gamma-0.7", "bias-0.3", "bias-0.3-draw2", "clean"]
    names += ["missing-t1c", "missing-t2f", "jpeg-10", "jpeg-60"]
    found = {each.name: each.levels.tolist() for each in ladders_of(map(parse_condition, names))}
    assert found == {"gamma_down": [0.7, 0.5], "jpeg": [60, 10]}


def test_a_lone_network_climbs_with_augmentation(tmp_path):
    (path := tmp_path / "study.yaml").write_text("preset: limits\npredictors: [tta-4]\n")
    assert load_study(path).conditions == PRESETS["limits"].conditions
