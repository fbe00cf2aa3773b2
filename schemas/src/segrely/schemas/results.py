"""The results: the columns of `cases.csv`, and the aggregates of `results.yaml`."""

import hashlib
import json
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from segrely.core.version import VERSION
from segrely.schemas.documents import validate_large
from segrely.schemas.metrics import METRICS
from segrely.schemas.predictions import Inference
from segrely.schemas.records import FORMAT_VERSION, Record, Sha256
from segrely.schemas.sections import RESULT_SECTIONS
from segrely.schemas.study import Study

RESULTS_FILE, COMPARISON_FILE, POOLED_FILE = "results.yaml", "comparison.yaml", "pooled.yaml"
# The first is also that of `pooled.yaml`. Version 1 has resampled intervals, and lets missing
# predictions drop out. Version 2 penalises them in effects too, and lacks `baseline` and `harmed`.
RESULTS_VERSION, COMPARISON_VERSION = 3, 2
VERDICTS_FILE = "verdicts.csv"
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


@dataclass(frozen=True)
class Provenance:
    """What made a result. `inference` is None for predictions without a manifest."""

    study: Study
    inference: Inference | None
    synthetic: bool
    skipped_cases: int = 0
    # Those of which the cohort's check warned.
    doubtful_cases: int = 0

    def as_record(self) -> "ProvenanceFile":
        return ProvenanceFile(
            **head_of(self.study, self.synthetic).as_fields(), inference=self.inference
        )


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
    inference: Inference | None

    def as_document(self) -> dict[str, Any]:
        own = self.inference.as_document() if self.inference else {"format_version": FORMAT_VERSION}
        inference = self.inference and self.inference.as_fields()
        return super().as_document() | {
            "format_version": own["format_version"],
            "inference": inference,
        }


def results_file_in(folder: Path) -> Path:
    """In `local`, or else at the top, as in MedPerf's local outputs and in older folders."""
    inner = folder / LOCAL / RESULTS_FILE
    return inner if inner.exists() else folder / RESULTS_FILE


def head_of(study: Study, synthetic: bool) -> Head:
    return Head(
        VERSION, study.as_document(), study.preparation_hash, study.analysis_hash, synthetic
    )


def results_text(document: dict[str, Any], schema: str) -> str:
    """The closed schema is checked first, so that nothing unforeseen can leave."""
    return yaml.dump(
        validate_large(document, schema, f"{schema}.yaml"),
        Dumper=_Dumper,
        sort_keys=False,
        # A submission is for reading, a row to a line.
        default_flow_style=False if schema == "submission" else None,
        width=2**16,
    )


def digest_of(results: dict[str, Any], metrics: Container[str] | None = None) -> str:
    """Of the scores alone, and the same after a trip through MedPerf's database."""
    cells = sorted(
        (place, cell["n"], cell["mean"] + 0.0)
        for place, cell in RESULT_SECTIONS["scores"].cells(results["scores"])
        if cell["mean"] is not None and (metrics is None or place[-1] in metrics)
    )
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True
