"""Proposing `patterns` for folders of 2-D images whose files are each named their own way."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from segrely.core.cases.case_files import FIELD_OF_VIEW, RATERS, REFERENCE, SECOND_RATER, as_text
from segrely.core.cases.field_of_view import seems_a_field_of_view
from segrely.core.cases.photo_folders import role_of_folder
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem, is_photo
from segrely.core.task.photo_masks import read_photo_mask
from segrely.core.task.task import Task


def patterns_by_folder(root: Path, files: Iterable[Path], task: Task) -> dict[str, str]:
    """Give a role to each folder in `root` that has the images' cases. Empty without a mask."""
    folders = defaultdict(list)
    for path in filter(is_photo, files):
        if path.parent.parent == root:
            folders[path.parent].append(path)
    roles = {folder: _likely_role(own[0], task) for folder, own in folders.items()}
    shapes = {folder: _pattern_and_cases(own) for folder, own in folders.items()}
    images = [folder for folder, role in roles.items() if role is None]
    patterns: dict[str, str] = {}
    for folder in sorted(folders, key=lambda folder: (not role_of_folder(folder), folder)):
        pattern, cases = shapes[folder]
        if len(images) == 1 and cases == shapes[images[0]][1]:
            role = roles[folder] or task.roles[0]
            patterns.setdefault(SECOND_RATER if role == REFERENCE in patterns else role, pattern)
    order = (task.roles[0], *RATERS, FIELD_OF_VIEW)
    return {role: patterns[role] for role in order if role in patterns and len(patterns) > 1}


def _likely_role(path: Path, task: Task) -> str | None:
    """By its pixels, and None for what is no mask."""
    if seems_a_field_of_view(path):
        return FIELD_OF_VIEW
    with suppress(InputError):
        read_photo_mask(path, task.labels, task.ignore_label)
        return role if (role := role_of_folder(path.parent)) in RATERS else REFERENCE
    return None


def _pattern_and_cases(paths: Collection[Path]) -> tuple[str, set[str]]:
    """Put a star for what differs between the names, with the digits next to it."""
    stems = [as_text(image_stem(path.name, True) or "") for path in paths]
    start = re.sub(r"\d.*", "", os.path.commonprefix(stems))  # noqa: RUF071
    end = os.path.commonprefix([stem[len(start) :][::-1] for stem in stems])[::-1]  # noqa: RUF071
    end = re.sub(r"^[^-_. ]*", "", end)
    folder = as_text(next(iter(paths)).parent.name)
    return f"{folder}/{start}*{end}", {s.removeprefix(start).removesuffix(end) for s in stems}
