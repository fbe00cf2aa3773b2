"""Finding the checkpoints in nnU-Net's results folders or zips, and the cases that each saw."""

import json
import logging
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import gettempdir
from typing import Any

from segrely.core.cases.case_files import default_patient
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import files_under, parse_json, read_text, scratch_beside
from segrely.model.passes.postprocessing import POSTPROCESSING_FILES
from segrely.schemas.cohort import training
from segrely.schemas.cohort.training import CARD_FILE, SPLITS_FILE, CaseIdentity, MemberSplit
from segrely.schemas.predictions.records import MAX_MEMBERS

_VALIDATION, _SUMMARY, _FINAL_SPLITS = "validation", "summary.json", "splits_final.json"
_Cases = dict[str, CaseIdentity]
CHECKPOINT_NAME = "checkpoint_final.pth"
PICTURE_READER = "NaturalImage2DIO"
_USUAL = "3d_fullres"
DESCRIPTIONS = ("plans.json", "dataset.json")
_NEEDED = (*DESCRIPTIONS, CARD_FILE, _SUMMARY, _FINAL_SPLITS, *POSTPROCESSING_FILES)
# Weights hardly shrink, so an archive that grows this much holds something else.
_MAX_GROWTH, _FREE_BYTES = 100, 2**26

log = logging.getLogger(__name__)


def find_checkpoints(models: Sequence[Path]) -> list[Path]:
    """One checkpoint per fold folder, models in the order given and folds by number.

    A folder that `train` wrote gives the default members of its card.
    """
    if not models:
        raise InputError("--model", "no model was given.", "Give an nnU-Net results folder.")
    checkpoints = [checkpoint for model in models for checkpoint in _checkpoints_of(model)]
    if len(checkpoints) > MAX_MEMBERS:
        cause = f"it gives {len(checkpoints)} members."
        raise InputError("--model", cause, f"Give at most {MAX_MEMBERS}.")
    return checkpoints


def find_splits(models: Sequence[Path]) -> list[tuple[Path, MemberSplit | None]]:
    """Each member's checkpoint, in order, with the cases it saw if anything tells."""
    read: dict[Path, _Cases] = {}
    paths = find_checkpoints(models)
    return [(path, training.split_of(path) or _stock_split(path, read)) for path in paths]


def _checkpoints_of(model: Path) -> list[Path]:
    if not model.is_dir():
        cause = "no such folder."
        raise InputError(model, cause, "Give an nnU-Net results folder, or its exported zip.")
    if _is_trained(model):
        return training.default_checkpoints(model)
    # `rglob` finds an empty fold, and `files_under` one behind a link.
    files = list(files_under(model))
    below = {*model.rglob("fold_*"), *(path.parent for path in files)} - {model}
    marks = [path.parent for path in files if path.name == CARD_FILE]
    marks += [path.parent.parent for path in files if path.match(SPLITS_FILE)]
    trained = {root for root in marks if root.is_relative_to(model) and _is_trained(root)}
    folders = (model.resolve(), *(f for f in below if trained.isdisjoint(f.parents)))
    folds = [f for f in folders if f.is_dir() and re.fullmatch(r"fold_(\d+|all)", f.name)]
    if not folds and not trained:
        fix = f"Give the folder that holds plans.json, dataset.json and fold_N/{CHECKPOINT_NAME}."
        raise InputError(model, "it holds no nnU-Net v2 model.", fix)
    folds = _without_fold_all(_of_one_configuration(folds, model))
    for fold in folds:
        if not (fold / CHECKPOINT_NAME).is_file():
            for other in sorted(fold.glob("checkpoint_*.pth"))[:1]:
                raise InputError(
                    fold,
                    f"it has {other.name} but no {CHECKPOINT_NAME}, as after a stopped training.",
                    f"Finish the training, or copy that file to {CHECKPOINT_NAME} to run it.",
                )
            fix = "Finish its training, or give each finished fold folder as a --model of its own."
            raise InputError(fold, f"it has no {CHECKPOINT_NAME}.", fix)
    found = {fold: [fold / CHECKPOINT_NAME] for fold in folds}
    found |= {root: training.default_checkpoints(root) for root in trained}
    return [path for folder in sorted(found, key=_numbers_in_order) for path in found[folder]]


def _of_one_configuration(paths: Sequence[Path], model: Path) -> list[Path]:
    """Keep one configuration: nnU-Net stores all side by side, and they are no ensemble."""
    found = {
        path: match[1]
        for path in paths
        if (match := re.match(r".*__[^/]+__([^/]+)/fold_(\d+|all)\b", path.as_posix()))
    }
    if len(names := sorted(set(found.values()))) < 2:
        return list(paths)
    if _USUAL in names:
        chosen = _USUAL
    elif len(last := set(names) - {_previous_stage(*each) for each in found.items()}) == 1:
        chosen = last.pop()
    else:
        cause = f"it holds the configurations {', '.join(names)}."
        raise InputError(model, cause, "Give the folder of one, unpacked if it is in a zip.")
    log.warning(
        "%s: of its configurations %s, only %s runs. For another, give its folder.",
        *(model, ", ".join(names), chosen),
    )
    return [path for path in paths if found.get(path, chosen) == chosen]


