"""A member of an ensemble, of whatever kind."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from segrely.model.passes.heads import Heads
from segrely.model.passes.postprocessing import Steps
from segrely.model.passes.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Identity:
    """What is known of a member, whichever way it runs."""

    checkpoint: Path
    sha256: str
    heads: Heads
    # For each of `heads`, the network's output that gives it.
    head_order: tuple[int, ...]
    mirror_axes: tuple[int, ...]
    has_dropout: bool
    configuration: str
    postprocessing: Steps


@dataclass(frozen=True, eq=False)
class Member(Identity):
    """A member that segrely's own engine runs."""

    network: nn.Module
    preprocessing: Preprocessing
    patch_size: tuple[int, ...]
