"""Loading the members onto their devices, and falling back when a device's memory is short."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from segrely.core.cases.case_files import CaseFiles
from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans, cropped
from segrely.core.runtime.progress import StageTimes
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.resuming import fingerprint
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.model.device import devices
from segrely.model.device.variants import CheckedNetwork, Shared, default_variant
from segrely.model.engine import Engine, Runner
from segrely.model.nnunet.folders import DESCRIPTIONS, find_checkpoints, unpacked
from segrely.model.nnunet.members import load_members
from segrely.model.nnunet.stock import StockRunner, load_stock_members
from segrely.model.passes.dropout import dropping
from segrely.model.passes.members import Identity, Member
from segrely.model.passes.plan import Pass, plan_passes
from segrely.model.passes.postprocessing import shared_steps
from segrely.model.passes.preprocessing import Preprocessing, ScanTensors
from segrely.model.passes.slabs import PassInput, do_slabs_pay, in_head_order, in_turns
from segrely.model.passes.tiles import Network, central_tile, tiled_logits
from segrely.model.resident import ResidentEngine  # Device path.
from segrely.schemas.parameters import RunOptions
from segrely.schemas.predictions.records import AUTO, EAGER, FLOAT32, LOGITS, VARIANTS
from segrely.schemas.predictors import DROPOUT, TTA, PredictorSettings, kind_of

_CPU = torch.device("cpu")

log = logging.getLogger(__name__)


class Replica:
    """The `Runner` of segrely's own engine: a copy of the members on one device."""

    def __init__(
        self,
        members: Sequence[Member],
        device: torch.device,
        variant: str,
        *,
        may_use_cpu: bool = True,
    ) -> None:
        self._members, self.device, self._may_use_cpu = members, device, may_use_cpu
        self._host_helps, self._all_fits = False, True
        originals = [member.network for member in members]
        self._networks = originals if device == _CPU else list(map(copy.deepcopy, originals))
        self._checked = self._to_check(
            [default_variant(each, device) if variant == AUTO else variant for each in originals]
        )
        try:
            for network in self._networks:
                network.to(device)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            self.back_off()

    @property
    def variant(self) -> str:
        """The way in which the networks really run."""
        return max((each.variant for each in self._checked), key=VARIANTS.index)

    @property
    def home(self) -> torch.device:
        """The device on which whole samples lie."""
        return self.device if self._all_fits else _CPU

    def logits(self, scans: ScanTensors, passes: Sequence[Pass]) -> Iterator[torch.Tensor]:
        """For each slab along k, each pass's (head, k, j, i) on the crop."""
        crop = scans.crop
        if self._host_helps:
            torch.set_num_threads(usable_cpus())
        inputs = self._inputs(scans)
        foregrounds: dict[Preprocessing, torch.Tensor] = {}

        def input_of(each: Pass) -> torch.Tensor:
            steps, data = inputs[each.member].steps, inputs[each.member].data
            if not each.gains_and_shifts:
                return data
            if steps not in foregrounds:
                foregrounds[steps] = steps.resampled_foreground(scans)
            return steps.with_intensities(data, foregrounds[steps], each.gains_and_shifts)

        if do_slabs_pay([inputs[each.member] for each in passes], crop):
            self._choose_ways(inputs)  # Now, since a slab's first tile is a corner, perhaps of air.
            given = {each: replace(inputs[each.member], data=input_of(each)) for each in passes}
            yield from in_turns(given, crop, self._tiled)
            return
        for each in passes:
            own = inputs[each.member]
            with dropping(each.dropout_seed):
                logits = in_head_order(self._tiled(each, input_of(each)), own.member)
            yield own.steps.restore(logits, crop.foreground.values.shape, crop.grid.spacing_mm)
            del logits  # Or they would stay while the next pass runs.

    def check_variant(self, crop: CroppedScans) -> None:
        """Let each member choose its way by that case, and not by whichever comes first."""
        while True:
            try:
                with torch.inference_mode(), devices.selected(self.device):
                    self._choose_ways(self._inputs(ScanTensors.of(crop).to(self.home)))
                return
            except RuntimeError as error:
                if not (devices.is_out_of_memory(error) and self.back_off()):
                    raise

    def back_off(self) -> bool:
        """Take the next slower way. False if there is none."""
        if self._all_fits:
            self._all_fits, self._host_helps = False, self.device != _CPU
            log.warning(
                "%s is out of memory. Going on more slowly, with one member and one tile on it.",
                self.device,
            )
        elif self.device != _CPU and not self._may_use_cpu:
            cause = "it has too little free memory for one tile."
            fix = "Free it, or give the container a larger GPU."
            raise InputError(str(self.device), cause, fix)
        elif self.device != _CPU:
            log.warning(
                "%s is too small for one tile. Going on far more slowly on the CPU.", self.device
            )
            self.device = _CPU
        else:
            return False
        # A member that float16 is wrong for stays in float32.
        exact = (self.device == _CPU or each.variant == FLOAT32 for each in self._checked)
        self._checked = self._to_check([FLOAT32 if each else EAGER for each in exact])
        for network in self._networks:
            network.to(_CPU)
        torch.cuda.empty_cache()
        return True

    def _inputs(self, scans: ScanTensors) -> list[PassInput]:
        """Each member's input. Those with the same steps share one."""
        by_member = [member.preprocessing.for_grid(scans.crop.grid) for member in self._members]
        made = {steps: steps.network_input(scans) for steps in set(by_member)}
        return [PassInput(m, s, made[s]) for m, s in zip(self._members, by_member, strict=True)]

    def _choose_ways(self, inputs: Sequence[PassInput]) -> None:
        for number, own in enumerate(inputs):
            with self._running(Pass(number), own.data):
                pass

    def _to_check(self, variants: Sequence[str]) -> list[CheckedNetwork]:
        shared, are_regions = Shared(), self._members[0].heads.are_regions
        return [
            CheckedNetwork(network, variant, are_regions=are_regions, shared=shared)
            for network, variant in zip(self._networks, variants, strict=True)
        ]

    def _tiled(self, each: Pass, data: torch.Tensor) -> torch.Tensor:
        with self._running(each, data) as run:
            return tiled_logits(run, data, self._members[each.member].patch_size, each.flips)

    @contextmanager
    def _running(self, each: Pass, data: torch.Tensor) -> Iterator[Network]:
        """A pass's network, on the device. At its first use it is checked on `data`'s middle."""
        network, patch_size = self._networks[each.member], self._members[each.member].patch_size
        is_visit = self.device != self.home
        try:
            if is_visit:
                network.to(self.device)
            run = self._checked[each.member].choose(
                lambda: central_tile(data, patch_size).to(self.device),
                drops=each.dropout_seed is not None,
            )
            yield lambda tile: run(tile.to(self.device)).to(self.home)
        finally:
            if is_visit:
                network.to(self.home)


