"""These run on submitit's local executor, or on the SLURM that scripts/check-slurm starts."""

import os
from pathlib import Path

import pytest

from segrely.app.cluster import jobs


@pytest.fixture
def kind(monkeypatch):
    # Jobs import the tests' functions.
    paths = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    if os.environ.get("SEGRELY_TEST_CLUSTER") == "slurm":
        return "slurm"
    monkeypatch.setattr(jobs, "SHORTEST_PAUSE_SECONDS", 0.05)
    return "local"


@pytest.fixture
def slurm(kind):
    if kind != "slurm":
        pytest.skip("it needs the SLURM of scripts/check-slurm")
