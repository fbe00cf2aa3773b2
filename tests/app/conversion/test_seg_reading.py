"""A SEG gives the voxels that were drawn, whatever its tags say, or it stops its case."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec

from segrely.core.errors import InputError
from segrely.core.image.volume import Grid
from segrely.core.task.schemes import BRATS2023
from segrely.prep.convert.dicom_files import read_header
from segrely.prep.convert.masks import Candidates, read_mask
from segrely.prep.convert.seg_reading import Scan
from segrely.prep.convert.series import SEG, Identity, Series
from tests.app.conversion import hospital
from tests.app.conversion.conftest import CASE, SPACING_MM
from tests.app.conversion.hospital import TAGS, _item, write_series
from tests.app.conversion.segs import (
    NAMES,
    SHAPE,
    affine_of,
    in_study_of,
    labels_on,
    references_to,
    seg_of,
)
from tests.helpers import load

AFFINE = affine_of()


def grid_of(affine):
    return Grid(SHAPE, affine, tuple(nib.affines.voxel_sizes(affine)))


def moved(scale=(1, 1, 1), by=(0, 0, 0)):
    """The scan's affine, changed in units of its voxels."""
    return AFFINE @ from_matvec(np.diag(scale).astype(float), by)


def series_in(folder, affine=AFFINE, form="classic"):
    write_series(folder, np.ones(SHAPE), affine, form=form, **TAGS["t1c"])
    return Scan.of(grid_of(affine), map(read_header, folder.iterdir())), references_to(folder)


@pytest.fixture(scope="module")
def axial(tmp_path_factory):
    return series_in(tmp_path_factory.mktemp("mr"))


@pytest.fixture
def read(tmp_path, axial):
    def run(seg, *scans, role="seg", scheme=None, must_fit=True):
        seg.save_as(path := tmp_path / "seg.dcm", enforce_file_format=True)
        candidates = Candidates(dict(zip("abc", scans or axial[:1], strict=False)), must_fit)
        series = Series("s", Identity(), path, SEG, is_dicom=True)
        return read_mask(series, [path], role, scheme, candidates)

    return run


def assert_same_voxels(found, labels, affine):
    """In the same places, and of the same size."""
    points = apply_affine(np.linalg.inv(affine) @ found.grid.affine, np.argwhere(found.stored))
    assert np.allclose(points, points.round(), atol=0.01)
    assert np.array_equal(labels[*points.round().astype(int).T], found.stored[found.stored > 0])
    assert len(points) == np.count_nonzero(labels)
    assert abs(np.linalg.det(found.grid.affine) / np.linalg.det(affine)) == pytest.approx(1, 1e-4)


@pytest.mark.parametrize("slices", [(3,), (3, 9), (1, 4, 7), (3, 4, 5, 13)], ids=str)
@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"SliceThickness": 5},
        {"SliceThickness": 1, "SpacingBetweenSlices": 1},
        {"SliceThickness": 5, "SpacingBetweenSlices": 19.5},
        {"SliceThickness": 39, "SpacingBetweenSlices": 39},
        {"SliceThickness": "", "SpacingBetweenSlices": -6.5},
    ],
    ids=lambda tags: str([*tags.values()]),
)
def test_no_spacing_tag_changes_the_voxels(read, axial, slices, tags):
    labels = labels_on(*slices)
    found = read(seg_of(labels, AFFINE, sources=axial[1], **tags)).labels
    assert np.array_equal(found.stored, labels)
    assert found.grid.matches(grid_of(AFFINE))


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize(("plane", "form"), [("coronal", "classic"), ("sagittal", "enhanced")])
def test_frames_are_placed_by_position_or_by_reference(read, tmp_path, kind, plane, form):
    labels, affine = labels_on(0, 5, 11), affine_of(plane)
    scan, sources = series_in(tmp_path / "mr", affine, form)
    placeless = seg_of(labels, affine, kind=kind, sources=sources)
    placeless.SharedFunctionalGroupsSequence = _item()
    for groups in placeless.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
    for seg in (
        seg_of(labels, affine, kind=kind, sources=sources),
        seg_of(labels, affine, kind=kind, shared=False),
        placeless,
    ):
        assert np.array_equal(read(seg, scan).labels.stored, labels)
    with pytest.raises(InputError, match="neither a position"):
        read(placeless, Scan(scan.grid, {}))


