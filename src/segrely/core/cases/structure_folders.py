"""Finding the folders that hold one mask as a file for each structure."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from segrely.core.cases.case_files import COMBINED, REFERENCE, as_text, parse_task_name
from segrely.core.errors import InputError, listed
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import entries_under
from segrely.core.task.brats import IMAGES_FOLDER, is_generic_folder, is_organ
from segrely.core.task.descriptions import folded
from segrely.core.task.labels import GIVE_A_TASK
from segrely.core.task.task import Task

Stems = Mapping[Path, str]


def stems_by_folder(paths: Iterable[Path]) -> dict[Path, dict[Path, str]]:
    """Group the images among `paths` by folder, each with its name."""
    folders: dict[Path, dict[Path, str]] = defaultdict(dict)
    for path in paths:
        if (stem := image_stem(as_text(path.name))) is not None:
            folders[path.parent][path] = stem
    return dict(folders)


def structure_folders(folders: Mapping[Path, Stems], task: Task) -> dict[Path, list[Path]]:
    """The folders that are one mask, as they have `structure_files` and no label map."""
    found = structure_files(folders, task)
    return {f: own for f, own in found.items() if not _has_label_map(f, folders[f], task)}


def structure_files(folders: Mapping[Path, Stems], task: Task) -> dict[Path, list[Path]]:
    """By folder, the files that are named after a structure.

    Organs that the task lacks count too, so that they are never taken for cases.
    """
    if not task.has_structure_files:
        return {}
    labels = _label_names(task)
    of_scans = (stems for folder, stems in folders.items() if IMAGES_FOLDER.fullmatch(folder.name))
    cases = {stem for stems in of_scans for stem in stems.values()}
    found = {}
    for folder, stems in folders.items():
        named = {p: s for p, s in stems.items() if s not in cases}
        of_task = [path for path, stem in named.items() if folded(stem) in labels]
        organs = [path for path, stem in named.items() if is_organ(stem)]
        if of_task or len(organs) > 1:
            found[folder] = sorted({*of_task, *organs})
    return found


def masks_among(paths: Collection[Path], task: Task) -> list[Path]:
    """The paths, with each folder of structures in place of its files."""
    by_folder = stems_by_folder(paths)
    folders = structure_folders(by_folder, task)
    parts = {path for own in structure_files(by_folder, task).values() for path in own}
    outside = (path for path in paths if path.parent not in folders and path not in parts)
    others = [path for path in outside if not is_combined(path, folders)]
    require_whole_masks(others, task)
    return [*others, *folders]


def predicted_structures(root: Path, task: Task) -> list[tuple[str, Path]]:
    """Each `CASE` or `CASE/segmentations` under `root` that holds structures, with its case."""
    if not task.has_structure_files:
        return []
    below = [each for each in sorted(root.glob("[!.]*")) if each.is_dir() and each.name != "maps"]
    files = (path for folder in below for path in entries_under(folder))
    folders = structure_folders(stems_by_folder(files), task)
    return [(case_of(f), f) for f in folders if case_of(f) == as_text(f.relative_to(root).parts[0])]


def case_of(folder: Path) -> str:
    """The name of a folder of structures or, where that is such as `masks`, of the one above."""
    names = (as_text(name) for name in reversed(folder.absolute().parts) if name != "..")
    return next((name for name in names if not is_generic_folder(name)), "")


def is_case_of(case: str, folder: Path) -> bool:
    """Whether the case in a file's name is left to its folder, or is that folder's."""
    return case.casefold() in ("", case_of(folder).casefold())


def is_combined(path: Path, folders: Collection[Path]) -> bool:
    """Whether it is the label map that AbdomenAtlas ships beside the structures themselves."""
    is_beside = path.parent in folders or path.parent / "segmentations" in folders
    return is_beside and (image_stem(path.name) or "").lower() == COMBINED


def require_whole_masks(paths: Iterable[Path], task: Task) -> None:
    """Refuse files that would be read as label maps, though each is one structure of a case."""
    around = _around_label(task)
    for folder, stems in stems_by_folder(paths).items():
        if not task.has_structure_files:
            if len(organs := [path.name for path, stem in stems.items() if is_organ(stem)]) > 1:
                cause = f"it has one file for each structure ({listed(organs, 3)}), and no task."
                raise InputError(folder, cause, GIVE_A_TASK)
            continue
        alike = defaultdict(list)
        for path, stem in stems.items():
            if (match := around.fullmatch(stem)) and any(match.groups()):
                alike[match.groups()].append(path)
        for first, second, *_ in (group for group in alike.values() if len(group) > 1):
            if image_stem(first.name) != image_stem(second.name):
                raise InputError(
                    first,
                    f"it and {second.name} seem to be one file for each structure of a case.",
                    "Give each case a folder, and name the files in it after the task's labels "
                    f"alone, as in CASE/{next(iter(task.labels.values()))}.nii.gz.",
                )


def require_label_map(path: Path, task: Task) -> None:
    """Refuse a lone file of one structure, whose 1 would be read as the task's first label."""
    stem = image_stem(as_text(path.name)) or ""
    if not task.has_structure_files:
        require_whole_masks(path.parent.glob("*") if is_organ(stem) else (), task)
    elif folded(stem) != folded(task.labels.get(1, "")):
        folders = structure_files(stems_by_folder(path.parent.glob("*")), task)
        if path in folders.get(path.parent, ()):
            raise InputError(
                path,
                "it is named after one structure, so its values are not the task's labels.",
                "Give the two folders that hold a file for each structure, or a task with this "
                "one label.",
            )


def _label_names(task: Task) -> set[str]:
    """Folded, and without those that a case, a scan or a label map may be called by."""
    return {
        folded(name)
        for name in task.labels.values()
        if not name.isdecimal() and not parse_task_name(name, task, has_scans=True)
    }


def _has_label_map(folder: Path, stems: Stems, task: Task) -> bool:
    others = (stem for stem in stems.values() if stem.lower() != COMBINED)
    names = (parse_task_name(stem, task, has_scans=False) for stem in others)
    cases = (name.case for name in names if name and name.role == REFERENCE)
    # A name such as `body_mask` is that of a further structure.
    return any(is_case_of(case, folder) or re.search(r"\d", case) for case in cases)


def _around_label(task: Task) -> re.Pattern[str]:
    """Finds what stands before and after the label in a name such as `P1_liver_mask`."""
    words = (re.split("[-_ ]", name) for name in task.labels.values() if not name.isdecimal())
    names = "|".join("[-_ ]?".join(map(re.escape, each)) for each in words) or "(?!)"
    return re.compile(rf"(?i)(|.*?[-_. ])(?:{names})(|[-_. ](?:seg|mask|label|gt))")
