"""Running a kit's five tasks in their containers as MedPerf would, with no server."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp

import yaml

from segrely.app.benchmark import encryption, programs
from segrely.app.benchmark.archives import name_in
from segrely.app.benchmark.demo_data import DEMO_COHORT
from segrely.app.benchmark.images import convert_to_sif
from segrely.app.benchmark.joining import downloaded
from segrely.app.benchmark.kit import DEMO, IMAGES, WEIGHTS, Kit, open_kit
from segrely.app.benchmark.programs import DOCKER_ENGINES, SIF_ENGINES, run_quietly, run_shown
from segrely.app.benchmark.tarballs import unpack
from segrely.app.cubes import description
from segrely.app.cubes.description import (
    CUBES,
    MODEL,
    PARAMETERS_FILE,
    Cube,
    CubeTask,
    Mount,
)
from segrely.app.origins import mark
from segrely.app.pipeline.prepare import require_apart
from segrely.core.errors import InputError
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import entries_under, scratch_beside
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.resuming import Origin
from segrely.schemas.documents import MAX_RESULTS_BYTES, parse_yaml, validate_large
from segrely.schemas.results.sections import CASES_FILE, LOCAL
from segrely.schemas.results.submission import is_submission

# An id that no image knows. Only root can run as another user and still read the outputs.
STRANGER = (54321, 54321)
_SCHEMAS = {
    "report.yaml": "prep_report",
    "statistics.yaml": "statistics",
    "results.yaml": "results",
}

log = logging.getLogger(__name__)


def rehearse_kit(
    root: Path, out: Path, *, raw: Path | None, engine: str | None, gpus: bool
) -> Path:
    """Run all tasks on `raw`, or else on the demo data. Returns the path of the report."""
    kit = open_kit(root)
    if raw is not None:
        if not raw.is_dir():
            raise InputError(raw, "it is not a folder.", "Give --data a folder of cases.")
        require_apart(out, raw)
    engine = _engine_for(kit, engine)
    if kit.private_model:
        encryption.require_gpg()
        kit.verified_key()
    outputs = [_name(m) for cube in CUBES.values() for task in cube.tasks for m in task.outputs]
    folder = OutputFolder(out, ".written.json", _origin(kit, raw), f"{LOCAL}/{CASES_FILE}")
    # Someone's own cohort may be closed to a stranger, and MedPerf would run as its owner.
    as_stranger = os.getuid() == 0 and raw is None and engine in DOCKER_ENGINES
    with locked(out), scratch_beside(out / "containers") as scratch:
        folder.claim(outputs)
        if not kit.private_model:
            unpack(kit.verified(WEIGHTS), scratch / "additional_files")
        if raw is None:
            unpack(kit.verified(DEMO), scratch / "demo")
            raw = scratch / "demo" / DEMO_COHORT
        places = {"raw": raw, "raw_labels": raw} | {name: out / name for name in outputs}
        places |= {name: scratch / name for name in ("additional_files", PARAMETERS_FILE)}
        user = STRANGER if as_stranger else (os.getuid(), os.getgid())
        stage = _Stage(kit, engine, scratch, places, user, gpus)
        with folder.adopting():
            lines = [line for cube in CUBES.values() for line in stage.run_cube(cube)]
    log.info("All five tasks passed, under %s as the user %d:", engine, user[0])
    for line in lines:
        log.info("  %s", line)
    return out / "local" / "report.html"


def _engine_for(kit: Kit, asked: str | None) -> str:
    if not any(image.is_sif for image in map(kit.hosted, CUBES.values()) if image):
        return programs.find_engine(asked, DOCKER_ENGINES + SIF_ENGINES)
    if asked in DOCKER_ENGINES:
        cause = f"the benchmark's images are SIF files, which {asked} cannot run."
        raise InputError("--engine", cause, f"Give {' or '.join(SIF_ENGINES)}.")
    return programs.find_engine(asked, SIF_ENGINES)


def _origin(kit: Kit, raw: Path | None) -> Origin:
    """Mark the cases of `raw`. Results on the demo's phantoms need no such guard."""
    if raw is None:
        return Origin()
    images = (path for path in entries_under(raw) if image_stem(path.name))
    cases = {str(path.relative_to(raw)): {"file": mark(paths=[path])} for path in images}
    private = kit.private_model
    return Origin(cases, [private.weights_id if private else kit.hashes.get(WEIGHTS, "")])


