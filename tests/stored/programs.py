"""Running a cube's entry point in this process, and reading what it wrote."""

import csv
import io
import json
import os
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import yaml


def printed(program, arguments, status=0):
    """Standard output, or standard error if the program is to fail."""
    out, error, code = io.StringIO(), io.StringIO(), 0
    with (
        redirect_stdout(out),
        redirect_stderr(error),
        mock.patch.object(sys, "argv", ["program", *arguments]),
        mock.patch.dict(os.environ),  # A cube points the caches at a folder that it then removes.
    ):
        try:
            program()
        except SystemExit as stop:
            code = stop.code or 0
    assert code == status, (arguments, code, error.getvalue())
    return (error if status else out).getvalue().strip()


def cube(line, status=0):
    return printed(
        lambda: runpy.run_module("segrely.app.cubes", run_name="__main__"), line.split(), status
    )


def read(path):
    text = Path(path).read_text()
    if str(path).endswith(".csv"):
        return list(csv.DictReader(io.StringIO(text)))
    return json.loads(text) if str(path).endswith(".json") else yaml.load(text, yaml.CSafeLoader)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())
