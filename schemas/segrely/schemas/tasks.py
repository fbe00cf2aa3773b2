"""Reading a task from its file, and settling which task a command works on."""

import difflib
import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from segrely.core.cases.photo_folders import are_grey, photos_in
from segrely.core.cases.quality import OTHER_NAMES, how_to_accept
from segrely.core.errors import InputError, listed
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import PathLike, entries_under, parse_json
from segrely.core.task import datasets, descriptions
from segrely.core.task.brats import BRATS, CHANNELS, tissue_named
from segrely.core.task.datasets import DATASET_FILE
from segrely.core.task.descriptions import (
    TASK_KEYS,
    as_photos,
    document_of,
    folded,
    in_words,
    task_of,
)
from segrely.core.task.schemes import Scheme, schemes_of_edition
from segrely.core.task.task import MR, STORED_IGNORE_LABEL, Task
from segrely.schemas.cohort.site_files import accepted_in, declares_brats
from segrely.schemas.documents import parse_yaml

TASK_FILE = "task.yaml"
DEFAULT_TASK = "brats"
MAX_TASK_BYTES = 2**18
# Only `convert` reads this key. It is one site's, so it is in no document or hash of the task.
SPELLINGS = "spellings"

log = logging.getLogger(__name__)


def resolve_task(
    option: PathLike | None = None,
    named: Task | None = None,
    *,
    prepared: Task | None = None,
    cases: Sequence[Path] = (),
    references: Path | None = None,
    predictions: Path | None = None,
    read_model: Callable[[], Task | None] = lambda: None,
    has_scheme: bool = False,
    reads_site: bool = True,
    is_strict: bool = False,
) -> Task:
    """Settle the task of a command, from the sources that it has. The first of these holds:

    1. `option`, the file of --task.
    2. `named`, the task in the study file.
    3. `prepared`, the task that the labels were prepared for.
    4. The task file with the `cases`, or with the `references`. It must not contradict 1 or 2.
    5. BraTS, if an option (`has_scheme`) or site.yaml (`reads_site`) has a key that only it knows,
       or if the references are named after one of its editions.
    6. The task of the `predictions`, or of the model, which is opened only now.
    7. For 2-D images, one label in grey or in colour. Else BraTS.

    Where the cases are 2-D images, any task but BraTS becomes one of photographs.
    With `is_strict`, 4 must also use the names of 2, whose author may never have seen the cases.
    """
    given = named if option is None else read_task(Path(option))
    if prepared:
        return given or prepared
    folders = [references] if references else cases
    photos = photos_in(folders[0]) if folders else []
    given = as_photos(given) if given and photos else given
    has_scheme = has_scheme or (reads_site and declares_brats(*folders))
    is_strict = is_strict and option is None
    if task := task_of_folders(
        folders, given, has_scheme=has_scheme, has_scans=not references, is_strict=is_strict
    ):
        return as_photos(task) if photos else task
    masks = islice(references.glob("[!.]*"), 3) if references else ()
    if has_scheme or any(map(schemes_of_edition, masks)):
        return BRATS
    task = task_of_predictions(predictions) if predictions else read_model()
    if not photos:
        return task or BRATS
    return as_photos(task) if task else _obvious_task(photos, folders[0])


def _obvious_task(photos: Sequence[Path], root: Path) -> Task:
    channels = "grey" if are_grey(photos, root) else "rgb"
    log.info("%s has no task file, so it is `channels: %s` with one label.", root, channels)
    return task_of({"channels": channels, "labels": {"foreground": 1}}, root)


def read_task(path: Path) -> Task:
    """Read a task's file. A `dataset.json` of BraTS's scans and tissues is the default task."""
    if str(path) == DEFAULT_TASK:
        return BRATS
    if path.is_dir():
        path = datasets.description_of(path) or path / TASK_FILE
    if path.suffix.lower() != ".json":
        document = parse_yaml(path, MAX_TASK_BYTES, is_user_written=True)
        return typed_task(_with_described_labels(document, path), path)
    if datasets.has_brats_channels(path) and datasets.scheme_of(path):
        return BRATS
    return task_of(datasets.read_description(path), path)


