import pytest

from segrely import app
from segrely.app.training import train as running
from tests.app.cluster import work
from tests.training import OPTIONS, trained_once, unfinished_copy, weights_in


@pytest.mark.cluster
def test_jobs_give_the_weights_of_one_machine_even_after_a_cancel(
    kind, cohort, tmp_path, monkeypatch
):
    trained = trained_once(cohort)
    undone = "nnUNet_*", "plans.json", "fold1_seed1", "fold0_seed2"
    out = unfinished_copy(trained, tmp_path / "out", *undone)
    monkeypatch.setattr(running, "_train", work.trains_but_is_cancelled_once)
    app.train(cohort, out=out, **OPTIONS, cluster=kind, time="30m")
    assert weights_in(out) == weights_in(trained)
    logs = [path.read_text() for path in out.glob("local/jobs/*/*.err")]
    assert len(logs) == 4
    assert sum("Resuming fold 1, seed 1 after epoch 1" in log for log in logs) == 1
