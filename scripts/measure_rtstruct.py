"""Measure how well contours become masks, and masks contours, for docs/rtstruct.md.

    python scripts/measure_rtstruct.py [SERIES_FOLDER RTSTRUCT]

Phantoms are set against their true volumes. A real structure set is set against plastimatch, and
against rt-utils if that can be imported. Times are CPU seconds.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Volume
from segrely.core.task.task import Task, TaskChannel, dice_score
from segrely.prep.convert.contours import Drawing, rasterised
from segrely.prep.convert.rtstruct_reading import mask_of, read_structure_set
from segrely.prep.convert.rtstruct_writing import rtstruct_file
from segrely.prep.convert.segments import segments_of
from segrely.prep.convert.source_series import MaskedSeries
from segrely.schemas.predictions.mask_notes import MaskNote
from tests.prep.convert import shapes


def phantoms() -> None:
    """Print the mean and the worst error of the volume, over random places between the voxels."""
    places = np.random.default_rng(0).uniform(-1.5, 1.5, (20, 3))
    for setting in shapes.SETTINGS:
        for solid in shapes.SOLIDS:
            errors = []
            for centre in places:
                grid, contours, volume, _ = shapes.phantom(solid, setting, centre)
                mask = rasterised(Drawing(contours), grid).mask
                errors.append(shapes.volume_of(mask, grid) / volume - 1)
            print(f"{setting}, {solid}: {np.mean(errors):+.2%}, worst {np.abs(errors).max():.2%}")
    grid, errors = shapes.grid_of(size_mm=20), []
    for centre in np.random.default_rng(0).uniform(-1.25, 1.25, (1000, 3)):
        contours, volume, _ = shapes.sphere(3, np.arange(-3, 4) * 2.5 - centre[2])
        mask = rasterised(Drawing([each + centre for each in contours]), grid).mask
        errors.append(shapes.volume_of(mask, grid) / volume - 1)
    print(f"spheres of 6 mm: {np.mean(errors):+.2%}, standard deviation {np.std(errors):.1%}")


def seconds() -> float:
    """The CPU time so far, with that of other programs that were run."""
    return sum(os.times()[:4])


def by_plastimatch(series: Path, path: Path, out: Path, *options: str) -> dict[str, Path]:
    """Convert a structure set, and list its masks by name."""
    command = ["plastimatch", "convert", "--input", path, "--referenced-ct", series, *options]
    start = seconds()
    command += ["--output-prefix", out, "--prefix-format", "nii.gz"]
    subprocess.run(command, capture_output=True, check=True)
    print(f"plastimatch {' '.join(options)}: {seconds() - start:.1f} s, with reading and writing")
    return {each.name.removesuffix(".nii.gz"): each for each in out.iterdir()}


def real(series: Path, path: Path, scratch: Path) -> None:
    """Read a structure set, write it again, and have the others read that."""
    theirs = by_plastimatch(series, path, scratch / "theirs", "--xor-contours")
    grid, start = read_volume(next(iter(theirs.values()))).grid, seconds()
    found = read_structure_set(path)
    masks = {s.name: mask_of(found, s, grid, "").mask for s in found.structures if s.has_volume}
    print(f"segrely reads it in {seconds() - start:.1f} s")
    labels = np.zeros(grid.shape, np.uint8, order="F")
    for value, (name, mask) in enumerate(masks.items(), start=1):
        other = read_volume(theirs[name]).stored > 0
        ours_ml, other_ml = (shapes.volume_of(each, grid) / 1000 for each in (mask, other))
        print(f"{name}: {ours_ml:.1f} mL, plastimatch {other_ml:.1f}", end=", ")
        print(f"{ours_ml / other_ml - 1:+.2%}, Dice {dice_score(mask, other):.3f}")
        np.copyto(labels, value, where=mask)

    names, note, start = dict(enumerate(masks, start=1)), MaskNote("prediction"), seconds()
    task = Task((TaskChannel("0000", "scan"),), names, {n: (v,) for v, n in names.items()})
    cut = MaskedSeries.of(Volume(labels, grid), sorted(series.iterdir()))
    (own := scratch / "own.dcm").write_bytes(rtstruct_file(cut, segments_of(task, note), note))
    print(f"segrely writes it in {seconds() - start:.1f} s")
    called = {each.number: each.name for each in read_structure_set(own).structures}
    for options in ((), ("--xor-contours",)):
        back = by_plastimatch(series, own, scratch / f"back{len(options)}", *options)
        read = ((read_volume(back[n]).stored > 0, v) for v, n in called.items())
        print("  lowest Dice:", min(dice_score(mask, labels == value) for mask, value in read))
    if find_spec("rt_utils"):
        from rt_utils import RTStructBuilder

        start, built = seconds(), RTStructBuilder.create_from(str(series), str(path))
        sizes = [np.count_nonzero(built.get_roi_mask_by_name(name)) for name in masks]
        print(f"rt-utils reads it in {seconds() - start:.1f} s, with reading the scan")
        ratios = np.divide(sizes, list(map(np.count_nonzero, masks.values()))) - 1
        print(f"  its volumes: {ratios.min():+.1%} to {ratios.max():+.1%}")
        built = RTStructBuilder.create_from(str(series), str(own))
        read = ((built.get_roi_mask_by_name(n), v) for v, n in called.items())
        print("  lowest Dice:", min(dice_score(m.swapaxes(0, 1), labels == v) for m, v in read))


if __name__ == "__main__":
    phantoms()
    if sys.argv[1:]:
        with TemporaryDirectory() as folder:
            real(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
