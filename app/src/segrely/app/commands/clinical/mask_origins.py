"""Telling what each mask of a folder is: by its own header, or else by what lies around it."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from segrely.app.commands.calibration.apply import CALIBRATED, NOTES_FILE, RANGES_FILE
from segrely.app.commands.calibration.mask_notes import SELF_DESCRIBING, PredictionNotes, bound_note
from segrely.core.cases.quality import NNUNET_ARGUMENTS
from segrely.core.errors import InputError
from segrely.core.image.formats import read_volume
from segrely.core.runtime.files import read_text
from segrely.report.common.guarantees import BOUND_NAMES
from segrely.schemas.mask_notes import BOUND_KINDS, MaskKind, MaskNote, read_note
from segrely.schemas.prediction_files import MAPS, mask_name
from segrely.schemas.tables import read_table

_KINDS: dict[str, MaskKind] = {"prediction": "prediction", "outer": "outer", "inner": "inner"}
# DICOM's Long String, in its default characters. Square brackets mark the model in a label.
_NAME = r"(?!.*[][\\])[ -~]{1,64}"


class MaskOrigins:
    """`kind` and `model_name` are the user's word. It cannot overrule a header."""

    def __init__(self, folder: Path, kind: str | None, model_name: str | None) -> None:
        if kind is not None and kind not in _KINDS:
            raise InputError("--kind", f"{kind!r} is no kind.", f"Give one of {', '.join(_KINDS)}.")
        if model_name is not None and not re.fullmatch(_NAME, model_name):
            fix = "Give up to 64 characters of ASCII, without square brackets or backslashes."
            raise InputError("--model-name", "a SEG cannot hold it.", fix)
        self._kind, self._model_name = _KINDS.get(kind or ""), model_name or ""
        self._folder, self._predicted = folder, PredictionNotes.of(folder)
        self._applied: dict[Path, _Applied | None] = {}

    def note_of(self, case: str, path: Path) -> MaskNote:
        note = self._in_header(path) or self._from_around(case, path)
        if note.kind == "layers":
            cause = "it is one region with its bounds, and its values are no labels."
            raise InputError(path, cause, "Export the masks in inner/, outer/ or calibrated/.")
        if self._kind and (note.kind == "unknown" or note.standing == "presumed"):
            note = MaskNote(self._kind)
        if self._kind not in (None, note.kind):
            cause = f"it is known as {note.title!r}, and --kind says {self._kind}."
            raise InputError(path, cause, "Leave out --kind, or give the masks that you meant.")
        return replace(note, model_name=self._model_name)

    def scans_checksum(self, case: str) -> int | None:
        """By the folder's manifest."""
        return self._predicted.note(case).scans_checksum

    def _in_header(self, path: Path) -> MaskNote | None:
        note = read_note(path)
        return note.as_edited() if note and not note.is_of(read_volume(path)) else note

    def _from_around(self, case: str, path: Path) -> MaskNote:
        # A link may lead back into the folder that `apply` wrote.
        folder = path.resolve().parent
        if folder.parent not in self._applied:
            self._applied[folder.parent] = _Applied.at(folder.parent)
        if (applied := self._applied[folder.parent]) and (note := applied.note(folder.name, case)):
            return note
        if self._predicted.manifest and case in self._predicted.manifest.samples:
            note = self._predicted.note(case)
            twin = self._folder / MAPS / note.predictor / mask_name(case)
            return note.as_edited() if twin.exists() and _differ(path, twin) else note
        has_maps = (self._folder / MAPS).is_dir() and not self._predicted.manifest
        if has_maps or (self._folder / NNUNET_ARGUMENTS).exists():
            return MaskNote("prediction")
        words = re.findall("[a-z]+", f"{folder.name} {self._folder.resolve().name}".lower())
        named = {kind for kind in BOUND_KINDS if kind in words}
        return MaskNote(_KINDS[named.pop()], standing="presumed") if len(named) == 1 else MaskNote()


def _differ(*paths: Path) -> bool:
    first, second = (read_volume(path).reoriented("LPS").stored for path in paths)
    return not np.array_equal(first, second)


class _Applied:
    """A folder that `apply` wrote. Stored ones have masks without notes."""

    @classmethod
    def at(cls, root: Path) -> "_Applied | None":
        is_ours = all((root / name).is_file() for name in (NOTES_FILE, RANGES_FILE))
        return cls(root) if is_ours else None

    def __init__(self, root: Path) -> None:
        self._lines = read_text(root / NOTES_FILE).splitlines()
        self._remarks: dict[str, dict[str, str]] = defaultdict(dict)
        for row in read_table(root / RANGES_FILE, ["case", "region", "note"]):
            self._remarks[row["case"]][row["region"]] = row["note"]
        # Only an audit keeps the predictions in a known place.
        is_audit = root.name == CALIBRATED and (root.parent / "verdict.json").exists()
        self._predicted = PredictionNotes.of(root.parent / "predictions" if is_audit else root)

    def note(self, subfolder: str, case: str) -> MaskNote | None:
        if subfolder not in (*BOUND_KINDS, CALIBRATED):
            return None
        kind, predicted = _KINDS.get(subfolder, "prediction"), self._predicted.note(case)
        if SELF_DESCRIBING in self._lines or case not in self._remarks:
            return MaskNote(kind, standing="presumed")
        if kind not in BOUND_KINDS:
            return predicted
        # The four promises, whom they are for, and what voids them.
        promise = next((line for line in self._lines[:4] if BOUND_NAMES[kind] in line), "")
        if not (percent := re.search(r"outer mask holds at least ([\d.]+)%", "".join(self._lines))):
            return replace(predicted, kind=kind)
        guarantee = " ".join([promise, *self._lines[4:6]])
        return bound_note(predicted, kind, float(percent[1]), guarantee, self._remarks[case])
