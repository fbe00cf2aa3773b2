import errno
import fcntl
import gzip
import os
import socket
import stat
import subprocess

import pytest

from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.resuming import MASK, Origin


def run(root, files, origin=None, kill_at=None):
    """With `kill_at`, the process ends in that rename, before it if odd and after it if even."""
    folder = OutputFolder(root, ".written.json", origin, "table.csv")
    if kill_at is not None and (child := os.fork()):
        return os.waitpid(child, 0)[1]
    if kill_at is not None:
        moments, rename = iter(range(1, 99)), os.replace

        def replace(*paths):
            for step in (lambda: rename(*paths), lambda: None):
                if next(moments) == kill_at:
                    os._exit(9)
                step()

        os.replace = replace
    try:
        with locked(root):
            folder.claim(["table.csv", "masks"])
            for name, content in files.items():
                write_atomically(root / name, content)
    finally:
        if kill_at is not None:
            os._exit(0)
    return 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("moment", range(1, 11))
def test_a_kill_orphans_no_file_and_licenses_no_loss(tmp_path, moment):
    run(tmp_path, {"masks/a": "1", "table.csv": "1"})
    (tmp_path / "masks/mine").write_text("mine")
    assert run(tmp_path, {"masks/a": "2", "masks/b": "2", "table.csv": "2"}, kill_at=moment)
    run(tmp_path, {"masks/c": "3", "table.csv": "3"})
    left = {path.name for path in tmp_path.rglob("[!.]*") if path.is_file()}
    assert left == {"c", "mine", "table.csv"}


def test_a_file_is_not_written_over_one_that_was_added_to_a_folder(tmp_path):
    run(tmp_path, {"masks/a": "1", "table.csv": "1"})
    (tmp_path / "masks/b").write_text("mine")
    for _ in range(2):
        with pytest.raises(InputError, match="b: it is in the way"):
            run(tmp_path, {"masks/b": "2"})
    assert (tmp_path / "masks/b").read_text() == "mine"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: bytes(len(b)), lambda b: b[:-9]])
def test_what_a_power_failure_leaves_is_made_again(tmp_path, damage):
    files = {"masks/a.gz": gzip.compress(b"mask" * 99), "table.csv": "1"}
    run(tmp_path, files)
    (tmp_path / "masks/a.gz").write_bytes(damage(files["masks/a.gz"]))
    run(tmp_path, files)
    assert (tmp_path / "masks/a.gz").read_bytes() == files["masks/a.gz"]


def test_the_files_of_an_unfinished_run_of_other_cases_are_set_aside(tmp_path):
    with pytest.raises(TypeError):
        run(tmp_path, {"masks/a": "1", "masks/b": None}, Origin({"a": {}, "b": {}}))
    run(tmp_path, {"masks/c": "2", "table.csv": "2"}, Origin({"c": {}}))
    assert (tmp_path / ".replaced/1/masks/a").read_text() == "1"


@pytest.mark.parametrize(
    ("masks", "place", "is_lost"),
    [
        ("abcd", "moved", False),
        ("abcX", "here", False),
        ("abcX", "moved", True),
        ("aXYZ", "here", True),
    ],
)
def test_a_mended_mask_is_told_from_another_model(masks, place, is_lost):
    def origin(marks, place):
        return Origin({str(n): {MASK: mark} for n, mark in enumerate(marks)}, (), place)

    assert bool(origin("abcd", "here").lost_to(origin(masks, place))) == is_lost


@pytest.fixture(params=["of folders", "at all"])
def _no_locks(request, monkeypatch):
    flock = fcntl.flock

    def refuse(descriptor, how):
        if request.param == "at all" or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOLCK, "No locks available")
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.usefixtures("_no_locks")
def test_a_file_system_without_locks_still_keeps_a_second_run_out(tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="another run"), locked(tmp_path):
        pass
    assert not list(tmp_path.iterdir())
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    (tmp_path / ".segrely-lock").write_text(f"{socket.gethostname()} {ended.pid} -")
    with locked(tmp_path):
        pass


@pytest.mark.parametrize("_no_locks", ["at all"], indirect=True)
@pytest.mark.usefixtures("_no_locks")
def test_the_lock_of_another_machine_yields_only_to_the_same_job(tmp_path, monkeypatch):
    (tmp_path / ".segrely-lock").write_text("another-node 1 77")
    with pytest.raises(InputError, match="on another-node, delete"), locked(tmp_path):
        pass
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with locked(tmp_path):
        pass
