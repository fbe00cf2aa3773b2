"""A kit's demo data: phantoms, on which MedPerf first tests every model."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.benchmark.tarballs import write_tarball
from segrely.core.runtime.files import parse_json
from segrely.core.task.task import Task
from segrely.prep.phantoms import PhantomSize, write_phantoms, write_task_phantoms

DEMO_COHORT = "cases"
_DEMO_SEED = 0
_MOST_VOXELS = 128**3


def write_demo(tarball: Path, cases: int, task: Task, checkpoints: Sequence[Path]) -> None:
    """Pack phantoms on the first member's grid, or on BraTS's, which its containers assume."""
    with TemporaryDirectory(prefix="segrely-demo-") as scratch:
        root = Path(scratch)
        if task.is_brats:
            write_phantoms(root / DEMO_COHORT, cases, seed=_DEMO_SEED, brats_grid=True)
        else:
            size = _planned_size(checkpoints[0], task)
            write_task_phantoms(root / DEMO_COHORT, task, cases, seed=_DEMO_SEED, size=size)
        (root / "paths.yaml").write_text(f"data_path: {DEMO_COHORT}\nlabels_path: {DEMO_COHORT}\n")
        files = [path for path in root.rglob("*") if path.is_file()]
        write_tarball(tarball, {path.relative_to(root).as_posix(): path for path in files})


def _planned_size(checkpoint: Path, task: Task) -> PhantomSize:
    """Give the size of a checked model's median case, or of one patch of it if it is large."""
    from segrely.model.nnunet import network

    path = checkpoint.parent.parent / "plans.json"
    plans = parse_json(path, fix="Give the file that nnU-Net trained with.")
    name = network.read_checkpoint(checkpoint).configuration
    configuration = network.resolve_configuration(plans, name, path)
    patch = configuration["patch_size"]
    shape = [round(length) for length in configuration.get("median_image_size_in_voxels") or patch]
    if math.prod(shape) > _MOST_VOXELS:
        shape = list(map(min, shape, patch))
    steps = network.planned_preprocessing(plans, configuration, (), task)
    # The plans list the network's axes, and `axis_order` names the case's axis that each one is.
    places = [steps.axis_order.index(axis) for axis in range(3)]
    # A 2-D network takes slices of any thickness.
    spacing = [step or max(steps.spacing_mm) for step in steps.spacing_mm]
    return PhantomSize(tuple(shape[i] for i in places), tuple(spacing[i] for i in places))
