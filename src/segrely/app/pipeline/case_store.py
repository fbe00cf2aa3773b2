"""Each finished case's scores on disk, so that a run resumes and its memory does not grow.

A case's file is named after all that went into it, so changed inputs never meet earlier work.
"""

import re
import zipfile
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from segrely.core import VERSION
from segrely.core.image.volume import Array
from segrely.core.runtime.files import atomic_path, read_text, write_atomically
from segrely.core.runtime.progress import Progress, StageTimes
from segrely.core.runtime.resuming import fingerprint
from segrely.metrics.case.records import CaseResult, GroundTruth, PredictedSample
from segrely.metrics.case.scorer import CaseScorer
from segrely.metrics.case.viewer_data import ViewerCaseBuilder
from segrely.metrics.case.worst_cases import Rank, in_the_running, shown_cases
from segrely.metrics.decisions.deferral_statistics import SampleStatistics
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.records import packed, unpacked
from segrely.schemas.study import Study

# Raise this whenever the content changes. Older files are then made again.
_STORE_VERSION = 12
_RESULT, _COUNTS, _RANK = "result", "counts of ", "rank"
_PUBLISHED = "published.keys"
# A list, since pydantic takes no settings for a dataclass itself.
_AS_RESULT = TypeAdapter(list[CaseResult], config=ConfigDict(arbitrary_types_allowed=True))
# Raise the number whenever a viewer's case changes in content. Older ones are then made again.
_VIEWER_CASE = "film 2"
_VIEWER_FILE = re.compile(r"\.?[0-9a-f]{32}\.film(\.partial)?")
_DAMAGE = OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile

ViewerCase = Mapping[str, Any]
# A case's samples, the clean one first.
Samples = Generator[PredictedSample, None, None]
# Reads a case, and gives its truth and its samples.
Opener = Callable[[], tuple[GroundTruth, Samples]]


@dataclass(frozen=True)
class ViewerStore:
    """The viewer's cases on disk. Only those that may yet be among the worst are kept.

    `keys` are those of one run's cases. Other files in the folder are left alone.
    """

    folder: Path
    keys: Collection[str]

    def offer(self, key: str, rank: Rank, builder: ViewerCaseBuilder) -> None:
        """Store a case if it is among the worst so far, and remove those that it beats."""
        ranks = self.ranks() | {key: rank}
        running = in_the_running(list(ranks.values()))
        if rank in running:
            with atomic_path(self._path(key)) as partial, zipfile.ZipFile(partial, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_RANK), packed(list(rank)))
                archive.writestr(zipfile.ZipInfo(_VIEWER_CASE), packed(builder.viewer_case(rank)))
        for beaten in (each for each, own in ranks.items() if own not in running):
            self._path(beaten).unlink(missing_ok=True)

    def ranks(self) -> dict[str, Rank]:
        """Read the ranks of the files that are whole. Another worker may remove one any time."""
        present, found = {path.stem for path in self.folder.glob("*.film")}, {}
        for key in (key for key in self.keys if key[:32] in present):
            with suppress(*_DAMAGE, KeyError), zipfile.ZipFile(self._path(key)) as archive:
                if _VIEWER_CASE in archive.namelist() and archive.testzip() is None:
                    found[key] = as_rank(unpacked(archive.read(_RANK)))
        return found

    def lacking(self, finished: Mapping[str, Rank]) -> list[str]:
        """List the finished cases that are needed again, as when worse ones left the cohort."""
        running, kept = in_the_running(list(finished.values())), self.ranks()
        return [key for key, rank in finished.items() if rank in running and key not in kept]

    def shown(self) -> tuple[list[ViewerCase], list[ViewerCase]]:
        """Read the two lists of cases that `shown_cases` chooses."""
        keys = {rank: key for key, rank in self.ranks().items()}
        lowest, failures = (
            [_read(self._path(keys[rank]), _VIEWER_CASE) for rank in ranks]
            for ranks in shown_cases(list(keys))
        )
        return lowest, failures

    def remove(self) -> None:
        """Remove the files of this run's cases."""
        for key in self.keys:
            self._path(key).unlink(missing_ok=True)

    def remove_others(self) -> None:
        """Remove the files of all other cases, finished or not."""
        found = {p for p in self.folder.glob("*.film*") if _VIEWER_FILE.fullmatch(p.name)}
        for path in found - set(map(self._path, self.keys)):
            path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.film"


def as_rank(stored: list[Any]) -> Rank:
    """Make a `Rank` of the list that it was stored as."""
    return Rank(stored[0], tuple(stored[1]), *stored[2:])


@dataclass(frozen=True)
class StoredCase:
    """A case, and the key under which its scores are stored."""

    info: CaseInfo
    key: str
    # None if nothing tells.
    seen_in_training: bool | None = None


def stored_case(info: CaseInfo, study: Study, *inputs: object) -> StoredCase:
    """Key a case by the fingerprints `inputs`. Of `cohort.csv`, only the population counts."""
    settings = VERSION, _STORE_VERSION, study.preparation_hash, study.scoring_hash
    return StoredCase(info, fingerprint([], settings, info.case, info.population, inputs))


