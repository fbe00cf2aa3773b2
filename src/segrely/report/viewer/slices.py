"""Still pictures of slices: with masks and uncertainty over them, or under each condition."""

import math
from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy import ndimage

from segrely.core.image.foreground import CroppedScans, white_of
from segrely.core.image.volume import Array, Volume
from segrely.core.task.task import CT, CT_WINDOW_HU, LARGEST_LABEL, Task
from segrely.metrics.case.worst_cases import Slice
from segrely.report.common.drawing import make_legible
from segrely.report.common.wording import capitalised

_FEW_COLOURS = ("#D55E00", "#56B4E9", "#F0E442", "#009E73", "#CC79A7", "#0072B2", "#E69F00")
# Both uncertainty and the standard deviation of probabilities end at one half.
_MAP_END, _OPAQUE_FROM = 0.5, 0.15
_MAP_COLOURS = colormaps["plasma"]
# In inches: the figure's width, and the heights of the panels, a title and a row of the legend.
_WIDTH, _PANELS, _TITLE, _LEGEND_ROW = 12, 2.9, 0.3, 0.22
_LETTERS_IN_A_ROW, _MOST_LEGEND_ROWS = 130, 6
_COLUMNS, _TILE_PIXELS = 6, 160
_PHOTOS_IN_A_ROW, _PHOTO_PIXELS = 3, 600
# For each of four tiles, the axis that is cut. Thick slices show only from the front or the side.
_CUT_AXES = (1, 2, 0, 2)
_VIEWS = ("from the side", "from the front", "from below")


def label_colours(task: Task) -> list[str]:
    """A colour for each label: Okabe and Ito's, or for many, hues far apart for neighbours."""
    if len(task.labels) <= len(_FEW_COLOURS):
        # Orange would not show on a photograph of tissue.
        few = (*_FEW_COLOURS[1:], _FEW_COLOURS[0]) if task.is_in_colour else _FEW_COLOURS
        return list(few[: len(task.labels)])
    return [
        to_hex(hsv_to_rgb(n * 0.618 % 1, 0.9 - 0.25 * (n % 3), 1)) for n in range(len(task.labels))
    ]


