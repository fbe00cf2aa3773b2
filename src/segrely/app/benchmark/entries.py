"""What a kit becomes on a MedPerf server: two containers, a model and a benchmark."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrely.app.benchmark.client import Record
from segrely.app.benchmark.kit import DEMO, WEIGHTS, Kit, kit_folder
from segrely.app.benchmark.links import resolve_links
from segrely.app.cubes import description
from segrely.app.cubes.description import CONTAINER_CONFIG, METRICS, MODEL, PREP, Cube
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import locked

# The containers' names add an ending to the benchmark's.
_MAX_NAME_LENGTH, _MAX_SERVER_NAME_LENGTH, _MAX_DESCRIPTION_LENGTH = 120, 128, 256
# MedPerf denies a private model without saying what to do. On the same screen it shows this
# container's name, which is the only text there that we choose.
_HOW_TO_ASK = " (denied a private model? Submit a certificate, then ask the benchmark's owner)"
_SUBMITTED_PARAMETERS = "submitted_parameters.yaml"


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
        options = [f"--{k}" if v is True else f"--{k}={v}" for k, v in self.options.items()]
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
        self.kit, self.sif, self.model_only = kit, sif, model_only or kit.joined is not None
        self.cubes = (MODEL,) if self.model_only else (PREP, METRICS, MODEL)
        self.name = _line(name, "--name", _MAX_NAME_LENGTH)
        self._summary = _line(summary, "--description", _MAX_DESCRIPTION_LENGTH)
        files = [kit.image(cube, sif=sif) for cube in self.cubes]
        if not kit.private_model:
            files += [WEIGHTS] if self.model_only else [WEIGHTS, DEMO]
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
        weights_hash = self.kit.hashes.get(WEIGHTS) if cube == MODEL else None
        options: dict[str, object] = {
            "container-config-file": self._path(cube, CONTAINER_CONFIG),
            "parameters-file": self._path(cube, _SUBMITTED_PARAMETERS),
            "image-hash": image_hash,
        }
        if weights_hash:
            options |= {"additional-file": self.links[WEIGHTS], "additional-hash": weights_hash}
        if self.kit.is_private(cube):
            options["decryption-key"] = self.kit.key
        content = {
            "image_hash": image_hash,
            "additional_files_tarball_hash": weights_hash,
            "container_config": self._config(cube),
            "parameters_config": self.kit.parameters[cube],
        }
        links = {"additional_files_tarball_url": self.links[WEIGHTS]} if weights_hash else {}
        kind = "model" if cube == MODEL else "container"
        return MedPerfEntry(kind, self._name_of(cube), options, content, links)

    def benchmark(self, ids: Mapping[str, object]) -> MedPerfEntry:
        """Describe the benchmark's submission. `ids` are by cube, with the model's own id."""
        options = {
            "description": self._summary,
            "data-preparation-container": ids[PREP.name],
            "reference-model": ids[MODEL.name],
            "evaluator-container": ids[METRICS.name],
        }
        content = {
            "name": self.name,
            "data_preparation_mlcube": ids[PREP.name],
            "reference_model": ids[MODEL.name],
            "data_evaluator_mlcube": ids[METRICS.name],
        }
        if self.kit.private_model:
            # That test runs the reference model at a site before the site is approved, and only
            # an approved site can be given the key.
            options["skip-compatibility-tests"] = True
            return MedPerfEntry("benchmark", self.name, options, content, {})
        options |= {"demo-url": self.links[DEMO], "demo-hash": self.kit.hashes[DEMO]}
        content["demo_dataset_tarball_hash"] = self.kit.hashes[DEMO]
        links = {"demo_dataset_tarball_url": self.links[DEMO]}
        return MedPerfEntry("benchmark", self.name, options, content, links)

    def _name_of(self, cube: Cube) -> str:
        name = self.name if self.kit.joined else f"{self.name}-{cube.name}"
        if cube != METRICS:
            return name
        if len(name + _HOW_TO_ASK) > _MAX_SERVER_NAME_LENGTH:
            name = f"{cube.name}-{hashlib.sha256(self.name.encode()).hexdigest()[:12]}"
        return name + _HOW_TO_ASK

    def _config(self, cube: Cube) -> dict[str, Any]:
        link = self.links[self.kit.image(cube, sif=self.sif)]
        return description.container_config(
            cube, link, sif=self.sif, private=self.kit.is_private(cube)
        )

    def _path(self, cube: Cube, name: str) -> Path:
        return self.kit.root.absolute() / cube.name / name


def _line(text: str, option: str, limit: int) -> str:
    """Check a line of text, and strip it as the server would."""
    if not 0 < len(text.strip()) <= limit or not text.isprintable():
        raise InputError(option, "MedPerf cannot store it.", f"Give 1 to {limit} characters.")
    return text.strip()
