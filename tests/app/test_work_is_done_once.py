"""How often the commands call the model, read a prediction back, and hash a checkpoint."""

import hashlib
import time
from collections import Counter
from pathlib import Path

import pytest

from segrely import app
from segrely.model.engine import Engine
from segrely.prep.phantoms import write_phantoms
from segrely.schemas.predictions.folder import PredictionFolder
from tests.helpers import DEMO_ENSEMBLE

CASES = ("Phantom-00000", "Phantom-00001")


@pytest.fixture
def calls_of(monkeypatch):
    """Count a function's calls, by what `key` makes of their arguments."""

    def count(owner, name, key):
        calls, original = Counter(), getattr(owner, name)

        def counted(*arguments):
            calls[key(*arguments)] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return count


@pytest.mark.slow
def test_each_sample_is_predicted_once(calls_of, monkeypatch, tmp_path):
    write_phantoms(raw := tmp_path / "raw", 2, seed=7, spacing_mm=4.0)
    (study := tmp_path / "study.yaml").write_text("conditions: [blur-1.0]")
    predicted = calls_of(
        Engine, "predict", lambda _, scans, name: name.removesuffix(" under clean")
    )
    read = calls_of(PredictionFolder, "read_mask", lambda _, predictor, sample: sample)
    # Under a name that no other test has hashed, and long after a checkout.
    (model := tmp_path / "model").symlink_to(DEMO_ENSEMBLE)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 60)
    hashed = calls_of(hashlib, "file_digest", lambda file, _: Path(file.name).name)
    clean, blurred = Counter(CASES), Counter(f"{case} under blur-1.0" for case in CASES)

    def counts(command, out, **options):
        predicted.clear()
        read.clear()
        command(raw, models=model, out=tmp_path / out, study=study, workers=1, **options)
        return predicted, read

    assert counts(app.study, "results") == (clean + blurred, {})
    assert hashed["checkpoint_final.pth"] == 3
    assert counts(app.predict, "predictions") == (clean, {})
    assert counts(app.audit, "audit") == (clean + blurred, clean)
    assert counts(app.audit, "audit") == ({}, {})
    app.calibrate(tmp_path / "results", out=tmp_path / "cal", alpha=0.4, good_dice=0)
    # The bounds are written last, since their headers hold the verdict on all cases.
    options = {"calibration": tmp_path / "cal", "false_alarms": 0.4}
    assert counts(app.audit, "judged", **options) == (clean + blurred, clean + clean)
