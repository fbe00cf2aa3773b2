"""No table shows an interval that reaches below a score's range."""

import math

from segrely.report.common.wording import from_zero, mean_cell

ROW = {"mean": 8.6, "mean_low": -6.3, "mean_high": 23.5, "usual_low": -6.3, "usual_high": 23.5}


def test_only_a_signed_score_has_an_interval_below_zero():
    assert mean_cell(from_zero(ROW, "hd95"), 1) == ["8.6", "0.0 to 23.5"]
    assert from_zero(ROW, "volume_error_mm3") == ROW
    assert math.isnan(from_zero(ROW | {"mean_low": math.nan}, "hd95")["mean_low"])
