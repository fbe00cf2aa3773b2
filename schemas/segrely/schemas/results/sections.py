"""The shape of results: the columns of `cases.csv`, and the sections of `results.yaml`."""

import hashlib
import json
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from segrely.core import VERSION
from segrely.core.task.descriptions import task_in_field
from segrely.core.task.units import Units
from segrely.schemas.documents import validate_large
from segrely.schemas.predictions.records import Inference
from segrely.schemas.records import FORMAT_VERSION, Record, Sha256
from segrely.schemas.results.metrics import METRICS, TIE_COLUMNS, names_in_files
from segrely.schemas.results.raters import RATER_COLUMNS
from segrely.schemas.study import Study

WITHHELD = "withheld"
REASONS = (WITHHELD, "no_probabilities", "no_disagreement_map", "no_brain_mask", "undefined")
# How a section's cells are pooled.
MOMENTS, BINS, RATIO, WEIGHTED, CORRELATION = "moments", "bins", "ratio", "weighted", "correlation"
# `patients` and `se` are left out where each patient has one value.
_MOMENTS = ("mean", "sd", "mean_low", "mean_high", "patients", "se")
# Where predictions are missing, the cells of Dice count them, and effects the pairs that they lack.
_COUNTED = (*_MOMENTS, "missing")
_BARE_MOMENTS = ("mean", "sd", "patients", "se")
# A level against the other patients of its site. `both` counts those with cases on both sides.
CONTRASTS = "contrasts"
_TESTS = ("wins", "losses", "p", "p_holm")
# An effect over all regions leaves out those that too few patients have, and counts them so.
RARE_REGIONS = "rare_regions"
CONTRAST_FIELDS = (
    *("mean", "patients", "se", "difference", "others", "others_se", "both", RARE_REGIONS),
)
RISE_FIELDS = (
    *("patients", "mean", "se", "clean_n", "clean_mean", "clean_se", "covariance"),
    *("missing", "vanished", RARE_REGIONS),
)
_CELL = ("predictor", "condition", "region")
_POLICY = (*_CELL, "domain", "scope", "unit", "policy", "signal")

# What a corruption really did: the fields of `Strength`.
STRENGTHS = ("change", "bias_swing")

Place = tuple[str, ...]

RESULTS_FILE, COMPARISON_FILE, POOLED_FILE = "results.yaml", "comparison.yaml", "pooled.yaml"
# The first is also that of `pooled.yaml`. Version 1 has resampled intervals, and lets missing
# predictions drop out. Version 2 penalises them in effects too, and lacks `baseline` and `harmed`.
RESULTS_VERSION, COMPARISON_VERSION = 3, 2
VERDICTS_FILE = "verdicts.csv"
LIMITS_FILE = "limits.csv"
SIZES_FILE = "sample_sizes.csv"
# In verdicts: the federation, and a site and model that have not been given names.
ALL_SITES, THIS_SITE, DEFAULT_MODEL = "all", "local", "model"
LOCAL, CASES_FILE, PROVENANCE_FILE = "local", "cases.csv", "provenance.json"

# Scores that no site withholds while it sends any.
OF_EVERY_CASE = ("dice", "hd95", "volume_error_mm3")
CASE_KEYS = ("case", "condition", "predictor", "region")
CASE_NUMBERS = (
    *METRICS,
    *("member_dice", "reference_volume_mm3", "predicted_volume_mm3", "relevant_voxels"),
    *("reference_components", "reference_largest_share"),
)
CASE_FACTS = ("patient", "group", "population", "fold", "convention", "format_version")
CASE_COLUMNS = (*CASE_KEYS, "status", *CASE_NUMBERS, "seen_in_training", *CASE_FACTS)
# A further column, where some reference holds the ignore label.
IGNORED_VOXELS = "ignored_voxels"
EVERY_CASE_COLUMN = (*CASE_COLUMNS, IGNORED_VOXELS, *TIE_COLUMNS, *RATER_COLUMNS)
# In `cohort`, true or absent. A count or a share would be a further number for a model to choose.
EIGHT_BIT_MAPS = "eight_bit_maps"


