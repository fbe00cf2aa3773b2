"""Giving each file of a cohort of 2-D images its case and role."""

import filecmp
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segrely.core.cases import case_files
from segrely.core.cases.case_files import (
    FIELD_OF_VIEW,
    FURTHER_RATERS,
    REFERENCE,
    UNMARKED,
    FileName,
    as_text,
)
from segrely.core.cases.photo_folders import IMAGE, role_by_place, role_of_folder
from segrely.core.image.formats import image_stem, is_photo
from segrely.core.task.task import Task

_FIELD_OF_VIEW = re.compile(r"(?i)(|.+?)(?:^|[-_. ]+)(?:mask[-_. ])?fov(?:[-_. ]mask)?")
_PLAIN_IMAGE = re.compile(r"(?i)(|.+?)(?:^|[-_. ]+)(?:image|img|photo|rgb)")


def name_photos(
    root: Path, files: Sequence[Path], patterns: Mapping[str, str], task: Task, *, of_masks: bool
) -> dict[Path, FileName | None]:
    """Name each image, or give None. A case's only scan holds all channels: its role is `IMAGE`."""
    stems = {p: stem for p in files if (stem := image_stem(as_text(p.name), True)) is not None}
    places = _places(root, stems, task, of_masks=of_masks)
    of_images = {stems[path].casefold() for path, role in places.items() if role == IMAGE}
    of_others = {stems[p].casefold() for p, role in places.items() if role not in (IMAGE, None)}
    # With a mask of the same name, the number in img_0001 is the case's, and not a channel's.
    free = (stems[p] for p, role in places.items() if role in (IMAGE, None))
    numbered = case_files.numbered_channels(
        {s for s in free if s.casefold() not in of_others}, task
    )
    has_scan_patterns = not patterns.keys().isdisjoint(task.roles)

    def name_of(path: Path, stem: str) -> FileName | None:
        if name := _by_patterns(path, stem, patterns):
            return name
        role, is_whole = places[path], stem.casefold() in of_images & of_others
        marked = None if is_whole else numbered.get(stem) or _by_ending(stem, task)
        if role not in (IMAGE, None):
            # In fov/, CASE_mask is no reference. In labels/, CASE_seg2 is a second rater's.
            role = marked.role if marked and role == REFERENCE and not marked.is_scan else role
            name = FileName(marked.case, role) if marked else FileName(stem, role, UNMARKED)
        elif marked and not marked.is_scan:
            name = marked
        elif has_scan_patterns or (role is None and (of_images or (of_masks and not marked))):
            return None
        else:
            name = marked or FileName(stem, task.roles[0], UNMARKED)
        return None if name.role in patterns else name

    names = {path: name_of(path, stem) for path, stem in stems.items()}
    if has_scan_patterns:
        # Patterns may leave out a further rater, whose files then are no cases of their own.
        cases = {name.case for name in names.values() if name and name.is_scan}
        unnamed = FURTHER_RATERS.keys() - patterns.keys()
        names |= {
            p: None for p, n in names.items() if n and n.role in unnamed and n.case not in cases
        }
    return _with_whole_images(names, task)


def copies_among(names: Mapping[Path, FileName | None]) -> set[Path]:
    """The files that repeat a named one, as data sets do in a folder for each fold."""
    first: dict[str, list[Path]] = {}
    copies = set()
    for path in sorted(names, key=lambda path: (names[path] is None, len(path.parts))):
        name, alike = names[path], first.setdefault(path.name, [])
        # A plain name such as mask.png is of its folder's case, and two cases may share a mask.
        others = (p for p in alike if name is None or (name.case and names[p] == name))
        with suppress(OSError):  # It is reported when it is read.
            if any(filecmp.cmp(path, other, shallow=False) for other in others):
                copies.add(path)
        if name and name.case and path not in copies:
            alike.append(path)
    return copies


def _places(
    root: Path, stems: Mapping[Path, str], task: Task, *, of_masks: bool
) -> dict[Path, str | None]:
    """Each file's role by its folder. Masks that are asked for are references, whoever's."""
    places, own = {path: role_by_place(path, root) for path in stems}, role_of_folder(root)
    own = REFERENCE if of_masks and own in FURTHER_RATERS else own
    # A container may see a flat folder of images and masks under the name `labels`.
    marked = (_by_ending(stem, task) for stem in stems.values() if own == REFERENCE)
    is_mixed = not {name.case for name in marked if name and name.is_mask}.isdisjoint(
        stems.values()
    )
    if is_mixed or own in places.values():
        return places
    return {path: own if path.parent == root else role for path, role in places.items()}


def _by_patterns(path: Path, stem: str, patterns: Mapping[str, str]) -> FileName | None:
    """A pattern's ending counts, as an image and its mask may differ in that alone."""
    fitting = {
        role: pattern
        for role, pattern in patterns.items()
        if not is_photo(Path(pattern)) or pattern.lower().endswith(path.suffix.lower())
    }
    return case_files.by_patterns(stem, fitting, [*map(as_text, path.absolute().parent.parts)])


def _by_ending(stem: str, task: Task) -> FileName | None:
    for pattern, role in ((_FIELD_OF_VIEW, FIELD_OF_VIEW), (_PLAIN_IMAGE, task.roles[0])):
        if match := pattern.fullmatch(stem):
            return FileName(match[1], role)
    # A channel's name would not do: in CASE_R, the letter is more often the right eye.
    return case_files.parse_task_name(stem, task, has_scans=False)


def _with_whole_images(
    names: Mapping[Path, FileName | None], task: Task
) -> dict[Path, FileName | None]:
    roles = {name.role for name in names.values() if name}
    if len(task.roles) == 1 or roles & {*task.roles[1:]}:
        return dict(names)
    return {
        path: replace(name, role=IMAGE) if name and name.is_scan else name
        for path, name in names.items()
    }
