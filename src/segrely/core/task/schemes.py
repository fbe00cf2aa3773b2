"""Label schemes: which value means which tissue, and how to tell from a file's name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segrely.core.errors import InputError, listed
from segrely.core.task.brats import CORE, ENHANCING, OEDEMA, is_generic_folder
from segrely.core.task.task import Task


class UndecidedSchemeError(InputError):
    """The labels may well be right, but the site must say what they mean."""


class OtherSchemeError(InputError):
    """The labels do not fit the expected scheme, but they fit another."""


@dataclass(frozen=True)
class Scheme:
    """A numbering: `meaning` maps each non-zero value to the task's label, or to 0 for none."""

    name: str
    meaning: Mapping[int, int]
    # The file that declares it, if any.
    source: Path | None = field(default=None, compare=False)
    # nnU-Net's label for voxels that nobody annotated.
    ignored: int | None = field(default=None, compare=False)
    # Of a task other than BraTS, whose values stand for themselves: each one's name.
    names: Mapping[int, str] | None = field(default=None, compare=False)
    # The size that the task gives to the pixels of a 2-D image file.
    pixel_mm: float | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name if self.source is None else f"{self.name} by {self.source.name}"

    @property
    def has_cavity(self) -> bool:
        """Whether 4 is the resection cavity, as after treatment."""
        return self.meaning == BRATS2024.meaning

    def covers(self, values: set[int]) -> bool:
        """Whether it knows all these values."""
        return values <= self.meaning.keys()


# The candidates for one file.
Schemes = tuple[Scheme, ...]

BRATS2021 = Scheme("brats2021", {1: CORE, 2: OEDEMA, 4: ENHANCING})
BRATS2023 = Scheme("brats2023", {1: CORE, 2: OEDEMA, 3: ENHANCING})
BRATS2024 = Scheme("brats2024", {1: CORE, 2: OEDEMA, 3: ENHANCING, 4: 0})
PED2024 = Scheme("ped2024", {1: ENHANCING, 2: CORE, 3: CORE, 4: OEDEMA})
MSD = Scheme("msd", {1: OEDEMA, 2: CORE, 3: ENHANCING})
BRATS2015 = Scheme("brats2015", {1: CORE, 2: OEDEMA, 3: CORE, 4: ENHANCING})
SCHEMES = {each.name: each for each in (BRATS2023, BRATS2021, BRATS2024, PED2024, MSD, BRATS2015)}

_TISSUES = {"core": CORE, "oedema": OEDEMA, "edema": OEDEMA, "enhancing": ENHANCING, "cavity": 0}
_CHOICES = f"one of {', '.join(SCHEMES)}, or values such as core=2,oedema=3,enhancing=1"

# The first pattern found in a file's name, or else in its folder's, gives the possible schemes.
_EDITIONS = (
    (r"brats(2024)?[-_]ped", (BRATS2023, PED2024)),
    (r"brats[-_]gli-\d{5}-1\d\d|patientid_\d{4}_timepoint_", (BRATS2024,)),
    (r"^vsd\.brain|brats_(2013|tcia\d*)_pat\d", (BRATS2015,)),
    (r"brats[-_]met", (BRATS2023, BRATS2024, BRATS2021)),
    (r"brats(2024)?[-_](gli|ssa|men|goat|rel)", (BRATS2023,)),
    (r"brats(20)?(17|18|19|20|21)_", (BRATS2021,)),
    (r"upenn-gbm|ucsf-pdgm|glistrboost", (BRATS2021,)),
    (r"^brats_\d{3}\.", (MSD,)),
)
_ENDINGS = ((r"-seg\.(nii|mha|nrrd)", (BRATS2023,)), (r"_seg\.(nii|mha|nrrd)", (BRATS2021,)))


def scheme_of_task(task: Task) -> Scheme:
    """The labels that segrely itself writes."""
    meaning = {value: value for value in task.labels}
    own = Scheme("the task's", meaning, ignored=task.ignore_label, names=task.labels)
    return BRATS2023 if task.has_schemes else replace(own, pixel_mm=task.pixel_mm)


def scheme_under(task: Task, declared: Scheme | None, option: str = "--scheme") -> Scheme | None:
    """Give the declared scheme if the task has several, and else the task's own."""
    if task.has_schemes:
        return declared
    if declared and not declared.names:
        cause = f"{declared} is a label scheme of BraTS, and the task is another."
        fix = "Leave it out: the task gives the labels."
        raise InputError(declared.source or option, cause, fix)
    return scheme_of_task(task)


