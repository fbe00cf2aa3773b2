"""Run `segrely study` as it is and as it was at a commit, in turn, and compare time and memory.

Arguments after the commit go to `segrely study`, which must not be given --out.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

PROJECT = Path(__file__).parents[1]


def measured(checkout: Path, out: Path, arguments: list[str]) -> dict[str, float]:
    """Each stage's seconds, summed over the workers, and the run's totals."""
    sources = os.pathsep.join(str(path.parents[1]) for path in checkout.glob("*/segrely/*"))
    command = [Path(sys.executable).with_name("segrely"), "study", *arguments, "--out", out]
    run = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": sources}, stdout=sys.stderr)
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit(f"The study failed in {checkout}.")
    timings = json.loads((out / "local/timings.json").read_text())
    stages = timings["stage_seconds"]
    return stages | {
        "outside the network": sum(stages.values()) - stages["network"],
        "wall time": timings["wall_seconds"],
        "peak memory, MiB": usage.ru_maxrss / 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=PROJECT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        checkouts = {"then": Path(folder), "now": PROJECT}
        runs = {n: measured(c, Path(folder, n), options.arguments) for n, c in checkouts.items()}
        then, now = (pd.read_csv(Path(folder, name, "local/cases.csv")) for name in checkouts)
    table = pd.DataFrame(runs)
    print(table.assign(ratio=table["now"] / table["then"]).round(2).to_string())
    pd.testing.assert_frame_equal(now, then, rtol=0, atol=1e-6)
    print(f"The {len(now)} rows of cases.csv agree within 1e-6.")


if __name__ == "__main__":
    main()
