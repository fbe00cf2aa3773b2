"""The page on which a person checks every converted case."""

from collections.abc import Mapping, Sequence

from segrely.core.cases.case_files import role_names
from segrely.core.task.brats import BRATS
from segrely.report.rendering import rendered
from segrely.report.viewer.review_picture import COLOURS
from segrely.schemas.conversion import PICTURE_FILE, Conversion, StoppedCase

REVIEW_FILE = "review.html"


def render_review(
    cases: Mapping[str, Conversion], stopped: Sequence[StoppedCase], atlas_credit: str
) -> bytes:
    """It links each case's picture, so that a browser opens it for thousands of cases."""

    def suspicion(case: str) -> tuple[int, float, str]:
        return -len(cases[case].doubts), cases[case].atlas_dice, case

    return rendered(
        "review.html",
        cases={case: cases[case] for case in sorted(cases, key=suspicion)},
        stopped=stopped,
        atlas_credit=atlas_credit,
        picture=PICTURE_FILE,
        colours=COLOURS,
        role_names=role_names(BRATS),
    )
