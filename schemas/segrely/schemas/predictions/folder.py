"""The predictions folder: `SAMPLE.nii.gz`, and each predictor's maps under `maps/`."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from segrely.core.cases.case_files import as_text, is_sample_name
from segrely.core.cases.structure_folders import predicted_structures
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import image_stem, is_photo, without_originals
from segrely.core.image.many_maps import OnDemand, are_too_many
from segrely.core.image.volume import Grid, Volume
from segrely.core.task import datasets, schemes
from segrely.core.task.descriptions import task_in_field, task_of
from segrely.core.task.labels import read_labels, schemes_of_segments
from segrely.core.task.schemes import BRATS2023, BRATS2024, Scheme
from segrely.core.task.task import Task
from segrely.schemas import predictors
from segrely.schemas.documents import read_record, read_settings
from segrely.schemas.predictions import map_files, probability_pictures
from segrely.schemas.predictions.map_files import LOG_ODDS
from segrely.schemas.predictions.map_scale import MapScale
from segrely.schemas.predictions.records import Inference, Manifest, Prediction
from segrely.schemas.predictors import SINGLE, PredictorSettings, primary
from segrely.schemas.records import Record, SchemeName
from segrely.schemas.tasks import require_same_outputs

DECLARATION = "predictions.yaml"

MAPS = "maps"
MANIFEST = "manifest.json"
# It lies under `maps/` while `predict` runs.
UNFINISHED = ".unfinished"
MAX_MANIFEST_BYTES, _MANIFEST_BYTES_PER_MASK = 2**27, 2**19
# In the order of the fields of `Prediction`.
MAP_KINDS = PROBABILITY, DISAGREEMENT, INFORMATION = ("probability", "disagreement", "information")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Declaration(Record):
    """predictions.yaml: what a model says of its masks."""

    FORMAT, IS_USER_WRITTEN = "declaration", True
    pred_scheme: SchemeName = None


def declared_scheme(folder: Path, task: Task) -> Scheme | None:
    """The masks' scheme by predictions.yaml, or else by the `dataset.json` beside them."""
    path = folder / DECLARATION
    if path.exists() and (name := read_settings(path, Declaration).get("pred_scheme")):
        return schemes.scheme_under(task, replace(schemes.parse_scheme(name, path), source=path))
    if (folder / MAPS / MANIFEST).is_file() or not (description := datasets.description_of(folder)):
        return schemes.scheme_under(task, None)
    if task.has_schemes:
        return datasets.followed_scheme(description, predicted=True)
    dataset, own = datasets.read_description(description), schemes.scheme_of_task(task)
    require_same_outputs(description, task_of(dataset, description), task)
    painted = datasets.painted_labels(dataset, description) or {}
    is_as_references = all(value == label for value, label in painted.items())
    return own if is_as_references else replace(own, meaning=painted, source=description)


def mask_name(sample: str, task: Task | None = None, suffix: str = "") -> str:
    """The file name of a sample's mask. That of a photograph is PNG, unless it was prepared."""
    is_png = task and task.is_of_photos and not is_sample_name(sample)
    return f"{sample}{suffix}.{'png' if is_png else 'nii.gz'}"


def map_path(
    folder: Path, predictor: str, sample: str, kind: str, region: str, form: str = ""
) -> Path:
    """Where a map lies. `region` is spelled as in file names, and `form` may be `LOG_ODDS`."""
    return folder / MAPS / predictor / f"{sample}-{kind}-{region}{form}.nii.gz"


def written_predictors(folder: Path) -> tuple[str, ...]:
    """The predictors that have a folder of maps."""
    names = (path.name for path in (folder / MAPS).glob("*") if path.is_dir())
    return predictors.in_order(filter(predictors.is_predictor, names))


