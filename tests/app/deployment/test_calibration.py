"""`calibrate`, `apply`, and what `flag` and `pool` make of them, against the files themselves."""

import json
import re
import shutil
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import ndimage, special
from sklearn.linear_model import LogisticRegression

from segrely import app
from segrely.app.deployment.new_predictions import UNNAMED_WEIGHTS
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.schemas.study import load_study
from segrely.schemas.tables import read_table
from tests.helpers import drawing_figures, load, reorient, save

SHAPE, AFFINE = (20, 18, 14), np.diag([2.0, 3.0, 2.5, 1.0])
VOXEL_ML, COUNT, ALPHA = 0.015, 12, 0.2
STUDY = "preset: clean\ndecisions: none\nmin_cases: 3\ncalibration_curves: true\n"
CASES = [f"Zebedee{number:02d}" for number in range(COUNT)]


def write_case(root, number):
    """Nested shells, and a model that misplaces them and is too sure. The last has no label 3."""
    random = np.random.RandomState(number)
    centre, size = random.uniform(6, 8, (3, 1, 1, 1)), random.uniform(4.5, 6)
    radii = [np.linalg.norm(np.indices(SHAPE) - centre - shift, axis=0) for shift in (0, 0.5)]
    depths = [np.array([share * size - radius for share in (1, 0.75, 0.5)]) for radius in radii]
    depths[0][2] -= 9 * (number == COUNT - 1)
    z = 5 * depths[1] + random.normal(0, 1.5, SHAPE) + random.normal()
    true, mask = (np.uint8([0, 2, 1, 3])[(each > 0).sum(axis=0)] for each in (depths[0], z))
    save(root / f"labels/{CASES[number]}-seg.nii.gz", true, AFFINE)
    save(root / f"pred/{CASES[number]}.nii.gz", mask, AFFINE)
    for region, own in zip(BRATS.regions, special.expit(z), strict=True):
        save(root / f"pred/maps/single/{CASES[number]}-probability-{region}.nii.gz", own, AFFINE)


