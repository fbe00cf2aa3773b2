"""The `check` command: all problems of a raw cohort or of a predictions folder, at once."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np

from segrely.app.pipeline.label_sets import open_labels
from segrely.app.scoring.mask_pairs import is_vouched_for, require_fitting_labels
from segrely.core.cases.case_files import REFERENCE, CaseFiles
from segrely.core.cases.photo_folders import are_grey, photos_in
from segrely.core.cases.scans import grid_of, read_scans
from segrely.core.cases.structure_folders import predicted_structures
from segrely.core.errors import InputError, collect_errors, listed, raise_together
from segrely.core.image.foreground import foreground_of
from segrely.core.image.formats import image_stem, is_photo, read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.nifti import packed
from segrely.core.image.probability_codes import as_fractions
from segrely.core.image.volume import Array, Volume
from segrely.core.runtime.files import PathLike
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.workers import map_cases, worker_count
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.metrics.scores import plausibility
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import Findings, RawCohort, examine_cohort
from segrely.prep.intake.search import find_cases, holds_scans
from segrely.prep.intake.unmatched_files import holds_labels
from segrely.prep.phantoms import BRATS_SHAPE
from segrely.schemas.cohort.level_review import review_factors
from segrely.schemas.cohort.site_files import has_site_file
from segrely.schemas.predictions.folder import (
    DISAGREEMENT,
    MANIFEST,
    MAP_KINDS,
    MAPS,
    PROBABILITY,
    PredictionFolder,
    mask_name,
    written_predictors,
)
from segrely.schemas.predictions.records import LOGITS
from segrely.schemas.predictors import DROPOUT, ENSEMBLE, MIRRORED, SINGLE, TTA, kind_of, passes_in
from segrely.schemas.prepared import LABELS, has_cavities, is_prepared
from segrely.schemas.study import Study
from segrely.schemas.tasks import resolve_task

# Measured on real cases: the masks and maps of `single` and `ensemble`, per prepared byte, with
# as many regions as channels.
_PREDICTED_PER_PREPARED = 0.8
# Of a ResEnc-L on a whole brain in float32, summed over the cores: see docs/measurements.md.
_SECONDS_PER_PASS = 25

log = logging.getLogger(__name__)


def holds_predictions(folder: Path, task: Task, has_labels: bool = False) -> bool:
    """Tell predictions from a cohort. With `has_labels`, images that are no masks are scans."""
    if (folder / MAPS / MANIFEST).is_file():
        return True
    if not folder.is_dir() or has_site_file(folder) or holds_scans(folder, task):
        return False
    if predicted_structures(folder, task):
        return True
    images = (path for path in folder.iterdir() if image_stem(path.name, task.is_of_photos))
    if (first := min(images, default=None)) and is_photo(first):
        are_masks = (folder / MAPS).is_dir() or holds_labels(first, task)
        if not are_masks and are_grey([first], folder):
            log.info(
                "%s: it is checked as a cohort. If it holds probabilities, give --data.", folder
            )
        return are_masks
    if first and has_labels:
        return len(np.unique(read_volume(first).stored)) <= len(task.labels) + 2
    return (folder / MAPS).is_dir() or first is not None


def check_cohort(cohort: RawCohort, study: Study, workers: int | None) -> str:
    """Read a raw cohort, and raise all its problems or return a summary with an estimate."""
    findings = examine_cohort(cohort, workers, references="optional")
    unlabelled = [case.info.case for case in findings.good if REFERENCE not in case.files.paths]
    can_prepare = len(unlabelled) < len(findings.good)
    estimate = _estimate(findings, study, worker_count(workers)) if can_prepare else ""
    try:
        cases = findings.accept()
        findings.require_one_meaning(study)
    except InputError:
        if estimate:
            log.info("Cases without a problem: %d. %s", len(findings.good), estimate)
        raise
    infos = [case.info for case in cases]
    levels, strays = review_factors(infos, study.listed_factors, study.min_cases)
    warnings = len(strays) + sum(len(each.warnings) for each in findings.inspections.values())
    counts = {"Bad cases to be skipped": len(findings.bad), "Warnings to look into": warnings}
    besides = "".join(f" {what}: {count}." for what, count in counts.items() if count)
    lines = [f"No problem in {len(cases)} cases.{besides}", *levels, *strays, estimate]
    if not can_prepare:
        lines.append(
            "None has a reference. `audit`, `predict` and `preview` need none. `study` and "
            "`prepare` do: if you have them, give --labels, or `patterns` in site.yaml. Without "
            "them, swapped scans cannot be found, so look at each sequence yourself."
        )
    elif unlabelled:
        lines.append(
            "These cases have no reference, so `study` and `prepare` need --skip-bad to leave "
            f"them out: {listed(unlabelled)}"
        )
    return "\n".join(filter(None, lines))


def _estimate(findings: Findings, study: Study, workers: int) -> str:
    """Word the time and disk of `prepare`, from a trial on the median case's last condition."""
    inspections = [findings.inspections[case.info.case] for case in findings.good]
    by_size = sorted(range(len(inspections)), key=lambda at: inspections[at].foreground_voxels)
    typical = inspections[median := by_size[len(by_size) // 2]]
    case, started = findings.good[median].load(), time.monotonic()
    scans, _ = Corrupter.for_study(case.scans, case.crop, study).on_grid(study.conditions[-1])
    corrupted_bytes = sum(len(packed(scan)) for scan in scans)
    sample_seconds = time.monotonic() - started
    clean_bytes = sum(len(packed(scan)) for scan in case.scans)
    cases = sum(each.foreground_voxels for each in inspections) / typical.foreground_voxels
    # Each case is read twice: to check it, and to corrupt it.
    seconds = cases * (len(study.conditions) * sample_seconds + 2 * typical.seconds)
    seconds /= min(workers, usable_cpus(), len(inspections))
    prepared = cases * (clean_bytes + (len(study.conditions) - 1) * corrupted_bytes)
    predicted = prepared * _PREDICTED_PER_PREPARED * (len(study.regions) / len(study.task.roles))
    samples = len(inspections) * len(study.conditions)
    # Only of a BraTS scan is it known that it is one tile.
    passes = samples * _passes(study.predictor_settings.predictors)
    on_a_cpu = study.task.has_schemes * (
        " Without a GPU, three networks of the paper's size are projected to take "
        f"{timedelta(seconds=passes * _SECONDS_PER_PASS)} of CPU time in float32, which the cores "
        "share."
    )
    return (
        f"Estimated time and disk for {samples} samples: "
        f"`prepare` takes about {timedelta(seconds=max(round(seconds), 1))} here and writes "
        f"{_size(prepared)}. `predict` writes about {_size(predicted)} for an ensemble, and shows "
        f"its time once it runs. `study` writes no volumes.{on_a_cpu}"
    )


def _passes(names: Sequence[str], members: int = 3) -> int:
    """The passes that these predictors take for a tile. `single` shares the ensemble's first."""
    plain, mirrored = (
        members if ENSEMBLE + end in names else int(SINGLE + end in names) for end in ("", MIRRORED)
    )
    drawn = (passes_in(name) or members for name in names if kind_of(name) in (TTA, DROPOUT))
    return plain + 8 * mirrored + sum(drawn)


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"


def check_predictions(
    folder: Path,
    data: Path | None,
    pred_scheme: Scheme | None,
    workers: int | None,
    task_file: PathLike | None = None,
    *,
    labels: Path | None = None,
    scheme: Scheme | None = None,
    allow: Collection[str] = (),
) -> str:
    """Read every mask and map, and raise all their problems or return a summary."""
    # Pictures tell a task of their own.
    folders = [data] if data else [each for each in [labels or folder] if photos_in(each)]
    task = resolve_task(task_file, cases=folders, predictions=folder, reads_site=False)
    is_treated = data is not None and has_cavities(data.absolute().parent / LABELS)
    wanted = written_predictors(folder)
    predictions = PredictionFolder(folder, wanted, pred_scheme, task, has_cavities=is_treated)
    if not predictions.masks:
        raise InputError(folder, "it holds no scan and no mask.", "Give cases, or predictions.")
    cases = find_cases(data, task, references="unread").complete_cases() if data else []
    inputs = {case.name: case for case in cases}
    if data is None:
        log.info("Without --data, the masks are not compared with their scans.")
    problems = [
        InputError(
            folder / mask_name(name, task), "it is missing.", "Write a mask for every sample."
        )
        for name in inputs.keys() - predictions.masks.keys()
    ]
    example = task.file_names[task.regions[0]]
    fix = f"Name it maps/PREDICTOR/SAMPLE-probability-{example}.nii.gz, as in docs/other-models.md."
    problems += [InputError(path, "it would not be read.", fix) for path in predictions.unread()]

    references = _references(data, labels, scheme, task)
    if not references:
        log.info("Without references, what the masks' labels mean is not checked.")

    def problems_of(sample: str) -> tuple[list[InputError], Array]:
        found: list[InputError] = []
        overlaps = plausibility.no_overlaps(task)
        if inputs and sample not in inputs:
            cause = f"{data} has no sample of this name."
            found.append(InputError(predictions.masks[sample], cause, "Rename or remove it."))
        for predictor in predictions.predictors:
            path = predictions.mask_path(predictor, sample)
            with collect_errors(found):
                mask = predictions.read_mask(predictor, sample)
                _check_maps(predictions, predictor, sample, mask, found)
                _require_in_place(path, mask, inputs.get(sample))
                if sample in references and path == predictions.masks[sample]:
                    reference = read_reference(*references[sample])[0]
                    require_same_grid(path, mask.grid, references[sample][0], reference.grid)
                    overlaps = plausibility.label_overlaps(reference.stored, mask.stored, task)
        return found, overlaps

    outcomes = map_cases("Checking", problems_of, predictions.masks, workers, "samples")
    problems += [problem for found, _ in outcomes for problem in found]
    if not is_vouched_for(folder, pred_scheme):
        overlaps = np.sum([own for _, own in outcomes], 0)
        read_as, is_declared = predictions.scheme, predictions.is_declared
        with collect_errors(problems):
            require_fitting_labels(folder, overlaps, read_as, allow, is_declared=is_declared)
    raise_together(folder, sorted(problems, key=str))
    kinds = sorted({kind for _, kind in predictions.kinds})
    maps = f"maps of {', '.join(kinds)}" if kinds else "no maps"
    ties = predictions.has_8_bit_maps * " They have 8 bits, so `evaluate` reports their ties."
    return f"No problem in {len(predictions.masks)} masks, with {maps}.{ties}"


def _references(
    data: Path | None, labels: Path | None, scheme: Scheme | None, task: Task
) -> dict[str, tuple[Path, Scheme | None]]:
    """Find each clean sample's, with its scheme. Without `labels`, those with the scans, if any."""
    if data and not labels and is_prepared(beside := data.resolve().parent / LABELS):
        labels = beside
    with suppress(*() if labels else (InputError,)):
        if folder := labels or data:
            found = open_labels(folder, None, scheme, task)
            return {c.samples[0].name: (c.reference, found.site.scheme) for c in found.cases}
    return {}


def _check_maps(
    folder: PredictionFolder, predictor: str, sample: str, mask: Volume, found: list[InputError]
) -> None:
    """Add to `found` the faults of a sample's maps, alone and against its mask."""
    mask_path, probabilities = folder.mask_path(predictor, sample), {}
    path_of = partial(folder.map_path, predictor, sample)
    is_their_mean = not folder.inference or folder.inference.average != LOGITS
    for kind in (kind for kind in MAP_KINDS if (predictor, kind) in folder.kinds):
        readers = folder.map_readers(predictor, sample, kind, mask.grid, mask_path)
        for region, read in readers.items():
            path = path_of(kind, region)
            with collect_errors(found):
                values = as_fractions(read().on_grid(mask.grid.shape))
                fault = plausibility.coarseness(values, has_8_bits=folder.has_8_bit_maps)
                if kind == PROBABILITY:
                    probabilities[region] = values
                elif kind == DISAGREEMENT and region in probabilities and is_their_mean:
                    fault = fault or plausibility.impossible_spread(probabilities[region], values)
                if fault:
                    raise InputError(path, *fault)
    if not (folder.inference and folder.inference.postprocessed):
        voxel_mm3 = math.prod(mask.grid.spacing_mm)
        faults = plausibility.contradictions(mask.stored, probabilities, voxel_mm3, folder.task)
        found += [InputError(path_of(PROBABILITY, region), *fault) for region, fault, _ in faults]


def _require_in_place(path: Path, mask: Volume, case: CaseFiles | None) -> None:
    if case is not None:
        require_same_grid(path, mask.grid, case.scans[0], grid_of(case, case.task.roles[0]))
        if case.task.is_of_photos:
            return  # Black pixels count, and what lies outside a field of view is cut off.
        foreground = foreground_of(read_scans(case))
        if fault := plausibility.misplacement(mask.stored, foreground):
            raise InputError(path, *fault)
    elif mask.grid.shape == BRATS_SHAPE[::-1]:
        cause = f"its grid ({mask.grid}) is that of BraTS with its axes in reverse order."
        raise InputError(path, cause, "Transpose (z, y, x) arrays before nibabel saves them.")
