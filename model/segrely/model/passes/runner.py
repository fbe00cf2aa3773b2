"""Running a sample's passes, tile by tile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle

import numpy as np

from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, Device
from segrely.model.passes.dropout import dropping
from segrely.model.passes.members import Member
from segrely.model.passes.plan import Pass
from segrely.model.passes.preprocessing import Preprocessing
from segrely.model.passes.samples import ScanArrays
from segrely.model.passes.slabs import PassInput, do_slabs_pay, in_head_order, in_turns
from segrely.model.passes.tiles import Network, tiled_logits


class TiledRunner:
    """The engine's own `Runner`. By itself it needs no torch, and runs members with cards."""

    def __init__(self, members: Sequence[Member], device: Device, variant: str | None) -> None:
        self._members, self.device, self._variant = members, device, variant

    @property
    def variant(self) -> str | None:
        """The way in which the networks really run, if that is known."""
        return self._variant

    @property
    def home(self) -> Device:
        """The device on which whole samples lie."""
        return arrays.NUMPY

    def back_off(self) -> bool:
        """Take the next slower way. False if there is none."""
        return False

    def logits(self, scans: ScanArrays, passes: Sequence[Pass]) -> Iterator[AnyArray]:
        """For each slab along k, each pass's (head, k, j, i) on the crop."""
        crop, inputs = scans.crop, self._inputs(scans)
        shape, foregrounds = crop.foreground.values.shape, dict[Preprocessing, AnyArray]()

        def input_of(each: Pass) -> AnyArray:
            steps, data = (own := inputs[each.member]).steps, own.data
            if not each.gains_and_shifts:
                return data
            if steps not in foregrounds:
                foregrounds[steps] = steps.resampled_foreground(scans)
            changes, own_sds = each.gains_and_shifts, own.member.has_card or steps.scales_to_a_range
            return steps.with_intensities(data, foregrounds[steps], changes, in_own_sds=own_sds)

        def tiled(each: Pass, data: AnyArray) -> AnyArray:
            with self._running(each, replace(own := inputs[each.member], data=data)) as run:
                return tiled_logits(run, data, own.patch_size, each.flips)

        if do_slabs_pay([inputs[each.member] for each in passes], crop):
            self._choose_ways(inputs)  # Now, since a slab's first tile is a corner, perhaps of air.
            given = {each: replace(inputs[each.member], data=input_of(each)) for each in passes}
            turns = cycle(given.values())
            yield from (
                _as_logits(slab, next(turns), shape) for slab in in_turns(given, crop, tiled)
            )
            return
        for each in passes:
            own = inputs[each.member]
            with dropping(each.dropout_seed):
                output = in_head_order(tiled(each, input_of(each)), own.member)
            yield _as_logits(own.steps.restore(output, shape, crop.grid.spacing_mm), own, shape)
            del output  # Or it would stay while the next pass runs.

    def _inputs(self, scans: ScanArrays) -> list[PassInput]:
        """Each member's input. Those with the same steps share one."""
        by_member = [member.steps_for(scans.crop) for member in self._members]
        made = {steps: steps.network_input(scans) for steps in set(by_member)}
        return [PassInput(m, s, made[s]) for m, s in zip(self._members, by_member, strict=True)]

    def _choose_ways(self, inputs: Sequence[PassInput]) -> None:
        for number, own in enumerate(inputs):
            with self._running(Pass(number), own):
                pass

    @contextmanager
    def _running(self, each: Pass, own: PassInput) -> Iterator[Network]:
        """A pass's network."""
        yield own.member.plain_network(own.steps.spacing_mm)


def _as_logits(output: AnyArray, own: PassInput, shape: tuple[int, ...]) -> AnyArray:
    """Probabilities are blended and resampled as they are, since a sure one has no logit."""
    heads = own.member.heads
    logits = heads.logits_of(output) if own.member.gives_probabilities else output
    if not own.steps.window:
        return logits
    background = heads.logits_of(np.float32(np.equal(heads.labels, 0) & (not heads.are_regions)))
    return own.steps.beyond_window(logits, shape, arrays.on_device(background, logits.device))
