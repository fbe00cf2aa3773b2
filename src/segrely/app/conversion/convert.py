"""The `convert` command: from a hospital's export to a raw cohort."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from segrely.app.conversion.folders import CohortFolder, TaskFolder
from segrely.app.conversion.planning import Sources, plan_cases, readable_records
from segrely.core.errors import InputError, collect_errors, listed
from segrely.core.runtime.files import files_under, require_outside, scratch_beside
from segrely.core.runtime.outputs import locked
from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resuming import Receipt, Resumable, fingerprint
from segrely.core.runtime.workers import run_in_processes, worker_count
from segrely.core.task.datasets import DATASET_FILE
from segrely.core.task.descriptions import folded
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import PET, Task
from segrely.model.brain_extraction import find_brain
from segrely.prep.convert.alignment import SRI24_CREDIT, atlas_path, read_atlas
from segrely.prep.convert.case import CasePlan, Converter
from segrely.prep.convert.inventory import Inventory
from segrely.prep.convert.key import Key, key_path, patient_of, replace_digests, was_finished
from segrely.prep.convert.roles import SERIES_FILE, Roles
from segrely.prep.convert.structure_names import Spellings
from segrely.prep.convert.suv import SUV
from segrely.prep.convert.task_case import TaskConverter, scale_of
from segrely.prep.convert.task_plans import TaskPlan
from segrely.prep.convert.task_roles import TaskRoles
from segrely.report.common.wording import counted
from segrely.report.viewer.review import REVIEW_FILE
from segrely.report.viewer.task_review import structure_remarks
from segrely.schemas.cohort import conversion
from segrely.schemas.cohort.conversion import CONVERSION_FILE, Conversion, StoppedCase
from segrely.schemas.tasks import TASK_FILE, read_spellings, read_task, task_of_cohort

# The page lies in the cohort, and a file's path may name a patient.
_BAD_FILE = "one of its files cannot be used. Converting its export names the file, and says why."
# The last version that changed a converted case. A new one converts all again, and so is refused
# where a reference was drawn or corrected on the converted scans.
_OUTPUT_VERSION = "0.1.0"
# Likewise, of the cases that have a mask from a SEG.
_SEG_VERSION = 2
# Likewise, of the cases of a task.
_TASK_VERSION = 1
_CT_SLICE_VOXELS = 512 * 512

log = logging.getLogger(__name__)


class BrainConversion:
    """The conversion of brain MRI onto an atlas."""

    def __init__(self, raw: Path, scheme: Scheme | None, atlas: Path | None) -> None:
        self.folder, self.credit = CohortFolder(raw), "" if atlas else SRI24_CREDIT
        self._scheme, self._atlas_file = scheme, atlas_path(atlas)
        # torch does not survive a fork, so the workers ask this process.
        self._find = in_parent(find_brain)
        self._atlas = read_atlas(self._atlas_file, self._find)

    def rules(self, key: Key) -> Roles:
        """The rules for its series. Refuses the cohort of a task."""
        if not task_of_cohort(raw := self.folder.root).is_brats:
            fix = "Give the same --task as before, or a new --out."
            raise InputError(raw, "it was converted for a task.", fix)
        return Roles()

    def jobs(
        self, plans: Sequence[CasePlan], inventory: Inventory, key: Key, scratch: Path
    ) -> "list[_CaseJob]":
        """Make each case's job."""
        atlas, scheme = self._atlas, self._scheme
        converter = Converter(atlas, self._find, inventory.files_of, scheme, scratch)
        settings = fingerprint([self._atlas_file], _OUTPUT_VERSION)

        def inputs(plan: CasePlan) -> str:
            scans = {role: (each.digest, each.scanner) for role, each in plan.scans.items()}
            masks = {r: (m.series.digest, m.scan and m.scan.digest) for r, m in plan.masks.items()}
            meaning = dict(scheme.meaning) if scheme and plan.has_reference else None
            seg = [_SEG_VERSION for mask in plan.masks.values() if mask.series.is_dicom]
            return fingerprint(_files(plan, inventory), settings, scans, masks, meaning, *seg)

        def convert(plan: CasePlan) -> Callable[[], None]:
            return partial(self.folder.write, plan.case, converter.convert(plan), atlas.brain)

        return [
            _CaseJob(plan, self.folder, key, scratch, partial(inputs, plan), partial(convert, plan))
            for plan in plans
        ]

    def remarks(self, cases: Mapping[str, Conversion]) -> list[str]:
        """What the summary says of all cases together."""
        return []


