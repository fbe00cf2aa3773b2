"""A case's files by role, and what its name tells."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segrely.core.cases.file_names import REFERENCE, SECOND_RATER
from segrely.core.errors import InputError
from segrely.core.task.spellings import PHASE, VISIT
from segrely.core.task.task import Task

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
class CaseFiles:
    """A case's files by role: the task's channels, `seg` and perhaps `seg2`."""

    name: str
    # A mask's may be a folder, with a file for each structure.
    paths: Mapping[str, Path]
    task: Task
    # Where the channels share one 4-D file, the volume that holds each.
    volumes: Mapping[str, int] = field(default_factory=dict)

    @property
    def scans(self) -> tuple[Path, ...]:
        return tuple(self.paths[channel] for channel in self.task.roles)

    @property
    def has_scans(self) -> bool:
        return self.paths.keys() >= set(self.task.roles)

    @property
    def reference(self) -> Path:
        return self.paths[REFERENCE]


def role_names(task: Task) -> dict[str, str]:
    scans = {channel.role: f"{channel.name} scan" for channel in task.channels}
    return scans | {REFERENCE: "reference", SECOND_RATER: "mask of a second rater"}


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
    """For cases whose population nothing gives."""
    if not cases:
        return
    named = {population_of(name) for name in folder.absolute().parts[-3:]}
    hinted = [population for population in ("met", "men") if population in named]
    which = cases[0] + f" and {len(cases) - 1} more" * (len(cases) > 1)
    where = "in site.yaml or cohort.csv, or --population to `score`."
    if hinted:
        raise InputError(
            folder,
            f"its path names another tumour than a glioma, whose lesion rule would score {which}.",
            f"Give `population: {hinted[0]}`, or else `population: gli`, {where}",
        )
    log.info(
        "The glioma lesion rule scores %s. For metastases or meningiomas, give `population` "
        "(met or men) %s",
        *(which, where),
    )
