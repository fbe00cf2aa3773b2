"""Asking a MedPerf server, and writing to it, through the `medperf` program."""

import json
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segrely.app.benchmark.programs import run_quietly, run_shown
from segrely.core.errors import InputError, listed
from segrely.schemas.results.medperf import Associations, read_associations

_LOG_IN = "Check that the server is up, and log in with `medperf auth login`."

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Client:
    """The `medperf` program. Its pins cannot live beside ours, so it is never imported."""

    program: str
    gpus: bool = False

    @property
    def is_installed(self) -> bool:
        """Whether the program is found."""
        return shutil.which(self.program) is not None

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Put the program and its own options before `arguments`."""
        return [self.program, *(["--gpus=all"] if self.gpus else []), *arguments]

    def server_and_platform(self) -> tuple[str, str]:
        """Read the active profile's server and platform, which does not contact the server."""
        fix = "Install the MedPerf client 0.3, and put it on the PATH or give --medperf."
        if not self.is_installed:
            raise InputError(self.program, "no such program.", fix)
        profile = run_quietly([self.program, "profile", "view"], source=self.program, fix=fix)
        settings = dict(re.findall(r"^(server|platform): (\S+)", profile, re.MULTILINE))
        if len(settings) < 2:
            raise InputError(self.program, "its profile names no server and platform.", fix)
        return settings["server"], settings["platform"]

    def show_server(self) -> str:
        """Say which server is about to be asked, and return it."""
        server, _ = self.server_and_platform()
        print(f"Server: {server}", file=sys.stderr)
        return server

    @contextmanager
    def exported(self, kind: str, *options: str) -> Iterator[Path]:
        """Give a JSON file of the server's records of one kind, such as `model` or `result`."""
        with TemporaryDirectory(prefix="segrely-") as scratch:
            path = Path(scratch, "records.json")
            command = [self.program, kind, "view", "--format=json", f"--output={path}", *options]
            run_quietly(command, source=f"medperf {kind} view", fix=_LOG_IN)
            yield path

    def records(self, kind: str, *options: str) -> list[Record]:
        """Fetch the server's records of one kind."""
        with self.exported(kind, *options) as path:
            found: list[Record] = json.loads(path.read_bytes())
        return found

    def benchmark(self, given: int | str, *, mine: bool) -> Record:
        """Find a benchmark by its id or name, among all or among those of the user."""
        records, wanted = self.records("benchmark", *["--mine"] * mine), str(given).strip()
        for key in ("id", "name"):
            for record in (record for record in records if str(record[key]) == wanted):
                return record
        cause = "you own no such benchmark on this server." if mine else "the server has none."
        fix = "Check the server with `medperf profile view`, and the account with `auth status`."
        if known := [f"{record['id']} ({printable(record['name'])})" for record in records]:
            fix = f"Give one of {listed(known)}."
        raise InputError(f"benchmark {given}", cause, fix)

    def associations(self, *kinds: str) -> Associations:
        """Fetch the user's associations of benchmarks with each `dataset` or `model`."""
        lists = {}
        for kind in kinds:
            arguments = ["association", "ls", "-b", f"-{kind[0]}"]
            source = " ".join(["medperf", *arguments])
            lists[source] = run_quietly([self.program, *arguments], source=source, fix=_LOG_IN)
        return read_associations(lists)

    def submit(self, arguments: Sequence[str]) -> None:
        """Run a command that writes to the server, and show its output."""
        run_shown(
            self.command(arguments),
            source=f"medperf {arguments[0]} {arguments[1]}",
            fix="Mend what it reports, and run the same command again. It goes on from here.",
        )


def how_to_grant(benchmark: object, model: object) -> str:
    """Give the command that lets one site run a private model. Without -a, it would let in all."""
    return f"medperf model grant_access -b {benchmark} -m {model} -a SITE_EMAIL"


def printable(name: str) -> str:
    """Give a name that a stranger typed as one line, without a terminal's codes."""
    return " ".join("".join(sign if sign.isprintable() else " " for sign in name).split())


def require_gpus_under_medperf(platform: str) -> None:
    """Refuse --gpus where MedPerf would give none, as its test would then pass on the CPU."""
    if not shutil.which("nvidia-smi"):
        cause = "no NVIDIA driver is installed: nvidia-smi is missing."
        raise InputError("--gpus", cause, "Install it, or leave the option out.")
    if platform != "docker":
        return
    version = run_quietly([platform, "--version"], source=platform, fix="Mend its installation.")
    if (podman := re.search(r"podman version ((\d+)\S*)", version)) and int(podman[2]) < 5:
        cause = f"docker is Podman {podman[1]}, which ignores the --gpus that MedPerf gives it."
        raise InputError("--gpus", cause, "Use Podman 5, Docker or Singularity.")
