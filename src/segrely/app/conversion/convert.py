"""The `convert` command: from a hospital's export to a raw cohort."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from segrely.app.conversion.planning import Sources, plan_cases, scans_of_converted
from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError, collect_errors, listed
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Volume
from segrely.core.runtime.files import (
    files_under,
    partial_of,
    require_outside,
    scratch_beside,
    write_atomically,
)
from segrely.core.runtime.outputs import OutputFolder, files_in, in_the_way, locked, prune
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Receipt, Resumable, fingerprint
from segrely.core.runtime.workers import run_in_processes, worker_count
from segrely.core.task.schemes import Scheme
from segrely.model.brain_extraction import find_brain
from segrely.prep.convert.alignment import SRI24_CREDIT, atlas_path, read_atlas
from segrely.prep.convert.case import CasePlan, ConvertedCase, Converter
from segrely.prep.convert.inventory import Inventory
from segrely.prep.convert.key import Key, key_path, patient_of, replace_digests, was_finished
from segrely.prep.convert.roles import SEQUENCES, SERIES_FILE
from segrely.report.common.wording import counted
from segrely.report.viewer.review import REVIEW_FILE, render_review, review_picture
from segrely.schemas.cohort import conversion
from segrely.schemas.cohort.conversion import (
    AS_CONVERTED,
    CONVERSION_FILE,
    Conversion,
    StoppedCase,
)
from segrely.schemas.cohort.site_files import COHORT_FILE
from segrely.schemas.tables import read_table, write_table

_JOURNAL, _RECEIPT = ".converted.json", ".receipt.json"
# The rows of cohort.csv whose cases are absent for now.
_KEPT_ROWS = ".cohort.csv"
_EDITABLE = SERIES_FILE, COHORT_FILE, conversion.STOPPED_FILE

# The page lies in the cohort, and a file's path may name a patient.
_BAD_FILE = "one of its files cannot be used. Converting its export names the file, and says why."
# The last version that changed a converted case. A new one converts all again, and so is refused
# where a reference was drawn or corrected on the converted scans.
_OUTPUT_VERSION = "0.1.0"
# Likewise, of the cases that have a mask from a SEG.
_SEG_VERSION = 2

log = logging.getLogger(__name__)


class CohortFolder:
    """The folder that `convert` writes. A case appears whole or not at all; earlier ones stay."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folder = OutputFolder(root, _JOURNAL, editable=_EDITABLE)

    def claim(self, cases: Collection[str] = ()) -> None:
        """Take the folder for these cases, unless another's files are in the way."""
        entries = {*_EDITABLE, REVIEW_FILE, *cases, *self._folder.written()}
        self._folder.require_removable([self.root / REVIEW_FILE])
        self._folder.claim(entries, keep=entries)

    def receipt(self, case: str, inputs: str) -> Receipt:
        """Give a case's receipt. It leaves out the reference, which a person may correct."""
        folder = self.root / case
        outputs = [folder / name for name in _file_names(case, with_reference=False)]
        return Receipt(folder / _RECEIPT, inputs, outputs)

    def has_reference(self, case: str) -> bool:
        """Whether a case's reference is there."""
        return (self.root / case / _image_name(case, REFERENCE)).exists()

    def require_replaceable(self, case: str) -> None:
        """Refuse to replace a person's files, such as a reference drawn on these scans."""
        folder = self.root / case
        note, now = folder / AS_CONVERTED, fingerprint([folder / _image_name(case, REFERENCE)])
        ours = _file_names(case, with_reference=note.exists() and note.read_text() == now)
        for path in (found := self._files_of(case)):
            if path.name not in ours or path.parent != folder:
                raise in_the_way(path)
        self._folder.require_removable(found)

    def remove(self, case: str) -> None:
        """Delete a case, its record first, so that what a kill leaves does not pass for a case."""
        folder = self.root / case
        shutil.rmtree(partial_of(folder), ignore_errors=True)
        self._folder.remove(sorted(self._files_of(case), key=lambda p: p.name != CONVERSION_FILE))
        for name in (_RECEIPT, AS_CONVERTED):
            (folder / name).unlink(missing_ok=True)
        prune(folder)

    def _files_of(self, case: str) -> list[Path]:
        return [p for p in files_in(self.root / case) if p.name not in (_RECEIPT, AS_CONVERTED)]

    def write(self, case: str, converted: ConvertedCase, atlas_brain: Volume) -> None:
        """Write a case, which must have been removed, and put it in place in one step."""
        folder = partial_of(self.root / case)
        for channel in SEQUENCES:
            write_volume(folder / _image_name(case, channel), converted.scans[channel])
        if converted.reference:
            write_volume(path := folder / _image_name(case, REFERENCE), converted.reference)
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
        write_atomically(self.root / REVIEW_FILE, render_review(cases, waiting, atlas_credit))
        return cases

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


