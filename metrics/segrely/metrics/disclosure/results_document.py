"""The content of `results.yaml` and `comparison.yaml`: aggregates, without small groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.task import Task
from segrely.metrics.case.records import BIN_ROWS, FIRST_BIN
from segrely.metrics.decisions import deferral_statistics
from segrely.metrics.decisions.deferral_statistics import EACH_CASE, ORACLE, RANDOM, RAW
from segrely.metrics.decisions.warning import FAILED
from segrely.metrics.disclosure import coarsening
from segrely.metrics.disclosure.case_scores import CaseScores, sent_differences
from segrely.metrics.disclosure.coarsening import MM_RESOLUTION, SHARE_RESOLUTION, coarsened
from segrely.metrics.disclosure.differencing import marked
from segrely.metrics.disclosure.raters import rater_cells
from segrely.metrics.disclosure.sent_subgroups import sent_contrasts
from segrely.metrics.scores.reliability import BINS, RELEVANT_DILATION, UNCERTAINTY
from segrely.metrics.statistics.intervals import DRAWS
from segrely.metrics.summaries import describe, paired
from segrely.metrics.summaries.cohort import CELL_KEYS, CohortTables
from segrely.metrics.summaries.describe import ALL_CASES, ALL_REGIONS, WITHOUT_TAIL
from segrely.metrics.summaries.missing_predictions import counting_missing, is_missing
from segrely.schemas.cohort.training import UNKNOWN
from segrely.schemas.conditions import CLEAN
from segrely.schemas.factors import POPULATION, subset_name
from segrely.schemas.predictions.records import WEIGHTS_CHECK, Inference, weights_check
from segrely.schemas.predictors import SINGLE, in_order, kind_of, passes_in, primary
from segrely.schemas.results import metrics, sections
from segrely.schemas.results.raters import SENT_RATER_METRICS
from segrely.schemas.results.sections import RARE_REGIONS, RESULT_SECTIONS, Provenance, Section
from segrely.schemas.study import HEADLINE_BUDGET, Study

# What the paper leaves open, as this code settles it.
CHOICES = {
    "ece_bins": BINS,
    "relevant_mask_dilation": RELEVANT_DILATION,
    "bootstrap_draws": DRAWS,
    "resampling_unit": "patient",
    "test": "wilcoxon_two_sided_zeros_dropped",
    "correction": "holm_within_condition",
    "rise": "ratio_of_means",
}
# No resampled interval and no rank test leaves.
SENT_CHOICES = CHOICES | {"test": "sign_two_sided", "intervals": "from_moments"}
# Enough to tell cohorts apart, and too few to find a reference by trying.
COHORT_CHECK_BITS = 24
_MOST_REGIONS_IN_RESULTS = 12
# Pooled means, SDs and ECE are exact only with every digit of these.
_EXACT = ("mean", "sd", "clean_mean", "ece", "percent", "confidence", "difference", "p", "p_holm")
_DIGITS = 7
# Counts that are left out where they are 0.
_IF_ANY = ("missing", "lost", "vanished", RARE_REGIONS)
_SHIFTED_BY_GROUP = ("dice", "dice_unless_both_empty", "ece", "uncertainty", "disagreement")

Row = Mapping[str, Any]


def disclose(
    tables: CohortTables, provenance: Provenance, reference_checksums: Sequence[int]
) -> tuple[CohortTables, dict[str, Any]]:
    """The tables with what may leave marked, and the content of `results.yaml`."""
    counted = counting_missing(tables.cases)
    tables = replace(tables, summary=marked(tables.summary, counted, provenance.study))
    check = int(fingerprint([], sorted(reference_checksums)), 16) % 2**COHORT_CHECK_BITS
    return tables, _results_document(tables, provenance, check)


def comparison_document(
    tests: pd.DataFrame,
    models: Mapping[str, pd.DataFrame],
    digests: Mapping[str, str],
    study: Study,
    synthetic: bool,
) -> dict[str, Any]:
    """The content of `comparison.yaml`. `digests` are by the models' names, which stay behind."""
    numbers = {name: str(number) for number, name in enumerate(digests, start=1)}
    tests = sent_differences(tests, models, study)
    patients = next(iter(models.values()))["patient"].nunique()
    numbered = tests.assign(
        first=tests["first"].map(numbers),
        second=tests["second"].map(numbers),
        may_leave=tests["may_leave"] & (patients >= study.min_cases),
    )
    section = sections.COMPARISON_SECTIONS["differences"]
    is_rounded = any(metrics.MAP_BITS in cases for cases in models.values())
    is_marked = is_rounded and patients >= study.min_cases
    return sections.head_of(study, synthetic).as_document() | {
        "format_version": sections.COMPARISON_VERSION,
        "compared": list(digests.values()),
        **({"cohort": {sections.EIGHT_BIT_MAPS: True}} if is_marked else {}),
        "differences": tree_of(numbered, section, study.min_cases, task=study.task),
    }


