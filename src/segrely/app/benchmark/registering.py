"""Submitting a kit's two containers, its model and its benchmark to a MedPerf server.

What is done already is read from the server, not from a file, so an attempt may stop anywhere.
"""

import logging
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrely.app.benchmark.kit import (
    DEMO,
    WEIGHTS,
    Kit,
    is_loopback,
    kit_folder,
    require_hosted,
    resolve_links,
)
from segrely.app.benchmark.programs import SIF_ENGINES, Client, require_gpus_under_medperf
from segrely.app.cubes import description
from segrely.app.cubes.description import CONTAINER_CONFIG, CUBES, METRICS, MODEL, PREP, Cube
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import locked

# The server's limit is 128, and the containers' names add an ending.
_MAX_NAME_LENGTH, _MAX_DESCRIPTION_LENGTH = 120, 256
_SUBMITTED_PARAMETERS = "submitted_parameters.yaml"
_UNKNOWN_IDS = {name: f"{name.upper()}_ID" for name in CUBES}

Record = Mapping[str, Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MedPerfEntry:
    """A container, model or benchmark to submit, and how to know it on the server.

    `content` is the fields by which its record is known. `links` are further fields, which the
    server leaves out when it compares two records.
    """

    kind: str
    name: str
    options: Mapping[str, object]
    content: Record
    links: Record

    @property
    def arguments(self) -> list[str]:
        """The arguments of `medperf` that submit it."""
        options = [f"--{key}={value}" for key, value in self.options.items()]
        return [self.kind, "submit", f"--name={self.name}", *options, "--operational"]

    def find_in(self, records: Sequence[Record]) -> Record | None:
        """Find its record, under any name, since the server refuses the same content twice."""
        for record in records:
            fields = record["container"] or {} if self.kind == "model" else record
            # The server gives null or "" for a field that was left out.
            if all((fields.get(k) or None) == value for k, value in self.content.items()):
                self._require_usable(record, fields)
                return record
        return None

    def _require_usable(self, record: Record, fields: Record) -> None:
        has = f"the server has it as {self.kind} {record['id']}"
        anew = "host the kit at another address, and give another --name."
        is_live = all(r["is_valid"] and r["state"] == "OPERATION" for r in (record, fields))
        if not is_live or record.get("approval_status") == "REJECTED":
            cause = f"{has}, but invalid, rejected or not operational."
            raise InputError(self.name, cause, anew.capitalize())
        for field, link in self.links.items():
            if fields[field] != link:
                cause = f"{has}, with the link {fields[field]} in place of {link}."
                raise InputError(self.name, cause, f"Keep that link, or {anew}")

    def require_free_name(self, records: Sequence[Record]) -> None:
        """Refuse a name that one of `records` has."""
        if any(record["name"] == self.name for record in records):
            cause = f"the server has the name {self.name!r} already, for other content or links."
            raise InputError("--name", cause, "A submission is final. Give another name.")


class Registration:
    """A kit, with all that the owner says about it checked."""

    def __init__(
        self,
        kit: Kit,
        name: str,
        summary: str,
        url: str | None,
        links: Mapping[str, str],
        *,
        sif: bool,
        model_only: bool,
    ) -> None:
        self.kit, self.sif, self.model_only = kit, sif, model_only
        self.cubes = (MODEL,) if model_only else (PREP, METRICS, MODEL)
        self.name = _line(name, "--name", _MAX_NAME_LENGTH)
        self._summary = _line(summary, "--description", _MAX_DESCRIPTION_LENGTH)
        files = [*(kit.image(cube, sif=sif) for cube in self.cubes), WEIGHTS]
        files += [] if model_only else [DEMO]
        if missing := [file for file in files if file not in kit.hashes]:
            fix = f"Run `segrely benchmark build{' --sif' if sif else ''}` again."
            raise InputError(kit.root, f"it was built without {missing[0]}.", fix)
        self.links = resolve_links(files, url, links)

    def write_configs(self) -> None:
        """Write the configs with the real links, and the parameters as they were checked."""
        texts = {}
        for cube in self.cubes:
            config, parameters = self._config(cube), self.kit.parameters[cube]
            texts[f"{cube.name}/{CONTAINER_CONFIG}"] = description.config_text(config)
            texts[f"{cube.name}/{_SUBMITTED_PARAMETERS}"] = description.config_text(parameters)
        folder = kit_folder(self.kit.root, presumed=texts)
        with locked(self.kit.root):
            entries = {*folder.written(), *texts}
            folder.claim(entries, keep=entries)
            for name, text in texts.items():
                write_atomically(self.kit.root / name, text)

    def container(self, cube: Cube) -> MedPerfEntry:
        """Describe the submission of a cube."""
        image_hash = self.kit.hashes[self.kit.image(cube, sif=self.sif)]
        weights_hash = self.kit.hashes[WEIGHTS] if cube == MODEL else None
        options: dict[str, object] = {
            "container-config-file": self._path(cube, CONTAINER_CONFIG),
            "parameters-file": self._path(cube, _SUBMITTED_PARAMETERS),
            "image-hash": image_hash,
        }
        if weights_hash:
            options |= {"additional-file": self.links[WEIGHTS], "additional-hash": weights_hash}
        content = {
            "image_hash": image_hash,
            "additional_files_tarball_hash": weights_hash,
            "container_config": self._config(cube),
            "parameters_config": self.kit.parameters[cube],
        }
        links = {"additional_files_tarball_url": self.links[WEIGHTS]} if weights_hash else {}
        kind = "model" if cube == MODEL else "container"
        return MedPerfEntry(kind, f"{self.name}-{cube.name}", options, content, links)

    def benchmark(self, ids: Mapping[str, object]) -> MedPerfEntry:
        """Describe the benchmark's submission. `ids` are by cube, with the model's own id."""
        options = {
            "description": self._summary,
            "demo-url": self.links[DEMO],
            "demo-hash": self.kit.hashes[DEMO],
            "data-preparation-container": ids[PREP.name],
            "reference-model": ids[MODEL.name],
            "evaluator-container": ids[METRICS.name],
        }
        content = {
            "name": self.name,
            "demo_dataset_tarball_hash": self.kit.hashes[DEMO],
            "data_preparation_mlcube": ids[PREP.name],
            "reference_model": ids[MODEL.name],
            "data_evaluator_mlcube": ids[METRICS.name],
        }
        links = {"demo_dataset_tarball_url": self.links[DEMO]}
        return MedPerfEntry("benchmark", self.name, options, content, links)

    def _config(self, cube: Cube) -> dict[str, Any]:
        link = self.links[self.kit.image(cube, sif=self.sif)]
        return description.container_config(cube, link, sif=self.sif)

    def _path(self, cube: Cube, name: str) -> Path:
        return self.kit.root.absolute() / cube.name / name


def _line(text: str, option: str, limit: int) -> str:
    """Check a line of text, and strip it as the server would."""
    if not 0 < len(text.strip()) <= limit or not text.isprintable():
        raise InputError(option, "MedPerf cannot store it.", f"Give 1 to {limit} characters.")
    return text.strip()


def register_kit(
    registration: Registration, client: Client, *, dry_run: bool, yes: bool
) -> dict[str, int]:
    """Submit what the server lacks, once the user agrees and all is checked. Returns the ids."""
    if dry_run and not client.is_installed:
        print(_plan(registration, client, f"unknown, as {client.program} is not installed"))
        return {}
    server, platform = client.server_and_platform()
    _require_reachable_by_sites(registration, server)
    print(_plan(registration, client, server), file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        return {}
    _require_runnable(platform, sif=registration.sif)
    if client.gpus:
        require_gpus_under_medperf(platform)
    if not yes:
        _ask(server)
    for file, link in registration.links.items():
        require_hosted(registration.kit.verified(file), link)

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
    if registration.model_only:
        return ids
    registered = _ensure(registration.benchmark(ids), registered, client)
    if registered["approval_status"] == "PENDING":
        log.info("An administrator of the server must approve the benchmark before sites can join.")
    return ids | {"benchmark": registered["id"]}


def _earlier_benchmark(benchmark: MedPerfEntry, client: Client) -> Record | None:
    """Find the benchmark on the server. None if it is new, and the server will take it."""
    mine = client.records("benchmark", "--mine")
    if registered := benchmark.find_in(mine):
        return registered
    benchmark.require_free_name(client.records("benchmark"))
    for record in mine:
        if record["approval_status"] == "PENDING":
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
    return "\n".join(
        [
            f"Server: {server}",
            "Sites will download:",
            *(f"  {link}" for link in registration.links.values()),
            "Commands, once the links are written into the configs. Those done before are skipped:",
            *(f"  {shlex.join(client.command(each.arguments))}" for each in entries),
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
