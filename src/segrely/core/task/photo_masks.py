"""Reading a mask from a 2-D image file, whose pixels may stand for labels in several ways."""

from collections.abc import Collection
from functools import reduce
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError, listed
from segrely.core.image.photos import Pixels, read_pixels
from segrely.core.image.volume import Array, Volume

# How far from black and white a lossy file or a palette may put them.
_NEAR = 32
AS_LABELS = "Save it as a grey PNG file whose values are the task's labels, with 0 for background."
_MOST_SHADES = 8


def read_photo_mask(path: Path, labels: Collection[int], ignored: int | None = None) -> Volume:
    """Read the values of a mask. Where there is one label, white stands for it."""
    pixels = read_pixels(path)
    if pixels.is_inverted:
        cause = "it declares that 0 is white, so either black or white may be the background."
        raise InputError(path, cause, AS_LABELS)
    values = _values_of(pixels, labels, ignored, path)
    unseen = values[:0] if pixels.alpha is None else values[pixels.alpha < pixels.alpha.max()]
    if unseen.size and not (np.isin(unseen, (0, ignored or 0)).all() and values.any()):
        raise InputError(path, "its labels seem to lie in its transparency.", AS_LABELS)
    stray = sorted({*np.unique(values[values != 0]).tolist()} - {*labels, ignored})
    if len(stray) > _MOST_SHADES:
        cause = f"it has {len(stray)} shades that are no labels, as a smoothed mask or a scan has."
        raise InputError(path, cause, f"{AS_LABELS} Resize masks by nearest neighbour only.")
    if stray:
        known = listed([*map(str, (0, *labels))], 20)
        cause = f"it holds the value {listed([*map(str, stray)])}, and may hold only {known}."
        fix = (
            f"If {stray[-1]} is a class, list it under `labels` in a task.yaml (docs/images.md). "
            f"If it marks what nobody annotated, add `ignore: {stray[-1]}` there."
        )
        raise InputError(path, cause, f"{AS_LABELS} {fix}")
    return Volume(values, pixels.grid)


def _values_of(pixels: Pixels, labels: Collection[int], ignored: int | None, path: Path) -> Array:
    brightest, darkest = (reduce(pick, pixels.colours) for pick in (np.maximum, np.minimum))
    known, highest = {0, *labels, ignored}, brightest.max()
    white = 65535 if brightest.dtype == np.uint16 and highest > 255 else 255
    is_white = darkest >= white - _NEAR
    is_rough = pixels.format == "JPEG"
    if pixels.indices is not None:
        is_rough = white not in known and len(np.unique(pixels.indices)) <= 2
    if is_rough:
        is_binary = (is_white | (brightest <= _NEAR)).all() and (is_white.any() or not highest)
    else:
        is_binary = white not in known and ((darkest == white) | (brightest == 0)).all()
    if len(labels) == 1 and (is_binary or pixels.is_one_bit):
        return np.asarray(is_white * np.uint8(min(labels)))
    if pixels.format == "JPEG":
        raise InputError(path, "it is compressed as JPEG, which blurs labels.", AS_LABELS)
    if pixels.palette is not None and np.ptp(pixels.palette, axis=1).any():
        return _indices_of(pixels, brightest, labels, path)
    if len(pixels.colours) > 1:
        raise InputError(path, "it is in colour, and no colour is a label.", AS_LABELS)
    if pixels.is_one_bit and highest:
        cause = "it is black and white, and the task has several labels."
        raise InputError(path, cause, AS_LABELS)
    return np.asarray(brightest)


def _indices_of(pixels: Pixels, brightest: Array, labels: Collection[int], path: Path) -> Array:
    """A coloured palette only shows the labels, unless a program has numbered the colours anew."""
    assert pixels.indices is not None
    assert pixels.palette is not None
    is_black = brightest <= _NEAR
    is_packed = len(labels) > 1 and (pixels.format == "GIF" or len(pixels.palette) <= max(labels))
    is_reordered = pixels.indices[is_black].any() and pixels.palette[0].max() > _NEAR
    # A palette of one colour has it at 0, whichever it is.
    is_lone = len(pixels.palette) == 1 and not is_black.all()
    if is_reordered or is_lone or (is_packed and pixels.indices.any()):
        cause = "its palette may have been sorted or shortened, so its numbers need not be labels."
        raise InputError(path, cause, AS_LABELS)
    return pixels.indices
