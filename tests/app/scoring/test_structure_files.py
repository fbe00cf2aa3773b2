"""Masks that are a folder with one binary file for each structure."""

import csv
import shutil

import numpy as np
import pytest

from segrely import app
from segrely.app.pipeline.training_cases import CaseSource, identify
from segrely.core.cases.case_files import CaseFiles
from segrely.core.errors import InputError
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import task_of
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import scheme_of_task
from segrely.schemas.cohort.site_files import case_info
from segrely.schemas.cohort.training import CaseIdentity, MemberSplit
from tests.helpers import reorient, save

SHAPE = (12, 8, 7)
TASK = task_of({"channels": ["T2"], "labels": {"spleen": 1, "liver": 2}}, "test")
# The spleen is found whole. Of the liver's four slabs, s1 has two and s2 three.
DICE = {("s1", "spleen"): 1, ("s1", "liver"): 4 / 6, ("s2", "spleen"): 1, ("s2", "liver"): 6 / 7}


def slabs(start, stop):
    mask = np.zeros(SHAPE, np.uint8)
    mask[start:stop, 2:5, 1:5] = 1
    return mask


def write(folder, **masks):
    for name, mask in masks.items():
        save(folder / f"{name}.nii.gz", mask)
    return folder


def read(folder):
    return read_reference(folder, scheme_of_task(TASK))[0].stored


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.yaml").write_text("channels: [T2]\nlabels: {spleen: 1, liver: 2}\n")
    for number in (1, 2):
        case, both = f"s{number}", {"spleen": slabs(1, 3), "aorta": slabs(0, 9)}
        both["vertebrae_T1"] = slabs(9, 11)
        scan = np.random.RandomState(number).randint(1, 300, SHAPE).astype(np.int16)
        write(tmp_path / "raw" / case, mri=scan)
        write(tmp_path / "raw" / case / "segmentations", liver=slabs(4, 8), **both)
        write(tmp_path / "pred" / case, liver=slabs(4, 5 + number), **both)
    return tmp_path


def scored(references="raw", predictions="pred", task="task.yaml"):
    rows = app.score(references, predictions, task=task, workers=1)["cases"]
    return {(row["case"], row["region"]): row["dice"] for row in rows}


def evaluated(site):
    app.evaluate("pred", labels="raw", out="res", task="task.yaml", workers=1)
    with (site / "res/local/cases.csv").open() as file:
        return {(row["case"], row["region"]): float(row["dice"]) for row in csv.DictReader(file)}


def test_each_structure_is_scored_by_its_name(site):
    assert scored() == pytest.approx(DICE)
    one = pytest.approx({key: dice for key, dice in DICE.items() if key[0] == "s1"})
    shutil.copytree(site / "pred/s1", site / "out")
    for reference in ("raw/s1", "raw/s1/segmentations"):
        assert scored(reference, "pred/s1") == one
        assert scored(reference, "out") == one
    assert set(scored("raw", "raw").values()) == {1}
    shutil.rmtree(site / "pred/s2")
    write(site / "pred", s2=slabs(1, 3) + 2 * slabs(4, 7))
    assert scored() == pytest.approx(DICE)


def test_evaluate_and_check_read_them_and_notice_a_change(site):
    assert "No problem in 2 cases" in app.check("raw", task="task.yaml", workers=1)
    assert "No problem in 2 masks" in app.check("pred", task="task.yaml", workers=1)
    assert "No problem in 2 masks" in app.check("pred", data="raw", task="task.yaml", workers=1)
    assert evaluated(site) == pytest.approx(DICE, abs=1e-4)
    write(site / "pred/s1", liver=slabs(4, 8))
    assert evaluated(site)["s1", "liver"] == 1
    write(site / "raw/s2/segmentations", liver=slabs(4, 7))
    assert evaluated(site)["s2", "liver"] == 1


def test_a_fingerprint_notices_swapped_names(tmp_path):
    before = fingerprint([write(tmp_path, liver=slabs(1, 2), spleen=slabs(3, 4))])
    assert fingerprint([write(tmp_path, liver=slabs(3, 4), spleen=slabs(1, 2))]) != before


