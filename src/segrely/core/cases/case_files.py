"""A case's files by role, and what the names of files and cases tell."""

import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from segrely.core.errors import InputError, listed
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import decoded
from segrely.core.task.brats import PHASE, VISIT
from segrely.core.task.task import Task

REFERENCE, SECOND_RATER, FIELD_OF_VIEW = "seg", "seg2", "fov"
# Each rater's role, and number. Rater 1 drew the reference.
MOST_RATERS = 9
FURTHER_RATERS = {f"{REFERENCE}{number}": number for number in range(2, MOST_RATERS + 1)}
RATERS = {REFERENCE: 1, **FURTHER_RATERS}
ORDINALS = dict(
    enumerate(("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"), 2)
)
ANY = "{any}"
COMBINED = "combined_labels"
# A derived file gives way to the usual one that it ships with. Any other two are a doubled file.
USUAL, DERIVED, UNMARKED = 0, 1, 2

# A hyphen stands for any separator. Of the endings that fit, the longest counts.
_MASK = r"(seg|segm|gt|(tumou?r-)?segmentations?|tumou?r-?(seg|mask))"
_CONTRAST_T1 = r"t1w?-?(c|ce|gd|gad|post)"
_ENDINGS = (
    ("t1n", USUAL, r"(brain-)?t1[nw]?(-?pre)?"),
    ("t1c", USUAL, rf"(brain-)?{_CONTRAST_T1}"),
    ("t2w", USUAL, r"(brain-)?t2w?"),
    ("t2f", USUAL, r"(brain-)?(t2f|(t2w?-?)?flair)"),
    (REFERENCE, USUAL, rf"(final-)?{_MASK}(-rater-?1)?|seg-?1|rater-?1|labels?"),
    *(
        (
            role,
            USUAL,
            rf"{_MASK}-?{n}|({_MASK}-)?(rater-?{n}|{ORDINALS[n]}-rater)|rater-?{n}-{_MASK}",
        )
        for role, n in FURTHER_RATERS.items()
    ),
    # UCSF-PDGM and UPenn-GBM ship these beside the usual ones.
    ("t1n", DERIVED, r"t1-bias"),
    ("t1c", DERIVED, rf"{_CONTRAST_T1}-bias"),
    ("t2w", DERIVED, r"t2-bias"),
    ("t2f", DERIVED, r"flair-bias"),
    (REFERENCE, DERIVED, r"automated-approx-segm|brain-seg|glistrboost"),
    (REFERENCE, USUAL, r"glistrboost-manuallycorrected"),
    # A brain's outline, and a subtraction image.
    ("", USUAL, rf"brain-(parenchyma-)?segmentation|{_CONTRAST_T1}-t1"),
)
_Ending = tuple[str, int, re.Pattern[str]]
_SEPARATOR = "[-_. ]"
# BraTS 2013 to 2015, where each file has a number of its own.
_VSD = re.compile(r"vsd\.brain.*\.(?:mr_(\w+)|ot)\.\d+", re.IGNORECASE)
_BIDS = re.compile(r"(sub-[a-z0-9]+(?:_[a-z]+-[a-z0-9+]+)*)_([a-z0-9]+)", re.IGNORECASE)
# These tell files apart. Any other entity, such as `ses`, is part of the case's name.
_BIDS_FILE_ENTITIES = ("acq", "ce", "rec", "run", "part", "space", "res", "desc", "label", "seg")

