"""`study`, `audit` and `predict` with ONNX files, Python files and functions."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from scipy import special

from segrely import app
from segrely.app import adapter
from segrely.core.errors import InputError
from tests.carded import write_onnx
from tests.helpers import file_bytes
from tests.photos import draw_photo, write_photos
from tests.tiny import CountingModel, write_cohort

SCRIPT = """
import numpy as np
from scipy import special
from segrely.app import adapter

def load_members(folder, parameters):
    levels = np.load(folder / "levels.npy")
    return [
        lambda scans, _, at=at: special.expit(20 * (scans[[3, 3, 3]] / scans[3].max() - at))
        for at in levels.tolist()
    ]

adapter.main(load_members)
"""


def vessel_net(path, level=95, **card):
    """It finds what is darker in green than `level`, and a little of the pixel to the right."""
    kernel = np.zeros((1, 3, 1, 3))
    kernel[0, 1, 0, 1:] = -0.09, -0.01
    return write_onnx(path, kernel, [level / 10], crop=True, **card)


def test_one_command_studies_an_onnx_file_on_photographs(tmp_path, cli):
    raw, net = write_photos(tmp_path / "raw", 2), vessel_net(tmp_path / "net.onnx")
    (study := tmp_path / "study.yaml").write_text("preset: tta\nconditions: [noise-0.2]")
    code, _, said = cli("study", raw, "--model", net, "--study", study, "--out", tmp_path / "res")
    assert code == 0, said
    cases = pd.read_csv(tmp_path / "res/local/cases.csv")
    assert set(cases["predictor"]) == {"tta-4"}
    assert cases["dice"].min() > 0.8
    assert (cases["disagreement"] > 0).all()
    sent = yaml.safe_load((tmp_path / "res/submission.yaml").read_text())["inference"]
    assert (sent["passes"], sent["device"]) == ({"tta-4": 4}, "cpu")
    assert isinstance(sent["weights_check"], int)
    methods = " ".join(next((tmp_path / "res").rglob("methods.txt")).read_text().split())
    assert ("nnU-Net" in methods, "augmentation averaged 4 passes" in methods) == (False, True)
    vessel_net(net, 96)
    with pytest.raises(InputError, match="the results of another model"):
        app.study(raw, models=net, study=study, out=tmp_path / "res", workers=1)


def test_predict_and_audit_take_an_ensemble_of_onnx_files(tmp_path):
    raw = write_photos(tmp_path / "raw", 2, fov=False)
    nets = [vessel_net(tmp_path / f"{level}.onnx", level) for level in (85, 105)]
    out = app.predict(raw, models=nets, out=tmp_path / "pred", workers=1)
    green = np.pad(draw_photo(0)[0][..., 1], [(0, 0), (0, 1)])
    darkness = -0.09 * green[:, :-1] - 0.01 * green[:, 1:]
    expected = (special.expit(darkness + 8.5) + special.expit(darkness + 10.5)) / 2 > 0.5
    assert (np.array(Image.open(out / "eye00.png")) > 0).tolist() == expected.tolist()
    assert len(set(json.loads((out / "maps/manifest.json").read_text())["weight_hashes"])) == 2
    app.audit(raw, models=nets, study="quick", out=tmp_path / "audit", workers=1)
    assert len(pd.read_csv(tmp_path / "audit/cases.csv")) == 2


@pytest.mark.slow
def test_a_python_file_its_functions_and_the_three_steps_give_the_same_scores(tmp_path):
    raw, options = write_cohort(tmp_path / "raw", 2), {"study": "quick", "workers": 1}
    (script := tmp_path / "my_model.py").write_text(SCRIPT)
    np.save(tmp_path / "levels.npy", [0.7, 0.75])
    app.study(raw, models=script, out=tmp_path / "file", **options)
    functions = [CountingModel._member(level) for level in (0.7, 0.75)]
    app.study(raw, models=functions, out=tmp_path / "functions", **options)
    site = app.prepare(raw, out=tmp_path / "site", **options)
    masks = app.predict(site / "data", models=script, out=tmp_path / "pred", **options)
    app.evaluate(masks, labels=site / "labels", out=tmp_path / "steps", workers=1)
    file, plain, steps = (file_bytes(tmp_path / name) for name in ("file", "functions", "steps"))
    assert file["local/cases.csv"] == plain["local/cases.csv"] == steps["local/cases.csv"]
    assert file["submission.yaml"] == steps["submission.yaml"]


def test_a_study_of_a_function_resumes_only_for_the_same_function(tmp_path):
    raw, asked = write_cohort(tmp_path / "raw", 3), []

    def study(level, out, most=99):
        def member(scans, spacing_mm):
            asked.append(level)
            if len(asked) > most:
                raise KeyboardInterrupt
            return CountingModel._member(level)(scans, spacing_mm)

        asked.clear()
        return app.study(raw, models=member, study="clean", out=tmp_path / out, workers=1)

    # Two calls try it on the first case, and the second of them is that case's own.
    for out, level, calls in (("same", 0.7, 2 + 1), ("changed", 0.6, 2 + 2)):
        with pytest.raises(KeyboardInterrupt):
            study(0.7, out, most=3)
        study(level, out)
        assert len(asked) == calls
    with pytest.raises(InputError, match="the results of another model"):
        study(0.6, "same")


def test_a_finished_study_of_unnamed_weights_is_not_taken_for_granted(tmp_path):
    raw, dice = write_photos(tmp_path / "raw", 2), []
    first = draw_photo(0)[0][24, 28, 1]
    for level in (95, 5):
        # The two differ only beyond the first case.
        def member(scans, _, level=level):
            return special.expit(((95 if scans[1, 24, 28] == first else level) - scans[1:2]) / 9)

        app.study(raw, models=member, study="clean", out=tmp_path / "res", workers=1)
        dice.append(pd.read_csv(tmp_path / "res/local/cases.csv")["dice"][1])
    assert dice[0] > 0.9 > 0.1 > dice[1]


def test_predict_notices_a_new_field_of_view(tmp_path):
    raw, net = write_photos(tmp_path / "raw", 1, fov=False), vessel_net(tmp_path / "net.onnx")
    mask = app.predict(raw, models=net, out=tmp_path / "pred", workers=1) / "eye00.png"
    assert np.array(Image.open(mask))[0, 0]
    app.predict(write_photos(raw, 1), models=net, out=tmp_path / "pred", workers=1)
    assert not np.array(Image.open(mask))[0, 0]


def test_a_containers_script_gives_its_members_a_card(tmp_path, monkeypatch):
    raw, brightest = write_photos(tmp_path / "raw", 1), []
    (card := tmp_path / "model.yaml").write_text("normalisation: over_255")
    (parameters := tmp_path / "parameters.yaml").write_text("{}")
    options = [f"--data_path={raw}", f"--output_path={tmp_path / 'out'}"]
    options += [f"--additional_files={tmp_path}", f"--parameters_file={parameters}"]
    monkeypatch.setattr(sys, "argv", ["model.py", "infer", *options])
    members = {"only": lambda scans, _: brightest.append(scans.max()) or scans[:1] * 0}
    adapter.main(lambda *_: members.values(), card=card)
    assert 0.5 < brightest[0] <= 1
