"""The `convert` command: from a hospital's export to a raw cohort."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from segrely.app.commands.clinical.cohort_folder import CohortFolder
from segrely.app.commands.clinical.planning import Sources, plan_cases
from segrely.app.pipeline.resumable import Resumable
from segrely.core.cases.file_names import REFERENCE
from segrely.core.errors import InputError, listed, noting
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.runtime.outputs import locked
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.receipts import Receipt
from segrely.core.runtime.scratch import scratch_beside
from segrely.core.runtime.walking import files_under
from segrely.core.runtime.workers import run_in_processes, worker_count
from segrely.core.task.schemes import Scheme
from segrely.model.brain_extraction import find_brain
from segrely.prep.convert.atlas import SRI24_CREDIT, atlas_path, read_atlas
from segrely.prep.convert.case import Converter
from segrely.prep.convert.choices import SERIES_FILE
from segrely.prep.convert.inventory import inventory_of
from segrely.prep.convert.key import Key, key_path, patient_of
from segrely.prep.convert.plans import CasePlan
from segrely.prep.convert.unkeyed import replace_digests, was_finished
from segrely.report.common.wording import counted
from segrely.report.viewer.review import REVIEW_FILE
from segrely.schemas.conversion import (
    CONVERSION_FILE,
    Conversion,
    StoppedCase,
    converted_cases,
    read_conversion,
    read_stopped,
)

# The page lies in the cohort, and a file's path may name a patient.
_BAD_FILE = "one of its files cannot be used. Converting its export names the file, and says why."
# The last version that changed a converted case. A new one converts all again, and so is refused
# where a reference was drawn or corrected on the converted scans.
_OUTPUT_VERSION = "0.1.0"
# Likewise, of the cases that have a mask from a SEG.
_SEG_VERSION = 2

log = logging.getLogger(__name__)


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
    key, atlas_file, workers = key_path(raw, key), atlas_path(atlas), worker_count(workers)
    _require_places(sources, raw, key)
    # torch does not survive a fork, so the workers ask this process.
    find = in_parent(find_brain)
    template, folder = read_atlas(atlas_file, find), CohortFolder(raw)
    with scratch_beside(key) as scratch, locked(raw):
        known = _key_of(raw, key)
        _remove_digests(folder, known)
        folder.claim()
        inventory = inventory_of(partial(files_under, sources.root), scratch)
        plans = plan_cases(sources, inventory, known, raw, table)
        folder.claim([plan.case for plan in plans])
        converter = Converter(template, find, inventory.files_of, scheme, scratch)
        settings = fingerprint([atlas_file], _OUTPUT_VERSION)
        jobs = [_CaseJob(plan, converter, folder, settings, known) for plan in plans]
        stopped = _run(jobs, folder, workers)
        records = [_as_stopped(p, stopped[p.case]) for p in plans if p.case in stopped]
        cases = folder.describe(records, "" if atlas else SRI24_CREDIT)
    if len(stopped) == len(plans):
        fix = f"Mend what the warnings above name. {raw / SERIES_FILE} lists every series."
        raise InputError(sources.root, "none of its cases could be converted.", fix)
    earlier = sorted(cases.keys() - {plan.case for plan in plans})
    return _summary(cases, sorted(stopped), earlier, raw, key)


def _as_stopped(plan: CasePlan, problems: Sequence[InputError]) -> StoppedCase:
    causes = dict.fromkeys(p.cause if p.source == plan.case else _BAD_FILE for p in problems)
    codes = tuple(series.code for series in plan.scans.values())
    return StoppedCase(plan.case, patient_of(plan.case), " ".join(causes), codes)


def _require_places(sources: Sources, raw: Path, key: Path) -> None:
    for folder in (each.resolve() for each in (sources.root, *sources.mask_folders.values())):
        if raw.resolve().is_relative_to(folder) or folder.is_relative_to(raw.resolve()):
            cause = f"it overlaps {folder}, which is only read."
            raise InputError(raw, cause, "Choose an output folder outside it.")
        if key.resolve().is_relative_to(folder):
            raise InputError(
                key, f"it lies in {folder}, which is only read.", "Give another --key."
            )
        if not folder.is_dir():
            raise InputError(folder, "it is not a folder.", "Check the path.")
    if key.resolve().is_relative_to(raw.resolve()):
        cause = "it names the patients, so it may not lie in the cohort."
        raise InputError(key, cause, f"Give a --key outside {raw}.")


def _key_of(raw: Path, path: Path) -> Key:
    key = Key(path)
    for case in converted_cases(raw):
        used = set()
        with noting([]):  # A damaged case is converted again.
            record = read_conversion(raw / case)
            used = {key.code_in(record, role) for role in record.scans}
        if not (key.series and key.series >= used):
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
    """Its outcome is the problems that stopped it."""

    plan: CasePlan
    converter: Converter
    folder: CohortFolder
    settings: str
    key: Key
    sample_count: int = 1

    def finished(self) -> list[InputError] | None:
        if self.plan.problems:
            return None
        with noting([]):
            if was_finished(self._receipt, self._inputs, self.key, self.converter.scratch):
                self._receipt.write(self.plan.case)
            lacks = REFERENCE in self.plan.masks and not self.folder.has_reference(self.plan.case)
            return None if lacks or self._receipt.read() is None else []
        return None

    def run(self, progress: Progress) -> list[InputError]:
        problems, converted = list(self.plan.problems), None
        if not problems:
            with noting(problems):
                receipt, converted = self._receipt, self.converter.convert(self.plan)
        # Outside `noting`: a full disk stops the run, and not just this case.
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


def _run(
    jobs: Sequence[_CaseJob], folder: CohortFolder, workers: int
) -> dict[str, list[InputError]]:
    """By case, why it stopped."""
    done = Resumable(jobs, "cases").outcomes
    waiting = [job for job in jobs if job not in done]
    for job in waiting:
        folder.require_replaceable(job.plan.case)
    for job in waiting:
        folder.remove(job.plan.case)
    if not waiting:
        return {}
    progress = Progress("Converting", len(waiting), "cases")
    outcomes = run_in_processes(lambda job: job.run(progress), waiting, workers, progress)
    return {job.plan.case: found for job, found in zip(waiting, outcomes, strict=True) if found}


def _summary(
    cases: Mapping[str, Conversion],
    stopped: Sequence[str],
    earlier: Sequence[str],
    raw: Path,
    key: Path,
) -> str:
    doubtful = [case for case, record in cases.items() if record.doubts]
    for case in doubtful:
        log.warning("Case %s is doubtful. %s", case, " ".join(cases[case].doubts))
    patients = len({record.patient for record in cases.values()})
    references = sum(record.has_reference for record in cases.values())
    waiting = [each.case for each in read_stopped(raw) if each.case not in stopped]
    lines = [
        f"{raw} holds {counted(len(cases), 'case')} of {counted(patients, 'patient')}, "
        f"{references} with a reference.",
        *([f"Stopped, as the warnings above say: {listed(stopped)}."] if stopped else []),
        *([f"Still stopped, from an earlier run: {listed(waiting)}."] if waiting else []),
        *(
            [f"Kept from an earlier run, and not in this one: {listed(earlier)}."]
            if earlier
            else []
        ),
        *([f"Doubtful: {listed(doubtful)}."] if doubtful else []),
        f"Look at every case in {raw / REVIEW_FILE}, and at the choices in {raw / SERIES_FILE}.",
        f"{key} tells who each case is. Keep it safe, and at the site.",
    ]
    return "\n".join(lines)
