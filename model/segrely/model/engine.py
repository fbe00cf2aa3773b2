"""Running every predictor on one sample.

Workers read, score and write on their own, and queue for a device only for the work that runs
there. So those stages overlap with the network, and the workers bound the samples in memory.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.probability_codes import map_crop
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.descriptions import document_of
from segrely.core.task.task import Task, pairwise_dice
from segrely.model.device.devices import (
    is_out_of_memory,
    queued_work,
)
from segrely.model.device.reduction import Reduced, Reduction, in_slabs
from segrely.model.device.resident import ResidentCase
from segrely.model.nnunet.members import Identity
from segrely.model.nnunet.passes import Pass
from segrely.model.nnunet.postprocessing import Steps, postprocessed
from segrely.model.nnunet.preprocessing import ScanTensors
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.device_histograms import DeviceCorruption, ScoringPlan
from segrely.schemas.predictions.records import LOGITS, Inference, Prediction, SampleOutput
from segrely.schemas.predictors import DROPOUT, ENSEMBLE, TTA, PredictorSettings, kind_of, primary

# The last version that changed what the same weights predict. A new one voids stored predictions.
_OUTPUT_VERSION = "0.1.0"


class Runner(Protocol):
    device: torch.device

    @property
    def variant(self) -> str: ...

    @property
    def home(self) -> torch.device: ...

    def logits(self, scans: ScanTensors, passes: Sequence[Pass], /) -> Iterator[torch.Tensor]: ...

    def back_off(self) -> bool: ...


@dataclass(frozen=True, eq=False)
class Outputs:
    """Of one sample, on the device."""

    by_predictor: Mapping[str, Reduced]
    # Of each pass behind the headline predictor.
    masks: Sequence[torch.Tensor]
    # For each pass.
    are_finite: torch.Tensor


class Engine:
    """`predict` may be called from several threads. Each of `runners` takes one at a time."""

    def __init__(
        self,
        members: Sequence[Identity],
        runners: Sequence[Runner],
        plan: Mapping[str, Sequence[Pass]],
        *,
        run_options: RunOptions,
        predictor_settings: PredictorSettings,
        times: StageTimes,
        descriptions: str = "",
        postprocessing: Steps = (),
        is_resident: bool = False,
    ) -> None:
        """`descriptions` is a fingerprint of what the weights are read with."""
        self._members, self.runners, self._plan = members, runners, plan
        self.task = members[0].heads.task
        self._run_options, self._predictor_settings, self.times = (
            run_options,
            predictor_settings,
            times,
        )
        self._steps, self.has_steps = postprocessing, bool(postprocessing)
        self._passes = list(dict.fromkeys(each for passes in plan.values() for each in passes))
        self.samples_at_once = len(runners)
        self._idle, self._turns = list(runners), threading.Condition()
        self.keeper = ResidentCases(self) if is_resident else None
        settings = (
            descriptions,
            self.inference.as_fields(),
            predictor_settings.mutual_information,
            *postprocessing,
            *([document_of(self.task)] if self.task.needs_document else []),
        )
        self.fingerprint: str | None = fingerprint([], _OUTPUT_VERSION, *settings)

    @property
    def inference(self) -> Inference:
        is_mirrored = any(len(each.flips) > 1 for each in self._passes)
        is_drawn = any(kind_of(name) in (TTA, DROPOUT) for name in self._plan)
        return Inference(
            members=len(self._members),
            passes={name: sum(len(p.flips) for p in passes) for name, passes in self._plan.items()},
            mirroring=self._run_options.mirroring and is_mirrored,
            average=self._run_options.average,
            device=max(runner.device.type for runner in self.runners),
            variant=self.runners[0].variant,
            seed=self._predictor_settings.seed if is_drawn else None,
            weight_hashes=tuple(member.sha256 for member in self._members),
            postprocessed=self.has_steps,
        )

    def predict(self, scans: CroppedScans, name: str) -> SampleOutput:
        """On the crop. `name` is for error messages."""
        with self.times("preprocessing"):
            tensors = ScanTensors.of(scans, pinned=self.runners[0].home.type == "cuda")
        outputs = self.run(lambda home: tensors.to(home), name)
        with self.times("postprocessing"):
            predictions = {
                predictor: _with_maps(self.labels(reduced, scans), reduced.maps, self.task)
                for predictor, reduced in outputs.by_predictor.items()
            }
            return SampleOutput(predictions, _member_dice(outputs, self.task))

    def run(
        self, sample: Callable[[torch.device], ScanTensors], name: str, only: Runner | None = None
    ) -> Outputs:
        """`sample` makes the scans on a device."""
        with self.times("waiting for the device"), self._turns:
            self._turns.wait_for(lambda: only in self._idle if only else self._idle)
            self._idle.remove(runner := only or self._idle[0])
        with self.times("network"):
            try:
                with torch.inference_mode(), queued_work(runner.device) as wait:
                    outputs = self._with_enough_memory(runner, sample)
            finally:
                # The next sample's work is queued while the GPU is still busy with this one.
                with self._turns:
                    self._idle.append(runner)
                    self._turns.notify_all()
            wait()
        for each, is_finite in zip(self._passes, outputs.are_finite.tolist(), strict=True):
            if not is_finite:
                raise InputError(
                    self._members[each.member].checkpoint,
                    f"its output for {name} is NaN or infinite.",
                    "Check the weights and that case's intensities; on a GPU, try --device cpu.",
                )
        return outputs

    def labels(self, reduced: Reduced, scans: CroppedScans) -> Crop:
        return Crop(
            postprocessed(reduced.mask.cpu().numpy().T, self._steps), scans.foreground.origin
        )

    def _with_enough_memory(
        self, runner: Runner, sample: Callable[[torch.device], ScanTensors]
    ) -> Outputs:
        while True:
            try:
                return self._reduce(runner, sample(runner.home))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # Its traceback would keep the failed attempt's tensors alive.
                failure = error.with_traceback(None)
            if not runner.back_off():
                raise failure

    def _reduce(self, runner: Runner, scans: ScanTensors) -> Outputs:
        heads, as_logits = self._members[0].heads, self._run_options.average == LOGITS
        reductions = {
            name: Reduction(
                heads,
                len(passes),
                scans.air,
                of_logits=as_logits and kind_of(name) == ENSEMBLE,
                information=self._predictor_settings.mutual_information,
            )
            for name, passes in self._plan.items()
        }
        masks = {
            each: torch.empty_like(scans.air, dtype=torch.uint8)
            for each in self._plan[primary(self._plan)]
        }
        finite = []
        for each, logits in zip(self._passes, runner.logits(scans, self._passes), strict=True):
            # A sum is finite only if all its terms are, and the answer is read after the wait.
            finite.append(logits.sum().isfinite())
            for output in in_slabs(logits, heads):
                if each in masks and len(masks) > 1:
                    masks[each][output.slab] = output.mask
                for name in (name for name, passes in self._plan.items() if each in passes):
                    reductions[name].add(output)
        results = {name: each.result for name, each in reductions.items()}
        return Outputs(results, list(masks.values()) if len(masks) > 1 else [], torch.stack(finite))


class ResidentCases:
    """The engine's `CaseKeeper`. A case stays with the runner that had the fewest."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._keys = engine, itertools.count()
        self._cases: dict[int, tuple[ResidentCase, Runner]] = {}
        self._last: dict[int, tuple[Reduced, Crop]] = {}

    def keep(self, scans: CroppedScans, floors: Sequence[float], plan: ScoringPlan) -> int:
        case, taken = (
            ResidentCase(ScanTensors.of(scans), floors, plan, self._engine.task),
            [*self._cases.values()],
        )
        runner = min(self._engine.runners, key=[each for _, each in taken].count)
        self._cases[key := next(self._keys)] = case, runner
        return key

    def total(
        self, key: int, sample: DeviceCorruption | CroppedScans, name: str
    ) -> tuple[SampleOutput, float | None]:
        (case, runner), engine = self._cases[key], self._engine
        self._last.pop(key, None)
        change = None

        def on(device: torch.device) -> ScanTensors:
            nonlocal change
            if not isinstance(sample, DeviceCorruption):
                return ScanTensors.of(sample).to(device)
            scans, change = case.sample(sample, device)
            return scans

        outputs, predictions = engine.run(on, name, runner), {}
        crop = case.crop if isinstance(sample, DeviceCorruption) else sample
        with engine.times("totals"), torch.inference_mode():
            for predictor, reduced in outputs.by_predictor.items():
                labels = engine.labels(reduced, crop)
                pruned = labels if engine.has_steps else None
                try:
                    totals = case.totals(reduced, pruned, crop.foreground.box)
                except torch.OutOfMemoryError:
                    on_host = Reduced(reduced.mask.cpu(), tuple(m.cpu() for m in reduced.maps))
                    totals = case.totals(on_host, pruned, crop.foreground.box)
                predictions[predictor] = Prediction(labels.trimmed(), totals=totals)
            self._last[key] = outputs.by_predictor[primary(predictions)], crop.foreground
            output = SampleOutput(predictions, _member_dice(outputs, engine.task))
        return output, None if change is None else round(float(change), 6)

    def maps_at(self, key: int, index: int) -> Prediction:
        reduced, foreground = self._last[key]
        depth = min(max(index - foreground.origin[2], 0), foreground.values.shape[2] - 1)
        labels = Crop(
            np.zeros((1, 1, 1), np.uint8), (*foreground.origin[:2], foreground.origin[2] + depth)
        )
        return _with_maps(
            labels, [each[:, depth : depth + 1] for each in reduced.maps], self._engine.task
        )

    def least_sure(self, key: int) -> Crop:
        reduced, foreground = self._last[key]
        return map_crop(reduced.maps[0].abs().amin(0).neg_().cpu().numpy().T, foreground.origin)

    def release(self, key: int) -> None:
        del self._cases[key], self._last[key]


def _with_maps(labels: Crop, maps: Sequence[torch.Tensor], task: Task) -> Prediction:
    """The maps start where the labels do."""
    kinds = (
        {
            r: map_crop(each.T, labels.origin)
            for r, each in zip(task.regions, kind.cpu().numpy(), strict=True)
        }
        for kind in maps
    )
    return Prediction(labels, *kinds)


def _member_dice(outputs: Outputs, task: Task) -> dict[str, list[float]]:
    return pairwise_dice([mask.cpu().numpy().T for mask in outputs.masks], task)
