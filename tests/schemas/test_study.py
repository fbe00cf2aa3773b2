from dataclasses import replace

import pytest
import yaml

from segrely.core.errors import InputError
from segrely.schemas.study import PRESETS, load_study


def from_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.yaml").write_text(text, encoding)
    return load_study(tmp_path / "study.yaml")


def test_presets_hold_the_protocols_conditions():
    def names(preset):
        return " ".join(condition.name for condition in load_study(preset).conditions)

    assert names("standard") == (
        "clean noise-0.05 noise-0.1 noise-0.2 bias-0.3 bias-0.5 bias-0.8 "
        "blur-0.5 blur-0.75 blur-1.0 gamma-0.8 gamma-1.25"
    )
    assert names("quick") == "clean bias-0.8 blur-1.0"
    assert names("clean") == "clean"


def test_no_preset_sends_a_figure_of_under_ten_patients():
    assert {load_study(name).min_cases for name in PRESETS} == {10}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spelling_and_order_do_not_change_a_study(tmp_path, encoding):
    assert from_text(tmp_path, "conditions: [Blur-1, bias-0.80]\r\n", encoding) == PRESETS["quick"]


def test_resolved_values_are_a_study_file(tmp_path):
    study = replace(PRESETS["quick"], seed=3, predictors=("single",), min_cases=9)
    assert from_text(tmp_path, yaml.safe_dump(study.as_document())) == study


@pytest.mark.parametrize(
    ("change", "same_preparation", "same_analysis"),
    [
        ({"seed": 1}, False, True),
        ({"conditions": PRESETS["quick"].conditions}, False, True),
        ({"corruptions_version": 1}, False, True),
        ({"predictors": ("single",)}, True, False),
        ({"min_cases": 20}, True, True),
    ],
)
def test_each_hash_follows_its_own_values(change, same_preparation, same_analysis):
    before, after = PRESETS["standard"], replace(PRESETS["standard"], **change)
    assert (before.preparation_hash == after.preparation_hash) is same_preparation
    assert (before.analysis_hash == after.analysis_hash) is same_analysis


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sead: 1", "Did you mean 'seed'"),
        ("seed: 1\nseed: 2", "given twice"),
        ("seed: [", "not valid YAML"),
        ("seed: -1", "at seed"),
        ("seed: .inf", "at seed: inf is"),
        ("seed:", "has no value"),
        ("seed: 2020-01-01", "at seed: .*2020-01-01.* is not of type"),
        ("groups: [2020-01-01]", "at groups.0: .*2020-01-01"),
        ("true: 1", "True.*Use only the keys"),
        ("groups: a", "list in brackets"),
        ("predictors: [tta-1]", "from 2 to 64"),
        ("voxels: 0", '"all" was expected, or 0 is less'),
        ("preset: mirorring", "not one of .*'extended'.*Did you mean 'mirroring'"),
        ("conditions: [bias-1.2]", "not a condition"),
        ("conditions: [fog-1]", "not a condition"),
        ("format_version: 4", "Upgrade"),
    ],
)
def test_a_faulty_study_file_is_explained(tmp_path, text, words):
    with pytest.raises(InputError, match=f"(?s)study.yaml: .*{words}"):
        from_text(tmp_path, text)


def test_a_quoted_number_is_read_and_an_empty_file_gets_a_warning(tmp_path, caplog):
    path = tmp_path / "study.yaml"
    path.write_text('failed_below: "0.65"')
    assert load_study(path).failed_below == 0.65
    assert "it is empty" not in caplog.text
    path.write_text("# nothing yet")
    assert load_study(path) == load_study("standard")
    assert "it is empty" in caplog.text


@pytest.mark.parametrize("text", ["failed_below: .nan", "budgets: [.nan]"])
def test_a_study_with_a_nan_is_refused_by_name(tmp_path, text):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=f"study.yaml: at {text[:7]}"):
        load_study(tmp_path / "study.yaml")


@pytest.mark.parametrize(
    ("text", "version"),
    [
        *((f"preset: {name}", 2) for name in ("standard", "quick", "extended")),
        ("preset: paper", 1),
        ("preset: paper\nconditions: [motion-2]", 1),
        ("preset: paper\ncorruptions_version: 2", 2),
        ("corruptions_version: 1", 1),
        ("preset: clean\nconditions: [spike-0.5]", 2),
        # Both versions make the same samples of these.
        ("preset: clean", 1),
        ("conditions: [noise-0.1, blur-1.0]\ncorruptions_version: 2", 1),
    ],
)
def test_which_version_of_the_corruptions_a_study_has(tmp_path, text, version):
    study = from_text(tmp_path, text)
    assert study.as_document()["corruptions_version"] == version
    assert from_text(tmp_path, yaml.safe_dump(study.as_document())) == study


@pytest.mark.parametrize(
    ("text", "stored", "version"),
    [
        ("seed: 0", 1, 1),
        ("voxels: 100", 1, 1),
        ("seed: 1", 1, 2),
        ("preset: quick", 1, 2),
        ("corruptions_version: 2", 1, 2),
        ("preset: paper", 2, 1),
    ],
)
def test_only_a_default_gives_way_to_stored_work_of_the_same_study(tmp_path, text, stored, version):
    earlier = PRESETS["standard"].in_version(stored)
    assert from_text(tmp_path, text).continuing(earlier).corruptions_version == version


def test_no_file_can_say_whether_its_version_is_fixed(tmp_path):
    with pytest.raises(InputError, match="is_version_fixed"):
        from_text(tmp_path, "is_version_fixed: true")
