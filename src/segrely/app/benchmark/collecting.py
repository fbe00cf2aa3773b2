"""Fetching a benchmark's results and approvals from its server, and pooling them."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from segrely.app.benchmark.client import Client, Record, how_to_grant, printable
from segrely.app.cubes.description import ENCRYPTED
from segrely.app.federation.exports import Names, Records, Run
from segrely.app.federation.pool import PoolOptions, pool_received
from segrely.app.federation.submissions import received
from segrely.core.errors import InputError
from segrely.core.runtime.resources import without_cycle_search
from segrely.schemas.results.medperf import APPROVED, PENDING, json_objects
from segrely.schemas.results.sections import ALL_SITES

log = logging.getLogger(__name__)


@without_cycle_search()
def collect_benchmark(
    given: int | str,
    out: Path,
    options: PoolOptions,
    client: Client,
    *,
    without: Sequence[int],
    allow_partial: bool,
) -> Path:
    """Pool what counts into `out`, and say what is still open. Returns the report's path."""
    client.show_server()
    benchmark = client.benchmark(given, mine=True)
    number = str(benchmark["id"])
    log.info("Asking for the approvals and results of %s", printable(benchmark["name"]))
    associations = client.associations("dataset", "model")
    datasets, models = ({str(r["id"]): r for r in client.records(k)} for k in ("dataset", "model"))
    approved = associations.ids_of("dataset", number, APPROVED)
    choices = [f"{each} ({printable(datasets[each]['name'])})" for each in approved]
    ids, unwanted = ", ".join(choices), set(map(str, without))
    if unknown := unwanted - set(approved):
        cause = f"{min(unknown)} is not the id of an approved dataset."
        raise InputError("--without", cause, f"Give one of {ids}." if ids else "Leave it out.")
    # Only the reference model needs no association.
    entered = [str(benchmark["reference_model"]), *associations.ids_of("model", number, APPROVED)]
    due = list(product(approved, dict.fromkeys(entered)))
    reasons = {(d, m): _why_barred(datasets[d], models[m], d in unwanted) for d, m in due}
    barred = {run: reason for run, reason in reasons.items() if reason}

    source = f"benchmark {number}"
    records = Records(associations, allow_partial=allow_partial, barred=barred)
    with client.exported("result", f"--benchmark={number}") as export:
        for record in json_objects(export):
            records.add(record, source)
    owed = [run for run in due if run not in barred and run not in records.counted]
    pending = {kind: associations.ids_of(kind, number, PENDING) for kind in ("dataset", "model")}
    sent = records.runs_in[source]
    names = Names(
        _named("dataset", datasets, approved, {*(d for d, _ in sent), *pending["dataset"]}),
        _named("model", models, entered, {*(m for _, m in sent), *pending["model"]}),
    )
    private = {each for each, model in models.items() if _is_private(model)}
    unsent = [(names.site(d), names.model(m)) for d, m in owed if (d, m) not in records.refused]
    try:
        return pool_received(replace(received(records, names, source), owed=unsent), out, options)
    except InputError as error:
        # The client cannot withdraw an approval, so one site's result would block all others.
        if records.counted and str(error.source).startswith(source):
            error.fix += f" To leave out a site, give --without and its id: {ids}."
        raise
    finally:
        # Last, so that a calibration's statements do not push it out of sight.
        for line in _Open(number, names, pending, owed, records.refused, private).lines():
            log.info("%s", line)
        if not owed:
            log.info("No approved site owes a result." if approved else "No site is approved yet.")


def _why_barred(dataset: Record, model: Record, is_unwanted: bool) -> str | None:
    if is_unwanted:
        return "the benchmark's owner chose to pool without that site"
    for kind, record in (("dataset", dataset), ("model", model)):
        if not record["is_valid"]:
            return f"its {kind} is marked as invalid"
    return None


def _named(
    kind: str, records: Mapping[str, Record], approved: Collection[str], others: Collection[str]
) -> dict[str, str]:
    """Give the server's names. Equal ones get their ids, and the `others` get them first."""
    names = {n: printable(records[n]["name"]) or f"{kind}-{n}" for n in (*approved, *others)}
    while True:
        counts = Counter(name.casefold() for name in (ALL_SITES, *names.values()))
        if not (shared := {each for each, name in names.items() if counts[name.casefold()] > 1}):
            return names
        names |= {n: f"{names[n]} ({kind} {n})" for n in shared.difference(approved) or shared}


def _is_private(model: Record) -> bool:
    config = (model.get("container") or {}).get("container_config") or {}
    return str(config.get("container_type")).startswith(ENCRYPTED)


@dataclass(frozen=True)
class _Open:
    """What a benchmark still waits for."""

    benchmark: str
    names: Names
    # By `dataset` or `model`, the ids that await the owner's answer.
    pending: Mapping[str, Sequence[str]]
    owed: Sequence[Run]
    refused: Mapping[Run, str]
    private: Collection[str]

    def lines(self) -> Iterator[str]:
        """Say who must do what, each with the command."""
        option = f"-b {self.benchmark}"
        for kind, name in (("dataset", self.names.site), ("model", self.names.model)):
            for each in self.pending[kind]:
                yield f"The {kind} {name(each)} awaits your answer. To accept it:"
                yield f"  medperf association approve {option} -{kind[0]} {each}"
        for dataset, model in self.owed:
            site, again = self.names.site(dataset), (dataset, model) in self.refused
            what = f"{'a usable' if again else 'the'} result of {self.names.model(model)}"
            yield f"{site} still owes {what}. It should run:"
            yield f"  medperf run {option} -d {dataset} -m {model}{' --new-result' * again}"
        for model in dict.fromkeys(model for _, model in self.owed if model in self.private):
            yield (
                f"{self.names.model(model)} is private. Once a site has submitted its certificate, "
                "the model's owner lets it in with:"
            )
            yield f"  {how_to_grant(self.benchmark, model)}"
