"""All tables of one cohort."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd

from segrely.core.task.unlabelled import UNLABELLED
from segrely.metrics.case.records import BIN_COLUMNS, BIN_ROWS, FIRST_BIN
from segrely.metrics.decisions.deferral import CaseStatistics, deferral_tables, patient_folds
from segrely.metrics.decisions.deferral_statistics import EACH_CASE, RAW, RELEVANT, VOXEL
from segrely.metrics.decisions.failures import failure_tables
from segrely.metrics.decisions.strata import FIX_RATE, SENSITIVITY, SETTINGS
from segrely.metrics.decisions.warning import warning_table
from segrely.metrics.scores.reliability import BINS, UNCERTAINTY, calibration_error
from segrely.metrics.summaries import paired
from segrely.metrics.summaries.describe import ALL_CASES, summary_table
from segrely.metrics.summaries.missing_predictions import counting_missing, is_missing
from segrely.metrics.summaries.raters import raters_table
from segrely.metrics.summaries.subgroups import subgroup_table
from segrely.schemas.cohort.training import UNKNOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.metrics import MAP_BITS, of_convention
from segrely.schemas.results.sections import CASE_KEYS, IGNORED_VOXELS
from segrely.schemas.study import FULL, HEADLINE_BUDGET, NONE, Study

_FOLD_METRICS = ("dice", "hd95", "nsd_1", "nsd", "ece", "auroc", "aurc")
_FOLD_KEYS = ["predictor", "condition", "metric"]
_CELL = ["condition", "region"]
_ESTIMATOR = ["predictor", "signal"]
CELL_KEYS = ("predictor", "condition", "region")
_TOP_BIN = f"voxels {BINS - 1}"
StatisticsReader = Callable[[str], Iterable[CaseStatistics]]


@dataclass(frozen=True, eq=False)
class CohortTables:
    """A cohort's CSV files. A table is empty without the predictors or conditions that it needs."""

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
    subgroups: pd.DataFrame = field(default_factory=pd.DataFrame)
    raters: pd.DataFrame = field(default_factory=pd.DataFrame)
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
        """How many cases were scored."""
        return int(self.cases["case"].nunique())

    @property
    def patient_count(self) -> int:
        """How many patients those cases are of."""
        return int(self.cases["patient"].nunique())

    @property
    def missing_predictions(self) -> int:
        """How many samples have no prediction, or an unreadable one."""
        missing = self.cases[is_missing(self.cases)]
        return len(missing.drop_duplicates(["case", "condition"]))

    @property
    def seen_in_training(self) -> int:
        """How many cases the model is known to have been trained on."""
        return int(self.cases.loc[self.cases["seen_in_training"].eq(True), "case"].nunique())

    @property
    def partly_annotated(self) -> int:
        """How many references hold the ignore label."""
        return int(self.cases.loc[_is_partly_annotated(self.cases), "case"].nunique())

    @property
    def unlabelled(self) -> dict[str, int]:
        """By region, in how many cases nobody drew it."""
        rows = self.cases[self.cases["status"] == UNLABELLED]
        return {str(r): int(n) for r, n in rows.groupby("region")["case"].nunique().items()}

    @property
    def never_predicted(self) -> list[str]:
        """The regions that several references hold, and no prediction."""
        held = self.cases.loc[self.cases["predicted_volume_mm3"] > 0, "region"]
        missed = self.cases[self.cases["status"] == "pred_empty"].groupby("region", sort=False)
        counts = missed["case"].nunique().drop(held.unique(), errors="ignore")
        return [str(region) for region in counts.index[counts > 1]]

    @property
    def has_8_bit_maps(self) -> bool:
        """Whether the model's maps have 8 bits."""
        return MAP_BITS in self.cases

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
    cases: pd.DataFrame, study: Study, statistics: StatisticsReader = lambda condition: ()
) -> CohortTables:
    """Make all tables from the columns of `cases.csv` and `BIN_COLUMNS`, in any order of rows."""
    if not pd.MultiIndex.from_frame(cases[list(CASE_KEYS)]).is_monotonic_increasing:
        cases = cases.sort_values(list(CASE_KEYS), ignore_index=True)
    pooled_ece, calibration = _calibration(counting_missing(cases))
    measured = cases.drop(columns=list(BIN_COLUMNS))
    cases = counting_missing(measured)
    summary, decisions = summary_table(cases, study), {}
    if study.decisions != NONE:
        folds = _deferral_folds(cases) if study.decisions == FULL else None
        names = [condition.name for condition in study.conditions]
        decisions = deferral_tables(statistics, names, study.budgets, folds)
        if not decisions["deferral"].empty:
            varied = decisions[SENSITIVITY]
            decisions[SENSITIVITY] = _sensitivity_table(varied, decisions["deferral"], summary)
        if not (partial := _is_partly_annotated(cases)).all():
            failures = failure_tables(cases[~partial] if partial.any() else cases, study.task)
            decisions["failure_correlations"], decisions["failure_contrasts"] = failures
        decisions["warning"] = warning_table(cases, study.failed_below)
    return CohortTables(
        cases=measured,
        summary=summary,
        pooled_ece=pooled_ece,
        calibration=calibration,
        paired=paired.paired_table(cases, study),
        mirroring=paired.mirroring_table(cases, study),
        change=paired.change_table(cases, study.regions),
        rise=paired.rise_table(cases, study.regions),
        robustness=paired.robustness_table(cases, study.conditions, study.task),
        subgroups=subgroup_table(cases, study),
        raters=raters_table(cases, study.regions),
        folds=_fold_table(cases, study),
        **decisions,
    )


