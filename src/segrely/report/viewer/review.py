"""The page on which a person checks every converted case, and its picture of each."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from scipy import ndimage

from segrely.core.cases.case_files import role_names
from segrely.core.image.boxes import bounding_box
from segrely.core.image.volume import Array, Volume
from segrely.core.task.brats import BRATS
from segrely.report.common.rendering import rendered
from segrely.schemas.cohort.conversion import PICTURE_FILE, Conversion, StoppedCase

REVIEW_FILE = "review.html"
COLOURS = {"brain": "#F0E442", "atlas": "#56B4E9", "reference": "#FF4B4B"}
_ANCHOR, _OTHERS = "t1c", {"t1n": "T1", "t2w": "T2", "t2f": "FLAIR"}
_SAGITTAL, _CORONAL, _AXIAL = range(3)
_TILE_PIXELS, _SQUARE_PIXELS, _FIELD_MM = 320, 54, 216.0
_COLUMNS = 4
# It takes in the scalp, but not the face, nor the margin into which a scanner may burn a name.
_AROUND_BRAIN_MM = 20.0
# Each cut's axis, and how far it lies through the atlas's brain.
_OUTLINE_CUTS = (
    *((_AXIAL, share) for share in (0.2, 0.4, 0.6, 0.82)),
    *((_CORONAL, 0.55), (_SAGITTAL, 0.42)),
)
_FIT_CUTS = ((_AXIAL, 0.58), (_SAGITTAL, 0.42))

Cut = tuple[int, float]


def render_review(
    cases: Mapping[str, Conversion], stopped: Sequence[StoppedCase], atlas_credit: str
) -> bytes:
    """The page. It links each case's picture, so that a browser opens it for thousands."""

    def urgency(case: str) -> tuple[int, float, str]:
        return -len(cases[case].doubts), cases[case].atlas_dice or 0, case

    return rendered(
        "review.html",
        cases={case: cases[case] for case in sorted(cases, key=urgency)},
        stopped=stopped,
        atlas_credit=atlas_credit,
        picture=PICTURE_FILE,
        colours=COLOURS,
        role_names=role_names(BRATS),
    )


def review_picture(
    heads: Mapping[str, Volume], brain: Volume, atlas_brain: Volume, reference: Volume | None
) -> bytes:
    """A JPEG of the brain's outline, and of how the scans meet.

    All volumes share one LPS grid, and `heads` still have their skull.
    """
    knife = _Knife(atlas_brain)
    whites = {c: np.percentile(h.stored[brain.stored > 0], 99) or 1 for c, h in heads.items()}
    # The atlas's too, so that a part of the brain that was missed is seen.
    brains = np.maximum(brain.stored, atlas_brain.stored)

    def grey(channel: str, cut: Cut) -> Array:
        pixels = np.clip(knife.cut(heads[channel].stored, cut) / whites[channel], 0, 1.2)
        away_mm = ndimage.distance_transform_edt(
            knife.cut(brains, cut) < 0.5, _FIELD_MM / _TILE_PIXELS
        )
        return np.asarray(pixels * (away_mm <= _AROUND_BRAIN_MM))

    cuts, outlines = list(_OUTLINE_CUTS), {"atlas": atlas_brain.stored, "brain": brain.stored}
    if reference and reference.stored.any():
        outlines["reference"] = np.minimum(reference.stored, 1)
        cuts[2] = knife.through_most(reference.stored)
    tiles = [
        _titled(
            _outlined(grey(_ANCHOR, cut), {n: knife.cut(m, cut) for n, m in outlines.items()}),
            "Contrast T1",
            cut,
        )
        for cut in cuts
    ]
    is_other = (np.indices((_TILE_PIXELS,) * 2) // _SQUARE_PIXELS).sum(axis=0) % 2 == 0
    tiles += [
        _titled(
            _outlined(np.where(is_other, grey(channel, cut), grey(_ANCHOR, cut)), {}),
            f"{called} and contrast T1",
            cut,
        )
        for channel, called in _OTHERS.items()
        for cut in _FIT_CUTS
    ]
    rows = [tiles[start : start + _COLUMNS] for start in range(0, len(tiles), _COLUMNS)]
    sheet = np.vstack([np.hstack(row) for row in rows])
    content = io.BytesIO()
    Image.fromarray(sheet).save(content, "jpeg", quality=88, subsampling=0)
    return content.getvalue()


class _Knife:
    """Cuts square tiles around the atlas's brain, as radiologists view them."""

    def __init__(self, atlas_brain: Volume) -> None:
        box = bounding_box(atlas_brain.stored)
        self._first, self._last = np.array([(span.start, span.stop - 1) for span in box]).T
        self._spacing_mm = atlas_brain.grid.spacing_mm

    def cut(self, values: Array, cut: Cut) -> Array:
        """The tile of a volume at that cut."""
        axis, share = cut
        index = round(self._first[axis] + share * (self._last[axis] - self._first[axis]))
        offsets_mm = np.linspace(-_FIELD_MM / 2, _FIELD_MM / 2, _TILE_PIXELS)
        across, down = (
            (self._first[a] + self._last[a]) / 2 + offsets_mm / self._spacing_mm[a]
            for a in range(3)
            if a != axis
        )
        at = np.meshgrid(across, down if axis == _AXIAL else down[::-1])
        plane = values.take(index, axis).astype(np.float32)
        return np.asarray(ndimage.map_coordinates(plane, at, order=1))

    def through_most(self, labels: Array) -> Cut:
        """The axial cut that holds the most labelled voxels."""
        index = np.count_nonzero(labels, axis=(0, 1)).argmax()
        return _AXIAL, (index - self._first[_AXIAL]) / (self._last - self._first)[_AXIAL]


def _outlined(grey: Array, masks: Mapping[str, Array]) -> Array:
    tile = np.dstack([np.rint(grey / 1.2 * 255).astype(np.uint8)] * 3)
    for name, mask in masks.items():
        inside = mask >= 0.5
        tile[inside & ~ndimage.binary_erosion(inside)] = ImageColor.getrgb(COLOURS[name])
    return tile


def _titled(tile: Array, title: str, cut: Cut) -> Array:
    image = Image.fromarray(tile)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    side = "front" if cut[0] == _SAGITTAL else "R"
    for at, text in (((4, 2), title), ((4, _TILE_PIXELS - 20), side)):
        pen.text(at, text, "white", font, stroke_width=1, stroke_fill="black")
    return np.asarray(image)
