"""Further raters' masks: their names in each layout, and those that are no second opinion."""

import json
import shutil

import numpy as np
import pytest

from segrely.core.cases.case_files import parse_name
from segrely.core.errors import InputError
from segrely.core.task.descriptions import task_of
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort.site_files import read_site
from tests.helpers import open_cohort
from tests.photos import save
from tests.raters import write_rated_photos

CT = task_of({"channels": ["CT"], "labels": {"liver": 1}}, "test")
GREY = task_of({"channels": ["grey=photo"], "labels": {"vessel": 1}}, "test")


def found(root, names, task, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    cases = find_cases(root, task, references="needed", **options).complete_cases()
    return {
        c.name: {n: str(p.relative_to(root)) for n, p in c.further_raters.items()} for c in cases
    }


@pytest.mark.parametrize(
    "stem",
    ["P_seg3", "P-GT3", "P_rater_3", "P_seg_rater3", "P_third-rater", "sub-P_desc-rater3_dseg"],
)
def test_a_third_rater_in_brats(stem):
    name = parse_name(stem, {})
    assert (name.case.removeprefix("sub-"), name.role) == ("P", "seg3")


@pytest.mark.parametrize(
    ("task", "scan", "first", "further"),
    [
        (CT, "imagesTr/P1_0000.nii", "labelsTr/P1.nii", "labelsTr/P1_seg{}.nii"),
        (CT, "P1/image.nii", "P1/seg.nii", "P1/seg{}.nii"),
        (CT, "P1/image.nii", "P1/masks/seg.nii", "P1/masks/seg{}.nii"),
        (CT, "P1/image.nii", "P1/masks/rater1.nii", "P1/masks/rater{}.nii"),
        (GREY, "images/P1.png", "labels/P1.png", "labels{}/P1.png"),
        (GREY, "images/P1.png", "rater_1/P1.png", "rater_{}/P1.png"),
        (GREY, "P1.png", "P1_mask.png", "P1_seg{}.png"),
    ],
)
def test_up_to_nine_raters_in_each_layout(tmp_path, task, scan, first, further):
    masks = {number: further.format(number) for number in (2, 3, 9)}
    assert found(tmp_path, [scan, first, *masks.values()], task) == {"P1": masks}
    with pytest.raises(InputError, match="may have 9 raters"):
        found(tmp_path, [further.format(10)], task)


def test_a_description_that_lists_every_file_leaves_room_for_raters(tmp_path):
    listed = {"P1": {"images": ["ct/a.nii"], "label": "masks/P1.nii"}}
    (tmp_path / "dataset.json").write_text(json.dumps({"dataset": listed}))
    names = ["ct/a.nii", "masks/P1.nii", "masks/P1_seg2.nii"]
    assert found(tmp_path, names, CT) == {"P1": {2: "masks/P1_seg2.nii"}}


def test_one_pattern_adds_a_raters_folder_to_nnunets_layout(tmp_path):
    names = ["imagesTr/P1_0000.nii", "labelsTr/P1.nii", "bob/P1.nii"]
    assert found(tmp_path, names, CT, patterns={"seg2": "bob/*"}) == {"P1": {2: "bob/P1.nii"}}


def test_numbered_cases_are_no_raters(tmp_path):
    names = [f"labels/segmentation-{n}.nii" for n in range(1, 5)]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    cases = find_cases(tmp_path / "labels", CT, references="alone").complete_cases()
    assert [case.name for case in cases] == [f"segmentation-{n}" for n in range(1, 5)]


def test_patterns_name_any_rater_up_to_the_ninth(tmp_path):
    patterns = {"0000": "ct/*", "seg": "ann/*", "seg4": "bob/*"}
    names = ["ct/P1.nii", "ann/P1.nii", "bob/P1.nii", "ct/P2.nii", "ann/P2.nii"]
    assert found(tmp_path, names, CT, patterns=patterns) == {"P1": {4: "bob/P1.nii"}, "P2": {}}
    (tmp_path / "site.yaml").write_text("patterns: {seg10: 'eve/*'}")
    with pytest.raises(InputError, match="seg2 to seg9"):
        read_site(tmp_path, task=CT)


def test_a_copy_is_warned_of_and_blank_masks_stop_the_run(tmp_path, caplog):
    write_rated_photos(tmp_path, [3, 3, 2])
    raw = tmp_path / "raw"
    shutil.copy(raw / "labels2/eye00.png", raw / "labels3/eye00.png")
    assert len(open_cohort(raw, task=GREY)) == 3
    assert "labels3/eye00.png: it is a copy of" in caplog.text
    for name in ("eye01", "eye02"):
        save(raw / f"labels2/{name}.png", np.zeros((48, 56), bool))
    with pytest.raises(InputError, match=r"(?s)shares no voxel.*accept: \[discordant_raters\]"):
        open_cohort(raw, task=GREY)
    (raw / "site.yaml").write_text("accept: [discordant_raters]")
    assert len(open_cohort(raw, task=GREY)) == 3
