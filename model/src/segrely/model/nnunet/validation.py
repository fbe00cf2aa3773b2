"""The cases that a stock nnU-Net was trained on, by what its training left beside the weights.

Each fold names the cases that it held out in `validation/`, and those trained the other folds.
`fold_all` validates on its own training cases. The whole split is in `splits_final.json`.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

from segrely.core.cases.case_files import default_patient
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import read_text
from segrely.schemas.splits import CaseIdentity, MemberSplit, label_sizes

VALIDATION, SUMMARY, FINAL_SPLITS = "validation", "summary.json", "splits_final.json"

Cases = dict[str, CaseIdentity]


def stock_split(checkpoint: Path, read: dict[Path, Cases]) -> MemberSplit | None:
    """None if nothing names a case. `read` keeps the folders that other members have read."""
    fold = checkpoint.parent.absolute()
    results = fold.parent

    def cases_in(folder: Path) -> Cases:
        if folder not in read:
            read[folder] = _validated_in(folder)
        return read[folder]

    # The configurations and trainers of a dataset share its cases.
    siblings = results.parent.glob("*__*__*") if results.parent.match("Dataset[0-9]*") else ()
    everyone: Cases = {}
    for each in (*sorted(siblings), results):
        for folder in sorted([*each.glob(f"fold_*/{VALIDATION}"), *each.glob("crossval_results*")]):
            everyone |= cases_in(folder)
    with _parsed(results / "dataset.json") as dataset:
        count = int(dataset.get("numTraining") or 0)
        everyone = {name: _named(name) for name in _listed_in(dataset)} | everyone
    own, number = cases_in(fold / VALIDATION), fold.name.removeprefix("fold_")
    splits = _final_splits(results)
    if number == "all":
        # Its summary is written last, so it lists them all.
        is_listed = bool(own) and (fold / VALIDATION / SUMMARY).is_file()
        names = {name for split in splits for side in split for name in side}
        everyone = own if is_listed else {name: _named(name) for name in names} | everyone
        is_whole = is_listed or 0 < count <= len(everyone)
        return MemberSplit(None, None, (*everyone.values(),), (), is_whole) if everyone else None
    # A splits file that disagrees with the fold's own validation is of another training.
    if int(number) < len(splits) and own.keys() <= set(splits[int(number)][1]):
        training, held_out = (
            tuple(everyone.get(name) or _named(name) for name in side)
            for side in splits[int(number)]
        )
        return MemberSplit(int(number), None, training, held_out)
    training = tuple(case for name, case in everyone.items() if name not in own)
    is_whole = 0 < count <= len(everyone)
    return (
        MemberSplit(int(number), None, training, (*own.values(),), is_whole) if everyone else None
    )


def _validated_in(folder: Path) -> Cases:
    """An exported zip has the summary alone, and a stopped validation only masks."""
    stems = (image_stem(path.name) for path in folder.glob("[!.]*"))
    cases = {name: _named(name) for name in stems if name}
    with _parsed(folder / SUMMARY) as summary:
        for row in summary.get("metric_per_case", ()):
            case = _named(_case_of(row.get("prediction_file") or row["reference_file"]))
            cases[case.case] = replace(case, sizes=_sizes_in(row.get("metrics", {})))
    return cases


def _sizes_in(metrics: dict[str, dict[str, float]]) -> tuple[int, ...] | None:
    """The keys are labels, such as `2`, or regions, such as `(1, 2, 3)`."""
    try:
        first = next(iter(metrics.values()), {})
        counts = [int(each["n_ref"]) for each in metrics.values()]
        voxels = sum(int(first[key]) for key in ("TP", "FP", "FN", "TN"))
    except LookupError:
        return None
    if any("," in key for key in metrics):  # Nested regions differ by one label each.
        counts = [outer - inner for inner, outer in pairwise([0, *sorted(counts)])]
    return label_sizes(voxels, counts)


def _listed_in(dataset: dict[str, Any]) -> list[str]:
    """nnU-Net's `dataset` is keyed by case, and the Decathlon's `training` lists files."""
    by_case, files = dataset.get("dataset"), dataset.get("training")
    if isinstance(by_case, dict):
        return list(by_case)
    rows = files if isinstance(files, list) else []
    return [_case_of(row["label"]) for row in rows if isinstance(row, dict) and "label" in row]


def _final_splits(results: Path) -> list[tuple[list[str], list[str]]]:
    """From a copy with the model, or from `nnUNet_preprocessed` beside `nnUNet_results`."""
    dataset = results.parent
    preprocessed = dataset.parent.parent / "nnUNet_preprocessed" / dataset.name
    for folder in (results, dataset, preprocessed):
        if (folder / FINAL_SPLITS).is_file():
            with _parsed(folder / FINAL_SPLITS) as splits:
                return [([*map(str, s["train"])], [*map(str, s["val"])]) for s in splits]
    return []


def _named(case: str) -> CaseIdentity:
    return CaseIdentity(case, default_patient(case))


def _case_of(file: str) -> str:
    name = PureWindowsPath(file).name  # That takes both kinds of slash.
    return image_stem(name) or name


@contextmanager
def _parsed(path: Path) -> Iterator[Any]:
    """Empty if there is no such file. nnU-Net writes NaN, which `parse_json` would refuse."""
    try:
        yield json.loads(read_text(path)) if path.is_file() else {}
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        cause = f"it is not a usable nnU-Net v2 {path.name} ({type(e).__name__}: {e})."
        raise InputError(path, cause, "Restore the file that nnU-Net wrote.") from e
