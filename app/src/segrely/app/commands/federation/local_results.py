"""A results folder at its own site, with the scores of each case."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from segrely.app.commands.federation.submissions import Submission, read_results, submission_of
from segrely.core.errors import InputError
from segrely.schemas.documents import read_record
from segrely.schemas.predictors import headline
from segrely.schemas.results import (
    CASE_COLUMNS,
    CASE_KEYS,
    CASE_NUMBERS,
    CASES_FILE,
    LOCAL,
    PROVENANCE_FILE,
    RESULTS_FILE,
    ProvenanceFile,
    digest_of,
    results_file_in,
)
from segrely.schemas.tables import read_table


@dataclass(frozen=True, eq=False)
class LocalResults:
    folder: Path
    # Where its tables lie.
    local: Path
    sent: Submission
    digest: str
    # With the weights' hashes. None for predictions without a manifest.
    inference: dict[str, Any] | None
    # The rows of the predictor whose mask the model submits.
    cases: pd.DataFrame

    @property
    def predictor(self) -> str:
        return str(self.cases["predictor"].iloc[0])

    def require_whole_references(self) -> None:
        """Refuse to be the measure for new cases, which no ignore label crops."""
        if partial := self.sent.about["cohort"].get("partly_annotated_cases"):
            raise InputError(
                self.folder,
                f"it has partly annotated cases ({partial}), whose signals and volumes are not "
                "those of whole masks.",
                "Score the wholly annotated cases into a folder of their own, and give that.",
            )


def read_local(folder: Path) -> LocalResults:
    """`folder` is what `study` or `evaluate` wrote, or MedPerf's local outputs."""
    local = folder / LOCAL if (folder / LOCAL).is_dir() else folder
    results = results_file_in(folder)
    if not (local / CASES_FILE).is_file() or not results.is_file():
        raise InputError(
            folder,
            f"it is not a folder with {LOCAL}/{RESULTS_FILE} and {LOCAL}/{CASES_FILE}.",
            "Give the --out of `segrely study` or `evaluate`, or MedPerf's local outputs.",
        )
    document = read_results(results)
    sent = submission_of(document, str(results), "", "")
    cases = pd.DataFrame(read_table(local / CASES_FILE, CASE_COLUMNS), columns=list(CASE_COLUMNS))
    try:
        for name in CASE_NUMBERS:
            cases[name] = np.array([cell or "nan" for cell in cases[name]], float)
        cases = cases[cases["predictor"] == headline(cases["predictor"])]
        sizes = [cases[key].nunique() for key in CASE_KEYS]
        expected = (
            sent.about["cohort"]["cases"] or sizes[0],
            len(sent.about["study"]["conditions"]),
            1,
            len(sent.study.regions),
        )
        if tuple(sizes) != expected or not len(cases) == len(
            cases.drop_duplicates(list(CASE_KEYS))
        ) == np.prod(sizes):
            raise ValueError("rows are missing or doubled")
    except ValueError as error:
        fix = "Run the command that wrote it again, and keep the file as it is written."
        raise InputError(local / CASES_FILE, f"it is damaged ({error}).", fix) from error
    inference = read_record(local / PROVENANCE_FILE, ProvenanceFile).as_document()["inference"]
    return LocalResults(folder, local, sent, digest_of(document), inference, cases)
