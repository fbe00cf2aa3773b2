"""Finding the cases of a folder."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from segrely.core.cases import case_files
from segrely.core.cases.case_files import (
    FIELD_OF_VIEW,
    FURTHER_RATERS,
    REFERENCE,
    UNMARKED,
    CaseFiles,
    FileName,
    as_text,
)
from segrely.core.cases.quality import is_by_a_rater
from segrely.core.cases.structure_folders import require_whole_masks
from segrely.core.errors import InputError, listed, raise_together
from segrely.core.image.formats import image_stem, is_nifti, read_occupied
from segrely.core.runtime.files import entries_under
from segrely.core.task.task import Task
from segrely.prep.intake import unmatched_files
from segrely.prep.intake.layouts import Layout, Placed, home_of, lay_out, named_by_folders
from segrely.prep.intake.listed_files import lay_out_as_declared
from segrely.prep.intake.photo_checks import require_paired_names, review_fields_of_view
from segrely.prep.intake.rater_checks import surplus_raters
from segrely.prep.intake.unmatched_files import (
    OFFER,
    holds_labels,
    patterns_hint,
    tried_patterns,
)
from segrely.schemas.cohort.conversion import CONVERSION_FILE, PREDICTIONS, folder_of
from segrely.schemas.cohort.site_files import read_patterns

_OLDER_ENDINGS = {"t1n": "t1", "t1c": "t1ce", "t2w": "t2", "t2f": "flair", REFERENCE: "seg"}
_NAME_THEM = (
    "Name each case's files CASE-t1n, -t1c, -t2w, -t2f and -seg, as NIfTI, .mha or .nrrd, or "
    "give `patterns` in site.yaml. docs/cohorts.md lists the other layouts. For another organ, "
    "give --task."
)
_LAY_THEM_OUT = (
    "Lay the cases out as imagesTr/CASE_0000.nii.gz and labelsTr/CASE.nii.gz, or give `patterns` "
    "in site.yaml. docs/tasks.md lists the other layouts."
)
_SORT_THEM = (
    "Lay the cases out as images/CASE.png and labels/CASE.png, or give `patterns` in site.yaml. "
    "docs/images.md lists the other layouts."
)

Patterns = Mapping[str, str]
# "optional" excuses the cases that are meant to have none. "alone" needs no scans, though those
# that lie with the references are listed, and takes a plain `CASE` where no file has a role.
References = Literal["needed", "optional", "unread", "alone"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """Every case that a folder seems to hold, sorted by name, whether or not it is complete."""

    root: Path
    cases: list[CaseFiles]
    # By case: its missing and doubled files.
    problems: dict[str, list[InputError]]
    unmatched: unmatched_files.UnmatchedFiles

    def complete_cases(self) -> list[CaseFiles]:
        """Give the cases, or raise all problems at once."""
        found = [problem for problems in self.problems.values() for problem in problems]
        raise_together(self.root, [*self.unmatched.problems, *found])
        return self.cases


def holds_scans(root: Path, task: Task) -> bool:
    """Whether any image under `root` is named or placed as a scan."""
    layout = lay_out(root, entries_under(root), {}, task, of_masks=True)
    return any(each.name.is_scan for each in layout.placed)


def find_cases(
    root: Path,
    task: Task,
    *,
    references: References,
    labels: Path | None = None,
    patterns: Patterns | None = None,
) -> Survey:
    """Find the cases under `root`, and the problems of each.

    With `labels`, the references are those under it, and no others. `patterns` are by default
    those of the folder's site.yaml.
    """
    patterns = read_patterns(root, task) if patterns is None else patterns
    roles = task.roles if references == "unread" else (*task.roles, REFERENCE)
    if references == "alone":
        roles, labels = (REFERENCE,), root
    entries = {tree: _without_maps(tree) for tree in dict.fromkeys([root, labels or root])}
    place = partial(_place, entries, roles, labels, task)
    layouts, trees, placed = place(patterns)
    groups: dict[str, list[Placed]] = defaultdict(list)
    for each in placed:
        groups[each.name.case.casefold()].append(each)
    if REFERENCE in roles:
        _require_whole_masks(layouts[labels or root], placed, patterns, task)
        _adopt_misnamed_references(groups)
        if task.roles[0] in roles:
            _drop_extra_masks(groups, task)
        _drop_unlabelled_test_set(groups)
    if references == "alone":
        _drop_unlabelled_conversions(groups)
    known = {each.path for tree in (placed, *trees.values()) for each in tree}
    unused = defaultdict(list)
    for path in (p for layout in layouts.values() for p in layout.unplaced if p not in known):
        unused[home_of(path)].append(path)
    known.update(*(layout.passed_over for layout in layouts.values()))
    cases, problems = [], {}
    excused = _unlabelled(groups) if references == "optional" and not labels else set()
    for key, group in groups.items():
        needed = task.roles if key in excused else roles
        files, problems[files.name] = _chosen(group, needed, labels, unused, patterns, task)
        cases.append(files)
    if task.is_of_photos:
        if not (patterns or labels):
            require_paired_names(root, entries[root], problems, task)
        review_fields_of_view(root, entries[root], cases, problems)
    has_scans = {case.name: case.has_scans for case in cases}
    unmatched = unmatched_files.account_for(entries, known, has_scans, task)
    offer = partial(tried_patterns, lambda p: place(p)[2], layouts.values(), roles, patterns, task)
    if labels and not any(REFERENCE in case.paths for case in cases):
        example = "CASE.png" if task.is_of_photos else "CASE-seg.nii.gz"
        fix = f"Give a folder of {example} files." + offer()
        raise InputError(labels, "it holds no reference.", fix)
    if not any(case.paths.keys() & {roles[0], *roles[:-1]} for case in cases):
        home, images = next(iter(unused.items()), (root, []))
        lacking = [r for r in roles if not any(r in case.paths for case in cases)]
        fix = _NAME_THEM if task.has_named_channels else _LAY_THEM_OUT
        fix = _SORT_THEM if task.is_of_photos else fix
        fix += patterns_hint(home.name, lacking, images, patterns, task)
        other = next(filter(unmatched_files.is_of_another_format, entries[root]), None)
        if other and not task.is_of_photos:
            fix = f"{other.suffix} files are not read: save them as NIfTI, .mha or .nrrd. {fix}"
        sought = f"{task.name} case" if task.name else "case of the task"
        fix += "" if OFFER in fix else offer()
        none = InputError(root, f"no {sought} was found in it.", fix)
        raise_together(root, unmatched.problems or [none])
    found = [problem for own in problems.values() for problem in own]
    is_unlabelled = len(excused) == len(groups)
    if found and not any(OFFER in problem.fix for problem in found):
        found[-1].fix += offer()
    elif not (found or task.has_named_channels) and is_unlabelled and (line := offer()):
        # Masks of unknown names would pass for the scans of further cases.
        if mask := next((c.scans[0] for c in cases if holds_labels(c.scans[0], task)), None):
            cause = "it would be read as a scan, but has as few values as a mask."
            raise InputError(mask, cause, f"Move the masks out of the folder.{line}")
        log.warning("%s: no reference was found. Go on if there is none.%s", root, line)
    return Survey(root, sorted(cases, key=lambda case: case.name), problems, unmatched)


def _without_maps(root: Path) -> list[Path]:
    """List the files under `root`. Maps and programs' masks would pass for cases or references."""
    paths, maps = list(entries_under(root)), root / "maps"
    cohorts = {path.parent.parent for path in paths if path.name == CONVERSION_FILE}
    apart = {cohort / PREDICTIONS for cohort in cohorts}
    apart |= {maps} if (maps / "manifest.json").is_file() else set()
    return [path for path in paths if apart.isdisjoint(path.parents)] if apart else paths


