"""The page for the privacy officer: all that would be sent, and what it can and cannot reveal."""

from collections.abc import Mapping

from segrely.metrics.release.statistics import cohort_statistics
from segrely.report.rendering import rendered
from segrely.report.tables import Table
from segrely.report.view import View
from segrely.schemas.documents import yaml_text
from segrely.schemas.results import RESULTS_FILE
from segrely.schemas.sections import RESULT_SECTIONS, WITHHELD
from segrely.schemas.submission import SUBMISSION_FILE

PRIVACY_FILE = "privacy.html"
_CONTENTS = {
    "scores": "Each score's count, mean, SD and interval, and histograms of ten fixed bins",
    "scores_reference_present": "The main scores, for the cases whose reference has the region",
    "scores_without_tail": "HD95, for the cases where it is at most 50 mm",
    "scores_all_regions": "The main scores over all regions",
    "scores_by_population": "The main scores by population, such as glioma or metastases",
    "scores_by_group": "The main scores of the groups that the study lists",
    "pooled_ece": "Voxel totals in bins of confidence",
    "paired": "Ensemble minus single model: moments, wins and losses, and their sign test",
    "mirroring": "Mirroring on minus off",
    "baseline": "Dice and two signals on the clean scans that have a mask",
    "change": "Corrupted minus clean, and how many patients lost over 0.1 of Dice",
    "rise": "The rise of each signal, with the two means behind it",
    "robustness": "The mean loss of Dice under each kind of corruption",
    "strength": "How much each corruption really changed the scans",
    "deferral": "The share of errors that review of voxels and patches would capture",
    "deferral_headline": "The same for components and whole cases, at one budget",
    "strata": "The same by where the errors lie",
    "error_shares": "Where the errors lie",
    "chow": "What a rule based on costs would send for review",
    "sensitivity": "Mean captures under other choices of the protocol",
    "failure_correlations": "Rank correlations of Dice with the reference's size and shape",
    "failure_contrasts": "How those features rank in failures against the rest",
    "warning": "How well a signal ranks failed or corrupted cases",
    "warning_risk": "The mean loss of Dice as cases are accepted in that order",
}


def privacy_page(view: View, outgoing: Mapping[str, str]) -> bytes:
    """`outgoing` holds each file's text, by its name."""
    provenance, cohort = view.provenance, view.tables
    statistics = cohort_statistics(
        provenance.study, provenance.synthetic, cohort.case_count, cohort.patient_count
    )
    rows = []
    for name in RESULT_SECTIONS:
        text = _section_text(outgoing[RESULTS_FILE], name)
        withheld = text.count(f"reason: {WITHHELD}")
        if cells := text.count(" n: ") + text.count("{n: "):
            rows.append([[name], [_CONTENTS[name]], [str(cells - withheld)], [str(withheld)]])
    return rendered(
        PRIVACY_FILE,
        study=provenance.study,
        submission=outgoing[SUBMISSION_FILE],
        results=outgoing[RESULTS_FILE],
        statistics=yaml_text(statistics),
        sections=Table("The parts of results.yaml", ["", "Holds", "Cells sent", "Withheld"], rows),
    )


def _section_text(outgoing: str, name: str) -> str:
    """Counted in the very text that is sent. A section's lines are indented under its name."""
    lines = outgoing.partition(f"\n{name}:\n")[2].splitlines()
    end = next((n for n, line in enumerate(lines) if not line.startswith(" ")), len(lines))
    return "\n".join(lines[:end])
