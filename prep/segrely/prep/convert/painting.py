"""Painting the structures of RTSTRUCT and SEG files into one map of a task's labels.

Where structures overlap, the higher label counts, as in a folder with a file for each structure.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.task.task import Task
from segrely.prep.convert import seg_reading
from segrely.prep.convert.dicom_files import read_header, reading
from segrely.prep.convert.masks import Candidates, placed
from segrely.prep.convert.registration import resampled_labels
from segrely.prep.convert.rtstruct_reading import mask_of, read_structure_set
from segrely.prep.convert.series import SEG, Series
from segrely.prep.convert.task_plans import SetPlan, TaskPlan
from segrely.schemas.cohort.conversion import DrawnMask

# A label, its voxels on the case's grid, and what is doubtful about them.
_Part = tuple[int, Array, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Painted:
    """A label map, and what a person should know of it."""

    labels: Volume
    record: DrawnMask
    # The values of the labels that it has no structure for.
    missing: tuple[int, ...]
    # Each goes on from the mask's name, as in "'s liver reaches beyond the scan".
    doubts: Sequence[str]
    overlaps: Sequence[str]


@dataclass(frozen=True, eq=False)
class Painter:
    """Paints the masks of one case on the grid of its first channel."""

    task: Task
    plan: TaskPlan
    files_of: Callable[[Series], Sequence[Path]]
    grid_of: Callable[[Series], Grid]

    @property
    def _first(self) -> Series:
        return self.plan.scans[self.task.roles[0]]

    def painted(self, output: str) -> Painted:
        """Paint the reference, or the mask of the program of that name."""
        grid, names = self.grid_of(self._first), self.task.labels
        sets = [each for each in self.plan.sets if each.output == output]
        masks: dict[int, Crop] = {}
        doubts = [doubt for each in sets for doubt in self._doubts_of_place(each)]
        for each in sets:
            parts = self._segments(each) if each.series.modality == SEG else self._contours(each)
            for label, mask, own in parts:
                doubts += [f"'s {names[label]} {doubt}" for doubt in own]
                if mask.any():
                    part = Crop(mask).trimmed()
                    masks[label] = Crop(part.values.copy(), part.origin)
                elif output == REFERENCE and not own:
                    doubts.append(f"'s {names[label]} fills no voxel of the first channel")
        labels = Crop(np.zeros(grid.shape, np.uint8, order="F"))
        for label, part in sorted(masks.items()):
            labels.within(part.box)[part.values] = label
        voxel_ml, volumes, overlaps = math.prod(grid.spacing_mm) / 1000, {}, []
        for label, part in sorted(masks.items()):
            counts = np.bincount(labels.within(part.box)[part.values], minlength=label + 1)
            volumes[names[label]] = round(float(counts[label] * voxel_ml), 3)
            for other in (int(each) for each in np.flatnonzero(counts) if each != label):
                share, size = counts[other] / counts.sum(), np.count_nonzero(masks[other].values)
                percent = float(f"{100 * share:.2g}")
                overlaps.append(f"{names[label]} loses {percent:g}% to {names[other]}")
                # An organ may well be mostly tumour, which then is the smaller of the two.
                if share > 0.5 and counts.sum() <= size:
                    hidden = f"'s {names[label]} is mostly hidden by {names[other]}"
                    doubts.append(f"{hidden}: give the inner structure the higher label")
        absent = {label for each in sets for label in each.absent}
        missing = tuple(label for label in names if label not in masks and label not in absent)
        codes = tuple(each.series.code for each in sets)
        record = DrawnMask(codes, volumes, tuple(names[label] for label in missing))
        return Painted(Volume(labels.values, grid), record, missing, doubts, overlaps)

    def _doubts_of_place(self, drawn: SetPlan) -> Iterator[str]:
        """Refuse a set whose coordinates are not the case's, and doubt one of another scan."""
        roles = [role for role, series in self.plan.scans.items() if series == drawn.scan]
        # A channel of other coordinates is doubted itself, and its structures move with it.
        is_placed = roles or self._first.shares_frame_with(drawn.scan or drawn.series)
        if not is_placed:
            cause = f"the series {drawn.series} was drawn in other coordinates than its scans have."
            fix = (
                "Export the scan that it was drawn on, and give that its role. If an anonymiser "
                "has only changed the identifiers, name its channel under `drawn_on`."
            )
            raise InputError(self.plan.case, cause, fix)
        if not (roles or drawn.is_named):
            yield (
                " was drawn on a series that is none of the channels, so the organs may have "
                "moved: give that series its role, or name a channel under `drawn_on`"
            )

    def _contours(self, drawn: SetPlan) -> Iterator[_Part]:
        content = read_structure_set(self.files_of(drawn.series)[0])
        structures, grid = {s.number: s for s in content.structures}, self.grid_of(self._first)
        scan = drawn.scan or self._first
        frame = "" if drawn.is_named else scan.frame_of_reference
        # A set that lists several series, or none, may have been drawn on any of them.
        is_known = drawn.scan and (drawn.is_named or len(drawn.series.drawn_on_uids) == 1)
        source = self.grid_of(scan) if is_known else None
        for label, numbers in drawn.labels.items():
            mask, doubts = None, list[str]()
            for number in numbers:
                part = mask_of(content, structures[number], grid, frame, drawn_on=source)
                mask = part.mask if mask is None else mask | part.mask
                doubts += part.doubts
            if mask is not None:
                yield label, mask, doubts

    def _segments(self, drawn: SetPlan) -> Iterator[_Part]:
        path, scan = self.files_of(drawn.series)[0], drawn.scan or self._first
        grid = self.grid_of(self._first)
        with reading(scan.source):
            slices = seg_reading.Scan.of(self.grid_of(scan), map(read_header, self.files_of(scan)))
        candidates = Candidates({scan.code: slices}, must_fit=not drawn.is_named)
        with reading(path):
            seg = pydicom.dcmread(path)
            for label, numbers in drawn.labels.items():
                drawing = seg_reading.drawing_of(seg, dict.fromkeys(numbers, 1), path, is_part=True)
                # Many programs store frames for a segment that nobody drew.
                if any(frame.values.any() for frame in drawing.frames):
                    mask = placed(drawing, candidates)[0]
                    mask = mask if mask.grid.matches(grid) else resampled_labels(mask, grid)
                    yield label, mask.stored != 0, ()
