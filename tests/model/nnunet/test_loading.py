import json
import shutil
from pathlib import Path

import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.core.task.schemes import MSD
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.heads import read_heads
from segrely.model.nnunet.members import channel_order, load_members
from segrely.model.nnunet.network import build_network, planned_preprocessing, resolve_configuration
from tests.model.stock import REGIONS, our_prediction, random_model


def change_checkpoint(model, change):
    path = model / "fold_0" / "checkpoint_final.pth"
    checkpoint = torch.load(path, weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, path)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    model = random_model(tmp_path / "model")
    change_checkpoint(model, lambda checkpoint: checkpoint.update(extra=Trap()))
    with pytest.raises(InputError, match="runs no code"):
        load_members([model], task=BRATS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["dynamic_network_architectures.architectures.unet.PlainConvUNet", "torch.nn.LeakyReLU"]
)
def test_plans_cannot_name_other_classes(tmp_path, name):
    plans = random_model(tmp_path) / "plans.json"
    plans.write_text(plans.read_text().replace(name, "builtins.print"))
    with pytest.raises(InputError, match=r"custom class builtins\.print"):
        load_members([tmp_path], task=BRATS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"patch_size": [32, 32]}, "plans.json"),
        ({"previous_stage": "3d_lowres"}, "cascade"),
        ({"preprocessor_name": "Mine"}, "preprocessor_name Mine"),
        ({"normalization_schemes": ["Mine"] * 4}, "normalisation"),
        ({"channels": "T1c"}, "(?s)dataset.json: .*number of channels.*T1c.*FLAIR"),
        ({"channels": "t1 t1 t2 flair"}, "not the four BraTS scans"),
        (
            {"dataset": REGIONS | {"regions_class_order": [1, 2, 3]}},
            r"(?s)contradicts.*\[2, 1, 3\]",
        ),
        (
            {"dataset": {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}},
            "(?s)'a'.*--pred-scheme",
        ),
        ({"dataset": {"labels": {"ED": 1}}}, "not a usable nnU-Net v2 dataset.json"),
    ],
)
def test_what_cannot_be_run_is_explained(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        load_members([random_model(tmp_path, **options)], task=BRATS)


def test_a_declared_scheme_names_unnamed_labels(tmp_path):
    model = random_model(tmp_path, {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}})
    assert load_members([model], scheme=MSD, task=BRATS)[0].head_order == (0, 2, 1, 3)


def test_a_declared_scheme_overrides_label_names_only_if_they_are_said_to_be_wrong(tmp_path):
    with pytest.raises(InputError, match="contradict --pred-scheme"):
        load_members([random_model(tmp_path)], scheme=MSD, task=BRATS)
    (member,) = load_members([tmp_path], scheme=MSD, allow=["wrong-label-names"], task=BRATS)
    assert member.head_order == (0, 2, 1, 3)


def test_members_behind_links_are_found(tmp_path):
    real = random_model(tmp_path / "all" / "b")
    (tmp_path / "all" / "a").symlink_to(random_model(tmp_path / "elsewhere" / "deep").parent)
    folds = [path.parent for path in find_checkpoints([tmp_path / "all"])]
    assert folds == [tmp_path / "all/a/deep/fold_0", real / "fold_0"]


def test_members_with_different_heads_are_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be averaged"):
        load_members(
            [random_model(tmp_path / "a"), random_model(tmp_path / "b", REGIONS)], task=BRATS
        )


def test_weights_must_fit_and_give_finite_output(cohort, tmp_path):
    model = random_model(tmp_path)
    change_checkpoint(model, lambda c: [w.fill_(torch.nan) for w in c["network_weights"].values()])
    with pytest.raises(InputError, match="output for Phantom-00000 is NaN"):
        our_prediction([model], cohort / "Phantom-00000")
    change_checkpoint(model, lambda checkpoint: checkpoint["network_weights"].popitem())
    with pytest.raises(InputError, match="do not fit"):
        load_members([model], task=BRATS)
    (model / "fold_0" / "checkpoint_final.pth").write_bytes(b"half a download")
    with pytest.raises(InputError, match="damaged"):
        load_members([model], task=BRATS)


def test_an_unknown_trainer_loads_only_if_it_is_allowed(tmp_path):
    change_checkpoint(random_model(tmp_path), lambda c: c.update(trainer_name="MyTrainer"))
    with pytest.raises(InputError, match="MyTrainer"):
        load_members([tmp_path], task=BRATS)
    assert len(load_members([tmp_path], allow=["custom-trainer"], task=BRATS)) == 1