def _results_document(tables: CohortTables, provenance: Provenance, check: int) -> dict[str, Any]:
    """Medians stay behind, since a median is one patient's value."""
    study, inference = provenance.study, provenance.inference
    too_small = tables.patient_count < study.min_cases
    cohort: dict[str, Any] = {"cases": tables.case_count, "patients": tables.patient_count}
    cohort["missing_predictions"] = tables.missing_predictions
    cohort = dict.fromkeys(cohort) if too_small else cohort
    cohort["skipped_cases"] = provenance.skipped_cases
    none_seen = UNKNOWN if tables.is_training_unknown else 0
    cohort["seen_in_training"] = tables.seen_in_training or none_seen
    if provenance.doubtful_cases:
        cohort["doubtful_cases"] = provenance.doubtful_cases
    if tables.partly_annotated:
        cohort["partly_annotated_cases"] = tables.partly_annotated
    if tables.has_8_bit_maps and not too_small:
        cohort[sections.EIGHT_BIT_MAPS] = True
        # These tell of segrely's engine, which writes no such maps. Leaving them out takes more
        # choices from a model than the mark gives it.
        inference = inference and replace(inference, device=None, variant=None)
    if provenance.is_flat and not study.task.is_of_photos:
        cohort["scored_in_2d"] = True
    scored = in_order(tables.cases["predictor"].unique())
    document = sections.head_of(study, provenance.synthetic).as_document() | {
        "format_version": sections.RESULTS_VERSION,
        "inference": inference and _model_settings(inference, scored),
        "choices": dict(SENT_CHOICES),
        "cohort": cohort,
        "cohort_check": None if too_small else check,
    }
    rows, why_empty = dict(_section_rows(tables, study)), _reasons(tables)
    for name, section in RESULT_SECTIONS.items():
        table = rows.get(name, pd.DataFrame())
        table = table.assign(may_leave=False) if too_small else table
        table = _within_size(table, name, study.regions)
        document[name] = tree_of(table, section, study.min_cases, why_empty, task=study.task)
    return document


def _within_size(table: pd.DataFrame, section: str, regions: Sequence[str]) -> pd.DataFrame:
    """Of many regions, all but the first keep their main scores alone."""
    if len(regions) <= _MOST_REGIONS_IN_RESULTS or "region" not in table:
        return table
    is_main = table["metric"].isin(metrics.HEADLINE_METRICS) if section == "scores" else False
    return table[table["region"].isin([ALL_REGIONS, regions[0]]) | is_main]


def _model_settings(inference: Inference, scored: Sequence[str]) -> dict[str, Any]:
    """A model writes these, and could hide voxels in them, so each is one of a few values.

    The seed and the weights' hashes stay behind. Only a short hash of those hashes leaves.
    """

    def passes(predictor: str) -> int | None:
        draws = passes_in(predictor) or (1 if kind_of(predictor) == SINGLE else inference.members)
        given = inference.passes.get(predictor)
        return given if given in (draws, 2 * draws, 4 * draws, 8 * draws) else None

    listed: dict[str, Any] = {"members": inference.members}
    listed["passes"] = {name: passes(name) for name in scored}
    listed |= {n: getattr(inference, n) for n in ("mirroring", "device", "average", "variant")}
    listed |= {"postprocessed": True} if inference.postprocessed else {}
    if (check := weights_check(inference.as_fields(), primary(scored))) is not None:
        listed[WEIGHTS_CHECK] = check
    return listed


