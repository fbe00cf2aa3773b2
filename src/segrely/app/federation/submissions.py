"""Reading what sites have sent, and telling whose each file is."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError, collect_errors, listed, raise_together
from segrely.metrics.disclosure.results_document import OUTGOING_CHOICES
from segrely.metrics.pooling.stacks import Cells, cells_of
from segrely.schemas.cohort.training import known_count
from segrely.schemas.documents import MAX_RESULTS_BYTES, parse_yaml, validate_large
from segrely.schemas.predictions.records import UNKNOWN, differences, names_weights
from segrely.schemas.predictors import primary
from segrely.schemas.results.medperf import Associations, json_objects, model_failed
from segrely.schemas.results.sections import (
    ALL_SITES,
    COMPARISON_FILE,
    COMPARISON_SECTIONS,
    DEFAULT_MODEL,
    LOCAL,
    OF_EVERY_CASE,
    RESULT_SECTIONS,
    RESULTS_FILE,
    digest_of,
    results_file_in,
)
from segrely.schemas.results.submission import (
    CURVES,
    HEAD_KEYS,
    RESULTS_VERSIONS,
    SUBMISSION_FILE,
    Curve,
    curves_of,
    is_submission,
    sections_of,
)
from segrely.schemas.study import Study, study_from_document
from segrely.schemas.tables import read_table

_ASK_AGAIN = "Ask the site for the file as segrely wrote it."
# Why a record is left out.
PARTIAL = "MedPerf marks it as partial, since the model failed there"
# By site and model. Of several records, the one with the highest key counts.
_Records = dict[tuple[str, str], tuple[tuple[bool, str, int], "SiteFile | InputError"]]


@dataclass(frozen=True, eq=False)
class SiteFile:
    """A `submission.yaml`, `results.yaml` or `comparison.yaml`. `about` is all but its cells."""

    source: str
    site: str
    model: str
    about: Mapping[str, Any]
    sections: Mapping[str, Cells]
    # Of its content. None if all is withheld, when any two sites look alike.
    digest: str | None
    # Of scores that every case has, and so the same whatever else a site withholds.
    mask_digest: str | None = None
    is_medperf_record: bool = False
    # Whether MedPerf marks it as partial.
    model_failed: bool = False
    # By region and name, where the study asks for them.
    curves: Mapping[str, Mapping[str, Curve]] = field(default_factory=dict)

    @cached_property
    def study(self) -> Study:
        return study_from_document(self.about["study"], Path(self.source))

    @cached_property
    def predictor(self) -> str:
        """The one whose mask the model submits."""
        return primary(place[0] for place in self.sections["scores"].places)

    @property
    def has_training_cases(self) -> bool:
        return known_count(self.about["cohort"]["seen_in_training"]) > 0

    @property
    def lacks_masks(self) -> bool:
        return self.model_failed or bool(self.about["cohort"]["missing_predictions"])

    @property
    def is_comparison(self) -> bool:
        return "compared" in self.about

    @property
    def is_partial(self) -> bool:
        return any(cells.is_partial for cells in self.sections.values())


def read_submissions(
    files: Sequence[Path], manifest: Path | None, associations: Associations, *, allow_partial: bool
) -> tuple[list[SiteFile], list[dict[str, str]]]:
    """Those that count, and the site, model and reason of each of MedPerf's that does not."""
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
    for path, site in zip(paths, _site_names(paths), strict=True):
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
                    submissions.append(submission_of(document, str(path), *names))
    for _, found in (
        records[key] for key in sorted(records, key=lambda k: [(len(n), n) for n in k])
    ):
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
    submissions = [s if s.model else replace(s, model=DEFAULT_MODEL) for s in submissions]
    # That name is the federation's, in the verdicts.
    submissions = [
        replace(s, site=f"{s.site} (site)") if s.site == ALL_SITES else s for s in submissions
    ]
    left_out = sorted(objections.keys() - records.keys())
    return submissions, [{"site": s, "model": m, "reason": objections[s, m]} for s, m in left_out]


