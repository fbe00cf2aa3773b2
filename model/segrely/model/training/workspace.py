"""What a training asks of nnU-Net: its recipe, its members, and the cohort in nnU-Net's folders."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segrely.core.errors import InputError
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Volume, photo_grid
from segrely.core.runtime.files import read_text, write_atomically
from segrely.core.task.brats import CHANNELS, CORE, ENHANCING, OEDEMA
from segrely.core.task.task import IGNORE, LabelVolume, Task
from segrely.model.nnunet.folders import PICTURE_READER
from segrely.schemas.cohort.training import (
    CONFIGURATIONS,
    FOLDS,
    FULL_3D,
    REGIONS,
    SEEDS,
    SOFTMAX,
    TrainingSettings,
)
from segrely.schemas.predictions.records import MAX_MEMBERS

PAPER, TINY = "paper", "tiny"
_MAX_SEED = 2**31
DATASET = "Dataset001_BrainTumour"
_NIFTI = ".nii.gz"
# nnU-Net writes its masks with the ending of its scans, so these are without loss.
_PICTURE_ENDINGS = (".png", ".bmp", ".tif", ".tiff")
_LABELS: dict[str, dict[str, Any]] = {
    SOFTMAX: {
        "labels": {"background": 0, "necrosis": CORE, "oedema": OEDEMA, "enhancing": ENHANCING}
    },
    REGIONS: {
        "labels": {
            "background": 0,
            "whole_tumour": [CORE, OEDEMA, ENHANCING],
            "tumour_core": [CORE, ENHANCING],
            "enhancing_tumour": [ENHANCING],
        },
        "regions_class_order": [OEDEMA, CORE, ENHANCING],
    },
}


@dataclass(frozen=True)
class TrainingRecipe:
    """Which plans a recipe trains, and for how long."""

    plans_name: str
    epochs: int
    steps_per_epoch: int
    validation_steps: int
    epochs_per_checkpoint: int


RECIPES = {
    # nnU-Net saves every 50 epochs, which would lose up to 90 minutes to each pre-emption.
    PAPER: TrainingRecipe("nnUNetResEncUNetLPlans", 1000, 250, 50, epochs_per_checkpoint=5),
    TINY: TrainingRecipe("TinyPlans", 20, 50, 2, epochs_per_checkpoint=1),
}


@dataclass(frozen=True)
class Run:
    """The training of one member."""

    fold: int
    seed: int

    def __str__(self) -> str:
        return f"fold {self.fold}, seed {self.seed}"


def training_settings(
    recipe: str,
    *,
    heads: str = SOFTMAX,
    dropout: float = 0.0,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    folds: int | None = None,
    seeds: int = 1,
    seed: int = 1,
    configuration: str = FULL_3D,
) -> TrainingSettings:
    """Check the options of `train`, and fill in the recipe's defaults."""
    for option, given, known in (
        ("recipe", recipe, RECIPES),
        ("heads", heads, (SOFTMAX, REGIONS)),
        ("configuration", configuration, CONFIGURATIONS),
    ):
        if given not in known:
            raise InputError(f"--{option}", f"{given!r} is unknown.", f"Give {' or '.join(known)}.")
    if not 0 <= dropout < 1:
        raise InputError("--dropout", f"it is {dropout}.", "Give a share below 1, such as 0.1.")
    counts = {
        "--epochs": (epochs, 1, 10**6),
        "--steps-per-epoch": (steps_per_epoch, 1, 10**6),
        "--folds": (folds, 2, MAX_MEMBERS),
        "--seeds": (seeds, 1, MAX_MEMBERS),
        "--seed": (seed, 0, _MAX_SEED),
    }
    for option, (count, least, most) in counts.items():
        if count is not None and not least <= count <= most:
            raise InputError(option, f"it is {count}.", f"Give {least} to {most}, or leave it out.")
    epochs = epochs or RECIPES[recipe].epochs
    steps_per_epoch = steps_per_epoch or RECIPES[recipe].steps_per_epoch
    return TrainingSettings(
        recipe, heads, dropout, epochs, steps_per_epoch, folds, seeds, seed, configuration
    )


def ensembles_of(settings: TrainingSettings) -> dict[str, list[Run]]:
    """The members of each ensemble, the default one first. Fold 0 is also the first seed."""
    ensembles = {}
    if settings.seeds > 1 or settings.folds is None:
        ensembles[SEEDS] = [Run(0, settings.seed + step) for step in range(settings.seeds)]
    if settings.folds is not None:
        ensembles[FOLDS] = [Run(fold, settings.seed) for fold in range(settings.folds)]
    return ensembles


def runs_of(settings: TrainingSettings) -> list[Run]:
    """The members to train, each once."""
    return list(dict.fromkeys(run for runs in ensembles_of(settings).values() for run in runs))


def require_trainable(task: Task, heads: str) -> None:
    """Stop for a task that nnU-Net cannot learn with these heads."""
    if list(task.labels) != list(range(1, len(task.labels) + 1)):
        count, last = len(task.labels), max(task.labels)
        cause = f"nnU-Net needs labels from 1 to {count}, and these reach {last}."
        raise InputError("--task", cause, "Number them anew, in the references too.")
    if heads == REGIONS and not task.can_be_painted:
        cause = (
            "two regions overlap though neither holds the other, and such a model cannot paint "
            "that."
        )
        raise InputError("--heads regions", cause, "Give --heads softmax.")
    in_regions = {label for labels in task.region_labels.values() for label in labels}
    if heads == REGIONS and not (
        task.labels.keys() == in_regions and max(map(len, task.region_labels.values())) > 1
    ):
        cause = "it needs a region of several labels, and each label in some region."
        fix = "Give --heads softmax, or other regions in the task."
        raise InputError("--heads regions", cause, fix)


