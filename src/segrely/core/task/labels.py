"""Reading label maps into a task's own labels, which for BraTS are those of `brats2023`."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError, listed
from segrely.core.image import formats, itk_files, nifti
from segrely.core.image.boxes import Crop, box_around
from segrely.core.image.headers import require_same_grid
from segrely.core.image.volume import Array, Grid, ShearedSpacing, Volume
from segrely.core.task import datasets, schemes
from segrely.core.task.brats import BRATS, CORE, ENHANCING, OEDEMA
from segrely.core.task.descriptions import folded
from segrely.core.task.photo_masks import read_photo_mask
from segrely.core.task.schemes import MSD, SCHEMES, Scheme, Schemes, UndecidedSchemeError
from segrely.core.task.task import IGNORE, STORED_IGNORE_LABEL, LabelVolume
from segrely.core.task.unlabelled import noted_for

GIVE_A_TASK = (
    "Give --task a file whose labels are named as these files are, such as `channels: [CT]` and "
    "`labels: {spleen: 1, liver: 2}`."
)
# How far from a whole number a label that is stored as a float may lie.
_TOLERANCE = 0.01

_FEW_LABELS = 16
_PREPARED_REFERENCE = re.compile(r"\w+-REL-\d{5}-\d{3}-seg\.nii\.gz")
# With the name of its folder.
_PREPARED_RATER = re.compile(r"\w+-REL-\d{5}-\d{3}/[a-z]+-rater\.nii\.gz")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LabelMap:
    """The task's labels as uint8, in LPS order. `scheme` is the file's."""

    crop: Crop
    grid: Grid
    scheme: Scheme
    ignored: Crop | None = None
    unlabelled: tuple[int, ...] = ()

    def volume(self) -> LabelVolume:
        """The labels on the whole grid."""
        stored = np.asfortranarray(self.crop.on_grid(self.grid.shape))
        return LabelVolume(stored, self.grid, ignored=self.ignored, unlabelled=self.unlabelled)


def read_labels(path: Path, candidates: Schemes, *, option: str) -> tuple[Volume, Scheme]:
    """`read_label_map` as a whole volume, with the file's scheme."""
    labels = read_label_map(path, candidates, option=option)
    return labels.volume(), labels.scheme


def read_label_map(
    path: Path, candidates: Schemes, *, option: str, may_be_partial: bool = False
) -> LabelMap:
    """Read a file's labels as the task's. `option` is the flag that an error tells of.

    With `may_be_partial`, it may hold its scheme's ignore label, and lack labels that nobody drew.
    """
    names, (found, grid) = candidates[0].names, _read_values(path, candidates[0])
    _require_known_shear(path, grid)
    if path.suffix.lower() == ".nrrd" and names:
        candidates = (_by_segment_names(path, candidates[0]),)
    elif path.suffix.lower() == ".nrrd" and itk_files.segment_names(path)[1]:
        candidates = schemes_of_segments(path)  # No option could know these values.
    crop = found.values
    if crop.dtype.kind == "f":
        crop = _whole_numbers(crop, path)
    if crop.min() >= 0 and (highest := int(crop.max())) < _FEW_LABELS:
        crop = crop.astype(np.uint8, copy=False)
        present = {value for value in range(1, highest + 1) if (crop == value).any()}
    else:
        present = {int(value) for value in np.unique(crop[crop != 0])}
    ignored = None
    if may_be_partial and (value := _ignore_label(path, candidates)) in present:
        ignored = replace(found, values=crop == value).in_lps(grid).trimmed()
        present -= {value}
        if np.count_nonzero(ignored.values) == math.prod(grid.shape):
            cause = f"every voxel has the ignore label {value}, so nothing can be scored."
            raise InputError(path, cause, "Annotate it, or leave the case out.")
        crop = crop * (crop != value)
    scheme = schemes.choose_scheme(path, present, candidates, option=option)
    if all(scheme.meaning[value] == value for value in present):
        crop = crop.astype(np.uint8, copy=False)
    else:
        values, crop = crop, np.zeros_like(crop, np.uint8)
        for value in present:
            crop += (values == value).view(np.uint8) * np.uint8(scheme.meaning[value])
    # A label that has been drawn since counts as any other.
    undrawn = noted_for(path) & names.keys() if may_be_partial and names else set()
    undrawn -= {scheme.meaning[value] for value in present}
    labels = replace(found, values=crop).in_lps(grid)
    return LabelMap(labels, grid.reoriented("LPS"), scheme, ignored, tuple(sorted(undrawn)))


def _read_values(path: Path, scheme: Scheme) -> tuple[Crop, Grid]:
    if formats.is_folder_of_images(path):
        return _read_structures(path, scheme.names)
    if not formats.is_photo(path):
        return formats.read_occupied(path)
    if not scheme.names:
        fix = "Give --task a file with `channels: rgb` or `channels: grey`, and its `labels`."
        raise InputError(path, "it is a 2-D image, and the task is one of brain volumes.", fix)
    mask = read_photo_mask(path, scheme.meaning.keys(), scheme.ignored)
    return Crop(mask.stored).trimmed(), mask.grid.with_pixel_mm(scheme.pixel_mm)


