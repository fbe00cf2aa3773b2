"""Pairing labels with predictions whose samples an older segrely named by their number."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from segrely.app.pipeline.label_sets import LabelledCase, LabelSet
from segrely.core.cases.case_files import is_sample_name
from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Array
from segrely.prep.samples import release_1_names
from segrely.schemas.conditions import SHARED_DRAWS
from segrely.schemas.prediction_files import PredictionFolder

_OLDER = "its masks were made for a site that an older segrely prepared"
_OR_PREDICT = "Or run `segrely predict` on the new site, into a new folder."
_SAMPLED_MM = 3.0
# A mask is of its case from this Dice on, and of another that it fits better by as much.
_FITTING_DICE = 0.25


def named_as_predicted(labels: LabelSet, folder: PredictionFolder, source: Path) -> LabelSet:
    """`labels` under the names that the masks have, so that a deleted site can be prepared anew."""
    written, study = set(filter(is_sample_name, folder.masks)), labels.study
    samples = [sample for case in labels.cases for sample in case.samples]
    if not written or samples[0].checksum is None or written & {s.name for s in samples}:
        return labels
    older = study.in_version(SHARED_DRAWS)
    names = release_1_names(len(labels.cases), older)
    if not written <= {name for row in names for name in row}:
        # Such names count up, and share their last digits.
        if len(written) > 1 and len({name[-3:] for name in written}) == 1:
            raise InputError(
                source,
                f"{_OLDER}, with another study or another number of cases than these labels.",
                "Prepare exactly those cases in a new folder, with that study and the line "
                f"`corruptions_version: 1` in its file. {_OR_PREDICT}",
            )
        return labels
    if older != study:
        raise InputError(
            source,
            f"{_OLDER}, with version 1 of the corruptions. These labels have version "
            f"{study.corruptions_version}.",
            "Prepare the cohort in a new folder, with the line `corruptions_version: 1` in the "
            f"study file (under `preset: NAME` for a preset), and give those labels. {_OR_PREDICT}",
        )
    cases = [
        replace(case, samples=[replace(s, name=n) for s, n in zip(case.samples, row, strict=True)])
        for case, row in zip(labels.cases, names, strict=True)
    ]
    # Every cohort of one size had these names. A manifest's checksums tell them apart later.
    if folder.inference is None and not _fit_their_cases(cases, folder):
        raise InputError(
            source,
            f"{_OLDER}, whose names do not tell the case, and they do not fit these references.",
            f"Prepare exactly the cases of that site, under the same names. {_OR_PREDICT}",
        )
    return replace(labels, cases=cases)


def _fit_their_cases(cases: Sequence[LabelledCase], folder: PredictionFolder) -> bool:
    """Whether most clean masks overlap their own reference, and none fits another far better."""
    masks = [_voxels(folder.masks.get(case.samples[0].name)) for case in cases]
    both = [*masks, *(_voxels(case.reference) for case in cases)]
    sizes, count = np.array([len(voxels) for voxels in both]), len(cases)
    columns = np.unique(np.concatenate(both), return_inverse=True)[1]
    if not sizes[:count].any():
        return False
    table = sparse.csr_array((np.ones(len(columns)), columns, np.r_[0, sizes.cumsum()]))
    shared = (table[:count] @ table[count:].T).toarray()
    dice = 2 * shared / np.add.outer(sizes[:count], sizes[count:]).clip(min=1)
    own, best = dice.diagonal(), dice.max(axis=1)
    fits = (own >= _FITTING_DICE) & (own == best)
    is_anothers = (best >= 2 * _FITTING_DICE) & (best > own + _FITTING_DICE)
    return bool(2 * fits.sum() > np.count_nonzero(sizes[:count]) and not is_anothers.any())


def _voxels(path: Path | None) -> Array:
    """A number for each labelled voxel of a coarse lattice. A lost or damaged mask has none."""
    with suppress(InputError):
        if path:
            mask = read_volume(path).reoriented("LPS")
            steps = (max(round(_SAMPLED_MM / mm), 1) for mm in mask.grid.spacing_mm)
            i, j, k = np.nonzero(mask.stored[tuple(slice(None, None, step) for step in steps)])
            return np.asarray((i << 40) + (j << 20) + k)
    return np.zeros(0, np.int64)