@dataclass(frozen=True)
class Section:
    """A tree of listed names with aggregates as leaves. The JSON Schemas and pooling follow it."""

    levels: tuple[str, ...]
    pooling: str
    # Numbers beside `n`. The first is null where the cell has no value.
    numbers: tuple[str, ...]
    lists: tuple[str, ...] = ()
    # For `WEIGHTED`: each value, and the fields that may weigh it. The first that it has does.
    weights: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Its means are of scores, which have bounds, and not of their differences.
    holds_scores: bool = False

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The names in a cell, with its main value first."""
        return (*self.weights, *(f for f in (*self.numbers, *self.lists) if f not in self.weights))

    def cells(self, tree: Mapping[str, Any]) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Each leaf of the tree, with the names that lead to it."""
        branches: list[tuple[Place, Any]] = [((), tree)]
        for _ in self.levels:
            branches = [((*at, key), b) for at, branch in branches for key, b in branch.items()]
        return iter(branches)


def _by_cases(levels: tuple[str, ...], *names: str, lists: bool = False) -> Section:
    weights = dict.fromkeys(names, ("n",))
    return Section(levels, WEIGHTED, () if lists else names, names if lists else (), weights)


def _of_scores(levels: tuple[str, ...], numbers: tuple[str, ...], *lists: str) -> Section:
    return Section(levels, MOMENTS, numbers, lists, holds_scores=True)


_SCORES = (*_CELL, "metric")
_BY_ERRORS = dict.fromkeys(("capture", "err"), ("errors", "n"))
RESULT_SECTIONS = {
    "scores": _of_scores(_SCORES, _COUNTED, "histogram"),
    "scores_reference_present": _of_scores(_SCORES, _MOMENTS),
    "scores_without_tail": _of_scores(_SCORES, _MOMENTS),
    "scores_all_regions": _of_scores(("predictor", "condition", "metric"), _COUNTED),
    "scores_by_population": _of_scores(("population", *_SCORES), _BARE_MOMENTS),
    "scores_by_group": _of_scores(("group", *_SCORES), _BARE_MOMENTS),
    "subgroups": Section(("group", "metric"), CONTRASTS, CONTRAST_FIELDS),
    # Of the submitted mask on clean scans, in the cases with two raters or more.
    "raters": Section(("region", "metric"), MOMENTS, (*_MOMENTS, "harmed")),
    "pooled_ece": Section(_CELL, BINS, ("ece", "lost"), ("voxels", "confidence", "correct")),
    "paired": Section(_SCORES[1:], MOMENTS, (*_COUNTED, *_TESTS)),
    "mirroring": Section(_SCORES, MOMENTS, _COUNTED),
    "baseline": _of_scores(("predictor", "region", "metric"), (*_BARE_MOMENTS, "missing")),
    "change": Section(_SCORES, MOMENTS, (*_COUNTED, "harmed", RARE_REGIONS)),
    "rise": Section(_SCORES, RATIO, ("percent", "percent_low", "percent_high", *RISE_FIELDS)),
    "robustness": Section(("predictor", "kind"), MOMENTS, (*_COUNTED, RARE_REGIONS)),
    "strength": Section(("condition", "measure"), MOMENTS, _BARE_MOMENTS),
    "deferral": Section(_POLICY, WEIGHTED, ("errors",), ("capture", "err"), _BY_ERRORS),
    "deferral_headline": Section(_POLICY, WEIGHTED, ("capture", "err", "errors"), (), _BY_ERRORS),
    "strata": _by_cases((*_CELL, "stratum", "signal"), "capture", lists=True),
    "error_shares": _by_cases((*_CELL, "stratum"), "share"),
    "chow": _by_cases((*_CELL, "domain", "miss_cost"), "deferred", "capture", "err", lists=True),
    "sensitivity": _by_cases((*_CELL, "factor", "setting", "signal"), "value"),
    "failure_correlations": Section(
        ("predictor", "feature"), CORRELATION, ("rho", "rho_low", "rho_high", "controls")
    ),
    "failure_contrasts": _by_cases(("predictor", "percentile", "feature"), "effect"),
    "warning": Section(
        ("predictor", "condition", "task", "signal"),
        WEIGHTED,
        ("auroc", "pairs"),
        weights={"auroc": ("pairs",)},
    ),
    "warning_risk": _by_cases(("predictor", "condition", "signal"), "aurc", "aurc_random"),
}
# `segrely compare`'s. Models are numbered, and a difference is the first minus the second.
_PAIR = ("first", "second", *_SCORES[1:])
COMPARISON_SECTIONS = {"differences": Section(_PAIR, MOMENTS, (*_MOMENTS, *_TESTS))}


def put(tree: dict[str, Any], place: Place, cell: dict[str, Any]) -> None:
    """Set a leaf of a tree, and make the branches that lead to it."""
    for key in place[:-1]:
        tree = tree.setdefault(key, {})
    tree[place[-1]] = cell


