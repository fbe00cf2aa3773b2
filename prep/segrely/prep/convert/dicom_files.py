"""Reading DICOM files, classic or enhanced: what a series is, where its slices lie, its voxels.

The voxels come through dcm2niix, and are checked against the headers.
"""

import shutil
import subprocess
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pydicom
from pydicom.multival import MultiValue
from pydicom.pixels.utils import get_expected_length

from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Array, Grid, ShearedSpacing, Volume
from segrely.prep.convert.series import RTSTRUCT, Identity, Series, digest_of

_EXPORT_AGAIN = "Export the series from the PACS again."
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_NO_AGENT = ("", "no", "none", "n", "0", "n/a", "na", "-")
_LONGEST_TIME_MS = 1e6
# A longer series number may be a date, or a record number.
_NUMBER_LIMIT = 1e5
# Of a voxel: how far a slice may lie from its place on the series' grid.
_OFF_GRID = 0.1

FEWEST_VOXELS = 8
# Ignore the user's defaults, write one plain file and no sidecar, and keep the slices' axes.
_OPTIONS = ("-g", "i", "-b", "n", "-z", "n", "-m", "y", "-x", "i", "-f", "scan")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the block's errors into ours, and hide its warnings: both quote a header's values."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(path, "you may not read it.", "Make the file readable.") from error
    except Exception as error:  # A damaged header can raise nearly anything.
        cause = f"it cannot be read as DICOM ({type(error).__name__})."
        raise InputError(path, cause, _EXPORT_AGAIN) from error


