"""The four submissions of a benchmark: their commands, and how to know each on the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrely.app.benchmark.kit import DEMO, WEIGHTS, Kit, kit_folder
from segrely.app.benchmark.links import resolve_links
from segrely.app.cubes.configs import CONTAINER_CONFIG, config_text, container_config
from segrely.app.cubes.description import METRICS, MODEL, PREP, Cube
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import locked

# The server's limit is 128, and the containers' names add an ending.
MAX_NAME_LENGTH, MAX_DESCRIPTION_LENGTH = 120, 256
_SUBMITTED_PARAMETERS = "submitted_parameters.yaml"

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Submission:
    """`content` is the fields by which the server's record of it is known.

    `links` are further fields, which the server leaves out when it compares two records.
    """

    kind: str
    name: str
    options: Mapping[str, object]
    content: Record
    links: Record

    @property
    def arguments(self) -> list[str]:
        options = [f"--{key}={value}" for key, value in self.options.items()]
        return [self.kind, "submit", f"--name={self.name}", *options, "--operational"]

    def find_in(self, records: Sequence[Record]) -> Record | None:
        """A container of any name will do, since the server refuses the same content twice."""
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
        if any(record["name"] == self.name for record in records):
            cause = f"the server has the name {self.name!r} already, for other content or links."
            raise InputError("--name", cause, "A submission is final. Give another name.")


class Registration:
    """A kit, with all that the owner says about it checked."""

    def __init__(
        self,
        kit: Kit,
        name: str,
        description: str,
        url: str | None,
        links: Mapping[str, str],
        *,
        sif: bool,
        model_only: bool,
    ) -> None:
        self.kit, self.sif, self.model_only = kit, sif, model_only
        self.cubes = (MODEL,) if model_only else (PREP, METRICS, MODEL)
        self.name = _line(name, "--name", MAX_NAME_LENGTH)
        self._description = _line(description, "--description", MAX_DESCRIPTION_LENGTH)
        files = [*(kit.image(cube, sif=sif) for cube in self.cubes), WEIGHTS]
        files += [] if model_only else [DEMO]
        if missing := [file for file in files if file not in kit.hashes]:
            fix = f"Run `segrely benchmark build{' --sif' if sif else ''}` again."
            raise InputError(kit.root, f"it was built without {missing[0]}.", fix)
        self.links = resolve_links(files, url, links)

    def write_configs(self) -> None:
        """With the real links, and the parameters as they were checked."""
        texts = {}
        for cube in self.cubes:
            texts[f"{cube.name}/{CONTAINER_CONFIG}"] = config_text(self._config(cube))
            texts[f"{cube.name}/{_SUBMITTED_PARAMETERS}"] = config_text(self.kit.parameters[cube])
        folder = kit_folder(self.kit.root, presumed=texts)
        with locked(self.kit.root):
            entries = {*folder.written(), *texts}
            folder.claim(entries, keep=entries)
            for name, text in texts.items():
                write_atomically(self.kit.root / name, text)

    def container(self, cube: Cube) -> Submission:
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
        return Submission(kind, f"{self.name}-{cube.name}", options, content, links)

    def benchmark(self, ids: Mapping[str, object]) -> Submission:
        """`ids` are by cube. The model's is that of the model, not of its container."""
        options = {
            "description": self._description,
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
        return Submission("benchmark", self.name, options, content, links)

    def _config(self, cube: Cube) -> dict[str, Any]:
        link = self.links[self.kit.image(cube, sif=self.sif)]
        return container_config(cube, link, sif=self.sif)

    def _path(self, cube: Cube, name: str) -> Path:
        return self.kit.root.absolute() / cube.name / name


def _line(text: str, option: str, limit: int) -> str:
    """Stripped, as the server would store it."""
    if not 0 < len(text.strip()) <= limit or not text.isprintable():
        raise InputError(option, "MedPerf cannot store it.", f"Give 1 to {limit} characters.")
    return text.strip()
