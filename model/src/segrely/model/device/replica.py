"""The members on one device, and the slower ways that they run when its memory is short."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from segrely.core.errors import InputError
from segrely.core.image.brain import CroppedScans
from segrely.core.runtime.resources import usable_cpus
from segrely.model.device.devices import is_out_of_memory
from segrely.model.device.variants import in_variant, precision_of
from segrely.model.nnunet.dropout import dropping
from segrely.model.nnunet.members import Member
from segrely.model.nnunet.passes import Pass
from segrely.model.nnunet.preprocessing import Preprocessing
from segrely.model.nnunet.tiles import Network, tiled_logits
from segrely.schemas.predictions import EAGER

CPU = torch.device("cpu")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class NetworkInputs:
    crop: CroppedScans
    # Normalised, on the host. Members with equal preprocessing share one.
    normalised: Mapping[Preprocessing, torch.Tensor]


class Replica:
    def __init__(
        self,
        members: Sequence[Member],
        device: torch.device,
        variant: str,
        *,
        may_use_cpu: bool = True,
    ) -> None:
        self._members, self.device, self._may_use_cpu = members, device, may_use_cpu
        self._variant, self._left_gpu = variant, False
        self._is_resident = True
        self._networks = [m.network if device == CPU else copy.deepcopy(m.network) for m in members]
        self._fast: list[Network] = []
        try:
            for member, network in zip(members, self._networks, strict=True):
                self._fast.append(in_variant(network.to(device), variant, member.patch_size))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.back_off()

    @property
    def variant(self) -> str:
        pairs = zip(self._fast, self._networks, strict=False)
        return self._variant if any(fast is not network for fast, network in pairs) else EAGER

    def prepare(self, crop: CroppedScans) -> NetworkInputs:
        """The host's share of the work, which need not wait for the device."""
        distinct = {member.preprocessing for member in self._members}
        tensors = {steps: steps.normalised(crop) for steps in distinct}
        if self.device.type == "cuda":
            tensors = {steps: tensor.pin_memory() for steps, tensor in tensors.items()}
        return NetworkInputs(crop, tensors)

    def logits(self, inputs: NetworkInputs, passes: Sequence[Pass]) -> Iterator[torch.Tensor]:
        """For each pass, (head, k, j, i) on the crop."""
        crop, home = inputs.crop, self.device if self._is_resident else CPU
        if self._left_gpu:
            torch.set_num_threads(usable_cpus())
        resampled = {
            steps: steps.resampled(tensor.to(home, non_blocking=True), crop.grid.spacing_mm)
            for steps, tensor in inputs.normalised.items()
        }
        brains: dict[Preprocessing, torch.Tensor] = {}
        for each in passes:
            member = self._members[each.member]
            steps = member.preprocessing
            data = resampled[steps]
            if each.gains_and_shifts:
                if steps not in brains:
                    brains[steps] = steps.resampled_brain(crop, home)
                data = steps.with_intensities(data, brains[steps], each.gains_and_shifts)
            with precision_of(self.device), dropping(each.dropout_seed):
                logits = self._tiled(each, data)
            in_order = torch.stack([logits[head] for head in member.head_order])
            yield steps.restore(in_order, crop.brain.values.shape, crop.grid.spacing_mm)

    def back_off(self) -> bool:
        """Take the next slower way. False if there is none."""
        if self._is_resident:
            self._is_resident = False
            log.warning(
                "%s is out of memory. Going on more slowly, with one member and one tile on it.",
                self.device,
            )
        elif self.device != CPU and not self._may_use_cpu:
            cause = "it has too little free memory for one tile."
            raise InputError(
                str(self.device), cause, "Free it, or give the container a larger GPU."
            )
        elif self.device != CPU:
            log.warning(
                "%s is too small for one tile. Going on far more slowly on the CPU.", self.device
            )
            self.device, self._left_gpu = CPU, True
        else:
            return False
        self._fast.clear()
        for network in self._networks:
            network.to(CPU)
        torch.cuda.empty_cache()
        return True

    def _tiled(self, each: Pass, data: torch.Tensor) -> torch.Tensor:
        network, patch_size = self._networks[each.member], self._members[each.member].patch_size
        if self._is_resident:
            chosen = self._fast[each.member] if each.dropout_seed is None else network
            return tiled_logits(chosen, data, patch_size, each.flips)
        try:
            network.to(self.device)
            return tiled_logits(
                lambda tile: network(tile.to(self.device)).to(CPU), data, patch_size, each.flips
            )
        finally:
            network.to(CPU)
