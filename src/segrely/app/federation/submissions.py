"""Finding the files that sites have sent, and telling whose each is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segrely.app.federation.exports import PARTIAL, Names, Records, is_record
from segrely.app.federation.manifests import file_in, read_manifest
from segrely.core.errors import InputError, collect_errors, raise_together
from segrely.metrics.pooling.reading import Cells, SiteFile, site_file_of
from segrely.schemas.documents import MAX_RESULTS_BYTES, parse_yaml
from segrely.schemas.results import sections
from segrely.schemas.results.medperf import Associations, json_objects
from segrely.schemas.results.sections import COMPARISON_FILE, DEFAULT_MODEL, LOCAL, RESULTS_FILE
from segrely.schemas.results.submission import SUBMISSION_FILE


@dataclass(frozen=True)
class Received:
    """The results and comparisons that count, and what is known of those that do not."""

    submissions: Sequence[SiteFile]
    # The site, model and reason of each of MedPerf's records that does not count.
    left_out: Sequence[dict[str, str]]
    associations: Associations
    # The site and model of each result that an approved site has not sent.
    owed: Sequence[tuple[str, str]] = ()


def read_submissions(files: Sequence[Path], manifest: Path | None, records: Records) -> Received:
    """Read sites' own files and MedPerf's exports, whose records go through `records`."""
    table = read_manifest(manifest) if manifest else None
    listed = table.files if table else []
    paths = [file_in(path) for path in files] or listed
    if not paths:
        raise InputError("pool", "it was given no results.", "Give files, or --manifest FILE.csv.")
    if unused := set(listed) - {path.resolve() for path in paths}:
        cause = f"it lists {min(unused)}, which is not among the files given."
        fix = "Give no files, and all that it lists are pooled. To leave one out, remove its row."
        raise InputError(str(manifest), cause, fix)
    submissions: list[SiteFile] = []
    problems: list[InputError] = []
    for path, site in zip(paths, distinct_names([*map(_owner, paths)]), strict=True):
        with collect_errors(problems):
            for document in _documents(path):
                if is_record(document):
                    records.add(document, path)
                else:
                    names = table.names_of(path) if table else (site, DEFAULT_MODEL)
                    submissions.append(site_file_of(document, str(path), *names))
    raise_together(paths[0].parent, problems)
    runs_in = {Path(source).resolve(): runs for source, runs in records.runs_in.items()}
    found = received(records, table.names_in(runs_in) if table else Names(), paths[0], submissions)
    unnamed = [each for each in found.submissions if not (each.model or each.is_comparison)]
    if unnamed and any(each.model and not each.is_comparison for each in found.submissions):
        cause = f"it names no model for {unnamed[0].source}, though other results have one."
        raise InputError(str(manifest), cause, "Fill in the column `model`.")
    named = [replace(each, model=each.model or DEFAULT_MODEL) for each in found.submissions]
    return replace(found, submissions=named)


def received(
    records: Records, names: Names, source: Path | str, files: Sequence[SiteFile] = ()
) -> Received:
    """Put the records that count after sites' own `files`. There must be some, and none damaged."""
    problems: list[InputError] = []
    submissions = [*files, *records.results(names, problems)]
    raise_together(source, problems)
    if not submissions:
        cause = "it holds no finalized result" + (" that counts." if records.refused else ".")
        fix = "Wait until an approved site has sent one, with `medperf run`."
        if PARTIAL in records.refused.values():
            cause += " MedPerf marks some as partial, since the model failed."
            fix = "Have those sites run the model again, or give --allow-partial."
        raise InputError(source, cause, fix)
    # That name is the federation's, in the verdicts.
    apart = [
        replace(each, site=f"{each.site} (site)") if each.site == sections.ALL_SITES else each
        for each in submissions
    ]
    return Received(apart, records.left_out(names), records.associations)


def _documents(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix.lower() == ".json":
        yield from json_objects(path)
        return
    document = parse_yaml(path, MAX_RESULTS_BYTES)
    for each in document if isinstance(document, list) else [document]:
        yield each if isinstance(each, dict) else {}


def _owner(path: Path) -> Path:
    """The part of a file's path that names its site."""
    if path.name not in (COMPARISON_FILE, RESULTS_FILE, SUBMISSION_FILE):
        return path.with_suffix("")
    return path.parent.parent if path.parent.name == LOCAL else path.parent


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart, without an ending that all share."""
    parts = [path.absolute().parts for path in paths]
    while len(set(parts)) > 1 and len({each[-1] for each in parts}) == 1:
        parts = [each[:-1] for each in parts]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]


def with_model_names(comparison: SiteFile, results: Sequence[SiteFile]) -> SiteFile:
    """Name a comparison's models and its site, by finding its digests among the results."""
    by_digest = {result.digest: result for result in results}
    matches = [by_digest.get(digest) for digest in comparison.compared or ()]
    found = [match for match in matches if match]
    if len(found) == len(matches):
        site, names = found[0].site, [match.model for match in found]
    elif results and comparison.digest:
        raise InputError(
            comparison.source,
            "it compares results that are not among those given, so its models are unknown.",
            "Give the results of each model at that site too, or pool comparisons alone.",
        )
    else:
        site, names = comparison.site, [f"model {n}" for n in range(1, len(matches) + 1)]
    cells = comparison.sections["differences"]
    most = max(int(number) for place in cells.places for number in place[:2])
    if len(set(names)) < len(names) or most > len(names):
        fix = "Name each result's site and model with --manifest."
        raise InputError(comparison.source, "its models cannot be told apart.", fix)
    pairs = [(names[int(place[0]) - 1], names[int(place[1]) - 1]) for place in cells.places]
    # Sites may have compared the models in another order.
    turned = [first > second for first, second in pairs]
    values = {name: each.copy() for name, each in cells.values.items()}
    values["mean"][turned] *= -1
    for name, other in (("wins", "losses"), ("losses", "wins")):
        values[name][turned] = cells.values[other][turned]
    places = [(*sorted(pair), *place[2:]) for pair, place in zip(pairs, cells.places, strict=True)]
    named = Cells(places, values, cells.is_lacking)
    return replace(comparison, site=site, sections={"differences": named})
