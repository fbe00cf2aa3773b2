"""A kit's demo data: phantoms, on which MedPerf first tests every model."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.benchmark.tarballs import write_tarball
from segrely.core.task.task import Task
from segrely.prep.phantoms import write_phantoms, write_task_phantoms

DEMO_COHORT = "cases"
_DEMO_SEED = 0


def write_demo(tarball: Path, cases: int, task: Task, checkpoints: Sequence[Path]) -> None:
    """Pack phantoms, for BraTS on its grid, since MedPerf first tests every model on them."""
    with TemporaryDirectory(prefix="segrely-demo-") as scratch:
        root = Path(scratch)
        if task.is_brats:
            write_phantoms(root / DEMO_COHORT, cases, seed=_DEMO_SEED, brats_grid=True)
        else:
            write_task_phantoms(root / DEMO_COHORT, task, cases, seed=_DEMO_SEED)
        (root / "paths.yaml").write_text(f"data_path: {DEMO_COHORT}\nlabels_path: {DEMO_COHORT}\n")
        files = [path for path in root.rglob("*") if path.is_file()]
        write_tarball(tarball, {path.relative_to(root).as_posix(): path for path in files})
