"""The `evaluate` step: scoring a folder of predictions against labels."""

import logging
import math
from collections.abc import Collection, Generator, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from segrely.app.origins import mark, mark_of_mask, origin_of_masks
from segrely.app.pipeline.case_store import Samples, StoredCase, scoring_jobs, stored_case
from segrely.app.pipeline.label_sets import LabelledCase, LabelSet, named_as_predicted
from segrely.app.pipeline.publish import ResultsFolder, summed_overlaps
from segrely.app.pipeline.training_cases import ALLOWED, HELD_OUT, cases_to_score, of_whole_patients
from segrely.app.scoring import mask_pairs
from segrely.core.cases.case_files import is_sample_name
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import read_grid, read_shape
from segrely.core.image.many_maps import OnDemand
from segrely.core.image.volume import Array, Grid
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resuming import Origin, Resumable, fingerprint
from segrely.core.runtime.workers import worker_count
from segrely.core.task.datasets import DATASET_FILE, description_of
from segrely.core.task.labels import described_schemes, log_schemes, read_reference
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.metrics.case.records import GroundTruth, PredictedSample
from segrely.metrics.scores.plausibility import contradictions, misnested
from segrely.metrics.scores.segmentation import MISSING, UNREADABLE
from segrely.schemas.predictions.folder import (
    PROBABILITY,
    PredictionFolder,
    mask_name,
)
from segrely.schemas.predictions.map_files import most_bytes_on, npz_path
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.results.sections import Provenance
from segrely.schemas.study import Study
from segrely.schemas.tasks import require_same_orientation, task_of_predictions

log = logging.getLogger(__name__)


def evaluate_folder(
    predictions: Path,
    labels: LabelSet,
    results: ResultsFolder,
    study: Study,
    *,
    pred_scheme: Scheme | None,
    workers: int | None,
    may_be_unfinished: bool = False,
    training_cases: str | None = None,
    allow: Collection[str] = (),
) -> Path:
    """Score and publish. `training_cases` is one of the options in `training_cases.py`."""
    times = StageTimes()
    folder = PredictionFolder(
        predictions,
        study.predictors,
        pred_scheme,
        study.task,
        has_cavities=labels.has_cavities,
        may_be_unfinished=may_be_unfinished,
    )
    folder.require_made_for(study.predictor_settings)
    # Prepared samples are stored in their study's orientation, whichever model reads them.
    is_raw = all(case.samples[0].checksum is None for case in labels.cases)
    if is_raw and folder.inference and (made_for := task_of_predictions(predictions)):
        require_same_orientation(predictions, "predicted", made_for, study.task)
    labels = named_as_predicted(labels, folder, predictions)
    samples = [sample for case in labels.cases for sample in case.samples]
    # A model that wrote nothing must not escape its scores.
    if folder.masks or not may_be_unfinished:
        _report_unpaired(predictions, set(folder.masks), {s.name for s in samples}, study.task)
    for sample in samples:
        if sample.checksum is not None:
            folder.require_made_from(sample.name, sample.checksum)
    statuses = of_whole_patients(
        {c.info.case: folder.training_status([s.name for s in c.samples]) for c in labels.cases},
        {case.info.case: case.info.patient for case in labels.cases},
    )
    ways_on = f"Give {HELD_OUT} for the other cases, or {ALLOWED} to score and mark them."
    statuses = cases_to_score(statuses, training_cases, predictions, ways_on)
    labels = replace(labels, cases=[case for case in labels.cases if case.info.case in statuses])
    folder.require_all_maps(sample.name for case in labels.cases for sample in case.samples)
    mask_pairs.require_millimetres(
        (case.reference for case in labels.cases), study.convention, allow
    )
    if not folder.is_declared:
        own = labels.site.scheme
        of_first = (own,) if own else described_schemes(labels.cases[0].reference)
        _require_unambiguous(predictions, folder.scheme, of_first)
    schemes: list[Scheme] = []
    site, note_scheme = labels.site, in_parent(schemes.append)

    def entry_of(case: LabelledCase) -> StoredCase:
        names = [sample.name for sample in case.samples]
        files = [path for name in names for path in folder.files_of(name)]
        arrays = [npz_path(predictions, name) for name in names] if folder.kinds else []
        arrays += filter(None, [description_of(predictions)])
        # A larger file is refused unread, and must not be read here either.
        most_bytes = most_bytes_on(read_grid(case.reference))
        sizes = [path.stat().st_size if path.is_file() else None for path in files]
        files = [path for path, size in zip(files, sizes, strict=True) if (size or 0) <= most_bytes]
        declared = [each and sorted(each.meaning.items()) for each in (site.scheme, folder.scheme)]
        notes = [(s.checksum, folder.member_dice(s.name)) for s in case.samples]
        kinds = sorted(folder.kinds)
        settings = folder.predictors, kinds, folder.inference is None, declared, notes
        inputs = fingerprint([*files, *arrays, *case.files], sizes, settings)
        entry = stored_case(case.info, study, case.reference.name, case.raters, inputs)
        return replace(entry, seen_in_training=statuses[case.info.case])

    def open_case(case: LabelledCase) -> tuple[GroundTruth, Samples]:
        reference, scheme = read_reference(case.reference, site.scheme)
        note_scheme(scheme)
        samples = _predicted_samples(folder, case, reference.grid, times)
        return case.read_truth(reference, scheme), samples

    with results.held():
        results = results.for_origin(_origin(predictions, folder, labels))
        cases = [(entry_of(case), partial(open_case, case)) for case in labels.cases]
        jobs = scoring_jobs(cases, study, results.store, times)
        voxels = max(math.prod(read_shape(case.reference)) for case in labels.cases)
        workers = worker_count(workers, voxels, len(study.regions))
        stored = Resumable(jobs, "cases").run("Scoring", workers)
        if schemes and study.task.has_schemes:
            log_schemes(schemes)
        if not mask_pairs.is_vouched_for(predictions, pred_scheme):
            overlaps = summed_overlaps(results.store, stored)
            mask_pairs.require_fitting_labels(
                predictions, overlaps, folder.scheme, allow, is_declared=folder.is_declared
            )
        provenance = Provenance(
            study.at_site(site.min_cases),
            folder.inference,
            site.synthetic,
            labels.skipped_cases,
            labels.doubtful_cases,
        )
        return results.publish(
            stored, provenance, times, source=predictions, pred_scheme=folder.scheme
        )


