"""A federation's `report.html`, with the words of its own cards and the files beside it."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from segrely.core.errors import listed
from segrely.core.runtime.processes import CAN_FORK
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.workers import MOST_DEFAULT_WORKERS, run_in_processes
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.pooling.federation import Federation
from segrely.metrics.statistics import verdicts as rule
from segrely.metrics.summaries.describe import ALL_REGIONS
from segrely.report.common import findings, guarantees, limits, sizes, subgroups
from segrely.report.common import tables as shared
from segrely.report.common.drawing import figure_files
from segrely.report.common.findings import SITES_NAMED
from segrely.report.common.methods import methods_paragraphs
from segrely.report.common.raters import RatersPart
from segrely.report.common.rendering import REPORT_FILE, Finding, rendered_for
from segrely.report.common.view import PooledView, rows_where
from segrely.report.common.wording import as_a_model, counted, number, percent
from segrely.report.paper import paper_files
from segrely.report.pooled import tables
from segrely.report.pooled.figures import POOLED_FIGURES, draw_figure
from segrely.schemas.cohort.training import UNKNOWN, known_count
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import ALPHA, Calibration
from segrely.schemas.results.sections import ALL_SITES, head_of
from segrely.schemas.study import HEADLINE_BUDGET, Study

MOST_MODELS_DRAWN = 3


def render_pooled(
    pooled: Mapping[str, Any],
    federation: Federation,
    study: Study,
    show: Sequence[str],
    calibrations: Mapping[str, tuple[str, Calibration]] | None = None,
) -> dict[str, bytes]:
    """The content of each file of a federation's report, by its path.

    `show` are the models to draw, or else the best. `calibrations` are by model, with their files.
    """
    ranked = pooled["ranking"].get("models", [])
    names = list(dict.fromkeys([*(row["model"] for row in ranked), *pooled["models"]]))
    views = [PooledView(name, federation, study) for name in names]
    drawn = show or names[:MOST_MODELS_DRAWN]
    files: dict[str, bytes] = {}
    figures: dict[str, Any] = {}
    about = head_of(study, pooled["synthetic"]).as_document()
    chosen = [(view, str(n)) for n, view in enumerate(views, start=1) if view.name in drawn]
    jobs = [(view, number, name, about) for view, number in chosen for name in POOLED_FIGURES]
    # matplotlib is not safe on threads.
    workers = min(usable_cpus(), MOST_DEFAULT_WORKERS) if CAN_FORK else 1
    for own, shown in run_in_processes(_drawn, jobs, workers, None):
        files, figures = files | own, figures | shown
    plans = [sizes.plan_of(view, view.verdicts) for view in views]
    plans.append(sizes.plan_of_pairs(sizes.pooled_tests(pooled["comparisons"]), names))
    files |= sizes.files_of(plans)
    page = rendered_for(
        study.task,
        [name for view in views for name in _names_in(view)],
        "pooled.html",
        pooled=pooled,
        study=study,
        views=views,
        drawn=drawn,
        scored_sites=max(map(_scored_sites, views), default=0),
        figures=figures,
        tables=tables,
        findings=findings,
        limits=limits,
        subgroups=subgroups,
        plans=plans,
        raters={view.name: RatersPart(view) for view in views},
        accuracy=accuracy,
        next_steps=next_steps,
        review=_review,
        unconfirmed_sites=_unconfirmed_sites,
        shared=shared,
        picker=shared.choices_of(views) if views else {},
        calibrations=calibrations or {},
        guarantees=guarantees,
        rule=rule,
        ranking=shared.ranking_table(ranked, "sites", study.task),
    )
    return {REPORT_FILE: page, **files, **_for_a_paper(views, federation.by_site, pooled)}


def _names_in(view: PooledView) -> list[str]:
    return [view.name, *view.cohorts, *view.absent_from, *subgroups.names_in(view)]


def _for_a_paper(
    views: Sequence[PooledView], by_site: pd.DataFrame, pooled: Mapping[str, Any]
) -> dict[str, bytes]:
    if not views:
        return {}
    sending = by_site.dropna(subset="mean")["site"].nunique() if len(by_site) else 0
    sites = counted(sending, "site")
    cohorts = [view.pooled["cohort"] for view in views]
    cases = counted(max(cohort["cases"] for cohort in cohorts), "case")
    counts = {name for cohort in cohorts for name in cohort}
    # Settings are told only where all ran with the same.
    settings = [each for view in views for each in view.pooled["inference"]]
    methods = methods_paragraphs(
        views,
        f"{counted(len(views), 'model')} on {'up to ' * (len(views) > 1)}{cases} at {sites}",
        settings[0] if len(settings) == 1 else None,
        flaws={name: max(known_count(c.get(name)) for c in cohorts) for name in counts},
        is_training_unknown=any(UNKNOWN in cohort.values() for cohort in cohorts),
        synthetic=pooled["synthetic"],
    )
    return paper_files(views, methods, by_site, [view.verdicts for view in views])


def _drawn(
    job: tuple[PooledView, str, str, dict[str, Any]],
) -> tuple[dict[str, bytes], dict[str, dict[str, Any]]]:
    view, number, name, about = job
    return figure_files(
        draw_figure(view, number, name), about | {"model": view.name}, view.task, _names_in(view)
    )


def accuracy(view: PooledView, subject: str = "it") -> Finding:
    """The card of how good the masks of `subject` are on clean scans, over all sites."""
    question = f"How accurate is {subject}?"
    if not view.has(view.primary, "dice"):
        return Finding(question, "Not known", "Every site withheld its scores.")
    dice = (view.score(region, "dice")["mean"] for region in view.regions)
    sentences = [
        f"By region, it is {' / '.join(number(v, 2) for v in dice)} ({' / '.join(view.regions)}"
        f"{f', the first of {len(view.task.regions)}' * (view.regions != view.task.regions)})."
    ]
    sites = rows_where(view.by_site, condition=CLEAN.name, region=ALL_REGIONS, metric="dice")
    if len(sites) and len(means := sites.set_index("site")["mean"].dropna()) > 1:
        sentences.append(
            f"The sites range from {means.min():.2f} at {means.idxmin()} to {means.max():.2f}."
        )
    if not math.isnan(view.score(ALL_REGIONS, "dice")["mean"]):
        return findings.accuracy(view, question, sentences)
    sent = _sent_means(view, "dice")
    meaning = (
        f"That is the {as_a_model(view.primary)}'s mean of "
        f"{counted(len(sent), 'region')} on clean scans, where 1 is perfect. Each site "
        "withheld its figure for all regions, since too few patients have one of them."
    )
    return Finding(question, f"Dice {number(fmean(sent), 2)}", " ".join([meaning, *sentences]))


def next_steps(view: PooledView, shared_calibration: Calibration | None = None) -> Finding:
    """The card of what the federation's owner should do next."""
    steps, cohorts, fewest = {}, view.cohorts, fewest_for(ALPHA)
    if lacking := [site for site, own in cohorts.items() if own["missing_predictions"]]:
        steps["Find the missing masks"] = (
            f"Have {listed(lacking, SITES_NAMED)} run the model again."
        )
    if absent := listed(view.absent_from, SITES_NAMED):
        steps["Get the missing results"] = f"Have {absent} run the model, and send its result."
    if silent := view.verdicts.silent_sites or view.verdicts.unjudged_sites:
        steps["Look at the failures"] = (
            f"Ask {listed(silent, SITES_NAMED)} to open the viewer beside their report."
        )
    steps |= {} if lacking or absent else findings.advice(view.verdicts)
    small = [site for site, own in cohorts.items() if (own["patients"] or 0) < fewest]
    able = [
        s
        for s, own in cohorts.items()
        if s not in small + lacking
        and not (known_count(own["seen_in_training"]) or own.get("partly_annotated_cases"))
    ]
    if able:
        who = "each site" if len(able) == len(cohorts) else listed(able, SITES_NAMED)
        steps["Calibrate"] = f"Have {who} run segrely calibrate on their own results."
        ample = guarantees.AMPLE_PATIENTS
        if few := listed([s for s in able if (cohorts[s]["patients"] or 0) < ample], SITES_NAMED):
            steps["Calibrate"] += f" With under {ample} patients, as at {few}, expect wide ranges."
    if shared_calibration and guarantees.serves_new_sites(shared_calibration):
        steps["Share the calibration"] = (
            "Offer the shared calibration to hospitals like these that have no labels. It holds "
            "on average over such hospitals, and not at each."
        )
    elif shared_calibration:
        steps["Pool more sites"] = (
            "Do not give the shared calibration to other hospitals: it promises them nothing. "
            + guarantees.way_to_new_sites(shared_calibration)
        )
    if small:
        least = max(fewest, view.study.min_cases)
        steps["Label more patients"] = (
            f"Ask {listed(small, SITES_NAMED)} to label at least {least} patients in all."
        )
    if not view.corruptions:
        steps["Add corruptions"] = "Add corruptions to the study, to learn where the model breaks."
    if view.has(view.primary, "dice") or not steps:
        steps["Write"] = "Take the tables and the methods for a paper from tables/."
    return findings.to_do(steps)