@dataclass(frozen=True)
class CaseStore:
    """A file for each case: its `CaseResult`, and each condition's statistics and counts."""

    folder: Path

    def viewer_cases(self, cases: Iterable[StoredCase]) -> ViewerStore:
        """Give the store of the viewer's data of these cases."""
        return ViewerStore(self.folder, [case.key for case in cases])

    def write(
        self,
        key: str,
        scorer: CaseScorer,
        samples: Iterable[PredictedSample],
        viewer_cases: ViewerStore,
        times: StageTimes,
    ) -> None:
        """Score and store a case's samples one by one, and offer the case to the viewer."""
        with atomic_path(self._path(key)) as partial, zipfile.ZipFile(partial, "w") as archive:
            for sample in samples:
                by_cell = scorer.add(sample)
                with times("decisions"):
                    pairs = [(cell, list(found.items())) for cell, found in by_cell.items()]
                    archive.writestr(zipfile.ZipInfo(sample.condition.name), packed(pairs))
                with times("calibration"):
                    name = zipfile.ZipInfo(_COUNTS + sample.condition.name)
                    archive.writestr(name, packed(scorer.voxel_counts))
                del sample  # Or its maps would stay in memory while the next is predicted.
            archive.writestr(zipfile.ZipInfo(_RESULT), packed(asdict(scorer.result())))
            with times("viewer"):
                archive.writestr(zipfile.ZipInfo(_RANK), packed(rank := scorer.viewer_case.rank()))
                viewer_cases.offer(key, rank, scorer.viewer_case)

    def finished(self, viewer_cases: ViewerStore) -> set[str]:
        """Find those keys of `viewer_cases` whose case needs no more work."""
        whole = filter(self._is_whole, viewer_cases.keys)
        ranks = {key: as_rank(_read(self._path(key), _RANK)) for key in whole}
        return set(ranks) - set(viewer_cases.lacking(ranks))

    def result(self, key: str) -> CaseResult:
        """Read a case's scores."""
        return _AS_RESULT.validate_python([_read(self._path(key), _RESULT)])[0]

    def statistics(self, key: str, condition: str) -> SampleStatistics:
        """Read a sample's deferral statistics."""
        pairs = _read(self._path(key), condition)
        return {tuple(cell): {tuple(k): array for k, array in found} for cell, found in pairs}

    def voxel_counts(self, key: str, condition: str) -> Array:
        """Read a sample's counts, on which a calibration is fitted."""
        counts: Array = _read(self._path(key), _COUNTS + condition)
        return counts

    def published(self) -> str:
        """List the keys of the last finished results."""
        return read_text(listing) if (listing := self.folder / _PUBLISHED).exists() else ""

    def keep_only(self, cases: Collection[StoredCase]) -> None:
        """Remove the cases of the results that these replace.

        Others stay, since they may be the unfinished work of another model or cohort.
        """
        listing, keys = self.folder / _PUBLISHED, {case.key for case in cases}
        earlier = re.findall("[0-9a-f]{64}", self.published())
        for key in set(earlier) - keys:
            self._path(key).unlink(missing_ok=True)
        ViewerStore(self.folder, set(earlier) - keys).remove()
        write_atomically(listing, "\n".join(sorted(keys)))

    def _is_whole(self, key: str) -> bool:
        with suppress(*_DAMAGE), zipfile.ZipFile(self._path(key)) as archive:
            return archive.testzip() is None
        return False

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.case"


def scoring_jobs(
    cases: Sequence[tuple[StoredCase, Opener]], study: Study, store: CaseStore, times: StageTimes
) -> list["ScoringJob"]:
    """Make a job for each case, which knows whether the store has it already."""
    viewer_cases = store.viewer_cases(case for case, _ in cases)
    done = store.finished(viewer_cases)
    return [
        ScoringJob(*each, each[0].key in done, study, store, viewer_cases, times) for each in cases
    ]


@dataclass(frozen=True, eq=False)
class ScoringJob:
    """Scoring one case into the store, as a job of `Resumable`."""

    case: StoredCase
    open_case: Opener
    is_finished: bool
    study: Study
    store: CaseStore
    viewer_cases: ViewerStore
    times: StageTimes

    @property
    def sample_count(self) -> int:
        """The number of the case's samples."""
        return len(self.study.conditions)

    def finished(self) -> StoredCase | None:
        """Give the case if an earlier run finished it."""
        return self.case if self.is_finished else None

    def run(self, progress: Progress) -> StoredCase:
        """Read the case, and score and store its samples."""
        truth, samples = self.open_case()
        scorer = CaseScorer(self.case.info, truth, self.study, self.times)
        with closing(samples):
            counted = progress.counting(samples)
            self.store.write(self.case.key, scorer, counted, self.viewer_cases, self.times)
        return self.case


def _read(path: Path, name: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        return unpacked(archive.read(name))
