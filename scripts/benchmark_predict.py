"""Time `segrely predict` beside stock nnU-Net, and its pass beside OpenVINO's, in one run.

The network is the paper's ResEnc-L, untrained but for its last layer, unless --model names others.
Stock is `nnUNetv2_predict --save_probabilities` for each member, then `nnUNetv2_ensemble`. Neither
side mirrors. Only cases stored LPS are used, since stock never reorients. Members must have softmax
heads with the labels of brats2023. On a CPU, first run `pip install --no-deps openvino`.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import torch

from segrely.core.image.formats import read_grid
from segrely.core.image.probability_codes import as_fractions
from segrely.core.runtime.resources import reuse_freed_memory, usable_cpus
from segrely.core.task.brats import BRATS
from segrely.model.device.variants import CheckedNetwork, default_variant
from segrely.model.gpu_check import RESENC_L, stock_ensemble, stock_predict, write_trial_model
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.members import load_members
from segrely.model.passes.members import Member
from segrely.model.passes.samples import ScanArrays
from segrely.model.passes.tiles import central_tile
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.schemas.predictions.folder import map_path, mask_name
from segrely.schemas.predictions.map_files import LOG_ODDS, read_map
from segrely.schemas.predictions.records import BFLOAT16, FLOAT32

OPENVINO_TYPES = {FLOAT32: "f32", BFLOAT16: "bf16"}
PASSES = 3


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def differences(
    ours: Path, predictor: str, members: list[Path], masks: Path, case: str
) -> tuple[float, float]:
    """Of the region probabilities, and of its labels as a share of the tumour."""
    heads = np.mean([np.load(m / f"{case}.npz")["probabilities"] for m in members], axis=0)
    grid, largest = read_grid(ours / mask_name(case)), 0.0
    for region, labels in BRATS.region_labels.items():
        path = map_path(ours, predictor, case, "probability", region, LOG_ODDS)
        found = as_fractions(read_map(path, grid, path).on_grid(grid.shape))
        largest = max(largest, np.abs(found.T - heads[list(labels)].sum(axis=0)).max())
    mask, stock = (nib.load(folder / mask_name(case)).get_fdata() for folder in (ours, masks))
    return largest, np.count_nonzero(mask != stock) / np.count_nonzero(stock)


def in_openvino(member: Member, tile: torch.Tensor, variant: str) -> Callable[[], np.ndarray]:
    sys.modules["openvino_telemetry"] = None  # Otherwise the import sends a usage event.
    import openvino

    network = member.network
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.__class__ = torch.nn.Conv3d
    model = openvino.convert_model(network, example_input=tile, input=[tuple(tile.shape)])
    settings = {"INFERENCE_PRECISION_HINT": OPENVINO_TYPES[variant], "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.compile_model(model, "CPU", settings)
    return lambda: compiled(tile.numpy(), share_inputs=True, share_outputs=True)[0]


def least_seconds(run: Callable[[], object]) -> tuple[float, torch.Tensor]:
    """The least wall time of a few passes, and their probabilities."""
    times = []
    for _ in range(PASSES):
        started, logits = time.monotonic(), run()
        times.append(time.monotonic() - started)
    return min(times), torch.as_tensor(logits).softmax(1)


def time_a_pass(member: Member, scans: ScanArrays, variant: str) -> None:
    tile = central_tile(member.preprocessing.network_input(scans), member.patch_size)
    with torch.inference_mode():
        ours, found = least_seconds(partial(CheckedNetwork(member.network, variant), tile))
    theirs, expected = least_seconds(in_openvino(member, tile, variant))
    print(
        f"A pass in {variant}: OpenVINO {theirs:.2f} s, segrely {ours:.2f} s, or "
        f"{ours / theirs:.2f} of its time. Probabilities differ by at most "
        f"{(found - expected).abs().max():.4f}."
    )


def time_commands(cases: list, models: list[Path], variants: list[str], device: str) -> None:
    with TemporaryDirectory() as folder:
        data, stock = Path(folder, "data"), Path(folder, "stock")
        data.mkdir()
        for path in (path for case in cases for path in case.scans):
            (data / path.name).symlink_to(path.resolve())

        members, stock_seconds = [], 0.0
        for number, checkpoint in enumerate(find_checkpoints(models), start=1):
            members.append(stock / f"member{number}")
            stock_seconds += stock_predict(checkpoint, cases, members[-1], device=device)
        masks, predictor = members[0], "single"
        if len(members) > 1:
            masks, predictor = stock / "ensemble", "ensemble"
            stock_seconds += stock_ensemble(members, masks)
        print(f"{len(cases)} cases, {len(members)} members")
        print(f"Stock: {stock_seconds:.1f} s, {bytes_in(stock) / 1e6:.0f} MB", flush=True)

        for variant in variants:
            ours = Path(folder, variant)
            command = [Path(sys.executable).with_name("segrely"), "predict", data, f"--out={ours}"]
            command += [f"--device={device}", f"--variant={variant}"]
            started = time.monotonic()
            subprocess.run(
                [*command, *(f"--model={m}" for m in models)], check=True, stdout=subprocess.DEVNULL
            )
            seconds = time.monotonic() - started
            gaps = np.max([differences(ours, predictor, members, masks, c.name) for c in cases], 0)
            print(
                f"segrely in {variant}: {seconds:.1f} s, {bytes_in(ours) / 1e6:.0f} MB, "
                f"{stock_seconds / seconds:.1f} times as fast. It differs by at most {gaps[0]:.4f} "
                f"in probability, and in {gaps[1]:.3%} of a tumour's labels.",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of labelled BraTS cases")
    parser.add_argument("--model", type=Path, action="append")
    parser.add_argument("--cases", type=int, default=6, help="the first so many that are LPS")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--no-openvino", action="store_true")
    options = parser.parse_args()
    reuse_freed_memory()
    torch.set_num_threads(usable_cpus())
    found = examine_cohort(RawCohort(options.data, task=BRATS), None).accept()
    cases = [c.files for c in found if read_grid(c.files.scans[0]).axis_codes == "LPS"]
    first, device = found[0].load(), torch.device(options.device)
    with TemporaryDirectory() as folder:
        models = options.model or [Path(folder, "model")]
        if not options.model:
            write_trial_model(models[0], RESENC_L, 0, first.crop, first.reference, device)
        default = default_variant(load_members(models, task=BRATS)[0].network, device)
        variants = list(dict.fromkeys([default, FLOAT32] if device.type == "cpu" else [default]))
        time_commands(cases[: options.cases], models, variants, options.device)
        for variant in () if options.no_openvino or device.type != "cpu" else variants:
            time_a_pass(
                load_members(models, task=BRATS)[0],
                ScanArrays.of(first.crop, torch.device("cpu")),
                variant,
            )


if __name__ == "__main__":
    main()
