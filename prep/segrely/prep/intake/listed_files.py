"""The files that a `dataset.json` declares, which count whatever they are named."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from segrely.core.cases.case_files import FURTHER_RATERS, REFERENCE, FileName
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.core.task import datasets
from segrely.core.task.task import Task
from segrely.prep.intake.layouts import Layout, Placed, home_of, lay_out

# The Decathlon's lists of cases, and MONAI's.
_LISTS = ("training", "validation", "test")


@dataclass(frozen=True)
class _ListedCase:
    """A declared case, with a scan for each channel, or one that has them along a fourth axis."""

    name: str
    scans: tuple[Path, ...]
    reference: Path | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        """Its scans and any reference."""
        return (*self.scans, self.reference) if self.reference else self.scans


def lay_out_as_declared(
    root: Path, files: Sequence[Path], patterns: Mapping[str, str], task: Task, *, of_masks: bool
) -> Layout:
    """Place images by the site's patterns first, then by the description, and then by name."""
    description = datasets.description_of(root)
    kept = _with_declared_ending(description, files, task) if description else files
    layout = lay_out(root, kept, patterns, task, of_masks=of_masks)
    layout.passed_over |= {*files} - {*kept}
    if patterns or not description:
        return layout
    own, is_beside = {_plain(path): path for path in kept}, description.parent == root.absolute()
    cases, is_complete = _listed_cases(description, own, task, is_beside=is_beside)
    if not cases:
        return layout
    names = {_plain(each.path): each.name for each in layout.placed}
    roles = datasets.channels_of(description) if task.has_named_channels else task.roles
    listed: list[Placed] = []
    for case in cases:
        parts = [p for p in _placed(case, roles, description) if is_beside or p.path in own]
        if is_complete or not _names_agree(parts, names):
            listed += [replace(each, path=own.get(each.path, each.path)) for each in parts]
    taken = {each.path for each in listed}
    others = [each for each in layout.placed if each.path not in taken]
    unplaced = [path for path in layout.unplaced if path not in taken]
    if is_complete:
        # A description has no place for a further rater.
        named = {case.name for case in cases}
        rated = [e for e in others if e.name.role in FURTHER_RATERS and e.name.case in named]
        unplaced += dict.fromkeys(each.path for each in others if each not in rated)
        others = rated
    return Layout([*others, *listed], unplaced, layout.passed_over - taken)


def _placed(case: _ListedCase, roles: Sequence[str], description: Path) -> list[Placed]:
    if len(case.scans) == len(roles):
        scans = [Placed(p, FileName(case.name, r)) for p, r in zip(case.scans, roles, strict=True)]
    elif len(case.scans) == 1:
        scans = [Placed(case.scans[0], FileName(case.name, r), n) for n, r in enumerate(roles)]
    else:
        cause = f"it lists {len(case.scans)} scans for {case.name}, and has {len(roles)} channels."
        raise InputError(description, cause, "List one file for each channel.")
    masks = [Placed(case.reference, FileName(case.name, REFERENCE))] if case.reference else []
    return scans + masks


def _names_agree(listed: Sequence[Placed], names: Mapping[Path, FileName]) -> bool:
    """Whether the files' names make the same case of them, which then keeps that name."""
    roles = {each.path: each.name.role for each in listed}
    if any(path not in names or names[path].role != role for path, role in roles.items()):
        return False
    return len({names[path].case or home_of(path) for path in roles}) == 1


def _plain(path: Path) -> Path:
    """Spell a path from the root and without `..`, but keep its links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _listed_cases(
    description: Path, own: Collection[Path], task: Task, *, is_beside: bool
) -> tuple[list[_ListedCase], bool]:
    """Read the cases of a description, which may only have been copied to the `own` files' folder.

    Also tells whether they are all: nnU-Net reads no other, but the Decathlon's lists may be stale.
    """
    dataset = datasets.read_description(description)
    if isinstance(dataset.get("dataset"), dict):
        cases = [*_of_nnunet(dataset["dataset"], description)]
        if any(p in own or (is_beside and p.is_file()) for case in cases for p in case.files):
            return cases, True
    numbered = _by_channel_numbers(datasets.channel_names_in(description), own, task)
    return [*_of_decathlon(dataset, description.parent, task), *numbered], False


def _with_declared_ending(description: Path, files: Sequence[Path], task: Task) -> list[Path]:
    """Of one image in several formats, keep that of `file_ending`, as nnU-Net reads no other."""
    ending, known = str(datasets.read_description(description).get("file_ending")), set(files)
    stem = partial(image_stem, with_photos=task.is_of_photos)
    if stem(f"case{ending}") != "case":
        return list(files)
    twins = ((path, path.with_name(f"{stem(path.name)}{ending}")) for path in files)
    return [path for path, twin in twins if twin == path or twin not in known]


def _of_nnunet(by_name: Mapping[str, Any], description: Path) -> Iterator[_ListedCase]:
    for name, entry in by_name.items():
        scans, references = (_paths(entry, key, description.parent) for key in ("images", "label"))
        if not scans or len(references) != 1:
            cause = f"its key `dataset` does not give {name[:100]!r} its `images` and one `label`."
            fix = 'Write each case as "CASE": {"images": ["scan.nii.gz"], "label": "mask.nii.gz"}.'
            raise InputError(description, cause, fix)
        yield _ListedCase(name, scans, references[0])


def _of_decathlon(dataset: Mapping[str, Any], folder: Path, task: Task) -> list[_ListedCase]:
    """List the cases whose files are there: nnU-Net v1 lists scans without a channel's number."""
    stem_of = partial(image_stem, with_photos=task.is_of_photos)
    entries = (e for key in _LISTS if isinstance(dataset.get(key), list) for e in dataset[key])
    pairs = {_paths(entry, "label", folder): _paths(entry, "image", folder) for entry in entries}
    named = {
        (scans, masks[0]): scans[0] if len(scans) == 1 else masks[0]
        for masks, scans in pairs.items()
        if scans and masks and all(p.is_file() and stem_of(p.name) for p in (*scans, *masks))
    }
    stems = Counter(stem_of(path.name) for path in named.values())
    homes = Counter(home_of(path).name for path in named.values())

    def name_of(path: Path) -> str:
        stem, home = stem_of(path.name) or "", home_of(path).name
        return stem if stems[stem] == 1 else home if homes[home] == 1 else f"{home}_{stem}"

    return [_ListedCase(name_of(path), *files) for files, path in named.items()]


def _by_channel_numbers(names: Any, files: Collection[Path], task: Task) -> list[_ListedCase]:
    """Scans whose numbers are the description's own, where those do not start at 0."""
    keys = sorted(f"{key:0>4}" for key in names) if isinstance(names, dict) else []
    found: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in sorted(files):
        match = re.fullmatch(r"(.+)_(\d{4})", image_stem(path.name, task.is_of_photos) or "")
        if match and datasets.is_images_folder(path.parent):
            found[path.parent, match[1]][match[2]] = path
    is_from_zero = keys == [f"{number:04d}" for number in range(len(keys))]
    if is_from_zero or any(list(own) != keys for own in found.values()):
        return []
    return [_ListedCase(name, tuple(own.values())) for (_, name), own in found.items()]


def _paths(entry: Any, key: str, folder: Path) -> tuple[Path, ...]:
    given = entry.get(key) if isinstance(entry, dict) else None
    texts = [t for t in (given if isinstance(given, list) else [given]) if isinstance(t, str)]
    return tuple(_plain(folder / os.path.expandvars(text.replace("\0", ""))) for text in texts)
