"""Make a folder to practise in: synthetic cases, and a copy of the demo's ensemble.

Usage: python examples/practice.py FOLDER
"""

import shutil
import sys
from importlib import resources
from pathlib import Path

import nibabel
import numpy as np

from segrely.prep.phantoms import write_phantoms

# Coarse voxels keep every command of the tutorials within seconds.
SPACING_MM = 4.0
COHORTS = {"cases": 12, "new-cases": 5, "site-a": 10, "site-b": 10}
SECOND_MONTH = 16


def make_second_month(folder: Path, references: Path) -> None:
    """Write the next patients, from a noisier scanner. Their references wait in another folder."""
    earlier, random = COHORTS["new-cases"], np.random.default_rng(0)
    write_phantoms(folder, earlier + SECOND_MONTH, seed=len(COHORTS) + 2, spacing_mm=SPACING_MM)
    for case in sorted(folder.glob("*/"))[:earlier]:
        shutil.rmtree(case)  # The first month has these names.
    references.mkdir()
    for path in sorted(folder.glob("*/*.nii.gz")):
        if path.name.endswith("-seg.nii.gz"):
            path.rename(references / path.name)
            continue
        scan = nibabel.load(path)
        noisy = scan.get_fdata(dtype=np.float32) * random.uniform(0.5, 1.5, scan.shape)
        nibabel.save(nibabel.Nifti1Image(noisy.astype(np.float32), scan.affine), path)


def make_practice_folder(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / ".gitignore").write_text("*\n")
    # The ensemble was trained on the phantoms of the seed 1, so it has seen none of these.
    for seed, (name, count) in enumerate(COHORTS.items(), start=2):
        write_phantoms(folder / name, count, seed=seed, spacing_mm=SPACING_MM)
    for reference in folder.glob("new-cases/*/*-seg.nii.gz"):
        reference.unlink()
    make_second_month(folder / "second-month", folder / "second-month-references")
    shutil.copytree(str(resources.files("segrely.model") / "demo_ensemble"), folder / "model")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if Path(sys.argv[1]).exists():
        sys.exit(f"{sys.argv[1]} exists already. Go on in it, or name a new folder.")
    make_practice_folder(Path(sys.argv[1]))
