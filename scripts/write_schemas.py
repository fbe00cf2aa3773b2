#!/usr/bin/env python
"""Write the JSON Schemas: each record's by pydantic, and those of results from their sections."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from segrely.app.benchmark.kit import KitManifest
from segrely.app.cluster.settings import ClusterFile
from segrely.core.task.task import MOST_LABELS, NONZERO, WHOLE_IMAGE
from segrely.core.task.units import OF_PHOTOS, OF_SCALED_PHOTOS
from segrely.metrics.decisions import deferral_statistics, failures, strata, warning
from segrely.metrics.disclosure.results_document import (
    CHOICES,
    COHORT_CHECK_BITS,
    SENT_CHOICES,
)
from segrely.schemas import conditions, predictors
from segrely.schemas.cards import Card
from segrely.schemas.cohort.site_files import POPULATIONS, Site
from segrely.schemas.cohort.training import UNKNOWN, ModelCard, Splits, TrainedMember
from segrely.schemas.factors import MOST_LETTERS, MOST_LEVELS
from segrely.schemas.parameters import AdapterParameters, MetricsParameters, ModelParameters
from segrely.schemas.predictions.folder import Declaration
from segrely.schemas.predictions.records import (
    RECORDED_VARIANTS,
    WEIGHTS_CHECK,
    WEIGHTS_CHECK_BITS,
    Manifest,
)
from segrely.schemas.prepared import PreparationFile
from segrely.schemas.records import FORMAT_VERSION, Record, adapter_of
from segrely.schemas.results.calibration import UNITS, Calibration
from segrely.schemas.results.history import History
from segrely.schemas.results.metrics import DERIVED_METRICS, METRICS, names_in_files
from segrely.schemas.results.raters import SENT_RATER_METRICS
from segrely.schemas.results.run_records import CohortStatistics, FigureData, PrepReport, Timings
from segrely.schemas.results.sections import (
    COMPARISON_SECTIONS,
    COMPARISON_VERSION,
    EIGHT_BIT_MAPS,
    REASONS,
    RESULT_SECTIONS,
    RESULTS_VERSION,
    STRENGTHS,
    ProvenanceFile,
    Section,
)
from segrely.schemas.results.submission import (
    CHOICE_KEY,
    CURVES,
    HEAD_KEYS,
    RESULTS_VERSIONS,
    TABLES,
)
from segrely.schemas.study import CONVENTIONS, FACTORS_SCHEMA, StudyFile

FOLDER = Path(__file__).parents[1] / "schemas/segrely/schemas/json"
NUMBER = {"type": ["number", "null"]}
COUNT = {"type": "integer", "minimum": 0}
COUNT_OR_NULL = {"type": ["integer", "null"], "minimum": 0}
ABOUT_LINE = {"type": "string", "maxLength": 80}
HASH = {"type": "string", "pattern": "^[0-9a-f]{64}$"}


def one_of(*names: object) -> dict[str, Any]:
    return {"enum": list(dict.fromkeys(names))}


def text(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": pattern}


def closed(**properties: Any) -> dict[str, Any]:
    shape = {"type": "object", "additionalProperties": False, "required": list(properties)}
    return shape | {"properties": properties}


def ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def listed(items: dict[str, Any], most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": most}


NAMES = {
    "predictor": text(predictors.PATTERN),
    "condition": {"anyOf": [ref("study_condition"), {"const": warning.ALL_CONDITIONS}]},
    "region": {
        "type": "string",
        "maxLength": 70,
        "description": "One of the task's regions, or all.",
    },
    "measure": one_of(*STRENGTHS),
    "metric": one_of(
        *METRICS,
        *DERIVED_METRICS,
        *SENT_RATER_METRICS,
        *names_in_files(OF_PHOTOS).values(),
        *names_in_files(OF_SCALED_PHOTOS).values(),
    ),
    "population": one_of(*POPULATIONS),
    "group": {
        "type": "string",
        "maxLength": 4 * MOST_LETTERS,
        "description": "A level that the study lists, as FACTOR:LEVEL, or one of its groups.",
    },
    **conditions.NAME_SCHEMAS,
    "domain": one_of(deferral_statistics.RELEVANT, deferral_statistics.NEAR_PREDICTION),
    "scope": one_of(deferral_statistics.EACH_CASE, deferral_statistics.SITE),
    "unit": one_of(*strata.SETTINGS["unit"]),
    "policy": one_of(
        deferral_statistics.RAW,
        deferral_statistics.AWARE,
        deferral_statistics.LEARNED,
        deferral_statistics.RANDOM,
        deferral_statistics.ORACLE,
    ),
    "signal": one_of(*warning.SIGNAL_COLUMNS, "mutual_information", "none"),
    "stratum": one_of("thin", "boundary", "rest", "raters_differ"),
    "miss_cost": one_of(*map(str, strata.MISS_COSTS)),
    "factor": one_of(*strata.SETTINGS),
    "setting": one_of(*(name for names in strata.SETTINGS.values() for name in names)),
    "feature": one_of(*failures.FEATURES),
    "percentile": one_of(*map(str, failures.PERCENTILES)),
    "task": one_of(warning.CORRUPTED, warning.FAILED),
    **dict.fromkeys(("first", "second"), text("^[1-9][0-9]?$")),
}
STUDY = closed(
    format_version=one_of(1, 2, 3),
    conditions=listed(ref("study_condition"), 1000),
    seed=COUNT,
    corruptions_version=COUNT,
    convention=one_of(*CONVENTIONS),
    predictors=listed(NAMES["predictor"], 12),
    mutual_information={"type": "boolean"},
    voxels={"anyOf": [{"const": "all"}, COUNT]},
    decisions=one_of("none", "minimum", "full"),
    budgets=listed({"type": "number"}, 21),
    failed_below={"type": "number"},
    groups=listed({"type": "string", "maxLength": MOST_LETTERS}, MOST_LEVELS),
    min_cases=COUNT,
)
ENTRIES = listed({"type": "string", "maxLength": 600}, MOST_LABELS)
STUDY["properties"]["task"] = closed(
    channels=ENTRIES,
    labels=ENTRIES,
    regions=ENTRIES,
    foreground=one_of(NONZERO, WHOLE_IMAGE),
    penalty_mm=NUMBER,
    lesions=closed(dilation=COUNT, **{f"ignored_up_to_{u}": NUMBER for u in ("mm3", "mm2", "px")})
    | {"required": ["dilation"]},
    penalty_px=NUMBER,
    pixel_mm=NUMBER,
    orientation=text("^[LRPASI]{3}$"),
) | {"required": ["channels", "regions"]}
STUDY["properties"]["factors"] = FACTORS_SCHEMA
STUDY["properties"]["calibration_curves"] = {"const": True}
HEAD = {
    "format_version": one_of(*range(1, RESULTS_VERSION + 1)),
    "segrely_version": text("^[0-9][0-9a-z.+]{0,30}$"),
    "study": STUDY,
    "preparation_hash": HASH,
    "analysis_hash": HASH,
    "synthetic": {"type": "boolean"},
}
PASSES = {"type": ["integer", "null"], "minimum": 1, "maximum": 800}
INFERENCE = closed(
    members={"type": "integer", "minimum": 1, "maximum": 100},
    passes={"type": "object", "propertyNames": NAMES["predictor"], "additionalProperties": PASSES},
    mirroring={"type": ["boolean", "null"]},
    average=one_of("probabilities", "logits"),
    variant=one_of(*RECORDED_VARIANTS),
    device=one_of("cpu", "cuda", None),
) | {"type": ["object", "null"]}
INFERENCE["properties"]["postprocessed"] = {"const": True}
INFERENCE["properties"][WEIGHTS_CHECK] = COUNT_OR_NULL | {"maximum": 2**WEIGHTS_CHECK_BITS - 1}


def tree(levels: tuple[str, ...], leaf: dict[str, Any]) -> dict[str, Any]:
    for level in reversed(levels):
        leaf = {"type": "object", "propertyNames": ref(level), "additionalProperties": leaf}
    return leaf


def sent(section: Section) -> dict[str, Any]:
    fields = dict.fromkeys(section.numbers, NUMBER)
    fields |= dict.fromkeys(section.lists, listed(NUMBER, 21) | {"type": ["array", "null"]})
    cell = closed(n=COUNT_OR_NULL, **fields, reason=one_of(*REASONS))
    return tree(section.levels, cell | {"required": ["n", section.fields[0]]})


RECORDS = (
    *(AdapterParameters, ClusterFile, Declaration, MetricsParameters, ModelParameters),
    *(Card, Site, StudyFile),
    *(Calibration, CohortStatistics, FigureData, KitManifest, Manifest, ModelCard, PreparationFile),
    *(History, PrepReport, ProvenanceFile, Splits, Timings, TrainedMember),
)


LATER = {name for kind in RECORDS for name in kind.LATER}


class Plain(GenerateJsonSchema):
    """Closed objects without references or alternatives, which give the clearest errors."""

    is_user_written = False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def field_is_required(self, field: Any, total: bool) -> bool:
        return not self.is_user_written and field.get("name") not in LATER

    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def nullable_schema(self, schema: Any) -> Any:
        inner = self.resolve_ref_schema(self.generate_inner(schema["schema"]))
        return inner | {"type": [inner["type"], "null"]}

    def dict_schema(self, schema: Any) -> Any:
        keys, values = (
            self.generate_inner(schema[f"{side}_schema"]) for side in ("keys", "values")
        )
        return {"type": "object", "propertyNames": keys, "additionalProperties": values}


class Typed(Plain):
    """In a typed file a key is left out, and has no empty value."""

    is_user_written = True

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])


def schema_of_record(kind: type[Record]) -> dict[str, Any]:
    generated = adapter_of(kind).json_schema(
        schema_generator=Typed if kind.IS_USER_WRITTEN else Plain,
        union_format="primitive_type_array",
    )
    definitions = generated.pop("$defs", {})

    def inlined(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "$ref" in value:
            return inlined(definitions[value["$ref"].rpartition("/")[2]])
        if isinstance(value.get("properties"), dict):
            value = {
                key: each for key, each in value.items() if key not in ("title", "description")
            }
            value.setdefault("additionalProperties", False)
        return {key: inlined(each) for key, each in value.items()}

    schema = inlined(generated)
    if kind is AdapterParameters:
        del schema["additionalProperties"]
    elif kind is not PrepReport:
        version = one_of(1, 2) if kind.LATER else {"const": FORMAT_VERSION}
        is_later = issubclass(
            kind, Calibration | Manifest | PreparationFile | ProvenanceFile | StudyFile
        )
        version = one_of(1, 2, 3) if is_later else version
        schema["properties"] = {"format_version": version} | schema["properties"]
        if not kind.IS_USER_WRITTEN:
            schema["required"].insert(0, "format_version")
    return schema


def schemas() -> dict[str, str]:
    """Each file's text, by its name."""
    counts = dict.fromkeys(("cases", "patients", "missing_predictions"), COUNT_OR_NULL)
    results = closed(
        **HEAD,
        inference=INFERENCE,
        choices={"enum": [SENT_CHOICES, CHOICES]},
        cohort=closed(
            **counts, skipped_cases=COUNT, seen_in_training={"anyOf": [COUNT, one_of(UNKNOWN)]}
        ),
        **{name: sent(section) for name, section in RESULT_SECTIONS.items()},
    )
    # Format versions before 3 may lack these.
    later = ("raters", "subgroups", "strength", "baseline")
    results["required"] = [name for name in results["required"] if name not in later]
    for name in ("doubtful_cases", "partly_annotated_cases"):
        results["properties"]["cohort"]["properties"][name] = COUNT
    mark = {EIGHT_BIT_MAPS: {"const": True}}
    results["properties"]["cohort"]["properties"] |= mark
    results["properties"]["cohort"]["properties"]["scored_in_2d"] = {"const": True}
    check = COUNT_OR_NULL | {"maximum": 2**COHORT_CHECK_BITS - 1}
    results["properties"]["cohort_check"] = check
    submission = closed(
        about=listed(ABOUT_LINE, 12),
        format_version=one_of(*RESULTS_VERSIONS),
        **{key: results["properties"][key] for key in HEAD_KEYS},
        digests=closed(all=HASH, masks=HASH),
    )
    rows = listed({"type": "string", "maxLength": 1000}, 100_000)
    table = closed(about=ABOUT_LINE, columns=text("^[a-z0-9_.,]{1,1000}$"), rows=rows)
    submission["properties"] |= dict.fromkeys(TABLES, table) | {CHOICE_KEY: listed(ABOUT_LINE, 4)}
    for each in (results, submission):
        each["properties"][CURVES] = closed(**table["properties"], unit=one_of(*UNITS))
    comparison = closed(
        **HEAD | {"format_version": one_of(1, COMPARISON_VERSION)},
        compared=listed(HASH, 99) | {"description": "The digest of each model's results.yaml."},
        **{name: sent(section) for name, section in COMPARISON_SECTIONS.items()},
    )
    comparison["properties"]["cohort"] = closed(**mark)
    pooled_cell = {"type": "object", "required": ["n", "sites"]}
    trees = {name: tree(section.levels, pooled_cell) for name, section in RESULT_SECTIONS.items()}
    model = closed(sites={"type": "array"}, inference={"type": "array"}, cohort={}, **trees)
    model["required"] = [name for name in model["required"] if name not in later]
    pooled = closed(
        **HEAD,
        sites=listed({"type": "string"}, 100_000),
        models={"type": "object", "additionalProperties": model},
        silent_failures={"type": "array"},
        unjudged_falls={"type": "array"},
        ranking={"type": "object"},
        comparisons={"type": "object"},
    )
    pooled["properties"] |= {"left_out": {"type": "array"}, "cautions": {"type": "array"}}
    pooled["properties"] |= {key: {"type": "array"} for key in ("verdicts", "paper_verdicts")}
    pooled["properties"]["submissions"] = {"type": "object"}
    pooled["properties"]["scores"] = trees["scores"]
    documents = {
        "submission": ("submission.yaml: what a site sends", submission),
        "results": ("results.yaml: all of a site's aggregates", results),
        "comparison": ("comparison.yaml: paired differences between models", comparison),
        "pooled": ("pooled.yaml: the results of many sites", pooled),
    }
    documents = {
        name: (title, each | {"$defs": NAMES}) for name, (title, each) in documents.items()
    }
    for kind in RECORDS:
        documents[kind.FORMAT] = kind.__doc__.partition("\n")[0], schema_of_record(kind)
    texts = {}
    for name, (title, schema) in documents.items():
        whole = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title}
        whole |= {"$comment": f"Written by scripts/{Path(__file__).name}.", **schema}
        texts[f"{name}.json"] = in_lines(whole, 2) + "\n"
    return texts


def in_lines(value: Any, depth: int, indent: str = "") -> str:
    """JSON with a line for each key, down to `depth`."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    lines = (f'{inner}"{key}": {in_lines(each, depth - 1, inner)}' for key, each in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    for file_name, content in schemas().items():
        (FOLDER / file_name).write_text(content)
