"""The five tasks without containers, on phantoms."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.app.cubes import tasks
from segrely.app.cubes.entry import heartbeat
from segrely.core.errors import InputError
from segrely.metrics.disclosure.cohort_statistics import _band
from segrely.schemas.prepared import read_index
from tests.helpers import DEMO_ENSEMBLE, file_bytes, rewrite, sections_of

pytestmark = pytest.mark.slow

STUDY = "min_cases: 5\nconditions: [bias-0.8]"
SAMPLE = "{sample}"


def written(path, text):
    path.write_text(text)
    return path


def prepare(root, raw, raw_labels=None, study=STUDY):
    tasks.prepare(
        data_path=raw,
        labels_path=raw_labels or raw,
        parameters_file=written(root / "study.yaml", study),
        output_path=root / "data",
        output_labels_path=root / "labels",
        report_file=root / "report.yaml",
    )
    return prepared_in(root)


def prepared_in(root):
    names = {"data_path": "data", "labels_path": "labels", "parameters_file": "study.yaml"}
    return {mount: root / name for mount, name in names.items()}


def infer(site, out, parameters=""):
    tasks.infer(
        data_path=site / "data",
        parameters_file=written(out.with_suffix(".yaml"), parameters),
        additional_files=DEMO_ENSEMBLE,
        output_path=out,
    )
    return out


def evaluate(site, predictions, root, parameters=""):
    tasks.evaluate(
        predictions=predictions,
        labels=site / "labels",
        parameters_file=written(root / "metrics.yaml", parameters),
        output_path=root / "results.yaml",
        local_outputs_path=root / "local",
    )
    return yaml.safe_load((root / "results.yaml").read_text())


def statistics(root, mounts):
    tasks.statistics(**mounts, output_path=root / "statistics.yaml")
    return yaml.safe_load((root / "statistics.yaml").read_text())


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    prepare(site, cohort)
    return SimpleNamespace(site=site, predictions=infer(site, site / "predictions"))


@pytest.fixture
def site(run, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(run.site, tmp_path / "site")


def test_the_cubes_give_the_bytes_of_study_and_write_a_mounted_file_in_place(run, cohort, tmp_path):
    (tmp_path / "local").mkdir()
    mounted = written(tmp_path / "results.yaml", "old: text\n" * 100_000).stat().st_ino
    results = evaluate(run.site, run.predictions, tmp_path)
    assert (tmp_path / "results.yaml").stat().st_ino == mounted
    direct = tmp_path / "direct"
    app.study(cohort, models=DEMO_ENSEMBLE, out=direct, study=run.site / "study.yaml")
    assert (tmp_path / "results.yaml").read_bytes() == (direct / "submission.yaml").read_bytes()
    for name in ("cases.csv", "report.html"):
        assert (tmp_path / "local" / name).read_bytes() == (direct / "local" / name).read_bytes()
    # MedPerf uploads JSON, and fails on the word NaN anywhere.
    uploaded = json.dumps(results, allow_nan=False)
    assert json.loads(uploaded) == results
    manifest = json.loads((run.predictions / "maps/manifest.json").read_text())
    assert not any(digest in uploaded for digest in manifest["weight_hashes"])
    assert not re.search(r'NaN|"[-\d.]+e-?\d+"', uploaded)


def test_prepare_starts_again_over_its_own_output_and_matches_the_command(site, cohort, tmp_path):
    before = file_bytes(site / "data"), file_bytes(site / "labels")
    prepare(site, cohort, study="conditions: [blur-1.0, gamma-0.8]")
    tasks.sanity_check(**prepare(site, cohort))
    assert (file_bytes(site / "data"), file_bytes(site / "labels")) == before
    direct = app.prepare(cohort, out=tmp_path / "direct", study=site / "study.yaml")
    assert (file_bytes(direct / "data"), file_bytes(direct / "labels")) == before


@pytest.mark.parametrize("ending", ["-seg", ""])
def test_references_and_site_files_may_lie_in_the_labels_folder(run, raw, tmp_path, ending):
    apart = tmp_path / "references"
    apart.mkdir()
    for path in raw.rglob("*-seg.nii.gz"):
        path.rename(apart / path.name.replace("-seg", ending))
    (raw / "site.yaml").unlink()
    (apart / "site.yaml").write_text("synthetic: true\nscheme: brats2023")
    prepare(tmp_path, raw, apart)
    assert file_bytes(tmp_path / "labels") == file_bytes(run.site / "labels")
    (raw / "site.yaml").write_text("scheme: msd")
    with pytest.raises(InputError, match=r"site\.yaml: it differs from"):
        prepare(tmp_path, raw, apart)
    next(apart.glob("Phantom-00001*")).unlink()
    with pytest.raises(InputError, match="case Phantom-00001 has no reference"):
        prepare(tmp_path, raw, apart)


@pytest.mark.parametrize("name", ["Phantom-00009", "cohort.csv"])
def test_a_link_out_of_the_mounts_is_an_error_and_not_a_smaller_cohort(raw, tmp_path, name):
    (raw / name).symlink_to(tmp_path / "not mounted")
    with pytest.raises(InputError, match=f"{name}: it is a link that leads nowhere"):
        prepare(tmp_path, raw)


def test_the_report_is_a_table_of_stages_that_tells_a_failure(run, raw, tmp_path):
    def stages(root):
        return pd.DataFrame(yaml.safe_load((root / "report.yaml").read_text())).status

    assert stages(run.site).value_counts().to_dict() == {2: 5}
    rewrite(raw / "Phantom-00000" / "Phantom-00000-t1n.nii.gz", np.zeros_like)
    with pytest.raises(InputError, match="every voxel is 0"):
        prepare(tmp_path, raw)
    assert stages(tmp_path)["Phantom-00000"] == -1
    shutil.rmtree(raw)
    with pytest.raises(InputError, match="not a folder"):
        prepare(tmp_path, raw)
    assert stages(tmp_path).empty


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (f"data/{SAMPLE}/{SAMPLE}-t2w.nii.gz", os.remove, "no such file"),
        (f"data/{SAMPLE}/{SAMPLE}-t2w.nii.gz", lambda p: os.truncate(p, 5000), "cannot be read"),
        (f"data/{SAMPLE}/{SAMPLE}-t1c.nii.gz", lambda p: rewrite(p, np.flip), "not those that"),
        (f"labels/{SAMPLE}-seg.nii.gz", lambda p: rewrite(p, np.flip), "of the same case"),
        ("data/.DS_Store", lambda p: p.touch(), "no prepared scan"),
        (f"data/{SAMPLE}/{SAMPLE}-seg.nii.gz", lambda p: p.touch(), "no prepared scan"),
        ("labels/cases", shutil.rmtree, "brain.nii.gz: no such file"),
        ("labels/preparation.json", os.remove, "incomplete"),
        ("study.yaml", lambda p: p.write_text(f"{STUDY}\nseed: 1"), "another study"),
    ],
)
def test_sanity_check_finds_damage(site, name, damage, cause):
    samples = read_index(site / "labels")[1]
    damage(site / name.format(sample=samples[1][1].name))
    with pytest.raises(InputError, match=cause):
        tasks.sanity_check(**prepared_in(site))


def test_statistics_give_a_band_and_withhold_it_for_too_few_patients(site, raw):
    found = statistics(site, prepared_in(site))
    assert (found["cases"], found["conditions"]) == ({"at_least": 5, "below": 10}, 2)
    (raw / "cohort.csv").write_text("case,patient\nPhantom-00000,a\nPhantom-00001,a")
    assert statistics(site, prepare(site, raw))["cases"] is None
    bands = [tuple(_band(count).values()) for count in (1, 9, 10, 271, 5000)]
    assert bands == [(1, 5), (5, 10), (10, 20), (200, 500), (1000, None)]


def test_a_cpu_prints_its_projection_and_stops_if_that_is_too_long(
    run, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("segrely.app.pipeline.predict.worker_count", lambda *_: 1)
    clock = SimpleNamespace(monotonic=iter([0, 900]).__next__)
    monkeypatch.setattr("segrely.app.pipeline.predict.time", clock)
    caplog.set_level(logging.INFO, "segrely")
    with pytest.raises(InputError, match=r"(?s)passes the limit of 2 hours.*--gpus all"):
        infer(run.site, tmp_path / "out")
    assert "Projected time on this CPU: 2:30:00 for 10 samples" in caplog.text
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 1


def test_masks_only_leaves_just_what_the_brats_metrics_pair_with_our_labels(run, tmp_path):
    out = infer(run.site, tmp_path / "out", "masks_only: true")
    masks = {re.fullmatch(r".*(\d{5}-\d{3})\.nii\.gz", path.name)[1] for path in out.iterdir()}
    labels = " ".join(path.name for path in (run.site / "labels").iterdir())
    references = re.findall(r"(\d{5}-\d{3})-seg\.nii\.gz", labels)
    assert sorted(masks) == sorted(references)
    assert len(masks) == 10
    assert file_bytes(out).items() <= file_bytes(run.predictions).items()


def test_a_brats_container_that_writes_masks_alone_is_scored_in_any_study(run, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    for case in (run.site / "data").iterdir():
        flair = nib.load(case / f"{case.name}-t2f.nii.gz")
        bright = flair.get_fdata() > np.percentile(flair.get_fdata(), 99)
        mask = nib.Nifti1Image(2.0 * bright, flair.affine, flair.header)
        nib.save(mask, out / f"{case.name}.nii.gz")
    sent = sections_of(evaluate(run.site, out, tmp_path, "predictors: [ensemble]"))["scores"]
    assert sent["single"]["clean"]["WT"]["dice"]["n"] == 5
    scores = yaml.safe_load((tmp_path / "local/results.yaml").read_text())["scores"]
    clean = scores["single"]["clean"]["WT"]
    assert clean["dice"]["n"] == 5
    assert clean["dice"]["mean"] > scores["single"]["bias-0.8"]["WT"]["dice"]["mean"] > 0
    assert clean["ece"]["reason"] == "no_probabilities"


def test_the_metrics_refuse_another_preparation_and_never_lower_min_cases(run, tmp_path):
    with pytest.raises(InputError, match="another study"):
        evaluate(run.site, run.predictions, tmp_path, "preset: quick")
    assert evaluate(run.site, run.predictions, tmp_path, "min_cases: 1")["study"]["min_cases"] == 5


def test_the_entry_point_exits_with_2_and_no_traceback_for_bad_input(site):
    (site / "study.yaml").write_text("sead: 1")
    options = [f"--{mount}={path}" for mount, path in prepared_in(site).items()]
    command = [sys.executable, "-m", "segrely.app.cubes", "prep", "sanity_check", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Did you mean 'seed'" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_heartbeat_speaks_for_a_busy_task_and_not_for_one_that_hangs(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "segrely")
    with heartbeat(0.05):
        deadline = time.monotonic() + 30
        while not caplog.records and time.monotonic() < deadline:
            pass
    assert "Still working" in caplog.text
    caplog.clear()
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    with heartbeat(0.05):
        time.sleep(0.3)
    assert not caplog.records


def test_the_submission_is_sent_even_where_the_parameters_ask_for_the_results(run, tmp_path):
    sent = evaluate(run.site, run.predictions, tmp_path, "output: results")
    assert sent == yaml.safe_load((tmp_path / "local/submission.yaml").read_text())
    assert "scores" not in sent
    assert "scores" in yaml.safe_load((tmp_path / "local/results.yaml").read_text())


def test_masks_with_label_4_are_scored_by_the_parameter_or_by_the_models_own_word(run, tmp_path):
    masks = tmp_path / "masks"
    masks.mkdir()
    for path in (run.site / "labels").glob("*-seg.nii.gz"):
        copy = shutil.copy(path, masks / path.name.replace("-seg", ""))
        rewrite(copy, lambda labels: labels + (labels == 3).astype(np.uint8))

    def least_dice(parameters):
        sent = sections_of(evaluate(run.site, masks, tmp_path, parameters))
        scores = sent["scores"]["single"]["clean"]
        return min(scores[region]["dice"]["mean"] for region in scores)

    with pytest.raises(InputError, match="label 4"):
        least_dice("")
    assert least_dice("pred_scheme: brats2021") == 1
    written(masks / "predictions.yaml", "Pred-Scheme: BraTS2021")
    assert least_dice("pred_scheme: msd") == 1
    assert app.check(masks).startswith("No problem")
    written(masks / "predictions.yaml", "pred_scheme: mine")
    with pytest.raises(InputError, match=r"predictions\.yaml: 'mine' is not a label scheme"):
        least_dice("")
