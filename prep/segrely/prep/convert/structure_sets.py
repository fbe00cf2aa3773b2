"""What an RTSTRUCT or a SEG holds, and whose it is: a clinician's or a program's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segrely.core.cases.case_files import REFERENCE
from segrely.core.errors import InputError
from segrely.prep.convert import rtstruct_reading, seg_reading
from segrely.prep.convert.dicom_files import read_header, reading
from segrely.prep.convert.roles import BOTH, PREDICTION, UNCONFIRMED, Suggestion
from segrely.prep.convert.series import SEG, Series

AUTOMATIC, MANUAL = "AUTOMATIC", "MANUAL"
# Libraries that write one value whoever drew the masks that they were given.
_CONVERTERS = r"(?i)rt.?utils|qurit|plastimatch|platipy"


@dataclass(frozen=True)
class Entry:
    """One structure of a set. Its name is free text, which only the key may hold."""

    number: int
    name: str
    # DICOM's AUTOMATIC, SEMIAUTOMATIC or MANUAL, or empty.
    algorithm: str
    # False if it is listed without contours.
    is_drawn: bool = True


@dataclass(frozen=True)
class Contents:
    """A set's structures, and what its header says of their origin."""

    entries: Sequence[Entry] = ()
    # Its maker and model, as free text.
    writer: str = ""
    approval: str = ""
    # Why it cannot be read.
    problem: InputError | None = None

    @property
    def is_converted(self) -> bool:
        """Whether a library wrote it whose tags say nothing of who drew."""
        return re.search(_CONVERTERS, self.writer) is not None


def described(series: Series, files: Sequence[Path]) -> tuple[Series, Contents]:
    """Read a set's list of structures. Their names join its description, for the key."""
    series = replace(series, holds_structures=True)
    try:
        if len(files) > 1:
            cause = "it holds a series of several SEG files."
            raise InputError(series.source, cause, "Keep the one that is meant.")
        with reading(files[0]):
            header = read_header(files[0])
            writer = f"{series.manufacturer} {header.get('ManufacturerModelName') or ''}".strip()
            approval = str(header.get("ApprovalStatus") or "").strip().upper()
            if series.modality == SEG:
                segments = seg_reading.structures_of(header).items()
                entries = [Entry(n, each.label, each.algorithm) for n, each in segments]
                drawn = seg_reading.segments_with_frames(header)
                entries = [replace(each, is_drawn=each.number in drawn) for each in entries]
            else:
                rois = rtstruct_reading.read_structure_set(files[0]).structures
                entries = [Entry(r.number, r.name, r.algorithm, r.has_volume) for r in rois]
                series = replace(
                    series,
                    drawn_on_uids=rtstruct_reading.referenced_series(header),
                    frame_of_reference=rtstruct_reading.frame_of_reference(header),
                )
    except InputError as problem:
        return series, Contents(problem=InputError(*problem.args))
    names = "; ".join(f"{each.number}: {each.name}" for each in entries)
    description = f"{series.identity.description} [{writer}] {names}".strip()
    series = replace(series, identity=replace(series.identity, description=description))
    return series, Contents(entries, writer, approval)


def whose(series: Series, contents: Contents, wanted: Sequence[Sequence[Entry]]) -> Suggestion:
    """Suggest a set's role from its header. `wanted` holds the structures of each label."""
    if series.is_own:
        return Suggestion("", "a model's mask, which segrely exported")
    if contents.problem:
        return Suggestion(UNCONFIRMED, "it cannot be read")
    if contents.approval == "REJECTED":
        return Suggestion("", "marked as rejected")
    if not wanted:
        return Suggestion("", "none of its structures has the name of a label")
    if contents.is_converted:
        return Suggestion(UNCONFIRMED, "written by a library that does not record who drew")
    by_label = [{each.algorithm for each in own} for own in wanted]
    algorithms, is_approved = set().union(*by_label), contents.approval == "APPROVED"
    if algorithms == {AUTOMATIC, MANUAL} and algorithms in by_label:
        return Suggestion(BOTH, "an organ is marked once as manual and once as automatic")
    if algorithms == {AUTOMATIC} and not is_approved:
        return Suggestion(PREDICTION, "marked as automatic, and not approved")
    if AUTOMATIC in algorithms:
        # Planning systems keep the mark on contours that a clinician has corrected.
        how = "automatic, but approved" if algorithms == {AUTOMATIC} else "partly automatic"
        return Suggestion(UNCONFIRMED, f"marked as {how}")
    if algorithms == {MANUAL} or is_approved:
        return Suggestion(REFERENCE, "marked as " + ("approved" if is_approved else "manual"))
    return Suggestion(UNCONFIRMED, "its header does not say who drew it")
