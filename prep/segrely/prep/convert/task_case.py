"""Converting one case of any task in memory, on the native grid of its first channel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from segrely.core.cases.case_files import REFERENCE
from segrely.core.cases.scans import checksum_of
from segrely.core.errors import InputError, listed
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.task.task import CT, PET, Task, TaskChannel
from segrely.prep.convert import suv
from segrely.prep.convert.alignment import share_within
from segrely.prep.convert.dicom_files import read_header, read_scan, reading
from segrely.prep.convert.key import patient_of
from segrely.prep.convert.painting import Painted, Painter
from segrely.prep.convert.registration import resampled_scan
from segrely.prep.convert.roles import PREDICTION, UNCONFIRMED
from segrely.prep.convert.series import Series
from segrely.prep.convert.task_plans import TaskPlan
from segrely.schemas.cohort.conversion import Conversion, Matrix, Native, ScanFit, StoredGrid

_AIR_HU = -1024
_WHOLE, _LEAST_COVERAGE = 0.97, 0.5
_POINTS_ALONG = 24
_STILL: Matrix = ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1))

FilesOf = Callable[[Series], Sequence[Path]]


@dataclass(frozen=True, eq=False)
class TaskCase:
    """A case's volumes on its first channel's grid, and the record of how they got there."""

    # By role.
    scans: Mapping[str, Volume]
    reference: Painted | None
    # By program.
    predictions: Mapping[str, Painted]
    record: Conversion


def scale_of(series: Series, files_of: FilesOf) -> suv.Scale:
    """Read how a PET series is scaled."""
    with reading(series.source):
        return suv.scale_of([read_header(path) for path in files_of(series)])


@dataclass(frozen=True, eq=False)
class TaskConverter:
    """Converts cases for one task. `pet_unit` is that of every PET in the cohort."""

    task: Task
    files_of: FilesOf
    scratch: Path
    pet_unit: str = suv.SUV

    def convert(self, plan: TaskPlan) -> TaskCase:
        """Read a case's scans and structures."""
        remarks, first = _Remarks(), plan.scans[self.task.roles[0]]
        scans: dict[str, Volume] = {}
        fits, grids = {}, {}
        for channel in self.task.channels:
            series = plan.scans[channel.role]
            scan = self._in_unit(plan.case, channel, series, remarks)
            grids[series.code] = scan.grid
            grid, coverage = grids[first.code], 1.0
            if series is not first:
                coverage = share_within(scan.grid, _points(grid))
                remarks.of_channel(plan, channel, first, coverage)
            stored = StoredGrid.of(scan.grid)
            fits[channel.role] = ScanFit(series.code, stored, _STILL, 0, coverage, None)
            scans[channel.role] = _on_grid(scan, grid, _AIR_HU if channel.kind == CT else 0)

        def grid_of(series: Series) -> Grid:
            if series.code not in grids:
                grids[series.code] = read_scan(series, self.files_of(series), self.scratch).grid
            return grids[series.code]

        painter = Painter(self.task, plan, self.files_of, grid_of)
        masks = {name: painter.painted(name) for name in dict.fromkeys(s.output for s in plan.sets)}
        reference = masks.pop(REFERENCE, None)
        if reference:
            remarks.of_reference(plan, reference, self.task, grids)
        for program, mask in masks.items():
            remarks.of_prediction(program, mask, self.task)
        units = {CT: "HU", PET: self.pet_unit}
        native = Native(
            {channel.role: units.get(channel.kind, "") for channel in self.task.channels},
            reference.record if reference else None,
            {program: masks[program].record for program in sorted(masks)},
            tuple(remarks.notes),
        )
        record = Conversion(
            *(patient_of(plan.case), first.group, fits, None, None),
            has_own_brain_mask=False,
            has_reference=reference is not None,
            doubts=tuple(remarks.doubts),
            checksum=checksum_of([scan.reoriented("LPS") for scan in scans.values()]),
            native=native,
        )
        return TaskCase(scans, reference, masks, record)

    def _in_unit(
        self, case: str, channel: TaskChannel, series: Series, remarks: "_Remarks"
    ) -> Volume:
        scan = read_scan(series, self.files_of(series), self.scratch)
        if channel.kind != PET:
            return scan
        scale = scale_of(series, self.files_of)
        if self.pet_unit == suv.SUV and scale.to_suv:
            return Volume(scan.stored * np.float32(scale.to_suv), scan.grid)
        if scale.stored_unit != self.pet_unit:
            why = f"cannot be made SUV, as {scale.obstacle}" if scale.obstacle else "is in SUV"
            cause = f"its PET {why}, and the cohort's other PET are in {self.pet_unit}."
            fix = "Export it with the weight, the dose and the times. Or give it another --out."
            raise InputError(case, cause, fix)
        why = scale.obstacle or "earlier cases could not be"
        remarks.doubts.append(f"{channel.name} is in {self.pet_unit} and not in SUV, as {why}.")
        return scan


