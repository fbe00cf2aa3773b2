"""Contours fill the voxels that they enclose, and a mask returns from its outlines."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Outline
from nibabel.affines import apply_affine

from segrely.core.image.volume import Volume
from segrely.core.task.task import dice_score
from segrely.prep.convert.contours import Drawing, rasterised
from segrely.prep.convert.polygons import UnusableContours
from segrely.prep.convert.tracing import traced
from tests.prep.convert import shapes
from tests.prep.convert.shapes import centres, circle, grid_of, volume_of

GRID = grid_of((1, 1, 2), size_mm=(40, 40, 60))
X, Y, Z = np.moveaxis(centres(GRID), -1, 0)


def filled(contours, grid=GRID, **known):
    return rasterised(Drawing(contours, **known), grid)


def disc(radius, x=0):
    return (np.hypot(X - x, Y) < radius) & (Z == 0)


def heights_of(drawn):
    return np.unique(Z[drawn.mask]).tolist()


@pytest.mark.parametrize("setting", shapes.SETTINGS)
@pytest.mark.parametrize("solid", shapes.SOLIDS)
def test_a_phantom_has_its_true_volume_and_place(solid, setting):
    grid, contours, volume, true = shapes.phantom(solid, setting)
    drawn = filled(contours, grid)
    assert volume_of(drawn.mask, grid) == pytest.approx(volume, rel=0.02)
    assert (dice_score(drawn.mask, true) > 0.94, drawn.doubts) == (True, ())


def test_small_spheres_are_not_too_large_on_average():
    grid, found = grid_of(size_mm=20), []
    for centre in np.random.default_rng(0).uniform(-1.25, 1.25, (100, 3)):
        contours, volume, _ = shapes.sphere(3, np.arange(-3, 4) * 2.5 - centre[2])
        found.append(volume_of(filled([each + centre for each in contours], grid).mask, grid))
    assert np.mean(found) == pytest.approx(volume, rel=0.02)


@pytest.mark.parametrize("offset", [0, 0.5])
@pytest.mark.parametrize(("corners", "area"), [([4, 3, -4, 3], 48), ([4, 0, 0, 4], 32)])
def test_rounded_vertices_on_centres_or_edges_keep_their_area(offset, corners, area):
    grid, half = grid_of((0.9765625, 0.9765625, 2), size_mm=20), np.reshape(corners, (2, 2))
    points = (np.vstack([half, -half]) + offset) * 0.9765625
    mask = filled([np.insert(points.round(2), 2, 0, axis=1)], grid).mask
    assert mask.sum() == area
    turned = Volume(mask, grid).reoriented("PIL")
    assert np.array_equal(
        filled([np.insert(points, 2, 0, axis=1)], turned.grid).mask, turned.stored
    )


OUTER, HOLE, ISLAND, BESIDE = circle(12.25), circle(7.4), circle(3.4), circle(7.4, centre=(11, 0))


@pytest.mark.parametrize(
    ("contours", "true"),
    [
        ([HOLE, OUTER], disc(12.25) ^ disc(7.4)),
        ([ISLAND, OUTER, HOLE[::-1]], disc(12.25) ^ disc(7.4) ^ disc(3.4)),
        ([np.vstack([OUTER, OUTER[:1], HOLE[:1], HOLE[::-1]])], disc(12.25) ^ disc(7.4)),
        (
            [np.vstack([OUTER, OUTER[:1], HOLE, HOLE[:1]]), ISLAND],
            disc(12.25) ^ disc(7.4) ^ disc(3.4),
        ),
        ([OUTER, np.roll(OUTER, 7, axis=0)[::-1]], disc(12.25)),
        ([OUTER, HOLE, HOLE, OUTER], disc(12.25) ^ disc(7.4)),
        ([OUTER, HOLE + np.array([0, 0, 0.25])], disc(12.25) ^ disc(7.4)),
    ],
    ids=["hole", "island", "keyhole", "keyhole in one sense", "copy", "copied hole", "jitter"],
)
@pytest.mark.parametrize("is_xor", [False, True])
def test_holes_islands_and_copies(contours, true, is_xor):
    drawn = filled(contours, is_xor=is_xor)
    assert (np.array_equal(drawn.mask, true), drawn.doubts) == (True, ())


def test_contours_that_overlap_in_part_are_joined_unless_declared_exclusive():
    joined, exclusive = filled([OUTER, BESIDE]), filled([OUTER, BESIDE], is_xor=True)
    assert np.array_equal(joined.mask, disc(12.25) | disc(7.4, 11))
    assert np.array_equal(exclusive.mask, disc(12.25) ^ disc(7.4, 11))
    assert ("overlap" in joined.doubts[0], exclusive.doubts) == (True, ())


@pytest.mark.parametrize(
    ("drawn_at", "known", "true", "doubt"),
    [
        ([0, 2, 20, 22], {}, [0, 2, 20, 22], ""),
        ([-20, 0, 20], {}, [-20, 0, 20], ""),
        ([0, 2, 6, 8], {}, [0, 2, 6, 8], "skips 1 slice, which was left empty"),
        ([0, 2, 6, 12, 14], {}, range(0, 15, 2), "skips 3 slices, which were filled"),
        ([0, 6, 12], {}, range(-2, 15, 2), "has contours 6 mm apart"),
        ([0, 6, 12], {"source": GRID}, range(0, 13, 2), "skips 4 slices, which were filled"),
        ([0, 6, 12], {"others": [np.eye(3) * 2]}, range(0, 13, 2), "skips 4 slices"),
        ([0, 6, 12], {"source": grid_of((1, 1, 6))}, range(-2, 15, 2), ""),
        ([0], {"source": grid_of((1, 1, 6))}, [-2, 0, 2], ""),
        ([0, 6, 12], {"is_complete": True}, [0, 6, 12], ""),
        ([0, 5, 25], {}, [-2, 0, 2, 4, 6, 24, 26], ""),
    ],
)
def test_gaps_stay_and_sparse_contours_are_filled(drawn_at, known, true, doubt):
    drawn = filled([circle(5.3, z) for z in drawn_at], **known)
    assert heights_of(drawn) == list(true)
    assert [each[: len(doubt) or None] for each in drawn.doubts] == [doubt] * bool(doubt)


def test_small_parts_in_separate_places_are_not_taken_for_sparse_contours():
    nodes = [circle(3.3, z, (x, 0)) for x, z in ((-10, 0), (-10, 2), (0, 6), (10, 10))]
    assert (heights_of(drawn := filled(nodes)), drawn.doubts) == ([0, 2, 6, 10], ())


def test_what_the_grid_cannot_hold_is_said():
    cut = filled([circle(9.8, centre=(19.5, 0))])
    assert np.array_equal(cut.mask, disc(9.8, 19.5))
    assert cut.doubts == ("reaches beyond the scan, with 50% of its volume",)
    assert "50%" in filled([circle(5.3, z) for z in (26, 28, 30, 32)]).doubts[0]
    assert "too small" in filled([circle(0.2, centre=(0.5, 0.5))]).doubts[0]
    assert "how thick" in filled([OUTER @ shapes.turn(20, 0, 0)]).doubts[0]


@pytest.mark.parametrize(
    ("contours", "cause"),
    [
        ([circle(5, 500)], "wholly outside"),
        ([OUTER, OUTER[:, ::-1]], "parallel planes"),
        ([circle(5000)], "span more than"),
        ([circle(1400)[np.arange(12_000) * 61 % 120]], "tangled"),
        ([ISLAND] * 20_001, "number over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_contours_are_refused(contours, cause):
    with pytest.raises(UnusableContours, match=cause):
        filled(contours)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    mask=arrays(bool, (9, 11, 3), fill=st.nothing()) | arrays(bool, (9, 11, 3), fill=st.just(True)),
    degrees=st.tuples(*[st.integers(-180, 180)] * 3),
    spacing_mm=st.tuples(*[st.floats(0.2, 6)] * 3),
    shear=st.sampled_from([0, 0.4]),
)
def test_any_mask_returns_from_its_outlines_on_any_grid(mask, degrees, spacing_mm, shear):
    mask[0, 0, 0] = True
    grid = grid_of(spacing_mm, degrees, np.multiply(spacing_mm, (8.5, 10.5, 2.5)), shear)
    contours, pixels = [], np.indices(mask.shape[:2]).reshape(2, -1).T
    for index, plane in enumerate(mask.transpose(2, 0, 1)):
        outlines = traced(plane)
        # A reader that knows nothing of holes finds each pixel once.
        inside = sum((Outline(each).contains_points(pixels) for each in outlines), 0 * pixels[:, 0])
        assert np.array_equal(inside, plane.ravel())
        contours += [apply_affine(grid.affine, np.insert(c, 2, index, axis=1)) for c in outlines]
    assert np.array_equal(filled(contours, grid, is_complete=True).mask, mask)
