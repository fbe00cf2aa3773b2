"""Each tutorial, from its first command to its last, in a folder of its own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import DOCS, ROOT, blocks_of

pytestmark = pytest.mark.manual


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_shell(script, cli):
    """A block of segrely's own commands runs in this process, which has torch loaded already."""
    lines = script.splitlines()
    if not all(line.startswith("segrely ") for line in lines):
        *printed, folder = run("bash", "-euo", "pipefail", "-c", f"{script}pwd").splitlines()
        os.chdir(folder)
        return "\n".join(printed)
    printed = ""
    for line in lines:
        code, out, err = cli(*shlex.split(line, comments=True)[1:])
        assert code == 0, f"{line}\n{err}"
        printed += out
    return printed


@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorials/*.md")), ids=lambda page: page.stem)
@pytest.mark.usefixtures("stand_ins")
def test_tutorial(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    printed = ""
    for block in blocks_of(page):
        if block.mark.startswith("file: "):
            Path(block.mark.removeprefix("file: ")).write_text(block.text)
        elif block.mark == "prints":
            pattern = ".*".join(map(re.escape, block.text.strip().split("...")))
            assert re.search(pattern, printed), f"{block.text}is not in\n{printed}"
        elif block.mark.startswith("not run: "):
            printed = ""
        elif block.language == "python":
            printed = run(sys.executable, "-c", block.text)
        else:
            assert (block.mark, block.language) == ("", "sh"), block.text
            printed = run_shell(block.text, cli)

    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    named = re.findall(r"`([\w-]+/[\w./-]+)`", prose)
    assert named
    assert [path for path in named if not Path(path).exists()] == []
