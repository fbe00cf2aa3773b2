"""Kits of ONNX and Python files, whose cubes run here without containers."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import yaml

from segrely import app
from segrely.app import benchmark
from segrely.app.benchmark import encryption, images
from segrely.app.benchmark.kit import open_kit
from segrely.app.benchmark.tarballs import unpack
from segrely.app.cubes import tasks
from segrely.app.cubes.description import NEEDS_GPU, PREP
from segrely.app.cubes.members import models_in
from segrely.core.errors import InputError
from segrely.model.sources import weight_hashes
from tests.app.benchmark.stand_in_engine import read_archive
from tests.carded import write_onnx
from tests.helpers import DEMO_ENSEMBLE, hosting
from tests.model.stock import random_model
from tests.photos import write_photos

PHOTOS = "{channels: rgb, labels: {vessel: 1}}"
SCANS = "{channels: [CT], labels: {organ: 1}}"
SCRIPT = """
import numpy as np
from scipy import special
from parts import scale

def load_members(folder, parameters):
    return [lambda scans, _, at=at: special.expit(at - scans[:1] / scale.BY) for at in LEVELS]
"""
NAMED = 'np.load(folder / "levels.npy").tolist()'


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def script(folder, levels=NAMED):
    written(folder / "parts/__init__.py", "from . import scale")
    written(folder / "parts/scale.py", "BY = 100")
    written(folder / "patients.txt", "Patient17")
    np.save(folder / "levels.npy", [1.0])
    return written(folder / "net.py", SCRIPT.replace("LEVELS", levels))


def photo_net(folder, bias=3):
    kernel = np.full((1, 3, 1, 1), -0.01)
    return write_onnx(folder / "net.onnx", kernel, [bias], size=[32, 40], external=True)


def scan_net(folder, **card):
    return write_onnx(folder / "net.onnx", np.full((2, 1, 1, 1, 1), 0.01), [0, 1], **card)


@pytest.fixture
def photos(tmp_path):
    return written(tmp_path / "photos.yaml", PHOTOS)


@pytest.fixture
def scans(tmp_path):
    return written(tmp_path / "scans.yaml", SCANS)


def run_cubes(kit, root):
    """Run the five tasks on the demo data, and give the submission."""
    for name in ("weights", "demo"):
        unpack(kit / f"upload/{name}.tar.gz", root / name)
    raw, data, labels, masks = root / "demo/cases", root / "data", root / "labels", root / "masks"
    prep, model, metrics = (
        {"parameters_file": kit / cube / "workspace/parameters.yaml"}
        for cube in ("prep", "model", "metrics")
    )
    outputs = {"output_path": data, "output_labels_path": labels, "report_file": root / "r.yaml"}
    tasks.prepare(data_path=raw, labels_path=raw, **prep, **outputs)
    tasks.sanity_check(data_path=data, labels_path=labels, **prep)
    tasks.statistics(data_path=data, labels_path=labels, **prep, output_path=root / "s.yaml")
    tasks.infer(data_path=data, additional_files=root / "weights", output_path=masks, **model)
    outputs = {"output_path": root / "results.yaml", "local_outputs_path": root / "local"}
    tasks.evaluate(predictions=masks, labels=labels, **metrics, **outputs)
    return yaml.safe_load((root / "results.yaml").read_text())


def test_an_onnx_kit_predicts_its_demo_with_the_hash_of_the_file(build, podman, photos, tmp_path):
    net = photo_net(tmp_path / "model")
    written(tmp_path / "model/stray.py", "raise SystemExit")
    kit = build(real_demo=True, models=net, task=photos, study="tta", demo_cases=1)
    assert {"--build-arg=TORCH=", "--build-arg=PACKAGES=-r model/onnx.txt"} < {
        *podman.calls("build")[-1]
    }
    for name in ("weights", "demo"):
        unpack(kit / f"upload/{name}.tar.gz", tmp_path / name)
    packed = {path.name for path in (tmp_path / "weights").rglob("*") if path.is_file()}
    assert packed == {"net.onnx", "net.onnx.data", "net.yaml"}
    tasks.infer(
        data_path=tmp_path / "demo/cases",
        parameters_file=kit / "model/workspace/parameters.yaml",
        additional_files=tmp_path / "weights",
        output_path=tmp_path / "masks",
    )
    manifest = json.loads((tmp_path / "masks/maps/manifest.json").read_text())
    assert manifest["weight_hashes"] == weight_hashes([net])
    assert (manifest["passes"], manifest["device"]) == ({"tta-4": 4}, "cpu")


@pytest.mark.slow
def test_the_cubes_of_files_of_one_name_give_the_submission_of_study(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = [photo_net(tmp_path / "b", 4), script(tmp_path / "c"), photo_net(tmp_path / "a")]
    models = [path.relative_to(tmp_path) for path in models]
    text = f"{{task: {PHOTOS}, conditions: [blur-1.0], min_cases: 1}}"
    study = written(tmp_path / "study.yaml", text)
    sent = run_cubes(build(real_demo=True, models=models, study=study), tmp_path / "site")
    app.study(tmp_path / "site/demo/cases", models=models, study=study, out="direct", workers=1)
    assert sent == yaml.safe_load((tmp_path / "direct/submission.yaml").read_text())
    assert sent["inference"]["members"] == 3
    assert not list(tmp_path.glob("site/weights/**/patients.txt"))


@pytest.mark.slow
def test_a_mixture_keeps_its_order_and_runs_on_the_cpu(build, scans, tmp_path, monkeypatch):
    planned = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False]}
    dataset = {"labels": {"background": 0, "organ": 1}}
    nnunet = random_model(tmp_path / "m", dataset, channels="CT", inputs=1, **planned)
    written(nnunet / "stray.py", "raise SystemExit")
    models = [scan_net(tmp_path / "a", orientation="RAS", patch=[16, 24, 32]), nnunet]
    kit = build(real_demo=True, models=models, study="clean", orientation="LAS", demo_cases=1)
    monkeypatch.setattr(tasks, "device_of_container", lambda: "cuda")
    sent = run_cubes(kit, tmp_path / "site")
    assert (sent["study"]["task"]["orientation"], sent["inference"]["device"]) == ("LAS", "cpu")
    manifest = json.loads((tmp_path / "site/masks/maps/manifest.json").read_text())
    assert manifest["weight_hashes"] == [weight_hashes([each])[0] for each in models]
    monkeypatch.setenv(NEEDS_GPU, "1")
    with pytest.raises(InputError, match="only on the CPU"):
        run_cubes(kit, tmp_path / "again")


def test_only_a_kits_own_names_make_a_file_a_model(tmp_path):
    for name in ("member-10", "member-2"):
        written(tmp_path / name / "net.py", "")
    written(tmp_path / "member-3.py", "")
    assert models_in(tmp_path) == [tmp_path / "member-2", tmp_path / "member-10"]
    (tmp_path / "member-4-old").mkdir()
    assert models_in(tmp_path) == [tmp_path]
    assert models_in(DEMO_ENSEMBLE) == [DEMO_ENSEMBLE]


@pytest.mark.parametrize(
    ("levels", "cause"),
    [
        ("np.load(folder / f\"{'level'}s.npy\").tolist()", "hold only net.py.* it fails"),
        ('np.load("levels.npy").tolist()', "it fails in line"),
        ('[1, *(2 for _ in folder.glob("*.txt"))]', "it makes other members"),
        ('np.load(folder / "../model/../outside.npy").tolist()', "outside its folder"),
        ('np.load("HERE/levels.npy").tolist()', "outside its folder"),
    ],
    ids=["unnamed", "working-directory", "pattern", "outside", "absolute"],
)
def test_a_python_file_must_run_from_what_is_packed(
    build, photos, tmp_path, monkeypatch, levels, cause
):
    model = script(tmp_path / "model", levels.replace("HERE", str(tmp_path / "model")))
    shutil.copy(tmp_path / "model/levels.npy", tmp_path / "outside.npy")
    monkeypatch.chdir(model.parent)
    with pytest.raises(InputError, match=cause):
        build(models=model, task=photos)
    assert not (tmp_path / "my kit").exists()


@pytest.mark.slow
def test_a_python_file_brings_its_packages(build, podman, photos, tmp_path):
    def packages():
        kit = build(models=model, task=photos)
        arguments = podman.calls("build")[-1]
        (given,) = (each for each in arguments if "PACKAGES" in each)
        return open_kit(kit).image_tag, given.split()[1::2], "--build-arg=TORCH=" not in arguments

    model = script(tmp_path / "model")
    written(model.with_name("requirements.txt"), "einops")
    tag, (pins, own), has_torch = packages()
    assert (pins, has_torch) == ("model/onnx.txt", False)
    assert own[1:] in podman["context"]
    written(tmp_path / "model/parts/scale.py", "BY = 100\nif not BY:\n    import os, torch")
    other, lists, has_torch = packages()
    assert (other != tag, lists, has_torch) == (True, ["model/requirements.txt", own], True)
    assert images.ImageOptions(has_torch=False, requirements=(model,)).tag() != tag


def test_a_package_that_the_image_lacks_is_named_with_the_way_on(tmp_path):
    written(tmp_path / "weights/member-1-net.py/net.py", "import absent_package")
    with pytest.raises(InputError, match=r"(?s)absent_package.*requirements\.txt"):
        tasks.infer(
            data_path=write_photos(tmp_path / "data", 1),
            parameters_file=written(tmp_path / "parameters.yaml", ""),
            additional_files=tmp_path / "weights",
            output_path=tmp_path / "masks",
        )


def test_a_private_image_holds_the_same_files(build, photos, tmp_path):
    models = [photo_net(tmp_path / "a"), script(tmp_path / "b")]
    kit = open_kit(build(models=models, task=photos, private=True))
    encryption.decrypt(next(kit.root.glob("upload/*.gpg")), kit.key, tmp_path / "model.tar")
    with tarfile.open(fileobj=io.BytesIO(read_archive(tmp_path / "model.tar")[2][-1])) as layer:
        layer.extraction_filter = getattr(tarfile, "data_filter", None)
        layer.extractall(tmp_path / "image")
    assert weight_hashes(models_in(tmp_path / "image/model")) == weight_hashes(models)


def test_the_orientation_is_never_left_to_each_sites_storage_unasked(build, scans, tmp_path):
    def orientation(card=None, **options):
        net = scan_net(tmp_path / "model", **({"orientation": card} if card else {}))
        kit = open_kit(build(models=net, task=scans, **options))
        return kit.parameters[PREP]["task"].get("orientation")

    assert orientation("RAS") is None
    with pytest.raises(InputError, match="Give --orientation"):
        orientation("as stored")
    assert orientation("as stored", orientation="as stored") is None
    assert orientation("as stored", study=written(tmp_path / "s.yaml", "orientation: las")) == "LAS"
    with pytest.raises(InputError, match="it declares no orientation"):
        orientation(orientation="as stored")


@pytest.mark.slow
def test_a_model_joins_with_the_benchmarks_task_and_orientation(build, medperf, scans, tmp_path):
    net = scan_net(tmp_path / "model", orientation="as stored")
    theirs = build(models=net, task=scans, orientation="RAS", out=tmp_path / "theirs")
    with hosting(theirs / "upload") as url:
        benchmark.register(theirs, name="Shift", url=url, yes=True)
    kit = open_kit(build(models=net, benchmark=1))
    assert kit.parameters[PREP]["task"]["orientation"] == "RAS"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": None}, "the task is BraTS: give --task"),
        ({"variant": "lean"}, "only for nnU-Nets"),
        ({"study": "predictors: [dropout]"}, "cannot switch on its dropout"),
        ({"orientation": "LPS"}, "photographs have no orientation"),
    ],
)
def test_what_would_fail_at_a_site_is_refused(build, photos, tmp_path, options, cause):
    if ":" in options.get("study", ""):
        options = {"study": written(tmp_path / "study.yaml", options["study"])}
    with pytest.raises(InputError, match=cause):
        build(**{"models": photo_net(tmp_path / "model"), "task": photos} | options)