def read_spellings(path: Path, task: Task) -> dict[int, list[str]]:
    """Read, by label, the other names that a task's file gives to its structures."""
    if path.is_dir():
        path = path / TASK_FILE if (path / TASK_FILE).exists() else path / DATASET_FILE
    if path.suffix.lower() == ".json":
        document = datasets.read_description(path)
    else:
        document = parse_yaml(path, MAX_TASK_BYTES, is_user_written=True)
    given = next((own for key, own in document.items() if folded(str(key)) == SPELLINGS), None)
    fix = "Give each label a list, as in `spellings: {liver: [Leber, Hepar]}`."
    if not isinstance(given or {}, Mapping):
        raise InputError(path, "its spellings are not listed by label.", fix)
    values = {folded(name): value for value, name in task.labels.items()}
    values = {str(value): value for value in task.labels} | values
    spellings: dict[int, list[str]] = {}
    for label, own in (given or {}).items():
        names = own if isinstance(own, list) else [own]
        if folded(str(label)) not in values:
            cause = f"it has spellings for {str(label)[:60]!r}, which is none of its labels."
            raise InputError(path, cause, f"Use {listed(list(task.labels.values()), 12)}.")
        if not all(type(name) in (str, int) and str(name).strip() for name in names):
            raise InputError(path, f"a spelling of {str(label)[:60]!r} is no name.", fix)
        spellings.setdefault(values[folded(str(label))], []).extend(map(str, names))
    return spellings


def _with_described_labels(document: Any, path: Path) -> Any:
    """A task file without labels takes those of the `dataset.json` beside it."""
    description = path.with_name(DATASET_FILE)
    if not isinstance(document, Mapping) or not description.is_file():
        return document
    if {folded(str(key)) for key in document} & {"labels", "regions"}:
        return document
    return {**document, "labels": datasets.read_description(description).get("labels")}


def scheme_in_task_file(path: PathLike | None) -> Scheme | None:
    """The scheme of a BraTS `dataset.json` that is given as the task, and numbers its own way."""
    if path is None or Path(path).suffix.lower() != ".json":
        return None
    return datasets.scheme_of(Path(path)) if read_task(Path(path)).has_schemes else None


def typed_task(document: Any, source: Path | str) -> Task:
    """Build a task from keys that a person typed, and refuse a misspelt one."""
    if not isinstance(document, Mapping):
        return task_of(document, source)
    known = {
        folded(key): key
        for key in (*TASK_KEYS, *descriptions.CHANNEL_KEYS, SPELLINGS, "name", "format_version")
    }
    for key in document:
        if folded(str(key)) not in known:
            close = difflib.get_close_matches(str(key).lower(), (*TASK_KEYS, SPELLINGS), 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(TASK_KEYS)}."
            raise InputError(source, f"a task has no key {str(key)[:60]!r}.", fix)
    if document.get("format_version", 1) != 1:
        raise InputError(source, "its format_version is not 1.", "Upgrade segrely.")
    return task_of({known[folded(str(key))]: value for key, value in document.items()}, source)


def task_text(task: Task) -> str:
    """The task as a task file."""
    return yaml.safe_dump({"format_version": 1, **document_of(task)}, sort_keys=False)


def task_hash(task: Task) -> str:
    """The hash by which a study file may name the task."""
    return hashlib.sha256(json.dumps(document_of(task), sort_keys=True).encode()).hexdigest()


def task_of_folders(
    folders: Sequence[Path],
    given: Task | None,
    *,
    has_scheme: bool = False,
    has_scans: bool = True,
    is_strict: bool = False,
) -> Task | None:
    """`given`, or else the one that the folders describe. They must not contradict each other.

    `has_scheme` says that a BraTS scheme was declared. Without `has_scans`, only labels count.
    With `is_strict`, other names for the same numbers are a stop, and not a warning.
    """
    path = next(filter(None, map(_task_file_in, folders)), None)
    if path is None or (given and given.is_brats):
        return given
    is_dataset = path.name == DATASET_FILE
    try:
        own = task_of(datasets.read_description(path), path) if is_dataset else read_task(path)
    except InputError:
        # Other tools give that name to files of their own.
        if is_dataset and (given or has_scheme or not _is_of_another_task(path)):
            return given
        raise
    if not given:
        if is_dataset and (has_scheme or _describes_brats(path, own, has_scans)):
            return BRATS
        log.info("The task is that of %s.", path)
        return own
    own = as_photos(own) if given.is_of_photos else own
    if conflict := next(descriptions.conflicts(given, own), None):
        raise disagreement(path, own, given, conflict, "Make the files and the task agree.")
    if difference := next(descriptions.differences(given, own), None):
        fix = "Check that the numbers mean the same."
        if is_strict and OTHER_NAMES not in (accepted := accepted_in(*folders)):
            fix += f" {how_to_accept([OTHER_NAMES], accepted)}"
            raise disagreement(path, own, given, difference, fix)
        log.warning("%s", disagreement(path, own, given, difference, fix))
    if own.ignore_label and given.labels.keys().isdisjoint({own.ignore_label, STORED_IGNORE_LABEL}):
        return replace(given, ignore_label=own.ignore_label)
    return given


