"""Making a case's samples and their predictions, on the host or on the model's device."""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from segrely.core.runtime.processes import in_parent
from segrely.core.runtime.timing import StageTimes
from segrely.metrics.case.records import PredictedSample
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import Case
from segrely.schemas.predictions import Model
from segrely.schemas.study import FULL, Study
from segrely.schemas.totals import ScoringPlan

Samples = Generator[PredictedSample, None, None]


class Sampler:
    """Make it before the workers. They run `samples`, and the model stays in this process."""

    def __init__(self, model: Model, study: Study, times: StageTimes) -> None:
        self._study, self._times, self._predict = study, times, in_parent(model.predict)
        # The further policies of a full study need single voxels.
        self._keeper = keeper = model.keeper if study.decisions != FULL else None
        self._ask = in_parent(lambda name, *arguments: getattr(keeper, name)(*arguments))

    def samples(self, case: Case, name: str, plan: Callable[[], ScoringPlan]) -> Samples:
        corrupter = Corrupter.for_study(case.scans, case.crop, self._study)
        if self._keeper is None or case.reference.ignored:
            return self._on_host(corrupter, name)
        return self._on_device(corrupter, case, name, plan)

    def _on_host(self, corrupter: Corrupter, name: str) -> Samples:
        for condition in self._study.conditions:
            with self._times("corrupting"):
                scans, strength = corrupter.under(condition)
            output = self._predict(scans, f"{name} under {condition.name}")
            yield PredictedSample(condition, strength, output.predictions, output.member_dice)
            del output  # Or its maps would stay in memory while the next are made.

    def _on_device(
        self, corrupter: Corrupter, case: Case, name: str, plan: Callable[[], ScoringPlan]
    ) -> Samples:
        with self._times("uploading"):
            key = self._ask("keep", case.crop, corrupter.floors, plan())
        for condition in self._study.conditions:
            with self._times("corrupting"):
                sample, strength = corrupter.for_device(condition)
            output, change = self._ask("total", key, sample, f"{name} under {condition.name}")
            at_slice, least_sure = (partial(self._ask, n, key) for n in ("maps_at", "least_sure"))
            predictions = {
                predictor: replace(each, at_slice=at_slice, least_sure=least_sure)
                for predictor, each in output.predictions.items()
            }
            strength = strength if change is None else replace(strength, change=change)
            yield PredictedSample(condition, strength, predictions, output.member_dice)
        self._ask("release", key)
