"""What keeps sites' files from being taken together, and what their reader must be told."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.app.federation.submissions import Received
from segrely.core.errors import InputError, listed
from segrely.core.task.descriptions import in_words, orientation_in_words
from segrely.metrics.pooling.reading import SiteFile
from segrely.schemas.predictions.records import UNKNOWN, differences, names_weights
from segrely.schemas.results.sections import RESULTS_VERSION, STRENGTHS
from segrely.schemas.study import Study, study_from_document

# Between real cases of one data set, a strength varies by up to this factor.
_UNLIKE_STRENGTH = 3
# The version follows from the other keys, which say more.
_FREE_TO_DIFFER = {"min_cases": 0, "format_version": 0}
_SHARED_HEAD = ("preparation_hash", "analysis_hash", "synthetic")


def require_one_task(first: SiteFile, other: SiteFile) -> None:
    """Refuse two files of different tasks."""
    if first.head.study.get("task") != other.head.study.get("task"):
        tasks = first.study.task, other.study.task
        if replace(tasks[0], orientation=tasks[1].orientation) == tasks[1] != tasks[0]:
            ours, theirs = map(orientation_in_words, tasks)
            cause = f"its model got the scans {theirs}, and that of {first.source} {ours}."
            fix = "Have all sites run one study file, with the same `orientation`."
            raise InputError(other.source, cause, fix)
        ours, theirs = map(in_words, tasks)
        cause = (
            f"it is of another task than {first.source}.\n  It has {theirs}.\n  That has {ours}."
        )
        raise InputError(other.source, cause, "Give the results of one task only.")


def require_one_study(submissions: Sequence[SiteFile]) -> Study:
    """Refuse files of different studies. Returns theirs, with the lowest `min_cases` of any."""
    first = submissions[0]
    for other in submissions[1:]:
        require_one_task(first, other)
        ours, theirs = (
            vars(s.head) | s.head.study | s.study.matched_levels | _FREE_TO_DIFFER
            for s in (first, other)
        )
        if first.study.differs_in_version_alone(other.study):
            raise InputError(
                other.source,
                f"it has version {theirs['corruptions_version']} of the corruptions, and "
                f"{first.source} has version {ours['corruptions_version']}. In version 1 all cases "
                "meet the same random patterns, and in version 2 each meets its own.",
                "Give the results of one version only. To add a site to results of version 1, "
                "study it in a new folder, with `corruptions_version: 1` in the study file.",
            )
        keys = (*first.head.study, *other.head.study, *_SHARED_HEAD)
        if key := next((key for key in keys if ours.get(key) != theirs.get(key)), None):
            raise InputError(
                other.source,
                f"it is of another study than {first.source}: its {key} is {theirs.get(key)}, and "
                f"not {ours.get(key)}.",
                "Give the results of one study only.",
            )
    _require_one_geometry([each for each in submissions if each.cohort])
    least = min(each.head.study["min_cases"] for each in submissions)
    return study_from_document({**first.head.study, "min_cases": least}, Path(first.source))


def _require_one_geometry(results: Sequence[SiteFile]) -> None:
    by_geometry = {bool(each.cohort.get("scored_in_2d")): each for each in results}
    if len(by_geometry) > 1:
        raise InputError(
            by_geometry[False].source,
            f"it has cases that were scored in 3-D, and those of {by_geometry[True].source} are "
            "single slices, scored in 2-D. Their distances and corruptions do not compare.",
            "If its cases are single slices too, have that site study them again in a new folder. "
            "Otherwise pool volumes and slices apart.",
        )


def require_held_out(results: Sequence[SiteFile]) -> None:
    """Refuse results with cases that the model was trained on."""
    for each in (each for each in results if each.has_training_cases):
        raise InputError(
            each.source,
            "the model was trained on some of its cases, so its pooled scores and its rank would "
            "be too good.",
            "Have the site score held-out cases alone, or pool without it. To count them and say "
            "so in the report, give --allow-training-cases.",
        )


def require_distinct(submissions: Sequence[SiteFile]) -> None:
    """Refuse a file that is given twice, or two that have one site and model."""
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


def require_one_model_each(results: Sequence[SiteFile], *, allow_unmatched: bool) -> list[str]:
    """Refuse results of different models under one name. Returns cautions on those that pass."""
    models, told, untied = defaultdict(list), [], defaultdict(list)
    for result in results:
        models[result.model].append(result)
    for model, own in models.items():
        unnamed = [each.site for each in own if not names_weights(each.inference)]
        if mismatch := next(mismatches(own), None):
            first, other, names = mismatch
            if not allow_unmatched:
                raise InputError(
                    other.source,
                    f"it is of another model than {first.source} ({', '.join(names)}), and both "
                    f"would be pooled as {model!r}.",
                    "Have the sites run the same weights with the same options, or name the models "
                    "apart with --manifest. To pool them as one, give --allow-unmatched.",
                )
            told.append(
                f"The figures of {model} mix several models: {first.site} and {other.site} differ "
                f"in {', '.join(names)}."
            )
        # MedPerf pins a model's weights itself.
        elif unnamed and own[1:] and not all(each.is_medperf_record for each in own):
            untied[tuple(unnamed)].append(model)
    return told + [
        f"The results of {listed(sites)} do not name their weights, so nothing shows that "
        f"{'each of ' * bool(names[1:])}{', '.join(names)} is one model at all sites."
        for sites, names in untied.items()
    ]


def mismatches(results: Sequence[SiteFile]) -> Iterator[tuple[SiteFile, SiteFile, list[str]]]:
    """Pairs that are known to be of two models, and in what they differ."""
    # A run that broke off may have left neither a manifest nor the maps that tell its predictor.
    telling = [each for each in results if each.inference or not each.lacks_masks]
    # The one that tells most comes first, so that no two hide behind one that tells nothing.
    telling.sort(key=lambda r: (not names_weights(r.inference), not r.inference))
    for other in telling[1:]:
        first = telling[0]
        if first.predictor != other.predictor:
            yield first, other, ["predictor"]
            continue
        found = differences(first.inference, other.inference, first.predictor)
        if found and found != [UNKNOWN]:
            yield first, other, found


def cautions(
    results: Sequence[SiteFile], received: Received, ranking: Mapping[str, Any]
) -> Iterator[str]:
    """What the reader of pooled results must be told about the files behind them."""
    associations, left_out = received.associations, received.left_out
    incomplete = ranking.get("incomplete", {})
    if owed := [f"{m} at {site}" for site, m in received.owed if site not in incomplete.get(m, ())]:
        yield f"The figures may change, as approved sites still owe results: {listed(owed)}."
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
    for model, sites in incomplete.items():
        yield (
            f"{model} has no scores from {listed(sites)}. It may have failed there, so it is "
            "unranked, and gets no favourable answer. Get that result, or pool without that site."
        )
    if sites := _sites_of(r for r in results if r.cohort.get("doubtful_cases")):
        yield (
            f"The check of the files warned of some cases at {sites}, so low scores "
            "there may be no fault of a model."
        )
    if sites := _sites_of(r for r in results if r.cohort.get("partly_annotated_cases")):
        yield (
            f"Some references at {sites} are only partly annotated. Their ignored voxels count in "
            "no score or volume, and those cases have no distances or lesions."
        )
    tasks = {r.study.task for r in results} if len({r.site for r in results}) > 1 else ()
    if any(not (task.orientation or task.is_of_photos) for task in tasks):
        yield (
            "The study fixes no `orientation`, and no submission tells how its site stores the "
            "scans. So a site's low scores may come from the order of its files' axes, unless the "
            "model turns each scan itself."
        )
    rounded = [f"{r.model} at {r.site}" for r in results if r.has_8_bit_maps]
    compared = (r for r in received.submissions if r.is_comparison and r.has_8_bit_maps)
    if rounded := rounded or [f"a model compared at {each.site}" for each in compared]:
        yield (
            f"Maps of 8 bits were scored for {listed(rounded)}. Many voxels then tie, and a tie "
            "counts half in AUROC, which may differ from that of unrounded maps. Each site's "
            "report gives the range."
        )
    yield from _unlike_strengths(results)
    old = [each for each in results if each.format_version < RESULTS_VERSION]
    if sites := _sites_of(each for each in old if each.cohort["missing_predictions"]):
        yield (
            f"The results of {sites} lack masks, and are of an earlier format, in which that "
            "distorts changes, rises and scores of uncertainty. So they get no verdicts. Ask "
            "them to evaluate again."
        )
    if sites := _sites_of(
        r for r in old if (rise := r.sections["rise"]).is_partial and rise.places
    ):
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