def tree_of(
    table: pd.DataFrame,
    section: Section,
    min_cases: int,
    why_empty: Callable[[Row], str] = lambda row: "undefined",
    *,
    task: Task,
) -> dict[str, Any]:
    """Nest a table's rows. One is withheld if it has too few `patients`, or a false `may_leave`."""
    tree: dict[str, Any] = {}
    main = section.fields[0]
    for row in describe.records(coarsening.from_moments(table, section, task)):
        sizes = row["patients"], row.get("patients_with_errors", 0)
        if not row.get("may_leave", True) or any(0 < size < min_cases for size in sizes):
            cell: dict[str, Any] = {"n": None, main: None, "reason": sections.WITHHELD}
        else:
            cell = {"n": int(row["n"])} | {
                field: value
                for field in section.fields
                if (value := _plain(row.get(field), exact=field in _EXACT)) is not None
            }
            if "sd" in section.fields and row["patients"] == row["n"]:
                cell = {key: value for key, value in cell.items() if key not in ("patients", "se")}
            cell = {k: v for k, v in cell.items() if v or k not in _IF_ANY}
            if main not in cell:
                kept = {k: v for k, v in cell.items() if k in ("n", "missing") or "clean_n" in cell}
                cell = kept | {main: None, "reason": why_empty(row)}
        sections.put(tree, tuple(str(row[level]) for level in section.levels), cell)
    return tree


def _plain(value: Any, *, exact: bool) -> Any:
    if isinstance(value, list):
        return [_plain(each, exact=exact) for each in value]
    if pd.isna(value):
        return None
    if isinstance(value, int | np.integer):
        return int(value)
    return float(value if exact else f"{value:.{_DIGITS}g}") + 0.0


def _section_rows(tables: CohortTables, study: Study) -> Iterator[tuple[str, pd.DataFrame]]:
    summary = _hiding_tails(_hiding_totals(tables.summary, study.min_cases))
    summary = _with_missing(summary, tables.cases)
    is_total, subset = summary["region"] == ALL_REGIONS, summary["subset"]
    is_main = summary["metric"].isin(metrics.HEADLINE_METRICS)
    scores = summary[(subset == ALL_CASES) & ~is_total]
    cases = counting_missing(tables.cases)
    yield "scores", _with_histograms(scores, cases)
    yield "scores_all_regions", summary[is_total & is_main]
    yield "scores_reference_present", summary[(subset == describe.REFERENCE_PRESENT) & is_main]
    yield "scores_without_tail", summary[subset == WITHOUT_TAIL]
    # All of them for each group would pass 2 MB.
    is_clean = summary["condition"] == CLEAN.name
    summary = summary[is_clean | summary["metric"].isin(_SHIFTED_BY_GROUP)]
    named = summary["subset"].str.partition(":")
    yield "scores_by_population", summary.assign(population=named[2])[named[0] == POPULATION]
    listed = {subset_name(*level): name for name, level in study.sent_levels.items()}
    yield (
        "scores_by_group",
        summary.assign(group=summary["subset"].map(listed)).dropna(subset="group"),
    )
    if listed and tables.patient_count >= study.min_cases:
        yield "subgroups", sent_contrasts(CaseScores(tables.cases, study), study)
    if not tables.raters.empty and tables.patient_count >= study.min_cases:
        yield "raters", rater_cells(CaseScores(tables.cases, study), tables.cases, study)
    yield "pooled_ece", _with_bins(tables.pooled_ece, tables.calibration)
    yield "mirroring", _hiding_totals(tables.mirroring, study.min_cases)
    yield from _effect_rows(tables, cases, study)
    for name in ("paired", "strength", "error_shares", "failure_correlations"):
        yield name, getattr(tables, name)
    yield from _decision_rows(tables, study.min_cases)


