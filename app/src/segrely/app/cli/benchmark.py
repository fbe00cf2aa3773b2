"""`segrely benchmark`."""

from functools import wraps
from typing import Any

from typer import Option, Typer

from segrely.app.benchmark import api
from segrely.app.cli.signatures import add_command
from segrely.core.errors import InputError

app = Typer(help="Build, rehearse and register a MedPerf benchmark.", no_args_is_help=True)


@wraps(api.register)
def _register(*, links: list[str] | None = None, **options: Any) -> dict[str, int]:
    for given in links or ():
        if "=" not in given:
            raise InputError("--link", f"{given!r} names no file.", "Write FILE=URL.")
    return api.register(links=dict(given.split("=", 1) for given in links or ()), **options)


def _show_ids(ids: dict[str, int]) -> None:
    for role, number in ids.items():
        print(f"{role}: {number}")


add_command(
    app,
    api.build,
    max_cpu_hours=Option(help="Without a GPU, the model stops if it would take longer."),
    demo_cases=Option(help="Phantoms in the demo data."),
    sif=Option("--sif", help="Also make SIF files, for clusters."),
    challenge=Option("--challenge", help="Also make a BraTS challenge image, with weights."),
    engine=Option(help="podman or docker."),
    base_image=Option(help="Any image with Python 3.11."),
    wheels=Option(help="Install from this folder alone."),
    torch=Option(help="Another torch for the model image, as pip takes it."),
)
add_command(
    app,
    api.rehearse,
    out=Option(help="By default, KIT/rehearsal."),
    data=Option(help="A raw cohort, in place of the demo."),
    engine=Option(help="podman, docker, apptainer or singularity."),
    gpus=Option("--gpus", help="Give the model all GPUs."),
)
add_command(
    app,
    _register,
    _show_ids,
    name=Option(help="The benchmark's name, unique on the server."),
    url=Option(help="Where KIT/upload is hosted."),
    links=Option(
        "--link", help="FILE=URL or FILE=synapse:ID, for a file hosted elsewhere. Repeats."
    ),
    description=Option(help="One line."),
    sif=Option("--sif", help="Register the SIF files, which Docker cannot run."),
    model_only=Option("--model-only", help="Submit the model alone, for another benchmark."),
    gpus=Option("--gpus", help="Run MedPerf's test on the GPUs."),
    medperf=Option(help="The medperf program."),
    dry_run=Option("--dry-run", help="Only show the plan."),
    yes=Option("--yes", "-y", help="Do not ask first."),
)