def test_one_frame_may_have_all_its_groups_shared(read):
    seg = seg_of(labels := labels_on(6).clip(0, 1), AFFINE)
    seg.SharedFunctionalGroupsSequence[0].update(seg.PerFrameFunctionalGroupsSequence[0])
    del seg.PerFrameFunctionalGroupsSequence
    assert np.array_equal(read(seg).labels.stored, labels)


def test_cropped_and_turned_frames_return_to_the_whole_grid(read):
    labels = labels_on(2, 8)
    turn = from_matvec(np.array([[0, -1, 0], [1, 0, 0], [0, 0, -1]]), (8, 2, 13))
    seg = seg_of(labels[8:0:-1, 2:8, ::-1].swapaxes(0, 1), AFFINE @ turn)
    assert np.array_equal(read(seg).labels.stored, labels)


@pytest.mark.parametrize(
    ("scale", "by"), [(0.5, -0.25), (2, 0), (1, 0.4), (1, -2)], ids=["fine", "coarse", "off", "out"]
)
def test_frames_with_other_pixels_keep_them_and_take_the_scans_slices(read, scale, by):
    labels, affine = labels_on(3, 9), moved((scale, scale, 1), (by, by, 0))
    assert_same_voxels(read(seg_of(labels, affine)).labels, labels, affine)


@pytest.mark.parametrize(
    ("affine", "cause"),
    [
        (moved(by=(0, 0, 0.5)), "lie between"),
        (moved((1, 1, 0.5)), "lie between"),
        (moved((1, 1, 0.08), (0, 0, 2.68)), "lie between"),
        (moved(by=(0, 0, 9)), "lie beyond"),
        (affine_of("axial", (1, 1, 1)) @ affine_of("coronal", (3, 3, 1)), "tilted"),
        (moved((1, 1, 2)), "greater thickness"),
    ],
    ids=["shifted", "finer", "much finer", "beyond", "tilted", "coarser"],
)
def test_a_seg_with_slices_of_its_own_needs_its_scan_named(read, affine, cause):
    labels, step_mm = labels_on(3, 4, 5), round(np.linalg.norm(affine[:3, 2]), 4)
    seg = seg_of(labels, affine, SpacingBetweenSlices=step_mm, SliceThickness=step_mm)
    with pytest.raises(InputError, match=f"(?s){cause}.*drawn_on"):
        read(seg)
    assert_same_voxels(read(seg, must_fit=False).labels, labels, affine)


@pytest.mark.parametrize(("slices", "tag"), [((3,), 6.5), ((3, 9), 39), ((3, 4, 5), 5)], ids=str)
def test_a_tag_alone_gives_no_grid(read, slices, tag):
    seg = seg_of(labels_on(*slices), moved(by=(0, 0, 0.5)), SpacingBetweenSlices=tag)
    with pytest.raises(InputError, match="spacing of their own"):
        read(seg, must_fit=False)


def test_references_neither_excuse_coarser_slices_nor_overrule_a_position(read, axial):
    labels, sources = labels_on(1, 2, 3), axial[1]
    with pytest.raises(InputError, match="greater thickness"):
        read(seg_of(labels, moved((1, 1, 2)), sources=sources[::2], SliceThickness=13))
    with pytest.raises(InputError, match="position of another"):
        read(seg_of(labels, AFFINE, sources=sources[::-1]))


def test_among_scans_its_references_decide_and_then_its_pixels(read, axial):
    labels, (scan, sources) = labels_on(2, 4), axial
    twin, finer, thicker = (
        Scan(grid_of(moved(scale)), {}) for scale in ((1, 1, 1), (0.7, 0.7, 1), (1, 1, 2))
    )
    assert read(seg_of(labels, AFFINE, sources=sources), twin, scan).scans == ["b"]
    assert read(seg_of(labels, AFFINE), finer, twin, scan).scans == ["b", "c"]
    with pytest.raises(InputError, match="several scans"):
        read(seg_of(labels, AFFINE), scan, thicker)


