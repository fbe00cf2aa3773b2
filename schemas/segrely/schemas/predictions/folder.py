"""The predictions folder: `SAMPLE.nii.gz`, and each predictor's maps under `maps/`."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segrely.core.cases.case_files import as_text
from segrely.core.cases.structure_folders import predicted_structures
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import image_stem, read_grid, without_originals
from segrely.core.image.nifti import write_volume
from segrely.core.image.probability_codes import map_volume
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.datasets import (
    description_of,
    followed_scheme,
    painted_labels,
    read_description,
)
from segrely.core.task.descriptions import task_field, task_in_field, task_of
from segrely.core.task.labels import read_labels, schemes_of_segments
from segrely.core.task.schemes import (
    BRATS2023,
    BRATS2024,
    Scheme,
    is_post_treatment,
    parse_scheme,
    scheme_of_task,
    scheme_under,
)
from segrely.core.task.task import Task
from segrely.schemas.documents import read_record, read_settings, write_record
from segrely.schemas.predictions.map_files import (
    LOG_ODDS,
    ProbabilityReader,
    has_probabilities,
    npz_path,
    read_map,
    require_fitting,
)
from segrely.schemas.predictions.records import Inference, Manifest, Prediction, SampleRecord
from segrely.schemas.predictors import (
    DEFAULT_PREDICTORS,
    DROPOUT,
    SINGLE,
    TTA,
    PredictorSettings,
    in_order,
    is_predictor,
    kind_of,
    primary,
)
from segrely.schemas.records import Record, SchemeName
from segrely.schemas.tasks import require_same_outputs

# MERGED declarations:
# What a folder of predictions says of its own labels.

DECLARATION = "predictions.yaml"


@dataclass(frozen=True)
class Declaration(Record):
    """predictions.yaml: what a model says of its masks."""

    FORMAT, IS_USER_WRITTEN = "declaration", True
    pred_scheme: SchemeName = None


def declared_scheme(folder: Path, task: Task) -> Scheme | None:
    """By `predictions.yaml`, or else by the `dataset.json` that nnU-Net copies beside its masks."""
    path = folder / DECLARATION
    if path.exists() and (name := read_settings(path, Declaration).get("pred_scheme")):
        return scheme_under(task, replace(parse_scheme(name, path), source=path))
    if (folder / "maps/manifest.json").is_file() or not (description := description_of(folder)):
        return scheme_under(task, None)
    if task.has_schemes:
        return followed_scheme(description, predicted=True)
    dataset, own = read_description(description), scheme_of_task(task)
    require_same_outputs(description, task_of(dataset, description), task)
    painted = painted_labels(dataset, description) or {}
    is_as_references = all(value == label for value, label in painted.items())
    return own if is_as_references else replace(own, meaning=painted, source=description)


MAPS = "maps"
MANIFEST = "manifest.json"
# It lies under `maps/` while `predict` runs.
UNFINISHED = ".unfinished"
MAX_MANIFEST_BYTES, _MANIFEST_BYTES_PER_MASK = 2**27, 2**19
# In the order of the fields of `Prediction`.
MAP_KINDS = ("probability", "disagreement", "information")

log = logging.getLogger(__name__)


def mask_name(sample: str) -> str:
    return f"{sample}.nii.gz"


def written_predictors(folder: Path) -> tuple[str, ...]:
    names = (path.name for path in (folder / MAPS).glob("*") if path.is_dir())
    return in_order(filter(is_predictor, names))


def possible_files(folder: Path, sample: str, predictors: Sequence[str], task: Task) -> list[Path]:
    """Every file that these predictors may have for a sample."""
    paths = [folder / mask_name(sample)]
    for predictor in predictors:
        paths.append(folder / MAPS / predictor / mask_name(sample))
        maps = itertools.product(MAP_KINDS, task.file_names.values(), ("", LOG_ODDS))
        paths += [map_path(folder, predictor, sample, *each) for each in maps]
    return paths


def write_predictions(
    folder: Path,
    sample: str,
    predictions: Mapping[str, Prediction],
    grid: Grid,
    task: Task,
    *,
    masks_only: bool,
) -> None:
    """Write crops that are in LPS order in the orientation of `grid`. Masks fill all of it."""
    lps = grid.reoriented("LPS")

    def write(path: Path, crop: Crop, *, is_map: bool = False) -> None:
        if is_map:
            volume = map_volume(crop.values, lps.part(crop.box))
        else:
            volume = Volume(crop.on_grid(lps.shape), lps)
        write_volume(path, volume.reoriented(grid.axis_codes), is_smooth=is_map)

    for predictor, prediction in () if masks_only else predictions.items():
        write(folder / MAPS / predictor / mask_name(sample), prediction.labels)
        for kind, maps in zip(MAP_KINDS, prediction.maps, strict=True):
            for region, crop in maps.items():
                form = LOG_ODDS if crop.values.dtype == np.int16 else ""
                path = map_path(folder, predictor, sample, kind, task.file_names[region], form)
                write(path, crop, is_map=True)
    # Last, so that a sample with this mask has all its maps.
    write(folder / mask_name(sample), predictions[primary(predictions)].labels)


def write_manifest(
    folder: Path,
    inference: Inference,
    samples: Mapping[str, SampleRecord],
    seen: Mapping[str, bool | None],
    task: Task,
) -> None:
    by_name = dict(sorted(samples.items()))
    manifest = Manifest(
        **vars(inference),
        samples=by_name,
        seen_in_training=tuple(name for name in by_name if seen.get(name)),
        not_seen_in_training=tuple(name for name in by_name if seen.get(name) is False),
        log_odds=any((folder / MAPS).glob(f"*/*{LOG_ODDS}.nii.gz")),
        task=task_field(task),
    )
    write_record(folder / MAPS / MANIFEST, manifest)


class PredictionFolder:
    """Reads whatever tier a model wrote: masks, probabilities, disagreement."""

    def __init__(
        self,
        folder: Path,
        wanted: Sequence[str],
        scheme: Scheme | None,
        task: Task,
        *,
        has_cavities: bool = False,
        may_be_unfinished: bool = False,
    ) -> None:
        """With `has_cavities`, a 4 in masks that declare no scheme is the resection cavity."""
        if not folder.is_dir():
            raise InputError(folder, "it is not a folder.", "Give the folder of predictions.")
        if (folder / MAPS / UNFINISHED).exists() and not may_be_unfinished:
            cause = "the run that writes it has not finished."
            raise InputError(folder, cause, "Run the same `predict` again; it keeps finished work.")
        self._folder, self.task = folder, task
        self.masks: dict[str, Path] = {}
        files = without_originals(sorted(folder.iterdir()))
        named = [(image_stem(as_text(path.name)), path) for path in files]
        for name, path in (*named, *predicted_structures(folder, task)):
            if name and self.masks.setdefault(name, path) != path:
                raise InputError(path, f"{self.masks[name]} has the same name.", "Remove one.")
        written = written_predictors(folder)
        if not written:
            written = wanted = (SINGLE,)
        self._primary = primary(written)
        self.predictors = tuple(name for name in written if name in wanted)
        if not self.predictors:
            raise InputError(
                folder,
                f"it holds {', '.join(written)}, but the study scores only {', '.join(wanted)}.",
                "Predict again with the same --study.",
            )
        self.kinds = {
            (predictor, kind)
            for predictor in written
            for kind in MAP_KINDS
            if any((folder / MAPS / predictor).glob(f"*-{kind}-*.nii.gz"))
        }
        for predictor, kind in sorted(self.kinds):
            if (predictor, MAP_KINDS[0]) not in self.kinds:
                cause = f"it has {kind} maps, but no probabilities to judge them by."
                raise InputError(folder / MAPS / predictor, cause, "Write those too.")
        self.inference: Inference | None = None
        self._samples: dict[str, Any] = {}
        self.seen_in_training: frozenset[str] = frozenset()
        self._not_seen: frozenset[str] = frozenset()
        is_own = (folder / MAPS / MANIFEST).exists()
        scheme = scheme_under(task, scheme, "--pred-scheme")
        scheme = None if scheme and scheme.names else scheme  # The folder's own word counts.
        declared = declared_scheme(folder, task) if is_own or scheme is None else None
        if is_own:
            self.inference = self._read_manifest()
            if lost := sorted(self.inference.passes.keys() - set(written)):
                cause = "it is missing, though the manifest lists it."
                raise InputError(folder / MAPS / lost[0], cause, "Restore it, or remove all maps.")
            if task.has_schemes and not declared and scheme not in (None, BRATS2023):
                log.warning("--pred-scheme is ignored: `segrely predict` writes brats2023 labels.")
                scheme = None
        self.is_declared = bool(scheme or declared or is_own)
        has_cavities = not is_own and (has_cavities or any(map(is_post_treatment, self.masks)))
        self.scheme = scheme or declared or (BRATS2024 if has_cavities else BRATS2023)
        self._npz = None
        if not self.kinds and has_probabilities(folder, self.masks):
            self._npz = ProbabilityReader(folder, self.scheme, task)
            self.kinds = {(self._primary, MAP_KINDS[0])}

    def require_made_for(self, predictor_settings: PredictorSettings) -> None:
        """The results name the study, so say where the predictions do not follow it."""
        seed = self.inference.seed if self.inference else None
        is_drawn = any(kind_of(name) in (TTA, DROPOUT) for name in self.predictors)
        if is_drawn and seed not in (None, predictor_settings.seed):
            cause = f"it was predicted with the seed {seed}, and the study's is {predictor_settings.seed}."
            raise InputError(self._folder, cause, "Predict again with the same --study.")
        absent = sorted(
            set(predictor_settings.predictors) - {*self.predictors, *DEFAULT_PREDICTORS}
        )
        if predictor_settings.mutual_information and all(
            kind != MAP_KINDS[2] for _, kind in self.kinds
        ):
            absent.append("mutual information")
        if absent:
            log.warning("%s: it lacks the study's %s.", self._folder, ", ".join(absent))
        for path in self.unread()[:1]:
            log.warning("%s: it is not scored; `segrely check` says why.", path)

    def unread(self) -> list[Path]:
        """NIfTI files under `maps/` that the contract has no place for."""
        regions = "|".join(self.task.file_names.values())
        name = rf"(.+?)(-({'|'.join(MAP_KINDS)})-({regions})({LOG_ODDS})?)?\.nii\.gz"
        return [
            path
            for path in sorted((self._folder / MAPS).rglob("*"))
            if image_stem(path.name)
            and not (
                is_predictor(path.parent.relative_to(self._folder / MAPS).as_posix())
                and (match := re.fullmatch(name, path.name))
                and (match[2] or match[1] in self.masks)
            )
        ]

    def require_made_from(self, sample: str, checksum: int) -> None:
        """Release 1's sample names repeat between cohorts, so a mix-up would go unnoticed."""
        if sample in self._samples and self._samples[sample]["checksum"] != checksum:
            raise InputError(
                self._folder / mask_name(sample),
                "it was predicted from other scans than these labels belong to.",
                "Give the labels of the same preparation, or run `segrely predict` again.",
            )

    def training_status(self, samples: Sequence[str]) -> bool | None:
        """Whether the model saw the case that has these samples. None if nothing tells."""
        if not self.seen_in_training.isdisjoint(samples):
            return True
        return None if self._not_seen.isdisjoint(samples) else False

    def require_all_maps(self, samples: Iterable[str]) -> None:
        """Scores of the maps that a model chose to write would flatter it."""
        written = [sample for sample in samples if sample in self.masks]
        paths = {self.mask_path(each, sample) for each in self.predictors for sample in written}
        paths |= {
            self.map_path(predictor, sample, kind, region)
            for predictor, kind in self.kinds
            if predictor in self.predictors
            for sample, region in itertools.product(written, self.task.regions)
        }
        if missing := sorted(path for path in paths if not path.exists()):
            more = f", and so are {len(missing) - 1} more," if missing[1:] else ","
            raise InputError(
                missing[0],
                f"it is missing{more} though its sample has a mask and other maps exist.",
                "Predict again, so that every mask has all its maps. To score the masks alone, "
                f"move {'all .npz files' if self._npz else f'the folder {MAPS}'} away.",
            )

    def member_dice(self, sample: str) -> dict[str, list[float]]:
        """Empty unless the manifest has it, and the predictor that it is of is scored."""
        is_known = sample in self._samples and self._primary in self.predictors
        return dict(self._samples[sample]["member_dice"]) if is_known else {}

    def expected_samples(self) -> list[str]:
        """Those with a mask, and those that the manifest lists."""
        return sorted({*self.masks, *self._samples})

    def mask_path(self, predictor: str, sample: str) -> Path:
        own = self._folder / MAPS / predictor / mask_name(sample)
        return self.masks[sample] if predictor == self._primary else own

    def read(self, sample: str, grid: Grid, reference: Path) -> dict[str, Prediction] | None:
        """None if the sample has no mask. `grid` is that of the file `reference`, in LPS order."""
        if sample not in self.masks:
            return None
        predictions = {}
        for predictor in self.predictors:
            path = self.mask_path(predictor, sample)
            require_fitting(path, grid, reference)
            mask = self.read_mask(predictor, sample)
            maps = {
                kind: {
                    region: read()
                    for region, read in self.map_readers(
                        predictor, sample, kind, grid, reference
                    ).items()
                }
                for kind in MAP_KINDS
                if (predictor, kind) in self.kinds
            }
            predictions[predictor] = Prediction(Crop(mask.stored), *map(maps.get, MAP_KINDS))
        return predictions

    def read_mask(self, predictor: str, sample: str) -> Volume:
        path = self.mask_path(predictor, sample)
        candidates = (not self.is_declared and schemes_of_segments(path)) or (self.scheme,)
        return read_labels(path, candidates, option="--pred-scheme")[0]

    def map_readers(
        self, predictor: str, sample: str, kind: str, grid: Grid, reference: Path
    ) -> dict[str, Callable[[], Crop]]:
        """By region, so that a check can go on after a bad file."""
        if self._npz:
            mask = partial(self.read_mask, predictor, sample)
            found = self._npz.read(sample, read_grid(self.masks[sample]), mask)
            return {region: partial(Crop, values) for region, values in found.items()}
        paths = {
            region: self.map_path(predictor, sample, kind, region) for region in self.task.regions
        }
        return {region: partial(read_map, path, grid, reference) for region, path in paths.items()}

    def map_path(self, predictor: str, sample: str, kind: str, region: str) -> Path:
        if self._npz:
            return npz_path(self._folder, sample)
        name = self.task.file_names[region]
        paths = [map_path(self._folder, predictor, sample, kind, name, f) for f in (LOG_ODDS, "")]
        if all(path.exists() for path in paths):
            raise InputError(paths[0], f"{paths[1].name} holds the same map.", "Remove one.")
        return paths[not paths[0].exists()]

    def _read_manifest(self) -> Inference:
        most_bytes = min(_MANIFEST_BYTES_PER_MASK * (len(self.masks) + 8), MAX_MANIFEST_BYTES)
        manifest = vars(read_record(path := self._folder / MAPS / MANIFEST, Manifest, most_bytes))
        own = task_in_field(manifest.pop("task"), path)
        require_same_outputs(path, own, self.task)
        del manifest["log_odds"]  # Each map's name tells it too.
        self._samples = manifest.pop("samples")
        self.seen_in_training = frozenset(manifest.pop("seen_in_training"))
        self._not_seen = frozenset(manifest.pop("not_seen_in_training"))
        return Inference(**manifest)


def map_path(
    folder: Path, predictor: str, sample: str, kind: str, region: str, form: str = ""
) -> Path:
    return folder / MAPS / predictor / f"{sample}-{kind}-{region}{form}.nii.gz"


# MERGED confinement:
# Keeping the metrics cube inside the folder that a model wrote.

MAX_DEPTH = 8
_TELL = "The model must write plain files inside its output folder: tell its owner."


def require_confined(root: Path) -> None:
    """Refuse a link out of `root`, since a model could pass the references off as its masks."""
    real_root = root.resolve()
    for folder, subfolders, names in os.walk(root):
        if len(Path(folder).relative_to(root).parts) > MAX_DEPTH:
            raise InputError(folder, f"it lies more than {MAX_DEPTH} folders deep.", _TELL)
        for path in (Path(folder, name) for name in (*subfolders, *names)):
            # Unlike `resolve`, this does not fail on a loop.
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_root):
                raise InputError(path, "it is a link that leads out of the predictions.", _TELL)
