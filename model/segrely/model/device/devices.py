"""Choosing the device, saying why a GPU cannot be used, and sharing one between workers."""

import ctypes
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from segrely.core.errors import InputError
from segrely.core.runtime.resources import usable_cpus
from segrely.model.passes.members import Member
from segrely.schemas.parameters import DEVICE_PATTERN

# NVIDIA's least driver for each major version of CUDA.
_LEAST_DRIVERS = {11: 450, 12: 525, 13: 580}
_OTHER_BUILD = (
    "use a build of torch for this GPU (docs/models.md lists them; an image takes --torch)"
)
# For callers that may not import torch.
Device = torch.device
_CPU_ACTIVATION_BUDGET = 2 * 2**30
# About a dozen float32 feature maps of the first stage are alive at the peak of a pass.
_BYTES_PER_FEATURE = 12 * 4

log = logging.getLogger(__name__)


def choose_devices(name: str) -> list[torch.device]:
    """The devices of `--device`. `cuda` is every GPU, and `auto` each usable one or the CPU."""
    if name == "cpu":
        return [torch.device("cpu")]
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise InputError("--device", f"{name!r} is unknown.", "Give auto, cpu, cuda or cuda:0,1.")
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count:
        if is_gpu_given():
            log.warning("The CPU runs, which is far slower. %s", _no_gpu("cuda"))
        return [torch.device("cpu")]
    indices = sorted({*map(int, re.findall(r"\d+", name))} or range(count))
    if count and indices[-1] >= count:
        cause = f"there is no {name}: torch finds {count} GPUs."
        raise InputError("--device", cause, "Count them from 0.")
    if not count:
        raise _no_gpu(name)
    devices = []
    for index in indices:
        try:
            require_usable(device := torch.device("cuda", index))
            devices.append(device)
        except InputError as refusal:
            if name != "auto":
                raise
            log.warning("%s is left out: %s %s", device, refusal.cause, refusal.fix)
    if not devices:
        log.warning("The CPU runs, which is far slower, since no GPU is usable.")
    in_singularity = os.environ.keys() & {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}
    if in_singularity and len(devices) > 1 and "CUDA_VISIBLE_DEVICES" not in os.environ:
        log.warning(
            "All %d GPUs are used, since Singularity's -e drops CUDA_VISIBLE_DEVICES. To keep a "
            "job's choice, export SINGULARITYENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES.",
            len(devices),
        )
    return devices or [torch.device("cpu")]


def is_gpu_given() -> bool:
    """Whether this process sees an NVIDIA driver, and its GPUs are not hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and driver_version() is not None


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU this thread's current one. Triton launches there, wherever its tensors lie."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def queued_work(device: torch.device) -> Iterator[Callable[[], None]]:
    """Give a function that, after the block, waits for all that the block queued on `device`."""
    if device.type != "cuda":
        yield lambda: None
        return
    with selected(device):
        # Blocking, so that the wait does not spin on a core that the workers need.
        finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        yield finished.synchronize
        finished.record()


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether an error is a lack of memory, which the driver and cuDNN put in their own words."""
    words = r"out of memory|ALLOC_FAILED|unable to find an engine"
    return isinstance(error, torch.OutOfMemoryError) or re.search(words, str(error)) is not None


def samples_at_once(members: Sequence[Member], device: torch.device) -> int:
    """How many samples run side by side: small networks on one CPU thread each, large ones alone.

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
    before = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32
    # For the whole run, or one card's thread could allow TF32 during another's float32 pass.
    cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = False, True, False
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = before[1:]


def driver_version() -> str | None:
    """The NVIDIA driver's version. None without its library, as in a container given no GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    library.cuDriverGetVersion(ctypes.byref(cuda := ctypes.c_int()))
    report = Path("/proc/driver/nvidia/version")
    own = re.search(r"\b\d{3}\.[\d.]+", report.read_text()) if report.exists() else None
    return f"{own[0] + ', ' if own else ''}for CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}"


def _no_gpu(asked: str) -> InputError:
    """The error of a run that asked for a GPU which torch does not find."""
    driver, build, torch_is = driver_version(), torch.version.cuda, f"torch {torch.__version__}"
    found = f"The NVIDIA driver is {driver}" if driver else "No NVIDIA driver is visible"
    if build is None:
        needs, fix = "is a build for the CPU", f"To run on a GPU, {_OTHER_BUILD}."
    else:
        least = _LEAST_DRIVERS.get(int(build.split(".")[0]), "a current one")
        needs = f"is built for CUDA {build}, which needs the driver {least} or later"
        fix = f"Update the driver, or {_OTHER_BUILD}."
    if driver is None:
        fix = (
            "Install the driver, or give --device cpu. Give a container its GPU; Podman before 5 "
            "ignores --gpus, and takes --device nvidia.com/gpu=all."
        )
    return InputError(
        "GPU",
        f"{torch_is} finds no {asked} device{_why_cuda_fails()}. {found}, and torch {needs}.",
        fix,
    )


def require_usable(device: torch.device) -> None:
    """Stop if a card is full, taken or unknown to torch's build. torch counts it all the same."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            said = str(error).strip().partition("\n")[0][:200].rstrip(".")
            cause = "it has no free memory." if is_out_of_memory(error) else f"it fails ({said})."
            fix = "See in nvidia-smi what is using it, or choose another GPU."
            raise InputError(str(device), cause, fix) from error
        major, minor = torch.cuda.get_device_capability(device)
        raise InputError(
            str(device),
            f"the {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and "
            f"torch {torch.__version__} has code only for {', '.join(torch.cuda.get_arch_list())}.",
            f"Choose another GPU, or {_OTHER_BUILD}.",
        ) from error


def _why_cuda_fails() -> str:
    try:
        if torch.version.cuda:
            torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:
        return f" ({str(error).partition('. ')[0][:200]})"
    return ""
