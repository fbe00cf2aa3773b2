"""Whether the best estimator stays the best when one choice of the protocol changes."""

import pandas as pd

from segrely.metrics.decisions.review import EACH_CASE, RAW, RELEVANT, VOXEL
from segrely.metrics.decisions.sensitivity import FIX_RATE, SETTINGS
from segrely.metrics.scores.relevant import UNCERTAINTY
from segrely.metrics.summaries.subsets import ALL_CASES
from segrely.schemas.study import HEADLINE_BUDGET

_CELL = ["condition", "region"]
_ESTIMATOR = ["predictor", "signal"]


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
