"""Prepared samples: naming them, writing a case's, and verifying that they are still whole."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segrely.core.cases.case_files import REFERENCE, SAMPLE_GLOB, CaseFiles
from segrely.core.cases.scans import check_grids, checksum_of, read_scans
from segrely.core.errors import InputError, collect_errors, raise_together
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans, field_of_view_of, is_fill, white_of
from segrely.core.image.formats import read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Array, Volume
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Receipt, fingerprint
from segrely.core.runtime.seeds import random_stream
from segrely.core.runtime.workers import run_each
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import scheme_of_task
from segrely.core.task.task import CT, CT_WINDOW_HU, STORED_IGNORE_LABEL, Task
from segrely.core.task.unlabelled import packed_reference
from segrely.prep.corruptions.channel import per_value
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import Case, RawCase
from segrely.schemas import prepared
from segrely.schemas.prepared import PREPARE_AGAIN, Sample, Strength
from segrely.schemas.study import Study
from segrely.schemas.tasks import TASK_FILE

_WINDOW_PERCENTILES = (0.5, 99.7)


def display_scans(
    scans: CroppedScans, task: Task, *, every_channel: bool = False
) -> dict[str, Crop]:
    """Make pictures of the scans, by role: grey from 1 to 255 in the foreground, and 0 outside."""
    pictures, of_photo = {}, task.is_of_photos and (0, white_of(scans))
    for channel in task.channels if every_channel else task.displayed:
        values = scans.channels[task.channels.index(channel)].values()
        window = of_photo or (CT_WINDOW_HU if channel.kind == CT else _window_of(values, task))
        grey = partial(np.interp, xp=window, fp=(1, 255))
        pictures[channel.role] = scans.crop(per_value(grey, values).astype(np.uint8))
    return pictures


def _window_of(values: Array, task: Task) -> Array:
    scanned = values if task.is_skull_stripped else values[~is_fill(values, is_ct=False)]
    return np.asarray(np.percentile(scanned if scanned.size else values, _WINDOW_PERCENTILES))


def scored_foreground(scans: CroppedScans, task: Task) -> Crop:
    """Give the foreground that scores rest on. A photograph's has its black pixels too."""
    return field_of_view_of(scans.channels[0]) if task.is_of_photos else scans.foreground


def sample_names(fingerprints: Sequence[str], study: Study) -> list[list[str]]:
    """Give each case and condition a name that tells a model neither.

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


def version_1_names(case_count: int, study: Study) -> list[list[str]]:
    """Give the numbered names of format version 1, which depend on the cohort's size alone."""
    count = case_count * len(study.conditions)
    numbers = random_stream(study.seed, "sample names").permutation(count).reshape(case_count, -1)
    first = int(study.preparation_hash, 16) + case_count
    return [
        [f"BraTS-REL-{n % 10**5:05d}-{(first + n // 10**5) % 1000:03d}" for n in row]
        for row in numbers.tolist()
    ]


def case_folder_files(labels: Path, clean: str, task: Task) -> list[Path]:
    """List all that `prepare` may write in a case's folder, the receipt last."""
    return [
        *(prepared.display_path(labels, clean, c.role) for c in task.displayed),
        prepared.foreground_path(labels, clean),
        *prepared.rater_paths(labels, clean).values(),
        prepared.case_folder(labels, clean) / "receipt.json",
    ]


