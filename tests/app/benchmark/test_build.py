import gzip
import hashlib
import json
import re
import shutil
import tarfile

import nibabel as nib
import pytest
import torch
import yaml

from segrely import app
from segrely.app import benchmark
from segrely.app.benchmark.archives import name_in
from segrely.app.benchmark.kit import open_kit
from segrely.app.benchmark.tarballs import unpack
from segrely.app.cubes.description import PREP
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.members import load_members
from segrely.model.nnunet.network import read_checkpoint
from segrely.schemas.prepared import read_index
from tests.app.benchmark.stand_in_engine import entries_of, read_archive
from tests.helpers import DEMO_ENSEMBLE, MLCUBES, file_bytes
from tests.model.stock import random_model


def test_a_kit_has_true_hashes_the_study_and_demo_cases_on_the_brats_grid(build, tmp_path):
    kit = build(real_demo=True, study="quick", min_cases=7, masks_only=True, demo_cases=1)
    uploads = file_bytes(kit / "upload")
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in uploads.items()}
    assert json.loads((kit / "kit.json").read_text())["files"] == hashes
    assert len(hashes) == 5
    prep, model, metrics = (
        yaml.safe_load((kit / cube / "workspace/parameters.yaml").read_text())
        for cube in ("prep", "model", "metrics")
    )
    assert metrics == prep
    assert (len(prep["conditions"]), prep["min_cases"], model["masks_only"]) == (3, 7, True)
    unpack(kit / "upload/demo.tar.gz", tmp_path / "demo")
    paths = yaml.safe_load((tmp_path / "demo/paths.yaml").read_text())
    (reference,) = (tmp_path / "demo" / paths["labels_path"]).rglob("*-seg.nii.gz")
    assert len(list((tmp_path / "demo" / paths["data_path"]).rglob("*.nii.gz"))) == 5
    image = nib.load(reference)
    assert (image.shape, image.header.get_zooms()) == ((240, 240, 155), (1, 1, 1))
    assert image.get_fdata().max() == 3


@pytest.mark.parametrize(
    ("study", "expected"), [("quick", 10), ("preset: quick", 10), ("min_cases: 5", 5)]
)
def test_a_new_benchmark_withholds_under_ten_unless_told(build, tmp_path, study, expected):
    if ":" in study:
        (tmp_path / "study.yaml").write_text(study)
        study = tmp_path / "study.yaml"
    kit = build(study=study)
    for path in (kit / cube / "workspace/parameters.yaml" for cube in ("prep", "metrics")):
        assert yaml.safe_load(path.read_text())["min_cases"] == expected


@pytest.mark.parametrize("count", [2, 100])
def test_a_kit_carries_its_models_task(build, tmp_path, count):
    labels = {"background": 0, **{f"organ {n}": n for n in range(1, count + 1)}}
    scaling = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False]}
    model = random_model(tmp_path / "model", {"labels": labels}, channels="CT", inputs=1, **scaling)
    with pytest.raises(InputError, match="Give --orientation"):
        build(models=model)
    kit = build(real_demo=True, models=model, study="quick", demo_cases=1, orientation="ras")
    assert isinstance(open_kit(kit).parameters[PREP]["task"], str) == (count == 100)
    unpack(kit / "upload/demo.tar.gz", tmp_path / "demo")
    site = app.prepare(
        tmp_path / "demo/cases", out=tmp_path / "site", study=kit / "prep/workspace/parameters.yaml"
    )
    study = read_index(site / "labels")[0].study
    assert study.task.orientation == "RAS"
    assert (len(study.regions), [c.name for c in study.conditions]) == (
        count,
        ["clean", "blur-1.0"],
    )


