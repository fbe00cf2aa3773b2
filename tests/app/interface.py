"""The public functions and commands of the segrely that is installed, as plain data."""

import inspect
import json

import typer

from segrely import app
from segrely.app import adapter, benchmark, cli
from segrely.core.task.brats import BRATS
from segrely.metrics.scores import qu_brats, reliability, segmentation
from segrely.prep import phantoms

PUBLIC = {
    app: app.__all__,
    adapter: adapter.__all__,
    benchmark: benchmark.__all__,
    phantoms: ["make_phantom", "write_phantoms"],
    qu_brats: ["qu_brats"],
    reliability: ["reliability"],
    segmentation: ["segmentation_scores"],
}


def describe():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in PUBLIC.items()
        for name in names
    }
    found = {
        "names": sorted(public),
        "functions": {n: _parameters(f) for n, f in public.items() if inspect.isfunction(f)},
        "commands": dict(_commands(typer.main.get_command(cli.app), "segrely", None)),
    }
    return json.loads(json.dumps(found, default=lambda v: "BRATS" if v is BRATS else repr(v)))


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name, "required": each.default is each.empty}
        | ({} if each.default is each.empty else {"default": each.default})
        for each in inspect.signature(function).parameters.values()
    ]


def _commands(command, name, parent):
    context = command.context_class(command, parent=parent, **command.context_settings)
    found = {"arguments": [], "options": []}
    for each in command.get_params(context):
        multiple = each.multiple or each.nargs == -1
        # A list that is left out is the same, whether it is None or empty.
        has_none = each.required or (multiple and not each.default)
        facts = {
            "required": each.required,
            "multiple": multiple,
            "default": None if has_none else each.default,
        }
        if each.param_type_name == "argument":
            found["arguments"].append(facts)
        else:
            spellings = {"spellings": sorted(each.opts), "negations": sorted(each.secondary_opts)}
            found["options"].append(spellings | facts | {"is_flag": each.is_flag})
    yield name, found
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{name} {inner}", context)