def possible_files(folder: Path, sample: str, predictors: Sequence[str], task: Task) -> list[Path]:
    """Every file that `write_predictions` may write of these predictors for a sample."""
    paths = [folder / mask_name(sample, task)]
    for predictor in predictors:
        paths.append(folder / MAPS / predictor / mask_name(sample, task))
        maps = itertools.product(MAP_KINDS, task.file_names.values(), ("", LOG_ODDS))
        paths += [map_path(folder, predictor, sample, *each) for each in maps]
    return paths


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
        named = [(image_stem(as_text(path.name), task.is_of_photos), path) for path in files]
        for name, path in (*named, *predicted_structures(folder, task)):
            if name and self.masks.setdefault(name, path) != path:
                raise InputError(path, f"{self.masks[name]} has the same name.", "Remove one.")
        written = written_predictors(folder)
        if not written:
            written = wanted = (SINGLE,)
        self._primary = primary(written)
        self.predictors = tuple(name for name in written if name in wanted)
        if not self.predictors:
            cause = f"it holds {', '.join(written)}, but the study scores only {', '.join(wanted)}."
            raise InputError(folder, cause, "Predict again with the same --study.")
        pairs = itertools.product(written, MAP_KINDS)
        self.kinds = {(p, k) for p, k in pairs if any((folder / MAPS / p).glob(f"*-{k}-*.nii.gz"))}
        self.kinds |= {(p, k) for p, name in self._pictures for k in MAP_KINDS if f"-{k}-" in name}
        for predictor, kind in sorted(self.kinds):
            if (predictor, PROBABILITY) not in self.kinds:
                cause = f"it has {kind} maps, but no probabilities to judge them by."
                raise InputError(folder / MAPS / predictor, cause, "Write those too.")
        self.inference: Inference | None = None
        self._samples: dict[str, Any] = {}
        self.seen_in_training: frozenset[str] = frozenset()
        self._not_seen: frozenset[str] = frozenset()
        is_own = (folder / MAPS / MANIFEST).exists()
        scheme = schemes.scheme_under(task, scheme, "--pred-scheme")
        scheme = None if scheme and scheme.names else scheme  # The folder's own word counts.
        declared = declared_scheme(folder, task) if is_own or scheme is None else None
        if is_own:
            self.inference = self._read_manifest()
            if missing := sorted(self.inference.passes.keys() - set(written)):
                cause = "it is missing, though the manifest lists it."
                fix = "Restore it, or remove all maps."
                raise InputError(folder / MAPS / missing[0], cause, fix)
            if task.has_schemes and not declared and scheme not in (None, BRATS2023):
                log.warning("--pred-scheme is ignored: `segrely predict` writes brats2023 labels.")
                scheme = None
        self.is_declared = bool(scheme or declared or is_own)
        is_treated = has_cavities or any(map(schemes.is_post_treatment, self.masks))
        self.scheme = scheme or declared or (BRATS2024 if is_treated and not is_own else BRATS2023)
        self._npz = None
        if not self.kinds and map_files.has_probabilities(folder, self.masks):
            self._npz = map_files.ProbabilityReader(folder, self.scheme, task)
            self.kinds = {(self._primary, PROBABILITY)}
        self._masks_are_maps = (
            not (self.kinds or is_own)
            and written == (SINGLE,)
            and probability_pictures.are_probabilities(folder, self.masks.values(), task)
        )
        self.kinds |= {(SINGLE, PROBABILITY)} if self._masks_are_maps else set()
        self._scale = MapScale(self._probability_files)

    @property
    def has_8_bit_maps(self) -> bool:
        """Whether its maps are counts of 1/255."""
        return self._scale.has_8_bits

    def require_made_for(self, settings: PredictorSettings) -> None:
        """Refuse predictions of another seed than the study's, and warn of what they lack."""
        seed = self.inference.seed if self.inference else None
        is_drawn = any(
            predictors.kind_of(name) in (predictors.TTA, predictors.DROPOUT)
            for name in self.predictors
        )
        if is_drawn and seed not in (None, settings.seed):
            cause = f"it was predicted with the seed {seed}, and the study's is {settings.seed}."
            raise InputError(self._folder, cause, "Predict again with the same --study.")
        asked = set(settings.predictors) - set(predictors.DEFAULT_PREDICTORS)
        absent = sorted(asked - set(self.predictors))
        if settings.mutual_information and all(kind != INFORMATION for _, kind in self.kinds):
            absent.append("mutual information")
        if absent:
            log.warning("%s: it lacks the study's %s.", self._folder, ", ".join(absent))
        for path in self.unread()[:1]:
            log.warning("%s: it is not scored; `segrely check` says why.", path)

    def unread(self) -> list[Path]:
        """Images under `maps/` that the contract has no place for."""
        regions = "|".join(self.task.file_names.values())
        name = rf"(.+?)(-({'|'.join(MAP_KINDS)})-({regions})({LOG_ODDS})?)?"
        maps, unread = self._folder / MAPS, []
        for path in sorted(maps.rglob("*")):
            if (stem := image_stem(path.name, self.task.is_of_photos)) is None:
                continue
            is_placed = predictors.is_predictor(path.parent.relative_to(maps).as_posix())
            match = re.fullmatch(name, stem)
            is_placed &= LOG_ODDS not in stem if is_photo(path) else path.name.endswith(".nii.gz")
            if not (is_placed and match and (match[2] or match[1] in self.masks)):
                unread.append(path)
        return unread

    def require_made_from(self, sample: str, checksum: int) -> None:
        """Refuse a mask of other scans, since stored sample names may repeat between cohorts."""
        if sample in self._samples and self._samples[sample]["checksum"] != checksum:
            cause = "it was predicted from other scans than these labels belong to."
            fix = "Give the labels of the same preparation, or run `segrely predict` again."
            raise InputError(self._folder / mask_name(sample, self.task), cause, fix)

    def training_status(self, samples: Sequence[str]) -> bool | None:
        """Whether the model saw the case that has these samples. None if nothing tells."""
        if not self.seen_in_training.isdisjoint(samples):
            return True
        return None if self._not_seen.isdisjoint(samples) else False

    def require_all_maps(self, samples: Iterable[str]) -> None:
        """Refuse missing maps, since scores of those that a model chose would flatter it."""
        written = [sample for sample in samples if sample in self.masks]
        paths = {self.mask_path(each, sample) for each in self.predictors for sample in written}
        for predictor, kind in (pair for pair in self.kinds if pair[0] in self.predictors):
            maps = itertools.product(written, self.task.regions)
            paths |= {self.map_path(predictor, sample, kind, region) for sample, region in maps}
        if missing := sorted(path for path in paths if not path.exists()):
            more = f", and so are {len(missing) - 1} more," if missing[1:] else ","
            raise InputError(
                missing[0],
                f"it is missing{more} though its sample has a mask and other maps exist.",
                "Predict again, so that every mask has all its maps. To score the masks alone, "
                f"move {'all .npz files' if self._npz else f'the folder {MAPS}'} away.",
            )

    def member_dice(self, sample: str) -> dict[str, list[float]]:
        """The members' pairwise Dice, if the manifest has it and its predictor is scored."""
        is_known = sample in self._samples and self._primary in self.predictors
        return dict(self._samples[sample]["member_dice"]) if is_known else {}

    def expected_samples(self) -> list[str]:
        """The samples with a mask, and those that the manifest lists."""
        return sorted({*self.masks, *self._samples})

    def mask_path(self, predictor: str, sample: str) -> Path:
        """Where a predictor's mask of the sample lies."""
        if predictor == self._primary:
            return self.masks[sample]
        own = self._folder / MAPS / predictor / mask_name(sample)
        return _the_one([own, *self._pictures.get((predictor, sample), ())], "mask")

    def files_of(self, sample: str) -> list[Path]:
        """Every image that may be read for a sample, whether or not it exists."""
        paths = possible_files(self._folder, sample, self.predictors, self.task)
        named = (path for path in paths if path.parent != self._folder)
        stems = [(path.parent.name, image_stem(path.name, True) or "") for path in named]
        paths += [self.masks[sample]] if sample in self.masks else []
        if self.task.is_of_photos:
            paths += [self._folder / MAPS / p / mask_name(sample) for p in self.predictors]
        return paths + [path for stem in stems for path in self._pictures.get(stem, ())]

    def read(self, sample: str, grid: Grid, reference: Path) -> dict[str, Prediction] | None:
        """Each predictor's output, or None without a mask. `grid` is `reference`'s, as LPS."""
        if sample not in self.masks:
            return None
        predictions, are_held = {}, not are_too_many(len(self.task.regions), grid.shape)
        for predictor in self.predictors:
            map_files.require_fitting(self.mask_path(predictor, sample), grid, reference)
            mask, maps = self.read_mask(predictor, sample), {}
            for kind in (kind for kind in MAP_KINDS if (predictor, kind) in self.kinds):
                unread = OnDemand(self.map_readers(predictor, sample, kind, grid, reference))
                maps[kind] = dict(unread) if are_held else unread
            predictions[predictor] = Prediction(Crop(mask.stored), *map(maps.get, MAP_KINDS))
        return predictions

    def read_mask(self, predictor: str, sample: str) -> Volume:
        """Read a predictor's mask as the task's labels."""
        path = self.mask_path(predictor, sample)
        if self._masks_are_maps:
            return probability_pictures.mask_of(path, self._scale, self.task).volume()
        candidates = (not self.is_declared and schemes_of_segments(path)) or (self.scheme,)
        return read_labels(path, candidates, option="--pred-scheme")[0]

    def map_readers(
        self, predictor: str, sample: str, kind: str, grid: Grid, reference: Path
    ) -> dict[str, Callable[[], Crop]]:
        """A function that reads each region's map, so that a check can go on after a bad file."""
        if self._npz:
            mask = partial(self.read_mask, predictor, sample)
            found = self._npz.read(sample, self.masks[sample], mask)
            return {region: partial(Crop, values) for region, values in found.items()}

        def read(path: Path) -> Crop:
            # A spread may well stay low, so only probabilities show their range.
            checks = [partial(self._scale.require_whole_range, path)] * (kind == PROBABILITY)
            found = map_files.read_map(path, grid, reference, *checks)
            self._scale.require_alike(path, found.values)
            return found

        paths = {each: self.map_path(predictor, sample, kind, each) for each in self.task.regions}
        return {region: partial(read, path) for region, path in paths.items()}

    def map_path(self, predictor: str, sample: str, kind: str, region: str) -> Path:
        """The file that holds a map, in whichever form was written."""
        if self._npz:
            return map_files.npz_path(self._folder, sample)
        if self._masks_are_maps:
            return self.masks[sample]
        name = self.task.file_names[region]
        paths = [map_path(self._folder, predictor, sample, kind, name, f) for f in (LOG_ODDS, "")]
        pictures = self._pictures.get((predictor, f"{sample}-{kind}-{name}"), [])
        return _the_one([*paths[::-1], *pictures], "map")

    @cached_property
    def _pictures(self) -> dict[tuple[str, str], list[Path]]:
        """The 2-D image files under `maps/`, by predictor and by name without the ending."""
        found: dict[tuple[str, str], list[Path]] = {}
        for predictor in written_predictors(self._folder) if self.task.is_of_photos else ():
            for path in filter(is_photo, sorted((self._folder / MAPS / predictor).iterdir())):
                stem = image_stem(as_text(path.name), True) or ""
                found.setdefault((predictor, stem), []).append(path)
        return found

    def _probability_files(self) -> Iterator[Path]:
        having = [p for p in self.predictors if (p, PROBABILITY) in self.kinds and not self._npz]
        for predictor, sample, region in itertools.product(having, self.masks, self.task.regions):
            with suppress(InputError):  # A map in two forms is refused when it is read.
                yield self.map_path(predictor, sample, PROBABILITY, region)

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


def _the_one(forms: Sequence[Path], what: str) -> Path:
    """The one of a file's forms that exists, or else the first."""
    found = [path for path in forms if path.exists()]
    if found[1:]:
        raise InputError(found[1], f"{found[0].name} holds the same {what}.", "Remove one.")
    return (found or forms)[0]
