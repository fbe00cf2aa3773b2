"""The guard against training cases, on a trained folder whose weights are a few bytes."""

import json
import shutil

import pytest

from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.training_cases import ALLOWED, OUT_OF_FOLD, members_of, plan_batches
from segrely.core.cases.scans import checksum_of, read_scans
from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.core.task.brats import BRATS
from segrely.schemas.cohort.training import (
    SPLITS_FILE,
    SplitCase,
    Splits,
    TrainedWeights,
    TrainingSettings,
)
from segrely.schemas.documents import write_record
from segrely.schemas.parameters import RunOptions
from tests.helpers import open_cohort
from tests.tiny import write_case, write_cohort


@pytest.fixture
def cases(tmp_path):
    return open_cohort(write_cohort(tmp_path / "raw"))


@pytest.fixture
def trained(tmp_path, cases, monkeypatch):
    root, members = tmp_path / "trained", []
    for fold in range(2):
        path = root / f"folds/fold_{fold}/checkpoint_final.pth"
        path.parent.mkdir(parents=True)
        path.write_text(str(fold))
        members.append(TrainedWeights(fold, 1, sha256_of(path)))
    seen = tuple(
        SplitCase(case.info.case, case.info.patient, checksum_of(read_scans(case.files)), 0, n % 2)
        for n, case in enumerate(cases)
    )
    (root / "local").mkdir()
    settings = TrainingSettings("tiny", "softmax", 0.0, 1, 1, 2, 1, 1)
    write_record(root / SPLITS_FILE, Splits(settings, seen, tuple(members)))
    (root / "model_card.json").write_text(json.dumps({}))
    monkeypatch.setattr(
        "segrely.schemas.cohort.training.default_checkpoints",
        lambda top: sorted(top.rglob("*.pth")),
    )
    return root


def planned(cases, path, choice=None):
    model = ModelOptions((path,), RunOptions(), task=BRATS)
    return plan_batches(cases, model, members_of(model, choice), choice, 1)


def test_the_splits_in_a_zip_still_guard(cases, trained, tmp_path):
    shutil.make_archive(tmp_path / "model", "zip", tmp_path, "trained")
    with pytest.raises(InputError, match="trained on 3 of the 3 cases"):
        planned(cases, tmp_path / "model.zip")
    assert planned(cases, tmp_path / "model.zip", ALLOWED)[0].seen_in_training == dict.fromkeys(
        ["P0", "P1", "P2"], True
    )
    with pytest.raises(InputError, match="Unpack it"):
        planned(cases, tmp_path / "model.zip", OUT_OF_FOLD)


def test_a_card_without_splits_tells_nothing(cases, trained):
    shutil.rmtree(trained / "local")
    assert {*planned(cases, trained)[0].seen_in_training.values()} == {None}


def test_a_case_is_known_by_its_name_or_its_voxels(cases, trained, tmp_path):
    write_case(tmp_path / "other", "P0-{}.nii", 3)
    write_case(tmp_path / "other", "Renamed-{}.nii", 1)
    batches = planned(open_cohort(tmp_path / "other"), trained, OUT_OF_FOLD)
    assert {c.info.case: c.info.fold for b in batches for c in b.cases} == {
        "P0": "0",
        "Renamed": "1",
    }


def test_a_new_visit_of_a_training_patient_is_marked(cases, trained, tmp_path):
    write_case(tmp_path / "other", "Later-{}.nii", 4)
    write_case(tmp_path / "other", "New-{}.nii", 5)
    (tmp_path / "other/cohort.csv").write_text("case,patient\nLater,P1\nNew,P9\n")
    (batch,) = planned(open_cohort(tmp_path / "other"), trained, ALLOWED)
    assert batch.seen_in_training == {"Later": True, "New": False}
