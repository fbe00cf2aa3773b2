"""The folder that `predict` writes: what is kept of an earlier run, and what is cleared."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segrely.app.origins import mark, model_of, stored_origin
from segrely.core.cases.case_files import FIELD_OF_VIEW, CaseFiles, is_sample_name
from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError, collect_errors
from segrely.core.image.foreground import cropped
from segrely.core.image.formats import read_volume
from segrely.core.image.volume import Grid
from segrely.core.runtime.files import partial_of, write_atomically
from segrely.core.runtime.outputs import OutputFolder, in_the_way
from segrely.core.runtime.progress import TIMINGS_FILE
from segrely.core.runtime.resuming import Origin, Receipt, fingerprint
from segrely.core.task.datasets import DATASET_FILE
from segrely.core.task.task import Task
from segrely.schemas.predictions import folder as files
from segrely.schemas.predictions.folder import DECLARATION, MAPS, mask_name
from segrely.schemas.predictions.records import Inference, Model, Prediction, SampleRecord
from segrely.schemas.predictions.writing import write_manifest, write_predictions
from segrely.schemas.predictors import primary

_JOURNAL, _RECEIPTS = f"{MAPS}/.written.json", f"{MAPS}/.receipts"
# Stands for the weights of a function.
_A_FUNCTION = ("a function",)
_TRIED_MASKS = 3

log = logging.getLogger(__name__)


class PredictionOutput:
    """The output folder of one run of `predict`. `grids` are those of all samples, by name."""

    def __init__(
        self, root: Path, grids: Mapping[str, Grid], task: Task, *, masks_only: bool
    ) -> None:
        self._task = task
        self._root, self._grids, self._masks_only = root, grids, masks_only
        self._folder = OutputFolder(root, _JOURNAL, older_origin=self._older_origin)
        # For a model without a fingerprint, whose finished run may be of another function.
        self.trusts_receipts = self._is_resumed = (root / MAPS / files.UNFINISHED).exists()
        self._may_be_of_another_function = False
        written, masks = self._folder.written(), {mask_name(name, task): name for name in grids}
        others = sorted(e for e in written - {MAPS, *masks} if (root / e).exists())
        # A mended case is prepared under new names, which replace its old ones.
        self._outdated = [other.removesuffix(mask_name("")) for other in others]
        is_mended = len(others) <= len(masks.keys() - written) < len(masks)
        is_mended &= all(map(is_sample_name, self._outdated))
        if others and not is_mended:
            raise self._refusal(f"predictions of other samples, such as {others[0]}")
        # A finished run of masks alone leaves no journal. Its masks are compared, never replaced.
        self.unclaimed = {
            name
            for mask, name in masks.items()
            if masks_only and mask not in written and (root / mask).is_file()
        }
        self._entries = {MAPS, *masks} - {mask_name(name, task) for name in self.unclaimed}
        # Another model's word on its labels would be taken for these masks.
        declarations = [DECLARATION, DATASET_FILE] if masks_only else [DECLARATION]
        self._folder.check([*self._entries, *declarations], keep=written)

    def require_same_origin(self, samples: Sequence[CaseFiles], model: Model) -> None:
        """Refuse to replace the predictions of another model, or of other scans of these names."""
        # The name of a prepared sample follows from its voxels.
        marks = {
            s.name: {str(n): mark(paths=[scan]) for n, scan in enumerate(s.scans)}
            for s in samples
            if not is_sample_name(s.name)
        }
        models = model_of(model.inference.weight_hashes) or _A_FUNCTION
        origin = Origin({s.name: marks.get(s.name, {}) for s in samples}, models)
        self._folder = replace(self._folder, origin=origin)
        self._folder.check(self._entries, keep=self._folder.written())
        if model.fingerprint is None:
            self._may_be_of_another_function = self._is_resumed
            if not self._is_resumed:
                self._require_same_masks(samples, model)

    def _require_same_masks(self, samples: Sequence[CaseFiles], model: Model) -> None:
        """Predict a few again: a scan may have been mended, and any model may find nothing."""
        differing = 0
        for sample in (s for s in samples if s.name not in self.unclaimed):
            if differing < _TRIED_MASKS and self._mask(sample.name).is_file():
                scans = cropped(read_scans(sample))
                output = model.predict(scans, sample.name).in_view_of(scans).predictions
                if not self._holds_mask(sample.name, output):
                    differing += 1
                elif output[primary(output)].labels.values.any():
                    return
        if differing:
            raise self._refusal("masks that this model does not repeat")

    def _refusal(self, held: str) -> InputError:
        cause = f"it holds {held}, which would be lost."
        return InputError(self._root, cause, "Choose another output folder, or empty this one.")

    def _older_origin(self) -> Origin:
        manifest = self._root / MAPS / files.MANIFEST
        models = stored_origin(None, manifest).models or (_A_FUNCTION if manifest.exists() else ())
        return Origin({name: {} for name in (*self._grids, *self._outdated)}, models)

    def _holds_mask(self, name: str, predictions: Mapping[str, Prediction]) -> bool:
        with collect_errors([]):
            in_place = read_volume(self._mask(name)).reoriented("LPS")
            if in_place.grid.matches(self._grids[name].reoriented("LPS")):
                labels = predictions[primary(predictions)].labels.on_grid(in_place.grid.shape)
                return np.array_equal(in_place.values(), labels)
        return False

    def earlier_values(self, sample: CaseFiles, model: Model) -> Any:
        """Read a sample's receipt, or give None if no earlier prediction can be kept."""
        is_trusted = model.fingerprint or self.trusts_receipts
        may_be_kept = is_trusted and sample.name not in self.unclaimed
        has_receipt = may_be_kept and self._receipt_path(sample.name).exists()
        return self.receipt(sample, model).read() if has_receipt else None

    def claim(self, redone: Collection[str]) -> None:
        """Mark the folder as unfinished, and remove what an earlier run left of those samples."""
        predictors = files.written_predictors(self._root)
        about = [self._root / MAPS / name for name in (files.MANIFEST, TIMINGS_FILE)]
        stale, outdated = (
            [path for name in names for path in self._files_of(name, predictors)]
            for names in (redone, self._outdated)
        )
        self._folder.require_removable([*about, *stale, *outdated])
        self._folder.claim(self._entries, keep={*self._entries, *self._folder.written()})
        write_atomically(self._root / MAPS / files.UNFINISHED, "")
        self._folder.remove(about)
        for name in (*redone, *self._outdated):
            self._receipt_path(name).unlink(missing_ok=True)
        if self._outdated:
            log.info("Replacing %d predictions of cases that have changed.", len(self._outdated))
        # Nothing proves that those are of the same cases, or these of the same function.
        may_keep, is_other = not self._masks_only, self._may_be_of_another_function
        self._folder.remove(outdated, set_aside=may_keep)
        self._folder.remove(stale, set_aside=may_keep and is_other and not self.trusts_receipts)
        for path in (*about, *stale, *outdated):
            partial_of(path).unlink(missing_ok=True)
        for predictor in predictors:
            _remove_if_empty(self._root / MAPS / predictor)

    def receipt(self, sample: CaseFiles, model: Model) -> Receipt:
        """Give the receipt that ties a sample's files to its scans and to the model."""
        settings = model.fingerprint, dict(sample.volumes), self._masks_only
        outputs = self._files_of(sample.name, () if self._masks_only else model.inference.passes)
        inputs = fingerprint(
            [*sample.scans, *filter(None, [sample.paths.get(FIELD_OF_VIEW)])], *settings
        )
        return Receipt(self._receipt_path(sample.name), inputs, outputs)

    def write(
        self,
        name: str,
        predictions: Mapping[str, Prediction],
        receipt: Receipt,
        record: Mapping[str, Any],
    ) -> None:
        """Write a sample's files and then its receipt. An unclaimed mask is only compared."""
        grid = self._grids[name]
        if name in self.unclaimed:
            if not self._holds_mask(name, predictions):
                raise in_the_way(self._mask(name))
            return
        write_predictions(
            self._root, name, predictions, grid, self._task, masks_only=self._masks_only
        )
        receipt.write(record)

    def finish(
        self,
        inference: Inference,
        records: Mapping[str, SampleRecord],
        seen: Mapping[str, bool | None],
    ) -> None:
        """Mark the folder as whole: with its manifest, or else with nothing but masks."""
        if not self._masks_only:
            write_manifest(self._root, inference, records, seen, self._task)
        (self._root / MAPS / files.UNFINISHED).unlink()
        if self._masks_only:
            # The BraTS metrics refuse any entry that is no mask. The journal goes last.
            for name in self._grids:
                self._receipt_path(name).unlink(missing_ok=True)
            _remove_if_empty(self._root / _RECEIPTS)
            self._folder.forget()
            _remove_if_empty(self._root / MAPS)

    def _mask(self, name: str) -> Path:
        return self._root / mask_name(name, self._task)

    def _files_of(self, name: str, predictors: Collection[str]) -> list[Path]:
        return files.possible_files(self._root, name, sorted(predictors), self._task)

    def _receipt_path(self, name: str) -> Path:
        return self._root / _RECEIPTS / f"{name}.json"


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
