"""`subgroups.csv`: each level of each factor against the other patients, on clean scans."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.metrics.statistics import subgroups as rule
from segrely.metrics.statistics.intervals import Fields
from segrely.metrics.statistics.settling import Need, subgroup_needs
from segrely.metrics.statistics.verdicts import MISSING_MASKS
from segrely.metrics.summaries.describe import error_parts
from segrely.metrics.summaries.factors import Factors
from segrely.metrics.summaries.missing_predictions import is_missing
from segrely.schemas.conditions import CLEAN
from segrely.schemas.factors import MOST_LEVELS, POPULATION
from segrely.schemas.predictors import primary
from segrely.schemas.results.sections import CONTRAST_FIELDS
from segrely.schemas.study import Study

SUBGROUPS_FILE = "subgroups.csv"
_COUNTS = ("n", "patients", "others", "sites")


def contrast(values: Array, patients: Array, inside: Mask, outside: Mask) -> dict[str, float]:
    """A level's mean, and its difference from that of the cases `outside`.

    `values` are (region, case), and NaN where there is none. The others have an entry for each
    case. The squares of the two errors add up to the difference's variance. So where patients have
    cases on both sides, which vary together, both errors are scaled alike.

    The difference is that of a regression with a term for each region, or a level would be blamed
    for having the hard ones. It needs only the level's sum and the regions' means, which leave.
    """
    is_defined, count = ~np.isnan(values), int(patients.max(initial=0)) + 1
    owners = np.broadcast_to(patients, values.shape)
    centred = values - np.array([[_mean(own[~np.isnan(own)])] for own in values])
    sizes, means, parts = np.zeros((2, count)), [], np.zeros((2, 2, count))
    for side, cases in enumerate((inside, outside)):
        own, whose = centred[is_defined & cases], owners[is_defined & cases]
        sizes[side] = np.bincount(whose, minlength=count)
        means.append(_mean(own))
        if np.count_nonzero(is_here := sizes[side] > 0) > 1:
            parts[side][:, is_here] = error_parts(own, np.cumsum(is_here)[whose] - 1).reshape(2, -1)
    counts = np.count_nonzero(sizes, axis=1)
    found = {"n": int((is_defined.any(axis=0) & inside).sum())}
    found |= {"patients": int(counts[0]), "others": int(counts[1])}
    cell = found | {"mean": _mean(values[is_defined & inside])}
    if counts.min() < 2 or not (kept := _share_within_regions(is_defined, inside, outside)):
        return cell
    variances = (parts**2).sum(axis=(1, 2))
    if both := int(sizes.all(axis=0).sum()):
        variances *= ((parts[0] - parts[1]) ** 2).sum() / (variances.sum() or 1)
        cell["both"] = both
    se, others_se = (np.sqrt(variances) / kept).tolist()
    difference = min(max((means[0] - means[1]) / kept, -1), 1)
    return cell | {"difference": difference, "se": se, "others_se": others_se}


def _mean(values: Array) -> float:
    return math.fsum(values.tolist()) / values.size if values.size else math.nan


def _share_within_regions(is_defined: Mask, *sides: Mask) -> float:
    """The share of a difference that taking off the regions' means leaves. 1 for like mixes."""
    a, b = ((is_defined & side).sum(axis=1) for side in sides)
    return float((a * b / (a + b).clip(min=1)).sum() * (1 / a.sum() + 1 / b.sum()))


def subgroup_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """A site's table, of the submitted masks. In `cases`, a missing one has the worst scores."""
    lacks = MISSING_MASKS * bool(is_missing(cases).any())
    is_submitted = cases["predictor"] == primary(cases["predictor"].unique())
    rows = cases[is_submitted & (cases["condition"] == CLEAN.name)]
    listed = rows.drop_duplicates("case").sort_values("case")
    factors, patients = Factors(listed, study), pd.factorize(listed["patient"], sort=True)[0]
    levels = [
        (factor, level)
        for factor, own in factors.levels.items()
        for level in own.names[:MOST_LEVELS]
        if level in own.of_cases and (factor != POPULATION or own.names[1:])
    ]
    if not levels:
        return pd.DataFrame()
    sides = [(factors.rows(*each), ~factors.rows(each[0], "")) for each in levels]
    by_metric = {}
    for metric in rule.SHARES:
        values = rows.pivot(index="region", columns="case", values=metric).to_numpy(float)
        cells = [contrast(values, patients, own, known & ~own) for own, known in sides]
        by_metric[metric] = as_fields([cells])
    return judged_table(levels, by_metric, lacks).drop(columns="sites")


def as_fields(cells: Sequence[Sequence[Mapping[str, float]]]) -> dict[str, Array]:
    """What `contrast` gave at each site for each level, as arrays of (site, level)."""
    return {
        name: np.array([[cell.get(name, math.nan) for cell in site] for site in cells], float)
        for name in ("n", *CONTRAST_FIELDS)
    }


def judged_table(
    levels: Sequence[tuple[str, str]], by_metric: Mapping[str, Fields], lacks: str
) -> pd.DataFrame:
    """A row for each factor and level, from each score's figures as (site, level).

    The columns of Dice have bare names, and those of calibration start with `ece_`.
    """
    columns: dict[str, Array] = {}
    for metric, sites in by_metric.items():
        combined, prefix = rule.within_sites(sites), "" if metric == "dice" else f"{metric}_"
        columns |= {} if prefix else {name: combined[name].astype(int) for name in _COUNTS}
        columns[metric] = combined["mean"]
        found = rule.judged(sites, metric, lacks)
        columns |= {prefix + name: each for name, each in found.items()}
        columns |= {} if prefix else subgroup_needs(combined, found)._asdict()
    table = pd.DataFrame(levels, columns=["factor", "level"]).assign(**columns)
    return table.astype(dict.fromkeys(Need._fields[:2], "Int64"))
