"""The folder that `convert` writes: with a folder for each brain, or in nnU-Net's layout."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError, listed
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import partial_of, write_atomically
from segrely.core.runtime.outputs import OutputFolder, files_in, in_the_way, prune
from segrely.core.runtime.resuming import Receipt, fingerprint
from segrely.core.task import unlabelled
from segrely.core.task.datasets import DATASET_FILE
from segrely.core.task.task import Task
from segrely.prep.convert.case import CasePlan, ConvertedCase
from segrely.prep.convert.roles import SEQUENCES, SERIES_FILE
from segrely.prep.convert.task_case import TaskCase
from segrely.prep.convert.task_plans import TaskPlan
from segrely.report.viewer.review import REVIEW_FILE, render_review, review_picture
from segrely.report.viewer.task_review import render_task_review, task_picture
from segrely.schemas.cohort import conversion
from segrely.schemas.cohort.conversion import (
    AS_CONVERTED,
    CONVERSION_FILE,
    IMAGES,
    LABELS,
    PREDICTIONS,
    Conversion,
    StoppedCase,
)
from segrely.schemas.cohort.site_files import COHORT_FILE
from segrely.schemas.predictions.mask_notes import MaskNote, write_mask
from segrely.schemas.tables import read_table, write_table
from segrely.schemas.tasks import TASK_FILE, read_task, task_hash, task_text

_JOURNAL, _RECEIPT = ".converted.json", ".receipt.json"
# The rows of cohort.csv whose cases are absent for now.
_KEPT_ROWS = ".cohort.csv"
_EARLIER_TASK = ".earlier-task.yaml"

log = logging.getLogger(__name__)


class CohortFolder:
    """The folder that `convert` writes. A case appears whole or not at all; earlier ones stay."""

    _editable: Sequence[str] = SERIES_FILE, COHORT_FILE, conversion.STOPPED_FILE
    # What it writes for all cases together, beside the tables.
    _shared: Sequence[str] = (REVIEW_FILE,)

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folder = OutputFolder(root, _JOURNAL, editable=self._editable)

    def claim(self, cases: Collection[str] = ()) -> None:
        """Take the folder for these cases, unless another's files are in the way."""
        entries = {*self._editable, *self._shared, *cases, *self._folder.written()}
        self._folder.require_removable([self.root / REVIEW_FILE])
        self._folder.claim(entries, keep=entries)

    def receipt(self, plan: CasePlan, inputs: str) -> Receipt:
        """Give a case's receipt. It leaves out the reference, which a person may correct."""
        return Receipt(self.root / plan.case / _RECEIPT, inputs, self._outputs(plan))

    def reference(self, case: str) -> Path:
        """Where a case's reference lies."""
        return self.root / case / f"{case}-{REFERENCE}.nii.gz"

    def has_reference(self, case: str) -> bool:
        """Whether a case's reference is there."""
        return self.reference(case).exists()

    def _scans(self, case: str) -> list[Path]:
        return [self.root / case / f"{case}-{role}.nii.gz" for role in SEQUENCES]

    def _outputs(self, plan: CasePlan) -> list[Path]:
        folder = self.root / plan.case
        return [*self._scans(plan.case), folder / conversion.PICTURE_FILE, folder / CONVERSION_FILE]

    def _further_files(self, case: str) -> list[Path]:
        return []

    def _is_unfinished(self, case: str) -> bool:
        return False

    def require_replaceable(self, case: str) -> None:
        """Refuse to replace a person's files, such as a reference drawn on these scans."""
        note, reference = self.root / case / AS_CONVERTED, self.reference(case)
        ours = [*self._outputs(CasePlan(case)), *self._further_files(case)]
        ours += [reference] * (note.exists() and note.read_text() == fingerprint([reference]))
        # A kill has come between the reference and its note.
        ours += [reference] * (not note.exists() and self._is_unfinished(case))
        for path in (found := self._files_of(case)):
            if path not in ours:
                raise in_the_way(path)
        self._folder.require_removable(found)

    def remove(self, case: str) -> None:
        """Delete a case, in such an order that what a kill leaves does not pass for a case."""
        folder = self.root / case
        shutil.rmtree(partial_of(folder), ignore_errors=True)
        self._folder.remove(self._files_of(case))
        for name in (_RECEIPT, AS_CONVERTED):
            (folder / name).unlink(missing_ok=True)
        prune(folder)

    def _files_of(self, case: str) -> list[Path]:
        """A case's files, its record first."""
        files = (p for p in files_in(self.root / case) if p.name not in (_RECEIPT, AS_CONVERTED))
        return sorted(files, key=lambda path: path.name != CONVERSION_FILE)

    def write(self, case: str, converted: ConvertedCase, atlas_brain: Volume) -> None:
        """Write a case, which must have been removed, and put it in place in one step."""
        folder = partial_of(self.root / case)
        for channel, path in zip(SEQUENCES, self._scans(case), strict=True):
            write_volume(folder / path.name, converted.scans[channel])
        if converted.reference:
            write_volume(path := folder / self.reference(case).name, converted.reference)
            write_atomically(folder / AS_CONVERTED, fingerprint([path]))
        picture = review_picture(converted.heads, converted.brain, atlas_brain, converted.reference)
        write_atomically(folder / conversion.PICTURE_FILE, picture)
        conversion.write_conversion(folder, converted.record)
        folder.rename(self.root / case)

    def describe(self, stopped: Sequence[StoppedCase], atlas_credit: str) -> dict[str, Conversion]:
        """Write the tables and the page of all cases, and return the converted ones' records."""
        names = conversion.converted_cases(self.root)
        cases = {case: conversion.read_conversion(self.root / case) for case in names}
        self._write_cohort(cases)
        used = {scan.series for record in cases.values() for scan in record.scans.values()}
        earlier = (e for e in conversion.read_stopped(self.root) if used.isdisjoint(e.series))
        by_case = {each.case: each for each in (*earlier, *stopped)}
        conversion.write_stopped(self.root, waiting := [by_case[case] for case in sorted(by_case)])
        self._write_overview(cases, waiting, atlas_credit)
        return cases

    def _write_overview(
        self, cases: Mapping[str, Conversion], waiting: Sequence[StoppedCase], atlas_credit: str
    ) -> None:
        write_atomically(self.root / REVIEW_FILE, render_review(cases, waiting, atlas_credit))

    def _write_cohort(self, cases: Mapping[str, Conversion]) -> None:
        """Write cohort.csv, keeping what a person has entered there."""
        path, columns = self.root / COHORT_FILE, ["case", "patient", "group"]
        tables = (each for each in (self.root / _KEPT_ROWS, path) if each.exists())
        earlier = [row for at in tables for row in read_table(at, ["case"], is_user_written=True)]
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


