"""The origins of what is made from results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from segrely.app.commands.federation.local_results import LocalResults
from segrely.app.commands.federation.submissions import Submission
from segrely.app.pipeline.origins import mark, model_of
from segrely.core.runtime.origin import ALIAS, MASK, Origin
from segrely.schemas.conditions import CLEAN
from segrely.schemas.model_identity import WEIGHTS_CHECK


def origin_of_results(results: Sequence[LocalResults], *, is_one_model: bool) -> Origin:
    """The volumes of the references tell the cases, and those of the masks an unnamed model."""
    cases: dict[str, dict[str, str]] = defaultdict(dict)
    models: set[str] = set()
    for number, each in enumerate(results):
        models.update(own := model_of((each.inference or {}).get("weight_hashes", ())))
        clean = each.cases[each.cases["condition"] == CLEAN.name]
        volumes = defaultdict(list)
        for case, *pair in clean[["case", "reference_volume_mm3", "predicted_volume_mm3"]].values:
            volumes[case].append(pair)
        for case, pairs in volumes.items():
            cases[case]["reference"] = mark(sorted(true for true, _ in pairs))
            if not own:
                kind = MASK if is_one_model else f"{MASK} {number}"
                cases[case][kind] = mark(sorted(str(predicted) for _, predicted in pairs))
    return Origin(dict(cases), sorted(models), mark(str(results[0].folder.resolve())))


def origin_of_submissions(submissions: Iterable[Submission]) -> Origin:
    """Each file stands for a case. A site that evaluates again is known by its cohort's check."""
    files, models = {}, set()
    for each in submissions:
        name = f"{'the comparison' if each.is_comparison else each.model} at {each.site}"
        marks = {"scores": each.digest, "masks' scores": each.mask_digest}
        if cohort := each.about.get("cohort_check"):
            marks["cohort"] = mark(cohort, each.model)
        files[name] = {f"{ALIAS}: {kind}": value[:16] for kind, value in marks.items() if value}
        if (check := (each.about.get("inference") or {}).get(WEIGHTS_CHECK)) is not None:
            models.add(mark(check))
    return Origin(files, sorted(models))
