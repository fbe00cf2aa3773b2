"""Cases that a `dataset.json` lists, and layouts whose names mislead."""

import json

import numpy as np
import pytest
import SimpleITK

from segrely import app
from segrely.core.errors import InputError
from segrely.core.task.descriptions import task_of
from segrely.prep.intake.search import find_cases
from segrely.schemas.tasks import read_task
from tests.helpers import open_cohort, save

T2 = task_of({"channels": ["T2"], "labels": {"organ": 1}}, "test")


def scan(number):
    return np.random.default_rng(number).uniform(1, 9, (6, 5, 4)).astype(np.float32) + 100 * number


def mask(number):
    return (np.arange(120).reshape(6, 5, 4) < number).astype(np.uint8)


def describe(root, channels, **keys):
    root.mkdir(exist_ok=True)
    dataset = {"channel_names": channels, "labels": {"00": "background", "01": "organ"}, **keys}
    (root / "dataset.json").write_text(json.dumps(dataset))


def contents(root, task=None, **options):
    """By case, the numbers that its scans and its mask were made from."""
    cases = open_cohort(root, task=task or read_task(root), **options)
    return {
        case.info.case: [
            *(int(s.values().min() // 100) for s in own.scans),
            own.reference.stored.sum(),
        ]
        for case, own in ((case, case.load()) for case in cases)
    }


def test_nnunets_dataset_key_gives_the_names_the_order_and_all_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "other"))
    for number, name in enumerate(
        ["other/b", "other/a", "raw/imagesTr/x_0000", "raw/imagesTr/x_0001"], 1
    ):
        save(tmp_path / f"{name}.nii.gz", scan(number))
    save(tmp_path / "raw/drawn.nii.gz", mask(7))
    files = {"images": ["$ELSEWHERE/b.nii.gz", "../other/a.nii.gz"], "label": "drawn.nii.gz"}
    describe(tmp_path / "raw", {"0": "T2", "1": "ADC"}, dataset={"first": files})
    assert contents(tmp_path / "raw") == {"first": [1, 2, 7]}
    describe(
        tmp_path / "raw", {"0": "T2", "1": "ADC"}, dataset={"first": {"label": "drawn.nii.gz"}}
    )
    with pytest.raises(InputError, match="`dataset` does not give 'first' its `images`"):
        contents(tmp_path / "raw")


def test_the_decathlons_lists_pair_files_whatever_their_names(tmp_path):
    for number, name in enumerate("abc", 1):
        save(tmp_path / f"imagesTr/{name}.nii.gz", scan(number))
        save(tmp_path / f"labelsTr/{name}.nii.gz", mask(number))
    pairs = [
        {"image": f"./imagesTr/{i}.nii.gz", "label": f"labelsTr/{m}.nii.gz"}
        for i, m in ("ab", "ba", "zz")
    ]
    describe(tmp_path, {"0": "T2"}, training=pairs[:1], validation=pairs[1:], test=["q.nii.gz"])
    assert contents(tmp_path) == {"a": [1, 2], "b": [2, 1], "c": [3, 3]}


@pytest.mark.parametrize("first", [0, 1])
def test_channels_numbered_from_one(tmp_path, first):
    for number in (0, 1):
        save(tmp_path / f"imagesTr/a_000{first + number}.nii.gz", scan(number + 1))
    save(tmp_path / "labelsTr/a.nii.gz", mask(5))
    describe(tmp_path, {"1": "T2", "2": "ADC"})
    assert contents(tmp_path) == {"a": [1, 2, 5]}


def test_of_two_formats_the_declared_one_counts(tmp_path):
    save(tmp_path / "imagesTr/a_0000.nii.gz", scan(1))
    save(tmp_path / "labelsTr/a.nii.gz", mask(1))
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(mask(2).T), tmp_path / "labelsTr/a.mha")
    describe(tmp_path, {"0": "T2"}, file_ending=".mha")
    assert contents(tmp_path) == {"a": [1, 2]}


