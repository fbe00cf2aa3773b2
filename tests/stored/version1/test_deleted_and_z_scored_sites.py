"""Sites whose samples were numbered: predictions that outlive them, and z-scored scans."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from segrely import app
from segrely.core.task.brats import BRATS
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.prep.phantoms import write_phantoms
from segrely.prep.samples import version_1_names
from tests.helpers import file_bytes, rewrite
from tests.stored.version1.test_stored import assert_same_rows, in_version_1

pytestmark = pytest.mark.usefixtures("in_copy")

# What version 1 gave the first case, once its T2 is centred.
FINGERPRINT = "ba7d7d8ace4460228758187855d79c1568d3845e02f41d598b99a29c7fad001c"
CHANGES = {"clean": 0, "bias-0.8": 0.880746, "blur-1.0": 1.074376}


def evaluate(site="new"):
    return app.evaluate("predictions", labels=f"{site}/labels", out="scored", workers=1)


def prepare(raw="raw"):
    app.prepare(raw, out="new", study=in_version_1("study.yaml"), workers=1)


@pytest.mark.parametrize("has_maps", [True, False])
def test_predictions_for_a_deleted_site_are_scored_as_before(has_maps):
    shutil.rmtree("site")
    if not has_maps:
        shutil.rmtree("predictions/maps")
    prepare()
    evaluate()
    old = pd.read_csv("results/local/cases.csv")
    if not has_maps:
        old = old.query("predictor == 'ensemble'")[["case", "condition", "region", "dice"]]
    assert_same_rows("scored/local/cases.csv", old.reset_index(drop=True))


def test_a_site_of_the_new_corruptions_is_told_the_line_that_it_needs():
    app.prepare("raw", out="new", study="study.yaml", workers=1)
    with pytest.raises(app.InputError, match=r"(?s)numbered samples.*`corruptions_version: 1`"):
        evaluate()


@pytest.mark.parametrize(("has_maps", "cause"), [(True, "other scans"), (False, "do not fit")])
@pytest.mark.parametrize("change", ["other cohort", "other order"])
def test_another_cohort_of_that_size_is_not_paired(has_maps, cause, change):
    if not has_maps:
        shutil.rmtree("predictions/maps")
    if change == "other cohort":
        write_phantoms(Path("raw"), 5, seed=8, spacing_mm=8.0, workers=1)
    else:
        Path("raw/cohort.csv").unlink()
        for path in Path("raw/Phantom-00003").iterdir():
            path.rename(path.with_name(path.name.replace("00003", "00009")))
    prepare()
    with pytest.raises(app.InputError, match=cause):
        evaluate()


def test_a_cohort_of_another_size_is_told_so():
    shutil.rmtree("raw/Phantom-00004")
    prepare()
    with pytest.raises(app.InputError, match=r"numbered samples.*another number of cases"):
        evaluate()


def centre_t2():
    def centred(scan):
        shifted = scan.astype(np.float32) - np.median(scan[scan != 0])
        return np.where(scan, shifted, 0).astype(np.float32)

    for path in Path("raw").glob("*/*-t2w.nii.gz"):
        rewrite(path, centred)


def test_a_site_of_z_scored_scans_goes_on_with_its_names_and_voxels(monkeypatch):
    centre_t2()
    findings = examine_cohort(RawCohort(Path("raw"), task=BRATS), 1)
    assert findings.inspections["Phantom-00000"].unmarked_fingerprint == FINGERPRINT
    Path("quick.yaml").write_text("preset: quick\ncorruptions_version: 1")
    with monkeypatch.context() as patch:
        for module in ("corruptions.channel", "intake.inspection"):
            patch.setattr(f"segrely.prep.{module}.is_centred", lambda values: False)
        patch.setattr(
            "segrely.app.pipeline.prepare.sample_names",
            lambda cases, study: version_1_names(len(cases), study),
        )
        site = app.prepare("raw", out="old", study="quick.yaml", workers=1)
    first = pd.read_csv(site / "labels/samples.csv").query("case == 'Phantom-00000'")
    assert first.set_index("condition")["change"].to_dict() == pytest.approx(CHANGES, abs=1e-5)
    before = file_bytes(site / "data")
    shutil.rmtree(site / "data" / first["sample"].iloc[0])
    app.prepare("raw", out=site, study="quick", workers=1)
    assert file_bytes(site / "data") == before
