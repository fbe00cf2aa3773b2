"""Files of version 1 open whole. A later version may add keys and columns, but lose none."""

import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from segrely import app
from segrely.app import benchmark
from segrely.schemas.results.sections import COMPARISON_SECTIONS, RESULT_SECTIONS
from tests.helpers import as_plain_maps
from tests.stored.programs import cube, names_in, read

pytestmark = pytest.mark.usefixtures("in_copy")

# For numbers from the stored voxels, and for those from a network, which may run on another CPU.
EXACT, RUN_AGAIN = 1e-6, 1e-2
# Version 1's intervals of a mean were too narrow, and those that left a site gave patients away.
INTERVALS = {f"{name}_{end}" for name in ("mean", "percent", "rho") for end in ("low", "high")}
# So were its standard errors where patients have unequal numbers of values, and a typical site's.
INTERVALS |= {"se", "clean_se", "covariance", "rough", "low", "high"}
# So did its rank tests, and the digits of some curves.
BLUNTED = {*INTERVALS, "p", "p_holm", "test", "oracle", "strata", "warning_risk"}


def assert_includes(found, expected, place=(), corrected=frozenset()):
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key in expected.keys() - {"segrely_version", "format_version", *corrected}:
            assert_includes(found[key], expected[key], (*place, key), corrected)
    elif isinstance(expected, list):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_includes(*pair, (*place, number), corrected)
    elif place[-1:] == ("seen_in_training",):
        assert (found, expected) == ("unknown", 0), (
            place
        )  # Nothing names the demo's training cases.
    elif not isinstance(expected, float):
        assert found == expected, place
    elif found != expected:
        assert found == pytest.approx(expected, rel=1e-5, abs=EXACT, nan_ok=True), place


def assert_same_rows(found, expected, tolerance=EXACT, corrected=()):
    found, expected = (t if type(t) is pd.DataFrame else pd.read_csv(t) for t in (found, expected))
    assert len(expected)
    if "seen_in_training" in expected:  # These files hold False where nothing told.
        expected = expected.replace({"seen_in_training": {False: "unknown"}})
    columns = expected.columns.drop(["format_version", *corrected], errors="ignore")
    pd.testing.assert_frame_equal(
        found[columns], expected[columns], check_dtype=False, rtol=tolerance, atol=tolerance
    )


def assert_same_images(found, expected, tolerance, old_names=None):
    """Each image of the folder `found` is that of `expected`. Returns their number."""
    paths = list(Path(found).rglob("*.nii.gz"))
    for path in paths:
        name = str(path.relative_to(found))
        name = re.sub(r"BraTS-REL-\d+-\d+", lambda m: old_names[m[0]], name) if old_names else name
        new, old = nib.load(path), nib.load(expected / name)
        assert np.array_equal(new.affine, old.affine), path
        apart = np.abs(new.get_fdata() - old.get_fdata()) > tolerance(old)
        # A label may fall the other way at a tie.
        assert apart.sum() <= (old.get_data_dtype() == np.uint8), path
    return len(paths)


def files_in(folder):
    return {path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()}


def raised(index):
    """A stored `preparation.json`, with today's default of `min_cases` for the earlier one."""
    stored = read(index)
    if stored["study"]["min_cases"] == 5:
        stored["study"]["min_cases"] = 10
    return stored


def take_replaced(folder, stored):
    """Remove what a run set aside, which must be the stored bytes. Returns the names."""
    aside = Path(folder, ".replaced/1")
    names = files_in(aside)
    for name in names:
        assert (aside / name).read_bytes() == (stored / folder / name).read_bytes(), name
    shutil.rmtree(aside)
    return names


def assert_close_differences(found, expected):
    """Those of `comparison.yaml`, whose moments may be coarser than they were."""
    cells = dict(COMPARISON_SECTIONS["differences"].cells(found))
    for place, cell in COMPARISON_SECTIONS["differences"].cells(expected):
        # As far as one patient's value moves each, if it moves by a step.
        step, n = 10 if place[-1].startswith("hd95") else 0.1, cell["n"] or 1
        for name, apart in (("mean", step / n), ("sd", step / max(n - 1, 1) ** 0.5)):
            if cell.get(name) is not None:
                # Of a distance's SD, two digits leave.
                close = pytest.approx(
                    cell[name], abs=apart, rel=0.05 * ((name, step) == ("sd", 10))
                )
                assert cells[place][name] == close, (*place, name)


