import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from segrely import app
from tests.training import OPTIONS, trained_once, unfinished_copy, weights_in


@pytest.mark.usefixtures("slow")
def test_a_job_gives_the_weights_of_this_process(kind, cohort, tmp_path):
    trained = trained_once(cohort)
    out = unfinished_copy(trained, tmp_path / "out", "fold1_seed1")
    app.train(cohort, out=out, **OPTIONS, cluster=kind)
    assert weights_in(out) == weights_in(trained)
    (log,) = out.glob("local/jobs/*/*.err")
    assert "Training fold 1, seed 1: 2/2 epochs" in log.read_text()


@pytest.mark.usefixtures("slurm")
def test_a_cancelled_training_resumes_to_the_weights_of_an_unbroken_one(cohort, tmp_path, caplog):
    caplog.set_level("INFO", "segrely")
    # Long enough to be still running when SLURM's kill follows its cancel.
    options = OPTIONS | {"folds": None, "seeds": 1, "epochs": 15, "steps_per_epoch": 2}
    out = tmp_path / "out"
    with ThreadPoolExecutor() as pool:
        training = pool.submit(app.train, cohort, out=out, **options, cluster="slurm", time="30m")
        while not any(out.glob("local/runs/**/checkpoint_latest.pth")) and not training.done():
            time.sleep(0.1)
        job = re.search(r"fold 0, seed 1: job (\d+)", caplog.text)[1]
        subprocess.run(["scancel", job], check=True)
        unbroken = app.train(cohort, out=tmp_path / "unbroken", **options)
        training.result()
    assert "Resuming fold 0" in "".join(path.read_text() for path in out.glob("local/jobs/*/*.err"))
    assert weights_in(out) == weights_in(unbroken) != {}