def test_a_training_case_is_known_by_the_sizes_of_its_structures(site):
    files = CaseFiles("new", {}, task=TASK)
    source = CaseSource(
        case_info({"case": "new"}, site, BRATS, {}), files, site / "raw/s1/segmentations"
    )
    whole = save(site / "whole.nii.gz", slabs(1, 3) + 2 * slabs(4, 8))
    split = MemberSplit(0, None, (CaseIdentity("old", None, sizes=(1, 2, 3)),), ())
    found = identify([source, CaseSource(source.info, files, whole)], [split], 1)
    assert found[0].sizes == found[1].sizes is not None


def test_storage_does_not_matter_and_the_higher_label_counts(tmp_path):
    write(tmp_path, spleen=slabs(1, 5) * 255, Liver=slabs(4, 9) * np.float32(1.0000001))
    reorient(tmp_path / "Liver.nii.gz", "SAR")
    np.testing.assert_array_equal(read(tmp_path), slabs(1, 4) + 2 * slabs(4, 9))
    write(tmp_path, spleen=slabs(1, 9), Liver=slabs(2, 8))
    np.testing.assert_array_equal(read(tmp_path), slabs(1, 9) + slabs(2, 8))
    write(tmp_path, spleen=slabs(0, 0), Liver=slabs(0, 0))
    np.testing.assert_array_equal(read(tmp_path), np.zeros(SHAPE))


@pytest.mark.parametrize("folder", ["raw/s1/segmentations", "pred/s1"])
@pytest.mark.parametrize(
    ("spleen", "cause"),
    [
        (None, "none for spleen"),
        (slabs(1, 3)[:-1], "its grid"),
        (slabs(1, 3) + slabs(2, 3), "no binary mask"),
        (slabs(1, 3) * 0.4, "no binary mask"),
        (slabs(4, 5), "most of it lies within liver"),
    ],
)
def test_what_has_no_sure_reading_stops(site, folder, spleen, cause):
    (site / folder / "spleen.nii.gz").unlink()
    write(site / folder, **({} if spleen is None else {"spleen": spleen}))
    with pytest.raises(InputError, match=cause):
        scored()
    with pytest.raises(InputError, match=cause):
        evaluated(site)


def test_a_damaged_structure_fails_its_case_as_a_damaged_mask_does(site):
    (site / "pred/s1/liver.nii.gz").write_bytes(b"cut")
    expected = pytest.approx(DICE | {("s1", "liver"): 0, ("s1", "spleen"): 0}, abs=1e-4)
    assert scored() == expected
    assert evaluated(site) == expected


def test_structures_are_never_scored_as_cases(site):
    liver = "raw/s1/segmentations/liver.nii.gz", "pred/s1/liver.nii.gz"
    (site / "other.yaml").write_text("channels: [T2]\nlabels: {Milz: 1, Leber: 2}\n")
    (site / "one.yaml").write_text("channels: [T2]\nlabels: {liver: 1}\n")
    for pair in (("raw", "pred"), ("raw/s1/segmentations", "pred/s1")):
        with pytest.raises(InputError, match="none for Milz, Leber"):
            scored(*pair, "other.yaml")
    with pytest.raises(InputError, match="named after one structure"):
        app.score(*liver, task="task.yaml")
    assert app.score(*liver, task="one.yaml")["liver"]["dice"] == pytest.approx(4 / 6)
    write(site / "flat", s1_liver=slabs(4, 8), s1_spleen=slabs(1, 3))
    with pytest.raises(InputError, match="Give each case a folder"):
        scored("flat", "flat")
    (site / "task.yaml").unlink()
    for pair in (("raw", "pred"), ("raw/s1/segmentations", "pred/s1"), liver):
        with pytest.raises(InputError, match="Give --task"):
            app.score(*pair)
    with pytest.raises(InputError, match="Give --task"):
        app.check("raw", workers=1)
