"""How the engine works with torch's tensors: queued on a GPU, and fetched after one wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from segrely.core.image.foreground import CroppedScans
from segrely.model.device import copies, devices
from segrely.model.passes.samples import ScanArrays


class TorchWork:
    """The `Work` of runners whose home is one of torch's devices."""

    fetched = staticmethod(copies.fetched)
    own_stream = staticmethod(copies.own_stream)
    is_out_of_memory = staticmethod(devices.is_out_of_memory)

    @staticmethod
    def taken_in(crop: CroppedScans, home: torch.device) -> ScanArrays:
        """The scans on the host, ready to go to `home`."""
        scans = ScanArrays.of(crop, torch.device("cpu"))
        return scans.pinned() if home.type == "cuda" else scans

    @staticmethod
    @contextmanager
    def queued(device: torch.device) -> Iterator[Callable[[], None]]:
        """Give a function that, after the block, waits for all that the block queued."""
        with torch.inference_mode(), devices.queued_work(device) as wait:
            yield wait
