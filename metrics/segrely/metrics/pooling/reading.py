"""A file that a site sent, checked and held as arrays, so that a thousand fit in memory."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jsonschema_rs
import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Mask
from segrely.core.task.descriptions import task_in_field
from segrely.metrics.case.records import BIN_ROWS, FIRST_BIN
from segrely.metrics.decisions.strata import REVIEW_COSTS
from segrely.metrics.scores.reliability import BINS
from segrely.schemas.cohort.training import known_count
from segrely.schemas.documents import schema_of, validate_large
from segrely.schemas.predictors import primary
from segrely.schemas.results import sections, submission
from segrely.schemas.results.metrics import HISTOGRAM_BINS
from segrely.schemas.results.sections import RESULTS_VERSION, Head, Place, Section, digest_of
from segrely.schemas.results.submission import CURVES, SUBMISSION_FILE, Curve
from segrely.schemas.study import Study, study_from_document

_ASK_AGAIN = "Ask the site for the file as segrely wrote it."
# One copy of each place, which all results share.
_PLACES: dict[Place, Place] = {}


@dataclass(frozen=True, eq=False)
class Cells:
    """One section of one file: a row for each place, and in `values` an array for each field."""

    places: list[Place]
    values: Mapping[str, Array]
    # Withheld, or null for want of a map. Undefined values are no loss.
    is_lacking: Mask
    # From a submission, which leaves out cells that the site has.
    is_partial: bool = False

    @cached_property
    def index(self) -> dict[Place, int]:
        """The row of each place."""
        return {place: number for number, place in enumerate(self.places)}


@dataclass(frozen=True, eq=False)
class SiteFile:
    """A site's `submission.yaml` or `results.yaml` of one model, or its `comparison.yaml`."""

    source: str
    site: str
    model: str
    head: Head
    sections: Mapping[str, Cells]
    # Its counts of cases and patients. A comparison has none.
    cohort: Mapping[str, Any] = field(default_factory=dict)
    # For a submission, that of the results which it is taken from.
    format_version: int = RESULTS_VERSION
    inference: Mapping[str, Any] | None = None
    # Equal for the same references. Version 1 has none.
    cohort_check: int | None = None
    # In a comparison, the digests of its models' results.
    compared: list[str] | None = None
    # Of its content. None if all is withheld, when any two sites look alike.
    digest: str | None = None
    # Of scores that every case has, and so the same whatever else a site withholds.
    mask_digest: str | None = None
    is_medperf_record: bool = False
    # Whether MedPerf marks it as partial.
    model_failed: bool = False
    # By region and name, where the study asks for them.
    curves: Mapping[str, Mapping[str, Curve]] = field(default_factory=dict)
    curve_unit: str = ""

    @cached_property
    def study(self) -> Study:
        """The study that the site ran."""
        return study_from_document(self.head.study, Path(self.source))

    @cached_property
    def predictor(self) -> str:
        """The predictor whose mask the model submits."""
        return primary(place[0] for place in self.sections["scores"].places)

    @property
    def has_training_cases(self) -> bool:
        """Whether the model is known to have been trained on some of the cases."""
        return known_count(self.cohort["seen_in_training"]) > 0

    @property
    def has_8_bit_maps(self) -> bool:
        """Whether its model's maps have 8 bits, or in a comparison those of any model."""
        return sections.EIGHT_BIT_MAPS in self.cohort

    @property
    def lacks_masks(self) -> bool:
        """Whether the model failed, or left out some predictions."""
        return self.model_failed or bool(self.cohort["missing_predictions"])

    @property
    def is_comparison(self) -> bool:
        """Whether it holds differences between models, in place of one model's results."""
        return self.compared is not None


def site_file_of(document: Any, source: str, site: str = "", model: str = "") -> SiteFile:
    """Check the content of a site's file, of any kind and format version, and read it."""
    keys = document.keys() if isinstance(document, dict) else set()
    if not {"study", "analysis_hash"} <= keys or "sites" in keys:
        raise InputError(source, "it is no site's result.", f"Give each site's {SUBMISSION_FILE}.")
    try:
        found = _read(document, source, site, model)
        if not (curves := document.get(CURVES)):
            return found
        by_region = submission.curves_of(curves, found.study.regions)
        return replace(found, curves=by_region, curve_unit=curves["unit"])
    except (ValueError, csv.Error) as error:
        raise InputError(source, f"it is damaged: {error}.", _ASK_AGAIN) from error


