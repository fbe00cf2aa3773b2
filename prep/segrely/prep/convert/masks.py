"""Reading a reference or a brain mask, from a DICOM SEG or an image file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

from segrely.core.cases.case_files import REFERENCE, CaseFiles
from segrely.core.cases.quality import AUTOMATIC_REFERENCES, reference_warnings
from segrely.core.errors import InputError, collect_errors
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Volume
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA
from segrely.core.task.datasets import meaning_of_names
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import Scheme
from segrely.prep.convert import seg_reading
from segrely.prep.convert.dicom_files import reading
from segrely.prep.convert.roles import BRAIN
from segrely.prep.convert.seg_reading import Drawing, Scan, Structure
from segrely.prep.convert.seg_writing import name_in
from segrely.prep.convert.series import Series
from segrely.schemas.predictions.mask_notes import read_note

# Where segments overlap, the later counts.
_OUTSIDE_IN = (0, OEDEMA, CORE, ENHANCING)


@dataclass(frozen=True, eq=False)
class NativeMask:
    """A mask on its own grid, in uint8: a reference's labels in `brats2023`, or 1 for the brain."""

    labels: Volume
    is_automatic: bool = False
    # The codes of the scans that it may have been drawn on. The first is taken.
    scans: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Candidates:
    """The scans that a SEG may have been drawn on, by code."""

    scans: Mapping[str, Scan]
    # Whether it must lie on the slices of one. It need not where the user has named its scan.
    must_fit: bool = False


def read_mask(
    series: Series, files: Sequence[Path], role: str, scheme: Scheme | None, candidates: Candidates
) -> NativeMask:
    """Read a reference or a brain mask, and tell whether a program seems to have made it."""
    if len(files) > 1:
        cause = "it holds a series of several SEG files."
        raise InputError(series.source, cause, "Keep the one that is meant.")
    if series.is_dicom:
        return _read_seg(files[0], role, scheme, candidates)
    if role != BRAIN:
        labels = read_reference(files[0], scheme, may_be_partial=False)[0]
        note = read_note(files[0])
        is_models = note and note.kind != "unknown" and not note.standing and note.is_of(labels)
        # The cohort does not keep the file's name, so this is the place to judge it.
        by_name = reference_warnings(CaseFiles(series.digest, {REFERENCE: files[0]}, BRATS))
        is_named = any(each.kind == AUTOMATIC_REFERENCES for each in by_name)
        return NativeMask(labels, is_automatic=bool(is_models or is_named))
    mask = read_volume(files[0])
    return NativeMask(Volume((mask.values() >= 0.5).astype(np.uint8), mask.grid))


def _read_seg(path: Path, role: str, scheme: Scheme | None, candidates: Candidates) -> NativeMask:
    with reading(path):
        seg = pydicom.dcmread(path)
        described = seg_reading.structures_of(seg)
        meaning = dict.fromkeys(described, 1)
        if described and role != BRAIN:
            meaning = _meaning(described, scheme, path)
        depths = {number: _OUTSIDE_IN.index(label) for number, label in meaning.items()}
        drawn, codes = placed(seg_reading.drawing_of(seg, depths, path), candidates)
    labels = Volume(np.array(_OUTSIDE_IN, np.uint8)[drawn.stored], drawn.grid)
    return NativeMask(labels, any(e.algorithm == "AUTOMATIC" for e in described.values()), codes)


def placed(drawing: Drawing, candidates: Candidates) -> tuple[Volume, list[str]]:
    """Place a SEG on the scan whose images it refers to, or else whose pixels or slices it has."""
    scans = candidates.scans
    sources = [code for code, scan in scans.items() if scan.is_source_of(drawing)]
    fitting: dict[str, Volume] = {}
    misfits: list[InputError] = []
    for code in sources or scans:
        with collect_errors(misfits):
            fitting[code] = seg_reading.on_scan(drawing, scans[code])
    if fitting:
        codes = [code for code in fitting if fitting[code].grid is scans[code].grid] or [*fitting]
        sizes = [np.prod(fitting[code].grid.spacing_mm) for code in codes]
        if not np.allclose(sizes, sizes[0], rtol=0.01):
            cause = "its frames fit several scans that differ in the spacing of their slices."
            raise InputError(drawing.path, cause, "Name its scan under `drawn_on`.")
        return fitting[codes[0]], codes
    if candidates.must_fit:
        raise misfits[0]
    return seg_reading.on_own_grid(drawing), list(scans)


def _meaning(
    described: Mapping[int, Structure], scheme: Scheme | None, path: Path
) -> dict[int, int]:
    """Give segments their labels by name, since their numbers follow the order of drawing."""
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
