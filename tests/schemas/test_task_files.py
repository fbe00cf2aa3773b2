import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import differences, document_of, task_of
from segrely.schemas.study import PRESETS, load_study, preset_for
from segrely.schemas.tasks import read_task, resolve_task, task_hash, task_of_folders, task_text

HIPPOCAMPUS = {
    "decathlon.json": {
        "modality": {"0": "MRI"},
        "labels": {"0": "background", "2": "Posterior", "1": "Anterior"},
        "training": [],
    },
    "nnunet.json": {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "Anterior": 1, "Posterior": "2", "ignore": 3},
    },
    "short.yaml": "channels: MRI\nlabels: {Anterior: 1, Posterior: 2}",
    "loose.yaml": "\ufeffChannels: {MRI: MR}\r\nLABELS:\r\n\t1: Anterior\r\n\t2: “Posterior”\r\n",
}
KIDNEY = {"channels": ["CT"], "labels": {"kidney": 1, "tumour": 2, "cyst": 3}}


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_each_form_gives_the_same_task(tmp_path):
    first, *others = (read_task(written(tmp_path / n, text)) for n, text in HIPPOCAMPUS.items())
    assert first.region_labels == {"Anterior": (1,), "Posterior": (2,)}
    assert (first.regions, first.foreground) == (("Anterior", "Posterior"), "nonzero")
    assert [task_hash(each) for each in others] == [task_hash(first)] * 3


NAMES = st.text("aAb01 =+,-./é肝'", max_size=8).map(lambda name: f"{name}x")


@given(
    st.dictionaries(
        NAMES.map(lambda n: " ".join(n.split())),
        st.sets(st.integers(1, 255), min_size=1, max_size=3),
        min_size=1,
        max_size=6,
    ),
    NAMES,
)
def test_a_task_survives_a_database_that_sorts_keys(regions, channel):
    given = {
        "channels": [channel],
        "regions": {n: list(v) for n, v in regions.items()},
        "lesions": True,
    }
    task = task_of(given, "test")
    again = task_of(json.loads(json.dumps(yaml.safe_load(task_text(task)), sort_keys=True)), "test")
    assert (again, again.regions) == (task, task.regions)
    assert len({name.lower() for name in task.file_names.values()}) == len(regions)
    assert all(
        name.replace("_", "a").isalnum() and name.isascii() for name in task.file_names.values()
    )


def test_regions_are_made_of_names_or_values_and_painted_as_kits_does():
    regions = {"all": ["kidney", "Tumour", 3], "masses": "2+3", "tumour": 2}
    task = task_of(KIDNEY | {"regions": regions}, "test")
    assert task.region_labels == {"all (region)": (1, 2, 3), "masses": (2, 3), "tumour": (2,)}
    assert (list(task.painted.values()), task.foreground) == ([1, 3, 2], "all")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("labels: {a: 1}", "0 channels"),
        ("channels: [T2]", "no label"),
        ("channels: [T2]\nlabels: {a: 256}", "from 1 to 255"),
        ("channels: [T2]\nlabels: {a: 1.5}", "no label"),
        ("channels: [T2]\nlabels: {no: 1}", "quotes"),
        ("channels: [T2]\nlabels: {1: a, 2: a}", "twice"),
        ("channels: {T2: us}\nlabels: {a: 1}", "none of ct, mr, pet"),
        ("channels: [T2]\nlabels: {a: 1, ignore: 1}", "ignore label is not one value of its own"),
        ("channels: [T2]\nlabels: {a: 1}\nregion: {b: a}", "Did you mean 'regions'"),
        ("channels: [T2]\nlabels: {a: 1}\nregions: {b: c}", "'c' is no label"),
        ("channels: [T2]\nlabels: {a: 1}\npenalty_mm: .nan", "no distance"),
        ("channels: [T2]\nlabels: {a: 1}\nlesions: {size: 3}", "lesions"),
        (f"channels: [T2]\nlabels: { ({f'l{n}': n for n in range(1, 122)}) }", "limit of 120"),
        ("channels: [T2]\nlabels: {a: 1}\nregions: {b: 3}", "3, which is no label"),
        ("channels: [T2]\nlabels: {a: 1, b: 1}", "same value"),
        ("channels: [T2]\nlabels: {a: 0, b: 1}", "from 1 to 255"),
        ("channels: [T2]\nlabels: [a, b]", "a name with its value"),
        ("channels: [T2]\nlabels: {a: 1}\npenalty_mm: yes", "no distance"),
        ("[1, 2]", "describes no task"),
    ],
)
def test_a_faulty_task_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"(?s)task.yaml: .*{cause}"):
        read_task(written(tmp_path / "task.yaml", text))