@pytest.mark.parametrize(
    ("scans", "masks", "labels", "further"),
    [
        ("images/p#_t2", "masks/p#_t2", None, None),
        ("scans of 2020/p#", "drawn/p#", "drawn", None),
        ("p#_t2", "p#_seg", None, "p#_adc"),
    ],
)
def test_names_that_mislead(tmp_path, scans, masks, labels, further):
    for number in (1, 2):
        for name, array in ((scans, scan(number)), (masks, mask(number)), (further, scan(9))):
            if name:
                save(tmp_path / f"{name.replace('#', str(number))}.nii.gz", array)
    found = contents(tmp_path, T2, labels=labels and tmp_path / labels)
    assert list(found.values()) == [[1, 1], [2, 2]]


@pytest.mark.parametrize("name", ["segmentation-#", "#_t2"])
def test_score_takes_masks_of_any_name_for_their_cases(tmp_path, name):
    for number, folder in ((n, f) for n in range(4) for f in ("raw/masks", "pred")):
        save(tmp_path / folder / f"{name.replace('#', str(number))}.nii.gz", mask(number + 1))
    describe(tmp_path / "raw", {"0": "MRI"})
    rows = app.score(tmp_path / "raw", tmp_path / "pred", workers=1)["cases"]
    assert [row["dice"] for row in rows] == [1] * 4


def test_a_format_that_is_not_read_is_named(tmp_path):
    (tmp_path / "Case01.mhd").touch()
    with pytest.raises(InputError, match=r"\.mhd files are not read"):
        find_cases(tmp_path, T2, references="needed").complete_cases()


def patients_of(root, cases):
    for number, case in enumerate(cases, 1):
        save(root / case / "T2.nii.gz", scan(number))
        save(root / case / "seg.nii.gz", mask(number))
    return len({case.info.patient for case in open_cohort(root, task=T2)})


@pytest.mark.parametrize(
    ("cases", "patients"),
    [
        (["sub-a1_split-x", "sub-a1_split-y", "sub-b2_dir-ax"], 2),
        (["2_preRT", "2_midRT", "10_preRT"], 2),
        (["FLARE22_Tr_1", "FLARE22_Tr_2", "FLARE22_Tr_3"], 3),
        (["site1_1", "site1_2", "site2_1"], 3),
        (["Tooth2F_1", "Tooth2F_2", "Tooth2P_1"], 3),
        (["TCGA-02-0006", "TCGA-02-0009", "TCGA-06-0119"], 3),
        (["101-001", "101-002", "102-001"], 3),
        (["20200103_a", "20200103_b", "20200104_c"], 3),
        (["2019/pat1", "2019/pat2", "2020/pat3"], 3),
        (["fold1/a", "fold1/b", "fold2/c"], 3),
        ([f"H{n % 2}0_{n}" for n in range(14)], 14),
    ],
    ids=lambda value: str(value)[:30],
)
def test_names_that_tell_their_patients(tmp_path, cases, patients):
    assert patients_of(tmp_path, cases) == patients


@pytest.mark.parametrize(
    "cases",
    [
        ["11054_1001074", "11054_1001075", "10000_1000000"],
        ["OAS1_0001_MR1", "OAS1_0001_MR2", "OAS1_0002_MR1"],
        ["1_sag", "1_ax", "107_sag"],
        ["PETCT_0011f/03-23 whole body", "PETCT_0011f/05-02 whole body", "PETCT_01140/08-13 neck"],
    ],
    ids=lambda cases: cases[0],
)
def test_a_repeated_id_stops_until_the_site_says_what_it_is(tmp_path, cases):
    with pytest.raises(InputError, match="several cases share each of the IDs"):
        patients_of(tmp_path, cases)
    rows = [
        f"{case.rpartition('/')[2]},{patient}" for case, patient in zip(cases, "AAB", strict=True)
    ]
    (tmp_path / "cohort.csv").write_text("\n".join(["case,patient", *rows]))
    assert patients_of(tmp_path, cases) == 2
    (tmp_path / "cohort.csv").unlink()
    (tmp_path / "site.yaml").write_text("accept: [repeated_ids]")
    assert patients_of(tmp_path, cases) == 3
