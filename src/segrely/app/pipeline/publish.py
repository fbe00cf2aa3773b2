"""From the stored cases to the results folder: its tables, its report and the file to send."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from segrely.core.task.task import Task
from segrely.core.task.units import Units
from segrely.metrics.case.records import LEADERBOARD_NUMBERS, ROW_NUMBERS, Row
from segrely.metrics.case.worst_cases import CaseSnapshot, select_worst_cases
from segrely.metrics.decisions.deferral import CaseStatistics
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.disclosure.results_document import disclose
from segrely.metrics.disclosure.submission import curves_to_send, submission_document
from segrely.metrics.pooling.judging import judge_site
from segrely.metrics.pooling.raters import site_raters
from segrely.metrics.recalibration.losses import PatientLosses, losses_by_region
from segrely.metrics.recalibration.stress import stress_table
from segrely.metrics.scores.plausibility import no_overlaps
from segrely.metrics.summaries.cohort import TABLE_NAMES, CohortTables, summarise_cohort
from segrely.metrics.summaries.factors import FURTHER, further_columns
from segrely.metrics.summaries.paired import strength_table
from segrely.metrics.summaries.raters import rater_columns
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.site.calibration import STRESS
from segrely.report.site.page import REPORT_FILES, render_report
from segrely.schemas.cohort.level_review import warn_of_levels
from segrely.schemas.cohort.levels import as_value, renamed
from segrely.schemas.cohort.training import UNKNOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.documents import write_record
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results import calibration, sections
from segrely.schemas.results.metrics import LESION_COUNTS, MAP_BITS, TIE_COLUMNS, in_units
from segrely.schemas.results.run_records import STABILITY_COLUMNS, record_timings
from segrely.schemas.results.sections import (
    CASES_FILE,
    PROVENANCE_FILE,
    Provenance,
)
from segrely.schemas.results.submission import CURVES, SUBMISSION_FILE
from segrely.schemas.study import Study
from segrely.schemas.tables import as_cell, write_cells

_COUNTS = ("tp", "fp", "fn", *LESION_COUNTS, "relevant_voxels", "reference_components")
_ROWS_AT_ONCE = 5000
_LIMITS = Path(sections.LIMITS_FILE).stem
_VERDICTS = Path(sections.VERDICTS_FILE).stem

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Gathered:
    """What the results need of all cases together."""

    tables: CohortTables
    snapshots: list[CaseSnapshot]
    reference_checksums: list[int]
    counts: calibration.VoxelCounts
    # For each case of `counts`, the number of its patient.
    patients: Array
    is_flat: bool
    was_cut: bool

    def losses(self, task: Task, condition: str) -> dict[str, PatientLosses]:
        """Give each patient's losses under one condition, by region."""
        own, under = self.counts, self.counts.under(condition)
        return losses_by_region(under, own.voxel_mm3, self.patients, own.unit, task)


def _stress_test(found: _Gathered, study: Study) -> pd.DataFrame:
    """Test the guarantees under corruption, if a calibration is valid with a patient left out."""
    is_enough = (
        found.tables.patient_count > fewest_for(calibration.ALPHA) and len(study.conditions) > 1
    )
    if not is_enough or found.tables.seen_in_training or found.tables.partly_annotated:
        return pd.DataFrame()
    under, conditions = partial(found.losses, study.task), [c.name for c in study.conditions]
    return stress_table(under(CLEAN.name), under, conditions, found.counts.unit, calibration.ALPHA)


def summed_overlaps(store: CaseStore, cases: Sequence[StoredCase]) -> Array:
    """Add up the cases' overlaps between true and predicted labels."""
    return np.asarray(sum(store.result(case.key).label_overlaps for case in cases))


