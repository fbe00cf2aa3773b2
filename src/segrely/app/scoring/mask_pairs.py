"""Scoring one mask file against another, with the QU-BraTS maps that may lie beside it."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segrely.core.cases import case_files
from segrely.core.cases.quality import OWN_MANIFEST, reference_warnings, refusals
from segrely.core.cases.structure_folders import require_label_map
from segrely.core.errors import InputError, raise_together
from segrely.core.image import formats
from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.headers import VoxelSizeError, require_same_grid
from segrely.core.image.volume import Array, Grid, spanned_axes
from segrely.core.runtime.files import parse_json, read_text
from segrely.core.task import schemes
from segrely.core.task.brats import BRATS, QU_ENDINGS
from segrely.core.task.datasets import DATASET_FILE, folder_of_cases
from segrely.core.task.labels import (
    LabelMap,
    described_schemes,
    read_label_map,
    schemes_of_segments,
)
from segrely.core.task.schemes import (
    BRATS2021,
    BRATS2023,
    BRATS2024,
    Scheme,
)
from segrely.core.task.task import Task, annotated
from segrely.metrics.scores import plausibility, segmentation
from segrely.metrics.scores.qu_brats import THRESHOLDS, qu_brats
from segrely.metrics.scores.segmentation import (
    ByRegion,
)
from segrely.schemas.parameters import MAP_SCALE, UNFIT_LABELS, VOXEL_UNITS
from segrely.schemas.predictions import probability_pictures
from segrely.schemas.predictions.folder import DECLARATION, declared_scheme
from segrely.schemas.predictions.map_scale import MapScale

_USUAL = (BRATS2023, BRATS2021)
_BRAIN_ENDINGS = ("_brainmask", "_brain_mask", "-brainmask", "_t1", "-t1n")
# How far the maps of one case reach.
_FRACTIONS, _LOW, _PERCENT = "fractions", "low", "percent"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    """The options of `score`, and how they read its files. What is None is inferred."""

    convention: str
    population: str | None
    scheme: Scheme | None
    pred_scheme: Scheme | None
    task: Task
    # Of prepared references, whose names do not tell it.
    has_cavities: bool = False
    allow: tuple[str, ...] = ()
    # Where the predictions are pictures of probabilities, their scale.
    scale: MapScale | None = None

    def __post_init__(self) -> None:
        choices = {"convention": segmentation.CONVENTIONS, "population": BRATS.lesion_rules}
        for name, known in choices.items():
            if getattr(self, name) not in (None, *known):
                cause = f"{getattr(self, name)!r} is unknown."
                raise InputError(f"--{name}", cause, f"Give one of {', '.join(known)}.")

    def for_files(self, source: Path, predictions: Collection[Path]) -> "Scoring":
        """These options for the predictions of `source`, which may be probabilities."""
        if not probability_pictures.are_probabilities(source, predictions, self.task):
            return self
        return replace(self, scale=MapScale(sorted(predictions).copy))

    def read_reference(self, path: Path) -> LabelMap:
        """Read a reference, which may be only partly annotated."""
        if declared := schemes.scheme_under(self.task, self.scheme):
            candidates: tuple[Scheme, ...] = (declared,)
        else:  # Where no edition is named, a 4 without a 3 is all that speaks against brats2023.
            candidates = described_schemes(path) or schemes.schemes_of_edition(path) or _USUAL
        return read_label_map(path, candidates, option="--scheme", may_be_partial=True)

    def read_prediction(self, path: Path, reference_path: Path, reference: LabelMap) -> LabelMap:
        """Read a mask, without the voxels that its reference ignores."""
        if self.scale:
            prediction = probability_pictures.mask_of(path, self.scale, self.task)
        else:
            candidates = self._schemes_of(path, reference_path, reference)
            prediction = read_label_map(path, candidates, option="--pred-scheme")
        require_same_grid(path, prediction.grid, reference_path, reference.grid)
        return replace(prediction, crop=annotated(prediction.crop, reference.ignored))

    def _schemes_of(
        self, path: Path, reference_path: Path, reference: LabelMap
    ) -> tuple[Scheme, ...]:
        likely = reference.scheme, *schemes.schemes_of_edition(reference_path)
        given = self.pred_scheme
        given = given and schemes.scheme_under(self.task, given, "--pred-scheme")
        if _is_own(path) and not (path.parent / DECLARATION).exists():
            given = None  # The option was meant for `predict`, which has already applied it.
        declared = given or declared_scheme(folder_of_cases(path), self.task)
        declared = declared or (BRATS2024 if self.has_cavities else None)
        return (declared,) if declared else _prediction_candidates(path, likely)

    def require_fitting(
        self, source: Path, pair: tuple[Path, Path], overlaps: Array, scheme: Scheme
    ) -> None:
        """Check labels by the `overlaps` of `source`: the prediction of `pair`, or its folder."""
        reference, path = pair
        # Some tumours are all core. References of a known scheme are then no binary masks.
        is_known = self.scheme or schemes.schemes_of_edition(reference)
        is_core = plausibility.has_core_alone(overlaps) and is_known
        if not (is_core or is_vouched_for(folder_of_cases(path), self.pred_scheme)):
            is_declared = _is_own(path) or scheme.source is not None
            require_fitting_labels(source, overlaps, scheme, self.allow, is_declared=is_declared)
        warn_of_labels(source, overlaps, scheme)


def may_tell_task(folders: Sequence[Path]) -> bool:
    """Whether a file in or near these could name a task."""
    descriptions = (place + DATASET_FILE for place in ("", "../", "../../", "*/"))
    names = (*descriptions, "task.yaml", "../task.yaml", "preparation.json", "maps")
    return any(any(folder.glob(name)) for folder in folders for name in names)


def cropped(*maps: LabelMap) -> list[Array]:
    """Crop label maps to the one box that holds all their labels."""
    box = box_around(each.crop.box for each in maps)
    return [each.crop.within(box) for each in maps]


def score_pair(reference_path: Path, prediction_path: Path, scoring: Scoring) -> ByRegion:
    """Score one mask against its reference, by region."""
    task, paths = scoring.task, (reference_path, prediction_path)
    for path in paths:
        require_label_map(path, task)
    reference = scoring.read_reference(reference_path)
    # A name without a number, such as `seg`, leaves the case's name to its folder.
    is_named = any(map(str.isdecimal, reference_path.name))
    case = reference_path.name if is_named else reference_path.absolute().parent.name
    files = case_files.CaseFiles(case, {case_files.REFERENCE: reference_path}, task)
    _require_usable_reference(files, prediction_path)
    scoring = scoring.for_files(prediction_path, [prediction_path])
    prediction = scoring.read_prediction(prediction_path, reference_path, reference)
    grid, crops = reference.grid, cropped(reference, prediction)
    known = scoring.population or case_files.population_of(case)
    population = known or case_files.DEFAULT_POPULATION
    if task.has_populations and not known:
        case_files.review_lesion_rule(reference_path.parent, [case])
    if task.has_schemes:
        log.info("Label schemes: reference %s, prediction %s", reference.scheme, prediction.scheme)
    overlaps = plausibility.label_overlaps(crops[0], crops[1], task)
    scoring.require_fitting(prediction_path, paths, overlaps, prediction.scheme)
    warn_of_spacing(reference_path, grid, scoring.convention)
    scores = segmentation.segmentation_scores(
        *crops,
        spacing_mm=grid.spacing_mm,
        image_shape=grid.shape,
        convention=scoring.convention,
        population=population,
        task=task,
    )
    if reference.ignored:
        log.info("%s: it is only partly annotated. %s", reference_path, segmentation.PARTLY_SCORED)
        scores = {region: segmentation.by_voxels_alone(own) for region, own in scores.items()}
    if not task.is_brats:
        scores = segmentation.without_unlabelled(scores, reference.unlabelled, task)
        return {region: task.units.keyed(own) for region, own in scores.items()}
    filtered, scale = qu_brats_scores(
        reference_path, reference, prediction_path, prediction, scoring.allow
    )
    require_one_scale(prediction_path.parent, {scale})
    return {
        region: {**values, **filtered.get(region, {}), "population": population}
        for region, values in scores.items()
    }


def _require_usable_reference(files: case_files.CaseFiles, prediction: Path) -> None:
    """Check a reference of no cohort. A `site.yaml` beside or above it may accept a finding."""
    path = files.reference
    is_apart = path.absolute().parent != prediction.absolute().parent
    if path.absolute().parent.name == "labelsTr" or reference_warnings(files, by_folder=is_apart):
        # Only now, so that two plain files are scored without a schema's validator.
        from segrely.schemas.cohort.doubts import warnings_without_scans
        from segrely.schemas.cohort.site_files import accepted_in

        warnings = warnings_without_scans(files, by_folder=is_apart)
        errors = refusals({path.name: warnings}, accepted_in(*path.absolute().parents[:2]))
        for error in errors:
            error.fix += " For one file, that is read in its folder, or in the one above."
        raise_together(path, errors)


def is_unreadable(error: InputError) -> bool:
    """Whether the error is about a damaged file, and not one with the wrong grid or values."""
    if formats.is_folder_of_images(Path(error.source)):
        return False
    try:
        formats.read_occupied(Path(error.source))
    except VoxelSizeError:
        return False
    except InputError:
        return True
    return False


def warn_of_labels(source: Path | str, overlaps: Array, scheme: Scheme) -> None:
    """Warn where the masks would fit their references better under other labels."""
    if hint := plausibility.relabelling_hint(overlaps, scheme):
        log.warning("%s: %s", source, hint)


def require_held_out(folder: Path, masks: Sequence[Path | None]) -> None:
    """Refuse the masks of training cases. It reads plain JSON, so `score` needs no pydantic."""
    if not (path := folder / OWN_MANIFEST).is_file():
        return
    manifest = parse_json(path, fix="Predict again.")
    marked = manifest.get("seen_in_training") if isinstance(manifest, dict) else None
    names = {formats.image_stem(mask.name, True) for mask in masks if mask}
    if seen := sorted(names & set(map(str, marked)) if isinstance(marked, list) else (), key=str):
        raise InputError(
            folder,
            f"the model was trained on {len(seen)} of the {len(masks)} cases, such as {seen[0]}, "
            "so its scores would be too good.",
            "Give only the references of the other cases, or --allow-training-cases.",
        )


def is_vouched_for(folder: Path, pred_scheme: Scheme | None) -> bool:
    """Whether a person has said what the labels of these masks mean."""
    if (folder / DECLARATION).exists() and "pred_scheme" in read_text(folder / DECLARATION):
        return True
    is_own = (folder / OWN_MANIFEST).is_file()
    return pred_scheme is not None and not (pred_scheme.source or pred_scheme.names or is_own)


def require_fitting_labels(
    source: Path,
    overlaps: Array,
    scheme: Scheme,
    allow: Collection[str],
    *,
    is_declared: bool = True,
) -> None:
    """Stop where the masks find the anatomy, and call it something else than the references."""
    if UNFIT_LABELS in allow or not plausibility.shows_other_labels(
        overlaps, scheme, is_declared=is_declared
    ):
        return
    raise InputError(
        source,
        f"its labels do not fit the references: {plausibility.relabelling_hint(overlaps, scheme)}",
        "Say what the labels mean: --pred-scheme for the model's, --scheme for the references'. "
        "A model's card names them as `heads`. "
        f"If both are read rightly, give --allow {UNFIT_LABELS}; under MedPerf, that is `allow: "
        f"[{UNFIT_LABELS}]` in the metrics' parameters.",
    )


def warn_of_spacing(source: Path, grid: Grid, convention: str) -> bool:
    """Warn where the convention's distances are no millimetres. Returns whether it warned."""
    if quirk := _quirk_of(convention, grid):
        log.warning("%s: %s. For millimetres, use brats2023.", source, quirk)
    return bool(quirk)


