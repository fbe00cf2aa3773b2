"""A results folder at its own site, with the scores of each case."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from segrely.app.origins import mark, model_of
from segrely.core.errors import InputError
from segrely.core.runtime.resuming import MASK, Origin
from segrely.metrics.pooling.reading import SiteFile, site_file_of
from segrely.metrics.summaries.factors import FURTHER
from segrely.schemas.cohort.levels import as_given
from segrely.schemas.conditions import CLEAN
from segrely.schemas.documents import MAX_RESULTS_BYTES, parse_yaml, read_record
from segrely.schemas.predictors import primary
from segrely.schemas.results import sections
from segrely.schemas.results.metrics import LATER_METRICS, MAP_BITS, TIE_COLUMNS
from segrely.schemas.results.sections import CASE_COLUMNS, CASE_KEYS, CASES_FILE, LOCAL
from segrely.schemas.tables import read_table


@dataclass(frozen=True, eq=False)
class LocalResults:
    """One model's results as the site keeps them."""

    folder: Path
    # Where its tables lie.
    local: Path
    sent: SiteFile
    digest: str
    # With the weights' hashes. None for predictions without a manifest.
    inference: dict[str, Any] | None
    # The rows of the predictor whose mask the model submits.
    cases: pd.DataFrame
    was_cut: bool

    @property
    def predictor(self) -> str:
        """The predictor whose mask the model submits."""
        return str(self.cases["predictor"].iloc[0])

    @property
    def has_8_bit_maps(self) -> bool:
        """Whether the model's maps have 8 bits."""
        return MAP_BITS in self.cases

    def require_whole_references(self) -> None:
        """Refuse to be the measure for new cases, which no ignore label or field of view crops."""
        if self.was_cut:
            raise InputError(
                self.folder,
                "its masks were cut to their fields of view, and those of new cases would not be.",
                "Have the model write 0 outside the field of view, and evaluate that.",
            )
        if partial := self.sent.cohort.get("partly_annotated_cases"):
            raise InputError(
                self.folder,
                f"it has partly annotated cases ({partial}), whose signals and volumes are not "
                "those of whole masks.",
                "Score the wholly annotated cases into a folder of their own, and give that.",
            )


def read_local(folder: Path) -> LocalResults:
    """Read what `study` or `evaluate` wrote, or MedPerf's local outputs."""
    local = folder / LOCAL if (folder / LOCAL).is_dir() else folder
    results = sections.results_file_in(folder)
    if not (local / CASES_FILE).is_file() or not results.is_file():
        raise InputError(
            folder,
            f"it is not a folder with {LOCAL}/{sections.RESULTS_FILE} and {LOCAL}/{CASES_FILE}.",
            "Give the --out of `segrely study` or `evaluate`, or MedPerf's local outputs.",
        )
    document = parse_yaml(results, MAX_RESULTS_BYTES)
    sent = site_file_of(document, str(results))
    inner = {sent.study.task.units.column(name): name for name in CASE_COLUMNS}
    rows = read_table(local / CASES_FILE, [c for c in inner if inner[c] not in LATER_METRICS])
    ties = [name for name in TIE_COLUMNS if rows and name in rows[0]]
    own = sections.own_case_columns(sent.study.task.units)
    inner |= {n: FURTHER + as_given(n, own) for row in rows[:1] for n in row if n and n not in own}
    cases = pd.DataFrame(rows, columns=[*inner, *ties]).rename(columns=inner)
    try:
        for name in (*sections.CASE_NUMBERS, *ties):
            cases[name] = np.array([cell or "nan" for cell in cases[name]], float)
        cases = cases[cases["predictor"] == primary(cases["predictor"])]
        sizes = [cases[key].nunique() for key in CASE_KEYS]
        count, conditions = sent.cohort["cases"] or sizes[0], sent.head.study["conditions"]
        is_whole = len(cases) == len(cases.drop_duplicates(list(CASE_KEYS))) == np.prod(sizes)
        if sizes != [count, len(conditions), 1, len(sent.study.regions)] or not is_whole:
            raise ValueError("rows are missing or doubled")
    except ValueError as error:
        fix = "Run the command that wrote it again, and keep the file as it is written."
        raise InputError(local / CASES_FILE, f"it is damaged ({error}).", fix) from error
    provenance = read_record(local / sections.PROVENANCE_FILE, sections.ProvenanceFile)
    inference = provenance.as_document()["inference"]
    digest = sections.digest_of(sections.with_inner_names(document, str(results)))
    return LocalResults(folder, local, sent, digest, inference, cases, provenance.was_cut)


def origin_of_results(results: Sequence[LocalResults], *, is_one_model: bool) -> Origin:
    """What results were made from: volumes tell the cases, and an unnamed model by its masks."""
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
