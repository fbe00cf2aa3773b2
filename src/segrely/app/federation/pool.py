"""The `pool` command: many sites' results in one report, and a calibration from their curves."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from segrely.app.federation import checks
from segrely.app.federation.exports import PARTIAL, Records
from segrely.app.federation.submissions import Received, read_submissions, with_model_names
from segrely.app.origins import mark
from segrely.app.pipeline.publish import write_frame
from segrely.core import VERSION
from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import read_text, write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.resources import without_cycle_search
from segrely.core.runtime.resuming import ALIAS, Origin
from segrely.core.task.descriptions import task_field
from segrely.metrics.pooling.federation import pool_results
from segrely.metrics.pooling.raters import of_all_models
from segrely.metrics.pooling.reading import SiteFile
from segrely.metrics.recalibration import fitting
from segrely.metrics.summaries.subgroups import SUBGROUPS_FILE
from segrely.report.common.guarantees import log_statements, with_statements
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.common.wording import counted
from segrely.report.paper import TABLES_FOLDER
from segrely.report.pooled.page import render_pooled
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.records import UNCHECKED_SITES, WEIGHTS_CHECK, names_weights
from segrely.schemas.results import calibration, sections
from segrely.schemas.results.calibration import ALPHA, CALIBRATION_FILE, Calibration
from segrely.schemas.results.medperf import read_associations
from segrely.schemas.results.raters import RATERS_FILE
from segrely.schemas.results.sections import POOLED_FILE, RESULT_SECTIONS, SIZES_FILE, VERDICTS_FILE
from segrely.schemas.results.submission import TABLES
from segrely.schemas.study import Study

_SITES_FILE = "sites.csv"
_ENTRIES = (
    POOLED_FILE,
    REPORT_FILE,
    _SITES_FILE,
    sections.LIMITS_FILE,
    VERDICTS_FILE,
    SIZES_FILE,
    SUBGROUPS_FILE,
    RATERS_FILE,
    "figures",
    TABLES_FOLDER,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolOptions:
    """How results are pooled, as `pool` describes. The models in `show` get figures."""

    show: Sequence[str] = ()
    alpha: float = ALPHA
    guarantee: str | None = None
    allow_unmatched: bool = False
    allow_training_cases: bool = False
    same_order: bool = False

    def __post_init__(self) -> None:
        calibration.require_risk(self.alpha)
        if self.guarantee_kind not in (None, calibration.MIXTURE, calibration.NEW_SITE):
            cause = f"{self.guarantee!r} is unknown."
            raise InputError("--guarantee", cause, "Give new-site or mixture.")

    @property
    def guarantee_kind(self) -> str | None:
        """The guarantee, as a calibration's file spells it."""
        return self.guarantee and self.guarantee.lower().replace("-", "_")


@without_cycle_search()
def pool_files(
    files: Sequence[Path],
    out: Path,
    options: PoolOptions,
    *,
    manifest: Path | None,
    associations: Sequence[Path] = (),
    all_approved: bool = False,
    allow_partial: bool = False,
) -> Path:
    """Pool the files into `out`, and return the report's path."""
    lists = {str(path): read_text(path) for path in associations}
    approved = read_associations(lists, all_approved=all_approved)
    found = read_submissions(files, manifest, Records(approved, allow_partial=allow_partial))
    if (lists or all_approved) and not any(each.is_medperf_record for each in found.submissions):
        cause = "no file holds MedPerf's records, to which alone it applies."
        option = "--associations" if associations else "--all-approved"
        raise InputError(option, cause, "Give the JSON of `medperf result view`.")
    return pool_received(found, out, options)


