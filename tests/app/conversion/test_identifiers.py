"""Without the key, a cohort confirms no identifier, and a run leaves nothing of one behind."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from segrely import app
from segrely.core.image.volume import Grid, Volume
from segrely.core.runtime.files import scratch_beside
from segrely.prep.convert.roles import suggest
from segrely.report.viewer.review import review_picture
from segrely.schemas.tables import read_table
from tests.app.conversion import clinic, hospital
from tests.app.conversion.conftest import CASE, read_back
from tests.app.conversion.hospital import CHANNELS, FLIP, MARKER, TAGS, edit_table, write_series
from tests.helpers import file_bytes, rewrite
from tests.stored.unpacking import unpack


def hashes_in(raw):
    texts = (p.read_text() for p in raw.rglob("*") if p.suffix in (".csv", ".json", ".html"))
    return set(re.findall(r"[0-9a-f]{12,}", re.sub(r"\d*\.\d+", "", " ".join(texts))))


def codes_and_seals(raw):
    codes = {row["series"][1:] for row in read_table(raw / "series.csv", ["series"])}
    return codes | {json.loads(p.read_text())["seal"] for p in raw.glob("*/.receipt.json")}


def test_one_export_under_two_keys_shares_no_code_and_no_seal(convert, site):
    assert convert("--workers", 1, out="other")[0] == 0
    own = codes_and_seals(site / "raw")
    digests = {row["digest"][1:] for row in read_table(site / "raw-key.csv", ["digest"])}
    assert (len(own), len(digests)) == (7, 6)
    assert own.isdisjoint(hashes_in(site / "other"))
    assert digests.isdisjoint(hashes_in(site / "raw"))
    assert stat.S_IMODE((site / "other-key.csv").stat().st_mode) == 0o600


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A cohort whose series go by their digests, as the working folder."""
    unpack(tmp_path, version=2)
    monkeypatch.chdir(tmp_path / "hospital")
    return Path("raw")


def convert_stored(source="pacs", **options):
    return app.convert(source, out="raw", atlas="atlas.nii.gz", workers=1, **options)


@pytest.mark.parametrize("is_away_at_first", [False, True])
def test_a_stored_cohort_loses_its_digests_and_keeps_every_edit(stored, caplog, is_away_at_first):
    unkeyed = codes_and_seals(stored)
    (stored / "review.html").write_text(" ".join(f"s{c}" for c in unkeyed if len(c) == 12))
    edit_table(stored / "series.csv", lambda row: {"comment": f"saw {row['role']}"})
    edit_table(Path("raw-key.csv"), lambda row: {"consent": "yes"})
    (stored / "cohort.csv").write_text(typed := f"case,patient,group\n{CASE},Mine,Ward\n")
    rewrite(stored / CASE / f"{CASE}-seg.nii.gz", lambda labels: labels * (labels != 1))
    images = {path: path.read_bytes() for path in stored.glob("*/*.nii.gz")}
    if is_away_at_first:
        Path("empty").mkdir()
        with pytest.raises(app.InputError, match="no MR scan"):
            convert_stored("empty")
        assert unkeyed.isdisjoint(hashes_in(stored))
    for _ in range(2):
        caplog.clear()
        with caplog.at_level("INFO", "segrely"):
            convert_stored()
        assert "Keeping 1 of 1" in caplog.text
        assert unkeyed.isdisjoint(hashes_in(stored))
    assert {path: path.read_bytes() for path in images} == images
    assert (stored / "cohort.csv").read_text() == typed
    rows = read_table(stored / "series.csv", ["series"])
    assert [row["comment"] for row in rows] == [f"saw {row['role']}" for row in rows]
    known = {row["series"]: row["consent"] for row in read_table(Path("raw-key.csv"), ["series"])}
    assert known == {row["series"]: "yes" for row in rows}


def test_a_stored_table_still_chooses_and_a_changed_case_is_converted_again(stored):
    table = shutil.copy(stored / "series.csv", Path("mine.csv"))
    flair = next(row["series"] for row in read_table(table, ["series"]) if row["role"] == "t2f")
    edit_table(table, lambda row: row["role"] == "seg" and {"drawn_on": flair})
    before = (stored / CASE / f"{CASE}-seg.nii.gz").read_bytes()
    convert_stored(series=table)
    rows = {row["role"]: row for row in read_table(stored / "series.csv", ["series"])}
    assert rows["seg"]["drawn_on"] == rows["t2f"]["series"] != flair
    assert (stored / CASE / f"{CASE}-seg.nii.gz").read_bytes() != before


