"""The folder that `convert` writes: its cases, and the files that describe them all."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from segrely.core.cases.file_names import REFERENCE
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import partial_of, write_atomically
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.runtime.outputs import OutputFolder, files_in, in_the_way, prune
from segrely.core.runtime.receipts import Receipt
from segrely.prep.convert.case import ConvertedCase
from segrely.prep.convert.choices import SERIES_FILE
from segrely.prep.convert.series import SEQUENCES
from segrely.report.viewer.review import REVIEW_FILE, render_review, review_picture
from segrely.schemas.cohort import COHORT_FILE
from segrely.schemas.conversion import (
    CONVERSION_FILE,
    PICTURE_FILE,
    STOPPED_FILE,
    Conversion,
    StoppedCase,
    converted_cases,
    read_conversion,
    read_stopped,
    write_conversion,
    write_stopped,
)
from segrely.schemas.tables import read_table, write_table

_JOURNAL, _RECEIPT = ".converted.json", ".receipt.json"
# A fingerprint of the reference as it was converted, and the rows of cases that are absent for now.
_AS_CONVERTED, _KEPT_ROWS = ".reference", ".cohort.csv"
_EDITABLE = SERIES_FILE, COHORT_FILE, STOPPED_FILE


class CohortFolder:
    """A case appears whole or not at all. Those of an earlier export stay."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folder = OutputFolder(root, _JOURNAL, editable=_EDITABLE)

    def claim(self, cases: Collection[str] = ()) -> None:
        entries = {*_EDITABLE, REVIEW_FILE, *cases, *self._folder.written()}
        self._folder.require_removable([self.root / REVIEW_FILE])
        self._folder.claim(entries, keep=entries)

    def receipt(self, case: str, inputs: str) -> Receipt:
        """It leaves out the reference, which a person may correct."""
        folder = self.root / case
        outputs = [folder / name for name in _file_names(case, with_reference=False)]
        return Receipt(folder / _RECEIPT, inputs, outputs)

    def has_reference(self, case: str) -> bool:
        return (self.root / case / _image_name(case, REFERENCE)).exists()

    def require_replaceable(self, case: str) -> None:
        """A reference that was drawn on the converted scans would not fit new ones."""
        folder = self.root / case
        note, now = folder / _AS_CONVERTED, fingerprint([folder / _image_name(case, REFERENCE)])
        ours = _file_names(case, with_reference=note.exists() and note.read_text() == now)
        for path in (found := self._files_of(case)):
            if path.name not in ours or path.parent != folder:
                raise in_the_way(path)
        self._folder.require_removable(found)

    def remove(self, case: str) -> None:
        """Its record goes first, so that what a kill leaves does not pass for a case."""
        folder = self.root / case
        shutil.rmtree(partial_of(folder), ignore_errors=True)
        self._folder.remove(sorted(self._files_of(case), key=lambda p: p.name != CONVERSION_FILE))
        for name in (_RECEIPT, _AS_CONVERTED):
            (folder / name).unlink(missing_ok=True)
        prune(folder)

    def _files_of(self, case: str) -> list[Path]:
        return [p for p in files_in(self.root / case) if p.name not in (_RECEIPT, _AS_CONVERTED)]

    def write(self, case: str, converted: ConvertedCase, atlas_brain: Volume) -> None:
        """The case must have been removed."""
        folder = partial_of(self.root / case)
        for channel in SEQUENCES:
            write_volume(folder / _image_name(case, channel), converted.stripped(channel))
        if converted.reference:
            write_volume(path := folder / _image_name(case, REFERENCE), converted.reference)
            write_atomically(folder / _AS_CONVERTED, fingerprint([path]))
        picture = review_picture(converted.heads, converted.brain, atlas_brain, converted.reference)
        write_atomically(folder / PICTURE_FILE, picture)
        write_conversion(folder, converted.record)
        folder.rename(self.root / case)

    def describe(self, stopped: Sequence[StoppedCase], atlas_credit: str) -> dict[str, Conversion]:
        """Write the tables and the page, of this run's cases and of all earlier ones.

        Returns the records of those that are converted.
        """
        cases = {case: read_conversion(self.root / case) for case in converted_cases(self.root)}
        self._write_cohort(cases)
        used = {scan.series for record in cases.values() for scan in record.scans.values()}
        earlier = (each for each in read_stopped(self.root) if used.isdisjoint(each.series))
        by_case = {each.case: each for each in (*earlier, *stopped)}
        write_stopped(self.root, waiting := [by_case[case] for case in sorted(by_case)])
        write_atomically(self.root / REVIEW_FILE, render_review(cases, waiting, atlas_credit))
        return cases

    def _write_cohort(self, cases: Mapping[str, Conversion]) -> None:
        """What a person has entered there is kept."""
        path, columns = self.root / COHORT_FILE, ["case", "patient", "group"]
        tables = (each for each in (self.root / _KEPT_ROWS, path) if each.exists())
        earlier = [row for each in tables for row in read_table(each, ["case"], is_typed=True)]
        typed = {row["case"]: {k: cell for k, cell in row.items() if k and cell} for row in earlier}
        columns += [*dict.fromkeys(c for row in earlier for c in row if c not in ("", *columns))]
        rows = (
            dict.fromkeys(columns, "")
            | {"case": case, "patient": record.patient, "group": record.group}
            | typed.get(case, {})
            for case, record in cases.items()
        )
        absent = [dict.fromkeys(columns, "") | row for c, row in typed.items() if c not in cases]
        if absent:
            write_table(self.root / _KEPT_ROWS, columns, absent)
        write_table(path, columns, rows)
        if not absent:
            (self.root / _KEPT_ROWS).unlink(missing_ok=True)


def _image_name(case: str, role: str) -> str:
    return f"{case}-{role}.nii.gz"


def _file_names(case: str, *, with_reference: bool) -> list[str]:
    roles = (*SEQUENCES, REFERENCE) if with_reference else SEQUENCES
    return [*(_image_name(case, role) for role in roles), PICTURE_FILE, CONVERSION_FILE]