def _require_unambiguous(source: Path, assumed: Scheme, of_references: Iterable[Scheme]) -> None:
    for scheme in of_references:
        is_of_dataset = scheme.source and scheme.source.name == DATASET_FILE
        if is_of_dataset and scheme.meaning != assumed.meaning:
            raise InputError(
                source,
                f"its masks declare no labels, and so are ambiguous: they may be in {assumed}, or "
                f"like the references in {scheme}.",
                f"Give --pred-scheme {assumed.name} or --pred-scheme {scheme.name}.",
            )


def read_consistent(
    folder: PredictionFolder, sample: str, grid: Grid, reference: Path
) -> Mapping[str, Prediction] | None:
    """Read a sample's predictions, and refuse maps that do not line up with their mask."""
    found = folder.read(sample, grid, reference)
    if folder.inference and folder.inference.postprocessed:
        return found

    def on_grid(crops: Mapping[str, Crop], region: str) -> Array:
        return crops[region].on_grid(grid.shape)

    for predictor, prediction in (found or {}).items():
        probabilities = prediction.maps.probabilities
        maps = OnDemand({each: partial(on_grid, probabilities, each) for each in probabilities})
        labels, voxel_mm3 = prediction.labels.on_grid(grid.shape), math.prod(grid.spacing_mm)
        for region, fault, is_certain in contradictions(labels, maps, voxel_mm3, folder.task):
            path = folder.map_path(predictor, sample, PROBABILITY, region)
            # What segrely wrote, it made from those very maps.
            if is_certain or (not folder.inference and misnested(maps, voxel_mm3, folder.task)):
                raise InputError(path, *fault)
            log.warning("%s: %s Run `segrely check`.", path, fault[0])
    return found


def _predicted_samples(
    folder: PredictionFolder, case: LabelledCase, grid: Grid, times: StageTimes
) -> Generator[PredictedSample, None, None]:
    def read(name: str) -> Mapping[str, Prediction | str]:
        try:
            with times("reading"):
                found = read_consistent(folder, name, grid, case.reference)
        except InputError as error:
            masks = [folder.mask_path(predictor, name) for predictor in folder.predictors]
            is_of_a_mask = error.source in masks or Path(error.source).parent in masks
            if not (is_of_a_mask and mask_pairs.is_unreadable(error)):
                raise
            log.warning("%s: %s It is scored as a complete failure.", error.source, error.cause)
            return dict.fromkeys(folder.predictors, UNREADABLE)
        return found or dict.fromkeys(folder.predictors, MISSING)

    for sample in case.samples:
        member_dice = folder.member_dice(sample.name)
        yield PredictedSample(sample.condition, sample.strength, read(sample.name), member_dice)


def _report_unpaired(folder: Path, written: set[str], expected: set[str], task: Task) -> None:
    if not written & expected:
        raise InputError(
            folder,
            "no mask in it is named after a sample of the labels.",
            "Give the labels of the same preparation, and name each mask after its sample, such "
            f"as {mask_name(min(expected), task)}. If their site has version 1 of the corruptions, "
            "prepare it again in a new folder, with `corruptions_version: 1` in the study file.",
        )
    if expected - written and (others := sorted(filter(is_sample_name, written - expected))):
        raise InputError(
            folder,
            f"its masks were made for another cohort: the labels have no sample {others[0]}, and "
            f"{min(expected - written)} has no mask.",
            "Give the labels of the same preparation, or predict again.",
        )
    if missing := expected - written:
        log.warning(
            "%s: %d of %d masks are missing, such as %s. Each counts as wrong everywhere, and "
            "sure of it.",
            *(folder, len(missing), len(expected), mask_name(min(missing), task)),
        )
    if extra := written - expected:
        log.warning(
            "%s: files without a reference are not scored: %d, such as %s.",
            *(folder, len(extra), min(extra)),
        )


def _origin(root: Path, folder: PredictionFolder, labels: LabelSet) -> Origin:
    masks, marks = {}, {}
    hashes = folder.inference.weight_hashes if folder.inference else ()
    for case in labels.cases:
        name, clean = case.info.case, case.samples[0]
        masks[name] = folder.masks.get(clean.name)
        marks[name] = {"reference file": mark(paths=[case.reference])}
        marks[name] |= {} if clean.checksum is None else {"scans": str(clean.checksum)}
        if masks[name] and hashes:
            marks[name]["predicted"] = mark_of_mask(folder.masks[clean.name])
    return origin_of_masks(root, masks, hashes, marks)
