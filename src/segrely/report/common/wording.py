"""Names and number formats that the findings, tables and figures share."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from segrely.core.task.task import Task
from segrely.metrics.statistics.verdicts import IN_PART, NONE_SEEN, SLIGHTLY, UNCLEAR, YES
from segrely.schemas.conditions import CLEAN, CORRUPTION_KINDS, parse_condition
from segrely.schemas.factors import POPULATION
from segrely.schemas.predictors import DROPOUT, ENSEMBLE, MIRRORED, SINGLE, TTA, kind_of, passes_in
from segrely.schemas.results.metrics import JUDGED_SIGNALS

UNDEFINED = "–"
SIGNIFICANCE = 0.05
_MOST_EXTRA_PLACES = 3
# With more, figures and wide tables show a few, and one table lists them all.
MOST_REGIONS_SHOWN, FEW_REGIONS = 6, 4
WARNING_NAMES = {
    "disagreement": "Disagreement",
    "uncertainty": "Uncertainty",
    "member_dice": "1 − Dice between members",
}
_PREDICTOR_NAMES = {
    SINGLE: "single model",
    ENSEMBLE: "ensemble",
    TTA: "test-time augmentation",
    DROPOUT: "MC dropout",
}
# The paper's three signals, as (predictor, metric).
_SIGNAL_NAMES = {
    (SINGLE, "uncertainty"): "Single uncertainty",
    (ENSEMBLE, "uncertainty"): "Ensemble uncertainty",
    (ENSEMBLE, "disagreement"): "Disagreement",
}
# Each metric's label and decimal places.
METRIC_STYLES = {
    "dice": ("Dice ↑", 3),
    "hd95_penalty": ("Share with a penalty for HD95 ↓", 3),
    "hd95_capped": ("HD95 capped at 50 mm ↓", 1),
    "hd95": ("HD95 with penalties, mm ↓", 2),
    "nsd_1": ("NSD at 1 mm ↑", 3),
    "nsd_0.5": ("NSD at 0.5 mm ↑", 3),
    "nsd": ("NSD at half a voxel ↑", 3),
    "sensitivity": ("Sensitivity ↑", 3),
    "precision": ("Precision ↑", 3),
    "volume_error_mm3": ("Volume error, mm³", 0),
    "absolute_volume_error_mm3": ("Absolute volume error, mm³ ↓", 0),
    "lesion_nsd": ("Lesion-wise NSD ↑", 3),
    "brier": ("Brier score ↓", 3),
    "log_loss": ("Log loss ↓", 3),
    "qu_score": ("QU-BraTS score ↑", 3),
    "qu_dice": ("– its area under Dice ↑", 3),
    "qu_ftp": ("– under filtered true positives ↓", 3),
    "qu_ftn": ("– under filtered true negatives ↓", 3),
    "qu_baseline": ("– its baseline", 3),
    "lesion_dice": ("Lesion-wise Dice ↑", 3),
    "lesion_hd95": ("Lesion-wise HD95, mm ↓", 1),
    "f1": ("Lesion F1 ↑", 3),
    "fp": ("False lesions per case ↓", 2),
    "fp_volume_mm3": ("False volume, mm³ ↓", 0),
    "fn": ("Missed lesions per case ↓", 2),
    "ece": ("ECE, per case ↓", 3),
    "auroc": ("AUROC of uncertainty ↑", 3),
    "aurc": ("AURC of uncertainty ↓", 3),
    "auroc_above_chance": ("Share of cases with that AUROC above 0.5", 2),
    "auroc_disagreement": ("AUROC of disagreement ↑", 3),
    "aurc_disagreement": ("AURC of disagreement ↓", 3),
    "uncertainty": ("Mean uncertainty", 4),
    "entropy": ("Mean entropy, bits", 4),
    "disagreement": ("Mean disagreement", 5),
    "auroc_mutual_information": ("AUROC of mutual information ↑", 3),
    "aurc_mutual_information": ("AURC of mutual information ↓", 3),
    "mutual_information": ("Mean mutual information, bits", 4),
}
ANSWERS = {
    YES: "Yes",
    IN_PART: "In part",
    SLIGHTLY: "Only slightly",
    NONE_SEEN: "None seen",
    UNCLEAR: "Unclear",
}


def places_of(metric: str, task: Task, usual: int | None = None) -> int:
    """A metric's `usual` decimal places, and more for lengths and areas of very small pixels."""
    power = 2 if metric.endswith("_mm3") else metric in ("hd95", "hd95_capped", "lesion_hd95")
    finer = max(round(-power * math.log10(task.grid_step)), 0)
    return (METRIC_STYLES[metric][1] if usual is None else usual) + finer


def capitalised(text: str) -> str:
    """The text with a capital first letter, and the rest as it is."""
    return text[0].upper() + text[1:]


def predictor_name(predictor: str, *, capital: bool = False) -> str:
    """A predictor's name in words, such as "mirrored ensemble"."""
    name = _PREDICTOR_NAMES[kind_of(predictor)]
    name = f"mirrored {name}" if predictor.endswith(MIRRORED) else name
    name += f" ×{passes}" if (passes := passes_in(predictor)) else ""
    return capitalised(name) if capital else name


