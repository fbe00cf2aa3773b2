"""The corruptions of photographs, which alter all colours of an image together, as a camera does.

Each takes a photograph, the level and the seed of the draw, and returns new (colour, pixel) values.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import ndimage

from segrely.core.image.volume import Array, Mask, Volume
from segrely.prep.corruptions.channel import Channel, per_value
from segrely.prep.corruptions.kinds import BLUR_REACH_SIGMAS, field_of, noise_of


@dataclass(frozen=True, eq=False)
class Photo:
    """One grey channel, or red, green and blue. Vectors hold the pixels of the field of view."""

    channels: Sequence[Channel]

    @cached_property
    def clean(self) -> Array:
        """The values as (colour, pixel)."""
        return np.array([channel.stored_values() for channel in self.channels], np.float64)

    @cached_property
    def spread(self) -> float:
        """The root mean square of the colours' SDs."""
        return float(np.sqrt(self.clean.var(axis=1).mean()))

    @cached_property
    def dtype(self) -> np.dtype:
        """That of its 8 or 16 bits, or float32 for any other file."""
        scan = self.channels[0].scan
        has_range = scan.stored.dtype in (np.uint8, np.uint16) and not scan.is_scaled
        return scan.stored.dtype if has_range else np.dtype(np.float32)

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Black and white. Where the file sets no range, the image's own stands in."""
        if self.dtype.kind == "u":
            # A file of 16 bits often uses only 12.
            whites = (2**bits - 1 for bits in (8, 10, 12, 14, 16))
            return 0, next(white for white in whites if white >= self.clean.max())
        black = min(self.clean.min(), 0)
        return black, self.clean.max() if self.clean.max() > black else black + 1

    @cached_property
    def in_view(self) -> Mask:
        """The field of view as (row, column) of the whole image."""
        case = self.channels[0].case
        return np.asarray(case.foreground.on_grid(case.grid.shape)[:, :, 0].T)

    @cached_property
    def nearest(self) -> Array:
        """For each (row, column), the place in a vector of the nearest pixel in view."""
        places = np.cumsum(self.in_view).reshape(self.in_view.shape) - 1
        if self.in_view.all():
            return places
        found = ndimage.distance_transform_edt(
            ~self.in_view, return_distances=False, return_indices=True
        )
        return np.asarray(places[*found])

    def exposed(self, values: Array) -> list[Volume]:
        """New values as its file could hold them: clipped, and rounded to whole steps."""
        values = values.clip(*self.limits)
        stored = (np.rint(values) if self.dtype.kind == "u" else values).astype(self.dtype)
        return [Volume(own, c.scan.grid) for own, c in zip(stored, self.channels, strict=True)]


def photos_of(channels: Sequence[Channel]) -> list[Photo]:
    """Three channels of one depth are a colour image. Any others are a grey image each."""
    is_colour = len(channels) == 3 and len({each.scan.stored.dtype for each in channels}) == 1
    return [Photo(channels)] if is_colour else [Photo([each]) for each in channels]


def noise(photo: Photo, level: float, seed: int) -> Array:
    """Add Gaussian noise of `level` SDs, which is as strong in every colour."""
    draws = np.array([noise_of(channel, seed) for channel in photo.channels])
    return np.asarray(photo.clean + level * photo.spread * draws)


def blur(photo: Photo, level: float, seed: int) -> Array:
    """Take the Gaussian mean of the pixels in view, with a σ of `level` pixels."""
    smooth = partial(ndimage.gaussian_filter, sigma=level, mode="constant")
    in_view, plane = photo.in_view, np.zeros(photo.in_view.shape)

    def summed(values: Array | float) -> Array:
        plane[in_view] = values
        return np.asarray(smooth(plane, truncate=BLUR_REACH_SIGMAS)[in_view])

    return np.asarray(np.array([summed(colour) for colour in photo.clean]) / summed(1.0))


def gamma(photo: Photo, level: float, seed: int) -> Array:
    """Raise the values, from 0 for black to 1 for white, to the power `level`."""
    black, white = photo.limits
    span = white - black
    return per_value(lambda x: black + span * ((x - black) / span) ** level, photo.clean)


def light(photo: Photo, level: float, seed: int) -> Array:
    """Multiply by one smooth field, whose gain swings by up to `level`."""
    return np.asarray(photo.clean * (1 + level * field_of(photo.channels[0], seed)))


def jpeg(photo: Photo, level: float, seed: int) -> Array:
    """Save as a JPEG file of the quality `level`, and read that again."""
    from PIL import Image

    # JPEG holds 8 bits, and a file of 16 often uses only 12.
    black = photo.limits[0]
    step = 1 if photo.dtype == np.uint8 else (photo.clean.max() - black) / 255 or 1
    pixels = np.rint((photo.clean.T - black) / step).astype(np.uint8)
    # The rim goes on outwards, since an edge against black would ring and darken it.
    rows, file = pixels.take(photo.nearest, axis=0), io.BytesIO()
    image = Image.fromarray(rows if len(photo.channels) == 3 else rows[:, :, 0])
    image.save(file, "JPEG", quality=int(level), subsampling="4:2:0")
    with Image.open(file, formats=["JPEG"]) as saved:
        return np.asarray(black + float(step) * np.atleast_3d(np.asarray(saved))[photo.in_view].T)


PHOTO_CORRUPTIONS: dict[str, Callable[[Photo, float, int], Array]] = {
    function.__name__: function for function in (noise, blur, gamma, light, jpeg)
}
