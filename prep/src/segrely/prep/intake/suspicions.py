"""Signs that a readable case is not what the study assumes. Each gives a cause and a fix."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from segrely.core.image.boxes import bounding_box, voxels_in
from segrely.core.image.volume import ONE_FORM, Array, Grid, Mask, Spacing, Volume
from segrely.core.task.brats import CHANNELS, WHOLE_TUMOUR
from segrely.core.task.task import Task

Finding = tuple[str, str]

# Shares of the reference that lie outside the brain.
CERTAINLY_OUTSIDE, SUSPICIOUSLY_OUTSIDE = 0.5, 0.1
_COARSE_MM = 3.0
# A brain that has more of the grid is the background's too.
_FILLED = 0.95
_LARGEST_BRAIN_LITRES, _LARGEST_HEAD_LITRES = 2.3, 20
_MIRRORS = {(0,): "left to right", (1,): "front to back", (0, 1): "in both in-plane axes"}
_MIRRORS |= {(2,): "top to bottom"}
# In robust SDs of the brain's FLAIR.
_BRIGHT, _CLEARLY_BRIGHTER = 1.0, 0.8
_ALIGN = "Overlay it on the scans in a viewer. If it is misplaced, export it again on their grid."


BINARY = (
    "it has only one label, which is read as a core without oedema or enhancement, so it may be "
    "a binary mask.",
    "Give a reference with the three tissues, or a --task of one label. Of a whole tumour's mask, "
    f"only {WHOLE_TUMOUR}'s scores hold.",
)
_SAMPLED_MM = 2.0


def sampled_tissue(scans: Sequence[Volume], reference: Array, brain: Mask) -> tuple[Array, Array]:
    """The (channel, voxel) values and the labels of evenly spread voxels of the brain."""
    steps = (max(round(_SAMPLED_MM / mm), 1) for mm in scans[0].grid.spacing_mm)
    some = tuple(slice(None, None, step) for step in steps)
    some = some if brain[some].any() else scans[0].grid.box
    values = [replace(s, stored=voxels_in(s.stored[some], brain[some])).values() for s in scans]
    return np.array(values, np.float64), voxels_in(reference[some], brain[some])


def z_scored(channels: Sequence[str]) -> Finding:
    return (
        f"the values of {', '.join(channels)} centre on 0, as z-scored ones do. Corruptions take "
        "the brain's darkest voxel for no signal, so their strength is only near that on raw "
        "scans.",
        "Give the scans as they were before normalising, if you have them.",
    )


def oversized(brain: Mask, spacing_mm: Spacing) -> Finding | None:
    litres = np.count_nonzero(brain) * math.prod(spacing_mm) / 1e6
    if litres <= _LARGEST_HEAD_LITRES or brain.mean() > _FILLED:
        return None
    cause = f"its brain would fill {litres:.0f} litres, so its voxel size may be wrong."
    return cause, "Correct it in the header: distances and volumes rest on it."


def unknown_orientation(grid: Grid) -> Finding | None:
    """A brain is turned to LPS by its header, so a model may meet it mirrored."""
    codes = grid.stored_codes or grid.axis_codes
    if grid.lacks_orientation:
        cause = f"its header gives no orientation, so it would be taken for {codes}."
        return cause, "Export it again with its header."
    if grid.qform_codes not in ("", codes):
        cause = f"its sform ({codes}) would be read, though its qform says {grid.qform_codes}."
        return cause, ONE_FORM
    return None


def skull(scans: Sequence[Array], brain: Mask, spacing_mm: Spacing) -> Finding | None:
    """`scans` are the four channels, as any values that are 0 in the air."""
    fix = "Strip the skull, for example with HD-BET, and set all voxels outside the brain to 0."
    coarse = tuple(slice(None, None, max(round(_COARSE_MM / mm), 1)) for mm in spacing_mm)
    step_mm = [part.step * mm for part, mm in zip(coarse, spacing_mm, strict=True)]
    head = brain[coarse]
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
    """A stripped brain brightens inwards. Fat is brighter than it, and bone darker than both."""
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


def share_outside(voxels: Sequence[Array], brain: Mask) -> float:
    """`voxels` are the indices of the reference's tumour, one array for each axis."""
    return float(1 - brain[*voxels].mean()) if len(voxels[0]) else 0.0


def outside_brain(share: float, task: Task) -> Finding:
    if task.is_skull_stripped:
        return f"{share:.0%} of its tumour lies outside the brain.", _ALIGN
    return f"{share:.0%} of its labels lie where the scans are 0.", _ALIGN


def mirroring(voxels: Sequence[Array], flair: Array, brain: Mask) -> Finding | None:
    """A tumour is bright in FLAIR. Is the reference's mirror image much brighter than it?"""
    tissue = flair[::3, ::3, ::3][brain[::3, ::3, ::3]].astype(np.float32)
    if not (len(voxels[0]) and len(tissue)):
        return None
    low, middle, high = np.percentile(tissue, (16, 50, 84))
    if low == high:
        return None

    def brightness(flipped: Sequence[int]) -> float:
        at = [
            brain.shape[a] - 1 - index if a in flipped else index for a, index in enumerate(voxels)
        ]
        return float((np.median(flair[*at]) - middle) / ((high - low) / 2))

    best = max(_MIRRORS, key=brightness)
    if brightness(best) < max(_BRIGHT, brightness(()) + _CLEARLY_BRIGHTER):
        return None
    return (
        f"it may be mirrored against the scans: flipped {_MIRRORS[best]}, it fits better.",
        _ALIGN,
    )


def tumour_voxels(reference: Array) -> tuple[Array, ...]:
    box = bounding_box(reference)
    inside = np.nonzero(reference[box])
    return tuple(index + span.start for index, span in zip(inside, box, strict=True))