def pool_received(received: Received, out: Path, options: PoolOptions) -> Path:
    """Check that the results belong together, pool them into `out`, and give the report's path."""
    submissions, left_out = received.submissions, received.left_out
    show, alpha, guarantee = options.show, options.alpha, options.guarantee_kind
    study = checks.require_one_study(submissions)
    if (guarantee or alpha != ALPHA) and not study.calibration_curves:
        cause = "the study did not ask for curves, so there is no calibration to fit."
        fix = "Leave the option out, or run a study with `calibration_curves: true`."
        raise InputError("--guarantee" if guarantee else "--alpha", cause, fix)
    results = [each for each in submissions if not each.is_comparison]
    checks.require_distinct(results)
    if not options.allow_training_cases:
        checks.require_held_out(results)
    of_models = checks.require_one_model_each(results, allow_unmatched=options.allow_unmatched)
    comparisons = [with_model_names(each, results) for each in submissions if each.is_comparison]
    checks.require_distinct(comparisons)
    if comparisons[1:] and not (results or options.same_order):
        raise InputError(
            comparisons[1].source,
            f"nothing shows that it lists its models in the order of {comparisons[0].source}.",
            "Give the submission of each model at each site too. If all sites gave `compare` the "
            "same models in the same order, give --same-order.",
        )
    folder = OutputFolder(out, ".written.json", _origin(submissions), POOLED_FILE)
    folder.check(_ENTRIES)
    # One whose cells are all withheld cannot be matched, and adds nothing.
    compared = {c.site: c.sections["differences"] for c in comparisons if c.digest or not results}
    log.info(
        "Pooling %s and %s",
        counted(len(results), "result"),
        counted(len(comparisons), "comparison"),
    )
    failed = [(row["site"], row["model"]) for row in left_out if row["reason"] == PARTIAL]
    pooled = pool_results(results, compared, study, failed=failed)
    fitted, of_calibrations = _calibrations(results, study, alpha, guarantee)
    of_files = checks.cautions(results, received, pooled.document["ranking"])
    document: dict[str, Any] = {
        **sections.head_of(study, submissions[0].head.synthetic).as_document(),
        "format_version": sections.RESULTS_VERSION,
        "left_out": left_out,
        "cautions": [*of_models, *of_files, *of_calibrations],
        "submissions": _what_submissions_lack(results),
        **pooled.document,
    }
    for caution in document["cautions"]:
        log.warning("%s", caution)
    if unknown := [name for name in show if name not in document["models"]]:
        cause = f"there is no model {unknown[0]!r}."
        raise InputError("--show", cause, f"Give one of {', '.join(document['models'])}.")
    log.info("Drawing the report")
    pages = render_pooled(document, pooled, study, show, fitted)
    calibrations = {
        name: calibration.calibration_text(own).encode() for name, own in fitted.values()
    }
    text = sections.results_text(document, "pooled")
    with locked(out):
        folder.claim([*_ENTRIES, *calibrations])
        for name, content in (pages | calibrations).items():
            write_atomically(out / name, content)
        if not (table := pooled.by_site).empty:
            write_frame(out / _SITES_FILE, table[["model", *table.columns.drop("model")]])
        if verdicts := [each.verdicts for each in pooled.judgements.values()]:
            write_frame(out / VERDICTS_FILE, pd.concat(verdicts))
        if limits := [j.limits.table for j in pooled.judgements.values() if j.limits.ladders]:
            write_frame(out / sections.LIMITS_FILE, pd.concat(limits))
        if study.listed_factors and pooled.subgroups:
            levels = pd.concat(pooled.subgroups, names=["model"]).reset_index("model")
            write_frame(out / SUBGROUPS_FILE, levels)
        write_frame(out / RATERS_FILE, of_all_models(pooled.raters))
        write_atomically(out / POOLED_FILE, text)
    for model, (name, own) in fitted.items():
        log.info("%s is the calibration of %s.", name, model)
        log_statements(own)
    return out / REPORT_FILE