def _without_fold_all(folds: Sequence[Path]) -> list[Path]:
    """Leave `fold_all` out beside numbered folds: it saw the cases that each of them held out."""
    numbered = [fold for fold in folds if fold.name != "fold_all"]
    if 0 < len(numbered) < len(folds):
        log.warning("fold_all is left out beside numbered folds. To run it, give its own folder.")
    return numbered or list(folds)


def _previous_stage(fold: Path, configuration: str) -> str:
    """The stage before this one in a cascade. Damaged plans are reported on loading."""
    with suppress(InputError, LookupError, TypeError):
        plans = parse_json(fold.parent / "plans.json", fix="")
        return str(plans["configurations"][configuration]["previous_stage"])
    return ""


def _is_trained(folder: Path) -> bool:
    """Whether `train` wrote it. Another tool's card may have the same name."""
    card = folder / CARD_FILE
    if (folder / SPLITS_FILE).is_file() and not card.is_file():
        fix = "Repeat the `segrely train` command, which goes on where it stopped."
        raise InputError(folder, "its training has not finished.", fix)
    written = training.FOLDS, training.SEEDS, SPLITS_FILE
    return card.is_file() and any((folder / name).exists() for name in written)


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


@contextmanager
def unpacked(models: Sequence[Path]) -> Iterator[list[Path]]:
    """Give `models`, with each zip replaced by a temporary folder of the same name."""
    if not any(model.is_file() for model in models):
        yield list(models)
        return
    # A zip may name the patients that it was trained on.
    with scratch_beside(Path(gettempdir(), "segrely-models")) as scratch:
        zips = {Path(scratch, str(n), m.name): m for n, m in enumerate(models)}
        try:
            yield [_unpack(m, folder) if m.is_file() else m for folder, m in zips.items()]
        except InputError as error:
            # Name the zip, and not a folder that is about to vanish.
            for folder, model in zips.items():
                if Path(error.source).is_relative_to(folder):
                    error.source = model / Path(error.source).relative_to(folder)
            raise


