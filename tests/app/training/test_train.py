import hashlib
import json
import logging
import os
import shutil
import zipfile
from functools import cache

import nibabel as nib
import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from segrely import app
from segrely.app.benchmark.weights import weight_files
from segrely.core.cases.scans import checksum_of, read_scans
from segrely.core.errors import InputError
from segrely.core.runtime.outputs import locked
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.folders import find_checkpoints, find_splits, unpacked
from segrely.model.nnunet.members import load_members
from segrely.model.training import trainer
from segrely.model.training.planning import planned
from segrely.model.training.trainer import seeded_batches
from segrely.model.training.workspace import Workspace, training_settings
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort.training import CARD_FILE, CaseIdentity, ModelCard
from segrely.schemas.documents import read_record
from tests.helpers import DEMO_ENSEMBLE, file_bytes, load, reorient, rewrite
from tests.training import OPTIONS, trained_once, unfinished_copy, weights_in

pytestmark = pytest.mark.slow


@pytest.fixture
def trained(cohort):
    return trained_once(cohort)


def members_of(*models):
    return [(split.fold, split.seed) for _, split in find_splits(models)]


def test_the_card_names_the_seeds_and_each_ensemble_is_a_folder(trained):
    assert members_of(trained) == members_of(trained / "seeds") == [(0, 1), (0, 2)]
    assert members_of(trained / "folds") == [(0, 1), (1, 1)]
    card = read_record(trained / CARD_FILE, ModelCard)
    for member in (*card.ensembles["folds"], *card.ensembles["seeds"]):
        content = (trained / member.checkpoint).read_bytes()
        assert member.sha256 == hashlib.sha256(content).hexdigest()
        assert member.training_cases + member.held_out_cases == 5
        assert member.versions["torch"] == torch.__version__
    assert len(list((trained / "local/runs").iterdir())) == 3


def test_another_seed_gives_other_weights(trained):
    first, second = (
        next(member.network.parameters()) for member in load_members([trained], task=BRATS)
    )
    assert (first - second).abs().max() > 0.1


def test_a_stopped_training_resumes_to_the_same_bytes(
    trained, cohort, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "segrely")
    out = unfinished_copy(trained, tmp_path / "out", "fold0_seed2")
    steps, step = [], trainer.SeededTrainer.train_step

    def stopping_once(self, batch):
        steps.append(self.current_epoch)
        outcome = step(self, batch)
        if steps == [0, 1]:
            raise KeyboardInterrupt
        return outcome

    monkeypatch.setattr(trainer.SeededTrainer, "train_step", stopping_once)
    environment, state = dict(os.environ), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        app.train(cohort, out=out, **OPTIONS)
    for model in (out, tmp_path):
        with pytest.raises(InputError, match="has not finished"):
            find_checkpoints([model])
    app.train(cohort, out=out, **OPTIONS)
    assert steps == [0, 1, 1]
    assert "Resuming fold 0, seed 2 after epoch 1" in caplog.text
    assert weights_in(out) == weights_in(trained)
    assert (os.environ, torch.get_rng_state().tolist()) == (environment, state.tolist())


def test_nnunet_trains_on_the_cases_that_the_splits_file_says(trained, cohort):
    folder = next((trained / "local/nnUNet_preprocessed").iterdir())
    stock = json.loads((folder / "splits_final.json").read_text())
    for (_, split), used in zip(find_splits([trained / "folds"]), stock, strict=True):
        for cases, names in ((split.training, used["train"]), (split.held_out, used["val"])):
            for case, name in zip(cases, names, strict=True):
                (converted,) = trained.glob(f"local/nnUNet_raw/*/imagesTr/{name}_0003.nii.gz")
                flair = cohort / case.case / f"{case.case}-t2f.nii.gz"
                assert np.array_equal(load(converted), load(flair))


def test_a_training_case_is_known_by_name_patient_or_voxels(trained, cohort):
    _, split = find_splits([trained])[0]
    checksums = {
        files.name: checksum_of(read_scans(files))
        for files in find_cases(cohort, BRATS, references="unread").complete_cases()
    }
    seen, unseen = split.training[0], split.held_out[0]
    assert split.trained_on(CaseIdentity("new", "new", checksums[seen.case]))
    assert split.trained_on(CaseIdentity("new", seen.patient))
    assert split.trained_on(CaseIdentity(seen.case, "new"))
    assert not split.trained_on(CaseIdentity(unseen.case, unseen.patient, checksums[unseen.case]))


