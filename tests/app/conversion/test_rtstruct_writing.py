"""An exported RTSTRUCT is valid, says what it is, and gives its mask back to any reader."""

import subprocess

import highdicom
import numpy as np
import pydicom
import pytest
from scipy import ndimage

from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.task import CT, Task, TaskChannel
from segrely.prep.convert.rtstruct_reading import mask_of, read_structure_set
from segrely.prep.convert.rtstruct_writing import rtstruct_file
from segrely.prep.convert.seg_writing import name_in, seg_file
from segrely.prep.convert.segments import segments_of
from segrely.prep.convert.source_series import MaskedSeries
from segrely.schemas.predictions.mask_notes import MaskNote
from tests.app.conversion.hospital import TAGS, seg_labels, write_series
from tests.app.conversion.segs import affine_of

SPACING_MM, PREDICTION = (0.9, 1.2, 6.5), MaskNote("prediction", weight_hashes=("ab" * 32,))


def task_of(*names):
    labels = dict(enumerate(names, start=1))
    return Task((TaskChannel("0000", "CT", CT),), labels, {n: (v,) for v, n in labels.items()})


TASK = task_of("wall", "lumen", "absent", "node", "none")


def pattern(shape=(21, 19, 4)):
    """Holes, islands in them, lone pixels, and parts at the edge."""
    noise = np.random.default_rng(1).random(shape)
    labels = np.where(ndimage.uniform_filter(noise, (3, 3, 1)) > 0.43, 1, 2).astype(np.uint8)
    labels[noise > 0.9], labels[:, :, 1], labels[3, 4, 3] = 0, 0, 4
    return labels


@pytest.fixture
def written(tmp_path):
    """Write a series to `scan`, and beside it `rt.dcm` and `seg.dcm`. Gives the mask."""

    def run(labels=None, task=TASK, note=PREDICTION, affine=None, **tags):
        labels, affine = (
            pattern() if labels is None else labels,
            affine_of() if affine is None else affine,
        )
        folder = write_series(tmp_path / "scan", labels, affine, **TAGS["t1c"], **tags)
        mask = Volume(labels, Grid(labels.shape, affine, SPACING_MM))
        series = MaskedSeries.of(mask, sorted(folder.iterdir()))
        for name, encode in (("rt.dcm", rtstruct_file), ("seg.dcm", seg_file)):
            (tmp_path / name).write_bytes(encode(series, segments_of(task, note), note))
        return mask

    return run


@pytest.mark.parametrize("form", ["classic", "enhanced"])
def test_it_is_marked_refers_to_its_slices_and_reads_back(written, tmp_path, form):
    mask = written(form=form)
    with pydicom.config.strict_reading():
        made = pydicom.dcmread(tmp_path / "rt.dcm")
        assert all(element.tag for element in made.iterall())
    images = {each.SOPInstanceUID: each for each in map(pydicom.dcmread, tmp_path.glob("scan/*"))}
    shown = [made.StructureSetLabel, made.StructureSetName, made.SeriesDescription]
    assert all(
        "RESEARCH" in text for text in shown + [r.ROIName for r in made.StructureSetROISequence]
    )
    assert PREDICTION.weight_hashes[0] in made.StructureSetDescription
    for contour in made.ROIContourSequence[0].ContourSequence:
        (source,) = contour.ContourImageSequence
        image, first = images[source.ReferencedSOPInstanceUID], contour.ContourData[:3]
        index = np.linalg.solve(mask.grid.affine, [-first[0], -first[1], first[2], 1])[2]
        number = source.get("ReferencedFrameNumber") or image.InstanceNumber
        assert index == pytest.approx(number - 1, abs=1e-3)
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert made[keyword] == image[keyword]

    found = read_structure_set(tmp_path / "rt.dcm")
    assert (found.is_own, made.ApprovalStatus) == (True, "UNAPPROVED")
    (study,) = made.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    (series,) = study.RTReferencedSeriesSequence
    assert series.SeriesInstanceUID == image.SeriesInstanceUID
    assert {each.ReferencedSOPInstanceUID for each in series.ContourImageSequence} == set(images)
    for each, (value, name) in zip(found.structures, TASK.labels.items(), strict=True):
        drawn = mask_of(found, each, mask.grid, image.FrameOfReferenceUID)
        assert (each.name, each.algorithm, drawn.doubts) == (f"RESEARCH {name}", "AUTOMATIC", ())
        assert np.array_equal(drawn.mask, mask.stored == value)


