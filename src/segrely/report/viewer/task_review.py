"""The review of a cohort that was converted for a task: its page, and its picture of each case."""

import colorsys
import io
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from scipy import ndimage

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import listed
from segrely.core.image.volume import Array, Volume
from segrely.core.task.task import CT, CT_WINDOW_HU, PET, Task
from segrely.report.common.rendering import rendered
from segrely.report.common.wording import counted
from segrely.schemas.cohort.conversion import (
    PICTURE_FILE,
    PREDICTIONS,
    Conversion,
    DrawnMask,
    StoppedCase,
)

_SAGITTAL, _CORONAL, _AXIAL = range(3)
_TILE_PIXELS, _AXIAL_CUTS = 320, 3
# Successive hues then lie far apart, however many labels there are.
_GOLDEN_TURN = 0.381966
_OVERLAY = np.array([1.0, 0.55, 0.0])

# An axis, and an index along it.
Cut = tuple[int, int]


def render_task_review(
    cases: Mapping[str, Conversion], stopped: Sequence[StoppedCase], task: Task
) -> bytes:
    """The page, with the doubtful cases first."""
    return rendered(
        "task_review.html",
        cases={c: cases[c] for c in sorted(cases, key=lambda c: (-len(cases[c].doubts), c))},
        stopped=stopped,
        task=task,
        picture=PICTURE_FILE,
        colours={task.labels[value]: colour for value, colour in _colours(task).items()},
        remarks=structure_remarks(cases, task),
        masks_of=_masks_of,
    )


def _masks_of(record: Conversion) -> dict[str, DrawnMask]:
    if not (native := record.native):
        return {}
    return ({"Reference": native.reference} if native.reference else {}) | native.predictions


def structure_remarks(cases: Mapping[str, Conversion], task: Task) -> list[str]:
    """Say what the references and the programs' masks lack, and in which unit PET is."""
    natives = {case: record.native for case, record in cases.items() if record.native}
    labelled = {case: own.reference for case, own in natives.items() if own.reference}
    programs: dict[str, dict[str, DrawnMask]] = defaultdict(dict)
    for case, own in natives.items():
        for program, mask in own.predictions.items():
            programs[program][case] = mask
    units = {own.units[c.role] for own in natives.values() for c in task.channels if c.kind == PET}
    remarks = [f"PET is in {unit}." for unit in sorted(units)]
    spell = "If it has another name there, add that to the task's `spellings`. The key lists all."
    if lacking := _lacking(labelled):
        remarks.append(f"Not contoured, and so not scored: {lacking}. {spell}")
    elif not labelled and natives:
        remarks.append("No case has a reference. series.csv says why any structure set is unused.")
    for program, masks in sorted(programs.items()):
        said = f"{PREDICTIONS}/{program} holds a program's masks of {counted(len(masks), 'case')}."
        if program.startswith("program-"):
            said += " The key's `maker_name` says whose. Name it under `program` in series.csv."
        if without := sorted(labelled.keys() - masks.keys()):
            said += f" It has none of {listed(without)}, which `evaluate` counts as failures."
        if lacking := _lacking(masks):
            said += f" Left out, and so scored as not found: {lacking}. {spell}"
        if never := [
            n for n in task.labels.values() if all(n in m.missing for m in masks.values())
        ]:
            said += (
                f" If it does not offer {listed(never)}, give `evaluate` a --task whose `regions` "
                "lack that."
            )
        remarks.append(said)
    return remarks


def _lacking(masks: Mapping[str, DrawnMask]) -> str:
    counts = Counter(label for mask in masks.values() for label in mask.missing)
    return listed([f"{label} in {n} of {len(masks)}" for label, n in counts.most_common()])


def _colours(task: Task) -> dict[int, str]:
    hues = {value: (0.33 + n * _GOLDEN_TURN) % 1 for n, value in enumerate(task.labels)}
    shades = {value: colorsys.hsv_to_rgb(hue, 0.75, 1) for value, hue in hues.items()}
    return {v: "#" + bytes(round(255 * part) for part in rgb).hex() for v, rgb in shades.items()}


