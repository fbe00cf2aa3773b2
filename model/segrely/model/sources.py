"""What `--model` may name: nnU-Net's folders and zips, ONNX files, Python files and functions."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import PathLike, sha256_of
from segrely.core.runtime.resuming import fingerprint
from segrely.model.cards import onnx_files, python_files, python_models
from segrely.model.cards.networks import MemberFunction, Network
from segrely.model.nnunet import folders
from segrely.schemas.cards import Card, card_path, read_card
from segrely.schemas.cohort.training import MemberSplit

ONNX, PYTHON = ".onnx", ".py"
ModelSource = Path | MemberFunction
# As the public functions take them.
Models = PathLike | MemberFunction | Sequence[PathLike | MemberFunction]

log = logging.getLogger(__name__)


def sources_of(models: Models) -> tuple[ModelSource, ...]:
    """Make sources of one model or many, and refuse a file of no known kind."""
    given = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    sources = tuple(Path(m) if isinstance(m, str | os.PathLike) else m for m in given)
    if not sources:
        raise InputError("--model", "no model was given.", "Give an nnU-Net, ONNX or Python model.")
    for path in (each for each in sources if isinstance(each, Path) and not each.is_dir()):
        if kind_of(path) and not path.is_file():
            raise InputError(path, "no such file.", "Check the path.")
        if not kind_of(path) and path.suffix.lower() in (*python_files.WEIGHT_ENDINGS, ".yaml"):
            raise InputError(
                path,
                "it is no whole model.",
                "Give an nnU-Net's results folder, an ONNX file, or a Python file that loads "
                "these weights (docs/other-models.md).",
            )
    return sources


def kind_of(source: ModelSource) -> str | None:
    """`ONNX`, or `PYTHON` for a file or function. None for an nnU-Net."""
    if not isinstance(source, Path):
        return PYTHON
    ending = source.suffix.lower()
    return ending if ending in (ONNX, PYTHON) and not source.is_dir() else None


def nnunets_in(sources: Sequence[ModelSource]) -> list[Path]:
    """The sources that are nnU-Net's folders or zips."""
    return [each for each in sources if isinstance(each, Path) and not kind_of(each)]


def name_of(source: ModelSource) -> Path:
    """What a message calls it."""
    return source if isinstance(source, Path) else Path("models")


@contextmanager
def unpacked(sources: Sequence[ModelSource]) -> Iterator[list[ModelSource]]:
    """Give the sources, with each zip replaced by a temporary folder."""
    with folders.unpacked(nnunets_in(sources)) as opened:
        in_turn = iter(opened)
        yield [each if kind_of(each) else next(in_turn) for each in sources]


def find_splits(sources: Sequence[ModelSource]) -> list[tuple[Path, MemberSplit | None]]:
    """The cases that each nnU-Net's members saw, and None for each other model."""
    with unpacked(sources) as opened:
        known = folders.find_splits(own) if (own := nnunets_in(opened)) else []
    return [*known, *((name_of(each), None) for each in sources if kind_of(each))]


def card_beside(path: Path) -> Card:
    """The card of an ONNX or Python file."""
    return read_card(path, is_needed=kind_of(path) == ONNX)


def files_of(path: Path) -> list[Path]:
    """All that an ONNX or Python file needs to run: itself first, and its card last."""
    card = card_path(path)
    return [*_read_by(path, card_beside(path)), *[card] * card.is_file()]


def weight_hashes(sources: Sequence[ModelSource]) -> list[str]:
    """The hashes of the models' weights, without loading them. Empty if some are not known."""
    others = [
        _hash_of(each) if isinstance(each, Path) else None for each in sources if kind_of(each)
    ]
    if None in others:
        return []
    with unpacked(sources) as opened, ThreadPoolExecutor() as pool:
        checkpoints = folders.find_checkpoints(own) if (own := nnunets_in(opened)) else []
        return [*pool.map(sha256_of, checkpoints), *map(str, others)]


def networks_of(source: ModelSource, device: str) -> list[Network]:
    """Load the members of a model that is no nnU-Net."""
    if not isinstance(source, Path):
        return [Network.of(source)]
    if kind_of(source) == ONNX:
        return [onnx_files.open_network(source, card_beside(source), _hash_of(source), device)]
    if sha256 := _hash_of(source):
        log.info("%s is known by %s.", source, listed([each.name for each in files_of(source)]))
    else:
        log.info("%s: its weights are unnamed. Its card's `files` can list them.", source)
    return python_models.load_networks(source, card_beside(source), sha256)


def _read_by(path: Path, card: Card) -> list[Path]:
    if kind_of(path) == ONNX:
        return onnx_files.weight_files(path)
    return [each for each in python_files.read_files(path, card) if each != card_path(path)]


def _hash_of(path: Path) -> str | None:
    """None where its weights may lie in further files."""
    card = card_beside(path)
    is_whole = kind_of(path) == ONNX or python_files.names_its_weights(_read_by(path, card), card)
    return hash_of_files(path) if is_whole else None


def hash_of_files(path: Path) -> str:
    """A hash of the files that a model is known to read, and of its card's values."""
    _, *others = _read_by(path, card := card_beside(path))
    usual = Card().as_fields()
    stated = sorted((key, value) for key, value in card.as_fields().items() if value != usual[key])
    by_name = {Path(os.path.relpath(p, path.parent)).as_posix(): sha256_of(p) for p in others}
    return fingerprint([], sha256_of(path), by_name, stated)
