"""A condition is a kind of corruption at one level and with one random draw, or `clean`."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from segrely.core.errors import InputError
from segrely.core.task.brats import CHANNELS
from segrely.core.task.task import Task

# In version 1, all cases meet the same random patterns. In version 2, each case has its own for
# the `PER_CASE_KINDS`, and outside BraTS a scan's padding is told from its tissue.
SHARED_DRAWS, PER_CASE_DRAWS = 1, 2
# Add one whenever a corruption's voxels change, so that old and new data are never pooled.
CORRUPTIONS_VERSIONS = (SHARED_DRAWS, PER_CASE_DRAWS)
CORRUPTIONS_VERSION = CORRUPTIONS_VERSIONS[-1]


@dataclass(frozen=True)
class Kind:
    """A kind of corruption. `kinds.py` or `camera.py` of `prep/corruptions` has its function."""

    title: str
    # As in "Dice fell under …".
    in_words: str
    # What its level is, for a figure's axis.
    level_label: str
    # Levels lie between 0 and this.
    limit: float
    is_random: bool = False
    # Whether a higher level is more severe.
    is_graded: bool = True
    # Whether it can happen to CT and PET. If not, it alters MR channels alone.
    suits_all_scans: bool = False
    least_channels: int = 1
    suits_scans: bool = True
    suits_photos: bool = False
    needs_slices: bool = False
    # Whether its level is a quality: a whole number, of which a lower one is more severe.
    is_quality: bool = False


# Its level is the number of the channel, from 1.
MISSING_CHANNEL = "missing"
# A study lists its conditions in this order, which is hashed. So a new kind goes last.
CORRUPTION_KINDS = {
    "noise": Kind(
        "noise",
        "added noise",
        "noise, in SDs",
        10,
        is_random=True,
        suits_all_scans=True,
        suits_photos=True,
    ),
    # A bias of 1 or more would make the gain negative.
    "bias": Kind("bias field", "uneven brightness", "peak swing of the gain", 1, is_random=True),
    "blur": Kind("blur", "blurring", "σ in voxels", 10, suits_all_scans=True, suits_photos=True),
    "gamma": Kind("gamma", "altered contrast", "γ", 10, is_graded=False, suits_photos=True),
    "rician": Kind(
        "Rician noise", "the noise of a weak signal", "noise, in SDs", 10, is_random=True
    ),
    "motion": Kind("motion", "motion", "mm", 50, is_random=True),
    "ghosting": Kind("ghosting", "ghost images", "share of the signal", 1),
    "spike": Kind("spike", "stripes", "in SDs", 10, is_random=True),
    "thick": Kind(
        "thick slices", "thick slices", "mm", 50, suits_all_scans=True, needs_slices=True
    ),
    "misalign": Kind(
        "misaligned scan",
        "one misaligned scan",
        "mm",
        50,
        is_random=True,
        suits_all_scans=True,
        least_channels=2,
    ),
    "rangenoise": Kind("noise by range", "added noise", "share of the range", 1, is_random=True),
    MISSING_CHANNEL: Kind(
        "missing scan",
        "a missing scan",
        "the scan that is lost",
        0,
        is_graded=False,
        suits_all_scans=True,
        least_channels=2,
    ),
    "light": Kind(
        "uneven light",
        "uneven light",
        "peak swing of the gain",
        1,
        is_random=True,
        suits_scans=False,
        suits_photos=True,
    ),
    "jpeg": Kind(
        "JPEG compression",
        "JPEG compression",
        "quality",
        100,
        suits_scans=False,
        suits_photos=True,
        is_quality=True,
    ),
}
RANDOM_KINDS = tuple(name for name, kind in CORRUPTION_KINDS.items() if kind.is_random)
# A few numbers decide their whole pattern, so one draw may be lucky. Noise has one for each voxel.
PER_CASE_KINDS = ("bias", "motion", "spike", "misalign", "light")
# Their voxels depend on which value stands for no signal. The other kinds only add or rescale.
FLOOR_KINDS = ("bias", "blur", "rician", "motion", "ghosting", "thick", "misalign")
_LEVEL_LIMITS = {name: kind.limit for name, kind in CORRUPTION_KINDS.items() if kind.limit}
MOST_DRAWS = 20
# It stands for a CT scan's SD, which tells only how much air is in view.
CT_SPREAD_HU = 200.0
_PATTERN = (
    f"^(clean|{MISSING_CHANNEL}-({'|'.join(CHANNELS)}|00[01][0-9])|"
    f"({'|'.join(_LEVEL_LIMITS)})-[0-9][0-9.e-]{{0,24}}(-draw[0-9]{{1,2}})?)$"
)
# For the schemas of results.
NAME_SCHEMAS = {
    "study_condition": {"type": "string", "pattern": _PATTERN},
    "kind": {"enum": [*CORRUPTION_KINDS, "all"]},
}


@dataclass(frozen=True)
class Condition:
    """One way in which a study presents each case."""

    kind: str
    level: float = 0.0
    draw: int = 1
    # That of the missing channel.
    role: str = ""

    @property
    def level_name(self) -> str:
        """The level, or the missing channel, as the name spells it."""
        return self.role or str(int(self.level) if self._is_quality else self.level)

    @property
    def severity(self) -> float:
        """The level, turned so that it rises with the harm of a graded kind. Clean has 0."""
        return CORRUPTION_KINDS[self.kind].limit - self.level if self._is_quality else self.level

    @property
    def _is_quality(self) -> bool:
        return self.kind in CORRUPTION_KINDS and CORRUPTION_KINDS[self.kind].is_quality

    def suits(self, task: Task) -> bool:
        """Whether it makes sense for the task's channels."""
        if self == CLEAN:
            return True
        kind = CORRUPTION_KINDS[self.kind]
        if task.is_of_photos:
            return kind.suits_photos
        has_channels = len(task.roles) >= kind.least_channels and self.role in ("", *task.roles)
        return kind.suits_scans and (kind.suits_all_scans or task.has_mr) and has_channels

    @property
    def name(self) -> str:
        """Its name in files, such as `bias-0.8-draw2`."""
        if self == CLEAN:
            return self.kind
        return f"{self.kind}-{self.level_name}" + (f"-draw{self.draw}" if self.draw > 1 else "")

    @property
    def first_draw(self) -> "Condition":
        """The same corruption with its first random pattern."""
        return replace(self, draw=1)

    @property
    def position(self) -> tuple[int, float, int]:
        """A key that sorts `clean` first, and then by kind, severity and draw."""
        return ("clean", *CORRUPTION_KINDS).index(self.kind), self.severity, self.draw


