"""Naming samples, and writing a case in the prepared format."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from segrely.core.cases.scans import checksum_of
from segrely.core.image.nifti import packed, write_volume
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.receipts import Receipt
from segrely.core.runtime.seeds import random_stream
from segrely.core.task.task import STORED_IGNORE_LABEL, Task
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.display import display_scans
from segrely.prep.intake.cohort import Case, RawCase
from segrely.schemas import prepared
from segrely.schemas.prepared import Sample, Strength
from segrely.schemas.study import Study


def sample_names(fingerprints: Sequence[str], study: Study) -> list[list[str]]:
    """Per case and condition, a name that tells a model neither.

    It follows from the case's voxels, so masks of other cases never pair up with it, and a change
    to one case renames no other.
    """
    taken: set[int] = set()

    def name(case: str, condition: str) -> str:
        number = int(fingerprint([], case, condition, preparation), 16) % 10**8
        while number in taken:
            number = (number + 1) % 10**8
        taken.add(number)
        return f"{prefix}-REL-{number // 1000:05d}-{number % 1000:03d}"

    preparation, prefix = study.preparation_hash, study.task.name or "Scan"
    return [[name(case, each.name) for each in study.conditions] for case in fingerprints]


def release_1_names(case_count: int, study: Study) -> list[list[str]]:
    """Those of a site that release 1 prepared. They depend on the cohort's size alone."""
    count = case_count * len(study.conditions)
    numbers = random_stream(study.seed, "sample names").permutation(count).reshape(case_count, -1)
    first = int(study.preparation_hash, 16) + case_count
    return [
        [f"BraTS-REL-{n % 10**5:05d}-{(first + n // 10**5) % 1000:03d}" for n in row]
        for row in numbers.tolist()
    ]


def case_folder_files(labels: Path, clean: str, task: Task) -> list[Path]:
    """All that `prepare` may write in a case's folder."""
    return [*_case_volumes(labels, clean, task), _receipt_path(labels, clean)]


def _case_volumes(labels: Path, clean: str, task: Task) -> list[Path]:
    return [
        *(prepared.display_path(labels, clean, c.role) for c in task.displayed),
        prepared.brain_path(labels, clean),
        prepared.second_rater_path(labels, clean),
    ]


def _receipt_path(labels: Path, clean: str) -> Path:
    return prepared.case_folder(labels, clean) / "receipt.json"


@dataclass(frozen=True, eq=False)
class CaseJob:
    """One case under each of the study's conditions. `names[0]` is the clean sample."""

    case: RawCase
    names: Sequence[str]
    study: Study
    data: Path
    labels: Path
    # A site with numbered samples goes on as it was made, without them.
    floors: bool = field(default=True, kw_only=True)

    @property
    def sample_count(self) -> int:
        return len(self.names)

    def run(self, progress: Progress) -> list[Sample]:
        """The receipt comes last."""
        case, measures = self.case.load(), []
        self._write_case_folder(case)
        reference = packed(case.reference.with_ignored_as(STORED_IGNORE_LABEL))
        # Most models of other organs know only the orientation that their files come in.
        codes = self.study.task.orientation or case.crop.grid.stored_codes or "LPS"
        corrupter = Corrupter.for_study(case.scans, case.crop, self.study, floors=self.floors)
        for name, condition in zip(self.names, self.study.conditions, strict=True):
            scans, strength = corrupter.on_grid(condition)
            for channel, scan in zip(self.study.task.roles, scans, strict=True):
                write_volume(prepared.scan_path(self.data, name, channel), scan.reoriented(codes))
            write_atomically(prepared.reference_path(self.labels, name), reference)
            measures.append((asdict(strength), checksum_of(scans)))
            progress.advance()
        self._receipt().write(measures)
        return self._samples(measures)

    def finished(self) -> list[Sample] | None:
        return self._samples(self._receipt().read() or []) or None

    def _samples(self, measures: Sequence[tuple[dict[str, Any], int]]) -> list[Sample]:
        return [
            Sample(name, condition, self.case.info, Strength(**strength), checksum)
            for name, condition, (strength, checksum) in zip(
                self.names, self.study.conditions, measures, strict=False
            )
        ]

    def _write_case_folder(self, case: Case) -> None:
        labels, clean, grid = self.labels, self.names[0], case.reference.grid
        brain = case.crop.brain.on_grid(grid.shape).view(np.uint8)
        write_volume(prepared.brain_path(labels, clean), Volume(brain, grid))
        if case.second_rater:
            write_volume(prepared.second_rater_path(labels, clean), case.second_rater)
        for channel, picture in display_scans(case.crop, self.study.task).items():
            whole = Volume(picture.on_grid(grid.shape), grid)
            write_volume(prepared.display_path(labels, clean, channel), whole)

    def _receipt(self) -> Receipt:
        """It holds no time, path or version, since MedPerf hashes it with the rest."""
        labels, clean = self.labels, self.names[0]
        outputs = [
            *(
                prepared.scan_path(self.data, name, c)
                for name in self.names
                for c in self.study.task.roles
            ),
            *(prepared.reference_path(labels, name) for name in self.names),
            *_case_volumes(labels, clean, self.study.task),
        ]
        inputs = self.case.fingerprint + self.study.preparation_hash
        return Receipt(_receipt_path(labels, clean), inputs, outputs)
