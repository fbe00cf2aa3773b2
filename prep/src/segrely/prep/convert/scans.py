"""Reading a native scan. DICOM goes through dcm2niix, and is checked against its own headers."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import dcm2niix
import numpy as np
import pydicom
from pydicom.pixels.utils import get_expected_length

from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Volume
from segrely.prep.convert.dicom_files import (
    EXPORT_AGAIN,
    Frame,
    frames_of,
    reading,
    require_even_stack,
)
from segrely.prep.convert.series import Series

_FEWEST_VOXELS = 8
# Ignore the user's defaults, write one plain file and no sidecar, and keep the slices' axes.
_OPTIONS = ("-g", "i", "-b", "n", "-z", "n", "-m", "y", "-x", "i", "-f", "scan")


def read_scan(series: Series, files: Sequence[Path], scratch: Path) -> Volume:
    """As float32, on its own grid. Copies of DICOM files lie in `scratch` meanwhile."""
    source = series.source
    stored = _converted(source, files, scratch) if series.is_dicom else read_volume(source)
    values = stored.values()
    if not np.isfinite(values).all() or values.min() == values.max():
        cause = "its voxels are all alike, or some are not numbers."
        raise InputError(series.source, cause, "Export the scan again.")
    if min(values.shape) < _FEWEST_VOXELS:
        cause = f"its grid ({stored.grid}) is too small to register."
        raise InputError(series.source, cause, "Give that role to a scan of the whole head.")
    return Volume(values, stored.grid)


def _converted(source: Path, files: Sequence[Path], scratch: Path | None = None) -> Volume:
    frames = [frame for path in files for frame in _whole_frames(path)]
    require_even_stack(frames, source)
    with TemporaryDirectory(dir=scratch) as name:
        # dcm2niix takes a folder, and the series' own may hold others.
        folder = Path(name)
        for number, path in enumerate(files):
            shutil.copyfile(path, folder / f"{number}.dcm")
        # What it prints quotes the headers.
        done = subprocess.run([dcm2niix.bin, *_OPTIONS, name], capture_output=True, check=False)
        written = list(folder.glob("*.nii"))
        if done.returncode or len(written) != 1:
            cause = f"dcm2niix cannot make one volume of it (exit code {done.returncode})."
            raise InputError(
                source, cause, f"{EXPORT_AGAIN} If it is compressed, ask for it plain."
            )
        try:
            volume = read_volume(written[0])
        except InputError as problem:
            raise InputError(source, problem.cause, EXPORT_AGAIN) from problem
    pixels = sum(frame.shape[0] * frame.shape[1] for frame in frames)
    if pixels != volume.stored.size or any(f.voxels_on(volume.grid) is None for f in frames):
        cause = "its slices do not form one regular grid, or dcm2niix could not read them all."
        raise InputError(source, cause, EXPORT_AGAIN)
    return volume


def _whole_frames(path: Path) -> list[Frame]:
    with reading(path):
        image = pydicom.dcmread(path, force=True)
        syntax = image.file_meta.get("TransferSyntaxUID")
        least = 1 if syntax and syntax.is_compressed else get_expected_length(image)
        if len(image.get("PixelData") or b"") < least:
            raise InputError(path, "it is damaged: it ends before its last pixel.", EXPORT_AGAIN)
        return frames_of(image)