def _scored_sites(view: PooledView) -> int:
    """How many sites sent a Dice of the model on clean scans."""
    rows = rows_where(view.by_site, condition=CLEAN.name, metric="dice")
    return 0 if rows.empty else int(rows.dropna(subset="mean")["site"].nunique())


def _unconfirmed_sites(view: PooledView) -> list[str]:
    """The sites whose own silent failure the correction for the number of sites removes."""
    rows = view.verdicts.judgement.verdicts
    own = rows_where(rows, question=rule.SILENT_FAILURE, answer=rule.YES)["site"]
    return [s for s in dict.fromkeys(own) if s not in (ALL_SITES, *view.verdicts.silent_sites)]


def _review(view: PooledView) -> str:
    if not (sent := _sent_means(view, "capture")):
        return ""
    return (
        f"On clean scans, reviewing the least certain {percent(HEADLINE_BUDGET)} of voxels around "
        f"a region would show {percent(fmean(sent))} of the {as_a_model(view.primary)}'s "
        f"errors, as the mean of {counted(len(sent), 'region')}."
    )


def _sent_means(view: PooledView, metric: str) -> list[float]:
    """The mean score on clean scans of each region for which any site sent one."""
    cells = (view.score(region, metric) for region in view.task.regions)
    return [cell["mean"] for cell in cells if cell["n"] > 0]
