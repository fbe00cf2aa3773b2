"""Reading a reference or a brain mask, from a DICOM SEG or an image file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import highdicom
import numpy as np

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.file_names import REFERENCE
from segrely.core.cases.quality import AUTOMATIC_REFERENCES, reference_warnings
from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.brats import CORE, ENHANCING, OEDEMA
from segrely.core.task.datasets import meaning_of_names
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import Scheme
from segrely.prep.convert.dicom_files import LPS_TO_RAS, reading
from segrely.prep.convert.series import BRAIN, Series
from segrely.schemas.mask_notes import read_note

# Where segments overlap, the later counts.
_OUTSIDE_IN = (0, OEDEMA, CORE, ENHANCING)


@dataclass(frozen=True, eq=False)
class NativeMask:
    """uint8 labels: a reference's in `brats2023`, and 1 for the brain."""

    labels: Volume
    is_automatic: bool = False


def read_mask(
    series: Series, files: Sequence[Path], role: str, scheme: Scheme | None
) -> NativeMask:
    if len(files) > 1:
        cause = "it holds a series of several SEG files."
        raise InputError(series.source, cause, "Keep the one that is meant.")
    if series.is_dicom:
        return _read_seg(files[0], role, scheme)
    if role != BRAIN:
        labels, note = (
            read_reference(files[0], scheme, may_be_partial=False)[0],
            read_note(files[0]),
        )
        is_models = note and note.kind != "unknown" and not note.standing and note.is_of(labels)
        # Its name is lost in the cohort.
        by_name = reference_warnings(CaseFiles(series.digest, {REFERENCE: files[0]}))
        is_named = any(each.kind == AUTOMATIC_REFERENCES for each in by_name)
        return NativeMask(labels, is_automatic=bool(is_models or is_named))
    mask = read_volume(files[0])
    return NativeMask(Volume((mask.values() >= 0.5).astype(np.uint8), mask.grid))


def _read_seg(path: Path, role: str, scheme: Scheme | None) -> NativeMask:
    with reading(path):
        seg = highdicom.seg.segread(path)
        described = {number: seg.get_segment_description(number) for number in seg.segment_numbers}
        meaning = (
            dict.fromkeys(described, 1) if role == BRAIN else _meaning(described, scheme, path)
        )
        labels = np.zeros((), np.uint8)
        for number in sorted(meaning, key=lambda number: _OUTSIDE_IN.index(meaning[number])):
            segment = seg.get_volume(segment_numbers=[number])
            labels = np.where(segment.array[..., 0] >= 0.5, np.uint8(meaning[number]), labels)
        kinds = {each.get("SegmentAlgorithmType") for each in described.values()}
        grid = Grid(labels.shape, LPS_TO_RAS @ segment.affine, tuple(segment.spacing))
    return NativeMask(Volume(labels, grid), is_automatic="AUTOMATIC" in kinds)


def _meaning(
    described: Mapping[int, highdicom.seg.SegmentDescription], scheme: Scheme | None, path: Path
) -> dict[int, int]:
    """By the segments' names, since their numbers follow the order of drawing."""
    # `export` ends a label with the model's name, in square brackets.
    labels = {
        number: re.sub(r"(: .*) \[.*\]$", r"\1", each.segment_label)
        for number, each in described.items()
    }
    types = {number: each.segmented_property_type.meaning for number, each in described.items()}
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