def _effect_rows(
    tables: CohortTables, cases: pd.DataFrame, study: Study
) -> Iterator[tuple[str, pd.DataFrame]]:
    """The verdicts rest on the cells of all regions, so a rare region gives way, and not those."""
    baseline = paired.baseline_table(cases, study.regions, study.min_cases)
    baseline = baseline[baseline["region"].isin([ALL_REGIONS, study.regions[0]])]
    yield "baseline", baseline.assign(may_leave=baseline["is_whole"])
    if tables.change.empty:
        return
    for name, table_of in (("change", paired.change_table), ("rise", paired.rise_table)):
        table = getattr(tables, name)
        if table["patients"].between(1, study.min_cases - 1).any():
            common = table_of(cases, study.regions, study.min_cases)
            common["may_leave"] = (common["n"] > 0) | (common[RARE_REGIONS] == 0)
            regions = table[table["region"] != ALL_REGIONS].assign(may_leave=True, rare_regions=0)
            table = pd.concat([regions, common], ignore_index=True)
        yield name, table
    table, dice = tables.robustness, tables.change[tables.change["metric"] == "dice"]
    rare = set(dice.loc[dice["patients"].between(1, study.min_cases - 1), "region"])
    if rare and ALL_REGIONS not in rare:
        table = paired.robustness_table(
            cases[~cases["region"].isin(rare)], study.conditions, study.task
        )
        table = table.assign(rare_regions=len(rare))
    elif rare:
        table = table.assign(may_leave=False)
    yield "robustness", table


def _decision_rows(tables: CohortTables, min_cases: int) -> Iterator[tuple[str, pd.DataFrame]]:
    def coarsen(table: pd.DataFrame, chosen: pd.Series | bool, *columns: str) -> pd.DataFrame:
        return coarsened(table, chosen & (min_cases > 1), list(columns), SHARE_RESOLUTION)

    if not (table := tables.deferral).empty:
        # The oracle's curve bends at each patient's error rate.
        is_bent = (table["policy"] == ORACLE) & (table["scope"] == EACH_CASE)
        table = coarsen(table, is_bent, "capture", "err")
        is_bound = table["policy"].isin([RANDOM, ORACLE])
        # The further policies under every condition would double the file.
        is_sent = is_bound | (table["policy"] == RAW) | (table["condition"] == CLEAN.name)
        table = table[is_sent & (~is_bound | (table["signal"] == UNCERTAINTY))]
        table = table.assign(signal=table["signal"].mask(is_bound, deferral_statistics.NO_SIGNAL))
        # A step from one budget to the next could be a single patient's component or case.
        is_coarse = table["unit"].isin([deferral_statistics.COMPONENT, deferral_statistics.CASE])
        yield "deferral", _as_curves(table[~is_coarse], RESULT_SECTIONS["deferral"])
        table = table[is_coarse & (table["budget"] == HEADLINE_BUDGET)]
        yield "deferral_headline", table.assign(may_leave=table["patients_deferred"] >= min_cases)
    # Most patients may have all of a stratum captured, or none, and so hide nobody.
    yield "strata", _as_curves(coarsen(tables.strata, True, "capture"), RESULT_SECTIONS["strata"])
    yield "chow", _as_curves(tables.chow, RESULT_SECTIONS["chow"])
    if not (table := tables.sensitivity).empty:
        # Those two follow from other sections, where they may be withheld.
        yield "sensitivity", table[~table["factor"].isin(["unit", "measure"])]
    if not (table := tables.failure_contrasts).empty:
        few = table["effect"].notna() & (table["failures"] < min_cases)
        yield "failure_contrasts", table.assign(patients=table["n"], may_leave=~few)
    if not (table := tables.warning).empty:
        yield "warning", table.assign(patients=table["fewest_patients"])
        # It weighs each patient's Dice by a rank.
        yield "warning_risk", coarsen(table[table["task"] == FAILED], True, "aurc")


def _as_curves(table: pd.DataFrame, section: Section) -> pd.DataFrame:
    """One row for each cell, with a list in the order of the budgets."""
    if table.empty:
        return table
    cells = table.groupby(list(section.levels), sort=False)
    length = len(table) // cells.ngroups
    curves = {name: table[name].to_numpy().reshape(-1, length).tolist() for name in section.lists}
    return table.iloc[::length].assign(**curves)


def _hiding_totals(table: pd.DataFrame, min_cases: int) -> pd.DataFrame:
    """The cell of all regions, less the others, would give the last."""
    if table.empty:
        return table
    is_whole = table.get("subset", ALL_CASES) == ALL_CASES
    is_few = table["patients"].between(1, min_cases - 1) & is_whole
    keys = [table[name] for name in ("predictor", "condition", "metric")]
    hidden = is_few.groupby(keys).transform("any") & (table["region"] == ALL_REGIONS)
    return table.assign(may_leave=table.get("may_leave", True) & ~hidden)