def _unpack(model: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    try:
        with zipfile.ZipFile(model) as archive:
            names = [name for name in archive.namelist() if _is_needed(PurePosixPath(name))]
            masks = [name for name in archive.namelist() if _names_a_case(PurePosixPath(name))]
            _require_harmless([archive.getinfo(name) for name in names + masks], model, folder)
            archive.extractall(folder, names + masks)
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        fix = "Give an nnU-Net results folder, or the zip of nnUNetv2_export_model_to_zip."
        raise InputError(model, f"it cannot be unpacked as a zip file ({error}).", fix) from error
    if not names:  # A checkpoint is itself a zip file.
        cause = "it holds no nnU-Net v2 model."
        raise InputError(model, cause, "Give the results folder, or its exported zip.")
    return folder


def _is_needed(entry: PurePosixPath) -> bool:
    return entry.name in _NEEDED or entry.match(SPLITS_FILE) or entry.match("checkpoint_*.pth")


def _names_a_case(entry: PurePosixPath) -> bool:
    return entry.match(f"fold_*/{_VALIDATION}/*") and bool(image_stem(entry.name, True))


def _require_harmless(members: Sequence[zipfile.ZipInfo], model: Path, folder: Path) -> None:
    """Refuse a zip that escapes or is too large. zipfile makes no links, and keeps to sizes."""
    export_again = "Export the model again with nnUNetv2_export_model_to_zip."
    for name in (PurePosixPath(member.filename) for member in members):
        if name.is_absolute() or ".." in name.parts:
            raise InputError(model, f"its entry {name} lies outside its folder.", export_again)
    size = sum(member.file_size for member in members)
    if size > _MAX_GROWTH * model.stat().st_size + _FREE_BYTES:
        cause = f"it would unpack to {size:,} bytes, over {_MAX_GROWTH} times its size."
        raise InputError(model, cause, export_again)
    if size > shutil.disk_usage(folder).free:
        cause = f"it unpacks to {size:,} bytes, for which the temporary folder has no room."
        raise InputError(model, cause, "Set TMPDIR to a larger disk, or give the unpacked folder.")


def _stock_split(checkpoint: Path, read: dict[Path, _Cases]) -> MemberSplit | None:
    """The cases that a stock training saw, by what it left. None if nothing names a case.

    Each fold names the cases that it held out in `validation/`, and those trained the other folds.
    `fold_all` validates on its own training cases. `read` keeps the folders already read.
    """
    fold = checkpoint.parent.absolute()
    results = fold.parent

    def cases_in(folder: Path) -> _Cases:
        if folder not in read:
            read[folder] = _validated_in(folder)
        return read[folder]

    # The configurations and trainers of a dataset share its cases.
    siblings = results.parent.glob("*__*__*") if results.parent.match("Dataset[0-9]*") else ()
    everyone: _Cases = {}
    for each in (*sorted(siblings), results):
        validated = [*each.glob(f"fold_*/{_VALIDATION}"), *each.glob("crossval_results*")]
        for folder in sorted(validated):
            everyone |= cases_in(folder)
    with _parsed(results / "dataset.json") as dataset:
        count = int(dataset.get("numTraining") or 0)
        everyone = {name: _named(name) for name in _listed_in(dataset)} | everyone
    own, number = cases_in(fold / _VALIDATION), fold.name.removeprefix("fold_")
    splits = _final_splits(results)
    if number == "all":
        # Its summary is written last, so it lists them all.
        is_listed = bool(own) and (fold / _VALIDATION / _SUMMARY).is_file()
        names = {name for split in splits for side in split for name in side}
        everyone = own if is_listed else {name: _named(name) for name in names} | everyone
        is_whole = is_listed or 0 < count <= len(everyone)
        return MemberSplit(None, None, (*everyone.values(),), (), is_whole) if everyone else None
    # A splits file that disagrees with the fold's own validation is of another training.
    if int(number) < len(splits) and own.keys() <= set(splits[int(number)][1]):
        seen, held_out = (
            tuple(everyone.get(name) or _named(name) for name in side)
            for side in splits[int(number)]
        )
        return MemberSplit(int(number), None, seen, held_out)
    seen = tuple(case for name, case in everyone.items() if name not in own)
    is_whole = 0 < count <= len(everyone)
    return MemberSplit(int(number), None, seen, (*own.values(),), is_whole) if everyone else None


def _validated_in(folder: Path) -> _Cases:
    """The cases of a validation: a zip has only their summary, and a stopped one only masks."""
    stems = (image_stem(path.name, True) for path in folder.glob("[!.]*"))
    cases = {name: _named(name) for name in stems if name}
    with _parsed(folder / _SUMMARY) as summary:
        for row in summary.get("metric_per_case", ()):
            case = _named(_case_of(row.get("prediction_file") or row["reference_file"]))
            cases[case.case] = replace(case, sizes=_sizes_in(row.get("metrics", {})))
    return cases


def _sizes_in(metrics: dict[str, dict[str, float]]) -> tuple[int, ...] | None:
    """A case's label sizes. The keys are labels, such as `2`, or regions, such as `(1, 2, 3)`."""
    try:
        first = next(iter(metrics.values()), {})
        counts = [int(each["n_ref"]) for each in metrics.values()]
        voxels = sum(int(first[key]) for key in ("TP", "FP", "FN", "TN"))
    except LookupError:
        return None
    if any("," in key for key in metrics):  # Nested regions differ by one label each.
        counts = [outer - inner for inner, outer in pairwise([0, *sorted(counts)])]
    return training.label_sizes(voxels, counts)


def _listed_in(dataset: dict[str, Any]) -> list[str]:
    """The cases that nnU-Net's `dataset` is keyed by, or whose files the Decathlon lists."""
    by_case, files = dataset.get("dataset"), dataset.get("training")
    if isinstance(by_case, dict):
        return list(by_case)
    rows = files if isinstance(files, list) else []
    return [_case_of(row["label"]) for row in rows if isinstance(row, dict) and "label" in row]


def _final_splits(results: Path) -> list[tuple[list[str], list[str]]]:
    """Each fold's two sides, from beside the model or from `nnUNet_preprocessed`."""
    dataset = results.parent
    preprocessed = dataset.parent.parent / "nnUNet_preprocessed" / dataset.name
    for folder in (results, dataset, preprocessed):
        if (folder / _FINAL_SPLITS).is_file():
            with _parsed(folder / _FINAL_SPLITS) as splits:
                return [([*map(str, s["train"])], [*map(str, s["val"])]) for s in splits]
    return []


def _named(case: str) -> CaseIdentity:
    return CaseIdentity(case, default_patient(case))


def _case_of(file: str) -> str:
    name = PureWindowsPath(file).name  # That takes both kinds of slash.
    return image_stem(name, True) or name


@contextmanager
def _parsed(path: Path) -> Iterator[Any]:
    """A JSON file's content, or {} without it. `parse_json` would refuse nnU-Net's NaN."""
    try:
        yield json.loads(read_text(path)) if path.is_file() else {}
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        cause = f"it is not a usable nnU-Net v2 {path.name} ({type(e).__name__}: {e})."
        raise InputError(path, cause, "Restore the file that nnU-Net wrote.") from e
