"""The notes of the masks that `predict` and `apply` make."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from segrely.report.common import guarantees
from segrely.schemas.calibration import Calibration
from segrely.schemas.documents import read_record
from segrely.schemas.mask_notes import BOUND_KINDS, MaskKind, MaskNote
from segrely.schemas.prediction_files import MANIFEST, MAPS, written_predictors
from segrely.schemas.predictions import Manifest
from segrely.schemas.predictors import ENSEMBLE, headline, kind_of

# In README.txt. Where it stands, that file does not vouch for a mask without a note.
SELF_DESCRIBING = "Each mask's header says what it is, with its guarantee and its model."
_NO_GUARANTEE = "no guarantee"


@dataclass(frozen=True)
class PredictionNotes:
    """What a folder's manifest tells of one predictor's masks."""

    manifest: Manifest | None
    predictor: str

    @classmethod
    def of(cls, folder: Path, predictor: str = "") -> Self:
        """By default, of the masks at its top."""
        if not (path := folder / MAPS / MANIFEST).exists():
            return cls(None, "")
        manifest = read_record(path, Manifest)
        written = written_predictors(folder)
        return cls(manifest, (written and predictor) or headline(written or manifest.passes))

    def note(self, case: str) -> MaskNote:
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


def calibrated_note(
    predicted: MaskNote, kind: MaskKind, calibration: Calibration, remarks: Mapping[str, str]
) -> MaskNote:
    """`remarks` are the case's notes in `ranges.csv`, by region."""
    if kind not in BOUND_KINDS:
        return replace(predicted, kind=kind)
    said = guarantees.promises(calibration.alpha)[kind], guarantees.scope(calibration)
    guarantee = " ".join([*said, guarantees.VOIDED])
    return bound_note(predicted, kind, 100 * (1 - calibration.alpha), guarantee, remarks)


def bound_note(
    predicted: MaskNote, kind: MaskKind, percent: float, guarantee: str, remarks: Mapping[str, str]
) -> MaskNote:
    level = f"{percent:g}%"
    if any(f"{_NO_GUARANTEE}:" in remark for remark in remarks.values()):
        level, guarantee = _NO_GUARANTEE, ""
    elif any(_NO_GUARANTEE in remark for remark in remarks.values()):
        level = f"unverified {level}"  # It holds on a condition, which the remark gives.
    remarks = {region: remark for region, remark in remarks.items() if remark}
    return replace(predicted, kind=kind, level=level, guarantee=guarantee, remarks=remarks)
