from pathlib import Path

import pytest

from segrely.core.errors import InputError
from segrely.prep.convert.structure_names import Spellings
from segrely.schemas.tasks import read_spellings, read_task, task_hash

LABELS = {1: "liver", 2: "kidney_left", 3: "Right kidney", 4: "spinal cord", 5: "urinary_bladder"}
LABELS |= {6: "parotid gland left", 7: "lung_upper_lobe_right", 8: "liver_gtv", 9: "vertebra_L1"}
SPELLINGS = Spellings(LABELS, {1: ["Leber"], 2: ["Rein gauche"]}, Path())


@pytest.mark.parametrize(
    ("label", "names"),
    [
        (1, ["Liver", " LIVER ", "leber"]),
        (
            2,
            [
                "Kidney_L",
                "left kidney",
                "L Kidney",
                "KidneyL",
                "KIDNEYLT",
                "Kidney (L)",
                "Rein_Gauche",
            ],
        ),
        (3, ["Kidney_R", "kidney-right", "RtKidney", "R_Kidney"]),
        (4, ["SpinalCord", "spinalcord", "Cord, spinal"]),
        (5, ["Bladder"]),
        (6, ["Parotid_L", "Glnd_Parotid_L"]),
        (7, ["Lung_RUL"]),
        (8, ["GTV_Liver"]),
        (9, ["Vertebra L1"]),
        (
            None,
            ["Kidney", "Kidneys", "Kidney_LR", "Kidney_L_R", "Parotid_R", "Parotid", "Lung_LUL"],
        ),
        (None, ["Liver-GTV", "Liver - PTV", "SpinalCord_PRV", "SpinalCord_05", "zLiver", "_Liver"]),
        (
            None,
            ["Liver~", "Liver+", "Liver^Opt", "Bladder_Wall", "Liver1", "Vertebra_R1", "", "肝"],
        ),
    ],
)
def test_a_name_matches_whole_or_not_at_all(label, names):
    assert {name: SPELLINGS.label_of(name) for name in names} == dict.fromkeys(names, label)


def test_half_a_union_is_no_reference_but_is_a_prediction():
    spellings = Spellings({1: "lungs"}, {1: ["Lung_L + Lung_R"]}, Path())
    assert spellings.matched({4: "left lung"}, is_strict=True) == {}
    assert spellings.matched({4: "left lung"}, is_strict=False) == {1: (4,)}
    both = {4: "left lung", 5: "Lung_R"}
    assert spellings.matched(both, is_strict=True) == {1: (4, 5)}
    assert spellings.matched(both | {6: "Lungs"}, is_strict=True) == {1: (6,)}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{kidney_left: [Niere_R]}", "of the other side"),
        ("{liver: [Kidney_L]}", "could be kidney_left or liver"),
        ("{spleen: [Milz]}", "none of its labels"),
        ("{liver: [[a, b]]}", "is no name"),
        ("[Leber]", "not listed by label"),
    ],
)
def test_wrong_spellings_are_refused_and_none_changes_the_task(tmp_path, line, said):
    (path := tmp_path / "task.yaml").write_text(
        "channels: [CT]\nlabels: {liver: 1, kidney_left: 2}"
    )
    plain = read_task(path)
    path.write_text(f"{path.read_text()}\nspellings: {line}")
    assert task_hash(read_task(path)) == task_hash(plain)
    with pytest.raises(InputError, match=said):
        Spellings(plain.labels, read_spellings(path, plain), path)
