"""The units and words in which a task's figures are given.

Inside, all is computed from the grid's spacing, in mm, mm³ and mL. A photograph is 1 thick, so
there a "mm³" is a pixel, or a mm² if the task has `pixel_mm`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Units:
    """What lengths, sizes and images are called."""

    length: str
    # The unit of what is a mm³ inside, and has the same number.
    fine_size: str
    # The unit of what is a mL inside, and how many of it that makes.
    size: str
    size_per_ml: float
    # "voxel" or "pixel", "volume" or "area", and "scan" or "image".
    element: str
    extent: str
    image: str


OF_VOLUMES = Units("mm", "mm³", "mL", 1, "voxel", "volume", "scan")
OF_SCALED_PHOTOS = Units("mm", "mm²", "mm²", 1000, "pixel", "area", "image")
OF_PHOTOS = Units("px", "px", "px", 1000, "pixel", "area", "image")
