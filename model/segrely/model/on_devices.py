"""Putting an ensemble that has nnU-Nets onto torch's devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.runtime.resources import usable_cpus
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.model.device import devices
from segrely.model.device.replica import Replica
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.stock import StockMember, StockRunner, load_stock_members
from segrely.model.passes.members import Member
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import AUTO, EAGER, FLOAT32, LOGITS
from segrely.schemas.predictors import DROPOUT, TTA, PredictorSettings, kind_of


@contextmanager
def holding(device: str) -> Iterator[list[torch.device]]:
    """Give the devices of `--device`, and hold torch's global settings steady."""
    chosen = devices.choose_devices(device)
    with devices.repeatable_torch():
        yield chosen


def replicas(
    members: Sequence[Member],
    used: int,
    chosen: Sequence[torch.device],
    variant: str,
    first: Callable[[], CroppedScans | None],
    *,
    may_use_cpu: bool,
) -> list[Replica]:
    """A runner of the first `used` members for each sample that runs at once."""
    # A function is called by one thread at a time.
    is_alone = any(member.has_card for member in members)
    variant = FLOAT32 if is_alone else variant  # The record of a mixture names none.
    at_once = 1 if is_alone else devices.samples_at_once(members, chosen[0])
    # With a GPU, the workers need the cores.
    torch.set_num_threads(max(usable_cpus() // at_once if chosen[0].type == "cpu" else 1, 1))
    places = chosen[:1] if is_alone else chosen
    made = [Replica(members[:used], each, variant, may_use_cpu=may_use_cpu) for each in places]
    if made[0].variant != FLOAT32 and (crop := first()):
        for replica in made:
            replica.check_variant(crop)
    return made * at_once


def in_stock(
    folders: Sequence[Path],
    device: torch.device,
    predictor_settings: PredictorSettings,
    run_options: RunOptions,
    scheme: Scheme | None,
    task: Task,
) -> tuple[Sequence[StockMember], list[StockRunner]]:
    """The members as nnU-Net's own predictor loads them, and their runner."""
    its_own = AUTO, EAGER, *[FLOAT32] * (device.type == "cpu")
    beyond = [name for name in predictor_settings.predictors if kind_of(name) in (TTA, DROPOUT)]
    beyond += ["--average logits"] if run_options.average == LOGITS else []
    beyond += [f"--variant {run_options.variant}"] if run_options.variant not in its_own else []
    if beyond:
        raise InputError("--stock", f"it cannot run {beyond[0]}.", "Leave out one of the two.")
    members = load_stock_members(find_checkpoints(folders), device, scheme, task, run_options.allow)
    return members, [StockRunner(members, device)]