def _require_known_shear(path: Path, grid: Grid) -> None:
    """Refuse a prepared copy whose pixdim and sform disagree, since either may be the true one."""
    if not (
        _PREPARED_REFERENCE.fullmatch(path.name) and isinstance(grid.spacing_mm, ShearedSpacing)
    ):
        return
    if not math.isclose(nifti.claimed_voxel_mm3(path), math.prod(grid.spacing_mm), rel_tol=1e-3):
        raise InputError(
            path,
            "its grid is sheared, and it was prepared without the true step between its slices.",
            "Prepare the cohort again into a new folder, with the same study and "
            "`corruptions_version`. The predictions still fit.",
        )


def _ignore_label(path: Path, candidates: Schemes) -> int | None:
    is_of_rater = _PREPARED_RATER.fullmatch(f"{path.parent.name}/{path.name}")
    is_prepared = is_of_rater or _PREPARED_REFERENCE.fullmatch(path.name)
    value = STORED_IGNORE_LABEL if is_prepared else candidates[0].ignored
    return None if any(value in each.meaning for each in candidates) else value


@np.errstate(invalid="ignore")
def _whole_numbers(values: Array, path: Path) -> Array:
    if ((labels := values.astype(np.uint8)) == values).all():
        return labels
    whole: Array = np.rint(values)
    if not np.isfinite(values).all() or np.abs(values - whole).max() > _TOLERANCE:
        cause = "it holds values that are not whole numbers, so it is not a label map."
        fix = "Export the labels again, and resample them by nearest neighbour only."
        raise InputError(path, cause, fix)
    return whole


def read_reference(
    path: Path,
    declared: Scheme | None,
    *,
    scans_folder: Path | None = None,
    may_be_partial: bool = True,
) -> tuple[LabelVolume, Scheme]:
    """A reference in its declared scheme, or in the one that its name, place and values leave."""
    candidates = (declared,) if declared else described_schemes(path, scans_folder)
    candidates = candidates or schemes.schemes_of_reference(path)
    option = "--scheme, or `scheme` in site.yaml"
    labels = read_label_map(path, candidates, option=option, may_be_partial=may_be_partial)
    return labels.volume(), labels.scheme


def described_schemes(path: Path, scans_folder: Path | None = None) -> Schemes:
    """What a reference's own header, or the dataset around it, leaves possible. Empty without."""
    folder = path.absolute().parent
    if own := schemes_of_segments(path):
        return own
    if datasets.is_labels_folder(folder) or datasets.description_of(folder):
        return _schemes_of_dataset(path, folder)
    if scans_folder and datasets.is_images_folder(scans_folder.absolute()):
        # A reference from elsewhere may follow the dataset, or still the edition of its name.
        return (*_schemes_of_dataset(path, scans_folder), *schemes.schemes_of_edition(path))
    above = datasets.folder_of_cases(path)
    return _schemes_of_dataset(path, above) if datasets.description_of(above) else ()


def read_further_rater(path: Path, first: Scheme) -> LabelVolume:
    """Read another mask in the first rater's scheme, unless either names its own segments."""
    is_shared = first.names or not (_is_of_segments(first) or schemes_of_segments(path))
    if (mask := read_reference(path, first if is_shared else None)[0]).unlabelled:
        cause = "it is a further rater's mask, and some of its labels were never drawn."
        raise InputError(path, cause, "Draw them, or take the file out.")
    return mask


def schemes_of_segments(path: Path) -> Schemes:
    """The scheme that 3D Slicer's names of segments give. Values follow the order of drawing."""
    if path.suffix.lower() != ".nrrd":
        return ()
    names, is_layered = itk_files.segment_names(path)
    meaning = datasets.meaning_of_names(names)
    fix = f"Name them edema, necrosis and enhancing, or {', '.join(BRATS.regions)}."
    cause = f"the names of its segments, {listed(list(names.values()))}, do not tell their tissues."
    if is_layered and not meaning:
        raise InputError(path, cause, fix)
    if is_layered:
        # Where segments overlap, the innermost counts.
        overlaps = range(2 ** len(names))
        within = ([tissue for bit, tissue in meaning.items() if bits & bit] for bits in overlaps)
        innermost = (max(own, key=(0, OEDEMA, CORE, ENHANCING).index, default=0) for own in within)
        return (Scheme("layers", dict(enumerate(innermost)), path),)
    if not meaning and not all(re.fullmatch(r"Segment_\d+", name) for name in names.values()):
        by_values = "If a reference's or a prediction's values follow a scheme, give that as"
        raise UndecidedSchemeError(path, cause, f"{fix} {by_values} --scheme or --pred-scheme.")
    return (schemes.declared_in(path, meaning),) if meaning else ()


