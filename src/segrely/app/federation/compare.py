"""The `compare` command: paired tests and a ranking of models on one site's cases."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from segrely.app.federation.checks import require_one_study
from segrely.app.federation.local_results import LocalResults, origin_of_results, read_local
from segrely.app.federation.submissions import distinct_names
from segrely.app.pipeline.publish import write_frame
from segrely.core.errors import InputError
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.metrics.disclosure.results_document import comparison_document
from segrely.metrics.summaries.describe import records
from segrely.metrics.summaries.missing_predictions import counting_missing
from segrely.metrics.summaries.paired import comparison_table, local_ranking
from segrely.report.common import sizes
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.common.ties import ties_in_words
from segrely.report.site.disclosure import disclosed_comparison, render_comparison
from segrely.schemas.results.sections import (
    COMPARISON_FILE,
    LOCAL,
    RESULTS_VERSION,
    SIZES_FILE,
    results_text,
)
from segrely.schemas.study import MIN_CASES, UNSAFE_MIN_CASES

MOST_MODELS = 30
_REPORT = f"{LOCAL}/{REPORT_FILE}"
_TESTS, _RANKING = f"{LOCAL}/comparison.csv", f"{LOCAL}/ranking.csv"
_SIZES = f"{LOCAL}/{SIZES_FILE}"
_ENTRIES = (COMPARISON_FILE, _REPORT, _TESTS, _RANKING, _SIZES)


def compare_folders(
    folders: Sequence[Path], out: Path, *, names: Sequence[str], min_cases: int | None
) -> Path:
    """Compare the models of these results folders in `out`, and return the report's path."""
    if not 2 <= len(folders) <= MOST_MODELS:
        raise InputError("compare", f"it got {len(folders)} results.", f"Give 2 to {MOST_MODELS}.")
    names = list(names) or distinct_names(folders)
    if len(set(names)) != len(folders) or len(names) != len(folders):
        cause = f"{len(folders)} results have the names {', '.join(names)}."
        raise InputError("--name", cause, "Give each folder once, and one name for each or none.")
    results = [read_local(folder) for folder in folders]
    origin = origin_of_results(results, is_one_model=False)
    output = OutputFolder(out, ".written-comparison.json", origin, main_file=COMPARISON_FILE)
    study = require_one_study([each.sent for each in results])
    study = study.at_site(max(_min_cases(each, min_cases) for each in results))
    for other in results[1:]:
        _require_same_cases(results[0], other)
    output.check(_ENTRIES)
    models = {name: counting_missing(each.cases) for name, each in zip(names, results, strict=True)}
    tests, ranking = comparison_table(models, study), local_ranking(models, study.regions)
    digests = {name: each.digest for name, each in zip(names, results, strict=True)}
    patients, synthetic = results[0].cases["patient"].nunique(), results[0].sent.head.synthetic
    document = comparison_document(tests, models, digests, study, synthetic)
    text = results_text(document, "comparison")
    shown = disclosed_comparison(text, document)
    ties = {name: ties_in_words(each.cases) for name, each in zip(names, results, strict=True)}
    plan = sizes.plan_of_pairs(records(tests), [row["model"] for row in ranking])
    page = render_comparison(
        tests, ranking, plan, study, patients, shown, synthetic=synthetic, ties=ties
    )
    with locked(out):
        output.claim(_ENTRIES)
        write_frame(out / _TESTS, tests)
        write_frame(out / _RANKING, pd.DataFrame(ranking))
        write_frame(out / _SIZES, plan.rows)
        write_atomically(out / _REPORT, page)
        write_atomically(out / COMPARISON_FILE, text)
    return out / _REPORT


def _min_cases(results: LocalResults, given: int | None) -> int:
    own: int = results.sent.head.study["min_cases"]
    is_unchosen = own == UNSAFE_MIN_CASES and results.sent.format_version < RESULTS_VERSION
    return max(own, given or (MIN_CASES if is_unchosen else own))


def _require_same_cases(first: LocalResults, other: LocalResults) -> None:
    """The references' volumes tell cohorts apart whose cases merely have the same names."""
    facts = ["case", "patient", "population", "region", "reference_volume_mm3"]
    ours, theirs = (set(r.cases[facts].fillna(-1).itertuples(index=False)) for r in (first, other))
    if differing := sorted(ours ^ theirs):
        raise InputError(
            other.folder,
            f"its cases are not those of {first.folder}: {differing[0].case} is lacking in one, "
            "or has another reference, patient or population.",
            "Score all models against the same labels. For two cohorts, use `segrely gap`.",
        )
