"""A network behind a card, as a function from one array to another."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import ArrayLike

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
        return cls(
            None, function.card if isinstance(function, CardedFunction) else Card(), function
        )
