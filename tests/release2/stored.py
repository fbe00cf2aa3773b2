"""Opening the files that release 2 wrote. `make_files.py` says what each of them is."""

import shutil
import tarfile
from pathlib import Path

from tests.release1.stored import copy_demo_ensemble

FILES = Path(__file__).with_name("files")
ARCHIVE = "folders.tar.xz"


def unpack(folder):
    """The plain files and the archive's in one tree, with the models `pair` and `third`."""
    shutil.copytree(FILES, folder, ignore=shutil.ignore_patterns(ARCHIVE), dirs_exist_ok=True)
    with tarfile.open(FILES / ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(folder)
    copy_demo_ensemble(folder)