def test_members_come_in_the_order_given_and_folds_by_number(tmp_path):
    first, second = random_model(tmp_path / "z" / "deep"), random_model(tmp_path / "a")
    for fold in ("fold_10", "fold_2"):
        shutil.copytree(first / "fold_0", first / fold)
    folds = [path.parent for path in find_checkpoints([tmp_path / "z", second / "fold_0"])]
    assert folds == [first / "fold_0", first / "fold_2", first / "fold_10", second / "fold_0"]
    (second / "fold_1").mkdir()
    with pytest.raises(InputError, match="fold_1: it has no checkpoint_final"):
        find_checkpoints([second])


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("generated_resenc_l", (0, 1, 3, 2)),
        ("gli2023", (1, 0, 3, 2)),
        ("gli2024_posttreatment", (1, 0, 3, 2)),
        ("goat2024", (1, 0, 3, 2)),
        ("goat2026_regions", (0, 1, 3, 2)),
        ("goat2026_resenc_m", (0, 1, 2, 3)),
    ],
)
@pytest.mark.real_cases
def test_real_plans_old_and_new_give_a_network(test_data, name, order):
    folder = test_data / "data" / "plans" / name
    plans, dataset = (json.loads((folder / f).read_text()) for f in ("plans.json", "dataset.json"))
    configuration = resolve_configuration(plans, "3d_fullres", folder)
    channels = channel_order(dataset["channel_names"], folder)
    assert planned_preprocessing(plans, configuration, channels, BRATS).channel_order == order
    heads, _ = read_heads(dataset, None, folder)
    stock = LabelManager(dataset["labels"], dataset.get("regions_class_order"))
    assert (heads.are_regions, len(heads.labels)) == (
        stock.has_regions,
        stock.num_segmentation_heads,
    )
    with torch.device("meta"):
        network = build_network(configuration["architecture"], 4, len(heads.labels), folder)
        logits = network(torch.empty(1, 4, *configuration["patch_size"]))
    assert list(logits.shape) == [1, len(heads.labels), *configuration["patch_size"]]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("men_rt2024", "the number of channels"),
        ("gli2023_order_mismatch", "contradicts its regions"),
    ],
)
@pytest.mark.real_cases
def test_real_plans_that_cannot_run_are_explained(test_data, tmp_path, name, cause):
    model = random_model(tmp_path)
    shutil.copyfile(test_data / "data/plans" / name / "dataset.json", model / "dataset.json")
    with pytest.raises(InputError, match=rf"dataset\.json: .*{cause}"):
        load_members([model], task=BRATS)


def test_an_exported_zip_gives_what_its_folder_does(cohort, tmp_path):
    model = random_model(tmp_path / "export" / "Dataset001_A" / "trainer__plans__3d_fullres")
    random_model(model.with_name("trainer__plans__2d"), patch_size=[32, 32])
    exported = Path(shutil.make_archive(tmp_path / "my model", "zip", tmp_path / "export"))
    ours, theirs = (
        our_prediction([given], cohort / "Phantom-00000").predictions["single"]
        for given in (exported, model)
    )
    assert (ours.probabilities["TC"] == theirs.probabilities["TC"]).all()
    exported.write_bytes(exported.read_bytes()[:-100])
    for path, cause in ((exported, "cannot be unpacked"), (next(model.rglob("*.pth")), "holds no")):
        with pytest.raises(InputError, match=f"{path.name}: it {cause}"):
            our_prediction([path], cohort / "Phantom-00000")


def test_loading_draws_no_weights_and_sets_them_all(tmp_path):
    model, before = random_model(tmp_path), torch.get_rng_state()
    (member,) = load_members([model], task=BRATS)
    assert torch.equal(torch.get_rng_state(), before)
    saved = torch.load(member.checkpoint, weights_only=False)["network_weights"]
    torch.testing.assert_close(member.network.state_dict(), saved, rtol=0, atol=0)


def test_members_that_differ_only_in_their_last_weights_are_an_ensemble(tmp_path):
    models = [random_model(tmp_path / "a"), shutil.copytree(tmp_path / "a", tmp_path / "b")]
    change_checkpoint(models[1], lambda saved: [*saved["network_weights"].values()][-1].add_(1))
    assert len(load_members(models, task=BRATS)) == 2
    with pytest.raises(InputError, match=r"same weights as the member \S+/a/"):
        load_members([*models, models[0]], task=BRATS)
