"""How long `prepare` will take and how much it will write, scaled from a trial on one case."""

import time
from dataclasses import dataclass
from datetime import timedelta

from segrely.core.image.nifti import packed
from segrely.core.runtime.resources import usable_cpus
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import Findings
from segrely.schemas.study import Study

# Measured on real cases: the masks and maps of `single` and `ensemble`, per prepared byte, with
# as many regions as channels.
_PREDICTED_PER_PREPARED = 0.8


@dataclass(frozen=True)
class Estimate:
    samples: int
    seconds: float
    prepared_bytes: float
    regions_per_channel: float

    def __str__(self) -> str:
        predicted = self.prepared_bytes * _PREDICTED_PER_PREPARED * self.regions_per_channel
        return (
            f"Estimated time and disk for {self.samples} samples: `prepare` takes about "
            f"{timedelta(seconds=max(round(self.seconds), 1))} here and writes "
            f"{_size(self.prepared_bytes)}. `predict` writes about {_size(predicted)} for an "
            "ensemble, and shows its time once it runs. `study` writes no volumes."
        )


def estimate_preparation(findings: Findings, study: Study, workers: int) -> Estimate:
    """The trial runs in memory, on the median case under its last condition."""
    inspections = [findings.inspections[case.info.case] for case in findings.good]
    by_size = sorted(zip(inspections, findings.good, strict=True), key=lambda p: p[0].brain_voxels)
    typical, raw_case = by_size[len(by_size) // 2]
    case, started = raw_case.load(), time.monotonic()
    scans, _ = Corrupter.for_study(case.scans, case.crop, study).on_grid(study.conditions[-1])
    corrupted_bytes = sum(len(packed(scan)) for scan in scans)
    sample_seconds = time.monotonic() - started
    clean_bytes = sum(len(packed(scan)) for scan in case.scans)
    cases = sum(each.brain_voxels for each in inspections) / typical.brain_voxels
    # Each case is read twice: to check it, and to corrupt it.
    seconds = cases * (len(study.conditions) * sample_seconds + 2 * typical.seconds)
    return Estimate(
        samples=len(inspections) * len(study.conditions),
        seconds=seconds / min(workers, usable_cpus(), len(inspections)),
        prepared_bytes=cases * (clean_bytes + (len(study.conditions) - 1) * corrupted_bytes),
        regions_per_channel=len(study.regions) / len(study.task.roles),
    )


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"
