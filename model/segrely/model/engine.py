"""Running every predictor on one sample.

Workers read, score and write on their own, and queue for a device only for the work that runs
there. So those stages overlap with the network, and the workers bound the samples in memory.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.probability_codes import map_crop
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.descriptions import document_of
from segrely.core.task.task import pairwise_dice
from segrely.model.device.devices import is_out_of_memory, queued_work
from segrely.model.device.reduction import Reduced, Reduction, in_slabs
from segrely.model.nnunet.members import Identity
from segrely.model.nnunet.passes import Pass
from segrely.model.nnunet.postprocessing import Steps, postprocessed
from segrely.model.nnunet.preprocessing import ScanTensors
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import LOGITS, Inference, Prediction, SampleOutput
from segrely.schemas.predictors import DROPOUT, ENSEMBLE, TTA, PredictorSettings, kind_of, primary

# The last version that changed what the same weights predict. A new one voids stored predictions.
_OUTPUT_VERSION = "0.1.0"


class Runner(Protocol):
    """Runs the members' passes on one device."""

    device: torch.device

    @property
    def variant(self) -> str:
        """The way in which the networks really run."""

    @property
    def home(self) -> torch.device:
        """The device on which whole samples lie."""

    def logits(self, scans: ScanTensors, passes: Sequence[Pass], /) -> Iterator[torch.Tensor]:
        """For each pass, (head, k, j, i) on the crop. `scans` lie at `home`."""

    def back_off(self) -> bool:
        """Take the next slower way that needs less memory. False if there is none."""


@dataclass(frozen=True, eq=False)
class _Outputs:
    """What the passes of one sample leave on the device."""

    by_predictor: Mapping[str, Reduced]
    # Of each pass behind the primary predictor.
    masks: Sequence[torch.Tensor]
    # For each pass.
    are_finite: torch.Tensor


class Engine:
    """An nnU-Net `Model`. Threads may share it, and each runner takes one sample at a time."""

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
    ) -> None:
        """`descriptions` is a fingerprint of what the weights are read with."""
        self._members, self.runners, self._plan = members, runners, plan
        self.task = members[0].heads.task
        self._run_options, self._predictor_settings = run_options, predictor_settings
        self.times, self._steps = times, postprocessing
        self._passes = list(dict.fromkeys(each for passes in plan.values() for each in passes))
        self.samples_at_once = len(runners)
        self._idle, self._turns = list(runners), threading.Condition()
        settings = descriptions, self.inference.as_fields(), predictor_settings.mutual_information
        task = [document_of(self.task)] if self.task.needs_document else []
        self.fingerprint: str | None = fingerprint(
            [], _OUTPUT_VERSION, *settings, *postprocessing, *task
        )

    @property
    def inference(self) -> Inference:
        """How it makes its predictions."""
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
            postprocessed=bool(self._steps),
        )

    def predict(self, scans: CroppedScans, name: str) -> SampleOutput:
        """Run every predictor on one sample's crop. `name` is for error messages."""
        with self.times("preprocessing"):
            tensors = ScanTensors.of(scans, pinned=self.runners[0].home.type == "cuda")
        outputs = self._run(lambda home: tensors.to(home), name)
        with self.times("postprocessing"):
            predictions = {
                predictor: self._with_maps(self._labels(reduced, scans), reduced.maps)
                for predictor, reduced in outputs.by_predictor.items()
            }
            return SampleOutput(predictions, self._member_dice(outputs))

    def _run(
        self, sample: Callable[[torch.device], ScanTensors], name: str, only: Runner | None = None
    ) -> _Outputs:
        """Wait for a runner, or for `only`, and run all passes on the scans that `sample` makes."""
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
                cause = f"its output for {name} is NaN or infinite."
                fix = "Check the weights and that case's intensities; on a GPU, try --device cpu."
                raise InputError(self._members[each.member].checkpoint, cause, fix)
        return outputs

    def _labels(self, reduced: Reduced, scans: CroppedScans) -> Crop:
        labels = postprocessed(reduced.mask.cpu().numpy().T, self._steps)
        return Crop(labels, scans.foreground.origin)

    def _with_maps(self, labels: Crop, maps: Sequence[torch.Tensor]) -> Prediction:
        """Fetch maps from the device. They start where the labels do."""
        kinds = (zip(self.task.regions, kind.cpu().numpy(), strict=True) for kind in maps)
        crops = ({r: map_crop(each.T, labels.origin) for r, each in kind} for kind in kinds)
        return Prediction(labels, *crops)

    def _member_dice(self, outputs: _Outputs) -> dict[str, list[float]]:
        return pairwise_dice([mask.cpu().numpy().T for mask in outputs.masks], self.task)

    def _with_enough_memory(
        self, runner: Runner, sample: Callable[[torch.device], ScanTensors]
    ) -> _Outputs:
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

    def _reduce(self, runner: Runner, scans: ScanTensors) -> _Outputs:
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
        compared = list(masks.values()) if len(masks) > 1 else []
        return _Outputs(results, compared, torch.stack(finite))
