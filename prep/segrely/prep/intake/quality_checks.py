"""Signs that a readable case is not what the study assumes. Each gives a cause and a fix."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from segrely.core.cases import quality
from segrely.core.cases.case_files import CaseFiles, role_names
from segrely.core.cases.quality import QualityWarning
from segrely.core.image.boxes import bounding_box, voxels_in
from segrely.core.image.foreground import BELOW_AIR_HU
from segrely.core.image.headers import ONE_FORM
from segrely.core.image.volume import Array, Grid, Mask, Spacing, Volume
from segrely.core.task.brats import BRATS, CHANNELS, CORE, ENHANCING, OEDEMA, WHOLE_TUMOUR
from segrely.core.task.descriptions import channels_line
from segrely.core.task.task import CT, MR, PET, Task

Finding = tuple[str, str]

_COARSE_MM = 3.0
# A brain that has more of the grid is the background's too.
_FILLED = 0.95
_LARGEST_BRAIN_LITRES, _LARGEST_HEAD_LITRES = 2.3, 20
_MIRRORS = {(0,): "left to right", (1,): "front to back", (0, 1): "in both in-plane axes"}
_MIRRORS |= {(2,): "top to bottom"}
# In robust SDs of the brain's FLAIR.
_BRIGHT, _CLEARLY_BRIGHTER = 1.0, 0.8
ALIGN = "Overlay it on the scans in a viewer. If it is misplaced, export it again on their grid."


_BINARY = (
    "it has only one label, which is read as a core without oedema or enhancement, so it may be "
    "a binary mask.",
    "Give a reference with the three tissues, or a --task of one label. Of a whole tumour's mask, "
    f"only {WHOLE_TUMOUR}'s scores hold.",
)
_SAMPLED_MM = 2.0

# Of an expectation, in robust SDs of the brain. On real cases each is met by 0.4 or more.
_CLEARLY_UNMET = -0.4
_SDS_PER_CORRELATION = 3
# In healthy tissue. Real T1 scans with and without contrast reach 0.89, and other pairs 0.87.
_SAME_T1, _SAME_SEQUENCE = 0.985, 0.96
_FEWEST_VOXELS = 10
_OR_LABELS = " If they are right, the reference may follow another label scheme."
_LOOK = "Look at the scans, and give each the name of its sequence."

# Fat and air lie well below it. Magnitudes, uptake and z-scores do not.
_BELOW_WATER_HU = -20
_LIGHTEST_AIR_HU, _ABOVE_ENAMEL_HU = -700, 5000


def brain_warnings(
    files: CaseFiles,
    scans: Sequence[Volume],
    masks: Mapping[Path, Array],
    foreground: Mask,
    tissue: tuple[Array, Array],
) -> Iterator[QualityWarning]:
    """Run the checks that rest on a brain's anatomy. `tissue` is from `sampled_tissue`."""
    channels = [s.values() if s.intercept or s.slope < 0 else s.stored for s in scans]
    litres = np.count_nonzero(foreground) * math.prod(scans[0].grid.spacing_mm) / 1e6
    if litres > _LARGEST_HEAD_LITRES and foreground.mean() <= _FILLED:
        cause = f"its brain would fill {litres:.0f} litres, so its voxel size may be wrong."
        fix = "Correct it in the header: distances and volumes rest on it."
        yield QualityWarning(quality.VOXEL_SIZE, files.scans[0], cause, fix)
    elif finding := _skull(channels, foreground, scans[0].grid.spacing_mm):
        yield QualityWarning(quality.SKULL, files.scans[0], *finding)
    elif blamed := misplaced(*tissue):
        yield QualityWarning(quality.SWAPPED_SCANS, files.paths[blamed[0]], *blamed[1])
    for path, mask in masks.items():
        voxels = labelled_voxels(mask)
        if finding := mirroring(voxels, channels[CHANNELS.index("t2f")], foreground):
            yield QualityWarning(quality.MISPLACED_REFERENCES, path, *finding)
        if len(voxels[0]) and (mask[*voxels] == CORE).all():
            yield QualityWarning(quality.BINARY_REFERENCES, path, *_BINARY)
        if len(voxels[0]) > 0.8 * np.count_nonzero(foreground):
            cause = "it covers nearly the whole brain, and may be a brain mask."
            fix = "Give the tumour's labels."
            yield QualityWarning(quality.BINARY_REFERENCES, path, cause, fix)


def sampled_tissue(
    scans: Sequence[Volume], reference: Array, foreground: Mask
) -> tuple[Array, Array]:
    """Take the (channel, voxel) values and the labels of evenly spread foreground voxels."""
    steps = (max(round(_SAMPLED_MM / mm), 1) for mm in scans[0].grid.spacing_mm)
    some = tuple(slice(None, None, step) for step in steps)
    some = some if foreground[some].any() else scans[0].grid.box
    inside = foreground[some]
    values = [replace(s, stored=voxels_in(s.stored[some], inside)).values() for s in scans]
    return np.array(values, np.float64), voxels_in(reference[some], inside)


