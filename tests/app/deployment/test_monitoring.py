"""A folder that grows month by month, through `audit`, `apply` and `flag`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import special

from segrely import app
from segrely.app import adapter
from segrely.app.deployment import audit as audit_module
from segrely.app.pipeline.arrivals import note_arrivals, read_places
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.metrics.summaries import audit as summaries
from segrely.schemas.results.run_records import SiteTest
from segrely.schemas.tables import read_table
from tests.app.conversion import clinic
from tests.app.conversion.hospital import marked_files
from tests.helpers import file_bytes
from tests.stored.unpacking import unpack
from tests.test_fuzz import damaged_text, fuzz

CALLS = []


def model(image, spacing):
    """Sure where the image is far from mid-grey."""
    CALLS.append(1)
    return special.expit((image[:1] - 128) / 20)


def add(folder, prefix, count, contrast, *, labelled=False):
    random = np.random.RandomState(sum(prefix.encode()))
    for name in ("images", "labels") if labelled else ("images",):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
    Path("truth").mkdir(exist_ok=True)
    Path(folder, "task.yaml").write_text("{channels: [grey=photo], labels: {spot: 1}}")
    for number in range(count):
        rows, columns = np.indices((40, 40)) - random.uniform(15, 25, (2, 1, 1))
        spot = np.hypot(rows, columns) < random.uniform(6, 11)
        grey = 128 + (2 * spot - 1) * contrast * random.uniform(0.9, 1.1)
        grey = (grey + random.normal(0, 14, spot.shape)).clip(1, 255).astype(np.uint8)
        name = f"{prefix}{number:03}.png"
        Image.fromarray(grey).save(Path(folder, "images", name))
        for place in ("truth", *[Path(folder, "labels")] * labelled):
            Image.fromarray(np.uint8(255 * spot)).save(Path(place, name))


def options():
    return {"models": model, "study": "clean", "workers": 1}


def audit(calibration="cal", **more):
    CALLS.clear()
    app.audit("raw", calibration=calibration, out="audit", **options(), **more)
    return pd.read_csv("audit/history.csv")


def calibrate(labelled, out):
    app.study(labelled, out=f"{out}-results", **options())
    app.calibrate(f"{out}-results", out=out)


def drifted(table):
    rows = pd.read_csv(table).fillna({"note": ""})
    return set(rows.loc[rows["note"].str.contains("drift"), "case"])


@pytest.fixture
def first_month(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add("labelled", "old", 12, 70, labelled=True)
    calibrate("labelled", "cal")
    add("raw", "march", 6, 70)
    Path("raw/cohort.csv").write_text("case,patient\nmarch001,Smith\nmarch004,Smith\n")
    return audit()


@pytest.mark.slow
def test_an_alarm_ends_the_bounds_and_labelling_brings_them_back(first_month):
    assert (list(first_month["order"]), first_month["alarm"].any()) == ([1, 2, 3, 4, 5, 6], False)
    assert list(first_month["role"]) == ["tested"] * 5 + ["repeat"]
    app.predict("raw", out="own", **options())
    table = Path("audit/history.csv").read_bytes()
    stamps = {p: p.stat().st_mtime_ns for p in Path("audit/predictions").rglob("march*.*g*")}
    # These names sort first, so the cohort's first case is now another.
    add("raw", "april", 20, 30)
    history = audit()
    assert 20 <= len(CALLS) < 26
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert Path("audit/history.csv").read_bytes().startswith(table)
    alarmed = list(history.loc[history["alarm"], "case"])
    assert 14 < len(alarmed) < 20

    app.predict("raw", out="own", **options())
    for number, folder in enumerate(("audit/predictions", "own")):
        app.apply(folder, calibration="cal", out=f"applied{number}", workers=1)
        for source in ("cal", "cal-results"):
            app.flag(folder, calibration=source, out=f"{source}{number}.csv", workers=1)
            assert drifted(f"{source}{number}.csv") == set(alarmed)
    assert drifted("audit/cases.csv") == set(alarmed)
    for folder in map(Path, ("audit/calibrated", "applied0", "applied1")):
        assert drifted(folder / "ranges.csv") == set(alarmed)
        ranges = pd.read_csv(folder / "ranges.csv").set_index("case")
        bounds = ranges[["volume_low_px", "volume_high_px", "dice_floor"]]
        assert bounds.loc[alarmed].isna().all(axis=None)
        assert bounds.drop(alarmed).notna().all(axis=None)
        assert (ranges["volume_px"] > 0).all()
        for kind in ("inner", "outer", "regions"):
            kept = {path.stem.removesuffix("-spot") for path in (folder / kind).iterdir()}
            assert kept == set(history["case"]) - set(alarmed)
    bounds = file_bytes(Path("audit/calibrated"))
    assert audit(None).equals(history)
    assert file_bytes(Path("audit/calibrated")) == bounds

    asked = pd.read_csv("audit/to_label.csv").query("purpose == 'calibrate'")["case"]
    assert list(asked) == alarmed[1:]
    assert ", ".join(sorted(asked)) in Path("audit/report.html").read_text()
    add("asked", "none", 0, 0, labelled=True)
    for case in asked:
        shutil.copy(f"raw/images/{case}.png", "asked/images")
        shutil.copy(f"truth/{case}.png", "asked/labels")
    calibrate("asked", "new")
    table = Path("audit/history.csv").read_bytes()
    masks = {kind: file_bytes(Path("audit/calibrated", kind)) for kind in ("inner", "outer")}
    audit("new")
    for kind, files in masks.items():
        moved = file_bytes(Path("audit/earlier/calibrated-1", kind))
        assert list(moved.values()) == list(files.values()) != []
    page = Path("audit/report.html").read_text()
    assert ("guarantees are back" in page, "segrely calibrate" in page) == (True, False)
    assert set(pd.read_csv("audit/to_label.csv")["purpose"]) <= {"review"}
    add("raw", "may", 5, 30)
    again = audit(None)
    assert Path("audit/earlier/history-1.csv").read_bytes() == table
    assert drifted("audit/earlier/calibrated-1/ranges.csv") == set(alarmed)
    assert (again["alarm"].any(), drifted("audit/calibrated/ranges.csv")) == (False, set())
    may = {f"may{n:03}" for n in range(5)}
    assert set(again.loc[again["role"] == "tested", "case"]) == may
    ranges = pd.read_csv("audit/calibrated/ranges.csv")
    assert set(ranges.loc[ranges["dice_floor"] > 0, "case"]) == may | set(asked)
    notes = ranges.set_index("case")["note"].fillna("")
    assert set(notes.index[notes.str.contains("fitted on this patient")]) == set(asked)
    assert set(pd.read_csv("audit/to_label.csv").query("purpose == 'measure'")["case"]) == may
    assert "An optional random sample" in Path("audit/report.html").read_text()
    # The old calibration stays expired, and the bounds that the new one gave do not linger.
    app.apply("audit/predictions", calibration="new", out="applied0", workers=1)
    app.apply("audit/predictions", calibration="cal", out="applied0", workers=1)
    assert drifted("applied0/ranges.csv") == may | set(alarmed)
    assert not [*Path("applied0").glob("[ior]*/may*")]


@pytest.mark.slow
def test_a_folder_keeps_its_calibration_and_the_bounds_of_earlier_ones(first_month):
    ranges = Path("audit/calibrated/ranges.csv")
    first, page = ranges.read_bytes(), Path("audit/report.html").read_text()
    assert "least stable" not in page + Path("audit/viewer.html").read_text()
    Path("cal").rename("moved")
    audit(None)
    assert (ranges.read_bytes(), Path("audit/report.html").read_text()) == (first, page)
    assert not Path("audit/earlier").exists()

    app.calibrate("cal-results", out="looser", alpha=0.2)
    audit("looser")
    audit("moved")
    assert Path("audit/earlier/calibrated-1/ranges.csv").read_bytes() == first
    assert Path("audit/earlier/calibrated-2/ranges.csv").read_bytes() != first

    Path("audit/.calibration.yaml").unlink()
    before = file_bytes(Path("audit"))
    with pytest.raises(InputError, match="Give that --calibration again"):
        audit(None)
    assert file_bytes(Path("audit")) == before


@pytest.mark.slow
def test_no_mishap_resets_the_history(first_month):
    path = Path("audit/history.csv")
    table = path.read_bytes()
    resaved = first_month.assign(alarm="FALSCH", remark="seen").to_csv(sep=";", decimal=",")
    path.write_text(resaved, encoding="utf-8-sig")
    with pytest.raises(InputError, match=r"--site-false-alarms 0\.05"):
        audit(site_false_alarms=0.2)

    add("raw", "april", 8, 30)
    stopped = mock.patch.object(audit_module, "judged", side_effect=KeyboardInterrupt)
    with stopped, pytest.raises(KeyboardInterrupt):
        audit()
    app.apply("audit/predictions", calibration="cal", out="applied", workers=1)
    history = audit()
    assert path.read_bytes().startswith(table)
    assert Path("audit/earlier/history-edited-1.csv").read_text("utf-8-sig") == resaved
    assert drifted("applied/ranges.csv") == set(history.loc[history["alarm"], "case"]) != set()

    Path("raw/images/march003.png").rename("raw/images/renamed.png")
    with pytest.raises(InputError, match="march003"):
        audit()
    Path("audit/cases.csv").unlink()
    shutil.rmtree("audit/predictions")
    renamed = audit()
    assert renamed[:-1].equals(history)
    assert list(renamed.iloc[-1][["case", "role", "alarm", "batch"]]) == [
        "renamed",
        "repeat",
        True,
        3,
    ]

    record = Path("audit/history.json").rename("aside.json")
    with pytest.raises(InputError, match="is not beside it"):
        audit()
    Path("audit/history.json").write_text(record.read_text()[:200])
    with pytest.raises(InputError, match="Restore it from a backup"):
        audit()
    assert len(read_table(path, ["case"])) == len(renamed)
    assert json.loads(Path("audit/verdict.json").read_text())["site_test"]["differs"]


@pytest.mark.slow
def test_a_sign_of_less_stable_masks_stays_in_every_note(first_month):
    sign = SiteTest("stability", 5, 12, 0.025, 0.01, has_power=True)

    def signed(*arguments, **options):
        found = summaries.judged(*arguments, **options)
        return replace(found, period=replace(found.period, less_stable=sign))

    with mock.patch.object(audit_module, "judged", signed):
        audit()
    add("raw", "april", 2, 70)
    audit()
    assert "less stable" in json.loads(Path("audit/verdict.json").read_text())["verdict"]
    app.apply("audit/predictions", calibration="cal", out="applied", workers=1)
    for folder in ("audit/calibrated", "applied"):
        notes = pd.read_csv(f"{folder}/ranges.csv")["note"]
        assert list(notes.str.contains("finds this cohort unlike")) == [True] * 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["history.json", "predictions/maps/.arrivals.json"])
def test_a_damaged_record_is_read_or_refused(first_month, name):
    def read():
        app.apply("audit/predictions", calibration="cal", out="applied", workers=1)

    fuzz(Path("audit", name), damaged_text, read)


@pytest.mark.slow
def test_a_second_month_of_dicom_is_the_second_batch(tmp_path, monkeypatch):
    def organs(image, spacing):
        return special.expit((35 - abs(image[:1] - np.reshape([60, 160, 260], (3, 1, 1, 1)))) / 9)

    monkeypatch.chdir(tmp_path)
    carded = adapter.with_card(organs, orientation="LPS")
    for month, patients in {"may": "AB", "june": "C"}.items():
        for patient in patients:
            clinic.write_patient(patient, None, root=month)
        if month == "june":
            clinic.write_ct(Path("june/A/later"), study=2, RescaleIntercept=-1020)
        clinic.convert(source=month)
        app.audit("raw", models=carded, out="audit", study="clean", workers=1)
    history = pd.read_csv("audit/history.csv")
    rows = sorted(zip(history["batch"], history["role"], strict=True))
    assert rows == [(1, "tested"), (1, "tested"), (2, "repeat"), (2, "tested")]
    assert marked_files(Path("audit")) == []


@pytest.mark.slow
def test_the_cases_of_a_stored_audit_are_the_first_batch(tmp_path, monkeypatch):
    unpack(tmp_path, version=2)
    monkeypatch.chdir(tmp_path)
    stored = set(pd.read_csv("audited/cases.csv")["case"])
    Path("raw/Added-00001").mkdir()
    for path in min(Path("raw-lyon").glob("*/")).glob("*-t*.nii.gz"):
        shutil.copy(path, f"raw/Added-00001/Added-00001-{path.name.rpartition('-')[2]}")
    given = {"calibration": "calibration", "false_alarms": 0.2, "study": "clean", "workers": 1}
    page = app.audit("raw", models="pair", out="audited", device="cpu", **given).read_text()
    batches = pd.read_csv("audited/history.csv").set_index("case")["batch"].to_dict()
    assert batches == dict.fromkeys(stored, 1) | {"Added-00001": 2}
    assert "keeps only five of its patients" in page


@pytest.mark.parametrize(
    ("dates", "days"),
    [
        (["2027-02-01", "20270131", "31.1.2027"], [2, 1, 1]),
        (["2027-02-01", "1/2/2027", "2027-01-01"], [0, 0, 0]),
        (["2027-02-01", "", "2027-01-01"], [0, 0, 0]),
    ],
)
def test_predictions_note_dates_and_patients_but_name_neither(tmp_path, dates, days):
    cases = [f"BraTS-GLI-0000{n}-000" for n in range(3)]
    rows = zip(cases, ("Smith", "Jones", "Smith"), dates, strict=True)
    text = "\n".join(["Case;Patient;Study Date", *map(";".join, rows)])
    (tmp_path / "cohort.csv").write_text(text, encoding="utf-8-sig")
    note_arrivals(out := tmp_path / "out", tmp_path, cases, BRATS, {})
    places = list(read_places(out, cases, BRATS).values())
    assert [place.day for place in places] == days
    assert places[0].patient == places[2].patient != places[1].patient
    (noted,) = (path.read_text() for path in out.rglob("*.json"))
    assert ("Smith" in noted, "2027" in noted) == (False, False)
