"""The statistics of a prepared cohort, which every user of a MedPerf server can read."""

from bisect import bisect_right
from collections.abc import Sequence

from segrely.core.version import VERSION
from segrely.schemas.prepared import Preparation, Sample
from segrely.schemas.reports import BAND_STARTS, Band, CohortStatistics
from segrely.schemas.study import Study


def prepared_statistics(
    preparation: Preparation, cases: Sequence[Sequence[Sample]], min_cases: int
) -> CohortStatistics:
    study = preparation.study.at_site(max(preparation.site["min_cases"], min_cases))
    patients = {samples[0].info.patient for samples in cases}
    return cohort_statistics(study, preparation.site["synthetic"], len(cases), len(patients))


def cohort_statistics(study: Study, synthetic: bool, cases: int, patients: int) -> CohortStatistics:
    """They tell no more than a band for the size."""
    band = _band(cases) if patients >= study.min_cases else None
    return CohortStatistics(VERSION, study.preparation_hash, len(study.conditions), synthetic, band)


def _band(count: int) -> Band:
    above = bisect_right(BAND_STARTS, count)
    return {"at_least": BAND_STARTS[above - 1], "below": (*BAND_STARTS, None)[above]}