class TaskFolder(CohortFolder):
    """A cohort in nnU-Net's layout. Each case's record and picture have a folder of their own."""

    _editable = *CohortFolder._editable, TASK_FILE
    _shared = REVIEW_FILE, DATASET_FILE, IMAGES, LABELS, PREDICTIONS

    def __init__(self, root: Path, task: Task) -> None:
        super().__init__(root)
        self._task = task

    def reference(self, case: str) -> Path:
        """Where a case's reference lies."""
        return self.root / LABELS / f"{case}.nii.gz"

    def _scans(self, case: str) -> list[Path]:
        return [conversion.scan_path(self.root, case, role) for role in self._task.roles]

    def _prediction(self, case: str, program: str) -> Path:
        return self.root / PREDICTIONS / program / f"{case}.nii.gz"

    def _outputs(self, plan: CasePlan) -> list[Path]:
        programs = plan.programs if isinstance(plan, TaskPlan) else ()
        return [*super()._outputs(plan), *(self._prediction(plan.case, p) for p in programs)]

    def _further_files(self, case: str) -> list[Path]:
        """The list of unlabelled structures, and the masks of the programs on record."""
        programs: Collection[str] = ()
        with suppress(InputError):
            native = conversion.read_conversion(self.root / case).native
            programs = native.predictions if native else ()
        masks = (self._prediction(case, program) for program in programs)
        return [unlabelled.list_beside(self.reference(case)), *masks]

    def _is_unfinished(self, case: str) -> bool:
        is_begun = (self.root / case / CONVERSION_FILE).exists()
        return is_begun and not any(map(Path.exists, self._scans(case)))

    def _files_of(self, case: str) -> list[Path]:
        # The scans go first, and the record last: it tells which masks are ours.
        apart = [*self._scans(case), self.reference(case), *self._further_files(case)]
        return [*filter(Path.exists, apart), *reversed(super()._files_of(case))]

    def write_case(self, case: str, converted: TaskCase, makers: Mapping[str, str]) -> None:
        """Write a case. Its scans come last, so that it never passes for one without doubts.

        A mask's header has its program's code in `makers`, so that a new name changes no byte.
        """
        folder, reference, record = self.root / case, converted.reference, converted.record
        masks = {REFERENCE: reference} if reference else {}
        shown = {name: mask.labels for name, mask in {**masks, **converted.predictions}.items()}
        conversion.write_conversion(folder, record)
        picture = task_picture(converted.scans, shown, self._task)
        write_atomically(folder / conversion.PICTURE_FILE, picture)
        if reference:
            path = self.reference(case)
            unlabelled.write_reference(path, reference.labels, reference.missing)
            write_atomically(folder / AS_CONVERTED, fingerprint([path]))
        for program, mask in converted.predictions.items():
            note = MaskNote("prediction", makers[program], scans_checksum=record.checksum)
            write_mask(self._prediction(case, program), mask.labels, note)
        for role, path in reversed([*zip(self._task.roles, self._scans(case), strict=True)]):
            write_volume(path, converted.scans[role], is_smooth=True)

    def withdraw(self, cases: Collection[str]) -> None:
        """Delete all files of these cases, unless a person made one or has moved its record."""
        converted = [case for case in conversion.converted_cases(self.root) if case in cases]
        for case in sorted(set(cases) - set(converted)):
            masks = (own / f"{case}.nii.gz" for own in self.root.glob(f"{PREDICTIONS}/*"))
            if left := [*self._files_of(case), *filter(Path.exists, masks)]:
                cause = f"{SERIES_FILE} leaves out {case}, and a study would score its files."
                raise InputError(self.root, cause, f"Move away {', '.join(map(str, left))}.")
        for case in converted:
            self.require_replaceable(case)
        for case in converted:
            self.remove(case)
            log.warning("Case %s is removed, since %s leaves it out.", case, SERIES_FILE)

    def rename_programs(self, case: str, record: Conversion, name_of: Callable[[str], str]) -> None:
        """Move a kept case's masks to their programs' folders. `name_of` takes a set's code."""
        for old in list(record.native.predictions) if record.native else ():
            assert record.native
            masks = dict(record.native.predictions)
            names = {name_of(series) or old for series in masks[old].series}
            if names == {old}:
                continue
            if len(names) > 1 or (new := min(names)) in masks:
                cause = f"its masks of {old} cannot simply be renamed {listed(sorted(names))}."
                fix = f"Convert its export again, or correct `program` in {SERIES_FILE}."
                raise InputError(case, cause, fix)
            # The record comes last, so that the next run finishes what a kill has left.
            if (source := self._prediction(case, old)).exists():
                self._folder.require_removable([source])
                if not (target := self._prediction(case, new)).exists():
                    write_atomically(target, source.read_bytes())
                elif target.read_bytes() != source.read_bytes():
                    raise in_the_way(target)
                # Some disks ignore letter case.
                if not source.samefile(target):
                    self._folder.remove([source])
            masks[new] = masks.pop(old)
            its_name = rf"(?:(?<=mask of )|(?<=out by )){re.escape(old)}(?![-\w])"
            notes = tuple(re.sub(its_name, new, note) for note in record.native.notes)
            native = replace(record.native, predictions=dict(sorted(masks.items())), notes=notes)
            conversion.write_conversion(self.root / case, record := replace(record, native=native))

    def write_task(self) -> None:
        """Write the task, unless it is there. It leaves out the spellings, which are free text."""
        path = self.root / TASK_FILE
        if path.exists():
            if task_hash(read_task(path)) == task_hash(self._task):
                return
            # A person may have added regions to it.
            write_atomically(kept := self.root / _EARLIER_TASK, path.read_bytes())
            log.warning("%s differed from --task, and is replaced. %s is its copy.", path, kept)
        write_atomically(path, task_text(self._task))

    def _write_overview(
        self, cases: Mapping[str, Conversion], waiting: Sequence[StoppedCase], atlas_credit: str
    ) -> None:
        task = self._task
        dataset = {
            "channel_names": {str(n): channel.name for n, channel in enumerate(task.channels)},
            "labels": {"background": 0, **{name: value for value, name in task.labels.items()}},
            "numTraining": sum(map(self.has_reference, cases)),
            "file_ending": ".nii.gz",
        }
        write_atomically(self.root / DATASET_FILE, json.dumps(dataset, indent=1) + "\n")
        write_atomically(self.root / REVIEW_FILE, render_task_review(cases, waiting, task))
        prune(self.root / PREDICTIONS)
