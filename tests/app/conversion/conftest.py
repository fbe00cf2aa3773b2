import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from segrely import app
from segrely.prep.convert import key
from segrely.prep.convert.inventory import Inventory
from tests.app.conversion import hospital

CASE, SPACING_MM = "P4220-0001_visit1", (5, 5, 8)


def read_back(folder):
    with TemporaryDirectory() as scratch:
        inventory = Inventory(lambda: sorted(folder.iterdir()), Path(scratch))
        (series,) = inventory.dicom_series()
        return series, inventory.files_of(series)


@pytest.fixture(autouse=True)
def usual_cohort(monkeypatch):
    """A new key draws the number of CASE. Its secret stays random."""
    monkeypatch.setattr(key, "randbelow", lambda _: 4220)


@pytest.fixture(scope="session")
def head():
    return hospital.phantom_head(spacing_mm=5.0)


@pytest.fixture(scope="session")
def _converted_once(tmp_path_factory, head):
    folder = tmp_path_factory.mktemp("hospital")
    forms = {"t1n": "rle", "t2w": "jpeg-ls", "t2f": "enhanced"}
    study = hospital.write_study(folder / "pacs" / "study", head, SPACING_MM, forms=forms)
    for name, array in (("brain_mask", "brain"), ("tumour-seg", "seg")):
        hospital.save_native(study / f"{name}.nii.gz", *head.native("t1c", SPACING_MM, array))
    atlas = head.save_atlas(folder / "atlas.nii.gz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(key, "randbelow", lambda _: 4220)
        app.convert(folder / "pacs", out=folder / "raw", atlas=atlas, workers=1)
    return folder


@pytest.fixture
def site(_converted_once, tmp_path, monkeypatch):
    """The working folder, with `pacs`, `atlas.nii.gz`, and one case in `raw` that has a reference.

    Its own brain mask spares the tests deepbet's seconds.
    """
    shutil.copytree(_converted_once, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def convert(cli, site):
    def run(*options, source="pacs", out="raw"):
        return cli("convert", source, "--out", out, "--atlas", "atlas.nii.gz", *options)

    return run


@pytest.fixture
def export(cli, site):
    (site / "pred").mkdir()
    shutil.copy(site / "raw" / CASE / f"{CASE}-seg.nii.gz", site / "pred" / f"{CASE}.nii.gz")

    def run(*options, masks="pred"):
        return cli("export", masks, "--converted", "raw", "--out", "back", *options)

    return run
