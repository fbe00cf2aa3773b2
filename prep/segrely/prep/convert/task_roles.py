"""The roles of series in a cohort of any task: its channels, its references and programs' masks."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError
from segrely.core.task.descriptions import folded
from segrely.core.task.task import Task
from segrely.prep.convert import channels, structure_sets
from segrely.prep.convert.key import Key, patient_of
from segrely.prep.convert.programs import MAKER, PROGRAM, Programs
from segrely.prep.convert.roles import (
    BOTH,
    NO_ROLE,
    PREDICTION,
    UNCONFIRMED,
    Choice,
    Roles,
    Row,
    Suggestion,
)
from segrely.prep.convert.series import RTSTRUCT, SEG, Series
from segrely.prep.convert.structure_names import Spellings
from segrely.prep.convert.structure_sets import Contents

OF_SETS = (REFERENCE, UNCONFIRMED, PREDICTION, BOTH)
# The columns that a person may fill, beside those of every series.csv.
WITHOUT, ABSENT, ALIGNED = "without", "absent", "aligned"
TYPED = PROGRAM, WITHOUT, ABSENT, ALIGNED
# Why one series is preferred to another, the weightiest first.
_GROUNDS = (
    "the reference was drawn on another",
    "a program's structures were drawn on another",
    "another is converted already",
    "another shares its coordinates with the other channels",
    "another is described as the channel is named",
    "derived, and another is original",
)

log = logging.getLogger(__name__)


class TaskRoles(Roles):
    """A channel's role is its name. A spreadsheet would turn its number, 0000, into 0."""

    is_redecided = True

    def __init__(self, task: Task, spellings: Spellings, key: Key) -> None:
        self.task, self.spellings, self._key = task, spellings, key
        names = [folded(channel.name) for channel in task.channels]
        taken = {*OF_SETS, *NO_ROLE, "reference"}
        are_clear = len(set(names) - taken) == len(names) and not any(map(str.isdecimal, names))
        self.channels = {
            each.name if are_clear else f"channel{number}": each
            for number, each in enumerate(task.channels)
        }
        self.scans, self.masks = tuple(self.channels), OF_SETS
        self.words = {role: f"channel {role}" for role in self.scans}
        self.words |= dict.fromkeys(OF_SETS, "structure set")
        self._modalities = sorted({channels.MODALITIES[each.kind] for each in task.channels})
        self.sought = f"{' or '.join(self._modalities)} scan in DICOM"
        self.where = "Give a folder with DICOM files, at any depth. NIfTI needs no converting."
        self.contents: dict[str, Contents] = {}
        self.programs = Programs({}, {}, Path())

    def described(
        self, series: Sequence[Series], files_of: Callable[[Series], Sequence[Path]]
    ) -> list[Series]:
        """Read what each structure set holds."""
        if other := next((each for each in series if not each.is_dicom), None):
            log.warning("%s: with a task, only DICOM is converted.", other.source)
        found = []
        for each in series:
            if each.modality in (RTSTRUCT, SEG):
                each, self.contents[each.code] = structure_sets.described(each, files_of(each))
            found.append(each)
        return found

    def is_scan(self, series: Series) -> bool:
        """Whether it has the modality of some channel."""
        return series.is_dicom and series.modality in self._modalities

    def fitting(self, series: Series) -> Sequence[str]:
        """The roles that a person may give it. None to what `export` wrote."""
        if series.holds_structures:
            return () if series.is_own else OF_SETS
        kinds = channels.MODALITIES
        return [r for r, own in self.channels.items() if kinds[own.kind] == series.modality]

    def named(self, text: str) -> str:
        """Read a role that was typed. A channel also goes by its number."""
        if re.fullmatch(r"\d{1,4}", text) and int(text) < len(self.scans):
            return self.scans[int(text)]
        known = {folded(role): role for role in (*self.scans, *OF_SETS)}
        return (known | {"reference": REFERENCE}).get(folded(text), text.lower())

    def cells(self, choice: Choice) -> dict[str, object]:
        """The cells of the further columns. Of a structure's name, they hold only its label."""
        series, contents = choice.series, self.contents.get(choice.series.code, Contents())
        drawn = [each.name for each in contents.entries if each.is_drawn]
        words = [] if series.is_mask else channels.words_of(series.identity.description)
        cells: dict[str, object] = {name: choice.cells.get(name, "") for name in TYPED}
        return cells | {
            MAKER: self.maker_of(series.code) if series.code in self.contents else "",
            "words": " ".join(words),
            "modality": series.modality if self.is_scan(series) or contents.entries else "",
            "labels": "; ".join(
                self.task.labels[v] for v in sorted(self.spellings.labels_in(drawn))
            ),
            "structures": len(contents.entries) or None,
        }

    def maker_of(self, series: str) -> str:
        """The code of the maker and model that wrote a set of this export."""
        return self._key.maker_code(self.contents[series].writer)

    def name_programs(self, rows: Mapping[str, Row], table: Path) -> None:
        """Take the programs' names from the table, whose rows are of earlier exports too."""
        makers = self._key.makers | {series: self.maker_of(series) for series in self.contents}
        self.programs = Programs(rows, makers, table)

    def suggested(self, choices: Sequence[Choice], converted: Collection[str]) -> list[Choice]:
        """Give each series its role. Of several for one channel, rules may prefer one."""
        roles = {channel: role for role, channel in self.channels.items()}
        found, confirmed = [], set()
        for choice in choices:
            if (series := choice.series).holds_structures:
                role, reason = self._whose(series)
            elif not series.is_dicom:
                role, reason = "", "not DICOM"
            else:
                fit = channels.fit_of(series, self.task.channels)
                role, reason = roles[fit.channel] if fit.channel else "", fit.reason
                confirmed |= {series.code} if fit.is_confirmed else set()
            found.append(replace(choice, role=role, suggested=role, reason=reason))
        by_case = defaultdict(list)
        for choice in self._joined(found):
            by_case[choice.case].append(choice)
        return [c for own in by_case.values() for c in self._preferred(own, converted, confirmed)]

    def _whose(self, series: Series) -> Suggestion:
        contents, by_label = self.contents[series.code], defaultdict(list)
        # A program that lists an organ without contours has found none.
        for entry in contents.entries:
            if entry.is_drawn or entry.algorithm == structure_sets.AUTOMATIC:
                for label in self.spellings.labels_in([entry.name]):
                    by_label[label].append(entry)
        return structure_sets.whose(series, contents, list(by_label.values()))

    def _joined(self, choices: Sequence[Choice]) -> list[Choice]:
        """Join a patient's studies that complete each other, and are of one day or one frame."""
        scans: dict[str, dict[str, list[Choice]]] = defaultdict(lambda: defaultdict(list))
        for choice in (each for each in choices if each.role in self.scans):
            scans[patient_of(choice.case)][choice.case].append(choice)
        moved: dict[str, str] = {}
        for studies in scans.values():
            homes = [c for c, own in studies.items() if any(e.role == self.scans[0] for e in own)]
            for case in studies.keys() - set(homes):
                fitting = [home for home in homes if _completes(studies[case], studies[home])]
                moved |= {case: fitting[0]} if len(fitting) == 1 else {}
        return [replace(each, case=moved.get(each.case, each.case)) for each in choices]

    def _preferred(
        self, choices: Sequence[Choice], converted: Collection[str], confirmed: Collection[str]
    ) -> list[Choice]:
        def drawn_on(*roles: str) -> set[str]:
            return {uid for c in choices if c.role in roles for uid in c.series.drawn_on_uids}

        def rank(choice: Choice) -> tuple[bool, ...]:
            series, others = choice.series, (c for c in scans if c.role != choice.role)
            return (
                series.identity.series_uid in drawn_on(REFERENCE, UNCONFIRMED, BOTH),
                series.identity.series_uid in drawn_on(PREDICTION),
                series.code in converted,
                any(series.shares_frame_with(other.series) for other in others),
                series.code in confirmed,
                "DERIVED" not in series.image_type,
            )

        scans = [each for each in choices if each.role in self.scans]
        ranks = {each.series.code: rank(each) for each in scans}
        best: Mapping[str, tuple[bool, ...]] = {
            role: max(ranks[each.series.code] for each in scans if each.role == role)
            for role in {each.role for each in scans}
        }

        def decided(choice: Choice) -> Choice:
            own, top = ranks.get(choice.series.code, ()), best.get(choice.role, ())
            lacks = (why for why, a, b in zip(_GROUNDS, own, top, strict=False) if a != b)
            reason = next(lacks, "")
            return replace(choice, role="", suggested="", reason=reason) if reason else choice

        return [decided(choice) for choice in choices]


def _completes(study: Sequence[Choice], home: Sequence[Choice]) -> bool:
    pairs = [(a, b) for a in study for b in home]
    return all(a.role != b.role for a, b in pairs) and any(
        a.series.shares_frame_with(b.series)
        or a.series.identity.study_date == b.series.identity.study_date != ""
        for a, b in pairs
    )


def typed_list(choice: Choice, column: str) -> list[str]:
    """Read a cell that lists several things."""
    return [
        each.strip() for each in re.split(r"[;,]", choice.cells.get(column, "")) if each.strip()
    ]


def bad_cell(choice: Choice, column: str, table: Path, fix: str) -> InputError:
    """The error for a cell that cannot be understood."""
    cause = f"the series {choice.series} has {choice.cells[column][:60]!r} under `{column}`."
    return InputError(table, cause, fix)
