"""Predictors or models against each other, case by case."""

import numpy as np
import pandas as pd

from segrely.metrics.statistics.significance import holm, wilcoxon_p
from segrely.metrics.summaries.effects import cells_of, differences, effect_table, mean_table
from segrely.schemas.metrics import direction, of_convention
from segrely.schemas.predictors import ENSEMBLE, MIRRORED, SINGLE
from segrely.schemas.study import Study

PAIRED_METRICS = ("dice", "nsd_1", "nsd", "hd95", "ece", "auroc", "aurc")
ABLATION_METRICS = ("dice", "nsd_1", "nsd", "hd95", "f1", "ece", "auroc")


def tested_differences(
    first: pd.DataFrame, second: pd.DataFrame, study: Study, *, of_one_model: bool
) -> pd.DataFrame:
    """First minus second, per condition, region and metric, without Holm's correction.

    Between two models, a missing prediction keeps its penalty.
    """
    metrics = of_convention(study.convention, PAIRED_METRICS)
    pairs = differences(first, second, ["condition", "region", "case"], metrics)
    cells = cells_of(pairs, ["condition"], metrics, study.regions, all_regions=False)
    dropped = [int(np.isnan(cell.column[cell.rows]).sum()) for cell in cells]
    if of_one_model:
        table, cells = effect_table(cells, pairs["missing"].to_numpy(), study.task)
    else:
        table = mean_table(cells)
    gains = [cell.patient_means() * direction(cell.keys["metric"]) for cell in cells]
    return table.assign(
        dropped=dropped,
        wins=[int((gain > 0).sum()) for gain in gains],
        losses=[int((gain < 0).sum()) for gain in gains],
        p=[wilcoxon_p(gain) for gain in gains],
    )


def with_holm(tests: pd.DataFrame) -> pd.DataFrame:
    adjusted = tests.groupby("condition")["p"].transform(lambda p: holm(p.to_numpy()))
    return tests.assign(p_holm=adjusted)


def paired_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Ensemble minus single. Empty without both predictors."""
    ensemble, single = (cases[cases["predictor"] == name] for name in (ENSEMBLE, SINGLE))
    if ensemble.empty or single.empty:
        return pd.DataFrame()
    return with_holm(tested_differences(ensemble, single, study, of_one_model=True))


def mirroring_table(cases: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Mirroring on minus off, for each predictor that ran both ways. The protocol has no test."""
    metrics = of_convention(study.convention, ABLATION_METRICS)
    mirrored = cases[cases["predictor"].str.endswith(MIRRORED)]
    mirrored = mirrored.assign(predictor=mirrored["predictor"].str.removesuffix(MIRRORED))
    pairs = differences(mirrored, cases, ["predictor", "condition", "region", "case"], metrics)
    cells = cells_of(pairs, ["predictor", "condition"], metrics, study.regions, all_regions=True)
    return effect_table(cells, pairs["missing"].to_numpy(), study.task)[0]
