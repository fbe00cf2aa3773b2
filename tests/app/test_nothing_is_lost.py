"""A second run of any command loses no file of the user's, and no results of other work."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.main import get_command

from segrely import app
from segrely.app import adapter, benchmark
from segrely.app.benchmark import rehearsing
from segrely.app.benchmark.entries import Registration
from segrely.app.benchmark.kit import open_kit
from segrely.app.cli import app as command_line
from segrely.app.cubes import tasks
from segrely.app.cubes import tasks as challenge
from segrely.app.cubes.description import CUBES
from segrely.core.errors import InputError
from tests.app.benchmark.conftest import build, medperf, podman, programs  # noqa: F401
from tests.helpers import load, rewrite
from tests.stored.unpacking import unpack
from tests.tiny import write_case, write_cohort
from tests.training import OPTIONS

OUT = Path("out")
CPU = {"device": "cpu", "workers": 1}
WRITE_NOTHING = {"check", "check-gpu", "gap", "cube sanity_check"}
# MedPerf makes its one file, and mounts it alone.
WRITE_NOTHING |= {"cube statistics"}


def bright(level=0.7):
    return [lambda scans, _: np.float32(scans[[3, 3, 3]] > level * scans[3].max())]


def predict_with_adapter(raw="raw", level=0.7):
    adapter.predict(raw, members=bright(level), out=OUT, workers=1)


def prepare_cube(raw="raw"):
    tasks.prepare(
        data_path=Path(raw),
        labels_path=Path(raw),
        parameters_file=Path("clean.yaml"),
        output_path=OUT / "data",
        output_labels_path=OUT / "labels",
        report_file=Path("report.yaml"),
    )


def infer_cube():
    tasks.infer(
        data_path=Path("raw"),
        parameters_file=Path("kit/model/workspace/parameters.yaml"),
        additional_files=Path("pair"),
        output_path=OUT,
    )


def evaluate_cube(masks="masks"):
    tasks.evaluate(
        predictions=Path(masks),
        labels=Path("raw"),
        parameters_file=Path("clean.yaml"),
        output_path=Path("sent.yaml"),
        local_outputs_path=OUT,
    )


def export(masks="converted-masks"):
    app.export(masks, converted="hospital/raw", dicom="hospital/pacs", out=OUT, workers=1)


def convert():
    options = {"atlas": "hospital/atlas.nii.gz", "key": "key.csv", "workers": 1}
    app.convert("hospital/pacs", out=OUT, **options)


def register(build_kit):
    """Its part in the kit. It takes turns with `build`, as an owner does."""
    kit = open_kit(build_kit(out=OUT))
    links = "https://kit.invalid", {}
    Registration(kit, "Trial", "A trial", *links, sif=False, model_only=False).write_configs()


def rehearse(build_kit):
    def run_task(stage, cube, task, image):
        for mount in task.outputs:
            path = stage.places[rehearsing._name(mount)]
            path = path if mount.is_file else path / "inner" / "written.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("by a container")
        return ""

    kit = Path("my kit") if Path("my kit").exists() else build_kit(out=Path("my kit"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rehearsing._Stage, "_run_task", run_task)
        benchmark.rehearse(kit, out=OUT, data="raw", engine="podman")


def collect(server):
    results = [
        {"id": n, "benchmark": 1, "dataset": n, "model": 1, "finalized": True}
        | {"results": yaml.safe_load(Path(site, "submission.yaml").read_text())}
        for n, site in enumerate(("lyon", "lagos"))
    ]
    named = [{"id": n, "name": f"name {n}", "is_valid": True, "reference_model": 1} for n in (0, 1)]
    records = dict.fromkeys(("benchmark", "dataset", "model"), named) | {"result": results}
    approved = [[0, 1, "APPROVED"], [1, 1, "APPROVED"]]
    server.set(records=records, associations={"dataset": approved, "model": []})
    benchmark.collect(1, out=OUT)


def apply(masks="audited/predictions", out=OUT):
    app.apply(masks, calibration="calibration", out=out, workers=1)


def evaluate(masks="masks", labels="raw", out=OUT, **options):
    app.evaluate(masks, labels=labels, out=out, workers=1, **options)


def study(raw="raw", model="third"):
    app.study(raw, models=model, out=OUT, study="clean", **CPU)


def predict(raw="raw", model="third", out=OUT):
    app.predict(raw, models=model, out=out, **CPU)


def audit(raw="raw", model="pair", **options):
    app.audit(raw, models=model, out=OUT, study="clean", false_alarms=0.2, **CPU, **options)


def flag(masks="audited/predictions"):
    app.flag(masks, calibration="calibration", out=OUT / "flags.csv", false_alarms=0.2)


def score(masks="masks", labels="raw"):
    app.score(labels, masks, out=OUT / "scores.csv", workers=1)


def pool(*folders, out=OUT):
    app.pool([f"{each}/submission.yaml" for each in folders or ("lyon", "lagos")], out=out)


def calibrate(*folders):
    app.calibrate(folders or "lyon", out=OUT, alpha=0.2, good_dice=0.2)


def prepare(raw="raw", out=OUT):
    app.prepare(raw, out=out, study="clean", workers=1)


def preview(case=None):
    app.preview("raw", out=OUT, study="clean", case=case)


QUICK = {
    "prepare": prepare,
    "score": score,
    "apply": apply,
    "flag": flag,
    "export": export,
    "preview": preview,
    "adapter": predict_with_adapter,
    "cube prepare": prepare_cube,
}
SLOW = {
    "evaluate": evaluate,
    "cube evaluate": evaluate_cube,
    "calibrate": calibrate,
    "pool": pool,
    "compare": lambda: app.compare(["lyon", "lyon-third"], out=OUT),
    "predict": predict,
    "study": study,
    "audit": lambda: audit(calibration="calibration"),
    "demo": lambda: app.demo(out=OUT, study="clean", cases=1, sites=1, **CPU),
    "convert": convert,
    "train": lambda: app.train("raw", out=OUT, **OPTIONS | {"epochs": 1, "seeds": 1}),
    "cube infer": infer_cube,
    "challenge": lambda: challenge.segment(
        input_path=Path("raw"), output_path=OUT, model_path=Path("third")
    ),
}
WITH_STAND_INS = {
    "benchmark build": lambda build_kit: build_kit(out=OUT),
    "benchmark rehearse": rehearse,
    "benchmark register": register,
    "benchmark collect": collect,
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    unpack(folder := tmp_path_factory.mktemp("inputs"), version=2)
    (folder / "clean.yaml").write_text("preset: clean\n")
    for masks, raw in (("masks", "raw"), ("converted-masks", "hospital/raw")):
        (folder / masks).mkdir()
        for path in (folder / raw).glob("*/*-seg.nii.gz"):
            shutil.copy(path, folder / masks / f"{path.parent.name}.nii.gz")
        other = shutil.copytree(folder / masks, folder / f"other-{masks}")
        for path in other.iterdir():
            rewrite(path, lambda labels: np.roll(labels, 1, 0))
    shutil.copytree(folder / "raw/Phantom-00000", folder / "fewer/Phantom-00000")
    return folder


@pytest.fixture(autouse=True)
def _among_the_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "copy"))


def contents(folder=OUT):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(run, words, folder=OUT):
    before = contents(folder)
    with pytest.raises(InputError, match=words):
        run()
    assert contents(folder) == before


def test_every_command_is_covered():
    commands = get_command(command_line).commands
    names = {*commands, *(f"benchmark {name}" for name in commands["benchmark"].commands)}
    names |= {f"cube {task.name}" for cube in CUBES.values() for task in cube.tasks}
    names = names - {"benchmark"} | {"adapter", "challenge"}
    assert names == {*QUICK, *SLOW, *WITH_STAND_INS, *WRITE_NOTHING}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in (*SLOW, *WITH_STAND_INS))]
)
def test_a_users_files_and_changes_outlast_a_second_run(name, request):
    def run():
        if name in WITH_STAND_INS:
            stand_in = "medperf" if name == "benchmark collect" else "build"
            return WITH_STAND_INS[name](request.getfixturevalue(stand_in))
        return (QUICK | SLOW)[name]()

    run()
    outputs = [p for p in sorted(contents()) if "/." not in str(p)]
    # Of `train`, the weights are the outputs, and `local` is nnU-Net's workspace.
    outputs = [p for p in outputs if name != "train" or "local" not in p.parts]
    folders = [Path(folder) for folder, _, _ in os.walk(OUT)]
    planted = [folder / file for folder in folders for file in ("mine.txt", ".mine", "mine.case")]
    for path in planted:
        path.write_text("mine")
    if "prepare" in name:
        # A model would take them for samples.
        assert_refused(run, "in the way")
    else:
        run()
    assert [path for path in planted if not path.exists() or path.read_text() != "mine"] == []
    for path in planted if "prepare" in name else ():
        path.unlink()

    if name == "convert":
        # A reference is there to be corrected, so that is kept without a stop.
        (reference,) = (path for path in outputs if path.name.endswith("-seg.nii.gz"))
        converted = reference.read_bytes()
        rewrite(reference, lambda labels: labels * (labels != 1))
        corrected = reference.read_bytes()
        run()
        assert reference.read_bytes() == corrected
        reference.write_bytes(converted)
        # They too would stop a case that must be converted again.
        for path in (path for path in planted if path.parent == reference.parent):
            path.unlink()
    guarded = [p for p in outputs if name != "convert" or p != reference]
    changed = max(guarded, key=lambda path: (path.suffix == ".gz", len(path.parts)))
    if changed.name.endswith(".nii.gz"):
        rewrite(changed, lambda values: (values == 0).astype(values.dtype))
    else:
        changed.write_bytes(changed.read_bytes() + b"\n# corrected by hand\n")
    before, corrected = set(contents()), changed.read_bytes()
    with pytest.raises(InputError, match="in the way"):
        run()
    assert changed.read_bytes() == corrected
    if name != "demo":  # Its earlier steps have run again.
        assert set(contents()) >= before

    changed.unlink()
    run()
    assert [path for path in outputs if not path.exists()] == []


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (prepare, lambda: prepare("fewer"), "Phantom-00001"),
        (prepare, lambda: prepare("raw-lyon"), "under the same names"),
        (score, lambda: score("other-masks"), "another model"),
        (score, lambda: score(labels="fewer"), "Phantom-00001"),
        (apply, lambda: apply("predictions"), "Phantom-00000"),
        (flag, lambda: flag("predictions"), "Phantom-00000"),
        (export, lambda: export("other-converted-masks"), "another model"),
        (preview, lambda: preview("Phantom-00001"), "Phantom-00000"),
        (predict_with_adapter, lambda: predict_with_adapter(level=0.5), "does not repeat"),
        (predict_with_adapter, lambda: predict_with_adapter("raw-lyon"), "under the same names"),
        (prepare_cube, lambda: prepare_cube("raw-lyon"), "under the same names"),
        slow(evaluate, lambda: evaluate("other-masks"), "another model"),
        slow(evaluate, lambda: evaluate(labels="fewer"), "Phantom-00001"),
        slow(study, lambda: study(model="pair"), "another model"),
        slow(study, lambda: study("raw-lyon"), "under the same names"),
        slow(study, evaluate, "another model"),
        slow(predict, lambda: predict(model="pair"), "another model"),
        slow(predict, predict_with_adapter, "another model"),
        slow(audit, lambda: audit(model="third"), "another model"),
        slow(audit, lambda: audit("fewer"), "Phantom-00001"),
        slow(calibrate, lambda: calibrate("lyon-third"), "another model"),
        slow(calibrate, lambda: calibrate("lagos"), "would be lost"),
        slow(pool, lambda: pool("lyon", "oslo"), "lagos"),
    ],
)
def test_the_results_of_other_work_are_not_replaced(first, second, words):
    first()
    assert_refused(second, words)


def test_the_refusal_names_the_way_on():
    prepare()
    assert_refused(lambda: prepare("fewer"), "delete out/labels/samples.csv")
    (OUT / "labels/samples.csv").unlink()
    prepare("fewer")
    prepare("fewer", out="fresh")
    assert sorted(contents().values()) == sorted(contents("fresh").values())


def test_a_cohort_may_grow_and_be_mended_in_a_folder_that_has_moved():
    score(labels="fewer")
    prepare("fewer")
    shutil.copytree(OUT, "moved", copy_function=shutil.copyfile)
    shutil.rmtree(OUT)
    Path("moved").rename(OUT)
    score()
    prepare()
    shutil.copy("other-masks/Phantom-00000.nii.gz", "masks")
    rewrite(
        Path("raw/Phantom-00000/Phantom-00000-seg.nii.gz"), lambda labels: np.roll(labels, 2, 0)
    )
    before = contents()
    score()
    prepare()
    assert len(list(OUT.glob("data/*"))) == 2
    assert contents()[OUT / "scores.csv"] != before[OUT / "scores.csv"]


def test_export_adds_cases_to_those_of_an_earlier_day():
    export()
    monday = {path: content for path, content in contents().items() if path.name[0] != "."}
    (case,) = (path.parent for path in Path("hospital/raw").glob("*/*-seg.nii.gz"))
    tuesday = Path(shutil.copytree(case, case.with_name("Tuesday")))
    for path in tuesday.glob(f"{case.name}*"):
        path.rename(path.with_name(path.name.replace(case.name, tuesday.name)))
    Path("converted-masks", f"{case.name}.nii.gz").rename("converted-masks/Tuesday.nii.gz")
    export()
    assert monday.items() < contents().items()
    assert (OUT / "Tuesday.dcm").exists()


def test_the_predictions_of_a_case_that_was_prepared_anew_are_set_aside():
    write_cohort(Path("tiny"), 2)
    prepare("tiny", "tiny-site")
    predict_with_adapter("tiny-site/data")
    before = {path.name: content for path, content in contents().items() if path.parent == OUT}
    write_case(Path("tiny"), "P1/P1-{}.nii.gz", 2)
    prepare("tiny", "tiny-site")
    predict_with_adapter("tiny-site/data")
    assert before.items() < {(path.name, content) for path, content in contents().items()}
    assert len(list(OUT.glob("*.nii.gz"))) == 2


def test_medperf_prepares_again_once_a_case_has_left():
    prepare_cube()
    prepare_cube("fewer")
    prepare("fewer", out="fresh")
    assert sorted(contents().values()) == sorted(contents("fresh").values())


@pytest.mark.slow
def test_medperf_scores_other_masks_and_the_earlier_results_are_kept():
    evaluate_cube()
    earlier = (OUT / "cases.csv").read_bytes()
    evaluate_cube("other-masks")
    assert (OUT / "cases.csv").read_bytes() != earlier
    assert (OUT / ".replaced/1/cases.csv").read_bytes() == earlier


@pytest.mark.slow
def test_other_settings_replace_the_results_and_keep_another_runs_unfinished_cases():
    evaluate()
    (unfinished := OUT / f"local/.work/{'0' * 32}.case").write_text("another model's")
    evaluate(convention="plain")
    assert "plain" in (OUT / "local/cases.csv").read_text()
    assert unfinished.exists()
    assert len(list(OUT.glob("local/.work/*.case"))) == 3


@pytest.mark.slow
def test_a_pool_of_other_weights_under_the_same_names_replaces_nothing():
    def pool_of(model):
        app.study("raw-lyon", models=model, out=f"of-{model}", study="clean", min_cases=1, **CPU)
        app.pool(shutil.copy(f"of-{model}/submission.yaml", "site.yaml"), out=OUT)

    pool_of("pair")
    assert_refused(lambda: pool_of("third"), "another model")


def test_a_file_of_the_user_is_no_output_file():
    OUT.mkdir()
    (OUT / "scores.csv").write_text("mine")
    assert_refused(score, "in the way")


def test_a_journal_without_checksums_licenses_no_loss():
    assert_refused(lambda: apply("predictions", "applied"), "Phantom-00000", "applied")
    assert_refused(lambda: prepare("fewer", "site"), "Phantom-00001", "site")
    assert_refused(lambda: evaluate(out="results"), "another model", "results")
    corrected, own = Path("applied/outer/Phantom-00000.nii.gz"), Path("applied/outer/mine.nii.gz")
    rewrite(corrected, np.zeros_like)
    shutil.copy(corrected, own)
    for _ in range(2):
        apply(out="applied")
        assert Path("applied/.replaced/1/outer", corrected.name).read_bytes() == own.read_bytes()
        assert load(corrected).any()
