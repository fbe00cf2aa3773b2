"""The `export` command: predicted masks back on the scans that the hospital has."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from segrely.app.deployment import apply
from segrely.app.deployment.apply import (
    CALIBRATED,
    NOTES_FILE,
    RANGES_FILE,
    PredictionNotes,
)
from segrely.app.origins import origin_of_masks
from segrely.core.cases.quality import NNUNET_ARGUMENTS
from segrely.core.errors import InputError, collect_errors, listed, raise_together
from segrely.core.image.formats import read_grid, read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import (
    files_under,
    read_text,
    require_outside,
    scratch_beside,
    write_atomically,
)
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Origin
from segrely.core.runtime.workers import run_in_processes, worker_count
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.metrics.recalibration.bounds import shared_label
from segrely.prep.convert.inventory import Inventory
from segrely.prep.convert.key import Key, key_path
from segrely.prep.convert.registration import resampled_labels
from segrely.prep.convert.rtstruct_writing import rtstruct_file
from segrely.prep.convert.seg_writing import seg_file
from segrely.prep.convert.segments import segments_of
from segrely.prep.convert.source_series import MaskedSeries
from segrely.report.common.guarantees import BOUND_NAMES
from segrely.schemas.cohort.conversion import (
    Conversion,
    anchor_path,
    converted_cases,
    read_conversion,
)
from segrely.schemas.predictions import mask_notes
from segrely.schemas.predictions.folder import MAPS, PredictionFolder, mask_name, written_predictors
from segrely.schemas.predictions.mask_notes import (
    BOUND_KINDS,
    MaskKind,
    MaskNote,
)
from segrely.schemas.predictors import primary
from segrely.schemas.tables import read_table
from segrely.schemas.tasks import task_of_cohort

_KINDS: dict[str, MaskKind] = {"prediction": "prediction", "outer": "outer", "inner": "inner"}
# DICOM's Long String, in its default characters. Square brackets mark the model in a label.
_NAME = r"(?!.*[][\\])[ -~]{1,64}"
# By how its name ends, what writes each file of a DICOM case.
_WRITERS = {".dcm": seg_file, ".rtstruct.dcm": rtstruct_file}
_JOURNAL = ".exported.json"

log = logging.getLogger(__name__)


def export_masks(
    predictions: Path,
    raw: Path,
    out: Path,
    *,
    key: Path | None,
    dicom: Path | None,
    pred_scheme: Scheme | None,
    kind: str | None,
    model_name: str | None,
    workers: int | None,
) -> None:
    """Write each mask on its native grid: as NIfTI, and for a DICOM case as SEG and RTSTRUCT."""
    task = task_of_cohort(raw)
    masks = PredictionFolder(predictions, written_predictors(predictions), pred_scheme, task)
    origins = _MaskOrigins(predictions, kind, model_name)
    records = _records(masks, predictions, raw)
    known = Key(key_path(raw, key))
    codes = {case: known.code_in(record, record.anchor) for case, record in records.items()}
    fix = "Give the key that `convert` wrote for this cohort with --key."
    if not known.path.exists():
        raise InputError(known.path, "no such file.", fix)
    if unknown := [case for case, code in codes.items() if code not in known.series]:
        raise InputError(known.path, f"it does not know the scans of {unknown[0]}.", fix)
    sources = {case: known.source_of(code) for case, code in codes.items() if known.is_dicom(code)}
    for folder in (raw, *([dicom] if dicom else sources.values())):
        require_outside(out, folder)
    places = sorted({dicom} if dicom and sources else set(sources.values()))
    # A key may be kept read-only, and the DICOM files name the patients as well.
    private = known.path if os.access(known.path.parent, os.W_OK) else out / "export"
    with locked(out), scratch_beside(private) as scratch:
        inventory = Inventory(lambda: _files_in(places), scratch)
        entries = [*map(mask_name, records), *(case + end for case in sources for end in _WRITERS)]
        folder = OutputFolder(out, _JOURNAL, _origin(predictions, masks, records))
        earlier = folder.written() - set(entries)
        folder.claim([*entries, *earlier], keep=earlier)
        series = {each.code: each for each in map(known.with_code, inventory.dicom_series())}
        progress = Progress("Exporting", len(records), "cases")

        def export_case(case: str) -> list[InputError]:
            problems: list[InputError] = []
            with collect_errors(problems):
                native, note = _on_native_grid(masks, origins, case, raw, records[case])
                mask_notes.write_mask(out / mask_name(case), native, note)
                if case in sources and codes[case] not in series:
                    scan = "contrast T1" if task.is_brats else "first scan"
                    cause = f"the {scan} of {case} is not there, so it has no SEG or RTSTRUCT."
                    fix = "Give the folder of the original export with --dicom."
                    raise InputError(dicom or sources[case], cause, fix)
                if case in sources:
                    cut = MaskedSeries.of(native, inventory.files_of(series[codes[case]]))
                    segments = segments_of(task, note, _shared(task, note))
                    for end, encode in _WRITERS.items():
                        write_atomically(out / f"{case}{end}", encode(cut, segments, note))
            progress.advance()
            return problems

        outcomes = run_in_processes(export_case, list(records), worker_count(workers), progress)
    if sources:
        log.info("Each .dcm file names its patient. It is for research, and stays at the site.")
    if plain := sorted(records.keys() - sources.keys()):
        log.info("These cases were not DICOM, so they have no SEG or RTSTRUCT: %s", listed(plain))
    raise_together(predictions, [problem for problems in outcomes for problem in problems])


def _origin(root: Path, masks: PredictionFolder, records: Mapping[str, Conversion]) -> Origin:
    """Describe the masks with their scans' checksums, since pseudonyms repeat between cohorts."""
    scans = {case: {"scans": str(record.checksum)} for case, record in records.items()}
    hashes = masks.inference.weight_hashes if masks.inference else ()
    return origin_of_masks(root, {case: masks.masks[case] for case in records}, hashes, scans)


