"""The Triton kernels compile for real cards, which needs none."""

import pytest
import torch

from segrely.model.gpu_check import RESENC_L

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("capability", [70, 80, 90])
@pytest.mark.parametrize(("stage", "adds"), [(0, True), (4, False)])
def test_the_kernels_compile_as_they_are_launched(monkeypatch, tmp_path, capability, stage, adds):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    from segrely.model.device import kernels

    built = {}

    def compile_instead(kernel, *values, **_):
        given = dict(zip(kernel.params, values, strict=True))
        fixed = {each.name: value for each, value in given.items() if each.is_constexpr}
        types = {each.name: mangle_type(value) for each, value in given.items()}
        source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(fixed, "constexpr"), fixed)
        built[kernel.__name__] = triton.compile(source, GPUTarget("cuda", capability, 32)).asm

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", compile_instead)

    channels, (k, j, i) = RESENC_L.features[stage], (size >> stage for size in RESENC_L.patch)
    rows = torch.empty((k * j, i, channels), dtype=torch.float16, device="meta")
    norm = torch.nn.InstanceNorm3d(channels, affine=True, device="meta")
    kernels.norm_in_triton(rows, norm, rows if adds else None, 0.01)
    assert list(built) == ["_moments", "_transform"]
    for stages in built.values():
        assert f".target sm_{capability}" in stages["ptx"]
        assert stages["cubin"].startswith(b"\x7fELF")
