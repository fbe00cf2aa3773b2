"""A results folder at its own site, with the scores of each case."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from segrely.app.federation.submissions import SiteFile, read_results, submission_of
from segrely.app.origins import mark, model_of
from segrely.core.errors import InputError
from segrely.core.runtime.resuming import ALIAS, MASK, Origin
from segrely.schemas.conditions import CLEAN
from segrely.schemas.documents import read_record
from segrely.schemas.predictions.records import WEIGHTS_CHECK
from segrely.schemas.predictors import primary
from segrely.schemas.results.sections import (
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
    sent: SiteFile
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
        cases = cases[cases["predictor"] == primary(cases["predictor"])]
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


# MERGED origins:
# The origins of what is made from results.


def origin_of_results(results: Sequence[LocalResults], *, is_one_model: bool) -> Origin:
    """The volumes of the references tell the cases, and those of the masks an unnamed model."""
    cases: dict[str, dict[str, str]] = defaultdict(dict)
    models: set[str] = set()
    for number, each in enumerate(results):
        models.update(own := model_of((each.inference or {}).get("weight_hashes", ())))
        clean = each.cases[each.cases["condition"] == CLEAN.name]
        volumes = defaultdict(list)
        for case, *pair in clean[["case", "reference_volume_mm3", "predicted_volume_mm3"]].values:
            volumes[case].append(pair)
        for case, pairs in volumes.items():
            cases[case]["reference"] = mark(sorted(true for true, _ in pairs))
            if not own:
                kind = MASK if is_one_model else f"{MASK} {number}"
                cases[case][kind] = mark(sorted(str(predicted) for _, predicted in pairs))
    return Origin(dict(cases), sorted(models), mark(str(results[0].folder.resolve())))


def origin_of_submissions(submissions: Iterable[SiteFile]) -> Origin:
    """Each file stands for a case. A site that evaluates again is known by its cohort's check."""
    files, models = {}, set()
    for each in submissions:
        name = f"{'the comparison' if each.is_comparison else each.model} at {each.site}"
        marks = {"scores": each.digest, "masks' scores": each.mask_digest}
        if cohort := each.about.get("cohort_check"):
            marks["cohort"] = mark(cohort, each.model)
        files[name] = {f"{ALIAS}: {kind}": value[:16] for kind, value in marks.items() if value}
        if (check := (each.about.get("inference") or {}).get(WEIGHTS_CHECK)) is not None:
            models.add(mark(check))
    return Origin(files, sorted(models))