def _read(document: dict[str, Any], source: str, site: str, model: str) -> SiteFile:
    is_partial, is_comparison = submission.is_submission(document), "compared" in document
    kind = "submission" if is_partial else "comparison" if is_comparison else "results"
    document = sections.with_inner_names(validate_large(document, kind, source), source)
    head = Head(*(document[each.name] for each in fields(Head)))
    layout = sections.COMPARISON_SECTIONS if is_comparison else sections.RESULT_SECTIONS
    if is_partial:
        cells = submission.cells_in(document)
        _require_known_names(cells, head, source)
        version = submission.RESULTS_VERSIONS[document["format_version"]]
        document = document | {"format_version": version}
        digests = document["digests"]["all"], document["digests"]["masks"]
    else:
        cells = {name: dict(each.cells(document.get(name, {}))) for name, each in layout.items()}
        if is_comparison:
            digests = ("".join(document["compared"]),) * 2
        else:
            digests = digest_of(document), digest_of(document, sections.OF_EVERY_CASE)
    arrays, budgets = {}, len(head.study["budgets"])
    for name, section in layout.items():
        try:
            arrays[name] = cells_of(section, cells[name], budgets, is_partial=is_partial)
        except ValueError as error:
            raise InputError(source, f"in {name}, {error}.", _ASK_AGAIN) from error
    if not (main := next(iter(arrays.values()))).places:
        raise InputError(source, "it holds no scores.", _ASK_AGAIN)
    keys = "cohort", "format_version", "inference", "cohort_check", "compared"
    given = {key: document[key] for key in keys if key in document}
    if not main.is_lacking.all():
        given["digest"], given["mask_digest"] = digests
    return SiteFile(source, site, model, head, arrays, **given)


def _require_known_names(cells: Mapping[str, Mapping[Place, Any]], head: Head, source: str) -> None:
    """Check a submission's cells, which its own schema sees as text, by that of the results."""
    regions = task_in_field(head.study.get("task"), "study.task").regions
    for name, own in cells.items():
        rows = [[*place, cell] for place, cell in own.items()]
        if error := next(_row_validator(name, regions).iter_errors(rows), None):
            row, depth, *in_cell = error.instance_path
            place = ".".join(map(str, [name, *rows[row][:depth], *in_cell]))
            is_name = depth < len(rows[row]) - 1
            said = f"{error.instance!r} is not one of the known names" if is_name else error.message
            raise InputError(source, f"at {place[:300]}: {said[-300:]}.", _ASK_AGAIN)


@cache
def _row_validator(section: str, regions: tuple[str, ...]) -> Any:
    """The check of a section as a list of rows, each the names of a place and then its cell."""
    schema = schema_of("results", regions)
    names, branch = [], schema["properties"][section]
    while "propertyNames" in branch:
        names.append(branch["propertyNames"])
        branch = branch["additionalProperties"]
    rows = {"items": {"prefixItems": [*names, branch]}, "$defs": schema["$defs"]}
    return jsonschema_rs.Draft202012Validator(rows)


def cells_of(
    section: Section, by_place: Mapping[Place, Any], budgets: int, *, is_partial: bool = False
) -> Cells:
    """Turn checked cells into arrays. Raises ValueError if their numbers cannot be right."""
    cells, numbers = by_place.values(), ("n", *section.numbers)
    table = np.array([[cell.get(name) for name in numbers] for cell in cells], float)
    values = dict(zip(numbers, table.reshape(len(cells), len(numbers)).T, strict=True))
    for name in section.lists:
        blank = [math.nan] * _width(section, name, budgets)
        rows = [cell.get(name) or blank for cell in cells]
        if any(len(row) != len(blank) for row in rows):
            raise ValueError(f"each {name} must hold {len(blank)} numbers")
        values[name] = np.array(rows, float).reshape(len(cells), len(blank))
    if any(np.isinf(each).any() for each in values.values()):
        raise ValueError("it holds an infinite number")
    if "sd" in values:
        is_spread = (values["n"] > 1) & ~np.isnan(values["mean"])
        if not (values["sd"][is_spread] >= 0).all():
            raise ValueError("a mean of several values has no SD")
    is_lacking = np.array([cell.get("reason", "undefined") != "undefined" for cell in cells], bool)
    places = [_PLACES.setdefault(place, place) for place in by_place]
    return Cells(places, values, is_lacking, is_partial)


def _width(section: Section, name: str, budgets: int) -> int:
    fixed = {"histogram": HISTOGRAM_BINS, **dict.fromkeys(BIN_ROWS, BINS - FIRST_BIN)}
    return fixed.get(name, len(REVIEW_COSTS) if "miss_cost" in section.levels else budgets)