def in_version_1(study):
    """The path of that study file with the line that asks for version 1's corruptions."""
    path = Path(f"version-1-{study}")
    path.write_text(Path(study).read_text() + "corruptions_version: 1\n")
    return path


def one_step(image):
    """A corrupted voxel may round the other way on another CPU. Only those have a slope."""
    return 0 if image.dataobj.slope == 1 else 1.5 * image.dataobj.slope


@pytest.mark.parametrize(
    ("raw", "study", "site"),
    [("raw", "study.yaml", "site"), ("raw/Phantom-00001", "every-kind.yaml", "site-every-kind")],
)
def test_a_study_file_and_a_raw_cohort_give_the_same_hashes_and_voxels(stored, raw, study, site):
    app.prepare(raw, out="new", study=in_version_1(study))
    old = stored / site
    assert_includes(read("new/labels/preparation.json"), raised(old / "labels/preparation.json"))
    # A new site's sample names follow its content.
    now, then = (
        pd.read_csv(Path(root, "labels/samples.csv")).sort_values(
            ["case", "condition"], ignore_index=True
        )
        for root in ("new", old)
    )
    names = dict(zip(now["sample"], then["sample"], strict=True))
    assert assert_same_images("new", old, one_step, names) == len(list(old.rglob("*.nii.gz")))
    assert_same_rows(now, then.drop(columns=["sample", "checksum"]), 1e-4)


def test_preparing_again_loses_nothing_and_mends_what_was_lost(stored):
    min(Path("site/data").glob("*/*-t1c.nii.gz")).unlink()
    cube(
        "prep prepare --data_path=raw --labels_path=raw --output_path=site/data "
        "--output_labels_path=site/labels --report_file=report.yaml "
        "--parameters_file=kit/prep/workspace/parameters.yaml"
    )
    assert files_in("site") >= files_in(stored / "site")
    assert assert_same_images("site", stored / "site", one_step)
    samples = pd.read_csv(stored / "site/labels/samples.csv").drop(columns="checksum")
    assert_same_rows("site/labels/samples.csv", samples, 1e-4)


def test_the_prep_cube_checks_and_counts_the_site():
    site = "--data_path=site/data --labels_path=site/labels"
    site += " --parameters_file=kit/prep/workspace/parameters.yaml"
    cube(f"prep sanity_check {site}")
    cube(f"prep statistics {site} --output_path=new.yaml")
    assert_includes(read("new.yaml"), read("statistics.yaml"))
    first, second, *_ = sorted(Path("site/data").glob("*/*-t1c.nii.gz"))
    shutil.copy(first, second)
    assert second.parent.name in cube(f"prep sanity_check {site}", status=2)


def test_predicting_again_loses_nothing_and_mends_what_was_lost(stored):
    min(Path("predictions").glob("*.nii.gz")).unlink()
    max(Path("predictions/maps/ensemble").glob("*.nii.gz")).unlink()
    cube(
        "model infer --data_path=site/data --additional_files=pair --output_path=predictions "
        "--parameters_file=kit/model/workspace/parameters.yaml"
    )
    # The maps are now log-odds under other names, and version 1's may have been edited.
    aside = take_replaced("predictions", stored)
    assert all(re.search(r"-(WT|TC|ET)\.nii\.gz$|\.json$", name.name) for name in aside)
    old, _ = stored / "predictions", as_plain_maps(Path("predictions"))
    assert files_in("predictions") >= files_in(old)
    assert assert_same_images("predictions", old, lambda image: RUN_AGAIN)
    new, old = read("predictions/maps/manifest.json"), read(old / "maps/manifest.json")
    assert new["weight_hashes"] == old["weight_hashes"]
    for name, sample in old["samples"].items():
        assert new["samples"][name]["checksum"] == sample["checksum"]
        for region, dice in sample["member_dice"].items():
            assert new["samples"][name]["member_dice"][region] == pytest.approx(dice, abs=0.1)


