"""What choosing and compiling a variant must not get wrong, on a CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from segrely.core.task.brats import BRATS
from segrely.model.nnunet.dropout import make_seeded
from segrely.model.opening import open_engine
from segrely.model.passes.dropout import dropping
from segrely.schemas.parameters import RunOptions
from tests.helpers import open_cohort
from tests.model.stock import REGIONS, SOFTMAX, random_model


@pytest.mark.parametrize(
    ("dataset", "bias", "error", "variant"),
    [
        # A softmax ignores what all logits share, and a sigmoid does not.
        (SOFTMAX, 0, [1, 1, 1, 1], "compiled"),
        (REGIONS, 0, [1, 1, 1], "float32"),
        # A sigmoid is flat this far out, and a softmax is not.
        (SOFTMAX, 20, [1, 0, 0, 0], "float32"),
        (REGIONS, 20, [1, 0, 0], "compiled"),
    ],
)
def test_a_variant_is_judged_by_the_models_own_probabilities(
    cohort, tmp_path, monkeypatch, dataset, bias, error, variant
):
    model = random_model(tmp_path / "model", dataset, spacing=[8, 8, 8])
    saved = torch.load(path := next(model.rglob("*.pth")), weights_only=False)
    for name, weights in saved["network_weights"].items():
        if "seg_layers" in name and name.endswith("bias"):
            weights += bias
    torch.save(saved, path)
    shift = torch.tensor(error).view(-1, 1, 1, 1)
    monkeypatch.setattr(torch, "compile", lambda network, **_: lambda tile: network(tile) + shift)
    options = RunOptions(variant="compiled")
    with open_engine([model], run_options=options, device="cpu", task=BRATS) as engine:
        engine.predict(open_cohort(cohort / "Phantom-00000")[0].load().crop, "a phantom")
        assert engine.inference.variant == variant


@pytest.mark.slow
def test_dropout_stays_on_while_another_thread_compiles():
    make_seeded(network := torch.nn.Sequential(torch.nn.Dropout(0.5)).eval())
    compiling, done = threading.Event(), threading.Event()

    def slow_compiler(graph, _):
        compiling.set()
        done.wait(60)
        return graph

    def dropped():
        with dropping(1):
            return network(torch.ones(1, 8, 8, 8, 8)) == 0

    with ThreadPoolExecutor(1) as other:
        other.submit(torch.compile(lambda x: x + 1, backend=slow_compiler), torch.ones(1))
        assert compiling.wait(120)
        meanwhile = dropped()
        done.set()
    assert meanwhile.float().mean() == pytest.approx(0.5, abs=0.03)
    assert torch.equal(meanwhile, dropped())
