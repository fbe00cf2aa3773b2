"""Loading the members of any models, and giving them an engine."""

import logging
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans, cropped
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resources import usable_cpus, without_cycle_search
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.model import sources
from segrely.model.cards.members import (
    CardMember,
    member_of,
    require_different,
    require_varied_passes,
)
from segrely.model.engine import Engine, Runner, blamed_on
from segrely.model.nnunet.folders import DESCRIPTIONS
from segrely.model.passes.members import Identity, Member, require_same_heads
from segrely.model.passes.plan import Pass, plan_passes
from segrely.model.passes.postprocessing import shared_steps
from segrely.model.passes.runner import TiledRunner
from segrely.model.sources import ModelSource
from segrely.schemas.parameters import DEVICE_PATTERN, SAME_WEIGHTS, RunOptions
from segrely.schemas.predictions.records import AUTO, EAGER, FLOAT32, MAX_MEMBERS
from segrely.schemas.predictors import SINGLE, TTA, PredictorSettings, kind_of, primary

# Such a tile keeps few cores busy, and takes little memory. So several samples run side by side.
_SMALL_TILE, _MOST_AT_ONCE = 2**18, 4

log = logging.getLogger(__name__)


@contextmanager
def open_engine(
    models: Sequence[ModelSource],
    predictor_settings: PredictorSettings = PredictorSettings(),  # noqa: B008
    run_options: RunOptions = RunOptions(),  # noqa: B008
    *,
    device: str = "auto",
    stock: bool = False,
    may_use_cpu: bool = True,
    scheme: Scheme | None = None,
    task: Task,
    times: StageTimes | None = None,
    first: CaseFiles | CroppedScans | None = None,
    log_odds: bool = True,
) -> Iterator[Engine]:
    """Load the members, and hold torch's global settings steady while nnU-Nets are in use.

    Members are tried on `first`, so that the engine's record and fingerprint are those of what will
    run, also where all work is kept from an earlier run. One with a card needs it.
    """
    times, has_nnunets = times or StageTimes(), bool(sources.nnunets_in(models))
    has_cards = any(map(sources.kind_of, models))
    require_usable_options(has_nnunets, has_cards, run_options, stock, scheme, device)
    crop = cache(lambda: cropped(read_scans(first)) if isinstance(first, CaseFiles) else first)
    members: Sequence[Identity]
    runners: Sequence[Runner]
    with ExitStack() as held:
        if has_nnunets:
            with times("importing torch"), without_cycle_search():
                from segrely.model import on_devices
            chosen = held.enter_context(on_devices.holding(device))
        with times("loading"), sources.unpacked(models) as opened:
            if stock:
                folders = sources.nnunets_in(opened)
                members, runners = on_devices.in_stock(
                    folders, chosen[0], predictor_settings, run_options, scheme, task
                )
            else:
                name = first.name if isinstance(first, CaseFiles) else "a trial"
                members = loaded = load_members(
                    opened,
                    task,
                    crop() if has_cards else None,
                    name,
                    scheme=scheme,
                    allow=run_options.allow,
                    device=device,
                )
            plan = plan_passes(members, predictor_settings, mirroring=run_options.mirroring)
            if isinstance(members[0], CardMember) and any(kind_of(n) == TTA for n in plan):
                require_varied_passes(members[0], crop())
            # From all members, so that `single` is the same whether or not the others run.
            steps = shared_steps([member.postprocessing for member in members])
            if not stock:
                used = 1 + max(each.member for passes in plan.values() for each in passes)
                if has_nnunets:
                    runners = on_devices.replicas(
                        loaded, used, chosen, run_options.variant, crop, may_use_cpu=may_use_cpu
                    )
                else:
                    runners = _without_torch(loaded[:used])
                members = loaded[:used]
            descriptions = _descriptions(members, scheme)
        crop.cache_clear()
        _announce(members, runners, plan, predictor_settings)
        yield Engine(
            members,
            runners,
            plan,
            run_options=run_options,
            predictor_settings=predictor_settings,
            times=times,
            descriptions=descriptions,
            postprocessing=steps,
            whole_grid=any(isinstance(m, Member) and not m.preprocessing.crops for m in members),
            log_odds=log_odds,
        )


