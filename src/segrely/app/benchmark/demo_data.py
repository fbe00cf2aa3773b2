"""A kit's demo data: phantoms, on which MedPerf first tests every model."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.benchmark.tarballs import write_tarball
from segrely.core.cases.scans import read_scans
from segrely.core.image.foreground import CroppedScans, cropped
from segrely.core.runtime.files import parse_json
from segrely.core.task.task import Task
from segrely.model import sources
from segrely.model.cards.inputs import Inputs
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.passes.preprocessing import turn_to
from segrely.prep.intake.search import find_cases
from segrely.prep.phantoms import PhantomSize, write_phantoms, write_task_phantoms
from segrely.schemas.cards import ORIENTATIONS

DEMO_COHORT = "cases"
_DEMO_SEED = 0
_MOST_VOXELS = 128**3
# Primes, so that a network which lacks its card's `multiple_of` fails here, and not at a site.
_ANY_VOLUME, _ANY_PHOTO = (67, 61, 43), (257, 241, 1)


def write_demo(tarball: Path, cases: int, task: Task, size: PhantomSize | None) -> None:
    """Pack phantoms of the size that `demo_size` gave."""
    with TemporaryDirectory(prefix="segrely-demo-") as scratch:
        root = Path(scratch)
        _write_cases(root / DEMO_COHORT, cases, task, size)
        (root / "paths.yaml").write_text(f"data_path: {DEMO_COHORT}\nlabels_path: {DEMO_COHORT}\n")
        files = [path for path in root.rglob("*") if path.is_file()]
        write_tarball(tarball, {path.relative_to(root).as_posix(): path for path in files})


def first_phantom(task: Task, size: PhantomSize | None) -> CroppedScans:
    """Give the demo's first case, as a model gets it."""
    with TemporaryDirectory(prefix="segrely-demo-") as scratch:
        _write_cases(Path(scratch), 1, task, size)
        (case,) = find_cases(Path(scratch), task, references="unread").complete_cases()
        return cropped(read_scans(case))


def demo_size(model: Path, task: Task) -> PhantomSize | None:
    """Give a size that suits the model. None is BraTS's grid, which its containers assume."""
    if task.is_brats:
        return None
    if sources.kind_of(model):
        return _carded_size(Inputs(sources.networks_of(model, "cpu")[0], task, model))
    return _planned_size(find_checkpoints([model])[0], task)


def _write_cases(folder: Path, cases: int, task: Task, size: PhantomSize | None) -> None:
    if size is None:
        write_phantoms(folder, cases, seed=_DEMO_SEED, brats_grid=True)
    else:
        write_task_phantoms(folder, task, cases, seed=_DEMO_SEED, size=size)


def _carded_size(inputs: Inputs) -> PhantomSize:
    """Give the size of the network's input, along each axis that has one."""
    card, task, fixed = inputs.network.card, inputs.task, inputs.network.shape
    if fixed:
        fixed = tuple(n for n, axis in zip(fixed, inputs.axes, strict=True) if axis != "c")
    # Any size is resized to `size`, so a large one is not worth its time.
    size = card.size if card.size and math.prod(card.size) <= _MOST_VOXELS else None
    lengths = size or card.patch or (None if card.size else fixed)
    codes = card.orientation if card.orientation in ORIENTATIONS else task.orientation
    along = turn_to(codes if codes and not task.is_of_photos else "LPS")[0]
    shape, spacing = list(_ANY_PHOTO if task.is_of_photos else _ANY_VOLUME), [1.0] * 3
    for at, letter in enumerate(inputs.spatial):
        axis = along["xyz".index(letter)]
        shape[axis] = (lengths[at] if lengths else 0) or shape[axis]
        spacing[axis] = card.spacing[at] if card.spacing else 1.0
    if card.spacing and task.pixel_mm:
        shape = [round(n * mm / task.pixel_mm) for n, mm in zip(shape, spacing, strict=True)]
    return PhantomSize(tuple(shape), tuple(spacing))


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
