"""Checks of how a cohort of 2-D images is laid out, over all its cases."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from segrely.core.cases.case_files import (
    FIELD_OF_VIEW,
    CaseFiles,
)
from segrely.core.cases.field_of_view import seems_a_field_of_view
from segrely.core.cases.photo_folders import role_of_folder
from segrely.core.cases.quality import UNREAD_FIELD_OF_VIEW, how_to_accept
from segrely.core.errors import InputError
from segrely.core.image.formats import is_photo
from segrely.core.task.task import Task
from segrely.prep.intake.photo_patterns import patterns_by_folder
from segrely.prep.intake.unmatched_files import (
    line_to_paste,
)
from segrely.schemas.cohort.site_files import accepted_in

log = logging.getLogger(__name__)


def require_paired_names(
    root: Path, files: Sequence[Path], problems: Mapping[str, Sequence[InputError]], task: Task
) -> None:
    """Where most names pair up with none, say that once, with the line that pairs them."""
    is_mostly_broken = 2 * sum(map(bool, problems.values())) >= len(problems) > 0
    if is_mostly_broken and (line := patterns_by_folder(root, files, task)):
        cause = "the names of its files do not tell which masks belong to each image."
        fix = "Give a case's files one name, in images/, labels/ and fov/."
        raise InputError(root, cause, f"{fix} Or {line_to_paste(line, task)}")


def review_fields_of_view(
    root: Path,
    files: Sequence[Path],
    cases: Sequence[CaseFiles],
    problems: dict[str, list[InputError]],
) -> None:
    """Cases with and without one would be scored by two rules."""
    if given := next((c.paths[FIELD_OF_VIEW] for c in cases if FIELD_OF_VIEW in c.paths), None):
        for case in (c for c in cases if FIELD_OF_VIEW not in c.paths and not problems[c.name]):
            cause = f"case {case.name} has no field of view, though other cases have one."
            fix = "Add it. Where the whole image counts, it is all white."
            problems[case.name].append(InputError(given.parent, cause, fix))
        return
    read = {path.absolute().parent for case in cases for path in case.paths.values()}
    siblings = root.absolute().parent.glob("*") if role_of_folder(root) else ()
    beside = [path for folder in filter(role_of_folder, siblings) for path in folder.glob("*")]
    one_of_each = {path.absolute().parent: path for path in (*files, *beside) if is_photo(path)}
    unread = (path for folder, path in one_of_each.items() if folder not in read)
    if first := next(filter(seems_a_field_of_view, unread), None):
        fix = "To use it, put it in fov/ within the cohort's folder, or give `fov` in `patterns`."
        cause, accepted = "it seems to be a field of view, and is not read.", accepted_in(root)
        # One outside the given folder is no part of this cohort.
        if first in files and UNREAD_FIELD_OF_VIEW not in accepted:
            way_on = how_to_accept([UNREAD_FIELD_OF_VIEW], accepted)
            raise InputError(first, cause, f"{fix} Or are whole images to count? {way_on}")
        log.warning("%s: %s %s", first, cause, fix)
