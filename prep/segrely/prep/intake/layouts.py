"""Giving each image of a folder its case and role, by its name and its place."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from segrely.core.cases import case_files, structure_folders
from segrely.core.cases.case_files import REFERENCE, UNMARKED, FileName, as_text, by_patterns
from segrely.core.cases.photo_folders import IMAGE
from segrely.core.cases.structure_folders import case_of, is_case_of, is_combined, stems_by_folder
from segrely.core.errors import InputError
from segrely.core.image.formats import SLICER_ENDING, image_stem, is_photo
from segrely.core.task import datasets
from segrely.core.task.brats import IMAGES_FOLDER, VISIT, is_generic_folder
from segrely.core.task.task import Task
from segrely.prep.intake.photo_names import copies_among, name_photos

_REFERENCES_FOLDER = re.compile(
    r"labels(tr|ts|val?)?|gt(_segmentations|_niftis)?|ground.?truth|references", re.IGNORECASE
)

_MASKS_FOLDER = re.compile(r"label|masks?|segs?|segmentations?", re.IGNORECASE)
# KiTS has each rater's outline of each lesion, and in 2021 their union and intersection.
_OF_RATERS = re.compile(r".+_instance-\d+_annotation-\d+|aggregated_(and|or)_seg", re.IGNORECASE)
_TIME_SERIES = re.compile(r"(.+[-_])(4d|cine|(half_)?sequence)(_gt)?", re.IGNORECASE)

Trail = tuple[str, ...]


@dataclass(frozen=True)
class Placed:
    """A file with the case and the role that it was given."""

    path: Path
    name: FileName
    # Which volume of a 4-D or colour file this is.
    volume: int | None = None
    # The folder of a mask that has a file for each structure. `path` then only tells its case.
    structures: Path | None = None

    @property
    def source(self) -> Path:
        """What is read: the folder of structures, or else the file."""
        return self.structures or self.path


@dataclass
class Layout:
    """The images of a tree: those that were given a role, and the rest."""

    placed: list[Placed] = field(default_factory=list)
    unplaced: list[Path] = field(default_factory=list)
    # Those that are known to be no case, and so need no warning.
    passed_over: set[Path] = field(default_factory=set)


def lay_out(
    root: Path,
    files: Sequence[Path],
    patterns: Mapping[str, str],
    task: Task,
    *,
    of_masks: bool = False,
) -> Layout:
    """Give each image its case and role. A plain `t1` gets its case from `named_by_folders`.

    `of_masks` says that an image whose name and folder tell no role is no scan.
    """
    if task.is_of_photos and _has_raw_photos(files):
        return _lay_out_photos(name_photos(root, files, patterns, task, of_masks=of_masks), task)
    if not task.has_named_channels:
        return _lay_out_task(root, files, patterns, task, of_masks=of_masks)
    layout = Layout()
    channels_in = cache(_channels_in)
    for path in files:
        if (stem := image_stem(as_text(path.name))) is None:
            continue
        folder = path.absolute().parent
        # Kaggle unpacks `CASE_flair.nii.gz` to a folder of that name around a file of another.
        packed = image_stem(as_text(folder.name)) if path.parent != root else None
        name = case_files.parse_name(packed, patterns) if packed else None
        name = name or case_files.parse_name(stem, patterns, [*map(as_text, folder.parts)])
        if not name and path.name.lower().endswith(SLICER_ENDING) and REFERENCE not in patterns:
            name = FileName(stem, REFERENCE, UNMARKED)
        if not name and _REFERENCES_FOLDER.fullmatch(folder.name):
            name = FileName(stem, REFERENCE, UNMARKED)
        if name:
            layout.placed.append(Placed(path, name))
        elif datasets.is_images_folder(folder):
            is_decathlon = re.fullmatch(r"brats_\d{3}", stem, re.IGNORECASE) is not None
            stack = channels_in(folder, is_decathlon)
            if numbered := re.fullmatch(r"(.+)_000([0-3])", stem):
                layout.placed.append(Placed(path, FileName(numbered[1], stack[int(numbered[2])])))
            else:
                layout.placed += [Placed(path, FileName(stem, c), n) for n, c in enumerate(stack)]
        else:
            layout.unplaced.append(path)
    return layout


def _has_raw_photos(files: Collection[Path]) -> bool:
    """Prepared samples are NIfTI files, beside which a picture is no case."""
    is_prepared = any(case_files.is_sample_name(path.parent.name) for path in files)
    return any(map(is_photo, files)) and not is_prepared


def _lay_out_photos(names: Mapping[Path, FileName | None], task: Task) -> Layout:
    layout = Layout(passed_over=copies_among(names))
    for path, name in names.items():
        if path in layout.passed_over:
            continue
        if name is None:
            layout.unplaced.append(path)
        elif name.role == IMAGE:
            stack = enumerate(task.roles)
            layout.placed += [Placed(path, replace(name, role=role), n) for n, role in stack]
        else:
            layout.placed.append(Placed(path, name))
    return layout


def _lay_out_task(
    root: Path, files: Iterable[Path], patterns: Mapping[str, str], task: Task, *, of_masks: bool
) -> Layout:
    layout, by_folder = Layout(), stems_by_folder(files)
    structures = structure_folders.structure_folders(by_folder, task)
    parts = {
        path for own in structure_folders.structure_files(by_folder, task).values() for path in own
    }
    names = {
        path: name
        for folder, stems in by_folder.items()
        for path, name in _marked(folder, stems, patterns, task).items()
    }
    # Whatever else lies in these is not another case.
    homes = {path.parent for path, name in names.items() if name.is_scan and not name.case}
    masks = {s for f, stems in by_folder.items() if _is_of_masks(f) for s in stems.values()}
    scanned = {name.case for name in names.values() if name.is_scan}
    labelled = masks | {name.case for name in names.values() if not name.is_scan}
    for folder, stems in by_folder.items():
        above = [*map(as_text, folder.absolute().parts)]
        is_image = IMAGES_FOLDER.fullmatch(above[-1]) is not None
        is_in_a_case = any(f in homes and f != root for f in (folder, *folder.parents))
        is_numbered = bool(case_files.numbered_channels(stems.values(), task))
        for path, stem in stems.items():
            if name := by_patterns(stem, patterns, above):
                layout.placed.append(Placed(path, name))
                continue
            name = names.get(path)
            if name and name.is_scan and name.case and len(task.roles) == 1 and stem in masks:
                name = replace(name, case=stem)  # Its mask has the same ending, as in 1_t2.
            is_part = path in parts or is_combined(path, structures)
            if is_part or _is_by_product(path, stem, stems.values()):
                layout.passed_over.add(path)
                continue
            if folder in structures:
                if stem == above[-1] and len(task.roles) == 1:
                    name = FileName(stem, task.roles[0], UNMARKED)
                if not (name and name.is_scan and is_case_of(name.case, folder)):
                    # Most likely a further structure, but `patterns` may make it the scan.
                    layout.passed_over.add(path)
                    layout.unplaced.append(path)
                    continue
            if name is None and (_is_of_masks(folder) or path.name.lower().endswith(SLICER_ENDING)):
                name = FileName(stem, REFERENCE, UNMARKED)
            # CASE_adc beside CASE_t2 is no further case, unless it has a mask of its own.
            starts = {stem[: end.start()] for end in re.finditer(r"[-_. ](?=\D)", stem)}
            is_further = stem not in labelled and not scanned.isdisjoint(starts)
            is_free = len(task.roles) == 1 and not (is_in_a_case or is_further)
            if name is None and is_free and (is_image or not of_masks):
                name = FileName(stem, task.roles[0], UNMARKED)
            if name and name.role not in patterns:
                layout.placed.append(Placed(path, name))
            elif is_image and not is_numbered and patterns.keys().isdisjoint(task.roles):
                stack = enumerate(task.roles)
                layout.placed += [Placed(path, FileName(stem, role), n) for n, role in stack]
            else:
                layout.unplaced.append(path)
    layout.placed += _as_masks(root, structures, homes, patterns)
    return layout


def _as_masks(
    root: Path,
    structures: Mapping[Path, Sequence[Path]],
    homes: Collection[Path],
    patterns: Mapping[str, str],
) -> Iterator[Placed]:
    """Place each folder of structures. One in a case's home is that case's, whatever its name."""
    for folder, (first, *_) in structures.items():
        *above, own = map(as_text, folder.absolute().parts)
        name = by_patterns(own, patterns, above)
        if name is None and REFERENCE not in patterns:
            is_nameless = folder == root and folder not in homes
            name = FileName(case_of(folder) if is_nameless else "", REFERENCE)
        if name and not name.is_scan:
            is_inside = folder.parent in homes and folder not in homes
            yield Placed(folder if is_inside else first, name, structures=folder)


def _marked(
    folder: Path, stems: Mapping[Path, str], patterns: Mapping[str, str], task: Task
) -> dict[Path, FileName]:
    """The files of a folder whose names tell their role."""
    is_mask, above = _is_of_masks(folder), [*map(as_text, folder.absolute().parts)]
    by_numbers = case_files.numbered_masks if is_mask else case_files.numbered_channels
    numbered = by_numbers(stems.values(), task)
    names = {
        path: by_patterns(stem, patterns, above)
        or numbered.get(stem)
        or case_files.parse_task_name(stem, task, has_scans=not is_mask)
        for path, stem in stems.items()
    }
    return {path: name for path, name in names.items() if name}


def _is_of_masks(folder: Path) -> bool:
    name = folder.absolute().name
    return bool(_REFERENCES_FOLDER.fullmatch(name) or _MASKS_FOLDER.fullmatch(name))


def _is_by_product(path: Path, stem: str, beside: Iterable[str]) -> bool:
    """Whether it is what a reference was merged from, or a time series that cases were cut from."""
    if _OF_RATERS.fullmatch(stem) or "segmentation_samples" in path.parts[-3:-1]:
        return True
    if series := _TIME_SERIES.fullmatch(stem):
        return any(
            each.startswith(series[1]) and case_files.without_phase(each) != each for each in beside
        )
    return False


def named_by_folders(trees: Mapping[Path, Sequence[Placed]]) -> dict[Path, list[Placed]]:
    """Name each plain file after its folder, with as many folders above as tell the cases apart.

    The first tree that has plain scans sets the rule for all, so that references pair up.
    """
    trails: dict[tuple[Path, Path], Trail] = {}
    by_kind: dict[tuple[Path, bool], set[Trail]] = defaultdict(set)
    for root, tree in trees.items():
        for each in (each for each in tree if not each.name.case):
            trail = _trail(root, each.path) or (as_text(next(iter(trees)).resolve().name),)
            trails[root, each.path] = trail
            by_kind[root, each.name.is_scan].add(trail)
    leading = next((by_kind[key] for key in by_kind if key[1]), next(iter(by_kind.values()), set()))
    tail = _shared_tail(leading)
    depth = _telling_depth({_without(trail, tail) for trail in leading})
    of_scans = (trail for (_, is_scan), kind in by_kind.items() if is_scan for trail in kind)
    scans = {_name_of(own, depth).casefold(): own for own in (_without(t, tail) for t in of_scans)}

    def named(root: Path, each: Placed) -> Placed:
        if each.name.case:
            return each
        own = _without(trails[root, each.path], tail)
        case = _name_of(own, depth)
        if not each.name.is_scan and _diverge(own, scans.get(case.casefold(), own)):
            # C/2020 is not the reference of A/2020, though both would be named 2020.
            case = "_".join(own)
        return replace(each, name=replace(each.name, case=case))

    return {root: [named(root, each) for each in tree] for root, tree in trees.items()}


def home_of(path: Path) -> Path:
    """Give a file's folder, passing over those that only sort a case's files."""
    return next((each for each in path.parents if not is_generic_folder(each.name)), path.parent)


def _name_of(trail: Trail, depth: int) -> str:
    """Name a case by its last folders. A visit keeps the one above it, which is its patient's."""
    sessions = [len(trail) - n for n, part in enumerate(trail) if part.lower().startswith("ses-")]
    sessions += [1] if trail and re.fullmatch(VISIT, trail[-1], re.IGNORECASE) else []
    return "_".join(trail[-max([depth, *(levels + 1 for levels in sessions)]) :])


