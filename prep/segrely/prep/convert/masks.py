"""Reading a reference or a brain mask, from a DICOM SEG or an image file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom

from segrely.core.cases.case_files import REFERENCE, CaseFiles, as_text
from segrely.core.cases.quality import AUTOMATIC_REFERENCES, reference_warnings
from segrely.core.errors import InputError, collect_errors
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Volume
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA
from segrely.core.task.datasets import meaning_of_names
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import Scheme
from segrely.prep.convert.dicom_files import reading
from segrely.prep.convert.seg_reading import (
    Drawing,
    Scan,
    Structure,
    drawing_of,
    on_own_grid,
    on_scan,
    structures_of,
)
from segrely.prep.convert.seg_writing import name_in
from segrely.prep.convert.series import BRAIN, SEG, Series
from segrely.schemas.predictions.mask_notes import read_note

# Where segments overlap, the later counts.
_OUTSIDE_IN = (0, OEDEMA, CORE, ENHANCING)


@dataclass(frozen=True, eq=False)
class NativeMask:
    """uint8 labels: a reference's in `brats2023`, and 1 for the brain."""

    labels: Volume
    is_automatic: bool = False
    # Of a SEG: the codes of the scans that it fits best.
    scans: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Candidates:
    """The scans that a SEG may have been drawn on, by code."""

    scans: Mapping[str, Scan] = field(default_factory=dict)
    # Whether it must lie on the slices of one. It need not where the user has named its scan.
    must_fit: bool = False


_ANY_GRID = Candidates()


def read_mask(
    series: Series,
    files: Sequence[Path],
    role: str,
    scheme: Scheme | None,
    candidates: Candidates = _ANY_GRID,
) -> NativeMask:
    if len(files) > 1:
        cause = "it holds a series of several SEG files."
        raise InputError(series.source, cause, "Keep the one that is meant.")
    if series.is_dicom:
        return _read_seg(files[0], role, scheme, candidates)
    if role != BRAIN:
        labels, note = (
            read_reference(files[0], scheme, may_be_partial=False)[0],
            read_note(files[0]),
        )
        is_models = note and note.kind != "unknown" and not note.standing and note.is_of(labels)
        # Its name is lost in the cohort.
        by_name = reference_warnings(CaseFiles(series.digest, {REFERENCE: files[0]}, BRATS))
        is_named = any(each.kind == AUTOMATIC_REFERENCES for each in by_name)
        return NativeMask(labels, is_automatic=bool(is_models or is_named))
    mask = read_volume(files[0])
    return NativeMask(Volume((mask.values() >= 0.5).astype(np.uint8), mask.grid))


def _read_seg(
    path: Path, role: str, scheme: Scheme | None, candidates: Candidates = _ANY_GRID
) -> NativeMask:
    with reading(path):
        seg = pydicom.dcmread(path)
        described = structures_of(seg)
        meaning = dict.fromkeys(described, 1)
        if described and role != BRAIN:
            meaning = _meaning(described, scheme, path)
        depths = {number: _OUTSIDE_IN.index(label) for number, label in meaning.items()}
        placed, codes = _placed(drawing_of(seg, depths, path), candidates)
    labels = Volume(np.array(_OUTSIDE_IN, np.uint8)[placed.stored], placed.grid)
    return NativeMask(labels, any(each.is_automatic for each in described.values()), codes)


def _placed(drawing: Drawing, candidates: Candidates) -> tuple[Volume, list[str]]:
    """On the scan whose images it refers to, or else whose pixels it has, or else whose slices."""
    scans = candidates.scans
    sources = [code for code, scan in scans.items() if scan.is_source_of(drawing)]
    fitting: dict[str, Volume] = {}
    misfits: list[InputError] = []
    for code in sources or scans:
        with collect_errors(misfits):
            fitting[code] = on_scan(drawing, scans[code])
    if fitting:
        codes = [code for code in fitting if fitting[code].grid is scans[code].grid] or [*fitting]
        sizes = [np.prod(fitting[code].grid.spacing_mm) for code in codes]
        if not np.allclose(sizes, sizes[0], rtol=0.01):
            cause = "its frames fit several scans that differ in the spacing of their slices."
            raise InputError(drawing.path, cause, "Name its scan under `drawn_on`.")
        return fitting[codes[0]], codes
    if candidates.must_fit:
        raise misfits[0]
    return on_own_grid(drawing), list(scans)


