"""Opening the stored files of a format version. Its `make_files.py` says what each one is."""

import shutil
import tarfile
from pathlib import Path

import segrely

ARCHIVE = "folders.tar.xz"


def unpack(folder, version):
    """The plain files and the archive's in one tree, with the models `pair` and `third`."""
    files = Path(__file__).with_name(f"version{version}") / "files"
    shutil.copytree(files, folder, ignore=shutil.ignore_patterns(ARCHIVE), dirs_exist_ok=True)
    with tarfile.open(files / ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(folder)
    copy_demo_ensemble(folder)


def copy_demo_ensemble(folder):
    """As `pair` and `third`. It is searched for, as its place in the package is not public."""
    demo = next(found for root in segrely.__path__ for found in Path(root).rglob("demo_ensemble"))
    for member, model in (("seed1", "pair"), ("seed2", "pair"), ("seed3", "third")):
        shutil.copytree(demo / member, Path(folder, model, member))
