"""A kit, which `build` writes and `rehearse` and `register` read, and the links to its files."""

import ipaddress
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from segrely.app.cubes.description import METRICS, MODEL, PARAMETERS, PREP, Cube, image_file
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.files import sha256_of
from segrely.core.runtime.outputs import OutputFolder
from segrely.schemas.conditions import SHARED_DRAWS
from segrely.schemas.documents import read_record, read_settings
from segrely.schemas.parameters import MetricsParameters, ModelParameters, read_metrics_parameters
from segrely.schemas.records import Keywords, Record, Sha256
from segrely.schemas.study import StudyFile, read_draft
from segrely.schemas.tasks import resolve_task

KIT_FILE, UPLOAD = "kit.json", "upload"
WEIGHTS, DEMO = "weights.tar.gz", "demo.tar.gz"
# PostgreSQL indexes a container's config and parameters together, in 2,704 compressed bytes.
# This much fits beside the longest config and link, even if neither it nor the link compresses.
MAX_PARAMETER_BYTES = 1000
# The images of such a kit know only version 1 of the corruptions, so that is their default.
_WITH_SHARED_DRAWS_ONLY = "0.1.0"
_MAX_LINK_LENGTH, _TIMEOUT_SECONDS = 256, 30
_BUILD_AGAIN = "Run `segrely benchmark build` again."
_Name = Annotated[str, Keywords(pattern="^[0-9a-z][0-9a-z._-]*$")]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KitManifest(Record):
    """kit.json: what `segrely benchmark build` made. It is written last."""

    FORMAT = "kit"
    segrely_version: str
    image_tag: _Name
    # The hash of each file in upload/.
    files: Mapping[_Name, Sha256]


@dataclass(frozen=True)
class Kit:
    """A finished kit: its images' tag, the hashes of its uploads, and each cube's parameters."""

    root: Path
    image_tag: str
    hashes: Mapping[str, str]
    parameters: Mapping[Cube, dict[str, Any]]

    def image(self, cube: Cube, *, sif: bool) -> str:
        """Name the file of a cube's image."""
        return image_file(cube, self.image_tag, sif=sif)

    def verified(self, name: str) -> Path:
        """Give the path of a file to upload, if it still has the hash that was recorded."""
        path = self.root / UPLOAD / name
        log.info("Checking the hash of %s", name)
        if not path.is_file() or sha256_of(path) != self.hashes.get(name):
            raise InputError(path, "it is missing, or changed since the build.", _BUILD_AGAIN)
        return path


def kit_folder(root: Path, presumed: Collection[str] = ()) -> OutputFolder:
    """Give the kit as an output folder. `build` and `register` share its journal."""
    return OutputFolder(root, ".written.json", presumed=presumed)


def open_kit(root: Path) -> Kit:
    """Read a kit, and check its parameter files again, since they may have been edited."""
    if not (root / KIT_FILE).is_file():
        raise InputError(root, f"it has no {KIT_FILE}, so it is no finished kit.", _BUILD_AGAIN)
    manifest = read_record(root / KIT_FILE, KitManifest)
    paths = {cube: root / cube.name / PARAMETERS for cube in (PREP, MODEL, METRICS)}
    draft = read_draft(paths[PREP])
    prepared_for = draft.for_task(resolve_task(named=draft.named_task, cases=[root]))
    if manifest.segrely_version == _WITH_SHARED_DRAWS_ONLY and not prepared_for.is_version_fixed:
        prepared_for = prepared_for.in_version(SHARED_DRAWS)
    scored_by = read_metrics_parameters(paths[METRICS], prepared_for).study.continuing(prepared_for)
    if scored_by.preparation_hash != prepared_for.preparation_hash:
        is_version = scored_by.differs_in_version_alone(prepared_for)
        keys = "corruptions_version differs" if is_version else "conditions or seed differ"
        cause = f"its {keys} from what {paths[PREP]} says."
        raise InputError(paths[METRICS], cause, _BUILD_AGAIN)
    # As written, since the kit's images refuse any key that they do not know.
    kinds = {PREP: StudyFile, MODEL: ModelParameters, METRICS: MetricsParameters}
    parameters = {
        cube: {"format_version": 1} | read_settings(path, kinds[cube])
        for cube, path in paths.items()
    }
    for cube, document in parameters.items():
        require_storable(document, paths[cube])
    return Kit(root, manifest.image_tag, manifest.files, parameters)


def is_storable(parameters: Mapping[str, Any]) -> bool:
    """Whether a MedPerf server is sure to store these parameters."""
    return len(json.dumps(parameters)) <= MAX_PARAMETER_BYTES


def require_storable(parameters: Mapping[str, Any], source: Path | str) -> None:
    """Refuse parameters that a MedPerf server may not store."""
    if not is_storable(parameters):
        size = len(json.dumps(parameters))
        raise InputError(
            source,
            f"the parameters take {size:,} bytes, and a MedPerf server is sure to store only "
            f"{MAX_PARAMETER_BYTES:,}.",
            "Use fewer conditions; about 45 fit.",
        )


def resolve_links(
    files: Sequence[str], url: str | None, given: Mapping[str, str]
) -> dict[str, str]:
    """Give each file's link: the one `given` for it, or else its name under `url`."""
    if unknown := sorted(given.keys() - set(files)):
        cause = f"the kit submits no file {unknown[0]}."
        raise InputError("--link", cause, f"Name one of {', '.join(files)}.")
    links = {}
    for file in files:
        if file not in given and url is None:
            raise InputError("--url", f"{file} has no link.", "Say where KIT/upload is hosted.")
        links[file] = link = given.get(file) or f"{(url or '').rstrip('/')}/{file}"
        if not re.fullmatch(r"https?://[\w.:@\[\]-]+/\S+|synapse:syn\d+", link):
            fix = "Give an http or https URL without spaces, or synapse:ID."
            raise InputError(link, "MedPerf cannot download from it.", fix)
        if len(link) > _MAX_LINK_LENGTH:
            cause = f"MedPerf stores only {_MAX_LINK_LENGTH} characters of a link."
            raise InputError(link, cause, "Host the file at a shorter address.")
    return links


def is_loopback(url: str) -> bool:
    """Whether only this machine can reach the URL."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_hosted(path: Path, link: str) -> None:
    """Refuse a dead link, which MedPerf would accept for a file that it has cached."""
    if link.startswith("synapse:"):
        return
    fix = f"Upload {path} there, for anyone to download."
    request = Request(link, headers={"User-Agent": f"segrely/{VERSION}"})
    try:
        with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            size = response.headers.get("Content-Length")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(link, f"it cannot be downloaded ({error}).", fix) from error
    if size not in (None, str(path.stat().st_size)):
        raise InputError(link, f"it is another file, of {size} bytes.", fix)
