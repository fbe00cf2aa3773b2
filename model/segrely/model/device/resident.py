"""A case that stays on a device while its samples are made and scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import torch

from segrely.core.image.boxes import Box, Crop, relative
from segrely.core.image.probability_codes import NEVER
from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.task import Task
from segrely.model.device.reduction import Reduced
from segrely.model.nnunet.preprocessing import ScanTensors
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.device_histograms import (
    TALLIED_MARKS,
    DeviceCorruption,
    Mark,
    RegionTotals,
    ScoringPlan,
)
from segrely.schemas.results.calibration import BAND_DILATION, COUNTS_SHAPE, LEVEL_BY_BITS, LEVELS

# MERGED corruptions:
# The standard study's corruptions in torch. `prep/corruptions` defines them, and tests compare.


def corrupted(
    scans: ScanTensors, floors: Sequence[float], recipe: DeviceCorruption, draw: torch.Tensor
) -> tuple[ScanTensors, torch.Tensor]:
    """Rounded as prepared files are, with the change that `Strength` records."""
    channels, changes, level = [], [], recipe.level
    for number, floor in enumerate(floors):
        clean = scans.values[number].double() - floor
        spread = clean.std(correction=0)
        if recipe.kind == "noise":
            values = clean + level * spread * draw[number].double()
        elif recipe.kind == "bias":
            values = clean * (1 + level * draw)
        elif recipe.kind == "blur":
            # In float32, as the host takes the floor from its scan.
            box = scans.in_box(scans.values[number] - floor).double()
            values = _blurred(box, draw).take(scans.places)
        else:
            low, span = clean.min(), clean.max() - clean.min()
            values = torch.where(span > 0, low + span * ((clean - low) / span) ** level, clean)
        change = (values - clean).square_().mean().sqrt() / spread
        changes.append(torch.where(spread > 0, change, 0))
        channels.append(_rounded(values + floor))
    return replace(scans, values=torch.stack(channels)), torch.stack(changes).mean()


def _blurred(box: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    reach = len(weights) // 2
    for axis, length in enumerate(box.shape):
        smooth = box * weights[reach]
        for shift in range(1, min(reach + 1, length)):
            for target, source in ((0, shift), (shift, 0)):
                part = box.narrow(axis, source, length - shift)
                smooth.narrow(axis, target, length - shift).addcmul_(part, weights[reach + shift])
        box = smooth
    return box


def _rounded(values: torch.Tensor) -> torch.Tensor:
    """`round_intensities`, and back to float32."""
    slope = (values.abs().max() / torch.iinfo(torch.int16).max).float()
    slope = torch.where(slope > 0, slope, 1)
    steps = (values / slope.double()).round_()
    return torch.where(steps == 0, values.sign(), steps).float().mul_(slope)


# MERGED totals:
# Reducing a region's maps to the totals of its scores, in torch. Tests compare it with numpy's.


@dataclass(frozen=True, eq=False)
class Tables:
    """Those of a `ScoringPlan`, on the device."""

    filter_steps: torch.Tensor
    summands: Sequence[torch.Tensor]


def region_totals(
    maps: Sequence[torch.Tensor],
    is_predicted: torch.Tensor,
    marks: torch.Tensor,
    box: Box,
    plan: ScoringPlan,
    tables: Tables,
) -> RegionTotals:
    """All tensors are (k, j, i) in `box`. `is_predicted` is the region in the mask."""
    bits = _bits(maps[0]).view(-1)
    cells = tables.filter_steps.index_select(0, bits).view(marks.shape) * 8
    for factor, chosen in (
        (1, _has(marks, Mark.TRUE)),
        (2, is_predicted),
        (4, _has(marks, Mark.BRAIN)),
    ):
        cells.add_(chosen, alpha=factor)
    filtered = torch.bincount(cells.view(-1), minlength=8 * (int(plan.filter_steps.max()) + 1))

    near = _dilated(maps[0] >= 0, plan.dilation)
    relevant = near | _has(marks, Mark.NEAR_TRUE)
    places = relevant.view(-1).nonzero()[:, 0]
    signals, own, is_near = (
        [each.take(places) for each in maps],
        marks.take(places),
        near.take(places),
    )
    wrong = (signals[0] >= 0) != _has(own, Mark.TRUE)
    signals[0] = -signals[0].abs()
    tallied = own % int(Mark.WRONG) + wrong * int(Mark.WRONG) + is_near * int(Mark.NEAR_PREDICTION)
    keys = [signal.long() * TALLIED_MARKS + tallied for signal in signals]

    sampled = None
    if plan.voxels is not None and len(places) > plan.voxels:
        drawn = random_stream(plan.seed, "voxels").choice(len(places), plan.voxels, replace=False)
        sampled = [_tally(each[torch.from_numpy(drawn).to(each.device)]) for each in keys]
    by_level = _by_level(bits, is_predicted, _has(marks, Mark.TRUE))
    counts = [_tally(each) for each in keys], sampled, filtered.cpu().numpy(), by_level
    if not plan.has_units:
        return RegionTotals(*counts, None, (), ())

    summands = (
        table.take(_bits(s).long()) for table, s in zip(tables.summands, signals, strict=False)
    )
    rows = torch.stack([torch.ones_like(places), wrong.long(), *summands])
    by_domain = (places, rows), (places[is_near], rows[:, is_near])
    domains = Crop.at(box, (relevant.byte() + near).cpu().numpy().T)
    patches = [_by_patch(*each, box, plan.patch_voxels) for each in by_domain]
    return RegionTotals(
        *counts, domains, patches, [_by_run(*each, marks.shape[2]) for each in by_domain]
    )


def _by_level(bits: torch.Tensor, is_predicted: torch.Tensor, is_true: torch.Tensor) -> Array:
    kinds = (_dilated(is_predicted, BAND_DILATION).byte() + is_predicted) * 2 + is_true
    cells = _levels_on(bits.device).index_select(0, bits).add_(kinds.reshape(-1), alpha=LEVELS)
    return torch.bincount(cells, minlength=math.prod(COUNTS_SHAPE)).view(COUNTS_SHAPE).cpu().numpy()


@cache
def _levels_on(device: torch.device) -> torch.Tensor:
    return torch.tensor(LEVEL_BY_BITS, device=device)


def _has(marks: torch.Tensor, mark: Mark) -> torch.Tensor:
    return (marks & int(mark)) > 0


def _bits(stored: torch.Tensor) -> torch.Tensor:
    return stored.int() & 0xFFFF


def _dilated(mask: torch.Tensor, passes: int) -> torch.Tensor:
    for _ in range(passes):
        wide = mask.clone()
        for axis, length in enumerate(mask.shape):
            wide.narrow(axis, 1, length - 1).logical_or_(mask.narrow(axis, 0, length - 1))
            wide.narrow(axis, 0, length - 1).logical_or_(mask.narrow(axis, 1, length - 1))
        mask = wide
    return mask


def _tally(keys: torch.Tensor) -> Array:
    return torch.stack(torch.unique(keys, return_counts=True)).cpu().numpy()


def _by_patch(places: torch.Tensor, rows: torch.Tensor, box: Box, size: int) -> Array:
    """Patches tile the whole image from its first voxel."""
    patch, count = torch.zeros_like(places), 1
    for span in box:
        length, offset = span.stop - span.start, span.start % size
        patch += (places % length + offset) // size * count
        places, count = places // length, count * ((length + offset) // size + 1)
    sums = rows.new_zeros((len(rows), count)).index_add_(1, patch, rows)
    return sums[:, sums[0] > 0].cpu().numpy()


def _by_run(places: torch.Tensor, rows: torch.Tensor, row_length: int) -> Array:
    is_last = (places % row_length == row_length - 1) | (places.roll(-1) != places + 1)
    totals = rows.cumsum(dim=1)[:, is_last]
    sums = totals.diff(dim=1, prepend=rows.new_zeros((len(rows), 1)))
    return torch.cat([sums, places[is_last][None]]).cpu().numpy()


class ResidentCase:
    """Its tensors follow the device that they are used on, which changes if memory runs short."""

    def __init__(
        self, scans: ScanTensors, floors: Sequence[float], plan: ScoringPlan, task: Task
    ) -> None:
        self._task = task
        self._scans, self._floors, self._plan = scans, floors, plan
        self._box = next(iter(plan.marks.values())).box
        self._marks = {r: torch.tensor(marks.values.T) for r, marks in plan.marks.items()}
        self._tables = [torch.tensor(plan.filter_steps).int(), *map(torch.tensor, plan.summands)]
        self.crop, self._draw = scans.crop, torch.empty(0)

    def sample(
        self, recipe: DeviceCorruption, device: torch.device
    ) -> tuple[ScanTensors, torch.Tensor | None]:
        """With the change that the recipe made."""
        self._scans = self._scans.to(device)
        if recipe.kind == CLEAN.kind:
            return self._scans, None
        self._draw = (self._draw if recipe.draw is None else torch.tensor(recipe.draw)).to(device)
        return corrupted(self._scans, self._floors, recipe, self._draw)

    def totals(self, reduced: Reduced, pruned: Crop | None, box: Box) -> dict[str, RegionTotals]:
        """`pruned` is the mask after post-processing, if any, and `box` is the sample's."""
        labels = reduced.mask if pruned is None else torch.tensor(pruned.values.T).to(reduced.mask)
        self._marks = {region: each.to(labels.device) for region, each in self._marks.items()}
        self._tables = [each.to(labels.device) for each in self._tables]
        tables, within = (
            Tables(self._tables[0], self._tables[1:]),
            relative(box, [s.start for s in self._box]),
        )

        def widened_with(fill: int, crop: torch.Tensor) -> torch.Tensor:
            whole = crop.new_full([span.stop - span.start for span in self._box[::-1]], fill)
            whole[within[::-1]] = crop
            return whole

        labels, totals = widened_with(0, labels), {}
        for number, (region, marks) in enumerate(self._marks.items()):
            maps = [widened_with(NEVER, kind[number]) for kind in reduced.maps]
            is_predicted = reduce(
                torch.logical_or, (labels == each for each in self._task.region_labels[region])
            )
            totals[region] = region_totals(maps, is_predicted, marks, self._box, self._plan, tables)
        return totals
