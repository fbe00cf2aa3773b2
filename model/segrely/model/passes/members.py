"""A member of an ensemble, of whatever kind."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Spacing
from segrely.model.passes.heads import Heads
from segrely.model.passes.postprocessing import Steps
from segrely.model.passes.preprocessing import Preprocessing

# In a patch's size, an axis along which the network takes the whole input.
WHOLE = 0


@dataclass(frozen=True, eq=False)
class Identity:
    """What is known of a member, whichever way it runs."""

    # Its file, or else what messages call it.
    checkpoint: Path
    # None where nothing tells its weights.
    sha256: str | None
    heads: Heads
    # For each of `heads`, the network's output that gives it.
    head_order: tuple[int, ...]
    mirror_axes: tuple[int, ...]
    has_dropout: bool
    configuration: str
    postprocessing: Steps
    has_card: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Member(Identity):
    """A member that segrely's own engine runs."""

    # An nnU-Net's is torch's module.
    network: Any
    preprocessing: Preprocessing
    patch_size: tuple[int, ...]
    # What a `WHOLE` axis is padded to a multiple of.
    multiple_of: int = 1
    gives_probabilities: bool = False

    def steps_for(self, crop: CroppedScans) -> Preprocessing:
        """The preprocessing of one sample."""
        return self.preprocessing.for_sample(crop)

    def plain_network(self, spacing_mm: Spacing) -> Callable[[Any], Any]:
        """The network for tiles of that spacing, without any tuning for a device."""
        return self.network  # type: ignore[no-any-return]


def patch_for(patch_size: Sequence[int], shape: Sequence[int], multiple_of: int) -> tuple[int, ...]:
    """The size of the tiles of an input of that shape."""
    sizes = zip(patch_size, shape, strict=True)
    return tuple(size or math.ceil(length / multiple_of) * multiple_of for size, length in sizes)


def require_same_heads(members: Sequence[Identity]) -> None:
    """Stop for members whose outputs cannot be averaged."""
    for member in members[1:]:
        if member.heads != members[0].heads:
            raise InputError(
                member.checkpoint,
                f"its outputs cannot be averaged with those of {members[0].checkpoint}: "
                "one has softmax heads and the other region heads, or their classes differ.",
                "Run them as separate studies.",
            )
