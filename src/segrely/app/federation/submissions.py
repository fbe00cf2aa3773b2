"""Finding the files that sites have sent, and telling whose each is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError, collect_errors, raise_together
from segrely.metrics.pooling.reading import Cells, SiteFile, site_file_of
from segrely.schemas.documents import MAX_RESULTS_BYTES, parse_yaml
from segrely.schemas.results import sections
from segrely.schemas.results.medperf import Associations, json_objects, model_failed
from segrely.schemas.results.sections import COMPARISON_FILE, DEFAULT_MODEL, LOCAL, RESULTS_FILE
from segrely.schemas.results.submission import SUBMISSION_FILE
from segrely.schemas.tables import read_table

# Why a record is left out.
PARTIAL = "MedPerf marks it as partial, since the model failed there"
# By site and model. Of several records, the one with the highest key counts.
_Records = dict[tuple[str, str], tuple[tuple[bool, str, int], SiteFile | InputError]]


def read_submissions(
    files: Sequence[Path], manifest: Path | None, associations: Associations, *, allow_partial: bool
) -> tuple[list[SiteFile], list[dict[str, str]]]:
    """Read the files that count, and list the site, model and reason of MedPerf's others."""
    objections: dict[tuple[str, str], str] = {}
    named = _manifest_rows(manifest) if manifest else {}
    paths = [file_in(path) for path in files] or list(named)
    if not paths:
        raise InputError("pool", "it was given no results.", "Give files, or --manifest FILE.csv.")
    if unused := named.keys() - {path.resolve() for path in paths}:
        cause = f"it lists {min(unused)}, which is not among the files given."
        fix = "Give no files, and all that it lists are pooled. To leave one out, remove its row."
        raise InputError(str(manifest), cause, fix)
    submissions: list[SiteFile] = []
    problems: list[InputError] = []
    records: _Records = {}
    models: set[tuple[str, str]] = set()
    for path, site in zip(paths, distinct_names([*map(_owner, paths)]), strict=True):
        with collect_errors(problems):
            for document in _documents(path):
                if "dataset" in document and "results" in document:
                    if not (document.get("finalized") and document["results"]):
                        continue
                    if objection := associations.objection_to(document):
                        objections[_names_of(document)] = objection
                        continue
                    models.add((str(document.get("model")), str(document.get("benchmark"))))
                    associations.require_known(path, models)
                    if model_failed(document) and not allow_partial:
                        objections[_names_of(document)] = PARTIAL
                    else:
                        _keep_newest(records, document, path)
                elif manifest and path.resolve() not in named:
                    raise InputError(path, f"{manifest} does not list it.", "Add a row for it.")
                else:
                    names = named.get(path.resolve(), (site, DEFAULT_MODEL))
                    submissions.append(site_file_of(document, str(path), *names))
    for key in sorted(records, key=lambda names: [(len(name), name) for name in names]):
        found = records[key][1]
        (problems if isinstance(found, InputError) else submissions).append(found)  # type: ignore[arg-type]
    raise_together(paths[0].parent, problems)
    if not submissions:
        cause = "it holds no finalized result" + (" that counts." if objections else ".")
        fix = "Approve the sites, and ask them to run `medperf result submit`."
        if PARTIAL in objections.values():
            cause += " MedPerf marks some as partial, since the model failed."
            fix = "Have those sites run the model again, or give --allow-partial."
        raise InputError(paths[0], cause, fix)
    unnamed = [each for each in submissions if not (each.model or each.is_comparison)]
    if unnamed and any(each.model and not each.is_comparison for each in submissions):
        cause = f"it names no model for {unnamed[0].source}, though other results have one."
        raise InputError(str(manifest), cause, "Fill in the column `model`.")
    for at, each in enumerate(submissions):
        # That name is the federation's, in the verdicts.
        site = f"{each.site} (site)" if each.site == sections.ALL_SITES else each.site
        submissions[at] = replace(each, site=site, model=each.model or DEFAULT_MODEL)
    left_out = sorted(objections.keys() - records.keys())
    return submissions, [{"site": s, "model": m, "reason": objections[s, m]} for s, m in left_out]


def _documents(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix.lower() == ".json":
        yield from json_objects(path)
        return
    document = parse_yaml(path, MAX_RESULTS_BYTES)
    for each in document if isinstance(document, list) else [document]:
        yield each if isinstance(each, dict) else {}


def _names_of(record: Mapping[str, Any]) -> tuple[str, str]:
    return f"dataset-{record['dataset']}", f"model-{record.get('model')}"


def _keep_newest(records: _Records, record: Mapping[str, Any], path: Path) -> None:
    """A damaged record matters only if no newer one replaces it. A whole one beats a partial."""
    names = _names_of(record)
    number = record["id"] if isinstance(record.get("id"), int) else 0
    date = str(record.get("finalized_at") or record.get("created_at") or "").replace(" ", "T")
    age = not model_failed(record), date, number
    if names not in records or records[names][0] < age:
        try:
            found = site_file_of(record["results"], f"{path}, result {number}", *names)
            found = replace(found, is_medperf_record=True, model_failed=model_failed(record))
            records[names] = age, found
        except InputError as problem:
            records[names] = age, InputError(problem.source, problem.cause, problem.fix)


def file_in(path: Path) -> Path:
    """The file of results that a path stands for, which may be a folder."""
    if not path.is_dir():
        return path
    files = path / COMPARISON_FILE, sections.results_file_in(path), path / SUBMISSION_FILE
    return next(filter(Path.exists, files), files[-1])


def _manifest_rows(manifest: Path) -> dict[Path, tuple[str, str]]:
    named: dict[Path, tuple[str, str]] = {}
    for row in read_table(manifest, ["file", "site"], is_user_written=True):
        if not (row["file"] and row["site"]):
            raise InputError(manifest, f"a row lacks its file or site: {row}.", "Fill it in.")
        written = Path(row["file"].replace("\\", "/"))
        beside = manifest.parent / written
        path = file_in(beside if beside.exists() or not written.exists() else written).resolve()
        if path in named:
            raise InputError(manifest, f"it lists {row['file']} twice.", "Keep one row.")
        named[path] = row["site"], row.get("model") or ""
    for side, what in enumerate(("sites", "models")):
        spellings = {names[side] for names in named.values()}
        for name, count in Counter(each.casefold() for each in spellings).items():
            if count > 1:
                cause = f"two of its {what} are {name!r} in different letter case."
                raise InputError(manifest, cause, "Spell them alike, or name them apart.")
    return named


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