CLEAN = Condition("clean")


def parse_condition(name: str, source: Path | str = "condition") -> Condition:
    """Read a condition from its name. An error names `source`."""
    kind, _, digits = name.strip().lower().partition("-")
    if (kind, digits) == (CLEAN.kind, ""):
        return CLEAN
    if kind == MISSING_CHANNEL and digits in CHANNELS:
        return Condition(kind, CHANNELS.index(digits) + 1.0, role=digits)
    if kind == MISSING_CHANNEL and re.fullmatch(r"00[01][0-9]", digits):
        return Condition(kind, int(digits) + 1.0, role=digits)
    draw = 1
    if drawn := re.fullmatch(r"(.+)-draw([0-9]{1,9})", digits):
        digits, draw = drawn[1], int(drawn[2])
    try:
        level = float(digits)
    except ValueError:
        level = math.nan
    if not 0 < level < _LEVEL_LIMITS.get(kind, 0):
        limits = ", ".join(f"{kind} below {limit:g}" for kind, limit in _LEVEL_LIMITS.items())
        raise InputError(
            source,
            f"{name!r} is not a condition.",
            f"Write clean, {MISSING_CHANNEL}-CHANNEL ({', '.join(CHANNELS)}), or KIND-LEVEL such "
            f"as blur-0.75, with a level above 0 ({limits}).",
        )
    if CORRUPTION_KINDS[kind].is_quality and level % 1:
        fix = f"Write a whole number, such as {kind}-30."
        raise InputError(source, f"{level} is no quality of {kind}.", fix)
    if not 1 <= draw <= (MOST_DRAWS if kind in RANDOM_KINDS else 1):
        fix = f"Ask for up to {MOST_DRAWS} draws of a random kind: {', '.join(RANDOM_KINDS)}."
        raise InputError(source, f"there is no draw {draw} of {kind}-{level}.", fix)
    return Condition(kind, level, draw)
