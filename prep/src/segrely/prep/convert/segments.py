"""The segments of a SEG, each of which says what it is and which model made it."""

import re
from collections.abc import Iterator
from dataclasses import replace

import highdicom
from highdicom.color import CIELabColor
from pydicom.sr.coding import Code

from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA, REGION_NAMES
from segrely.core.version import VERSION
from segrely.schemas.mask_notes import BOUND_KINDS, RESEARCH_ONLY, MaskNote

# The most characters of DICOM's Long String, and of its Short Text.
LONG_STRING, _SHORT_TEXT = 64, 1024
_ALTERED = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_SPATIAL = Code("309825002", "SCT", "Spatial and Relational Concept")
_NEOPLASM = Code("108369006", "SCT", "Neoplasm")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# By label, which is also the segment's number.
_TISSUES = {
    CORE: ("non-enhancing tumour core", _NEOPLASM),
    OEDEMA: ("oedema", Code("79654002", "SCT", "Edema")),
    ENHANCING: ("enhancing tumour", _NEOPLASM),
}
_COLOURS = {CORE: (213, 94, 0), OEDEMA: (86, 180, 233), ENHANCING: (240, 228, 66)}
# Each takes the number and the colour of its outermost tissue.
_REGIONS = {CORE: "TC", OEDEMA: "WT", ENHANCING: "ET"}
# Some viewers show a segment's type as its name. A scheme that starts with 99 is private.
_NO_TISSUE = {
    "outer": Code("OUTER", "99SEGRELY", "Outer bound of a region"),
    "inner": Code("INNER", "99SEGRELY", "Inner bound of a region"),
    "unknown": Code("UNKNOWN", "99SEGRELY", "Mask of unknown kind"),
}
_MEANINGS = {
    "prediction": "A model's prediction, which carries no guarantee.",
    "outer": "Not the tumour: a bound around the predicted region, which may be many times larger.",
    "inner": "Not the whole region: only the surest part of the predicted one.",
    "unknown": "It is not known whether this is a prediction, a bound or a person's mask.",
}
_STANDINGS = {
    "presumed": "Only the name of its folder tells that.",
    "edited": "It was changed or saved anew since the model made it, so nothing is guaranteed.",
}
_USELESS = "no useful bound"


def segment_labels(note: MaskNote) -> list[tuple[int, ...]]:
    """Those that each segment holds. A bound is of a region, so its segments overlap."""
    is_bound = note.kind in BOUND_KINDS
    return [BRATS.region_labels[r] if is_bound else (label,) for label, r in _REGIONS.items()]


def segment_descriptions(note: MaskNote) -> Iterator[highdicom.seg.SegmentDescription]:
    facts = {"mask": note.title, "predictor": note.predictor}
    facts["weights_sha256"] = " ".join(note.weight_hashes)
    algorithm = highdicom.AlgorithmIdentificationSequence(
        f"{note.title}, {note.model}"[:LONG_STRING],
        _ARTIFICIAL_INTELLIGENCE,
        VERSION,
        "segrely",
        {name: fact for name, fact in facts.items() if fact},
    )
    for number, region in _REGIONS.items():
        name, tissue = _TISSUES[number]
        own, remark = note, ""
        if note.kind in BOUND_KINDS:
            name, remark = REGION_NAMES[region], note.remarks.get(region, "")
            if _USELESS in remark and f"{note.kind} mask" in remark:
                own = replace(note, level=_USELESS)
        start = f"{own.title}: {name}"
        segment = highdicom.seg.SegmentDescription(
            number,
            f"{start} [{note.model[: LONG_STRING - len(start) - 3]}]",
            _SPATIAL if note.kind in _NO_TISSUE else _ALTERED,
            _NO_TISSUE.get(note.kind, tissue),
            "SEMIAUTOMATIC" if note.standing == "edited" else "AUTOMATIC",
            algorithm,
            display_color=CIELabColor.from_rgb(*_COLOURS[number]),
        )
        segment.SegmentDescription = _in_words(note, start, remark)
        yield segment


def name_in(label: str) -> str:
    """Without the mask's title and the model's name, where `export` wrote the label."""
    names = "|".join([*REGION_NAMES.values(), *(name for name, _ in _TISSUES.values())])
    return re.sub(rf"^.*?: ({names}) \[.*\]$", r"\1", label)


def _in_words(note: MaskNote, start: str, remark: str) -> str:
    is_unsaid = note.kind in BOUND_KINDS and not note.level and note.standing != "edited"
    sentences = [
        f"{start}, {note.model}{f' ({note.predictor})' if note.predictor else ''}.",
        _MEANINGS[note.kind],
        _STANDINGS.get(note.standing),
        "Its guarantee is not known." if is_unsaid else "",
        remark and f"For this case: {remark}.",
        note.guarantee,
        f"{RESEARCH_ONLY}, not for diagnosis.",
    ]
    return " ".join(filter(None, sentences))[:_SHORT_TEXT]
