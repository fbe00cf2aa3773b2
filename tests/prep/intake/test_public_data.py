"""Public data sets as they are downloaded, and scans that are not what their names say."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from segrely.core.cases.case_files import default_patient, population_of
from segrely.core.errors import InputError
from segrely.core.image.foreground import foreground_of
from segrely.core.task.brats import BRATS, CHANNELS
from segrely.prep.intake import quality_checks
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.prep.phantoms import make_phantom
from segrely.schemas.cohort.site_files import read_cohort
from tests.helpers import open_cohort, save
from tests.tiny import arrays, write_case

DOCS = (Path(__file__).parents[3] / "docs/cohorts.md").read_text()
SKULL_STRIP = [f"skull_strip/{scan}_skull_strip" for scan in ("t1", "ct1", "t2", "flair")]
# The visits, a case's path, the files' endings, the values of core, oedema and enhancing tumour,
# and files that must be passed over.
DATA_SETS = {
    "MU-Glioma-Post": (
        [
            ("PatientID_0003", "Timepoint_1"),
            ("PatientID_0003", "Timepoint_5"),
            ("PatientID_0004", "Timepoint_2"),
        ],
        "{0}/{1}/{0}_{1}_{{}}",
        [*(f"brain_{c}" for c in CHANNELS), "tumorMask"],
        (1, 2, 3),
        [],
    ),
    "LUMIERE": (
        [("Patient-001", "week-000-1"), ("Patient-001", "week-044"), ("Patient-002", "week-003")],
        "Imaging/{0}/{1}/{{}}",
        [f"DeepBraTumIA-segmentation/atlas/{e}" for e in (*SKULL_STRIP, "segmentation/seg_mask")],
        (2, 3, 1),
        [
            "T1",
            "FLAIR",
            "HD-GLIO-AUTO-segmentation/registered/segmentation",
            "DeepBraTumIA-segmentation/native/skull_strip/t1_skull_strip",
        ],
    ),
    "UCSF-BMSR": (
        [("100101", "A"), ("100101", "B"), ("100102", "A")],
        "{0}{1}/{0}{1}_{{}}",
        ["T1pre", "T1post", "T2Synth", "FLAIR", "BraTS-seg"],
        (1, 2, 3),
        ["seg", "subtraction"],
    ),
    "UCSF-ALPTDG": (
        [("100001", "time1"), ("100001", "time2"), ("100002", "time1")],
        "{0}/{0}_{1}_{{}}",
        ["t1", "t1ce", "t2", "flair", "seg"],
        (1, 2, 3),
        ["t1ce-t1"],
    ),
    "TCGA-GBM": (
        [
            ("TCGA-02-0006", "1996.08.23"),
            ("TCGA-02-0006", "1997.01.02"),
            ("TCGA-02-0009", "1997.06.14"),
        ],
        "{0}/{0}_{1}_{{}}",
        ["t1", "t1Gd", "t2", "flair", "GlistrBoost_ManuallyCorrected"],
        (1, 2, 4),
        ["GlistrBoost"],
    ),
    "BraTS 2015": (
        [
            ("brats_tcia_pat153", "0002"),
            ("brats_tcia_pat153", "0109"),
            ("brats_tcia_pat165", "0001"),
        ],
        "HGG/{0}_{1}/VSD.Brain.XX.O.{{}}.35536/VSD.Brain.XX.O.{{}}.35536",
        ["MR_T1", "MR_T1c", "MR_T2", "MR_Flair", "OT"],
        (3, 2, 4),
        [],
    ),
}


@pytest.mark.parametrize("name", DATA_SETS)
def test_a_data_set_is_read_with_the_site_file_of_the_docs(tmp_path, name):
    visits, template, endings, values, others = DATA_SETS[name]
    for number, visit in enumerate(visits):
        path, mask = template.format(*visit) + ".nii.gz", arrays(number)["seg"]
        write_case(tmp_path, path, number, endings, seg=np.array([0, *values], np.uint8)[mask])
        for other in others:
            save(tmp_path / path.replace("{}", other), np.ones((3, 3, 3), np.uint8))
    row = next(line for line in DOCS.splitlines() if line.startswith(f"| {name}"))
    (tmp_path / "site.yaml").write_text("\n".join(re.findall(r"`(\w+: [^`]+)`", row)))
    cases = open_cohort(tmp_path)
    assert [case.info.patient for case in cases] == [patient for patient, _ in visits]
    for number, case in enumerate(each.load() for each in cases):
        for found, expected in zip(
            (*case.scans, case.reference), arrays(number).values(), strict=True
        ):
            assert np.array_equal(found.stored, expected)


@pytest.mark.parametrize(
    ("template", "endings"),
    [
        (
            "P{0}/P{0}_{{}}_2024013109301{0}_{0}",
            ["t1_mprage", "t1_mprage_KM", "t2_tse", "t2_tirm", "roi"],
        ),
        (
            "P{0}/DICOM_{{}}_2024013109301{0}_{0}a",
            ["Ax_T1", "Ax_T1_Gd_fs", "Ax_T2", "Ax_FLAIR", "roi"],
        ),
        ("P{0}_{{}}", ["t1n", "t1c", "t2w", "darkfluid", "seg"]),
    ],
)
def test_the_suggested_patterns_take_the_unused_files(tmp_path, template, endings):
    for number in range(2):
        write_case(tmp_path, template.format(number) + ".nii", number, endings)
    with pytest.raises(InputError, match=endings[3]) as refusal:
        open_cohort(tmp_path)
    line = re.search(r"patterns: .*", str(refusal.value))[0]
    (tmp_path / "site.yaml").write_text(yaml.dump(yaml.safe_load(line) | {"scheme": "brats2023"}))
    cases = open_cohort(tmp_path)
    assert [case.info.case for case in cases] == ["P0", "P1"]
    for found, channel in zip(cases[1].load().scans, CHANNELS, strict=True):
        assert np.array_equal(found.stored, arrays(1)[channel])


def test_names_tell_patients_and_populations(tmp_path, caplog):
    patients = {
        "P1_followup": "P1",
        "RHUH-0001_2": "RHUH-0001",
        "visit_1": "visit_1",
        "tp_3": "tp_3",
    }
    patients |= {name: name for name in ("Site1_preop_001", "3T_session_0042")}
    assert {name: default_patient(name) for name in patients} == patients
    populations = {"Mets_005": "met", "meningioma7": "men", "helmets_1": None, "specimen-1": None}
    assert {name: population_of(name) for name in populations} == populations
    (folder := tmp_path / "brain_metastases").mkdir()
    assert read_cohort([folder], ["a"], BRATS, "met")[0].population == "met"
    assert "WARNING" not in caplog.text
    with pytest.raises(InputError, match=r"(?s)names another tumour.*`population: met`"):
        read_cohort([folder], ["a"], BRATS)
    with pytest.raises(InputError, match="differ only in a date"):
        read_cohort([folder], ["A_2020-01-02", "A_2021-03-04"], BRATS, "gli")


def test_a_huge_cohort_file_is_refused_but_blank_rows_are_not(tmp_path):
    (tmp_path / "cohort.csv").write_text("case,group\na,x\n" + ",\n" * 150_000)
    assert read_cohort([tmp_path], ["a"], BRATS)[0].group == "x"
    (tmp_path / "cohort.csv").write_text("case\n" + "a\n" * 150_000)
    with pytest.raises(InputError, match="100,000 rows"):
        read_cohort([tmp_path], ["a"], BRATS)


def judge_roles(scans, reference):
    values, labels = quality_checks.sampled_tissue(scans, reference, foreground_of(scans))
    assert quality_checks.misplaced(values, labels) is None
    for one, other in itertools.combinations(range(4), 2):
        order = np.arange(4)
        order[[one, other]] = other, one
        # Without enhancing tumour, nothing tells the two T1 scans apart.
        if (one, other) != (0, 1) or (labels == 3).any():
            cause = quality_checks.misplaced(values[order], labels)[1][0]
            assert set(re.findall(r"(\w+) looks", cause)) == {CHANNELS[one], CHANNELS[other]}
        repeated = values.copy()
        repeated[other] = 2 * values[one] + 5
        assert "repeated" in quality_checks.misplaced(repeated, labels)[1][0]


@pytest.mark.parametrize("number", range(4))
def test_swapped_and_repeated_sequences_are_named(number):
    phantom = make_phantom(3, number, spacing_mm=4.0)
    judge_roles(phantom.scans, phantom.reference.stored)


@pytest.mark.real_cases
def test_real_cases_get_no_warning_until_scans_are_swapped(test_data, caplog):
    for case in open_cohort(test_data / "data/cases", workers=2):
        loaded = case.load()
        judge_roles(loaded.scans, loaded.reference.stored)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda a: {"t1n": a["t2f"], "t2f": a["t1n"]}, "swapped"),
        (lambda a: {"seg": (a["seg"] > 0).astype(np.uint8)}, "binary"),
        (
            lambda a: {"t2w": np.where(a["t2w"], a["t2w"] - a["t2w"][a["t2w"] > 0].mean(), 0)},
            "z-scored",
        ),
    ],
)
def test_a_doubtful_case_is_counted(tmp_path, caplog, change, said):
    write_case(tmp_path, "P0-{}.nii.gz", **change(arrays()))
    write_case(tmp_path, "P1-{}.nii.gz", 1)
    assert examine_cohort(RawCohort(tmp_path, task=BRATS), 1).doubtful_cases == 1
    assert said in caplog.text
