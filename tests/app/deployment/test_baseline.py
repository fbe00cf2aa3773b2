"""The stability that `evaluate` records, and the baseline that `calibrate` makes of it."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.spatial import distance

from segrely import app
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.results.calibration import read_calibration
from tests.helpers import load, save


@pytest.fixture(scope="module")
def root(cohort, tmp_path_factory):
    """Masks alone, which move further from case to case. The last has no mask under blur."""
    root = tmp_path_factory.mktemp("baseline")
    site = app.prepare(cohort, out=root / "site", study="quick")
    for row in pd.read_csv(site / "labels/samples.csv").itertuples():
        reference = nib.load(cohort / row.case / f"{row.case}-seg.nii.gz")
        steps = (1 + int(row.case[-1])) * (row.condition != "clean")
        mask = np.roll(np.asarray(reference.dataobj), steps, int(row.condition == "blur-1.0"))
        save(root / f"masks/{row.case}-{row.condition}.nii.gz", mask, reference.affine)
        if (row.case, row.condition) != ("Phantom-00004", "blur-1.0"):
            save(root / f"pred/{row.sample}.nii.gz", mask, reference.affine)
    app.evaluate(root / "pred", labels=site / "labels", out=root / "res")
    app.calibrate(root / "res", out=root / "cal", alpha=0.2)
    return root


def test_stability_is_dice_with_the_clean_mask_and_stays_at_the_site(root):
    table = pd.read_csv(root / "res/local/stability.csv")
    assert (len(table), table["stability"].isna().sum()) == (30, 2)
    for row in table.dropna().itertuples():
        pair = (load(root / f"masks/{row.case}-{c}.nii.gz") for c in ("clean", row.condition))
        masks = [np.isin(each, BRATS.region_labels[row.region]).ravel() for each in pair]
        is_missing = (row.case, row.condition) == ("Phantom-00004", "blur-1.0")
        assert row.stability == pytest.approx(0 if is_missing else 1 - distance.dice(*masks))
    for name in ("submission.yaml", "local/results.yaml"):
        assert "stability" not in (root / "res" / name).read_text()


def test_the_baseline_holds_order_statistics_and_no_name(root):
    text = (root / "cal/calibration.yaml").read_text()
    assert (yaml.safe_load(text)["format_version"], "Phantom" in text) == (2, False)
    table = pd.read_csv(root / "res/local/stability.csv")
    by_case = table.groupby(["case", "condition"])["stability"].mean().unstack()
    summaries = read_calibration(root / "cal").stability.summaries
    assert [len(each.conditions) for each in summaries] == [2, 1, 1]
    for summary in summaries:
        values = np.sort(by_case[list(summary.conditions)].mean(axis=1))
        assert [cut.value for cut in summary.cuts] == pytest.approx(values)
        expected = {rate: v for rate, v in {0.2: values[0], 0.5: values[2]}.items() if v}
        assert {t.false_alarms: t.value for t in summary.thresholds} == pytest.approx(expected)
    assert "judges the stability of new cases" in (root / "cal/report.html").read_text()


def test_results_without_stability_give_a_calibration_without_a_baseline(root, tmp_path, cli):
    old = shutil.copytree(root / "res", tmp_path / "old")
    (old / "local/stability.csv").unlink()
    code, _, err = cli("calibrate", root / "res", old, "--out", tmp_path / "cal", "--alpha", 0.2)
    assert (code, "old lacks stability.csv" in err) == (0, True)
    document = yaml.safe_load((tmp_path / "cal/calibration.yaml").read_text())
    assert (document["format_version"], "stability" in document) == (2, False)
    assert "and not judge it" in (tmp_path / "cal/report.html").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table[1:],
        lambda table: table.assign(stability=2),
        lambda table: table.assign(stability="high"),
    ],
)
def test_a_damaged_table_of_stability_is_refused(root, tmp_path, change):
    path = shutil.copytree(root / "res", tmp_path / "res") / "local/stability.csv"
    change(pd.read_csv(path)).to_csv(path, index=False)
    with pytest.raises(InputError, match=r"stability\.csv: it is damaged"):
        app.calibrate(tmp_path / "res", out=tmp_path / "cal", alpha=0.2)


def test_a_baseline_that_no_fit_gives_is_refused(root, tmp_path):
    document = yaml.safe_load((root / "cal/calibration.yaml").read_text())
    document["stability"]["summaries"][0]["patients"] = 2
    (tmp_path / "calibration.yaml").write_text(yaml.dump(document))
    with pytest.raises(InputError, match="it is damaged"):
        read_calibration(tmp_path)
