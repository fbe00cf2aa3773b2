"""`segrely benchmark`. Each command only passes its arguments to the function of the same name."""

from pathlib import Path
from typing import Annotated

import typer

from segrely.app import cli_options as shared
from segrely.app.benchmark import api
from segrely.core.errors import InputError

app = typer.Typer(help="Build, rehearse and register a MedPerf benchmark.", no_args_is_help=True)

Kit = Annotated[Path, typer.Argument(help="The folder that `benchmark build` wrote.")]


@app.command()
def build(
    model: shared.Models,
    out: shared.Out,
    study: shared.Study = "standard",
    pred_scheme: shared.PredScheme = None,
    convention: shared.Convention = None,
    min_cases: shared.MinCases = None,
    mirroring: shared.Mirroring = False,
    average: shared.Average = "probabilities",
    variant: shared.Variant = "eager",
    masks_only: shared.MasksOnly = False,
    max_cpu_hours: Annotated[
        float, typer.Option(help="Without a GPU, the model stops if it would take longer.")
    ] = 2.0,
    demo_cases: Annotated[int, typer.Option(help="Phantoms in the demo data.")] = 2,
    sif: Annotated[bool, typer.Option("--sif", help="Also make SIF files, for clusters.")] = False,
    challenge: Annotated[
        bool, typer.Option("--challenge", help="Also make a BraTS challenge image, with weights.")
    ] = False,
    engine: Annotated[str | None, typer.Option(help="podman or docker.")] = None,
    base_image: Annotated[str | None, typer.Option(help="Any image with Python 3.11.")] = None,
    wheels: Annotated[Path | None, typer.Option(help="Install from this folder alone.")] = None,
    torch: Annotated[
        str | None, typer.Option(help="Another torch for the model image, as pip takes it.")
    ] = None,
) -> None:
    """Make the images, weights, demo data, parameters and hashes of a benchmark."""
    kit = api.build(
        models=model,
        out=out,
        study=study,
        pred_scheme=pred_scheme,
        convention=convention,
        min_cases=min_cases,
        mirroring=mirroring,
        average=average,
        variant=variant,
        masks_only=masks_only,
        max_cpu_hours=max_cpu_hours,
        demo_cases=demo_cases,
        sif=sif,
        challenge=challenge,
        engine=engine,
        base_image=base_image,
        wheels=wheels,
        torch=torch,
    )
    print(kit)


@app.command()
def rehearse(
    kit: Kit,
    out: Annotated[Path | None, typer.Option(help="By default, KIT/rehearsal.")] = None,
    data: Annotated[Path | None, typer.Option(help="A raw cohort, in place of the demo.")] = None,
    engine: Annotated[
        str | None, typer.Option(help="podman, docker, apptainer or singularity.")
    ] = None,
    gpus: Annotated[bool, typer.Option("--gpus", help="Give the model all GPUs.")] = False,
) -> None:
    """Run the five tasks in their containers as MedPerf would, with no server."""
    print(api.rehearse(kit, out=out, data=data, engine=engine, gpus=gpus))


@app.command()
def register(
    kit: Kit,
    name: Annotated[str, typer.Option(help="The benchmark's name, unique on the server.")],
    url: Annotated[str | None, typer.Option(help="Where KIT/upload is hosted.")] = None,
    link: Annotated[
        list[str] | None,
        typer.Option(help="FILE=URL or FILE=synapse:ID, for a file hosted elsewhere. Repeats."),
    ] = None,
    description: Annotated[str, typer.Option(help="One line.")] = api.DEFAULT_DESCRIPTION,
    sif: Annotated[
        bool, typer.Option("--sif", help="Register the SIF files, which Docker cannot run.")
    ] = False,
    model_only: Annotated[
        bool, typer.Option("--model-only", help="Submit the model alone, for another benchmark.")
    ] = False,
    gpus: Annotated[bool, typer.Option("--gpus", help="Run MedPerf's test on the GPUs.")] = False,
    medperf: Annotated[str, typer.Option(help="The medperf program.")] = "medperf",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Submit the containers, the model and the benchmark to the server of medperf's profile."""
    links = {}
    for given in link or ():
        file, separator, address = given.partition("=")
        if not separator:
            raise InputError("--link", f"{given!r} names no file.", "Write FILE=URL.")
        links[file] = address
    ids = api.register(
        kit,
        name=name,
        url=url,
        links=links,
        description=description,
        sif=sif,
        model_only=model_only,
        gpus=gpus,
        medperf=medperf,
        dry_run=dry_run,
        yes=yes,
    )
    for role, number in ids.items():
        print(f"{role}: {number}")