def _origin(submissions: Sequence[SiteFile]) -> Origin:
    """Each file stands for a case. A site that evaluates again is known by its cohort's check."""
    files, models = {}, set()
    for each in submissions:
        name = f"{'the comparison' if each.is_comparison else each.model} at {each.site}"
        marks = {"scores": each.digest, "masks' scores": each.mask_digest}
        if cohort := each.cohort_check:
            marks["cohort"] = mark(cohort, each.model)
        files[name] = {f"{ALIAS}: {kind}": value[:16] for kind, value in marks.items() if value}
        if (check := (each.inference or {}).get(WEIGHTS_CHECK)) is not None:
            models.add(mark(check))
    return Origin(files, sorted(models))


def _what_submissions_lack(results: Sequence[SiteFile]) -> dict[str, list[str]]:
    """The sites that sent one, and the sections of which it holds nothing, or a part."""
    sites = list(dict.fromkeys(each.site for each in results if each.sections["scores"].is_partial))
    is_cut = {table.section_name: bool(table.only) for table in TABLES.values()}
    found = {
        "sites": sites,
        "sections_lacking": [name for name in RESULT_SECTIONS if name not in is_cut],
        "sections_in_part": [name for name in RESULT_SECTIONS if is_cut.get(name)],
    }
    return found if sites else {}


def _calibrations(
    results: Sequence[SiteFile], study: Study, alpha: float, guarantee: str | None
) -> tuple[dict[str, tuple[str, Calibration]], list[str]]:
    """By model, the name of its calibration's file and the content; and cautions."""
    found, cautions = {}, []
    models = dict.fromkeys(each.model for each in results if study.calibration_curves)
    for number, model in enumerate(models, start=1):
        own = [each for each in results if each.model == model]
        sent = [each for each in own if any(each.curves.values()) and not each.has_training_cases]
        if lacking := [each.site for each in own if each not in sent]:
            cautions.append(
                f"No calibration of {model} uses {listed(lacking)}, whose patients are too few, "
                "lack masks or were seen in training."
            )
        kinds = {(each.predictor, each.curve_unit, each.inference is None) for each in sent}
        is_mixed = len({each.has_8_bit_maps for each in sent}) > 1
        if len(kinds) > 1 or is_mixed or any(checks.mismatches(sent)):
            cautions.append(f"{model} gets no calibration, as its sites did not run it alike.")
        elif sent:
            name = CALIBRATION_FILE if len(models) == 1 else f"calibration-{number}.yaml"
            found[model] = name, _fitted(sent, study, alpha, guarantee)
    return found, cautions


def _fitted(
    sent: Sequence[SiteFile], study: Study, alpha: float, guarantee: str | None
) -> Calibration:
    first, patients = sent[0], sum(each.cohort["patients"] for each in sent)
    guarantee = guarantee or fitting.default_guarantee(len(sent), patients, alpha)
    regions = {}
    for region in study.regions:
        # Before version 3, a curve of volumes counts patients without the region too.
        curves = [
            fitting.without_absent_patients(each.curves[region])
            if each.format_version < 3
            else each.curves[region]
            for each in sent
        ]
        regions[region] = fitting.pool_region(curves, first.curve_unit, alpha, guarantee)
    inference = dict(first.inference) if first.inference else None
    # It keeps the check of the weights, if any site sent one.
    named = [each.inference for each in sent if each.inference and names_weights(each.inference)]
    if 0 < len(named) < len(sent):
        inference = {**named[0], UNCHECKED_SITES: len(sent) - len(named)}
    found = Calibration(
        about=(),
        segrely_version=VERSION,
        guarantee=guarantee,
        alpha=alpha,
        patients=patients,
        sites=len(sent),
        synthetic=first.head.synthetic,
        conditions=(CLEAN.name,),
        task=task_field(study.task),
        predictor=first.predictor,
        inference=inference,
        unit=first.curve_unit,
        regions=regions,
        good_dice=study.failed_below,
        signals={},
        volumes_where_present=True,
        eight_bit_maps=first.has_8_bit_maps,
    )
    return with_statements(found)
