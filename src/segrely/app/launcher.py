"""The `segrely` program. Two masks are scored without typer, whose start outlasts the scoring."""

import argparse
import gc
import sys
from pathlib import Path
from typing import Any

from segrely.app.api.studying import score
from segrely.app.scoring import printing
from segrely.core.runtime.progress import console
from segrely.core.runtime.resources import reuse_freed_memory

_TEXT_OPTIONS = ("--scheme", "--pred-scheme", "--convention", "--population", "--task")


def main() -> None:
    """Run the command in `sys.argv`."""
    reuse_freed_memory()
    if options := _plain_score_options(sys.argv[1:]):
        as_text = printing.as_json if options.pop("json", False) else printing.as_table
        with console(debug=False):
            print(as_text(score(*options.pop("files"), **options)))
    else:
        from segrely.app import cli

        try:
            cli.main()
        finally:
            gc.freeze()  # Or the exit would search all of torch's objects for cycles.


def _plain_score_options(arguments: list[str]) -> dict[str, Any] | None:
    """Parse a well-formed `score` of two files. All else, help and errors too, is typer's."""
    if arguments[:1] != ["score"]:
        return None
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--json", action="store_true")
    for option in _TEXT_OPTIONS:
        parser.add_argument(option)
    try:
        options, files = parser.parse_known_args(arguments[1:])
    except argparse.ArgumentError:
        return None
    if len(files) != 2 or any(name.startswith("-") or not Path(name).is_file() for name in files):
        return None
    return vars(options) | {"files": files}