def evaluated(root):
    (root / "study.yaml").write_text(STUDY)
    app.evaluate(root / "pred", labels=root / "labels", out=root / "res", study=root / "study.yaml")
    return root / "res"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two sites of six patients, and one calibration on both."""
    root = tmp_path_factory.mktemp("calibration")
    for number in range(COUNT):
        write_case(root, number)
        write_case(root / "ab"[number % 2], number)
    results = [evaluated(root / site) for site in "ab"]
    report = app.calibrate(results, out=root / "cal", alpha=ALPHA, good_dice=0.3)
    app.apply(root / "pred", calibration=root / "cal", out=root / "out")
    fitted = yaml.safe_load((root / "cal/calibration.yaml").read_text())
    return SimpleNamespace(root=root, results=results, report=report, fitted=fitted)


def masks_of(root, pattern, labels):
    return np.array([np.isin(load(root / pattern.format(case)), labels) for case in CASES])


def sizes(masks):
    return masks.sum(axis=(1, 2, 3))


def risks(true, mask, inner, outer):
    """The bound that risk control keeps under alpha."""
    missed = sizes(true & ~outer)[sizes(true) > 0] / sizes(true)[sizes(true) > 0]
    return [(e.sum() + 1) / (e.size + 1) for e in (missed, sizes(inner & ~true) / sizes(mask))]


@pytest.mark.parametrize("region", BRATS.regions)
def test_what_apply_writes_is_what_the_formulas_give(run, region):
    labels, fitted = BRATS.region_labels[region], run.fitted["regions"][region]
    true, mask, inner, outer = (
        masks_of(run.root, name + ".nii.gz", labels)
        for name in ("labels/{}-seg", "pred/{}", "out/inner/{}", "out/outer/{}")
    )
    maps = f"maps/single/{{}}-probability-{region}.nii.gz"
    p = np.array([load(run.root / "pred" / maps.format(case)) for case in CASES])
    z, margins = special.logit(p), np.array([fitted[name]["value"] for name in ("inner", "outer")])
    own = [masks_of(run.root, f"out/regions/{{}}-{region}.nii.gz", n) for n in (3, (1, 2, 3))]
    assert np.array_equal(own, [mask & (z > margins[0]), mask | (z > -margins[1])])
    assert np.all([inner <= own[0], own[1] <= outer])
    assert max(risks(true, mask, *own)) <= ALPHA
    narrower = risks(true, mask, mask & (z > margins[0] - 0.5), mask | (z > 0.5 - margins[1]))
    assert all(risk > ALPHA for risk, margin in zip(narrower, margins[::-1], strict=True) if margin)

    band = np.array([ndimage.binary_dilation(each, iterations=2) for each in mask])
    oracle = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10)
    oracle.fit(z[band, None], true[band], np.repeat(1 / sizes(band), sizes(band)))
    temperature = fitted["temperature"]["value"]
    assert temperature == pytest.approx(1 / oracle.coef_.item(), rel=0.005)
    written = np.array([load(run.root / "out/calibrated" / maps.format(case)) for case in CASES])
    expected = special.expit(z / temperature)
    assert (written > expected - 1e-3).all()
    assert region != "ET" or np.allclose(written, expected, atol=1e-3)
    assert np.array_equal(masks_of(run.root, "out/calibrated/{}.nii.gz", labels), mask)

    ranges = pd.read_csv(run.root / "out/ranges.csv").query("region == @region")
    volumes, true_volumes = sizes(mask) * VOXEL_ML, sizes(true) * VOXEL_ML
    factor = np.exp(np.sort(np.abs(np.log((true_volumes + 1) / (volumes + 1))))[10])
    dice = 2 * sizes(true & mask) / (sizes(true) + sizes(mask))
    d = 2 * sizes(p * mask) / (sizes(p) + sizes(mask))
    assert ranges["case"].tolist() == CASES
    for column, values in {
        "volume_ml": volumes,
        "volume_low_ml": ((volumes + 1) / factor - 1).clip(0),
        "volume_high_ml": (volumes + 1) * factor - 1,
        "dice_floor": d - np.sort((d - dice) / (1.05 - d))[10] * (1.05 - d),
    }.items():
        assert ranges[column].to_numpy() == pytest.approx(values, abs=1e-3), column


def test_every_output_states_the_guarantees_and_names_no_case(run):
    for path in (run.report, run.root / "cal/calibration.yaml", run.root / "out/README.txt"):
        text = " ".join(path.read_text().split())
        for words in ("holds at least 80% of the true region", "voids it", "not a medical device"):
            assert words in text, path
        assert "Zebedee" not in text
    assert [run.fitted["regions"][r]["outer"]["patients"] for r in BRATS.regions] == [12, 12, 11]


def test_a_patient_counts_once_and_too_few_are_told_what_is_needed(run, tmp_path, cli):
    again = shutil.copytree(run.results[0], tmp_path / "again")
    code, _, err = cli("calibrate", run.results[0], again, "--out", tmp_path / "cal")
    assert (code, "there are 6, and an alpha of 0.1 needs 9" in err) == (2, True)
    assert "3 more, or give --alpha 0.15" in err
    assert not (tmp_path / "cal").exists()
    for option, value in (("--alpha", "nan"), ("--condition", "blur-1"), ("--good-dice", 2)):
        assert option in cli("calibrate", again, "--out", tmp_path / "cal", option, value)[2]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("voxel_counts.npz", None, "Run `segrely evaluate` on the same predictions again"),
        ("voxel_counts.npz", lambda content: content[:-900], "it is damaged"),
        ("cases.csv", lambda content: content.replace(b"Zebedee01", b"Z"), "of other cases"),
        ("cases.csv", lambda content: content.replace(b",unknown,", b",True,"), "was trained on"),
    ],
)
def test_results_that_cannot_give_a_guarantee_are_refused(run, tmp_path, name, change, message):
    path = shutil.copytree(run.results[1], tmp_path / "res") / "local" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        app.calibrate([run.results[0], tmp_path / "res"], out=tmp_path / "cal")


def test_apply_refuses_what_the_calibration_is_not_of(run, tmp_path):
    def refuses(message, predictions, **changed):
        (file := tmp_path / "changed.yaml").write_text(yaml.dump(run.fitted | changed))
        with pytest.raises(InputError, match=message):
            app.apply(predictions, calibration=file, out=run.root / "out")

    own = shutil.copytree(run.root / "a/pred", tmp_path / "pred")
    refuses("calibrated already", run.root / "out/calibrated")
    refuses("would replace it", run.root / "out/inner", unit="mm")
    refuses("no probabilities of the predictor ensemble", own, predictor="ensemble")
    refuses("it is damaged", own, regions={"WT": run.fitted["regions"]["WT"]})
    model = {"members": 1, "passes": {"single": 1}, "mirroring": False, "device": "cpu"}
    model |= {"average": "probabilities", "variant": None, "seed": None}
    manifest = {"format_version": 1, "samples": {}, **model, "weight_hashes": ["a" * 64]}
    (own / "maps/manifest.json").write_text(json.dumps(manifest))
    refuses(r"not made as .*\(weight_hashes\)", own, inference=model | {"weight_hashes": ["b"]})
    task = {"channels": ["CT=ct"], "regions": ["WT=1", "TC=2", "ET=3"]}
    refuses("another task than the calibration", own, task=task)
    assert (run.root / "out/ranges.csv").exists()


def test_flag_takes_a_calibration_as_it_takes_the_results(run, tmp_path):
    app.calibrate(run.results[0], out=tmp_path, alpha=0.3, good_dice=0)
    found, expected = (
        app.flag(run.root / "pred", calibration=each, false_alarms=0.3, good_dice=0)
        for each in (tmp_path, run.results[0])
    )
    rows, exact = (pd.DataFrame(each.pop("cases")) for each in (found, expected))
    assert found == expected
    assert rows.drop(columns="p").equals(exact.drop(columns="p"))
    assert (rows["p"] >= exact["p"]).all()
    assert rows["flagged"].equals(rows["p"] <= 0.3)
    assert 0 < rows["flagged"].sum() < COUNT
    summary = yaml.safe_load((tmp_path / "calibration.yaml").read_text())["signals"]["uncertainty"]
    values = sorted(rows.loc[rows["case"].isin(CASES[::2]), "value"])
    assert [c["value"] for c in summary["cuts"]] == [values[c["rank"] - 1] for c in summary["cuts"]]
    with pytest.raises(InputError, match=r"Give --false-alarms 0\.2 or 0\.3 or 0\.5"):
        app.flag(run.root / "pred", calibration=tmp_path)


def test_every_sum_of_a_curve_leaves_on_the_grid_that_the_manual_states(run):
    manual = (Path(__file__).parents[3] / "docs/privacy.md").read_text()
    step = Decimal(re.search(r"Every sum is rounded up to a multiple of (\d\.\d+)", manual)[1])
    curves = yaml.safe_load((run.results[0] / "submission.yaml").read_text())["curves"]
    rows = [row.split(",") for row in curves["rows"]]
    assert {row[1] for row in rows} == {"temperature", "outer", "inner", "volume", "dice"}
    assert {Decimal(each) % step for row in rows for each in row[3].split("/")} == {0}


def test_pool_fits_a_calibration_from_submissions_alone(run, tmp_path):
    sent = [
        shutil.copy(results / "submission.yaml", tmp_path / f"{number}.yaml")
        for number, results in enumerate(run.results)
    ]
    page = app.pool(sent, out=tmp_path / "pooled", alpha=0.25).read_text()
    assert "This is the mixture guarantee" in page
    assert "holds neither for one given site" in page
    app.apply(run.root / "pred", calibration=tmp_path / "pooled", out=tmp_path / "out")
    rows = read_table(tmp_path / "out/ranges.csv", ["note"])
    assert all("of the 2 pooled sites, and not elsewhere" in row["note"] for row in rows)
    assert "needs at least 3 sites, or 7 for useful" in (tmp_path / "out/README.txt").read_text()
    pooled = yaml.safe_load((tmp_path / "pooled/calibration.yaml").read_text())["regions"]
    for region, labels in BRATS.region_labels.items():
        own = run.fitted["regions"][region]["temperature"]["value"]
        assert pooled[region]["temperature"]["value"] == pytest.approx(own, rel=0.05)
        given = (masks_of(run.root, f"{n}.nii.gz", labels) for n in ("labels/{}-seg", "pred/{}"))
        made = (masks_of(tmp_path, f"out/{n}/{{}}.nii.gz", labels) for n in ("inner", "outer"))
        # The second site adds a loss of 1, and a patient.
        count = pooled[region]["outer"]["patients"]
        assert (risks(*given, *made)[0] * (count + 1) + 1) / (count + 2) <= 0.25
        assert pooled[region]["outer"]["value"] < 12
    with pytest.raises(InputError, match="`segrely pool` wrote it"):
        app.flag(run.root / "pred", calibration=tmp_path / "pooled")
    document = yaml.safe_load(sent[0].read_text())
    document["curves"]["rows"][1] += "1/9"
    sent[0].write_text(yaml.dump(document))
    with pytest.raises(InputError, match="no patients could give the curve outer of WT"):
        app.pool(sent, out=tmp_path / "pooled")


def test_only_a_study_that_asks_for_curves_gets_another_hash(tmp_path):
    studies = []
    for line in ("", "calibration_curves: false", "calibration_curves: true"):
        (tmp_path / "study.yaml").write_text(f"preset: clean\n{line}")
        studies.append(load_study(tmp_path / "study.yaml"))
    assert studies[0].as_document() == studies[1].as_document()
    assert "calibration_curves" not in studies[0].as_document()
    assert len({study.preparation_hash for study in studies}) == 1
    assert studies[0].analysis_hash == studies[1].analysis_hash != studies[2].analysis_hash


def test_masks_alone_of_disjoint_regions_get_margins_on_their_own_grid(run, tmp_path):
    names = {"=a, <b>$\\x$": 1, "../肝": 2, "rare": 3}
    (task := tmp_path / "task.yaml").write_text(yaml.dump({"channels": ["CT"], "labels": names}))
    for case in CASES:
        for name in (f"labels/{case}-seg.nii.gz", f"pred/{case}.nii.gz"):
            labels = np.uint8([0, 1, 2, 1])[load(run.root / name).astype(int)]
            reorient(save(tmp_path / name.replace("-seg", ""), labels, AFFINE), "SLA")
    results = tmp_path / "res"
    app.evaluate(tmp_path / "pred", labels=tmp_path / "labels", out=results, task=task)
    with drawing_figures():
        page = app.calibrate(results, out=tmp_path / "cal", alpha=ALPHA).read_text()
    assert "The outer mask of rare has no useful bound: it needs 4 patients" in page
    assert "<b>$" not in page
    (tmp_path / "pred/cut.nii.gz").write_bytes((tmp_path / name).read_bytes()[:-40])
    out = app.apply(tmp_path / "pred", calibration=tmp_path / "cal", out=tmp_path / "out").parent
    assert "So it did not run" in (out / "README.txt").read_text()
    assert "So it did not run" not in (run.root / "out/README.txt").read_text()
    for name in ("inner", "outer"):
        made, given = (
            nib.load(each / f"{case}.nii.gz") for each in (out / name, tmp_path / "pred")
        )
        assert (made.shape, made.affine.tolist()) == (given.shape, given.affine.tolist())
    for label, spelled in ((1, "a_b_x"), (2, "__2")):
        true, mask, inner = (
            masks_of(tmp_path, f"{n}/{{}}.nii.gz", label) for n in ("labels", "pred", "out/inner")
        )
        outer = masks_of(out, f"regions/{{}}-{spelled}.nii.gz", (1, 2, 3))
        # The rare region may lie anywhere, so in the label map it shares each voxel of the others.
        assert np.array_equal(masks_of(out, "outer/{}.nii.gz", 4) & outer, outer)
        assert outer.mean() < 0.5
        assert max(risks(true, mask, inner, outer)) <= ALPHA
        assert np.all([inner <= mask, mask <= outer])
    rows = read_table(out / "ranges.csv", ["case"])
    assert {row["region"] for row in rows} == set(names)
    assert {(r["volume_ml"], r["note"]) for r in rows[-3:]} == {
        ("", f"the mask is unreadable; {UNNAMED_WEIGHTS}")
    }
    assert not (out / "calibrated").exists()
    assert len(list((out / "regions").iterdir())) == 3 * COUNT
