"""Writing the results folder."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from sys import intern

import numpy as np
import pandas as pd

from segrely.app.origins import stored_origin
from segrely.app.pipeline.case_store import CaseStore, StoredCase
from segrely.app.scoring.mask_pairs import warn_of_labels
from segrely.core.image.volume import Array
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.progress import TIMINGS_FILE, StageTimes
from segrely.core.runtime.resources import without_cycle_search
from segrely.core.runtime.resuming import Origin
from segrely.core.task.schemes import Scheme, scheme_of_task
from segrely.metrics.case.records import LEADERBOARD_NUMBERS, ROW_NUMBERS, Row
from segrely.metrics.case.snapshots import CaseSnapshot, select_worst_cases
from segrely.metrics.decisions.deferral import CaseStatistics
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.disclosure.results_document import disclose
from segrely.metrics.disclosure.submission import curves_to_send, submission_document
from segrely.metrics.pooling.judging import judge_site
from segrely.metrics.recalibration.losses import PatientLosses, losses_by_region
from segrely.metrics.recalibration.stress import stress_table
from segrely.metrics.scores.plausibility import no_overlaps
from segrely.metrics.summaries.cohort import TABLE_NAMES, CohortTables, summarise_cohort
from segrely.metrics.summaries.paired import strength_table
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.site.calibration import STRESS
from segrely.report.site.page import REPORT_FILES, render_report
from segrely.schemas.cohort.training import UNKNOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.documents import write_record
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results.calibration import (
    ALPHA,
    COUNTS_FILE,
    LOG_ODDS,
    MM,
    VoxelCounts,
    write_counts,
)
from segrely.schemas.results.metrics import LESION_COUNTS
from segrely.schemas.results.run_records import STABILITY_COLUMNS, record_timings
from segrely.schemas.results.sections import (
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
from segrely.schemas.results.submission import CURVES, SUBMISSION_FILE
from segrely.schemas.study import Study
from segrely.schemas.tables import as_cell, write_cells

# MERGED gather:
# From the stored cases to the tables of the cohort.

_COUNTS = ("tp", "fp", "fn", *LESION_COUNTS, "relevant_voxels", "reference_components")


@dataclass(frozen=True, eq=False)
class Gathered:
    tables: CohortTables
    snapshots: list[CaseSnapshot]
    reference_checksums: list[int]
    counts: VoxelCounts
    # For each case of `counts`, the number of its patient.
    patients: Array

    def losses(self, regions: Sequence[str], condition: str) -> dict[str, PatientLosses]:
        own = self.counts
        return losses_by_region(
            own.under(condition), own.voxel_mm3, self.patients, own.unit, regions
        )


def stress_test(found: Gathered, study: Study) -> pd.DataFrame:
    """Empty without corruptions, or where no calibration could be valid with a patient left out."""
    is_enough = found.tables.patient_count > fewest_for(ALPHA) and len(study.conditions) > 1
    if not is_enough or found.tables.seen_in_training or found.tables.partly_annotated:
        return pd.DataFrame()
    under, conditions = partial(found.losses, study.regions), [c.name for c in study.conditions]
    return stress_table(under(CLEAN.name), under, conditions, found.counts.unit, ALPHA)


def summed_overlaps(store: CaseStore, cases: Sequence[StoredCase]) -> Array:
    return np.asarray(sum(store.result(case.key).label_overlaps for case in cases))


def gather(
    store: CaseStore, cases: Sequence[StoredCase], study: Study, source: Path, scheme: Scheme
) -> Gathered:
    """`source` and `scheme` are those of the predictions, for a warning about their labels."""
    cases = sorted(cases, key=lambda case: case.info.case)
    rows_each = len(store.result(cases[0].key).rows)
    # Filled in place and in order, so that the table is never held twice.
    numbers = np.empty((len(cases) * rows_each, len(ROW_NUMBERS)), order="F")
    names, leaderboard, checksums, voxel_mm3, stability, ignored = [], [], [], [], [], []
    snapshots: list[CaseSnapshot] = []
    strengths = defaultdict(list)
    overlaps = no_overlaps(study.task)
    for number, case in enumerate(cases):
        found = store.result(case.key)
        order = sorted(range(rows_each), key=found.rows.__getitem__)
        names += [tuple(map(intern, found.rows[row])) for row in order]
        numbers[number * rows_each : (number + 1) * rows_each] = found.numbers[order]
        leaderboard += [
            (case.info.case, *map(intern, r[:2]), *r.numbers) for r in found.leaderboard
        ]
        stability += [
            (case.info.case, intern(condition), region, dice)
            for condition, by_region in found.stability.items()
            for region, dice in zip(study.regions, by_region, strict=True)
        ]
        snapshots = select_worst_cases(snapshots + found.snapshots)
        for condition, strength in found.strengths.items():
            strengths[condition].append(strength)
        overlaps += found.label_overlaps
        ignored.append(found.ignored_voxels)
        checksums.append(found.reference_checksum)
        voxel_mm3.append(math.prod(found.spacing_mm))
    warn_of_labels(source, overlaps, scheme)
    facts = pd.DataFrame(asdict(case.info) for case in cases)
    facts["seen_in_training"] = [
        UNKNOWN if case.seen_in_training is None else case.seen_in_training for case in cases
    ]
    if any(ignored):
        facts[IGNORED_VOXELS] = ignored
    parts = [
        facts.loc[facts.index.repeat(rows_each)].reset_index(drop=True),
        pd.DataFrame(names, columns=Row._fields),
        pd.DataFrame(numbers, columns=ROW_NUMBERS, copy=False),
    ]
    del names, numbers
    table = pd.concat(parts, axis=1).astype(dict.fromkeys(_COUNTS, "Int64"))
    table = table.assign(convention=study.convention, format_version=FORMAT_VERSION)
    official = pd.DataFrame(
        leaderboard, columns=["case", "predictor", "region", *LEADERBOARD_NUMBERS]
    )
    del parts, leaderboard
    tables = summarise_cohort(table, study, partial(_evidence, store, cases))
    strength = strength_table(strengths, [case.info.patient for case in cases])
    counts = VoxelCounts(
        LOG_ODDS if table["relevant_voxels"].notna().any() else MM,
        [case.info.case for case in cases],
        np.array(voxel_mm3),
        lambda condition: np.array([store.voxel_counts(case.key, condition) for case in cases]),
    )
    stability_table = pd.DataFrame(stability, columns=STABILITY_COLUMNS)
    stability_table = stability_table.assign(format_version=FORMAT_VERSION)
    tables = replace(tables, leaderboard=official, strength=strength, stability=stability_table)
    return Gathered(
        tables, snapshots, checksums, counts, pd.factorize(facts["patient"], sort=True)[0]
    )


def _evidence(
    store: CaseStore, cases: Sequence[StoredCase], condition: str
) -> Iterator[CaseStatistics]:
    for case in sorted(cases, key=lambda case: case.info.patient):
        yield case.info.patient, store.evidence(case.key, condition)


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
            marked, document = disclose(found.tables, provenance, found.reference_checksums)
            has_curves = study.calibration_curves and not found.tables.partly_annotated
            if has_curves and document["cohort"]["patients"]:
                losses = found.losses(study.regions, CLEAN.name)
                document[CURVES] = curves_to_send(losses, found.counts.unit, study.min_cases)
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
            viewer_cases = self.store.viewer_cases(cases).shown()
        with times("report"):
            files = render_report(
                found.tables,
                provenance,
                judgement,
                found.snapshots,
                submission_text,
                stress,
                viewer_cases,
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
            main_file=str(PurePosixPath(self.local, CASES_FILE)),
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
