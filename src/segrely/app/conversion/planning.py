"""What `convert` settles before it reads a voxel: the pseudonyms, and each case's series."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE, as_text
from segrely.core.errors import InputError, collect_errors, listed, raise_together
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import files_under
from segrely.prep.convert import roles
from segrely.prep.convert.case import CasePlan, MaskPlan
from segrely.prep.convert.inventory import Inventory, image_series, mask_series, still_packed
from segrely.prep.convert.key import Key
from segrely.prep.convert.roles import BRAIN, CONTRAST_T1, MASKS, ROLE_WORDS, Choice, Roles
from segrely.prep.convert.series import MR, SEG, Series
from segrely.prep.convert.task_plans import TaskPlan, plan_task_case
from segrely.prep.convert.task_roles import TaskRoles
from segrely.schemas.cohort.conversion import Conversion, converted_cases, read_conversion

# Folders are also named after a sequence, or by a small number.
_NO_NAME = r"\d\d?|t[12]\w*|flair|seg\w*|labels?|masks?|brain|nii|gz|nifti|dicom"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """The export, and the folders of masks that lie apart from it."""

    root: Path
    labels: Path | None = None
    brain_masks: Path | None = None
    # Whether to go on without what cannot be read, and may be a patient's.
    skip_unread: bool = False

    @property
    def mask_folders(self) -> dict[str, Path]:
        """The folders of masks that were given, by role."""
        given = {REFERENCE: self.labels, BRAIN: self.brain_masks}
        return {role: folder for role, folder in given.items() if folder}


def plan_cases(
    sources: Sources, inventory: Inventory, key: Key, raw: Path, table: Path | None, rules: Roles
) -> tuple[list[CasePlan], list[str]]:
    """Plan every case of an export. Writes the key and `series.csv`, and prints each choice.

    Also lists the cases, of any export, that the table leaves out.
    """
    _require_all_read(sources, inventory)
    own_table = raw / roles.SERIES_FILE
    rows = (
        roles.read_choices(table or own_table, key.codes, rules)
        if table or own_table.exists()
        else {}
    )
    table = table or own_table
    placed = _series_by_tree(sources, inventory)
    every = rules.described([key.with_code(series) for series, _ in placed], inventory.files_of)
    if not (scans := [series for series in every if rules.is_scan(series)]):
        raise InputError(sources.root, f"it holds no {rules.sought}.", rules.where)
    cases = key.name_visits(scans)
    records = readable_records(raw)
    converted = {case: {s.series for s in own.scans.values()} for case, own in records.items()}
    earlier = key.names_of(converted.keys() - {cases[scan.visit_code] for scan in scans})
    owners = _MaskOwners(sources.root, scans, cases, earlier)
    codes = {series.code for series in every}
    choices = []
    for series, (_, tree) in zip(every, placed, strict=True):
        case = owners.case_of(series, tree) if series.is_mask else cases.get(series.visit_code, "")
        choices.append(Choice(series, case, "", "", ""))
    choices = rules.suggested(choices, set().union(*converted.values()))
    choices = roles.corrected(choices, rows, table, key.series, rules)
    choices.sort(key=lambda each: (each.case, each.series.number or 0, each.series.code))
    if isinstance(rules, TaskRoles):
        rules.name_programs(rows, table)
    by_case = defaultdict(list)
    for choice in choices:
        by_case[choice.case].append(choice)
    strays = [each for each in by_case.pop("", []) if each.role]
    plans = {
        case: _plan_case(case, own, table, rules)
        for case, own in by_case.items()
        # A person may empty a case, to leave it out or to join it to another.
        if any(each.role for each in own) or not any(each.is_listed for each in own)
    }
    # Of these converted cases, the export holds only a part.
    fragments = [c for c in plans if plans[c].problems and converted.get(c, codes) - codes]
    away = {code for code, row in rows.items() if row["role"] and code not in codes}
    fragments += [
        case
        for case, plan in plans.items()
        if case in records and case not in fragments and _would_lose(records[case], plan, away)
    ]
    _require_nothing_new([each for case in fragments for each in by_case[case]], key, raw, rules)

    key.add((each.series for each in choices), {each.series.code: each.case for each in choices})
    for code, contents in rules.contents.items() if isinstance(rules, TaskRoles) else ():
        key.add_maker(code, contents.writer)
    key.write()
    roles.write_choices(own_table, choices, rows, rules)
    now = {code: (row["case"], row["role"]) for code, row in rows.items()}
    now |= {each.series.code: (each.case, each.role) for each in choices}
    if isinstance(rules, TaskRoles):
        rules.programs.require_settled({code: role for code, (_, role) in now.items()})
        # These are deleted, so one role in any export keeps a case.
        in_use = {case for case, role in now.values() if role} | plans.keys()
        listed_cases = {case for case, _ in now.values() if case}
        listed_cases |= {case for case, own in converted.items() if own <= now.keys()}
        emptied = sorted(listed_cases - in_use)
    elif emptied := _emptied(converted, now, codes, plans):
        cause = (
            f"it leaves out {listed(emptied)}, which {raw} still holds, and a study would score."
        )
        fix = "Move the folder of each out of the cohort, and run again. Or give back its roles."
        raise InputError(table, cause, fix)

    for stray in strays:
        log.warning(
            "%s: this mask is not read, as it fits no single case. Give its `case` in %s, in the "
            "row of the series %s.",
            *(stray.series.source, table, stray.series.code),
        )
    for case, own in by_case.items():
        lines = (f"  {each.role or '-':5} {each.series}: {each.reason}" for each in own)
        log.info("%s", "\n".join([case, *lines]))
    for case in fragments:
        log.warning("Case %s stays as it is, since this export holds only a part of it.", case)
    return [plan for case, plan in plans.items() if case not in fragments], emptied


def _emptied(
    converted: Mapping[str, set[str]],
    rows: Mapping[str, tuple[str, str]],
    exported: set[str],
    planned: Collection[str],
) -> list[str]:
    """The converted cases whose series have lost their roles. `rows` are each's case and role."""
    unused = {code for code, (_, role) in rows.items() if not role}
    touched = (case for case, own in converted.items() if own & exported or own <= unused)
    return [case for case in touched if case not in planned]


