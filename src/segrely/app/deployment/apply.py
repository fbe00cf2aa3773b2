"""The `apply` command: bounds, ranges and scaled probabilities, and what each mask's note says."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from segrely.app.deployment import new_predictions
from segrely.app.deployment.monitoring import period_of
from segrely.app.deployment.new_predictions import joined
from segrely.app.origins import origin_of_predictions, stored_origin
from segrely.app.pipeline.options import scheme_option
from segrely.app.pipeline.predict import require_sound_headers
from segrely.core.errors import InputError, collect_errors
from segrely.core.image.formats import read_grid
from segrely.core.image.nifti import write_volume
from segrely.core.image.probability_codes import map_volume
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.workers import map_cases
from segrely.core.task.descriptions import task_in_field
from segrely.core.task.task import Task
from segrely.metrics.recalibration import bounds
from segrely.metrics.recalibration.bounds import (
    Ranges,
    RangesRow,
)
from segrely.metrics.recalibration.drift import baseline_of, of_calibrated_patients
from segrely.metrics.scores.masks import region_masks
from segrely.report.audit.history import NEAR_ALARM, alarm_in_words, drift_notes
from segrely.report.common import guarantees
from segrely.schemas.documents import read_record
from segrely.schemas.predictions import folder as files
from segrely.schemas.predictions.folder import MANIFEST, MAPS, written_predictors
from segrely.schemas.predictions.mask_notes import BOUND_KINDS, MaskKind, MaskNote, write_mask
from segrely.schemas.predictions.records import Manifest, Prediction
from segrely.schemas.predictors import ENSEMBLE, SINGLE, kind_of, primary
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results.calibration import (
    INNER,
    LOG_ODDS,
    OUTER,
    VOLUME,
    Calibration,
    read_calibration,
)
from segrely.schemas.results.history import Period
from segrely.schemas.tables import as_cell, write_cells

# In README.txt. Where it stands, that file does not vouch for a mask without a note.
SELF_DESCRIBING = "Each mask's header says what it is, with its guarantee and its model."
_NO_GUARANTEE = "no guarantee"
_UNLIKE = f"{_NO_GUARANTEE}: the audit finds this cohort unlike the calibration's"
_UNTESTED = (
    "These predictions lack the maps that the test for drift reads. So it did not run, and an "
    "empty note is no sign that the cases are like the calibration's."
)
RANGES_FILE, NOTES_FILE = "ranges.csv", "README.txt"
BY_REGION, CALIBRATED = "regions", "calibrated"
_ENTRIES = (RANGES_FILE, NOTES_FILE, INNER, OUTER, BY_REGION, CALIBRATED)
_COLUMNS = ("case", "region", *Ranges._fields, "note", "format_version")
# It lies among probabilities that must not be scaled a second time.
_MARKER = f"{files.MAPS}/.calibrated"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionNotes:
    """What a folder's manifest tells of one predictor's masks."""

    manifest: Manifest | None
    predictor: str

    @classmethod
    def of(cls, folder: Path, predictor: str = "") -> Self:
        """Read what is known of a predictor's masks: by default, those at the folder's top."""
        if not (path := folder / MAPS / MANIFEST).exists():
            return cls(None, "")
        manifest = read_record(path, Manifest)
        written = written_predictors(folder)
        return cls(manifest, (written and predictor) or primary(written or manifest.passes))

    def note(self, case: str) -> MaskNote:
        """The note of a case's predicted mask."""
        if self.manifest is None or case not in self.manifest.samples:
            return MaskNote("prediction")
        hashes = self.manifest.weight_hashes
        # The folds of a cross-validation run one at a time, and are one model.
        uses_all = kind_of(self.predictor) == ENSEMBLE or len(hashes) != self.manifest.members
        return MaskNote(
            "prediction",
            predictor=self.predictor,
            weight_hashes=tuple(sorted(hashes)) if uses_all else hashes[:1],
            scans_checksum=self.manifest.samples[case]["checksum"],
        )


