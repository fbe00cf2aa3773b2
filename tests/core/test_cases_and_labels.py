import json

import numpy as np
import pytest

from segrely.core.cases.case_files import default_patient
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.core.task.datasets import scheme_of
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import parse_scheme
from segrely.prep.intake.search import find_cases
from tests.helpers import save

OLD = ("_t1", "_t1ce", "_t2", "_flair", "_seg")
NEW = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")


def touch_case(folder, name, endings, extension=".nii.gz"):
    (folder / name).mkdir(parents=True)
    for ending in endings:
        (folder / name / f"{name}{ending}{extension}").touch()


def test_finds_the_editions_at_any_depth_and_passes_over_stray_files(tmp_path):
    touch_case(tmp_path / "HGG", "Brats17_TCIA_101_1", OLD)
    touch_case(tmp_path / "a" / "b", "BraTS20_Training_001", OLD, ".nii")
    touch_case(tmp_path, "BraTS-GLI-00000-000", NEW)
    (tmp_path / "._BraTS-GLI-00001-000-t1c.nii.gz").touch()
    (tmp_path / "survival.csv").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    new, old, plain = find_cases(tmp_path, BRATS, references="needed").complete_cases()
    assert plain.name == "Brats17_TCIA_101_1"
    assert [path.name for path in old.scans] == [f"{old.name}{e}.nii" for e in OLD[:4]]
    assert [path.name for path in new.scans] == [f"{new.name}{e}.nii.gz" for e in NEW[:4]]


def test_lists_every_missing_and_doubled_file(tmp_path):
    touch_case(tmp_path, "A", NEW[1:])
    touch_case(tmp_path, "B", NEW[:4])
    touch_case(tmp_path, "C", (*NEW, "_flair"))
    with pytest.raises(InputError) as error:
        find_cases(tmp_path, BRATS, references="needed").complete_cases()
    for words in ("3 problems", "A-t1n.nii.gz", "B has no reference", "C has a second FLAIR"):
        assert words in str(error.value)


def test_time_points_of_a_subject_are_one_patient():
    assert default_patient("BraTS-GLI-00005-001") == "BraTS-GLI-00005"
    assert default_patient("BraTS-GoAT-00005") == "BraTS-GoAT-00005"


def read(tmp_path, name, values, scheme=None):
    path = save(tmp_path / f"{name}.nii", np.array(values, np.float32).reshape(-1, 1, 1))
    labels, used = read_reference(path, scheme and parse_scheme(scheme))
    return labels.stored.ravel().tolist(), used.name


@pytest.mark.parametrize(
    ("name", "values", "declared", "expected", "scheme"),
    [
        ("BraTS2021_00006_seg", [0, 1, 2, 4], None, [0, 1, 2, 3], "brats2021"),
        ("BraTS-SSA-00002-000-seg", [1, 2.004, 2.996], None, [1, 2, 3], "brats2023"),
        ("BraTS-GLI-00005-100-seg", [1, 2, 3, 4], None, [1, 2, 3, 0], "brats2024"),
        ("BraTS-PED-00001-000-seg", [1, 2, 3, 4], None, [3, 1, 1, 2], "ped2024"),
        ("mine_seg", [1, 2, 3], "msd", [2, 1, 3], "msd"),
        ("mine", [1, 2, 3], "core=2, edema=3,enhancing=1", [3, 1, 2], "core=2,edema=3,enhancing=1"),
    ],
)
def test_labels_become_brats2023(tmp_path, name, values, declared, expected, scheme):
    assert read(tmp_path, name, values, declared) == (expected, scheme)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("BraTS-GLI-00000-000-seg", [1, 2, 4], "stray label 4"),
        ("BraTS2021_00006_seg", [1, 2, 3], "stray label 3"),
        ("BraTS-MET-01094-002-seg", [1, 2, 3, 6], "stray label 6"),
        ("BraTS-PED-00001-000-seg", [1, 2, 3], "mean different regions"),
        ("mine", [1, 2, 3], "mean different regions"),
        ("mine-seg", [1, 1.5], "not whole numbers"),
        ("mine-seg", [1, np.nan], "not whole numbers"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, name, values, cause):
    with pytest.raises(InputError, match=f"{name}.nii: .*{cause}"):
        read(tmp_path, name, values)


@pytest.mark.parametrize("text", ["brats", "core=1,cavity=2", "core=1,oedema=1,enhancing=3"])
def test_an_unusable_scheme_is_refused(text):
    with pytest.raises(InputError, match="not a label scheme"):
        parse_scheme(text)


@pytest.mark.parametrize(
    ("name", "tissue"),
    [
        ("non-contrast-enhancing tumor", 1),
        ("not enhancing", 1),
        ("unenhanced", 1),
        ("surrounding non-enhancing FLAIR hyperintensity", 2),
        ("without enhancement", None),
    ],
)
def test_a_negated_name_is_never_enhancing_tumour(tmp_path, name, tissue):
    path = tmp_path / "dataset.json"
    path.write_text(json.dumps({"labels": {"necrosis": 1, "edema": 2, "enhancing": 3, name: 4}}))
    scheme = scheme_of(path)
    assert (scheme and scheme.meaning[4]) == tissue
