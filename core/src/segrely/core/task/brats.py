"""The default task: four MR scans of a brain tumour, in the `brats2023` labels."""

from segrely.core.task.task import LesionRule, Task, TaskChannel

CORE, OEDEMA, ENHANCING = 1, 2, 3
WHOLE_TUMOUR, TUMOUR_CORE, ENHANCING_TUMOUR = "WT", "TC", "ET"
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
# The failure analysis's features: each one's name, how to say "more of it", and the features that
# its correlation is controlled for. Without those, it has none.
FAILURE_FEATURES = {
    "wt_volume": ("WT volume", "a larger tumour", None),
    "tc_volume": ("TC volume", "a larger core", None),
    "et_volume": ("ET volume", "more enhancing tumour", ("wt_volume",)),
    "et_wt_ratio": ("ET's share of WT", "a larger enhancing share", ("wt_volume", "et_volume")),
    "et_components": (
        "Number of ET components",
        "more separate enhancing parts",
        ("wt_volume", "et_volume"),
    ),
    "et_largest_share": (
        "Largest component's share of ET",
        "one dominant enhancing part",
        ("wt_volume", "et_volume"),
    ),
}
