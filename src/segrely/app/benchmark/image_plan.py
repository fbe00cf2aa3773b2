"""Which images a kit holds, which of them a build must make, and the making."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from segrely.app.benchmark import encryption, images, kit
from segrely.app.benchmark.archives import add_files
from segrely.app.benchmark.joining import Joining
from segrely.app.benchmark.kit import IMAGES, UPLOAD, PrivateModel
from segrely.app.benchmark.ledger import Ledger
from segrely.app.benchmark.programs import DOCKER_ENGINES, SIF_ENGINES, find_engine
from segrely.app.cubes.description import METRICS, MODEL, PREP, WEIGHTS_INSIDE, image_file
from segrely.core.errors import InputError


@dataclass(frozen=True)
class KitOptions:
    """What a kit holds. With `joining`, its only image is the model's."""

    image: images.ImageOptions
    joining: Joining | None
    demo_cases: int
    private: bool
    sif: bool
    challenge: bool
    engine: str | None


class ImagePlan:
    """The image files of one build. `weights_id` is that of a private model."""

    def __init__(
        self, root: Path, options: KitOptions, made: Ledger, weights_id: str | None
    ) -> None:
        self._root, self._options, self._made, self._weights_id = root, options, made, weights_id
        self.tag = tag = options.image.tag()
        # The model goes last, so that a fault of the build shows in a small image.
        cubes, upload = (MODEL,) if options.joining else (PREP, METRICS, MODEL), root / UPLOAD
        self.public = [cube for cube in cubes if cube != MODEL or not weights_id]
        folders = {cube: upload if cube in self.public else root / IMAGES for cube in cubes}
        self._archives = {cube: folders[cube] / image_file(cube, tag, sif=False) for cube in cubes}
        self._sifs = {cube: upload / image_file(cube, tag, sif=True) for cube in self.public}
        # By whether it is a SIF file.
        self._encrypted = {
            sif: upload / kit.encrypted_file(tag, weights_id, sif=sif)
            for sif in (False, True)
            if weights_id
        }
        # SIF files outlast a build that does not ask for them.
        self.files = [*self._archives.values(), *self._sifs.values(), *self._encrypted.values()]
        # So do earlier encrypted images, which no build could make again for their registrations.
        self.files += sorted(filter(made.knows, {*upload.glob("*.gpg")} - {*self.files}))
        self.uploads = [self._archives[cube] for cube in self.public]
        self.uploads += self._sifs.values() if options.sif else ()
        self.uploads += (path for sif, path in self._encrypted.items() if options.sif or not sif)
        self._require_key()
        self.stale = self._stale()
        self._builder = self._converter = ""

    def _stale(self) -> set[Path]:
        """List the files that must go: damaged ones, and all that were made from such."""
        needed = {*self._archives.values(), *self.uploads}
        stale = {path for path in needed if not self._made.is_unchanged(path)}
        stale |= {sif for cube, sif in self._sifs.items() if self._archives[cube] in stale}
        return stale

    def _require_key(self) -> None:
        """Stop rather than replace the key of an encrypted image of these weights."""
        for image in sorted((self._root / UPLOAD).glob(f"*-{self._weights_id}.*.gpg")):
            if not self._made.is_unchanged(self._key):
                cause = f"the key of {image.name} is missing, or is another."
                fix = f"Put it back. For a new key and a new image, delete {image}."
                raise InputError(self._key, cause, fix)

    @property
    def _key(self) -> Path:
        assert self._weights_id
        return kit.key_file(self._root, self._weights_id)

    def find_programs(self) -> None:
        """Stop unless all that `make` needs is installed."""
        if not self.stale.isdisjoint(self._archives.values()):
            self._builder = find_engine(self._options.engine, DOCKER_ENGINES)
        sifs = {*self._sifs.values(), self._encrypted.get(True)}
        if self._options.sif and not self.stale.isdisjoint(sifs):
            self._converter = find_engine(None, SIF_ENGINES)

    def make(self, weights: Mapping[str, Path], scratch: Path) -> PrivateModel | None:
        """Make the stale files that are needed. Readable weights go only into `scratch`."""
        for cube, archive in self._archives.items():
            if archive in self.stale:
                options = self._options.image
                images.build_archive(cube, options, self.tag, archive, engine=self._builder)
                self._made.record(archive)
        due = self.stale.intersection(self.uploads)
        for cube, sif in self._sifs.items():
            if sif in due:
                images.convert_to_sif(self._archives[cube], sif, engine=self._converter)
                self._made.record(sif)
        if not self._weights_id:
            return None
        encryption.make_key(self._key)
        self._made.record(self._key)
        plain = {False: scratch / "model.tar", True: scratch / "model.sif"}
        if not due.isdisjoint(self._encrypted.values()):
            # MedPerf removes the image of this name after each run, so it is no public model's.
            name = f"localhost/segrely-private:{self.tag}-{self._weights_id}"
            self.with_weights(name, weights, plain[False])
        for is_sif, path in self._encrypted.items():
            if path in due:
                if is_sif:
                    images.convert_to_sif(plain[False], plain[True], engine=self._converter)
                encryption.encrypt(plain[is_sif], self._key, path)
                self._made.record(path)
        return PrivateModel(self._weights_id, self._made.hash_of(self._key))

    def with_weights(self, name: str, weights: Mapping[str, Path], out: Path) -> None:
        """Write the model's image as `name`, with `weights` inside. No engine gets to keep them."""
        inside = {f"{WEIGHTS_INSIDE.lstrip('/')}/{file}": path for file, path in weights.items()}
        add_files(self._archives[MODEL], name, inside, out)
