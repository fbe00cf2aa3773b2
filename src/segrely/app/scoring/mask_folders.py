"""Scoring a folder of masks against a folder of references."""

import logging
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from segrely.app.origins import mark, origin_of_masks
from segrely.app.scoring import mask_pairs
from segrely.app.scoring.mask_pairs import (
    Scoring,
)
from segrely.app.scoring.pairing import is_loose, pair_files
from segrely.app.scoring.raters import rater_scores, with_rater_counts
from segrely.core.cases.case_files import DEFAULT_POPULATION, FIELD_OF_VIEW, CaseFiles
from segrely.core.cases.field_of_view import read_field_of_view
from segrely.core.cases.quality import DATED_NAMES, refusals
from segrely.core.cases.structure_folders import masks_among
from segrely.core.errors import InputError, listed, raise_together
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import image_stem, read_grid, without_originals
from segrely.core.image.headers import require_same_grid
from segrely.core.image.volume import Array, Grid
from segrely.core.runtime.files import files_under
from segrely.core.runtime.outputs import output_file
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.resuming import Origin
from segrely.core.runtime.workers import run_in_processes, worker_count
from segrely.core.task.brats import BRATS, ENHANCING_TUMOUR, QU_ENDINGS
from segrely.core.task.labels import LabelMap
from segrely.core.task.schemes import BRATS2021, BRATS2023, Scheme, schemes_of_edition
from segrely.metrics.scores import segmentation
from segrely.metrics.scores.plausibility import label_overlaps, no_overlaps
from segrely.metrics.scores.qu_brats import WORST_SCORES
from segrely.metrics.scores.segmentation import (
    MISSING,
    UNREADABLE,
)
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort.doubts import warnings_without_scans
from segrely.schemas.cohort.levels import as_value, renamed
from segrely.schemas.cohort.site_files import CaseInfo, read_cohort, read_site
from segrely.schemas.parameters import LOOSE_PAIRS
from segrely.schemas.predictions.folder import mask_name
from segrely.schemas.prepared import (
    PREPARATION_FILE,
    foreground_path,
    has_cavities,
    raters_of,
    read_index,
)
from segrely.schemas.tables import write_table

_BESIDE_MASKS = rf"(?i).*({'|'.join(QU_ENDINGS.values())}|[-_]brain_?mask)"
_BESIDE_BRATS_MASKS = rf"{_BESIDE_MASKS}|.*[-_](t1[nc]?|t1ce|t2[wf]?|flair)"
# Of its reference, a mask of another case seldom finds this much.
_LEAST_SHARED = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """One reference to score, with its prediction if it has one."""

    case: str
    reference: Path
    prediction: Path | None
    population: str
    scoring: Scoring
    field_of_view: Path | None = None
    further_raters: Mapping[int, Path] = field(default_factory=dict)
    # Each further column of `cohort.csv`, with the case's cell.
    factors: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class _Scored:
    """A case's rows, and what the checks of the whole folder need of it."""

    rows: list[dict[str, Any]]
    grid: Grid
    schemes: list[Scheme]
    overlaps: Array
    map_scale: str | None = None
    is_partial: bool = False


