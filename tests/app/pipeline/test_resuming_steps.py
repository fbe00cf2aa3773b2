"""`prepare` and `predict` after an interruption. scripts/check-faults does it with real kills."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from segrely import app
from segrely.app.pipeline.predict import predict_folder
from segrely.core.errors import InputError
from segrely.core.runtime.outputs import locked
from segrely.core.task.brats import BRATS
from segrely.prep.intake.cohort import RawCase
from segrely.schemas import prepared
from segrely.schemas.predictions.folder import PredictionFolder
from tests.helpers import file_bytes, load, rewrite, save
from tests.tiny import AFFINE, CountingModel, arrays, write_cohort


class Killed(BaseException):
    pass


@pytest.fixture
def raw(tmp_path):
    return write_cohort(tmp_path / "raw", 2)


@pytest.fixture
def loaded(monkeypatch):
    names, load_case = [], RawCase.load
    monkeypatch.setattr(
        RawCase, "load", lambda case: names.append(case.info.case) or load_case(case)
    )
    return names


def stopped_at(moment, run):
    """Whether `run` was stopped. From its change number `moment` on, the disk stays as it is."""
    changes = 0

    def counted(change):
        def attempt(*arguments, **options):
            nonlocal changes
            if (changes := changes + 1) > moment:
                raise Killed
            return change(*arguments, **options)

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        # Deleting a file that is not there changes nothing, and would be most of the moments.
        unlink = counted(os.unlink)
        patch.setattr(Path, "unlink", lambda path, **_: path.exists() and unlink(path))
        for name in ("replace", "rmdir"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            run()
        except Killed:
            return True
    return False


def prepare(raw, out, study="clean"):
    return app.prepare(raw, out=out, study=study, workers=1)


def predict(raw, out, model=None, **options):
    model = model or CountingModel()
    predict_folder(raw, out, model, workers=1, **options, task=BRATS)
    return model.asked


def contents(folder):
    """Maps are compared by value, since their compression varies, and with it their receipts."""
    return {
        name: load(folder / name).tobytes() if name.endswith(".gz") else content
        for name, content in file_bytes(folder).items()
        if ".receipts" not in name
    }


@pytest.mark.parametrize("over_another_study", [False, True])
def test_prepare_ends_with_the_same_bytes_wherever_it_stopped(raw, tmp_path, over_another_study):
    expected = file_bytes(prepare(raw, tmp_path / "whole"))
    earlier = prepare(raw, tmp_path / "earlier", "quick")
    for moment in range(0, 100, 5 if over_another_study else 2):
        out = tmp_path / str(moment)
        if over_another_study:
            shutil.copytree(earlier, out)
        if not stopped_at(moment, lambda out=out: prepare(raw, out)):
            break
        # Once all else is written, the journals are tidied.
        is_whole = all((out / name).exists() for name in expected)
        if moment and not is_whole:
            with pytest.raises(InputError, match="incomplete"):
                prepared.read_index(out / "labels")
        assert file_bytes(prepare(raw, out)) == expected
    assert 15 < moment < 95


def test_prepare_redoes_just_the_cases_whose_input_or_output_changed(raw, tmp_path, loaded):
    def redone():
        loaded.clear()
        out, again = prepare(raw, tmp_path / "out"), list(loaded)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        assert file_bytes(out) == file_bytes(prepare(raw, tmp_path / "fresh"))
        return again

    assert redone() == ["P0", "P1"]
    (raw / "cohort.csv").write_text("case,group\nP0,a\nP1,b")
    assert redone() == []
    rewrite(raw / "P1/P1-t2w.nii.gz", lambda scan: scan + (scan == scan.max()))
    assert redone() == ["P1"]
    save(raw / "P0/P0-seg2.nii.gz", arrays(0)["seg"], AFFINE)
    assert redone() == ["P0"]
    (second,) = tmp_path.glob("out/labels/cases/*/second-rater.nii.gz")
    np.testing.assert_array_equal(load(second), arrays(0)["seg"])
    os.truncate(next(tmp_path.glob("out/data/*/*")), 100)
    assert len(redone()) == 1
    (raw / "site.yaml").write_text("scheme: msd")
    assert redone() == ["P0", "P1"]


def test_a_full_disk_is_explained_and_costs_no_finished_case(raw, tmp_path, loaded, monkeypatch):
    write_bytes = Path.write_bytes

    def fill_up(path, content):
        write_bytes(path, content[: 9 if "P1" in loaded else None])
        if "P1" in loaded:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(InputError, match=r"(?s)No space left.*run the same command again"):
            prepare(raw, tmp_path / "out")
    prepare(raw, tmp_path / "out")
    assert loaded == ["P0", "P1", "P1"]
    assert file_bytes(tmp_path / "out") == file_bytes(prepare(raw, tmp_path / "whole"))


@pytest.mark.parametrize("masks_only", [False, True])
def test_predict_ends_with_the_same_files_wherever_it_stopped(raw, tmp_path, masks_only):
    predict(raw, tmp_path / "whole", masks_only=masks_only)
    expected, counts = contents(tmp_path / "whole"), set()
    for moment in range(0, 100, 1 if masks_only else 2):
        out = tmp_path / str(moment)
        stopped = stopped_at(moment, lambda out=out: predict(raw, out, masks_only=masks_only))
        if len(list(out.glob("*.nii.gz"))) == 1:
            with pytest.raises(InputError, match="has not finished"):
                PredictionFolder(out, ["ensemble"], None, BRATS)
        counts.add(len(predict(raw, out, masks_only=masks_only)))
        assert contents(out) == expected
        if masks_only:
            assert sorted(path.name for path in out.iterdir()) == ["P0.nii.gz", "P1.nii.gz"]
        if not stopped:
            break
    assert counts == {0, 1, 2}


def test_predict_never_mixes_models_scans_or_settings(raw, tmp_path):
    out = tmp_path / "out"
    assert (predict(raw, out), predict(raw, out)) == (["P0", "P1"], [])
    rewrite(raw / "P1/P1-t2f.nii.gz", lambda scan: scan * 2)
    assert predict(raw, out) == ["P1"]
    (out / "maps/single/P0-probability-ET-logodds.nii.gz").unlink()
    assert predict(raw, out) == ["P0"]
    other = CountingModel(level=0.6)
    assert stopped_at(35, lambda: predict(raw, out, other))
    assert not (out / "P1.nii.gz").exists()
    assert predict(raw, out) == ["P0", "P1"]
    assert predict(raw, out, masks_only=True) == ["P0", "P1"]
    masks = file_bytes(out)
    assert len(masks) == 2
    with pytest.raises(InputError, match="in the way"):
        predict(raw, out, CountingModel(level=0.6), masks_only=True)
    assert (file_bytes(out), (out / "maps").exists()) == (masks, False)


def test_a_folder_in_use_or_with_other_files_is_left_alone(raw, tmp_path):
    site, out = prepare(raw, tmp_path / "site"), tmp_path / "out"
    with locked(site / "data"), pytest.raises(InputError, match="another run"):
        prepare(raw, site)
    with locked(out), pytest.raises(InputError, match="another run"):
        predict(raw, out)
    predict(raw, out)
    notes = [out / "maps/single/notes.txt", next((site / "data").iterdir()) / "notes.txt"]
    for path in notes:
        path.write_text("mine")
    predict(raw, out, CountingModel(level=0.6))
    with pytest.raises(InputError, match=r"notes\.txt: it is in the way"):
        prepare(raw, site, "quick")
    assert all(path.exists() for path in notes)