def test_the_weights_keep_their_order_and_bytes_and_lose_the_training_logs(build, tmp_path):
    models = shutil.copytree(DEMO_ENSEMBLE, tmp_path / "models")
    next(models.rglob("fold_all")).joinpath("training_log.txt").write_text("Patient 17")
    given = [models / name for name in ("seed3", "seed1")]
    tarball = build(models=given) / "upload/weights.tar.gz"
    unpack(tarball, tmp_path / "weights")
    assert [path.read_bytes() for path in find_checkpoints([tmp_path / "weights"])] == [
        path.read_bytes() for path in find_checkpoints(given)
    ]
    with tarfile.open(tarball) as tar:
        assert [(entry.mode, entry.uname, entry.mtime) for entry in tar] == [(0o644, "", 0)] * 6


def test_no_training_case_is_named_in_the_public_weights(build, tmp_path):
    model = shutil.copytree(DEMO_ENSEMBLE, tmp_path / "models")
    for path in find_checkpoints([model]):
        dataset_file = path.parents[1] / "dataset.json"
        dataset = json.loads(dataset_file.read_text())
        dataset |= {"dataset": {"Patient17": {"label": "a"}}, "test": ["Patient17.nii.gz"]}
        dataset_file.write_text(json.dumps(dataset))
        saved = torch.load(path)
        saved["init_args"]["dataset_json"] = dataset
        torch.save(saved, path)
        (path.parent / "validation").mkdir()
        (path.parent / "validation/Patient17.nii.gz").touch()
        (path.parent / "validation/summary.json").write_text('["Patient17"]')
    tarball = build(models=model, challenge=True) / "upload/weights.tar.gz"
    first = tarball.read_bytes()
    assert b"Patient17" not in gzip.decompress(first)
    assert (build(models=model) / "upload/weights.tar.gz").read_bytes() == first
    unpack(tarball, tmp_path / "weights")
    assert len(load_members([tmp_path / "weights"], scheme=None, task=BRATS)) == 3
    for pair in zip(*(find_checkpoints([f]) for f in (model, tmp_path / "weights")), strict=True):
        torch.testing.assert_close(*(read_checkpoint(p).weights for p in pair), rtol=0, atol=0)


def test_weights_that_cannot_be_checked_are_not_packed(build, monkeypatch):
    monkeypatch.setattr("segrely.app.pipeline.options.find_spec", lambda name: None)
    with pytest.raises(InputError, match="`model` extra"):
        build()


def test_the_context_holds_all_that_the_dockerfiles_copy(build, podman, tmp_path):
    (tmp_path / "a-1-py3-none-any.whl").touch()
    build(wheels=tmp_path, base_image="my/base", torch="torch==9")
    assert "mlcubes/wheels/a-1-py3-none-any.whl" in podman["context"]
    for call, cube in zip(podman.calls("build"), ("prep", "metrics", "model"), strict=True):
        assert call[1].endswith(f"mlcubes/{cube}/Dockerfile")
        text = (MLCUBES / cube / "Dockerfile").read_text()
        given = {argument.split("=")[1] for argument in call if "--build-arg" in argument}
        assert given == set(re.findall(r"^ARG (\w+)", text, re.MULTILINE))
        for source in " ".join(re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE)).split():
            assert any(name.startswith(source) for name in podman["context"])


def test_a_build_goes_on_after_a_failure_and_keeps_only_current_images(build, podman, tmp_path):
    podman.set(fail_on=["save", "segrely-model"])
    with pytest.raises(InputError, match="podman failed"):
        build()
    with pytest.raises(InputError, match="no finished kit"):
        benchmark.rehearse(tmp_path / "my kit", engine="podman")
    podman.set(fail_on=None, calls=[])
    first = file_bytes(build())
    build(study="quick")
    assert file_bytes(build()) == first
    assert len(podman.calls("build")) == 1
    next((tmp_path / "my kit/upload").glob("*model*")).write_bytes(b"")
    assert file_bytes(build()) == first
    (image := next((tmp_path / "my kit/upload").glob("*model*"))).write_text("patched")
    with pytest.raises(InputError, match="has been changed"):
        build()
    image.unlink()
    other = {path.name for path in (build(base_image="other") / "upload").iterdir()}
    assert len(other) == 5
    assert sum(f"upload/{name}" in first for name in other) == 2