class Workspace:
    """A training's files. nnU-Net knows a case only by its number: its place in `folds`.

    `folds` gives the fold that holds each case out, if any does. `has_ignore_label` says whether
    some reference is only partly annotated. `ending` is that of the cohort's own scans.
    """

    def __init__(
        self,
        root: Path,
        settings: TrainingSettings,
        folds: tuple[int | None, ...],
        task: Task,
        has_ignore_label: bool = False,
        ending: str = "",
    ) -> None:
        self.root, self.settings, self.folds, self.task = root, settings, folds, task
        # nnU-Net wants the value after the last label.
        self._ignore_label, self._has_ignore_label = max(task.labels) + 1, has_ignore_label
        self._picture_ending = ending if ending in _PICTURE_ENDINGS else _PICTURE_ENDINGS[0]
        self.raw = root / "nnUNet_raw" / DATASET
        self.preprocessed = root / "nnUNet_preprocessed" / DATASET
        self.dataset_file, self.plans_file = root / "dataset.json", root / "plans.json"
        # Written last, so that it says that all cases are preprocessed.
        self.splits_file = self.preprocessed / "splits_final.json"
        plans_name = RECIPES[settings.recipe].plans_name
        self.results_name = f"nnUNetTrainer__{plans_name}__{settings.configuration}"
        # SimpleITK, the default, refuses a sheared grid. Other organs come in any orientation.
        is_turned = not (task.is_brats or task.is_of_photos)
        self.raw_reader = "NibabelIOWithReorient" if is_turned else "NibabelIO"
        # Photographs are trained on as NIfTI files, but others will predict from the pictures.
        self.reader = PICTURE_READER if task.is_of_photos else self.raw_reader

    def identifier(self, number: int) -> str:
        """nnU-Net's name for a case."""
        return f"case_{number:05d}"

    def scan_files(self, number: int) -> list[Path]:
        """A case's scans, in the order of the task's channels."""
        images, name = self.raw / "imagesTr", self.identifier(number)
        return [images / f"{name}_{place:04d}.nii.gz" for place in range(len(self.task.roles))]

    def reference_file(self, number: int) -> Path:
        """A case's labels."""
        return self.raw / "labelsTr" / f"{self.identifier(number)}.nii.gz"

    def run_folder(self, run: Run) -> Path:
        """The folder in which a member trains."""
        return self.root / "runs" / f"fold{run.fold}_seed{run.seed}"

    def weights_file(self, run: Run) -> Path:
        """A member's exported checkpoint."""
        return self.run_folder(run) / "weights.pth"

    def finished_file(self, run: Run) -> Path:
        """The record that says that a member is trained."""
        return self.run_folder(run) / "finished.json"

    def write_case(self, number: int, scans: Sequence[Volume], reference: LabelVolume) -> None:
        """Write a case. The reference goes last, so that a case which has one is whole."""
        paths = (*self.scan_files(number), self.reference_file(number))
        volumes = (*scans, reference.with_ignored_as(self._ignore_label))
        # nnU-Net is stricter about equal grids than the cohort's check was, and counts in pixels.
        grid = photo_grid(*scans[0].grid.shape[:2]) if self.task.is_of_photos else scans[0].grid
        for path, volume in zip(paths, volumes, strict=True):
            write_volume(path, replace(volume, grid=grid))

    def write_dataset_files(self) -> None:
        """Write a `dataset.json` to export, and one for the planner that also lists the files."""
        ending = self._picture_ending if self.task.is_of_photos else _NIFTI
        document = self._names()
        document |= {"numTraining": len(self.folds), "file_ending": ending}
        document["overwrite_image_reader_writer"] = self.reader
        if self._has_ignore_label:
            document["labels"] = {**document["labels"], IGNORE: self._ignore_label}
        text = json.dumps(document, indent=1) + "\n"
        if self.dataset_file.is_file() and read_text(self.dataset_file) != text:
            cause = "it is of a training for another task."
            fix = "Give the same task, or another output folder."
            raise InputError(self.dataset_file, cause, fix)
        write_atomically(self.dataset_file, text)
        # Without the list the planner searches with a pool of processes. In a job they inherit
        # submitit's deafness to SIGTERM, and closing the pool then hangs.
        files = {
            self.identifier(number): {
                "images": [str(path.relative_to(self.raw)) for path in self.scan_files(number)],
                "label": str(self.reference_file(number).relative_to(self.raw)),
            }
            for number in range(len(self.folds))
        }
        document |= {"file_ending": _NIFTI, "overwrite_image_reader_writer": self.raw_reader}
        write_atomically(self.raw / "dataset.json", json.dumps(document | {"dataset": files}))

    def _names(self) -> dict[str, Any]:
        task = self.task
        if task.is_brats:
            return {"channel_names": dict(enumerate(CHANNELS)), **_LABELS[self.settings.heads]}
        names: dict[str, Any] = {"channel_names": dict(enumerate(c.name for c in task.channels))}
        if self.settings.heads == SOFTMAX:
            return names | {"labels": {"background": 0, **{n: v for v, n in task.labels.items()}}}
        regions = {region: list(task.region_labels[region]) for region in task.painted}
        order = list(task.painted.values())
        return names | {"labels": {"background": 0, **regions}, "regions_class_order": order}

    @contextmanager
    def entered(self, **variables: str) -> Iterator[None]:
        """Point nnU-Net at these folders through the environment, and silence its printing."""
        variables |= {
            "nnUNet_raw": str(self.raw.parent),
            "nnUNet_preprocessed": str(self.preprocessed.parent),
        }
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            with redirect_stdout(io.StringIO()):
                yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
