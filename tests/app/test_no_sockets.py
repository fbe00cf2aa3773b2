"""The commands that run a model make no socket, but for the Unix pairs that feed their workers."""

import os
import sys
from pathlib import Path

import pytest

from segrely.prep.phantoms import write_phantoms
from tests.helpers import DEMO_ENSEMBLE
from tests.sockets import CAN_WATCH, run_without_sockets

pytestmark = pytest.mark.skipif(not CAN_WATCH, reason="seccomp is Linux's")

# Each only makes a socket, and hides that it was refused.
CONTROL = """
import contextlib, ctypes, socket, subprocess, sys
from segrely.core.runtime.workers import run_in_processes

def work(_):
    with contextlib.suppress(OSError):
        {}

run_in_processes(work, [0, 1], 2, None)
"""
IN_A_CHILD = "subprocess.run([sys.executable, '-c', 'import socket; socket.socket()'])"


def sockets_of(*command):
    # Without these, glibc looks the user up, and first tries its cache's Unix socket.
    user = {"LOGNAME": "tester", "HOME": str(Path.home())}
    done, asked = run_without_sockets([*map(str, command)], env=os.environ | user, timeout=600)
    assert done.returncode == 0, done.stderr
    return asked


@pytest.mark.parametrize(
    ("statement", "families"),
    [
        ("pass", []),
        ("socket.socket(socket.AF_INET6)", ["AF_INET6"]),
        ("socket.socket(socket.AF_UNIX)", ["AF_UNIX"]),
        ("ctypes.CDLL(None).socket(socket.AF_INET, socket.SOCK_DGRAM, 0)", ["AF_INET"]),
        (IN_A_CHILD, ["AF_INET"]),
    ],
    ids=["none", "python", "unix", "native", "child"],
)
def test_a_socket_in_a_worker_is_seen(statement, families):
    assert sockets_of(sys.executable, "-c", CONTROL.format(statement)) == 2 * families


def test_reading_images_makes_no_socket_and_leaves_pydicom_usable():
    code = "import sys, segrely.core.image.nifti; assert 'pydicom' not in sys.modules"
    assert sockets_of(sys.executable, "-c", code) == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["study", "predict", "audit"])
def test_a_command_makes_no_socket(command, tmp_path):
    write_phantoms(tmp_path / "raw", 2, seed=7, spacing_mm=4.0)
    options = "--model", DEMO_ENSEMBLE, "--study", "quick", "--workers", 2, "--device", "cpu"
    program = Path(sys.executable).with_name("segrely")
    assert sockets_of(program, command, tmp_path / "raw", *options, "--out", tmp_path / "out") == []
