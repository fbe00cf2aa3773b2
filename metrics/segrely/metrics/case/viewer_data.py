"""What the viewer shows of a case under each condition, packed as finely as its room allows."""

import gzip
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from segrely.core.image.boxes import Crop, box_around, widened
from segrely.core.image.nifti import packed
from segrely.core.image.probability_codes import all_codes, as_fractions, is_coded
from segrely.core.image.volume import Array, Grid, Spacing, Volume
from segrely.core.task.unlabelled import unscored_regions
from segrely.metrics.case.records import GroundTruth
from segrely.metrics.case.worst_cases import Rank
from segrely.metrics.recalibration.bounds import inner_and_outer
from segrely.metrics.scores.reliability import stored_uncertainty
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.results.calibration import LOG_ODDS, Calibration
from segrely.schemas.study import Study

# Uncertainty runs from 0 to one half, in so many steps to 1.
UNCERTAINTY_STEPS = 200
# Six such cases, as base64 beside the library, stay under 40 MB.
MOST_BYTES = 4_300_000
# Of one volume in the browser, and of all a case's conditions in memory.
_MOST_VOXELS, _MOST_HELD_VOXELS = 4_500_000, 180_000_000
# What a condition's name and numbers take on the page, and what each region adds.
_FRAME_BYTES, _REGION_BYTES = 250, 6
# Each takes two bits of a voxel.
MOST_BOUNDED_REGIONS = 4


class Grain(NamedTuple):
    """How finely a volume is kept: in multiples of `unit`, at every `stride`-th voxel."""

    unit: int = 1
    stride: int = 1


_COARSE_SCANS = Grain(4), Grain(8), Grain(4, 2)


def _packed_bytes(values: Array, spacing_mm: Spacing = (1, 1, 1)) -> Array:
    """Pack as a `.nii.gz` file without the grid's tilt, so that the planes are the voxels'."""
    grid = Grid(values.shape, np.diag([*np.multiply(spacing_mm, (-1, -1, 1)), 1]), spacing_mm)
    return np.frombuffer(packed(Volume(values.astype(np.uint8, copy=False), grid)), np.uint8)


def unpacked_bytes(file: Array, shape: Sequence[int]) -> Array:
    """Read the voxels of a packed mask."""
    voxels = np.frombuffer(gzip.decompress(file.data), np.uint8)
    return voxels[-math.prod(shape) :].reshape(shape, order="F")


def _thinned(values: Array, stride: int) -> Array:
    return np.asfortranarray(values[::stride, ::stride, ::stride])


def packed_smooth(values: Array, grain: Grain) -> Array:
    """Pack a scan or map as differences along two axes, modulo 256, in a third less room."""
    half = grain.unit // 2
    units = (np.minimum(_thinned(values, grain.stride), 255 - half) + half) // grain.unit
    for axis in (0, 1):
        units = np.diff(units, axis=axis, prepend=np.uint8(0))
    return _packed_bytes(units)


