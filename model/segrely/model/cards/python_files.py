"""Loading the members of a Python file that has `load_members`."""

import ast
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text
from segrely.model.cards.networks import CardedFunction, MemberFunction, Network
from segrely.schemas.cards import Card, card_path
from segrely.schemas.documents import read_settings
from segrely.schemas.parameters import AdapterParameters

# How the name of such a module starts. `adapter.main` does nothing in one.
MODULE_PREFIX = "segrely_model_"
PARAMETERS_FILE = "parameters.yaml"
WEIGHT_ENDINGS = (
    *(".pt", ".pth", ".ckpt", ".ts", ".pt2", ".safetensors", ".bin", ".onnx", ".h5", ".hdf5"),
    *(".keras", ".pb", ".tflite", ".npz", ".npy", ".pkl", ".joblib", ".msgpack"),
)
_RETURN = "Define `load_members(folder, parameters)`, which returns a list of functions."


def read_files(path: Path, card: Card) -> list[Path]:
    """The file, and what it reads: the modules and files that it names, and those of its card."""
    folder, found = path.parent, {path: None}
    texts = _texts_in(parameters_of(path))
    for pattern in card.files or ():
        is_inside = not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        matches = sorted(folder.glob(pattern)) if is_inside and Path(pattern).parts else []
        below = (each for match in matches for each in (match, *sorted(match.rglob("*"))))
        files = [each for each in below if each.is_file() and "__pycache__" not in each.parts]
        if not files:
            cause = f"{pattern!r} of its `files` matches no file in its folder."
            raise InputError(card_path(path), cause, "Correct that entry.")
        found |= dict.fromkeys(files)
    waiting = [each for each in found if each.suffix == ".py"]
    while waiting:
        for name in (*_names_in(waiting.pop()), *texts):
            with suppress(OSError, ValueError):  # Most texts are no file's name.
                if (named := folder / name).is_file() and named not in found:
                    found[named] = None
                    waiting += [named] * (named.suffix == ".py")
    return [*found, *(p for p in [folder / PARAMETERS_FILE] if p.is_file() and p not in found)]


def names_its_weights(files: list[Path], card: Card) -> bool:
    """Whether those files can be taken for all that the model's output depends on."""
    return card.files is not None or any(each.suffix.lower() in WEIGHT_ENDINGS for each in files)


def parameters_of(path: Path) -> dict[str, Any]:
    """The mapping that `load_members` gets."""
    beside = path.with_name(PARAMETERS_FILE)
    return read_settings(beside, AdapterParameters) if beside.is_file() else {}


def load_networks(path: Path, card: Card, sha256: str | None) -> list[Network]:
    """Run the file, and its `load_members`."""
    name = MODULE_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    spec = importlib.util.spec_from_loader(name, loader=None)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path.absolute())
    with _blamed(path), _importing_beside(path):
        # Compiled here, since a cached copy would miss an edit within the same second.
        exec(compile(read_text(path), module.__file__, "exec"), vars(module))
        if not callable(load := getattr(module, "load_members", None)):
            raise InputError(path, "it has no function `load_members`.", _RETURN)
        functions = load(path.absolute().parent, parameters_of(path))
    if (
        not isinstance(functions, list | tuple)
        or not functions
        or not all(map(callable, functions))
    ):
        raise InputError(path, f"`load_members` returned {repr(functions)[:60]}.", _RETURN)
    return [_network(path, card, sha256, function) for function in functions]


def with_file_card(path: Path, card: Card, function: MemberFunction) -> CardedFunction:
    """The function under the card of the file that made it, unless it brings its own."""
    if not isinstance(function, CardedFunction):
        return CardedFunction(function, card)
    if replace(card, files=None) != Card():
        fix = f"Keep `with_card`, or those keys of {card_path(path)}."
        raise InputError(path, "a member has two cards.", fix)
    return function


def _network(path: Path, card: Card, sha256: str | None, function: MemberFunction) -> Network:
    def call(*arguments: Any) -> Any:
        with _blamed(path):
            return function(*arguments)

    return Network(path, with_file_card(path, card, function).card, call, sha256)


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """Let it import its neighbours, as a script does. Another model may use the same names."""
    folder, before = path.resolve().parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    writes_caches, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_caches
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            top = name.partition(".")[0]
            if top not in before and any((folder / own).exists() for own in (top, f"{top}.py")):
                with suppress(KeyError, TypeError):
                    if Path(vars(sys.modules[name])["__file__"]).is_relative_to(folder):
                        del sys.modules[name]


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" in line {f.lineno}" for f in frames if f.filename == str(path.absolute())]
        cause = f"it fails{''.join(lines[-1:])}: {type(error).__name__}: {str(error)[:500]}"
        raise InputError(path, cause, "Mend it. --debug shows the whole traceback.") from error


def _names_in(path: Path) -> Iterator[str]:
    """Each text in a module, and the files that each of its imports could be."""
    try:
        tree = ast.parse(read_text(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(path, f"it is not valid Python: {error}.", "Mend it.") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            start, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            place = path.absolute().parents[level - 1] if level else Path()
            for alias in node.names:
                parts = f"{start}.{alias.name}".strip(".").split(".")
                for module in (place.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    yield from (f"{module}.py", str(module / "__init__.py"))


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []
