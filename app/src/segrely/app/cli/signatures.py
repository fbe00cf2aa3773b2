"""Turning a function into a command, so that its parameters are listed once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from segrely.app.cli.options import OPTIONS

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
