"""Rigid movements between volumes, with SimpleITK: finding them, and resampling by them.

A *movement* is a 4×4 matrix that takes a point of the target to that of the source, in RAS mm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import SimpleITK
from nibabel.affines import from_matvec
from scipy import interpolate, ndimage, stats
from scipy.spatial.transform import Rotation

from segrely.core.image.boxes import bounding_box
from segrely.core.image.volume import Array, Grid, Volume

_STILL = np.eye(4)

_MOST_STEPS, _BINS = 150, 32
_FINEST_MM, _THICKEST_MM = 1.05, 2.6
_REGION_VOXEL_MM, _PROBE_MM = 2.0, 6.0
# ITK's steps have one length, in radians or in its unit of length. In this unit, both move a
# brain's voxels about as far. In millimetres, the turns would overshoot.
_UNIT_MM = 50.0


def resampled_scan(scan: Volume, grid: Grid, movement: Array = _STILL) -> Volume:
    """Resample a scan linearly onto `grid`, as float32. It is 0 beyond the scan."""
    return _resampled(Volume(scan.values(), scan.grid), grid, movement, SimpleITK.sitkLinear)


def resampled_labels(labels: Volume, grid: Grid, movement: Array = _STILL) -> Volume:
    """Resample labels by the strongest around each voxel, so that thick slices leave no steps."""
    stored = np.zeros(grid.shape, np.uint8, order="F")
    if not labels.stored.any():
        return Volume(stored, grid)
    # The interpolator is slow, so it is given just the box that the labels can reach.
    box = _box_reached(labels, grid, movement)
    if all(span.stop > span.start for span in box):
        part = _resampled(labels, grid.part(box), movement, SimpleITK.sitkLabelLinear)
        stored[box] = part.stored
    return Volume(stored, grid)


def upright_grid(grid: Grid, spacing_mm: float) -> Grid:
    """Lay an LPS grid of cubic voxels around all of `grid`."""
    points = grid.affine[:3] @ _corners(np.zeros(3), np.subtract(grid.shape, 1))
    low, high = points.min(axis=1), points.max(axis=1)
    affine = np.diag([-spacing_mm, -spacing_mm, spacing_mm, 1.0])
    affine[:3, 3] = high[0], high[1], low[2]
    shape = tuple(int(extent / spacing_mm) + 1 for extent in high - low)
    return Grid(shape, affine, (spacing_mm,) * 3)


def _as_image(volume: Volume) -> Any:
    """Make an ITK image in RAS, which serves as well as ITK's LPS while no file is involved."""
    image = SimpleITK.GetImageFromArray(np.ascontiguousarray(volume.stored.T))
    origin, spacing, direction = _placement(volume.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def _placement(grid: Grid) -> tuple[list[float], ...]:
    spacing = np.linalg.norm(grid.affine[:3, :3], axis=0)
    direction = grid.affine[:3, :3] / spacing
    return grid.affine[:3, 3].tolist(), spacing.tolist(), direction.ravel().tolist()


def _resampled(volume: Volume, grid: Grid, movement: Array, interpolator: int) -> Volume:
    turn, offset_mm = movement[:3, :3].ravel().tolist(), movement[:3, 3].tolist()
    transform = SimpleITK.AffineTransform(turn, offset_mm)
    size = [int(length) for length in grid.shape]
    moved = SimpleITK.Resample(_as_image(volume), size, transform, interpolator, *_placement(grid))
    return Volume(SimpleITK.GetArrayFromImage(moved).T, grid)


def _box_reached(labels: Volume, grid: Grid, movement: Array = _STILL) -> tuple[slice, ...]:
    """The box of `grid` around the labels that are not 0."""
    box = bounding_box(labels.stored)
    first, last = np.array([(span.start - 1, span.stop) for span in box]).T
    to_target = np.linalg.inv(movement @ grid.affine) @ labels.grid.affine
    points = to_target[:3] @ _corners(first, last)
    starts = np.floor(points.min(axis=1)).clip(0, grid.shape).astype(int)
    stops = (np.ceil(points.max(axis=1)) + 1).clip(0, grid.shape).astype(int)
    return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))


def _corners(first: Array, last: Array) -> Array:
    """List a box's corners as (4, 8) homogeneous indices."""
    is_last = np.indices((2, 2, 2)).reshape(3, -1).astype(bool)
    return np.vstack([np.where(is_last, last[:, None], first[:, None]), np.ones(8)])


