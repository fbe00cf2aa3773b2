"""What follows the network on a pretended GPU: its memory, its streams and its waits."""

from unittest import mock

import numpy as np
import pytest
import torch

from segrely.core.task.brats import BRATS
from segrely.model.device.copies import fetched
from segrely.model.opening import open_engine
from segrely.model.passes import reduction
from segrely.model.passes.heads import Heads
from tests.helpers import open_cohort
from tests.model.pretend_gpu import Event, in_own_process, install
from tests.model.stock import random_model
from tests.model.test_slabs import arrays_of, members, organs, scan_of, treat_all_as_large

pytestmark = pytest.mark.slow


@in_own_process
def test_a_sample_is_fetched_on_its_own_stream_with_few_waits_that_all_sleep(cohort, tmp_path):
    def noting_the_stream(event):
        streams.append(torch.cuda.current_stream())
        wait(event)

    raw, streams, wait = open_cohort(cohort)[0], [], Event.synchronize
    case, models = raw.load(), [random_model(tmp_path / str(n), seed=n) for n in range(2)]
    gpus = install()
    with open_engine(models, task=BRATS) as engine:
        engine.predict(case.crop, "the first, which also sends the tables")
        gpus.waits.clear()
        with mock.patch.object(Event, "synchronize", noting_the_stream):
            engine.predict(case.crop, "")
    assert not gpus.waits, gpus.waits
    # The networks, the masks with the maps, and the end of the stream's work.
    assert [each is torch.cuda.current_stream() for each in streams] == [True, False, False]


@in_own_process
def test_an_ensembles_reduction_takes_under_seven_times_the_logits():
    gpus, heads = install(), Heads(False, tuple(range(16)), organs(15)[1])
    reduction._VALUES_ON_A_GPU, air = (
        2**11,
        torch.zeros((16, 8, 8), dtype=torch.bool, device="cuda"),
    )
    ensemble = reduction.Reduction(heads, 3, air, fetched, of_logits=False, information=False)
    for _ in range(3):
        logits = torch.randn((16, *air.shape), device="cuda")
        for output in reduction.in_slabs(logits, heads):
            ensemble.add(output)
    assert gpus.peak[0] < 7 * logits.nbytes, gpus.peak[0] / logits.nbytes


@in_own_process
def test_slabs_give_the_whole_volumes_maps_on_a_gpu(tmp_path):
    (dataset, task), scans = organs(3), scan_of((22, 19, 29), (3, 5, 2.5), "RAI")
    models, gpus = members(tmp_path, dataset, {}, {}), install()
    with open_engine(models, task=task) as engine:
        expected = arrays_of(engine.predict(scans, ""))
        treat_all_as_large(pytest.MonkeyPatch(), 5000)
        found = arrays_of(engine.predict(scans, ""))
    assert gpus.work
    assert found.keys() == expected.keys()
    assert all(np.mean(found[key] != expected[key]) < 0.002 for key in found)