def _gather(
    store: CaseStore, cases: Sequence[StoredCase], study: Study, source: Path, scheme: Scheme
) -> _Gathered:
    """Make the cohort's tables. The predictions' `source` and `scheme` are for a warning."""
    cases = sorted(cases, key=lambda case: case.info.case)
    rows_each = len(store.result(cases[0].key).rows)
    # Filled in place and in order, so that the table is never held twice.
    numbers = np.empty((len(cases) * rows_each, len(ROW_NUMBERS)), order="F")
    names, leaderboard, checksums, voxel_mm3, stability, ignored = [], [], [], [], [], []
    snapshots: list[CaseSnapshot] = []
    strengths, rated = defaultdict(list), []
    overlaps, is_flat, was_cut = no_overlaps(study.task), True, False
    for number, case in enumerate(cases):
        name, found = case.info.case, store.result(case.key)
        order = sorted(range(rows_each), key=found.rows.__getitem__)
        names += [tuple(map(intern, found.rows[row])) for row in order]
        numbers[number * rows_each : (number + 1) * rows_each] = found.numbers[order]
        rated.append({column: values[order] for column, values in found.raters.items()})
        leaderboard += [(name, *map(intern, r[:2]), *r.numbers) for r in found.leaderboard]
        stability += [
            (name, intern(condition), region, dice)
            for condition, by_region in found.stability.items()
            for region, dice in zip(study.regions, by_region, strict=True)
        ]
        snapshots = select_worst_cases(snapshots + found.snapshots)
        for condition, strength in found.strengths.items():
            strengths[condition].append(strength)
        overlaps += found.label_overlaps
        is_flat &= found.is_flat
        was_cut |= found.was_cut
        ignored.append(found.ignored_voxels)
        checksums.append(found.reference_checksum)
        voxel_mm3.append(math.prod(found.spacing_mm))
    warn_of_labels(source, overlaps, scheme)
    facts = pd.DataFrame(
        case.info.as_row() | {FURTHER + name: cell for name, cell in case.info.factors}
        for case in cases
    )
    facts["seen_in_training"] = [
        UNKNOWN if case.seen_in_training is None else case.seen_in_training for case in cases
    ]
    if any(ignored):
        facts[sections.IGNORED_VOXELS] = ignored
    parts = [
        facts.loc[facts.index.repeat(rows_each)].reset_index(drop=True),
        pd.DataFrame(names, columns=Row._fields),
        pd.DataFrame(numbers, columns=ROW_NUMBERS, copy=False),
        rater_columns(rated, rows_each),
    ]
    del names, numbers
    table = pd.concat(parts, axis=1).astype(dict.fromkeys((*_COUNTS, MAP_BITS), "Int64"))
    table = table.drop(columns=[name for name in TIE_COLUMNS if table[name].isna().all()])
    table = table.assign(convention=study.convention, format_version=FORMAT_VERSION)
    columns = ["case", "predictor", "region", *LEADERBOARD_NUMBERS]
    official = pd.DataFrame(leaderboard, columns=columns)
    del parts, leaderboard
    tables = summarise_cohort(table, study, partial(_statistics, store, cases))
    strength = strength_table(strengths, [case.info.patient for case in cases])
    has_maps = table["relevant_voxels"].notna().any()
    counts = calibration.VoxelCounts(
        calibration.LOG_ODDS if has_maps else calibration.unit_of_distances(study.task),
        [case.info.case for case in cases],
        np.array(voxel_mm3),
        lambda condition: np.array([store.voxel_counts(case.key, condition) for case in cases]),
    )
    stability_table = pd.DataFrame(stability, columns=STABILITY_COLUMNS)
    stability_table = stability_table.assign(format_version=FORMAT_VERSION)
    tables = replace(tables, leaderboard=official, strength=strength, stability=stability_table)
    patients = pd.factorize(facts["patient"], sort=True)[0]
    return _Gathered(tables, snapshots, checksums, counts, patients, is_flat, was_cut)


def _statistics(
    store: CaseStore, cases: Sequence[StoredCase], condition: str
) -> Iterator[CaseStatistics]:
    for case in sorted(cases, key=lambda case: case.info.patient):
        yield case.info.patient, store.statistics(case.key, condition)


