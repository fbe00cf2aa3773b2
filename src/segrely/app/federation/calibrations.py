"""The calibrations that `pool` fits from the curves of many sites, one for each model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from segrely.app.federation.submissions import SiteFile, mismatches
from segrely.core import VERSION
from segrely.core.errors import InputError, listed
from segrely.core.task.descriptions import task_field
from segrely.metrics.recalibration.fitting import (
    default_guarantee,
    pool_region,
    without_absent_patients,
)
from segrely.report.common.guarantees import with_statements
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictions.records import UNCHECKED_SITES, names_weights
from segrely.schemas.results.calibration import CALIBRATION_FILE, MIXTURE, NEW_SITE, Calibration
from segrely.schemas.results.submission import CURVES, Curve
from segrely.schemas.study import Study

# Up to this version of the results, a curve of volumes counts patients without the region too.
_LAST_COUNTING_EVERYONE = 2


@dataclass
class SharedCalibrations:
    # By model, the name of its file and the content.
    by_model: dict[str, tuple[str, Calibration]] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)


def guarantee_option(text: str | None) -> str | None:
    if (name := text and text.lower().replace("-", "_")) not in (None, MIXTURE, NEW_SITE):
        raise InputError("--guarantee", f"{text!r} is unknown.", "Give new-site or mixture.")
    return name


def shared_calibrations(
    results: Sequence[SiteFile], study: Study, alpha: float, guarantee: str | None
) -> SharedCalibrations:
    found, models = SharedCalibrations(), defaultdict(list)
    for result in results if study.calibration_curves else ():
        models[result.model].append(result)
    for number, (model, own) in enumerate(models.items(), start=1):
        sent = [r for r in own if r.curves and not r.has_training_cases]
        if lacking := [result.site for result in own if result not in sent]:
            found.cautions.append(
                f"No calibration of {model} uses {listed(lacking)}, whose patients are too few or "
                "were seen in training."
            )
        if not _are_alike(sent):
            found.cautions.append(
                f"{model} gets no calibration, as its sites did not run it alike."
            )
        elif sent:
            name = CALIBRATION_FILE if len(models) == 1 else f"calibration-{number}.yaml"
            found.by_model[model] = name, _fitted(sent, study, alpha, guarantee)
    return found


def _are_alike(sent: Sequence[SiteFile]) -> bool:
    kinds = {(r.predictor, r.about[CURVES]["unit"], r.about["inference"] is None) for r in sent}
    return len(kinds) <= 1 and not any(mismatches(sent))


def _shared_settings(sent: Sequence[SiteFile]) -> dict[str, Any] | None:
    """With the check of the weights, if any site sent one."""
    settings = [each.about["inference"] for each in sent]
    named = [each for each in settings if names_weights(each)]
    if 0 < len(named) < len(sent):
        return {**named[0], UNCHECKED_SITES: len(sent) - len(named)}
    return settings[0] and dict(settings[0])


def _curves_of(result: SiteFile, region: str) -> Mapping[str, Curve]:
    is_earlier = result.about["format_version"] <= _LAST_COUNTING_EVERYONE
    return without_absent_patients(result.curves[region]) if is_earlier else result.curves[region]


def _fitted(
    sent: Sequence[SiteFile], study: Study, alpha: float, guarantee: str | None
) -> Calibration:
    first, unit = sent[0], sent[0].about[CURVES]["unit"]
    patients = sum(each.about["cohort"]["patients"] for each in sent)
    guarantee = guarantee or default_guarantee(len(sent), patients, alpha)
    regions = {
        region: pool_region([_curves_of(each, region) for each in sent], unit, alpha, guarantee)
        for region in study.regions
    }
    calibration = Calibration(
        about=(),
        segrely_version=VERSION,
        guarantee=guarantee,
        alpha=alpha,
        patients=patients,
        sites=len(sent),
        synthetic=first.about["synthetic"],
        conditions=(CLEAN.name,),
        task=task_field(study.task),
        predictor=first.predictor,
        inference=_shared_settings(sent),
        unit=unit,
        regions=regions,
        good_dice=study.failed_below,
        signals={},
        volumes_where_present=True,
    )
    return with_statements(calibration)
