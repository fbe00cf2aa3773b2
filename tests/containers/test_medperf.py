"""A whole benchmark on a MedPerf server that the developer runs. See docs/development.md."""

import json
import os
import re
import runpy
import shlex
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml

from segrely import app
from segrely.app.benchmark.links import is_loopback
from segrely.app.benchmark.tarballs import unpack
from tests.helpers import MLCUBES, assert_results_agree, hosting

pytestmark = pytest.mark.containers
PLATFORM = os.environ.get("SEGRELY_MEDPERF_PLATFORM", "singularity")
NEEDED = {f"SEGRELY_MEDPERF{end}" for end in ("", "_SERVER", "_CHECKOUT")}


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
        self.medperf(f"profile set --server {server} --platform {PLATFORM}")
        self.medperf(f"auth login -e {name}@example.com")

    def run(self, *command, answer="", fails=False):
        """Give what it printed, without the spinner."""
        print(time.strftime("%X"), f"{self.name}$", shlex.join(map(str, command)), flush=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, env=self.environment, input=answer, **pipes)
        lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", done.stdout).splitlines()
        shown = "\n".join(line for line in lines if not re.match("[\u2800-\u28ff]|$", line))
        print(shown)
        assert bool(done.returncode) == fails
        return shown

    def medperf(self, words, *more, **options):
        return self.run(self.program, *words.split(), *more, **options)

    def benchmark(self, *words, **options):
        """Run `segrely benchmark`."""
        main = [sys.executable, "-c", "from segrely.app.cli import main; main()", "benchmark"]
        client = [] if words[0] == "rehearse" else [f"--medperf={self.program}"]
        return self.run(*main, *words, *client, **options)

    def prepare(self, cases, benchmark):
        """Take cases through the steps before `dataset associate`, and give the dataset's id."""
        self.raw = self.home / "raw"
        for case in cases:
            shutil.copytree(case, self.raw / case.name, copy_function=shutil.copyfile)
        about = ["--name", f"Clinic {self.name}", "--description", "test", "--location", "test"]
        self.medperf(f"dataset submit -y -b {benchmark}", *about, "-d", self.raw, "-l", self.raw)
        (dataset,) = self.view("dataset view --mine")
        self.medperf(f"dataset prepare -y -d {dataset['id']}")
        self.medperf(f"dataset set_operational -y -d {dataset['id']}")
        return dataset["id"]

    def local_outputs(self):
        """The newest run's."""
        return max(self.home.rglob("local_outputs"), key=lambda path: int(path.parent.name))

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


def read(path):
    return yaml.load(path.read_text(), yaml.CSafeLoader)


def mean_dice(results):
    cells = [each["scores"]["ensemble"]["clean"]["WT"]["dice"] for each in results]
    return sum(cell["n"] * cell["mean"] for cell in cells) / sum(cell["n"] for cell in cells)


def assert_as_studied(site, kit, models):
    """The site's newest results equal those of `study`, which are returned."""
    out, study = site.home / f"study-{len(models)}", kit.root / "prep/workspace/parameters.yaml"
    app.study(site.raw, models=models, out=out, study=study)
    expected = read(out / "local/results.yaml")
    assert_results_agree(read(site.local_outputs() / "results.yaml"), expected)
    return expected


