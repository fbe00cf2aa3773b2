"""Time `segrely prepare` beside the same corruptions written plainly with scipy and nibabel.

Both sides read the same cases and write the twelve conditions of `standard` as 16-bit .nii.gz. The
plain side makes its random draws once, as segrely does, and checks nothing.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from scipy import ndimage

from segrely.core.cases.case_files import CaseFiles
from segrely.core.task.brats import BRATS
from segrely.prep.intake.search import find_cases
from segrely.schemas.study import PRESETS


def smooth_field(shape: tuple[int, ...]) -> np.ndarray:
    x, y, z = np.ix_(*(np.linspace(-1, 1, length) for length in shape))
    powers = [p for p in itertools.product(range(4), repeat=3) if sum(p) <= 3]
    random = np.random.default_rng(0)
    field = sum(random.standard_normal() * x**i * y**j * z**k for i, j, k in powers)
    return field / np.abs(field).max()


def prepare_plainly(cases: Sequence[CaseFiles], out: Path) -> None:
    out.mkdir()
    draws = {}
    for case in cases:
        images = [nib.load(path) for path in case.scans]
        scans = [image.get_fdata(dtype=np.float32) for image in images]
        foreground = ndimage.binary_fill_holes(np.any([scan != 0 for scan in scans], axis=0))
        if foreground.shape not in draws:
            noise = np.random.default_rng(0).standard_normal((4, *foreground.shape), np.float32)
            draws[foreground.shape] = noise, smooth_field(foreground.shape)
        noise, field = draws[foreground.shape]
        reference = nib.load(case.reference)
        labels = np.asarray(reference.dataobj).astype(np.uint8)
        for condition in PRESETS["standard"].conditions:
            name, level = f"{case.name}-{condition.name}", condition.level
            for channel, (image, scan) in enumerate(zip(images, scans, strict=True)):
                altered, inside = scan.copy(order="K"), scan[foreground]
                if condition.kind == "noise":
                    altered[foreground] = inside + level * inside.std() * noise[channel][foreground]
                elif condition.kind == "bias":
                    altered[foreground] = inside * (1 + level * field[foreground])
                elif condition.kind == "blur":
                    altered[foreground] = ndimage.gaussian_filter(scan, level)[foreground]
                elif condition.kind == "gamma":
                    low, span = inside.min(), np.ptp(inside)
                    altered[foreground] = low + span * ((inside - low) / span) ** level
                written = nib.Nifti1Image(altered, image.affine, dtype=np.int16)
                nib.save(written, out / f"{name}-{channel}.nii.gz")
            nib.save(nib.Nifti1Image(labels, reference.affine), out / f"{name}-seg.nii.gz")


def timed(work: Callable[[], object]) -> np.ndarray:
    """Seconds of CPU, with those of child processes, and of wall time."""
    before = sum(os.times()[:4]), time.monotonic()
    work()
    return np.subtract((sum(os.times()[:4]), time.monotonic()), before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="a folder of BraTS cases")
    parser.add_argument("--cases", type=int, default=4, help="the first so many")
    options = parser.parse_args()
    cases = find_cases(options.raw, BRATS, references="needed").complete_cases()[: options.cases]
    with TemporaryDirectory() as folder:
        raw = Path(folder, "raw")
        raw.mkdir()
        for path in (path for case in cases for path in case.paths.values()):
            (raw / path.name).symlink_to(path.resolve())
        command = [
            Path(sys.executable).with_name("segrely"),
            "prepare",
            raw,
            f"--out={folder}/site",
        ]
        ours = timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        plain = timed(lambda: prepare_plainly(cases, Path(folder, "plain")))
    print(f"{len(cases)} cases, 12 conditions\n{'':14}{'plain':>9}{'segrely':>9}{'ratio':>9}")
    for name, theirs, mine in zip(("CPU seconds", "wall seconds"), plain, ours, strict=True):
        print(f"{name:14}{theirs:9.1f}{mine:9.1f}{theirs / mine:9.1f}")


if __name__ == "__main__":
    main()
