"""The page for the privacy officer: the file to send, and what it can and cannot reveal."""

from segrely.report.outgoing import outgoing_submission
from segrely.report.rendering import rendered
from segrely.report.view import View
from segrely.schemas.study import MIN_CASES

PRIVACY_FILE = "privacy.html"


def privacy_page(view: View, submission: str) -> bytes:
    """`submission` is the very text that is sent."""
    study, cohort = view.provenance.study, view.tables
    return rendered(
        PRIVACY_FILE,
        study=study,
        file=outgoing_submission(submission),
        is_all_withheld=cohort.patient_count < study.min_cases,
        lacks_masks=cohort.missing_predictions > 0,
        usual_min_cases=MIN_CASES,
    )