def unpacked_smooth(file: Array, shape: Sequence[int], grain: Grain) -> Array:
    """Unpack a scan or map, each voxel as the nearest that was kept. `viewer.js` does the same."""
    kept = [math.ceil(length / grain.stride) for length in shape]
    units = unpacked_bytes(file, kept).cumsum(0, np.uint8).cumsum(1, np.uint8)
    for axis, length in enumerate(shape):
        nearest = (np.arange(length) + (grain.stride - 1) // 2) // grain.stride
        units = units.take(nearest, axis, mode="clip")
    return np.asarray(units * np.uint8(grain.unit))


def _fitted(
    volumes: Sequence[Crop], shape: Sequence[int], step: int, rooms: Mapping[Grain, float]
) -> tuple[Grain, list[Array]]:
    """Pack every `step`-th voxel of all `volumes` at the first grain that fits in its room.

    After the last, the stride grows.
    """
    box, ((grain, room), *coarser) = tuple(slice(0, length) for length in shape), rooms.items()
    files: list[Array] = []
    for volume in volumes:
        files.append(packed_smooth(volume.within(box)[::step, ::step, ::step], grain))
        # The volumes are alike, so the first few tell when the rest is not worth packing.
        expected = sum(file.size for file in files) * max(0.8 * len(volumes) / len(files), 1)
        if expected > room and step * grain.stride < max(shape):
            wider = grain._replace(stride=math.ceil(grain.stride * 1.3))
            return _fitted(volumes, shape, step, dict(coarser) or {wider: room})
    return grain, files


@dataclass(frozen=True, eq=False)
class _Frame:
    """What the viewer shows of a case under one condition."""

    condition: str
    predictor: str
    dice: float
    region_dice: Sequence[float | None]
    uncertainty: float
    is_missing: bool
    # How many of the mask's voxels lie outside the shown box.
    outside: int
    # Within the shown voxels, and trimmed to save memory.
    volumes: Mapping[str, Crop]

    def facts(self) -> dict[str, Any]:
        """Give its names and numbers, under the keys that `viewer.js` reads."""
        return {
            "condition": self.condition,
            "predictor": self.predictor,
            "dice": _as_shown(self.dice),
            "regionDice": list(map(_as_shown, self.region_dice)),
            "uncertainty": _as_shown(self.uncertainty),
            "isMissing": self.is_missing,
            "outside": self.outside,
        }


class ViewerCaseBuilder:
    """Collects what the viewer shows of a case. Give it the samples, the clean one first."""

    def __init__(
        self, case: str, truth: GroundTruth, study: Study, calibration: Calibration | None = None
    ) -> None:
        self._case, self._truth, self._study, self._calibration = case, truth, study, calibration
        shape = truth.grid.shape
        crops = truth.foreground, truth.reference
        boxes = [each.box for each in crops if each and each.values.any()]
        self._box = widened(box_around(boxes), 2, shape) if truth.foreground else truth.grid.box
        voxels = math.prod(span.stop - span.start for span in self._box)
        most = min(_MOST_VOXELS, _MOST_HELD_VOXELS / len(study.conditions))
        self._step = math.ceil((voxels / most) ** (1 / (3 if truth.grid.flat_axis is None else 2)))
        self._frames: list[_Frame] = []

    def add(
        self,
        condition: str,
        prediction: Prediction | None,
        dice: float,
        uncertainty: float | None = None,
        *,
        predictor: str,
        region_dice: Sequence[float | None],
    ) -> None:
        """Add a sample. Its mean `uncertainty` is by default that of the voxels in either mask."""
        is_missing = prediction is None
        prediction = prediction or Prediction(Crop(np.zeros((1, 1, 1), np.uint8)))
        volumes = {"mask": self._shown(prediction.labels)}
        if prediction.probabilities:
            maps = map(self._shown, prediction.probabilities.values())
            volumes["uncertainty"] = _steps(reduce(_larger, map(stored_uncertainty, maps)))
        if uncertainty is None and "uncertainty" in volumes:
            inside = (volumes["mask"] | self._shown(self._truth.reference)) != 0
            total = volumes["uncertainty"][inside].sum() / UNCERTAINTY_STEPS
            uncertainty = float(total / (inside.sum() or math.nan))
        if self._calibration:
            volumes["bounds"] = self._bounds(prediction, self._calibration)
        trimmed = {name: Crop(values).trimmed() for name, values in volumes.items()}
        mean = math.nan if uncertainty is None else uncertainty
        labels = prediction.labels
        outside = int(np.count_nonzero(labels.values) - np.count_nonzero(labels.within(self._box)))
        self._frames.append(
            _Frame(condition, predictor, dice, region_dice, mean, is_missing, outside, trimmed)
        )

    def rank(self) -> Rank:
        """Rank the case by its clean Dice, and by its surest failure or else its largest fall."""
        first, limit = self._frames[0], self._study.failed_below

        def failure_of(frame: _Frame) -> tuple[int, float]:
            has_failed = frame.dice < limit and frame.uncertainty >= 0
            return (0, frame.uncertainty) if has_failed else (1, frame.dice - first.dice)

        failure, condition = min((failure_of(frame), frame.condition) for frame in self._frames)
        return Rank(first.dice, failure, condition, self._case)

    def rank_by_stability(self) -> Rank:
        """Rank a case whose reference is its clean mask, by its lowest Dice under any condition."""
        least = min(self._frames, key=lambda frame: frame.dice)
        return Rank(least.dice, (0, least.dice), least.condition, self._case)

    def viewer_case(self, rank: Rank) -> dict[str, Any]:
        """Pack every condition and every scan at hand, each volume as a `.nii.gz` of bytes.

        The masks keep their voxels while they take at most half the room. The scans come next,
        and the maps of uncertainty get the rest.
        """
        truth, frames = self._truth, self._frames
        reference = self._shown(truth.reference)
        room = MOST_BYTES - sum(_FRAME_BYTES + _REGION_BYTES * len(f.region_dice) for f in frames)
        thinning, files = self._masks(reference, room / 2)
        room -= _size(file for each in files for file in each.values())

        fit = partial(_fitted, shape=reference.shape, step=thinning)
        shown = truth.all_scans() or truth.display
        volumes = [frame.volumes for frame in frames]
        maps = {n: own["uncertainty"] for n, own in enumerate(volumes) if "uncertainty" in own}
        rough, least = fit(list(maps.values()), rooms={Grain(2, 2): room / 2})
        # All 256 greys are not worth coarser maps.
        scan_grain, scans = fit(
            [Crop(self._shown(scan)) for scan in shown.values()],
            rooms={Grain(): room / 2} | dict.fromkeys(_COARSE_SCANS, room - _size(least)),
        )
        rooms = dict.fromkeys([Grain(), Grain(2), Grain(4), rough], room - _size(scans))
        map_grain, map_files = fit(list(maps.values()), rooms=rooms)
        for number, file in zip(maps, map_files, strict=True):
            files[number]["uncertainty"] = file
        unscored = unscored_regions(truth.unlabelled, self._study.task)
        return {
            "case": self._case,
            "opens": rank.condition,
            "first": [int(span.start) for span in self._box],
            "step": self._step * thinning,
            "shape": reference[::thinning, ::thinning, ::thinning].shape,
            "flatAxis": truth.grid.flat_axis,
            "affine": truth.grid.affine.tolist(),
            "isPartlyAnnotated": bool(truth.ignored_voxels),
            "unscored": [each in unscored for each in self._study.regions],
            "grains": {"scans": scan_grain, "uncertainty": map_grain},
            "reference": files.pop()["reference"],
            "scans": dict(zip(shown, scans, strict=True)),
            "frames": [
                {**frame.facts(), "volumes": own} for frame, own in zip(frames, files, strict=True)
            ],
        }

    def _masks(self, reference: Array, room: float) -> tuple[int, list[dict[str, Array]]]:
        """The least thinning that fits, and the files of each frame and at last the reference."""
        whole, thinning = Crop(reference).box, 1
        masks = [
            {name: crop for name, crop in frame.volumes.items() if name != "uncertainty"}
            for frame in self._frames
        ]
        masks.append({"reference": Crop(reference)})
        while True:
            spacing = tuple(self._step * thinning * mm for mm in self._truth.grid.spacing_mm)
            files = [
                {
                    name: _packed_bytes(_thinned(crop.within(whole), thinning), spacing)
                    for name, crop in each.items()
                }
                for each in masks
            ]
            size = _size(file for each in files for file in each.values())
            if size <= room or thinning >= max(reference.shape):
                return thinning, files
            thinning = math.ceil(thinning * 1.3)

    def _shown(self, crop: Crop) -> Array:
        return _thinned(crop.within(self._box), self._step)

    def _bounds(self, prediction: Prediction, calibration: Calibration) -> Array:
        """For each of the first regions: 1 in the outer mask, 2 in the mask, 3 in the inner."""
        labels, task = prediction.labels.trimmed(), self._study.task
        layers = []
        for number, region in enumerate(task.regions[:MOST_BOUNDED_REGIONS]):
            mask = Crop(task.mask(labels.values, region), labels.origin).trimmed()
            probability = (
                prediction.maps.probabilities[region] if calibration.unit == LOG_ODDS else None
            )
            bounds = inner_and_outer(
                mask, probability, self._truth.grid, calibration.regions[region], task.grid_step
            )
            layers += [self._shown(each) * np.uint8(4**number) for each in (*bounds, mask)]
        return np.asarray(reduce(np.add, layers))


def _size(files: Iterable[Array]) -> int:
    return sum(file.size for file in files)


def _as_shown(score: float | None) -> float | None:
    """Round to the places that the page prints, so that a score is rounded only once."""
    return None if score is None or math.isnan(score) else round(float(score), 3)


def _larger(first: Array, second: Array) -> Array:
    """Take the larger of two maps, which a model may have stored in different forms."""
    if first.dtype != second.dtype:
        first, second = as_fractions(first), as_fractions(second)
    return np.asarray(np.maximum(first, second))


def _steps(uncertainty: Array) -> Array:
    if is_coded(uncertainty):
        return np.asarray(_steps_of_codes(uncertainty.dtype).take(uncertainty.T.view(np.uint16)).T)
    if uncertainty.dtype == np.uint8:
        uncertainty = as_fractions(uncertainty)
    return np.asarray(np.rint(uncertainty * UNCERTAINTY_STEPS).astype(np.uint8))


@cache
def _steps_of_codes(dtype: np.dtype) -> Array:
    return _steps(as_fractions(all_codes(dtype)))