def require_millimetres(
    references: Iterable[Path], convention: str, allow: Collection[str]
) -> None:
    """Refuse a convention whose distances are no millimetres, as reports and tables call them."""
    for path in () if VOXEL_UNITS in allow else references:
        if quirk := _quirk_of(convention, formats.read_grid(path).reoriented("LPS")):
            raise InputError(
                path,
                f"{quirk}, so the report's distances would be no millimetres.",
                "Give --convention brats2023 or plain. For the package's own numbers, give "
                f"--allow {VOXEL_UNITS}.",
            )


def _quirk_of(convention: str, grid: Grid) -> str | None:
    spacing_mm = [grid.spacing_mm[axis] for axis in spanned_axes(grid.flat_axis)]
    if convention == "leaderboard" and any(abs(step - 1) > 1e-3 for step in spacing_mm):
        quirk = "measures whole regions in voxels, and lesions with the spacing reversed"
    elif convention == "paper" and abs(spacing_mm[0] - spacing_mm[-1]) > 1e-3:
        quirk = "measures lesions with the spacing reversed"
    else:
        return None
    voxel = "×".join(f"{step:g}" for step in spacing_mm)
    return (
        f"its voxels are {voxel} mm, not 1 mm. Like the official package, the convention "
        f"{convention} {quirk}"
    )


