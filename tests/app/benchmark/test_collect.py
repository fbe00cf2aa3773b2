"""MedPerf's results get the names of their sites and models, from the server or a manifest."""

import json

import pytest

from segrely import app
from segrely.app import benchmark
from segrely.core.errors import InputError
from tests.app.federation.test_same_model import read, sites  # noqa: F401

A = "APPROVED"


@pytest.fixture
def record(sites):  # noqa: F811
    def of(number, dataset, model, site, **more):
        fields = {"id": number, "benchmark": 5, "dataset": dataset, "model": model}
        return fields | {"finalized": True, "results": read(sites / f"{site}.yaml")} | more

    return of


@pytest.fixture
def serve(medperf):
    def run(results, names=("Lyon", "Oslo", "Lima", "Pune", "Kyiv"), invalid=()):
        private = {"container_config": {"container_type": "EncryptedDockerArchive"}}
        models = [("Reference", None), ("Acme", private), ("Late", None)]
        benchmarks = [{"id": 5, "name": "Shift", "reference_model": 7}]
        benchmarks += [{"id": 6, "name": "Other", "reference_model": 7, "owner": "a stranger"}]
        records = {
            "benchmark": benchmarks,
            "dataset": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
            "model": [{"id": n, "name": a, "container": b} for n, (a, b) in enumerate(models, 7)],
            "result": results,
        }
        for each in (*records["dataset"], *records["model"]):
            each["is_valid"] = each["name"] not in invalid
        datasets = [[1, 5, A], [2, 5, A], [3, 5, "REJECTED"], [4, 5, "PENDING"], [5, 6, A]]
        associations = {"dataset": datasets, "model": [[8, 5, A], [9, 5, "PENDING"]]}
        medperf.set(records=records, associations=associations)

    return run


def test_it_pools_the_approved_under_their_names_and_says_what_is_open(
    serve, record, medperf, cli, tmp_path
):
    sent = [record(1, 1, 7, "lyon"), record(2, 2, 7, "oslo"), record(3, 3, 7, "lima")]
    sent += [record(4, 2, 8, "lima"), record(5, 1, 8, "lyon", finalized=False)]
    serve([*sent, record(6, 5, 7, "lima", benchmark=6)])
    code, out, err = cli("benchmark", "collect", "5", "--out", tmp_path / "out")
    assert (code, out) == (0, f"{tmp_path}/out/report.html\n")
    assert err.startswith("Server: https://localhost:1\n")
    assert {call[1] for call in medperf["calls"]} == {"view", "ls"}
    told = [line.strip() for line in err.splitlines() if line.strip().startswith("medperf ")]
    assert told == [
        "medperf association approve -b 5 -d 4",
        "medperf association approve -b 5 -m 9",
        "medperf run -b 5 -d 1 -m 8",
        "medperf model grant_access -b 5 -m 8 -a SITE_EMAIL",
    ]
    assert "Lyon still owes the result of Acme" in err
    pooled, page = read(tmp_path / "out/pooled.yaml"), (tmp_path / "out/report.html").read_text()
    assert (pooled["sites"], sorted(pooled["models"])) == (["Lyon", "Oslo"], ["Acme", "Reference"])
    assert [(row["site"], row["model"]) for row in pooled["left_out"]] == [("Lima", "Reference")]
    assert page.count('class="notice">Acme') + page.count("<b>Acme lacks") == 1
    assert "Only Reference has scores from every site" in page
    assert "best-ranked" not in page
    assert "dataset-" not in page


def test_names_that_strangers_chose_stay_apart_and_on_one_line(serve, record, tmp_path):
    serve([record(1, 1, 7, "lyon"), record(2, 2, 7, "oslo")], ["St\x1b A\n", "st a", "", "x", "y"])
    page = benchmark.collect("Shift", out=tmp_path / "out").read_text()
    assert "still owe results: Acme at St A (dataset 1), Acme at st a (dataset 2)." in page
    assert read(tmp_path / "out/pooled.yaml")["sites"] == ["St A (dataset 1)", "st a (dataset 2)"]