def test_predictions_give_the_same_results():
    cube(
        "metrics evaluate --predictions=predictions --labels=site/labels --output_path=lyon.yaml "
        "--local_outputs_path=new --parameters_file=kit/metrics/workspace/parameters.yaml"
    )
    tables = sorted(Path("results/local").glob("*.csv"))
    assert Path("results/local/cases.csv") in tables
    for table in tables:
        new, old = pd.read_csv(f"new/{table.name}"), pd.read_csv(table)
        if table.stem == "summary":
            new = new[new["metric"].isin(old["metric"])].reset_index(drop=True)
        if table.stem == "rise":
            # Version 1 compared different cases where a corruption invents or loses a region.
            is_alike = (new["n"] == old["n"]) & (new["n"] == old["clean_n"])
            assert is_alike.mean() > 0.5
            new, old = new[is_alike], old[is_alike]
        assert_same_rows(new, old, corrected=INTERVALS)
    assert read("lyon.yaml") == read("new/submission.yaml")
    new, old = read("new/results.yaml"), read("results/results.yaml")
    assert_includes(new, old, corrected={*BLUNTED, "rise"})
    for predictor, conditions in old["rise"].items():
        for condition, regions in conditions.items():
            assert_includes(new["rise"][predictor][condition]["WT"], regions["WT"], (), BLUNTED)
    assert_includes(read("new/provenance.json"), read("results/local/provenance.json"))


def test_new_results_pool_with_stored_ones():
    app.evaluate("plain/masks-pair", labels="raw", out="pair", study="plain.yaml")
    assert_same_rows("pair/local/cases.csv", "plain/pair/local/cases.csv")
    app.pool(["pair/local/results.yaml", "plain/lagos/results.yaml"], out="mixed")
    pooled = read("mixed/pooled.yaml")["scores"]
    assert pooled["single"]["clean"]["WT"]["dice"]["sites"] == 2
    # Random effects weigh each site by its standard error, and the new site has repeat scans.
    corrected = {*INTERVALS, "random_effects"}
    assert_includes(pooled, read("plain/pooled/pooled.yaml")["scores"], corrected=corrected)
    app.pool(["pair/submission.yaml", "plain/lagos/results.yaml"], out="mixed")
    dice = read("mixed/pooled.yaml")["scores"]["single"]["clean"]["WT"]["dice"]["mean"]
    assert dice == pytest.approx(pooled["single"]["clean"]["WT"]["dice"]["mean"], abs=1e-4)


def test_evaluating_into_the_store_keeps_good_cases_and_sees_a_changed_one(stored):
    lost = read("site/labels/samples.csv")[0]
    Path("predictions", f"{lost['sample']}.nii.gz").unlink()
    Path("results/local/cases.csv").unlink()
    app.evaluate("predictions", labels="site/labels", out="results")
    new, old = (pd.read_csv(Path(root, "results/local/cases.csv")) for root in (".", stored))
    changed = (old["case"] == lost["case"]) & (old["condition"] == lost["condition"])
    assert set(new[changed]["status"]) == {"missing"}
    assert_same_rows(new[~changed], old[~changed])


def test_studying_into_the_store_gives_the_same_cases(stored, monkeypatch):
    min(Path("studied/local/.work").glob("*.case")).unlink()
    Path("studied/local/cases.csv").unlink()
    app.study("raw", models="third", out="studied", study="study.yaml", device="cpu")
    new, old = (pd.read_csv(Path(root, "studied/local/cases.csv")) for root in (".", stored))
    # Version 1's 16 bits tied all sure voxels, so its rankings are corrected.
    ranked = [name for name in old if name.startswith(("auroc", "aurc", "capture"))]
    assert_same_rows(new, old, RUN_AGAIN, corrected=ranked)

    def unrounded(inside, outside, *_):
        return ((inside / outside).log().clamp(-31, 31) * 1024).floor().nan_to_num().short()

    monkeypatch.setattr("segrely.model.passes.reduction.stored_log_odds", unrounded)
    study = in_version_1("study.yaml")
    exact = app.study("raw", models="third", out="exact", study=study, device="cpu")
    exact = pd.read_csv(exact.with_name("cases.csv"))
    for name in ("auroc", "aurc"):
        errors = [(each[name] - exact[name]).abs().max() for each in (new, old)]
        assert errors[0] < errors[1] / 4


