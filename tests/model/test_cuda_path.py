"""The CUDA path, from the commands down, on pretended GPUs."""

import gc
import json
import logging.handlers
import os
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

from segrely import app
from segrely.app.cubes import tasks
from segrely.app.cubes.description import NEEDS_GPU
from segrely.core.errors import InputError
from segrely.core.image.probability_codes import as_fractions
from segrely.core.runtime.resources import usable_cpus
from segrely.core.task.brats import BRATS
from segrely.model import gpu_check
from segrely.model.device.lean import lean_network, norm_at_once
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.members import load_members
from segrely.model.nnunet.network import build_network
from segrely.model.opening import open_engine
from segrely.prep.phantoms import write_phantoms
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictors import PredictorSettings
from tests.helpers import DEMO_ENSEMBLE, drawing_figures, load, open_cohort
from tests.model.pretend_gpu import in_own_process, install
from tests.model.stock import FLAT, random_model
from tests.model.test_cpu_path import DROPS, in_float64, unet
from tests.model.test_cpu_path import FLAT as THICK

pytestmark = pytest.mark.slow

STUDY = "conditions: [noise-0.3]\npredictors: [single, ensemble, tta-2]"
# How far float16 may move a case's score. In these small regions, one voxel moves Dice by 0.003.
SCORE_BOUNDS = {"dice": 0.01, "ece": 0.005, "auroc": 0.005}
# Enough for `require_usable`, and for no network.
NEARLY_FULL = 1000


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    write_phantoms(root / "raw", 2, seed=0, spacing_mm=4.0)
    (root / "study.yaml").write_text(STUDY)
    return root


@pytest.fixture(scope="module")
def members(site):
    """Two of the demo's, on the phantoms' own voxels, where a pass takes a third of the time."""
    copies = [shutil.copytree(DEMO_ENSEMBLE / name, site / name) for name in ("seed1", "seed2")]
    for path in site.rglob("plans.json"):
        plans = json.loads(path.read_text())
        plans["configurations"]["3d_fullres"] |= {"spacing": [4] * 3, "patch_size": [40, 48, 40]}
        path.write_text(json.dumps(plans))
    return copies


@pytest.fixture(scope="module")
def scans(site):
    return open_cohort(site / "raw")[0].load().crop


@pytest.fixture(scope="module")
def cases_on_cpu(site, members):
    return studied(site, members, site / "cpu", device="cpu", variant="eager", workers=1)


def studied(site, members, out, **options):
    with drawing_figures(lambda *_, **__: None):
        app.study(site / "raw", models=members, out=out, study=site / "study.yaml", **options)
    cases = pd.read_csv(next(out.rglob("cases.csv")))
    return cases.set_index(["case", "condition", "predictor", "region"])


def collect_warnings():
    """Give a function that takes the text of the warnings since its last call."""
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("segrely").addHandler(handler)

    def take():
        records, handler.buffer = handler.buffer, []
        return "\n".join(record.getMessage() for record in records)

    return take


def predicted(engine, scans):
    return engine.predict(scans, "a phantom").predictions


def assert_same_masks(found, expected):
    """But for one voxel in 200 of the tumour, which float16 may tip."""
    assert np.count_nonzero(expected) > 200
    changed = np.count_nonzero(found != expected)
    assert changed <= np.count_nonzero(expected) / 200, changed


@pytest.mark.parametrize("variant", ["eager", "auto"])
@in_own_process
def test_a_study_on_two_cards_equals_the_cpus(site, members, cases_on_cpu, tmp_path, variant):
    gpus, warnings = install(cards=2), collect_warnings()
    cases = studied(site, members, tmp_path / "out", variant=variant, workers=2)
    for score, bound in SCORE_BOUNDS.items():
        assert cases[score].notna().sum() > 30
        pd.testing.assert_series_equal(cases[score], cases_on_cpu[score], rtol=0, atol=bound)
    assert all(gpus.work[card, torch.float16] for card in (0, 1)), gpus.work
    assert bool(gpus.replays) == (variant == "auto")
    assert "not usable" not in (said := warnings()), said


