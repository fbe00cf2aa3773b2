"""What the reader of pooled results must be told about the files behind them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from segrely.app.commands.federation.submissions import Submission
from segrely.core.errors import listed
from segrely.schemas.associations import Associations
from segrely.schemas.results import RESULTS_VERSION
from segrely.schemas.sections import RESULT_SECTIONS, STRENGTHS
from segrely.schemas.submission import TABLES

# Between real cases of one data set, a strength varies by up to this factor.
_UNLIKE_STRENGTH = 3


def cautions(
    results: Sequence[Submission],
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


def _earlier_formats(results: Sequence[Submission]) -> Iterator[str]:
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


def _sites_of(results: Iterable[Submission]) -> str:
    return listed(list(dict.fromkeys(each.site for each in results)))


def _unlike_strengths(results: Sequence[Submission]) -> Iterator[str]:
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


def what_submissions_lack(results: Sequence[Submission]) -> dict[str, list[str]]:
    """The sites that sent one, and the sections of which it holds nothing, or a part."""
    sites = list(dict.fromkeys(each.site for each in results if each.is_partial))
    is_cut = {table.section_name: bool(table.only) for table in TABLES.values()}
    found = {
        "sites": sites,
        "sections_lacking": [name for name in RESULT_SECTIONS if name not in is_cut],
        "sections_in_part": [name for name in RESULT_SECTIONS if is_cut.get(name)],
    }
    return found if sites else {}