def load_members(
    models: Sequence[ModelSource],
    task: Task,
    first: CroppedScans | None,
    name: str,
    *,
    scheme: Scheme | None = None,
    allow: Sequence[str] = (),
    device: str = "cpu",
) -> list[Member]:
    """Load and check an ensemble. Members with a card are tried on the sample `first`, of `name`.

    The nnU-Nets follow each other, from the place of the first on. No model may be a zip.
    """
    members, nnunets = list[Member](), sources.nnunets_in(models)
    for model in models:
        if sources.kind_of(model):
            assert first is not None
            for network in sources.networks_of(model, device):
                with blamed_on(name):
                    members.append(member_of(network, f"member {len(members) + 1}", task, first))
        elif nnunets:
            from segrely.model.nnunet import members as nnunet

            members += nnunet.load_members(nnunets, scheme=scheme, task=task, allow=allow)
            nnunets = []
        if len(members) > MAX_MEMBERS:
            raise InputError("--model", "it gives too many members.", f"Give 1 to {MAX_MEMBERS}.")
    require_same_heads(members)
    if SAME_WEIGHTS not in allow:
        require_different(members)
    return members


def marks_of(models: Sequence[ModelSource], task: Task, first: CaseFiles) -> list[str]:
    """Hashes that tell models apart: of their weights, or else of their output on `first`."""
    marks = []
    for model in models:
        if not (own := sources.weight_hashes([model])):
            crop = cropped(read_scans(first))
            tried = load_members([model], task, crop, first.name, allow=[SAME_WEIGHTS])
            own = [member.trial for member in tried if isinstance(member, CardMember)]
            own += [sources.hash_of_files(model)] if isinstance(model, Path) else []
        marks += own
    return marks


def _without_torch(members: Sequence[Member]) -> list[TiledRunner]:
    """A runner for each sample that runs at once. A function is called by one thread at a time."""
    if None in (places := [member.network.device for member in members]):
        return [TiledRunner(members, None, None)]
    is_small = all(isinstance(m, CardMember) and m.tile_voxels <= _SMALL_TILE for m in members)
    at_once = min(usable_cpus(), _MOST_AT_ONCE) if is_small else 1
    return [TiledRunner(members, max(places), FLOAT32)] * at_once


def _descriptions(members: Sequence[Identity], scheme: Scheme | None) -> str:
    """A fingerprint of what the weights are read with, or of what a function gave when tried."""
    beside, trials, files_hash = list[Path](), list[str](), cache(sources.hash_of_files)
    for member in members:
        if not isinstance(member, CardMember):
            beside += [member.checkpoint.parents[1] / name for name in DESCRIPTIONS]
        elif not member.network.shape:
            trials += [member.trial, str(member.network.card)]
            if not member.sha256 and (path := member.network.path):
                trials += [files_hash(path)]
            # An output that any function could give proves no earlier work to be its own.
            trials += [] if member.is_telling or member.sha256 else [secrets.token_hex()]
    return fingerprint(beside, scheme and dict(scheme.meaning), *trials)


def _announce(
    members: Sequence[Identity],
    runners: Sequence[Runner],
    plan: Mapping[str, Sequence[Pass]],
    predictor_settings: PredictorSettings,
) -> None:
    places = ", ".join(dict.fromkeys(str(each.device) for each in runners))
    how = f"on {places} ({runners[0].variant}), with " if runners[0].variant else ""
    log.info("Running %sthese members in order:", how)
    for member in members:
        log.info("  %s", member.checkpoint if member.has_card else member.checkpoint.parent)
    if primary(plan) == SINGLE and len(predictor_settings.predictors) > 1:
        log.info(
            "One pass has no disagreement to judge. For that, give --study tta, or a study file "
            "whose predictors are only such as [tta-4]."
        )


def require_usable_options(
    has_nnunets: bool,
    has_cards: bool,
    run_options: RunOptions,
    stock: bool,
    scheme: Scheme | None,
    device: str,
) -> None:
    """Refuse an option of nnU-Nets that would do nothing."""
    if not re.fullmatch(DEVICE_PATTERN, device):
        raise InputError("--device", f"{device!r} is unknown.", "Give auto, cpu, cuda or cuda:0,1.")
    idle = {
        "--stock": has_cards and stock,
        "--variant": has_cards and run_options.variant not in (AUTO, FLOAT32, EAGER),
        "--pred-scheme": not has_nnunets and scheme,
    }
    for option in (option for option, is_idle in idle.items() if is_idle):
        fix = "Leave it out." + " A card's `heads` names the outputs." * (option == "--pred-scheme")
        raise InputError(option, "it is only for nnU-Nets.", fix)
