"""A whole benchmark on a MedPerf server that the developer runs. See docs/development.md."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from segrely import app
from segrely.app.benchmark.links import is_loopback
from segrely.app.benchmark.tarballs import unpack
from tests.helpers import assert_results_agree, hosting


class User:
    """One of the test server's accounts, with a home of its own."""

    def __init__(self, name, home):
        self.program, server = os.environ["SEGRELY_MEDPERF"], os.environ["SEGRELY_MEDPERF_SERVER"]
        assert is_loopback(server), "this test writes to the server, so it must be your own"
        self.home = home / name
        self.home.mkdir()
        self.environment = os.environ | {
            "HOME": str(self.home),
            "MEDPERF_CONFIG_STORAGE": str(self.home / "config"),
        }
        # First, since a new home starts with the public server's profile.
        self.medperf("profile activate local")
        platform = os.environ.get("SEGRELY_MEDPERF_PLATFORM", "singularity")
        self.medperf(f"profile set --server {server} --platform {platform}")
        self.medperf(f"auth login -e {name}@example.com")

    def run(self, *command):
        print("$", shlex.join(map(str, command)), flush=True)
        subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, check=True)

    def medperf(self, words, *more):
        self.run(self.program, *words.split(), *more)

    def view(self, words):
        self.medperf(f"{words} -f json -o", self.home / "view.json")
        return json.loads((self.home / "view.json").read_text())


@pytest.mark.skipif(
    not {"SEGRELY_MEDPERF", "SEGRELY_MEDPERF_SERVER"} <= os.environ.keys(),
    reason="no MedPerf: set SEGRELY_MEDPERF to its client, and SEGRELY_MEDPERF_SERVER to a "
    "fresh server on loopback",
)
def test_two_sites_send_the_owner_the_results_of_study(kit, test_data, tmp_path):
    cases = sorted(path.parent for path in (test_data / "data/cases").rglob("*seg.nii*"))
    unpack(kit.root / "upload/weights.tar.gz", tmp_path / "weights")
    owner = User("testbo", tmp_path)
    expected = {}
    with hosting(kit.root / "upload") as url:
        register = [sys.executable, "-c", "from segrely.app.cli import main; main()"]
        register += ["benchmark", "register", kit.root, "--name=segrely", f"--url={url}", "--yes"]
        has_sif = any(name.endswith(".sif") for name in kit.hashes)
        sif = has_sif and os.environ.get("SEGRELY_MEDPERF_PLATFORM") != "docker"
        owner.run(*register, f"--medperf={owner.program}", *(["--sif"] if sif else []))
        (registered,) = owner.view("benchmark view --mine")
        b, m = registered["id"], registered["reference_model"]

        for name, held in (("testdo", cases[::2]), ("testdo2", cases[1::2])):
            site = User(name, tmp_path)
            raw = site.home / "raw"
            for case in held:
                shutil.copytree(case, raw / case.name, copy_function=shutil.copyfile)
            about = f"--name {name} --description test --location test"
            site.medperf(f"dataset submit -y -b {b} {about}", "-d", raw, "-l", raw)
            (dataset,) = site.view("dataset view --mine")
            d = dataset["id"]
            site.medperf(f"dataset prepare -y -d {d}")
            site.medperf(f"dataset set_operational -y -d {d}")
            site.medperf(f"dataset associate -y -d {d} -b {b}")
            owner.medperf(f"association approve -b {b} -d {d}")
            site.medperf(f"benchmark run -b {b} -d {d}")
            site.medperf(f"result submit -y -b {b} -d {d} -m {m}")
            assert list(site.home.rglob("local_outputs/report.html"))

            study = kit.root / "prep/workspace/parameters.yaml"
            app.study(raw, models=tmp_path / "weights", out=site.home / "study", study=study)
            expected[d] = yaml.safe_load((site.home / "study/results.yaml").read_text())

    results = owner.view(f"result view -b {b}")
    assert sorted(record["dataset"] for record in results) == sorted(expected)
    for record in results:
        assert record["finalized"]
        assert record["results"]["scores"]["ensemble"]["clean"]["WT"]["dice"]["n"] >= 5
        assert_results_agree(record["results"], expected[record["dataset"]])
    app.pool([owner.home / "view.json"], out=tmp_path / "pooled")
    pooled = yaml.safe_load((tmp_path / "pooled/pooled.yaml").read_text())
    sent = [each["scores"]["ensemble"]["clean"]["WT"]["dice"] for each in expected.values()]
    mean = sum(cell["n"] * cell["mean"] for cell in sent) / len(cases)
    assert pooled["scores"]["ensemble"]["clean"]["WT"]["dice"]["mean"] == pytest.approx(mean)
    on_server = json.dumps([results, owner.view("dataset view")])
    assert not any(case.name in on_server for case in cases)