def _image_name(case: str, role: str) -> str:
    return f"{case}-{role}.nii.gz"


def _file_names(case: str, *, with_reference: bool) -> list[str]:
    roles = (*SEQUENCES, REFERENCE) if with_reference else SEQUENCES
    return [*(_image_name(case, role) for role in roles), conversion.PICTURE_FILE, CONVERSION_FILE]


def convert_export(
    sources: Sources,
    raw: Path,
    *,
    table: Path | None,
    scheme: Scheme | None,
    atlas: Path | None,
    key: Path | None,
    workers: int | None,
) -> str:
    """Convert each case of an export that is not finished yet, and return a summary."""
    key, atlas_file, workers = key_path(raw, key), atlas_path(atlas), worker_count(workers)
    _require_places(sources, raw, key)
    # torch does not survive a fork, so the workers ask this process.
    find = in_parent(find_brain)
    template, folder = read_atlas(atlas_file, find), CohortFolder(raw)
    with scratch_beside(key) as scratch, locked(raw):
        known = _key_of(raw, key)
        _remove_digests(folder, known)
        folder.claim()
        inventory = Inventory(partial(files_under, sources.root), scratch)
        plans = plan_cases(sources, inventory, known, raw, table)
        folder.claim([plan.case for plan in plans])
        converter = Converter(template, find, inventory.files_of, scheme, scratch)
        settings = fingerprint([atlas_file], _OUTPUT_VERSION)
        jobs = [_CaseJob(plan, converter, folder, settings, known) for plan in plans]
        stopped = _run(jobs, workers)
        records = [_as_stopped(p, stopped[p.case]) for p in plans if p.case in stopped]
        cases = folder.describe(records, "" if atlas else SRI24_CREDIT)
    if len(stopped) == len(plans):
        fix = f"Mend what the warnings above name. {raw / SERIES_FILE} lists every series."
        raise InputError(sources.root, "none of its cases could be converted.", fix)
    return _summary(cases, stopped, {plan.case for plan in plans}, raw, key)


def _summary(
    cases: Mapping[str, Conversion], stopped: Collection[str], met: set[str], raw: Path, key: Path
) -> str:
    doubtful = [case for case, record in cases.items() if record.doubts]
    for case in doubtful:
        log.warning("Case %s is doubtful. %s", case, " ".join(cases[case].doubts))
    patients = len({record.patient for record in cases.values()})
    references = sum(record.has_reference for record in cases.values())
    waiting = [each.case for each in conversion.read_stopped(raw) if each.case not in stopped]
    groups = {
        "Stopped, as the warnings above say": sorted(stopped),
        "Still stopped, from an earlier run": waiting,
        "Kept from an earlier run, and not in this one": sorted(cases.keys() - met),
        "Doubtful": doubtful,
    }
    lines = [
        f"{raw} holds {counted(len(cases), 'case')} of {counted(patients, 'patient')}, "
        f"{references} with a reference.",
        *(f"{what}: {listed(names)}." for what, names in groups.items() if names),
        f"Look at every case in {raw / REVIEW_FILE}, and at the choices in {raw / SERIES_FILE}.",
        f"{key} tells who each case is. Keep it safe, and at the site.",
    ]
    return "\n".join(lines)


def _as_stopped(plan: CasePlan, problems: Sequence[InputError]) -> StoppedCase:
    causes = dict.fromkeys(p.cause if p.source == plan.case else _BAD_FILE for p in problems)
    codes = tuple(series.code for series in plan.scans.values())
    return StoppedCase(plan.case, patient_of(plan.case), " ".join(causes), codes)


