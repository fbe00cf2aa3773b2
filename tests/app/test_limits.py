"""Files that would exhaust time or memory, or reach outside their folder.

scripts/measure_limits.py shows what each refusal costs.
"""

import gzip
import os
import shutil
import zipfile

import nibabel as nib
import numpy as np
import pytest

from segrely.app.cubes import tasks
from segrely.app.pipeline.predict import predict_folder
from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid, read_occupied, read_volume
from segrely.core.runtime import resources
from segrely.core.runtime.workers import worker_count
from segrely.core.task.brats import BRATS
from segrely.model.nnunet.folders import unpacked
from segrely.schemas.predictions.folder import PredictionFolder
from segrely.schemas.study import load_study
from tests.helpers import save
from tests.tiny import AFFINE, CountingModel, write_cohort

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def nifti(shape, extra=0, **fields):
    header = nib.Nifti1Image(np.zeros((2, 2, 2), np.float64), AFFINE).header
    header.set_data_shape(shape)
    for name, value in fields.items():
        header[name] = value
    return gzip.compress(header.binaryblock + bytes(4 + 64 + extra))


@pytest.mark.parametrize("read", [read_volume, read_occupied])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (nifti((1024, 1024, 257)), "limit of 268,435,456 voxels"),
        (nifti((1024, 1024, 256)), "truncated"),
        (nifti((2, 2, 2), extra=10**6), "more data than its header declares"),
        (nifti((2, 2, 2)) + bytes(10**6), "more data than its header declares"),
        (nifti((2, 2, 2), vox_offset=1e12), "header is over the limit"),
    ],
    ids=["voxels", "claim", "inflates", "padded", "offset"],
)
def test_a_volume_beyond_the_limits_is_refused(tmp_path, read, content, cause):
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.nii.gz")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LAUGHS, "aliases expand"),
        ("a: &a [*a]", "aliases expand"),
        ("[" * 900 + "]" * 900, "nested beyond"),
        ("seed: " + "1:" * 50_000 + "1", "a value is over"),
        ("# padding\n" * 30_000, "limit of 262,144 bytes"),
    ],
    ids=["laughs", "recursive", "deep", "long", "large"],
)
def test_yaml_beyond_the_limits_is_refused(tmp_path, text, cause):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_study(tmp_path / "study.yaml")


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("../../plans.json", 2, "outside its folder"),
        ("{}/plans.json", 2, "outside its folder"),
        ("model/plans.json", 10**6, "over 100 times its size"),
    ],
)
def test_a_zip_stays_in_its_folder_and_its_size(tmp_path, monkeypatch, name, size, cause):
    monkeypatch.setattr("segrely.model.nnunet.folders._FREE_BYTES", 0)
    with zipfile.ZipFile(tmp_path / "model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name.format(tmp_path), bytes(size))
    with pytest.raises(InputError, match=cause), unpacked([tmp_path / "model.zip"]):
        pass
    assert list(tmp_path.iterdir()) == [tmp_path / "model.zip"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    predict_folder(write_cohort(root / "raw", 1), root / "out", CountingModel(), task=BRATS)
    return root


@pytest.fixture
def predictions(run, tmp_path):
    return shutil.copytree(run / "out", tmp_path / "out")


@pytest.mark.parametrize("name", ["P0.nii.gz", "maps", "maps/single", "maps/manifest.json"])
def test_the_metrics_cube_follows_no_link_out_of_the_predictions(run, predictions, tmp_path, name):
    (predictions / name).symlink_to((predictions / name).rename(tmp_path / "outside"))
    (tmp_path / "study.yaml").touch()
    with pytest.raises(InputError, match=f"{name}: it is a link that leads out"):
        tasks.evaluate(
            predictions=predictions,
            labels=run / "raw",
            parameters_file=tmp_path / "study.yaml",
            output_path=tmp_path / "results.yaml",
            local_outputs_path=tmp_path / "local",
        )


def as_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("P0.nii.gz", as_pipe, "a pipe"),
        ("maps/ensemble/P0-probability-WT-logodds.nii.gz", as_pipe, "a pipe"),
        ("maps/manifest.json", as_pipe, "a pipe"),
        ("P0.nii.gz", lambda path: os.truncate(path, 2**24), "too many for the grid"),
        ("P0.nii.gz", lambda path: path.write_bytes(nifti((1024, 1024, 256))), "its grid"),
        ("P0.nii.gz", lambda path: save(path, np.zeros((2, 2, 2))), "its grid"),
        ("maps/manifest.json", lambda path: os.truncate(path, 2**24), "over the limit"),
        ("maps/manifest.json", lambda path: path.write_text("[" * 10**5), "not valid JSON"),
    ],
)
def test_a_models_files_cannot_stall_the_scoring(run, predictions, name, damage, cause):
    damage(predictions / name)
    reference = run / "raw/P0/P0-seg.nii.gz"
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        PredictionFolder(predictions, ["ensemble"], None, BRATS).read(
            "P0", read_grid(reference), reference
        )


@pytest.mark.parametrize(
    ("membership", "limits", "cpus", "workers"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 16),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "max"}, 3, 3),
        ("0::/job/step", {"job/memory.max": 5 * 10**9, "job/step/memory.max": "max"}, 64, 2),
        (
            "3:cpu,cpuacct:/docker/a1\n2:memory:/docker/a1",
            {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}
            | {"memory/memory.limit_in_bytes": 10**9},
            4,
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, 16),
    ],
)
def test_workers_respect_a_containers_limits(
    tmp_path, monkeypatch, membership, limits, cpus, workers
):
    for name, text in {**limits, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", lambda _: 2**18)
    assert (resources.usable_cpus(), worker_count(None)) == (cpus, workers)
    assert worker_count(None, 512 * 512 * 176) == min(workers, 1 if workers == 2 else 6)
