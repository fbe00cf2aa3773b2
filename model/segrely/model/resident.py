"""The device path (`--resident`): a case stays on a device while its samples are made and scored.

`prep.corruptions` and `metrics` define the corruptions and the totals. Tests compare with them.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from segrely.core.image.boxes import Box, Crop, relative
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.probability_codes import NEVER, map_crop
from segrely.core.image.volume import Array
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.task import Task
from segrely.model.device.copies import Fetching, fetched, in_step, own_stream, sent
from segrely.model.engine import Engine, Runner
from segrely.model.passes.reduction import Reduced
from segrely.model.passes.samples import ScanArrays
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.device_histograms import (
    COUNTED_MARKS,
    DeviceCorruption,
    RegionTotals,
    ScoringPlan,
    Totalled,
)
from segrely.schemas.predictions.records import Mark, Prediction
from segrely.schemas.predictors import primary
from segrely.schemas.results.calibration import BAND_DILATION, COUNTS_SHAPE, LEVEL_BY_BITS, LEVELS

_CPU = torch.device("cpu")


def corrupted(
    scans: ScanArrays, floors: Sequence[float], corruption: DeviceCorruption, draw: torch.Tensor
) -> tuple[ScanArrays, torch.Tensor]:
    """Corrupt and round scans as prepared files are, and give their `Strength.change`."""
    channels, changes, level = [], [], corruption.level
    for number, floor in enumerate(floors):
        clean = scans.values[number].double() - floor
        spread = clean.std(correction=0)
        if corruption.kind == "noise":
            values = clean + level * spread * draw[number].double()
        elif corruption.kind == "bias":
            values = clean * (1 + level * draw)
        elif corruption.kind == "blur":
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
    """Round as `round_intensities` does, and go back to float32."""
    slope = (values.abs().max() / torch.iinfo(torch.int16).max).float()
    slope = torch.where(slope > 0, slope, 1)
    steps = (values / slope.double()).round_()
    return torch.where(steps == 0, values.sign(), steps).float().mul_(slope)


def _region_totals(
    maps: Sequence[torch.Tensor],
    is_predicted: torch.Tensor,
    marks: torch.Tensor,
    box: Box,
    plan: ScoringPlan,
    tables: Sequence[torch.Tensor],
) -> Fetching[RegionTotals]:
    """Count what a region's scores need. Maps, mask and marks are (k, j, i) in `box`.

    `nonzero`, `unique`, `bincount` and indexing by a mask would each wait for the device. So the
    sizes of results are fetched first.
    """
    bits, (filter_steps, *summed) = _bits(maps[0]).view(-1), tables
    cells = filter_steps.index_select(0, bits).view(marks.shape) * 8
    is_true = _has(marks, Mark.TRUE)
    for factor, chosen in ((1, is_true), (2, is_predicted), (4, _has(marks, Mark.FOREGROUND))):
        cells.add_(chosen, alpha=factor)
    filtered = _counts(cells, 8 * (int(plan.filter_steps.max()) + 1))
    by_level = _by_level(bits, is_predicted, is_true)
    near = _dilated(maps[0] >= 0, plan.dilation)
    relevant = near | _has(marks, Mark.NEAR_TRUE)
    del bits, cells, is_true  # All regions wait here together.
    size, by_step, level_counts = yield [relevant.sum(), filtered, by_level]

    places = _places(relevant.view(-1), size)
    signals = [each.take(places) for each in maps]
    own, is_near = marks.take(places), near.take(places)
    wrong = (signals[0] >= 0) != _has(own, Mark.TRUE)
    signals[0] = -signals[0].abs()
    counted = own % int(Mark.WRONG) + wrong * int(Mark.WRONG) + is_near * int(Mark.NEAR_PREDICTION)
    keys = [signal.long() * COUNTED_MARKS + counted for signal in signals]

    if plan.voxels is not None and len(places) > plan.voxels:
        drawn = random_stream(plan.seed, "voxels").choice(len(places), plan.voxels, replace=False)
        chosen = sent(torch.from_numpy(drawn), places.device)
        keys += [each.take(chosen) for each in keys]
    works = [_histogram(each) for each in keys]

    dense = []
    if plan.has_units:
        summands = (table.take(_bits(s).long()) for table, s in zip(summed, signals, strict=False))
        rows = torch.stack([torch.ones_like(places), wrong.long(), *summands])
        by_domain = rows, rows * is_near
        works += [_by_run(places, each, marks.shape[2]) for each in by_domain]
        patches = [_by_patch(places, each, box, plan.patch_voxels) for each in by_domain]
        dense = [relevant.byte() + near, *patches]
    sizes = yield [is_last.sum() for is_last, _ in works]

    totals = [
        torch.index_select(columns, 1, _places(is_last, size))
        for (is_last, columns), size in zip(works, sizes, strict=True)
    ]
    arrays = yield [*totals, *dense]
    # The last row names a group, and the others are running sums.
    sums = [np.vstack([np.diff(each[:-1], prepend=0), each[-1:]]) for each in arrays[: len(works)]]
    histograms = [each[::-1] for each in sums[: len(keys)]]
    found = histograms[: len(maps)], histograms[len(maps) :] or None, by_step, level_counts
    if not plan.has_units:
        return RegionTotals(*found, None, (), ())
    domains, *by_patch = arrays[len(works) :]
    by_patch = [each[:, each[0] > 0] for each in by_patch]
    return RegionTotals(*found, Crop.at(box, domains.T), by_patch, sums[len(keys) :])


def _places(chosen: torch.Tensor, count: Array) -> torch.Tensor:
    """`nonzero` of a vector, without its wait for the count."""
    ranks = torch.arange(1, int(count) + 1, device=chosen.device)
    return torch.searchsorted(chosen.cumsum(0), ranks)


def _counts(cells: torch.Tensor, length: int) -> torch.Tensor:
    """`bincount`, without its waits for the least and the largest value."""
    return torch.histc(cells.double(), length, -0.5, length - 0.5).long()


def _by_level(
    bits: torch.Tensor, is_predicted: torch.Tensor, is_true: torch.Tensor
) -> torch.Tensor:
    kinds = (_dilated(is_predicted, BAND_DILATION).byte() + is_predicted) * 2 + is_true
    cells = _levels_on(bits.device).index_select(0, bits).add_(kinds.reshape(-1), alpha=LEVELS)
    return _counts(cells, math.prod(COUNTS_SHAPE)).view(COUNTS_SHAPE)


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


def _histogram(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort the keys. Give where each group of equal ones ends, and the running count and key."""
    keys = keys.sort().values
    is_last = keys.roll(-1) != keys
    is_last[-1:].fill_(True)
    return is_last, torch.stack([torch.arange(1, len(keys) + 1, device=keys.device), keys])


