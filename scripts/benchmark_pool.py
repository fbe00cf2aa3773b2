#!/usr/bin/env python
"""Time `segrely pool` on a simulated federation, from submissions and from whole results.

    .venv/bin/segrely demo --out RES
    .venv/bin/python scripts/benchmark_pool.py RES/local/results.yaml --out POOLED

Every site and model gets all cells of that file, with its means moved at random. Both kinds are
given as the JSON of `medperf result view`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

from segrely.core.task.brats import BRATS
from segrely.metrics.disclosure.submission import tabled
from segrely.schemas.results.metrics import largest_values
from segrely.schemas.results.sections import RESULT_SECTIONS

KINDS = ("submissions", "results")
LARGEST_VALUES, REGIONS = largest_values(BRATS), BRATS.regions


def simulated(template, quality, fragility, random):
    """The results in `template`, with their means moved at random."""
    results = json.loads(template)
    for name in ("scores", "scores_all_regions", "change"):
        for place, cell in RESULT_SECTIONS[name].cells(results[name]):
            if "sd" not in cell or cell["mean"] is None:
                continue
            noise = random.normal(0, 0.2 * cell["sd"])
            if name == "change":
                cell["mean"] += noise - fragility * (place[-1] == "dice")
            elif largest := LARGEST_VALUES.get(place[-1]):
                shift = {"dice": quality, "hd95": -30 * quality}.get(place[-1], 0)
                cell["mean"] = min(max(cell["mean"] + shift + noise, 0), largest)
    return results


def as_submission(results):
    """The submission of made-up results, which have no patient to hide."""
    return tabled(results, REGIONS, lambda section, place, cell: cell)


def write_federation(paths, template, sites, models):
    """Write MedPerf's export of a federation twice: as submissions, and as whole results."""
    random = np.random.RandomState(0)
    ease, skill = -random.exponential(0.02, sites), -random.uniform(0.03, 0.08, models)
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("w")) for path in paths]
        for number, (site, model) in enumerate(np.ndindex(sites, models)):
            fragility = 0.1 * (random.uniform() < 0.05)
            results = simulated(template, ease[site] + skill[model], fragility, random)
            results["synthetic"] = True
            record = {"id": number, "dataset": site + 1, "model": model + 1, "finalized": True}
            for file, sent in zip(files, (as_submission(results), results), strict=True):
                file.write(("," if number else "[") + json.dumps(record | {"results": sent}))
        for file in files:
            file.write("]")


def timed_pool(path, out):
    """Run `segrely pool`, print its time and memory, and return the seconds."""
    started = time.monotonic()
    command = [Path(sys.executable).with_name("segrely"), "pool", path, "--out", out]
    command.append("--all-approved")
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"{path.name} was not pooled.")
    seconds, megabytes = time.monotonic() - started, path.stat().st_size / 1e6
    print(f"{path.stem}: {megabytes:.0f} MB, {seconds:.1f} s, {usage.ru_maxrss / 2**20:.1f} GiB")
    return seconds


def largest_difference(small, full):
    """The largest gap between the pooled means that both have. It is relative for distances."""
    gaps = []
    for model, trees in small["models"].items():
        for name, section in RESULT_SECTIONS.items():
            whole = dict(section.cells(full["models"][model][name]))
            for place, cell in section.cells(trees[name]):
                if cell.get("mean") is not None:
                    scale = abs(cell["mean"]) if place[-1].startswith("hd95") else 0
                    gaps.append(abs(cell["mean"] - whole[place]["mean"]) / max(scale, 1))
    return max(gaps), len(gaps)


def read(path):
    """Parse a YAML file."""
    return yaml.load(path.read_text(), yaml.CSafeLoader)


def main():
    """Time both kinds of file, and compare what they pool to."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--models", type=int, default=10)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{kind}.json") for kind in KINDS]
        write_federation(paths, json.dumps(read(options.results)), options.sites, options.models)
        small, full = (timed_pool(path, options.out / path.stem) for path in paths)
    print(f"Ratio: {full / small:.1f}")
    gap, count = largest_difference(*(read(options.out / kind / "pooled.yaml") for kind in KINDS))
    print(f"The largest difference of {count} pooled means: {gap:.1e}")


if __name__ == "__main__":
    main()
