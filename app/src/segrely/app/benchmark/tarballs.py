"""The weights and demo tarballs. The same content gives the same bytes, and so the same hash."""

import gzip
import json
import logging
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, parse_json
from segrely.core.task.task import Task
from segrely.model.nnunet.postprocessing import postprocessing_files
from segrely.prep.phantoms import write_phantoms
from segrely.prep.task_phantoms import write_task_phantoms

DEMO_COHORT = "cases"
_DEMO_SEED = 0
_NEEDED_TO_PREDICT = ("channel_names", "modality", "labels", "regions_class_order")

log = logging.getLogger(__name__)


def weight_files(checkpoints: Sequence[Path]) -> dict[str, Path]:
    """A results folder for each member, in order, without the logs and masks that name cases."""
    files = {}
    for number, checkpoint in enumerate(checkpoints, start=1):
        results = checkpoint.parent.parent
        steps = postprocessing_files(results)
        for path in (results / "plans.json", results / "dataset.json", checkpoint, *steps):
            if not path.is_file():
                raise InputError(path, "no such file.", "Give the whole nnU-Net results folder.")
            files[f"member-{number}/{path.relative_to(results).as_posix()}"] = path
    return files


def without_case_names(files: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    """`files`, with a copy in `scratch` for each that may list cases, since all will be public.

    A `dataset.json` may, and nnU-Net saves the one that it trained with in each checkpoint.
    """
    from segrely.model.nnunet.checkpoint import copy_with_dataset

    public = dict(files)
    for number, (name, path) in enumerate(files.items()):
        copy = scratch / str(number)
        if path.name == "dataset.json":
            dataset = parse_json(path, fix="Give the file that nnU-Net trained with.")
            if (bare := _without_lists(dataset)) != dataset:
                copy.write_text(json.dumps(bare, indent=1))
        elif path.suffix == ".pth":
            copy_with_dataset(path, copy, _without_lists)
        if copy.exists():
            log.info("%s may list the training cases, so the kit gets a copy that does not.", path)
            public[name] = copy
    return public


def _without_lists(dataset: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in dataset.items()
        if key in _NEEDED_TO_PREDICT or not isinstance(value, list | tuple | dict)
    }


def write_demo(tarball: Path, cases: int, task: Task) -> None:
    """For BraTS on its grid, since every model of the benchmark is first tested on these cases."""
    with TemporaryDirectory(prefix="segrely-demo-") as scratch:
        root = Path(scratch)
        if task.is_brats:
            write_phantoms(root / DEMO_COHORT, cases, seed=_DEMO_SEED, brats_grid=True)
        else:
            write_task_phantoms(root / DEMO_COHORT, task, cases, seed=_DEMO_SEED)
        (root / "paths.yaml").write_text(f"data_path: {DEMO_COHORT}\nlabels_path: {DEMO_COHORT}\n")
        files = [path for path in root.rglob("*") if path.is_file()]
        write_tarball(tarball, {path.relative_to(root).as_posix(): path for path in files})


def write_tarball(tarball: Path, files: Mapping[str, Path]) -> None:
    with (
        atomic_path(tarball) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for name, path in sorted(files.items()):
            # A fresh entry has no owner and no time, and everyone may read it.
            entry = tarfile.TarInfo(name)
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(entry, content)


def unpack(tarball: Path, folder: Path) -> None:
    with tarfile.open(tarball) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        tar.extractall(folder)
