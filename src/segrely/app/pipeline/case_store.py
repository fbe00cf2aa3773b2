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
from segrely.metrics.case.viewer_data import Rank, ViewerCaseBuilder, in_the_running, shown_cases
from segrely.metrics.decisions.deferral_statistics import SampleStatistics
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.predictions.device_histograms import ScoringPlan
from segrely.schemas.records import packed, unpacked
from segrely.schemas.study import Study

# MERGED film_shelf:
# The viewer's films on disk. Only those of cases that may yet be among the worst are kept.

# Raise the number whenever the content of a film changes. Older ones are then made again.
_VIEWER_RANK, _VIEWER_CASE = "rank", "film 2"
_FILE_NAME = re.compile(r"\.?[0-9a-f]{32}\.film(\.partial)?")
ViewerCase = Mapping[str, Any]


@dataclass(frozen=True)
class ViewerStore:
    """`keys` are those of one run's cases. Other films in the folder are left alone."""

    folder: Path
    keys: Collection[str]

    def offer(self, key: str, rank: Rank, maker: ViewerCaseBuilder) -> None:
        ranks = self.ranks() | {key: rank}
        running = in_the_running(list(ranks.values()))
        if rank in running:
            with atomic_path(self._path(key)) as partial, zipfile.ZipFile(partial, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_VIEWER_RANK), packed(list(rank)))
                archive.writestr(zipfile.ZipInfo(_VIEWER_CASE), packed(maker.viewer_case(rank)))
        for beaten in (each for each, own in ranks.items() if own not in running):
            self._path(beaten).unlink(missing_ok=True)

    def ranks(self) -> dict[str, Rank]:
        """Of the films that are whole. Another worker may remove one at any time."""
        present, found = {path.stem for path in self.folder.glob("*.film")}, {}
        for key in (key for key in self.keys if key[:32] in present):
            with (
                suppress(OSError, EOFError, ValueError, RuntimeError, KeyError, zipfile.BadZipFile),
                zipfile.ZipFile(self._path(key)) as archive,
            ):
                if _VIEWER_CASE in archive.namelist() and archive.testzip() is None:
                    found[key] = as_rank(unpacked(archive.read(_VIEWER_RANK)))
        return found

    def lacking(self, finished: Mapping[str, Rank]) -> list[str]:
        """The finished cases that need a film again, as once worse ones have left the cohort."""
        running, kept = in_the_running(list(finished.values())), self.ranks()
        return [key for key, rank in finished.items() if rank in running and key not in kept]

    def shown(self) -> tuple[list[ViewerCase], list[ViewerCase]]:
        """As in `shown_cases`."""
        keys = {rank: key for key, rank in self.ranks().items()}
        lowest, failures = shown_cases(list(keys))
        return [self._viewer_case(keys[r]) for r in lowest], [
            self._viewer_case(keys[r]) for r in failures
        ]

    def remove(self) -> None:
        for key in self.keys:
            self._path(key).unlink(missing_ok=True)

    def remove_others(self) -> None:
        found = {p for p in self.folder.glob("*.film*") if _FILE_NAME.fullmatch(p.name)}
        for path in found - set(map(self._path, self.keys)):
            path.unlink()

    def _viewer_case(self, key: str) -> ViewerCase:
        with zipfile.ZipFile(self._path(key)) as archive:
            return dict(unpacked(archive.read(_VIEWER_CASE)))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.film"


def as_rank(stored: list[Any]) -> Rank:
    return Rank(stored[0], tuple(stored[1]), *stored[2:])


# Raise this whenever the content changes. Older files are then made again.
_STORE_VERSION = 9
_RESULT, _COUNTS, _RANK = "result", "counts of ", "rank"
_PUBLISHED = "published.keys"
# A list, since pydantic takes no settings for a dataclass itself.
_AS_RESULT = TypeAdapter(list[CaseResult], config=ConfigDict(arbitrary_types_allowed=True))


# Gives a case's samples, the clean one first. If it wants, it can ask for a plan of their totals.
SampleSource = Callable[[Callable[[], ScoringPlan]], Generator[PredictedSample, None, None]]


@dataclass(frozen=True)
class StoredCase:
    info: CaseInfo
    key: str
    # None if nothing tells.
    seen_in_training: bool | None = None


def stored_case(info: CaseInfo, study: Study, *inputs: object) -> StoredCase:
    """`inputs` are fingerprints. Of `cohort.csv`, only the population changes a case's scores."""
    settings = VERSION, _STORE_VERSION, study.preparation_hash, study.analysis_hash
    return StoredCase(info, fingerprint([], settings, info.case, info.population, inputs))


@dataclass(frozen=True)
class CaseStore:
    """A case's file holds its `CaseResult`, and for each condition its evidence and counts."""

    folder: Path

    def viewer_cases(self, cases: Iterable[StoredCase]) -> ViewerStore:
        return ViewerStore(self.folder, [case.key for case in cases])

    def write(
        self,
        key: str,
        scorer: CaseScorer,
        samples: Iterable[PredictedSample],
        viewer_cases: ViewerStore,
        times: StageTimes,
    ) -> None:
        with atomic_path(self._path(key)) as partial, zipfile.ZipFile(partial, "w") as archive:
            for sample in samples:
                by_cell = scorer.add(sample)
                with times("decisions"):
                    pairs = [(cell, list(evidence.items())) for cell, evidence in by_cell.items()]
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
        """Of its keys, those whose case needs no more work."""
        ranks = {key: self._read(key, _RANK) for key in viewer_cases.keys if self._is_whole(key)}
        return set(ranks) - set(viewer_cases.lacking({k: as_rank(r) for k, r in ranks.items()}))

    def result(self, key: str) -> CaseResult:
        return _AS_RESULT.validate_python([self._read(key, _RESULT)])[0]

    def evidence(self, key: str, condition: str) -> SampleStatistics:
        pairs = self._read(key, condition)
        return {tuple(cell): {tuple(k): array for k, array in found} for cell, found in pairs}

    def voxel_counts(self, key: str, condition: str) -> Array:
        counts: Array = self._read(key, _COUNTS + condition)
        return counts

    def keep_only(self, cases: Collection[StoredCase]) -> None:
        """Remove the cases of the results that these replace.

        Others stay, since they may be the unfinished work of another model or cohort.
        """
        listing, keys = self.folder / _PUBLISHED, {case.key for case in cases}
        earlier = re.findall("[0-9a-f]{64}", read_text(listing)) if listing.exists() else []
        for key in set(earlier) - keys:
            self._path(key).unlink(missing_ok=True)
        ViewerStore(self.folder, set(earlier) - keys).remove()
        write_atomically(listing, "\n".join(sorted(keys)))

    def _is_whole(self, key: str) -> bool:
        try:
            with zipfile.ZipFile(self._path(key)) as archive:
                return archive.testzip() is None
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
            return False

    def _read(self, key: str, name: str) -> Any:
        with zipfile.ZipFile(self._path(key)) as archive:
            return unpacked(archive.read(name))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.case"


# Reads a case, and gives its truth and its samples.
Opener = Callable[[], tuple[GroundTruth, SampleSource]]


def scoring_jobs(
    cases: Sequence[tuple[StoredCase, Opener]], study: Study, store: CaseStore, times: StageTimes
) -> list["ScoringJob"]:
    viewer_cases = store.viewer_cases(case for case, _ in cases)
    done = store.finished(viewer_cases)
    return [
        ScoringJob(*each, each[0].key in done, study, store, viewer_cases, times) for each in cases
    ]


@dataclass(frozen=True, eq=False)
class ScoringJob:
    case: StoredCase
    open_case: Opener
    is_finished: bool
    study: Study
    store: CaseStore
    viewer_cases: ViewerStore
    times: StageTimes

    @property
    def sample_count(self) -> int:
        return len(self.study.conditions)

    def finished(self) -> StoredCase | None:
        return self.case if self.is_finished else None

    def run(self, progress: Progress) -> StoredCase:
        truth, samples = self.open_case()
        scorer = CaseScorer(self.case.info, truth, self.study, self.times)
        with closing(samples(scorer.plan)) as made:
            self.store.write(
                self.case.key, scorer, progress.counting(made), self.viewer_cases, self.times
            )
        return self.case
