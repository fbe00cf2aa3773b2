"""Running a sample's passes in turns, slab by slab, where whole logits would fill the memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass

from segrely.core.image.foreground import CroppedScans
from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, library_of
from segrely.model.passes.dropout import dropping
from segrely.model.passes.members import WHOLE, Member, patch_for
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
    data: AnyArray

    @property
    def patch_size(self) -> tuple[int, ...]:
        """The size of this input's tiles."""
        return patch_for(self.member.patch_size, self.data.shape[1:], self.member.multiple_of)

    @property
    def layer_voxels(self) -> int:
        """The voxels of one layer of tiles across k."""
        axis = self.steps.depth_axis[0]
        lengths: tuple[int, ...] = self.data.shape[1:]
        return math.prod(lengths) // lengths[axis] * min(self.patch_size[axis], lengths[axis])


def do_slabs_pay(inputs: Sequence[PassInput], crop: CroppedScans) -> bool:
    """Whether whole logits are large, and a layer of tiles for each pass takes less."""
    voxels = max(crop.foreground.values.size, *(math.prod(each.data.shape[1:]) for each in inputs))
    return (
        voxels * len(inputs[0].member.head_order) > _MOST_WHOLE_VALUES
        and sum(each.layer_voxels for each in inputs) < _WHOLE_COPIES * voxels
        and all(each.steps.output_resampling.is_local for each in inputs)
        and not any(each.steps.window or WHOLE in each.member.patch_size for each in inputs)
    )


def in_turns(
    inputs: Mapping[Pass, PassInput],
    crop: CroppedScans,
    logits_of: Callable[[Pass, AnyArray], AnyArray],
) -> Iterator[AnyArray]:
    """For each slab along k, each pass's logits on the crop. `logits_of` is given one tile."""
    shape, heads = crop.foreground.values.shape, len(next(iter(inputs.values())).member.head_order)
    step = math.ceil(_VALUES_IN_A_SLAB / (heads * shape[0] * shape[1]))

    def slabs_of(each: Pass, own: PassInput) -> Iterator[AnyArray]:
        # The passes take turns in one thread, and each must go on with its own draws.
        with dropping(each.dropout_seed):
            context = copy_context()

        def of_tile(tile: AnyArray) -> AnyArray:
            return in_head_order(context.run(logits_of, each, tile), own.member)

        axis, is_turned = own.steps.depth_axis
        planes = tiled_planes(of_tile, own.data, own.patch_size, axis, is_turned)
        count = own.data.shape[axis + 1]
        return own.steps.restore_slabs(planes, count, shape, crop.grid.spacing_mm, step)

    by_pass = [slabs_of(*each) for each in inputs.items()]
    return (next(slabs) for _ in range(0, shape[2], step) for slabs in by_pass)


def in_head_order(logits: AnyArray, member: Member) -> AnyArray:
    """A network's outputs in the order of the member's heads."""
    if member.head_order == tuple(range(len(logits))):
        return arrays.contiguous(logits)
    return library_of(logits).stack([logits[head] for head in member.head_order])
