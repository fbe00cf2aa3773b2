import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

from segrely.core.task.brats import BRATS
from segrely.metrics.decisions import failures, warning
from tests.helpers import region_of, score_rows


def cohort(count, seed, effect):
    """Dice always follows WT volume, and follows ET volume only by `effect`."""
    random = np.random.RandomState(seed)
    whole, own, noise = random.normal(size=(3, count))
    shapes = random.randint(1, 6, count), random.uniform(0.3, 1, count)

    def plant(row, number):
        size = whole[number] + (own[number] - 2 if row["region"] == "ET" else 0)
        row["reference_volume_mm3"] = 10 ** (4 + size / 3)
        row["reference_components"], row["reference_largest_share"] = (
            each[number] for each in shapes
        )
        row["dice"] = 0.7 + 0.03 * (whole[number] + effect * own[number] + noise[number])
        row["fold"] = str(number % 2)

    return pd.DataFrame(score_rows(count, ["clean"], plant, predictors=["single"]))


def test_a_planted_association_is_found_with_the_values_of_scipy_and_statsmodels():
    cases = cohort(150, 1, effect=1)
    correlations, contrasts = failures.failure_tables(cases, BRATS)
    found = correlations.set_index("feature")
    assert list(found.index[found["p_adjusted"] < 0.05]) == ["et_volume"]
    assert 0.3 < found.loc["et_volume", "rho_low"] < found.loc["et_volume", "rho"]
    patients = failures.patient_features(cases, "single", BRATS)
    ranks = patients.drop(columns="fold").rank()
    for feature in found.index:
        controls = ["wt_volume", "et_volume"][: 1 + (feature != "et_volume")]
        design = sm.add_constant(ranks[list(controls)])
        left = [sm.OLS(ranks[name], design).fit().resid for name in ("dice", feature)]
        p = sm.OLS(ranks["dice"], design.assign(x=ranks[feature])).fit().pvalues["x"]
        assert found.loc[feature, ["rho", "p"]].tolist() == pytest.approx(
            [stats.pearsonr(*left)[0], p]
        )
    np.testing.assert_allclose(found["p_adjusted"], multipletests(found["p"], method="fdr_bh")[1])
    worst = patients["dice"] <= np.percentile(patients["dice"], 10)
    signs = np.sign(
        np.subtract.outer(*(patients.loc[side, "et_volume"].to_numpy() for side in (worst, ~worst)))
    )
    row = contrasts.query("percentile == 10 and feature == 'et_volume'").iloc[0]
    assert (row["failures"], row["effect"]) == (15, pytest.approx(signs.mean()))
    assert row["effect"] < -0.5


def test_none_is_found_where_there_is_none(monkeypatch):
    monkeypatch.setattr(failures, "DRAWS", 200)
    random, found, covered = np.random.RandomState(0), [], []
    for _ in range(200):
        whole, own, noise = random.normal(size=(3, 60))
        patients = pd.DataFrame(
            {"dice": whole + noise, "wt_volume": whole, "et_volume": whole + own, "fold": ""}
        )
        row = failures._correlation(patients, "et_volume")
        found.append(row["p"] < 0.05)
        covered.append(row["rho_low"] < 0 < row["rho_high"])
    assert np.mean(found) < 0.09
    assert np.mean(covered) > 0.89


def test_too_few_patients_give_no_number():
    correlations, contrasts = failures.failure_tables(cohort(19, 0, effect=5), BRATS)
    assert correlations["rho"].isna().all()
    assert contrasts["effect"].isna().all()


def test_components_of_the_reference_by_hand():
    labels = np.zeros((20, 9, 9), np.uint8)
    labels[:3, :3, :3] = labels[5:7, :5, 0] = labels[10:13, 0, 0] = 3
    assert failures.reference_shape(region_of(labels == 3)) == {
        "reference_components": 2,
        "reference_largest_share": 27 / 40,
    }


def test_case_level_auroc_and_aurc_equal_plain_computations():
    def plant(row, number):
        row["uncertainty_near_prediction"] = round(row["uncertainty_near_prediction"] * 8) / 8
        row["member_dice"] = row["dice"]

    cases = pd.DataFrame(score_rows(30, change=plant, predictors=["ensemble"]))
    table = warning.warning_table(cases, 0.6).set_index(["condition", "task", "signal"])
    columns = ["dice", "uncertainty_near_prediction", "disagreement_near_prediction"]
    dice, doubt, spread = cases.groupby(["condition", "case"])[columns].mean().T.to_numpy()
    is_blurred = np.arange(60) < 30
    assert table.loc[("all", "failed", "member_dice"), "auroc"] == 1
    assert table.loc[("all", "failed", "uncertainty"), "auroc"] == pytest.approx(
        roc_auc_score(dice < 0.6, doubt), abs=1e-12
    )
    assert table.loc[("blur-1.0", "corrupted", "disagreement"), "auroc"] == pytest.approx(
        roc_auc_score(is_blurred, spread)
    )
    risks = (1 - dice[~is_blurred])[np.argsort(spread[~is_blurred])]
    row = table.loc[("clean", "failed", "disagreement")]
    assert [row["aurc"], row["aurc_random"]] == pytest.approx(
        [np.mean(np.cumsum(risks) / np.arange(1, 31)), risks.mean()]
    )


def test_a_prediction_without_tumour_is_the_most_suspect():
    values = warning.case_signal("uncertainty", np.array([[0.1, 0.3, np.nan], [np.nan] * 3]))
    assert values.tolist() == [0.2, np.inf]


@pytest.mark.parametrize(("count", "bound"), [(9, 0.1), (19, 0.05), (50, 0.2), (24, 0.1)])
def test_the_threshold_keeps_its_bound_on_false_alarms_and_wastes_little(count, bound):
    values = np.random.RandomState(count).lognormal(size=(20_000, count + 1)).tolist()
    rate = np.mean([warning.rule_of_values(old, bound).flags(new) for *old, new in values])
    assert bound - 1 / (count + 1) < rate < bound + 0.007
    for *old, new in values[:200]:
        rule = warning.rule_of_values(old, bound)
        assert rule.flags(new) == (rule.p_of(new) <= bound)


def test_too_few_for_the_bound_are_refused():
    with pytest.raises(ValueError, match="too few"):
        warning.rule_of_values(range(8), 0.1)
