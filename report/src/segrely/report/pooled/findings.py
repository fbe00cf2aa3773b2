"""What a federation's report says beside the verdicts: its accuracy, and the next steps."""

import math
from statistics import fmean

from segrely.core.errors import listed
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.statistics.verdicts import SILENT_FAILURE, YES
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.findings import SITES_NAMED
from segrely.report.pooled.view import ModelView
from segrely.report.questions import DICE, Answer, accuracy_answer
from segrely.report.view import rows_where
from segrely.report.wording import counted, number, percent, predictor_name
from segrely.schemas.calibration import ALPHA
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results import ALL_SITES
from segrely.schemas.splits import known_count
from segrely.schemas.study import HEADLINE_BUDGET


def accuracy(view: ModelView) -> Answer:
    if not view.has_scores:
        return Answer("Not known", ["Every site withheld its scores."])
    dice = (view.cell("scores", view.headline, CLEAN.name, r, "dice")["mean"] for r in view.regions)
    sentences = [
        f"By region, it is {' / '.join(number(v, 2) for v in dice)} ({' / '.join(view.regions)}"
        f"{f', the first of {len(view.task.regions)}' * (view.regions != view.task.regions)})."
    ]
    sites = rows_where(view.by_site, condition=CLEAN.name, region=ALL_REGIONS, metric="dice")
    if len(sites) and len(means := sites.set_index("site")["mean"].dropna()) > 1:
        sentences.append(
            f"The sites range from {means.min():.2f} at {means.idxmin()} to {means.max():.2f}."
        )
    if math.isnan(DICE.values(view, view.headline, CLEAN.name, ALL_REGIONS)[0]):
        cells = (
            view.cell("scores", view.headline, CLEAN.name, r, "dice") for r in view.task.regions
        )
        sent = [cell["mean"] for cell in cells if cell["n"] > 0]
        meaning = (
            f"That is the {predictor_name(view.headline)}'s mean of "
            f"{counted(len(sent), 'region')} on clean scans, where 1 is perfect. Each site "
            "withheld its figure for all regions, since too few patients have one of them."
        )
        return Answer(f"Dice {number(fmean(sent), 2)}", [meaning, *sentences])
    return accuracy_answer(view, *sentences, is_pooled=True)


def unconfirmed_sites(view: ModelView) -> list[str]:
    """Those whose own report has a silent failure that the correction for the sites removes."""
    own = rows_where(view.judgement.verdicts, question=SILENT_FAILURE, answer=YES)["site"]
    return [s for s in dict.fromkeys(own) if s not in (ALL_SITES, *view.findings.silent_sites)]


def next_steps(view: ModelView, *, is_calibrated: bool) -> Answer:
    """The most pressing first."""
    steps, cohorts, fewest = {}, view.cohorts, fewest_for(ALPHA)
    if lacking := [site for site, own in cohorts.items() if own["missing_predictions"]]:
        steps["Find the missing masks"] = (
            f"Have {listed(lacking, SITES_NAMED)} run the model again."
        )
    if absent := listed(view.absent_from, SITES_NAMED):
        steps["Get the missing results"] = f"Have {absent} run the model, and send its result."
    if silent := view.findings.silent_sites or view.findings.unjudged_sites:
        steps["Look at the failures"] = (
            f"Ask {listed(silent, SITES_NAMED)} to open the viewer beside their report."
        )
    steps |= {} if lacking or absent else view.findings.advice()
    small = [site for site, own in cohorts.items() if (own["patients"] or 0) < fewest]
    able = [
        s
        for s, own in cohorts.items()
        if s not in small + lacking
        and not (known_count(own["seen_in_training"]) or own.get("partly_annotated_cases"))
    ]
    if is_calibrated:
        steps["Calibrate"] = "Give the shared calibration to sites without labels."
    elif able:
        who = "each site" if len(able) == len(cohorts) else listed(able, SITES_NAMED)
        steps["Calibrate"] = f"Have {who} run segrely calibrate on their own results."
    if small:
        least = max(fewest, view.study.min_cases)
        steps["Label more patients"] = (
            f"Ask {listed(small, SITES_NAMED)} to label at least {least} patients in all."
        )
    if not view.corruptions:
        steps["Add corruptions"] = "Add corruptions to the study, to learn where the model breaks."
    steps["Write"] = "Take the tables and the methods for a paper from tables/."
    return Answer(next(iter(steps)), list(steps.values()))


def review(view: ModelView) -> str:
    cells = (
        view.cell("scores", view.headline, CLEAN.name, r, "capture") for r in view.task.regions
    )
    if not (sent := [cell["mean"] for cell in cells if cell["n"] > 0]):
        return ""
    return (
        f"On clean scans, reviewing the least certain {percent(HEADLINE_BUDGET)} of voxels around "
        f"a region would show {percent(fmean(sent))} of the {predictor_name(view.headline)}'s "
        f"errors, as the mean of {counted(len(sent), 'region')}."
    )