def _by_patch(places: torch.Tensor, rows: torch.Tensor, box: Box, size: int) -> torch.Tensor:
    """Sum the rows by patch. Patches tile the whole image from its first voxel."""
    patch, count = torch.zeros_like(places), 1
    for span in box:
        length, offset = span.stop - span.start, span.start % size
        patch += (places % length + offset) // size * count
        places, count = places // length, count * ((length + offset) // size + 1)
    return rows.new_zeros((len(rows), count)).index_add_(1, patch, rows)


def _by_run(
    places: torch.Tensor, rows: torch.Tensor, row_length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give where each run ends, and the running sums and place. Columns of 0 are in no run."""
    is_counted = rows[0] > 0
    goes_on = (places.roll(-1) == places + 1) & is_counted.roll(-1)
    is_last = is_counted & ((places % row_length == row_length - 1) | ~goes_on)
    return is_last, torch.cat([rows.cumsum(dim=1), places[None]])


class _ResidentCase:
    """A case's tensors. They follow the device in use, which changes if memory runs short."""

    def __init__(
        self, scans: ScanArrays, floors: Sequence[float], plan: ScoringPlan, runner: Runner
    ) -> None:
        self._scans, self._floors, self._plan = scans, floors, plan
        self._box = next(iter(plan.marks.values())).box
        self._marks = {r: torch.tensor(marks.values.T) for r, marks in plan.marks.items()}
        self._tables = [torch.tensor(plan.filter_steps).int(), *map(torch.tensor, plan.summands)]
        self.crop, self.runner, self._draw = scans.crop, runner, torch.empty(0)

    def sample(
        self, corruption: DeviceCorruption, device: torch.device
    ) -> tuple[ScanArrays, torch.Tensor | None]:
        """The corrupted scans, and the change that the corruption made."""
        self._scans = self._scans.to(device)
        if corruption.kind == CLEAN.kind:
            return self._scans, None
        draw = self._draw if corruption.draw is None else torch.tensor(corruption.draw)
        self._draw = sent(draw, device)
        return corrupted(self._scans, self._floors, corruption, self._draw)

    def totals(
        self, reduced: Reduced, pruned: Crop | None, box: Box, task: Task
    ) -> dict[str, RegionTotals]:
        """Each region's totals of a sample in `box`. `pruned` is any post-processed mask."""
        device = reduced.mask.device
        labels = reduced.mask if pruned is None else sent(torch.tensor(pruned.values.T), device)
        self._marks = {region: sent(each, device) for region, each in self._marks.items()}
        self._tables = tables = [sent(each, device) for each in self._tables]
        within = relative(box, [span.start for span in self._box])

        def widened_with(fill: int, crop: torch.Tensor) -> torch.Tensor:
            whole = crop.new_full([span.stop - span.start for span in self._box[::-1]], fill)
            whole[within[::-1]] = crop
            return whole

        labels, works = widened_with(0, labels), []
        for number, (region, marks) in enumerate(self._marks.items()):
            maps = [widened_with(NEVER, kind[number]) for kind in reduced.maps]
            mask = reduce(torch.logical_or, (labels == each for each in task.region_labels[region]))
            works.append(_region_totals(maps, mask, marks, self._box, self._plan, tables))
        return dict(zip(self._marks, in_step(works), strict=True))


class ResidentEngine(Engine):
    """An engine that is also a `CaseKeeper`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cases: dict[int, _ResidentCase] = {}
        self._last: dict[int, tuple[Reduced, Crop]] = {}
        self._keys, self._keeping = itertools.count(), threading.Lock()

    def keep(self, scans: CroppedScans, floors: Sequence[float], plan: ScoringPlan) -> int:
        """Take a case in, and return its key. It stays with the runner that has the fewest."""
        tensors = ScanArrays.of(scans, _CPU)
        with self._keeping:
            taken = [case.runner for case in list(self._cases.values())]
            runner = min(self.runners, key=taken.count)
            self._cases[key := next(self._keys)] = _ResidentCase(tensors, floors, plan, runner)
        return key

    def total(
        self, key: int, sample: DeviceCorruption | CroppedScans, name: str
    ) -> tuple[dict[str, Totalled], dict[str, list[float]], float | None]:
        """Run a sample, for each predictor's result, the members' Dice and `Strength.change`."""
        case, change = self._cases[key], None
        self._last.pop(key, None)

        def on(device: torch.device) -> ScanArrays:
            nonlocal change
            if not isinstance(sample, DeviceCorruption):
                return ScanArrays.of(sample, _CPU).to(device)
            scans, change = case.sample(sample, device)
            return scans

        outputs, results = self._run(on, case.runner), dict[str, Totalled]()
        crop = case.crop if isinstance(sample, DeviceCorruption) else sample
        with self.times("totals"), torch.inference_mode(), own_stream(outputs.device):
            more = [] if change is None else [change]
            masks, member_dice, changes = self._fetch(outputs, crop, name, more)
            for predictor, reduced in outputs.by_predictor.items():
                labels = masks[predictor]
                pruned = labels if self._steps else None
                try:
                    totals = case.totals(reduced, pruned, crop.foreground.box, self.task)
                except torch.OutOfMemoryError:
                    on_host = Reduced(reduced.mask.cpu(), tuple(m.cpu() for m in reduced.maps))
                    totals = case.totals(on_host, pruned, crop.foreground.box, self.task)
                results[predictor] = labels.trimmed(), totals
            self._last[key] = outputs.by_predictor[primary(results)], crop.foreground
        return results, member_dice, next((round(float(each), 6) for each in changes), None)

    def maps_at(self, key: int, index: int) -> Prediction:
        """One axial slice of the maps of the last sample's primary predictor."""
        reduced, foreground = self._last[key]
        i, j, k = foreground.origin
        depth = min(max(index - k, 0), foreground.values.shape[2] - 1)
        labels = Crop(np.zeros((1, 1, 1), np.uint8), (i, j, k + depth))
        with own_stream(reduced.mask.device):
            maps = fetched([each[:, depth : depth + 1] for each in reduced.maps])
        return Prediction(labels, *self._crops(maps, labels))

    def least_sure(self, key: int) -> Crop:
        """The log-odds of each voxel's least sure region in those maps, made negative."""
        reduced, foreground = self._last[key]
        with own_stream(reduced.mask.device):
            (least,) = fetched([reduced.maps[0].abs().amin(0).neg_()])
        return map_crop(least.T, foreground.origin)

    def drop(self, key: int) -> None:
        """Free the memory of a case."""
        del self._cases[key], self._last[key]
