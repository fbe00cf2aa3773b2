"""Running a sample's passes in turns, slab by slab, where whole logits would fill the memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass

import torch

from segrely.core.image.foreground import CroppedScans
from segrely.model.passes.dropout import dropping
from segrely.model.passes.members import Member
from segrely.model.passes.plan import Pass
from segrely.model.passes.preprocessing import Preprocessing
from segrely.model.passes.tiles import tiled_planes

# Of one pass's logits. BraTS's four heads have half of this on their whole grid.
_MOST_WHOLE_VALUES = 2**26
_VALUES_IN_A_SLAB = 2**24
# One whole pass at a time takes about so many times its logits, with the sums over the passes.
_WHOLE_COPIES = 5


@dataclass(frozen=True, eq=False)
class PassInput:
    """A pass's member, the steps that made its input, and that input."""

    member: Member
    steps: Preprocessing
    data: torch.Tensor

    @property
    def layer_voxels(self) -> int:
        """The voxels of one layer of tiles across k."""
        axis = self.steps.depth_axis[0]
        depth = self.data.shape[axis + 1]
        return self.data[0].numel() // depth * min(self.member.patch_size[axis], depth)


def do_slabs_pay(inputs: Sequence[PassInput], crop: CroppedScans) -> bool:
    """Whether whole logits are large, and a layer of tiles for each pass takes less."""
    voxels = max(crop.foreground.values.size, *(each.data[0].numel() for each in inputs))
    return (
        voxels * len(inputs[0].member.head_order) > _MOST_WHOLE_VALUES
        and sum(each.layer_voxels for each in inputs) < _WHOLE_COPIES * voxels
        and all(each.steps.output_resampling.is_local for each in inputs)
    )


def in_turns(
    inputs: Mapping[Pass, PassInput],
    crop: CroppedScans,
    logits_of: Callable[[Pass, torch.Tensor], torch.Tensor],
) -> Iterator[torch.Tensor]:
    """For each slab along k, each pass's logits on the crop. `logits_of` is given one tile."""
    shape, heads = crop.foreground.values.shape, len(next(iter(inputs.values())).member.head_order)
    step = math.ceil(_VALUES_IN_A_SLAB / (heads * shape[0] * shape[1]))

    def slabs_of(each: Pass, own: PassInput) -> Iterator[torch.Tensor]:
        # The passes take turns in one thread, and each must go on with its own draws.
        with dropping(each.dropout_seed):
            context = copy_context()

        def of_tile(tile: torch.Tensor) -> torch.Tensor:
            return in_head_order(context.run(logits_of, each, tile), own.member)

        axis, is_turned = own.steps.depth_axis
        planes = tiled_planes(of_tile, own.data, own.member.patch_size, axis, is_turned)
        count = own.data.shape[axis + 1]
        return own.steps.restore_slabs(planes, count, shape, crop.grid.spacing_mm, step)

    by_pass = [slabs_of(*each) for each in inputs.items()]
    return (next(slabs) for _ in range(0, shape[2], step) for slabs in by_pass)


def in_head_order(logits: torch.Tensor, member: Member) -> torch.Tensor:
    """A network's outputs in the order of the member's heads."""
    if member.head_order == tuple(range(len(logits))):
        return logits.contiguous()
    return torch.stack([logits[head] for head in member.head_order])
