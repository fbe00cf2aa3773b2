#!/usr/bin/env python
"""How the time and memory of `study` grow with the number of labels, on a synthetic CT task.

All sizes share one grid and have two briefly trained members, so that only the labels differ.
Memory is that of all the command's processes together. For a whole-body CT, give
`--labels 100 --shape 256 256 300 --study clean`.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import ndimage

from segrely.core.image.formats import read_grid
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.descriptions import task_of
from segrely.core.task.task import Task
from segrely.prep.phantoms import make_task_phantom
from segrely.schemas.tasks import TASK_FILE, task_text


def task_with(count: int) -> Task:
    return task_of(
        {"channels": ["CT"], "labels": {f"organ {n}": n for n in range(1, count + 1)}}, ""
    )


def enlarged(volume: Volume, shape: list[int], order: int) -> Volume:
    """The same body on a finer grid."""
    factors = np.divide(shape, volume.grid.shape)
    values = ndimage.zoom(volume.stored, factors, order=order, grid_mode=True, mode="nearest")
    spacing = tuple(map(float, volume.grid.spacing_mm / factors))
    grid = Grid(values.shape, volume.grid.affine / [*factors, 1], spacing)
    return Volume(np.asfortranarray(values), grid)


def write_cohort(
    folder: Path, count: int, most: int, cases: int, seed: int, shape: list[int] | None = None
) -> None:
    for index in range(cases):
        phantom, name = make_task_phantom(task_with(most), seed, index), f"{folder.name}-{index}"
        scan, labels = phantom.scans[0], phantom.reference.stored
        reference = replace(phantom.reference, stored=labels * (labels <= count))
        if shape:
            scan, reference = enlarged(scan, shape, 1), enlarged(reference, shape, 0)
        write_volume(folder / f"{name}_0000.nii.gz", scan)
        write_volume(folder / f"{name}_seg.nii.gz", reference)
    (folder / TASK_FILE).write_text(task_text(task_with(count)))


def replan(model: Path, changes: dict[str, object]) -> None:
    for path in model.rglob("plans.json"):
        plans = json.loads(path.read_text())
        plans["configurations"]["3d_fullres"] |= changes
        path.write_text(json.dumps(plans))


def gb_of_tree(pid: int) -> float:
    """The memory of a process and all below it. Pages that they share count once."""
    total = 0.0
    with suppress(OSError, IndexError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        total += int(re.findall(r"^Pss: +(\d+)", rollup, re.MULTILINE)[0]) * 1024 / 1e9
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(gb_of_tree(int(child)) for child in path.read_text().split())
    return total


def run(*words: object, most_gb: float) -> tuple[float, float]:
    """Its CPU seconds and its peak memory in GB."""
    command = [Path(sys.executable).with_name("segrely"), *map(str, words)]
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0.0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if (peak := max(peak, gb_of_tree(process.pid))) > most_gb:
            process.kill()
            sys.exit(f"{words[0]} was stopped at {peak:.1f} GB")
        time.sleep(0.5)
    _, status, usage = ended
    if status:
        sys.exit(f"{words[0]} failed")
    # The kernel knows one process's peak exactly, even if it fell between two looks.
    return usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss * 1024 / 1e9)


def measure(root: Path, count: int, options: argparse.Namespace) -> tuple[float, float]:
    most, trained, guard = max(options.labels), root / f"model-{options.steps}", options.most_gb
    if not trained.exists():
        write_cohort(root / "training", count, most, 3, 0)
        brief = "--recipe=tiny", "--seeds=2", "--epochs=1", f"--steps-per-epoch={options.steps}"
        run("train", root / "training", f"--out={trained}", *brief, "--workers=1", most_gb=guard)
    for name in ("test", "model", "results"):
        shutil.rmtree(root / name, ignore_errors=True)
    write_cohort(root / "test", count, most, options.cases, 1, options.shape)
    model = shutil.copytree(trained, root / "model")
    if options.same_spacing:
        replan(model, {"spacing": read_grid(root / "test" / "test-0_seg.nii.gz").spacing_mm[::-1]})
    if options.patch:
        replan(model, {"patch_size": [options.patch] * 3})
    words = [f"--model={model}", f"--out={root}/results", f"--study={options.study}"]
    words += [f"--workers={options.workers}"] if options.workers else []
    return run("study", root / "test", *words, "--min-cases=1", most_gb=guard)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[25, 50, 100])
    parser.add_argument("--cases", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="of training")
    parser.add_argument("--shape", type=int, nargs=3, help="enlarge the studied cases to this")
    parser.add_argument("--same-spacing", action="store_true", help="run members on that grid")
    parser.add_argument("--patch", type=int, help="the side of the members' tiles")
    parser.add_argument("--study", default="quick")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--most-gb", type=float, default=14, help="stop a run that takes more")
    parser.add_argument("--keep", type=Path, help="a folder for the cohorts, models and results")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        rows = [(count, *measure(folder / str(count), count, options)) for count in options.labels]
    print(f"{'labels':8}{'CPU seconds':>12}{'peak GB':>9}")
    for count, seconds, memory in rows:
        print(f"{count:<8}{seconds:12.1f}{memory:9.2f}")


if __name__ == "__main__":
    main()