def as_a_model(predictor: str) -> str:
    """A predictor's name where a sentence speaks of its Dice or its errors."""
    names = {TTA: "augmented model", DROPOUT: "dropout model"}
    return names.get(kind_of(predictor)) or predictor_name(predictor)


def region_name(region: str, task: Task) -> str:
    """A region's name within a sentence: spelled out, where the task abbreviates it."""
    return task.region_names.get(region, region)


def region_title(region: str, task: Task) -> str:
    """A region's name as a heading, with its abbreviation if it has one."""
    name = region_name(region, task)
    return region if name == region else f"{name.capitalize()} ({region})"


def level_title(factor: str, level: str) -> str:
    """A level's heading. A population is one of BraTS's codes, which it writes in capitals."""
    return f"{factor} {level.upper() if factor == POPULATION else level}"


def signal_name(predictor: str, metric: str) -> str:
    """The heading of a signal whose rise is measured."""
    if metric in JUDGED_SIGNALS.values():
        return f"{metric.partition('_')[0].capitalize()} near the prediction"
    fallback = f"{predictor_name(predictor, capital=True)}: {metric}"
    return _SIGNAL_NAMES.get((predictor, metric), fallback)


def estimator_name(predictor: str, signal: str) -> str:
    """The heading of a predictor's signal, such as "Ensemble: disagreement"."""
    return f"{predictor_name(predictor, capital=True)}: {signal.replace('_', ' ')}"


def percent(share: float) -> str:
    """A share as a percentage. Only none is 0%, and only all is 100%."""
    return number(100 * share, places_apart([100 * share], [0, 100], 0), unit="%")


def condition_in_words(name: str) -> str:
    """A condition within a sentence, such as "blurring (blur-1.0)"."""
    if name == CLEAN.name:
        return "clean scans"
    return f"{CORRUPTION_KINDS[parse_condition(name).kind].in_words} ({name})"


def number(value: float, places: int, *, signed: bool = False, unit: str = "") -> str:
    """A number with a true minus sign, or a dash for NaN."""
    if math.isnan(value):
        return UNDEFINED
    return f"{value:{'+' if signed else 'z'}.{places}f}{unit}".replace("-", "−")


def interval(row: Any, field: str, places: int, *, signed: bool = False, unit: str = "") -> str:
    """The interval of `row[field]`; empty where there is none."""
    ends = row[f"{field}_low"], row[f"{field}_high"]
    if math.isnan(ends[0]):
        return ""
    return " to ".join(number(end, places, signed=signed, unit=unit) for end in ends)


def from_zero(row: Any, metric: str) -> ChainMap[str, Any]:
    """A mean score's row, with its intervals cut at 0. Only the volume's error has a sign."""
    ends = () if metric == "volume_error_mm3" else ("mean_low", "usual_low")
    # A copy would lose the defaults that a row has for absent fields.
    return ChainMap({end: 0.0 for end in ends if row.get(end, 0) < 0}, row)


def mean_intervals(row: Any, places: int) -> list[str]:
    """The usual and the bounded interval of a mean score, or the one that any other mean has."""
    bounded = interval(row, "mean", places)
    usual = interval(row, "usual", places) if "usual_low" in row else ""
    return [f"usual {usual}", f"bounded {bounded}"] if usual not in ("", bounded) else [bounded]


def mean_cell(row: Any, places: int) -> list[str]:
    """The lines of a table's cell for a mean: its value, and then its intervals."""
    return [number(row["mean"], places), *mean_intervals(row, places)]


def effect_cell(row: Mapping[str, Any], field: str, places: int, unit: str = "") -> list[str]:
    """The lines of a cell for a difference: its value, interval and, if masks lack, worst case."""
    lines = [
        number(row[field], places, signed=True, unit=unit),
        interval(row, field, places, signed=True, unit=unit),
    ]
    if row.get("missing", 0) > 0:
        worst = number(row["worst_case"], places, signed=True, unit=unit)
        lines.append(f"at worst {worst}")
    return lines


def loss_cell(loss: Any) -> list[str]:
    """The lines of a cell for a loss of Dice: negative, where the results hold it as positive."""
    fields = {"mean": "mean", "mean_low": "mean_high", "mean_high": "mean_low"}
    fields["worst_case"] = "worst_case"
    change = {name: 0 - loss[source] for name, source in fields.items()}
    return effect_cell({**loss, **change}, "mean", 3)


def places_apart(values: Sequence[float], limits: Sequence[float], places: int) -> int:
    """The decimal places, at least `places`, that print no value as a limit that it only nears."""
    pairs = [(v, limit) for v in values for limit in limits if abs(v - limit) > 1e-9]
    tried = range(places, places + _MOST_EXTRA_PLACES + 1)
    return next((n for n in tried if all(round(v, n) != round(x, n) for v, x in pairs)), places)


def p_value(p: float) -> str:
    """A p-value, with enough digits to tell it from the level of significance."""
    return "<0.001" if p < 0.001 else number(p, places_apart([p], [SIGNIFICANCE], 3))


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 case" or "2 cases"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
