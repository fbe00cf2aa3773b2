"""Running every predictor on one sample.

Workers read, score and write on their own, and queue for a device only for the work that runs
there. So those stages overlap with the network, and the workers bound the samples in memory.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.probability_codes import map_crop
from segrely.core.image.volume import Array
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.descriptions import document_of
from segrely.core.task.task import pairwise_dice
from segrely.model.passes import arrays
from segrely.model.passes.arrays import AnyArray, Device
from segrely.model.passes.members import Identity
from segrely.model.passes.plan import Pass
from segrely.model.passes.postprocessing import Steps, postprocessed
from segrely.model.passes.reduction import Reduced, Reduction, in_slabs
from segrely.model.passes.samples import ScanArrays, on_whole_grid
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

    device: Device

    @property
    def variant(self) -> str | None:
        """The way in which the networks really run, if that is known."""

    @property
    def home(self) -> Device:
        """The device on which whole samples lie."""

    def logits(self, scans: ScanArrays, passes: Sequence[Pass], /) -> Iterator[AnyArray]:
        """For each slab along k, each pass's (head, k, j, i) on the crop. `scans` lie at `home`.

        Most samples are one slab.
        """

    def back_off(self) -> bool:
        """Take the next slower way that needs less memory. False if there is none."""


class Work(Protocol):
    """What depends on the library of a runner's arrays."""

    def taken_in(self, crop: CroppedScans, home: Device, /) -> ScanArrays:
        """The scans on the host, ready to go to `home`."""

    def queued(self, device: Device, /) -> AbstractContextManager[Callable[[], None]]:
        """Give a function that, after the block, waits for all that the block queued."""

    def own_stream(self, device: Device, /) -> AbstractContextManager[None]:
        """Keep the block's work from waiting behind that of other threads."""

    def fetched(self, found: Sequence[AnyArray], /) -> list[Array]:
        """The arrays on the host."""

    def is_out_of_memory(self, error: RuntimeError, /) -> bool:
        """Whether a slower way could avoid the error."""


class _NumpyWork:
    """The `Work` of arrays that are on the host from the start."""

    def taken_in(self, crop: CroppedScans, home: Device) -> ScanArrays:
        return ScanArrays.of(crop)

    def queued(self, device: Device) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def own_stream(self, device: Device) -> AbstractContextManager[None]:
        return nullcontext()

    def fetched(self, found: Sequence[AnyArray]) -> list[Array]:
        return list(found)

    def is_out_of_memory(self, error: RuntimeError) -> bool:
        return False


def _work_of(runner: Runner) -> Work:
    if runner.home is arrays.NUMPY:
        return _NumpyWork()
    from segrely.model.device.work import TorchWork

    return TorchWork()


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Add the sample's name to an error of the block."""
    try:
        yield
    except InputError as error:
        error.source = f"{error.source} on {name}"
        raise


@dataclass(frozen=True, eq=False)
class _Outputs:
    """What the passes of one sample leave on the device."""

    by_predictor: Mapping[str, Reduced]
    # Of each pass behind the primary predictor.
    masks: Sequence[AnyArray]
    # For each pass.
    are_finite: AnyArray

    @property
    def device(self) -> Device:
        """Where they lie."""
        return self.are_finite.device


