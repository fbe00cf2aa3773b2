"""What choosing a variant must not get wrong, on a CPU."""

import pytest
import torch

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.model.device.variants import CheckedNetwork
from segrely.model.opening import open_engine
from segrely.schemas.parameters import RunOptions, read_model_parameters
from tests.helpers import open_cohort
from tests.model.stock import REGIONS, SOFTMAX, random_model


@pytest.mark.parametrize(
    ("dataset", "bias", "error", "variant"),
    [
        # A softmax ignores what all logits share, and a sigmoid does not.
        (SOFTMAX, 0, [1, 1, 1, 1], "bfloat16"),
        (REGIONS, 0, [1, 1, 1], "float32"),
        # A sigmoid is flat this far out, and a softmax is not.
        (SOFTMAX, 20, [1, 0, 0, 0], "float32"),
        (REGIONS, 20, [1, 0, 0], "bfloat16"),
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
    monkeypatch.setattr(
        CheckedNetwork, "_built", lambda self, _: lambda tile: self._network(tile) + shift
    )
    options = RunOptions(variant="bfloat16")
    with open_engine([model], run_options=options, device="cpu", task=BRATS) as engine:
        engine.predict(open_cohort(cohort / "Phantom-00000")[0].load().crop, "a phantom")
        assert engine.inference.variant == variant


@pytest.mark.parametrize("name", ["graphs", "compiled", "compiled-channels-last"])
def test_a_stored_kit_that_names_a_slower_way_runs_lean(tmp_path, name):
    (path := tmp_path / "parameters.yaml").write_text(f"format_version: 1\nvariant: {name}")
    assert read_model_parameters(path).variant == "lean"
    with pytest.raises(InputError, match="Give one of auto, float32, eager, bfloat16, lean"):
        RunOptions(variant=name)
