"""A processor with bfloat16, on any machine."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.nn import functional

from segrely.model.device import cpu_layers


def _as_the_instructions_do(convolve):
    """They multiply bfloat16 exactly, sum in float32, and round once."""

    def pretended(input, weight, bias, *settings):
        assert input.dtype == weight.dtype
        assert bias is None or bias.dtype == weight.dtype
        shift = None if bias is None else bias.float()
        return convolve(input.float(), weight.float(), shift, *settings).to(input.dtype)

    return pretended


@contextmanager
def bfloat16_processor():
    """Where the processor has the instructions, they run."""
    with ExitStack() as stack:
        if not cpu_layers.has_bfloat16():
            for owner, name in ((torch, "mkldnn_convolution"), (functional, "conv_transpose3d")):
                pretended = _as_the_instructions_do(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, pretended))
        has_it = mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", return_value=True)
        stack.enter_context(has_it)
        yield
