"""The command line. Each command is the public function of its name.

Its options come from the function's signature, and their help from its docstring.
"""

import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Exit, Option, Typer

import segrely.app
from segrely.app import benchmark
from segrely.app.scoring import printing
from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.progress import console

# How `segrely --help` lists the commands, and docs/commands.md too.
_GROUPS = {
    "Study a model": ("demo", "check", "study", "preview", "score"),
    "Run a study in steps": ("prepare", "predict", "evaluate"),
    "Use a model on new cases": ("calibrate", "apply", "flag", "audit", "convert", "export"),
    "Compare sites and models": ("pool", "compare", "gap"),
    "Train, and check hardware": ("train", "check_gpu"),
}
_WITH_JSON = ("score", "gap")

# The tables below are by the name of a parameter, and hold what its function does not tell.
_SINGULAR = ("conditions", "links", "models", "names", "variants")
_SHORT_FLAGS = {"yes": ["-y"]}
_NEGATABLE = ("masks_only", "mirroring", "time_stock")
_LEAST = dict.fromkeys(("cases", "min_cases", "sample", "shards", "sites", "workers"), 1)
_LEAST |= {"gpus": 0}
_OF_CLUSTER = ("cluster", "cluster_file", "account", "partition", "time", "gpus", "shards")
# The names of a preset, a program and a benchmark are no paths.
_TEXT = ("study", "medperf", "benchmark")
_SCHEMES = (
    "brats2021, brats2023, brats2024, ped2024, msd, brats2015, or core=2,oedema=3,enhancing=1"
)
_FURTHER_HELP = {
    "allow": "A stop's message names its value.",
    "links": "Write FILE=URL or FILE=synapse:ID.",
    "pred_scheme": f"Schemes: {_SCHEMES}.",
    "scheme": f"Schemes: {_SCHEMES}.",
    "study": "Presets: standard, paper, quick, clean, tta, limits, extended, mirroring.",
}
# An entry of a numpydoc section: its names, its type and its indented description.
_ENTRY = re.compile(r"^(\w[\w, ]*?)(?: : (.*))?\n((?: +.*\n)+)", re.MULTILINE)
_REFERRAL = re.compile(r"\b[Aa]s (?:in|for) `(?:segrely\.app\.)?(\w+)`")