def _by_segment_names(path: Path, of_task: Scheme) -> Scheme:
    """3D Slicer's values follow the order of drawing, so a name counts before them."""
    segments, is_layered = itk_files.segment_names(path)
    labels = {folded(name): value for value, name in (of_task.names or {}).items()}
    own = replace(of_task, meaning={value: value for value in labels.values()})
    fix = f"Name them {listed(list((of_task.names or {}).values()))}, and let none overlap."
    if is_layered:
        raise InputError(path, "its segments lie in several layers.", fix)
    if all(re.fullmatch(r"Segment_\d+", name) for name in segments.values()):
        return of_task if of_task.source else own
    for value in [value for value, name in segments.items() if folded(name) == IGNORE][:1]:
        own = replace(own, ignored=value)
        del segments[value]
    if unknown := [name for name in segments.values() if folded(name) not in labels]:
        raise InputError(path, f"its segment {unknown[0]!r} is no label of the task.", fix)
    return replace(own, meaning={value: labels[folded(name)] for value, name in segments.items()})


def _schemes_of_dataset(path: Path, folder: Path) -> Schemes:
    description = datasets.description_of(folder)
    if description and (described := datasets.scheme_of(description)):
        return (described,)
    if not (datasets.is_labels_folder(folder) or datasets.is_images_folder(folder.absolute())):
        has_labels = description and datasets.numbers_labels(description)
        return tuple(SCHEMES.values()) if has_labels else ()
    # nnU-Net's converters renumber the labels and keep the names, so an edition tells nothing.
    return (MSD,) if schemes.schemes_of_edition(path) == (MSD,) else tuple(SCHEMES.values())


def log_schemes(used: Iterable[Scheme]) -> None:
    """Log how many files had each scheme."""
    names = ("segments' names" if _is_of_segments(each) else str(each) for each in used)
    counts = sorted(Counter(names).items())
    log.info("Label schemes: %s", ", ".join(f"{name} ({count})" for name, count in counts))


def _is_of_segments(scheme: Scheme) -> bool:
    return scheme.source is not None and scheme.source.suffix.lower() == ".nrrd"


def _read_structures(folder: Path, labels: Mapping[int, str] | None) -> tuple[Crop, Grid]:
    """Paint a folder's binary files as one label map. Where they overlap, the higher counts.

    That is how TotalSegmentator joins its files, which overlap in most cases.
    """
    if not labels:
        raise InputError(folder, "it is a folder, and no task names its structures.", GIVE_A_TASK)
    files, grid = _files_of(folder, labels), formats.read_grid(folder)
    first = formats.images_in(folder)[0]
    for path in files.values():
        require_same_grid(path, formats.read_grid(path), first, grid)
    masks = {value: mask for value in sorted(files) if (mask := _binary(files[value])).values.any()}
    box = box_around(mask.box for mask in masks.values()) or (slice(0, 1),) * 3
    painted = Crop.at(box, np.zeros([span.stop - span.start for span in box], np.uint8, order="F"))
    for value, mask in masks.items():
        painted.within(mask.box)[mask.values] = value
    _require_uncovered(painted, masks, files)
    return painted, grid.reoriented("LPS")


def _files_of(folder: Path, labels: Mapping[int, str]) -> dict[int, Path]:
    values = {folded(name): value for value, name in labels.items()}
    files: dict[int, Path] = {}
    for path in formats.without_originals(formats.images_in(folder)):
        value = values.get(folded(formats.image_stem(path.name) or ""))
        if value and files.setdefault(value, path) != path:
            raise InputError(path, f"{files[value]} is of the same structure.", "Remove one.")
    if lacking := [name for value, name in labels.items() if value not in files]:
        raise InputError(
            folder,
            f"it has one file for each structure, but none for {listed(lacking)}. Its files are "
            f"{listed([path.name for path in formats.images_in(folder)])}.",
            "Name the task's labels as the files are named. A structure that is absent from the "
            "scan needs a file of zeros, since a lost file would look the same.",
        )
    return files


@np.errstate(invalid="ignore")
def _binary(path: Path) -> Crop:
    """In LPS order. Programs mark a structure with 1, with 255 or with its own label."""
    found, grid = formats.read_occupied(path)
    values = found.values
    mark = np.rint(float(values.max()))
    if values.dtype.kind == "f":
        inside, outside = np.abs(values - mark) <= _TOLERANCE, np.abs(values) <= _TOLERANCE
    else:
        inside, outside = values == int(mark), values == 0
    if mark < 0 or not (inside | outside).all():
        fix = "Save it with 0 and 1 alone. If it is a label map, name it after its case."
        raise InputError(path, "it is named after one structure, but is no binary mask.", fix)
    return replace(found, values=~outside).in_lps(grid)


def _require_uncovered(painted: Crop, masks: Mapping[int, Crop], files: Mapping[int, Path]) -> None:
    """A tumour with a lower label than its organ would vanish under it."""
    for value, mask in masks.items():
        counts = np.bincount(painted.within(mask.box)[mask.values])
        other, size = int(counts.argmax()), counts.sum()
        # An organ may well be mostly tumour, which then is the smaller of the two.
        if other != value and 2 * counts[other] > size <= np.count_nonzero(masks[other].values):
            raise InputError(
                files[value],
                f"most of it lies within {files[other].name}, whose higher label would hide it.",
                "Give the inner structure the higher label in the task, or take its voxels out of "
                "the outer one's file.",
            )
