import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from segrely.core.image.boxes import Crop
from segrely.metrics.case.worst_cases import (
    CaseSnapshot,
    largest_falls,
    lowest_on_clean,
    select_worst_cases,
    worst_slice,
)
from segrely.metrics.pooling.judging import judge_site
from segrely.report.site.calibration import stress_plot
from segrely.report.site.page import REPORT_FILES, render_report
from segrely.schemas.conditions import CLEAN, Condition
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.results.calibration import BOUNDS
from segrely.schemas.results.sections import Provenance
from segrely.schemas.study import Study
from tests.helpers import (
    drawing_figures,
    score_rows,
    submission_of_rows,
    summarised,
    volume,
)

SENT = ""
PROVENANCE = Provenance(Study((CLEAN, Condition("blur", 1.0))), None, synthetic=False)


def snapshot(case, condition, dice, clean_dice, picture=None):
    scores = [dict.fromkeys(("WT", "TC", "ET"), value) for value in (dice, clean_dice)]
    return CaseSnapshot(case, condition, "ensemble", *scores, picture)


def test_keeping_few_exhibits_on_the_way_loses_none_of_the_worst():
    random = np.random.RandomState(0)
    everything, kept = [], []
    for number, clean in enumerate(random.uniform(size=30)):
        scores = {"clean": clean, "blur-1.0": random.uniform(), "bias-0.8": random.uniform()}
        new = [snapshot(str(number), name, dice, clean) for name, dice in scores.items()]
        everything, kept = everything + new, select_worst_cases(kept + new)
    assert len(kept) == 6
    assert lowest_on_clean(kept) == lowest_on_clean(everything)
    assert largest_falls(kept)[0] is min(everything, key=lambda e: e.mean_dice - e.clean_mean_dice)
    assert largest_falls(kept) == largest_falls(everything)


def stress_of(regions):
    """Under blur, the second region's volume is covered in 40%, and the first has no bound."""
    sound = {
        f"{name}_{key}": v
        for name in BOUNDS
        for key, v in (("coverage", 0.9), ("unbounded", 0), ("width", 1))
    }
    table = pd.DataFrame(
        {"condition": condition, "region": region, "ece_before": 0.1, "ece_after": 0.05, **sound}
        for condition in ("clean", "blur-1.0")
        for region in regions
    ).astype(dict.fromkeys(sound, float))
    table.loc[len(regions), ["volume_coverage", "volume_unbounded"]] = 1
    table.loc[len(regions) + 1, "volume_coverage"] = 0.4
    return table


@pytest.mark.parametrize(
    ("count", "expected"),
    [(2, {"0": np.nan, "1": 40}), (7, {"mean of the regions": 490 / 6, "worst region": 40})],
)
def test_the_stress_figure_never_draws_a_lacking_bound_as_coverage(count, expected):
    volumes = stress_plot(stress_of([*map(str, range(count))]), 0.1).figure.axes[2]
    drawn = {line.get_label().strip(): np.array(line.get_ydata())[-1] for line in volumes.lines}
    assert {name: drawn[name] for name in expected} == pytest.approx(expected, nan_ok=True)


def test_the_page_is_offline_escapes_names_and_traces_its_figures():
    reference = np.zeros((9, 9, 9), np.uint8)
    reference[2:7, 2:7, 3:6] = 2
    predicted = reference.copy()
    predicted[3:5, 3:5, 7] = 3
    picture = worst_slice(Crop(reference), volume(reference).grid, Prediction(Crop(predicted)), {})
    assert picture.index == 7

    def plant(row, number):
        row["disagreement"] *= 1.3 if row["condition"] != "clean" else 1

    rows = score_rows(change=plant)
    tables, judgement = summarised(rows), judge_site(submission_of_rows(rows), PROVENANCE.study)
    snapshots = [snapshot("<script>x", "clean", 0.5, 0.5, picture)]
    with drawing_figures():
        files = render_report(tables, PROVENANCE, judgement, snapshots, SENT, stress_of(["a", "b"]))

    # Twelve patients are too few for correlations, and these rows have no voxels to review.
    assert set(files) == {
        name for name in REPORT_FILES if not re.search("/[67]-|sites|subgroups|raters|limits", name)
    }
    assert files["figures/4-signal-rise.png"].startswith(b"\x89PNG")
    page = files["report.html"].decode()
    assert "under a corruption is 40.0%: that of the volume of b" in page
    assert "&lt;script&gt;x" in page
    assert page.count("<script") == 1
    assert "are synthetic" not in page
    assert set(re.findall(r'(?:src|href)="(#|data:|[^"]*)', page)) == {
        "#",
        "data:",
        "privacy.html",
        "viewer.html",
    }
    for name in ("nnU-Net", "MedPerf", "BraTS", "2609.15524", "2610.21616", "1912.11312", "proxy"):
        assert name in page
    traced = json.loads(files["figures/4-signal-rise.json"])
    assert traced["provenance"]["preparation_hash"] == PROVENANCE.study.preparation_hash
    assert traced["data"][-1]["value"] == pytest.approx(30, abs=1)

    synthetic = replace(PROVENANCE, synthetic=True)
    files = render_report(tables, synthetic, judgement, [], SENT)
    assert b"The data are synthetic" in files["report.html"]