def _place(
    entries: Mapping[Path, Sequence[Path]],
    roles: Sequence[str],
    labels: Path | None,
    task: Task,
    patterns: Patterns,
) -> tuple[dict[Path, Layout], dict[Path, list[Placed]], list[Placed]]:
    """Give each tree's layout, its files with their cases, and those of all trees that count."""
    root, *_ = entries
    layouts = {
        tree: lay_out_as_declared(
            tree, paths, patterns, task, of_masks=tree != root or task.roles[0] not in roles
        )
        for tree, paths in entries.items()
    }
    trees = named_by_folders({tree: layout.placed for tree, layout in layouts.items()})
    placed = [each for each in trees[root] if not (labels and each.name.role == REFERENCE)]
    if labels:
        if root.absolute() in labels.absolute().parents:
            inside = {path.absolute() for path in entries[labels]}
            placed = [
                e for e in placed if e.name.rank != UNMARKED or e.path.absolute() not in inside
            ]
        masks = [each for each in trees[labels] if not each.name.is_scan]
        masks += _plain_references(labels, layouts[labels].unplaced, masks)
        if task.is_of_photos and labels != root:
            # Whatever the folder is called, its masks are the references and nothing besides.
            given = {each.path.resolve() for each in masks if each.name.role == REFERENCE}
            placed = [each for each in placed if each.path.resolve() not in given]
        # A container may see one folder twice, as the scans and as the labels.
        taken = {(each.name.case.casefold(), each.name.role) for each in masks}
        placed = [e for e in placed if (e.name.case.casefold(), e.name.role) not in taken] + masks
    if REFERENCE not in roles:
        placed = [each for each in placed if not each.name.is_mask]
    return layouts, trees, placed


