"""Pseudonyms and choices, from the headers of tiny series."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import pytest

from segrely.app import InputError
from segrely.app.conversion.planning import Sources, plan_cases
from segrely.core.runtime.files import files_under, scratch_beside
from segrely.prep.convert.inventory import Inventory
from segrely.prep.convert.key import Key, patient_of
from segrely.prep.convert.roles import Roles
from segrely.schemas.tables import read_table
from tests import photos
from tests.app.conversion.hospital import (
    CHANNELS,
    FLIP,
    TAGS,
    edit_table,
    save_native,
    write_series,
)

TINY = np.arange(48.0).reshape(2, 2, 12)
CUBE = np.ones((12, 12, 12), np.uint8)


def add_series(folder, channel, number, **tags):
    tags = {"form": "enhanced", "SeriesNumber": number, **TAGS[channel], **tags}
    return write_series(folder, TINY, FLIP, **tags)


def add_study(folder, channels=CHANNELS, **tags):
    for channel in channels:
        add_series(folder, channel, CHANNELS.index(channel) + 1, **tags)


@pytest.fixture
def pacs(tmp_path):
    return tmp_path / "pacs"


@pytest.fixture
def plan(tmp_path, pacs):
    def run(table=None, **folders):
        with scratch_beside(tmp_path / "key.csv") as scratch:
            inventory = Inventory(partial(files_under, pacs), scratch)
            key, sources = Key(tmp_path / "key.csv"), Sources(pacs, **folders)
            plans, _ = plan_cases(sources, inventory, key, tmp_path, table, Roles())
            return {plan.case: plan for plan in plans}

    return run


def numbers(plan):
    return [plan.scans[channel].number for channel in CHANNELS]


def whose(plans):
    scans = {case: plan.scans["t1c"].identity for case, plan in plans.items()}
    return {case: (who.patient_id[-1], who.study_uid[-1]) for case, who in scans.items()}


def test_one_flat_folder_gives_patients_and_their_visits_by_date(pacs, plan):
    add_study(pacs, patient="A", study=1, StudyDate="20210101")
    add_study(pacs, patient="A", study=2, StudyDate="20200101")
    add_study(pacs, patient="B")
    shutil.copytree(pacs, pacs / "again")
    (pacs / "README").write_text("A viewer for these files.")
    plans = plan()
    cases = {visit: case for case, visit in whose(plans).items()}
    assert cases["A", "1"] == cases["A", "2"].replace("visit1", "visit2") != cases["A", "2"]
    assert patient_of(cases["B", "1"]) != patient_of(cases["A", "1"])
    assert [(numbers(each), each.problems) for each in plans.values()] == [([1, 2, 3, 4], [])] * 3


def test_screenshots_among_the_scans_are_no_series(pacs, plan):
    add_study(pacs)
    for name in ("t1.png", "flair.JPG", "seg.tif"):
        photos.save(pacs / "qc" / name, photos.draw_photo(0)[0])
    assert [(numbers(each), each.problems) for each in plan().values()] == [([1, 2, 3, 4], [])]


def test_a_pseudonym_never_passes_to_another_patient(pacs, plan):
    for patient in "AB":
        add_study(pacs / patient, ["t1c"], patient=patient)
    before = whose(plan())
    shutil.rmtree(pacs / "A")
    for patient in "CDB":
        add_study(pacs / patient, ["t1c"], patient=patient, study=2, StudyDate="19000101")
    after = whose(plan())
    assert [before[case] for case in after if case in before] == [("B", "1")]
    assert len({patient_of(case) for case in before | after}) == 4


def test_pseudonyms_and_their_order_tell_nothing_of_the_ids(tmp_path, pacs, plan, monkeypatch):
    monkeypatch.undo()
    for patient in "ABCDEF":
        add_study(pacs, ["t1c"], patient=patient)
    cohorts, orders = set(), set()
    for _ in range(4):
        cases = sorted(whose(plan()).items())
        cohorts.add(cases[0][0][:5])
        orders.add(tuple(who for _, who in cases))
        for name in ("key.csv", "series.csv"):
            (tmp_path / name).unlink()
    assert (len(cohorts) > 1, len(orders) > 1) == (True, True)


def test_people_who_share_an_id_get_a_warning(pacs, plan, caplog):
    add_study(pacs, ["t1c"])
    add_study(pacs, ["t1c"], study=2, PatientBirthDate="19500101")
    plan()
    assert "differ in name or date of birth" in caplog.text


def test_the_second_echo_of_a_series_is_its_t2(pacs, plan):
    add_study(pacs, ["t1n", "t1c", "t2f"])
    add_series(pacs / "long", "t2w", 3, form="classic")
    add_series(pacs / "short", "t2w", 3, form="classic", EchoTime=15)
    (found,) = plan().values()
    assert (found.scans["t2w"].echo_ms, found.problems) == (90, [])


@pytest.mark.parametrize("how", ["emptied", "deleted", "alone", "from Excel"])
def test_a_tie_stops_its_case_until_the_table_settles_it(tmp_path, pacs, plan, how):
    add_study(pacs)
    add_series(pacs, "t1c", 7)
    (problem,) = plan()["P4220-0001_visit1"].problems
    assert "tie for its contrast T1" in problem.cause
    assert ("(number 2)" in problem.cause, "(number 7)" in problem.cause) == (True, True)
    table = shutil.copy(tmp_path / "series.csv", tmp_path / "mine.csv")
    rows = {row["number"]: row["series"] for row in read_table(table, ["series"])}
    if how == "deleted":
        lines = table.read_text().splitlines()
        table.write_text("\n".join(line for line in lines if rows["2"] not in line))
    elif how == "alone":
        table.write_text(f"Series,Role\n{rows['7']},T1ce\n")
    else:
        edit_table(table, lambda row: row["number"] == "2" and {"role": ""})
    if how == "from Excel":
        table.write_text(table.read_text().replace(",", ";"), "utf-8-sig", newline="\r\n")
    assert numbers(plan(table)["P4220-0001_visit1"]) == [1, 7, 3, 4]
    assert numbers(plan()["P4220-0001_visit1"]) == [1, 7, 3, 4]


def test_a_scan_that_is_exported_later_is_found(pacs, plan):
    add_study(pacs, ["t1c", "t2w", "t2f"])
    write_series(pacs, TINY[..., :3], FLIP, SeriesNumber=1, **TAGS["t1n"])
    assert "T1 without contrast (t1n) is missing" in plan()["P4220-0001_visit1"].problems[0].cause
    add_series(pacs, "t1n", 1, form="classic")
    assert plan()["P4220-0001_visit1"].problems == []


def test_the_table_joins_two_studies_of_one_patient_only(tmp_path, pacs, plan):
    add_study(pacs, ["t1n", "t2w", "t2f"])
    add_study(pacs, ["t1c"], study=2)
    plan()
    edit_table(tmp_path / "series.csv", lambda row: {"case": "P4220-0001_visit1"})
    assert {case: numbers(each) for case, each in plan().items()} == {
        "P4220-0001_visit1": [1, 2, 3, 4]
    }
    add_study(pacs, ["t1c"], patient="B")
    plan()
    edit_table(tmp_path / "series.csv", lambda row: {"case": "P4220-0001_visit1"})
    with pytest.raises(InputError, match="no case of that patient"):
        plan()


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"role": "dwi"}, "'dwi' is no role"),
        ({"role": "seg"}, "not of the kind"),
        ({"series": "s" + "0" * 12}, "the export has no series"),
        ({"series": "2"}, "not the code of a series"),
    ],
)
def test_a_faulty_table_is_refused_and_kept(tmp_path, pacs, plan, cells, cause):
    add_study(pacs, ["t1c"])
    plan()
    edit_table(table := tmp_path / "series.csv", lambda row: cells)
    typed = table.read_bytes()
    with pytest.raises(InputError, match=cause):
        plan()
    assert table.read_bytes() == typed


@pytest.mark.parametrize("kept_bytes", [0, 140, 700, 1100])
def test_a_cut_header_stops_its_case_alone(pacs, plan, kept_bytes):
    add_study(pacs / "A", form="classic")
    add_study(pacs / "B", patient="B")
    cut = min((pacs / "A").iterdir())
    cut.write_bytes(cut.read_bytes()[:kept_bytes])
    plans = plan()
    blamed = {who[0]: [p.source for p in plans[c].problems] for c, who in whose(plans).items()}
    assert blamed == {"A": [cut], "B": []}


def test_files_without_a_preamble_are_read(pacs, plan):
    add_study(pacs)
    for path in pacs.iterdir():
        image = pydicom.dcmread(path)
        image.preamble, image.file_meta = None, pydicom.dataset.FileMetaDataset()
        pydicom.dcmwrite(path, image, implicit_vr=True, little_endian=True, force_encoding=True)
    assert numbers(plan()["P4220-0001_visit1"]) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("pattern", "patients"),
    [
        ("{who}/{role}.nii.gz", 2),
        ("{who}_{role}.nii", 2),
        ("Smith/visit{who[1]}/nifti/{role}.nii.gz", 1),
        ("sub-1/ses-{who}/anat/sub-1_ses-{who}_{role}.nii.gz", 1),
        ("{who}/{who}-{role}.nii.gz", 2),
    ],
)
def test_native_nifti_is_grouped_with_its_masks(pacs, plan, pattern, patients):
    for who in ("X1", "X2"):
        for role in ("t1", "t1ce", "t2", "flair", "seg"):
            save_native(pacs / pattern.format(who=who, role=role), CUBE, FLIP)
    plans = plan()
    assert (len(plans), len({patient_of(case) for case in plans})) == (2, patients)
    for each in plans.values():
        paths = [str(series.source) for series in each.used]
        assert paths == [
            paths[-1].replace("seg.", f"{r}.") for r in ("t1", "t1ce", "t2", "flair", "seg")
        ]


def test_a_sidecar_outranks_a_name(pacs, plan):
    for number, channel in enumerate(CHANNELS):
        save_native(pacs / f"scan_{number}_t2.nii", CUBE, FLIP)
        said = {k: v / 1000 if k.endswith("Time") else v for k, v in TAGS[channel].items()}
        (pacs / f"scan_{number}_t2.json").write_text(json.dumps(said))
    (found,) = plan().values()
    assert [found.scans[c].source.name[5] for c in CHANNELS] == list("0123")


def test_a_mask_goes_to_the_case_that_it_names_and_to_no_other(tmp_path, pacs, plan, caplog):
    for patient in ("AB1", "AB12"):
        add_study(pacs / f"folder {patient}", PatientID=patient, patient=patient)
    save_native(tmp_path / "masks" / "AB12.nii.gz", CUBE, FLIP)
    save_native(tmp_path / "masks" / "AB123.nii.gz", CUBE, FLIP)
    save_native(pacs / "AB9-seg.nii.gz", CUBE, FLIP)
    plans = plan(brain_masks=tmp_path / "masks").values()
    found = {
        p.scans["t1c"].identity.patient_id: {r: m.series.source.name for r, m in p.masks.items()}
        for p in plans
    }
    assert found == {"AB1": {}, "AB12": {"brain": "AB12.nii.gz"}}
    assert caplog.text.count("fits no single case") == 2


def test_other_nifti_scans_at_the_same_path_are_refused_and_a_mended_one_is_not(pacs, plan):
    def save(roles, value):
        for role in roles:
            save_native(pacs / f"{role}.nii.gz", CUBE * (value + len(role)), FLIP)

    save(("t1", "t1ce", "t2", "flair"), 1)
    first = plan()
    save(["t2"], 20)
    assert plan().keys() == first.keys()
    save(("t1", "t1ce", "t2", "flair"), 40)
    with pytest.raises(InputError, match="would replace"):
        plan()


def test_numbered_folders_are_patients_and_not_years(pacs, plan):
    for who in ("2001", "2002", "20458812"):
        save_native(pacs / "gbm" / who / "t1ce.nii.gz", CUBE, FLIP)
    assert len(set(map(patient_of, plan()))) == 3


def test_one_person_under_two_issuers_is_one_patient(pacs, plan):
    add_study(pacs, ["t1c"])
    add_study(pacs, ["t1c"], study=2, IssuerOfPatientID="RIS")
    assert sorted(plan()) == ["P4220-0001_visit1", "P4220-0001_visit2"]
    add_study(pacs, ["t1c"], study=3, IssuerOfPatientID="PACS")
    add_study(pacs, ["t1c"], study=4, IssuerOfPatientID="Other", PatientName="Other")
    assert sorted(plan())[2:] == ["P4220-0001_visit3", "P4220-0002_visit1"]


def test_two_people_with_one_id_are_two_patients_and_never_one_case(pacs, plan):
    other = {"PatientName": "Other", "PatientBirthDate": "19500101"}
    add_study(pacs, ["t1c"])
    add_study(pacs, ["t1c"], study=2, **other)
    assert sorted(plan()) == ["P4220-0001_visit1", "P4220-0002_visit1"]
    add_study(pacs, ["t1c"], study=3, **other)
    add_study(pacs, ["t1n", "t2w", "t2f"], **other)
    plans = plan()
    assert sorted(plans)[2:] == ["P4220-0002_visit2"]
    assert "differ in both" in plans["P4220-0001_visit1"].problems[0].cause


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_an_archive_of_scans_stops_the_run_until_it_is_unpacked(tmp_path, pacs, plan, form):
    add_study(pacs / "A")
    add_study(tmp_path / "B", patient="B")
    (tmp_path / "viewer").mkdir()
    (tmp_path / "viewer" / "viewer.exe").write_text("no scan")
    shutil.make_archive(pacs / "viewer", form, tmp_path / "viewer")
    archive = shutil.make_archive(pacs / "more", form, tmp_path / "B")
    with pytest.raises(InputError, match=r"more\..*archives are not read"):
        plan()
    assert len(plan(skip_unread=True)) == 1
    shutil.copytree(tmp_path / "B", pacs / "unpacked")
    assert (len(plan()), Path(archive).exists()) == (2, True)


def test_a_patient_of_whom_nothing_can_be_read_stops_the_run(pacs, plan):
    add_study(pacs / "A" / "scans")
    for folder in ("A", "B"):
        (pacs / folder / "lost").mkdir(parents=True)
        (pacs / folder / "lost" / "IM1").touch()
    with pytest.raises(InputError, match=r"(?s)^\S+B/lost/IM1.*--skip-unread"):
        plan()
    assert len(plan(skip_unread=True)) == 1


@pytest.mark.parametrize("name", ["t2_ci3d_tra", "Ax 3D FIESTA", "ASSET Cal", "gre_field_mapping"])
def test_short_timings_alone_make_no_t1(pacs, plan, name):
    add_study(pacs)
    add_series(pacs, "t1n", 9, SeriesDescription=name)
    assert [numbers(each) for each in plan().values()] == [[1, 2, 3, 4]]
