"""Building the three images from their Dockerfiles and the source of this very segrely."""

import hashlib
import logging
import os
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.benchmark.programs import run_shown
from segrely.app.cubes.description import CUBES, MODEL, Cube, image_name
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path

# Each package, and the source root that holds it.
_ROOTS = {name: name for name in ("schemas", "prep", "model", "metrics")}
_ROOTS |= dict.fromkeys(("core", "report", "app"), "src")
_RECIPES = "mlcubes"
_RECIPE_FILES = (
    *("install-packages", "requirements.txt", "model/requirements.txt", "model/torch.txt"),
    *(f"{name}/Dockerfile" for name in CUBES),
)
_CHALLENGE_RECIPE = "model/challenge.Dockerfile"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageOptions:
    """What an owner may change in the images. None keeps the Dockerfile's choice."""

    base_image: str | None = None
    wheels: Path | None = None
    torch: str | None = None

    def tag(self) -> str:
        """It changes with the source, so that a kit keeps only images that are current."""
        digest = hashlib.sha256(repr((self.base_image, self.torch)).encode())
        for name, path in _context_files().items():
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
        digest.update(repr([wheel.name for wheel in self.wheel_files()]).encode())
        return f"{VERSION}-{digest.hexdigest()[:8]}"

    def wheel_files(self) -> list[Path]:
        if self.wheels is None:
            return []
        if found := sorted(self.wheels.glob("*.whl")):
            return found
        raise InputError(self.wheels, "it holds no wheel.", "Fill it with `pip wheel`.")

    def build_options(self, cube: Cube) -> list[str]:
        arguments = {
            "BASE_IMAGE": self.base_image,
            "PIP_OPTIONS": "--no-index --find-links /mlcubes/wheels" if self.wheels else None,
            "TORCH": self.torch if cube == MODEL else None,
        }
        return [f"--build-arg={name}={value}" for name, value in arguments.items() if value]


def build_archive(
    cube: Cube, recipe: ImageOptions, tag: str, archive: Path, *, engine: str
) -> None:
    log.info("Building the %s image with %s", cube.name, engine)
    if platform.machine().lower() not in ("x86_64", "amd64"):
        log.warning("The image is for %s, which few hospitals have.", platform.machine())
    name = image_name(cube, tag)
    with atomic_path(archive) as partial:
        with TemporaryDirectory(prefix=".context-", dir=archive.parent) as context:
            _fill_context(Path(context), recipe)
            dockerfile = Path(context, _RECIPES, cube.name, "Dockerfile")
            options = [f"--file={dockerfile}", f"--tag={name}", *recipe.build_options(cube)]
            run_shown(
                [engine, "build", *options, Path(context).absolute()],
                source=name,
                fix="Mend what it reports. Without a network, give --base-image and --wheels.",
            )
        _save(name, partial, archive, engine)


def build_challenge_archive(
    model_archive: Path, tag: str, files: Mapping[str, Path], archive: Path, *, engine: str
) -> None:
    """The model image with `files` in /model, since a challenge mounts only the cases."""
    log.info("Building the challenge image with %s", engine)
    name = f"localhost/segrely-challenge:{tag}"
    # The kit may have kept the archive of an image that the engine no longer has.
    run_shown([engine, "load", f"--input={model_archive}"], source=model_archive, fix="Make room.")
    with atomic_path(archive) as partial:
        with TemporaryDirectory(prefix=".context-", dir=archive.parent) as context:
            for inner, path in files.items():
                Path(context, "model", inner).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, Path(context, "model", inner))
            # Whatever the umask, since the container may run as any user.
            for path in Path(context).rglob("*"):
                path.chmod(0o755 if path.is_dir() else 0o644)
            dockerfile = shutil.copyfile(
                _recipes() / _CHALLENGE_RECIPE, Path(context, "Dockerfile")
            )
            options = [f"--file={dockerfile}", f"--tag={name}"]
            options.append(f"--build-arg=MODEL_IMAGE={image_name(MODEL, tag)}")
            run_shown(
                [engine, "build", *options, Path(context).absolute()],
                source=name,
                fix="Mend what it reports.",
            )
        _save(name, partial, archive, engine)


def _save(name: str, partial: Path, archive: Path, engine: str) -> None:
    log.info("Saving %s", archive.name)
    run_shown([engine, "save", f"--output={partial}", name], source=archive, fix="Make room.")
    partial.chmod(0o644)  # Docker saves it for its owner alone, and a web server must read it.


def convert_to_sif(archive: Path, sif: Path, *, engine: str) -> None:
    log.info("Converting %s to SIF", archive.name)
    with atomic_path(sif) as partial:
        run_shown(
            [engine, "build", "--disable-cache", partial.absolute(), f"docker-archive:{archive}"],
            source=archive,
            fix="Mend what it reports. TMPDIR needs three times the archive's size.",
        )


def _recipes() -> Path:
    app = Path(str(resources.files("segrely.app")))
    return app / _RECIPES if (app / _RECIPES).is_dir() else app.parents[2] / _RECIPES


def _context_files() -> dict[str, Path]:
    """By their place in a checkout, which is the context that the Dockerfiles expect."""
    files = {f"{_RECIPES}/{name}": _recipes() / name for name in _RECIPE_FILES}
    for package, root in _ROOTS.items():
        folder = Path(str(resources.files(f"segrely.{package}")))
        for path in sorted(folder.rglob("*")):
            inner = path.relative_to(folder)
            if path.is_file() and not {"__pycache__", _RECIPES} & set(inner.parts):
                files[f"{root}/segrely/{package}/{inner.as_posix()}"] = path
    return files


def _fill_context(context: Path, recipe: ImageOptions) -> None:
    for name, path in _context_files().items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, context / name)
    wheels = context / _RECIPES / "wheels"
    wheels.mkdir()
    for wheel in recipe.wheel_files():
        try:
            os.link(wheel.resolve(), wheels / wheel.name)
        except OSError:
            shutil.copyfile(wheel, wheels / wheel.name)
