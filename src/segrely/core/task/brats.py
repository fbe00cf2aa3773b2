"""The default task, BraTS, and the names that people give to scans, tissues and folders."""

import re

from segrely.core.task.task import LesionRule, Task, TaskChannel

CORE, OEDEMA, ENHANCING = 1, 2, 3
WHOLE_TUMOUR, ENHANCING_TUMOUR = "WT", "ET"
REGION_NAMES = {"WT": "whole tumour", "TC": "tumour core", "ET": "enhancing tumour"}
# The diagonal of a BraTS volume, rounded up.
PENALTY_MM = 374.0

BRATS = Task(
    channels=(
        TaskChannel("t1n", "T1"),
        TaskChannel("t1c", "contrast T1"),
        TaskChannel("t2w", "T2"),
        TaskChannel("t2f", "FLAIR"),
    ),
    labels={CORE: "non-enhancing core", OEDEMA: "oedema", ENHANCING: "enhancing"},
    region_labels={"WT": (CORE, OEDEMA, ENHANCING), "TC": (CORE, ENHANCING), "ET": (ENHANCING,)},
    penalty_mm=PENALTY_MM,
    lesion_rules={
        "gli": LesionRule(3, 50),
        "ssa": LesionRule(3, 50),
        "ped": LesionRule(3, 50),
        "men": LesionRule(1, 50),
        "met": LesionRule(1, 2),
    },
    name="BraTS",
    region_names=REGION_NAMES,
    convention="brats2023",
    needs_document=False,
    has_schemes=True,
    has_structure_files=False,
    is_skull_stripped=True,
    orientation="LPS",
    displayed_roles=("t1c", "t2f"),
    enhancing_role="t1c",
    is_brats=True,
)
CHANNELS = BRATS.roles

# How QU-BraTS ends the name of each region's map.
QU_ENDINGS = {"WT": "_unc_whole", "TC": "_unc_core", "ET": "_unc_enhance"}
# Names that people give to a region, in lower-case letters, and what is left of it once those
# inside it are painted.
REGION_SPELLINGS = {"wt|wholetumou?r": OEDEMA, "tc|(tumou?r)?core": CORE, "et": ENHANCING}
_VOLUMES = ("wt_volume", "et_volume")
# The failure analysis's features: each one's name, how to say "more of it", and the features that
# its correlation is controlled for. Without those, it has none.
FAILURE_FEATURES = {
    "wt_volume": ("WT volume", "a larger tumour", None),
    "tc_volume": ("TC volume", "a larger core", None),
    "et_volume": ("ET volume", "more enhancing tumour", ("wt_volume",)),
    "et_wt_ratio": ("ET's share of WT", "a larger enhancing share", _VOLUMES),
    "et_components": ("Number of ET components", "more separate enhancing parts", _VOLUMES),
    "et_largest_share": (
        "Largest component's share of ET",
        "one dominant enhancing part",
        _VOLUMES,
    ),
}

_CHANNEL_NAMES = {
    "t1n": r"t1(w|n|native|pre|weighted)?",
    "t1c": r"t1w?(c|ce|gd|gad|post|contrast)|(c|ce)t1w?",
    "t2w": r"t2(w|weighted)?",
    "t2f": r"t2f|(t2w?)?flair",
}
# Matched in order against a label's name in lower-case letters.
_TISSUE_NAMES = (
    (r"resection|cavity|^rc$", 0),
    *((f"^({spelling})$", tissue) for spelling, tissue in REGION_SPELLINGS.items()),
    (r"edema|^ed$|snfh|flair|surrounding", OEDEMA),
    (r"necro|(non|not|un)\w*enh|cyst|^(ncr|net|netc|ncrnet|cc)$", CORE),
    (r"enhanc", ENHANCING),
)
# How a name or a folder marks one of a patient's visits.
VISIT = (
    r"(?:(?:time[-_ ]?point|time|tp|visit|session|fu)[-_ ]?\d\d?|week[-_ ]?\d+(?:-\d)?|fu\d+d"
    r"|baseline|follow[-_ ]?up\d?|(?:pre|mid|post)[-_ ]?(?:op|rt|treatment)|recurrence)"
)
# How a name marks a moment of the heartbeat, perhaps after the view.
PHASE = r"(?:(?:[sl]ax?|[234]ch)[-_ ])?(?:frame[-_ ]?\d+|e[ds])"
IMAGES_FOLDER = re.compile(r"images?(tr|ts|val?)?|scans|volumes", re.IGNORECASE)
# Only to tell files of structures from cases where no task names them. No reading rests on it.
_ORGAN = re.compile(
    r"((left|right)[-_ ])?(liver|spleen|kidney|pancreas|stomach|gall.?bladder|(urinary.)?bladder"
    r"|o?esophagus|duodenum|colon|rectum|prostate|aorta|heart|lung|trachea|adrenal|femur|hip"
    r"|spinal.?cord|parotid|mandible)([-_ ](left|right|[lr]|gland|upper|middle|lower|lobe))*"
    r"|vertebrae_[ctls]\d\d?|rib_(left|right)_\d\d?",
    re.IGNORECASE,
)
_GENERIC_FOLDER = (
    r"anat|nii|nifti|mri?|data|raw|images?|scans?|labels?|masks?|gt|seg(s|mentations?)?|references?"
    r"|skull.?strip(ped)?|vsd\.brain.*"
)


def channel_named(name: str) -> str | None:
    """The BraTS channel that a name stands for, if any."""
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    fitting = (role for role, pattern in _CHANNEL_NAMES.items() if re.fullmatch(pattern, plain))
    return next(fitting, None)


def tissue_named(name: str) -> int | None:
    """The `brats2023` label that a name stands for, or 0 for a tissue that is in no region."""
    plain = re.sub(r"[^a-z]", "", name.lower())
    return next((tissue for pattern, tissue in _TISSUE_NAMES if re.search(pattern, plain)), None)


def is_organ(name: str) -> bool:
    """Whether it is the name of a common organ."""
    return _ORGAN.fullmatch(name) is not None


def is_generic_folder(name: str) -> bool:
    """Whether a folder only sorts a case's files, and so does not name the case."""
    # XNAT numbers the folder of each scan, as in 2_T1GD.
    name = re.sub(r"^\d_(?=t[12]|flair|mask)", "", name.lower())
    return bool(re.fullmatch(_GENERIC_FOLDER, name) or channel_named(name))
