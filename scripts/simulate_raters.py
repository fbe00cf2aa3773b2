#!/usr/bin/env python
"""How often the interval of the raters' gap holds, and how often its answers err.

It draws patients' gaps, and hands their moments to the rule that the reports use. With results
folders, it also resamples their patients, centred on the gap that is to be true.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from segrely.metrics.statistics.closeness import closeness
from segrely.metrics.statistics.verdicts import NONE_SEEN, SLIGHTLY, YES
from segrely.metrics.summaries.raters import patient_moments, with_intervals
from segrely.schemas.predictors import primary
from segrely.schemas.results.raters import DELTA

PATIENTS, SD = (10, 30, 100), 0.04


def normal(random, shape):
    """Gaps of mean 0, as (…, patient, scan)."""
    return random.normal(0, SD, (*shape, 1))


def two_scans(random, shape):
    """Both eyes of a patient, correlated at 0.8."""
    return np.sqrt(0.8) * normal(random, shape) + random.normal(0, SD * np.sqrt(0.2), (*shape, 2))


def collapsing(random, shape):
    """In one patient of twenty, the model alone loses 0.5 of Dice."""
    return normal(random, shape) + 0.5 * ((random.random_sample((*shape, 1)) < 0.05) - 0.05)


def resampled(gaps, random, shape):
    return random.choice(gaps - gaps.mean(), (*shape, 1))


def moments_of(gaps):
    """From (…, patient, scan). With equally many scans, the patients' means give the error."""
    means = gaps.mean(axis=-1)
    patients = np.full(means.shape[:-1], float(means.shape[-1]))
    spread = {"mean": means.mean(axis=-1), "se": stats.sem(means, axis=-1)}
    return {"n": patients * gaps.shape[-1], "patients": patients, **spread}


def coverage(draw, patients, runs):
    """The percent of Student's, Wald's and the bounded intervals that hold the true gap of 0."""
    gaps = draw(np.random.RandomState(0), (runs, patients))
    numbers = np.arange(patients).repeat(gaps.shape[-1])
    rows = pd.DataFrame(patient_moments(own.ravel(), numbers) for own in gaps)
    rows = with_intervals(rows.assign(metric=DELTA))
    return [
        100 * np.mean(rows[f"{k}low"] * rows[f"{k}high"] <= 0) for k in ("", "wald_", "bounded_")
    ]


def answers(draw, patients, runs, *, gap=0.0, sites=1, regions=1):
    """The percent of runs with each claim, at a site or by a federation."""
    gaps = gap + draw(np.random.RandomState(0), (runs, sites, regions, patients))
    if regions > 1:
        gaps = np.concatenate([gaps.mean(axis=2, keepdims=True), gaps], axis=2)
    if sites == 1:
        # Each run stands as a site, whose own answers do not depend on the others.
        parts = np.array_split(gaps[:, 0], max(runs // 50, 1))
        found = [closeness(moments_of(own), np.zeros(len(own), bool))[0] for own in parts]
    else:
        found = [closeness(moments_of(own), np.zeros(sites, bool))[1] for own in gaps]
    further = np.vstack([each.further for each in found])
    return {
        "further": 100 * np.isin(further, (YES, SLIGHTLY)).any(axis=1).mean(),
        "as close": 100 * np.vstack([each.as_close for each in found])[:, 0].mean(),
        "no gap": 100 * (further[:, 0] == NONE_SEEN).mean(),
    }


def gaps_in(folder):
    """Each patient's mean gap, in a folder of results."""
    cases = pd.read_csv(folder / "local" / "cases.csv").query("condition == 'clean'")
    own = cases[cases["predictor"] == primary(cases["predictor"])]
    return own.groupby("patient")[DELTA].mean().dropna().to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path)
    parser.add_argument("--runs", type=int, default=2000)
    options = parser.parse_args()
    settings = {"normal": (normal, {}), "two scans": (two_scans, {})}
    settings |= {"three regions": (normal, {"regions": 3}), "ten sites": (normal, {"sites": 10})}
    settings |= {"5% collapse": (collapsing, {})}
    settings |= {path.name: (partial(resampled, gaps_in(path)), {}) for path in options.results}
    print(f"Percent of {options.runs} runs, at {' / '.join(map(str, PATIENTS))} patients a site")
    for name, (draw, more) in settings.items():
        rates = []
        for patients in PATIENTS:
            at = partial(answers, draw, patients, options.runs, **more)
            held = [np.nan] * 3 if more else coverage(draw, patients, options.runs)
            null = at()
            rates.append([*held, null["as close"], null["further"]])
            if "sites" not in more:
                rates[-1] += [at(gap=0.01)["no gap"], at(gap=-0.03)["as close"]]
        heads = "Student holds", "Wald holds", "bounded holds", "false as close", "false further"
        heads += "false none seen", "as close at -0.03"
        print(name)
        for head, own in zip(heads, zip(*rates, strict=True), strict=False):
            if not np.isnan(own).all():
                print(f"  {head}: {' / '.join(f'{rate:.1f}' for rate in own)}")


if __name__ == "__main__":
    main()
