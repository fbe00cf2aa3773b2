#!/usr/bin/env python
"""How the time and memory of `study` grow with the number of labels, on a synthetic CT task.

All sizes share one grid and have a briefly trained model, so that only the labels differ.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.core.image.nifti import write_volume
from segrely.core.task.descriptions import task_of
from segrely.core.task.task import Task
from segrely.prep.phantoms import make_task_phantom
from segrely.schemas.tasks import TASK_FILE, task_text


def task_with(count: int) -> Task:
    return task_of(
        {"channels": ["CT"], "labels": {f"organ {n}": n for n in range(1, count + 1)}}, ""
    )


def write_cohort(folder: Path, count: int, most: int, cases: int, seed: int) -> None:
    for index in range(cases):
        phantom, name = make_task_phantom(task_with(most), seed, index), f"{folder.name}-{index}"
        labels = phantom.reference.stored
        write_volume(folder / f"{name}_0000.nii.gz", phantom.scans[0])
        write_volume(
            folder / f"{name}_seg.nii.gz",
            replace(phantom.reference, stored=labels * (labels <= count)),
        )
    (folder / TASK_FILE).write_text(task_text(task_with(count)))


def run(*words: object) -> tuple[float, float]:
    """Its CPU seconds and its peak memory in GB."""
    command = [Path(sys.executable).with_name("segrely"), *map(str, words), "--workers=1"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[25, 50, 100])
    parser.add_argument("--cases", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="of training")
    parser.add_argument("--keep", type=Path, help="a folder for the cohorts and results")
    options = parser.parse_args()
    rows = []
    with TemporaryDirectory() as scratch:
        for count in options.labels:
            root = (options.keep or Path(scratch)) / str(count)
            for seed, name in enumerate(("training", "test")):
                write_cohort(root / name, count, max(options.labels), options.cases, seed)
            brief = "--recipe=tiny", "--seeds=2", "--epochs=1", f"--steps-per-epoch={options.steps}"
            run("train", root / "training", f"--out={root}/model", *brief)
            quick = "--study=quick", "--min-cases=1"
            rows.append(
                (
                    count,
                    *run(
                        "study",
                        root / "test",
                        f"--model={root}/model",
                        f"--out={root}/results",
                        *quick,
                    ),
                )
            )
    print(f"{'labels':8}{'CPU seconds':>12}{'peak GB':>9}")
    for count, seconds, memory in rows:
        print(f"{count:<8}{seconds:12.1f}{memory:9.2f}")


if __name__ == "__main__":
    main()