def bound_note(
    predicted: MaskNote, kind: MaskKind, percent: float, guarantee: str, remarks: Mapping[str, str]
) -> MaskNote:
    """The note of an inner or outer mask. `remarks` are the case's notes in `ranges.csv`."""
    level = f"{percent:g}%"
    if any(f"{_NO_GUARANTEE}:" in remark for remark in remarks.values()):
        level, guarantee = _NO_GUARANTEE, ""
    elif any(_NO_GUARANTEE in remark for remark in remarks.values()):
        level = f"unverified {level}"  # It holds on a condition, which the remark gives.
    remarks = {region: remark for region, remark in remarks.items() if remark}
    return replace(predicted, kind=kind, level=level, guarantee=guarantee, remarks=remarks)


def apply_calibration(
    predictions: Path,
    calibration: Path,
    out: Path,
    *,
    pred_scheme: str | None,
    workers: int | None,
    period: Period | None = None,
) -> list[RangesRow]:
    """Write each case's bounds and ranges, and return the latter.

    `period` is the test for drift, if it has been run.
    """
    fitted = read_calibration(calibration)
    task = task_in_field(fitted.task, calibration)
    folder, unnamed = _opened(predictions, fitted, task, pred_scheme)
    if any(predictions.resolve().is_relative_to(out.resolve() / entry) for entry in _ENTRIES):
        cause = f"writing to {out} would replace it."
        raise InputError(predictions, cause, "Choose another output folder.")
    predicted = PredictionNotes.of(predictions, folder.predictors[0])
    output = OutputFolder(
        out,
        ".written-apply.json",
        origin_of_predictions(predictions, folder),
        main_file=RANGES_FILE,
        older_origin=lambda: stored_origin(out / RANGES_FILE),
    )
    output.check(_ENTRIES)
    period = period or period_of(predictions, folder, baseline_of(fitted), workers)
    caveat = joined(_UNLIKE * bool(period and period.less_stable), unnamed)
    fitted_on = of_calibrated_patients(period, baseline_of(fitted))
    job = _Application(folder, fitted, out, predicted, caveat, drift_notes(period), fitted_on)
    with locked(out):
        output.claim(_ENTRIES)
        if fitted.unit == LOG_ODDS:
            write_atomically(out / CALIBRATED / _MARKER, "")
        by_case = map_cases("Applying", job.run, folder.expected_samples(), workers)
        write_atomically(out / NOTES_FILE, _notes(fitted, folder.task, job.caveat, period))
        rows = [row for own in by_case for row in own]
        cells = (
            (r.case, r.region, *r.ranges.in_units(task.units), r.note, FORMAT_VERSION) for r in rows
        )
        columns = list(map(task.units.column, _COLUMNS))
        write_cells(out / RANGES_FILE, columns, (map(as_cell, each) for each in cells))
    guarantees.log_statements(fitted)
    return rows


def _opened(
    root: Path, fitted: Calibration, task: Task, pred_scheme: str | None
) -> tuple[files.PredictionFolder, str]:
    """Open predictions that fit the calibration, with the note of `require_same_model`."""
    if (root / _MARKER).exists():
        cause = "its probabilities are calibrated already."
        raise InputError(root, cause, "Give the predictions as the model wrote them.")
    new_predictions.require_same_task(root, task)
    written = files.written_predictors(root) or (SINGLE,)
    # A calibration of masks alone is of the mask that the model submits.
    predictor = fitted.predictor if fitted.unit == LOG_ODDS else primary(written)
    wanted = [predictor] if predictor in written else written
    folder = files.PredictionFolder(root, wanted, scheme_option(pred_scheme, "--pred-scheme"), task)
    if not folder.masks:
        raise InputError(root, "it holds no mask.", "Give the --out of `segrely predict`.")
    if fitted.unit == LOG_ODDS and (predictor, files.PROBABILITY) not in folder.kinds:
        cause = f"it has no probabilities of the predictor {predictor}, as the calibration had."
        raise InputError(
            root, cause, f"{new_predictions.AS_CALIBRATED} Or calibrate on masks alone."
        )
    if fitted.unit == LOG_ODDS:
        new_predictions.require_same_bits(
            root, has_8_bits=folder.has_8_bit_maps, was_fitted_on_8_bits=fitted.eight_bit_maps
        )
    if folder.inference is None:  # Otherwise `predict` has judged the scans' headers.
        grids = {}
        for path in folder.masks.values():
            with collect_errors([]):  # A damaged mask gets an empty row.
                grids[path] = read_grid(path)
        require_sound_headers(root, grids, is_turned=False)
    own = folder.inference.as_fields() if folder.inference else None
    return folder, new_predictions.require_same_model(root, own, predictor, fitted.inference)