DEFAULT_POPULATION = "gli"
# Finds the names that `prepare` gives.
SAMPLE_GLOB = "*-REL-[0-9]*"
_BRATS = r"brats[-_ ]?(20\d\d)?[-_ ]"
_POPULATIONS = {
    "met": rf"{_BRATS}mets?|(brain)?mets|metasta[a-z]+|bmsr|brainmetshare|metstobrain",
    "men": rf"{_BRATS}mens?|meningiomas?",
    "ped": rf"{_BRATS}peds?",
    "ssa": rf"{_BRATS}ssa",
    "gli": rf"{_BRATS}gli|brats(20)?(1\d|20|21)|gliomas?|gbm|pdgm",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileName:
    """What a file's name tells: its case, and whether it is a scan or a reference."""

    # Empty for a plain name such as `t1`, whose case is named by its folder.
    case: str
    role: str
    rank: int = USUAL

    @property
    def is_scan(self) -> bool:
        """Whether its role is a channel."""
        return not self.is_mask and self.role != FIELD_OF_VIEW

    @property
    def is_mask(self) -> bool:
        """Whether it is a rater's."""
        return self.role in RATERS


def as_text(name: str) -> str:
    """One spelling for a name from any system: macOS splits accents, and old shares lack UTF-8."""
    return name if name.isascii() else unicodedata.normalize("NFC", decoded(os.fsencode(name)))


def by_patterns(
    stem: str, patterns: Mapping[str, str], folders: Sequence[str] = ()
) -> FileName | None:
    """Parse a name by the site's patterns, which may name the last of the `folders` above it."""
    for role, pattern in sorted(patterns.items(), key=lambda item: -len(item[1])):
        name = "/".join([*folders, stem][-1 - pattern.count("/") :])
        if match := _compiled(pattern).fullmatch(name):
            return FileName(match.groupdict().get("case", ""), role)
    return None


def parse_name(
    stem: str, patterns: Mapping[str, str], folders: Sequence[str] = ()
) -> FileName | None:
    """Parse the name of a BraTS file. A role in the site's `patterns` is found by those alone."""
    if own := by_patterns(stem, patterns, folders):
        return own
    if vsd := _VSD.fullmatch(stem):
        stem = vsd[1] or REFERENCE
    found = _by_bids(*bids.groups()) if (bids := _BIDS.fullmatch(stem)) else _by_ending(stem)
    return found if found and found.role not in patterns else None


def parse_task_name(stem: str, task: Task, *, has_scans: bool) -> FileName | None:
    """Parse a name for another task: by an ending such as `seg`, a channel's name, or `image`."""
    # AbdomenAtlas's label map, and the majority of KiTS21's raters.
    if stem.lower() in (COMBINED, "aggregated_maj_seg"):
        return FileName("", REFERENCE)
    endings = [e for e in _brats_endings() if e[0] in RATERS and e[1] == USUAL]
    endings += [(REFERENCE, USUAL, _ending("mask")), *(_scan_endings(task) if has_scans else ())]
    return _by_ending(stem, endings)


def numbered_channels(stems: Iterable[str], task: Task) -> dict[str, FileName]:
    """Parse a folder's names of the form `CASE_0000`, unless the numbers are the cases' own."""
    found = [match for stem in stems if (match := re.fullmatch(r"(.+)_(\d{4})", stem))]
    roles = [match[2] for match in found]
    is_of_channels = set(roles) <= set(task.roles) or roles.count(task.roles[0]) > 1
    return {m[0]: FileName(m[1], m[2]) for m in found if is_of_channels and m[2] in task.roles}


def numbered_masks(stems: Collection[str], task: Task) -> dict[str, FileName]:
    """Parse a folder's names such as `segmentation-2`, where the number is a case's and no rater's.

    A third mask tells so, unless it says `rater` or the first mask lies beside it.
    """

    def case_in(stem: str) -> str:
        return name.case if (name := parse_task_name(stem, task, has_scans=False)) else stem

    firsts = {case_in(stem) for stem in stems if not stem[-1:].isdecimal()}
    numbers = (re.fullmatch(r"(\D+)([03-9]|\d\d+)", stem) for stem in stems)
    starts = {match[1] for match in numbers if match and "rater" not in match[1].lower()}
    serial = (f"{s}{n}" for s in starts if case_in(f"{s}2") not in firsts for n in RATERS.values())
    return {stem: FileName(stem, REFERENCE, UNMARKED) for stem in serial}


@cache
def _scan_endings(task: Task) -> list[_Ending]:
    names = ["-?".join(map(re.escape, re.split(r"[-_. ]+", each.name))) for each in task.channels]
    if len(names) == 1:
        names[0] += "|image|img|imaging|scan|volume|ct|mri?"
    pairs = zip(task.roles, names, strict=True)
    return [(role, USUAL, _ending(name)) for role, name in pairs if names.count(name) == 1]


@cache
def _brats_endings() -> list[_Ending]:
    return [(role, rank, _ending(ending)) for role, rank, ending in _ENDINGS]


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|{_SEPARATOR}+)({pattern.replace('-', _SEPARATOR)})$", re.IGNORECASE)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """The first `*` is the case's name. Any further one, and `{any}`, stand for any text."""
    pieces = as_text(image_stem(pattern, True) or pattern).replace("{case}", "*").split("*")
    regex = "\0".join(map(re.escape, pieces)).replace("\0", "(?P<case>.+?)", 1)
    return re.compile(regex.replace("\0", ".*").replace(re.escape(ANY), ".*"), re.IGNORECASE)


def _by_ending(stem: str, endings: Sequence[_Ending] = ()) -> FileName | None:
    found = ((end.search(stem), role, rank) for role, rank, end in endings or _brats_endings())
    fitting = (FileName(stem[: match.start()], role, rank) for match, role, rank in found if match)
    longest = min(fitting, key=lambda name: len(name.case), default=None)
    return longest if longest and longest.role else None


def _by_bids(head: str, suffix: str) -> FileName | None:
    pairs = [part.split("-") for part in head.split("_")]
    case = "_".join("-".join(pair) for pair in pairs if pair[0].lower() not in _BIDS_FILE_ENTITIES)
    entities = {key.lower(): value.lower() for key, value in pairs}
    described = " ".join(entities.get(key, "") for key in ("desc", "label", "seg")).strip()
    plain = _by_ending(suffix)
    if suffix.lower() in ("dseg", "mask", "roi") or (plain and plain.role == REFERENCE):
        if rater := next((r for r, n in FURTHER_RATERS.items() if f"rater{n}" in described), None):
            return FileName(case, rater)
        if re.search("tumou?r|lesion|brats|manual|rater1", described):
            return FileName(case, REFERENCE)
        # Such as `desc-brain_mask`, or an atlas.
        is_other = (described and not plain) or suffix.lower() in ("mask", "roi")
        return None if is_other else FileName(case, REFERENCE)
    if plain is None:
        return None
    has_agent = entities.get("ce", "none") not in ("none", "no", "false", "pre", "native")
    is_post = re.fullmatch(r"(t1)?(c|ce|gd|gad\w*|post\w*|contrast)", entities.get("acq", ""))
    if has_agent or is_post:
        is_t1 = plain.role in ("t1n", "t1c")
        return FileName(case, "t1c") if is_t1 else FileName(case, plain.role, DERIVED)
    return FileName(case, plain.role)


