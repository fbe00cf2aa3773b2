"""Reading every voxel of a raw case, to find all its problems in one pass."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from isal import isal_zlib

from segrely.core.cases import quality
from segrely.core.cases.case_files import (
    FIELD_OF_VIEW,
    FURTHER_RATERS,
    RATERS,
    REFERENCE,
    CaseFiles,
    role_names,
)
from segrely.core.cases.field_of_view import read_field_of_view, within
from segrely.core.cases.quality import (
    ORIENTATION,
    SCAN_KIND,
    Z_SCORED_SCANS,
    QualityWarning,
)
from segrely.core.cases.scans import empty_channel, empty_channels, grid_of, read_channels
from segrely.core.errors import InputError, collect_errors
from segrely.core.image.boxes import Crop, bounding_box, voxels_in
from segrely.core.image.foreground import field_of_view_of, foreground_of, is_fill
from segrely.core.image.headers import require_same_grid
from segrely.core.image.volume import Array, Grid, Mask, Volume
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.labels import read_further_rater, read_reference
from segrely.core.task.raters import RaterMask
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import CT, IGNORE, MR, NONZERO, LabelVolume, Task, TaskChannel
from segrely.core.task.unlabelled import UNLABELLED
from segrely.prep.corruptions.channel import is_centred
from segrely.prep.intake import quality_checks
from segrely.prep.intake.quality_checks import ALIGN, contradiction, fits_kind
from segrely.prep.intake.rater_checks import rater_warnings
from segrely.schemas.cohort.conversion import folder_of
from segrely.schemas.cohort.doubts import conversion_warnings

Digest = tuple[int, ...]
# Shares of a reference that lie outside the foreground.
_CERTAINLY_OUTSIDE, _LIKELY_OUTSIDE = 0.5, 0.1


@dataclass
class Inspection:
    """What reading one case has shown."""

    # These make the case certainly bad.
    problems: list[InputError] = field(default_factory=list)
    warnings: list[QualityWarning] = field(default_factory=list)
    scheme: Scheme | None = None
    # By role, of the voxel values alone.
    digests: dict[str, Digest] = field(default_factory=dict)
    # Of all that a result depends on, however the files spell it.
    fingerprint: str = ""
    # Without the mark of z-scored scans, as in the receipts of sites with numbered samples.
    unmarked_fingerprint: str = ""
    # Whether the corruptions measure some scan from its darkest voxel.
    has_floor: bool = False
    # Whether its reference holds the ignore label.
    is_partial: bool = False
    # The labels that nobody drew in it.
    unlabelled: tuple[int, ...] = ()
    foreground_voxels: int = 0
    is_flat: bool = False
    seconds: float = 0.0


def inspect_case(files: CaseFiles, scheme: Scheme | None) -> Inspection:
    """Read a case, whose `files` may be incomplete, and note every problem without raising."""
    found, started = Inspection(), time.monotonic()
    readable = _roles_with_headers(files, found.problems)
    volumes: dict[str, Volume] = {}
    masks: dict[str, LabelVolume] = {}
    view: Crop | None = None
    for path in dict.fromkeys(files.paths[role] for role in readable if role in files.task.roles):
        with collect_errors(found.problems):
            volumes |= read_channels(files, path)
    found.problems += [empty_channel(files, role) for role in empty_channels(files, volumes)]
    with collect_errors(found.problems):
        if FIELD_OF_VIEW in readable and (view := read_field_of_view(files)) and not found.problems:
            grid = grid_of(files, FIELD_OF_VIEW).reoriented("LPS")
            volumes[FIELD_OF_VIEW] = Volume(view.on_grid(grid.shape).view(np.uint8), grid)
            seen = {role: within(scan, view) for role, scan in volumes.items()}
            found.problems += [empty_channel(files, role) for role in empty_channels(files, seen)]
    if REFERENCE in readable:
        with collect_errors(found.problems):
            folder = next(iter(files.paths.values())).parent
            reference, found.scheme = read_reference(files.reference, scheme, scans_folder=folder)
            masks[REFERENCE], found.is_partial = reference, reference.ignored is not None
            if reference.unlabelled:
                found.digests[UNLABELLED] = found.unlabelled = reference.unlabelled
            for role in (role for role in FURTHER_RATERS if role in readable):
                masks[role] = read_further_rater(files.paths[role], found.scheme)
    volumes |= masks
    for role, mask in masks.items():
        if ignored := mask.ignored:
            name = IGNORE if role == REFERENCE else f"{IGNORE} of {role}"
            found.digests[name] = (*map(int, ignored.origin), *_digest(ignored.values))
    if not found.problems and volumes.keys() >= set(files.task.roles):
        found.warnings += quality.reference_warnings(files) if REFERENCE in volumes else []
        reference_path = files.reference if REFERENCE in volumes else None
        found.warnings += conversion_warnings(folder_of(files.scans[0]), reference_path)
        if len(masks) > 1:
            drawn = {RATERS[role]: RaterMask.of(within(own, view)) for role, own in masks.items()}
            found.warnings += rater_warnings({1: files.reference, **files.further_raters}, drawn)
        _judge_content(files, volumes, found)
    found.seconds = time.monotonic() - started
    return found


def repeated_scans(
    cases: Sequence[CaseFiles], inspections: Mapping[str, Inspection]
) -> dict[str, InputError]:
    """Find, by case, scans that occur twice. Of two whole copies the first is kept, else none."""
    first_with: dict[Digest, tuple[CaseFiles, str]] = {}
    whole: dict[frozenset[Digest], CaseFiles] = {}
    repeated: dict[str, InputError] = {}
    for case in cases:
        digests = {channel: inspections[case.name].digests[channel] for channel in case.task.roles}
        if (original := whole.setdefault(frozenset(digests.values()), case)) is not case:
            same = "the same image" if case.task.is_of_photos else "the same scans"
            cause = f"case {case.name} is a duplicate of {original.name}: they hold {same}."
            fix = "Remove one, or the patient counts twice."
            repeated[case.name] = InputError(case.scans[0], cause, fix)
            continue
        if case.task.is_of_photos:
            continue  # Its colours may well be equal, or empty.
        for channel, digest in digests.items():
            here = case, channel
            if (there := first_with.setdefault(digest, here)) is not here:
                for (one, role), (other, its_role) in ((here, there), (there, here)):
                    scan = f"{role_names(other.task)[its_role]} of {other.name}"
                    cause = f"it is the same scan as the {scan}, {other.paths[its_role]}."
                    fix = "Replace the duplicate with the scan that belongs there."
                    repeated.setdefault(one.name, InputError(one.paths[role], cause, fix))
    return repeated


def _roles_with_headers(files: CaseFiles, problems: list[InputError]) -> list[str]:
    """List the roles whose header can be read. A grid that differs from most is to blame."""
    grids: dict[str, Grid] = {}
    by_path: dict[Path, list[str]] = {}
    for role, path in files.paths.items():
        by_path.setdefault(path, []).append(role)
    for roles in by_path.values():
        with collect_errors(problems):
            grids |= dict.fromkeys(roles, grid_of(files, roles[0]))
    lps = {role: grid.reoriented("LPS") for role, grid in grids.items()}
    usual = max(lps, key=lambda role: sum(map(lps[role].matches, lps.values())), default="")
    for path, (role, *_) in by_path.items():
        if role in grids:
            with collect_errors(problems):
                require_same_grid(path, grids[role], files.paths[usual], grids[usual])
    return list(grids)


def _judge_content(files: CaseFiles, volumes: Mapping[str, Volume], found: Inspection) -> None:
    """Take the case's fingerprints, and run the quality checks on its voxels."""
    task = files.task
    scans = [volumes[role] for role in task.roles]
    foreground = field_of_view_of(scans[0]).values if task.is_of_photos else foreground_of(scans)
    found.foreground_voxels = int(np.count_nonzero(foreground))
    in_foreground, boxes = bounding_box(foreground), []
    for role, volume in volumes.items():
        outer = in_foreground if role in task.roles else bounding_box(volume.stored)
        values = replace(volume, stored=volume.stored[outer]).values()
        # Its own box, so that a scan is recognised in the company of any others.
        boxes += [outer, inner := bounding_box(values != 0)]
        found.digests[role] = _digest(values[inner])
    masks = {files.paths[r]: volumes[r].stored for r in RATERS if r in volumes}
    storage = [*map(_storage, volumes.values())]
    if task.is_of_photos:
        found.fingerprint = fingerprint([], found.digests, str(boxes), *storage)
        found.unmarked_fingerprint = found.fingerprint
        for path, mask in masks.items() if FIELD_OF_VIEW in volumes else ():
            _judge_place(path, mask, volumes[FIELD_OF_VIEW].stored != 0, task, found)
        return
    has_reference = REFERENCE in volumes
    labels = volumes[REFERENCE].stored if has_reference else np.zeros_like(foreground, np.uint8)
    tissue = quality_checks.sampled_tissue(scans, labels, foreground)
    measured = list(tissue[0])
    if not task.has_named_channels and (misfit := contradiction(task, measured)):
        found.warnings.append(QualityWarning(SCAN_KIND, files.paths[misfit[0]], *misfit[1:]))
    if not task.is_skull_stripped:
        measured = [*map(_without_padding, measured, task.channels)]
    centred = [
        channel.role
        for channel, values in zip(task.channels, measured, strict=True)
        if channel.kind == MR
        and is_centred(values)
        and (task.has_named_channels or fits_kind(MR, values))
    ]
    codes = [] if task.orientation else [scans[0].grid.stored_codes]
    found.is_flat = scans[0].grid.flat_axis is not None
    codes += ["2-D"] * found.is_flat
    found.fingerprint = fingerprint([], found.digests, str(boxes), *storage, *centred, *codes)
    found.unmarked_fingerprint = fingerprint([], found.digests, str(boxes), *storage, *codes)
    # The sampled voxels only tell which scans are worth a look at all of theirs.
    found.has_floor = any(
        is_centred(replace(scan, stored=voxels_in(scan.stored, foreground)).values())
        for scan, channel, values in zip(scans, task.channels, tissue[0], strict=True)
        if channel.kind == MR and values.mean(dtype=float) < values.std(dtype=float)
    )
    if centred:
        cause = (
            f"the values of {', '.join(centred)} centre on 0, as z-scored ones do. Corruptions "
            "take the brain's darkest voxel for no signal, so their strength is only near that on "
            "raw scans."
        )
        fix = "Give the scans as they were before normalising, if you have them."
        found.warnings.append(QualityWarning(Z_SCORED_SCANS, files.paths[centred[0]], cause, fix))
    if task.foreground == NONZERO:
        for path, mask in masks.items():
            _judge_place(path, mask, foreground, task, found)
    for path, scan in zip(files.scans, scans, strict=True) if task.orientation else ():
        if finding := quality_checks.unknown_orientation(scan.grid):
            found.warnings.append(QualityWarning(ORIENTATION, path, *finding))
    if task.is_brats:
        found.warnings += quality_checks.brain_warnings(files, scans, masks, foreground, tissue)