def _calibration(cases: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    pooled, bins = [], []
    columns = [*CELL_KEYS, "patient", "status", "ece", *BIN_COLUMNS]
    for cell, group in cases[columns].groupby(list(CELL_KEYS)):
        keys = dict(zip(CELL_KEYS, cell, strict=True))
        scored = group[group["ece"].notna()]
        # Apart from the bins, where their errors could cancel too low a confidence.
        found, missing = scored[~is_missing(scored)], scored.loc[is_missing(scored), _TOP_BIN].sum()
        totals = np.reshape([math.fsum(found[name]) for name in BIN_COLUMNS], (len(BIN_ROWS), -1))
        counts = {"n": len(scored), "patients": scored["patient"].nunique()}
        with_missing = np.column_stack([totals, (missing, missing, 0)]) if missing else totals
        pooled.append(
            {**keys, **counts, "ece": calibration_error(with_missing), "lost": int(missing)}
        )
        patients = pd.factorize(found["patient"])[0]
        shares = np.zeros((patients.max(initial=0) + 1, totals.shape[1]))
        np.add.at(shares, patients, found[list(BIN_COLUMNS[: totals.shape[1]])].to_numpy(float))
        for at in np.flatnonzero(totals[0]).tolist():
            (voxels, confidence, correct), own = totals[:, at], shares[:, at]
            row = {"bin_low": (FIRST_BIN + at) / BINS, "bin_high": (FIRST_BIN + at + 1) / BINS}
            row |= {"voxels": int(voxels), "confidence": confidence / voxels}
            fill = {"patients": np.count_nonzero(own), "largest_share": own.max() / voxels}
            bins.append({**keys, **row, "accuracy": correct / voxels, **fill})
    return pd.DataFrame(pooled), pd.DataFrame(bins)


def _deferral_folds(cases: pd.DataFrame) -> dict[str, int] | None:
    clean = cases[cases["condition"] == CLEAN.name]
    label_free = clean.groupby("patient")[["uncertainty_near_prediction", "predicted_volume_mm3"]]
    return patient_folds({row[0]: row[1:] for row in label_free.sum().itertuples()})


def _fold_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """A row per fold of a cross-validation, then `mean` and `sd`, with a column for each region.

    `keeps_order` says whether a fold ranks the regions as the mean of the folds does. In the row
    `mean`, it counts the folds that do. Empty with fewer than two folds.
    """
    cases = cases[cases["fold"] != ""]
    if cases["fold"].nunique() < 2:
        return pd.DataFrame()
    grouped = cases.groupby(["predictor", "condition", "fold", "region"])
    means = grouped[list(of_convention(study.convention, _FOLD_METRICS))].mean()
    means = means.rename_axis(columns="metric").stack().unstack("region")
    folds = means.reindex(columns=list(study.regions)).dropna(how="all")
    sizes, table = cases.groupby("fold")["case"].nunique(), []
    for keys, rows in folds.groupby(_FOLD_KEYS):
        named, mean = dict(zip(_FOLD_KEYS, keys, strict=True)), rows.mean()
        keeps = (rows.rank(axis=1) == mean.rank()).all(axis=1)
        for place, values in rows.iterrows():
            fold = place[rows.index.names.index("fold")]
            row = {"fold": fold, "n": sizes[fold], **values, "keeps_order": int(keeps[place])}
            table.append(named | row)
        named |= {"fold": "mean", "n": len(rows)}
        table.append({**named, **mean, "keeps_order": int(keeps.sum())})
        table.append({**named, "fold": "sd", **rows.std(), "keeps_order": None})
    return pd.DataFrame(table).astype({"keeps_order": "Int64"})


def _sensitivity_table(
    varied: pd.DataFrame, deferral: pd.DataFrame, summary: pd.DataFrame
) -> pd.DataFrame:
    """Each estimator's value under each setting, the winner, and whether that is another one.

    `varied` holds the means under the varied settings. The unit and the measure need none.
    """
    columns = [*_CELL, *_ESTIMATOR, "factor", "setting", "n", "patients", "value"]
    raw = deferral[(deferral["policy"] == RAW) & (deferral["domain"] == RELEVANT)]
    raw = raw[raw["budget"] == HEADLINE_BUDGET]
    raw = raw[(raw["unit"] != VOXEL) | (raw["scope"] == EACH_CASE)].assign(value=raw["capture"])
    aurocs = summary[(summary["subset"] == ALL_CASES) & summary["metric"].str.startswith("auroc")]
    signals = aurocs["metric"].str.removeprefix("auroc").str.removeprefix("_")
    aurocs = aurocs.assign(signal=signals.replace("", UNCERTAINTY), value=aurocs["mean"])
    aurocs = aurocs.merge(raw[[*_CELL, *_ESTIMATOR]].drop_duplicates())
    parts = [
        raw.assign(factor="unit", setting=raw["unit"]),
        raw[raw["unit"] == VOXEL].assign(factor="measure", setting="capture"),
        aurocs.assign(factor="measure", setting="auroc"),
        varied,
    ]
    table = pd.concat([part[columns] for part in parts if not part.empty] or [raw[[]]])
    return with_winners(table.reindex(columns=columns).dropna(subset="value"))


def with_winners(table: pd.DataFrame) -> pd.DataFrame:
    """Mark the best estimators. Ties all win, and it has `changed` only if none won before."""
    if table.empty:
        return table
    keys = [*_CELL, "factor", "setting"]
    table = table.sort_values([*keys, *_ESTIMATOR], ignore_index=True)
    gain = table["value"].where(table["factor"] != FIX_RATE, -table["value"]).astype(float)
    table["winner"] = gain >= gain.groupby([table[key] for key in keys]).transform("max") - 1e-12
    winners = {
        key: set(zip(rows["predictor"], rows["signal"], strict=True))
        for key, rows in table[table["winner"]].groupby(keys)
    }
    table["changed"] = [
        not winners[key] & winners.get((*key[:3], SETTINGS[key[2]][0]), winners[key])
        for key in table[keys].itertuples(index=False, name=None)
    ]
    return table
