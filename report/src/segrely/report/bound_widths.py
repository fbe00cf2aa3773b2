"""How wide a calibration's bounds are, and which are too wide to be of use in practice."""

import math
from collections.abc import Mapping

from segrely.core.errors import listed
from segrely.metrics.recalibration.losses import dice_floor
from segrely.metrics.recalibration.stress import Losses, for_all, trial
from segrely.report.guarantees import BOUND_NAMES, NO_BOUND
from segrely.report.tables import Cell, Table
from segrely.report.wording import number, percent
from segrely.schemas.calibration import BOUNDS, DICE, INNER, OUTER, VOLUME, Calibration
from segrely.schemas.voxel_counts import LOG_ODDS

LITTLE_USE = "of little use"
_WIDEST = 3
_REGIONS_NAMED = 4
RULE = (
    f"A bound is called {LITTLE_USE} if an outer mask is over three times the prediction, an inner "
    "mask under a third of it, a range reaches over three times the volume plus 1 mL, or a floor "
    "is under a third."
)

# By region and bound, where it is known: a mask's size as a multiple of the prediction's, the
# factor of the volume's range, or the floor.
Widths = Mapping[str, Mapping[str, float]]


def stated_widths(calibration: Calibration) -> dict[str, dict[str, float]]:
    """Those that follow from the calibration's file alone."""
    widths: dict[str, dict[str, float]] = {region: {} for region in calibration.regions}
    for region, own in calibration.regions.items():
        if own.outer_size is not None:
            widths[region][OUTER] = own.outer_size
        if own.volume.value is not None:
            widths[region][VOLUME] = math.exp(own.volume.value)
        if own.dice.value is not None and calibration.unit != LOG_ODDS:
            widths[region][DICE] = float(dice_floor(None, own.dice.value))
    return widths


def measured_widths(calibration: Calibration, losses: Losses) -> Widths:
    """With probabilities, also the medians over the calibration's own patients."""
    widths = stated_widths(calibration)
    for region, own in calibration.regions.items() if calibration.unit == LOG_ODDS else ():
        choices = for_all(own, calibration.unit, len(losses[region].volume))
        tried = trial(losses[region], choices, calibration.unit)
        medians = {name: tried[f"{name}_width"] for name in (INNER, DICE)}
        widths[region] |= {
            name: width
            for name, width in medians.items()
            if name not in own.unbounded and math.isfinite(width)
        }
    return widths


def weaknesses(widths: Widths) -> list[str]:
    """A sentence for each kind of bound that is too wide in some region, with the worst first."""
    said = []
    for name in BOUNDS:
        weak = {r: own[name] for r, own in widths.items() if name in own and _is_weak(name, own)}
        worst = sorted(weak, key=weak.__getitem__, reverse=name in (OUTER, VOLUME))
        if named := [f"{region} ({_in_words(name, weak[region])})" for region in worst]:
            said.append(f"The {_called(name)} is {LITTLE_USE} for {listed(named, _REGIONS_NAMED)}.")
    return said


def absences(calibration: Calibration) -> list[str]:
    """A sentence for each kind of bound that some region lacks."""
    regions = calibration.regions
    lacking = {name: [r for r in regions if name in regions[r].unbounded] for name in BOUNDS}
    return [
        f"There is no {_called(name)} for {listed(own, _REGIONS_NAMED)}."
        for name, own in lacking.items()
        if own
    ]


def width_table(calibration: Calibration, widths: Widths, title: str) -> Table:
    def cell(region: str, name: str) -> Cell:
        if name in calibration.regions[region].unbounded:
            return [NO_BOUND]
        if name not in (own := widths[region]):
            return ["not measured"]
        return [_in_words(name, own[name]), *[LITTLE_USE] * _is_weak(name, own)]

    rows = [[[region], *(cell(region, name) for name in BOUNDS)] for region in widths]
    return Table(title, ["", "Outer mask", "Inner mask", "Volume", "Dice floor"], rows)


def _called(name: str) -> str:
    return "range of the volume" if name == VOLUME else BOUND_NAMES[name]


def _is_weak(name: str, widths: Mapping[str, float]) -> bool:
    return widths[name] > _WIDEST if name in (OUTER, VOLUME) else widths[name] < 1 / _WIDEST


def _in_words(name: str, width: float) -> str:
    """Each has the digits that the calibration's other tables and sentences give it."""
    if name == OUTER:
        return f"{width:g} times the prediction"
    if name == INNER:
        return f"{percent(width)} of the prediction"
    return f"a factor of {width:.3g} either way" if name == VOLUME else number(width, 2)
