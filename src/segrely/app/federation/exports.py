"""MedPerf's records of results: which of them count, and under which names."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.metrics.pooling.reading import SiteFile, site_file_of
from segrely.schemas.results.medperf import Associations, model_failed

# Why a record is left out.
PARTIAL = "MedPerf marks it as partial, since the model failed there"
# The server's ids of a dataset and a model.
Run = tuple[str, str]


@dataclass(frozen=True)
class Names:
    """What sites and models are called, by their ids on the server."""

    sites: Mapping[str, str] = field(default_factory=dict)
    models: Mapping[str, str] = field(default_factory=dict)

    def site(self, dataset: str) -> str:
        """Name a dataset's site, by its id if need be."""
        return self.sites.get(dataset, f"dataset-{dataset}")

    def model(self, model: str) -> str:
        """Name a model, by its id if need be."""
        return self.models.get(model, f"model-{model}")


def is_record(document: Mapping[str, Any]) -> bool:
    """Whether it is MedPerf's record of a run, and not a site's own file."""
    return "dataset" in document and "results" in document


def in_order(runs: Collection[Run]) -> list[Run]:
    """Sort by the ids, as numbers."""
    return sorted(runs, key=lambda run: [(len(number), number) for number in run])


class Records:
    """Keeps each run's newest record that counts. They come in turn, as they can fill gigabytes.

    `barred` says why some runs do not count though they are approved, with or without a record.
    """

    def __init__(
        self,
        associations: Associations,
        *,
        allow_partial: bool,
        barred: Mapping[Run, str] | None = None,
    ) -> None:
        self.associations = associations
        self.runs_in: dict[Path | str, set[Run]] = defaultdict(set)
        self._allow_partial, self._barred = allow_partial, barred or {}
        self._objections = dict(self._barred)
        self._newest: dict[Run, tuple[tuple[bool, str, int], SiteFile | InputError]] = {}
        self._models: set[tuple[str, str]] = set()

    def add(self, record: Mapping[str, Any], source: Path | str) -> None:
        """Take a record, unless its site has not sent the result."""
        if not (record.get("finalized") and record["results"]):
            return
        run = str(record["dataset"]), str(record.get("model"))
        self.runs_in[source].add(run)
        if objection := self.associations.objection_to(record) or self._barred.get(run):
            self._objections[run] = objection
            return
        self._models.add((run[1], str(record.get("benchmark"))))
        self.associations.require_known(source, self._models)
        if model_failed(record) and not self._allow_partial:
            self._objections[run] = PARTIAL
        else:
            self._keep_newest(run, record, source)

    @property
    def counted(self) -> Collection[Run]:
        """The runs that have a record that counts."""
        return self._newest.keys()

    @property
    def refused(self) -> dict[Run, str]:
        """The runs that are barred or have only records that do not count, and why."""
        runs = in_order(self._objections.keys() - self._newest.keys())
        return {run: self._objections[run] for run in runs}

    def results(self, names: Names, problems: list[InputError]) -> list[SiteFile]:
        """Give the results that count. The errors of damaged ones are added to `problems`."""
        results = []
        for dataset, model in in_order(self._newest):
            found, site = self._newest[dataset, model][1], names.site(dataset)
            source = f"{found.source} ({names.model(model)} at {site})"
            if isinstance(found, InputError):
                problems.append(InputError(source, found.cause, found.fix))
            else:
                results.append(replace(found, source=source, site=site, model=names.model(model)))
        return results

    def left_out(self, names: Names) -> list[dict[str, str]]:
        """List the site, model and reason of each refused run."""
        return [
            {"site": names.site(dataset), "model": names.model(model), "reason": reason}
            for (dataset, model), reason in self.refused.items()
        ]

    def _keep_newest(self, run: Run, record: Mapping[str, Any], source: Path | str) -> None:
        """A damaged record matters only if none replaces it. A whole one beats a partial."""
        number = record["id"] if isinstance(record.get("id"), int) else 0
        date = str(record.get("finalized_at") or record.get("created_at") or "").replace(" ", "T")
        age = not model_failed(record), date, number
        if run not in self._newest or self._newest[run][0] < age:
            try:
                found = site_file_of(record["results"], f"{source}, result {number}")
                found = replace(found, is_medperf_record=True, model_failed=model_failed(record))
                self._newest[run] = age, found
            except InputError as problem:
                # Without its traceback, which holds the whole record.
                self._newest[run] = age, InputError(problem.source, problem.cause, problem.fix)