def score_folders(
    references: Path,
    predictions: Path,
    scoring: Scoring,
    *,
    out: Path | None,
    workers: int | None,
    allow_training_cases: bool,
) -> dict[str, Any]:
    """Score all pairs, and return the summary, with the rows of the table under `cases`."""
    if out and (out.is_dir() or out.suffix.lower() != ".csv"):
        raise InputError(out, "it is not the name of a CSV file.", "Give --out FILE.csv.")
    jobs, unpaired = _jobs(references, predictions, scoring)
    if not allow_training_cases:
        mask_pairs.require_held_out(predictions, [job.prediction for job in jobs])
    saving = output_file(out, _origin(predictions, jobs)) if out else None
    outcomes = _run(jobs, workers)
    raise_together(predictions, [each for each in outcomes if isinstance(each, InputError)])
    scored = [each for each in outcomes if isinstance(each, _Scored)]
    for side, name in enumerate(("references", "predictions") if scoring.task.has_schemes else ()):
        if (jobs[0].scoring.scheme, scoring.pred_scheme)[side] is None:
            _require_one_inferred_scheme(jobs, scored, side)
        used = Counter(str(each.schemes[side]) for each in scored if len(each.schemes) > side)
        counts = ", ".join(f"{scheme} ({count})" for scheme, count in used.items())
        log.info("Label schemes of the %s: %s", name, counts)
    read = [(j, each) for j, each in zip(jobs, scored, strict=True) if len(each.schemes) > 1]
    if LOOSE_PAIRS not in scoring.allow:
        _require_right_pairs(predictions, read)
    if read and (first := read[0][0].prediction):
        overlaps = np.sum([each.overlaps for _, each in read], axis=0)
        job, own = read[0]
        job.scoring.require_fitting(predictions, (job.reference, first), overlaps, own.schemes[1])
    mask_pairs.require_one_scale(predictions, {each.map_scale for each in scored})
    for job, each in zip(jobs, scored, strict=True):
        if mask_pairs.warn_of_spacing(job.reference, each.grid, scoring.convention):
            break
    if partial := [job.case for job, each in zip(jobs, scored, strict=True) if each.is_partial]:
        log.info("Only partly annotated: %s. %s", listed(partial), segmentation.PARTLY_SCORED)
    rows = with_rater_counts([row for each in scored for row in each.rows])
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if "qu_score" in columns:
        _penalise_without_maps(rows)
    rows = [{column: row.get(column, math.nan) for column in columns} for row in rows]
    further = {job.case: {renamed(n, columns): cell for n, cell in job.factors} for job in jobs}
    blank = {name: "" for cells in further.values() for name in cells}
    rows = [row | blank | further[row["case"]] for row in rows]
    if out and saving:
        with saving:
            written = (row | {name: as_value(row[name]) for name in blank} for row in rows)
            write_table(out, [*columns, *blank], written)
    statuses = Counter(status for each in scored for status in {r["status"] for r in each.rows})
    return {
        "convention": scoring.convention,
        "n": len(jobs),
        MISSING: statuses[MISSING],
        UNREADABLE: statuses[UNREADABLE],
        "unpaired": len(unpaired),
        "summary": {
            r: _summary([row for row in rows if row["region"] == r]) for r in scoring.task.regions
        },
        "cases": rows,
    }


def _origin(predictions: Path, jobs: list[_Job]) -> Origin:
    marks = {job.case: {"reference file": mark(paths=[job.reference])} for job in jobs}
    return origin_of_masks(predictions, {job.case: job.prediction for job in jobs}, marks=marks)


