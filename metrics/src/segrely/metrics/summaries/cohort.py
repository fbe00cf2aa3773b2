"""All tables of one cohort."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd

from segrely.metrics.case.records import BIN_COLUMNS, BIN_ROWS, FIRST_BIN
from segrely.metrics.decisions.deferral import CaseEvidence, deferral_tables, patient_folds
from segrely.metrics.decisions.failures import failure_tables
from segrely.metrics.decisions.sensitivity import SENSITIVITY
from segrely.metrics.decisions.warning import warning_table
from segrely.metrics.scores.calibration import BINS, calibration_error
from segrely.metrics.summaries.folds import fold_table
from segrely.metrics.summaries.omissions import counting_omissions, is_missing
from segrely.metrics.summaries.paired import mirroring_table, paired_table
from segrely.metrics.summaries.shift import change_table, rise_table, robustness_table
from segrely.metrics.summaries.subsets import summary_table
from segrely.metrics.summaries.winners import sensitivity_table
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results import CASE_KEYS, IGNORED_VOXELS
from segrely.schemas.splits import UNKNOWN
from segrely.schemas.study import FULL, NONE, Study

CELL_KEYS = ("predictor", "condition", "region")
_TOP_BIN = f"voxels {BINS - 1}"

EvidenceReader = Callable[[str], Iterable[CaseEvidence]]


@dataclass(frozen=True, eq=False)
class CohortTables:
    """Each is a CSV file. A table is empty without the predictors or conditions that it needs."""

    cases: pd.DataFrame
    summary: pd.DataFrame
    pooled_ece: pd.DataFrame
    calibration: pd.DataFrame
    paired: pd.DataFrame
    mirroring: pd.DataFrame
    change: pd.DataFrame
    rise: pd.DataFrame
    robustness: pd.DataFrame
    leaderboard: pd.DataFrame = field(default_factory=pd.DataFrame)
    strength: pd.DataFrame = field(default_factory=pd.DataFrame)
    stability: pd.DataFrame = field(default_factory=pd.DataFrame)
    folds: pd.DataFrame = field(default_factory=pd.DataFrame)
    deferral: pd.DataFrame = field(default_factory=pd.DataFrame)
    strata: pd.DataFrame = field(default_factory=pd.DataFrame)
    error_shares: pd.DataFrame = field(default_factory=pd.DataFrame)
    chow: pd.DataFrame = field(default_factory=pd.DataFrame)
    sensitivity: pd.DataFrame = field(default_factory=pd.DataFrame)
    failure_correlations: pd.DataFrame = field(default_factory=pd.DataFrame)
    failure_contrasts: pd.DataFrame = field(default_factory=pd.DataFrame)
    warning: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def case_count(self) -> int:
        return int(self.cases["case"].nunique())

    @property
    def patient_count(self) -> int:
        return int(self.cases["patient"].nunique())

    @property
    def missing_predictions(self) -> int:
        """Unreadable ones too."""
        missing = self.cases[is_missing(self.cases)]
        return len(missing.drop_duplicates(["case", "condition"]))

    @property
    def seen_in_training(self) -> int:
        return int(self.cases.loc[self.cases["seen_in_training"].eq(True), "case"].nunique())

    @property
    def partly_annotated(self) -> int:
        return int(self.cases.loc[_is_partly_annotated(self.cases), "case"].nunique())

    @property
    def is_training_unknown(self) -> bool:
        """Whether nothing tells, for some case, if the model was trained on it."""
        return bool(self.cases["seen_in_training"].eq(UNKNOWN).any())

    def has(self, predictor: str, metric: str) -> bool:
        """Whether the predictor has that score for any sample."""
        return bool(self.cases.loc[self.cases["predictor"] == predictor, metric].notna().any())


TABLE_NAMES = tuple(table.name for table in fields(CohortTables))


def _is_partly_annotated(cases: pd.DataFrame) -> pd.Series:
    """Mark the rows whose reference holds the ignore label."""
    return cases.reindex(columns=[IGNORED_VOXELS])[IGNORED_VOXELS].astype(float) > 0


def summarise_cohort(
    cases: pd.DataFrame, study: Study, evidence: EvidenceReader = lambda condition: ()
) -> CohortTables:
    """`cases` has the columns of `cases.csv` and `BIN_COLUMNS`. Its order changes nothing."""
    if not pd.MultiIndex.from_frame(cases[list(CASE_KEYS)]).is_monotonic_increasing:
        cases = cases.sort_values(list(CASE_KEYS), ignore_index=True)
    pooled_ece, calibration = _calibration(counting_omissions(cases))
    measured = cases.drop(columns=list(BIN_COLUMNS))
    cases = counting_omissions(measured)
    summary, decisions = summary_table(cases, study), {}
    if study.decisions != NONE:
        folds = _folds(cases) if study.decisions == FULL else None
        names = [condition.name for condition in study.conditions]
        decisions = deferral_tables(evidence, names, study.budgets, folds)
        if not decisions["deferral"].empty:
            varied = decisions[SENSITIVITY]
            decisions[SENSITIVITY] = sensitivity_table(varied, decisions["deferral"], summary)
        if not (partial := _is_partly_annotated(cases)).all():
            failures = failure_tables(cases[~partial] if partial.any() else cases, study.task)
            decisions["failure_correlations"], decisions["failure_contrasts"] = failures
        decisions["warning"] = warning_table(cases, study.failed_below)
    return CohortTables(
        cases=measured,
        summary=summary,
        pooled_ece=pooled_ece,
        calibration=calibration,
        paired=paired_table(cases, study),
        mirroring=mirroring_table(cases, study),
        change=change_table(cases, study.regions),
        rise=rise_table(cases, study.regions),
        robustness=robustness_table(cases, study.conditions, study.task),
        folds=fold_table(cases, study),
        **decisions,
    )


def _calibration(cases: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    pooled, bins = [], []
    columns = [*CELL_KEYS, "patient", "status", "ece", *BIN_COLUMNS]
    for cell, group in cases[columns].groupby(list(CELL_KEYS)):
        keys = dict(zip(CELL_KEYS, cell, strict=True))
        scored = group[group["ece"].notna()]
        # Apart from the bins, where their errors could cancel too low a confidence.
        found, lost = scored[~is_missing(scored)], scored.loc[is_missing(scored), _TOP_BIN].sum()
        totals = np.reshape([math.fsum(found[name]) for name in BIN_COLUMNS], (len(BIN_ROWS), -1))
        counts = {"n": len(scored), "patients": scored["patient"].nunique()}
        ece = calibration_error(np.column_stack([totals, (lost, lost, 0)]) if lost else totals)
        pooled.append({**keys, **counts, "ece": ece, "lost": int(lost)})
        patients = pd.factorize(found["patient"])[0]
        shares = np.zeros((patients.max(initial=0) + 1, totals.shape[1]))
        np.add.at(shares, patients, found[list(BIN_COLUMNS[: totals.shape[1]])].to_numpy(float))
        bins += [
            {**keys, "bin_low": index / BINS, "bin_high": (index + 1) / BINS, "voxels": int(voxels)}
            | {"confidence": confidence / voxels, "accuracy": correct / voxels}
            | {"patients": np.count_nonzero(own), "largest_share": own.max() / voxels}
            for index, ((voxels, confidence, correct), own) in enumerate(
                zip(totals.T, shares.T, strict=True), start=FIRST_BIN
            )
            if voxels
        ]
    return pd.DataFrame(pooled), pd.DataFrame(bins)


def _folds(cases: pd.DataFrame) -> dict[str, int] | None:
    clean = cases[cases["condition"] == CLEAN.name]
    label_free = clean.groupby("patient")[["uncertainty_near_prediction", "predicted_volume_mm3"]]
    return patient_folds({row[0]: row[1:] for row in label_free.sum().itertuples()})
