"""A medperf client and server in one file, with the server's rules for names and ids."""

import json
import sys
from pathlib import Path

import yaml

path, arguments = Path(sys.argv[1]), sys.argv[2:]
kind, action, *rest = arguments[arguments[0] == "--gpus=all" :]
state = json.loads(path.read_text())
state["calls"].append(arguments)
path.write_text(json.dumps(state))
options = dict(option.removeprefix("--").partition("=")[::2] for option in rest)


def add(kind, **fields):
    records = state["records"][kind]
    assert all(record["name"] != options["name"] for record in records)
    fields |= {"is_valid": True, "state": "OPERATION"}
    records.append({"id": len(records) + 1, "name": options["name"], **fields})
    return records[-1]


if state["fail_on"] == [kind, action]:
    sys.exit("the connection was lost")
elif kind == "profile":
    print(f"Profile 'local':\nplatform: {state['platform']}\nserver: {state['server']}")
elif action == "view":
    listed = [r for r in state["records"][kind] if "mine" not in options or not r.get("owner")]
    if "benchmark" in options:
        listed = [r for r in listed if r["benchmark"] == int(options["benchmark"])]
    Path(options["output"]).write_text(json.dumps(listed))
elif kind == "association":
    of = "dataset" if "-d" in rest else "model"
    print(f"MedPerf 0.3.0\n  {of.title()} UID    Benchmark UID    Initiated by  Status\n---  ---")
    for number, benchmark, status in state["associations"][of]:
        print(f"   {number}   {benchmark}   3  {status}")
elif action == "associate":
    state["associations"]["model"].append([options["model_uid"], options["benchmark"], "PENDING"])
elif kind == "benchmark":
    if "skip-compatibility-tests" in options:
        options |= {"demo-url": "link", "demo-hash": "hash"}
    add(
        kind,
        approval_status=state["approval"],
        metadata={},
        demo_dataset_tarball_url=options["demo-url"],
        demo_dataset_tarball_hash=options["demo-hash"],
        data_preparation_mlcube=int(options["data-preparation-container"]),
        reference_model=int(options["reference-model"]),
        data_evaluator_mlcube=int(options["evaluator-container"]),
    )
else:
    container = add(
        "container",
        image_hash=options["image-hash"],
        additional_files_tarball_url=options.get("additional-file", ""),
        additional_files_tarball_hash=options.get("additional-hash", ""),
        container_config=yaml.safe_load(Path(options["container-config-file"]).read_text()),
        parameters_config=yaml.safe_load(Path(options["parameters-file"]).read_text()),
    )
    is_encrypted = container["container_config"]["container_type"].startswith("Encrypted")
    assert is_encrypted == Path(options.get("decryption-key", "")).is_file()
    if kind == "model":
        add(kind, container=container)
path.write_text(json.dumps(state))
