"""Writing the results folder."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath

import pandas as pd

from segrely.app.pipeline.case_store import CaseStore, StoredCase
from segrely.app.pipeline.gather import gather, stress_test
from segrely.app.pipeline.origins import stored_origin
from segrely.core.runtime.allocator import without_cycle_search
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.origin import Origin
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.timing import StageTimes
from segrely.core.task.schemes import Scheme, scheme_of_task
from segrely.metrics.pooling.judging import judge_site
from segrely.metrics.release.curves import outgoing_curves
from segrely.metrics.release.outgoing import release
from segrely.metrics.release.submission import submission_document
from segrely.metrics.summaries.cohort import TABLE_NAMES
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.site.calibration import STRESS
from segrely.report.site.page import REPORT_FILES, render_report
from segrely.schemas.conditions import CLEAN
from segrely.schemas.curves import CURVES
from segrely.schemas.documents import write_record
from segrely.schemas.reports import TIMINGS_FILE, record_timings
from segrely.schemas.results import (
    CASE_COLUMNS,
    CASES_FILE,
    IGNORED_VOXELS,
    LOCAL,
    PROVENANCE_FILE,
    RESULTS_FILE,
    VERDICTS_FILE,
    Provenance,
    results_text,
)
from segrely.schemas.submission import SUBMISSION_FILE
from segrely.schemas.tables import as_cell, write_cells
from segrely.schemas.voxel_counts import COUNTS_FILE, write_counts

_ROWS_AT_ONCE = 5000
_VERDICTS = Path(VERDICTS_FILE).stem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResultsFolder:
    """`local` is the subfolder for what stays at the site. In a cube, the whole folder stays."""

    root: Path
    local: str = LOCAL
    origin: Origin | None = None

    @property
    def store(self) -> CaseStore:
        return CaseStore(self.root / self.local / ".work")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Enter this before the long work. Earlier results stay until the new ones are ready."""
        self._folder().check(self._entries())
        with locked(self.root):
            yield

    def for_origin(self, origin: Origin) -> "ResultsFolder":
        """Refuse to replace the results of other cases or another model."""
        results = replace(self, origin=origin)
        results._folder().check(self._entries())
        return results

    @without_cycle_search()
    def publish(
        self,
        cases: Sequence[StoredCase],
        provenance: Provenance,
        times: StageTimes,
        *,
        source: Path,
        pred_scheme: Scheme | None,
    ) -> Path:
        """Returns the path of the report. `source` is the model, or its predictions."""
        log.info("Computing the statistics")
        local, study = self.root / self.local, provenance.study
        self.store.keep_only(cases)
        with times("statistics"):
            found = gather(
                self.store, cases, study, source, pred_scheme or scheme_of_task(study.task)
            )
            marked, document = release(found.tables, provenance, found.reference_checksums)
            has_curves = study.calibration_curves and not found.tables.partly_annotated
            if has_curves and document["cohort"]["patients"]:
                losses = found.losses(study.regions, CLEAN.name)
                document[CURVES] = outgoing_curves(losses, found.counts.unit, study.min_cases)
            found = replace(found, tables=marked)
            submission = submission_document(document, marked, study)
            judgement = judge_site(submission, study)
            submission_text = results_text(submission, "submission")
            results = results_text(document, "results")
        if found.tables.patient_count < study.min_cases:
            log.warning(
                "%s withholds every score, as min_cases is %d and the patients number %d. "
                "The report is complete.",
                *(SUBMISSION_FILE, study.min_cases, found.tables.patient_count),
            )
        elif found.tables.missing_predictions:
            log.warning(
                "%s withholds the scores that would single out patients who lack a mask. If you "
                "can supply those masks, send nothing before.",
                SUBMISSION_FILE,
            )
        with times("calibration"):
            stress = stress_test(found, study)
        log.info("Drawing the report")
        with times("viewer"):
            films = self.store.films(cases).shown()
        with times("report"):
            files = render_report(
                found.tables, provenance, judgement, found.snapshots, submission_text, stress, films
            )
        tables = {name: getattr(found.tables, name) for name in TABLE_NAMES}
        tables |= {STRESS: stress, _VERDICTS: judgement.verdicts}
        tables = {name: table for name, table in tables.items() if not table.empty}
        self._folder().claim(self._entries(tables, files))
        for name, table in tables.items():
            columns = (*CASE_COLUMNS, IGNORED_VOXELS) if name == "cases" else table.columns
            write_frame(local / f"{name}.csv", table.filter(items=columns))
        for name, content in files.items():
            write_atomically(local / name, content)
        with times("calibration"):
            write_counts(local / COUNTS_FILE, found.counts, (c.name for c in study.conditions))
        write_record(local / PROVENANCE_FILE, provenance.as_record())
        record_timings(local, times)
        write_atomically(self.root / SUBMISSION_FILE, submission_text)
        # Last, so that a folder with it is whole.
        write_atomically(local / RESULTS_FILE, results)
        return local / REPORT_FILE

    def _entries(
        self,
        tables: Iterable[str] = (*TABLE_NAMES, STRESS, _VERDICTS),
        pages: Iterable[str] = REPORT_FILES,
    ) -> list[str]:
        names = [*(f"{t}.csv" for t in tables), *pages, COUNTS_FILE, PROVENANCE_FILE, TIMINGS_FILE]
        local = [str(PurePosixPath(self.local, name)) for name in (*names, RESULTS_FILE)]
        return [SUBMISSION_FILE, *local]

    def _folder(self) -> OutputFolder:
        local = self.root / self.local
        return OutputFolder(
            self.root,
            f"{self.local}/.written.json",
            self.origin,
            headline=str(PurePosixPath(self.local, CASES_FILE)),
            older_origin=lambda: stored_origin(local / CASES_FILE, local / PROVENANCE_FILE),
            unattended=local == self.root,
        )


def write_frame(path: Path, table: pd.DataFrame) -> None:
    """An empty table gets no file."""

    def cells(column: pd.Series) -> list[object]:
        values = column.astype(object).where(column.notna(), None).tolist()
        return list(values if pd.api.types.is_numeric_dtype(column) else map(as_cell, values))

    if not table.empty:
        parts = (table.iloc[at : at + _ROWS_AT_ONCE] for at in range(0, len(table), _ROWS_AT_ONCE))
        rows = (zip(*(cells(part[name]) for name in part), strict=True) for part in parts)
        write_cells(path, list(table.columns), chain.from_iterable(rows))