def _plain_references(labels: Path, paths: Sequence[Path], masks: Sequence[Placed]) -> list[Placed]:
    """Take files named `CASE`: all if no mask is marked, or else those a deeper mask would hide."""
    stems = ((path, image_stem(as_text(path.name), True)) for path in paths)
    plain = [Placed(path, FileName(stem, REFERENCE, UNMARKED)) for path, stem in stems if stem]
    marked = [each for each in masks if each.name.role == REFERENCE]
    if not marked:
        return plain
    deeper = {each.name.case.casefold() for each in marked if each.path.parent != labels}
    return [e for e in plain if e.path.parent == labels and e.name.case.casefold() in deeper]


def _require_whole_masks(
    layout: Layout, placed: Sequence[Placed], patterns: Patterns, task: Task
) -> None:
    """Files of single structures may lie about where every case has a label map all the same."""
    if not task.has_structure_files:
        # TotalSegmentator's vertebrae_T1 and _T2 pass for two of the four scans.
        if not {each.name.role for each in layout.placed} >= {*task.roles}:
            require_whole_masks([*(each.path for each in layout.placed), *layout.unplaced], task)
    elif REFERENCE not in patterns:
        masks = [each for each in placed if each.name.role == REFERENCE]
        # Where there is none, they were taken for scans.
        require_whole_masks((each.path for each in masks or placed), task)


def _unlabelled(groups: Mapping[str, Sequence[Placed]]) -> set[str]:
    """Pick the cases that need no reference.

    Among labelled cases one is likely missing by mistake, unless `convert` wrote the case without.
    """
    bare = {key for key, group in groups.items() if not any(each.name.is_mask for each in group)}
    if len(bare) == len(groups):
        return bare
    return {key for key in bare if _is_converted(groups[key])}


def _is_converted(group: Sequence[Placed]) -> bool:
    return (folder_of(group[0].path) / CONVERSION_FILE).exists()


def _drop_unlabelled_conversions(groups: dict[str, list[Placed]]) -> None:
    """Predictions are scored on those of `convert`'s cases that have a reference."""
    bare = {key for key, group in groups.items() if not any(each.name.is_mask for each in group)}
    if len(bare) < len(groups) and (names := sorted(_unlabelled(groups))):
        spelled = [groups.pop(key)[0].name.case for key in names]
        log.warning("These cases have no reference, and are not scored: %s", listed(spelled))


def _adopt_misnamed_references(groups: dict[str, list[Placed]]) -> None:
    """A lone mask in the folder of one case is that case's, unless it is named like another."""
    owners = defaultdict(set)
    for key, group in groups.items():
        for each in (each for each in group if each.name.is_scan):
            owners[each.path.parent].add(key)
    for key, (mask, *others) in list(groups.items()):
        if others or mask.name.role != REFERENCE or len(owners[mask.path.parent]) != 1:
            continue
        (owner,) = owners[mask.path.parent]
        is_another_case = re.sub(r"\d", "", key) == re.sub(r"\d", "", owner)
        if not is_another_case and all(each.name.role != REFERENCE for each in groups[owner]):
            log.warning("%s: it is taken for the reference of the case beside it.", mask.path)
            groups[owner] += groups.pop(key)


def _drop_extra_masks(groups: dict[str, list[Placed]], task: Task) -> None:
    """`P0_pred_seg` beside a complete P0 is no case. `P0_2_seg` may be one that lacks its scans."""
    for key, (mask, *others) in list(groups.items()):
        if others or mask.name.role != REFERENCE:
            continue
        for word in re.finditer(r"[-_. ](?=\D)", key):
            owner = groups.get(key[: word.start()], [])
            is_complete = {each.name.role for each in owner} >= {*task.roles, REFERENCE}
            if is_complete and any(each.path.parent == mask.path.parent for each in owner):
                del groups[key]
                if is_by_a_rater(key[word.end() :]):
                    # It may well be the better reference, so the site must choose.
                    owner.append(replace(mask, name=replace(mask.name, case=owner[0].name.case)))
                    break
                log.warning("%s: it is not read, as the case beside it has a reference.", mask.path)
                break


def _drop_unlabelled_test_set(groups: dict[str, list[Placed]]) -> None:
    """The Decathlon and nnU-Net keep cases that have no reference in `imagesTs`."""
    tests = [k for k, group in groups.items() if group[0].path.parent.name.lower() == "imagests"]
    is_labelled = any(each.name.role == REFERENCE for key in tests for each in groups[key])
    if 0 < len(tests) < len(groups) and not is_labelled:
        folder = groups[tests[0]][0].path.parent
        log.warning("%s: its %d cases have no references, and are left out.", folder, len(tests))
        for key in tests:
            del groups[key]


