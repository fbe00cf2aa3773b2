"""A kit, which `build` writes and `rehearse` and `register` read."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from segrely.app.cubes.description import METRICS, MODEL, PARAMETERS, PREP, Cube, image_file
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
# Folders that stay with the owner: of private models' keys, and of images that are not uploaded.
KEYS, IMAGES = "keys", "images"
WEIGHTS, DEMO = "weights.tar.gz", "demo.tar.gz"
# PostgreSQL indexes a container's config and parameters together, in 2,704 compressed bytes.
# This much fits beside the longest config and link, even if neither it nor the link compresses.
MAX_PARAMETER_BYTES = 1000
# The images of such a kit know only version 1 of the corruptions, so that is their default.
_WITH_SHARED_DRAWS_ONLY = "0.1.0"
_BUILD_AGAIN = "Run `segrely benchmark build` again."
_Name = Annotated[str, Keywords(pattern="^[0-9a-z][0-9a-z._-]*$")]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrivateModel:
    """Weights that are inside an encrypted image."""

    # The start of their hash. Other weights get another file and another key.
    weights_id: _Name
    key_sha256: Sha256


@dataclass(frozen=True)
class HostedImage:
    """The image of a container that is registered."""

    link: str
    sha256: Sha256
    is_sif: bool


@dataclass(frozen=True)
class JoinedBenchmark:
    """The benchmark that a model was built for."""

    server: str
    id: int
    prep: HostedImage
    metrics: HostedImage


@dataclass(frozen=True)
class KitManifest(Record):
    """kit.json: what `segrely benchmark build` made. It is written last."""

    FORMAT, LATER = "kit", ("private_model", "joined_benchmark")
    segrely_version: str
    image_tag: _Name
    # The hash of each file in upload/.
    files: Mapping[_Name, Sha256]
    private_model: PrivateModel | None = None
    joined_benchmark: JoinedBenchmark | None = None


@dataclass(frozen=True)
class Kit:
    """A finished kit: its images' tag, the hashes of its uploads, and each cube's parameters."""

    root: Path
    image_tag: str
    hashes: Mapping[str, str]
    parameters: Mapping[Cube, dict[str, Any]]
    private_model: PrivateModel | None
    joined: JoinedBenchmark | None

    def is_private(self, cube: Cube) -> bool:
        """Whether the cube's image is encrypted, and holds the weights."""
        return cube == MODEL and self.private_model is not None

    def hosted(self, cube: Cube) -> HostedImage | None:
        """Give the cube's image if it is the joined benchmark's, and not the kit's own."""
        joined = self.joined
        return {PREP: joined.prep, METRICS: joined.metrics}.get(cube) if joined else None

    @property
    def key(self) -> Path:
        """Where a private model's key belongs."""
        assert self.private_model is not None
        return key_file(self.root, self.private_model.weights_id).absolute()

    def verified_key(self) -> Path:
        """Give the path of a private model's key, if it is the one that the image was made with."""
        assert self.private_model is not None
        if not self.key.is_file() or sha256_of(self.key) != self.private_model.key_sha256:
            fix = "Put it back, or ask the model's owner for it."
            raise InputError(self.key, "the model's key is missing, or is another.", fix)
        return self.key

    def image(self, cube: Cube, *, sif: bool) -> str:
        """Name the file of a cube's image."""
        if cube == MODEL and self.private_model:
            return encrypted_file(self.image_tag, self.private_model.weights_id, sif=sif)
        return image_file(cube, self.image_tag, sif=sif)

    def verified(self, name: str) -> Path:
        """Give the path of a file to upload, if it still has the hash that was recorded."""
        path = self.root / UPLOAD / name
        log.info("Checking the hash of %s", name)
        if not path.is_file() or sha256_of(path) != self.hashes.get(name):
            raise InputError(path, "it is missing, or changed since the build.", _BUILD_AGAIN)
        return path


def encrypted_file(tag: str, weights_id: str, *, sif: bool) -> str:
    """Name the file of a private model's image."""
    return image_file(MODEL, f"{tag}-{weights_id}", sif=sif) + ".gpg"


def key_file(root: Path, weights_id: str) -> Path:
    """Give the place of a private model's key. No build removes one, as sites may depend on it."""
    return root / KEYS / f"{weights_id}.key"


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
    own = manifest.private_model, manifest.joined_benchmark
    return Kit(root, manifest.image_tag, manifest.files, parameters, *own)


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
