"""Predicting each case under the corruptions, and comparing those masks with its clean one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from segrely.app.deployment.new_predictions import signal_of
from segrely.app.pipeline.case_store import ViewerCase, ViewerStore, as_rank
from segrely.app.pipeline.evaluate import read_consistent
from segrely.core import VERSION
from segrely.core.cases.scans import largest_voxel_count, read_scans
from segrely.core.image.foreground import CroppedScans, cropped
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Receipt, Resumable, fingerprint
from segrely.core.runtime.workers import worker_count
from segrely.metrics.case.records import GroundTruth
from segrely.metrics.case.viewer_data import ViewerCaseBuilder
from segrely.metrics.scores.segmentation import region_overlaps
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import RawCase
from segrely.prep.samples import display_scans, scored_foreground
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.folder import PredictionFolder
from segrely.schemas.predictions.records import Model, Prediction
from segrely.schemas.results.calibration import LOG_ODDS, Calibration, calibration_text
from segrely.schemas.results.run_records import Overlaps
from segrely.schemas.study import Study

# A case's overlaps, and its signal on the clean scan.
Measured = tuple[Overlaps, float]


def measure_stability(
    cases: Sequence[RawCase],
    clean: PredictionFolder,
    model: Model,
    study: Study,
    calibration: Calibration | None,
    signal: str,
    store: Path,
    workers: int | None,
) -> tuple[list[Measured], list[ViewerCase]]:
    """Measure each case, and return the viewer's data of the least stable too.

    `clean` holds the predictions of one predictor, and `store` what is finished.
    """
    (predictor,) = clean.predictors

    def predicted(scans: CroppedScans, name: str) -> Prediction:
        whole = model.predict(scans, name).predictions[predictor]
        return Prediction(whole.labels, whole.probabilities)

    if calibration and calibration.unit == LOG_ODDS and calibration.predictor != predictor:
        calibration = None  # Its margins are those of other maps.
    receipts, bounds = {}, calibration and calibration_text(calibration)
    for case in cases:
        settings = VERSION, case.fingerprint, model.trial, predictor, study.preparation_hash
        path = store / f"{fingerprint([], case.info.case)[:32]}.json"
        mask = clean.mask_path(predictor, case.info.case)
        key = fingerprint([], case.info.case, *settings, bounds)
        receipts[key] = Receipt(path, fingerprint([], *settings, signal), [mask])
    viewer_cases, predict = ViewerStore(store, list(receipts)), in_parent(predicted)
    viewer_cases.remove_others()
    done = {key: found for key, receipt in receipts.items() if (found := receipt.read())}
    for key in viewer_cases.lacking({key: as_rank(found["rank"]) for key, found in done.items()}):
        del done[key]
    shared = clean, predict, study, calibration, signal, viewer_cases
    jobs = [
        _StabilityJob(case, *shared, key, receipt, done.get(key))
        for case, (key, receipt) in zip(cases, receipts.items(), strict=True)
    ]
    voxels = largest_voxel_count(case.files for case in cases)
    at_once = worker_count(workers, voxels, len(study.regions))
    measured = Resumable(jobs, "cases").run("Corrupting and predicting", at_once)
    return measured, [viewer_case for shown in viewer_cases.shown() for viewer_case in shown]


@dataclass(frozen=True, eq=False)
class _StabilityJob:
    """One case's resumable work, which reads its clean prediction once."""

    case: RawCase
    clean: PredictionFolder
    predict: Callable[[CroppedScans, str], Prediction]
    study: Study
    calibration: Calibration | None
    signal: str
    viewer_cases: ViewerStore
    key: str
    receipt: Receipt
    # What the receipt holds, if the case needs no more work.
    earlier: Mapping[str, Any] | None

    @property
    def sample_count(self) -> int:
        """How many samples the case has."""
        return len(self.study.conditions)

    def finished(self) -> Measured | None:
        """What an earlier run measured, if that still holds."""
        if not self.earlier:
            return None
        signal = self.earlier["signal"]
        return self.earlier["overlaps"], math.inf if signal is None else signal

    def run(self, progress: Progress) -> Measured:
        """Predict the case under each corruption, and write its receipt."""
        name, task, scans = self.case.info.case, self.study.task, read_scans(self.case.files)
        crop, (predictor,) = cropped(scans), self.clean.predictors
        # Maps that give a signal must fit their mask, as for `flag`.
        found = read_consistent(self.clean, name, crop.grid, self.case.files.scans[0])
        prediction, overlaps = (found or {})[predictor], {}
        signal = signal_of(self.clean, self.signal, name, prediction, crop.grid)
        clean = prediction.labels.trimmed()
        pictures = partial(display_scans, crop, task, every_channel=True)
        foreground = scored_foreground(crop, task)
        truth = GroundTruth(clean, crop.grid, foreground, all_scans=pictures)
        viewer_case = ViewerCaseBuilder(name, truth, self.study, self.calibration)
        corrupter = Corrupter.for_study(scans, crop, self.study)
        for condition in progress.counting(self.study.conditions):
            if condition != CLEAN:
                sample = corrupter.under(condition)[0]
                prediction = self.predict(sample, f"{name} under {condition.name}")
                prediction = prediction.within(foreground) if task.is_of_photos else prediction
            own = region_overlaps(clean, prediction.labels, crop.grid.spacing_mm, task)
            by_region = [dice for dice, _ in own.values()]
            # A case in which nothing is found is among the first to look at.
            dice = fmean([dice for dice in by_region if dice is not None] or [0])
            overlaps[condition.name] = own
            viewer_case.add(
                condition.name, prediction, dice, predictor=predictor, region_dice=by_region
            )
        self.viewer_cases.offer(self.key, rank := viewer_case.rank_by_stability(), viewer_case)
        stored = signal if math.isfinite(signal) else None
        self.receipt.write({"overlaps": overlaps, "rank": rank, "signal": stored})
        return overlaps, signal
