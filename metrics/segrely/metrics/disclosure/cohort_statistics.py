"""The statistics of a cohort that the prep cube sends. Its image has no pandas."""

from bisect import bisect_right
from collections.abc import Sequence

from segrely.core import VERSION
from segrely.schemas.prepared import Preparation, Sample
from segrely.schemas.results.run_records import BAND_STARTS, Band, CohortStatistics


def prepared_statistics(
    preparation: Preparation, cases: Sequence[Sequence[Sample]], min_cases: int
) -> CohortStatistics:
    """What every user of a MedPerf server can read of a cohort: no more than a band of sizes."""
    study = preparation.study.at_site(max(preparation.site["min_cases"], min_cases))
    patients = {samples[0].info.patient for samples in cases}
    band = _band(len(cases)) if len(patients) >= study.min_cases else None
    synthetic = preparation.site["synthetic"]
    return CohortStatistics(VERSION, study.preparation_hash, len(study.conditions), synthetic, band)


def _band(count: int) -> Band:
    above = bisect_right(BAND_STARTS, count)
    return {"at_least": BAND_STARTS[above - 1], "below": (*BAND_STARTS, None)[above]}
