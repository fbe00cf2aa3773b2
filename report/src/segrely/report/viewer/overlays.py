"""Drawing a slice with the reference, the prediction and the uncertainty over it."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from segrely.core.image.volume import Array
from segrely.metrics.case.snapshots import Slice

# In the order of the labels 1, 2 and 3.
TISSUE_COLOURS = {"non-enhancing core": "#D55E00", "oedema": "#56B4E9", "enhancing": "#F0E442"}
# Both uncertainty and the standard deviation of probabilities end at one half.
_MAP_SCALE = Normalize(0, 0.5)
_MAP_COLOURS = colormaps["plasma"]
_OPAQUE_FROM = 0.15


def draw_slice(picture: Slice) -> Figure:
    """As radiologists view it: the front at the top, the patient's right on the left."""
    flair = picture.scans.get("t2f", np.zeros_like(picture.reference))
    scan_titles = {"t1c": "Contrast T1", "t2f": "FLAIR"}
    panels: list[tuple[str, Array, Array | None]] = [
        (scan_titles[channel], scan, None) for channel, scan in picture.scans.items()
    ]
    for title, labels in (("Reference", picture.reference), ("Prediction", picture.prediction)):
        colours = ListedColormap(["black", *TISSUE_COLOURS.values()])(labels)
        colours[..., 3] = 0.7 * (labels > 0)
        panels.append((title, flair, colours))
    maps = {"Uncertainty": picture.uncertainty, "Disagreement (SD)": picture.deviation}
    for title, values in maps.items():
        if values is not None:
            colours = _MAP_COLOURS(_MAP_SCALE(values))
            colours[..., 3] = np.minimum(values / _OPAQUE_FROM, 1)
            panels.append((title, flair, colours))

    figure = Figure(figsize=(12, 2.9), layout="constrained", facecolor="black")
    all_axes = figure.subplots(1, len(panels))
    for axes, (title, scan, overlay) in zip(all_axes, panels, strict=True):
        _draw_panel(axes, title, scan, overlay, picture.aspect)
    all_axes[0].text(0.02, 0.03, "R", color="white", transform=all_axes[0].transAxes)
    if any(values is not None for values in maps.values()):
        scale = ScalarMappable(_MAP_SCALE, _MAP_COLOURS)
        bar = figure.colorbar(scale, ax=all_axes[-1], ticks=[0, 0.25, 0.5], shrink=0.7)
        bar.ax.tick_params(colors="white")
    return figure


def _draw_panel(axes: Axes, title: str, scan: Array, overlay: Array | None, aspect: float) -> None:
    white = 255 if overlay is None else 380  # A dimmer scan lets the colours stand out.
    axes.imshow(scan.T, cmap="gray", vmin=0, vmax=white, aspect=aspect, interpolation="bilinear")
    if overlay is not None:
        axes.imshow(overlay.swapaxes(0, 1), aspect=aspect, interpolation="nearest")
    axes.set_title(title, color="white", fontsize=11)
    axes.set_axis_off()
