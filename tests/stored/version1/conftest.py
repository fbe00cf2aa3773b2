import shutil

import pytest

from tests.stored.unpacking import unpack


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """What commit a791722 wrote. Do not change it."""
    folder = tmp_path_factory.mktemp("version1")
    unpack(folder, version=1)
    return folder


@pytest.fixture
def in_copy(stored, tmp_path, monkeypatch):
    """The test works in a copy of the stored files."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