class TaskConversion:
    """The conversion of any organ onto its first channel's grid. `source` is the task's file."""

    credit = ""

    def __init__(self, raw: Path, task: Task, source: Path) -> None:
        if task.is_of_photos:
            raise InputError(source, "it is a task of 2-D images.", "Give one of CT, MR or PET.")
        self.folder, self._task = TaskFolder(raw, task), task
        self._spellings = Spellings(task.labels, read_spellings(source, task), source)

    def rules(self, key: Key) -> Roles:
        """The rules for its series. Refuses the cohort of another task."""
        raw = self.folder.root
        is_other = any(not record.native for record in readable_records(raw).values())
        for path in filter(Path.exists, (raw / TASK_FILE, raw / DATASET_FILE)):
            is_other |= _content_of(read_task(path)) != _content_of(self._task)
        if is_other:
            cause = "it was converted for other channels or labels than the task has."
            raise InputError(raw, cause, "Give the task that it was converted for, or a new --out.")
        return TaskRoles(self._task, self._spellings, key)

    def jobs(
        self, plans: Sequence[CasePlan], inventory: Inventory, key: Key, scratch: Path
    ) -> "list[_CaseJob]":
        """Write the task, and make each case's job."""
        self.folder.write_task()
        unit, kinds = self._pet_unit(plans, inventory), [c.kind for c in self._task.channels]
        converter = TaskConverter(self._task, inventory.files_of, scratch, unit)

        def inputs(plan: TaskPlan) -> str:
            scans = [(each.digest, each.scanner) for each in plan.scans.values()]
            sets = [
                vars(each) | {"series": each.series.digest, "scan": each.scan and each.scan.digest}
                for each in plan.sets
            ]
            settings = _TASK_VERSION, _content_of(self._task), kinds, unit, plan.aligned
            return fingerprint(_files(plan, inventory), settings, scans, sets)

        def convert(plan: TaskPlan) -> Callable[[], None]:
            makers = {each.output: key.makers[each.series.code] for each in plan.sets}
            return partial(self.folder.write_case, plan.case, converter.convert(plan), makers)

        return [
            _CaseJob(plan, self.folder, key, scratch, partial(inputs, plan), partial(convert, plan))
            for plan in plans
            if isinstance(plan, TaskPlan)
        ]

    def _pet_unit(self, plans: Sequence[CasePlan], inventory: Inventory) -> str:
        """That of the cases which stay, or else SUV if any PET allows it, or the usual one."""
        roles = [channel.role for channel in self._task.channels if channel.kind == PET]
        planned, stored = {plan.case for plan in plans}, Counter[str]()
        for case, record in readable_records(self.folder.root).items() if roles else ():
            if record.native and case not in planned:
                return record.native.units[roles[0]]
        for series in (plan.scans[r] for plan in plans if not plan.problems for r in roles):
            with collect_errors([]):  # It stops its own case later.
                if (scale := scale_of(series, inventory.files_of)).to_suv:
                    return SUV
                stored[scale.stored_unit] += 1
        return max(sorted(stored), key=stored.__getitem__, default=SUV)

    def remarks(self, cases: Mapping[str, Conversion]) -> list[str]:
        """What the summary says of all cases together."""
        return structure_remarks(cases, self._task)


