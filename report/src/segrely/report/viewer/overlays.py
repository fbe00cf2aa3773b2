"""Drawing a slice with the reference, the prediction and the uncertainty over it."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from segrely.core.image.volume import Array
from segrely.metrics.case.snapshots import Slice

# In the order of the labels 1, 2 and 3.
TISSUE_COLOURS = {"non-enhancing core": "#D55E00", "oedema": "#56B4E9", "enhancing": "#F0E442"}
# Both uncertainty and the standard deviation of probabilities end at one half.
_MAP_END, _OPAQUE_FROM = 0.5, 0.15
_MAP_COLOURS = colormaps["plasma"]


def draw_slice(picture: Slice) -> Figure:
    """As radiologists view it: the front at the top, the patient's right on the left."""
    flair = picture.scans.get("t2f", np.zeros_like(picture.reference))
    scan_titles = {"t1c": "Contrast T1", "t2f": "FLAIR"}
    panels = {
        scan_titles[name]: np.dstack([scan / 255] * 3) for name, scan in picture.scans.items()
    }
    for title, labels in (("Reference", picture.reference), ("Prediction", picture.prediction)):
        colours = ListedColormap(["black", *TISSUE_COLOURS.values()])(labels)
        panels[title] = _over(flair, colours, 0.7 * (labels > 0))
    maps = {"Uncertainty": picture.uncertainty, "Disagreement (SD)": picture.deviation}
    for title, values in maps.items():
        if values is not None:
            opacity = np.minimum(values / _OPAQUE_FROM, 1)
            panels[title] = _over(flair, _MAP_COLOURS(values / _MAP_END), opacity)

    # One image, since laying out an axes for each panel takes five times as long.
    figure = Figure(figsize=(12, 2.9), facecolor="black")
    axes, (width, height) = figure.add_axes((0.005, 0.02, 0.94, 0.87)), flair.shape
    mosaic = np.rint(np.concatenate(list(panels.values())) * 255).astype(np.uint8)
    axes.imshow(mosaic.swapaxes(0, 1), aspect=picture.aspect, interpolation="nearest")
    axes.set_axis_off()
    for number, title in enumerate(panels):
        axes.text(
            (number + 0.5) * width, -1, title, color="white", size=11, ha="center", va="bottom"
        )
    axes.text(0.02 * width, 0.97 * height, "R", color="white")
    if any(values is not None for values in maps.values()):
        bar = figure.add_axes((0.955, 0.15, 0.008, 0.6))
        steps = np.linspace(1, 0, 64)[:, None]
        bar.imshow(steps, cmap=_MAP_COLOURS, aspect="auto", extent=(0, 1, 0, _MAP_END))
        bar.set(xticks=[], yticks=[0, _MAP_END / 2, _MAP_END])
        bar.tick_params(colors="white", left=False, labelleft=False, right=True, labelright=True)
    return figure


def _over(scan: Array, colours: Array, opacity: Array) -> Array:
    """A dimmer scan lets the colours stand out."""
    share = opacity[..., None]
    blended: Array = (1 - share) * scan[..., None] / 380 + share * colours[..., :3]
    return blended