def task_picture(scans: Mapping[str, Volume], masks: Mapping[str, Volume], task: Task) -> bytes:
    """A JPEG with a row for each of the `masks`, by name, and for each further channel.

    All volumes share one grid.
    """
    first, *others = task.channels
    grid = scans[first.role].grid.reoriented("LPS")
    labels = {name: mask.reoriented("LPS").stored for name, mask in masks.items()}
    cuts, colours = _cuts(next(iter(labels.values()), None), grid.shape), _colours(task)

    def tiles(values: Array, resampling: Image.Resampling) -> list[Array]:
        return [_tile(values, cut, grid.spacing_mm, resampling) for cut in cuts]

    def shades(role: str, kind: str) -> list[Array]:
        values = scans[role].reoriented("LPS").stored
        sample = values[::3, ::3, ::3]
        low, high = CT_WINDOW_HU if kind == CT else (0, np.percentile(sample[sample != 0], 99))
        cut = tiles(values, Image.Resampling.BILINEAR)
        return [
            np.nan_to_num((tile - low) / (high - low or 1)).clip(0, 1)[..., None] for tile in cut
        ]

    greys = [tile.repeat(3, axis=2) for tile in shades(first.role, first.kind)]
    rows = {} if labels else {first.name: greys}
    for name, values in labels.items():
        drawn = zip(greys, tiles(values, Image.Resampling.NEAREST), strict=True)
        title = f"{first.name}, {'reference' if name == REFERENCE else name}"
        rows[title] = [_outlined(grey, np.nan_to_num(own), colours) for grey, own in drawn]
    for number, channel in enumerate(others, start=2):
        pairs = zip(greys, shades(channel.role, channel.kind), strict=True)
        blends = [0.7 * grey * (1 - 0.7 * own) + 0.8 * own * _OVERLAY for grey, own in pairs]
        rows[f"Channel {number}, {channel.name}, over {first.name}"] = blends
    pixels = np.vstack([np.hstack(row) for row in rows.values()])
    sheet = Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, title in enumerate(rows):
        texts = {(4, 2): title} | {
            (4 + _TILE_PIXELS * column, _TILE_PIXELS - 20): "front" if axis == _SAGITTAL else "R"
            for column, (axis, _) in enumerate(cuts)
        }
        for (x, y), text in texts.items():
            pen.text(
                (x, y + _TILE_PIXELS * row),
                text,
                "white",
                font,
                stroke_width=1,
                stroke_fill="black",
            )
    content = io.BytesIO()
    sheet.save(content, "jpeg", quality=88, subsampling=0)
    return content.getvalue()


def _cuts(labels: Array | None, shape: Sequence[int]) -> list[Cut]:
    """Cut through the labels that no earlier cut along that axis has shown, small ones too."""
    axes = [*[_AXIAL] * _AXIAL_CUTS, _CORONAL, _SAGITTAL]
    if labels is None or not labels.any():
        shares = (0.75, 0.5, 0.25, 0.5, 0.5)
        return [(axis, int(share * shape[axis])) for axis, share in zip(axes, shares, strict=True)]
    voxels = np.nonzero(labels)
    values, cuts = labels[voxels].astype(int), []
    for axis in dict.fromkeys(axes):
        # By label and slice, the area as a share of the label's largest.
        areas = np.bincount(values * shape[axis] + voxels[axis], minlength=256 * shape[axis])
        areas = areas.reshape(256, -1)[np.unique(values)]
        shown, weights = np.sqrt(areas / areas.max(axis=1, keepdims=True)), np.ones(len(areas))
        for _ in range(axes.count(axis)):
            cuts.append((axis, at := int((weights @ shown).argmax())))
            weights *= 1.01 - shown[:, at]
            # Its neighbours would show the same again.
            reach = 1 + np.ptp(voxels[axis]) // (2 * _AXIAL_CUTS)
            shown[:, max(at - reach + 1, 0) : at + reach] *= 0.01
    return sorted(cuts, key=lambda cut: (-cut[0], -cut[1]))


def _tile(values: Array, cut: Cut, spacing_mm: Sequence[float], how: Image.Resampling) -> Array:
    """A whole slice as radiologists view it, in a square that is NaN beyond it."""
    axis, index = cut
    plane = values[(slice(None),) * axis + (index,)].T.astype(np.float32)
    plane = plane if axis == _AXIAL else plane[::-1]
    extents = np.delete(np.multiply(values.shape, spacing_mm), axis)
    width, height = np.ceil(extents / extents.max() * _TILE_PIXELS).astype(int).tolist()
    tile = Image.new("F", (_TILE_PIXELS,) * 2, np.nan)
    resized = Image.fromarray(np.ascontiguousarray(plane)).resize((width, height), how)
    tile.paste(resized, ((_TILE_PIXELS - width) // 2, (_TILE_PIXELS - height) // 2))
    return np.asarray(tile)


def _outlined(grey: Array, labels: Array, colours: Mapping[int, str]) -> Array:
    tile, is_rim = (
        grey.copy(),
        ndimage.minimum_filter(labels, 3) != ndimage.maximum_filter(labels, 3),
    )
    for value in np.unique(labels[labels > 0]).astype(int).tolist():
        tile[is_rim & (labels == value)] = np.divide(ImageColor.getrgb(colours[value]), 255)
    return tile