def convert_export(
    sources: Sources,
    way: BrainConversion | TaskConversion,
    *,
    table: Path | None,
    key: Path | None,
    workers: int | None,
) -> str:
    """Convert each case of an export that is not finished yet, and return a summary."""
    folder, raw = way.folder, way.folder.root
    key, count = key_path(raw, key), worker_count(workers)
    _require_places(sources, raw, key)
    with scratch_beside(key) as scratch, locked(raw):
        known = _key_of(raw, key)
        rules = way.rules(known)
        _remove_digests(folder, known)
        folder.claim()
        inventory = Inventory(partial(files_under, sources.root), scratch)
        plans, left_out = plan_cases(sources, inventory, known, raw, table, rules)
        folder.claim(met := {plan.case for plan in plans})
        if isinstance(folder, TaskFolder) and isinstance(rules, TaskRoles):
            folder.withdraw(left_out)
            for case, record in readable_records(raw).items():
                if case not in met:
                    folder.rename_programs(case, record, rules.programs.name_of)
            slices = max((s.slices for plan in plans for s in plan.scans.values()), default=0)
            count = worker_count(workers, slices * _CT_SLICE_VOXELS)
        stopped = _run(way.jobs(plans, inventory, known, scratch), count)
        records = [_as_stopped(p, stopped[p.case]) for p in plans if p.case in stopped]
        cases = folder.describe(records, way.credit)
    if len(stopped) == len(plans) and (plans or not left_out):
        fix = f"Mend what the warnings above name. {raw / SERIES_FILE} lists every series."
        raise InputError(sources.root, "none of its cases could be converted.", fix)
    return _summary(cases, stopped, met, way.remarks(cases), raw, key)


def _content_of(task: Task) -> tuple[object, ...]:
    """What a cohort's files depend on. Regions and the settings of scores may change."""
    return [folded(c.name) for c in task.channels], {v: folded(n) for v, n in task.labels.items()}


def _files(plan: CasePlan, inventory: Inventory) -> list[Path]:
    return [path for series in plan.used for path in inventory.files_of(series)]


def _summary(
    cases: Mapping[str, Conversion],
    stopped: Collection[str],
    met: set[str],
    remarks: Sequence[str],
    raw: Path,
    key: Path,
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
        *remarks,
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
    used = {key.code_in(own, role) for own in readable_records(raw).values() for role in own.scans}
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
    replace_digests(texts, (folder.receipt(CasePlan(case), "").path for case in cases), key)


@dataclass(frozen=True, eq=False)
class _CaseJob:
    """The conversion of one case. Its outcome is the problems that stopped it."""

    plan: CasePlan
    folder: CohortFolder
    key: Key
    scratch: Path
    # Of all that the case is made from.
    fingerprint: Callable[[], str]
    # Converts the case in memory, and gives the function that writes it.
    convert: Callable[[], Callable[[], None]]
    sample_count: int = 1

    def finished(self) -> list[InputError] | None:
        """Give an empty outcome if the case is converted from the same inputs, or else None."""
        if self.plan.problems:
            return None
        with collect_errors([]):
            if was_finished(self._receipt, self._inputs, self.key, self.scratch):
                self._receipt.write(self.plan.case)
            lacks = self.plan.has_reference and not self.folder.has_reference(self.plan.case)
            return None if lacks or self._receipt.read() is None else []
        return None

    def run(self, progress: Progress) -> list[InputError]:
        """Convert and write the case, or warn of why it stops."""
        problems, write = list(self.plan.problems), None
        if not problems:
            with collect_errors(problems):
                receipt, write = self._receipt, self.convert()
        # Outside `collect_errors`: a full disk stops the run, and not just this case.
        if write:
            write()
            receipt.write(self.plan.case)
        for problem in problems:
            said = str(problem).removeprefix(f"{self.plan.case}: ")
            log.warning("Case %s is stopped: %s", self.plan.case, said)
        progress.advance()
        return problems

    @cached_property
    def _receipt(self) -> Receipt:
        return self.folder.receipt(self.plan, self.key.keyed(self._inputs))

    @cached_property
    def _inputs(self) -> str:
        return self.fingerprint()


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
