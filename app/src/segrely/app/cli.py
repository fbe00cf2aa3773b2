"""The command line. Each command only passes its arguments to the function of the same name."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from segrely.app import api
from segrely.app.benchmark.cli import app as benchmark_app
from segrely.app.cli_options import (
    CONVENTIONS,
    STUDIES,
    Average,
    Convention,
    Device,
    Labels,
    MasksOnly,
    MinCases,
    Mirroring,
    Models,
    Out,
    PredScheme,
    Raw,
    Scheme,
    SkipBad,
    Stock,
    Study,
    Variant,
    Workers,
)
from segrely.app.cluster import options as on_cluster
from segrely.app.console import console
from segrely.app.federation.cli import app as federation_app
from segrely.app.scoring import printing
from segrely.app.training.cli import train
from segrely.core.version import VERSION

app = typer.Typer(
    help="Measure whether a brain-tumour segmentation model knows when it is wrong.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(federation_app)
app.add_typer(benchmark_app, name="benchmark")
app.command()(train)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"segrely {VERSION}")
        raise typer.Exit


@app.callback()
def _shared(
    # `main` takes this flag from any position. It is declared here for the help.
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback on errors.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Out,
    cases: Annotated[
        int | None, typer.Option(min=1, help="How many phantoms: 10, or 6 for each site.")
    ] = None,
    sites: Annotated[
        int | None, typer.Option(min=1, help="Run two models at this many sites, and pool them.")
    ] = None,
    study: Study = "standard",
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Run the whole study on synthetic brains with the bundled ensemble."""
    print(api.demo(out=out, cases=cases, sites=sites, study=study, device=device, workers=workers))


@app.command()
def study(
    raw: Raw,
    model: Models,
    out: Out,
    study: Study = "standard",
    scheme: Scheme = None,
    pred_scheme: PredScheme = None,
    convention: Convention = None,
    min_cases: MinCases = None,
    mirroring: Mirroring = False,
    average: Average = "probabilities",
    variant: Variant = "eager",
    stock: Stock = False,
    device: Device = "auto",
    labels: Labels = None,
    skip_bad: SkipBad = False,
    out_of_fold: Annotated[
        bool, typer.Option("--out-of-fold", help="Predict each case by the fold that held it out.")
    ] = False,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Only the cases that no member was trained on.")
    ] = False,
    allow_training_cases: Annotated[
        bool, typer.Option("--allow-training-cases", help="Score those too, and mark them.")
    ] = False,
    cluster: on_cluster.Kind = None,
    cluster_file: on_cluster.File = None,
    account: on_cluster.Account = None,
    partition: on_cluster.Partition = None,
    time: on_cluster.Time = None,
    gpus: on_cluster.Gpus = None,
    shards: on_cluster.Shards = None,
    workers: Workers = None,
) -> None:
    """Prepare, predict and evaluate in one pass, in memory."""
    report = api.study(
        raw,
        models=model,
        out=out,
        study=study,
        scheme=scheme,
        pred_scheme=pred_scheme,
        convention=convention,
        min_cases=min_cases,
        mirroring=mirroring,
        average=average,
        variant=variant,
        stock=stock,
        device=device,
        labels=labels,
        skip_bad=skip_bad,
        out_of_fold=out_of_fold,
        held_out=held_out,
        allow_training_cases=allow_training_cases,
        cluster=cluster,
        cluster_file=cluster_file,
        account=account,
        partition=partition,
        time=time,
        gpus=gpus,
        shards=shards,
        workers=workers,
    )
    print(report)


@app.command()
def prepare(
    raw: Raw,
    out: Out,
    study: Study = "standard",
    scheme: Scheme = None,
    convention: Convention = None,
    min_cases: MinCases = None,
    labels: Labels = None,
    skip_bad: SkipBad = False,
    workers: Workers = None,
) -> None:
    """Check a cohort, add the corruptions, and write OUT/data and OUT/labels."""
    site = api.prepare(
        raw,
        out=out,
        study=study,
        scheme=scheme,
        convention=convention,
        min_cases=min_cases,
        labels=labels,
        skip_bad=skip_bad,
        workers=workers,
    )
    print(site)


