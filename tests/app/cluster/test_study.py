import pytest

from segrely import app
from segrely.app.pipeline import study as studying
from tests.app.cluster import work
from tests.helpers import DEMO_ENSEMBLE


@pytest.mark.cluster
def test_shards_give_the_results_of_one_machine_even_after_a_cancel(
    kind, cohort, tmp_path, monkeypatch
):
    options = {"models": DEMO_ENSEMBLE, "study": "clean", "workers": 1}
    app.study(cohort, out=tmp_path / "here", **options)
    monkeypatch.setattr(studying, "study_batch", work.studies_but_is_cancelled_once)
    app.study(cohort, out=tmp_path / "there", **options, cluster=kind, shards=2, time="30m")
    for name in ("local/cases.csv", "local/deferral.csv", "local/results.yaml"):
        assert (tmp_path / "there" / name).read_bytes() == (tmp_path / "here" / name).read_bytes()
    logs = [path.read_text() for path in tmp_path.glob("there/local/jobs/*/*.err")]
    assert len(logs) == 3
    assert sum("Keeping 1 of 3 cases" in log for log in logs) == 1