def test_a_stored_cohort_is_exported_as_it_is(stored):
    Path("masks").mkdir()
    shutil.copy(stored / CASE / f"{CASE}-seg.nii.gz", f"masks/{CASE}.nii.gz")
    before = file_bytes(stored), Path("raw-key.csv").read_bytes()
    app.export("masks", converted=stored, dicom="pacs", out="back", workers=1)
    assert Path("back", f"{CASE}.dcm").exists()
    assert (file_bytes(stored), Path("raw-key.csv").read_bytes()) == before


def test_what_may_be_typed_into_a_header_is_not_passed_on(tmp_path):
    tags = {"Manufacturer": MARKER, "SeriesNumber": 482913, "BurnedInAnnotation": "YES"}
    series, _ = read_back(write_series(tmp_path, np.ones((2, 2, 12)), FLIP, **TAGS["t2w"], **tags))
    assert (series.group, series.number) == ("Other 3T", None)
    assert suggest(series) == ("", "text is burnt into its pixels")


def test_of_any_organ_only_the_key_and_the_exported_dicom_name_the_patient(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    scan = clinic.write_patient("A")
    clinic.write_set(Path("pacs/vendor.dcm"), scan, algorithm="AUTOMATIC", maker="Vendor")
    # This case stops, and its cause is on the page.
    clinic.write_patient("B", clinic.NAMES | {f"Leber {MARKER}": "liver"})
    with caplog.at_level("INFO", "segrely"):
        summary = clinic.convert(f"{clinic.TASK}spellings: {{liver: [Leber {MARKER}]}}")
        app.export(next(Path("raw/predictions").iterdir()), converted="raw", out="back", workers=1)
    marked = {name for name in hospital.marked_files(Path()) if not name.startswith("pacs/")}
    exported = {f"back/{clinic.case_of('A')}{ending}" for ending in (".dcm", ".rtstruct.dcm")}
    assert marked == {"raw-key.csv", "task.yaml", *exported}
    assert "could each be liver" in clinic.stopped()
    assert MARKER not in caplog.text + summary
    assert f"PTV {MARKER}" in Path("raw-key.csv").read_text()
    before = file_bytes(Path("raw/labelsTr"))
    shutil.copytree("back", "pacs/back")
    clinic.convert()
    assert [row["role"] for row in clinic.table() if "segrely" in row["reason"]] == ["", ""]
    assert before.items() < file_bytes(Path("raw/labelsTr")).items()


def test_the_picture_shows_the_scalp_and_nothing_far_from_the_brain(tmp_path):
    grid = Grid((60, 60, 60), np.diag([-4.0, -4.0, 4.0, 1.0]), (4, 4, 4))
    away_mm = 4 * np.linalg.norm(np.indices(grid.shape) - 29.5, axis=0)
    brain = Volume((away_mm < 60).astype(np.uint8), grid)
    heads = dict.fromkeys(CHANNELS, Volume(np.ones(grid.shape, np.float32), grid))
    (tmp_path / "a.jpg").write_bytes(review_picture(heads, brain, brain, None))
    tile = np.asarray(Image.open(tmp_path / "a.jpg"))[:320, 640:960, 0]
    # At 72 and at 90 mm from the middle.
    assert (tile[160, 160 + 107] > 150, tile[160, 160 + 133] < 20) == (True, True)


def test_a_killed_run_leaves_private_files_beside_the_key_until_the_next(convert, site):
    (temporary := site / "temporary").mkdir()
    command = "convert pacs --out new --key vault/key.csv --atlas atlas.nii.gz --workers 1"
    program = [Path(sys.executable).with_name("segrely"), *command.split()]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(program, env=environment, stderr=subprocess.DEVNULL) as run:
        while not any(p for _, _, own in os.walk(site / "vault") for p in own if ".dcm" in p):
            assert run.poll() is None
            time.sleep(0.001)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    (left,) = (site / "vault").glob(".*")
    assert (stat.S_IMODE(left.stat().st_mode), list(temporary.iterdir())) == (0o700, [])
    assert hospital.marked_files(left)
    assert hospital.marked_files(site / "new") == []
    assert convert("--key", "vault/key.csv", "--workers", 1, out="new")[0] == 0
    assert [path.name for path in (site / "vault").iterdir()] == ["key.csv"]


def test_an_error_and_an_export_leave_no_scratch_either(convert, export, site):
    shutil.copytree("pacs/study/t1c", ".raw-key.csv.scratch-killed")
    assert export()[0] == 0
    assert list(site.glob(".raw-key*")) == []
    assert convert("--series", "nowhere.csv")[0] == 2
    assert list(site.glob(".raw-key*")) == []


def test_the_scratch_of_a_living_run_is_left_alone(tmp_path):
    with scratch_beside(tmp_path / "key") as first, scratch_beside(tmp_path / "key") as second:
        assert (first.is_dir(), second.is_dir(), first != second) == (True, True, True)
    assert list(tmp_path.iterdir()) == []