@in_own_process
def test_each_step_of_the_back_off_gives_the_same_mask(members, scans):
    def run(prepare=lambda engine: None):
        gc.collect()
        with open_engine(members, task=BRATS) as engine:
            prepare(engine)
            runner = engine.runners[0]
            torch.cuda.reset_peak_memory_stats(0)
            mask = predicted(engine, scans)["ensemble"].labels.values
            return mask, (runner.device.type, runner.home.type, torch.get_num_threads())

    gpus, warnings = install(), collect_warnings()
    expected, way = run()
    assert (way, warnings()) == (("cuda", "cuda", 1), "")
    # The first sample's check in float32 takes more than a pass, and is left out on a full card.
    run(lambda engine: (engine.runners[0].back_off(), predicted(engine, scans)))
    for_one_tile, _ = gpus.peak[0], warnings()
    for limit, device in ((for_one_tile, "cuda"), (for_one_tile // 2, "cpu"), (NEARLY_FULL, "cpu")):
        gpus.limit[0] = max(limit, gpus.used[0] + NEARLY_FULL)
        mask, way = run()
        assert_same_masks(mask, expected)
        # Once the host resamples and sums, one thread is too few.
        assert way == (device, "cpu", usable_cpus()), (limit, way)
        assert "with one member and one tile" in (said := warnings()), said
        assert ("on the CPU" in said) == (device == "cpu"), said


@in_own_process
def test_a_2d_model_gives_the_cpus_mask(scans, tmp_path):
    def mask(**options):
        with open_engine([model], task=BRATS, **options) as engine:
            return predicted(engine, scans)["single"].labels.values, engine.inference.variant

    model = random_model(tmp_path, network=FLAT, patch_size=[24, 24], spacing=[8, 8])
    expected, _ = mask(device="cpu")
    gpus = install()
    found, ran = mask()
    assert (ran, bool(gpus.work[0, torch.float16])) == ("lean", True)
    assert_same_masks(found, expected)


@pytest.mark.parametrize("changes", [{}, THICK, DROPS], ids=["plain", "thick slices", "dropout"])
@in_own_process
def test_lean_gives_a_residual_networks_logits_on_a_gpu(changes):
    network, tile = unet(**changes), torch.randn((1, 2, 20, 12, 8)) + 1
    expected = in_float64(network, tile)
    install()
    found = lean_network(network.to("cuda"), torch.float16, norm_at_once)(tile.to("cuda")).cpu()
    assert 1e-5 < (found - expected).abs().mean() / expected.std() < 0.003


@in_own_process
def test_auto_runs_on_the_card_that_is_free(members, scans):
    gpus, warnings = install(cards=2), collect_warnings()
    gpus.limit[0] = 0
    with open_engine(members[:1], task=BRATS) as engine:
        predicted(engine, scans)
    assert {card for card, _ in gpus.work} == {1}
    assert "cuda:0 is left out: it has no free memory" in warnings()


@in_own_process
def test_the_model_cube_runs_on_its_gpu_and_never_leaves_it(site, members, tmp_path):
    def infer(name):
        tasks.infer(
            data_path=prepared / "data",
            parameters_file=tmp_path / "parameters.yaml",
            additional_files=members[0],
            output_path=tmp_path / name,
        )
        masks = sorted((tmp_path / name).glob("*.nii.gz"))
        return np.stack([load(path) for path in masks])

    prepared = app.prepare(site / "raw", out=tmp_path / "site", study="clean", workers=1)
    (tmp_path / "parameters.yaml").write_text("variant: eager")
    expected = infer("cpu")
    gpus, os.environ[NEEDS_GPU] = install(), "1"
    assert_same_masks(infer("gpu"), expected)
    assert gpus.work[0, torch.float16]
    assert json.loads((tmp_path / "gpu/maps/manifest.json").read_text())["device"] == "cuda"
    for room, cause in ((NEARLY_FULL, "too little free memory for one"), (0, "no free memory")):
        gc.collect()
        gpus.limit[0] = gpus.used[0] + room
        with pytest.raises(InputError, match=cause):
            infer(f"room-{room}")
        assert not list((tmp_path / f"room-{room}").rglob("*.nii.gz"))


@in_own_process
def test_graphs_are_captured_again_after_earlier_ones_have_died(members, scans):
    install()
    masks = []
    for _ in range(2):
        with open_engine(members[:1], task=BRATS) as engine:
            masks.append(predicted(engine, scans)["single"].labels.values)
            assert engine.inference.variant == "lean"
        del engine
        gc.collect()
    assert_same_masks(*masks)


@in_own_process
def test_the_gpu_check_selects_the_card_that_it_measures(members, scans):
    """Triton launches on the selected card, wherever its tensors lie."""
    (member,), selected = load_members(members[:1], task=BRATS), set()
    member.network.register_forward_pre_hook(lambda *_: selected.add(torch.cuda.current_device()))
    install(cards=2)
    with mock.patch.object(gpu_check, "_TIMED_PASSES", 1):
        found = gpu_check.measure_variants(member, scans, torch.device("cuda", 1), ["auto"])
    assert selected == {1}, selected
    assert 0 < found["auto"]["difference_from_fp32"] < 0.05, found


def overflowing_copy(member, folder):
    """A member with dropout whose first convolution overflows float16. Its norm undoes that."""
    (path,) = find_checkpoints([shutil.copytree(member, folder)])
    plans = json.loads((plans_file := path.parents[1] / "plans.json").read_text())
    design = plans["configurations"]["3d_fullres"]["architecture"]
    design["arch_kwargs"] |= {"dropout_op": "torch.nn.Dropout3d", "dropout_op_kwargs": {"p": 0.1}}
    plans_file.write_text(json.dumps(plans))
    saved, network = torch.load(path), build_network(design, 4, 4, path)
    weights = {k: v for k, v in saved["network_weights"].items() if "all_modules" not in k}
    network.load_state_dict(weights, strict=False)
    next(network.parameters()).data.mul_(1e5)
    torch.save(saved | {"network_weights": network.state_dict()}, path)
    return folder


@pytest.mark.parametrize(
    ("predictor", "backs_off"), [("dropout-2", "never"), ("single", "first"), ("single", "later")]
)
@in_own_process
def test_a_member_that_needs_float32_gets_it_in_every_pass(
    members, scans, tmp_path, predictor, backs_off
):
    def whole_tumour(engine):
        return as_fractions(predicted(engine, scans)[predictor].maps.probabilities["WT"].values)

    options = [overflowing_copy(members[0], tmp_path / "model")], PredictorSettings((predictor,))
    with open_engine(*options, RunOptions(variant="eager"), task=BRATS) as engine:
        expected = whole_tumour(engine)
    install()
    with open_engine(*options, task=BRATS) as engine:
        if backs_off == "later":
            whole_tumour(engine)
        if backs_off != "never":
            engine.runners[0].back_off()
        np.testing.assert_allclose(whole_tumour(engine), expected, atol=0.01)
