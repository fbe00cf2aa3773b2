"""Stored work has version 1 of the corruptions. It goes on so, and never mixes with version 2."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from segrely import app
from segrely.app.benchmark.kit import open_kit
from segrely.app.pipeline.label_sets import open_labels
from segrely.core.task.brats import BRATS
from segrely.schemas.study import load_study
from tests.helpers import file_bytes
from tests.stored.programs import cube, read
from tests.stored.version1.test_stored import assert_same_rows, in_version_1, raised, take_replaced

pytestmark = pytest.mark.usefixtures("in_copy")


def version_of(site):
    return read(f"{site}/labels/preparation.json")["study"]["corruptions_version"]


def checksums(site):
    samples = pd.read_csv(f"{site}/labels/samples.csv")
    return samples.set_index(["case", "condition"])["checksum"].sort_index()


def assert_stored_bytes(found, stored):
    """But for the journals, whose checksums are new, and the default of `min_cases`."""
    new, old = file_bytes(found), file_bytes(stored)
    assert new.keys() == old.keys()
    for name, content in old.items():
        if Path(name).name.startswith(".written"):
            assert read(found / name)["entries"] == read(stored / name)["entries"]
        elif Path(name).name == "preparation.json":
            assert read(found / name) == raised(stored / name)
        else:
            assert new[name] == content, name


@pytest.fixture
def version_2():
    Path("two.yaml").write_text(Path("study.yaml").read_text() + "corruptions_version: 2\n")
    return "two.yaml"


@pytest.mark.parametrize(
    ("raw", "study", "site"),
    [("raw", "study.yaml", "site"), ("organ/raw", "organ.yaml", "organ/site")],
)
def test_version_1_gives_the_stored_bytes(raw, study, site):
    assert_stored_bytes(app.prepare(raw, out="new", study=in_version_1(study)), Path(site))


def test_the_paper_preset_gives_the_stored_bytes():
    """The receipts among the labels seal the bytes of the scans."""
    new = app.prepare("raw/Phantom-00000", out="new", study="paper")
    assert_stored_bytes(new / "labels", Path("site-paper/labels"))


def test_a_new_standard_site_differs_under_bias_alone():
    app.prepare("raw/Phantom-00000", out="new")
    new, old = checksums("new"), checksums("site-standard")
    assert [condition for _, condition in new.index[new != old]] == [
        "bias-0.3",
        "bias-0.5",
        "bias-0.8",
    ]
    with pytest.raises(app.InputError, match=r"(?s)with version 2 .*`corruptions_version: 2`"):
        open_labels(Path("new"), load_study("paper"), None, BRATS)


def test_old_labels_take_a_study_that_names_no_version_and_refuse_version_2(version_2):
    assert (
        open_labels(
            Path("site-standard"), load_study("standard"), None, BRATS
        ).study.corruptions_version
        == 1
    )
    with pytest.raises(app.InputError, match=r"(?s)with version 1 .*`corruptions_version: 1`"):
        app.evaluate("predictions", labels="site/labels", out="new", study=version_2)
    site = "--data_path=site/data --labels_path=site/labels"
    assert "version 1" in cube(f"prep sanity_check {site} --parameters_file={version_2}", status=2)


def test_a_stopped_site_that_gains_a_case_stays_in_version_1(stored, caplog):
    Path("site/labels/preparation.json").unlink()
    for path in Path("raw-lyon/Phantom-00005").iterdir():
        Path("raw", path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, Path("raw", path.parent.name))
    app.prepare("raw", out="site", study="study.yaml")
    assert "version 1 of the corruptions, and keeps it" in caplog.text
    assert file_bytes(Path("site/data")).items() > file_bytes(stored / "site/data").items()
    assert take_replaced("site/labels", stored) == {Path("samples.csv")}
    fresh = app.prepare("raw", out="fresh", study=in_version_1("study.yaml"))
    # The journals have no checksums of the files that were kept.
    assert_stored_bytes(Path("site"), fresh)
    for name in ("labels/.written.json", "labels/.written-data.json"):
        new, old = read(f"site/{name}"), read(fresh / name)
        assert (new["origin"], new["files"].keys()) == (old["origin"], old["files"].keys())


def test_no_site_is_replaced_by_another_version_of_itself(stored, version_2):
    with pytest.raises(
        app.InputError, match=r"(?s)no prediction would fit.*`corruptions_version: 1`"
    ):
        app.prepare("raw", out="site", study=version_2)
    assert file_bytes(Path("site")) == file_bytes(stored / "site")
    app.prepare("raw", out="new", study="study.yaml")
    with pytest.raises(app.InputError, match="`corruptions_version: 2`"):
        app.prepare("raw", out="new", study=in_version_1("study.yaml"))


def test_another_study_in_an_old_site_gets_version_2():
    assert version_of(app.prepare("raw", out="site", study="quick")) == 2


def test_old_predictions_are_neither_scored_nor_replaced_for_a_new_site(stored):
    app.prepare("raw", out="new", study="study.yaml")
    with pytest.raises(app.InputError, match="labels of the same preparation"):
        app.evaluate("predictions", labels="new/labels", out="scored")
    with pytest.raises(app.InputError, match="which would be lost"):
        app.predict("new/data", models="pair", out="predictions", device="cpu")
    assert file_bytes(Path("predictions")) == file_bytes(stored / "predictions")


@pytest.mark.slow
def test_a_new_study_equals_its_three_steps_and_meets_no_old_result():
    options = {"models": "third", "study": "study.yaml", "device": "cpu"}
    app.study("raw", out="new", **options)
    app.prepare("raw", out="steps", study="study.yaml")
    app.predict("steps/data", out="masks", **options)
    app.evaluate("masks", labels="steps/labels", out="scored")
    assert (
        version_of("steps") == read("new/local/results.yaml")["study"]["corruptions_version"] == 2
    )
    assert_same_rows("new/local/cases.csv", "scored/local/cases.csv")
    with pytest.raises(app.InputError, match="corruptions"):
        app.pool(["lagos/submission.yaml", "new/submission.yaml"], out="mixed")
    with pytest.raises(app.InputError, match="corruptions"):
        app.compare(["results", "new"], out="mixed")


@pytest.mark.slow
def test_an_audit_meets_the_samples_that_prepare_writes():
    app.audit("raw", models="third", out="audit", study="study.yaml", device="cpu")
    app.prepare("raw", out="new", study="study.yaml")
    app.predict("new/data", models="third", out="masks", masks_only=True, device="cpu")
    names = pd.read_csv("new/labels/samples.csv").set_index(["case", "condition"])["sample"]
    rows = pd.read_csv("audit/stability.csv").query("region == 'WT'")
    assert len(rows) == len(names)
    for row in rows.itertuples():
        masks = (f"masks/{names[row.case, c]}.nii.gz" for c in ("clean", row.condition))
        assert app.score(*masks, scheme="brats2023", pred_scheme="brats2023")["WT"][
            "dice"
        ] == pytest.approx(row.stability)


@pytest.mark.parametrize("name", ["prep", "metrics"])
def test_an_old_kit_needs_no_version_in_its_parameters(name):
    path = Path("kit", name, "workspace/parameters.yaml")
    path.write_text(path.read_text().replace("corruptions_version: 1\n", "preset: quick\n"))
    parameters = {cube.name: own for cube, own in open_kit(Path("kit")).parameters.items()}
    assert "corruptions_version" not in parameters[name]


def test_a_kit_cannot_prepare_one_version_and_score_another():
    path = Path("kit/metrics/workspace/parameters.yaml")
    path.write_text(path.read_text().replace("corruptions_version: 1", "corruptions_version: 2"))
    with pytest.raises(app.InputError, match="corruptions_version differs"):
        open_kit(Path("kit"))
