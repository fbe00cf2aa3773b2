"""The help of the options that several commands share, by the name of their parameter."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import typer
from typer import Argument, Option

_SCHEMES = (
    "brats2021, brats2023, brats2024, ped2024, msd, brats2015, or core=2,oedema=3,enhancing=1"
)
STUDIES = "standard, paper, quick, clean, extended, mirroring, or a study file."


def _of_cluster(text: str, least: int | None = None) -> Any:
    return Option(help=text, min=least, rich_help_panel="Cluster")


OPTIONS: dict[str, Any] = {
    "raw": Argument(help="A folder with cases at any depth."),
    "task": Option(
        help="A dataset.json or a task file. By default, the one with the cases, or else BraTS."
    ),
    "kit": Argument(help="The folder that `benchmark build` wrote."),
    "labels": Option(help="The folder of the references, if it is not RAW."),
    "skip_bad": Option("--skip-bad", help="Leave out bad cases. The results count them."),
    "out": Option(help="The folder to write."),
    "models": Option(
        "--model", help="An nnU-Net results folder, a folder above one, or a zip. Repeats."
    ),
    "study": Option(help=STUDIES),
    "scheme": Option(help=f"The references' labels: {_SCHEMES}."),
    "pred_scheme": Option(help=f"The model's labels: {_SCHEMES}."),
    "convention": Option(help="How masks are scored: brats2023, leaderboard, paper or plain."),
    "min_cases": Option(min=1, help="Groups of fewer patients do not leave the site."),
    "mirroring": Option(help="Average over flips, at eight times the cost."),
    "device": Option(help="auto, cpu, cuda (all GPUs) or cuda:0,1."),
    "workers": Option(min=1, help="Cases in memory at once. It never changes a result."),
    "masks_only": Option(help="Write nothing but masks, as the BraTS metrics container demands."),
    "average": Option(help="What an ensemble averages: probabilities or logits."),
    "variant": Option(help="eager, lean, graphs, compiled or compiled-channels-last."),
    "stock": Option("--stock", help="Use nnU-Net's own predictor. It unpickles checkpoints."),
    "allow": Option(help="Lift the stop whose message names this value. Repeats."),
    "held_out": Option("--held-out", help="Only the cases that no member was trained on."),
    "allow_training_cases": Option("--allow-training-cases", help="Take training cases too."),
    "as_json": Option("--json", help="Print JSON, not a table."),
    "cluster": _of_cluster("slurm, or local for processes on this machine."),
    "cluster_file": _of_cluster("A YAML file with the settings below, and more."),
    "account": _of_cluster("The account to charge."),
    "partition": _of_cluster("The partition."),
    "time": _of_cluster("A job's limit, such as 36h. It then resumes."),
    "gpus": _of_cluster("GPUs per job.", 0),
    "shards": _of_cluster("Jobs. By default, one for 25 cases.", 1),
}


# MERGED signatures:
# Turning a function into a command, so that its parameters are listed once.


# A preset's name and a program's are no paths.
_TEXT = ("study", "medperf")


def add_command(
    group: typer.Typer,
    function: Callable[..., Any],
    show: Callable[..., None] = print,
    /,
    **own: Any,
) -> None:
    """The command passes its options to `function`, and the result to `show`.

    Its help is the first line of the docstring. A parameter is declared by `own`, or else by
    `OPTIONS`. Further parameters of `show` become options too.
    """
    taken = inspect.signature(function).parameters
    shown = [] if show is print else list(inspect.signature(show).parameters.values())[1:]

    def command(**values: Any) -> None:
        looks = {parameter.name: values.pop(parameter.name) for parameter in shown}
        show(function(**{name: v for name, v in values.items() if v is not None}), **looks)

    parameters = [_declared(each, OPTIONS | own) for each in (*taken.values(), *shown)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    summary = (function.__doc__ or "").partition("\n")[0]
    group.command(function.__name__.replace("_", "-"), help=summary)(command)


def _declared(parameter: inspect.Parameter, declarations: Mapping[str, Any]) -> inspect.Parameter:
    kind = str if parameter.name in _TEXT else _kind_of(parameter.annotation)
    return parameter.replace(
        kind=parameter.KEYWORD_ONLY,
        default=None if parameter.default == () else parameter.default,
        annotation=Annotated[kind, declarations[parameter.name]],
    )


def _kind_of(annotation: Any) -> Any:
    """The type that typer parses: a list for one or many, and a path for text or a path."""
    is_union = isinstance(annotation, UnionType)
    kinds = [k for k in (get_args(annotation) if is_union else [annotation]) if k is not NoneType]
    for kind in kinds:
        if get_origin(kind) in (Sequence, Mapping):
            return list[_kind_of(get_args(kind)[0])]  # type: ignore[misc]
    return kinds[0] if len(kinds) == 1 else Path