def test_shared_weights_have_no_case_names_no_optimiser_and_no_splits(trained, tmp_path):
    shared = shutil.copytree(trained, tmp_path / "shared", ignore=shutil.ignore_patterns("local"))
    for content in file_bytes(shared).values():
        for private in (b"Phantom", b"case_0", b"optimizer", bytes(trained.parent)):
            assert private not in content
    assert [split for _, split in find_splits([shared, DEMO_ENSEMBLE])] == [None] * 5
    packed = weight_files([trained])
    assert len(packed) == 6
    assert all(path.is_relative_to(trained / "seeds") for path in packed.values())


def test_the_card_holds_from_above_and_in_a_zip(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "above/model")
    assert members_of(tmp_path / "above") == [(0, 1), (0, 2)]
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        for path in trained.glob("[!l]*/**/*.*"):
            archive.write(path, "model" / path.relative_to(trained))
        archive.write(trained / "model_card.json", "model/model_card.json")
    with unpacked([tmp_path / "model.zip"]) as folders:
        assert [path.parts[-4] for path in find_checkpoints(folders)] == ["seed_1", "seed_2"]


def test_swapped_weights_are_refused_and_the_command_restores_them(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    shutil.copyfile(find_checkpoints([DEMO_ENSEMBLE])[0], swapped := find_checkpoints([out])[1])
    with pytest.raises(InputError, match=r"(?s)not the file that.*move it away"):
        find_checkpoints([out])
    with pytest.raises(InputError, match="training cases are unknown"):
        find_splits([out / "seeds"])
    for data in out.glob("local/nnUNet_*"):
        shutil.rmtree(data)
    with pytest.raises(InputError, match="has been changed"):
        app.train(cohort, out=out, **OPTIONS)
    swapped.unlink()
    app.train(cohort, out=out, **OPTIONS)
    assert weights_in(out) == weights_in(trained)


def test_stock_nnunet_loads_the_folds(trained):
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(next((trained / "folds").iterdir())), None)
    predictor.network.load_state_dict(predictor.list_of_parameters[0])
    members = load_members([trained / "folds"], task=BRATS)
    assert len(predictor.list_of_parameters) == 2
    assert members[0].has_dropout
    tile = torch.randn(1, 4, *members[0].patch_size)
    with torch.no_grad():
        ours, stock = members[0].network(tile), predictor.network.eval()(tile)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