def unknown_orientation(grid: Grid) -> Finding | None:
    """Find fault with a header by which a scan, once turned, may be mirrored."""
    codes = grid.stored_codes or grid.axis_codes
    if grid.lacks_orientation:
        cause = f"its header gives no orientation, so it would be taken for {codes}."
        return cause, "Export it again with its header."
    if grid.qform_codes not in ("", codes):
        cause = f"its sform ({codes}) would be read, though its qform says {grid.qform_codes}."
        return cause, ONE_FORM
    return None


def _skull(scans: Sequence[Array], foreground: Mask, spacing_mm: Spacing) -> Finding | None:
    """Look for signs of a skull in the four channels, as any values that are 0 in the air."""
    fix = "Strip the skull, for example with HD-BET, and set all voxels outside the brain to 0."
    coarse = tuple(slice(None, None, max(round(_COARSE_MM / mm), 1)) for mm in spacing_mm)
    step_mm = [part.step * mm for part, mm in zip(coarse, spacing_mm, strict=True)]
    head = foreground[coarse]
    litres = np.count_nonzero(head) * math.prod(step_mm) / 1e6
    areas = [np.count_nonzero(scan[coarse]) for scan in scans]
    if head.mean() > _FILLED:
        sign = "the background is not 0"
    elif litres > _LARGEST_BRAIN_LITRES:
        sign = f"the voxels that are not 0 fill {litres:.1f} litres, more than a brain"
    elif max(areas) > 1.25 * np.median(areas):
        sign = f"{CHANNELS[np.argmax(areas)]} covers far more than the other scans"
    elif _has_scalp(scans[CHANNELS.index("t1n")][coarse], head, step_mm):
        sign = "T1 has a bright outer layer, as the scalp does"
    else:
        return None
    return f"the skull may still be present: {sign}.", fix


def _has_scalp(t1: Array, head: Mask, step_mm: Sequence[float]) -> bool:
    """Whether bright fat or dark bone lies outermost. A stripped brain brightens inwards."""
    box = bounding_box(head, margin=1)
    t1, depth_mm = t1[box], ndimage.distance_transform_edt(head[box], sampling=step_mm)
    layers = np.ceil(depth_mm / max(step_mm)).astype(int)
    outer = range(1, math.ceil(21 / max(step_mm)) + 1)
    if layers.max() <= outer[-1] + 1:
        return False
    deep = float(np.median(t1[layers > outer[-1]]))
    if deep <= 0:
        return False
    levels = np.array([np.median(t1[layers == layer]) for layer in outer]) / deep
    brightest_outside = np.maximum.accumulate(levels)
    has_bone = (brightest_outside > 0.5) & (levels < 0.5 * brightest_outside)
    return bool(levels.max() > 1.4 or has_bone.any())


def mirroring(voxels: Sequence[Array], flair: Array, foreground: Mask) -> Finding | None:
    """Tell whether the reference's mirror image is much brighter in FLAIR, as a tumour is."""
    tissue = flair[::3, ::3, ::3][foreground[::3, ::3, ::3]].astype(np.float32)
    if not (len(voxels[0]) and len(tissue)):
        return None
    low, middle, high = np.percentile(tissue, (16, 50, 84))
    if low == high:
        return None

    def brightness(flipped: Sequence[int]) -> float:
        at = [foreground.shape[a] - 1 - i if a in flipped else i for a, i in enumerate(voxels)]
        return float((np.median(flair[*at]) - middle) / ((high - low) / 2))

    best = max(_MIRRORS, key=brightness)
    if brightness(best) < max(_BRIGHT, brightness(()) + _CLEARLY_BRIGHTER):
        return None
    return f"it may be mirrored against the scans: flipped {_MIRRORS[best]}, it fits better.", ALIGN


def labelled_voxels(reference: Array) -> tuple[Array, ...]:
    """List the indices of a reference's labelled voxels, one array for each axis."""
    box = bounding_box(reference)
    inside = np.nonzero(reference[box])
    return tuple(index + span.start for index, span in zip(inside, box, strict=True))