class _Level(NamedTuple):
    """The settings of one pass of the registration, from coarse to fine."""

    blur_mm: float
    first_step_mm: float
    last_step_mm: float
    points: int
    # How far around the brain the scans are compared.
    margin_mm: float


# The scalp guides a scan from far away, even one of another contrast. But it slides over the
# skull, and jaw and neck move on their own, so the last level keeps close to the brain.
_LEVELS = (
    _Level(4.0, 4.0, 0.1, 8_000, 22.0),
    _Level(2.0, 1.0, 0.03, 20_000, 18.0),
    _Level(0.4, 0.4, 0.01, 60_000, 8.0),
)


@dataclass(frozen=True, eq=False)
class Fit:
    """A movement that a registration found, and how clearly it is the best."""

    # From a point of the fixed scan to that of the moving one.
    movement: Array
    # The share of the mutual information that is lost `_PROBE_MM` away.
    sharpness: float


class Target:
    """A fixed scan, to whose brain others are fitted by mutual information."""

    def __init__(self, scan: Volume, brain: Volume) -> None:
        coarse = resampled_labels(brain, upright_grid(brain.grid, _REGION_VOXEL_MM))
        distance_mm = ndimage.distance_transform_edt(coarse.stored == 0) * _REGION_VOXEL_MM
        regions = [(distance_mm <= level.margin_mm).astype(np.uint8) for level in _LEVELS]
        self._regions = [_in_units(_as_image(Volume(region, coarse.grid))) for region in regions]
        self._region_mm3 = [np.count_nonzero(each) * _REGION_VOXEL_MM**3 for each in regions]
        # ITK walks through every voxel to pick its points.
        box = _box_reached(Volume(regions[0], coarse.grid), scan.grid)
        self._images = _blurred(Volume(scan.values()[box], scan.grid.part(box)))
        self._centre = centre_of(coarse)
        self._points = points_of(Volume(regions[-1], coarse.grid), 2)
        self._values = _values_at(scan, self._points)

    def fit(self, moving: Volume, starts: Sequence[Array]) -> Fit | None:
        """Fit a scan, from the best of several starts. None if the scans overlap at none."""
        images = _blurred(moving)
        tried = [found for start in starts if (found := self._optimised(0, images[0], start))]
        found = min(tried, key=lambda each: each[0], default=None)
        for level in range(1, len(_LEVELS)):
            found = found and self._optimised(level, images[level], found[1])
        return Fit(found[1], self._sharpness(moving, found[1])) if found else None

    def _sharpness(self, moving: Volume, movement: Array) -> float:
        """Probe a fit. ITK's own metric would read every voxel outside an optimisation."""
        shifts = [shift(sign * _PROBE_MM * axis) for axis in np.eye(3) for sign in (-1, 1)]
        at_fit, *nearby = (
            _mutual_information(self._values, _values_at(moving, movement @ each @ self._points))
            for each in (np.eye(4), *shifts)
        )
        return 1 - max(nearby) / at_fit if at_fit > 0 else 0.0

    def nodded(self, degrees: float) -> Array:
        """Make the movement of a nod about the brain's centre."""
        turn = from_matvec(Rotation.from_euler("x", degrees, degrees=True).as_matrix())
        return np.asarray(shift(self._centre) @ turn @ shift(-self._centre))

    def _optimised(self, level: int, moving: Any, start: Array) -> tuple[float, Array] | None:
        """Run one level, and give its metric and movement. None if too few points overlap."""
        transform = SimpleITK.Euler3DTransform()
        transform.SetCenter((self._centre / _UNIT_MM).tolist())
        transform.SetMatrix(start[:3, :3].ravel().tolist(), 1e-6)
        offset_mm = start[:3] @ [*self._centre, 1] - self._centre
        transform.SetTranslation((offset_mm / _UNIT_MM).tolist())
        voxels = self._region_mm3[level] / np.prod(self._images[level].GetSpacing()) / _UNIT_MM**3
        method = SimpleITK.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(_BINS)
        method.SetMetricFixedMask(self._regions[level])
        method.SetMetricSamplingStrategy(method.REGULAR)
        method.SetMetricSamplingPercentage(min(_LEVELS[level].points / voxels, 1.0), seed=1)
        method.SetMetricUseFixedImageGradientFilter(False)
        method.SetMetricUseMovingImageGradientFilter(False)
        method.SetInterpolator(SimpleITK.sitkLinear)
        method.SetInitialTransform(transform, inPlace=True)
        method.SetOptimizerAsRegularStepGradientDescent(
            _LEVELS[level].first_step_mm / _UNIT_MM,
            _LEVELS[level].last_step_mm / _UNIT_MM,
            _MOST_STEPS,
            relaxationFactor=0.6,
            gradientMagnitudeTolerance=1e-10,
        )
        try:
            method.Execute(self._images[level], moving)
        except RuntimeError:
            return None
        offset_mm = np.multiply(transform.TransformPoint((0.0, 0.0, 0.0)), _UNIT_MM)
        movement = from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), offset_mm)
        return method.GetMetricValue(), movement


