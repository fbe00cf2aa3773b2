"""A model's owner builds for an existing benchmark, checks the model against it, and joins."""

import json

import pytest
import yaml

from segrely.app import benchmark
from segrely.core.errors import InputError
from tests.helpers import DEMO_ENSEMBLE, hosting

MODEL = [DEMO_ENSEMBLE / "seed1", DEMO_ENSEMBLE / "seed2"]


@pytest.fixture
def existing(build, medperf, tmp_path):
    """The folder that hosts benchmark 1."""
    (study := tmp_path / "study.yaml").write_text("{conditions: [blur-1.0], predictors: [single]}")
    with hosting(upload := build(study=study, out=tmp_path / "theirs") / "upload") as url:
        benchmark.register(upload.parent, name="Shift", url=url, yes=True)
        yield upload


def edit(medperf, kind, number, **fields):
    records = medperf["records"]
    records[kind][number - 1] |= fields
    medperf.set(records=records)


def test_the_model_alone_is_built_for_the_study_and_asks_once_to_join(
    existing, build, podman, medperf, cli
):
    podman.set(calls=[])
    kit = build(models=MODEL, benchmark="Shift")
    assert len(podman.calls("build")) == 1
    (image,) = kit.glob("upload/*.tar")
    assert image.read_bytes() == (existing / image.name).read_bytes()
    parameters = yaml.safe_load((kit / "model/workspace/parameters.yaml").read_text())
    assert parameters["predictors"] == ["single"]
    with hosting(kit / "upload") as url:
        register = ["benchmark", "register", kit, "--name=Ours", f"--url={url}"]
        assert "model associate --benchmark=1" in cli(*register, "--dry-run")[1]
        for _ in range(2):
            assert cli(*register, "--yes")[:2] == (0, "model: 2\nbenchmark: 1\n")
        assert medperf["associations"]["model"] == [["2", "1", "PENDING"]]
        assert [model["name"] for model in medperf["records"]["model"]] == ["Shift-model", "Ours"]
        medperf.set(associations={"model": [[2, 1, "REJECTED"]]})
        assert "has rejected model 2" in cli(*register, "--yes")[2]
        medperf.set(server="https://localhost:2")
        assert "it is for a benchmark on https://localhost:1" in cli(*register, "--yes")[2]


def test_it_is_rehearsed_in_the_benchmarks_own_images(existing, build, podman, cohort):
    kit = build(models=MODEL, benchmark=1, private=True)
    (theirs,) = existing.glob("*prep*")
    whole = theirs.read_bytes()
    theirs.write_bytes(whole + bytes(512))
    with pytest.raises(InputError, match="not have the hash that was registered"):
        benchmark.rehearse(kit, data=cohort, engine="podman")
    assert not podman.calls("load")
    theirs.write_bytes(whole)
    podman.set(fail_on=["run"])
    for _ in range(2):
        with pytest.raises(InputError, match="the task prepare"):
            benchmark.rehearse(kit, data=cohort, engine="podman")
        theirs.unlink(missing_ok=True)
    loaded = podman.calls("load")[-1][1].removeprefix("--input=")
    assert (kit / loaded).read_bytes() == whole


def test_a_benchmark_of_the_first_release_gets_a_variant_that_it_knows(existing, build, medperf):
    def variant(**options):
        kit = build(models=MODEL, benchmark=1, **options)
        return yaml.safe_load((kit / "model/workspace/parameters.yaml").read_text())["variant"]

    assert variant() == "auto"
    edit(medperf, "benchmark", 1, metadata={"results": {"segrely_version": "0.1.0"}})
    assert variant() == "eager"
    with pytest.raises(InputError, match="cannot score it"):
        variant(variant="float32")


def test_only_a_web_link_is_followed(existing, build, medperf, cohort):
    config = medperf["records"]["container"][0]["container_config"]
    link = next(existing.glob("*prep*")).as_uri()
    edit(medperf, "container", 1, container_config=config | {"image": link})
    with pytest.raises(InputError, match="Download it yourself"):
        benchmark.rehearse(build(models=MODEL, benchmark=1), data=cohort, engine="podman")


def test_what_does_not_fit_the_benchmark_is_refused(existing, build, medperf, tmp_path):
    def refused(cause, **options):
        with pytest.raises(InputError, match=cause):
            build(**{"models": MODEL, "benchmark": 1} | options)

    refused("kit of a whole benchmark", out=existing.parent)
    refused("has its own study", study="quick")
    refused("has its own study", orientation="LPS")
    refused("has its own", task="brats")
    refused(r"Give one of 1 \(Shift\)", benchmark=2)
    study = medperf["records"]["container"][0]["parameters_config"]
    liver = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}}
    edit(medperf, "container", 1, parameters_config=study | {"format_version": 2, "task": liver})
    refused("disagrees with the task")
    edit(medperf, "container", 1, parameters_config=study | {"format_version": 2, "task": "a" * 64})
    refused("Ask its owner for task.yaml")
    config = json.dumps(medperf["records"]["container"][1]["container_config"])
    edit(medperf, "container", 2, container_config=json.loads(config.replace("--labels", "-l")))
    refused("metrics container is not segrely's")
    edit(medperf, "container", 2, id=99)
    refused("no longer valid")
    edit(medperf, "container", 2, id=2)
    edit(medperf, "benchmark", 1, approval_status="PENDING")
    refused("not approved")
    assert not (tmp_path / "my kit").exists()
