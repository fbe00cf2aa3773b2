"""Small ONNX networks with cards, and the engine's output for any model."""

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper

from segrely.core.image.probability_codes import as_fractions
from segrely.model.opening import open_engine
from segrely.schemas.predictors import PredictorSettings

CARD = {"normalisation": "none", "output": "logits"}


def write_onnx(path, kernel, bias=None, *, shape=None, outputs=("y",), external=False, **card):
    """One padded convolution. `kernel` is (head, channel, ...), and `shape` the input's lengths."""
    kernel = np.float32(kernel)
    weights = {"w": kernel, "b": np.float32(np.zeros(len(kernel)) if bias is None else bias)}
    pads = [length // 2 for length in kernel.shape[2:]] * 2
    lengths = shape or "pqr"[: kernel.ndim - 2]
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w", "b"], [name], pads=pads) for name in outputs],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, kernel.shape[1], *lengths])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"location": f"{path.name}.data", "size_threshold": 0}
    onnx.save(model, path, save_as_external_data=external, **place)
    path.with_suffix(".yaml").write_text(yaml.safe_dump(CARD | card))
    return path


def predicted(models, task, scans, predictor="single", **options):
    """The mask, and by region each kind of map, all on the whole grid and not rounded to steps."""
    settings = PredictorSettings((predictor,), mutual_information=True)
    with open_engine(models, settings, task=task, first=scans, log_odds=False, **options) as engine:
        found = engine.predict(scans, "case").predictions[predictor]
    shape = scans.grid.shape
    maps = [{r: as_fractions(m.on_grid(shape)) for r, m in kind.items()} for kind in found.maps]
    return found.labels.on_grid(shape), *maps