@dataclass(frozen=True, eq=False)
class CaseJob:
    """Writes one case under each of the study's conditions. `names[0]` is the clean sample."""

    case: RawCase
    names: Sequence[str]
    study: Study
    data: Path
    labels: Path
    # A site with numbered samples goes on as it was made, without them.
    floors: bool = field(default=True, kw_only=True)

    @property
    def sample_count(self) -> int:
        """The number of samples that it writes."""
        return len(self.names)

    def run(self, progress: Progress) -> list[Sample]:
        """Write the case's files, and last its receipt."""
        case, measures = self.case.load(), []
        self._write_case_folder(case)
        labels = case.reference.with_ignored_as(STORED_IGNORE_LABEL)
        reference = packed_reference(labels, case.reference.unlabelled)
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
        """Give the samples if the case's receipt still holds, or else None."""
        return self._samples(self._receipt().read() or []) or None

    def _samples(self, measures: Sequence[tuple[dict[str, Any], int]]) -> list[Sample]:
        rows = zip(self.names, self.study.conditions, measures, strict=False)
        return [
            Sample(name, condition, self.case.info, Strength(**strength), checksum)
            for name, condition, (strength, checksum) in rows
        ]

    def _write_case_folder(self, case: Case) -> None:
        labels, clean, grid = self.labels, self.names[0], case.reference.grid
        foreground = scored_foreground(case.crop, self.study.task).on_grid(grid.shape)
        write_volume(
            prepared.foreground_path(labels, clean), Volume(foreground.view(np.uint8), grid)
        )
        for number, path in prepared.rater_paths(labels, clean).items():
            if mask := case.further_raters.get(number):
                write_volume(path, mask.with_ignored_as(STORED_IGNORE_LABEL))
            else:
                path.unlink(missing_ok=True)
        for channel, picture in display_scans(case.crop, self.study.task).items():
            whole = Volume(picture.on_grid(grid.shape), grid)
            write_volume(prepared.display_path(labels, clean, channel), whole)

    def _receipt(self) -> Receipt:
        """Make the receipt. It holds no time, path or version, since MedPerf hashes it too."""
        names, task = self.names, self.study.task
        *volumes, path = case_folder_files(self.labels, names[0], task)
        # The seals of stored sites count an absent second rater, and no other that is absent.
        later = {*prepared.rater_paths(self.labels, names[0]).items()}
        absent = {own for n, own in later if n > 2 and not own.exists()}
        volumes = [each for each in volumes if each not in absent]
        scans = [prepared.scan_path(self.data, name, role) for name in names for role in task.roles]
        references = [prepared.reference_path(self.labels, name) for name in names]
        inputs = self.case.fingerprint + self.study.preparation_hash
        return Receipt(path, inputs, [*scans, *references, *volumes])


def verify_prepared(
    data: Path, labels: Path, cases: Sequence[Sequence[Sample]], task: Task
) -> None:
    """Read every file that the index `cases` lists, and raise all problems at once."""
    expected = {data / sample.name for samples in cases for sample in samples}
    expected |= {prepared.scan_path(data, path.name, c) for path in expected for c in task.roles}
    expected |= {data / TASK_FILE} if task.needs_document else set()
    problems = [
        InputError(path, "it is no prepared scan, and a model may take it for one.", "Remove it.")
        for path in {*data.glob("*"), *data.glob(f"{SAMPLE_GLOB}/*")} - expected
    ]
    progress = Progress("Verifying", sum(map(len, cases)), "samples")

    def problems_of(samples: Sequence[Sample]) -> list[InputError]:
        found: list[InputError] = []
        for sample in progress.counting(samples):
            with collect_errors(found):
                _verify_sample(data, labels, sample, task, clean=samples[0])
        return [InputError(problem.source, problem.cause, PREPARE_AGAIN) for problem in found]

    problems += [p for found in run_each(problems_of, cases, None, progress) for p in found]
    raise_together(data, sorted(problems, key=str))


def _verify_sample(data: Path, labels: Path, sample: Sample, task: Task, *, clean: Sample) -> None:
    paths = {channel: prepared.scan_path(data, sample.name, channel) for channel in task.roles}
    reference = prepared.reference_path(labels, sample.name)
    files = CaseFiles(sample.name, {**paths, REFERENCE: reference}, task=task)
    grid = check_grids(files)
    if checksum_of(read_scans(files)) != sample.checksum:
        cause = f"its voxels are not those that {prepared.SAMPLES_FILE} records."
        raise InputError(data / sample.name, cause, PREPARE_AGAIN)
    if sample == clean:
        read_reference(reference, scheme_of_task(task))
        displays = (prepared.display_path(labels, clean.name, c.role) for c in task.displayed)
        for path in (prepared.foreground_path(labels, clean.name), *displays):
            require_same_grid(path, read_volume(path).grid, reference, grid)
        return
    original = prepared.reference_path(labels, clean.name)
    if original.exists() and reference.read_bytes() != original.read_bytes():
        raise InputError(reference, f"it differs from {original}, of the same case.", PREPARE_AGAIN)