def _hiding_tails(summary: pd.DataFrame) -> pd.DataFrame:
    """HD95 less its capped form would give the values over the cap, which may be a few."""
    hidden = (summary["subset"] == WITHOUT_TAIL) & ~summary["may_leave"]
    has_few = hidden.groupby([summary[key] for key in CELL_KEYS]).transform("any")
    chosen = has_few & (summary["metric"] == "hd95_capped")
    # Rounded up, so that the interval can only widen.
    sd = np.ceil(summary["sd"] / (MM_RESOLUTION / 2)) * (MM_RESOLUTION / 2)
    se = sd / np.sqrt(summary["patients"])
    spreads = {"sd": summary["sd"].mask(chosen, sd), "se": summary["se"].mask(chosen, se)}
    return coarsened(summary, chosen, ["mean"], MM_RESOLUTION).assign(**spreads)


def _with_missing(summary: pd.DataFrame, cases: pd.DataFrame) -> pd.DataFrame:
    """How many of each Dice's values are those of missing predictions."""
    missing = cases.loc[is_missing(cases), list(CELL_KEYS)]
    counts = pd.concat([missing, missing.assign(region=ALL_REGIONS)]).value_counts().to_dict()
    places = summary[[*CELL_KEYS, "metric"]].itertuples(index=False, name=None)
    return summary.assign(missing=[counts.get(p[:3], 0) * (p[3] == "dice") for p in places])


def _with_histograms(scores: pd.DataFrame, cases: pd.DataFrame) -> pd.DataFrame:
    rows_of = cases.groupby(list(CELL_KEYS)).indices

    def histogram(*keys: str) -> list[int] | None:
        *cell, metric = keys
        if metric not in metrics.HISTOGRAM_EDGES:
            return None
        values = cases[metric].to_numpy(float)[rows_of[tuple(cell)]]
        bins = np.searchsorted(metrics.HISTOGRAM_EDGES[metric][1:-1], values[~np.isnan(values)])
        return list(map(int, np.bincount(bins, minlength=metrics.HISTOGRAM_BINS)))

    keys = scores[[*CELL_KEYS, "metric"]].itertuples(index=False)
    return scores.assign(histogram=[histogram(*each) for each in keys])


def _with_bins(pooled: pd.DataFrame, calibration: pd.DataFrame) -> pd.DataFrame:
    cells = list(pooled[list(CELL_KEYS)].itertuples(index=False, name=None))
    totals = {cell: [[0] * (BINS - FIRST_BIN) for _ in BIN_ROWS] for cell in cells}
    for row in calibration.to_dict("records"):
        voxels, index = row["voxels"], round(row["bin_low"] * BINS) - FIRST_BIN
        values = voxels, row["confidence"] * voxels, round(row["accuracy"] * voxels)
        for total, value in zip(totals[tuple(row[k] for k in CELL_KEYS)], values, strict=True):
            total[index] = value
    return pooled.assign(**{n: [totals[c][i] for c in cells] for i, n in enumerate(BIN_ROWS)})


def _reasons(tables: CohortTables) -> Callable[[Row], str]:
    has = {
        (predictor, metric): tables.has(predictor, metric)
        for predictor in tables.cases["predictor"].unique()
        for metric in ("relevant_voxels", "disagreement", "qu_score")
    }

    def why_empty(row: Row) -> str:
        predictor = row.get("predictor", SINGLE)
        metric = row.get("metric", "ece" if "ece" in row else "dice").removesuffix("_above_chance")
        if metric in (*metrics.MASK_METRICS, *metrics.DERIVED_METRICS, *SENT_RATER_METRICS):
            return "undefined"
        if not has[predictor, "relevant_voxels"]:
            return "no_probabilities"
        if metric in metrics.QU_METRICS and not has[predictor, "qu_score"]:
            return "no_brain_mask"
        lacks_map = "disagreement" in metric and not has[predictor, "disagreement"]
        return "no_disagreement_map" if lacks_map else "undefined"

    return why_empty
