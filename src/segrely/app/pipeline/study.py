"""The `study` command: the three steps in one pass, with no volume written."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from segrely.app.cluster.settings import Cluster
from segrely.app.origins import origin_of_cohort
from segrely.app.pipeline.case_store import (
    CaseStore,
    Samples,
    StoredCase,
    scoring_jobs,
    stored_case,
)
from segrely.app.pipeline.label_sets import ground_truth
from segrely.app.pipeline.options import ModelOptions
from segrely.app.pipeline.prepare import warn_of_kept_version
from segrely.app.pipeline.publish import ResultsFolder, summed_overlaps
from segrely.app.pipeline.training_cases import Batch, in_shards, members_of, plan_batches
from segrely.app.scoring.mask_pairs import require_fitting_labels, require_millimetres
from segrely.core.cases.scans import largest_voxel_count
from segrely.core.errors import InputError
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resuming import Resumable
from segrely.core.runtime.workers import worker_count
from segrely.core.task.schemes import scheme_of_task
from segrely.metrics.case.records import GroundTruth, PredictedSample
from segrely.model.opening import marks_of
from segrely.prep.corruptions.corrupter import Corrupter, require_current_version
from segrely.prep.intake.cohort import Case, RawCase, RawCohort, examine_cohort
from segrely.schemas.documents import read_record, validate
from segrely.schemas.predictions.records import Inference, Model
from segrely.schemas.results.sections import PROVENANCE_FILE, Provenance, ProvenanceFile
from segrely.schemas.study import Study, study_from_document

_CASES_PER_SHARD = 25

log = logging.getLogger(__name__)


def run_study(
    cohort: RawCohort,
    out: Path,
    model: ModelOptions,
    study: Study,
    *,
    workers: int | None,
    training_cases: str | None = None,
    cluster: Cluster | None = None,
    shards: int | None = None,
) -> Path:
    """Study a cohort, and return its results file. For `training_cases`, see that module."""
    require_current_version(study)
    results, times = ResultsFolder(out), StageTimes()
    with results.held():
        study = _as_studied_before(study, results)
        members = members_of(model, training_cases)
        with times("checking"):
            findings = examine_cohort(cohort, workers)
            accepted = findings.accept()
            findings.require_one_meaning(study)
            batches = plan_batches(accepted, model, members, training_cases, workers)
        studied = [case for batch in batches for case in batch.cases]
        run = [each for batch in batches for each in batch.model.sources]
        weights = marks_of(run, model.task, studied[0].files)
        results = results.for_origin(origin_of_cohort(findings, studied, weights))
        allow = model.run_options.allow
        references = (case.files.reference for batch in batches for case in batch.cases)
        require_millimetres(references, study.convention, allow)
        work = partial(study_batch, study=study, store=results.store, workers=workers)
        if cluster is None:
            outcomes = [work(batch, times=times) for batch in batches]
        else:
            from segrely.app.cluster.jobs import run_jobs

            if not cluster.gpus and model.device != "cpu":
                log.warning("The jobs ask for no GPU. For one each, give --gpus 1.")
            count = shards or math.ceil(sum(len(b.cases) for b in batches) / _CASES_PER_SHARD)
            jobs = {
                f"shard {n}": partial(work, b) for n, b in enumerate(in_shards(batches, count), 1)
            }
            with times("waiting for the cluster"):
                outcomes = list(run_jobs(jobs, cluster, out / results.local / "jobs").values())
        site, inference = findings.site, _merged([inference for _, inference in outcomes])
        provenance = Provenance(
            study.at_site(site.min_cases),
            inference,
            site.synthetic,
            len(findings.bad),
            findings.doubtful_cases,
        )
        stored = [case for cases, _ in outcomes for case in cases]
        overlaps = summed_overlaps(results.store, stored)
        scheme = model.scheme or scheme_of_task(study.task)
        require_fitting_labels(model.name, overlaps, scheme, allow)
        return results.publish(
            stored, provenance, times, source=model.name, pred_scheme=model.scheme
        )


def _as_studied_before(study: Study, results: ResultsFolder) -> Study:
    """The study with the corruptions' version of earlier results, so that they still pool."""
    path, kept = results.root / results.local / PROVENANCE_FILE, study
    with suppress(InputError):  # A missing or damaged file is written anew.
        document = validate(read_record(path, ProvenanceFile).study, "study", path)
        kept = study.continuing(study_from_document(document, path))
    if kept != study:
        require_current_version(kept)
        warn_of_kept_version(results.root, kept, study)
    return kept


def study_batch(
    batch: Batch,
    *,
    study: Study,
    store: CaseStore,
    workers: int | None,
    times: StageTimes | None = None,
) -> tuple[list[StoredCase], Inference]:
    """Load a batch's model and study its cases, going on from the last finished one."""
    times = times or StageTimes()
    with batch.model.opener(study.predictor_settings)(times, batch.cases[0].files) as engine:
        stored = study_cases(batch.cases, engine, study, store, times, workers=workers)
    marked = [replace(c, seen_in_training=batch.seen_in_training.get(c.info.case)) for c in stored]
    return marked, engine.inference


def _merged(inferences: Sequence[Inference]) -> Inference:
    """One record for all batches: folds differ in their weights, and shards perhaps in device."""
    if len({(each.device, each.variant) for each in inferences}) > 1:
        log.warning("The cases ran on different devices or variants. The results name the first.")
    distinct = dict.fromkeys(each.weight_hashes for each in inferences)
    return replace(inferences[0], weight_hashes=tuple(h for hashes in distinct for h in hashes))


def study_cases(
    cases: Sequence[RawCase],
    model: Model,
    study: Study,
    store: CaseStore,
    times: StageTimes,
    *,
    workers: int | None,
) -> list[StoredCase]:
    """Predict and score cases, each read once, and one sample at a time."""
    predict = in_parent(model.predict)  # The workers are forked later, and the model stays here.

    def samples(case: Case, name: str) -> Samples:
        corrupter = Corrupter.for_study(case.scans, case.crop, study)
        for condition in study.conditions:
            with times("corrupting"):
                scans, strength = corrupter.under(condition)
            output = predict(scans, f"{name} under {condition.name}")
            yield PredictedSample(condition, strength, output.predictions, output.member_dice)
            del output  # Or its maps would stay in memory while the next are made.

    def open_case(raw_case: RawCase) -> tuple[GroundTruth, Samples]:
        with times("reading"):
            case = raw_case.load()
            truth = ground_truth(case.reference, case.further_raters, case.crop, study.task)
        return truth, samples(case, raw_case.info.case)

    # Nothing shows that unnamed weights are those of a finished run, so only a stopped one goes on.
    mark = model.fingerprint or (model.trial, store.published())
    stored = [stored_case(case.info, study, case.fingerprint, mark) for case in cases]
    openers = [partial(open_case, case) for case in cases]
    jobs = scoring_jobs(list(zip(stored, openers, strict=True)), study, store, times)
    workers = worker_count(
        workers, largest_voxel_count(case.files for case in cases), len(study.regions)
    )
    return Resumable(jobs, "cases").run("Studying", workers)
