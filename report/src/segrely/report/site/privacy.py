"""The page for the privacy officer: all that would be sent, and what it can and cannot reveal."""

from segrely.metrics.release.statistics import cohort_statistics
from segrely.report.rendering import rendered
from segrely.report.view import View
from segrely.schemas.documents import yaml_text

PRIVACY_FILE = "privacy.html"


def privacy_page(view: View, submission: str) -> bytes:
    """`submission` is the very text that is sent."""
    provenance, cohort = view.provenance, view.tables
    statistics = cohort_statistics(
        provenance.study, provenance.synthetic, cohort.case_count, cohort.patient_count
    )
    return rendered(
        PRIVACY_FILE,
        study=provenance.study,
        submission=submission,
        statistics=yaml_text(statistics),
    )