@app.command()
def predict(
    data: Annotated[Path, typer.Argument(help="SITE/data, or any folder of BraTS cases.")],
    model: Models,
    out: Out,
    study: Study = "standard",
    pred_scheme: PredScheme = None,
    mirroring: Mirroring = False,
    average: Average = "probabilities",
    variant: Variant = "eager",
    stock: Stock = False,
    masks_only: MasksOnly = False,
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Write masks, region probabilities and disagreement maps."""
    predictions = api.predict(
        data,
        models=model,
        out=out,
        study=study,
        pred_scheme=pred_scheme,
        mirroring=mirroring,
        average=average,
        variant=variant,
        stock=stock,
        masks_only=masks_only,
        device=device,
        workers=workers,
    )
    print(predictions)


@app.command()
def evaluate(
    predictions: Annotated[Path, typer.Argument(help="The folder of masks and maps.")],
    labels: Annotated[Path, typer.Option(help="SITE/labels, or a plain folder of references.")],
    out: Out,
    study: Annotated[str | None, typer.Option(help=f"{STUDIES} By default, the labels'.")] = None,
    scheme: Scheme = None,
    pred_scheme: PredScheme = None,
    convention: Convention = None,
    min_cases: MinCases = None,
    workers: Workers = None,
) -> None:
    """Score predictions, and write the statistics and the report."""
    report = api.evaluate(
        predictions,
        labels=labels,
        out=out,
        study=study,
        scheme=scheme,
        pred_scheme=pred_scheme,
        convention=convention,
        min_cases=min_cases,
        workers=workers,
    )
    print(report)


@app.command()
def score(
    reference: Annotated[Path, typer.Argument(help="The reference mask, or a folder of them.")],
    prediction: Annotated[Path, typer.Argument(help="The predicted mask, or a folder of them.")],
    out: Annotated[Path | None, typer.Option(help="For folders: a CSV file of all cases.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    scheme: Scheme = None,
    pred_scheme: PredScheme = None,
    convention: Annotated[str, typer.Option(help=CONVENTIONS)] = "brats2023",
    population: Annotated[
        str | None, typer.Option(help="The lesion rule: gli, ssa, ped, men or met.")
    ] = None,
    workers: Workers = None,
) -> None:
    """Score a mask against its reference, or a folder of masks against theirs."""
    scores = api.score(
        reference,
        prediction,
        scheme=scheme,
        pred_scheme=pred_scheme,
        convention=convention,
        population=population,
        out=out,
        workers=workers,
    )
    print(printing.as_json(scores) if as_json else printing.as_table(scores))


@app.command()
def flag(
    predictions: Annotated[Path, typer.Argument(help="Masks and maps of unlabelled cases.")],
    calibration: Annotated[Path, typer.Option(help="The same model's results on labelled cases.")],
    out: Annotated[Path | None, typer.Option(help="A CSV file for the ranking.")] = None,
    false_alarms: Annotated[float, typer.Option(help="The share of good cases to flag.")] = 0.1,
    signal: Annotated[
        str | None, typer.Option(help="disagreement, uncertainty or member_dice.")
    ] = None,
    good_dice: Annotated[
        float | None, typer.Option(help="A good case's least mean Dice. By default, the study's.")
    ] = None,
    pred_scheme: PredScheme = None,
    workers: Workers = None,
) -> None:
    """Rank unlabelled cases for review, with a bound on false alarms."""
    from segrely.app.flagging import flags_text

    found = api.flag(
        predictions,
        calibration=calibration,
        out=out,
        false_alarms=false_alarms,
        signal=signal,
        good_dice=good_dice,
        pred_scheme=pred_scheme,
        workers=workers,
    )
    print(flags_text(found))


@app.command()
def preview(
    raw: Raw,
    out: Annotated[Path, typer.Option(help="A PNG or PDF file, or a folder.")],
    case: Annotated[str | None, typer.Option(help="The case. By default, the first.")] = None,
    study: Study = "extended",
    labels: Labels = None,
    scheme: Scheme = None,
) -> None:
    """Draw one case under every condition, to judge the severities."""
    print(api.preview(raw, out=out, case=case, study=study, labels=labels, scheme=scheme))


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A raw cohort, or a folder of predictions.")],
    data: Annotated[Path | None, typer.Option(help="The scans behind the predictions.")] = None,
    scheme: Scheme = None,
    pred_scheme: PredScheme = None,
    study: Study = "standard",
    labels: Labels = None,
    skip_bad: SkipBad = False,
    workers: Workers = None,
) -> None:
    """List the problems of a cohort or of a model's predictions, each with its fix."""
    summary = api.check(
        folder,
        data=data,
        scheme=scheme,
        pred_scheme=pred_scheme,
        study=study,
        labels=labels,
        skip_bad=skip_bad,
        workers=workers,
    )
    print(summary)


@app.command()
def check_gpu(
    device: Device = "cuda",
    small: Annotated[bool, typer.Option("--small", help="A size that a CPU can run.")] = False,
    variant: Annotated[list[str] | None, typer.Option(help="Time only these. Repeats.")] = None,
    time_stock: Annotated[bool, typer.Option(help="Also time nnU-Net's commands.")] = True,
    workers: Workers = None,
) -> None:
    """Measure a GPU's parity, speed and memory, with no data or weights. Prints JSON."""
    found = api.check_gpu(
        device=device, small=small, variants=variant, time_stock=time_stock, workers=workers
    )
    print(json.dumps(found, indent=1))
    if not found["passed"]:
        sys.exit("This device's results are not within the tolerances.")


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    with console(debug="--debug" in arguments):
        app([argument for argument in arguments if argument != "--debug"], prog_name="segrely")
