"""Whether the best estimator stays the best when one choice of the protocol changes."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from segrely.core.boxes import bounding_box, uncrop
from segrely.core.morphology import dilate, erode
from segrely.core.volume import Array, Mask
from segrely.metrics.decisions.evidence import MEAN, Evidence
from segrely.metrics.decisions.review import EACH_CASE, RAW, RELEVANT, VOXEL
from segrely.metrics.decisions.strata import VoxelReview, boundary
from segrely.metrics.scores.relevant import UNCERTAINTY, Relevant
from segrely.metrics.summaries.subsets import ALL_CASES
from segrely.schemas.study import HEADLINE_BUDGET

SENSITIVITY = "sensitivity"
# Each factor's settings. The others are compared with the first.
SETTINGS = {
    "measure": ("capture", "auroc"),
    "unit": ("voxel", "patch", "component", "case"),
    "target": ("all", "missed", "false"),
    "fix_rate": ("1.0", "0.9", "0.75"),
    "miss_cost": ("1", "3"),
    "threshold": ("0.5", "0.3", "0.7"),
    "boundary_width": ("2", "1", "3"),
    "reference": ("as_drawn", "eroded", "dilated"),
}
# Its value is the errors that are left, so less is better. All others are captures, or AUROC.
FIX_RATE = "fix_rate"
_CELL = ["condition", "region"]
_ESTIMATOR = ["predictor", "signal"]


def sensitivity_evidence(
    relevant: Relevant, reference: Mask, probability: Array, roots: Mapping[str, Array]
) -> Evidence:
    """At the headline budget, for single voxels of the relevant mask."""
    box = bounding_box(reference, margin=1)
    redrawn = {
        "eroded": erode(reference[box], passes=1),
        "dilated": dilate(reference[box], neighbours=6, passes=1),
    }
    variations = {
        **{(f, SETTINGS[f][0]): relevant for f in ("threshold", "reference")},
        **{
            ("threshold", level): Relevant(reference, probability, roots, threshold=float(level))
            for level in SETTINGS["threshold"][1:]
        },
        **{
            ("reference", name): Relevant(uncrop(mask, box, reference.shape), probability, roots)
            for name, mask in redrawn.items()
        },
    }
    values = {
        (name, *key): _review(varied, name).captured(np.ones(errors, bool))[0] / errors
        for key, varied in variations.items()
        if (errors := int(varied.wrong.sum()))
        for name in varied.signals
    }
    for name in relevant.signals:
        values |= {(name, *key): value for key, value in _by_kind_of_error(relevant, name)}
    return {(MEAN, SENSITIVITY, *key): np.array([[value]]) for key, value in values.items()}


def _review(relevant: Relevant, signal: str) -> VoxelReview:
    return VoxelReview(relevant, signal, [HEADLINE_BUDGET])


def _by_kind_of_error(relevant: Relevant, signal: str) -> Iterator[tuple[tuple[str, str], float]]:
    if not relevant.wrong.any():
        yield from (((FIX_RATE, rate), 0.0) for rate in SETTINGS[FIX_RATE])
        return
    review, missed = _review(relevant, signal), relevant.at_errors(relevant.reference)
    kinds = {("target", "all"): missed | ~missed, ("target", "missed"): missed}
    kinds["target", "false"] = ~missed
    for width in SETTINGS["boundary_width"]:
        edge = boundary(relevant.reference, int(width))
        kinds["boundary_width", width] = relevant.at_errors(edge)
    for key, sought in kinds.items():
        if sought.any():
            yield key, review.captured(sought)[0] / sought.sum()
    captured = np.array([review.captured(sought)[0] for sought in (missed, ~missed)])
    for rate in SETTINGS[FIX_RATE]:
        yield (FIX_RATE, rate), missed.size - float(rate) * captured.sum()
    for cost in SETTINGS["miss_cost"]:
        costs = np.array([float(cost), 1.0])
        yield ("miss_cost", cost), costs @ captured / (costs @ [missed.sum(), (~missed).sum()])


def sensitivity_table(
    varied: pd.DataFrame, deferral: pd.DataFrame, summary: pd.DataFrame
) -> pd.DataFrame:
    """Each estimator's value under each setting, the winner, and whether that is another one.

    `varied` holds the means of `sensitivity_evidence`. The unit and the measure need none.
    """
    columns = [*_CELL, *_ESTIMATOR, "factor", "setting", "n", "patients", "value"]
    raw = deferral.query(
        "policy == @RAW and domain == @RELEVANT and budget == @HEADLINE_BUDGET",
        local_dict={"RAW": RAW, "RELEVANT": RELEVANT, "HEADLINE_BUDGET": HEADLINE_BUDGET},
    )
    raw = raw[(raw["unit"] != VOXEL) | (raw["scope"] == EACH_CASE)].assign(value=raw["capture"])
    aurocs = summary[(summary["subset"] == ALL_CASES) & summary["metric"].str.startswith("auroc")]
    signals = aurocs["metric"].str.removeprefix("auroc").str.removeprefix("_")
    aurocs = aurocs.assign(signal=signals.replace("", UNCERTAINTY), value=aurocs["mean"])
    parts = [
        raw.assign(factor="unit", setting=raw["unit"]),
        raw[raw["unit"] == VOXEL].assign(factor="measure", setting="capture"),
        aurocs.merge(raw[[*_CELL, *_ESTIMATOR]].drop_duplicates()).assign(
            factor="measure", setting="auroc"
        ),
        varied,
    ]
    table = pd.concat([part[columns] for part in parts if not part.empty] or [raw[[]]])
    return with_winners(table.reindex(columns=columns).dropna(subset="value"))


def with_winners(table: pd.DataFrame) -> pd.DataFrame:
    """Tied estimators all win, and the winner has `changed` only if none of them won before."""
    if table.empty:
        return table
    keys = [*_CELL, "factor", "setting"]
    table = table.sort_values([*keys, *_ESTIMATOR], ignore_index=True)
    gain = table["value"].where(table["factor"] != FIX_RATE, -table["value"]).astype(float)
    table["winner"] = gain >= gain.groupby([table[key] for key in keys]).transform("max") - 1e-12
    winners = {
        key: set(zip(rows["predictor"], rows["signal"], strict=True))
        for key, rows in table[table["winner"]].groupby(keys)
    }
    table["changed"] = [
        not winners[key] & winners.get((*key[:3], SETTINGS[key[2]][0]), winners[key])
        for key in table[keys].itertuples(index=False, name=None)
    ]
    return table