def _meaning(
    described: Mapping[int, Structure], scheme: Scheme | None, path: Path
) -> dict[int, int]:
    """By the segments' names, since their numbers follow the order of drawing."""
    labels = {number: name_in(each.label) for number, each in described.items()}
    types = {number: each.kind for number, each in described.items()}
    if named := meaning_of_names(labels) or meaning_of_names(types):
        return named
    if scheme and scheme.covers(set(described)):
        return {number: scheme.meaning[number] for number in described}
    raise InputError(
        path,
        "the names of its segments do not tell their tissues.",
        "Name them edema, necrosis and enhancing, or give the meaning of their numbers, as in "
        "--scheme core=1,oedema=2,enhancing=3. To convert the case without it, empty its role.",
    )


# MERGED mask_owners:
# Finding the case that a mask belongs to.

# Folders are also named after a sequence, or by a small number.
_NO_NAME = r"\d\d?|t[12]\w*|flair|seg\w*|labels?|masks?|brain|nii|gz|nifti|dicom"


class MaskOwners:
    """`cases` gives the case of each visit's code. `root` is the export's folder.

    `earlier` gives the names of each case that is converted, and is not among these scans.
    """

    def __init__(
        self,
        root: Path,
        scans: Iterable[Series],
        cases: Mapping[str, str],
        earlier: Mapping[str, Iterable[str]],
    ) -> None:
        self._root, self._cases = root, cases
        self._by_uid: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._under: dict[Path, set[str]] = defaultdict(set)
        for scan in scans:
            case, who = cases[scan.visit_code], scan.identity
            self._by_uid[who.series_uid].add(case)
            folders = [at for at in (scan.source, *scan.source.parents) if at.is_relative_to(root)]
            for folder in folders:
                self._under[folder].add(case)
            names = [case, who.accession, who.patient_id.split("/")[-1]]
            names.append(who.study_uid.split("/")[-1])
            names += [folder.name for folder in folders[:-1] if folder.is_dir()]
            for name in names:
                self._by_name[_tokens(name)].add(case)
        taken = set(self._by_name)
        for case, own in earlier.items():
            for tokens in set(map(_tokens, own)) - taken:
                self._by_name[tokens].add(case)
        self._by_name.pop((), None)

    def case_of(self, mask: Series, tree: Path) -> str:
        """Empty unless just one case fits. `tree` is the folder in which the mask was found."""
        if mask.modality == SEG:
            drawn_on = {case for uid in mask.drawn_on_uids for case in self._by_uid.get(uid, ())}
            return _only(drawn_on) or self._cases.get(mask.visit_code, "")
        around = (at for at in mask.source.parents if at in self._under and tree == self._root)
        folder = next(around, None)
        below = mask.source.relative_to(folder or tree).as_posix()
        fitting = self._named_in(_tokens(below))
        # At the top, P7-seg.nii.gz is not the mask of the export's only case, unless that is P7.
        is_unknown = folder == self._root and not fitting and re.search(r"(?i)(?<!t)\d", below)
        if folder and not is_unknown:
            fitting.append(self._under[folder])
        return _only(set.intersection(*fitting)) if fitting else ""

    def _named_in(self, tokens: tuple[str, ...]) -> list[set[str]]:
        """For each of the longest names in a path, such as a patient's, the cases that fit."""
        spans = [
            (start, stop)
            for start in range(len(tokens))
            for stop in range(start + 1, len(tokens) + 1)
            if tokens[start:stop] in self._by_name
        ]
        return [
            self._by_name[tokens[start:stop]]
            for start, stop in spans
            if not any(a <= start and stop <= b and b - a > stop - start for a, b in spans)
            and not re.fullmatch(_NO_NAME, " ".join(tokens[start:stop]))
        ]


def _tokens(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", as_text(name).casefold()))


def _only(cases: set[str]) -> str:
    return next(iter(cases)) if len(cases) == 1 else ""
