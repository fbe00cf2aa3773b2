"""nnU-Nets on one device, which fall back on slower ways when its memory is short."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.runtime.resources import usable_cpus
from segrely.model.device import devices
from segrely.model.device.variants import CheckedNetwork, Shared, default_variant
from segrely.model.passes.members import Member
from segrely.model.passes.plan import Pass
from segrely.model.passes.runner import TiledRunner
from segrely.model.passes.samples import ScanArrays
from segrely.model.passes.slabs import PassInput
from segrely.model.passes.tiles import Network, central_tile
from segrely.schemas.predictions.records import AUTO, EAGER, FLOAT32, VARIANTS

_CPU = torch.device("cpu")

log = logging.getLogger(__name__)


class Replica(TiledRunner):
    """A copy of the members on one of torch's devices. Those with a card stay where they are."""

    def __init__(
        self,
        members: Sequence[Member],
        device: torch.device,
        variant: str,
        *,
        may_use_cpu: bool = True,
    ) -> None:
        super().__init__(members, device, variant)
        self._may_use_cpu, self._host_helps, self._all_fits = may_use_cpu, False, True
        own = {n: member.network for n, member in enumerate(members) if not member.has_card}
        self._networks = own if device == _CPU else copy.deepcopy(own)
        self._checked = self._to_check(
            [default_variant(each, device) if variant == AUTO else variant for each in own.values()]
        )
        try:
            for network in self._networks.values():
                network.to(device)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            self.back_off()

    @property
    def variant(self) -> str:
        """The way in which the networks really run."""
        return max(
            (each.variant for each in self._checked.values()), key=VARIANTS.index, default=FLOAT32
        )

    @property
    def home(self) -> torch.device:
        """The device on which whole samples lie."""
        return self.device if self._all_fits else _CPU

    def logits(self, scans: ScanArrays, passes: Sequence[Pass]) -> Iterator[torch.Tensor]:
        """For each slab along k, each pass's (head, k, j, i) on the crop."""
        if self._host_helps:
            torch.set_num_threads(usable_cpus())
        return super().logits(scans, passes)

    def check_variant(self, crop: CroppedScans) -> None:
        """Let each member choose its way by that case, and not by whichever comes first."""
        while True:
            try:
                with torch.inference_mode(), devices.selected(self.device):
                    self._choose_ways(self._inputs(ScanArrays.of(crop, self.home)))
                return
            except RuntimeError as error:
                if not (devices.is_out_of_memory(error) and self.back_off()):
                    raise

    def back_off(self) -> bool:
        """Take the next slower way. False if there is none."""
        if self._all_fits:
            self._all_fits, self._host_helps = False, self.device != _CPU
            log.warning(
                "%s is out of memory. Going on more slowly, with one member and one tile on it.",
                self.device,
            )
        elif self.device != _CPU and not self._may_use_cpu:
            cause = "it has too little free memory for one tile."
            fix = "Free it, or give the container a larger GPU."
            raise InputError(str(self.device), cause, fix)
        elif self.device != _CPU:
            log.warning(
                "%s is too small for one tile. Going on far more slowly on the CPU.", self.device
            )
            self.device = _CPU
        else:
            return False
        # A member that float16 is wrong for stays in float32.
        exact = (self.device == _CPU or each.variant == FLOAT32 for each in self._checked.values())
        self._checked = self._to_check([FLOAT32 if each else EAGER for each in exact])
        for network in self._networks.values():
            network.to(_CPU)
        torch.cuda.empty_cache()
        return True

    def _to_check(self, variants: Sequence[str]) -> dict[int, CheckedNetwork]:
        shared, are_regions = Shared(), self._members[0].heads.are_regions
        return {
            number: CheckedNetwork(network, variant, are_regions=are_regions, shared=shared)
            for (number, network), variant in zip(self._networks.items(), variants, strict=True)
        }

    @contextmanager
    def _running(self, each: Pass, own: PassInput) -> Iterator[Network]:
        """A pass's network, on the device. At its first use it is checked on its input's middle."""
        if own.member.has_card:
            yield own.member.plain_network(own.steps.spacing_mm)
            return
        network, is_visit = self._networks[each.member], self.device != self.home
        try:
            if is_visit:
                network.to(self.device)
            run = self._checked[each.member].choose(
                lambda: central_tile(own.data, own.patch_size).to(self.device),
                drops=each.dropout_seed is not None,
            )
            yield lambda tile: run(tile.to(self.device)).to(self.home)
        finally:
            if is_visit:
                network.to(self.home)
