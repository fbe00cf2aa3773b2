"""A calibration in words and tables: what each bound guarantees, and where it is of little use."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from segrely.core.errors import listed
from segrely.core.task.task import Task
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.recalibration.fitting import sites_for_useful_masks
from segrely.metrics.recalibration.losses import dice_floor
from segrely.metrics.recalibration.stress import Losses, for_all, trial
from segrely.report.common.rendering import Cell, Table
from segrely.report.common.wording import (
    UNDEFINED,
    capitalised,
    condition_in_words,
    counted,
    number,
    percent,
    predictor_name,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import (
    BOUNDS,
    DICE,
    INNER,
    LOG_ODDS,
    MIXTURE,
    NEW_SITE,
    OUTER,
    SITE,
    VOLUME,
    WIDEST_USEFUL,
    Calibration,
    Fitted,
)

NO_BOUND = "no useful bound"
# Fewer patients can give a guarantee, but its ranges are wide.
AMPLE_PATIENTS = 20
BOUND_NAMES = {OUTER: "outer mask", INNER: "inner mask", VOLUME: "volume", DICE: "Dice floor"}
BOUND_HEADER = [capitalised(BOUND_NAMES[name]) for name in BOUNDS]
MEANINGS = {
    OUTER: "the prediction made larger, so that it should miss little of the true region",
    INNER: "the prediction made smaller, to the part that is most likely right",
    VOLUME: "given as a range around the predicted one",
    DICE: "a value that the case's overlap with the truth should reach, where 1 is perfect",
}
VOIDED = (
    "Each guarantee is for one region, and is an average over patients and calibrations that says "
    "nothing of one case; another scanner, protocol, kind of patient or model voids it."
)
RESEARCH_ONLY = "This is research software, not a medical device."
_OF_8_BITS = "It is fitted on maps of 8 bits, and holds for such maps only."
_UNPROVEN = (
    "Calibrated probabilities carry no guarantee, and are fitted only on the predicted mask and "
    "two voxels around it."
)
_WHO_COUNTS = {OUTER: " that have the region", VOLUME: " that have the region or are predicted to"}
_WHO_COUNTS |= dict.fromkeys((INNER, DICE), " in whom it is predicted")
STAYS = (
    "This calibration holds single patients' scores, so keep it at the site; only a pooled one "
    "is for sharing."
)
_MIXTURE_INSTEAD = "--guarantee mixture leaves more, but promises nothing to a new hospital."
LITTLE_USE = "of little use"
_WIDEST = 3
_REGIONS_NAMED = 4

# By region and bound, where it is known: a mask's size as a multiple of the prediction's, the
# factor of the volume's range, or the floor.
Widths = Mapping[str, Mapping[str, float]]

log = logging.getLogger(__name__)


def rule(task: Task) -> str:
    """The sentence that says when a bound is of little use."""
    return (
        f"A bound is called {LITTLE_USE} if an outer mask is over three times the prediction, an "
        "inner mask under a third of it, a range reaches over three times the volume plus "
        f"{_small_volume(task)}, or a floor is under a third."
    )


def _small_volume(task: Task) -> str:
    return f"{task.units.sized(task.small_volume_ml):g} {task.units.size}"


def promises(alpha: float) -> dict[str, str]:
    """The sentence that states each bound's guarantee, by the bound's name."""
    kept, risk = f"{100 * (1 - alpha):g}%", f"{100 * alpha:g}%"
    return {
        OUTER: "On average over new patients who have the region, the outer mask holds at least "
        f"{kept} of the true region.",
        INNER: "On average over new patients in whom the region is predicted, the wrong voxels of "
        f"the inner mask amount to at most {risk} of the predicted volume.",
        VOLUME: f"For at least {kept} of new patients who have the region or are predicted to, the "
        "true volume lies within the range.",
        DICE: f"For at least {kept} of new patients in whom the region is predicted, Dice is at "
        "least the floor, but confident failures tend to be among the rest.",
    }


def scope(calibration: Calibration) -> str:
    """The sentence that says for which new patients the guarantees hold."""
    patients, sites = counted(calibration.patients, "patient"), counted(calibration.sites, "site")
    conditions = ", ".join(calibration.conditions)
    under = "" if conditions == CLEAN.name else f", with their scans taken under {conditions}"
    if calibration.guarantee == MIXTURE and calibration.sites == 1:
        return (
            f"This is the mixture guarantee of one site: it is for new patients like that site's "
            f"{calibration.patients}, and promises nothing to another hospital."
        )
    return {
        SITE: f"New patients must be like the {patients} of the calibration{under}.",
        MIXTURE: f"This is the mixture guarantee: it is for patients drawn from the {sites} "
        "together, and holds neither for one given site nor for a hospital outside them.",
        NEW_SITE: "This is the new-site guarantee: it is an average over new hospitals drawn like "
        f"the {sites}, and does not hold for one given site.",
    }[calibration.guarantee]


def serves_new_sites(calibration: Calibration) -> bool:
    """Whether any of its bounds promises something to a hospital that was not pooled."""
    has_bounds = any(len(own.unbounded) < len(BOUNDS) for own in calibration.regions.values())
    return calibration.guarantee == NEW_SITE and has_bounds


def way_to_new_sites(calibration: Calibration) -> str:
    """What would earn a guarantee for new hospitals, if a pooled calibration has none."""
    if calibration.guarantee == SITE or serves_new_sites(calibration):
        return ""
    fewest, useful = fewest_for(calibration.alpha), sites_for_useful_masks(calibration.alpha)
    return (
        f"A guarantee for new hospitals needs at least {fewest} sites, or {useful} for useful "
        f"masks, pooled with --guarantee new-site; this calibration has {calibration.sites}."
    )


def reach(calibration: Calibration) -> str:
    """The note for each of a mixture's ranges, which may be read far from its statements."""
    is_mixture, sites = calibration.guarantee == MIXTURE, counted(calibration.sites, "pooled site")
    return f"guaranteed only over all patients of the {sites}, and not elsewhere" * is_mixture


