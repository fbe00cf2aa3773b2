"""Fixed rules that turn an effect and its 95% interval into an answer."""

import math
from collections.abc import Mapping
from typing import Any

# The smallest effects that count as a fall, and as a signal that noticed.
NOTABLE_FALL_IN_DICE = 0.01
NOTABLE_RISE_PERCENT = 10.0
FEWEST_PATIENTS = 5

YES, SLIGHTLY, NO, UNCLEAR = "Yes", "Only slightly", "No", "Unclear"


def fall_verdict(change: Mapping[str, Any]) -> str:
    """Of a change in Dice. Missing predictions widen its interval, which must not excuse them."""
    fall, low, high = -change["mean"], -change["mean_high"], -change["mean_low"]
    if change.get("missing", 0) > 0 and fall >= NOTABLE_FALL_IN_DICE:
        low = fall
    return _verdict(fall, low, high, NOTABLE_FALL_IN_DICE, change["patients"])


def rise_verdict(rise: Mapping[str, Any]) -> str:
    percents = rise["percent"], rise["percent_low"], rise["percent_high"]
    return _verdict(*percents, NOTABLE_RISE_PERCENT, rise["patients"])


def _verdict(effect: float, low: float, high: float, notable: float, patients: int) -> str:
    if patients < FEWEST_PATIENTS or math.isnan(low):
        return UNCLEAR
    if low > 0:
        return YES if effect >= notable else SLIGHTLY
    return NO if high < notable else UNCLEAR
