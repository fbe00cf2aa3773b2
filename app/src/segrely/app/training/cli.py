"""`segrely train`. It only passes its arguments to the function of the same name."""

from pathlib import Path
from typing import Annotated

import typer

from segrely.app import cli_options as shared
from segrely.app.cluster import options as on_cluster
from segrely.app.training import api


def train(
    raw: shared.Raw,
    out: shared.Out,
    recipe: Annotated[str, typer.Option(help="paper (needs a GPU) or tiny.")] = "paper",
    folds: Annotated[
        int | None, typer.Option(help="Cross-validation folds. Without it, a fifth is held out.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to train on fold 0's split.")] = 1,
    seed: Annotated[int, typer.Option(help="The first seed, and that of every fold.")] = 1,
    heads: Annotated[str, typer.Option(help="softmax or regions.")] = "softmax",
    dropout: Annotated[float, typer.Option(help="Share of channels to drop, for MC dropout.")] = 0,
    epochs: Annotated[int | None, typer.Option(help="In place of the recipe's.")] = None,
    steps_per_epoch: Annotated[int | None, typer.Option(help="In place of the recipe's.")] = None,
    plan_only: Annotated[
        bool, typer.Option("--plan-only", help="Stop once the network is planned.")
    ] = False,
    labels: Annotated[Path | None, typer.Option(help="The references, if not in RAW.")] = None,
    scheme: shared.Scheme = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out bad cases.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:1.")] = "auto",
    workers: shared.Workers = None,
    cluster: on_cluster.Kind = None,
    cluster_file: on_cluster.File = None,
    account: on_cluster.Account = None,
    partition: on_cluster.Partition = None,
    time: on_cluster.Time = None,
    gpus: on_cluster.Gpus = None,
) -> None:
    """Train nnU-Net folds and seeded ensembles. Repeat the command to resume."""
    trained = api.train(
        raw,
        out=out,
        recipe=recipe,
        folds=folds,
        seeds=seeds,
        seed=seed,
        heads=heads,
        dropout=dropout,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        plan_only=plan_only,
        labels=labels,
        scheme=scheme,
        skip_bad=skip_bad,
        device=device,
        workers=workers,
        cluster=cluster,
        cluster_file=cluster_file,
        account=account,
        partition=partition,
        time=time,
        gpus=gpus,
    )
    print(trained)