def subject(calibration: Calibration) -> str:
    """A calibration's predictor and the scans that it was fitted on, in words."""
    conditions = " and ".join(map(condition_in_words, calibration.conditions))
    return f"{predictor_name(calibration.predictor)}, {conditions}"


def statements(calibration: Calibration) -> list[str]:
    """Every sentence that goes with a calibration: its promises, scope and shortfalls."""
    unproven = [_UNPROVEN] if calibration.unit == LOG_ODDS else []
    whom = filter(None, (scope(calibration), way_to_new_sites(calibration)))
    rounded = [_OF_8_BITS] if calibration.eight_bit_maps else []
    said = [*promises(calibration.alpha).values(), *whom, VOIDED, *rounded, *unproven]
    stays = [STAYS] if calibration.guarantee == SITE else []
    said += [*shortfalls(calibration), *stays, RESEARCH_ONLY]
    return list(map(calibration.fitted_task.worded, said))


def with_statements(calibration: Calibration) -> Calibration:
    """The calibration with its statements, as its file holds them."""
    return replace(calibration, about=tuple(statements(calibration)))


def log_statements(calibration: Calibration, further_warnings: Sequence[str] = ()) -> None:
    """Log a calibration's statements, and its shortfalls and a mixture's scope as warnings."""
    worded = calibration.fitted_task.worded
    of_scope = [scope(calibration)] * (calibration.guarantee == MIXTURE)
    warnings = set(map(worded, (*shortfalls(calibration), *further_warnings, *of_scope)))
    for sentence in (*statements(calibration), *map(worded, further_warnings)):
        log.log(logging.WARNING if sentence in warnings else logging.INFO, "%s", sentence)


def too_few_sites(calibration: Calibration) -> Iterator[str]:
    """The warning, if one is due, that the new-site guarantee has too few sites to be of use."""
    useful = sites_for_useful_masks(calibration.alpha)
    if calibration.guarantee == NEW_SITE and calibration.sites < useful:
        yield (
            f"With under {useful} sites, this guarantee leaves masks so little room for errors "
            f"that they may be {NO_BOUND}. {_MIXTURE_INSTEAD}"
        )


def shortfalls(calibration: Calibration) -> Iterator[str]:
    """A sentence for each bound that is of no use: why, and what is needed."""
    yield from too_few_sites(calibration)
    for region, own in calibration.regions.items():
        for name in own.unbounded:
            why = _why_unbounded(calibration, region, name)
            yield f"The {BOUND_NAMES[name]} of {region} has {NO_BOUND}: {why}."
        if own.volume.value is not None and (weaker := weaker_volume(calibration, region)):
            yield f"For {region}, {weaker}."
        if calibration.unit == LOG_ODDS and own.temperature.value is None:
            yield (
                f"The probabilities of {region} are not calibrated: that needs "
                f"{fewest_for(calibration.alpha)} patients in whom it is predicted, and has "
                f"{own.temperature.patients}{_of_whom(calibration)}."
            )
        if (size := own.outer_size or 0) > WIDEST_USEFUL:
            yield (
                f"The outer mask of {region} keeps its guarantee but is {NO_BOUND}: it is "
                f"typically {size:g} times the predicted volume; label more patients, or raise "
                "--alpha."
            )


def weaker_volume(calibration: Calibration, region: str) -> str:
    """The warning that patients without the region narrowed its volume's range, or else nothing."""
    if (risk := calibration.volume_risk(region)) <= calibration.alpha:
        return ""
    kept = math.floor(100 * (1 - risk))
    return f"the volume's range may hold for only {kept}% of those with the region: calibrate again"