def _would_lose(record: Conversion, plan: CasePlan, away: set[str]) -> bool:
    """Whether a scan of a converted case is `away`, or a structure set that none replaces."""
    if not (record.native and isinstance(plan, TaskPlan)):
        return False
    masks = {REFERENCE: record.native.reference, **record.native.predictions}
    sets = Counter(each.output for each in plan.sets)
    lost = (mask.series for name, mask in masks.items() if mask and sets[name] < len(mask.series))
    return not away.isdisjoint([*(scan.series for scan in record.scans.values()), *chain(*lost)])


def _plan_case(case: str, choices: Sequence[Choice], table: Path, rules: Roles) -> CasePlan:
    """Settle a case's scans and masks. In `table` the user can correct the choices."""
    chosen: dict[str, Choice] = {}
    problems = []
    # A task's structure sets tie only where they share a label.
    for role in rules.scans if isinstance(rules, TaskRoles) else ROLE_WORDS:
        candidates = [each for each in choices if each.role == role]
        if len(candidates) == 1:
            chosen[role] = candidates[0]
        elif candidates:
            tied = " and ".join(str(each.series) for each in candidates)
            cause = f"there is a tie for its {rules.called(role)}, between the series {tied}."
            fix = f"In {table}, leave that role to one of them, and run again."
            problems.append(InputError(case, cause, fix))
    if missing := [role for role in rules.scans if all(each.role != role for each in choices)]:
        said = " and ".join(map(rules.called, missing))
        cause = f"its {said} {'are' if missing[1:] else 'is'} missing."
        fix = f"Export that too. If it is among the case's series, give it its role in {table}."
        problems.append(InputError(case, cause, fix))
    scans = {role: chosen[role].series for role in rules.scans if role in chosen}
    if any(a.identity.is_other_person(b.identity) for a, b in combinations(scans.values(), 2)):
        cause = "its scans differ in both the patient's name and date of birth."
        fix = f"In {table}, give the roles to one person's scans. Or correct the headers."
        problems.append(InputError(case, cause, fix))
    masks = {}
    for role in (role for role in MASKS if role in chosen and not problems):
        try:
            masks[role] = _mask_plan(chosen[role], scans, choices)
        except LookupError:
            cause = f"the scan that its {ROLE_WORDS[role]} was drawn on is not among its series."
            fix = f"Export that scan too, or name another under `drawn_on` in {table}."
            problems.append(InputError(case, cause, fix))
    plan = CasePlan(case, scans, masks, problems)
    if isinstance(rules, TaskRoles):
        plan = plan_task_case(plan, choices, rules, table)
    problems = list(plan.problems)
    for path in dict.fromkeys(each.damaged for each in plan.used if each.damaged):
        cause = "a file among the case's scans is damaged, and cannot be read."
        problems.append(InputError(path, cause, "Export it again, or remove it if it is no scan."))
    return replace(plan, problems=problems)


def _mask_plan(mask: Choice, scans: Mapping[str, Series], choices: Sequence[Choice]) -> MaskPlan:
    """Find the scan that a mask was drawn on. Raises a LookupError if the case lacks it."""
    # The chosen scans first, and the contrast T1 before all.
    every = [scans[CONTRAST_T1], *scans.values()]
    every += [each.series for each in choices if each.series.modality == MR]
    if mask.drawn_on:
        named = {**scans, **{each.code: each for each in every}}[mask.drawn_on]
        return MaskPlan(mask.series, named, is_named=True)
    if mask.series.modality != SEG:
        return MaskPlan(mask.series, None)
    if uids := mask.series.drawn_on_uids:
        fitting = [each for each in every if each.identity.series_uid in uids]
    else:
        frame = mask.series.frame_of_reference
        fitting = [each for each in every if each.frame_of_reference == frame]
    others = [each for each in scans.values() if each in fitting and each != fitting[0]]
    return MaskPlan(mask.series, fitting[0], others)