def _jobs(references: Path, predictions: Path, scoring: Scoring) -> tuple[list[_Job], list[Path]]:
    site = read_site(references, task=scoring.task, needs_scheme=scoring.scheme is None)
    found = find_cases(references, scoring.task, references="alone", patterns=site.patterns)
    cases = found.complete_cases()
    paths = {case.name: case.reference for case in cases}
    no_mask = _BESIDE_BRATS_MASKS if scoring.task.has_named_channels else _BESIDE_MASKS
    masks = [
        path
        for path in without_originals(list(files_under(predictions)))
        if (stem := image_stem(path.name, scoring.task.is_of_photos))
        and (stem in paths or not re.fullmatch(no_mask, stem))
        and path.relative_to(predictions).parts[0] != "maps"
    ]
    paired, unpaired = pair_files(paths, masks_among(masks, scoring.task), predictions)
    if not paired:
        raise InputError(
            predictions,
            f"no mask in it is named after a reference of {references}.",
            f"Name each after its case, such as {mask_name(min(paths), scoring.task)}.",
        )
    if unpaired:
        log.warning("Not scored, as no reference fits: %s", listed([p.name for p in unpaired]))
    if missing := sorted(paths.keys() - paired.keys()):
        log.warning("Scored as complete failures, as they have no prediction: %s", listed(missing))
    scoring = replace(scoring, scheme=scoring.scheme or site.scheme)
    scoring = scoring.for_files(predictions, paired.values())
    views = {case.name: case.paths.get(FIELD_OF_VIEW) for case in cases}
    raters = {case.name: case.further_raters for case in cases}
    if (references / PREPARATION_FILE).is_file():
        index = read_index(references)[1]
        samples = [sample for case in index for sample in case]
        if scoring.task.is_of_photos:
            views |= {s.name: foreground_path(references, c[0].name) for c in index for s in c}
        raters |= {s.name: raters_of(references, c[0].name) for c in index for s in c}
        infos = {sample.name: sample.info for sample in samples}
        if has_cavities(references):
            scoring = replace(scoring, has_cavities=True)
    else:
        warnings = {case.name: warnings_without_scans(case) for case in cases}
        raise_together(references, refusals(warnings, site.accept))
        population = scoring.population or site.population
        # No score here depends on the patients.
        read = read_cohort(
            [references], list(paths), scoring.task, population, [DATED_NAMES], are_labelled=True
        )
        infos = {info.case: info for info in read}
    jobs = []
    for case, path in paths.items():
        info = infos.get(case, CaseInfo(case, case, "", DEFAULT_POPULATION, ""))
        population = scoring.population or info.population
        own = views[case], raters[case], info.factors
        jobs.append(_Job(case, path, paired.get(case), population, scoring, *own))
    return jobs, unpaired


def _run(jobs: Sequence[_Job], workers: int | None) -> list[_Scored | InputError]:
    """Score in order, in processes: threads would queue for Python between short NumPy calls."""
    count = min(worker_count(workers) if workers else usable_cpus(), len(jobs))
    progress = Progress("Scoring", len(jobs), "cases")

    def scored_or_refused(job: _Job) -> _Scored | InputError:
        outcome: _Scored | InputError
        try:
            outcome = _scored(job)
        except InputError as problem:
            outcome = problem
        progress.advance()
        return outcome

    return run_in_processes(scored_or_refused, jobs, count, progress)


def _scored(job: _Job) -> _Scored:
    reference, task = job.scoring.read_reference(job.reference), job.scoring.task
    view = _field_of_view(job, reference)
    reference = _within(reference, view)
    grid, (true,) = reference.grid, mask_pairs.cropped(reference)
    scored = _Scored([], grid, [reference.scheme], no_overlaps(task))
    labels: Array | str = MISSING
    predicted: Crop | None = None
    filtered: dict[str, dict[str, float]] = {}
    if job.prediction:
        try:
            mask = job.scoring.read_prediction(job.prediction, job.reference, reference)
        except InputError as error:
            if not (
                Path(error.source).is_relative_to(job.prediction)
                and mask_pairs.is_unreadable(error)
            ):
                raise
            log.warning("%s: %s It is scored as a complete failure.", error.source, error.cause)
            labels = UNREADABLE
        else:
            seen = _within(mask, view)
            (true, labels), predicted = mask_pairs.cropped(reference, seen), seen.crop
            schemes = [reference.scheme, mask.scheme]
            scored = replace(scored, schemes=schemes, overlaps=label_overlaps(true, labels, task))
            if task.is_brats:
                filtered, scale = mask_pairs.qu_brats_scores(
                    job.reference, reference, job.prediction, mask, job.scoring.allow
                )
                scored = replace(scored, map_scale=scale)
    by_region = segmentation.scores_for_tables(
        true,
        labels,
        spacing_mm=grid.spacing_mm,
        image_shape=grid.shape,
        convention=job.scoring.convention,
        population=job.population,
        task=task,
    )
    if reference.ignored:
        by_region = {region: segmentation.by_voxels_alone(own) for region, own in by_region.items()}
    rated = rater_scores(job.reference, reference, job.further_raters, predicted, view, task)
    by_region = segmentation.without_unlabelled(by_region, reference.unlabelled, task)
    files = {"reference": job.reference.name, "prediction": job.prediction and job.prediction.name}
    rows = [
        {"case": job.case, "region": region, "status": scores["status"]}
        | task.units.keyed(scores)
        | rated.get(region, {})
        | {**filtered.get(region, {}), "population": job.population, **files, "format_version": 1}
        for region, scores in by_region.items()
    ]
    return replace(scored, rows=rows, is_partial=reference.ignored is not None)


