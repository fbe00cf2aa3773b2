"""`study` with a model whose splits file is at hand."""

import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.core.errors import InputError
from segrely.schemas.cohort.training import SPLITS_FILE, Splits
from segrely.schemas.documents import read_record
from tests.training import trained_once

pytestmark = pytest.mark.slow


def studied(raw, model, out, **options):
    report = app.study(raw, models=model, out=out, study="clean", min_cases=1, **options)
    return pd.read_csv(out / "local/cases.csv"), report.read_text()


def test_each_case_is_predicted_by_the_fold_that_held_it_out(cohort, tmp_path):
    trained = trained_once(cohort)
    folds = {case.case: case.fold for case in read_record(trained / SPLITS_FILE, Splits).cases}
    crossed, page = studied(cohort, trained, tmp_path / "crossed", out_of_fold=True)
    assert dict(zip(crossed["case"], crossed["fold"], strict=True)) == folds
    assert "Folds that keep" in page
    table = (
        pd.read_csv(tmp_path / "crossed/local/folds.csv").query("metric == 'ece'").set_index("fold")
    )
    means = crossed.groupby(["fold", "region"])["ece"].mean().unstack()
    assert table.loc[["mean", "sd"], "WT"].tolist() == pytest.approx(
        [means["WT"].mean(), means["WT"].std()]
    )
    assert (
        table.loc["mean", "keeps_order"]
        == (means.rank(axis=1) == means.mean().rank()).all(axis=1).sum()
    )

    paired, page = studied(cohort, trained, tmp_path / "paired", held_out=True)
    assert "Ensemble minus single model" in page
    single = paired[paired["predictor"] == "single"]
    columns = ["case", "region", "dice", "ece"]
    assert (
        single[columns].values.tolist()
        == crossed.loc[crossed["fold"] == 0, columns].values.tolist()
    )


def test_training_cases_are_refused_even_under_another_name_or_else_marked(
    cohort, raw, tmp_path, cli
):
    trained = trained_once(cohort)
    seen = {
        case.case.replace("Phantom", "Other")
        for case in read_record(trained / SPLITS_FILE, Splits).cases
        if case.fold
    }
    for path in sorted(raw.rglob("Phantom*"), reverse=True):
        path.rename(path.with_name(path.name.replace("Phantom", "Other")))
    code, _, err = cli("study", raw, "--model", trained, "--out", tmp_path / "out")
    assert (code, f"trained on {len(seen)} of the 5 cases" in err) == (2, True)
    cases, page = studied(raw, trained, tmp_path / "out", allow_training_cases=True)
    assert set(cases.loc[cases["seen_in_training"], "case"]) == seen
    assert "seen in training" in page
    assert yaml.safe_load((tmp_path / "out/local/results.yaml").read_text())["cohort"][
        "seen_in_training"
    ] == len(seen)
    err = cli("study", raw, "--model", trained / "folds", "--held-out", "--out", tmp_path / "out")[
        2
    ]
    assert "trained on each of the cases" in err
    err = cli(
        "study", raw, "--model", trained / "seeds", "--out-of-fold", "--out", tmp_path / "out"
    )[2]
    assert "one member for each fold" in err


def test_evaluate_refuses_training_cases_or_else_marks_them(cohort, tmp_path):
    trained = trained_once(cohort)
    seen = {case.case for case in read_record(trained / SPLITS_FILE, Splits).cases if case.fold}
    site = app.prepare(cohort, out=tmp_path / "site", study="clean")
    app.predict(site / "data", models=trained, out=tmp_path / "pred")
    with pytest.raises(InputError, match=f"was trained on {len(seen)} of"):
        app.evaluate(tmp_path / "pred", labels=site, out=tmp_path / "out")
    app.evaluate(tmp_path / "pred", labels=site, out=tmp_path / "out", allow_training_cases=True)
    cases = pd.read_csv(tmp_path / "out/local/cases.csv")
    assert set(cases.loc[cases["seen_in_training"], "case"]) == seen