def draw_slice(
    picture: Slice, task: Task, reference: str = "Reference", heading: str = ""
) -> Figure:
    """A slice's scans, masks and maps in a row, with the patient's right on the left.

    A photograph is upright as in its file, and three to a row, since its details are finer.
    """
    under = picture.scans.get(task.displayed[-1].role, np.zeros_like(picture.reference))
    palette = np.zeros((LARGEST_LABEL + 1, 4))
    palette[list(task.labels)] = to_rgba_array(label_colours(task))
    titles = {channel.role: capitalised(channel.name) for channel in task.displayed}
    panels = [(titles[role], np.dstack([scan / 255] * 3)) for role, scan in picture.scans.items()]
    if task.is_in_colour and len(picture.scans) == len(task.roles):
        colours = np.dstack([picture.scans[role] for role in task.roles])
        panels, under = [("Photograph", colours / 255)], colours.mean(axis=2)
    for title, labels in ((reference, picture.reference), ("Prediction", picture.prediction)):
        panels.append((title, _over(under, palette[labels], 0.7 * (labels > 0))))
    maps = {"Uncertainty": picture.uncertainty, "Disagreement (SD)": picture.deviation}
    for title, values in maps.items():
        if values is not None:
            opacity = np.minimum(values / _OPAQUE_FROM, 1)
            panels.append((title, _over(under, _MAP_COLOURS(values / _MAP_END), opacity)))

    key, columns = _legend(picture, task, palette)
    below = _LEGEND_ROW * math.ceil(len(key) / columns) + 0.1
    across = min(len(panels), _PHOTOS_IN_A_ROW) if task.is_of_photos else len(panels)
    mosaic, corners = _mosaic([p if picture.axis == 2 else p[:, ::-1] for _, p in panels], across)
    high = _PANELS
    if task.is_of_photos:
        high = min(_WIDTH * 0.925 * mosaic.shape[1] / mosaic.shape[0], 2 * _WIDTH / 3) + 0.32
    tall = below + high + _TITLE * bool(heading)
    figure = Figure(figsize=(_WIDTH, tall), facecolor="black")
    figure.text(0.005, 1 - 0.06 / tall, heading, color="white", size=12, va="top", parse_math=False)
    if key:
        legend = figure.legend(
            [Patch(color=tuple(colour)) for _, colour in key],
            [""] * len(key),
            loc="lower center",
            ncols=columns,
            frameon=False,
            borderaxespad=0.1,
        )
        for text, (name, _) in zip(legend.get_texts(), key, strict=True):
            text.set(text=name, color="white", parse_math=False)

    # One image, since laying out an axes for each panel takes five times as long.
    axes = figure.add_axes((0.005, below / tall, 0.925, (0.89 * _PANELS + (high - _PANELS)) / tall))
    width, height = under.shape
    # Smoothed, or a thin line would fall between the figure's pixels.
    drawn_as = "antialiased" if task.is_of_photos else "nearest"
    axes.imshow(mosaic.swapaxes(0, 1), aspect=picture.aspect, interpolation=drawn_as)
    axes.set_axis_off()
    look: dict[str, Any] = {"color": "white", "size": 11, "ha": "center", "va": "bottom"}
    for (left, top), (title, _) in zip(corners, panels, strict=True):
        axes.text(left + 0.5 * width, top - 1, title, parse_math=False, **look)
    if not task.is_of_photos:
        axes.text(0.02 * width, 0.97 * height, "R" if picture.axis else "A", color="white")
    if any(values is not None for values in maps.values()):
        bar = figure.add_axes((0.955, (below + 0.4) / tall, 0.008, 0.6 * min(high, _PANELS) / tall))
        steps = np.linspace(1, 0, 64)[:, None]
        bar.imshow(steps, cmap=_MAP_COLOURS, aspect="auto", extent=(0, 1, 0, _MAP_END))
        bar.set(xticks=[], yticks=[0, _MAP_END / 2, _MAP_END])
        bar.set_ylabel("Largest of all regions", color="white", size=9)
        bar.tick_params(colors="white", left=False, labelleft=False, right=True, labelright=True)
    make_legible(figure)
    return figure