@pytest.mark.skipif(
    not os.environ.keys() >= NEEDED,
    reason="no MedPerf: set SEGRELY_MEDPERF to its client, SEGRELY_MEDPERF_CHECKOUT to its source, "
    "and SEGRELY_MEDPERF_SERVER to a fresh server on loopback",
)
@pytest.mark.real_cases
def test_a_public_and_a_private_model_from_register_to_collect(kit, test_data, cohort, tmp_path):
    cases = sorted(path.parent for path in (test_data / "data/cases").rglob("*seg.nii*"))
    unpack(kit.root / "upload/weights.tar.gz", tmp_path / "weights")
    members = sorted((tmp_path / "weights").iterdir())
    has_sif = any(name.endswith(".sif") for name in kit.hashes)
    sif = ["--sif"] if has_sif and PLATFORM != "docker" else []
    owner, maker, closed = User("testbo", tmp_path), User("testmo", tmp_path), tmp_path / "closed"
    public, private, sites, sent = {}, {}, {}, {}
    with hosting(kit.root / "upload") as url, hosting(closed / "upload") as closed_url:
        owner.benchmark("register", kit.root, "--name=Shift", f"--url={url}", "--yes", *sif)
        (registered,) = owner.view("benchmark view --mine")
        b, m = registered["id"], registered["reference_model"]

        building = shlex.split(os.environ.get("SEGRELY_BUILD_OPTIONS", ""))
        building += [f"--model={member}" for member in members[1:]]
        building += ["--demo-cases=1", f"--out={closed}", *sif]
        maker.benchmark("build", f"--benchmark={b}", "--private", *building)
        engine = "podman" if PLATFORM == "docker" else "apptainer"
        maker.benchmark("rehearse", closed, f"--engine={engine}")
        told = maker.benchmark("register", closed, "--name=Acme", f"--url={closed_url}", "-y", *sif)
        p = int(re.search(r"^model: (\d+)", told, re.MULTILINE)[1])
        assert {path.suffix for path in closed.glob("upload/[!d]*")} == {".gpg"}
        owner.medperf(f"association approve -b {b} -m {p}")

        site = User("testao", tmp_path)
        rejected = site.prepare(sorted(cohort.glob("Phantom-*")), b)
        site.medperf(f"dataset associate -y -d {rejected} -b {b}")
        owner.medperf(f"association reject -b {b} -d {rejected}")
        # The server takes the reference model's result from any dataset.
        site.medperf(f"result submit -y -b {b} -d {rejected} -m {m}")

        for name, held in (("testdo", cases[::2]), ("testdo2", cases[1::2])):
            site = User(name, tmp_path)
            sites[d := site.prepare(held, b)] = site
            prompt = site.medperf(f"dataset associate -d {d} -b {b}", answer="n\n")
            assert "privacy.html" in prompt
            assert {"privacy.html", "report.html"} <= {
                each.name for each in site.local_outputs().iterdir()
            }
            assert "PENDING" not in site.medperf("association ls -b -d")
            assert not any(record["results"] for record in site.view("result view --mine"))
            again = site.medperf(f"dataset associate -d {d} -b {b}", answer="y\n")
            assert "model cube" in prompt
            assert "model cube" not in again
            owner.medperf(f"association approve -b {b} -d {d}")
            site.medperf(f"run -b {b} -d {d} -m {m}", answer="y\n")
            sent[d, m] = read(site.local_outputs() / "submission.yaml")
            public[d] = assert_as_studied(site, kit, members)

        collect = ("collect", str(b), f"--out={tmp_path / 'pooled'}")
        assert owner.benchmark(*collect).count("still owes the result of Acme") == 2

        for d, site in sites.items():
            run = f"run -y -b {b} -d {d} -m {p}"
            assert "don't have a valid certificate" in site.medperf(run, fails=True)
            site.medperf("certificate get_client_certificate --key_type RSA")
            site.medperf("certificate submit_client_certificate --key_type RSA -y")
            denial = site.medperf(run, fails=True)
            assert re.search("(?s)ask the benchmark's owner.*don't have access", denial)
            assert len(denial.splitlines()) < 24
            maker.medperf(f"model grant_access -y -b {b} -m {p} -a {site.name}@example.com")
            site.medperf(run)
            sent[d, p] = read(site.local_outputs() / "submission.yaml")
            private[d] = assert_as_studied(site, kit, members[1:])

    assert "No approved site owes a result" in owner.benchmark(*collect)
    pooled, records = read(tmp_path / "pooled/pooled.yaml"), owner.view(f"result view -b {b}")
    stored = {(r["dataset"], r["model"]): r["results"] for r in records if r["finalized"]}
    assert stored.pop((rejected, m))["cohort"]["cases"] == 5
    assert stored == sent
    assert pooled["sites"] == ["Clinic testdo", "Clinic testdo2"]
    assert [row["site"] for row in pooled["left_out"]] == ["Clinic testao"]
    for name, own in (("Shift-model", public), ("Acme", private)):
        found = mean_dice([pooled["models"][name]])
        assert found == pytest.approx(mean_dice(own.values()), abs=2e-4)
    # Or that comparison could not tell the two models apart.
    assert abs(mean_dice(public.values()) - mean_dice(private.values())) > 4e-4
    on_server = json.dumps([records, owner.view("dataset view")])
    assert not any(case.name in on_server for case in cases)

    script = runpy.run_path(str(MLCUBES.parent / "scripts/benchmark_pool.py"))
    template, random = json.dumps(public[d]), np.random.RandomState(0)
    more = [script["simulated"](template, 0, 0, random) for _ in range(200)]
    for number, results in enumerate(more):
        store(owner, site, registered, f"site-{number}", script["as_submission"](results))
    assert owner.benchmark(*collect).count("still owes") == 200
    pooled = read(tmp_path / "pooled/pooled.yaml")
    assert len(pooled["sites"]) == 202
    found = mean_dice([pooled["models"]["Shift-model"]])
    assert found == pytest.approx(mean_dice([*public.values(), *more]), abs=1e-3)
