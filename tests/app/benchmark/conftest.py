"""Stand-ins for the programs that the kit drives. tests/containers runs the real ones."""

import json
import os
import sys
from pathlib import Path

import pytest

from segrely.app import benchmark
from segrely.app.benchmark import building
from segrely.core.runtime.files import write_atomically
from tests.helpers import DEMO_ENSEMBLE


class StandIn:
    """A script of this folder, on the PATH as `name`, with a state that the test can change."""

    def __init__(self, folder, name, script, **state):
        self._state = folder / f"{name}.json"
        self._state.write_text(json.dumps({"calls": [], "fail_on": None, **state}))
        run = f'exec "{sys.executable}" "{Path(__file__).with_name(script)}" "{self._state}" "$@"'
        (folder / name).write_text(f"#!/bin/sh\n{run}\n")
        (folder / name).chmod(0o755)

    def __getitem__(self, key):
        return json.loads(self._state.read_text())[key]

    def set(self, **changes):
        self._state.write_text(json.dumps(json.loads(self._state.read_text()) | changes))

    def calls(self, word):
        return [call for call in self["calls"] if word in call]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def podman(programs):
    return StandIn(programs, "podman", "stand_in_engine.py")


@pytest.fixture
def medperf(programs):
    records = {kind: [] for kind in ("container", "model", "benchmark", "dataset", "result")}
    StandIn(programs, "docker", "stand_in_engine.py")
    state = {"server": "https://localhost:1", "platform": "docker", "approval": "APPROVED"}
    state["associations"] = {"dataset": [], "model": []}
    return StandIn(programs, "medperf", "stand_in_medperf.py", records=records, **state)


@pytest.fixture
def apptainer(programs):
    return StandIn(programs, "apptainer", "stand_in_engine.py")


@pytest.fixture
def build(podman, tmp_path, monkeypatch):
    """Builds the kit. Its demo data, which take seconds, are made only if asked for."""

    def run(real_demo=False, **options):
        with monkeypatch.context() as patch:
            if not real_demo:
                patch.setattr(
                    building, "write_demo", lambda path, *_: write_atomically(path, "demo")
                )
            defaults = {"models": DEMO_ENSEMBLE, "out": tmp_path / "my kit", "engine": "podman"}
            return benchmark.build(**defaults | options)

    return run