def test_results_and_a_comparison_pool_as_they_did(stored):
    app.pool(manifest="sites.csv", out="pooled", show=["third"])
    new, old = read("pooled/pooled.yaml"), read(stored / "pooled/pooled.yaml")
    # Version 1 ranked first the model that sent nothing from one site.
    assert [row["model"] for row in old.pop("ranking")["models"]] == ["third", "pair"]
    assert [row["model"] for row in new["ranking"]["models"]] == ["pair"]
    assert new["ranking"]["incomplete"] == {"third": ["lagos"]}
    # The test of a typical site's effect goes with its interval.
    for name in ("change", "rise", "paired", "robustness"):
        for _, cell in RESULT_SECTIONS[name].cells(old["models"]["pair"][name]):
            cell.get("random_effects", {}).pop("p", None)
    assert_includes(new, old, (), INTERVALS)
    new, old = (pd.read_csv(Path(root, "pooled/sites.csv")) for root in (".", stored))
    new = new[new["metric"].isin(old["metric"])].reset_index(drop=True)
    assert_same_rows(new, old, corrected=INTERVALS)


def test_results_compare_as_they_did(stored):
    app.compare(["results", "studied"], out="compared")
    new, old = (read(Path(root, "compared/comparison.yaml")) for root in (".", stored))
    assert_includes(new, old, (), {*BLUNTED, "mean", "sd"})
    assert_close_differences(new["differences"], old["differences"])
    for name in ("compared/local/comparison.csv", "compared/local/ranking.csv"):
        assert_same_rows(name, stored / name, corrected=INTERVALS)


def test_results_give_the_same_gaps():
    gaps = {
        "groups": app.gap("studied", source_group="old", target_group="new"),
        "sites": app.gap("studied/results.yaml", "lagos.yaml", allow_unmatched=True),
    }
    assert_includes(gaps, read("gaps.json"))


def test_results_flag_the_same_cases():
    app.flag("predictions", calibration="results", out="new.csv", false_alarms=0.4, good_dice=0.3)
    assert_same_rows("new.csv", "flags.csv")


def test_the_model_card_names_the_weights_that_run():
    app.predict("raw/Phantom-00000", models="trained", out="new", device="cpu")
    (member,) = read("trained/model_card.json")["ensembles"]["seeds"]
    assert read("new/maps/manifest.json")["weight_hashes"] == [member["sha256"]]
    with Path("trained", member["checkpoint"]).open("ab") as weights:
        weights.write(b"changed")
    with pytest.raises(app.InputError, match=r"not the file that model_card\.json lists"):
        app.predict("raw/Phantom-00000", models="trained", out="other", device="cpu")


def test_the_splits_know_a_training_case_by_its_voxels():
    case = next(c["case"] for c in read("trained/local/splits.json")["cases"] if c["fold"] != 0)
    Path("renamed").mkdir()
    for name in names_in(f"raw/{case}"):
        shutil.copy(f"raw/{case}/{name}", f"renamed/{name.replace(case, 'Stranger')}")
    with pytest.raises(app.InputError, match="trained on 1 of the 1 cases"):
        app.study("renamed", models="trained", out="new", device="cpu")


def test_training_again_keeps_the_card_and_the_splits(stored):
    Path("trained/model_card.json").unlink()
    settings = read(stored / "trained/model_card.json")["settings"]
    app.train("raw", out="trained", device="cpu", **settings)
    for name in ("trained/model_card.json", "trained/local/splits.json"):
        assert_includes(read(name), read(stored / name))


def test_the_kit_is_registered_with_its_hashes(capsys):
    options = {"name": "Trial", "url": "https://kit.invalid", "medperf": "./no-medperf"}
    for sif in (False, True):
        benchmark.register("kit", sif=sif, dry_run=True, **options)
    plans, files = capsys.readouterr().out, read("kit/kit.json")["files"]
    assert len(files) == 8
    for name, sha256 in files.items():
        assert f"https://kit.invalid/{name}" in plans
        assert f"-hash={sha256}" in plans
