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

from segrely.app.benchmark.archives import write_repeatably
from segrely.app.benchmark.programs import run_shown
from segrely.app.cubes.description import CUBES, MODEL, Cube, image_name
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, scratch_beside, sha256_of

# Each package, and the source root that holds it.
_ROOTS = {name: name for name in ("schemas", "prep", "model", "metrics")}
_ROOTS |= dict.fromkeys(("core", "report", "app"), "src")
_MLCUBES = "mlcubes"
_BUILD_FILES = (
    *("install-packages", "compile", "strip-symbols", "requirements.txt"),
    *("metrics/requirements.txt", "model/requirements.txt", "model/onnx.txt", "model/torch.txt"),
    *(f"{name}/Dockerfile" for name in CUBES),
)
_OF_NO_CUBE = {"__pycache__", "demo_ensemble", _MLCUBES}
# Each layer that a Dockerfile adds to the base image holds one of these folders.
_OWN_FOLDERS = ("recipe", "opt/segrely")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageOptions:
    """What an owner may change in the images. None keeps the Dockerfile's choice."""

    base_image: str | None = None
    wheels: Path | None = None
    torch: str | None = None
    # What the model needs: torch with nnU-Net, and the packages that its Python files ask for.
    has_torch: bool = True
    requirements: tuple[Path, ...] = ()

    def tag(self) -> str:
        """Make the images' tag. It changes with the source, so a kit keeps only current ones."""
        digest = hashlib.sha256(repr((self.base_image, self.torch)).encode())
        digest.update(bytes([self.has_torch]))
        wheels = {wheel.name: wheel for wheel in self.wheel_files()}
        for name, path in (_context_files() | self.own_files() | wheels).items():
            digest.update(f"{name} {sha256_of(path)}".encode())
        return f"{VERSION}-{digest.hexdigest()[:8]}"

    def own_files(self) -> dict[str, Path]:
        """Place `requirements` in the context, by hash, so that an engine's cache sees a change."""
        return {f"{_MLCUBES}/own-{sha256_of(path)}.txt": path for path in self.requirements}

    def wheel_files(self) -> list[Path]:
        """List the wheels to install from, if a folder of them was given."""
        if self.wheels is None:
            return []
        if found := sorted(self.wheels.glob("*.whl")):
            return found
        raise InputError(self.wheels, "it holds no wheel.", "Fill it with `pip wheel`.")

    def build_arguments(self, cube: Cube) -> list[str]:
        """Give these options as the arguments of a cube's Dockerfile."""
        arguments = {
            "BASE_IMAGE": self.base_image or None,
            "PIP_OPTIONS": "--no-index --find-links /mlcubes/wheels" if self.wheels else None,
        }
        if cube == MODEL:
            pins = "model/requirements.txt" if self.has_torch else "model/onnx.txt"
            lists = [pins, *(f"/{name}" for name in self.own_files())]
            arguments["TORCH"] = self.torch if self.has_torch else ""
            arguments["PACKAGES"] = " ".join(f"-r {name}" for name in lists)
        return [f"--build-arg={key}={text}" for key, text in arguments.items() if text is not None]


def build_archive(
    cube: Cube, options: ImageOptions, tag: str, archive: Path, *, engine: str
) -> None:
    """Build a cube's image, and save it as `archive`, whose bytes tell of no time or place."""
    log.info("Building the %s image with %s", cube.name, engine)
    if platform.machine().lower() not in ("x86_64", "amd64"):
        log.warning("The image is for %s, which few hospitals have.", platform.machine())
    name = image_name(cube, tag)
    fix = "Mend what it reports. Without a network, give --base-image and --wheels."
    for path in options.requirements if cube == MODEL else ():
        fix += f" {path} must allow the versions that the image pins."
    with (
        atomic_path(archive) as partial,
        scratch_beside(archive.with_name("image")) as scratch,
    ):
        context, saved = scratch / "context", scratch / "saved.tar"
        _copy_into(context, _context_files() | options.own_files())
        _link_wheels(context / _MLCUBES / "wheels", options.wheel_files())
        arguments = [f"--file={context / _MLCUBES / cube.name / 'Dockerfile'}", f"--tag={name}"]
        arguments += options.build_arguments(cube)
        run_shown([engine, "build", *arguments, context], source=name, fix=fix)
        log.info("Saving %s", archive.name)
        run_shown([engine, "save", f"--output={saved}", name], source=archive, fix="Make room.")
        write_repeatably(saved, name, _OWN_FOLDERS, partial)
        partial.chmod(0o644)  # Whatever the umask, since a web server must read it.


def convert_to_sif(archive: Path, sif: Path, *, engine: str) -> None:
    """Convert a Docker archive for Apptainer or Singularity."""
    log.info("Converting %s to SIF", archive.name)
    with atomic_path(sif) as partial:
        run_shown(
            [engine, "build", "--disable-cache", partial.absolute(), f"docker-archive:{archive}"],
            source=archive,
            fix="Mend what it reports. TMPDIR needs three times the archive's size.",
        )


def _mlcubes() -> Path:
    app = Path(str(resources.files("segrely.app")))
    return app / _MLCUBES if (app / _MLCUBES).is_dir() else app.parents[2] / _MLCUBES


def _context_files() -> dict[str, Path]:
    """List the files that the Dockerfiles need, by their place in a checkout."""
    files = {f"{_MLCUBES}/{name}": _mlcubes() / name for name in _BUILD_FILES}
    for package, root in _ROOTS.items():
        folder = Path(str(resources.files(f"segrely.{package}")))
        for path in sorted(folder.rglob("*")):
            inner = path.relative_to(folder)
            if path.is_file() and _OF_NO_CUBE.isdisjoint(inner.parts):
                files[f"{root}/segrely/{package}/{inner.as_posix()}"] = path
    return files


def _copy_into(folder: Path, files: Mapping[str, Path]) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    # The image keeps these modes, which would otherwise follow the umask.
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _link_wheels(folder: Path, wheels: list[Path]) -> None:
    folder.mkdir()
    for wheel in wheels:
        try:
            os.link(wheel.resolve(), folder / wheel.name)
        except OSError:
            shutil.copyfile(wheel, folder / wheel.name)
