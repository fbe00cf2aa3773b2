"""The pretended GPU refuses what it says it does. Otherwise the tests on it would show nothing."""

import threading

import pytest
import torch

from tests.model.pretend_gpu import in_own_process, install

pytestmark = pytest.mark.slow


@in_own_process
def test_a_tensor_is_bound_to_its_card():
    gpus = install(cards=2)
    first, second = (torch.ones(4, device=f"cuda:{card}") for card in (0, 1))
    for other in (second, torch.ones(4)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    with pytest.raises(TypeError, match="to numpy"):
        first.numpy()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        first.sum().item()
    gpus.limit[1] = 20
    with pytest.raises(torch.OutOfMemoryError):
        second * 2
    del second
    assert torch.ones(4, device="cuda:1").cpu().tolist() == [1] * 4


@in_own_process
def test_a_stream_must_wait_for_the_one_that_wrote_its_input():
    gpus = install()
    side, usual = torch.cuda.Stream(), torch.cuda.current_stream()
    for wait in (
        lambda: side.wait_stream(usual),
        lambda: side.wait_event(usual.record_event()),
        lambda: usual.record_event().synchronize(),
    ):
        values = torch.ones(4, device="cuda")
        with torch.cuda.stream(side):
            with pytest.raises(RuntimeError, match="race"):
                values * 2
            wait()
            fetched = (values * 2).to("cpu", non_blocking=True)
            with pytest.raises(RuntimeError, match="race"):
                fetched.numpy()
            side.synchronize()
        assert fetched.numpy().sum() == 8

    for is_recorded in (True, False):
        values = torch.ones(4, device="cuda")
        side.wait_stream(usual)
        with torch.cuda.stream(side):
            values * 2
        if is_recorded:
            values.record_stream(side)
        del values
        assert gpus.early_frees.total() == (not is_recorded)
    gpus.early_frees.clear()

    seen = []
    with torch.cuda.stream(side):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream()))
        thread.start()
        thread.join()
        assert (seen, torch.cuda.current_stream()) == ([usual], side)
