"""The `study` command: the three steps in one pass, with no volume written."""

import logging
from collections.abc import Sequence
from pathlib import Path

from segrely.app.case_scoring import PredictedSample, Truth, score_case
from segrely.app.case_store import CaseStore, StoredCase, stored_case
from segrely.app.options import ModelOptions
from segrely.app.publishing import ResultsFolder
from segrely.core.progress import Progress
from segrely.core.scans import largest_voxel_count
from segrely.core.schemes import Scheme
from segrely.core.timing import StageTimes
from segrely.core.workers import run_each, worker_count
from segrely.prep.corruptions import corrupt, require_current_version
from segrely.prep.display import display_scans
from segrely.prep.intake import Case, RawCase, open_cohort
from segrely.schemas.conditions import Condition
from segrely.schemas.predictions import Model
from segrely.schemas.results import Provenance
from segrely.schemas.study import Study

log = logging.getLogger(__name__)


def run_study(
    raw: Path,
    out: Path,
    model: ModelOptions,
    study: Study,
    *,
    scheme: Scheme | None,
    workers: int | None,
    labels: Path | None = None,
    skip_bad: bool = False,
) -> Path:
    require_current_version(study)
    results, times = ResultsFolder(out), StageTimes()
    with results.held():
        with times("checking"):
            site, cases = open_cohort(
                raw, labels=labels, scheme=scheme, workers=workers, skip_bad=skip_bad
            )
        with model.opener(study.estimation)(times) as engine:
            stored = study_cases(cases, engine, study, results.store, times, workers=workers)
        provenance = Provenance(
            study.at_site(site.min_cases), engine.inference, site.synthetic, site.skipped_cases
        )
        return results.publish(
            stored, provenance, times, source=model.folders[0], pred_scheme=model.scheme
        )


def study_cases(
    cases: Sequence[RawCase],
    model: Model,
    study: Study,
    store: CaseStore,
    times: StageTimes,
    *,
    workers: int | None,
) -> list[StoredCase]:
    """Each case is read once, and each of its samples is scored before the next is made."""
    stored = [stored_case(case.info, study, case.fingerprint, model.fingerprint) for case in cases]
    waiting = store.unfinished(stored)
    jobs = [job for job in zip(cases, stored, strict=True) if job[1].key in waiting]
    progress = Progress("Studying", len(jobs) * len(study.conditions), "samples")

    def predicted_sample(case: Case, name: str, condition: Condition) -> PredictedSample:
        with times("corrupting"):
            scans, strength = corrupt(case.scans, case.brain, condition, seed=study.seed)
        output = model.predict(scans, f"{name} under {condition.name}")
        with times("postprocessing"):
            output.round_as_stored(case.brain)
        return PredictedSample(condition, strength, output.predictions, output.member_dice)

    def study_case(job: tuple[RawCase, StoredCase]) -> None:
        raw_case, entry = job
        with times("reading"):
            case = raw_case.load()
            display = display_scans(case.scans, case.brain)
        conditions = progress.counting(study.conditions)
        samples = (predicted_sample(case, entry.info.case, each) for each in conditions)
        truth = Truth(case.reference, case.brain, display, case.second_rater)
        score_case(entry, truth, samples, study, store, times)

    if jobs:
        workers = worker_count(workers, largest_voxel_count([case.files for case, _ in jobs]))
        list(run_each(study_case, jobs, workers, progress))
    return stored