class Engine:
    """The `Model`. Threads may share it, and each runner takes one sample at a time."""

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
        whole_grid: bool = False,
        log_odds: bool = True,
    ) -> None:
        """`descriptions` is a fingerprint of what the weights are read with.

        With `whole_grid`, it predicts beyond the foreground's box too.
        """
        self._work, self._whole_grid, self._log_odds = _work_of(runners[0]), whole_grid, log_odds
        self._members, self.runners, self._plan = members, runners, plan
        self.task, self._has_cards = members[0].heads.task, any(m.has_card for m in members)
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
        self.trial = fingerprint([], _OUTPUT_VERSION, *settings, *postprocessing, *task)
        self.fingerprint = self.trial if run["weight_hashes"] else None

    @property
    def inference(self) -> Inference:
        """How it makes its predictions."""
        is_mirrored = any(len(each.flips) > 1 for each in self._passes)
        is_drawn = any(kind_of(name) in (TTA, DROPOUT) for name in self._plan)
        # Nothing tells where a function runs, or whether it mirrors.
        kinds = [getattr(each.device, "type", each.device) for each in self.runners]
        device = max(kinds, key=str)
        hashes = [member.sha256 for member in self._members]
        return Inference(
            members=len(self._members),
            passes={name: sum(len(p.flips) for p in passes) for name, passes in self._plan.items()},
            mirroring=(self._run_options.mirroring and is_mirrored)
            or (None if device is None else False),
            average=self._run_options.average,
            device=device,
            variant=None if self._has_cards else self.runners[0].variant,
            seed=self._predictor_settings.seed if is_drawn else None,
            weight_hashes=() if None in hashes else tuple(map(str, hashes)),
            postprocessed=bool(self._steps),
        )

    def predict(self, scans: CroppedScans, name: str) -> SampleOutput:
        """Run every predictor on one sample's crop. `name` is for error messages."""
        with self.times("preprocessing"):
            scans = on_whole_grid(scans) if self._whole_grid else scans
            taken = self._work.taken_in(scans, self.runners[0].home)
        with blamed_on(name) if self._has_cards else nullcontext():
            outputs = self._run(taken)
        with self.times("postprocessing"), self._work.own_stream(outputs.device):
            results, predictions = outputs.by_predictor, {}
            maps = [kind for reduced in results.values() for kind in reduced.maps]
            masks, member_dice, found = self._fetch(outputs, scans, name, maps)
            for predictor, reduced in results.items():
                labels, own = masks[predictor], [next(found) for _ in reduced.maps]
                packed = (kind.crops(self.task.regions, labels.origin) for kind in reduced.packed)
                predictions[predictor] = Prediction(labels, *self._crops(own, labels), *packed)
            return SampleOutput(predictions, member_dice)

    def _run(self, scans: ScanArrays) -> _Outputs:
        """Wait for a runner, and run all passes."""
        with self.times("waiting for the device"), self._turns:
            self._turns.wait_for(lambda: self._idle)
            runner = self._idle.pop(0)
        with self.times("network"):
            try:
                # A sure voxel's odds are infinite.
                with (
                    self._work.queued(runner.device) as wait,
                    np.errstate(divide="ignore", over="ignore"),
                ):
                    outputs = self._with_enough_memory(runner, scans)
            finally:
                # The next sample's work is queued while the GPU is still busy with this one.
                with self._turns:
                    self._idle.append(runner)
                    self._turns.notify_all()
            wait()
        return outputs

    def _fetch(
        self, outputs: _Outputs, scans: CroppedScans, name: str, more: Sequence[AnyArray]
    ) -> tuple[dict[str, Crop], dict[str, list[float]], Iterator[Array]]:
        """After one wait: each predictor's labels, the members' Dice, and `more` as arrays."""
        masks = [reduced.mask for reduced in outputs.by_predictor.values()]
        found = iter(self._work.fetched([outputs.are_finite, *masks, *outputs.masks, *more]))
        for each, is_finite in zip(self._passes, next(found), strict=True):
            if not is_finite:
                cause = f"its output for {name} is NaN or infinite."
                fix = "Check the weights and that case's intensities; on a GPU, try --device cpu."
                raise InputError(self._members[each.member].checkpoint, cause, fix)
        labels = {
            predictor: Crop(postprocessed(next(found).T, self._steps), scans.foreground.origin)
            for predictor in outputs.by_predictor
        }
        return labels, pairwise_dice([next(found).T for _ in outputs.masks], self.task), found

    def _crops(self, maps: Sequence[Array], labels: Crop) -> list[dict[str, Crop]]:
        """Each kind of map by region. They start where the labels do."""
        kinds = (zip(self.task.regions, kind, strict=True) for kind in maps)
        return [{r: map_crop(each.T, labels.origin) for r, each in kind} for kind in kinds]

    def _with_enough_memory(self, runner: Runner, scans: ScanArrays) -> _Outputs:
        while True:
            try:
                return self._reduce(runner, scans.to(runner.home))
            except RuntimeError as error:
                if not self._work.is_out_of_memory(error):
                    raise
                # Its traceback would keep the failed attempt's tensors alive.
                failure = error.with_traceback(None)
            if not runner.back_off():
                raise failure

    def _reduce(self, runner: Runner, scans: ScanArrays) -> _Outputs:
        heads, as_logits = self._members[0].heads, self._run_options.average == LOGITS
        reductions = {
            name: Reduction(
                heads,
                len(passes),
                scans.air,
                self._work.fetched,
                of_logits=as_logits and kind_of(name) == ENSEMBLE,
                information=self._predictor_settings.mutual_information,
                log_odds=self._log_odds,
            )
            for name, passes in self._plan.items()
        }
        masks = {
            each: arrays.empty(scans.air.shape, scans.air, "uint8")
            for each in self._plan[primary(self._plan)]
        }
        done, depth = dict.fromkeys(self._passes, 0), len(scans.air)
        turns, finite = (
            itertools.cycle(enumerate(self._passes)),
            ~arrays.zeros([len(done)], scans.air, "bool"),
        )
        for logits in runner.logits(scans, self._passes):
            number, each = next(turns)
            # A sum is finite only if all its terms are, and the answer is read after the wait.
            finite[number] &= arrays.library_of(logits).isfinite(logits.sum())
            for output in in_slabs(logits, heads, done[each]):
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
