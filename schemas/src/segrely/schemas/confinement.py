"""Keeping the metrics cube inside the folder that a model wrote."""

import os
from pathlib import Path

from segrely.core.errors import InputError

MAX_DEPTH = 8
_TELL = "The model must write plain files inside its output folder: tell its owner."


def require_confined(root: Path) -> None:
    """Refuse a link out of `root`, since a model could pass the references off as its masks."""
    real_root = root.resolve()
    for folder, subfolders, names in os.walk(root):
        if len(Path(folder).relative_to(root).parts) > MAX_DEPTH:
            raise InputError(folder, f"it lies more than {MAX_DEPTH} folders deep.", _TELL)
        for path in (Path(folder, name) for name in (*subfolders, *names)):
            # Unlike `resolve`, this does not fail on a loop.
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_root):
                raise InputError(path, "it is a link that leads out of the predictions.", _TELL)