@dataclass
class _Remarks:
    """A doubt stops a study. One with the word "reference" does so only while that is scored."""

    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def of_channel(self, plan: TaskPlan, channel: TaskChannel, first: Series, share: float) -> None:
        """Remark on how a further channel lies against the first."""
        if not share:
            cause = f"its {channel.name} does not overlap its first channel."
            raise InputError(plan.case, cause, "Export it registered to the first channel.")
        if not (first.shares_frame_with(plan.scans[channel.role]) or channel.role in plan.aligned):
            self.doubts.append(
                f"{channel.name} does not share the first channel's coordinate system, and was "
                "laid over it unregistered. If the picture shows that they meet, write yes under "
                "`aligned` in its row of series.csv."
            )
        if share < _WHOLE:
            is_grave = share < _LEAST_COVERAGE and channel.role not in plan.aligned
            said = (
                f"{channel.name} misses {1 - share:.0%} of the first channel, and is empty there."
            )
            (self.doubts if is_grave else self.notes).append(said)

    def of_reference(
        self, plan: TaskPlan, mask: Painted, task: Task, grids: Mapping[str, Grid]
    ) -> None:
        """Remark on who drew the reference, on what it lacks, and on where it lies."""
        self.doubts += [
            f"It is not known who drew the reference: {each.unconfirmed}. In series.csv, change "
            f"`{UNCONFIRMED}` to `{REFERENCE}` if a clinician drew or checked it, or else to "
            f"`{PREDICTION}`."
            for each in plan.sets
            if each.unconfirmed
        ]
        self.doubts += [f"The reference{doubt}." for doubt in mask.doubts]
        self.notes += [f"In the reference, {overlap}." for overlap in mask.overlaps]
        if missing := mask.record.missing:
            self.notes.append(f"Not contoured, and so not scored: {listed(missing, len(missing))}.")
        self.doubts += _uncovered(plan, mask.labels, task, grids)

    def of_prediction(self, program: str, mask: Painted, task: Task) -> None:
        """Remark on a program's mask, whose faults are no reason to stop a study."""
        self.notes += [f"The mask of {program}{doubt}." for doubt in mask.doubts]
        self.notes += [f"In the mask of {program}, {overlap}." for overlap in mask.overlaps]
        if missing := mask.record.missing:
            names = listed(missing, len(task.labels))
            self.notes.append(f"Left out by {program}, and so scored as not found: {names}.")


def _uncovered(
    plan: TaskPlan, labels: Volume, task: Task, grids: Mapping[str, Grid]
) -> Iterator[str]:
    if not task.channels[1:] or not (voxels := np.argwhere(labels.stored[::2, ::2])).size:
        return
    points = labels.grid.affine @ np.vstack([(voxels * [2, 2, 1]).T, np.ones(len(voxels))])
    for channel in task.channels[1:]:
        if (share := share_within(grids[plan.scans[channel.role].code], points)) < _WHOLE:
            yield f"{1 - share:.0%} of the reference lies beyond {channel.name}."


def _points(grid: Grid) -> Array:
    """Spread points evenly through a grid, as columns in RAS millimetres."""
    shares = (np.indices((_POINTS_ALONG,) * 3).reshape(3, -1).T + 0.5) / _POINTS_ALONG
    return np.asarray(
        grid.affine @ np.vstack([(shares * grid.shape - 0.5).T, np.ones(len(shares))])
    )


def _on_grid(scan: Volume, grid: Grid, fill: int) -> Volume:
    """Resample a scan unless it is on the grid. Whole numbers are stored in 16 bits."""
    if not scan.grid.matches(grid):
        raised = Volume(scan.stored - np.float32(fill), scan.grid) if fill else scan
        return Volume(resampled_scan(raised, grid).stored + np.float32(fill), grid)
    with np.errstate(invalid="ignore"):
        whole = scan.stored.astype(np.int16)
    return Volume(whole if np.array_equal(whole, scan.stored) else scan.stored, grid)
