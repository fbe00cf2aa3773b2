"""Words and tables for what review buys, which cases fail, and the warning without labels."""

import math

import pandas as pd

from segrely.metrics.decisions.deferral_statistics import (
    CASE,
    COMPONENT,
    EACH_CASE,
    ORACLE,
    PATCH,
    RANDOM,
    RAW,
    RELEVANT,
    SITE,
    VOXEL,
)
from segrely.metrics.decisions.failures import FEATURES, FEWEST_FAILURES, FEWEST_PATIENTS
from segrely.metrics.decisions.strata import SETTINGS
from segrely.metrics.decisions.warning import ALL_CONDITIONS, CORRUPTED, FAILED
from segrely.metrics.summaries.describe import WITHOUT_TAIL
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.view import SiteView, rows_where
from segrely.report.common.wording import (
    METRIC_STYLES,
    SIGNIFICANCE,
    UNDEFINED,
    WARNING_NAMES,
    as_a_model,
    counted,
    estimator_name,
    interval,
    number,
    p_value,
    percent,
    places_of,
    predictor_name,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.study import HEADLINE_BUDGET

_UNITS = {
    (VOXEL, EACH_CASE): "Voxels, in each case",
    (VOXEL, SITE): "Voxels, one threshold",
    (PATCH, EACH_CASE): "8³ patches, in each case",
    (COMPONENT, SITE): "Components",
    (CASE, SITE): "Whole cases",
}
_STRATA = {
    "boundary": "Within 2 voxels of the reference's surface",
    "thin": "In thin parts of the reference",
    "rest": "Elsewhere",
    "raters_differ": "Where another rater differs",
}


def _at_main_budget(view: SiteView, **chosen: object) -> pd.DataFrame:
    defaults = {"condition": CLEAN.name, "domain": RELEVANT, "budget": HEADLINE_BUDGET}
    return rows_where(view.tables.deferral, **(defaults | chosen))


def review_in_words(view: SiteView) -> str:
    """What a reader would find by reviewing the least certain voxels, patches or cases."""
    rows = _at_main_budget(view, predictor=view.primary, signal="uncertainty")
    if rows.empty:
        return "The predictions have no errors on clean scans, so review has nothing to capture."
    capture = rows.groupby(["unit", "scope", "policy"])["capture"].mean()
    voxels, whole = capture[VOXEL, EACH_CASE], capture[CASE, SITE]
    near = _at_main_budget(view, predictor=view.primary, signal="uncertainty", domain="prediction")
    near = rows_where(near, unit=VOXEL, scope=EACH_CASE, policy=RAW)["capture"].mean()
    budget = percent(HEADLINE_BUDGET)
    patches = capture[PATCH, EACH_CASE, RAW]
    return (
        f"On clean scans, if a reader checked the {budget} of voxels in and around each region "
        f"that the {predictor_name(view.primary)} is least sure of, they would see "
        f"{percent(voxels[RAW])} of its errors. Random voxels would show "
        f"{percent(voxels[RANDOM])}, and a perfect choice {percent(voxels[ORACLE])}. The same work "
        f"in whole patches shows {percent(patches)}, and the {budget} least certain cases hold "
        f"{percent(whole[RAW])}. A clinic has no reference, and can look only around the predicted "
        f"region: there the same share of voxels shows {percent(near)} of all errors."
    )


def policy_table(view: SiteView, domain: str, condition: str = CLEAN.name) -> Table:
    """The errors that each estimator and policy of review captures, for each unit of review."""
    rows = _at_main_budget(view, domain=domain, condition=condition)
    keys = ["predictor", "signal", "policy", "unit", "scope"]
    means = rows.groupby(keys)[["capture", "err"]].mean().to_dict("index")
    table: list[list[Cell]] = []
    for predictor in sorted(view.all_predictors, key=lambda name: name == view.primary):
        found = {key[1:3] for key in means if key[0] == predictor}
        bounds = [("uncertainty", policy) for policy in (RANDOM, ORACLE)]
        chosen = sorted(
            (key for key in found if key[1] not in (RANDOM, ORACLE)),
            key=lambda key: (key[0] != "uncertainty", key[0], key[1] != RAW, key[1]),
        )
        for signal, policy in chosen + bounds * (predictor == view.primary and bool(chosen)):
            name = estimator_name(predictor, signal) + ("" if policy == RAW else f", {policy}")
            if policy in (RANDOM, ORACLE):
                name = f"{policy.capitalize()}, for the {predictor_name(predictor)}"
            values = [means.get((predictor, signal, policy, *unit)) for unit in _UNITS]
            cells = [
                [percent(v["capture"]), f"ERR {percent(v['err'])}"] if v else [] for v in values
            ]
            table.append([[name.replace("confidence_", "confidence-")], *cells])
    where = "the reference and the prediction" if domain == RELEVANT else "the prediction alone"
    title = f"Errors captured by reviewing {percent(HEADLINE_BUDGET)} in and around {where}"
    return Table(f"{title}: {condition}, mean of the regions", ["", *_UNITS.values()], table)


def capture_by_condition(view: SiteView) -> Table:
    """The errors that review of single voxels captures, by condition and estimator."""
    chosen = {"domain": RELEVANT, "budget": HEADLINE_BUDGET, "policy": RAW}
    rows = rows_where(view.tables.deferral, **chosen, unit=VOXEL, scope=EACH_CASE)
    means = rows.groupby(["condition", "predictor", "signal"])["capture"].mean()
    table = [
        [[condition], *([percent(means.get((condition, *s), math.nan))] for s in view.signals)]
        for condition in view.conditions
    ]
    header = ["", *(estimator_name(*signal) for signal in view.signals)]
    title = f"Errors captured by {percent(HEADLINE_BUDGET)} of voxels: mean of the regions"
    return Table(title, header, table)


def strata_table(view: SiteView) -> Table:
    """Where in the reference the errors lie, and how many of them review captures."""
    chosen = {"condition": CLEAN.name, "predictor": view.primary}
    shares = rows_where(view.tables.error_shares, **chosen).set_index(["stratum", "region"])
    captures = rows_where(
        view.tables.strata, **chosen, budget=HEADLINE_BUDGET, signal="uncertainty"
    )
    capture = captures.set_index(["stratum", "region"])["capture"]

    def cell(*place: str) -> Cell:
        share, captured = (
            percent(each.get(place, math.nan)) for each in (shares["share"], capture)
        )
        return [share, f"captured: {captured}"]

    rows = [
        [[label], *(cell(name, region) for region in view.regions)]
        for name, label in _STRATA.items()
        if name in shares.index.get_level_values("stratum")
    ]
    title = (
        f"Where the {as_a_model(view.primary)}'s errors lie on clean scans, and how many a "
        f"review of {percent(HEADLINE_BUDGET)} captures"
    )
    return Table(title, ["", *view.regions], rows)


def chow_table(view: SiteView) -> Table:
    """What Chow's rule defers and captures, at each cost of a review and of a miss."""
    rows = rows_where(
        view.tables.chow, condition=CLEAN.name, predictor=view.primary, domain=RELEVANT
    )
    means = rows.groupby(["miss_cost", "review_cost"])[["deferred", "capture", "err"]].mean()
    table = [
        [[f"Review costs {review}, a missed voxel {miss}"], *([percent(v)] for v in values)]
        for (miss, review), values in means.iterrows()
    ]
    title = (
        "Chow's rule: review where an error is expected to cost more. A false voxel costs 1. "
        f"{predictor_name(view.primary, capital=True)}, clean, mean of the regions"
    )
    return Table(title, ["", "Voxels deferred", "Errors captured", "ERR"], table)


def sensitivity_table(view: SiteView) -> Table:
    """The best estimator in each region, as one choice of the protocol changes."""
    winners = rows_where(view.tables.sensitivity, condition=CLEAN.name, winner=True)
    cells = {
        key: [
            estimator_name(*rows.iloc[0][["predictor", "signal"]]),
            f"tied with {len(rows) - 1} more" * (len(rows) > 1),
            "changed" if rows["changed"].any() else "",
        ]
        for key, rows in winners.groupby(["factor", "setting", "region"])
    }
    rows = [
        [
            [f"{factor}: {setting}".replace("_", " ").replace("auroc", "AUROC").capitalize()],
            *(cells.get((factor, setting, region), [UNDEFINED]) for region in view.regions),
        ]
        for factor, settings in SETTINGS.items()
        for setting in settings
        if any(key[:2] == (factor, setting) for key in cells)
    ]
    return Table(
        "The best estimator on clean scans, as one choice changes", ["", *view.regions], rows
    )


def sensitivity_in_words(view: SiteView) -> str:
    """How often another choice of the protocol changes the best estimator."""
    table = view.tables.sensitivity
    settings = table.drop_duplicates(["condition", "region", "factor", "setting"])
    firsts = settings["factor"].map({factor: names[0] for factor, names in SETTINGS.items()})
    varied = settings[settings["setting"] != firsts]
    by_auroc = rows_where(varied, factor="measure")
    others = rows_where(varied[varied["factor"] != "measure"], condition=CLEAN.name)
    return (
        f"AUROC and the errors captured at {percent(HEADLINE_BUDGET)} pick different estimators in "
        f"{by_auroc['changed'].sum()} of {len(by_auroc)} combinations of region and condition. On "
        f"clean scans, another choice of the protocol changes the winner in "
        f"{others['changed'].sum()} of {len(others)} trials. A winner may lead by very little."
    )


def tail_table(view: SiteView, predictor: str) -> Table:
    """A predictor's large errors on clean scans: far outlines, and false or missed lesions."""

    def means(metric: str, subset: str = "all") -> list[float]:
        return [
            view.summary(predictor, CLEAN.name, r, metric, subset)["mean"] for r in view.regions
        ]

    def totals(metric: str) -> list[int]:
        """Over the cases that have the count, which a partly annotated one has not."""
        cells = (view.score(r, metric, predictor) for r in view.regions)
        return [round(cell["mean"] * cell["n"]) if cell["n"] else 0 for cell in cells]

    title = f"{predictor_name(predictor, capital=True)} on clean scans: large errors"
    places = places_of("hd95", view.task)
    rows: list[list[Cell]] = [
        [["Cases with HD95 over 50 mm"], *([percent(v)] for v in means("hd95_over_50"))],
        [
            ["Mean HD95 without them, mm"],
            *([number(v, places)] for v in means("hd95", WITHOUT_TAIL)),
        ],
        [[METRIC_STYLES["fp"][0]], *([number(v, 2)] for v in means("fp"))],
        [[METRIC_STYLES["fn"][0]], *([number(v, 2)] for v in means("fn"))],
        [
            ["Cases with several lesions and a miss"],
            *([percent(v)] for v in means("multifocal_miss")),
        ],
    ]
    if not view.has(predictor, "tp"):
        return Table(title, ["", *view.regions], rows[:2])
    low, high = (f"{view.task.units.sized(ml):,g}" for ml in (0.1, 1))
    spans = {"small": f"under {low}", "medium": f"of {low} to {high}", "large": f"from {high}"}
    for size, span in spans.items():
        pairs = zip(totals(f"tp_{size}"), totals(f"fn_{size}"), strict=True)
        cells = [[f"{tp} of {tp + fn}"] for tp, fn in pairs]
        rows.append([[f"Lesions {span} mL that were found"], *cells])
    return Table(title, ["", *view.regions], rows)


def associations_in_words(view: SiteView) -> str:
    """The features of the reference that Dice is clearly associated with."""
    rows = rows_where(view.tables.failure_correlations, predictor=view.primary)
    if rows["n"].max() < FEWEST_PATIENTS:
        return (
            f"There are too few patients to say which kinds of case fail: it takes "
            f"{FEWEST_PATIENTS}, and {rows['n'].max()} can be used here."
        )
    clear = [
        f"{'higher' if row['rho'] > 0 else 'lower'} with {FEATURES[row['feature']][1]}"
        for row in rows[rows["p_adjusted"] < SIGNIFICANCE].to_dict("records")
    ]
    dice = f"the {as_a_model(view.primary)}'s mean Dice on clean scans"
    if not clear:
        return f"No feature of the reference is clearly associated with {dice}."
    return (
        f"With the reference's size held fixed for the other features, {dice} is "
        f"{', and '.join(clear)}."
    )


def association_table(view: SiteView) -> Table:
    """Each feature's correlation with Dice, and how the worst cases differ in it."""
    correlations = rows_where(view.tables.failure_correlations, predictor=view.primary)
    contrasts = rows_where(view.tables.failure_contrasts, predictor=view.primary)
    by_feature = {row["feature"]: row for row in correlations.dropna().to_dict("records")}
    rows: list[list[Cell]] = []
    for feature, found in contrasts.groupby("feature", sort=False) if by_feature else ():
        rho: Cell = [""]
        if row := by_feature.get(feature):
            rho = [number(row["rho"], 2, signed=True), interval(row, "rho", 2, signed=True)]
            rho = [*rho, f"adjusted p {p_value(row['p_adjusted'])}"]
        effects = [
            [f"under {FEWEST_FAILURES} failures"]
            if math.isnan(each["effect"])
            else [
                number(each["effect"], 2, signed=True),
                f"adjusted p {p_value(each['p_adjusted'])}",
            ]
            for each in found.to_dict("records")
        ]
        rows.append([[FEATURES[feature][0]], rho, *effects])
    header = ["", "Partial ρ with Dice", *(f"Worst {p}% against the rest" for p in (5, 10, 20))]
    title = (
        f"Features of the reference against the {as_a_model(view.primary)}'s mean Dice on "
        "clean scans: rank correlation, and rank-biserial effect"
    )
    return Table(title, header, rows)


def warning_in_words(view: SiteView) -> str:
    """How well a signal that needs no reference picks out failed and corrupted samples."""
    condition = ALL_CONDITIONS if view.corruptions else CLEAN.name
    rows = rows_where(view.tables.warning, predictor=view.primary, condition=condition)
    failed, limit = rows_where(rows, task=FAILED), view.study.failed_below
    if failed.empty:
        return "These predictions give no signal for a whole case."
    first = failed.iloc[0]
    text = (
        f"Of the {as_a_model(view.primary)}'s {counted(first['n'], 'sample')} with maps"
        f"{', under all conditions' * bool(view.corruptions)}, {first['positives']} had a mean "
        f"Dice under {limit}. "
    )
    if first["fewest_patients"] < FEWEST_FAILURES:
        text += (
            f"Fewer than {FEWEST_FAILURES} patients are on one side of that line, too few to say "
            "whether a signal tells them apart."
        )
    else:
        best = failed.loc[failed["auroc"].idxmax()]
        text += (
            f"The best signal ({WARNING_NAMES[best['signal']]}) ranks a failed sample above "
            f"a good one {percent(best['auroc'])} of the time, where 50% is guessing."
        )
    shifted = rows_where(rows, task=CORRUPTED)
    if not shifted.empty and shifted["fewest_patients"].min() >= FEWEST_FAILURES:
        share = percent(shifted["auroc"].max())
        text += f" A corrupted sample ranks above a clean one at best {share} of the time."
    return text


def warning_table(view: SiteView) -> Table:
    """The AUROC of each signal for failed and for corrupted samples, by condition."""
    rows = rows_where(view.tables.warning, predictor=view.primary)
    found = {(r["condition"], r["task"], r["signal"]): r for r in rows.to_dict("records")}
    signals = list(rows["signal"].unique())

    def cell(condition: str, task: str, signal: str) -> Cell:
        row = found.get((condition, task, signal))
        if row is None:
            return [""]
        value = number(row["auroc"], 2) if row["fewest_patients"] >= FEWEST_FAILURES else "too few"
        risk = f"AURC {number(row['aurc'], 3)}, by chance {number(row['aurc_random'], 3)}"
        return [value, risk] if task == FAILED else [value]

    table = [
        [[condition], *(cell(condition, task, s) for task in (FAILED, CORRUPTED) for s in signals)]
        for condition in (ALL_CONDITIONS, *view.conditions)
        if any(key[0] == condition for key in found)
    ]
    header = [
        f"{task.capitalize()}: {WARNING_NAMES[s]}" for task in (FAILED, CORRUPTED) for s in signals
    ]
    whose = predictor_name(view.primary, capital=True)
    title = f"{whose}: AUROC of failed against good, and of corrupted against clean"
    return Table(title, ["", *header], table)
