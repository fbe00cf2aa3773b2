"""Training one member with nnU-Net's trainer: seeded, resumable, and exported bare."""

import json
import logging
import platform
import random
import signal
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.utils.data import DataLoader, Dataset

from segrely.core import VERSION
from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path, read_text, sha256_of
from segrely.core.runtime.progress import Progress
from segrely.core.runtime.resources import usable_cpus
from segrely.core.runtime.seeds import random_stream
from segrely.model.device.devices import choose_devices, repeatable_torch, selected
from segrely.model.training.workspace import PAPER, RECIPES, TINY, Run, Workspace
from segrely.schemas.cohort.training import TrainedMember
from segrely.schemas.documents import write_record

Batch = dict[str, Any]
_LATEST = "checkpoint_latest.pth"
# nnU-Net's own number.
_MOST_AUGMENTING_PROCESSES = 12
_LIBRARIES = ("nnunetv2", "torch", "batchgeneratorsv2", "dynamic_network_architectures", "numpy")

log = logging.getLogger(__name__)


@contextmanager
def _seeded(seed: int, purpose: str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which nnU-Net draws from, and restore their states after."""
    value = int(random_stream(seed, purpose).randint(2**31))
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=gpus):
        random.seed(value)
        np.random.seed(value)
        torch.default_generator.manual_seed(value)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(value)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _Batches(Dataset[Batch]):
    """Batches that depend only on their number, and not on the workers or an interruption."""

    def __init__(self, loader: Any, seed: int, purpose: str) -> None:
        self._loader, self._seed, self._purpose = loader, seed, purpose

    def __getitem__(self, index: int) -> Batch:
        with _seeded(self._seed, f"{self._purpose}, batch {index}"):
            batch = self._loader.generate_train_batch()
        return {"data": batch["data"], "target": batch["target"]}


def seeded_batches(
    loader: Any, numbers: range, *, seed: int, purpose: str, workers: int, pinned: bool = False
) -> Generator[Batch, None, None]:
    """The batches of those numbers from an `nnUNetDataLoader`. Workers are processes."""
    for step in loader.transforms.transforms:
        transform = getattr(step, "transform", step)
        # The blur would time two methods, whose last bits differ, and keep the faster.
        if hasattr(transform, "benchmark"):
            transform.benchmark = False
    yield from DataLoader(
        _Batches(loader, seed, purpose),
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        pin_memory=pinned,
        worker_init_fn=_ignore_requeue_signal,
        # It draws a seed for its workers, which must not move the global generator.
        generator=torch.Generator(),
    )


def _ignore_requeue_signal(_: int) -> None:
    """Ignore SLURM's warning, which reaches all processes: only the main one may requeue."""
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)


