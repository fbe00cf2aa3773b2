"""Going on where an earlier run stopped: fingerprints, receipts, origins and the loop of jobs."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from isal import isal_zlib

from segrely.core.errors import InputError, cannot_read, listed
from segrely.core.runtime.files import parse_json, write_atomically
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.workers import run_in_processes

_BLOCK_BYTES = 2**18
_IMAGE_SUFFIXES = (".gz", ".nii", ".nrrd", ".mha")

# The start of the kind of mark by which a model of unknown weights is told from another.
MASK = "mask"
# The start of those by which a case is still known under another name.
ALIAS = "alias"

Marks = Mapping[str, str]

Outcome = TypeVar("Outcome")
Outcome_co = TypeVar("Outcome_co", covariant=True)

log = logging.getLogger(__name__)


def fingerprint(paths: Iterable[Path], *settings: object) -> str:
    """A digest of the files' contents, in order, and of settings that JSON can hold.

    Names count only within a folder, and times never. It notices accidents, not forgery: each
    block gives a CRC-32, which is several times faster than SHA-256 of the files.
    """
    contents = [_of_folder(path) if path.is_dir() else _block_checksums(path) for path in paths]
    return hashlib.sha256(json.dumps([contents, settings], sort_keys=True).encode()).hexdigest()


def _of_folder(folder: Path) -> dict[str, object] | None:
    """Of its images, since in a mask with a file for each structure their names are the labels."""
    images = (path for path in folder.glob("[!.]*") if path.suffix.lower() in _IMAGE_SUFFIXES)
    return {path.name: _block_checksums(path) for path in images} or None


def _block_checksums(path: Path) -> list[tuple[int, int]] | None:
    # A pipe or a device would never end.
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
            return [(len(block), isal_zlib.crc32(block)) for block in blocks]
    except OSError as error:
        raise cannot_read(path, error, "Make the file readable.") from error


@dataclass(frozen=True)
class Receipt:
    """The proof of one unit of work, whose `inputs` are a fingerprint and `outputs` are files.

    Its seal covers both and the values, so it is void once any of them is changed, lost or cut
    short, as a power failure may do to a file that was already renamed.
    """

    path: Path
    inputs: str
    outputs: Sequence[Path]

    def write(self, values: Any) -> None:
        """Seal the outputs, which must be written by now, with `values` that JSON can hold."""
        document = {"format_version": 1, "seal": self._seal(values), "values": values}
        write_atomically(self.path, json.dumps(document))

    def read(self) -> Any:
        """The values, or None if the work must be done again."""
        try:
            document = parse_json(self.path, fix="")
            values = document["values"]
            return values if document["seal"] == self._seal(values) else None
        except (InputError, KeyError, TypeError):
            return None

    def _seal(self, values: Any) -> str:
        return fingerprint(self.outputs, self.inputs, values)


@dataclass(frozen=True)
class Origin:
    """The cases and models that a folder's files come from. Other settings may replace them.

    Each case has marks, which are fingerprints of its parts by kind, since names repeat between
    cohorts. `models` are fingerprints of weights, and `place` is one of where the masks lie.
    """

    cases: Mapping[str, Marks] = field(default_factory=dict)
    models: Sequence[str] = ()
    place: str = ""

    def lost_to(self, new: "Origin", *, may_shrink: bool = False) -> str | None:
        """In words, what is here and not in `new`. Up to half of the cases may have been mended."""
        shared = [name for name in self.cases if name in new.cases]
        changed = [name for name in shared if _differ(self.cases[name], new.cases[name])]
        added = (each for name in new.cases.keys() - shared for each in new.cases[name].items())
        renamed = {(kind, mark) for kind, mark in added if may_shrink or kind.startswith(ALIAS)}
        absent = (name for name in self.cases if name not in new.cases)
        gone = [name for name in absent if renamed.isdisjoint(self.cases[name].items())]
        if gone and (len(gone) == len(self.cases) or not may_shrink):
            return f"the results of {listed(sorted(gone), 1)}"
        if 2 * len(changed) > len(shared):
            return f"the results of other data under the same names, such as {min(changed)}"
        return None if self._has_models_of(new, shared) else "the results of another model"

    def _has_models_of(self, new: "Origin", shared: Sequence[str]) -> bool:
        def is_same(ours: Marks, theirs: Marks) -> bool:
            both = ours.keys() & theirs.keys()
            differing = sum(ours[name] != theirs[name] for name in both)
            # A mask is mended where it lies.
            return 2 * differing <= len(both) * (self.place == new.place)

        theirs = new._masks(shared)
        found = (any(is_same(ours, each) for each in theirs) for ours in self._masks(shared))
        return set(self.models) <= set(new.models) and all(found)

    def _masks(self, cases: Sequence[str]) -> list[Marks]:
        """For each model of unknown weights, the mark of its mask by case."""
        by_model: dict[str, dict[str, str]] = defaultdict(dict)
        for name in cases:
            for kind, mark in self.cases[name].items():
                if kind.startswith(MASK):
                    by_model[kind][name] = mark
        return list(by_model.values())


def _differ(ours: Marks, theirs: Marks) -> bool:
    kinds = ours.keys() & theirs.keys()
    is_comparable = any(not kind.startswith(MASK) for kind in kinds)
    return is_comparable and all(ours[kind] != theirs[kind] for kind in kinds)


class Job(Protocol[Outcome_co]):
    """The work on a case or a sample. It must leave on disk what shows that it is finished."""

    @property
    def sample_count(self) -> int:
        """The steps of progress that it makes."""

    def finished(self) -> Outcome_co | None:
        """An earlier run's outcome, if that had the same inputs and its files are whole."""

    def run(self, progress: Progress) -> Outcome_co:
        """Do the work, perhaps in a worker process, and advance `progress` once for each sample."""


class Resumable(Generic[Outcome]):
    """The loop of `prepare`, `predict`, `evaluate` and `study`, which skips finished jobs."""

    def __init__(self, jobs: Sequence[Job[Outcome]], unit: str) -> None:
        self._jobs = jobs
        self.outcomes = {job: found for job in jobs if (found := job.finished()) is not None}
        if kept := len(self.outcomes):
            log.info("Keeping %d of %d %s from an earlier run.", kept, len(jobs), unit)

    @property
    def waiting(self) -> list[Job[Outcome]]:
        """The jobs that are not finished."""
        return [job for job in self._jobs if job not in self.outcomes]

    def run(self, task: str, workers: int, *, at_most: int | None = None) -> list[Outcome]:
        """Run the waiting jobs. Returns the outcomes of all that are finished, in their order."""
        if jobs := self.waiting[:at_most]:
            progress = Progress(task, sum(job.sample_count for job in jobs), "samples")
            outcomes = run_in_processes(lambda job: job.run(progress), jobs, workers, progress)
            self.outcomes.update(zip(jobs, outcomes, strict=True))
        return [self.outcomes[job] for job in self._jobs if job in self.outcomes]