def _records(masks: PredictionFolder, predictions: Path, raw: Path) -> dict[str, Conversion]:
    if not (cases := converted_cases(raw)):
        raise InputError(raw, "it holds no converted case.", "Give the --out of `segrely convert`.")
    if masks.masks.keys().isdisjoint(cases):
        fix = f"Give the masks of these cases, named like {mask_name(cases[0])}."
        raise InputError(predictions, f"it holds no mask of a case in {raw}.", fix)
    for what, names in {
        "These masks are of no converted case": masks.masks.keys() - set(cases),
        "These cases have no mask": set(cases) - masks.masks.keys(),
    }.items():
        if names:
            log.warning("%s, and are left out: %s", what, listed(sorted(names)))
    return {case: read_conversion(raw / case) for case in cases if case in masks.masks}


def _files_in(places: Sequence[Path]) -> Iterator[Path]:
    for place in places:
        if place.is_dir():
            yield from files_under(place)
        elif place.exists():
            yield place


class _MaskOrigins:
    """Tells what each mask of a folder is: by its own header, or else by what lies around it.

    `kind` and `model_name` are the user's word, which cannot overrule a header.
    """

    def __init__(self, folder: Path, kind: str | None, model_name: str | None) -> None:
        if kind is not None and kind not in _KINDS:
            raise InputError("--kind", f"{kind!r} is no kind.", f"Give one of {', '.join(_KINDS)}.")
        if model_name is not None and not re.fullmatch(_NAME, model_name):
            fix = "Give up to 64 characters of ASCII, without square brackets or backslashes."
            raise InputError("--model-name", "a SEG cannot hold it.", fix)
        self._kind, self._model_name = _KINDS.get(kind or ""), model_name or ""
        self._folder, self.predicted = folder, PredictionNotes.of(folder)
        self._applied = cache(_Applied)

    def note_of(self, case: str, path: Path) -> MaskNote:
        """Tell what a case's mask is, and refuse one that is not of the kind asked for."""
        if (note := mask_notes.read_note(path)) and not note.is_of(read_volume(path)):
            note = note.as_edited()
        note = note or self._from_around(case, path)
        if note.kind == "layers":
            cause = "it is one region with its bounds, and its values are no labels."
            raise InputError(path, cause, "Export the masks in inner/, outer/ or calibrated/.")
        if self._kind and (note.kind == "unknown" or note.standing == "presumed"):
            note = MaskNote(self._kind)
        if self._kind not in (None, note.kind):
            cause = f"it is known as {note.title!r}, and --kind says {self._kind}."
            raise InputError(path, cause, "Leave out --kind, or give the masks that you meant.")
        return replace(note, model_name=self._model_name)

    def _from_around(self, case: str, path: Path) -> MaskNote:
        # A link may lead back into the folder that `apply` wrote.
        folder = path.resolve().parent
        is_applied = all((folder.parent / name).is_file() for name in (NOTES_FILE, RANGES_FILE))
        if is_applied and (note := self._applied(folder.parent).note(folder.name, case)):
            return note
        if self.predicted.manifest and case in self.predicted.manifest.samples:
            note = self.predicted.note(case)
            twin = self._folder / MAPS / note.predictor / mask_name(case)
            return note.as_edited() if twin.exists() and _differ(path, twin) else note
        has_maps = (self._folder / MAPS).is_dir() and not self.predicted.manifest
        if has_maps or (self._folder / NNUNET_ARGUMENTS).exists():
            return MaskNote("prediction")
        words = re.findall("[a-z]+", f"{folder.name} {self._folder.resolve().name}".lower())
        named = {kind for kind in BOUND_KINDS if kind in words}
        return MaskNote(_KINDS[named.pop()], standing="presumed") if len(named) == 1 else MaskNote()


