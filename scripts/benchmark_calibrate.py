"""Time `segrely calibrate` on a results folder whose cases are copied to a larger cohort."""

import argparse
import resource
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import yaml

from segrely.app.federation.local_results import read_local
from segrely.schemas.results.calibration import COUNTS_FILE, read_counts, write_counts


def enlarge(source: Path, target: Path, count: int) -> None:
    results = read_local(source)
    counts = read_counts(
        source / "local" / COUNTS_FILE, results.cases["case"], len(results.sent.study.regions)
    )
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".work"))
    chosen, names = np.arange(count) % len(counts.cases), [f"case-{n:06d}" for n in range(count)]
    for file in ("local/cases.csv", "local/stability.csv"):
        table = pd.read_csv(source / file, dtype=str, keep_default_na=False)
        by_case = dict(list(table.groupby("case")))
        copies = (
            by_case[counts.cases[number]].assign(case=name, patient=name)[table.columns]
            for number, name in zip(chosen, names, strict=True)
        )
        pd.concat(copies).to_csv(target / file, index=False)
    larger = replace(
        counts,
        cases=names,
        voxel_mm3=counts.voxel_mm3[chosen],
        under=lambda condition: counts.under(condition)[chosen],
    )
    write_counts(
        target / "local" / COUNTS_FILE, larger, (c.name for c in results.sent.study.conditions)
    )
    document = yaml.load((source / "local/results.yaml").read_text(), yaml.CSafeLoader)
    document["cohort"] |= {"cases": count, "patients": count}
    text = yaml.dump(document, Dumper=yaml.CSafeDumper, default_flow_style=None)
    (target / "local/results.yaml").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--cases", type=int, default=1000)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        enlarge(options.results, results := Path(folder, "results"), options.cases)
        program, start = Path(sys.executable).with_name("segrely"), time.perf_counter()
        subprocess.run([program, "calibrate", results, "--out", Path(folder, "cal")], check=True)
        wall, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        megabytes = (results / "local" / COUNTS_FILE).stat().st_size / 1e6
    print(
        f"{options.cases} cases: {wall:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, "
        f"{used.ru_maxrss / 2**20:.2f} GiB. The counts take {megabytes:.0f} MB."
    )


if __name__ == "__main__":
    main()
