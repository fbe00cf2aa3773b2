"""What `convert` settles before it reads a voxel: the pseudonyms, and the role of each series."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError, collect_errors, listed, raise_together
from segrely.core.image.formats import image_stem
from segrely.core.runtime.files import files_under
from segrely.prep.convert.choices import (
    SERIES_FILE,
    CasePlan,
    Choice,
    corrected,
    plan_case,
    read_choices,
    require_known,
    suggested_choice,
    write_choices,
)
from segrely.prep.convert.inventory import Inventory, image_series, mask_series, still_packed
from segrely.prep.convert.key import Key
from segrely.prep.convert.masks import MaskOwners
from segrely.prep.convert.series import BRAIN, MR, ROLE_WORDS, Series
from segrely.schemas.cohort.conversion import converted_cases, read_conversion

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
        given = {REFERENCE: self.labels, BRAIN: self.brain_masks}
        return {role: folder for role, folder in given.items() if folder}


def plan_cases(
    sources: Sources, inventory: Inventory, key: Key, raw: Path, table: Path | None
) -> list[CasePlan]:
    """Writes the key and `series.csv`, and prints each choice."""
    _require_all_read(sources, inventory)
    own_table = raw / SERIES_FILE
    rows = read_choices(table or own_table, key.codes) if table or own_table.exists() else {}
    found = [(key.with_code(each), tree) for each, tree in _series_by_tree(sources, inventory)]
    scans = [series for series, _ in found if series.modality == MR]
    if not scans:
        fix = "Give a folder with DICOM or NIfTI files of brain MRI, at any depth."
        raise InputError(sources.root, "it holds no MR scan.", fix)
    cases = key.name_visits(scans)
    converted = _scans_of_converted(raw)
    earlier = key.names_of(converted.keys() - {cases[scan.visit_code] for scan in scans})
    owners = MaskOwners(sources.root, scans, cases, earlier)
    codes = {series.code for series, _ in found}
    choices = [
        suggested_choice(
            series,
            owners.case_of(series, tree) if series.is_mask else cases.get(series.visit_code, ""),
        )
        for series, tree in found
    ]
    require_known(rows, codes | key.series, table or own_table)
    choices = corrected(choices, rows, table or own_table, key.series)
    choices.sort(key=lambda each: (each.case, each.series.number or 0, each.series.code))
    by_case = defaultdict(list)
    for choice in choices:
        by_case[choice.case].append(choice)
    strays = [each for each in by_case.pop("", []) if each.role]
    plans = {
        case: plan_case(case, own, table or own_table)
        for case, own in by_case.items()
        # A person may empty a case, to leave it out or to join it to another.
        if any(each.role for each in own) or not any(each.is_listed for each in own)
    }
    # Of these converted cases, the export holds only a part.
    fragments = [
        c for c, plan in plans.items() if plan.problems and converted.get(c, codes) - codes
    ]
    _require_nothing_new([each for case in fragments for each in by_case[case]], key, raw)

    masks = {each.series.code: each.case for each in choices if each.series.is_mask}
    key.add((each.series for each in choices), masks)
    key.write()
    write_choices(own_table, choices, rows)
    if emptied := [case for case, used in converted.items() if used & codes and case not in plans]:
        cause = (
            f"it leaves out {listed(emptied)}, which {raw} still holds, and a study would score."
        )
        fix = "Move the folder of each out of the cohort, and run again. Or give back its roles."
        raise InputError(table or own_table, cause, fix)

    for stray in strays:
        log.warning(
            "%s: this mask is not read, as it fits no single case. Give its `case` in %s, in the "
            "row of the series %s.",
            *(stray.series.source, table or own_table, stray.series.code),
        )
    for case, own in by_case.items():
        log.info("%s", _in_words(case, own))
    for case in fragments:
        log.warning("Case %s stays as it is, since this export holds only a part of it.", case)
    return [plan for case, plan in plans.items() if case not in fragments]


def _require_all_read(sources: Sources, inventory: Inventory) -> None:
    """A patient who is never seen is not even among the stopped cases."""
    unread = inventory.unowned(sources.root) + [
        InputError(path, "it may hold scans, and archives are not read.", "Unpack it where it is.")
        for path in still_packed(inventory.archives, files_under(sources.root))
    ]
    if not sources.skip_unread:
        way_on = "To go on without it, give --skip-unread."
        problems = [InputError(p.source, p.cause, f"{p.fix} {way_on}") for p in unread]
        raise_together(sources.root, problems)


def _scans_of_converted(raw: Path) -> dict[str, set[str]]:
    """By case, the codes of its four scans."""
    found = {}
    for case in converted_cases(raw):
        with collect_errors([]):  # A damaged case is converted again.
            found[case] = {scan.series for scan in read_conversion(raw / case).scans.values()}
    return found


def _require_nothing_new(choices: Sequence[Choice], key: Key, raw: Path) -> None:
    """A corrected mask or scan would be passed over, and the earlier one scored."""
    problems = [
        InputError(
            each.series.source,
            f"it is a new {ROLE_WORDS[each.role]} of {each.case}, which cannot be converted again "
            "without all its scans.",
            f"Put the case's scans into this export too. To leave {raw / each.case} as it is, take "
            "this out.",
        )
        for each in choices
        if each.role and key.is_new(each.series, each.case)
    ]
    raise_together(raw, problems)


def _series_by_tree(sources: Sources, inventory: Inventory) -> list[tuple[Series, Path]]:
    """Each with the folder that it was found under."""
    masks = [
        (mask_series(folder, path, role), folder)
        for role, folder in sources.mask_folders.items()
        for path in files_under(folder)
        if image_stem(path.name)
    ]
    taken = {series.source.resolve() for series, _ in masks}
    images = image_series(sources.root, [p for p in inventory.images if p.resolve() not in taken])
    return [(series, sources.root) for series in (*inventory.dicom_series(), *images)] + masks


def _in_words(case: str, choices: Sequence[Choice]) -> str:
    lines = (f"  {each.role or '-':5} {each.series}: {each.reason}" for each in choices)
    return "\n".join([case, *lines])
