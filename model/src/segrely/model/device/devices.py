"""Choosing the device, and sharing it between workers."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from segrely.core.errors import InputError
from segrely.core.runtime.resources import usable_cpus
from segrely.model.nnunet.members import Member

Device = torch.device

_CPU_ACTIVATION_BUDGET = 2 * 2**30
# About a dozen float32 feature maps of the first stage are alive at the peak of a pass.
_BYTES_PER_FEATURE = 12 * 4


def choose_devices(name: str) -> list[torch.device]:
    """`cuda` is every GPU that this process is given, and so is `auto` where there is one."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return [torch.device("cpu")]
    if not re.fullmatch(r"auto|cuda(:\d\d?(,\d\d?)*)?", name):
        raise InputError("--device", f"{name!r} is unknown.", "Give auto, cpu, cuda or cuda:0,1.")
    indices = sorted({*map(int, re.findall(r"\d+", name))} or range(count))
    if not indices or indices[-1] >= count:
        raise InputError(
            "--device",
            f"torch {torch.__version__} finds no {name} device.",
            "Check the driver and that torch is a CUDA build, or give --device cpu.",
        )
    return [torch.device("cuda", index) for index in indices]


@contextmanager
def queued_work(device: torch.device) -> Iterator[Callable[[], None]]:
    """Gives a function that, after the block, waits for all that the block queued on `device`."""
    if device.type != "cuda":
        yield lambda: None
        return
    with torch.cuda.device(device):
        # Blocking, so that the wait does not spin on a core that the workers need.
        finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        yield finished.synchronize
        finished.record()


def is_out_of_memory(error: RuntimeError) -> bool:
    """The driver and cuDNN report it in their own words, and not as torch's error."""
    words = r"out of memory|ALLOC_FAILED|unable to find an engine"
    return isinstance(error, torch.OutOfMemoryError) or re.search(words, str(error)) is not None


def samples_at_once(members: Sequence[Member], device: torch.device) -> int:
    """Small networks run best side by side on one CPU thread each; large ones lack the memory.

    This must not depend on --workers: it sets torch's thread count, which changes the last bits.
    """
    if device.type != "cpu":
        return 1
    features = max(
        math.prod(member.patch_size) * len(next(member.network.parameters())) for member in members
    )
    return max(min(_CPU_ACTIVATION_BUDGET // (features * _BYTES_PER_FEATURE), usable_cpus()), 1)


@contextmanager
def repeatable_torch() -> Iterator[None]:
    """Fix cuDNN's algorithms. The caller gets them, and the thread count, back after."""
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        cudnn.benchmark, cudnn.deterministic = before[1:]
