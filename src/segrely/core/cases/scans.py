"""Reading the scans of a case."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from isal import isal_zlib

from segrely.core.cases.case_files import FIELD_OF_VIEW, CaseFiles, is_sample_name
from segrely.core.cases.field_of_view import read_field_of_view, within
from segrely.core.errors import InputError
from segrely.core.image.foreground import MaskedChannel
from segrely.core.image.formats import read_grid, read_shape, read_stack, read_volume
from segrely.core.image.headers import is_same_size, require_same_grid
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.task import Task


def grid_of(case: CaseFiles, role: str) -> Grid:
    """Read the grid of one of the case's files from its header."""
    grid = read_grid(case.paths[role], volumes=len(case.task.roles) if role in case.volumes else 1)
    return grid.with_pixel_mm(case.task.pixel_mm)


def check_grids(case: CaseFiles) -> Grid:
    """The grid of the case's first file, after checking from the headers that all share it."""
    first, *others = case.paths
    grid = grid_of(case, first)
    for role in others:
        require_same_grid(case.paths[role], grid_of(case, role), case.paths[first], grid)
    return grid


def largest_voxel_count(cases: Iterable[CaseFiles]) -> int:
    """The size of the largest case, by its first header. A damaged one is reported when read."""
    counts = [0]
    for case in cases:
        with suppress(InputError):
            counts.append(math.prod(read_shape(next(iter(case.paths.values())))[:3]))
    return max(counts)


def read_scans(case: CaseFiles) -> tuple[Volume, ...]:
    """The channels in the task's order, with their axes in LPS order, and 0 outside any view."""
    scans: dict[str, Volume] = {}
    for path in dict.fromkeys(case.scans):
        scans |= read_channels(case, path)
    if FIELD_OF_VIEW in case.paths:
        check_grids(case)
    if view := read_field_of_view(case):
        masked = {role: within(scan, view) for role, scan in scans.items()}
        scans = {r: MaskedChannel(**vars(scan), field_of_view=view) for r, scan in masked.items()}
    empty = empty_channels(case, scans)
    # The corruption that withholds a scan leaves one channel of a prepared sample empty.
    if len(empty) > is_sample_name(case.name):
        raise empty_channel(case, empty[0])
    return tuple(scans[channel] for channel in case.task.roles)


def read_channels(case: CaseFiles, path: Path) -> dict[str, Volume]:
    """The channels that one of the case's files holds, in LPS order."""
    channels = [channel for channel in case.task.roles if case.paths.get(channel) == path]
    if channels[0] in case.volumes:
        stack = read_stack(path, len(case.task.roles))
        return {c: _usable(stack[case.volumes[c]], path, case.task) for c in channels}
    return dict.fromkeys(channels, _usable(read_volume(path), path, case.task))


def empty_channels(case: CaseFiles, scans: Mapping[str, Volume]) -> list[str]:
    """The roles of those that are 0 throughout. A photograph may lack any colour, but not all."""
    empty = [role for role in case.task.roles if role in scans and is_empty(scans[role])]
    return empty[: len(empty) == len(case.task.roles)] if case.task.is_of_photos else empty


def is_empty(scan: Volume) -> bool:
    """Whether every voxel is 0."""
    values = scan.values() if scan.intercept else scan.stored
    # The foreground crosses the middle slice, so the rest is seldom read.
    return not (values[:, :, values.shape[2] // 2].any() or values.any())


def empty_channel(case: CaseFiles, channel: str) -> InputError:
    """The error for a channel in which every voxel is 0."""
    if case.task.is_of_photos:
        where = " within its field of view" * (FIELD_OF_VIEW in case.paths)
        return InputError(case.paths[channel], f"it is all black{where}.", "Export it again.")
    where = f" in its channel {channel}" if channel in case.volumes else ""
    return InputError(case.paths[channel], f"every voxel is 0{where}.", "Export the scan again.")


def checksum_of(scans: Sequence[Volume]) -> int:
    """A CRC-32 of the voxel values, which ties a prediction to the scans that it was made from."""
    checksum = 0
    for scan in scans:
        # A slice at a time, which stays in the CPU's cache.
        for k in range(scan.stored.shape[2]):
            values = replace(scan, stored=scan.stored[:, :, k]).values()
            checksum = isal_zlib.crc32(values.ravel(order="F").data, checksum)
    return checksum


def _usable(scan: Volume, path: Path, task: Task) -> Volume:
    with np.errstate(over="ignore", invalid="ignore"):
        extremes = np.array([scan.stored.min(), scan.stored.max()], np.float64)
        is_finite = np.isfinite((extremes * scan.slope + scan.intercept).astype(np.float32)).all()
    if not is_finite:
        if task.is_of_photos:
            raise InputError(path, "it holds NaN or infinite pixels.", "Set them to 0.")
        cause = "it holds NaN or infinite voxels."
        raise InputError(path, cause, "Set voxels outside the brain to 0.")
    scan = _with_exact_background(scan).reoriented("LPS")
    if not task.is_of_photos:
        return scan
    grid, size = scan.grid.with_pixel_mm(task.pixel_mm), task.pixel_mm or 1
    if grid.shape[2] > 1 or not is_same_size(np.array(grid.spacing_mm), np.array([size, size, 1])):
        cause = "the task is one of 2-D image files, and this is a volume with a size of its own."
        raise InputError(path, cause, "Save it as PNG, or give the task channels such as [MR].")
    return replace(scan, grid=grid)


def _with_exact_background(scan: Volume) -> Volume:
    """Integers with an intercept may have no step at 0, and then the air would be foreground."""
    if not scan.intercept or scan.stored.dtype.kind == "f":
        return scan
    air = scan.stored[0, 0, 0]
    if not 0 < abs(float(air) * scan.slope + scan.intercept) <= abs(scan.slope) * 0.51:
        return scan
    return Volume(np.where(scan.stored == air, np.float32(0), scan.values()), scan.grid)
