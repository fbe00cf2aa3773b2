"""Making members of the engine from networks behind cards, each tried on the run's first case."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Array, Spacing
from segrely.core.task.task import Task
from segrely.model.cards import outputs
from segrely.model.cards.inputs import Inputs
from segrely.model.cards.networks import Network
from segrely.model.passes import arrays, tiles
from segrely.model.passes.arrays import AnyArray
from segrely.model.passes.members import Member, patch_for
from segrely.model.passes.preprocessing import Preprocessing
from segrely.model.passes.samples import ScanArrays, on_whole_grid
from segrely.schemas.parameters import SAME_WEIGHTS
from segrely.schemas.predictions.records import PROBABILITIES

_CHANGE, _ROUNDING = (1.1, 0.1), 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class CardMember(Member):
    """A member whose network is a function of NumPy's arrays."""

    inputs: Inputs
    # A hash of its output on the first case, and whether no other network would give that.
    trial: str
    is_telling: bool
    tile_voxels: int
    # A function's input and output on that tile, until the run asks for them.
    tried: list[tuple[Array, Array]]

    def steps_for(self, crop: CroppedScans) -> Preprocessing:
        """The preprocessing of one sample."""
        return self.inputs.steps_for(crop)

    def plain_network(self, spacing_mm: Spacing) -> tiles.Network:
        """The network for tiles of that spacing."""

        def run(tile: AnyArray) -> AnyArray:
            given = arrays.as_numpy(tile)
            if self.tried and np.array_equal(self.tried[0][0], given):
                output = self.tried.pop()[1]
            else:
                output = _called(self.inputs, given, spacing_mm, len(self.head_order))
            if self.gives_probabilities and not self.heads.are_regions:
                outputs.require_softmax(output[0], self.inputs)
            return arrays.on_device(output, tile.device)

        return run


def member_of(network: Network, name: str, task: Task, first: CroppedScans) -> CardMember:
    """Run the network on the middle of `first`, which tells its heads and finds most faults."""
    card, inputs = network.card, Inputs(network, task, network.path or Path(name))
    tile, spacing_mm = _central_tile(inputs, first)
    output = _called(inputs, tile, spacing_mm, None)
    heads, head_order = outputs.heads_of(output[0], inputs)
    return CardMember(
        checkpoint=inputs.name,
        sha256=network.sha256,
        heads=heads,
        head_order=head_order,
        mirror_axes=inputs.mirror_axes,
        has_dropout=False,
        configuration="",
        postprocessing=(),
        network=network,
        preprocessing=inputs.steps,
        patch_size=inputs.patch_size,
        multiple_of=card.multiple_of,
        gives_probabilities=card.output == PROBABILITIES,
        has_card=True,
        inputs=inputs,
        trial=hashlib.sha256(output.data).hexdigest(),
        is_telling=len(np.unique(output[0, 0])) > outputs.FEW_VALUES,
        tile_voxels=tile[0, 0].size,
        tried=[] if network.shape else [(tile, output)],
    )


def require_different(members: Sequence[Member]) -> None:
    """Stop for two members that returned the very same, or are the same ONNX file and card."""
    carded = [(n, each) for n, each in enumerate(members, start=1) if isinstance(each, CardMember)]
    for (first, ours), (second, theirs) in itertools.combinations(carded, 2):
        is_copy = ours.network.shape and ours.sha256 == theirs.sha256
        if is_copy or (ours.is_telling and ours.trial == theirs.trial):
            raise InputError(
                f"members {first} and {second}",
                "they returned the very same values, so disagreement would be understated.",
                "Load other weights for each, or leave dropout on. If you mean it, give "
                f"`allow: [{SAME_WEIGHTS}]`, or --allow {SAME_WEIGHTS}.",
            )


def require_varied_passes(member: CardMember, first: CroppedScans | None) -> None:
    """Stop if `tta` has no flips, and the network undoes its changes of intensity."""
    if member.mirror_axes or not member.is_telling or first is None:
        return
    inputs, count = member.inputs, len(member.head_order)
    plain, changed = (
        _called(inputs, *_central_tile(inputs, first, c), count) for c in (None, _CHANGE)
    )
    if np.abs(changed - plain).max() < _ROUNDING * np.abs(plain).max():
        cause = "changes of intensity do not move its output, so `tta` would find no disagreement."
        raise inputs.fault(
            cause, "the axes along which it was trained with flips, as `mirroring: [x]`"
        )


def _central_tile(
    inputs: Inputs, first: CroppedScans, change: tuple[float, float] | None = None
) -> tuple[Array, Spacing]:
    """The tile in a sample's middle, and its spacing. `change` is a gain and a shift of `tta`."""
    card = inputs.network.card
    scans = ScanArrays.of(first if card.crop else on_whole_grid(first))
    data = (steps := inputs.steps_for(scans.crop)).network_input(scans)
    if change:
        inside, changes = steps.resampled_foreground(scans), [change] * len(first.channels)
        data = steps.with_intensities(data, inside, changes, in_own_sds=True)
    patch_size = patch_for(inputs.patch_size, data.shape[1:], card.multiple_of)
    return tiles.central_tile(data, patch_size), steps.spacing_mm


def _called(inputs: Inputs, tile: Array, spacing_mm: Spacing, count: int | None) -> Array:
    """The network's output for one of the engine's tiles, which is a batch with three axes."""
    spatial = len(inputs.spatial)
    inputs.require_fitting(lengths := tile.shape[-spatial:])
    scans = np.moveaxis(tile.reshape(-1, *lengths), 0, inputs.axes.index("c"))
    # A copy, since a function may normalise in place.
    returned = inputs.network.call(np.array(scans, order="C"), tuple(spacing_mm[-spatial:]))
    return outputs.checked(returned, inputs, lengths, count).reshape(1, -1, *tile.shape[2:])