def submission_of(document: Any, source: str, site: str, model: str) -> SiteFile:
    if (
        not isinstance(document, dict)
        or not {"study", "analysis_hash"} <= document.keys()
        or "sites" in document
    ):
        raise InputError(source, "it is no site's result.", f"Give each site's {SUBMISSION_FILE}.")
    is_comparison, is_partial = "compared" in document, is_submission(document)
    sent = document.get("digests") if is_partial else None
    if is_partial:
        document = _as_results(document, source)
    about = validate_large(document, "comparison" if is_comparison else "results", source)
    if is_comparison:
        digest = masks = "".join(about["compared"])
    elif sent:
        digest, masks = sent["all"], sent["masks"]
    else:
        digest, masks = digest_of(about), digest_of(about, OF_EVERY_CASE)
    sections = {}
    for name, section in (COMPARISON_SECTIONS if is_comparison else RESULT_SECTIONS).items():
        try:
            budgets = len(about["study"]["budgets"])
            sections[name] = cells_of(section, about.pop(name, {}), budgets, is_partial=is_partial)
        except ValueError as error:
            raise InputError(source, f"in {name}, {error}.", _ASK_AGAIN) from error
    main = next(iter(sections.values()))
    if not main.places:
        raise InputError(source, "it holds no scores.", _ASK_AGAIN)
    digests = (None, None) if main.is_lacking.all() else (digest, masks)
    found = SiteFile(source, site, model, about, sections, *digests)
    if CURVES not in about:
        return found
    try:
        return replace(found, curves=curves_of(about[CURVES], found.study.regions))
    except (ValueError, csv.Error) as error:
        raise InputError(source, f"it is damaged: {error}.", _ASK_AGAIN) from error


def _as_results(document: dict[str, Any], source: str) -> dict[str, Any]:
    """A submission's cells in the form of `results.yaml`, whose schema then checks their names."""
    validate_large(document, "submission", source)
    try:
        sections = sections_of(document)
    except (ValueError, csv.Error) as error:
        raise InputError(source, f"it is damaged: {error}.", _ASK_AGAIN) from error
    head = {key: document[key] for key in (*HEAD_KEYS, CURVES) if key in document}
    version = RESULTS_VERSIONS[document["format_version"]]
    return head | {"format_version": version, "choices": OUTGOING_CHOICES} | sections


def read_results(path: Path) -> Any:
    return parse_yaml(path, MAX_RESULTS_BYTES)


def _documents(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix.lower() == ".json":
        yield from json_objects(path)
        return
    document = read_results(path)
    for each in document if isinstance(document, list) else [document]:
        yield each if isinstance(each, dict) else {}


def _names_of(record: Mapping[str, Any]) -> tuple[str, str]:
    return f"dataset-{record['dataset']}", f"model-{record.get('model')}"


def _keep_newest(records: _Records, record: Mapping[str, Any], path: Path) -> None:
    """A damaged record matters only if no newer one replaces it. A whole one beats a partial."""
    names = _names_of(record)
    number = record["id"] if isinstance(record.get("id"), int) else 0
    age = (
        not model_failed(record),
        str(record.get("finalized_at") or record.get("created_at") or "").replace(" ", "T"),
        number,
    )
    if names not in records or records[names][0] < age:
        try:
            found = submission_of(record["results"], f"{path}, result {number}", *names)
            found = replace(found, is_medperf_record=True, model_failed=model_failed(record))
            records[names] = age, found
        except InputError as problem:
            records[names] = age, InputError(problem.source, problem.cause, problem.fix)


def file_in(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = path / COMPARISON_FILE, results_file_in(path), path / SUBMISSION_FILE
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


def _site_names(paths: Sequence[Path]) -> list[str]:
    def owner(path: Path) -> Path:
        if path.name not in (COMPARISON_FILE, RESULTS_FILE, SUBMISSION_FILE):
            return path.with_suffix("")
        return path.parent.parent if path.parent.name == LOCAL else path.parent

    return distinct_names([*map(owner, paths)])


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
    """Its models are found among the results by their digests, which also tells its site."""
    by_digest = {result.digest: result for result in results}
    matches = [by_digest.get(digest) for digest in comparison.about["compared"]]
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
    if len(set(names)) < len(names) or max(int(n) for p in cells.places for n in p[:2]) > len(
        names
    ):
        cause = "its models cannot be told apart."
        raise InputError(
            comparison.source, cause, "Name each result's site and model with --manifest."
        )
    pairs = [(names[int(place[0]) - 1], names[int(place[1]) - 1]) for place in cells.places]
    # Sites may have compared the models in another order.
    turned = [first > second for first, second in pairs]
    values = {name: each.copy() for name, each in cells.values.items()}
    values["mean"][turned] *= -1
    values["wins"][turned], values["losses"][turned] = (
        cells.values[n][turned] for n in ("losses", "wins")
    )
    places = [(*sorted(pair), *place[2:]) for pair, place in zip(pairs, cells.places, strict=True)]
    return replace(
        comparison, site=site, sections={"differences": Cells(places, values, cells.is_lacking)}
    )


# MERGED one_model:
# Whether the results that are pooled under one name are of one model.


def require_one_model_each(results: Sequence[SiteFile], *, allow_unmatched: bool) -> list[str]:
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
    results: Sequence[SiteFile],
) -> Iterator[tuple[SiteFile, SiteFile, list[str]]]:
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