def _of_whom(calibration: Calibration) -> str:
    return (
        "" if calibration.guarantee == SITE else " at the sites that had enough to send its curves"
    )


def _why_unbounded(calibration: Calibration, region: str, name: str) -> str:
    needed, who = fewest_for(calibration.alpha), _WHO_COUNTS[name]
    own = calibration.regions[region]
    fitted: Fitted = getattr(own, name)
    if name == VOLUME and weaker_volume(calibration, region):
        return "it was fitted on many patients who lack the region; calibrate again"
    if name == VOLUME and calibration.guarantee != SITE and own.is_mostly_one_sided:
        return "in most of its patients, only the reference or only the prediction has the region"
    if calibration.guarantee == NEW_SITE:
        if fitted.sites < needed:
            return f"it needs {needed} sites with enough patients{who}, and has {fitted.sites}"
        return (
            f"{fitted.sites} sites leave too little room for the model's errors; pool more sites, "
            "or raise --alpha"
        )
    if fitted.patients < (needed := needed * max(fitted.sites, 1)):
        return f"it needs {needed} patients{who}, and has {fitted.patients}{_of_whom(calibration)}"
    if calibration.eight_bit_maps and name in (OUTER, INNER):
        return (
            f"too many of the model's errors have the value {0 if name == OUTER else 255} in its "
            "8-bit maps, which no margin tells from the rest; save the maps as float32, calibrate "
            "on masks alone, supply any missing masks, or raise --alpha"
        )
    return (
        f"the model's errors in {counted(fitted.patients, 'patient')} are too large; label more "
        "patients, or raise --alpha"
    )


def fitted_table(calibration: Calibration, title: str) -> Table:
    """What was fitted for each region and bound, and on how many patients."""
    has_maps = calibration.unit == LOG_ODDS

    def cell(fitted: Fitted, name: str) -> Cell:
        basis = counted(fitted.patients, "patient")
        basis += "" if calibration.guarantee == SITE else f" at {counted(fitted.sites, 'site')}"
        if fitted.value is None:
            return [NO_BOUND if name in BOUNDS else UNDEFINED, basis]
        return [re.sub(r"-(?=\d)", "−", _fit_in_words(name, fitted.value, calibration)), basis]

    names = (*(["temperature"] if has_maps else []), *BOUNDS)
    rows = [
        [[region], *(cell(getattr(own, name), name) for name in names)]
        for region, own in calibration.regions.items()
    ]
    return Table(title, ["", *["Temperature"] * has_maps, *BOUND_HEADER], rows)


def _fit_in_words(name: str, value: float, calibration: Calibration) -> str:
    has_maps, margin = calibration.unit == LOG_ODDS, f"{value:g} {calibration.unit}"
    if name == OUTER:
        return f"add log-odds ≥ {0 - value:.3g}" if has_maps else f"grow by {margin}"
    if name == INNER:
        return f"keep log-odds ≥ {value:.3g}" if has_maps else f"shrink by {margin}"
    if name == VOLUME:
        return f"(V + {_small_volume(calibration.fitted_task)}) ×/÷ {math.exp(value):.3g}"
    if name == DICE:
        return (
            f"d {'−+'[value < 0]} {abs(value):.3g} × (1.05 − d)" if has_maps else f"{1 - value:.2f}"
        )
    return f"{value:.3g}"


def stated_widths(calibration: Calibration) -> dict[str, dict[str, float]]:
    """The widths that follow from the calibration's file alone."""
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
    """The stated widths and, with probabilities, the medians over the calibration's patients."""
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
    """How wide each region's bounds are, and which are of little use."""

    def cell(region: str, name: str) -> Cell:
        if name in calibration.regions[region].unbounded:
            return [NO_BOUND]
        if name not in (own := widths[region]):
            return ["not measured"]
        return [_in_words(name, own[name]), *[LITTLE_USE] * _is_weak(name, own)]

    rows = [[[region], *(cell(region, name) for name in BOUNDS)] for region in widths]
    return Table(title, ["", *BOUND_HEADER], rows)


def _called(name: str) -> str:
    return "range of the volume" if name == VOLUME else BOUND_NAMES[name]


def _is_weak(name: str, widths: Mapping[str, float]) -> bool:
    return widths[name] > _WIDEST if name in (OUTER, VOLUME) else widths[name] < 1 / _WIDEST


def _in_words(name: str, width: float) -> str:
    """A width, with the digits that the calibration's other tables and sentences give it."""
    if name == OUTER:
        return f"{width:g} times the prediction"
    if name == INNER:
        return f"{percent(width)} of the prediction"
    return f"a factor of {width:.3g} either way" if name == VOLUME else number(width, 2)