@dataclass(frozen=True)
class Provenance:
    """What made a result. `inference` is None for predictions without a manifest."""

    study: Study
    inference: Inference | None
    synthetic: bool
    skipped_cases: int = 0
    # Those of which the cohort's check warned.
    doubtful_cases: int = 0
    # Whether each case is one slice, and so was scored in 2-D.
    is_flat: bool = False
    # Whether another program's masks reached beyond their field of view, and were cut to it.
    was_cut: bool = False

    def as_record(self) -> "ProvenanceFile":
        """The content of provenance.json."""
        head = head_of(self.study, self.synthetic)
        return ProvenanceFile(**head.as_fields(), inference=self.inference, was_cut=self.was_cut)


@dataclass(frozen=True)
class Head(Record):
    """How each file of results begins."""

    segrely_version: str
    study: dict[str, Any]
    preparation_hash: Sha256
    analysis_hash: Sha256
    synthetic: bool


@dataclass(frozen=True)
class ProvenanceFile(Head):
    """local/provenance.json: the head of results.yaml, with the weights' hashes."""

    FORMAT = "provenance"
    LATER = ("was_cut",)
    inference: Inference | None
    was_cut: bool = False

    def as_document(self) -> dict[str, Any]:
        """The file's content, in the format version that its inference needs."""
        own = self.inference.as_document() if self.inference else {"format_version": FORMAT_VERSION}
        version, inference = own["format_version"], self.inference and self.inference.as_fields()
        version = 3 if self.was_cut else version
        return super().as_document() | {"format_version": version, "inference": inference}


def own_case_columns(units: Units) -> set[str]:
    """The names that `cases.csv` keeps for itself, and that no column of `cohort.csv` may take."""
    return set(map(units.column, EVERY_CASE_COLUMN))


def results_file_in(folder: Path) -> Path:
    """Where results.yaml lies: in `local`, or else at the top, as in MedPerf's local outputs."""
    inner = folder / LOCAL / RESULTS_FILE
    return inner if inner.exists() else folder / RESULTS_FILE


def head_of(study: Study, synthetic: bool) -> Head:
    """The head of the results of a study."""
    hashes = study.preparation_hash, study.analysis_hash
    return Head(VERSION, study.as_document(), *hashes, synthetic)


def results_text(document: dict[str, Any], schema: str) -> str:
    """Results as YAML. The closed schema is checked first, so that nothing unforeseen can leave."""
    return yaml.dump(
        validate_large(_in_units(document, schema), schema, f"{schema}.yaml"),
        Dumper=_Dumper,
        sort_keys=False,
        # A submission is for reading, a row to a line.
        default_flow_style=False if schema == "submission" else None,
        width=2**16,
    )


def _in_units(document: dict[str, Any], schema: str) -> dict[str, Any]:
    units = _units_of(document, f"{schema}.yaml")
    if schema != "submission":
        return _with_scores_named(document, names_in_files(units))
    # It holds no size, but its tables say what they are.
    tables = {k: own for k, own in document.items() if isinstance(own, dict) and "about" in own}
    return document | {k: own | {"about": units.worded(own["about"])} for k, own in tables.items()}


def with_inner_names(document: dict[str, Any], source: str) -> dict[str, Any]:
    """Valid results as they were before `results_text` named their scores in the task's units."""
    names = names_in_files(_units_of(document, source))
    return _with_scores_named(document, {own: name for name, own in names.items()})


def _units_of(document: Mapping[str, Any], source: str) -> Units:
    return task_in_field(document["study"].get("task"), source).units


def _with_scores_named(tree: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    if not names:
        return tree
    return {
        names.get(key, key): _with_scores_named(each, names) if isinstance(each, dict) else each
        for key, each in tree.items()
    }


def digest_of(results: dict[str, Any], metrics: Container[str] | None = None) -> str:
    """A hash of the scores alone, which is the same after a trip through MedPerf's database."""
    cells = sorted(
        (place, cell["n"], cell["mean"] + 0.0)
        for place, cell in RESULT_SECTIONS["scores"].cells(results["scores"])
        if cell["mean"] is not None and (metrics is None or place[-1] in metrics)
    )
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes a repeated value out each time, without YAML's aliases."""

    def ignore_aliases(self, data: object) -> bool:
        """Write every value out in full, even one that is repeated."""
        return True