def misplaced(values: Array, labels: Array) -> tuple[str, Finding] | None:
    """Find a scan in the wrong role, from contrasts that every brain and every tumour has.

    `values` are (channel, voxel) in the brain, with their `labels`. Returns the channel to blame.
    """
    low, middle, high = np.percentile(values, (16, 50, 84), axis=1)
    healthy = values[:, labels == 0]
    if (low == high).any() or healthy.shape[1] < _FEWEST_VOXELS or not healthy.std(axis=1).all():
        return None
    alike, names = np.corrcoef(healthy), role_names(BRATS)
    for first, second in itertools.combinations(range(len(CHANNELS)), 2):
        if alike[first, second] > (_SAME_T1 if second == 1 else _SAME_SEQUENCE):
            cause = f"it looks like the same sequence as the {names[CHANNELS[first]]}, repeated."
            return CHANNELS[second], (cause, _LOOK)

    def brightness(chosen: Array) -> Array:
        if np.count_nonzero(chosen) < _FEWEST_VOXELS:
            return np.full(len(CHANNELS), np.nan)
        return np.asarray((np.median(values[:, chosen], axis=1) - middle) / ((high - low) / 2))

    core, oedema, enhancing = (brightness(labels == each) for each in (CORE, OEDEMA, ENHANCING))
    tumour = brightness(labels > 0) if np.isnan(oedema).all() else oedema

    def expectations(order: Sequence[int]) -> Array:
        t1, t1c, t2, flair = order
        margins = [
            tumour[flair] - tumour[t1],
            oedema[flair] - oedema[t1c],
            oedema[t2] - (oedema[t1] + oedema[t1c]) / 2,
            enhancing[t1c] - enhancing[t1],
            # Fluid is dark in all but T2.
            _SDS_PER_CORRELATION * (alike[t1, flair] - alike[t1, t2]),
            _SDS_PER_CORRELATION * (alike[t1, t1c] - max(alike[t1, t2], alike[t1c, t2])),
        ]
        return np.nan_to_num(margins).clip(max=1)

    given = tuple(range(len(CHANNELS)))
    if expectations(given).min() < _CLEARLY_UNMET:
        # Of equally good orders, the one that moves the fewest scans.
        best = max(
            itertools.permutations(given),
            key=lambda order: expectations(order).sum() + 0.1 * np.equal(order, given).sum(),
        )
        if expectations(best).min() >= _CLEARLY_UNMET:
            moves = sorted((CHANNELS[at], CHANNELS[to]) for to, at in enumerate(best) if at != to)
            said = ", and ".join(f"{at} looks like a {names[role]}" for at, role in moves)
            return moves[0][0], (f"the case's scans may be swapped: {said}.", _LOOK + _OR_LABELS)
    uptake = [each[1] - each[0] for each in (enhancing, core, oedema)]
    if uptake[0] < -_CLEARLY_UNMET and any(each > uptake[0] + 1 for each in uptake[1:]):
        cause = "the reference's enhancing tumour does not enhance in it, and another label does."
        return "t1c", (cause, "Check which value is which tissue, and give that as --scheme.")
    if uptake[0] < -_CLEARLY_UNMET and alike[0, 1] > 0.9:
        cause = "the enhancing tumour does not enhance in it, so the T1 scan may be repeated."
        return "t1c", (cause, _LOOK)
    return None


def fits_kind(kind: str, values: Array) -> bool:
    """Tell whether a scan's values can be of that kind."""
    lowest, low, high = _percentiles(values)
    # The ringing that a spline leaves in a magnitude is rarer, and faint beside its highest values.
    if kind == CT:
        return bool(lowest <= min(_BELOW_WATER_HU, -0.04 * high) and high <= _ABOVE_ENAMEL_HU)
    has_air = lowest < min(_LIGHTEST_AIR_HU, -0.1 * high)
    return not (has_air or low < min(_BELOW_WATER_HU, -0.1 * high))


def contradiction(task: Task, channels: Sequence[Array]) -> tuple[str, str, str] | None:
    """Give the role, cause and fix of the first channel whose values do not fit its kind."""
    pairs = zip(task.channels, channels, strict=True)
    misfits = {channel: values for channel, values in pairs if not fits_kind(channel.kind, values)}
    if not misfits:
        return None
    channel, values = next(iter(misfits.items()))
    span = " to ".join(f"{value:.4g}" for value in _percentiles(values)[::2])
    taken = f"the task takes its channel {channel.name!r} for {channel.kind.upper()}"

    def line(other: str) -> str:
        kinds = {each: other if each.kind == CT else CT for each in misfits}
        return channels_line(replace(c, kind=kinds.get(c, c.kind)) for c in task.channels)

    where = (
        "That line goes into the task file, or alone into a task.yaml beside dataset.json. A "
        "cohort of two kinds needs a study for each."
    )
    if channel.kind == CT:
        cause = f"{taken}, but its values of {span} are no Hounsfield units."
        fix = (
            "If it is CT, give it as the scanner rescales it, before any offset, window or "
            f"normalising. If it is PET, give {line(PET)}, and if MR, {line(MR)}. {where}"
        )
    else:
        cause = f"{taken}, but its values of {span} reach far below 0, as Hounsfield units do."
        fix = (
            f"If it is CT, give {line(MR)}. {where} A subtraction or phase image, or one that is "
            "padded with -1000, is no CT, and needs only to be accepted."
        )
    if {each.kind == CT for each in misfits} == {True, False}:
        fix = f"Check first that the files of its channels are not swapped. {fix}"
    return channel.role, cause, fix


def _percentiles(values: Array) -> Array:
    """The 1st, 5th and 99th, without what is padding in any kind of scan."""
    kept = values[(values != 0) & (values >= BELOW_AIR_HU)]
    return np.asarray(np.percentile(kept if kept.size else values, (1, 5, 99)))
