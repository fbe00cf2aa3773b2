"""A network behind a card, as a function from one array to another."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Spacing
from segrely.schemas.cards import Card

# From float32 channels and their voxel size in mm, to the heads on the same voxels.
MemberFunction = Callable[[Array, Spacing], ArrayLike]


@dataclass(frozen=True, eq=False)
class CardedFunction:
    """A function with the card that it brings along."""

    function: MemberFunction
    card: Card

    def __call__(self, scans: Array, spacing_mm: Spacing) -> ArrayLike:
        return self.function(scans, spacing_mm)


@dataclass(frozen=True, eq=False)
class Network:
    """One member, before it has met a task."""

    # Its file. None for a function.
    path: Path | None
    card: Card
    call: MemberFunction
    # Of its files and its card. None where nothing tells its weights.
    sha256: str | None = None
    # An ONNX input's lengths without the batch, with 0 for one that is free.
    shape: tuple[int, ...] | None = None
    # None where its insides are not known.
    device: str | None = None

    @classmethod
    def of(cls, function: MemberFunction) -> "Network":
        """The network of a plain function, or of one with a card."""
        _require_member(function.function if isinstance(function, CardedFunction) else function)
        return cls(
            None, function.card if isinstance(function, CardedFunction) else Card(), function
        )


def _require_member(function: Any) -> None:
    """Refuse what cannot be called as a member, such as a bare network."""
    try:
        with suppress(ValueError):  # Some built-in functions tell no signature.
            inspect.signature(getattr(function, "forward", function)).bind(None, None)
    except TypeError as error:
        cause = f"{type(function).__name__} cannot be called as `member(scans, spacing_mm)`."
        raise InputError(
            "models", cause, "Wrap it in such a function of NumPy's arrays."
        ) from error
