"""Finding the files that a Python model reads, without running it."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text
from segrely.schemas.cards import Card, card_path
from segrely.schemas.documents import read_settings
from segrely.schemas.parameters import AdapterParameters

PARAMETERS_FILE = "parameters.yaml"
WEIGHT_ENDINGS = (
    *(".pt", ".pth", ".ckpt", ".ts", ".pt2", ".safetensors", ".bin", ".onnx", ".h5", ".hdf5"),
    *(".keras", ".pb", ".tflite", ".npz", ".npy", ".pkl", ".joblib", ".msgpack"),
)


def read_files(path: Path, card: Card) -> list[Path]:
    """The file, the modules that it imports, and its card's `files` or else those it names."""
    folder, found = path.parent, {path: None}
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
        modules, texts = _names_in(waiting.pop())
        texts = [*texts, *_texts_in(parameters_of(path))] if card.files is None else []
        for named in (folder / name for name in (*modules, *texts)):
            if _exists(named) and named not in found:
                found[named] = None
                waiting += [named] * (named.suffix == ".py")
    return [*found, *(p for p in [folder / PARAMETERS_FILE] if p.is_file() and p not in found)]


def names_its_weights(files: list[Path], card: Card) -> bool:
    """Whether those files can be taken for all that the model's output depends on.

    Without the card's word, nothing may hint at further weights, as `f"fold{n}.pt"` does.
    """
    if card.files is not None:
        return True
    folder, modules = files[0].parent, (each for each in files if each.suffix == ".py")
    texts = [text for each in modules for text in _names_in(each)[1]]
    hinted = {folder / text for text in (*texts, *_texts_in(parameters_of(files[0])))}
    named_folders = (each for each in folder.iterdir() if each in hinted and each.is_dir())
    beside = (each for own in (folder, *named_folders) for each in own.iterdir())
    weights = {each for each in (*hinted, *beside) if is_of_weights(each)}
    return bool(weights) and weights <= set(files)


def is_of_weights(path: Path) -> bool:
    """Whether its name ends as that of saved weights does."""
    return path.name.lower().endswith(WEIGHT_ENDINGS)


def parameters_of(path: Path) -> dict[str, Any]:
    """The mapping that `load_members` gets."""
    beside = path.with_name(PARAMETERS_FILE)
    return read_settings(beside, AdapterParameters) if beside.is_file() else {}


def _names_in(path: Path) -> tuple[list[str], list[str]]:
    """The files that each import of a module could be, and each text in it."""
    modules, texts = list[str](), list[str]()
    try:
        tree = ast.parse(read_text(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(path, f"it is not valid Python: {error}.", "Mend it.") from error
    in_paths = {n.right for n in ast.walk(tree) if isinstance(n, ast.BinOp) and _joined(n)[1:]}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in in_paths:
            texts.append(node.value)
        elif isinstance(node, ast.BinOp) and len(parts := _joined(node)) > 1:
            texts.append("/".join(parts))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            start, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            place = path.absolute().parents[level - 1] if level else Path()
            for alias in node.names:
                parts = f"{start}.{alias.name}".strip(".").split(".")
                for module in (place.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    modules += [f"{module}.py", str(module / "__init__.py")]
    return modules, texts


def _joined(node: ast.expr) -> list[str]:
    """The texts at the end of a path such as `folder / "runs" / "best.pt"`."""
    match node:
        case ast.BinOp(left, ast.Div(), ast.Constant(str(text))):
            return [*_joined(left), text]
    return []


def _exists(path: Path) -> bool:
    with suppress(OSError, ValueError):  # Most texts are no file's name.
        return path.is_file()
    return False


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []
