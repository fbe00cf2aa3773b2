"""Loading the members onto their devices."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from segrely.core.errors import InputError
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.timing import StageTimes
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.model.device.devices import (
    choose_devices,
    repeatable_torch,
    samples_at_once,
)
from segrely.model.device.replica import Replica
from segrely.model.engine import Engine, Runner
from segrely.model.nnunet.archives import DESCRIPTIONS, unpacked
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.members import Identity, load_members
from segrely.model.nnunet.passes import plan_passes
from segrely.model.nnunet.postprocessing import shared_steps
from segrely.model.nnunet.stock import StockRunner, load_stock_members
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions import EAGER, LOGITS
from segrely.schemas.predictors import DROPOUT, TTA, PredictorSettings, kind_of

log = logging.getLogger(__name__)


@contextmanager
def open_engine(
    models: Sequence[Path],
    estimation: PredictorSettings = PredictorSettings(),  # noqa: B008
    running: RunOptions = RunOptions(),  # noqa: B008
    *,
    device: str = "auto",
    stock: bool = False,
    may_use_cpu: bool = True,
    resident: bool | None = None,
    scheme: Scheme | None = None,
    task: Task,
    times: StageTimes | None = None,
) -> Iterator[Engine]:
    """Load the members, and hold torch's global settings steady while they are in use.

    `resident` says whether a study's cases stay on the device. By default they do on a GPU.
    """
    times, devices = times or StageTimes(), choose_devices(device)
    members: Sequence[Identity]
    runners: Sequence[Runner]
    with repeatable_torch():
        with times("loading"), unpacked(models) as folders:
            if stock:
                _require_stock_can(estimation, running)
                devices = devices[:1]
                members = in_stock = load_stock_members(
                    find_checkpoints(folders), devices[0], scheme, task, running.allow
                )
                plan = plan_passes(members, estimation, mirroring=running.mirroring)
                steps = shared_steps([member.postprocessing for member in members])
                runners = [StockRunner(in_stock, devices[0])]
            else:
                members = loaded = load_members(
                    folders, scheme=scheme, task=task, allow=running.allow
                )
                plan = plan_passes(members, estimation, mirroring=running.mirroring)
                # From all members, so that `single` is the same whether or not the others run.
                steps = shared_steps([member.postprocessing for member in members])
                at_once = samples_at_once(loaded, devices[0])
                # With a GPU, the workers need the cores.
                threads = usable_cpus() // at_once if devices[0].type == "cpu" else 1
                torch.set_num_threads(max(threads, 1))
                used = 1 + max(each.member for passes in plan.values() for each in passes)
                members = loaded = loaded[:used]
                runners = [
                    Replica(loaded, each, running.variant, may_use_cpu=may_use_cpu)
                    for each in devices
                ] * at_once
            beside = [m.checkpoint.parents[1] / name for m in members for name in DESCRIPTIONS]
            descriptions = fingerprint(beside, scheme and dict(scheme.meaning))
        log.info("Running on %s, with these members in order:", ", ".join(map(str, devices)))
        for member in members:
            log.info("  %s", member.checkpoint.parent)
        yield Engine(
            members,
            runners,
            plan,
            running=running,
            estimation=estimation,
            times=times,
            descriptions=descriptions,
            postprocessing=steps,
            is_resident=not stock and (devices[0].type == "cuda" if resident is None else resident),
        )


def _require_stock_can(estimation: PredictorSettings, running: RunOptions) -> None:
    beyond = [name for name in estimation.predictors if kind_of(name) in (TTA, DROPOUT)]
    beyond += ["--average logits"] if running.average == LOGITS else []
    beyond += [f"--variant {running.variant}"] if running.variant != EAGER else []
    if beyond:
        raise InputError("--stock", f"it cannot run {beyond[0]}.", "Leave out one of the two.")