def _differ(*paths: Path) -> bool:
    first, second = (read_volume(path).reoriented("LPS").stored for path in paths)
    return not np.array_equal(first, second)


class _Applied:
    """A folder that `apply` wrote. In a stored one, the masks may have no notes of their own."""

    def __init__(self, root: Path) -> None:
        self._lines = read_text(root / NOTES_FILE).splitlines()
        self._remarks: dict[str, dict[str, str]] = defaultdict(dict)
        for row in read_table(root / RANGES_FILE, ["case", "region", "note"]):
            self._remarks[row["case"]][row["region"]] = row["note"]
        # Only an audit keeps the predictions in a known place.
        is_audit = root.name == CALIBRATED and (root.parent / "verdict.json").exists()
        self._predicted = PredictionNotes.of(root.parent / "predictions" if is_audit else root)

    def note(self, subfolder: str, case: str) -> MaskNote | None:
        """Tell what a case's mask in a subfolder is. None if `apply` writes no such folder."""
        if subfolder not in (*BOUND_KINDS, CALIBRATED):
            return None
        kind, predicted = _KINDS.get(subfolder, "prediction"), self._predicted.note(case)
        if apply.SELF_DESCRIBING in self._lines or case not in self._remarks:
            return MaskNote(kind, standing="presumed")
        if kind not in BOUND_KINDS:
            return predicted
        # The four promises, whom they are for, and what voids them.
        promise = next((line for line in self._lines[:4] if BOUND_NAMES[kind] in line), "")
        if not (percent := re.search(r"outer mask holds at least ([\d.]+)%", "".join(self._lines))):
            return replace(predicted, kind=kind)
        guarantee = " ".join([promise, *self._lines[4:6]])
        return apply.bound_note(predicted, kind, float(percent[1]), guarantee, self._remarks[case])


def _on_native_grid(
    masks: PredictionFolder, origins: _MaskOrigins, case: str, raw: Path, record: Conversion
) -> tuple[Volume, MaskNote]:
    path, scan = masks.masks[case], anchor_path(raw, case, record)
    require_same_grid(path, read_grid(path), scan, read_grid(scan))
    note = origins.note_of(case, path)
    if {note.scans_checksum, origins.predicted.note(case).scans_checksum} - {None, record.checksum}:
        # Pseudonyms repeat between cohorts, and the mask would land on another patient.
        cause = f"it was predicted from other scans than those of {case} in {raw}."
        raise InputError(path, cause, "Give the cohort that it is of, or predict again.")
    if note.kind in BOUND_KINDS and (note.level or not masks.task.has_schemes):
        mask = _read_bound(path, masks.task, note)
    else:
        mask = masks.read_mask(primary(masks.predictors), case)
    fit = record.scans[record.anchor]
    if record.native:
        return Volume(mask.reoriented(fit.native.grid.axis_codes).stored, read_grid(scan)), note
    return resampled_labels(mask, fit.native.grid, np.linalg.inv(fit.to_native)), note


def _shared(task: Task, note: MaskNote) -> int | None:
    """The value that an outer bound gives to voxels of several regions. Nested ones need none."""
    return shared_label(task) if note.kind == "outer" and not task.is_brats else None


def _read_bound(path: Path, task: Task, note: MaskNote) -> Volume:
    """`apply` writes the task's own labels, whatever the scheme of the model's masks."""
    mask, allowed = read_volume(path), {0, *task.labels, _shared(task, note) or 0}
    values = mask.values() if mask.is_scaled else mask.stored
    if not allowed.issuperset(np.unique(values[values != 0]).tolist()):
        cause = "it holds values that no bound of this task has."
        raise InputError(path, cause, "Give the masks that `apply` wrote for this cohort.")
    return Volume(values.astype(np.min_scalar_type(max(allowed))), mask.grid)