def parse_scheme(text: str, source: Path | str = "--scheme") -> Scheme:
    """A scheme from its name, or spelled out as `core=2,oedema=3,enhancing=1`."""
    plain = text.lower().replace(" ", "")
    if plain in SCHEMES:
        return SCHEMES[plain]
    parts = [re.fullmatch(r"([a-z]+)=([1-9]\d?)", part) for part in plain.split(",")]
    meaning = {int(part[2]): _TISSUES[part[1]] for part in parts if part and part[1] in _TISSUES}
    if len(meaning) != len(parts) or len(set(meaning.values()) - {0}) < 2:
        raise InputError(source, f"{text!r} is not a label scheme.", f"Give {_CHOICES}.")
    return Scheme(plain, meaning)


def declared_in(source: Path, meaning: Mapping[int, int], ignored: int | None = None) -> Scheme:
    """The scheme that a file declares, under its usual name or spelled out for `parse_scheme`."""
    tissues = {label: name for name, label in reversed(_TISSUES.items())}
    spelled = ",".join(f"{tissues[label]}={value}" for value, label in sorted(meaning.items()))
    name = next((each.name for each in SCHEMES.values() if each.meaning == meaning), spelled)
    return Scheme(name, meaning, source, ignored)


def schemes_of_edition(path: Path) -> Schemes:
    """The schemes of the edition that a file or its folder is named after, if any."""
    folder, above, *_ = (*(parent.name for parent in path.absolute().parents), "")
    names = (path.name, folder, above if is_generic_folder(folder) else "")
    return next(filter(None, (_first_match(name, _EDITIONS) for name in names)), ())


def is_post_treatment(case: str) -> bool:
    """Whether the case is named as those of the post-treatment edition are."""
    return _first_match(case, _EDITIONS) == (BRATS2024,)


def schemes_of_reference(path: Path) -> Schemes:
    """The schemes that a reference's name leaves possible."""
    return schemes_of_edition(path) or _first_match(path.name, _ENDINGS) or (*SCHEMES.values(),)


def _first_match(name: str, patterns: Sequence[tuple[str, Schemes]]) -> Schemes:
    return next((found for pattern, found in patterns if re.search(pattern, name.lower())), ())


def choose_scheme(path: Path, values: set[int], candidates: Schemes, *, option: str) -> Scheme:
    """The candidate that fits the non-zero `values`, unless those that fit disagree."""
    fitting = [scheme for scheme in candidates if scheme.covers(values)]
    if not fitting:
        closest = min(candidates, key=lambda scheme: len(values - scheme.meaning.keys()))
        stray = sorted(values - closest.meaning.keys())
        if closest.ignored in stray:
            cause = f"it holds the ignore label {closest.ignored}, and must be a whole mask here."
            fix = "Give a mask that labels every voxel, or leave the file out."
            raise InputError(path, cause, fix)
        if closest.names:
            declares = f"{closest.source} paints" if closest.source else "the task has"
            raise InputError(
                path,
                f"it holds the label {', '.join(map(str, stray[:8]))}, and {declares} only 0, "
                f"{listed([*map(str, closest.meaning)], 20)}.",
                "Correct those voxels, or complete the task. If they mark what nobody annotated "
                f"in a reference, add `ignore: {stray[-1]}` to its labels.",
            )
        fits_another = any(scheme.covers(values) for scheme in SCHEMES.values())
        raise (OtherSchemeError if fits_another else InputError)(
            path,
            f"it holds the stray label {', '.join(map(str, stray[:8]))}; the scheme "
            f"{closest} has only 0, {', '.join(map(str, sorted(closest.meaning)))}.",
            f"Correct those voxels or, if the file follows another scheme, give {option} "
            f"({_CHOICES}).",
        )
    if len({tuple(scheme.meaning[value] for value in values) for scheme in fitting}) > 1:
        raise UndecidedSchemeError(
            path,
            f"its labels {sorted(values)} are ambiguous: they mean different regions in the "
            f"schemes {', '.join(map(str, fitting))}.",
            f"Give {option} ({_CHOICES}).",
        )
    return fitting[0]