def test_region_heads_train_on_a_turned_cohort_in_the_older_scheme(raw, cohort, tmp_path, cli):
    for folder in sorted(raw.glob("Phantom-*"))[3:]:
        shutil.rmtree(folder)
    next(raw.glob("*00002/*t1c*")).unlink()
    for path in raw.rglob("*.nii.gz"):
        reorient(path, "RAS")
        if "seg" in path.name:
            rewrite(path, lambda labels: np.where(labels == 3, 4, labels))
            (tmp_path / "labels").mkdir(exist_ok=True)
            path.rename(tmp_path / "labels" / path.name)
    options = "--recipe tiny --heads regions --scheme brats2021 --epochs 1 --steps-per-epoch 1"
    folders = "--labels", tmp_path / "labels", "--out", tmp_path / "out"
    code, output, errors = cli("train", raw, *folders, "--skip-bad", *options.split())
    assert (code, output) == (0, f"{tmp_path / 'out'}\n")
    assert "Training fold 0, seed 1: 1/1 epochs" in errors
    ((_, split),) = find_splits([tmp_path / "out"])
    assert (len(split.training), len(split.held_out)) == (1, 1)
    (member,) = load_members([tmp_path / "out"], task=BRATS)
    assert (member.heads.are_regions, member.has_dropout) == (True, False)
    (labels,) = tmp_path.glob("out/local/nnUNet_raw/*/labelsTr/case_00000.nii.gz")
    assert nib.aff2axcodes(nib.load(labels).affine) == tuple("LPS")
    assert np.array_equal(load(labels), load(next(cohort.glob("*00000/*seg*"))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda raw: shutil.rmtree(raw / "Phantom-00004"), "Phantom-00004 is gone"),
        (lambda raw: rewrite(next(raw.rglob("*t1c*")), lambda v: v * 2), "other scans"),
        (lambda raw: rewrite(next(raw.rglob("*seg*")), lambda v: v // 2), "other labels"),
        (
            lambda raw: (raw / "cohort.csv").write_text("case,patient\nPhantom-00001,p\n"),
            "another patient",
        ),
    ],
)
def test_a_changed_cohort_is_refused_and_nothing_is_lost(trained, raw, change, cause):
    before = file_bytes(trained)
    change(raw)
    with pytest.raises(InputError, match=cause):
        app.train(raw, out=trained, **OPTIONS)
    assert file_bytes(trained) == before


def test_changed_settings_and_other_folders_are_refused(trained, raw, tmp_path):
    with pytest.raises(InputError, match="a training with --seed 1"):
        app.train(raw, out=trained, **OPTIONS, seed=5)
    with locked(trained), pytest.raises(InputError, match="another run"):
        app.train(raw, out=trained, **OPTIONS)
    with pytest.raises(InputError, match="lies in the cohort"):
        app.train(raw, out=raw / "model", **OPTIONS)
    shutil.copytree(trained / "seeds", tmp_path / "seeds")
    with pytest.raises(InputError, match="in the way"):
        app.train(raw, out=tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "huge"}, "Give paper or tiny"),
        ({"heads": "sigmoid"}, "Give softmax or regions"),
        ({"dropout": float("nan")}, "--dropout"),
        ({"folds": 1}, "--folds"),
        ({"folds": 6}, "at least 6 patients"),
        ({"seeds": 0}, "--seeds"),
        ({"epochs": 0}, "--epochs"),
        ({"device": "tpu"}, "--device"),
        ({"recipe": "paper", "device": "auto"}, "finds no GPU"),
        ({"partition": "gpu"}, "Add --cluster"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(
    cohort, tmp_path, monkeypatch, options, cause
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=cause):
        app.train(cohort, out=tmp_path / "out", **OPTIONS | options)
    assert not (tmp_path / "out").exists()


def test_the_paper_recipe_plans_the_papers_network_for_brats_sized_cases(tmp_path, monkeypatch):
    space = Workspace(tmp_path, training_settings("paper"), (0,) * 1351, BRATS)
    space.write_dataset_files()
    # A pool of processes hangs in a submitit job.
    monkeypatch.setattr("nnunetv2.utilities.utils.Pool", None)
    space.preprocessed.mkdir(parents=True)
    fingerprint = {
        "spacings": [[1.0, 1.0, 1.0]],
        "shapes_after_crop": [[140, 171, 136]],
        "median_relative_size_after_cropping": 0.36,
        "foreground_intensity_properties_per_channel": {},
    }
    (space.preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    (plan,) = planned(space)["configurations"].values()
    network = plan["architecture"]["arch_kwargs"]
    assert (list(plan["patch_size"]), plan["batch_size"]) == ([160, 192, 160], 3)
    assert list(network["features_per_stage"]) == [32, 64, 128, 256, 320, 320]
    assert list(network["n_blocks_per_stage"]) == [1, 3, 4, 6, 6, 6]
    assert plan["use_mask_for_norm"] == [True] * 4


@pytest.mark.parametrize(
    ("has_compiler", "setting", "compiles"),
    [(True, None, True), (True, "f", False), (False, None, False)],
)
def test_the_papers_trainer_compiles_on_a_gpu_only_if_it_can(
    monkeypatch, caplog, has_compiler, setting, compiles
):
    def run_compiled(_):
        if not has_compiler:
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda _: run_compiled)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr(trainer, "_can_compile", cache(trainer._can_compile.__wrapped__))
    monkeypatch.delenv("nnUNet_compile", raising=False)
    if setting:
        monkeypatch.setenv("nnUNet_compile", setting)
    papers = object.__new__(trainer.SeededTrainer)
    papers.device = torch.device("cuda", 0)
    assert [papers._do_i_compile() for _ in range(2)] == [compiles] * 2
    assert caplog.text.count("Failed to find C compiler") == (not has_compiler)


def test_the_papers_trainer_runs_with_the_stock_loss_and_batches_that_workers_do_not_change(
    trained, cohort, tmp_path, monkeypatch
):
    """On the tiny network, which is all that a CPU can train."""
    out = unfinished_copy(trained, tmp_path / "out", "fold1_seed1")
    monkeypatch.setattr(trainer, "TinyTrainer", trainer.SeededTrainer)
    loaders = []

    def recording(loader, *others, **options):
        loaders.append(loader)
        return seeded_batches(loader, *others, **options)

    monkeypatch.setattr(trainer, "seeded_batches", recording)
    app.train(cohort, out=out, **OPTIONS)
    assert len(load_members([out / "folds"], task=BRATS)) == 2
    (debug,) = out.glob("local/runs/fold1_seed1/**/debug.json")
    used = json.loads(debug.read_text())
    assert "nesterov: True" in used["optimizer"]
    assert used["loss"].startswith("DeepSupervisionWrapper")
    alone, by_workers = (
        [b["data"] for b in seeded_batches(loaders[0], range(3), seed=1, purpose="", workers=n)]
        for n in (0, 2)
    )
    assert torch.equal(torch.stack(alone), torch.stack(by_workers))
    assert not torch.equal(alone[0], alone[1])
