"""ONNX and Python files as models: their cards, their hashes and their faults."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage, special

from segrely.app.benchmark.weights import files_beside
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.task.descriptions import task_of
from segrely.model import sources
from segrely.schemas.cards import TO_FILL_IN, Card, read_card
from tests.carded import predicted, write_onnx
from tests.helpers import volume

TASK = task_of({"channels": ["MR"], "labels": {"organ": 1}}, "test")
VALUES = np.asfortranarray(np.random.default_rng(0).normal(0, 1, (9, 8, 7)), np.float32)
SCAN = cropped([volume(VALUES)])
KERNEL = np.random.default_rng(1).normal(0, 0.5, (1, 1, 3, 3, 3))
SCRIPT = """
import numpy as np
from scipy import special
from layers import scaled

def load_members(folder, parameters):
    weights = np.load(folder / "weights.npy")
    return [lambda scans, _, w=w: special.expit(scaled(scans, w)) for w in weights]
"""


def write_script(folder, text=SCRIPT, weights=(1.0, 2.0), layer="scans * weight"):
    folder.mkdir(exist_ok=True)
    np.save(folder / "weights.npy", weights)
    (folder / "layers.py").write_text(f"def scaled(scans, weight):\n    return {layer}\n")
    (folder / "my model.py").write_text(text)
    return folder / "my model.py"


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_file_gives_scipys_convolution(tmp_path, external):
    net = write_onnx(tmp_path / "net.onnx", KERNEL, [0.3], external=external)
    expected = special.expit(ndimage.correlate(VALUES, KERNEL[0, 0], mode="constant") + 0.3)
    mask, maps, *_ = predicted([net], TASK, SCAN)
    np.testing.assert_allclose(maps["organ"], expected, atol=1e-5)
    np.testing.assert_array_equal(mask, expected > 0.5)
    names = ["net.onnx", *["net.onnx.data"] * external, "net.yaml"]
    assert [path.name for path in sources.files_of(net)] == names


def test_onnx_runtime_is_loaded_without_its_telemetry_and_without_torch(tmp_path):
    net = write_onnx(tmp_path / "net.onnx", KERNEL)
    # Without the setting, the import is refused, so that nothing could be sent.
    program = f"""if True:
        import os, sys
        sys.modules["torch"] = None
        def refuse(event, arguments):
            if event == "import" and arguments[0].startswith("onnxruntime"):
                assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
        sys.addaudithook(refuse)
        from pathlib import Path
        from segrely.model import opening, sources
        print(sources.networks_of(Path({str(net)!r}), "cpu")[0].shape)
    """
    others = {key: value for key, value in os.environ.items() if not key.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-c", program], env=others) == b"(1, 0, 0, 0)\n"


def test_a_hash_follows_the_weights_and_the_cards_values_but_not_its_spelling(tmp_path):
    def hash_of(name, kernel=KERNEL, text=None):
        net = write_onnx(tmp_path / name / "net.onnx", kernel, external=True)
        if text:
            net.with_suffix(".yaml").write_text(text, encoding="utf-8")
        return sources.weight_hashes([net])

    usual = hash_of("a")
    assert usual == hash_of("b", text="\ufeff# Ours\r\nOutput: Logits\r\nnormalization: None\r\n")
    assert usual != hash_of("c", KERNEL * 2)
    assert usual != hash_of("d", text="output: logits\nnormalisation: zscore")


def test_a_missing_card_prints_one_that_works_once_it_is_filled_in(tmp_path):
    net = write_onnx(tmp_path / "net.onnx", KERNEL)
    (card := net.with_suffix(".yaml")).unlink()
    with pytest.raises(InputError, match="it has no card") as stop:
        predicted([net], TASK, SCAN)
    assert f"Write {card}" in stop.value.fix
    assert TO_FILL_IN in stop.value.fix
    card.write_text(pasted := "\n".join(line for line in TO_FILL_IN.splitlines() if ":" in line))
    with pytest.raises(InputError, match="has no value"):
        read_card(net, is_needed=True)
    card.write_text(pasted.replace("tion:  ", "tion: zscore").replace("put:  ", "put: logits"))
    assert read_card(net, is_needed=True) == Card("zscore", "logits")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shape": (8, 8, 8)}, r"only the size \[8, 8, 8\].*patch: \[8, 8, 8\].*size: \[8, 8, 8\]"),
        ({"outputs": ("deep", "final")}, "its outputs are deep, final.*output_name"),
        ({"patch": [8, 8]}, "a `patch` of 3 numbers"),
        ({"axes": "cyx"}, "4 axes beside the batch"),
        ({"channels": ["MR", "MR"]}, "takes 1 channels, and would get 2"),
        ({"channels": ["ADC"]}, "no channel 'ADC'"),
        ({"normalisation": "window"}, "needs `window`"),
        ({"mean": [3]}, "`mean` has no effect"),
        ({"normalisation": "window", "window": [3, 1]}, "does not rise"),
        ({"size": [8, 8, 8], "spacing": [1, 1, 1]}, "both `size` and `spacing`"),
        ({"orientation": "RRS"}, "orientation"),
        ({"spacings": [1, 1, 1]}, "Did you mean 'spacing'"),
    ],
)
def test_a_card_that_does_not_fit_says_what_to_write(tmp_path, options, said):
    with pytest.raises(InputError, match=f"(?s)net.*{said}"):
        predicted([write_onnx(tmp_path / "net.onnx", KERNEL, **options)], TASK, SCAN)


def test_files_that_are_no_whole_onnx_model_are_named(tmp_path):
    net = write_onnx(tmp_path / "net.onnx", KERNEL, external=True)
    with pytest.raises(InputError, match="members 1 and 2"):
        predicted([net, net], TASK, SCAN)
    with pytest.raises(InputError, match="--device: ONNX Runtime cannot run"):
        predicted([net], TASK, SCAN, device="cuda")
    with pytest.raises(InputError, match="--stock: it is only for nnU-Nets"):
        predicted([net], TASK, SCAN, stock=True)
    (tmp_path / "net.onnx.data").unlink()
    with pytest.raises(InputError, match=r"weights in 'net\.onnx\.data' are missing"):
        predicted([net], TASK, SCAN)
    net.write_bytes(net.read_bytes().replace(b"net.onnx.data", b"../other.data"))
    with pytest.raises(InputError, match="outside its folder"):
        predicted([net], TASK, SCAN)
    net.write_text("version 1 of a pointer to a large file")
    with pytest.raises(InputError, match="it is no ONNX file"):
        predicted([net], TASK, SCAN)
    with pytest.raises(InputError, match="a Python file that loads these weights"):
        sources.sources_of(tmp_path / "best.pth")


def test_two_python_files_keep_their_own_neighbours(tmp_path):
    first, second = (
        write_script(tmp_path / "a"),
        write_script(tmp_path / "b", layer="scans - weight"),
    )
    _, maps, spreads, _ = predicted([first, second], TASK, SCAN, "ensemble")
    members = special.expit([VALUES, 2 * VALUES, VALUES - 1, VALUES - 2])
    np.testing.assert_allclose(maps["organ"], members.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(spreads["organ"], members.std(axis=0), atol=1e-5)
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_python_files_hash_covers_what_it_names_and_is_unknown_without_weights(tmp_path):
    script = write_script(tmp_path)
    (tmp_path / "other.csv").write_text("patients")
    assert {path.name for path in sources.files_of(script)} == {
        script.name,
        "layers.py",
        "weights.npy",
    }
    changes = {}, {"weights": (1.0, 3.0)}, {"layer": "scans"}
    assert len({sources.weight_hashes([write_script(tmp_path, **c)])[0] for c in changes}) == 3
    write_script(tmp_path, SCRIPT.replace('folder / "weights.npy"', 'next(folder.glob("w*"))'))
    assert sources.weight_hashes([script]) == []
    script.with_suffix(".yaml").write_text("files: ['w*.npy']")
    assert sources.weight_hashes([script])
    assert tmp_path / "weights.npy" in sources.files_of(script)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("def members(): pass", "no function `load_members`"),
        ("def load_members(:", "not valid Python"),
        ("\nimport nothing_of_the_kind", "in line 2: ModuleNotFoundError"),
        ("def load_members(*_):\n    return lambda *_: 0", "returned <function"),
        ("def load_members(*_):\n    return [lambda *_: 1 / 0]", "on .*in line 2: ZeroDivision"),
    ],
)
def test_a_faulty_python_file_is_named_with_its_line(tmp_path, text, said):
    with pytest.raises(InputError, match=rf"my model\.py.*{said}"):
        predicted([write_script(tmp_path, text)], TASK, SCAN)


def test_weights_that_may_be_incomplete_are_unnamed_and_their_names_count(tmp_path):
    script = write_script(tmp_path, SCRIPT + 'SECOND = "second.npy"')
    np.save(tmp_path / "second.npy", [3.0])
    before = sources.weight_hashes([script])
    (tmp_path / "weights.npy").rename(tmp_path / "swap")
    (tmp_path / "second.npy").rename(tmp_path / "weights.npy")
    (tmp_path / "swap").rename(tmp_path / "second.npy")
    assert [] != sources.weight_hashes([script]) != before
    script.write_text(SCRIPT)  # It may reach second.npy by a pattern.
    assert sources.weight_hashes([script]) == []
    (tmp_path / "second.npy").unlink()
    script.write_text(SCRIPT + 'FOLDS = [f"folds/{n}.npy" for n in range(5)]')
    assert sources.weight_hashes([script]) == []


def test_a_kit_gets_no_file_that_a_script_merely_names(tmp_path):
    script = write_script(tmp_path, SCRIPT + 'def train():\n    open("patients.csv")')
    (tmp_path / "patients.csv").write_text("names")
    with pytest.raises(InputError, match=r"names patients\.csv, which every site would get"):
        files_beside(script)
    script.with_suffix(".yaml").write_text("files: [weights.npy]")
    assert set(files_beside(script)) == {script.name, "layers.py", "weights.npy", "my model.yaml"}


def test_a_late_import_finds_the_models_own_package_and_not_the_callers(tmp_path, monkeypatch):
    text = """def load_members(*_):
    def member(scans, _):
        import layers
        from nets import unet
        return scans * 0 + layers.scaled(unet.LEVEL, 1)
    return [member]"""
    monkeypatch.setitem(sys.modules, "layers", np)
    for level in (0.2, 0.7):
        script = write_script(tmp_path / str(level), text)
        (script.parent / "nets").mkdir()
        (script.parent / "nets/unet.py").write_text(f"LEVEL = {level}")
        np.testing.assert_allclose(predicted([script], TASK, SCAN)[1]["organ"], level, atol=1e-5)
    assert (sys.modules["layers"], "nets" in sys.modules) == (np, False)


def test_a_path_of_several_parts_names_that_file_and_no_namesake(tmp_path):
    script = write_script(tmp_path, SCRIPT.replace("folder /", 'folder / "runs" /'))
    (tmp_path / "runs").mkdir()
    np.save(tmp_path / "runs/weights.npy", [3.0])
    assert tmp_path / "weights.npy" not in sources.files_of(script)
    (tmp_path / "weights.npy").unlink()
    assert tmp_path / "runs/weights.npy" in sources.files_of(script)
    assert sources.weight_hashes([script])


def test_a_function_of_one_argument_is_told_the_signature():
    with pytest.raises(InputError, match=r"member\(scans, spacing_mm\)"):
        predicted([lambda scans: scans], TASK, SCAN)
