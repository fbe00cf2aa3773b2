"""The origin of each kind of output, by which a second run into its folder is judged."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from segrely.core.errors import InputError
from segrely.core.runtime.files import parse_json
from segrely.core.runtime.resuming import MASK, Marks, Origin, fingerprint
from segrely.schemas.predictions.folder import MANIFEST, MAPS, PredictionFolder
from segrely.schemas.tables import read_table

if TYPE_CHECKING:
    from segrely.prep.intake.cohort import Findings, RawCase

_MOST_MASK_BYTES = 2**30


def mark(*values: object, paths: Iterable[Path] = ()) -> str:
    """Hash `values` and the files at `paths` into a short mark."""
    return fingerprint(paths, *values)[:16]


def model_of(weight_hashes: Iterable[str]) -> list[str]:
    """Give the mark of a model's weights in a list, which is empty where they are unknown."""
    return [mark(hashes)] if (hashes := sorted(set(weight_hashes))) else []


def origin_of_cohort(
    findings: "Findings", cases: Iterable["RawCase"], weight_hashes: Iterable[str] = ()
) -> Origin:
    """Mark the files of raw cases, and the weights of their model."""
    marks = {}
    for case in cases:
        digests = findings.inspections[case.files.name].digests
        marks[case.info.case] = {role: mark(digests[role]) for role in case.files.task.roles}
    return Origin(marks, model_of(weight_hashes))


def origin_of_masks(
    place: Path,
    masks: Mapping[str, Path | None],
    weight_hashes: Iterable[str] = (),
    marks: Mapping[str, Marks] | None = None,
) -> Origin:
    """Mark `masks`, which like further `marks` are by case. Without weights they tell the model."""
    models, cases = model_of(weight_hashes), {}
    for case, path in masks.items():
        cases[case] = dict((marks or {}).get(case, {}))
        if path and not models:
            cases[case][MASK] = mark_of_mask(path)
    return Origin(cases, models, "" if models else mark(str(place.resolve())))


def mark_of_mask(path: Path) -> str:
    """Mark a mask's file, unless it is huge or unreadable: its reader will refuse it then."""
    with suppress(InputError, OSError):
        if path.stat().st_size <= _MOST_MASK_BYTES:
            return mark(paths=[path])
    return ""


def origin_of_predictions(root: Path, folder: PredictionFolder) -> Origin:
    """Mark a folder of predictions by its weights or masks, and by the scans behind them."""
    names = folder.expected_samples()
    scans = {name: {"scans": str(c)} for name, c in checksums_in(root).items()}
    hashes = folder.inference.weight_hashes if folder.inference else ()
    return origin_of_masks(root, {name: folder.masks.get(name) for name in names}, hashes, scans)


def checksums_in(root: Path) -> dict[str, int]:
    """By case, the checksum of the scans behind a folder of predictions, if it has a manifest."""
    with suppress(InputError, LookupError, TypeError, AttributeError):
        samples = parse_json(root / MAPS / MANIFEST, fix="")["samples"]
        return {name: sample["checksum"] for name, sample in samples.items()}
    return {}


def stored_origin(table: Path | None, record: Path | None = None) -> Origin:
    """Read the origin of a folder whose journal names none from its cases' table and a record."""
    cases, models = [], []
    with suppress(InputError):
        rows = read_table(table, ["case"]) if table else []
        cases = [row["case"] for row in rows]
    with suppress(InputError, LookupError, TypeError, AttributeError):
        document = parse_json(record, fix="") if record else {}
        models = model_of(document.get("inference", document)["weight_hashes"])
    return Origin({case: {} for case in cases}, models)