@dataclass(frozen=True)
class ResultsFolder:
    """A folder of results. What stays at the site lies in `local`; in a cube, that is all."""

    root: Path
    local: str = sections.LOCAL
    origin: Origin | None = None

    @property
    def store(self) -> CaseStore:
        """The store of the finished cases."""
        return CaseStore(self.root / self.local / ".work")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Check and lock the folder for the long work. Earlier results stay until it is done."""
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
        """Write all results, and return the report. `source` is the model, or its predictions."""
        log.info("Computing the statistics")
        local, study = self.root / self.local, provenance.study
        self.store.keep_only(cases)
        warn_of_levels([case.info for case in cases], study.listed_factors, study.min_cases)
        with times("statistics"):
            scheme = pred_scheme or scheme_of_task(study.task)
            found = _gather(self.store, cases, study, source, scheme)
            # `predict` cuts its own masks of new cases too.
            was_cut = found.was_cut and provenance.inference is None
            provenance = replace(provenance, is_flat=found.is_flat, was_cut=was_cut)
            marked, document = disclose(found.tables, provenance, found.reference_checksums)
            has_curves = study.calibration_curves and not (found.tables.partly_annotated or was_cut)
            if has_curves and document["cohort"]["patients"]:
                losses = found.losses(study.task, CLEAN.name)
                document[CURVES] = curves_to_send(losses, found.counts.unit, study.min_cases)
            submission = submission_document(document, marked, study)
            judgement = judge_site(submission, study)
            raters = site_raters(marked.raters, judgement.raters, study.min_cases)
            found = replace(found, tables=(marked := replace(marked, raters=raters)))
            to_send = sections.results_text(submission, "submission")
            results = sections.results_text(document, "results")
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
            stress = _stress_test(found, study)
        log.info("Drawing the report")
        with times("viewer"):
            viewer_cases = self.store.viewer_cases(cases).shown()
        with times("report"):
            files = render_report(
                marked, provenance, judgement, found.snapshots, to_send, stress, viewer_cases
            )
        tables = {name: getattr(found.tables, name) for name in TABLE_NAMES}
        tables |= {STRESS: stress, _VERDICTS: judgement.verdicts}
        tables[_LIMITS] = judgement.limits.table
        tables = {name: table for name, table in tables.items() if not table.empty}
        self._folder().claim(self._entries(tables, files))
        for name, table in tables.items():
            written = _cases_as_written if name == "cases" else in_units
            write_frame(local / f"{name}.csv", written(table, study.task.units))
        for name, content in files.items():
            write_atomically(local / name, content)
        with times("calibration"):
            calibration.write_counts(
                local / calibration.COUNTS_FILE, found.counts, (c.name for c in study.conditions)
            )
        write_record(local / PROVENANCE_FILE, provenance.as_record())
        record_timings(local, times)
        write_atomically(self.root / SUBMISSION_FILE, to_send)
        # Last, so that a folder with it is whole.
        write_atomically(local / sections.RESULTS_FILE, results)
        return local / REPORT_FILE

    def _entries(
        self,
        tables: Iterable[str] = (*TABLE_NAMES, STRESS, _VERDICTS, _LIMITS),
        pages: Iterable[str] = REPORT_FILES,
    ) -> list[str]:
        names = [
            *(f"{t}.csv" for t in tables),
            *pages,
            calibration.COUNTS_FILE,
            PROVENANCE_FILE,
            TIMINGS_FILE,
        ]
        local = [str(PurePosixPath(self.local, name)) for name in (*names, sections.RESULTS_FILE)]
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


def _cases_as_written(cases: pd.DataFrame, units: Units) -> pd.DataFrame:
    """The columns of `cases.csv`, and after them the further ones of `cohort.csv`."""
    own = sections.own_case_columns(units)
    further = {renamed(n, own): cases[at].map(as_value) for n, at in further_columns(cases).items()}
    table = in_units(cases.filter(items=sections.EVERY_CASE_COLUMN), units)
    return pd.concat([table, pd.DataFrame(further)], axis=1) if further else table


def write_frame(path: Path, table: pd.DataFrame) -> None:
    """Write a table as CSV, in parts to save memory. An empty table gets no file."""

    def cells(column: pd.Series) -> list[object]:
        values = column.astype(object).where(column.notna(), None).tolist()
        return list(values if pd.api.types.is_numeric_dtype(column) else map(as_cell, values))

    if not table.empty:
        parts = (table.iloc[at : at + _ROWS_AT_ONCE] for at in range(0, len(table), _ROWS_AT_ONCE))
        rows = (zip(*(cells(part[name]) for name in part), strict=True) for part in parts)
        write_cells(path, list(table.columns), chain.from_iterable(rows))