@dataclass(frozen=True)
class CaseFiles:
    """A case's files by role: the task's channels, `seg`, and any `seg2` to `seg9` and `fov`."""

    name: str
    # A mask's may be a folder, with a file for each structure.
    paths: Mapping[str, Path]
    task: Task
    # Where the channels share one 4-D or colour file, the volume that holds each.
    volumes: Mapping[str, int] = field(default_factory=dict)

    @property
    def scans(self) -> tuple[Path, ...]:
        """The file of each channel, in the task's order."""
        return tuple(self.paths[channel] for channel in self.task.roles)

    @property
    def has_scans(self) -> bool:
        """Whether every channel has a file."""
        return self.paths.keys() >= set(self.task.roles)

    @property
    def reference(self) -> Path:
        """The first rater's mask."""
        return self.paths[REFERENCE]

    @property
    def further_raters(self) -> dict[int, Path]:
        """The other raters' masks, by their numbers."""
        return {n: self.paths[role] for role, n in FURTHER_RATERS.items() if role in self.paths}


def role_names(task: Task) -> dict[str, str]:
    """What messages call the file of each role."""
    scans = {channel.role: f"{channel.name} scan" for channel in task.channels}
    masks = {REFERENCE: "reference"}
    masks |= {role: f"mask of the {ORDINALS[n]} rater" for role, n in FURTHER_RATERS.items()}
    if task.is_of_photos:
        return dict.fromkeys(scans, "image") | masks | {FIELD_OF_VIEW: "field of view"}
    return scans | masks


def without_side(case: str) -> str:
    """The patient in a name such as `Image_01L` or `12_left`, which is of one eye or side."""
    match = re.fullmatch(r"(.*\d)[-_ ]?(l|r|left|right|od|os)", case, re.IGNORECASE)
    return match[1] if match else case


def without_phase(case: str) -> str:
    """The examination in a name such as `patient001_frame01` or `001_SA_ED`, else the case."""
    match = re.fullmatch(rf"(.+?)[-_ ]{PHASE}", case, re.IGNORECASE)
    return match[1] if match else case


def default_patient(case: str) -> str:
    """The subject in a name such as `BraTS-GLI-00000-001` or `sub-01_ses-2`, else the case."""
    case = without_phase(case)
    subjects = (
        r"(BraTS-[A-Z]+-\d{5})-\d{3}",
        r"(.+?)_ses-.+",
        r"(sub-[a-z0-9]+)(_[a-z]+-[a-z0-9]+)+",  # BIDS
        # The subject has a number, or else that of the visit would be all that tells cases apart.
        rf"(.*?\d.*?)[-_ ]{VISIT}",
        r"((?:UPENN-GBM|UCSD-PTGBM|RHUH)-\d+)_\d\d?",
        r"(TCGA-\w\w-\w{4})_[\d.]+",
        r"(brats_(?:2013|tcia)_pat\d+)_\d+",
        r"(1\d{5})[A-H]",  # UCSF-BMSR
    )
    matches = (re.fullmatch(subject, case, re.IGNORECASE) for subject in subjects)
    return next((match[1] for match in matches if match), case)


def population_of(name: str) -> str | None:
    """The population that the name of a case, a file or a folder gives, if any."""
    for population, pattern in _POPULATIONS.items():
        if re.search(rf"(?<![a-z])(?<!non.)(?<!vs.)({pattern})(?![a-z])", name.lower()):
            return population
    return None


def is_sample_name(name: str) -> bool:
    """Whether `prepare` gave the name."""
    return re.fullmatch(r"(BraTS|Scan)-REL-\d{5}-\d{3}", name) is not None


def review_lesion_rule(folder: Path, cases: Sequence[str]) -> None:
    """Tell that cases of no known population count as gliomas, or stop if the path denies it."""
    if not cases:
        return
    named = {population_of(name) for name in folder.absolute().parts[-3:]}
    hinted = [population for population in ("met", "men") if population in named]
    which = listed(cases, 1)
    where = "in site.yaml or cohort.csv, or --population to `score`."
    if hinted:
        raise InputError(
            folder,
            f"its path names another tumour than a glioma, whose lesion rule would score {which}.",
            f"Give `population: {hinted[0]}`, or else `population: gli`, {where}",
        )
    advice = f"For metastases or meningiomas, give `population` (met or men) {where}"
    log.info("The glioma lesion rule scores %s. %s", which, advice)
