import json
import threading

import pytest

from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import fingerprint
from segrely.core.runtime.workers import run_each


def test_a_run_replaces_its_own_files_and_no_others(tmp_path):
    folder = OutputFolder(tmp_path, "maps/.journal")
    with locked(tmp_path):
        folder.claim(["maps", "old.txt"])
        for name in ("old.txt", "maps/old.txt", "notes.txt"):
            write_atomically(tmp_path / name, "text")
    with locked(tmp_path), pytest.raises(InputError, match=r"notes\.txt: it is in the way"):
        folder.claim(["maps", "notes.txt"])
    assert (tmp_path / "old.txt").exists()
    with locked(tmp_path):
        folder.claim(["maps", "new.txt"])
    assert {path.name for path in tmp_path.rglob("*")} == {"maps", ".journal", "notes.txt"}


def test_a_journal_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_text("text")
    entries = ["../precious", str(tmp_path / "precious"), "..", "."]
    (tmp_path / "out" / ".journal").write_text(json.dumps({"entries": entries}))
    with locked(tmp_path / "out"):
        OutputFolder(tmp_path / "out", ".journal").claim([])
    assert (tmp_path / "precious").exists()


def test_an_error_stops_the_other_workers_mid_case():
    progress, started, finished = Progress("Test", 10**9, "steps"), threading.Event(), []

    def work(item):
        if item == "bad":
            started.wait()
            raise ValueError(item)
        for _ in range(2000):
            started.set()
            threading.Event().wait(0.005)
            progress.advance()
        finished.append(item)

    with pytest.raises(ValueError, match="bad"):
        list(run_each(work, ["long", "bad", "waiting"], 2, progress))
    assert not finished


def test_two_runs_cannot_share_a_folder(tmp_path):
    folder = tmp_path / "new" / "out"
    with locked(folder), pytest.raises(InputError, match="another run is writing"), locked(folder):
        pass
    with locked(folder):
        assert not list(folder.iterdir())


def test_a_fingerprint_follows_contents_and_settings_only(tmp_path):
    for name, text in {"a": "xy", "copy": "xy", "b": "x", "c": "y", "empty": ""}.items():
        (tmp_path / name).write_text(text)

    def of(names, *settings):
        return fingerprint([tmp_path / name for name in names.split()], *settings)

    assert of("a", {"p": 1, "q": 2}) == of("copy", {"q": 2, "p": 1})
    different = [of("a"), of("b c"), of("c b"), of("a empty"), of("a missing"), of("a", 1)]
    assert len(set(different)) == len(different)