def task_of_cohort(raw: Path) -> Task:
    """The task that `convert` wrote a cohort for."""
    is_of_task = (raw / "imagesTr").is_dir() and (raw / TASK_FILE).is_file()
    return read_task(raw / TASK_FILE) if is_of_task else BRATS


def task_of_predictions(folder: Path) -> Task | None:
    """The task in the manifest, or in the `dataset.json` that nnU-Net copies beside its masks."""
    if not (path := folder / "maps/manifest.json").is_file():
        return task_of_folders([folder], None, has_scans=False)
    manifest = parse_json(path, fix="Run the step that wrote it again.", most_bytes=2**27)
    stored = manifest.get("task") if isinstance(manifest, dict) else None
    return descriptions.task_in_field(stored, path)


def require_same_outputs(source: Path, own: Task, task: Task) -> None:
    """Refuse a model, or its predictions, whose `own` task differs from `task`."""
    otherwise = None if own.name == task.name else "being BraTS"
    if what := next(descriptions.differences(task, own), otherwise):
        fix = (
            "Use a model of this task. If only names differ, and each number means the same, give "
            "--task the model's file."
        )
        pairs = [*zip(task.channels, own.channels, strict=False)]
        is_comparable = not task.has_named_channels and task.roles == own.roles
        if is_comparable and any(ours.kind != theirs.kind for ours, theirs in pairs):
            renamed = (replace(ours, name=theirs.name) for ours, theirs in pairs)
            fix += (
                " A name need not tell the kind of scan: if the model did learn from your kinds, "
                f"in this order, give the task {descriptions.channels_line(renamed)}."
            )
        raise disagreement(source, own, task, what, fix)


def require_same_orientation(source: Path, done: str, own: Task, task: Task) -> None:
    """Refuse work that was `done` for models that get the scans another way than `task` says."""
    if own.orientation != task.orientation and own.is_brats == task.is_brats:
        theirs, ours = map(descriptions.orientation_in_words, (own, task))
        cause = f"it was {done} with the scans {theirs}, and the study has them {ours}."
        fix = f"Give each step a study file with `orientation: {own.orientation or 'as stored'}`"
        raise InputError(source, cause, f"{fix}, or repeat the earlier steps with this study.")


def disagreement(source: Path, own: Task, task: Task, what: str, fix: str) -> InputError:
    """The error for a file whose `own` task differs from `task` in `what`."""
    called = f"The task, {task.name}," if task.name else "The task"
    cause = (
        f"it disagrees with the task in {what}.\n  It has {in_words(own)}.\n"
        f"  {called} has {in_words(task)}."
    )
    return InputError(source, cause, fix)


def _task_file_in(folder: Path) -> Path | None:
    """It may lie one folder down, as when the Decathlon's archive is unpacked."""
    is_part = datasets.is_layout_folder(folder.absolute())
    for place in (folder, *[folder.absolute().parent] * is_part):
        if (place / TASK_FILE).is_file():
            return place / TASK_FILE
    below = [p for p in folder.glob(f"*/{DATASET_FILE}") if p.with_name("imagesTr").is_dir()]
    return datasets.description_of(folder) or (below[0] if len(below) == 1 else None)


def _is_of_another_task(path: Path) -> bool:
    """Whether a `dataset.json` lies in nnU-Net's layout, and names other channels than BraTS's."""
    is_nnunet = bool(datasets.channel_names_in(path)) and datasets.is_nnunet_layout(path.parent)
    return is_nnunet and not datasets.has_brats_channels(path)


def _describes_brats(path: Path, own: Task, has_scans: bool) -> bool:
    """Whether a `dataset.json` is of BraTS, by its own names or by those of the scans."""
    if len(own.labels) < len(BRATS.labels) or any(channel.kind != MR for channel in own.channels):
        return False
    are_tissues = all(tissue_named(name) is not None for name in own.regions)
    tell_tissues = are_tissues and datasets.scheme_of(path)
    has_four = len(own.roles) == len(CHANNELS)
    if datasets.has_brats_channels(path) or (tell_tissues and (has_four or not has_scans)):
        return True
    stems = (image_stem(each.name) or "" for each in entries_under(path.parent))
    contrasted = (stem for stem in stems if re.search(r"(?i)[-_](t1c|t1ce|t1gd)$", stem))
    return not datasets.is_nnunet_layout(path.parent) and any(contrasted)