def _require_all_read(sources: Sources, inventory: Inventory) -> None:
    """Refuse unread files: a patient who is never seen is not even among the stopped cases."""
    unread = inventory.unowned(sources.root) + [
        InputError(path, "it may hold scans, and archives are not read.", "Unpack it where it is.")
        for path in still_packed(inventory.archives, files_under(sources.root))
    ]
    if not sources.skip_unread:
        way_on = "To go on without it, give --skip-unread."
        problems = [InputError(p.source, p.cause, f"{p.fix} {way_on}") for p in unread]
        raise_together(sources.root, problems)


def readable_records(raw: Path) -> dict[str, Conversion]:
    """Read the records of the converted cases."""
    found = {}
    for case in converted_cases(raw):
        with collect_errors([]):  # A damaged case is converted again.
            found[case] = read_conversion(raw / case)
    return found


def _require_nothing_new(choices: Sequence[Choice], key: Key, raw: Path, rules: Roles) -> None:
    """Refuse a corrected mask or scan, which would be passed over and the earlier one scored."""
    needed = "scans and structure sets" if isinstance(rules, TaskRoles) else "scans"
    problems = [
        InputError(
            each.series.source,
            f"it is a new {rules.words[each.role]} of {each.case}, which cannot be converted again "
            f"without all its {needed}.",
            f"Put the case's {needed} into this export too. To leave {raw / each.case} as it is, "
            "take this out.",
        )
        for each in choices
        if each.role and key.is_new(each.series, each.case)
    ]
    raise_together(raw, problems)


def _series_by_tree(sources: Sources, inventory: Inventory) -> list[tuple[Series, Path]]:
    """List all series, each with the folder that it was found under."""
    masks = [
        (mask_series(folder, path, role), folder)
        for role, folder in sources.mask_folders.items()
        for path in files_under(folder)
        if image_stem(path.name)
    ]
    taken = {series.source.resolve() for series, _ in masks}
    images = image_series(sources.root, [p for p in inventory.images if p.resolve() not in taken])
    return [(series, sources.root) for series in (*inventory.dicom_series(), *images)] + masks


class _MaskOwners:
    """Finds the case that a mask belongs to, by its references, its name or its place.

    `root` is the export's folder, and `cases` gives the case of each visit's code. `earlier` gives
    the names of each case that is converted, and is not among these scans.
    """

    def __init__(
        self,
        root: Path,
        scans: Iterable[Series],
        cases: Mapping[str, str],
        earlier: Mapping[str, Iterable[str]],
    ) -> None:
        self._root, self._cases = root, cases
        self._by_uid: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._by_frame: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._under: dict[Path, set[str]] = defaultdict(set)
        for scan in scans:
            case, who = cases[scan.visit_code], scan.identity
            self._by_uid[who.series_uid].add(case)
            if scan.frame_of_reference:
                self._by_frame[scan.patient_code, scan.frame_of_reference].add(case)
            folders = [at for at in (scan.source, *scan.source.parents) if at.is_relative_to(root)]
            for folder in folders:
                self._under[folder].add(case)
            ids = (each.split("/")[-1] for each in (who.patient_id, who.study_uid))
            names = [case, who.accession, *ids]
            names += [folder.name for folder in folders[:-1] if folder.is_dir()]
            for name in names:
                self._by_name[_tokens(name)].add(case)
        taken = set(self._by_name)
        for case, own in earlier.items():
            for tokens in set(map(_tokens, own)) - taken:
                self._by_name[tokens].add(case)
        self._by_name.pop((), None)

    def case_of(self, mask: Series, tree: Path) -> str:
        """Give the case of a mask that was found under `tree`. Empty unless just one fits."""
        if mask.is_dicom:
            drawn_on = {case for uid in mask.drawn_on_uids for case in self._by_uid.get(uid, ())}
            alike = self._by_frame.get((mask.patient_code, mask.frame_of_reference), set())
            return _only(drawn_on) or self._cases.get(mask.visit_code) or _only(alike)
        around = (at for at in mask.source.parents if at in self._under and tree == self._root)
        folder = next(around, None)
        below = mask.source.relative_to(folder or tree).as_posix()
        fitting = self._named_in(_tokens(below))
        # At the top, P7-seg.nii.gz is not the mask of the export's only case, unless that is P7.
        is_unknown = folder == self._root and not fitting and re.search(r"(?i)(?<!t)\d", below)
        if folder and not is_unknown:
            fitting.append(self._under[folder])
        return _only(set.intersection(*fitting)) if fitting else ""

    def _named_in(self, tokens: tuple[str, ...]) -> list[set[str]]:
        """For each of the longest names in a path, such as a patient's, the cases that fit."""
        spans = [
            (start, stop)
            for start in range(len(tokens))
            for stop in range(start + 1, len(tokens) + 1)
            if tokens[start:stop] in self._by_name
        ]
        return [
            self._by_name[tokens[start:stop]]
            for start, stop in spans
            if not any(a <= start and stop <= b and b - a > stop - start for a, b in spans)
            and not re.fullmatch(_NO_NAME, " ".join(tokens[start:stop]))
        ]


def _tokens(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", as_text(name).casefold()))


def _only(cases: set[str]) -> str:
    return next(iter(cases)) if len(cases) == 1 else ""
