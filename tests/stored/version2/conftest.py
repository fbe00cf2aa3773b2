import shutil

import pytest

from tests.stored.version2.unpacking import unpack


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """What release 2 wrote. Do not change it."""
    folder = tmp_path_factory.mktemp("release2")
    unpack(folder)
    return folder


@pytest.fixture
def in_copy(stored, tmp_path, monkeypatch):
    """The test works in a copy of the stored files."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
