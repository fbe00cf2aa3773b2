"""nnU-Net's own commands, run as its users run them, to be timed beside the engine."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.core.cases.case_files import CaseFiles
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.checkpoint import read_checkpoint
from segrely.model.nnunet.members import read_dataset

_DATASET = "Dataset999_Timing"


def stock_predict(checkpoint: Path, cases: Sequence[CaseFiles], out: Path, *, device: str) -> float:
    """The seconds of `nnUNetv2_predict --save_probabilities` for one member, without mirroring."""
    folder = checkpoint.parent.parent
    kind, _, index = device.partition(":")
    environment = {}
    if index:  # Stock takes the first GPU that it sees.
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = given.split(",")[int(index)] if given else index
    configuration = read_checkpoint(checkpoint).configuration
    with TemporaryDirectory(prefix="segrely-") as scratch:
        images, results = Path(scratch, "images"), Path(scratch, _DATASET)
        images.mkdir()
        results.mkdir()
        (results / f"trainer__plans__{configuration}").symlink_to(folder.resolve())
        channels = read_dataset(folder, None, BRATS)[0]
        for case in cases:
            for place, channel in enumerate(channels):
                (images / f"{case.name}_{place:04d}.nii.gz").symlink_to(
                    case.scans[channel].resolve()
                )
        options = {"-i": images, "-o": out, "-d": _DATASET, "-tr": "trainer", "-p": "plans"}
        options |= {"-c": configuration, "-f": checkpoint.parent.name.removeprefix("fold_")}
        arguments = [str(word) for pair in (options | {"-device": kind}).items() for word in pair]
        arguments += ["--save_probabilities", "--disable_tta", "--disable_progress_bar"]
        return _timed("nnUNetv2_predict", arguments, nnUNet_results=scratch, **environment)


def stock_ensemble(members: Sequence[Path], out: Path) -> float:
    """The seconds of `nnUNetv2_ensemble` on the outputs of `stock_predict`."""
    return _timed("nnUNetv2_ensemble", ["-i", *map(str, members), "-o", str(out)])


def _timed(name: str, arguments: Sequence[str], **environment: str) -> float:
    program = shutil.which(name, path=Path(sys.executable).parent) or name
    started = time.monotonic()
    done = subprocess.run(
        [program, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        ending = re.sub(r"\s+", " ", done.stderr)[-400:]
        raise InputError(name, f"it failed: {ending}", "Check that nnU-Net runs on this machine.")
    return time.monotonic() - started
