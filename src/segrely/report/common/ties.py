"""What the ties of 8-bit maps leave open about AUROC, in words."""

import pandas as pd

from segrely.report.common.wording import as_a_model
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import primary
from segrely.schemas.results.metrics import AUROCS, MAP_BITS, tie_columns


def ties_in_words(cases: pd.DataFrame) -> str:
    """The notice for these rows of `cases.csv`. Empty unless their maps have 8 bits."""
    if MAP_BITS not in cases:
        return ""
    predictor = primary(cases["predictor"].unique())
    clean = cases[(cases["predictor"] == predictor) & (cases["condition"] == CLEAN.name)]
    sentences = [
        "Many voxels then tie. A tie counts half in AUROC, and review takes the mean over its "
        "orders."
    ]
    for name in AUROCS:
        columns = [name, *tie_columns(name)]
        if len(known := clean.reindex(columns=columns).dropna()):
            auroc, tied, low, high = known.mean()
            signal = name.partition("_")[2].replace("_", " ") or "uncertainty"
            sentences.append(
                f"By {signal}, {tied:.1%} of the pairs of a wrong and a right voxel tie, so an "
                f"AUROC of {auroc:.3f} would lie from {low:.3f} to {high:.3f} without rounding."
            )
    if sentences[1:]:
        sentences.append(
            f"These are the {as_a_model(predictor)}'s means over its clean predictions and "
            "regions, and assume rounding to the nearest step. cases.csv has each case's."
        )
    return " ".join(sentences)