def _judge_place(path: Path, mask: Array, foreground: Mask, task: Task, found: Inspection) -> None:
    """Note a reference of which much lies outside the foreground."""
    voxels = quality_checks.labelled_voxels(mask)
    share = float(1 - foreground[*voxels].mean()) if len(voxels[0]) else 0.0
    if task.is_skull_stripped:
        cause = f"{share:.0%} of its tumour lies outside the brain."
    else:
        where = "outside the field of view" if task.is_of_photos else "where the scans are 0"
        cause = f"{share:.0%} of its labels lie {where}."
    if share > _CERTAINLY_OUTSIDE:
        found.problems.append(InputError(path, cause, ALIGN))
    # A field of view may be meant to leave out some of what was labelled.
    elif share > _LIKELY_OUTSIDE and not task.is_of_photos:
        found.warnings.append(QualityWarning(quality.MISPLACED_REFERENCES, path, cause, ALIGN))


def _without_padding(values: Array, channel: TaskChannel) -> Array:
    kept = values[(values != 0) & ~is_fill(values, is_ct=channel.kind == CT)]
    return kept if kept.size else values


def _digest(values: Array) -> Digest:
    """Take four checksums, as among a few thousand scans two would share a single one by chance."""
    parts = np.array_split(values.ravel(order="F"), 4)
    checksums = (isal_zlib.crc32(part.data) for part in parts)
    return (*values.shape, *checksums)


def _storage(volume: Volume) -> list[object]:
    # Adding 0 turns the -0 that a flip leaves into 0.
    affine = (volume.grid.affine.astype(np.float32) + 0).tolist()
    scaling = float(volume.slope), float(volume.intercept)
    return [volume.stored.dtype.name, *scaling, volume.grid.shape, affine]
