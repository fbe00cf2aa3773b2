"""Submitting a kit's two containers, its model and its benchmark to a MedPerf server.

What is done already is read from the server, not from a file, so an attempt may stop anywhere.
"""

import logging
import shlex
import shutil
import sys

from segrely.app.benchmark import encryption
from segrely.app.benchmark.client import Client, Record, how_to_grant, require_gpus_under_medperf
from segrely.app.benchmark.entries import MedPerfEntry, Registration
from segrely.app.benchmark.kit import JoinedBenchmark
from segrely.app.benchmark.links import is_loopback, require_hosted, require_unhosted
from segrely.app.benchmark.programs import SIF_ENGINES
from segrely.app.cubes.description import CUBES, MODEL
from segrely.core.errors import InputError
from segrely.schemas.results.medperf import APPROVED, PENDING

_UNKNOWN_IDS = {name: f"{name.upper()}_ID" for name in CUBES}

log = logging.getLogger(__name__)


def register_kit(
    registration: Registration, client: Client, *, dry_run: bool, yes: bool
) -> dict[str, int]:
    """Submit what the server lacks, once the user agrees and all is checked. Returns the ids."""
    if dry_run and not client.is_installed:
        print(_plan(registration, client, f"unknown, as {client.program} is not installed"))
        return {}
    server, platform = client.server_and_platform()
    kit = registration.kit
    if kit.joined and kit.joined.server.rstrip("/") != server.rstrip("/"):
        cause = f"it is for a benchmark on {kit.joined.server}, and medperf's profile has {server}."
        raise InputError(kit.root, cause, "Activate that server's profile, or build again.")
    _require_reachable_by_sites(registration, server)
    print(_plan(registration, client, server), file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        return {}
    _require_runnable(platform, sif=registration.sif)
    if client.gpus:
        require_gpus_under_medperf(platform)
    if kit.private_model:
        encryption.require_gpg()
        kit.verified_key()
    if not yes:
        _ask(server)
    for file, link in registration.links.items():
        require_hosted(kit.verified(file), link)
    if kit.private_model:
        require_unhosted(kit.key, registration.links[kit.image(MODEL, sif=registration.sif)])

    log.info("Asking the server what it has already")
    records = {kind: client.records(kind) for kind in ("container", "model")}
    containers = {cube.name: registration.container(cube) for cube in registration.cubes}
    found = {name: each.find_in(records[each.kind]) for name, each in containers.items()}
    for name, entry in containers.items():
        if found[name] is None:
            entry.require_free_name(records["container"] + records[entry.kind])
    ids = {name: record["id"] for name, record in found.items() if record}
    registered = None
    if not registration.model_only:
        registered = _earlier_benchmark(registration.benchmark(_UNKNOWN_IDS | ids), client)

    registration.write_configs()
    ids = {name: _ensure(each, found[name], client)["id"] for name, each in containers.items()}
    if kit.joined:
        _join(kit.joined, ids[MODEL.name], client)
        ids["benchmark"] = kit.joined.id
    elif not registration.model_only:
        registered = _ensure(registration.benchmark(ids), registered, client)
        ids["benchmark"] = registered["id"]
        if registered["approval_status"] == PENDING:
            log.info("An administrator must approve the benchmark before sites can join.")
    if kit.private_model:
        log.info("Whenever an approved site has submitted its certificate, let it in with:")
        log.info("  %s", how_to_grant(ids.get("benchmark", "BENCHMARK"), ids[MODEL.name]))
    return ids


def _asking_to_join(benchmark: JoinedBenchmark, model: object) -> list[str]:
    return ["model", "associate", f"--benchmark={benchmark.id}", f"--model_uid={model}", "-y"]


def _join(benchmark: JoinedBenchmark, model: int, client: Client) -> None:
    """Ask the benchmark to take the model, once. MedPerf first tests it on the demo data."""
    status = client.associations("model").statuses["model"].get((str(model), str(benchmark.id)))
    if status is None:
        log.info("Asking to join benchmark %d", benchmark.id)
        client.submit(_asking_to_join(benchmark, model))
    elif status not in (APPROVED, PENDING):
        again = shlex.join(client.command(_asking_to_join(benchmark, model)))
        cause = f"its owner has rejected model {model}."
        raise InputError(f"benchmark {benchmark.id}", cause, f"To ask again, run `{again}`.")
    log.info("The model is approved." if status == APPROVED else "The benchmark's owner decides.")


def _earlier_benchmark(benchmark: MedPerfEntry, client: Client) -> Record | None:
    """Find the benchmark on the server. None if it is new, and the server will take it."""
    mine = client.records("benchmark", "--mine")
    if registered := benchmark.find_in(mine):
        return registered
    benchmark.require_free_name(client.records("benchmark"))
    for record in mine:
        if record["approval_status"] == PENDING:
            raise InputError(
                record["name"],
                "this benchmark of yours awaits approval, and the server allows only one such.",
                "Ask an administrator of the server to approve or reject it.",
            )
    return None


def _require_runnable(platform: str, *, sif: bool) -> None:
    """Stop unless medperf can run its compatibility test on this machine."""
    fix = "Run `medperf profile set --platform singularity`"
    if platform == "docker" and sif:
        raise InputError("--sif", "medperf's platform is docker.", f"{fix}, or leave it out.")
    if not any(map(shutil.which, SIF_ENGINES if platform == "singularity" else [platform])):
        fix = f"Install it; for docker, a link of that name to podman will do. Or: {fix}."
        raise InputError(platform, "it is medperf's platform, and is not installed.", fix)


def _ensure(entry: MedPerfEntry, record: Record | None, client: Client) -> Record:
    if record is not None:
        log.info("Already registered: %s %d, %s", entry.kind, record["id"], record["name"])
        return record
    log.info("Submitting the %s %s", entry.kind, entry.name)
    client.submit(entry.arguments)
    record = entry.find_in(client.records(entry.kind))
    if record is None:
        cause = "medperf reported success, but the server does not list it."
        raise InputError(entry.name, cause, "Run the same command again.")
    return record


def _plan(registration: Registration, client: Client, server: str) -> str:
    entries = [*map(registration.container, registration.cubes)]
    if not registration.model_only:
        entries.append(registration.benchmark(_UNKNOWN_IDS))
    commands = [entry.arguments for entry in entries]
    if joined := registration.kit.joined:
        commands.append(_asking_to_join(joined, _UNKNOWN_IDS[MODEL.name]))
    return "\n".join(
        [
            f"Server: {server}",
            "Sites will download:",
            *(f"  {link}" for link in registration.links.values()),
            "Commands, once the links are written into the configs. Those done before are skipped:",
            *(f"  {shlex.join(client.command(each))}" for each in commands),
        ]
    )


def _require_reachable_by_sites(registration: Registration, server: str) -> None:
    for link in registration.links.values():
        if is_loopback(link) and not is_loopback(server):
            raise InputError(
                link,
                f"only this machine can download it, but medperf's profile writes to {server}.",
                "Host the kit in public or, for a trial, run `medperf profile activate local`.",
            )


def _ask(server: str) -> None:
    question = f"Submissions cannot be changed later. Write to {server}? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print(file=sys.stderr)
        raise InputError(server, "nothing was submitted.", "Answer y, or give --yes.")
