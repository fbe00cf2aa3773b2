"""Assembling a federation's `report.html`, and the figures and tables beside it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd

from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.workers import MOST_DEFAULT_WORKERS, forked_pool
from segrely.metrics.pooling.federation import Federation
from segrely.metrics.statistics import verdicts
from segrely.report import bound_widths, guarantees, questions
from segrely.report.comparison import ranking_table
from segrely.report.drawing import figure_files
from segrely.report.methods import methods_paragraphs
from segrely.report.paper import paper_files
from segrely.report.pooled import findings, tables
from segrely.report.pooled.figures import FIGURES, draw_figure
from segrely.report.pooled.view import ModelView
from segrely.report.rendering import REPORT_FILE, rendered
from segrely.report.wording import counted
from segrely.schemas.calibration import Calibration
from segrely.schemas.results import head_of
from segrely.schemas.splits import UNKNOWN, known_count
from segrely.schemas.study import Study

MOST_MODELS_DRAWN = 3


def render_pooled(
    pooled: Mapping[str, Any],
    federation: Federation,
    study: Study,
    show: Sequence[str],
    calibrations: Mapping[str, tuple[str, Calibration]] | None = None,
) -> dict[str, bytes]:
    """The content of each file, by its path. `show` are the models to draw, or else the best.

    `calibrations` are by model, each with the name of its file.
    """
    ranked = pooled["ranking"].get("models", [])
    names = list(dict.fromkeys([*(row["model"] for row in ranked), *pooled["models"]]))
    views = [ModelView(name, federation, study) for name in names]
    drawn = show or names[:MOST_MODELS_DRAWN]
    files: dict[str, bytes] = {}
    figures: dict[str, Any] = {}
    about = head_of(study, pooled["synthetic"]).as_document()
    chosen = [(view, str(n)) for n, view in enumerate(views, start=1) if view.name in drawn]
    jobs = [(view, number, name, about) for view, number in chosen for name in FIGURES]
    with forked_pool(min(len(jobs), usable_cpus(), MOST_DEFAULT_WORKERS)) or ThreadPoolExecutor(
        1
    ) as pool:
        for own, shown in pool.map(_drawn, jobs):
            files, figures = files | own, figures | shown
    page = rendered(
        "pooled.html",
        pooled=pooled,
        study=study,
        views=views,
        drawn=drawn,
        figures=figures,
        tables=tables,
        findings=findings,
        questions=questions,
        picker=questions.choices_of(views) if views else {},
        calibrations=calibrations or {},
        guarantees=guarantees,
        bound_widths=bound_widths,
        verdicts=verdicts,
        ranking=ranking_table(ranked, "sites", study.regions),
    )
    return {REPORT_FILE: page, **files, **_for_a_paper(views, federation.by_site, pooled)}


def _for_a_paper(
    views: Sequence[ModelView], by_site: pd.DataFrame, pooled: Mapping[str, Any]
) -> dict[str, bytes]:
    if not views:
        return {}
    first, sending = (
        views[0],
        by_site.dropna(subset="mean")["site"].nunique() if len(by_site) else 0,
    )
    sites = counted(sending, "site")
    cases = counted(max(view.pooled["cohort"]["cases"] for view in views), "case")
    # Settings are told only where all ran with the same.
    settings = [each for view in views for each in view.pooled["inference"]]
    methods = methods_paragraphs(
        first.study,
        f"{counted(len(views), 'model')} on {'up to ' * (len(views) > 1)}{cases} at {sites}",
        settings[0] if len(settings) == 1 else None,
        flaws={
            name: max(known_count(view.pooled["cohort"].get(name)) for view in views)
            for name in first.pooled["cohort"]
        },
        is_training_unknown=any(UNKNOWN in view.pooled["cohort"].values() for view in views),
        has_maps=any(view.signals for view in views),
        is_pooled=True,
        has_models=len(views) > 1,
        synthetic=pooled["synthetic"],
    )
    return paper_files(views, methods, first.study.convention, by_site)


def _drawn(
    job: tuple[ModelView, str, str, dict[str, Any]],
) -> tuple[dict[str, bytes], dict[str, dict[str, Any]]]:
    view, number, name, about = job
    return figure_files(draw_figure(view, number, name), about | {"model": view.name})
