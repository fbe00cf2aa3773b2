"""The units and words in which a task's figures are given.

Inside, all is computed from the grid's spacing, in mm, mm³ and mL, and said of scans and voxels. A
photograph is 1 thick, so there a "mm³" is a pixel, or a mm² if the task has `pixel_mm`. `Units`
turns names, numbers and sentences into the task's own, where a file or a page is written.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

# A word that is joined to more, as in scan-01, scans/ or voxel_counts.npz, is part of a name.
_WORD = re.compile(
    r"(?<![\w/.-])(?:([Aa]) )?([Ss]can(?:ner)?|[Vv]oxel|[Vv]olume)(s?)(?![\w/-]|\.\w)"
    r"|(?:(?<=\d )|(?<=, )|(?<=\bin ))(mm³|mm|mL)(?![\w²-])"
)
Value = TypeVar("Value")
_WITH_UNIT = re.compile(r"(\w*volume\w*|penalty|ignored_up_to)_(mm|mm3|ml)")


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
    device: str

    def sized(self, ml: float) -> float:
        """A size in the unit `size`, without the noise of the product."""
        return ml if self.size_per_ml == 1 else float(f"{ml * self.size_per_ml:.12g}")

    def column(self, name: str) -> str:
        """What files call a column or a key. One that ends in `_ml` needs `sized` values."""
        if not (found := _WITH_UNIT.fullmatch(name)):
            return name
        unit = {"mm": self.length, "mm3": self.fine_size, "ml": self.size}[found[2]]
        return f"{found[1]}_{unit.lower().translate(str.maketrans('²³', '23'))}"

    def keyed(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """The values, none of which may be in mL, under the names that `column` gives."""
        return {self.column(name): value for name, value in values.items()}

    def worded(self, text: str, names: Iterable[str] = ()) -> str:
        """A text about scans, in these words and units. Users' `names` in it stay as they are.

        It changes no number, so a size in mL must go through `sized` first.
        """
        if self == OF_VOLUMES:
            return text
        kept = sorted({name for name in names if _WORD.search(name)}, key=len, reverse=True)
        names_in_text = rf"(?<!\w)({'|'.join(map(re.escape, kept))})(?!\w)"
        parts = re.split(names_in_text, text) if kept else [text]
        parts[::2] = [_WORD.sub(self._word, part) for part in parts[::2]]
        return "".join(parts)

    def _word(self, found: re.Match[str]) -> str:
        article, word, plural, unit = found.groups()
        if unit:
            return {"mm": self.length, "mm³": self.fine_size, "mL": self.size}[unit]
        words = {"scan": self.image, "scanner": self.device, "voxel": self.element}
        own = words.get(word.lower(), self.extent)
        before = f"{article}{'n' * (own[0] in 'aeiou')} " if article else ""
        return before + (own.capitalize() if word.istitle() else own) + plural


OF_VOLUMES = Units("mm", "mm³", "mL", 1, "voxel", "volume", "scan", "scanner")
OF_SCALED_PHOTOS = Units("mm", "mm²", "mm²", 1000, "pixel", "area", "image", "camera")
OF_PHOTOS = Units("px", "px", "px", 1000, "pixel", "area", "image", "camera")