def _field_of_view(job: _Job, reference: LabelMap) -> Crop | None:
    if (path := job.field_of_view) is None:
        return None
    require_same_grid(path, read_grid(path), job.reference, reference.grid)
    return read_field_of_view(CaseFiles(job.case, {FIELD_OF_VIEW: path}, job.scoring.task))


def _within(labels: LabelMap, field_of_view: Crop | None) -> LabelMap:
    if field_of_view is None:
        return labels
    inside = labels.crop.values * field_of_view.within(labels.crop.box)
    return replace(labels, crop=Crop(inside, labels.crop.origin).trimmed())


def _require_right_pairs(predictions: Path, read: Sequence[tuple[_Job, _Scored]]) -> None:
    """Stop unless the masks bear out those pairs that the names leave unsure."""
    loose = [
        (job, each.overlaps)
        for job, each in read
        if job.prediction and each.overlaps.any() and is_loose(job.case, job.prediction)
    ]
    apart = [job for job, own in loose if own[:, :-1].sum() < _LEAST_SHARED * own.sum()]
    if len(apart) > len(loose) / 2:
        raise InputError(
            predictions,
            f"{len(apart)} of the {len(loose)} masks that pair by a part of their name hardly "
            f"touch their reference, such as {apart[0].prediction} with {apart[0].case}. They may "
            "be of other cases.",
            f"Name each after its case. If the pairs are right, give --allow {LOOSE_PAIRS}.",
        )


def _require_one_inferred_scheme(
    jobs: Sequence[_Job], scored: Sequence[_Scored], side: int
) -> None:
    """Stop where some files enhance in 3 and others in 4, which is then more likely a cavity."""
    volume = ("reference_volume_mm3", "predicted_volume_mm3")[side]
    inferred = {
        each.schemes[side].name: path
        for job, each in zip(jobs, scored, strict=True)
        if (path := (job.reference, job.prediction)[side]) and not schemes_of_edition(path)
        if each.rows[BRATS.regions.index(ENHANCING_TUMOUR)][volume]
        and not each.schemes[side].source
    }
    if BRATS2021.name in inferred and BRATS2023.name in inferred:
        cause = f"it has the label 4 where {inferred[BRATS2023.name]} has 3, so 4 is ambiguous."
        fix = f"Give {('--scheme', '--pred-scheme')[side]}, and number all masks alike."
        raise InputError(inferred[BRATS2021.name], cause, fix)


def _penalise_without_maps(rows: Sequence[dict[str, Any]]) -> None:
    """Give cases without maps the worst scores, or leaving out a bad one's would raise the mean."""
    lacking = [row for row in rows if "qu_score" not in row]
    for row in lacking:
        row |= WORST_SCORES
    if cases := sorted({row["case"] for row in lacking}):
        log.warning("Given the worst QU-BraTS values, as they have no maps: %s", listed(cases))


def _summary(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    summary = {}
    for name, first in rows[0].items():
        if isinstance(first, int | float) and name != "format_version":
            values = [row[name] for row in rows if not math.isnan(row[name])]
            summary[name] = {
                "n": len(values),
                "mean": statistics.fmean(values) if values else math.nan,
                "sd": statistics.stdev(values) if len(values) > 1 else math.nan,
                "median": statistics.median(values) if values else math.nan,
            }
    return summary
