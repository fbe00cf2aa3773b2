"""Time `segrely predict` beside stock nnU-Net, in one run, and compare their probabilities.

Stock is `nnUNetv2_predict --save_probabilities` for each member, then `nnUNetv2_ensemble`. Neither
side mirrors. The cases must be stored LPS, since stock never reorients, and the members must have
softmax heads with the labels of brats2023.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np

from segrely.core.image.formats import read_grid
from segrely.core.image.probability_codes import as_fractions
from segrely.core.task.brats import BRATS
from segrely.model.gpu_check import stock_ensemble, stock_predict
from segrely.model.nnunet.folders import find_checkpoints
from segrely.prep.intake.search import find_cases
from segrely.schemas.predictions.folder import map_path, mask_name
from segrely.schemas.predictions.map_files import LOG_ODDS, read_map


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def differences(ours: Path, members: list[Path], ensemble: Path, case: str) -> tuple[float, float]:
    """Of the ensemble's region probabilities, and of its labels as a share of the tumour."""
    heads = np.mean([np.load(m / f"{case}.npz")["probabilities"] for m in members], axis=0)
    grid, largest = read_grid(ours / mask_name(case)), 0.0
    for region, labels in BRATS.region_labels.items():
        path = map_path(ours, "ensemble", case, "probability", region, LOG_ODDS)
        found = as_fractions(read_map(path, grid, path).on_grid(grid.shape))
        largest = max(largest, np.abs(found.T - heads[list(labels)].sum(axis=0)).max())
    mask, stock = (nib.load(folder / mask_name(case)).get_fdata() for folder in (ours, ensemble))
    return largest, np.count_nonzero(mask != stock) / np.count_nonzero(stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of BraTS cases")
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("--cases", type=int, default=4, help="the first so many that are LPS")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()
    found = find_cases(options.data, BRATS, references="unread").complete_cases()
    cases = [c for c in found if read_grid(c.scans[0]).axis_codes == "LPS"][: options.cases]
    with TemporaryDirectory() as folder:
        data, ours, stock = (Path(folder, name) for name in ("data", "ours", "stock"))
        data.mkdir()
        for path in (path for case in cases for path in case.scans):
            (data / path.name).symlink_to(path.resolve())

        members, stock_seconds = [], 0.0
        for number, checkpoint in enumerate(find_checkpoints(options.model), start=1):
            print(f"Stock, member {number}", file=sys.stderr)
            members.append(stock / f"member{number}")
            stock_seconds += stock_predict(checkpoint, cases, members[-1], device=options.device)
        stock_seconds += stock_ensemble(members, stock / "ensemble")

        command = [Path(sys.executable).with_name("segrely"), "predict", data, f"--out={ours}"]
        command += [f"--device={options.device}", *(f"--model={m}" for m in options.model)]
        started = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - started

        sizes = bytes_in(stock) / 1e6, bytes_in(ours) / 1e6
        gaps = np.max([differences(ours, members, stock / "ensemble", c.name) for c in cases], 0)
    print(
        f"{len(cases)} cases, {len(members)} members\n{'':12}{'stock':>9}{'segrely':>9}{'ratio':>9}"
    )
    for name, (theirs, mine) in {"seconds": (stock_seconds, seconds), "MB written": sizes}.items():
        print(f"{name:12}{theirs:9.1f}{mine:9.1f}{theirs / mine:9.1f}")
    print(f"Largest difference: {gaps[0]:.4f} in probability, {gaps[1]:.3%} of a tumour's labels")


if __name__ == "__main__":
    main()