@pytest.mark.parametrize(
    ("number", "label", "padding"),
    [(0, "Background", None), (0, "Clear", None), (0, "Background", 5), (7, "Clear", 7)],
)
def test_a_label_maps_background_is_no_structure(read, number, label, padding):
    labels = labels_on(3, 9)
    stored = np.where(labels.any(axis=(0, 1)) & (labels == 0), number, labels)
    for names, scheme in ((NAMES, None), ({1: "a", 2: "b", 3: "c"}, BRATS2023)):
        seg = seg_of(stored, AFFINE, kind="LABELMAP", names={number: label} | names)
        seg.SegmentSequence[0].SegmentAlgorithmType = "AUTOMATIC"
        if padding:
            seg.add_new("PixelPaddingValue", "US", padding)
        mask = read(seg, scheme=scheme)
        assert np.array_equal(mask.labels.stored, labels)
        assert not mask.is_automatic
    assert np.array_equal(read(seg, role="brain").labels.stored, labels > 0)


def test_a_binary_segment_of_the_type_background_is_no_part_of_a_brain(read):
    seg = seg_of(labels := labels_on(3), AFFINE, names={1: "air", 2: "left", 3: "right"})
    code = _item(CodeValue="125040", CodingSchemeDesignator="DCM")
    seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence = code
    assert np.array_equal(read(seg, role="brain").labels.stored, labels > 1)


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("BINARY", lambda seg: seg.SegmentSequence.pop(), "does not describe"),
        ("LABELMAP", lambda seg: seg.SegmentSequence.pop(), "does not describe"),
        ("BINARY", lambda seg: seg.PerFrameFunctionalGroupsSequence.pop(), "each of its frames"),
        ("BINARY", lambda seg: setattr(seg, "PixelData", bytes(20)), "not as many"),
        ("BINARY", lambda seg: setattr(seg, "PixelData", bytes(6 * 13)), "not as many"),
        ("FRACTIONAL", lambda seg: seg.pop("MaximumFractionalValue"), "Maximum Fractional"),
    ],
)
def test_a_seg_that_contradicts_itself_is_refused(read, kind, damage, cause):
    damage(seg := seg_of(labels_on(3, 9), AFFINE, kind=kind))
    with pytest.raises(InputError, match=cause):
        read(seg)


@pytest.mark.slow
def test_convert_gives_a_sparse_seg_the_reference_of_the_same_nifti(convert, site, head):
    labels, affine = head.native("t1c", SPACING_MM, "seg")
    labels[..., ::2] = 0
    study, reference = Path("pacs/study"), Path("raw", CASE, f"{CASE}-seg.nii.gz")
    hospital.save_native(study / "tumour-seg.nii.gz", labels, affine)
    assert convert()[0] == 0
    expected = load(reference).copy()
    (study / "tumour-seg.nii.gz").unlink()
    for shift, code in ((0.5, 2), (0, 0)):
        seg = seg_of(labels, affine @ from_matvec(np.eye(3), (0, 0, shift)))
        in_study_of(seg, study / "t1c").save_as(study / "drawn.dcm", enforce_file_format=True)
        found, _, err = convert()
        assert (found, "lie between" in err) == (code, bool(code))
    assert expected.any()
    assert np.array_equal(load(reference), expected)


def test_convert_finds_the_scan_of_a_seg_that_refers_to_none(convert, site, head):
    study = Path("pacs/study")
    (study / "tumour-seg.nii.gz").unlink()
    seg = in_study_of(seg_of(*head.native("t2f", SPACING_MM, "seg")), study / "t2f", refers=False)
    seg.save_as(study / "drawn.dcm", enforce_file_format=True)
    assert convert()[0] == 0
    found = load(site / "raw" / CASE / f"{CASE}-seg.nii.gz")
    assert hospital.dice(found > 0, head.arrays["seg"] > 0) > 0.85