def test_the_default_task_leaves_no_trace(tmp_path):
    labels = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}
    path = written(
        tmp_path / "dataset.json",
        {"modality": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"])), "labels": labels},
    )
    assert read_task(path) is task_of_folders([tmp_path], None) is BRATS
    assert "task" not in PRESETS["standard"].as_document()


def test_presets_follow_the_kind_and_number_of_channels(tmp_path):
    def kinds(*channels):
        study = preset_for("extended", task_of(KIDNEY | {"channels": list(channels)}, "test"))
        assert study.convention == "plain"
        assert load_study(written(tmp_path / "s.yaml", study.as_document())) == study
        return {condition.kind for condition in study.conditions}

    assert kinds("CT") == {"clean", "noise", "blur", "thick"}
    assert kinds("T2", "ADC") - kinds("T2") == {"misalign", "missing"}
    study = {"task": KIDNEY | {"channels": ["CT", "PET"]}, "conditions": ["missing-pet"]}
    assert load_study(written(tmp_path / "s.yaml", study)).conditions[1].name == "missing-0001"
    with pytest.raises(InputError, match=r"bias-0\.5 makes no sense"):
        load_study(written(tmp_path / "s.yaml", {"task": KIDNEY, "conditions": ["bias-0.5"]}))


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"labels": {"Kidney": 1, "tumour": 2, "cyst": 3}, "channels": ["ct arterial"]}, False),
        ({"labels": {"organ": [1, 2, 3], "masses": [2, 3], "tumour": 2}}, False),
        ({"labels": {"kidney": 2, "tumour": 1, "cyst": 3}}, True),
        ({"labels": {"liver": 1, "tumour": 2, "cyst": 3}}, True),
        ({"labels": {"kidney": 1, "tumour": 2}}, True),
        ({"channels": ["T2"]}, True),
        ({"channels": ["CT", "CT"]}, True),
    ],
)
def test_what_a_model_must_share_with_the_task(change, differs):
    task, other = task_of(KIDNEY, "test"), task_of(KIDNEY | change, "test")
    assert any(differences(task, other)) == differs
    assert document_of(task) != document_of(other)


def test_a_folder_that_numbers_its_labels_otherwise_is_refused(tmp_path):
    written(tmp_path / "dataset.json", HIPPOCAMPUS["decathlon.json"])
    renamed, swapped = (
        task_of({"channels": ["T1"], "labels": labels}, "test")
        for labels in ({"head": 1, "body": 2}, {"posterior": 1, "anterior": 2})
    )
    assert task_of_folders([tmp_path], renamed) == renamed
    with pytest.raises(InputError, match=r"(?s)Anterior=1.*anterior=2"):
        task_of_folders([tmp_path], swapped)


NESTED, NUMBERED = {"a": [1, 2, 3], "b": [2, 3], "c": 2}, {"l1": 1, "l2": 2, "l3": 3}


@pytest.mark.parametrize(
    ("channels", "labels", "file", "counts"),
    [
        ("CT", NESTED, "labelsTr/a.nii", False),
        ("pre art ven late", NESTED, "labelsTr/a.nii", False),
        ("t1 t1ce t2 flair", {"lesion": 1}, "labelsTr/a.nii", False),
        ("t1 t1ce t2 flair", NUMBERED, "labelsTr/a.nii", True),
        ("MRI", {"NCR": 1, "ED": 2, "ET": 3}, "labelsTr/a.nii", True),
        ("zscore zscore zscore zscore", NUMBERED, "a/a-t1c.nii", True),
        ("", {}, "a/a-t1c.nii", True),
    ],
)
def test_what_counts_as_brats(tmp_path, channels, labels, file, counts):
    written(tmp_path / file, "")
    written(
        tmp_path / "dataset.json",
        {"channel_names": dict(enumerate(channels.split())), "labels": labels},
    )
    assert (resolve_task(references=tmp_path) == BRATS) == counts


def test_a_task_file_counts_from_its_labels_folder_and_other_names_are_warned_of(tmp_path, caplog):
    written(tmp_path / "dataset.json", HIPPOCAMPUS["decathlon.json"])
    renamed = task_of({"channels": ["MRI"], "labels": {"body": 1, "head": 2}}, "test")
    assert task_of_folders([tmp_path], renamed) == renamed
    assert "Check that the numbers mean the same" in caplog.text
    written(tmp_path / "task.yaml", HIPPOCAMPUS["short.yaml"] + "\npenalty_mm: 50")
    assert task_of_folders([written(tmp_path / "labelsTr/a.nii", "").parent], None).penalty_mm == 50


def test_each_source_of_the_task_gives_way_to_those_before_it(tmp_path):
    def task(organ):
        return task_of({"channels": "CT", "labels": {organ: 1}}, "test")

    def folder(organ):
        return written(tmp_path / organ / "task.yaml", task_text(task(organ))).parent

    sources = {"read_model": lambda: task("model")}
    assert resolve_task() is BRATS
    assert resolve_task(**sources) == task("model")
    for key, source, expected in (
        ("has_scheme", True, BRATS),
        ("cases", [folder("cases")], task("cases")),
        ("prepared", task("prepared"), task("prepared")),
        ("named", task("named"), task("named")),
        ("option", folder("option"), task("option")),
    ):
        sources[key] = source
        assert resolve_task(**sources) == expected


def test_an_organ_may_name_both_a_label_and_a_region():
    model = task_of({"channels": "CT", "labels": {"liver": [1, 2], "tumour": 2}}, "test")
    given = {"channels": "CT", "labels": {"liver": 1, "tumour": 2}, "regions": {"liver": [1, 2]}}
    assert not any(differences(task_of(given, "test"), model))
    assert model.can_be_painted
    assert not task_of(KIDNEY | {"regions": {"a": [1, 2], "b": [2, 3]}}, "test").can_be_painted