def _mosaic(panels: Sequence[Array], across: int) -> tuple[Array, list[tuple[int, int]]]:
    """The panels as one picture of bytes, with room for titles between rows, and their corners."""
    width, height, _ = panels[0].shape
    pitch = height + math.ceil(max(width, height) / 10)
    corners = [(n % across * width, n // across * pitch) for n in range(len(panels))]
    mosaic = np.zeros((across * width, corners[-1][1] + height, 3), np.uint8)
    for (left, top), panel in zip(corners, panels, strict=True):
        mosaic[left : left + width, top : top + height] = np.rint(panel * 255)
    return mosaic, corners


def _legend(picture: Slice, task: Task, palette: Array) -> tuple[list[tuple[str, Array]], int]:
    """The name and colour of each label in the slice, or of the largest, and how many fit a row."""
    areas = np.bincount(np.ravel([picture.reference, picture.prediction]), minlength=len(palette))
    present = [label for label in task.labels if areas[label]]
    longest = max((len(task.labels[label]) for label in present), default=0)
    columns = max(_LETTERS_IN_A_ROW // (6 + longest), 1)
    if len(present) <= (most := columns * _MOST_LEGEND_ROWS):
        return [(task.labels[label], palette[label]) for label in present], columns
    largest = sorted(sorted(present, key=lambda label: -areas[label])[: most - 1])
    rest = f"{len(present) - len(largest)} smaller", palette[0]
    return [*((task.labels[label], palette[label]) for label in largest), rest], columns


def _over(scan: Array, colours: Array, opacity: Array) -> Array:
    """Colours blended over a scan, which is dimmed so that they stand out."""
    share = opacity[..., None]
    blended: Array = (1 - share) * scan[..., None] / 380 + share * colours[..., :3]
    return blended


class Viewpoint:
    """Slices through the most labelled voxels, in the clean scans' grey levels."""

    def __init__(self, scans: CroppedScans, reference: Volume, task: Task) -> None:
        self._box, self._spacing = scans.foreground.box, scans.grid.spacing_mm
        shown = reference.stored[self._box] if reference.stored.any() else scans.foreground.values
        others = ((1, 2), (0, 2), (0, 1))
        self._cuts = [int(np.count_nonzero(shown, axis=axes).argmax()) for axes in others]
        self._windows = [
            CT_WINDOW_HU if channel.kind == CT else (0, np.percentile(scan.values(), 99.7))
            for channel, scan in zip(task.channels, scans.channels, strict=True)
        ]
        flat = scans.grid.flat_axis
        self._axes = _CUT_AXES if flat is None else (flat,) * len(_CUT_AXES)
        lengths = np.multiply(shown.shape, self._spacing)
        self._pixel_mm = max(lengths if flat is None else np.delete(lengths, flat)) / (
            _TILE_PIXELS - 2
        )
        views = zip(self._axes, cycle(task.channels), strict=False)
        self.legend = ", ".join(f"{channel.name} {_VIEWS[axis]}" for axis, channel in views)

    def picture(self, scans: Sequence[Volume]) -> Array:
        """Four tiles of these scans in a square, cut and windowed as the clean ones are."""
        tiles = []
        for axis, scan, (black, white) in zip(
            self._axes, cycle(scans), cycle(self._windows), strict=False
        ):
            cut = (scan.values()[self._box].take(self._cuts[axis], axis) - black) / (white - black)
            zoom = np.delete(self._spacing, axis) / self._pixel_mm
            tile = ndimage.zoom(cut, zoom, order=0).T[:: 1 if axis == 2 else -1]
            margins = np.subtract(_TILE_PIXELS, tile.shape)
            tiles.append(np.pad(tile, [(margin // 2, margin - margin // 2) for margin in margins]))
        return np.block([tiles[:2], tiles[2:]])


class PhotoViewpoint:
    """A photograph as it is, in the clean one's brightness."""

    def __init__(self, scans: CroppedScans, task: Task) -> None:
        self._white, self._shown = white_of(scans), 3 if task.is_in_colour else 1
        self.legend = "" if len(task.channels) == self._shown else task.channels[0].name

    def picture(self, scans: Sequence[Volume]) -> Array:
        """The rows of these channels as red, green and blue, or else of the first as grey."""
        step = math.ceil(max(scans[0].grid.shape) / _PHOTO_PIXELS)
        planes = [scan.values()[::step, ::step, 0].T / self._white for scan in scans[: self._shown]]
        return np.dstack(planes * (3 // self._shown)).clip(0, 1)


def preview_figure(case: str, pictures: Mapping[str, tuple[Array, float]], legend: str) -> Figure:
    """A case's contact sheet, from each condition's picture and change in SDs of the foreground."""
    columns = min(len(pictures), _COLUMNS)
    rows = math.ceil(len(pictures) / columns)
    size = max(2.5 * columns, 7.5), 2.75 * rows + 0.7
    figure = Figure(figsize=size, layout="constrained", facecolor="black")
    all_axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in all_axes:
        axes.set_axis_off()
    for axes, (name, (picture, change)) in zip(all_axes, pictures.items(), strict=False):
        drawn_as = "antialiased" if picture.ndim == 3 else "nearest"
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1.1, interpolation=drawn_as)
        axes.set_title(
            name + (f"  ({change:.2f} SD)" if change else ""), color="white", fontsize=11
        )
    figure.suptitle(f"{case}\n{legend}", color="white", fontsize=11, parse_math=False)
    make_legible(figure)
    return figure