class SeededTrainer(nnUNetTrainer):  # type: ignore[misc]
    """nnU-Net's trainer, made to repeat and to resume exactly."""

    def configure(self, space: Workspace, run: Run, device: torch.device) -> None:
        """Follow the constructor, on which the base class allows no further argument."""
        settings, recipe = space.settings, RECIPES[space.settings.recipe]
        self.member = run
        # The constructor always takes the first GPU.
        self.device = device
        self.num_epochs, self.num_iterations_per_epoch = settings.epochs, settings.steps_per_epoch
        self.num_val_iterations_per_epoch = recipe.validation_steps
        self.save_every = recipe.epochs_per_checkpoint
        # It would draw a figure after each epoch, which takes longer than a small epoch does.
        self.logger.plot_progress_png = lambda _: None
        self.closing, self._epoch = ExitStack(), ExitStack()

    def initialize(self) -> None:
        """Build the network, with weights drawn from the member's seed."""
        with _seeded(self.member.seed, f"fold {self.fold}, weights"):
            super().initialize()

    def get_dataloaders(self) -> list[Any]:
        """Seeded streams of the remaining epochs' training and validation batches."""
        is_gpu = self.device.type == "cuda"
        workers = min(usable_cpus() - 1, _MOST_AUGMENTING_PROCESSES) if is_gpu else 0
        with _seeded(self.member.seed, "the batches that nnU-Net discards"):
            training, validation = super().get_dataloaders()
        streams = []
        for stock, use, steps, processes in (
            (training, "training", self.num_iterations_per_epoch, workers),
            (validation, "validation", self.num_val_iterations_per_epoch, workers // 2),
        ):
            batches = seeded_batches(
                stock.data_loader,
                range(self.current_epoch * steps, self.num_epochs * steps),
                seed=self.member.seed,
                purpose=f"fold {self.fold}, {use}",
                workers=processes,
                pinned=is_gpu,
            )
            streams.append(self.closing.enter_context(closing(batches)))
        return streams

    def on_train_start(self) -> None:
        """Start to show progress."""
        super().on_train_start()
        left = self.num_epochs - self.current_epoch
        progress = Progress(f"Training {self.member}", left, "epochs")
        self._progress = self.closing.enter_context(progress)
        self.closing.enter_context(self._epoch)

    def on_epoch_start(self) -> None:
        """Seed the epoch's dropout."""
        super().on_epoch_start()
        purpose = f"fold {self.fold}, dropout in epoch {self.current_epoch}"
        self._epoch.enter_context(_seeded(self.member.seed, purpose, self.device))

    def on_epoch_end(self) -> None:
        """Stop if the weights have diverged, before they are saved."""
        self._epoch.close()
        if not all(weights.isfinite().all() for weights in self.network.parameters()):
            raise FloatingPointError(f"{self.member} diverged in epoch {self.current_epoch + 1}")
        super().on_epoch_end()
        self._progress.advance()

    def on_train_end(self) -> None:
        """Write no final checkpoint, since nnU-Net's would hold the optimiser and the logs."""

    def save_checkpoint(self, filename: str) -> None:
        """Save only the latest. The `best` is chosen on held-out cases, and so is never used."""
        if Path(filename).name == _LATEST:
            with atomic_path(Path(filename)) as partial:
                super().save_checkpoint(str(partial))

    def bare_checkpoint(self) -> dict[str, Any]:
        """What nnU-Net's predictor reads. The network is the stock trainer's, and needs no code."""
        network: Any = getattr(self.network, "_orig_mod", self.network)
        return {
            # Moved as a whole, since tensors that are moved one by one lose their sharing.
            "network_weights": network.cpu().state_dict(),
            "init_args": {"configuration": self.configuration_name, "fold": self.fold},
            "trainer_name": nnUNetTrainer.__name__,
            "inference_allowed_mirroring_axes": tuple(
                range(len(self.configuration_manager.patch_size))
            ),
        }

    def _do_i_compile(self) -> bool:
        return super()._do_i_compile() and _can_compile(self.device)


@cache
def _can_compile(device: torch.device) -> bool:
    """Try `torch.compile`, which nnU-Net would only find to be unusable in its first step."""
    try:
        torch.compile(lambda values: values * 2 + 1)(torch.ones(8, device=device))
    # A missing compiler surfaces as many types, from several layers of torch.
    except Exception as error:
        log.warning(
            "Training goes on more slowly without torch.compile, which needs Triton, a C compiler "
            "and a card from Volta on (%s: %s).",
            type(error).__name__,
            str(error).strip().partition("\n")[0],
        )
        return False
    return True


class TinyTrainer(SeededTrainer):
    """The trainer of the tiny recipe. nnU-Net names the checkpoints' folder after the class."""

    def configure(self, space: Workspace, run: Run, device: torch.device) -> None:
        """Configure it without deep supervision."""
        super().configure(space, run, device)
        self.enable_deep_supervision = False

    def configure_optimizers(self) -> tuple[Any, Any]:
        """Use AdamW, which gets much further than nnU-Net's SGD in a thousand steps."""
        optimiser = torch.optim.AdamW(self.network.parameters(), self.initial_lr)
        return optimiser, PolyLRScheduler(optimiser, self.initial_lr, self.num_epochs)

    def _do_i_compile(self) -> bool:
        return False


def training_device(name: str, recipe: str) -> torch.device:
    """The device that a member trains on: the first of those that `name` gives."""
    device = choose_devices(name)[0]
    if recipe == PAPER and device.type == "cpu" and name != "cpu":
        cause = "torch finds no GPU that it can use, and a CPU would take years."
        fix = "Give --cluster slurm, or --recipe tiny. --device cpu trains here all the same."
        raise InputError("--recipe paper", cause, fix)
    return device


def train_member(space: Workspace, run: Run, device_name: str) -> None:
    """Go on from the last checkpoint, if there is one, and write the weights and their record."""
    device = training_device(device_name, space.settings.recipe)
    # Without processes, nnU-Net hands over its loaders as they are.
    variables = {"nnUNet_results": str(space.run_folder(run)), "nnUNet_n_proc_DA": "0"}
    with space.entered(**variables), repeatable_torch(), selected(device):
        # The weights depend on the thread count, which must not follow the machine or the job.
        torch.set_num_threads(1)
        # As nnU-Net has them. Some gradients on a GPU do not repeat to the bit in any case.
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = True, False
        plans = json.loads(read_text(space.plans_file)) | {"continue_training": False}
        dataset = json.loads(read_text(space.dataset_file))
        kind = TinyTrainer if space.settings.recipe == TINY else SeededTrainer
        trainer = kind(plans, space.settings.configuration, run.fold, dataset, device)
        trainer.configure(space, run, device)
        trainer.initialize()
        latest = Path(trainer.output_folder, _LATEST)
        if latest.is_file():
            _resume(trainer, latest)
        with trainer.closing:
            trainer.run_training()
        with atomic_path(space.weights_file(run)) as partial:
            torch.save(trainer.bare_checkpoint(), partial)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    versions = {"segrely": VERSION, "python": platform.python_version()}
    versions |= {library: metadata.version(library) for library in _LIBRARIES}
    record = TrainedMember(sha256_of(space.weights_file(run)), name, versions)
    write_record(space.finished_file(run), record)
    latest.unlink(missing_ok=True)


def _resume(trainer: SeededTrainer, latest: Path) -> None:
    try:
        trainer.load_checkpoint(str(latest))
    except torch.OutOfMemoryError:
        raise
    # A damaged pickle can raise nearly any type.
    except Exception as error:
        cause = f"training cannot go on from it ({type(error).__name__}: {error})."
        raise InputError(latest, cause, "Remove it to train this member from the start.") from error
    log.info("Resuming %s after epoch %d", trainer.member, trainer.current_epoch)
