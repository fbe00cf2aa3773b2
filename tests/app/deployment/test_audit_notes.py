"""What `audit` cannot vouch for stands in its rows and its verdict, or stops it at the start."""

import json

import pandas as pd
import pytest
import yaml

from segrely import app
from segrely.app.deployment.new_predictions import UNNAMED_WEIGHTS
from segrely.core.errors import InputError
from tests.helpers import DEMO_ENSEMBLE


@pytest.mark.slow
def test_unnamed_or_other_weights_and_lacking_thresholds(cohort, tmp_path):
    model = {"models": DEMO_ENSEMBLE, "study": "clean", "workers": 1}
    app.study(cohort, out=tmp_path / "res", **model)
    app.calibrate(tmp_path / "res", out=tmp_path / "cal", alpha=0.3, good_dice=0)
    fitted = yaml.safe_load((path := tmp_path / "cal/calibration.yaml").read_text())
    hashes, out = fitted["inference"].pop("weight_hashes"), tmp_path / "out"

    def audit(inference, **options):
        path.write_text(yaml.safe_dump(fitted | {"inference": fitted["inference"] | inference}))
        app.audit(cohort, calibration=path, out=out, **model, **options)
        return json.loads((out / "verdict.json").read_text())["verdict"]

    with pytest.raises(InputError, match=r"no threshold for 0\.15 false alarms"):
        audit({}, false_alarms=0.15)
    sent = yaml.safe_load((tmp_path / "res/submission.yaml").read_text())["inference"]
    with pytest.raises(InputError, match=r"\(weights_check\)"):
        audit({"weights_check": sent["weights_check"] ^ 1})
    assert not (out / "predictions").exists()
    verdict = audit({})
    assert UNNAMED_WEIGHTS in verdict
    assert "No case could be flagged, as the calibration has no threshold for 10%" in verdict
    for table in ("cases.csv", "calibrated/ranges.csv"):
        assert pd.read_csv(out / table)["note"].str.contains(UNNAMED_WEIGHTS).all()
    for named in ({"weight_hashes": hashes[::-1]}, {"weights_check": sent["weights_check"]}):
        verdict = audit(named, false_alarms=0.3)
        assert ("weights" in verdict, "No case could" in verdict) == (False, False)
        assert pd.read_csv(out / "cases.csv")["note"].isna().all()