def _chosen(
    group: Sequence[Placed],
    roles: Sequence[str],
    labels: Path | None,
    unused: Mapping[Path, Sequence[Path]],
    patterns: Patterns,
    task: Task,
) -> tuple[CaseFiles, list[InputError]]:
    """Pick the best file of each role, and list the case's problems. `unused` is by folder."""
    name, folder = _spelling(group), group[0].path.parent
    chosen, problems = {}, []
    for role, called in case_files.role_names(task).items():
        candidates = [each for each in group if each.name.role == role]
        files = [each for each in candidates if not each.structures]
        if nifti := next((each.path for each in files if is_nifti(each.path)), None):
            for other in [each for each in files if not is_nifti(each.path)]:
                # A mask is often corrected in another format than it came in.
                if role != REFERENCE or not _masks_differ(nifti, other.path):
                    said = "%s: it is not read, as the case has its %s as NIfTI."
                    log.warning(said, other.path, called)
                    candidates.remove(other)
        if candidates:
            rank = min(each.name.rank for each in candidates)
            best = next(each for each in candidates if each.name.rank == rank)
            others = [e for e in candidates if e is not best and not _gives_way(e, best)]
            chosen[role] = best
            # A link to a file is not a second file.
            doubles = [e.source for e in others if e.source.resolve() != best.source.resolve()]
            if doubles and (role in roles or role in (*FURTHER_RATERS, FIELD_OF_VIEW)):
                cause = f"case {name} has a second {called}, {doubles[0]}."
                fix = "Remove one, or rename one case."
                if role == REFERENCE:
                    fix += " Or give the folder of the true references alone, as with --labels."
                    fix += " If one is the field of view, call its folder fov/." * task.is_of_photos
                if not (task.is_of_photos and best.volume):  # Once for all colours.
                    problems.append(InputError(best.source, cause, fix))
        elif role in roles:
            older = f"{name}_{_OLDER_ENDINGS.get(role, role)}.nii.gz"
            expected = f"{name}-{role}.nii.gz or {older}" if task.has_named_channels else older
            if task.is_of_photos:
                expected = f"labels/{name}.png" if role == REFERENCE else f"{name}_{role}.png"
            fix = f"Add {expected}, or remove the case."
            if role == REFERENCE and not labels:
                fix += " If the references lie in another folder, give it with --labels."
            source = labels if labels and role == REFERENCE else folder
            problems.append(InputError(source, f"case {name} has no {called} ({role}).", fix))
    if task.roles[0] in roles and not any(each.name.is_scan for each in group):
        is_unmarked = group[0].name.rank == UNMARKED
        scans = "image" if task.is_of_photos else "scans"
        cause = f"case {name} has no {scans}{' of that name' * is_unmarked}, only this mask."
        problems = [InputError(group[0].source, cause, f"Add its {scans}, or remove the mask.")]
    if lacking := [role for role in roles if role not in chosen]:
        homes = dict.fromkeys(home_of(each.path) for each in group)
        beside = [path for home in homes for path in unused.get(home, ())]
        # Cases may share a folder.
        own = [p for p in beside if re.match(rf"(?i){re.escape(name)}[-_. ]", as_text(p.name))]
        problems[-1].fix += patterns_hint(name, lacking, own or beside, patterns, task)
    volumes = {role: each.volume for role, each in chosen.items() if each.volume is not None}
    paths = {role: each.source for role, each in chosen.items()}
    return CaseFiles(name, paths, task, volumes), [*problems, *surplus_raters(paths)]


def _masks_differ(first: Path, second: Path) -> bool:
    """Compare the sizes of their labels, which no format, orientation or scheme changes."""
    with suppress(InputError):
        crops = (read_occupied(path)[0].values for path in (first, second))
        one, other = (sorted(np.unique(c[c != 0], return_counts=True)[1]) for c in crops)
        return one != other
    return False


def _gives_way(other: Placed, best: Placed) -> bool:
    """Whether a data set ships the two together. Any other mask may be a model's prediction."""
    if (best.name.rank, other.name.rank) != (case_files.USUAL, case_files.DERIVED):
        return False
    is_upenn = "automated" in other.path.name.lower() and "_segm." in best.path.name.lower()
    return other.name.role != REFERENCE or other.path.parent == best.path.parent or is_upenn


def _spelling(group: Sequence[Placed]) -> str:
    """Name a case whose files differ in letter case: as its folder, or else as most files."""
    names = [each.name.case for each in group]
    for folder in map(as_text, reversed(group[0].path.parent.parts[-2:])):
        if folder.casefold() == names[0].casefold():
            return folder
    return max(names, key=names.count)