@dataclass(frozen=True)
class _Application:
    """The work on each case of one folder of predictions."""

    folder: files.PredictionFolder
    calibration: Calibration
    out: Path
    predicted: PredictionNotes
    # What holds for every case.
    caveat: str
    # By case, what the test for drift says of it.
    drift: Mapping[str, str]
    # The cases of the calibration's own patients.
    fitted_on: Collection[str]

    def run(self, case: str) -> list[RangesRow]:
        """Write a case's images, and return its rows."""
        drift, nothing = self.drift.get(case, ""), Ranges(*[math.nan] * 4)
        if isinstance(found := new_predictions.read_prediction(self.folder, case), str):
            log.warning("%s: its mask is %s, so it gets no masks and no ranges.", case, found)
            note = joined(drift, f"the mask is {found}", self.caveat)
            return [RangesRow(case, region, nothing, note) for region in self.calibration.regions]
        prediction, stored = found
        if self.calibration.unit == LOG_ODDS:
            self._write_probabilities(case, prediction, stored)
        else:
            prediction = Prediction(prediction.labels)
        if drift in ("", NEAR_ALARM):
            return self._bound(case, prediction, stored)
        grid, rows = stored.reoriented("LPS"), []
        masks = region_masks(
            prediction.labels.trimmed(), grid.shape, grid.spacing_mm, self.folder.task
        )
        for region, own in masks.items():
            volume_ml = int(np.count_nonzero(own.mask.values)) * math.prod(grid.spacing_mm) / 1000
            rows.append(RangesRow(case, region, nothing._replace(volume_ml=volume_ml), drift))
        return rows

    def _bound(self, case: str, prediction: Prediction, stored: Grid) -> list[RangesRow]:
        grid, inner, outer, rows = stored.reoriented("LPS"), {}, {}, []
        task, labels = self.folder.task, prediction.labels.trimmed()
        maps, voxel_mm3 = prediction.probabilities or {}, math.prod(grid.spacing_mm)
        for region, own in region_masks(labels, grid.shape, grid.spacing_mm, task).items():
            mask, fitted, probability = own.mask, self.calibration.regions[region], maps.get(region)
            inner[region], outer[region] = bounds.inner_and_outer(
                mask, probability, grid, fitted, task.grid_step
            )
            layers = np.zeros(grid.shape, np.uint8, order="F")
            for layer in (outer[region], mask, inner[region]):
                layers[layer.box] += layer.values
            name = files.mask_name(case, task, f"-{task.file_names[region]}")
            _write(self.out / BY_REGION / name, layers, stored, self._mask_note(case, "layers"))
            ranges = bounds.region_ranges(
                mask, probability, voxel_mm3, fitted, task.small_volume_ml
            )
            useless = bounds.useless_bounds(mask, inner[region], outer[region], ranges, fitted)
            rows.append(RangesRow(case, region, ranges, self._note(case, region, useless)))
        for name, painted in (
            (INNER, bounds.inner_labels(inner, labels, task).on_grid(grid.shape)),
            (OUTER, bounds.outer_labels(outer, labels, task).on_grid(grid.shape)),
        ):
            note = self._mask_note(case, "outer" if name == OUTER else "inner", rows)
            _write(self.out / name / files.mask_name(case, task), painted, stored, note)
        return rows

    def _mask_note(self, case: str, kind: MaskKind, rows: Sequence[RangesRow] = ()) -> MaskNote:
        predicted, alpha = self.predicted.note(case), self.calibration.alpha
        if kind not in BOUND_KINDS:
            return replace(predicted, kind=kind)
        said = guarantees.promises(alpha)[kind], guarantees.scope(self.calibration)
        guarantee = self.folder.task.worded(" ".join([*said, guarantees.VOIDED]))
        remarks = {row.region: row.note for row in rows}
        return bound_note(predicted, kind, 100 * (1 - alpha), guarantee, remarks)

    def _write_probabilities(self, case: str, prediction: Prediction, stored: Grid) -> None:
        """Write the scaled maps and the mask as a folder of predictions, for `evaluate`."""
        root, shape = self.out / CALIBRATED, stored.reoriented("LPS").shape
        (predictor,), maps = self.folder.predictors, prediction.probabilities or {}

        def map_of(region: str) -> Array:
            temperature = self.calibration.regions[region].temperature.value or 1.0
            return bounds.scaled(maps[region], temperature).on_grid(shape)

        for region, values in bounds.nested_maps(map_of, self.folder.task):
            name = self.folder.task.file_names[region]
            _write(files.map_path(root, predictor, case, files.PROBABILITY, name), values, stored)
        note = self._mask_note(case, "prediction")
        name = files.mask_name(case, self.folder.task)
        _write(root / name, prediction.labels.on_grid(shape), stored, note)

    def _note(self, case: str, region: str, useless: Sequence[str]) -> str:
        if case in self.folder.seen_in_training:
            return joined(new_predictions.SEEN_IN_TRAINING, self.caveat)
        said = ", ".join(guarantees.BOUND_NAMES[name] for name in useless)
        weaker = "" if VOLUME in useless else guarantees.weaker_volume(self.calibration, region)
        reach = guarantees.reach(self.calibration)
        lacking, drift = said and f"{guarantees.NO_BOUND}: {said}", self.drift.get(case, "")
        own = new_predictions.IN_CALIBRATION * (case in self.fitted_on)
        note = joined(lacking, weaker, reach, own, self.caveat, drift)
        return self.folder.task.worded(note)


