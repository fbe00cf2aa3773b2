import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.core.image.probability_codes import OF_PROBABILITIES, as_fractions, as_log_odds
from tests.helpers import DEMO_ENSEMBLE, file_bytes
from tests.model.stock import random_model

pytestmark = pytest.mark.slow


def test_estimators_give_the_same_results_through_files_and_the_report_compares_them(
    cohort, tmp_path
):
    study = tmp_path / "study.yaml"
    study.write_text(
        "conditions: [bias-0.8]\nmutual_information: true\nmin_cases: 5\n"
        "predictors: [tta, single_mirrored, ensemble, single]"
    )
    models = [
        random_model(
            tmp_path / str(seed), seed=seed, patch_size=[24] * 3, spacing=[8] * 3, mirror=(0,)
        )
        for seed in range(2)
    ]
    report = app.study(cohort, models=models, out=tmp_path / "direct", study=study)
    site = app.prepare(cohort, out=tmp_path / "site", study=study)
    predictions = app.predict(site / "data", models=models, out=tmp_path / "maps", study=study)
    app.evaluate(predictions, labels=site, out=tmp_path / "steps")
    assert file_bytes(tmp_path / "steps") == file_bytes(tmp_path / "direct")

    manifest = predictions / "maps/manifest.json"
    manifest.write_text(manifest.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(app.InputError, match="predicted with the seed 1"):
        app.evaluate(predictions, labels=site, out=tmp_path / "steps")

    results = yaml.safe_load((tmp_path / "direct/local/results.yaml").read_text())
    passes = {"single": 1, "ensemble": 2, "single_mirrored": 2, "tta": 2}
    assert results["inference"]["passes"] == passes
    assert results["scores"]["tta"]["clean"]["WT"]["auroc_mutual_information"]["n"] == 5
    cases = pd.read_csv(report.with_name("cases.csv"))
    dice = (
        cases.query("condition == 'clean' and region == 'WT'").groupby("predictor")["dice"].mean()
    )
    gain = dice["single_mirrored"] - dice["single"]
    assert results["mirroring"]["single"]["clean"]["WT"]["dice"]["mean"] == pytest.approx(gain)
    page = report.read_text("utf-8")
    assert f"{gain:+.3f}".replace("-", "−") in page.partition("mirroring on minus off")[2][:600]
    assert "Rise in mutual information" in page
    stages = json.loads(report.with_name("timings.json").read_text())["stage_seconds"]
    assert stages.keys() >= {"reading", "corrupting", "network", "scoring", "statistics"}


def test_a_misspelt_predictor_gets_the_choices(cli, cohort, tmp_path):
    (tmp_path / "study.yaml").write_text("predictors: [tta-1]")
    options = ["--model", DEMO_ENSEMBLE, "--out", tmp_path, "--study", tmp_path / "study.yaml"]
    assert "as in tta-8" in cli("predict", cohort, *options)[2]


def test_the_gpu_check_at_a_size_that_a_cpu_can_run(cli, monkeypatch):
    # Stock's commands take minutes to start; these take 5 s, and 2 s or 1 s for each sample.
    counts = []
    monkeypatch.setattr(
        "segrely.model.gpu_check.stock_predict",
        lambda _, cases, *__, **___: counts.append(len(cases)) or 5 + 2 * len(cases),
    )
    monkeypatch.setattr("segrely.model.gpu_check.stock_ensemble", lambda *_: 5 + counts[-1])
    monkeypatch.setattr("segrely.model.device.cpu_layers.has_bfloat16", lambda: False)
    code, out, _ = cli("check-gpu", "--device=cpu", "--small", "--variant=bfloat16", "--workers=1")
    found = json.loads(out)
    assert (code, found["passed"], found["fastest_accurate_variant"]) == (0, True, "eager")
    assert found["variants"]["bfloat16"] is None
    assert found["variants"]["eager"]["ms_per_pass"] > 0
    assert 0 < found["against_stock"]["eager"]["probability_difference"] < 0.01
    projected, study = found["projected_minutes_for_271_cases"], found["study"]["eager"]
    assert projected["stock_inference_alone"] == pytest.approx((3 * 2 + 1) * 271 * 12 / 60)
    assert projected["eager"] == pytest.approx(study["seconds"] / 6 * 271 * 12 / 60)


@pytest.mark.parametrize(
    ("from_stock", "from_float32", "passes"),
    [(0.01, 0.015, True), (0.03, 0, False), (0, 0.03, False)],
)
def test_the_gpu_check_allows_for_float16_and_for_the_rounding_of_maps(
    monkeypatch, from_stock, from_float32, passes
):
    def stored(values):
        return as_fractions(as_log_odds(values, 1 - values, OF_PROBABILITIES))

    values = np.linspace(0.001, 0.96, 10_000)
    gap = np.abs(stored(values + from_stock) - stored(values)).max()
    for name, found in {
        "gpu_check.write_trial_model": None,
        "load_members": [None],
        "gpu_check.measure_variants": {
            "eager": {"ms_per_pass": 1, "difference_from_fp32": from_float32}
        },
        "_parity_with_stock": {"eager": {"probability_difference": gap, "changed_labels": 0}},
        "_timed_study": {"seconds": 1, "samples": 1},
    }.items():
        monkeypatch.setattr(f"segrely.app.checks.gpu.{name}", mock.Mock(return_value=found))
    monkeypatch.setattr("segrely.app.checks.gpu._PHANTOMS", 1)
    options = {"small": True, "variants": ["eager"], "time_stock": False, "workers": 1}
    assert app.check_gpu(device="cpu", **options)["passed"] == passes
