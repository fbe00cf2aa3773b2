"""Running every predictor on one sample.

Workers read, score and write on their own, and queue for a device only for the work that runs
there. So those stages overlap with the network, and the workers bound the samples in memory.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.probability_codes import map_crop
from segrely.core.image.volume import Array
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.descriptions import document_of
from segrely.core.task.task import pairwise_dice
from segrely.model.device.copies import fetched, own_stream
from segrely.model.device.devices import is_out_of_memory, queued_work
from segrely.model.device.reduction import Reduced, Reduction, in_slabs
from segrely.model.passes.members import Identity
from segrely.model.passes.plan import Pass
from segrely.model.passes.postprocessing import Steps, postprocessed
from segrely.model.passes.preprocessing import ScanTensors
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import (
    EAGER,
    FLOAT32,
    LOGITS,
    Inference,
    Prediction,
    SampleOutput,
)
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
        """For each slab along k, each pass's (head, k, j, i) on the crop. `scans` lie at `home`.

        Most samples are one slab.
        """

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

    @property
    def device(self) -> torch.device:
        """Where they lie."""
        return self.are_finite.device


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
        run = self.inference.as_fields()
        if (run["device"], run["variant"]) == ("cpu", FLOAT32):
            run["variant"] = EAGER  # They are one way, so each keeps what the other has made.
        settings = descriptions, run, predictor_settings.mutual_information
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
        outputs = self._run(lambda home: tensors.to(home))
        with self.times("postprocessing"), own_stream(outputs.device):
            results, predictions = outputs.by_predictor, {}
            maps = [kind for reduced in results.values() for kind in reduced.maps]
            masks, member_dice, arrays = self._fetch(outputs, scans, name, maps)
            for predictor, reduced in results.items():
                labels, own = masks[predictor], [next(arrays) for _ in reduced.maps]
                packed = (kind.crops(self.task.regions, labels.origin) for kind in reduced.packed)
                predictions[predictor] = Prediction(labels, *self._crops(own, labels), *packed)
            return SampleOutput(predictions, member_dice)

    def _run(
        self, sample: Callable[[torch.device], ScanTensors], only: Runner | None = None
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
        return outputs

    def _fetch(
        self, outputs: _Outputs, scans: CroppedScans, name: str, more: Sequence[torch.Tensor]
    ) -> tuple[dict[str, Crop], dict[str, list[float]], Iterator[Array]]:
        """After one wait: each predictor's labels, the members' Dice, and `more` as arrays."""
        masks = [reduced.mask for reduced in outputs.by_predictor.values()]
        arrays = iter(fetched([outputs.are_finite, *masks, *outputs.masks, *more]))
        for each, is_finite in zip(self._passes, next(arrays), strict=True):
            if not is_finite:
                cause = f"its output for {name} is NaN or infinite."
                fix = "Check the weights and that case's intensities; on a GPU, try --device cpu."
                raise InputError(self._members[each.member].checkpoint, cause, fix)
        labels = {
            predictor: Crop(postprocessed(next(arrays).T, self._steps), scans.foreground.origin)
            for predictor in outputs.by_predictor
        }
        return labels, pairwise_dice([next(arrays).T for _ in outputs.masks], self.task), arrays

    def _crops(self, maps: Sequence[Array], labels: Crop) -> list[dict[str, Crop]]:
        """Each kind of map by region. They start where the labels do."""
        kinds = (zip(self.task.regions, kind, strict=True) for kind in maps)
        return [{r: map_crop(each.T, labels.origin) for r, each in kind} for kind in kinds]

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
        done, depth = dict.fromkeys(self._passes, 0), len(scans.air)
        turns, finite = itertools.cycle(enumerate(self._passes)), scans.air.new_ones(len(done))
        for logits in runner.logits(scans, self._passes):
            number, each = next(turns)
            # A sum is finite only if all its terms are, and the answer is read after the wait.
            finite[number].logical_and_(logits.sum().isfinite())
            for output in in_slabs(logits, heads, done[each], depth):
                if each in masks and len(masks) > 1:
                    masks[each][output.slab] = output.mask
                for name in (name for name, passes in self._plan.items() if each in passes):
                    reductions[name].add(output)
            done[each] += logits.shape[1]
            del logits, output  # Or they would stay while the next pass runs.
        assert set(done.values()) == {depth}
        results = {name: each.result for name, each in reductions.items()}
        compared = list(masks.values()) if len(masks) > 1 else []
        return _Outputs(results, compared, finite)