@dataclass(frozen=True)
class _Stage:
    """What the tasks of one rehearsal share: the engine, the folders and the user."""

    kit: Kit
    engine: str
    scratch: Path
    # By the last part of the path in the container.
    places: Mapping[str, Path]
    user: tuple[int, int]
    gpus: bool

    def run_cube(self, cube: Cube) -> list[str]:
        """Run a cube's tasks, and return a line about the time that each took."""
        # As the server stores them, and the client writes them again.
        rewritten = yaml.safe_dump(json.loads(json.dumps(self.kit.parameters[cube])))
        self.places[PARAMETERS_FILE].write_text(rewritten)
        tasks = description.tasks_of(cube, private=self.kit.is_private(cube))
        with self._image(cube) as image:
            return [self._run_task(cube, task, image) for task in tasks]

    @contextmanager
    def _image(self, cube: Cube) -> Iterator[str]:
        """Load or convert the image. Like MedPerf, leave no private one in the engine's store."""
        path, is_sif = self._file(cube)
        if self.engine in SIF_ENGINES:
            if not is_sif:
                archive, path = path, self.scratch / f"{cube.name}.sif"
                convert_to_sif(archive, path, engine=self.engine)
            yield str(path.absolute())
            return
        name = name_in(path)
        if not re.fullmatch(r"\w[\w./:-]*", name):
            raise InputError(path, "its image has no usable name.", "Ask the benchmark's owner.")
        run_quietly([self.engine, "load", f"--input={path}"], source=path, fix="Make room.")
        try:
            yield name
        finally:
            if self.kit.is_private(cube):
                fix = "Remove that image, which holds the weights."
                run_quietly([self.engine, "rmi", "--force", name], source=name, fix=fix)

    def _file(self, cube: Cube) -> tuple[Path, bool]:
        """Give the very file that sites will get, decrypted, and whether it is a SIF file."""
        kit = self.kit
        if hosted := kit.hosted(cube):
            return downloaded(hosted, kit.root / IMAGES), hosted.is_sif
        is_sif = self.engine in SIF_ENGINES and kit.image(cube, sif=True) in kit.hashes
        path = kit.verified(kit.image(cube, sif=is_sif))
        if kit.is_private(cube):
            encryption.decrypt(path, kit.key, plain := self.scratch / path.stem)
            return plain, is_sif
        return path, is_sif

    def _run_task(self, cube: Cube, task: CubeTask, image: str) -> str:
        log.info("Running %s", task.name)
        places = {mount.name: self.places[_name(mount)] for mount in task.mounts}
        for mount in task.outputs:
            (Path.touch if mount.is_file else Path.mkdir)(places[mount.name], exist_ok=True)
        tmp = Path(mkdtemp(dir=self.scratch))
        gpus = self.gpus and cube == MODEL
        command = programs.run_command(
            self.engine, image, task, places, scratch=tmp, user=self.user, gpus=gpus
        )
        started = time.monotonic()
        fix = "Mend what it reports, build again if need be, and rehearse again."
        with _lent_to(self.user, tmp, *places.values()):
            silence = run_shown(command, source=f"the task {task.name}", fix=fix)
        seconds = time.monotonic() - started
        for mount in task.outputs:
            if mount.is_file:
                _require_sendable(places[mount.name])
        return f"{task.name:13}{seconds:6.0f} s, silent for at most {silence:.0f} s"


def _name(mount: Mount) -> str:
    return PurePosixPath(mount.container_path).name


def _require_sendable(path: Path) -> None:
    written = parse_yaml(path, MAX_RESULTS_BYTES) or {}
    schema = "submission" if is_submission(written) else _SCHEMAS[path.name]
    document = validate_large(written, schema, path)
    text = json.dumps(document)
    if json.loads(text) != document or (path.name != "report.yaml" and "NaN" in text):
        raise InputError(path, "MedPerf's JSON would change it.", "Report this fault of segrely.")


@contextmanager
def _lent_to(user: tuple[int, int], *roots: Path) -> Iterator[None]:
    """Give `roots` to `user` for a while, as under MedPerf that user owns all that is mounted."""

    def give(owner: tuple[int, int]) -> None:
        for root in roots if user == STRANGER and os.getuid() == 0 else ():
            for path in (root, *root.rglob("*")):
                os.chown(path, *owner, follow_symlinks=False)

    give(user)
    try:
        yield
    finally:
        give((os.getuid(), os.getgid()))