app = Typer(
    epilog="New here? Try `segrely demo --out RES`, and open the report whose path it prints.",
    help="Measure whether a segmentation model knows when it is wrong.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, or else in `sys.argv`."""
    if arguments is None:
        arguments = sys.argv[1:]
    with console(debug="--debug" in arguments):
        app([argument for argument in arguments if argument != "--debug"], prog_name="segrely")


def _add_command(group: Typer, function: Callable[..., Any], panel: str | None = None) -> None:
    """Add a command that passes its options to `function`, and prints the result."""
    show = _PRINTERS.get(function.__name__, print)
    taken = inspect.signature(function).parameters.values()
    parameters = [_declared(function, parameter) for parameter in taken]
    if function.__name__ in _WITH_JSON:
        switch = Annotated[bool, Option("--json", help="Print JSON, not a table.")]
        parameters.append(parameters[-1].replace(name="as_json", default=False, annotation=switch))

    def command(**values: Any) -> None:
        as_json = values.pop("as_json", False)
        found = function(**{name: value for name, value in values.items() if value is not None})
        if as_json:
            print(printing.as_json(found))
        else:
            show(found)

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    name, summary = function.__name__.replace("_", "-"), (function.__doc__ or "").partition("\n")[0]
    group.command(name, help=summary, rich_help_panel=panel)(command)


def _declared(function: Callable[..., Any], parameter: inspect.Parameter) -> inspect.Parameter:
    """Annotate a parameter for typer: as an option if it is keyword-only, or else an argument."""
    name = parameter.name
    kind = str if name in _TEXT else _kind_of(parameter.annotation)
    text = f"{_description(function, name)} {_FURTHER_HELP.get(name, '')}".strip()
    if parameter.kind != parameter.KEYWORD_ONLY:
        declaration = Argument(help=text)
    else:
        flag = _flag(name.removesuffix("s") if name in _SINGULAR else name)
        # Unless it is given its flag, typer adds the negation of a switch.
        flags = [] if name in _NEGATABLE else [flag, *_SHORT_FLAGS.get(name, ())]
        declaration = Option(
            *flags,
            help=f"{text} Repeats." if get_origin(kind) is list else text,
            min=_LEAST.get(name) if kind is int else None,
            rich_help_panel="Cluster" if name in _OF_CLUSTER and kind is not bool else None,
        )
    default = None if parameter.default == () else parameter.default
    annotation = Annotated[kind, declaration]  # type: ignore[valid-type]
    return parameter.replace(kind=parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _description(function: Callable[..., Any], name: str) -> str:
    """Read what a docstring says of a parameter, following a referral such as "as in `train`"."""
    for names, kind, lines in _ENTRY.findall(inspect.getdoc(function) or ""):
        if name in names.split(", "):
            text = " ".join(lines.replace("``", "`").split())
            if referral := _REFERRAL.search(text):
                return _description(getattr(segrely.app, referral[1]), name)
            for other in inspect.signature(function).parameters:
                if "_" in other:  # A plain word may as well be the name of a folder or a command.
                    text = text.replace(f"`{other}`", _flag(other))
            choices = re.findall(r'"(.+?)"', kind) if kind.startswith("{") else []
            return f"One of {', '.join(choices)}. {text}" if choices else text
    return ""  # `python -OO` drops docstrings.


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind_of(annotation: Any) -> Any:
    """Give the type that typer parses: a list for one or many, and a path for text or a path."""
    is_union = isinstance(annotation, UnionType)
    kinds = [k for k in (get_args(annotation) if is_union else [annotation]) if k is not NoneType]
    for kind in kinds:
        if get_origin(kind) in (Sequence, Mapping):
            return list[_kind_of(get_args(kind)[0])]  # type: ignore[misc]
    return kinds[0] if len(kinds) == 1 else Path


@wraps(benchmark.register)
def _register(*, links: list[str] | None = None, **options: Any) -> dict[str, int]:
    for given in links or ():
        if "=" not in given:
            raise InputError("--link", f"{given!r} names no file.", "Write FILE=URL.")
    return benchmark.register(links=dict(given.split("=", 1) for given in links or ()), **options)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"segrely {VERSION}")
        raise Exit


@app.callback()
def _shared(
    # `main` takes this flag from any position. It is declared here for the help.
    debug: Annotated[bool, Option("--debug", help="Show a traceback on errors.")] = False,
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _show_flags(found: dict[str, Any]) -> None:
    from segrely.app.deployment.flag import flags_text

    print(flags_text(found))


def _show_gap(found: dict[str, Any]) -> None:
    from segrely.app.federation.gap import gap_text

    print(gap_text(found))


def _show_device(found: dict[str, Any]) -> None:
    print(json.dumps(found, indent=1))
    if not found["passed"]:
        sys.exit("This device's results are not within the tolerances.")


def _show_ids(ids: dict[str, int]) -> None:
    for role, number in ids.items():
        print(f"{role}: {number}")


# The results of the other commands are printed as they are.
_PRINTERS: dict[str, Callable[[Any], None]] = {
    "score": lambda scores: print(printing.as_table(scores)),
    "flag": _show_flags,
    "gap": _show_gap,
    "check_gpu": _show_device,
    "register": _show_ids,
}


def _add_commands() -> None:
    for panel, names in _GROUPS.items():
        for name in names:
            _add_command(app, getattr(segrely.app, name), panel)
    group = Typer(help="Run a MedPerf benchmark, or enter a model in one.", no_args_is_help=True)
    for function in (benchmark.build, benchmark.rehearse, _register, benchmark.collect):
        _add_command(group, function)
    app.add_typer(group, name="benchmark", rich_help_panel="Compare sites and models")


_add_commands()
