"""A paragraph for a paper's methods, from the study as it was resolved."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from segrely.core import VERSION
from segrely.core.errors import listed
from segrely.core.task.task import CT
from segrely.metrics.scores.reliability import BINS, RELEVANT_DILATION
from segrely.metrics.statistics import verdicts
from segrely.report.common import raters, subgroups
from segrely.report.common.limits import LIMITS_METHOD
from segrely.report.common.view import ResultsView
from segrely.report.common.wording import counted, region_name
from segrely.schemas.conditions import CORRUPTION_KINDS, CT_SPREAD_HU, PER_CASE_KINDS
from segrely.schemas.ladders import climbs
from segrely.schemas.predictions.records import BFLOAT16
from segrely.schemas.predictors import DROPOUT, TTA, kind_of, passes_in
from segrely.schemas.results.sections import EIGHT_BIT_MAPS
from segrely.schemas.study import Study

_SURFACES = {
    "brats2023": "as in BraTS 2023, on surfaces weighted by area (Nikolov et al., 2021)",
    "leaderboard": "as by the package brats-evaluation, which measures distances in voxels",
    "paper": "on the masks' border voxels",
    "plain": "on surfaces weighted by area (Nikolov et al., 2021)",
}
_FLAWS = {
    "missing_predictions": ("prediction", "missing, and counted as wrong everywhere"),
    "skipped_cases": ("further case", "left out for faults in the files"),
    "partly_annotated_cases": ("case", "only partly annotated, and scored on the annotated voxels"),
    "seen_in_training": ("case", "among a model's training cases"),
}
_REFERENCES = {
    "Baid": "Baid et al. (2021), arXiv 2107.02314.",
    "Guo": "Guo et al. (2017), arXiv 1706.04599.",
    "Isensee": "Isensee et al. (2021), Nature Methods 18, 203–211.",
    "Learned-Miller": "Learned-Miller and Thomas (2019), arXiv 1905.06208.",
    "Nikolov": "Nikolov et al. (2021), arXiv 1809.04430.",
    "Reliability analysis": (
        "Reliability analysis for BraTS-GoAT segmentation: a controlled robustness study of "
        "deep-ensemble uncertainty (2026)."
    ),
}


def methods_paragraphs(
    views: Sequence[ResultsView],
    cohort: str,
    inference: Mapping[str, Any] | None,
    *,
    flaws: Mapping[str, int],
    synthetic: bool,
    is_training_unknown: bool,
) -> list[str]:
    """The methods, and then each work that they cite. `cohort` tells the cases in words."""
    study, task, is_pooled = views[0].study, views[0].task, views[0].is_pooled
    has_maps, has_models = any(view.signals for view in views), len(views) > 1
    is_unscored = study.convention in ("plain", "leaderboard")
    if_both_lack = "was not scored" if is_unscored else "scored a Dice of 1"
    varied = "passes" if kind_of(views[0].primary) in (TTA, DROPOUT) else "members"
    part, surfaces = "scan", _SURFACES[study.convention]
    if task.is_of_photos:
        part = "channel"
        surfaces = surfaces.replace("surfaces weighted by area", "outlines weighted by length")
    sentences = [
        f"We evaluated {cohort}{', all synthetic,' * synthetic} with segrely {VERSION} (NumPy "
        f"{np.__version__}, SciPy {scipy.__version__}), which follows the "
        'study "Reliability analysis for BraTS-GoAT segmentation" (2026).',
        f"Each case had the {part}{'s' * (len(task.channels) > 1)} "
        f"{', '.join(channel.name for channel in task.channels)}, and the "
        f"{'regions were' if task.regions[1:] else 'region was'} "
        f"{listed([region_name(r, task) for r in task.regions], 12)}"
        f"{' (Baid et al., 2021)' * task.is_brats}.",
        bool(task.orientation and task.needs_document)
        * (
            f"Scans reached the model in the orientation {task.orientation}, however they were "
            "stored, unless it declared its own."
        ),
        _model(inference),
        *map(_passes, dict.fromkeys(name for view in views for name in view.all_predictors)),
        task.is_of_photos
        * "Where a case had a field of view, all outside it counted as background.",
        _corruptions(study),
        "Dice, the 95th percentile of the Hausdorff distance (HD95) and the normalised surface "
        f"Dice (NSD) were computed {surfaces}.",
        f"A region that both masks lack {if_both_lack}.",
        "One that only one mask lacks scored a large penalty for HD95.",
        *(
            f"{'For one model, ' * has_models}{counted(count, noun)} "
            f"{'was' if count == 1 else 'were'} {what}."
            for name, (noun, what) in _FLAWS.items()
            if (count := flaws.get(name))
        ),
        is_training_unknown * "Whether training had included any of the patients was unknown.",
        has_maps
        * (
            f"The expected calibration error (ECE, {BINS} bins; Guo et al., 2017) and the area "
            "under the ROC curve for the detection of errors (AUROC) were "
            f"computed for each case on {f'at most {study.voxels:,}' if study.voxels else 'all'} "
            f"voxels within {RELEVANT_DILATION} steps of the reference or the "
            "prediction. Uncertainty is one minus the confidence, and disagreement the variance "
            f"of the {varied}' probabilities. A rise is the change in such a signal's mean from "
            "the clean scans, in percent."
        ),
        bool(flaws.get(EIGHT_BIT_MAPS))
        * (
            f"{'Some' if is_pooled else 'The'} maps had 8 bits. Tied voxels counted half in AUROC, "
            "and other ranks were averaged over all orders of a tie."
        ),
        _intervals(study.min_cases, is_pooled),
        (len(study.conditions) > 1) * _verdicts(has_maps, is_pooled),
        *LIMITS_METHOD[: 1 + has_maps] * climbs(study.conditions),
        subgroups.methods(views),
        raters.methods(views),
        f"The study's preparation and analysis hashes begin with {study.preparation_hash[:12]} and "
        f"{study.analysis_hash[:12]}.",
    ]
    text = " ".join(filter(None, sentences))
    return [text, *(reference for name, reference in _REFERENCES.items() if name in text)]


def _intervals(min_cases: int, is_pooled: bool) -> str:
    return (
        "Intervals are at 95%, and treat a patient's scans as one unit. Mean scores have "
        "Student's, and Gaffke's, which allows for rare failures (Learned-Miller and Thomas, 2019)"
        f"{', approximated from the moments' * is_pooled}. Changes have Student's, and rises that "
        "of the delta method, over the pairs that have both masks."
    ) + is_pooled * (
        f" Sites withheld figures of fewer than {min_cases} patients, and every case weighs alike."
    )


def _verdicts(has_maps: bool, is_pooled: bool) -> str:
    family = "the corruptions" + is_pooled * " and the sites"
    return (
        f"A fall in the submitted mask's Dice counted from {verdicts.NOTABLE_FALL_IN_DICE}, by a "
        f"one-sided t test at {verdicts.LEVEL:.1%} with Holm's correction for {family}."
    ) + has_maps * (
        " It counted as silent if uncertainty near the prediction was also shown to rise by less "
        f"than {verdicts.NOTABLE_RISE_PERCENT:g}%, at the same level."
    )


def _model(inference: Mapping[str, Any] | None) -> str:
    if not inference:
        return ""
    members = inference["members"]
    said = (
        f"The model had {counted(members, 'member')}"
        + (members > 1) * f", whose {inference['average']} were averaged"
    )
    # Only segrely's own engine knows whether it mirrored.
    if inference["mirroring"] is None:
        return f"{said}."
    said += (
        ". It "
        + bool(inference.get("variant")) * "was an nnU-Net (Isensee et al., 2021), and "
        + "ran "
        + (inference.get("variant") == BFLOAT16) * "in bfloat16, "
        + f"{'with' if inference['mirroring'] else 'without'} mirroring"
        + any(kind_of(name) == TTA for name in inference.get("passes") or ()) * " within a pass"
    )
    return f"{said} and {'with' if inference.get('postprocessed') else 'without'} post-processing."


def _passes(predictor: str) -> str:
    """How one network's passes were made to differ."""
    count = f"{passes} passes" if (passes := passes_in(predictor)) else "passes"
    return {
        TTA: f"Test-time augmentation averaged {count} of the first member: a plain one, and "
        "others with each flip that the model allows, and up to 10% of change in intensity.",
        DROPOUT: f"MC dropout averaged {count} of the first member.",
    }.get(kind_of(predictor), "")


def _corruptions(study: Study) -> str:
    levels: dict[str, list[str]] = {}
    for condition in (each for each in study.conditions[1:] if each.draw == 1):
        levels.setdefault(condition.kind, []).append(condition.level_name)
    kinds = "; ".join(
        f"{CORRUPTION_KINDS[kind].title} ({CORRUPTION_KINDS[kind].level_label}: {', '.join(own)})"
        for kind, own in levels.items()
    )
    has_ct = any(channel.kind == CT for channel in study.task.channels)
    unit = has_ct * f" For CT, one SD stands for {CT_SPREAD_HU:g} HU."
    if drawn := [CORRUPTION_KINDS[kind].title for kind in levels if kind in PER_CASE_KINDS]:
        who = "All cases met the same" if study.shares_patterns else "Each case met its own"
        unit += f" {who} random {' and '.join(drawn)}."
    return (
        kinds
        and f"Besides the clean scans, each case was segmented under these corruptions, "
        f"with the seed {study.seed}: {kinds}.{unit}"
    )
