"""What a site's report says beside the verdicts: its accuracy, and the next steps."""

import math
from collections import defaultdict

from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.shift import ALL_KINDS
from segrely.report.findings import Findings
from segrely.report.questions import Answer
from segrely.report.tables import effect_cell, loss_as_change
from segrely.report.view import Row, View, rows_where
from segrely.report.wording import UNDEFINED, counted, number, predictor_name, region_name
from segrely.schemas.calibration import ALPHA
from segrely.schemas.conditions import CLEAN


def baseline(view: View) -> str:
    """How good the masks are before anything is corrupted."""
    sentences = []
    for predictor in view.predictors:
        scores = ", ".join(
            f"{'no Dice' if math.isnan(mean) else number(mean, 2)} for "
            f"{region_name(region, view.task)}"
            for region in view.regions
            for mean in [view.summary(predictor, CLEAN.name, region, "dice")["mean"]]
        )
        sentences.append(f"The {predictor_name(predictor)} scored {scores}.")
    if view.regions != view.task.regions:
        sentences.append(
            f"Of the {len(view.task.regions)} regions, these have the lowest Dice, and only they "
            "are shown in detail."
        )
    return " ".join(sentences)


def robustness(view: View) -> str:
    """The one figure that sums up the loss across kinds and severities."""
    rows = rows_where(view.tables.robustness, kind=ALL_KINDS).set_index("predictor")
    changes = " and ".join(
        f"{_with_interval(loss_as_change(dict(rows.loc[name])))} for the {predictor_name(name)}"
        for name in view.predictors
    )
    return (
        "Over all regions and all corruptions, with the milder levels weighing more, the change "
        f"in Dice is {changes}."
    )


def draws(view: View) -> list[str]:
    """For each corruption with several draws, how far they differ."""
    changes = defaultdict(list)
    for condition in view.provenance.study.conditions[1:]:
        change = view.change(view.headline, condition.name, ALL_REGIONS, "dice")
        changes[condition.first_draw.name].append(change["mean"])
    return [
        f"Over {len(own)} draws of {name}, the {predictor_name(view.headline)}'s change in Dice "
        "over all regions runs from "
        f"{number(min(own), 3, signed=True)} to {number(max(own), 3, signed=True)}."
        for name, own in changes.items()
        if len(own) > 1
    ]


def _with_interval(row: Row) -> str:
    value, *more = filter(None, effect_cell(row, "mean", 3))
    return "not known" if value == UNDEFINED else value + f" ({'; '.join(more)})" * bool(more)


def obstacle_to_calibrating(view: View) -> str:
    """Empty if `calibrate` would take these results."""
    patients, fewest = view.tables.patient_count, fewest_for(ALPHA)
    if view.tables.seen_in_training:
        return "Repeat the study on cases that the model was not trained on."
    if view.tables.partly_annotated:
        return "Repeat the study on wholly annotated cases: only those can bound a whole mask."
    if patients < fewest:
        return f"Label {counted(fewest - patients, 'more patient')}: guarantees need {fewest}."
    return ""


def next_steps(view: View, found: Findings) -> Answer:
    """The most pressing first."""
    cohort, about, steps = view.tables, view.provenance, {}
    if cohort.missing_predictions:
        steps["Find the missing masks"] = "Run the model again, so that every case has a mask."
    if about.skipped_cases or about.doubtful_cases:
        steps["Check the files"] = "Mend the cases that segrely check warns of."
    steps |= {} if cohort.missing_predictions else found.advice()
    if obstacle := obstacle_to_calibrating(view):
        lacking = "Label whole cases" if cohort.partly_annotated else "Label more patients"
        steps["Test on new cases" if cohort.seen_in_training else lacking] = obstacle
    elif not cohort.missing_predictions:
        steps["Calibrate"] = "Run segrely calibrate, for ranges that hold for new patients."
    if cohort.patient_count < (least := about.study.min_cases):
        steps["Add patients"] = f"Reach {least} patients, or else every figure to send is withheld."
    if not view.corruptions:
        steps["Add corruptions"] = "Add corruptions, to learn where the model breaks."
    return Answer(next(iter(steps)), list(steps.values()))
