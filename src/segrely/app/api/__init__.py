"""The public functions, one module for each job.

Each settles its arguments, and imports its step only when it runs.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from segrely.core.runtime.files import PathLike

# One model or many: paths, or functions as docs/other-models.md describes them.
Models = PathLike | Callable[..., Any] | Sequence[PathLike | Callable[..., Any]]


def optional_path(given: PathLike | None) -> Path | None:
    """Make a `Path` of an argument, unless it was left out."""
    return None if given is None else Path(given)


def path_list(given: PathLike | Sequence[PathLike]) -> list[Path]:
    """Make a list of `Path` of an argument that takes one path or many."""
    return [Path(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