def _require_places(sources: Sources, raw: Path, key: Path) -> None:
    for folder in (each.resolve() for each in (sources.root, *sources.mask_folders.values())):
        require_outside(raw, folder, both_ways=True)
        require_outside(key, folder, fix="Give another --key.")
        if not folder.is_dir():
            raise InputError(folder, "it is not a folder.", "Check the path.")
    cause = "it names the patients, so it may not lie in the cohort."
    require_outside(key, raw, cause, f"Give a --key outside {raw}.")


def _key_of(raw: Path, path: Path) -> Key:
    """Open the key, which must know the scans of every converted case."""
    key = Key(path)
    used = {key.codes.get(code, code) for own in scans_of_converted(raw).values() for code in own}
    if conversion.converted_cases(raw) and not (key.series and key.series >= used):
        cause = (
            f"it is missing or of another cohort, so the pseudonyms in {raw} could pass to "
            "other patients."
        )
        raise InputError(path, cause, "Give the cohort's key with --key, or a new --out.")
    return key


def _remove_digests(folder: CohortFolder, key: Key) -> None:
    if key.has_unkeyed_series:
        key.write()
    # With the hidden folders that a kill has left.
    cases = [path.parent.name for path in folder.root.glob(f"*/{CONVERSION_FILE}")]
    texts = [folder.root / name for name in (SERIES_FILE, REVIEW_FILE)]
    replace_digests(texts, (folder.receipt(case, "").path for case in cases), key)


@dataclass(frozen=True, eq=False)
class _CaseJob:
    """The conversion of one case. Its outcome is the problems that stopped it."""

    plan: CasePlan
    converter: Converter
    folder: CohortFolder
    settings: str
    key: Key
    sample_count: int = 1

    def finished(self) -> list[InputError] | None:
        """Give an empty outcome if the case is converted from the same inputs, or else None."""
        if self.plan.problems:
            return None
        with collect_errors([]):
            if was_finished(self._receipt, self._inputs, self.key, self.converter.scratch):
                self._receipt.write(self.plan.case)
            lacks = REFERENCE in self.plan.masks and not self.folder.has_reference(self.plan.case)
            return None if lacks or self._receipt.read() is None else []
        return None

    def run(self, progress: Progress) -> list[InputError]:
        """Convert and write the case, or warn of why it stops."""
        problems, converted = list(self.plan.problems), None
        if not problems:
            with collect_errors(problems):
                receipt, converted = self._receipt, self.converter.convert(self.plan)
        # Outside `collect_errors`: a full disk stops the run, and not just this case.
        if converted:
            self.folder.write(self.plan.case, converted, self.converter.atlas.brain)
            receipt.write(self.plan.case)
        for problem in problems:
            said = str(problem).removeprefix(f"{self.plan.case}: ")
            log.warning("Case %s is stopped: %s", self.plan.case, said)
        progress.advance()
        return problems

    @cached_property
    def _receipt(self) -> Receipt:
        return self.folder.receipt(self.plan.case, self.key.keyed(self._inputs))

    @cached_property
    def _inputs(self) -> str:
        plan, scheme = self.plan, self.converter.scheme
        files = [path for series in plan.used for path in self.converter.files_of(series)]
        scans = {role: (each.digest, each.scanner) for role, each in plan.scans.items()}
        masks = {r: (m.series.digest, m.scan and m.scan.digest) for r, m in plan.masks.items()}
        has_reference = REFERENCE in plan.masks
        meaning = dict(scheme.meaning) if scheme and has_reference else None
        seg = [_SEG_VERSION for mask in plan.masks.values() if mask.series.is_dicom]
        return fingerprint(files, self.settings, scans, masks, meaning, *seg)


def _run(jobs: Sequence[_CaseJob], workers: int) -> dict[str, list[InputError]]:
    """Convert the unfinished cases, and tell by case why any stopped."""
    done = Resumable(jobs, "cases").outcomes
    waiting = [job for job in jobs if job not in done]
    for job in waiting:
        job.folder.require_replaceable(job.plan.case)
    for job in waiting:
        job.folder.remove(job.plan.case)
    if not waiting:
        return {}
    progress = Progress("Converting", len(waiting), "cases")
    outcomes = run_in_processes(lambda job: job.run(progress), waiting, workers, progress)
    return {job.plan.case: found for job, found in zip(waiting, outcomes, strict=True) if found}
