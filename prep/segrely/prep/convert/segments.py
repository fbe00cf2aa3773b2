"""What an exported SEG or RTSTRUCT calls each part of a mask, and says of it."""

import colorsys
import re
from dataclasses import dataclass, replace

from pydicom.sr.coding import Code

from segrely.core.task.brats import CORE, ENHANCING, OEDEMA
from segrely.core.task.task import Task
from segrely.schemas.predictions.mask_notes import BOUND_KINDS, RESEARCH_ONLY, MaskNote

# The most characters of DICOM's Long String, and of its Short Text.
LONG_STRING, SHORT_TEXT = 64, 1024

_ALTERED = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_SPATIAL = Code("309825002", "SCT", "Spatial and Relational Concept")
_NEOPLASM = Code("108369006", "SCT", "Neoplasm")
_TISSUE = Code("85756007", "SCT", "Tissue")
# By label: a name, a type, a colour, and the region whose outermost tissue it is.
_BRATS = {
    CORE: ("non-enhancing tumour core", _NEOPLASM, (213, 94, 0), "TC"),
    OEDEMA: ("oedema", Code("79654002", "SCT", "Edema"), (86, 180, 233), "WT"),
    ENHANCING: ("enhancing tumour", _NEOPLASM, (240, 228, 66), "ET"),
}
# Some viewers show a segment's type as its name. A scheme that starts with 99 is private.
_NO_TISSUE = {
    "outer": Code("OUTER", "99SEGRELY", "Outer bound of a region"),
    "inner": Code("INNER", "99SEGRELY", "Inner bound of a region"),
    "unknown": Code("UNKNOWN", "99SEGRELY", "Mask of unknown kind"),
}
_MEANINGS = {
    "prediction": "A model's prediction, which carries no guarantee.",
    "outer": "Not the {}: a bound around the predicted region, which may be many times larger.",
    "inner": "Not the whole region: only the surest part of the predicted one.",
    "unknown": "It is not known whether this is a prediction, a bound or a person's mask.",
}
_STANDINGS = {
    "presumed": "Only the name of its folder tells that.",
    "edited": "It was changed or saved anew since the model made it, so nothing is guaranteed.",
}
_USELESS = "no useful bound"
# Hues that are this share of the circle apart never come close twice.
_GOLDEN = 0.381966


@dataclass(frozen=True)
class Segment:
    """A label of a prediction, or a region of a bound. Those of a bound may overlap."""

    name: str
    # The mask's values that it holds.
    values: tuple[int, ...]
    # What the mask is, as far as it holds for this segment.
    title: str
    description: str
    category: Code
    kind: Code
    colour: tuple[int, int, int]


def segments_of(task: Task, note: MaskNote, shared_label: int | None = None) -> list[Segment]:
    """List a mask's segments. In an outer bound, the value `shared_label` is in every region."""
    is_bound = note.kind in BOUND_KINDS
    if task.is_brats:
        parts = list(_BRATS.values())
    else:
        names = enumerate(task.regions if is_bound else task.labels.values())
        parts = [(name, _TISSUE, _colour(index), name) for index, name in names]
    labels, found = list(task.labels), []
    for index, (name, kind, colour, region) in enumerate(parts):
        own, remark, category = note, "", _ALTERED if task.is_brats else _TISSUE
        if is_bound:
            name, remark = task.region_names.get(region, region), note.remarks.get(region, "")
            if _USELESS in remark and f"{note.kind} mask" in remark:
                own = replace(note, level=_USELESS)
        if note.kind in _NO_TISSUE:
            category, kind = _SPATIAL, _NO_TISSUE[note.kind]
        values = task.region_labels[region] if is_bound else (labels[index],)
        values += (shared_label,) if shared_label else ()
        # A backslash would start a second value.
        name = re.sub(r"[\0-\x1f]", " ", name).replace("\\", "/")
        words = _in_words(note, f"{own.title}: {name}", remark, task)
        found.append(Segment(name, values, own.title, words, category, kind, colour))
    return found


def _colour(index: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN % 1, 0.75, 255)
    return round(red), round(green), round(blue)


def _in_words(note: MaskNote, start: str, remark: str, task: Task) -> str:
    is_unsaid = note.kind in BOUND_KINDS and not note.level and note.standing != "edited"
    sentences = [
        f"{start}, {note.model}{f' ({note.predictor})' if note.predictor else ''}.",
        _MEANINGS[note.kind].format("tumour" if task.is_brats else "structure"),
        _STANDINGS.get(note.standing),
        "Its guarantee is not known." if is_unsaid else "",
        remark and f"For this case: {remark}.",
        note.guarantee,
        f"{RESEARCH_ONLY}, not for diagnosis.",
    ]
    return " ".join(filter(None, sentences))[:SHORT_TEXT]
