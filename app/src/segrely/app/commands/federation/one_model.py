"""Whether the results that are pooled under one name are of one model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from segrely.app.commands.federation.submissions import Submission
from segrely.core.errors import InputError, listed
from segrely.schemas.model_identity import UNKNOWN, differences, names_weights


def require_one_model_each(results: Sequence[Submission], *, allow_unmatched: bool) -> list[str]:
    """Returns what the reader must be told of those that pass."""
    models, cautions, untied = defaultdict(list), [], defaultdict(list)
    for result in results:
        models[result.model].append(result)
    for model, own in models.items():
        unnamed = [each.site for each in own if not names_weights(each.about["inference"])]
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
            cautions.append(
                f"The figures of {model} mix several models: {first.site} and {other.site} differ "
                f"in {', '.join(names)}."
            )
        # MedPerf pins a model's weights itself.
        elif unnamed and own[1:] and not all(each.is_medperf_record for each in own):
            untied[tuple(unnamed)].append(model)
    return cautions + [
        f"The results of {listed(sites)} do not name their weights, so nothing shows that "
        f"{'each of ' * bool(names[1:])}{', '.join(names)} is one model at all sites."
        for sites, names in untied.items()
    ]


def mismatches(
    results: Sequence[Submission],
) -> Iterator[tuple[Submission, Submission, list[str]]]:
    """Pairs that are known to be of two models, and in what they differ."""
    # A run that broke off may have left neither a manifest nor the maps that tell its predictor.
    telling = [each for each in results if each.about["inference"] or not each.lacks_masks]
    # The one that tells most comes first, so that no two hide behind one that tells nothing.
    telling.sort(key=lambda r: (not names_weights(r.about["inference"]), not r.about["inference"]))
    for other in telling[1:]:
        first = telling[0]
        if first.predictor != other.predictor:
            yield first, other, ["predictor"]
            continue
        found = differences(first.about["inference"], other.about["inference"], first.predictor)
        if found and found != [UNKNOWN]:
            yield first, other, found