def test_a_build_does_not_replace_edited_parameters(build):
    path = build() / "model/workspace/parameters.yaml"
    path.write_text("mirroring: true")
    with pytest.raises(InputError, match="it was edited"):
        build()
    assert path.read_text() == "mirroring: true"


def test_sif_files_are_hashed_and_rehearsed_as_medperf_runs_them(build, apptainer, cohort):
    kit = build(sif=True)
    assert len(json.loads((kit / "kit.json").read_text())["files"]) == 8
    apptainer.set(fail_on=["run"])
    with pytest.raises(InputError, match="the task prepare"):
        benchmark.rehearse(kit, data=cohort, engine="apptainer")
    (call,) = apptainer.calls("run")
    assert call[:5] == ["run", "-eC", "--net", "--network", "none"]
    assert call[call.index("prepare") - 1] == str(next(kit.glob("upload/*prep*.sif")))


def test_a_rehearsal_keeps_out_of_the_cohort(build, raw):
    for out in (raw.parent, raw / "rehearsal"):
        with pytest.raises(InputError, match="overlaps"):
            benchmark.rehearse(build(), out=out, data=raw, engine="podman")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"study": f"conditions: {[f'noise-0.{n}1' for n in range(99)]}"}, "Use fewer conditions"),
        ({"study": "predictors: [ensemble]", "models": DEMO_ENSEMBLE / "seed1"}, "only member"),
        ({"models": MLCUBES}, "no nnU-Net v2 model"),
        ({"pred_scheme": "brats2021"}, "contradict --pred-scheme"),
        ({"wheels": MLCUBES}, "no wheel"),
        ({"max_cpu_hours": float("nan")}, "--max-cpu-hours"),
        ({"demo_cases": 0}, "--demo-cases"),
        ({"orientation": "as stored"}, "BraTS is always in LPS"),
        ({"orientation": "RLS"}, "is no orientation"),
        ({"models": len}, "a function cannot be packed"),
        ({"engine": "rkt"}, "Give podman or docker"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(build, tmp_path, options, cause):
    if "study" in options:
        (tmp_path / "study.yaml").write_text(options["study"])
        options = options | {"study": tmp_path / "study.yaml"}
    with pytest.raises(InputError, match=cause):
        build(**options)
    assert not (tmp_path / "my kit").exists()


def test_a_rehearsal_is_restricted_and_names_the_task_that_fails(build, podman, cohort):
    kit = build()
    podman.set(fail_on=["run"])
    with pytest.raises(InputError, match="the task prepare: podman failed"):
        benchmark.rehearse(kit, data=cohort, engine="podman")
    (call,) = podman.calls("run")
    assert {"--network=none", "--read-only", "--shm-size=64m"} <= set(call)
    assert f"--volume={cohort}:/io/raw:ro" in call
    podman.set(fail_on=None)
    with pytest.raises(InputError, match=r"report\.yaml.*required property"):
        benchmark.rehearse(kit, data=cohort, engine="podman")


def test_the_challenge_image_is_the_model_image_with_the_weights_inside(build, podman):
    kit = build(challenge=True)
    assert not podman.calls("load")
    with tarfile.open(kit / "upload/weights.tar.gz") as tar:
        inside = {f"model/{name}" for name in (*tar.getnames(), "parameters.yaml")}
    *layers, added = read_archive(kit / "challenge.tar")[2]
    assert layers == read_archive(next(kit.glob("upload/*model*")))[2]
    assert {entry.name for entry in entries_of(added) if entry.isfile()} == inside
    assert name_in(kit / "challenge.tar").startswith("localhost/segrely-challenge:")
    # It would otherwise outlive the weights that it was made from.
    assert not (build() / "challenge.tar").exists()
