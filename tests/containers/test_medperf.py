"""A whole benchmark on a MedPerf server that the developer runs. See docs/development.md."""

import json
import os
import runpy
import shlex
import shutil
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml

from segrely import app
from segrely.app.benchmark.kit import is_loopback
from segrely.app.benchmark.tarballs import unpack
from tests.helpers import MLCUBES, assert_results_agree, hosting

pytestmark = pytest.mark.containers


class User:
    """One of the test server's accounts, with a home of its own."""

    def __init__(self, name, home):
        self.program, server = os.environ["SEGRELY_MEDPERF"], os.environ["SEGRELY_MEDPERF_SERVER"]
        assert is_loopback(server), "this test writes to the server, so it must be your own"
        self.name, self.home = name, home / name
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

    def request(self, method, path, body):
        """To the server's REST API, which stores a result far faster than a run would."""
        checkout = Path(os.environ["SEGRELY_MEDPERF_CHECKOUT"])
        token = json.loads((checkout / "mock_tokens/tokens.json").read_text())
        headers = {"Authorization": f"Bearer {token[f'{self.name}@example.com']}"}
        headers["Content-Type"] = "application/json"
        trusting = ssl.create_default_context(cafile=checkout / "server/cert.crt")
        address = urlsplit(os.environ["SEGRELY_MEDPERF_SERVER"]).netloc
        with closing(HTTPSConnection(address, context=trusting)) as server:
            server.request(method, f"/api/v0{path}", json.dumps(body), headers)
            reply = server.getresponse()
            content = reply.read()
        assert reply.status < 300, content
        return json.loads(content)

    def view(self, words):
        self.medperf(f"{words} -f json -o", self.home / "view.json")
        return json.loads((self.home / "view.json").read_text())


def store(owner, site, benchmark, name, submission):
    """As the result of one more approved dataset."""
    dataset = dict.fromkeys(
        ("name", "description", "location", "input_data_hash", "generated_uid"), name
    )
    dataset |= {"split_seed": 0, "submitted_as_prepared": False}
    dataset["data_preparation_mlcube"] = benchmark["data_preparation_mlcube"]
    ids = {
        "dataset": site.request("POST", "/datasets/", dataset)["id"],
        "benchmark": benchmark["id"],
    }
    site.request("PUT", "/datasets/{dataset}/".format(**ids), {"state": "OPERATION"})
    site.request("POST", "/datasets/benchmarks/", ids | {"metadata": {}})
    approval = {"approval_status": "APPROVED"}
    owner.request("PUT", "/datasets/{dataset}/benchmarks/{benchmark}/".format(**ids), approval)
    run = ids | {"name": name, "model": benchmark["reference_model"]}
    number = site.request("POST", "/results/", run)["id"]
    site.request(
        "PUT", f"/results/{number}/", {"results": submission, "metadata": {"partial": False}}
    )


def pooled_by(owner, benchmark, out):
    """With the commands of docs/benchmark-owner.md. Returns the records too."""
    records = owner.view(f"result view -b {benchmark}")
    listing = [owner.program, "association", "ls", "-b", "-d"]
    (owner.home / "datasets.txt").write_bytes(
        subprocess.check_output(listing, env=owner.environment)
    )
    app.pool(owner.home / "view.json", associations=owner.home / "datasets.txt", out=out)
    return records, read(out / "pooled.yaml")


def read(path):
    return yaml.load(path.read_text(), yaml.CSafeLoader)


def mean_dice(results):
    cells = [each["scores"]["ensemble"]["clean"]["WT"]["dice"] for each in results]
    return sum(cell["n"] * cell["mean"] for cell in cells) / sum(cell["n"] for cell in cells)


@pytest.mark.skipif(
    not {f"SEGRELY_MEDPERF{end}" for end in ("", "_SERVER", "_CHECKOUT")} <= os.environ.keys(),
    reason="no MedPerf: set SEGRELY_MEDPERF to its client, SEGRELY_MEDPERF_CHECKOUT to its source, "
    "and SEGRELY_MEDPERF_SERVER to a fresh server on loopback",
)
@pytest.mark.real_cases
def test_the_owner_pools_the_submissions_of_approved_sites(kit, test_data, cohort, tmp_path):
    cases = sorted(path.parent for path in (test_data / "data/cases").rglob("*seg.nii*"))
    unpack(kit.root / "upload/weights.tar.gz", tmp_path / "weights")
    owner = User("testbo", tmp_path)
    expected, sent = {}, {}
    with hosting(kit.root / "upload") as url:
        register = [sys.executable, "-c", "from segrely.app.cli import main; main()"]
        register += ["benchmark", "register", kit.root, "--name=segrely", f"--url={url}", "--yes"]
        has_sif = any(name.endswith(".sif") for name in kit.hashes)
        sif = has_sif and os.environ.get("SEGRELY_MEDPERF_PLATFORM") != "docker"
        owner.run(*register, f"--medperf={owner.program}", *(["--sif"] if sif else []))
        (registered,) = owner.view("benchmark view --mine")
        b, m = registered["id"], registered["reference_model"]

        phantoms = sorted(cohort.glob("Phantom-*"))
        for name, held in (("testmo", phantoms), ("testdo", cases[::2]), ("testdo2", cases[1::2])):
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
            if held is phantoms:
                owner.medperf(f"association reject -b {b} -d {d}")
                # The server takes the reference model's result from any dataset.
                site.medperf(f"result submit -y -b {b} -d {d} -m {m}")
                rejected = d
                continue
            owner.medperf(f"association approve -b {b} -d {d}")
            site.medperf(f"benchmark run -b {b} -d {d}")
            asking = [site.program, *f"result submit -b {b} -d {d} -m {m}".split()]
            prompt = subprocess.check_output(asking, env=site.environment, input="y\n", text=True)
            print(prompt)
            assert "about:\n- This file is all" in prompt
            (local,) = (path.parent for path in site.home.rglob("local_outputs/report.html"))
            sent[d] = read(local / "submission.yaml")

            study = kit.root / "prep/workspace/parameters.yaml"
            app.study(raw, models=tmp_path / "weights", out=site.home / "study", study=study)
            expected[d] = read(site.home / "study/local/results.yaml")
            assert_results_agree(read(local / "results.yaml"), expected[d])

    records, pooled = pooled_by(owner, b, tmp_path / "pooled")
    stored = {record["dataset"]: record["results"] for record in records if record["finalized"]}
    assert stored.pop(rejected)["cohort"]["cases"] == 5
    assert stored == sent
    assert [row["site"] for row in pooled["left_out"]] == [f"dataset-{rejected}"]
    assert mean_dice([pooled]) == pytest.approx(mean_dice(expected.values()), abs=1e-3)
    on_server = json.dumps([records, owner.view("dataset view")])
    assert not any(case.name in on_server for case in cases)

    script = runpy.run_path(str(MLCUBES.parent / "scripts/benchmark_pool.py"))
    template, random = json.dumps(expected[d]), np.random.RandomState(0)
    more = [script["simulated"](template, 0, 0, random) for _ in range(200)]
    for number, results in enumerate(more):
        store(owner, site, registered, f"site-{number}", script["as_submission"](results))
    records, pooled = pooled_by(owner, b, tmp_path / "pooled")
    assert (len(records), len(pooled["sites"])) == (203, 202)
    assert mean_dice([pooled]) == pytest.approx(mean_dice([*expected.values(), *more]), abs=1e-3)