def test_a_stranger_cannot_rename_an_approved_site(serve, record, tmp_path):
    serve([record(1, 1, 7, "lyon"), record(2, 3, 7, "oslo")], ["Lyon", "x", "LYON", "lyon", "y"])
    benchmark.collect(5, out=tmp_path / "out")
    pooled = read(tmp_path / "out/pooled.yaml")
    assert (pooled["sites"], pooled["left_out"][0]["site"]) == (["Lyon"], "LYON (dataset 3)")


def test_what_is_invalid_is_named_and_neither_pooled_nor_owed(serve, record, tmp_path, caplog):
    caplog.set_level("INFO", "segrely")
    serve([record(1, 1, 7, "lyon"), record(2, 2, 7, "oslo")], invalid=["Oslo", "Acme"])
    benchmark.collect(5, out=tmp_path / "out")
    assert "No approved site owes" in caplog.text
    assert [" ".join(row.values()) for row in read(tmp_path / "out/pooled.yaml")["left_out"]] == [
        "Lyon Acme its model is marked as invalid",
        "Oslo Reference its dataset is marked as invalid",
        "Oslo Acme its dataset is marked as invalid",
    ]


def test_one_sites_bad_result_does_not_block_the_others(serve, record, tmp_path, caplog):
    caplog.set_level("INFO", "segrely")
    failed = record(3, 1, 8, "lima", metadata={"partial": True})
    serve([record(1, 1, 7, "lyon"), record(2, 2, 7, "oslo", results={"dice": 1}), failed])
    with pytest.raises(InputError, match=r"(?s)Reference at Oslo.*--without.*2 \(Oslo\)"):
        benchmark.collect(5, out=tmp_path / "out")
    assert "medperf run -b 5 -d 1 -m 8 --new-result" in caplog.text
    benchmark.collect(5, out=tmp_path / "out", without=[2])
    assert (
        "without that site: Reference at Oslo, Acme at Oslo"
        in (tmp_path / "out/report.html").read_text()
    )


def test_before_any_result_it_still_says_who_owes_one(serve, cli, tmp_path):
    serve([])
    code, _, err = cli("benchmark", "collect", "5", "--out", tmp_path / "out")
    assert (code, err.count("still owes")) == (2, 4)
    with pytest.raises(InputError, match=r"(?s)you own no such.*Give one of 5 \(Shift\)\."):
        benchmark.collect(6, out=tmp_path / "out")
    with pytest.raises(InputError, match="3 is not the id of an approved dataset"):
        benchmark.collect(5, out=tmp_path / "out", without=[3])
    assert not (tmp_path / "out").exists()


@pytest.fixture
def pool_with(record, tmp_path):
    records = [record(1, 2, 7, "lyon"), record(2, 10, 7, "oslo")]
    for name, held in (("all", records), ("a", records[:1]), ("b", records[1:])):
        (tmp_path / f"{name}.json").write_text(json.dumps(held))

    def pool(text, files=()):
        (manifest := tmp_path / "sites.csv").write_text(text.replace(";", "\n"))
        given = [tmp_path / name for name in files]
        app.pool(given, manifest=manifest, all_approved=True, out=tmp_path / "out")
        pooled = read(tmp_path / "out/pooled.yaml")
        return [*pooled["sites"], *pooled["models"]]

    return pool


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("file,site,model,dataset;all.json,Oslo,Net,10;all.json,Lyon,Net,dataset-2", ()),
        ("file,site,model;a.json,Lyon,Net;b.json,Oslo,", ()),
        ("Dataset,Site,Model_ID,Model;2,Lyon,,;10,Oslo,,;,,7,Net", ["all.json"]),
    ],
)
def test_a_manifest_names_the_sites_of_an_export(pool_with, text, files):
    assert pool_with(text, files) == ["Lyon", "Oslo", "Net"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("all.json,Lyon,", "could be any of the datasets"),
        ("all.json,Lyon,2;all.json,Oslo,2", "both 'Lyon' and 'Oslo'"),
        ("all.json,Lyon,2;all.json,Lyon,10", "datasets 2 and 10 both 'Lyon'"),
        ("all.json,Lyon,2;all.json,Oslo,11", "no result has the ids given for Oslo"),
    ],
)
def test_no_name_of_a_manifest_is_dropped_or_guessed(pool_with, rows, cause):
    with pytest.raises(InputError, match=cause):
        pool_with(f"file,site,dataset;{rows}")