def shift(offset_mm: Array) -> Array:
    """Make the movement of a translation."""
    return np.asarray(from_matvec(np.eye(3), offset_mm))


def centre_of(volume: Volume) -> Array:
    """Find the centre of the voxels that are brighter than the mean, in RAS millimetres."""
    index = ndimage.center_of_mass(volume.stored > volume.stored.mean())
    return np.asarray(volume.grid.affine[:3] @ [*index, 1])


def points_of(mask: Volume, step: int = 3) -> Array:
    """Pick evenly spread voxels of a mask, as (4, n) homogeneous RAS millimetres."""
    indices = step * np.array(np.nonzero(mask.stored[::step, ::step, ::step]))
    return np.asarray(mask.grid.affine @ np.vstack([indices, np.ones(indices.shape[1])]))


def _values_at(scan: Volume, points: Array) -> Array:
    indices = np.linalg.solve(scan.grid.affine, points)[:3]
    return np.asarray(ndimage.map_coordinates(scan.stored, indices, float, order=1))


def _mutual_information(first: Array, second: Array) -> float:
    """Estimate it from bins that each hold about as many values."""
    ranks = [stats.rankdata(values) for values in (first, second)]
    joint = np.histogram2d(ranks[0], ranks[1], _BINS // 2)[0]
    apart = stats.entropy(joint.sum(axis=0)) + stats.entropy(joint.sum(axis=1))
    return float(apart - stats.entropy(joint.ravel()))


def _blurred(scan: Volume) -> list[Any]:
    """Blur a scan for each level, with no more voxels than that blur leaves use for."""
    values = scan.values()
    # A few very bright voxels, as of vessels, would squeeze all tissue into a few bins.
    brightest = np.percentile(values[values > values.min()][::7], 99.5)
    image = _as_image(Volume(np.minimum(values, brightest), scan.grid))
    images: list[Any] = []
    for level in reversed(_LEVELS):
        image = SimpleITK.SmoothingRecursiveGaussian(image, level.blur_mm)
        voxel_mm = max(1.3 * level.blur_mm, _FINEST_MM)
        factors = [max(int(voxel_mm / mm), 1) for mm in image.GetSpacing()]
        image = SimpleITK.BinShrink(image, factors)
        images.append(image := image if images else _refined(image))
    return [_in_units(each) for each in reversed(images)]


def _in_units(image: Any) -> Any:
    image.SetOrigin([mm / _UNIT_MM for mm in image.GetOrigin()])
    image.SetSpacing([mm / _UNIT_MM for mm in image.GetSpacing()])
    return image


def _refined(image: Any) -> Any:
    """Interpolate slices between thick ones by a spline, since ITK's gradients err across those."""
    values, spacing_mm = SimpleITK.GetArrayFromImage(image).T, np.array(image.GetSpacing())
    factors = np.ceil(spacing_mm / _THICKEST_MM).astype(int)
    for axis in np.flatnonzero(factors > 1):
        count = values.shape[axis]
        spline = interpolate.make_interp_spline(np.arange(count), values, axis=axis)
        values = spline(np.linspace(0, count - 1, (count - 1) * factors[axis] + 1))
    refined = SimpleITK.GetImageFromArray(np.ascontiguousarray(values.T, np.float32))
    refined.SetOrigin(image.GetOrigin())
    refined.SetDirection(image.GetDirection())
    refined.SetSpacing((spacing_mm / factors).tolist())
    return refined