def _diverge(one: Trail, other: Trail) -> bool:
    """Whether they differ at a level that both have, counted from the files upwards."""
    return any(a.casefold() != b.casefold() for a, b in zip(one[::-1], other[::-1], strict=False))


def _trail(root: Path, path: Path) -> Trail:
    parts = [part for part in path.parent.relative_to(root).parts if not image_stem(part)]
    return tuple(as_text(part) for part in parts if not is_generic_folder(part))


def _shared_tail(trails: Collection[Trail]) -> Trail:
    """An extra level that every case has, as in `CASE/preop/t1.nii.gz`."""
    length = 0
    while len(trails) > 1 and all(len(trail) > length + 1 for trail in trails):
        if len({trail[-length - 1] for trail in trails}) > 1:
            break
        length += 1
    return next(iter(trails))[-length:] if length else ()


def _without(trail: Trail, tail: Trail) -> Trail:
    return trail[: -len(tail)] if tail and trail[-len(tail) :] == tail else trail


def _telling_depth(trails: Collection[Trail]) -> int:
    deepest = max(map(len, trails), default=1)
    depths = (d for d in range(1, deepest) if len({t[-d:] for t in trails}) == len(trails))
    return next(depths, deepest)


def _channels_in(folder: Path, is_decathlon: bool) -> tuple[str, ...]:
    """Tell which scan each channel of a folder's images is."""
    description = datasets.description_of(folder)
    if description and (channels := datasets.channels_of(description)):
        return channels
    if is_decathlon:
        return datasets.DECATHLON_CHANNELS
    cause = f"no {datasets.DATASET_FILE} beside it tells which scan each channel is."
    fix = 'Put the dataset\'s own there, or give `patterns` in site.yaml, such as t1n: "*_0000".'
    raise InputError(folder, cause, fix)