def _write(path: Path, values: Array, stored: Grid, note: MaskNote | None = None) -> None:
    """Write an image of LPS order in the orientation of the prediction's file."""
    volume = Volume(values, stored.reoriented("LPS")).reoriented(stored.axis_codes)
    if note:
        write_mask(path, volume, note)
    else:
        write_volume(path, map_volume(volume.stored, volume.grid), is_smooth=True)


def _notes(calibration: Calibration, task: Task, note: str, period: Period | None) -> str:
    shared = bounds.shared_label(task)
    lines = [
        *([alarm_in_words(period), ""] if period and period.alarm_at else []),
        *([] if period else [_UNTESTED, ""]),
        *([f"For all these cases, there is {note}.", ""] if note else []),
        *guarantees.statements(calibration),
        "",
        f"In {INNER}/ and {OUTER}/, a region is these labels:",
        *(f"  {name}: {', '.join(map(str, own))}" for name, own in task.region_labels.items()),
        f"In {OUTER}/, the label {shared} marks voxels that may have any of several labels. Count "
        "it in every region, or the guarantee is void.",
        f"{BY_REGION}/ has each region on its own: 1 and above is the outer mask, 2 and above the "
        "prediction, and 3 the inner mask.",
        f"With {guarantees.NO_BOUND}, an outer mask may be the whole image, and an inner mask "
        "empty. In a label map, that spreads to the regions that hold it or lie in it, so use "
        f"{BY_REGION}/ for those.",
        SELF_DESCRIBING,
    ]
    return task.worded("\n".join(lines) + "\n")
