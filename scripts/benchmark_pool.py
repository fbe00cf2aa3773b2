#!/usr/bin/env python
"""Time `segrely pool` on a simulated federation, as the JSON of `medperf result view`.

    .venv/bin/segrely demo --study quick --out RES
    .venv/bin/python scripts/benchmark_pool.py RES/results.yaml --out POOLED

Every site and model gets all cells of that file, with its means moved at random. Reading the JSON
with the standard library, and doing nothing else, is timed as the floor.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

from segrely.schemas.sections import RESULT_SECTIONS


def simulated(template, quality, fragility, random):
    results = json.loads(template)
    results["synthetic"] = True
    for name, section in RESULT_SECTIONS.items():
        for place, cell in section.cells(results[name]):
            if "sd" not in cell or cell["mean"] is None:
                continue
            if name == "change":
                shift = -fragility * (place[-1] == "dice")
            else:
                is_score = name.startswith("scores")
                shift = is_score * {"dice": quality, "hd95": -30 * quality}.get(place[-1], 0)
            shift += random.normal(0, 0.2 * cell["sd"])
            cell |= {
                key: cell[key] + shift for key in ("mean", "mean_low", "mean_high") if key in cell
            }
    return results


def cost(*command):
    timer = ["/usr/bin/time", "--format", "%e s, %U s of CPU, %M kB"]
    done = subprocess.run([*timer, *command], capture_output=True, text=True)
    return done.stderr if done.returncode else done.stderr.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--models", type=int, default=10)
    options = parser.parse_args()
    template, random = (
        json.dumps(yaml.safe_load(options.results.read_text())),
        np.random.RandomState(0),
    )
    ease, skill = (
        -random.exponential(0.02, options.sites),
        -random.uniform(0.03, 0.08, options.models),
    )
    with TemporaryDirectory() as scratch:
        with (path := Path(scratch, "results.json")).open("w") as file:
            for number, (site, model) in enumerate(np.ndindex(options.sites, options.models)):
                fragility = 0.1 * (random.uniform() < 0.05)
                record = {"id": number, "dataset": site + 1, "model": model + 1, "finalized": True}
                record["results"] = simulated(
                    template, ease[site] + skill[model], fragility, random
                )
                file.write(("," if number else "[") + json.dumps(record))
            file.write("]")
        print(
            f"{options.sites} sites × {options.models} models: {path.stat().st_size / 1e6:.0f} MB"
        )
        print(
            "json.load:",
            cost(sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", path),
        )
        print(
            "segrely pool:",
            cost(Path(sys.executable).with_name("segrely"), "pool", path, "--out", options.out),
        )


if __name__ == "__main__":
    main()