def read_header(path: Path) -> pydicom.Dataset:
    """Read a DICOM file without its pixels."""
    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def series_of(header: pydicom.Dataset, path: Path) -> Series:
    """Describe the series of one file. A second echo, or a locator among the slices, is another."""

    def text(keyword: str) -> str:
        return str(header.get(keyword) or "").strip()

    def first(*keywords: str) -> float | None:
        numbers = (_number(attribute(header, keyword)) for keyword in keywords)
        return next(filter(None, numbers), None)

    identity = Identity(
        *map(text, ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")),
        *map(text, ("StudyDate", "AccessionNumber")),
        *map(str, (header.StudyInstanceUID, header.SeriesInstanceUID, text("SeriesDescription"))),
    )
    image_type, echo_ms = _words(header.get("ImageType")), first("EffectiveEchoTime", "EchoTime")
    technique = _words(header.get("ScanningSequence"))
    technique += ("EP",) * (text("EchoPlanarPulseSequence") == "YES")
    technique += ("GR",) * (text("EchoPulseSequence") == "GRADIENT")
    plane = _plane_name(attribute(header, "ImageOrientationPatient"))
    usage = attribute(header, "ContrastBolusAgentAdministered")
    number = _number(header.get("SeriesNumber"), _NUMBER_LIMIT)
    drawn_on = header.get("ReferencedSeriesSequence", ())
    owner = identity.patient_id, identity.study_uid, identity.series_uid
    # One series may hold a clinician's structure set and a program's.
    instance = [text("SOPInstanceUID")] * (text("Modality") == RTSTRUCT)
    return Series(
        digest_of("s", *owner, echo_ms, image_type, plane, *instance),
        identity,
        path,
        text("Modality"),
        is_dicom=True,
        number=int(number) if number else None,
        image_type=image_type,
        technique=technique,
        echo_ms=echo_ms,
        repetition_ms=first("RepetitionTime"),
        inversion_ms=first("InversionTimes", "InversionTime"),
        has_agent=text("ContrastBolusAgent").lower() not in _NO_AGENT
        or (bool(header.get("ContrastBolusAgentSequence")) and usage != "NO"),
        has_burnt_in_text=text("BurnedInAnnotation").upper() == "YES",
        plane=plane,
        manufacturer=text("Manufacturer"),
        tesla=first("MagneticFieldStrength"),
        frame_of_reference=text("FrameOfReferenceUID"),
        corrections=_words(header.get("CorrectedImage")),
        rescale_type=str(attribute(header, "RescaleType") or "").strip().upper(),
        drawn_on_uids=tuple(str(each.get("SeriesInstanceUID")) for each in drawn_on),
    )


def attribute(header: pydicom.Dataset, keyword: str, frame: int = 0) -> Any:
    """Look up a tag. An enhanced file keeps it in the frame's functional group, or a shared one."""
    own = header.get("PerFrameFunctionalGroupsSequence")
    shared = header.get("SharedFunctionalGroupsSequence")
    for groups in (own[frame] if own else (), shared[0] if shared else ()):
        for group in groups:
            is_standard = group.VR == "SQ" and not group.is_private and group.value
            if is_standard and keyword in group.value[0]:
                return group.value[0][keyword].value
    return header.get(keyword)


def length_mm(header: pydicom.Dataset, keyword: str) -> float | None:
    """Read a length from a tag. None unless that holds a positive number."""
    return _number(attribute(header, keyword))


def _words(value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, MultiValue | list) else [value]
    return tuple(str(each).strip().upper() for each in values if each)


def _number(value: Any, most: float = _LONGEST_TIME_MS) -> float | None:
    """Read a tag's first number. Philips writes 0 or 1.8e308 for a time that does not apply."""
    try:
        number = float(_words(value)[0])
    except (IndexError, ValueError):
        return None
    return number if 0 < number < most else None


def _plane_name(orientation: Any) -> str:
    if not orientation:
        return ""
    normal = np.cross(*np.array(orientation, float).reshape(2, 3))
    return ("sagittal", "coronal", "axial")[int(np.abs(normal).argmax())]


def positions_of(header: pydicom.Dataset) -> list[list[float]]:
    """List where each frame's first pixel lies, in LPS millimetres. Empty if a frame has none."""
    count = len(header.get("PerFrameFunctionalGroupsSequence") or [header])
    found = [attribute(header, "ImagePositionPatient", frame) for frame in range(count)]
    return [[float(mm) for mm in position] for position in found] if all(found) else []


@dataclass(frozen=True, eq=False)
class Frame:
    """A slice. `affine` maps its (row, column, 1) to RAS millimetres, with a fourth entry of 1."""

    shape: tuple[int, int]
    affine: Array
    # In an enhanced file, counted from 1.
    number: int | None = None

    @property
    def corners(self) -> Array:
        """The four corners, as columns of (row, column, 1)."""
        row, column = np.subtract(self.shape, 1)
        return np.array([[0, 0, 1], [row, 0, 1], [0, column, 1], [row, column, 1]]).T

    def voxels_on(self, grid: Grid, tolerance: float = _OFF_GRID) -> tuple[Array, ...] | None:
        """Give each pixel the indices of its voxel. None unless each is one voxel of `grid`."""
        exact = np.linalg.solve(grid.affine, self.affine)[:3]
        steps = np.rint(exact).astype(int)
        reached = steps @ self.corners
        is_inside = reached.min() >= 0 and (reached.max(axis=1) < grid.shape).all()
        is_as_fine = (np.abs(steps[:, :2]).sum(axis=0) == 1).all()
        if not (is_inside and is_as_fine) or abs(exact @ self.corners - reached).max() > tolerance:
            return None
        rows, columns = np.ogrid[: self.shape[0], : self.shape[1]]
        return tuple(down * rows + across * columns + at for down, across, at in steps)


def frames_of(header: pydicom.Dataset) -> list[Frame]:
    """List the slices of a file. Empty unless each has a position."""
    return [frame_of(header, index) for index in range(len(positions_of(header)))]


def frame_of(header: pydicom.Dataset, index: int) -> Frame:
    """Read the size and the place of one of a file's slices."""
    position = np.array(attribute(header, "ImagePositionPatient", index), float)
    orientation = np.array(attribute(header, "ImageOrientationPatient", index), float)
    along_row, along_column = orientation.reshape(2, 3)
    row_mm, column_mm = map(float, attribute(header, "PixelSpacing", index))
    affine = np.column_stack([along_column * row_mm, along_row * column_mm, position])
    shape = int(header.Rows), int(header.Columns)
    number = index + 1 if "PerFrameFunctionalGroupsSequence" in header else None
    return Frame(shape, _LPS_TO_RAS @ np.vstack([affine, [0, 0, 1]]), number)


def read_scan(series: Series, files: Sequence[Path], scratch: Path) -> Volume:
    """Read a native scan as float32. Copies of DICOM files lie in `scratch` meanwhile."""
    source = series.source
    stored = _converted(source, files, scratch) if series.is_dicom else read_volume(source)
    values = stored.values()
    if not np.isfinite(values).all() or values.min() == values.max():
        cause = "its voxels are all alike, or some are not numbers."
        raise InputError(series.source, cause, "Export the scan again.")
    if min(values.shape) < FEWEST_VOXELS:
        cause = f"its grid ({stored.grid}) is too small."
        raise InputError(series.source, cause, "Give that role to a whole scan.")
    return Volume(values, stored.grid)


def _converted(source: Path, files: Sequence[Path], scratch: Path) -> Volume:
    frames = [frame for path in files for frame in _whole_frames(path)]
    _require_even_stack(frames, source)
    with TemporaryDirectory(dir=scratch) as name:
        # dcm2niix takes a folder, and the series' own may hold others.
        folder = Path(name)
        for number, path in enumerate(files):
            shutil.copyfile(path, folder / f"{number}.dcm")
        # What it prints quotes the headers.
        import dcm2niix  # Only here, since `export` works without it.

        done = subprocess.run([dcm2niix.bin, *_OPTIONS, name], capture_output=True, check=False)
        # For a tilted gantry it adds an upright copy, which is interpolated.
        written = [path for path in folder.glob("*.nii") if "_Tilt" not in path.name]
        if done.returncode or len(written) != 1:
            cause = f"dcm2niix cannot make one volume of it (exit code {done.returncode})."
            fix = f"{_EXPORT_AGAIN} If it is compressed, ask for it plain."
            raise InputError(source, cause, fix)
        try:
            volume = read_volume(written[0])
        except InputError as problem:
            raise InputError(source, problem.cause, _EXPORT_AGAIN) from problem
    if isinstance(spacing := volume.grid.spacing_mm, ShearedSpacing):
        # dcm2niix gives the step between tilted slices only the length that lies across them.
        affine = volume.grid.affine.copy()
        affine[:3, :3] = spacing.steps
        volume = replace(volume, grid=replace(volume.grid, affine=affine))
    pixels = sum(frame.shape[0] * frame.shape[1] for frame in frames)
    if pixels != volume.stored.size or any(f.voxels_on(volume.grid) is None for f in frames):
        cause = "its slices do not form one regular grid, or dcm2niix could not read them all."
        raise InputError(source, cause, _EXPORT_AGAIN)
    return volume


def _require_even_stack(frames: Sequence[Frame], source: Path) -> None:
    """Refuse uneven slices: a converter would stretch or interpolate over a missing one."""
    if len(frames) < 2:
        raise InputError(source, "its headers do not place a stack of slices.", _EXPORT_AGAIN)
    normal = np.cross(*frames[0].affine[:3, :2].T)
    gaps = np.diff(sorted(normal @ each.affine[:3, 2] / np.linalg.norm(normal) for each in frames))
    if np.ptp(gaps) > _OFF_GRID * np.median(gaps) or not gaps.min():
        apart = f"from {gaps.min():.3g} to {gaps.max():.3g} mm apart"
        cause = f"its slices lie {apart}, so some are missing or repeated."
        raise InputError(source, cause, _EXPORT_AGAIN)


def _whole_frames(path: Path) -> list[Frame]:
    with reading(path):
        image = pydicom.dcmread(path, force=True)
        syntax = image.file_meta.get("TransferSyntaxUID")
        least = 1 if syntax and syntax.is_compressed else get_expected_length(image)
        if len(image.get("PixelData") or b"") < least:
            raise InputError(path, "it is damaged: it ends before its last pixel.", _EXPORT_AGAIN)
        return frames_of(image)
