"""Running an ONNX file. It holds only a graph and weights, so none of its author's code runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from segrely.core.errors import InputError, listed
from segrely.core.image.volume import Array, Spacing
from segrely.core.runtime.resources import usable_cpus
from segrely.model.cards.networks import Network
from segrely.schemas.cards import Card, card_path

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
_EXPORT_AGAIN = "Export it again, with one input of floats: (batch, channels, two or three axes)."


def weight_files(path: Path) -> list[Path]:
    """The file, and those beside it in which it keeps its weights."""
    import onnx
    from onnx import external_data_helper

    with _blamed(path, "it is no ONNX file", "Copy or export it again."):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    entries = (e for t in external_data_helper._get_all_tensors(model) for e in t.external_data)
    files = [path]
    for name in sorted({entry.value for entry in entries if entry.key == "location"}):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(path, f"it reads {name!r}, outside its folder.", "Export it again.")
        if not (path.parent / name).is_file():
            raise InputError(path, f"its weights in {name!r} are missing.", "Copy that file too.")
        files.append(path.parent / name)
    return files


def open_network(path: Path, card: Card, sha256: str | None, device: str) -> Network:
    """Load the file on `device`, which is as `--device` gives it."""
    session = _session(path, device)
    if len(inputs := session.get_inputs()) != 1:
        raise InputError(path, f"it has {len(inputs)} inputs.", _EXPORT_AGAIN)
    (given,), outputs = inputs, [each.name for each in session.get_outputs()]
    batch, *shape = [length if isinstance(length, int) else 0 for length in given.shape or [0]]
    if len(shape) not in (3, 4) or given.type not in _TYPES:
        raise InputError(path, f"its input is a {given.type} of {given.shape}.", _EXPORT_AGAIN)
    if (wanted := card.output_name or (outputs[0] if len(outputs) == 1 else None)) not in outputs:
        fix = f"Name the final one in {card_path(path)}, as `output_name: NAME`."
        raise InputError(path, f"its outputs are {listed(outputs)}.", fix)

    def call(scans: Array, _: Spacing) -> Array:
        # A file that was exported with a larger, fixed batch gets copies.
        tiles = np.repeat(scans[None], max(batch, 1), axis=0).astype(_TYPES[given.type], copy=False)
        fix = f"Give {card_path(path)} the `patch`, `size` or `multiple_of` that the network needs."
        with _blamed(path, f"it fails on an input of the shape {tiles.shape}", fix):
            return np.asarray(session.run([wanted], {given.name: tiles})[0][0])

    runs_on = "cuda" if _CUDA in session.get_providers() else "cpu"
    if device.startswith("cuda") and runs_on != "cuda":
        fix = "Install onnxruntime-gpu in place of onnxruntime, or give --device cpu."
        raise InputError("--device", f"ONNX Runtime cannot run {path} on a GPU.", fix)
    return Network(path, card, call, sha256, tuple(max(n, 0) for n in shape), runs_on)


def _session(path: Path, device: str) -> Any:
    # Its official builds report to their maker over the network, unless this is set before loading.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cpus(), 4
    options.use_deterministic_compute = True
    # Between passes, the workers need the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = [_CPU]
    if device != "cpu" and _CUDA in onnxruntime.get_available_providers():
        first = device.partition(":")[2].partition(",")[0] or "0"
        providers.insert(0, (_CUDA, {"device_id": first, "use_tf32": "0"}))
    with _blamed(path, "ONNX Runtime cannot load it", "Export it with standard operators only."):
        return onnxruntime.InferenceSession(path, options, providers)


@contextmanager
def _blamed(path: Path, cause: str, fix: str) -> Iterator[None]:
    try:
        yield
    # protobuf's and ONNX Runtime's errors have no base of their own.
    except Exception as error:
        raise InputError(path, f"{cause} ({' '.join(str(error).split())[:300]}).", fix) from error