@contextmanager
def open_engine(
    models: Sequence[Path],
    predictor_settings: PredictorSettings = PredictorSettings(),  # noqa: B008
    run_options: RunOptions = RunOptions(),  # noqa: B008
    *,
    device: str = "auto",
    stock: bool = False,
    may_use_cpu: bool = True,
    resident: bool | None = None,  # Device path.
    scheme: Scheme | None = None,
    task: Task,
    times: StageTimes | None = None,
    first: CaseFiles | None = None,
) -> Iterator[Engine]:
    """Load the members, and hold torch's global settings steady while they are in use.

    `resident` says whether a study's cases stay on the device. By default they do on a GPU.
    The variant is checked on `first`, so that the engine's record and fingerprint are those of what
    will run, also where all work is kept from an earlier run.
    """
    times, allow, chosen = times or StageTimes(), run_options.allow, devices.choose_devices(device)
    members: Sequence[Identity]
    runners: Sequence[Runner]
    with devices.repeatable_torch():
        with times("loading"), unpacked(models) as folders:
            if stock:
                _require_stock_can(predictor_settings, run_options, chosen[0])
                chosen, checkpoints = chosen[:1], find_checkpoints(folders)
                members = in_stock = load_stock_members(checkpoints, chosen[0], scheme, task, allow)
                plan = plan_passes(members, predictor_settings, mirroring=run_options.mirroring)
                steps = shared_steps([member.postprocessing for member in members])
                runners = [StockRunner(in_stock, chosen[0])]
            else:
                members = loaded = load_members(folders, scheme=scheme, task=task, allow=allow)
                plan = plan_passes(members, predictor_settings, mirroring=run_options.mirroring)
                # From all members, so that `single` is the same whether or not the others run.
                steps = shared_steps([member.postprocessing for member in members])
                at_once = devices.samples_at_once(loaded, chosen[0])
                # With a GPU, the workers need the cores.
                threads = usable_cpus() // at_once if chosen[0].type == "cpu" else 1
                torch.set_num_threads(max(threads, 1))
                used = 1 + max(each.member for passes in plan.values() for each in passes)
                members = loaded = loaded[:used]
                replicas = [
                    Replica(loaded, each, run_options.variant, may_use_cpu=may_use_cpu)
                    for each in chosen
                ]
                if first and replicas[0].variant != FLOAT32:
                    crop = cropped(read_scans(first))
                    for replica in replicas:
                        replica.check_variant(crop)
                runners = replicas * at_once
            beside = [m.checkpoint.parents[1] / name for m in members for name in DESCRIPTIONS]
            descriptions = fingerprint(beside, scheme and dict(scheme.meaning))
        places = ", ".join(map(str, chosen))
        log.info("Running on %s (%s), with these members in order:", places, runners[0].variant)
        for member in members:
            log.info("  %s", member.checkpoint.parent)
        # Device path.
        stays = not stock and (chosen[0].type == "cuda" if resident is None else resident)
        yield (ResidentEngine if stays else Engine)(
            members,
            runners,
            plan,
            run_options=run_options,
            predictor_settings=predictor_settings,
            times=times,
            descriptions=descriptions,
            postprocessing=steps,
        )


def _require_stock_can(
    predictor_settings: PredictorSettings, run_options: RunOptions, device: torch.device
) -> None:
    its_own = AUTO, EAGER, *[FLOAT32] * (device == _CPU)
    beyond = [name for name in predictor_settings.predictors if kind_of(name) in (TTA, DROPOUT)]
    beyond += ["--average logits"] if run_options.average == LOGITS else []
    beyond += [f"--variant {run_options.variant}"] if run_options.variant not in its_own else []
    if beyond:
        raise InputError("--stock", f"it cannot run {beyond[0]}.", "Leave out one of the two.")
