"""Where a kit's weights keep each model, so that the model cube finds them again in order."""

import re
from pathlib import Path

from segrely.model import sources

_FOLDER = re.compile(r"member-(\d+)(?:-(.+))?")


def folder_of(number: int, file: Path | None = None) -> str:
    """Name a model's folder. That of an ONNX or Python `file` tells which of its files to open."""
    return f"member-{number}" + (f"-{file.name}" if file else "")


def is_of_nnunet(name: str) -> bool:
    """Whether the file of that path within the weights is an nnU-Net's."""
    return bool((match := _FOLDER.fullmatch(name.partition("/")[0])) and not match[2])


def models_in(weights: Path) -> list[Path]:
    """List the models of a kit's weights. Any other folder is searched for nnU-Nets alone."""
    found = [_FOLDER.fullmatch(path.name) for path in weights.glob("[!.]*") if path.is_dir()]
    named = sorted(filter(None, found), key=lambda match: (int(match[1]), match[0]))
    models = [weights / match[0] / (match[2] or "") for match in named]
    files = (path for path, match in zip(models, named, strict=True) if match[2])
    is_kit = named and len(named) == len(found) and all(map(sources.kind_of, files))
    return models if is_kit else [weights]
