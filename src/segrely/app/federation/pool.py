"""The `pool` command."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from segrely.app.federation.calibrations import guarantee_option, shared_calibrations
from segrely.app.federation.local_results import origin_of_submissions
from segrely.app.federation.submissions import (
    PARTIAL,
    SiteFile,
    read_submissions,
    require_one_model_each,
    with_model_names,
)
from segrely.app.pipeline.publish import write_frame
from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.resources import without_cycle_search
from segrely.core.task.descriptions import in_words
from segrely.metrics.pooling.federation import pool_results
from segrely.metrics.pooling.stacks import SiteResult
from segrely.report.common.guarantees import log_statements
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.paper import TABLES_FOLDER
from segrely.report.pooled.page import render_pooled
from segrely.schemas.results.calibration import ALPHA, calibration_text, require_risk
from segrely.schemas.results.medperf import Associations, read_associations
from segrely.schemas.results.sections import (
    POOLED_FILE,
    RESULT_SECTIONS,
    RESULTS_VERSION,
    STRENGTHS,
    VERDICTS_FILE,
    head_of,
    results_text,
)
from segrely.schemas.results.submission import TABLES
from segrely.schemas.study import Study, study_from_document

# MERGED cautions:
# What the reader of pooled results must be told about the files behind them.

# Between real cases of one data set, a strength varies by up to this factor.
_UNLIKE_STRENGTH = 3


def cautions(
    results: Sequence[SiteFile],
    associations: Associations,
    left_out: Sequence[Mapping[str, str]],
    ranking: Mapping[str, Any],
) -> Iterator[str]:
    for reason in dict.fromkeys(row["reason"] for row in left_out):
        names = [f"{r['model']} at {r['site']}" for r in left_out if r["reason"] == reason]
        yield f"Left out, as {reason}: {listed(names)}."
    if associations.all_approved and not {"dataset", "model"} <= associations.statuses.keys():
        yield "MedPerf's approvals were not checked: --all-approved says that all results count."
    if failed := [f"{r.model} at {r.site}" for r in results if r.model_failed]:
        yield f"MedPerf marks these results as partial, since the model failed: {listed(failed)}."
    if lacking := [f"{r.model} at {r.site}" for r in results if r.lacks_masks]:
        yield f"Missing masks count as failures, and lower the scores of {listed(lacking)}."
    if seen := [f"{r.model} at {r.site}" for r in results if r.has_training_cases]:
        yield f"Training cases raise the scores of {listed(seen)}."
    if unlike := ranking.get("different_cases"):
        yield (
            f"The ranking leaves out {listed(unlike)}, where the models were scored on different "
            "cases. Each model's own figures include them."
        )
    for model, sites in ranking.get("incomplete", {}).items():
        yield (
            f"{model} has no scores from {listed(sites)}. It may have failed there, so it is "
            "unranked, and gets no favourable answer. Get that result, or pool without that site."
        )
    if sites := dict.fromkeys(r.site for r in results if r.about["cohort"].get("doubtful_cases")):
        yield (
            f"The check of the files warned of some cases at {listed(list(sites))}, so low scores "
            "there may be no fault of a model."
        )
    if sites := _sites_of(r for r in results if r.about["cohort"].get("partly_annotated_cases")):
        yield (
            f"Some references at {sites} are only partly annotated. Their ignored voxels count in "
            "no score or volume, and those cases have no distances or lesions."
        )
    yield from _unlike_strengths(results)
    yield from _earlier_formats(results)


def _earlier_formats(results: Sequence[SiteFile]) -> Iterator[str]:
    old = [each for each in results if each.about["format_version"] < RESULTS_VERSION]
    if sites := _sites_of(each for each in old if each.about["cohort"]["missing_predictions"]):
        yield (
            f"The results of {sites} lack masks, and are of an earlier format, in which that "
            "distorts changes, rises and scores of uncertainty. So they get no verdicts. Ask "
            "them to evaluate again."
        )
    if sites := _sites_of(each for each in old if each.is_partial and each.sections["rise"].places):
        yield (
            f"The submissions of {sites} are of an earlier format, without the signals near the "
            "prediction. So whether the model noticed cannot be told there. Ask them to evaluate "
            "again."
        )


def _sites_of(results: Iterable[SiteFile]) -> str:
    return listed(list(dict.fromkeys(each.site for each in results)))


def _unlike_strengths(results: Sequence[SiteFile]) -> Iterator[str]:
    by_condition: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        cells = result.sections["strength"]
        for (condition, measure), mean in zip(cells.places, cells.values["mean"], strict=True):
            if measure == STRENGTHS[0] and mean >= 0:
                by_condition[condition][result.site] = mean
    for condition, means in by_condition.items():
        weakest, strongest = (pick(means, key=means.__getitem__) for pick in (min, max))
        if means[strongest] > _UNLIKE_STRENGTH * means[weakest]:
            yield (
                f"{condition} changed the scans by {means[weakest]:.2g} SD at {weakest}, and by "
                f"{means[strongest]:.2g} SD at {strongest}, so its effects there do not compare."
            )


def what_submissions_lack(results: Sequence[SiteFile]) -> dict[str, list[str]]:
    """The sites that sent one, and the sections of which it holds nothing, or a part."""
    sites = list(dict.fromkeys(each.site for each in results if each.is_partial))
    is_cut = {table.section_name: bool(table.only) for table in TABLES.values()}
    found = {
        "sites": sites,
        "sections_lacking": [name for name in RESULT_SECTIONS if name not in is_cut],
        "sections_in_part": [name for name in RESULT_SECTIONS if is_cut.get(name)],
    }
    return found if sites else {}


SITES_FILE = "sites.csv"
_ENTRIES = (POOLED_FILE, REPORT_FILE, SITES_FILE, VERDICTS_FILE, "figures", TABLES_FOLDER)

log = logging.getLogger(__name__)


@without_cycle_search()
def pool_files(
    files: Sequence[Path],
    out: Path,
    *,
    manifest: Path | None,
    show: Sequence[str] = (),
    associations: Sequence[Path] = (),
    alpha: float = ALPHA,
    guarantee: str | None = None,
    all_approved: bool = False,
    allow_partial: bool = False,
    allow_unmatched: bool = False,
    allow_training_cases: bool = False,
    same_order: bool = False,
) -> Path:
    """Returns the path of the report. `show` are the models that get figures."""
    require_risk(alpha)
    guarantee = guarantee_option(guarantee)
    approved = read_associations(associations, all_approved=all_approved)
    submissions, left_out = read_submissions(files, manifest, approved, allow_partial=allow_partial)
    if (associations or all_approved) and not any(each.is_medperf_record for each in submissions):
        cause = "no file holds MedPerf's records, to which alone it applies."
        option = "--associations" if associations else "--all-approved"
        raise InputError(option, cause, "Give the JSON of `medperf result view`.")
    study = require_one_study(submissions)
    if (guarantee or alpha != ALPHA) and not study.calibration_curves:
        cause = "the study did not ask for curves, so there is no calibration to fit."
        fix = "Leave the option out, or run a study with `calibration_curves: true`."
        raise InputError("--guarantee" if guarantee else "--alpha", cause, fix)
    results = [each for each in submissions if not each.is_comparison]
    _require_distinct(results)
    if not allow_training_cases:
        _require_held_out(results)
    of_models = require_one_model_each(results, allow_unmatched=allow_unmatched)
    comparisons = [with_model_names(each, results) for each in submissions if each.is_comparison]
    _require_distinct(comparisons)
    if comparisons[1:] and not (results or same_order):
        raise InputError(
            comparisons[1].source,
            f"nothing shows that it lists its models in the order of {comparisons[0].source}.",
            "Give the submission of each model at each site too. If all sites gave `compare` the "
            "same models in the same order, give --same-order.",
        )
    folder = OutputFolder(out, ".written.json", origin_of_submissions(submissions), POOLED_FILE)
    folder.check(_ENTRIES)
    # One whose cells are all withheld cannot be matched, and adds nothing.
    compared = {c.site: c.sections["differences"] for c in comparisons if c.digest or not results}
    log.info("Pooling %d results and %d comparisons", len(results), len(comparisons))
    federation = pool_results(
        [
            SiteResult(
                *(r.site, r.model, r.about["cohort"], r.about["inference"], r.sections),
                *(r.about.get("cohort_check"), r.about["format_version"]),
            )
            for r in results
        ],
        compared,
        study,
        failed=[(row["site"], row["model"]) for row in left_out if row["reason"] == PARTIAL],
    )
    shared = shared_calibrations(results, study, alpha, guarantee)
    document: dict[str, Any] = head_of(study, submissions[0].about["synthetic"]).as_document() | {
        "format_version": RESULTS_VERSION,
        "left_out": left_out,
        "cautions": [
            *of_models,
            *cautions(results, approved, left_out, federation.document["ranking"]),
            *shared.cautions,
        ],
        "submissions": what_submissions_lack(results),
        **federation.document,
    }
    for caution in document["cautions"]:
        log.warning("%s", caution)
    if lacks := document["submissions"]:
        log.info("Submissions hold no data for %s.", ", ".join(lacks["sections_lacking"]))
    if unknown := [name for name in show if name not in document["models"]]:
        cause = f"there is no model {unknown[0]!r}."
        raise InputError("--show", cause, f"Give one of {', '.join(document['models'])}.")
    log.info("Drawing the report")
    pages = render_pooled(document, federation, study, show, shared.by_model)
    calibrations = {name: calibration_text(own).encode() for name, own in shared.by_model.values()}
    text = results_text(document, "pooled")
    with locked(out):
        folder.claim([*_ENTRIES, *calibrations])
        for name, content in (pages | calibrations).items():
            write_atomically(out / name, content)
        if not (table := federation.by_site).empty:
            write_frame(out / SITES_FILE, table[["model", *table.columns.drop("model")]])
        if verdicts := [each.verdicts for each in federation.judgements.values()]:
            write_frame(out / VERDICTS_FILE, pd.concat(verdicts))
        write_atomically(out / POOLED_FILE, text)
    for model, (name, calibration) in shared.by_model.items():
        log.info("%s is the calibration of %s.", name, model)
        log_statements(calibration)
    return out / REPORT_FILE


def require_one_task(first: SiteFile, other: SiteFile) -> None:
    if first.about["study"].get("task") != other.about["study"].get("task"):
        ours, theirs = (in_words(each.study.task) for each in (first, other))
        cause = (
            f"it is of another task than {first.source}.\n  It has {theirs}.\n  That has {ours}."
        )
        raise InputError(other.source, cause, "Give the results of one task only.")


def require_one_study(submissions: Sequence[SiteFile]) -> Study:
    """With the lowest `min_cases` of any site."""
    first = submissions[0]
    for other in submissions[1:]:
        require_one_task(first, other)
        ours, theirs = (
            {**s.about, **s.about["study"], "min_cases": 0, "groups": list(s.study.group_names)}
            for s in (first, other)
        )
        keys = [
            *first.about["study"],
            *other.about["study"],
            "preparation_hash",
            "analysis_hash",
            "synthetic",
        ]
        if first.study.differs_in_version_alone(other.study):
            raise InputError(
                other.source,
                f"it has version {theirs['corruptions_version']} of the corruptions, and "
                f"{first.source} has version {ours['corruptions_version']}. In version 1 all cases "
                "meet the same random patterns, and in version 2 each meets its own.",
                "Give the results of one version only. To add a site to results of version 1, "
                "study it in a new folder, with `corruptions_version: 1` in the study file.",
            )
        if differing := [key for key in keys if ours.get(key) != theirs.get(key)]:
            key = differing[0]
            raise InputError(
                other.source,
                f"it is of another study than {first.source}: its {key} is {theirs.get(key)}, and "
                f"not {ours.get(key)}.",
                "Give the results of one study only.",
            )
    least = min(each.about["study"]["min_cases"] for each in submissions)
    return study_from_document({**first.about["study"], "min_cases": least}, Path(first.source))


def _require_held_out(results: Sequence[SiteFile]) -> None:
    for each in (each for each in results if each.has_training_cases):
        raise InputError(
            each.source,
            "the model was trained on some of its cases, so its pooled scores and its rank would "
            "be too good.",
            "Have the site score held-out cases alone, or pool without it. To count them and say "
            "so in the report, give --allow-training-cases.",
        )


def _require_distinct(submissions: Sequence[SiteFile]) -> None:
    seen: dict[Hashable, SiteFile] = {}
    for each in submissions:
        # At one site, two models may differ in their maps alone. MedPerf knows them to be two.
        for digest in filter(None, (each.digest, each.mask_digest)):
            earlier = seen.setdefault(digest, each)
            is_other_model = earlier.site == each.site and earlier.model != each.model
            is_excused = is_other_model and (each.is_medperf_record or digest != each.digest)
            if earlier is not each and not is_excused:
                cause = f"it has the same content as {earlier.source}, so cases would count twice."
                raise InputError(each.source, cause, "Give each result once.")
        if (earlier := seen.setdefault((each.site, each.model), each)) is not each:
            cause = f"it and {earlier.source} are both of the site {each.site} and {each.model}."
            raise InputError(each.source, cause, "Keep one, or name them apart with --manifest.")
