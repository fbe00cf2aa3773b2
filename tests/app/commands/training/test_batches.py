"""The guard against training cases, on a trained folder whose weights are a few bytes."""

import json
import shutil

import pytest

from segrely.app.pipeline.batches import ALLOWED, OUT_OF_FOLD, members_of, plan_batches
from segrely.app.pipeline.options import ModelOptions
from segrely.core.cases.scans import checksum_of, read_scans
from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.schemas.documents import write_record
from segrely.schemas.model_card import TrainingSettings
from segrely.schemas.parameters import RunOptions
from segrely.schemas.splits import SPLITS_FILE, SplitCase, Splits, TrainedWeights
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
        "segrely.model.nnunet.folders.default_checkpoints", lambda top: sorted(top.rglob("*.pth"))
    )
    return root


def planned(cases, path, choice=None):
    model = ModelOptions((path,), RunOptions())
    return plan_batches(cases, model, members_of(model, choice), choice, 1)


def test_the_splits_in_a_zip_still_guard(cases, trained, tmp_path):
    shutil.make_archive(tmp_path / "model", "zip", tmp_path, "trained")
    with pytest.raises(InputError, match="trained on 3 of the 3 cases"):
        planned(cases, tmp_path / "model.zip")
    assert planned(cases, tmp_path / "model.zip", ALLOWED)[0].seen_in_training == {"P0", "P1", "P2"}
    with pytest.raises(InputError, match="Unpack it"):
        planned(cases, tmp_path / "model.zip", OUT_OF_FOLD)


def test_a_card_without_splits_gets_a_warning(cases, trained, caplog):
    shutil.rmtree(trained / "local")
    assert len(planned(cases, trained)) == 1
    assert "training cases cannot be recognised" in caplog.text


def test_other_voxels_and_absent_cases_get_a_warning(cases, trained, tmp_path, caplog):
    planned(cases, trained, OUT_OF_FOLD)
    assert "WARNING" not in caplog.text
    write_case(tmp_path / "other", "P0-{}.nii", 3)
    write_case(tmp_path / "other", "Renamed-{}.nii", 1)
    planned(open_cohort(tmp_path / "other"), trained, OUT_OF_FOLD)
    assert "another patient: P0\n" in caplog.text
    assert "are absent: P2\n" in caplog.text
