#!/usr/bin/env python
"""How often each verdict of `audit` is given, on cohorts like the calibration's and on others.

Give the results of a study with corruptions and many patients. Each draw calibrates on some of
them, and audits others. Alarms for those are false. `--shifted` takes the same study of altered
scans, whose alarms are true. The signal test is also tried on the scans under each corruption.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from segrely.app.deployment.calibrate import read_stability
from segrely.app.federation.local_results import read_local
from segrely.metrics.decisions.warning import sample_signals, signal_summaries
from segrely.metrics.summaries.audit import judged, site_test, stabilities, stability_summary
from segrely.schemas.cohort.site_files import CaseInfo
from segrely.schemas.results.run_records import AuditedCase

SIZES = ((9, 9), (20, 20), (80, 20), (20, 80), (80, 80))
FALSE_ALARMS, SITE_FALSE_ALARMS, GOOD_DICE = 0.1, 0.05, 0.7


class Cohort:
    def __init__(self, folders: Sequence[Path]) -> None:
        results = [read_local(folder) for folder in folders]
        samples = pd.concat(sample_signals(each.cases) for each in results)
        self.clean = samples[samples["condition"] == "clean"]
        self.dice = samples.groupby("condition")["dice"].mean()
        self.signal = next(iter(signal_summaries(self.clean, GOOD_DICE, FALSE_ALARMS)))
        self.signals = samples.set_index(["case", "condition"])[self.signal].to_dict()
        self.corruptions = [name for name in self.dice.index if name != "clean"]
        self.by_patient: dict[str, list[AuditedCase]] = defaultdict(list)
        for each in results:
            for name, (patient, own) in read_stability(each).items():
                overlaps = {condition: {"mean": (dice, 1.0)} for condition, dice in own.items()}
                info, signal = CaseInfo(name, patient, "", "", ""), self.signals[name, "clean"]
                self.by_patient[patient].append(AuditedCase(info, overlaps, signal=signal))

    def cases(self, patients: Sequence[str]) -> list[AuditedCase]:
        return [case for patient in patients for case in self.by_patient[patient]]


def one_draw(
    healthy: Cohort, labelled: Sequence[str], cohort: Cohort, audited: Sequence[str]
) -> Iterator[tuple[str, str, float]]:
    """Each verdict, for the cohort as it is and under each corruption of a healthy one."""
    samples = healthy.clean[healthy.clean["patient"].isin(labelled)]
    signal = healthy.signal, signal_summaries(samples, GOOD_DICE, FALSE_ALARMS)[healthy.signal]
    own = [(case.info.patient, stabilities(case)) for case in healthy.cases(labelled)]
    audit = judged(
        cohort.cases(audited),
        [],
        signal=signal,
        baseline=stability_summary(own, healthy.corruptions, [FALSE_ALARMS]),
        false_alarms=FALSE_ALARMS,
        site_false_alarms=SITE_FALSE_ALARMS,
    )
    alarms = {
        "stability": bool(audit.stability_test and audit.stability_test.differs),
        "signal": bool(audit.signal_test and audit.signal_test.differs),
        "flags": audit.has_many_flags,
    }
    shares = {
        "unstable cases": (audit.unstable or 0) / len(audit.cases),
        "flagged cases": (audit.flagged or 0) / len(audit.cases),
    }
    for verdict, value in (shares | alarms | {"any alarm": any(alarms.values())}).items():
        yield "clean", verdict, value
    for name in healthy.corruptions if cohort is healthy else ():
        cases = [replace(case, signal=cohort.signals[case.info.case, name]) for case in audit.cases]
        test = site_test(cases, *signal, audit.false_alarms_per_test)
        yield name, "signal", bool(test and test.differs)


def simulated(healthy: Cohort, cohort: Cohort, sizes: tuple[int, int], draws: int) -> pd.DataFrame:
    random, found = np.random.RandomState(0), defaultdict(list)
    for _ in range(draws):
        audited = random.permutation(sorted(cohort.by_patient))[: sizes[1]].tolist()
        others = sorted(healthy.by_patient.keys() - set(audited))
        labelled = random.permutation(others)[: sizes[0]].tolist()
        for condition, verdict, value in one_draw(healthy, labelled, cohort, audited):
            found[condition, verdict].append(value)
    shares = pd.Series({cell: 100 * fmean(values) for cell, values in found.items()})
    return shares.unstack(sort=False).round(1).assign(Dice=cohort.dice.round(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--shifted", nargs="+", type=Path, default=[])
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    healthy = Cohort(options.results)
    cohorts = {"like the calibration's": healthy} | {str(f): Cohort([f]) for f in options.shifted}
    print(f"{len(healthy.by_patient)} patients. Shares are in %.")
    for sizes in (sizes for sizes in SIZES if sum(sizes) <= len(healthy.by_patient)):
        for name, cohort in cohorts.items():
            if sizes[1] <= len(cohort.by_patient):
                print(f"\n{sizes[0]} calibrate, and {sizes[1]} are audited: {name}")
                print(simulated(healthy, cohort, sizes, options.draws).to_string(na_rep=""))


if __name__ == "__main__":
    main()
