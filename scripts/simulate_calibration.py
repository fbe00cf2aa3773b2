"""Try the guarantees on random splits of labelled results, at one site and across sites.

Sites send the curves of a submission, as text. `Alike` sites all have clean scans. `Unlike` sites
each have one of the study's conditions, drawn at random. With `--prevalence`, only that share of
the patients keep their regions, and in the others both masks are empty.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from segrely.app.deployment.calibrate import LabelledCohort
from segrely.metrics.disclosure.submission import curves_to_send
from segrely.metrics.recalibration.fitting import fit_region, pool_region
from segrely.metrics.recalibration.losses import PatientLosses
from segrely.metrics.recalibration.stress import for_all, trial
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results.calibration import BOUNDS, MIXTURE, NEW_SITE
from segrely.schemas.results.submission import curves_of


def only_in(losses: PatientLosses, has_it: np.ndarray) -> PatientLosses:
    """A patient in whom both masks are empty counts in no bound."""
    return PatientLosses(*(np.where(has_it, each.T, np.nan).T for each in vars(losses).values()))


def trials(cohort: LabelledCohort, options: argparse.Namespace) -> Iterator[dict]:
    random, unit, alpha = np.random.default_rng(0), cohort.unit, options.alpha
    whole = {condition: cohort.losses(condition) for condition in cohort.conditions}

    def tried(design, region, fitted, new):
        found = trial(new, for_all(fitted, unit, len(new.volume)), unit)
        return {"design": design, "region": region} | found

    for _ in range(options.splits):
        order, under = random.permutation(cohort.patient_count), whole
        if options.prevalence < 1:
            has_it = random.uniform(size=len(order)) < options.prevalence
            under = {c: {r: only_in(e, has_it) for r, e in own.items()} for c, own in whole.items()}
        for count in options.patients:
            for region, losses in under[CLEAN.name].items():
                fitted = fit_region(losses.of(order[:count]), unit, alpha)
                yield tried(f"{count} patients", region, fitted, losses.of(order[count:]))
        for count in options.sites:
            drawn = {"alike": [CLEAN.name] * (count + 1)}
            if len(under) > 1:
                drawn["unlike"] = random.choice(cohort.conditions, count + 1)
            for kind, conditions in drawn.items():
                *sites, new = (
                    {region: losses.of(patients) for region, losses in under[condition].items()}
                    for patients, condition in zip(
                        np.array_split(order, count + 1), conditions, strict=True
                    )
                )
                least = options.min_cases
                sent = [curves_of(curves_to_send(site, unit, least), new) for site in sites]
                for guarantee in (NEW_SITE, MIXTURE):
                    for region, losses in new.items():
                        fitted = pool_region([s[region] for s in sent], unit, alpha, guarantee)
                        yield tried(f"{count} {kind} sites, {guarantee}", region, fitted, losses)


def summary(rows: pd.DataFrame) -> pd.Series:
    """Mean coverage in %, its standard error over the splits, and the median width."""
    cells = {}
    for name in BOUNDS:
        coverage, unbounded = 100 * rows[f"{name}_coverage"], rows[f"{name}_unbounded"].mean()
        cells[name] = f"{coverage.mean():.1f} ± {coverage.sem():.1f}"
        cells[name] += f" ({rows[f'{name}_width'].median():.3g})"
        cells[name] += f", none in {unbounded:.0%}" if unbounded else ""
    for name in ("ece", "patient_ece"):
        means = (rows[f"{name}_{when}"].mean() for when in ("before", "after"))
        cells[name] = " → ".join(f"{mean:.3f}" for mean in means)
    return pd.Series(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--alpha", type=float, default=0.1)
    parser.add_argument("--patients", type=int, nargs="*", default=[20, 80])
    parser.add_argument("--sites", type=int, nargs="*", default=[9, 19])
    parser.add_argument("--min-cases", type=int, default=5)
    parser.add_argument("--prevalence", type=float, default=1.0)
    options = parser.parse_args()
    table = pd.DataFrame(trials(LabelledCohort(options.results), options))
    print(table.groupby(["design", "region"], sort=False).apply(summary).to_string())


if __name__ == "__main__":
    main()
