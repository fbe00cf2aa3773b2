"""Running a Python file that has `load_members`."""

import hashlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text
from segrely.model.cards.networks import CardedFunction, MemberFunction, Network
from segrely.model.cards.python_files import parameters_of
from segrely.schemas.cards import Card, card_path

# How the name of such a module starts. `adapter.main` does nothing in one.
MODULE_PREFIX = "segrely_model_"
_RETURN = "Define `load_members(folder, parameters)`, which returns a list of functions."


def load_networks(path: Path, card: Card, sha256: str | None) -> list[Network]:
    """Run the file, and its `load_members`."""
    name = MODULE_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    spec = importlib.util.spec_from_loader(name, loader=None)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path.absolute())
    with _blamed(path), (neighbours := _Neighbours(path)).importable():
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
    return [_network(path, card, sha256, function, neighbours) for function in functions]


def with_file_card(path: Path, card: Card, function: MemberFunction) -> CardedFunction:
    """The function under the card of the file that made it, unless it brings its own."""
    if not isinstance(function, CardedFunction):
        return CardedFunction(function, card)
    if replace(card, files=None) != Card():
        fix = f"Keep `with_card`, or those keys of {card_path(path)}."
        raise InputError(path, "a member has two cards.", fix)
    return function


def _network(
    path: Path, card: Card, sha256: str | None, function: MemberFunction, neighbours: "_Neighbours"
) -> Network:
    def call(*arguments: Any) -> Any:
        with _blamed(path), neighbours.importable():
            return function(*arguments)

    return Network(path, with_file_card(path, card, function).card, call, sha256)


class _Neighbours:
    """The modules beside a model's file. It imports them as a script does, and nothing else does.

    Another model, or the caller, may have modules of the same names.
    """

    def __init__(self, path: Path) -> None:
        self._folder, self._modules = path.resolve().parent, dict[str, Any]()
        regular = (
            *self._folder.glob("*.py"),
            *(p.parent for p in self._folder.glob("*/__init__.py")),
        )
        self._shadowing = {each.stem for each in regular} - {"segrely", *sys.stdlib_module_names}
        self._names = self._shadowing | {p.name for p in self._folder.iterdir() if p.is_dir()}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Let the block import them."""
        others = self._taken()
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._folder))
        # A cached copy would miss an edit within the same second.
        writes_caches, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            self._modules = self._taken()
            sys.dont_write_bytecode = writes_caches
            sys.path.remove(str(self._folder))
            sys.modules.update(others)

    def _taken(self) -> dict[str, Any]:
        """Take the modules of those names out of `sys.modules`."""
        tops = {name for name in self._names & sys.modules.keys() if self._is_own(name)}
        names = [name for name in sys.modules if name.partition(".")[0] in tops] if tops else []
        return {name: sys.modules.pop(name) for name in names}

    def _is_own(self, name: str) -> bool:
        # A folder without __init__.py gives way to an installed package.
        places = vars(sys.modules[name]).get("__path__", ())
        return name in self._shadowing or str(self._folder / name) in places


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
        fix = "Mend it. --debug shows the whole traceback."
        if re.search("(?i)size|shape", str(error)):
            fix += " If a network needs certain sizes, give its card a `patch` or `multiple_of`."
        raise InputError(path, cause, fix) from error
