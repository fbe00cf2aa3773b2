"""Each finished case's scores on disk, so that a run resumes and its memory does not grow.

A case's file is named after all that went into it, so changed inputs never meet earlier work.
"""

import re
import zipfile
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from segrely.app.pipeline.film_shelf import FilmShelf, as_rank
from segrely.core.image.volume import Array
from segrely.core.runtime.files import atomic_path, read_text, write_atomically
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.timing import StageTimes
from segrely.core.version import VERSION
from segrely.metrics.case.records import CaseResult, GroundTruth, PredictedSample
from segrely.metrics.case.scorer import CaseScorer
from segrely.metrics.decisions.evidence import SampleEvidence
from segrely.schemas.cohort import CaseInfo
from segrely.schemas.packing import packed, unpacked
from segrely.schemas.study import Study
from segrely.schemas.totals import ScoringPlan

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

    def films(self, cases: Iterable[StoredCase]) -> FilmShelf:
        return FilmShelf(self.folder, [case.key for case in cases])

    def write(
        self,
        key: str,
        scorer: CaseScorer,
        samples: Iterable[PredictedSample],
        films: FilmShelf,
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
                archive.writestr(zipfile.ZipInfo(_RANK), packed(rank := scorer.film.rank()))
                films.offer(key, rank, scorer.film)

    def finished(self, films: FilmShelf) -> set[str]:
        """Of its keys, those whose case needs no more work."""
        ranks = {key: self._read(key, _RANK) for key in films.keys if self._is_whole(key)}
        return set(ranks) - set(films.lacking({k: as_rank(r) for k, r in ranks.items()}))

    def result(self, key: str) -> CaseResult:
        return _AS_RESULT.validate_python([self._read(key, _RESULT)])[0]

    def evidence(self, key: str, condition: str) -> SampleEvidence:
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
        FilmShelf(self.folder, set(earlier) - keys).remove()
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
    films = store.films(case for case, _ in cases)
    done = store.finished(films)
    return [ScoringJob(*each, each[0].key in done, study, store, films, times) for each in cases]


@dataclass(frozen=True, eq=False)
class ScoringJob:
    case: StoredCase
    open_case: Opener
    is_finished: bool
    study: Study
    store: CaseStore
    films: FilmShelf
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
            self.store.write(self.case.key, scorer, progress.counting(made), self.films, self.times)
        return self.case
