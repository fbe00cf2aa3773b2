"""A site's `report.html`, with the words of its own cards and the files beside it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import pandas as pd

from segrely.metrics.case.worst_cases import CaseSnapshot, largest_falls, lowest_on_clean
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.disclosure.results_document import CHOICES
from segrely.metrics.pooling.judging import Judgement
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.summaries.cohort import CohortTables
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.metrics.summaries.paired import ALL_KINDS
from segrely.report.common import findings, guarantees, limits, sizes, subgroups
from segrely.report.common import tables as shared
from segrely.report.common.drawing import Plot, data_uri, figure_files, file_names, saved
from segrely.report.common.limits_figure import limits_figure
from segrely.report.common.methods import methods_paragraphs
from segrely.report.common.raters import RatersPart, copies_in
from segrely.report.common.rendering import REPORT_FILE, Finding, rendered_for
from segrely.report.common.ties import ties_in_words
from segrely.report.common.view import CHANGE, Row, SiteView, Verdicts, rows_where
from segrely.report.common.wording import (
    UNDEFINED,
    as_a_model,
    counted,
    loss_cell,
    number,
    predictor_name,
    region_name,
)
from segrely.report.paper import PAPER_FILES, paper_files
from segrely.report.site import decisions, tables
from segrely.report.site.calibration import STRESS_FIGURE, lowest_coverage, stress_plot
from segrely.report.site.disclosure import PRIVACY_FILE, privacy_page
from segrely.report.site.figures import SITE_FIGURES, draw_figures
from segrely.report.viewer.page import VIEWER_FILE, ViewerCases, viewer_page
from segrely.report.viewer.slices import draw_slice, label_colours
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import ALPHA
from segrely.schemas.results.sections import (
    EIGHT_BIT_MAPS,
    LIMITS_FILE,
    SIZES_FILE,
    THIS_SITE,
    Provenance,
)

_LIMITS_FIGURE = "limits-breaking-points"
# Every file that `render_report` can return.
REPORT_FILES = (
    *(REPORT_FILE, PRIVACY_FILE, VIEWER_FILE, SIZES_FILE, *PAPER_FILES),
    *file_names([*SITE_FIGURES, STRESS_FIGURE, _LIMITS_FIGURE]),
)


def render_report(
    cohort: CohortTables,
    provenance: Provenance,
    judgement: Judgement,
    snapshots: Sequence[CaseSnapshot],
    submission: str,
    trials: pd.DataFrame | None = None,
    viewer_cases: tuple[ViewerCases, ViewerCases] = ((), ()),
) -> dict[str, bytes]:
    """The content of each file of a site's report, by its path within `local/`.

    `submission` is the text to send, and `trials` the stress test of the guarantees.
    `viewer_cases` are the worst cases, and the confident failures and falls.
    """
    view, about = SiteView(cohort, provenance), provenance.as_record().as_document()
    verdicts = Verdicts(judgement, THIS_SITE, view.study.min_cases, view)
    stressed = [] if trials is None or trials.empty else [stress_plot(trials, ALPHA)]
    climbed = [Plot(_LIMITS_FIGURE, LIMITS_FILE, *own)] if (own := limits_figure(verdicts)) else []
    files, shown = figure_files(
        chain(draw_figures(view), stressed, climbed),
        {**about, "choices": CHOICES},
        view.task,
        subgroups.names_in(view),
    )

    def gallery(chosen: list[CaseSnapshot]) -> list[tuple[CaseSnapshot, str]]:
        drawn = ((each, draw_slice(each.picture, view.task)) for each in chosen)
        return [(each, data_uri(saved(figure, "jpeg", dpi=130), "jpeg")) for each, figure in drawn]

    lists = {
        "The worst cases": [{**case, "opens": CLEAN.name} for case in viewer_cases[0]],
        "Confident failures and falls" if view.signals else "The largest falls": viewer_cases[1],
    }
    files[VIEWER_FILE] = viewer_page(lists, view.task, synthetic=provenance.synthetic)
    files |= paper_files([view], _methods(view, about["inference"]), verdicts=[verdicts])
    plans = [sizes.plan_of(view, verdicts)]
    files |= sizes.files_of(plans)
    page = rendered_for(
        view.task,
        {str(name) for key in ("case", "group") for name in cohort.cases[key].unique()}
        | {*subgroups.names_in(view)},
        REPORT_FILE,
        view=view,
        about=about,
        choices=CHOICES,
        verdicts=verdicts,
        rule=rule,
        findings=findings,
        limits=limits,
        subgroups=subgroups,
        plans=plans,
        raters={"": RatersPart(view, copies_in(cohort.cases))},
        accuracy=accuracy(view),
        robustness=view.corruptions and robustness(view),
        draws=_draws(view),
        ties=ties_in_words(cohort.cases),
        next_steps=_next_steps(view, verdicts),
        obstacle=_obstacle_to_calibrating(view),
        guarantees=guarantees,
        promises=guarantees.promises(ALPHA).values(),
        stress=stressed and lowest_coverage(stressed[0].data, ALPHA),
        shared=shared,
        tables=tables,
        decisions=decisions,
        figures=shown,
        picker=shared.choices_of([view]),
        lowest=gallery(lowest_on_clean(snapshots)),
        falls=gallery(largest_falls(snapshots)),
        tissue_colours=dict(zip(view.task.labels.values(), label_colours(view.task), strict=True)),
    )
    return {REPORT_FILE: page, PRIVACY_FILE: privacy_page(view, submission), **files}


def _methods(view: SiteView, inference: Row | None) -> list[str]:
    cohort = view.tables
    return methods_paragraphs(
        [view],
        f"{counted(cohort.case_count, 'case')} of {counted(cohort.patient_count, 'patient')}",
        inference,
        flaws={
            "missing_predictions": cohort.missing_predictions,
            "skipped_cases": view.provenance.skipped_cases,
            "seen_in_training": cohort.seen_in_training,
            "partly_annotated_cases": cohort.partly_annotated,
            EIGHT_BIT_MAPS: cohort.has_8_bit_maps,
        },
        is_training_unknown=cohort.is_training_unknown,
        synthetic=view.provenance.synthetic,
    )


def accuracy(view: SiteView) -> Finding:
    """The card of how good the masks are before anything is corrupted."""
    sentences = []
    for predictor in view.predictors:
        scores = ", ".join(
            f"{'no Dice' if math.isnan(mean) else number(mean, 2)} for "
            f"{region_name(region, view.task)}"
            for region in view.regions
            for mean in [view.score(region, "dice", predictor)["mean"]]
        )
        sentences.append(f"The {predictor_name(predictor)} scored {scores}.")
    if view.regions != view.task.regions:
        sentences.append(
            f"Of the {len(view.task.regions)} regions, these have the lowest Dice, and only they "
            "are shown in detail."
        )
    return findings.accuracy(view, "How accurate is it?", sentences)


def robustness(view: SiteView) -> str:
    """The sentence that sums up the loss of Dice across kinds and severities."""
    rows = rows_where(view.tables.robustness, kind=ALL_KINDS).set_index("predictor")
    changes = " and ".join(
        f"{_loss_in_words(dict(rows.loc[name]))} for the {predictor_name(name)}"
        for name in view.predictors
    )
    return (
        "Over all regions and all corruptions, with the milder levels weighing more, the change "
        f"in Dice is {changes}."
    )


def _loss_in_words(loss: Row) -> str:
    value, *more = filter(None, loss_cell(loss))
    return "not known" if value == UNDEFINED else value + f" ({'; '.join(more)})" * bool(more)


def _draws(view: SiteView) -> list[str]:
    """For each corruption with several draws, how far they differ."""
    changes = defaultdict(list)
    for condition in view.study.conditions[1:]:
        change = view.look_up(CHANGE, view.primary, condition.name, ALL_REGIONS, "dice")
        changes[condition.first_draw.name].append(change["mean"])
    return [
        f"Over {len(own)} draws of {name}, the {as_a_model(view.primary)}'s change in Dice "
        "over all regions runs from "
        f"{number(min(own), 3, signed=True)} to {number(max(own), 3, signed=True)}."
        for name, own in changes.items()
        if len(own) > 1
    ]


def _obstacle_to_calibrating(view: SiteView) -> str:
    """Why `calibrate` would refuse these results, as advice. Empty if it would take them."""
    patients, fewest = view.tables.patient_count, fewest_for(ALPHA)
    if view.tables.seen_in_training:
        return "Repeat the study on cases that the model was not trained on."
    if view.tables.partly_annotated:
        return "Repeat the study on wholly annotated cases: only those can bound a whole mask."
    if patients < fewest:
        return f"Label {counted(fewest - patients, 'more patient')}: guarantees need {fewest}."
    return ""


def _next_steps(view: SiteView, verdicts: Verdicts) -> Finding:
    cohort, about, steps = view.tables, view.provenance, {}
    if cohort.missing_predictions:
        steps["Find the missing masks"] = "Run the model again, so that every case has a mask."
    if about.skipped_cases or about.doubtful_cases:
        steps["Check the files"] = "Mend the cases that segrely check warns of."
    steps |= {} if cohort.missing_predictions else findings.advice(verdicts)
    if obstacle := _obstacle_to_calibrating(view):
        lacking = "Label whole cases" if cohort.partly_annotated else "Label more patients"
        steps["Test on new cases" if cohort.seen_in_training else lacking] = obstacle
    elif not cohort.missing_predictions:
        steps["Calibrate"] = "Run segrely calibrate, for ranges that hold for new patients."
    if cohort.patient_count < (least := about.study.min_cases):
        steps["Add patients"] = f"Reach {least} patients, or else every figure to send is withheld."
    if not view.corruptions:
        steps["Add corruptions"] = "Add corruptions, to learn where the model breaks."
    return findings.to_do(steps)
