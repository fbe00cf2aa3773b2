"""Trying a kit's models before anything is packed, so that no fault first shows at a site."""

import math
import shutil
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from segrely.app.benchmark.demo_data import demo_size, first_phantom
from segrely.app.benchmark.weights import files_beside
from segrely.app.pipeline.options import scheme_option
from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.task.task import Task
from segrely.model import sources
from segrely.model.cards.members import CardMember
from segrely.model.opening import load_members, require_usable_options
from segrely.model.passes.members import Member
from segrely.model.passes.plan import plan_passes
from segrely.prep.phantoms import PhantomSize
from segrely.schemas.cards import AS_STORED, card_path
from segrely.schemas.parameters import SAME_WEIGHTS, ModelParameters

_PHANTOM = "a phantom"


class Given(NamedTuple):
    """What an option, the study or the benchmark has settled, and is no mere default."""

    task: bool
    orientation: bool


def try_models(
    models: Sequence[Path], model: ModelParameters, task: Task, given: Given
) -> PhantomSize | None:
    """Stop unless they will run on the task with these parameters. Give the demo data's size."""
    if not 0 <= model.max_cpu_hours < math.inf:
        raise InputError("--max-cpu-hours", f"it is {model.max_cpu_hours}.", "Give 0 or more.")
    scheme, nnunets = scheme_option(model.pred_scheme, "--pred-scheme"), sources.nnunets_in(models)
    has_cards = len(nnunets) < len(models)
    require_usable_options(bool(nnunets), has_cards, model, False, scheme, "cpu")
    # An nnU-Net's plans tell a size only once they are known to be sound.
    members = load_members(nnunets, task, None, "", scheme=scheme, allow=model.allow)
    size = demo_size(models[0], task)
    if has_cards:
        first = first_phantom(task, size)
        try:
            members = load_members(models, task, first, _PHANTOM, scheme=scheme, allow=model.allow)
        except InputError as error:
            if not (given.task or nnunets):
                error.fix = (
                    f"Without --task, the task is BraTS: give --task for another. {error.fix}"
                )
            raise
        for script in (each for each in models if sources.kind_of(each) == sources.PYTHON):
            _require_whole(script, task, first)
    plan_passes(members, model, mirroring=model.mirroring)
    if not (task.orientation or task.is_of_photos):
        _require_orientation(members, is_given=given.orientation)
    return size


def _require_orientation(members: Sequence[Member], *, is_given: bool) -> None:
    """Stop where each site's storage would decide unasked what a member sees."""
    for member in members:
        declared = member.network.card.orientation if member.has_card else None
        if isinstance(member, CardMember) and declared is None:
            cause = "it declares no orientation, and sites may store their scans in any."
            keys = "that of the volumes that it learnt from, such as `orientation: RAS`"
            raise member.inputs.fault(cause, keys)
        if (declared == AS_STORED or member.preprocessing.follows_files) and not is_given:
            raise InputError(
                member.checkpoint,
                "it gets each scan as its file stores it, so a site that stores them another way "
                "than its training cases would be blamed for that.",
                "Give --orientation, or `orientation` in the study file: that of the training "
                "cases, such as LPS or RAS, or `as stored` to leave each file as it is.",
            )


def _require_whole(script: Path, task: Task, first: CroppedScans) -> None:
    """Stop unless a Python file makes the same members from only the files that a kit holds."""

    def loaded(path: Path) -> list[tuple[str | None, str]]:
        members = load_members([path], task, first, _PHANTOM, allow=[SAME_WEIGHTS])
        return [(each.sha256, each.trial) for each in members if isinstance(each, CardMember)]

    files = files_beside(script)
    cause = f"a kit would hold only {', '.join(files)}, and with those"
    fix = (
        f"List all that it reads under `files` in {card_path(script)}, and open each from the "
        "`folder` that `load_members` gets."
    )
    with TemporaryDirectory(prefix="segrely-") as scratch:
        copy = Path(scratch, "model", script.name)
        for name, path in files.items():
            (copy.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy.parent / name)
        try:
            with chdir(scratch):
                files_beside(copy)
                packed = loaded(copy)
        except InputError as error:
            raise InputError(script, f"{cause} {error.cause}", fix) from error
    own = loaded(script)
    # Members that draw at random, as with dropout, can be told only by their files.
    if packed != own and ([h for h, _ in packed] != [h for h, _ in own] or own == loaded(script)):
        raise InputError(script, f"{cause} it makes other members.", fix)
