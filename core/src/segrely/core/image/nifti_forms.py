"""The grid that a NIfTI header's sform, qform and pixdim declare together."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import HeaderDataError

from segrely.core.image.headers import checked_grid, is_same_size, require_volumes
from segrely.core.image.shear import ShearedSpacing, is_sheared, upright
from segrely.core.image.volume import ONE_FORM, Array, Grid

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER_CODE = 1
# Far above the rounding of a quaternion, below the least shear that counts.
_SAME_AXIS = 3e-4

log = logging.getLogger(__name__)


@np.errstate(all="ignore")
def grid_of(header: Any, path: Path, volumes: int = 1) -> Grid:
    shape = tuple(int(length) for length in header.get_data_shape())
    require_volumes(shape, volumes, path)
    if header["pixdim"][0] not in (-1, 1):
        header["pixdim"][0] = 1  # NIfTI reads a qfac of 0 as 1.
    in_mm = np.diag([_MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)] * 3 + [1])
    affine, qform = np.array(header.get_best_affine(), np.float64), _qform_of(header)
    pixdim = np.abs(np.array(header.get_zooms()[:3], np.float64))
    if _lacks_sizes(affine, pixdim, has_qform=qform is not None):
        # As ITK, and so nnU-Net, reads it.
        if qform is None or header["sform_code"] == _SCANNER_CODE:
            affine = affine * [*pixdim, 1]
        else:
            affine = qform
    steps = None if qform is None else _tilted_steps(affine[:3, :3], qform[:3, :3])
    unit_mm = in_mm[0, 0]
    affine = affine * in_mm.diagonal()[:, None]
    grid = checked_grid(
        shape[:3], affine, pixdim * unit_mm, path, None if steps is None else steps * unit_mm
    )
    if qform is None or not header["sform_code"]:
        return replace(grid, lacks_orientation=not (header["qform_code"] or header["sform_code"]))
    return _compared(grid, replace(grid, affine=in_mm @ qform), path)


def set_forms(header: Any, grid: Grid) -> None:
    """So that `grid_of` gives the grid back, with its shear."""
    qform, spacing = grid.affine.copy(), grid.spacing_mm
    if isinstance(spacing, ShearedSpacing):
        slice_axis = int(np.argmax(np.linalg.norm(spacing.steps, axis=0) / spacing))
        qform[:3, :3] = upright(spacing.steps, slice_axis)
    header.set_qform(qform, code=_SCANNER_CODE)
    header.set_sform(grid.affine, code=_SCANNER_CODE)
    header.set_zooms(spacing)
    header.set_xyzt_units("mm")


def _qform_of(header: Any) -> Array | None:
    try:
        qform: Array | None = header.get_qform(coded=True)[0]
    except (ValueError, HeaderDataError):
        return None
    return qform if qform is not None and np.isfinite(qform).all() else None


def _lacks_sizes(sform: Array, pixdim: Array, *, has_qform: bool) -> bool:
    """Whether it holds directions alone, as ACDC's does.

    Where no qform bears pixdim out, only a sform without an origin gives way, and only to the
    sizes of a stack of slices. Of two sizes of cubes, either may be true.
    """
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    is_unit = is_same_size(lengths, 1.0) and not is_sheared(sform[:3, :3])
    is_borne_out = has_qform or not (sform[:3, 3].any() or is_same_size(pixdim, pixdim[0]))
    return is_unit and is_borne_out and not is_same_size(lengths, pixdim)


def _tilted_steps(sform: Array, qform: Array) -> Array | None:
    """The true steps, where the qform has the sform's slices and stacks them at right angles.

    So dcm2niix writes a tilted gantry. Its sform's step from slice to slice has the right
    direction, but only the length that lies across the slices.
    """
    if not is_sheared(sform):
        return None
    lengths = np.linalg.norm(qform, axis=0)
    differs = np.linalg.norm(sform - qform, axis=0) > _SAME_AXIS * lengths
    stretch = np.where(differs, lengths**2 / (sform * qform).sum(axis=0), 1)
    is_tilt = differs.sum() == 1 and (stretch > 0).all() and np.isfinite(stretch).all()
    return np.asarray(sform * stretch) if is_tilt else None


def _compared(grid: Grid, by_qform: Grid, path: Path) -> Grid:
    """The grid, with a qform that contradicts it on record."""
    gap_mm = grid.largest_gap_mm(by_qform)
    if isinstance(grid.spacing_mm, ShearedSpacing) and grid.axis_codes == by_qform.axis_codes:
        # A qform cannot hold a shear, so only its first voxel must agree.
        gap_mm = float(np.abs(grid.affine - by_qform.affine)[:, 3].max())
    if gap_mm < min(grid.spacing_mm) / 2:
        return grid
    log.warning(
        "%s: its qform (%s) contradicts its sform (%s), which is the one that is read, by up to "
        "%.3g mm. %s",
        *(path, by_qform.axis_codes, grid.axis_codes, gap_mm, ONE_FORM),
    )
    return replace(grid, qform_codes=by_qform.axis_codes)
