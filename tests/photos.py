"""Synthetic photographs with vessels in a round field of view, and cohorts of them."""

from pathlib import Path

import numpy as np
from PIL import Image

RGB_TASK = "channels: [R=photo, G=photo, B=photo]\nlabels: {vessel: 1}\n"
GREY_TASK = "channels: [grey=photo]\nlabels: {vessel: 1}\n"


def draw_photo(seed, size=(56, 48)):
    """Give the RGB pixels, the vessels and the field of view, each by (row, column).

    Vessels are dark in green, and reach beyond the field of view, where the picture is dim.
    """
    rng = np.random.default_rng(seed)
    y, x = np.indices(size[::-1])
    view = np.hypot(x - size[0] / 2 - 1, y - size[1] / 2) < 0.45 * min(size)
    wave = size[1] * (rng.uniform(0.4, 0.6) + 0.15 * np.sin(x / rng.uniform(5, 9) + seed))
    vessels = (abs(y - wave) < 2) | (abs(x - size[0] * rng.uniform(0.3, 0.45) - y / 5) < 1.5)
    colours = np.where(vessels[..., None], (150, 50, 40), (200, 140, 70))
    colours = np.where(view[..., None], colours, 10) + rng.normal(0, 4, colours.shape)
    return colours.clip(1, 255).astype(np.uint8), vessels, view


def save(path, pixels, **options):
    """Write an array by (row, column) or one of Pillow's images. A mask becomes 0 and 255."""
    if isinstance(pixels, np.ndarray):
        pixels = Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels.save(path, **options)
    return path


def write_photos(root, cases=3, *, size=(56, 48), grey=False, fov=True, task=True, seed=0):
    """Write images/, labels/ and perhaps fov/, each with eye00.png and so on, and a task.yaml."""
    for number in range(cases):
        pixels, vessels, view = draw_photo(seed + number, size)
        folders = {"images": pixels[..., 1] if grey else pixels, "labels": vessels}
        for folder, values in (folders | ({"fov": view} if fov else {})).items():
            save(root / folder / f"eye{number:02d}.png", values)
    if task:
        (root / "task.yaml").write_text(GREY_TASK if grey else RGB_TASK)
    return root