def test_the_seg_has_the_tasks_labels_and_few_empty_frames(written, tmp_path):
    mask, path = written(), tmp_path / "seg.dcm"
    assert np.array_equal(seg_labels(path, mask.grid.shape, mask.grid.affine), mask.stored)
    seg = highdicom.seg.segread(path)
    assert [name_in(each.SegmentLabel) for each in seg.SegmentSequence] == [*TASK.labels.values()]
    assert (seg.NumberOfFrames, seg.SegmentsOverlap) == (3 * 4 + 1, "NO")
    assert seg.get_volume().array.sum(axis=(0, 1, 2)).tolist() == [
        np.sum(mask.stored == value) for value in TASK.labels
    ]


def test_a_contour_may_exceed_64_kb(written, tmp_path):
    labels = np.ones((90, 90, 2), np.uint8)
    labels[1:-1:3, 1:-1:3] = 0
    mask, found = written(labels), read_structure_set(tmp_path / "rt.dcm")
    assert len(found.structures[0].contours[0].text) > 2**16
    assert np.array_equal(mask_of(found, found.structures[0], mask.grid, "").mask, labels)


@pytest.mark.parametrize(
    ("character_set", "patient", "declared", "name"),
    [
        ("", "Doe", "ISO_IR 192", "Læsion"),
        ("ISO_IR 100", "Süß", "ISO_IR 100", "Læsion"),
        ("ISO_IR 192", "王", "ISO_IR 192", "Læsion"),
        ("ISO_IR 144", "Петров", "ISO_IR 144", "Laesion"),
        (["", "ISO 2022 IR 87"], "鈴木", ["", "ISO 2022 IR 87"], "Laesion"),
    ],
)
def test_a_name_beyond_ascii_never_costs_the_patients(
    written, tmp_path, character_set, patient, declared, name
):
    tags = {"SpecificCharacterSet": character_set, "PatientName": patient}
    written(pattern()[:6, :6, :2] % 2, task_of("Læsion"), **tags)
    made, seg = (pydicom.dcmread(tmp_path / each) for each in ("rt.dcm", "seg.dcm"))
    assert made.StructureSetROISequence[0].ROIName == f"RESEARCH {name}"
    assert name_in(seg.SegmentSequence[0].SegmentLabel) == name
    for each in (made, seg):
        assert (each.SpecificCharacterSet, each.PatientName) == (declared, patient)


@pytest.mark.parametrize(
    ("note", "first"),
    [
        (PREDICTION, "RESEARCH a/b"),
        (PREDICTION.as_edited(), "RESEARCH a/b, Edited prediction"),
        (MaskNote(), "MASK a/b, RESEARCH Mask of unknown kind"),
        (MaskNote("outer", level="90%"), "OUTER a/b, RESEARCH Outer bound (90%)"),
        (MaskNote("inner").as_edited(), "INNER a/b, RESEARCH Edited inner bound"),
    ],
)
def test_names_cut_short_stay_apart_and_a_bound_passes_for_no_organ(written, tmp_path, note, first):
    long = "x" * 70
    task = task_of("a\\b", f"{long} left", f"{long} right", f"2 {long}")
    written(pattern()[:6, :6, :2] % 2, task, note)
    names = [each.name for each in read_structure_set(tmp_path / "rt.dcm").structures]
    assert (names[0], len({name[:16] for name in names})) == (first.replace(" ", " 1 ", 1), 4)
    assert all(n.endswith(first.partition("a/b")[2]) and "RESEARCH" in n for n in names)
    with pydicom.config.strict_reading():
        assert all(e.tag for p in tmp_path.glob("*.dcm") for e in pydicom.dcmread(p).iterall())


@pytest.mark.clinical
@pytest.mark.parametrize("form", ["classic", "enhanced"])
def test_dciodvfy_finds_no_error(written, tmp_path, form):
    written(task=task_of("wall", "Läsion", "absent", "node", "none"), form=form)
    for name, kind in (("rt.dcm", "RTStructureSet"), ("seg.dcm", "Segmentation")):
        done = subprocess.run(["dciodvfy", tmp_path / name], capture_output=True, check=False)
        lines = done.stderr.decode(errors="replace").splitlines()
        assert (kind in lines, [line for line in lines if "Error" in line]) == (True, [])


@pytest.mark.clinical
@pytest.mark.parametrize("options", [[], ["--xor-contours"]])
def test_plastimatch_reads_the_same_voxels(written, tmp_path, options):
    mask = written(pattern((60, 50, 5)), affine=np.diag([-0.9, -1.2, 6.5, 1]))
    command = ["plastimatch", "convert", "--input", "rt.dcm", "--referenced-ct", "scan", *options]
    command += ["--output-prefix", "read", "--prefix-format", "nii.gz"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    for value, name in ((1, "wall"), (2, "lumen"), (4, "node")):
        read = read_volume(next(tmp_path.glob(f"read/RESEARCH?{name}.nii.gz")))
        assert read.grid.matches(mask.grid)
        assert np.array_equal(read.stored > 0, mask.stored == value)
