"""Kill `prepare`, `predict`, `evaluate` and `study`, run them again, and compare `cases.csv`.

In each round all four are stopped once, at a seeded change to their output folder: by SIGKILL, or
in the last round by a disk that takes no more than a few bytes of any file. Every run is a forked
process, so that torch is imported only once. Drawing the report would take most of the time, so
only the runs that finish the first round draw it, unless --whole is given.
"""

import argparse
import os
import random
import resource
import signal
import sys
from collections.abc import Callable
from importlib import import_module, resources
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from segrely.app.cli import main as segrely
from segrely.prep.phantoms import write_phantoms

FORK = get_context("fork")
MODEL = str(resources.files("segrely.model") / "demo_ensemble")
SLOW_IMPORTS = (
    "segrely.model.engine",
    "segrely.app.pipeline.study",
    "segrely.app.pipeline.evaluate",
)


def kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))


def commands(inputs: Path, root: Path) -> list[list[object]]:
    raw, study = inputs / "raw", ["--study", inputs / "study.yaml"]
    model = ["--model", f"{MODEL}/seed1", "--model", f"{MODEL}/seed2", "--device", "cpu"]
    return [
        ["prepare", raw, *study, "--out", root / "site"],
        ["predict", root / "site/data", *model, "--out", root / "predictions"],
        ["evaluate", root / "predictions", "--labels", root / "site", "--out", root / "steps"],
        ["study", raw, *study, *model, "--out", root / "study"],
    ]


def run(
    command: list[object], moment: int = 0, fault: Callable[[], None] = kill, *, whole: bool
) -> tuple[int | None, int, str]:
    """The exit code, the files that it opened or renamed under --out, and its messages."""
    changes, out = FORK.RawValue("i"), str(command[-1])
    reader, writer = os.pipe()

    def watch(event: str, arguments: tuple[object, ...]) -> None:
        is_write = event == "open" and bool(int(str(arguments[2])) & (os.O_WRONLY | os.O_RDWR))
        if (is_write or event == "os.rename") and str(arguments[0]).startswith(out):
            changes.value += 1
            if changes.value == moment:
                fault()

    def child() -> None:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(writer, stream.fileno())
        if not whole:
            patch(
                "segrely.app.pipeline.publish.render_report", return_value={"report.html": ""}
            ).start()
        sys.addaudithook(watch)
        segrely([*map(str, command), "--workers", "1"])

    process = FORK.Process(target=child)
    process.start()
    os.close(writer)
    with os.fdopen(reader) as messages:
        said = messages.read()
    process.join()
    return process.exitcode, changes.value, said


def finish(command: list[object], *, whole: bool) -> int:
    code, changes, said = run(command, whole=whole)
    if code:
        sys.exit(f"{command[0]} failed with {code}:\n{said}")
    return changes


def outcome(root: Path) -> dict[Path, bytes]:
    tables = [root / results / "local/cases.csv" for results in ("steps", "study")]
    prepared = [path for path in (root / "site").rglob("*") if path.is_file()]
    return {path.relative_to(root): path.read_bytes() for path in (*tables, *prepared)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of four kills each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--whole", action="store_true", help="draw the report in every run")
    options = parser.parse_args()
    draw = random.Random(options.seed)
    for module in SLOW_IMPORTS:
        import_module(module)
    with TemporaryDirectory() as folder:
        inputs = Path(folder)
        write_phantoms(inputs / "raw", 3, seed=0, spacing_mm=8.0, workers=1)
        (inputs / "study.yaml").write_text("conditions: [noise-0.2]\n")
        totals = [finish(c, whole=options.whole) for c in commands(inputs, inputs / "unbroken")]
        expected = outcome(inputs / "unbroken")
        for number, fault in enumerate([*[kill] * options.rounds, fill_disk]):
            root = inputs / f"round{number}"
            for command, total in zip(commands(inputs, root), totals, strict=True):
                # Scoring makes its few changes first, and the many tables follow.
                share = draw.random() ** (4 if command[0] in ("evaluate", "study") else 1)
                moment = 1 + int(share * (total - 1))
                code, _, said = run(command, moment, fault, whole=options.whole)
                is_clear = code == 2 and "Make room on that disk" in said
                if not (code == -signal.SIGKILL if fault is kill else is_clear):
                    sys.exit(f"{command[0]} ended with {code} after {fault.__name__}:\n{said}")
                redone = finish(command, whole=options.whole or number == 0)
                where = f"{command[0]:9}{fault.__name__} at change {moment} of {total}"
                print(f"{where}; {redone} changes to finish", flush=True)
            if outcome(root) != expected:
                sys.exit(f"Round {number} ended with other bytes than the unbroken run.")
    print(f"{4 * options.rounds} kills and 4 full disks all ended in the unbroken run's bytes.")


if __name__ == "__main__":
    main()
