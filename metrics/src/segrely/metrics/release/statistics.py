"""The statistics of a prepared cohort, which every user of a MedPerf server can read."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from segrely.core.version import VERSION
from segrely.schemas.documents import FORMAT_VERSION
from segrely.schemas.prepared import Preparation, Sample
from segrely.schemas.study import Study

_BAND_STARTS = (1, 5, 10, 20, 50, 100, 200, 500, 1000)


def statistics_document(
    preparation: Preparation, cases: Sequence[Sequence[Sample]], min_cases: int
) -> dict[str, Any]:
    """It tells no more than a band for the size."""
    study = preparation.study.at_site(max(preparation.site_min_cases, min_cases))
    patients = {samples[0].info.patient for samples in cases}
    return cohort_statistics(study, preparation.synthetic, len(cases), len(patients))


def cohort_statistics(study: Study, synthetic: bool, cases: int, patients: int) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "segrely_version": VERSION,
        "preparation_hash": study.preparation_hash,
        "conditions": len(study.conditions),
        "synthetic": synthetic,
        "cases": _band(cases) if patients >= study.min_cases else None,
    }


def _band(count: int) -> dict[str, int | None]:
    above = bisect_right(_BAND_STARTS, count)
    return {"at_least": _BAND_STARTS[above - 1], "below": (*_BAND_STARTS, None)[above]}
