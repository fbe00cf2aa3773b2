"""A case's files by role, and what its name tells."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from segrely.core.cases.file_names import REFERENCE, SECOND_RATER
from segrely.core.task.regions import CHANNELS

ROLE_NAMES = {
    "t1n": "T1 scan",
    "t1c": "contrast T1 scan",
    "t2w": "T2 scan",
    "t2f": "FLAIR scan",
    REFERENCE: "reference",
    SECOND_RATER: "mask of a second rater",
}


@dataclass(frozen=True)
class CaseFiles:
    """A case's files by role: the four channels, `seg` and perhaps `seg2`."""

    name: str
    paths: Mapping[str, Path]
    # Where the channels share one 4-D file, the volume that holds each.
    volumes: Mapping[str, int] = field(default_factory=dict)

    @property
    def scans(self) -> tuple[Path, ...]:
        return tuple(self.paths[channel] for channel in CHANNELS)

    @property
    def has_scans(self) -> bool:
        return self.paths.keys() >= set(CHANNELS)

    @property
    def reference(self) -> Path:
        return self.paths[REFERENCE]


def default_patient(case: str) -> str:
    """The subject in a name such as `BraTS-GLI-00000-001` or `sub-01_ses-2`, else the case."""
    subjects = (
        r"(BraTS-[A-Z]+-\d{5})-\d{3}",
        r"(.+?)_ses-.+",
        r"(UPENN-GBM-\d{5})_\d\d",
        r"(UCSF-PDGM-\d+)_FU\d+d",
    )
    matches = (re.fullmatch(subject, case, re.IGNORECASE) for subject in subjects)
    return next((match[1] for match in matches if match), case)


def population_of(name: str) -> str:
    """The population in the name of a BraTS case or file; `gli` where it names none."""
    match = re.search(r"brats(?:20\d\d)?[-_](met|men|ped|ssa)(?:s|_|\b)", name.lower())
    return match[1] if match else "gli"


def is_sample_name(name: str) -> bool:
    """Whether `prepare` gave the name."""
    return re.fullmatch(r"BraTS-REL-\d{5}-\d{3}", name) is not None