def _is_own(path: Path) -> bool:
    return (path.parent / OWN_MANIFEST).is_file()


def _prediction_candidates(path: Path, of_reference: tuple[Scheme, ...]) -> tuple[Scheme, ...]:
    if _is_own(path):
        return (BRATS2023,)  # `segrely predict` wrote it, whatever the case's edition.
    if by_segments := schemes_of_segments(path):
        return by_segments
    own, source = schemes.schemes_of_edition(path), of_reference[0].source
    if source and source.name == DATASET_FILE:
        # A model may have learnt these labels, or write those of the edition.
        return of_reference[0], *(own or _USUAL)
    if own and own != (BRATS2021,):
        return own
    if own or all(scheme in _USUAL for scheme in of_reference):
        return (*own, *(scheme for scheme in _USUAL if scheme not in own))
    # Beside such a reference, a 4 may be a cavity or oedema.
    return tuple({scheme.name: scheme for scheme in (BRATS2023, *of_reference)}.values())


def qu_brats_scores(
    reference_path: Path,
    reference: LabelMap,
    prediction_path: Path,
    prediction: LabelMap,
    allow: Collection[str],
) -> tuple[dict[str, dict[str, float]], str | None]:
    """Score the maps beside a prediction, if any: one from 0 to 100 for each region.

    Returns the scores by region, and the maps' scale.
    """
    stem = formats.image_stem(prediction_path.name) or prediction_path.name
    folder = prediction_path.parent
    maps = {region: formats.image_named(folder, stem + end) for region, end in QU_ENDINGS.items()}
    if not any(maps.values()):
        return {}, None
    case = re.sub(r"(?i)[-_](seg|gt)$", "", formats.image_stem(reference_path.name) or "")
    beside = (formats.image_named(reference_path.parent, case + end) for end in _BRAIN_ENDINGS)
    if (brain_path := next(filter(None, beside), None)) is None:
        raise InputError(
            reference_path,
            f"{prediction_path} has uncertainty maps, whose QU-BraTS score needs a brain mask.",
            f"Put {case}_t1.nii.gz or {case}_brainmask.nii.gz beside it.",
        )

    def read(path: Path) -> Array:
        volume = formats.read_volume(path)
        require_same_grid(path, volume.grid, reference_path, reference.grid)
        return volume.reoriented("LPS").values()

    brain = annotated(Crop(read(brain_path) > 0), reference.ignored).values
    scores, values = {}, {}
    for region, path in maps.items():
        if path is None:
            lacking = prediction_path.with_name(f"{stem}{QU_ENDINGS[region]}.nii.gz")
            raise InputError(lacking, "it is missing.", "Give all three uncertainty maps, or none.")
        values[region] = read(path)
    scale = None if MAP_SCALE in allow else _scale_of(values.values())
    for region, stored in values.items():
        uncertainty = np.round(100 * stored.astype(float), 4) if scale == _FRACTIONS else stored
        masks = [BRATS.mask(labels.volume().stored, region) for labels in (reference, prediction)]
        try:
            scores[region] = qu_brats(masks[0], masks[1], uncertainty, brain)
        except ValueError as error:
            fix = "Scale it from 0 (certain) to 100."
            raise InputError(str(maps[region]), f"{error}.", fix) from error
    return scores, scale


def require_one_scale(folder: Path, scales: set[str | None]) -> None:
    """Refuse maps of unclear scale: all nearly certain, or only some of them fractions."""
    if scales >= {_FRACTIONS, _PERCENT}:
        cause = "some of its uncertainty maps run from 0 to 1, and others to 100."
    elif _LOW in scales and _PERCENT not in scales:
        cause = f"its uncertainty maps end at {THRESHOLDS[1]:g} or less, so all count as certain."
    else:
        return
    fix = f"Scale them from 0 to 100. To take them as they are, give --allow {MAP_SCALE}."
    raise InputError(folder, cause, fix)


def _scale_of(maps: Collection[Array]) -> str | None:
    """Tell the maps' scale. QU-BraTS asks for whole numbers, so fractions are shares of 100."""
    highest = max(float(values.max()) for values in maps)
    if highest <= 1 and any((values % 1).any() for values in maps):
        return _FRACTIONS
    return _PERCENT if highest > THRESHOLDS[1] else _LOW if highest else None
