"""An exported mask says what it is and whose, and no more than is known."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK

from segrely import app
from segrely.core.image.formats import read_volume
from segrely.core.task.schemes import BRATS2023
from segrely.prep.convert.masks import Candidates, read_mask
from segrely.prep.convert.series import LABEL_IMAGE, Identity, Series
from segrely.schemas.predictions.mask_notes import read_note, write_mask
from tests.app.conversion.conftest import CASE
from tests.helpers import load, rewrite
from tests.stored.unpacking import unpack

MASK = f"{CASE}.nii.gz"


@pytest.fixture(scope="module")
def applied_once(tmp_path_factory):
    """A stored cohort, its predictions in `pred`, and in `new` what `apply` makes of them."""
    folder = tmp_path_factory.mktemp("stored")
    unpack(folder, version=2)
    own = folder / "hospital"
    app.predict(own / "raw", models=folder / "pair", out=own / "pred", device="cpu", workers=1)
    app.apply(own / "pred", calibration=folder / "calibration", out=own / "new", workers=1)
    # As a stored folder may have it: the same voxels, under a bare header.
    old = shutil.copytree(own / "new", own / "old")
    shutil.copy(folder / "applied" / "README.txt", old)
    for path in old.glob("*/*.nii.gz"):
        rewrite(path, np.copy)
    return own


@pytest.fixture
def exported(applied_once, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(applied_once, tmp_path / "site"))

    def run(masks, **options):
        shutil.rmtree("back", ignore_errors=True)
        app.export(masks, converted="raw", dicom="pacs", out="back", workers=1, **options)
        with pydicom.config.strict_reading():
            seg = highdicom.seg.segread(f"back/{CASE}.dcm")
            assert all(element.tag for element in seg.iterall())
        return seg

    return run


def shown(seg):
    """Every text by which a viewer may call it."""
    texts = [seg.SeriesDescription, seg.ContentDescription]
    texts.append(nib.load(f"back/{MASK}").header["descrip"].item().decode())
    for each in seg.SegmentSequence:
        (algorithm,) = each.SegmentationAlgorithmIdentificationSequence
        texts += [each.SegmentLabel, each.SegmentDescription, each.SegmentAlgorithmName]
        texts.append(algorithm.AlgorithmName)
    return texts


def copied(source, folder):
    Path(folder).mkdir()
    return Path(shutil.copy(source, Path(folder, MASK))).parent


@pytest.mark.parametrize(
    ("source", "title", "said"),
    [
        ("outer", "Outer bound (", "holds at least 80% of the true region"),
        ("inner", "Inner bound (", "at most 20% of the predicted volume"),
        ("calibrated", "Prediction", "carries no guarantee"),
    ],
)
def test_one_copied_file_keeps_its_kind_its_guarantee_and_its_model(exported, source, title, said):
    model = exported("pred").SeriesDescription.split(", ")[1]
    seg = exported(copied(f"new/{source}/{MASK}", "inner" if source == "outer" else "outer"))
    assert model.startswith("model ")
    assert all(text.startswith(title) and model in text for text in shown(seg))
    hashes = json.loads(Path("pred/maps/manifest.json").read_text())["weight_hashes"]
    for segment in seg.SegmentSequence:
        (algorithm,) = segment.SegmentationAlgorithmIdentificationSequence
        assert said in segment.SegmentDescription
        assert all(each in algorithm.AlgorithmParameters for each in hashes)
        is_tissue = segment.segmented_property_type.meaning in ("Neoplasm", "Edema")
        assert is_tissue == (source == "calibrated")
    by_itk = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(f"back/{MASK}")).T
    assert np.array_equal(by_itk, load(f"back/{MASK}"))


def test_a_segment_of_a_bound_is_the_whole_region_that_is_guaranteed(exported):
    shutil.copy(f"raw/{CASE}/{CASE}-seg.nii.gz", path := f"old/outer/{MASK}")
    seg, labels = exported(Path(path).parent), load(f"back/{MASK}")
    voxels = {
        each.SegmentLabel.split(": ")[1].split(" [")[0]: seg.get_volume(
            segment_numbers=[each.SegmentNumber]
        ).array.sum()
        for each in seg.SegmentSequence
    }
    regions = {"whole tumour": (1, 2, 3), "tumour core": (1, 3), "enhancing tumour": (3,)}
    assert voxels == {name: np.isin(labels, own).sum() for name, own in regions.items()}
    assert (len(set(voxels.values())), seg.SegmentsOverlap) == (3, "YES")


@pytest.mark.parametrize(
    ("masks", "start"),
    [
        (lambda: "old/outer", "Outer bound (80%), unknown model"),
        (lambda: "old/inner", "Inner bound (80%), unknown model"),
        (lambda: "old/calibrated", "Prediction, unknown model"),
        (lambda: shutil.copytree("old/outer", "outer copy"), "Presumed outer bound, unknown"),
        (lambda: copied(f"old/outer/{MASK}", "mine"), "Mask of unknown kind, unknown model"),
        (lambda: copied(f"pred/{MASK}", "mine"), "Mask of unknown kind, unknown model"),
    ],
)
def test_a_mask_without_a_note_is_named_by_what_lies_around_it(exported, masks, start):
    seg = exported(masks())
    assert seg.SeriesDescription.startswith(start)
    assert all(text.startswith(start.partition(",")[0]) for text in shown(seg))
    assert ("On average" in seg.SegmentSequence[0].SegmentDescription) == ("80%" in start)


@pytest.mark.parametrize("keeps", ["header", "description", "nothing"])
def test_an_edited_bound_loses_its_guarantee(exported, keeps):
    image = nib.load(path := f"new/outer/{MASK}")
    if keeps != "header":
        image.header.extensions.clear()
    header = None if keeps == "nothing" else image.header
    nib.save(nib.Nifti1Image(np.full(image.shape, 1, np.uint8), image.affine, header), path)
    seg = exported("new/outer")
    title = "Presumed outer bound" if keeps == "nothing" else "Edited outer bound"
    assert all(text.startswith(title) and "%" not in text for text in shown(seg))


def test_a_corrected_prediction_is_not_called_the_models(exported):
    rewrite(Path("pred", MASK), np.ones_like)
    assert exported("pred").SeriesDescription.startswith("Edited prediction, model ")


@pytest.mark.parametrize(
    ("remark", "level"),
    [
        ("no guarantee: the model was trained on this case", "no guarantee"),
        ("no useful bound: outer mask", "no useful bound"),
        ("no guarantee unless it is that model", "unverified 80%"),
    ],
)
def test_what_the_ranges_note_of_a_case_is_in_its_labels(exported, remark, level):
    Path("old/ranges.csv").write_text(f"case,region,note\n{CASE},TC,{remark}\n")
    segment = exported("old/outer").SegmentSequence[0]
    assert segment.SegmentLabel.startswith(f"Outer bound ({level}): tumour core")
    assert remark in segment.SegmentDescription


def test_a_bound_of_unnamed_weights_is_unverified(exported, applied_once):
    Path("pred/maps/manifest.json").unlink()
    app.apply("pred", calibration=applied_once.parent / "calibration", out="unnamed", workers=1)
    seg = exported(copied(f"unnamed/outer/{MASK}", "mine"))
    assert seg.SeriesDescription.startswith("Outer bound (unverified 80%), unknown model")


def test_the_user_may_say_what_is_unknown_but_not_rename_a_bound(exported):
    seg = exported(copied(f"pred/{MASK}", "mine"), kind="prediction", model_name="Net " + "x" * 60)
    assert all(text.startswith("Prediction") and "Net x" in text for text in shown(seg))
    assert seg.SeriesDescription.endswith("RESEARCH USE ONLY")
    for folder in ("new/outer", "old/outer"):
        with pytest.raises(app.InputError, match="known as 'Outer bound"):
            exported(folder, kind="prediction")
    with pytest.raises(app.InputError, match="cannot hold it"):
        exported("mine", model_name="a\\b")


def test_layers_and_another_cohorts_bound_are_refused(exported):
    with pytest.raises(app.InputError, match="no labels"):
        exported(copied(f"new/regions/{CASE}-WT.nii.gz", "mine"))
    path = Path("new/outer", MASK)
    write_mask(path, read_volume(path), replace(read_note(path), scans_checksum=1))
    with pytest.raises(app.InputError, match="other scans"):
        exported(path.parent)


def test_an_exported_nifti_is_an_automatic_reference_until_it_is_corrected(exported):
    exported("pred")
    series = Series("s", Identity(), path := Path("back", MASK), LABEL_IMAGE, is_dicom=False)
    assert read_mask(series, [path], "seg", BRATS2023, Candidates({})).is_automatic
    image = nib.load(path)
    nib.save(nib.Nifti1Image(np.full(image.shape, 3, np.uint8), image.affine, image.header), path)
    assert not read_mask(series, [path], "seg", BRATS2023, Candidates({})).is_automatic
