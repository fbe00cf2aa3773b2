"""Assembling a site's `report.html` and the pages, figures and tables beside it."""

from collections.abc import Sequence
from itertools import chain

import pandas as pd

from segrely.metrics.case.snapshots import CaseSnapshot, largest_falls, lowest_on_clean
from segrely.metrics.pooling.judging import Judgement
from segrely.metrics.release.outgoing import CHOICES
from segrely.metrics.statistics import verdicts
from segrely.metrics.summaries.cohort import CohortTables
from segrely.report import decision_figures, figures, guarantees, questions, tables
from segrely.report.drawing import data_uri, figure_files, file_names, saved
from segrely.report.findings import Findings
from segrely.report.methods import methods_paragraphs
from segrely.report.paper import PAPER_FILES, paper_files
from segrely.report.rendering import REPORT_FILE, rendered
from segrely.report.site import decisions, estimators, findings, groups, stress
from segrely.report.site.privacy import PRIVACY_FILE, privacy_page
from segrely.report.view import View
from segrely.report.viewer.interactive import VIEWER_FILE, Films, viewer_page
from segrely.report.viewer.overlays import draw_slice, label_colours
from segrely.report.wording import counted
from segrely.schemas.calibration import ALPHA
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results import THIS_SITE, Provenance

# Every file that `render_report` can return.
REPORT_FILES = (
    *(REPORT_FILE, PRIVACY_FILE, VIEWER_FILE, *PAPER_FILES),
    *file_names([*figures.FIGURE_NAMES, *decision_figures.FIGURE_NAMES, stress.FIGURE_NAME]),
)


def render_report(
    cohort: CohortTables,
    provenance: Provenance,
    judgement: Judgement,
    snapshots: Sequence[CaseSnapshot],
    submission: str,
    trials: pd.DataFrame | None = None,
    films: tuple[Films, Films] = ((), ()),
) -> dict[str, bytes]:
    """The content of each file, by its path within `local/`.

    `submission` is the text to send, and `trials` the stress test of the guarantees. `films` are
    the viewer's two lists.
    """
    view, about = View(cohort, provenance), provenance.as_record().as_document()
    plots = (plot for part in (figures, decision_figures) for plot in part.draw_figures(view))
    stressed = [] if trials is None or trials.empty else [stress.stress_plot(trials, ALPHA)]
    files, shown = figure_files(chain(plots, stressed), {**about, "choices": CHOICES})

    def gallery(chosen: list[CaseSnapshot]) -> list[tuple[CaseSnapshot, str]]:
        return [
            (e, data_uri(saved(draw_slice(e.picture, view.task), "jpeg", dpi=130), "jpeg"))
            for e in chosen
        ]

    viewer = viewer_page(
        {
            "The worst cases": [{**film, "opens": CLEAN.name} for film in films[0]],
            "Confident failures and falls" if view.signals else "The largest falls": films[1],
        },
        view.task,
        synthetic=provenance.synthetic,
    )
    methods = methods_paragraphs(
        provenance.study,
        f"{counted(cohort.case_count, 'case')} of {counted(cohort.patient_count, 'patient')}",
        about["inference"],
        flaws={
            "missing_predictions": cohort.missing_predictions,
            "skipped_cases": provenance.skipped_cases,
            "seen_in_training": cohort.seen_in_training,
            "partly_annotated_cases": cohort.partly_annotated,
        },
        is_training_unknown=cohort.is_training_unknown,
        has_maps=bool(view.signals),
        is_pooled=False,
        synthetic=provenance.synthetic,
    )
    files |= {VIEWER_FILE: viewer, **paper_files([view], methods, provenance.study.convention)}
    page = rendered(
        REPORT_FILE,
        view=view,
        about=about,
        choices=CHOICES,
        decisions=decisions,
        estimators=estimators,
        findings=findings,
        found=Findings(judgement, THIS_SITE, provenance.study.min_cases, view),
        groups=groups,
        guarantees=guarantees,
        promises=guarantees.promises(ALPHA).values(),
        stress=stressed and stress.finding(stressed[0].data, ALPHA),
        tables=tables,
        verdicts=verdicts,
        figures=shown,
        questions=questions,
        picker=questions.choices_of([view]),
        lowest=gallery(lowest_on_clean(snapshots)),
        falls=gallery(largest_falls(snapshots)),
        tissue_colours=dict(zip(view.task.labels.values(), label_colours(view.task), strict=True)),
    )
    return {REPORT_FILE: page, PRIVACY_FILE: privacy_page(view, submission), **files}
