"""Reading a model's files within bounds: its maps, or the `.npz` files that nnU-Net saves."""

import logging
import math
import os
import pickletools
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image import nifti, probability_codes
from segrely.core.image.boxes import Crop
from segrely.core.image.formats import is_photo, read_grid, read_volume
from segrely.core.image.headers import require_same_grid
from segrely.core.image.photos import read_pixels
from segrely.core.image.probability_codes import BYTE_STEPS, LOG_ODDS_STEPS, TABLE_REACH
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.runtime.files import require_plain_file
from segrely.core.task.datasets import description_of, read_description, region_heads
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task

# Ends the name of a map that holds the log-odds of its values.
LOG_ODDS = "-logodds"
# A float32 slope or sum can overshoot 0 and 1 by this much.
_RANGE_TOLERANCE = 1e-6

_MAX_DEPTH = 8
_TELL = "The model must write plain files inside its output folder: tell its owner."

# Two of nnU-Net's readers turn a scan to RAS. They turn its mask back, but not its probabilities.
READER_TURNS_TO_RAS = {
    "SimpleITKIO": False,
    "NibabelIO": False,
    "SimpleITKIOWithReorient": True,
    "NibabelIOWithReorient": True,
}
# The keys that those readers leave among a case's properties.
_KEYS_OF_TURNING = {"reoriented_affine", "original_orientation"}
_KEYS_OF_ALL = {"nibabel_stuff", "sitk_stuff"}
_MOST_PICKLE_BYTES = 2**20

_ENTRY, _ENTRY_OF_VERSION_1 = "probabilities.npy", "softmax.npy"
_SPARE_HEADS = 5
_DAMAGE = (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)
_PREDICT_AGAIN = (
    "Write it again with nnUNetv2_predict --save_probabilities, or remove all .npz files."
)

log = logging.getLogger(__name__)


def most_bytes_on(grid: Grid) -> int:
    """The largest size of a mask or map: nine bytes a voxel hold float64 that gzip can't shrink."""
    return 9 * math.prod(grid.shape) + 2**20


def require_fitting(path: Path, grid: Grid, reference: Path) -> None:
    """Refuse a file that is off the reference's grid or too large, before any voxel is read."""
    most_bytes = most_bytes_on(grid)
    if path.is_file() and path.stat().st_size > most_bytes:
        cause = f"it has over {most_bytes:,} bytes, too many for the grid of {reference} ({grid})."
        raise InputError(path, cause, "Save one 3-D volume on that grid.")
    require_same_grid(path, read_grid(path), reference, grid)


def require_confined(root: Path) -> None:
    """Refuse a link out of `root`, since a model could pass the references off as its masks."""
    real_root = root.resolve()
    for folder, subfolders, names in os.walk(root):
        if len(Path(folder).relative_to(root).parts) > _MAX_DEPTH:
            raise InputError(folder, f"it lies more than {_MAX_DEPTH} folders deep.", _TELL)
        for path in (Path(folder, name) for name in (*subfolders, *names)):
            # Unlike `resolve`, this does not fail on a loop.
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_root):
                raise InputError(path, "it is a link that leads out of the predictions.", _TELL)


def read_map(
    path: Path, grid: Grid, reference: Path, check: Callable[[Volume], None] = lambda _: None
) -> Crop:
    """Read a map in LPS order. Log-odds may cover a box alone, beyond which the value is 0.

    `check` gets the voxels as they are stored, if they are counts.
    """
    is_log_odds = _is_log_odds(path)
    box = (is_log_odds and grid.box_of(read_grid(path).reoriented("LPS"))) or grid.box
    require_fitting(path, grid.part(box), reference)
    volume = read_stored(path).reoriented("LPS")
    values = (_log_odds_of if is_log_odds else _fractions_of)(volume, path)
    if probability_codes.steps_of(values):
        check(volume)
    return probability_codes.map_crop(values, tuple(span.start for span in box))


def read_stored(path: Path) -> Volume:
    """Read a map's voxels as its file stores them. Of a palette, the shades count."""
    if not is_photo(path):
        return read_volume(path)
    pixels = read_pixels(path)
    faults = {
        "it is in colour, and no colour is a probability.": len(pixels.colours) > 1,
        "its values may lie in its transparency.": np.ptp(
            pixels.alpha if pixels.alpha is not None else 0
        ),
        "it declares that 0 is white, so either black or white may be 1.": pixels.is_inverted,
    }
    if cause := next((cause for cause, holds in faults.items() if holds), None):
        raise InputError(
            path, cause, "Save it as a grey PNG file, with black for 0 and white for 1."
        )
    return Volume(pixels.colours[0], pixels.grid)


def has_8_bits(path: Path) -> bool:
    """Whether a map's file holds counts of 1/255."""
    if is_photo(path):
        return bool(read_stored(path).stored.dtype == np.uint8)
    return not _is_log_odds(path) and nifti.claimed_type(path) == np.uint8


def _is_log_odds(path: Path) -> bool:
    return path.name.endswith(f"{LOG_ODDS}.nii.gz")


def _fractions_of(volume: Volume, path: Path) -> Array:
    is_of_16_bits = is_photo(path) and volume.stored.dtype == np.uint16
    if is_of_16_bits or probability_codes.holds_fraction_counts(volume):
        return volume.stored
    if volume.stored.itemsize < 2:
        is_of_255 = math.isclose(volume.slope * BYTE_STEPS, 1, rel_tol=1e-4) or volume.slope == 1
        if volume.stored.dtype == np.uint8 and is_of_255 and not volume.intercept:
            return volume.stored
        raise InputError(
            path,
            f"it has 8 bits that are no counts of 1/255: {volume.stored.dtype}, with a slope of "
            f"{volume.slope:.4g} and an intercept of {volume.intercept:.4g}.",
            "Save it as float32, or round 255 times its values to uint8.",
        )
    values = _values_of(volume)
    if np.isnan(values).any():
        raise InputError(path, "it holds NaN.", "Mend the model, and write 0 outside the brain.")
    if not -_RANGE_TOLERANCE <= values.min() <= values.max() <= 1 + _RANGE_TOLERANCE:
        cause = f"it holds values outside 0 to 1, from {values.min():.3g} to {values.max():.3g}."
        fix = f"Save probabilities, not logits; or end the name of log-odds in {LOG_ODDS}."
        raise InputError(path, cause, fix)
    return np.clip(values, 0, 1)


def _log_odds_of(volume: Volume, path: Path) -> Array:
    is_so_scaled = (volume.slope * LOG_ODDS_STEPS, volume.intercept) == (1, 0)
    if volume.stored.dtype == np.int16 and is_so_scaled:
        return volume.stored
    if np.isnan(values := _values_of(volume)).any():
        raise InputError(path, "it holds NaN.", "Mend the model, and write -32 outside the brain.")
    if values.max() > TABLE_REACH or np.isfinite(values[values < -TABLE_REACH]).any():
        return probability_codes.ordered_fractions(values)
    within = values.astype(np.float32, copy=False).clip(-32, 31.999)
    return np.asarray(np.floor(within * LOG_ODDS_STEPS).astype(np.int16))


def _values_of(volume: Volume) -> Array:
    is_double = volume.stored.dtype == np.float64 and not volume.is_scaled
    return volume.stored if is_double else volume.values()


def _folder_is_ras(folder: Path, description: Path | None) -> bool | None:
    """None if no known reader is named. `nnUNetv2_ensemble` leaves no plans."""
    places = [(folder / "plans.json", "image_reader_writer")]
    if description:
        places.append((description.with_name("plans.json"), "image_reader_writer"))
        places.append((description, "overwrite_image_reader_writer"))
    named = (read_description(path).get(key) for path, key in places if path.is_file())
    return READER_TURNS_TO_RAS.get(str(next(filter(None, named), None)))


def _case_is_ras(properties: Path) -> bool | None:
    """None if the `.pkl` does not tell. Its words are listed, and nothing in it is run."""
    if properties.is_file():
        with suppress(OSError, ValueError), properties.open("rb") as file:
            parts = pickletools.genops(file.read(_MOST_PICKLE_BYTES))
            words = {word for _, word, _ in parts if isinstance(word, str)}
            return bool(words & _KEYS_OF_TURNING) if words & _KEYS_OF_ALL else None
    return None


def npz_path(folder: Path, sample: str) -> Path:
    """Where nnU-Net saves a sample's probabilities."""
    return folder / f"{sample}.npz"


def has_probabilities(folder: Path, samples: Iterable[str]) -> bool:
    """Whether the first `.npz` file of these samples holds nnU-Net v2's probabilities."""
    first = next((path for name in samples if (path := npz_path(folder, name)).is_file()), None)
    if first is None:
        return False
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(first) as archive:
        if _ENTRY_OF_VERSION_1 in archive.namelist():
            log.warning(
                "%s: the .npz files of nnU-Net v1 are not read, since only a pickle tells where "
                "their crop lies. The masks alone are scored.",
                folder,
            )
            return False
        if _ENTRY not in archive.namelist():
            log.warning("%s: it lacks nnU-Net's `probabilities`, and is not read.", first)
            return False
    return True


class ProbabilityReader:
    """Reads nnU-Net's `.npz` files as maps of regions. `scheme` is that of the masks."""

    def __init__(self, folder: Path, scheme: Scheme, task: Task) -> None:
        description = description_of(folder)
        self._folder, self._scheme, self._task = folder, scheme, task
        self._regions = region_heads(description, task) if description else None
        self._is_described = description is not None
        self._is_ras = _folder_is_ras(folder, description)

    def read(self, sample: str, mask_path: Path, mask: Callable[[], Volume]) -> dict[str, Array]:
        """Each region's probabilities in LPS order."""
        mask_grid = read_grid(mask_path)
        path, ras = npz_path(self._folder, sample), mask_grid.reoriented("RAS")
        # Its reader of 2-D image files turns nothing.
        is_ras = False if is_photo(mask_path) else _case_is_ras(path.with_suffix(".pkl"))
        is_ras = self._is_ras if is_ras is None else is_ras
        grids = [mask_grid, ras] if is_ras is None else [ras if is_ras else mask_grid]
        stored = self._stored(path, [grid.shape[::-1] for grid in grids])
        fitting = [g for g in grids if all(g.shape == each.shape for each in stored.values())]
        if is_ras is None and ras is not mask_grid:
            self._require_unturned(path, stored, fitting, mask())
        return {r: Volume(each, fitting[0]).reoriented("LPS").stored for r, each in stored.items()}

    def _require_unturned(
        self, path: Path, stored: dict[str, Array], grids: list[Grid], mask: Volume
    ) -> None:
        """Where no reader is named, the mask must bear out the order of nnU-Net's usual ones."""
        agreeing: Counter[bool] = Counter()
        for region, labels in self._task.region_labels.items():
            inside, likely = np.isin(mask.stored, list(labels)), stored[region] >= 0.5
            for grid in grids:
                turned = Volume(likely, grid).reoriented(mask.grid.axis_codes).stored
                agreeing[grid.axis_codes == "RAS"] += int(np.count_nonzero(turned == inside))
        # A dataset.json that names no reader asks for the usual ones, which settles a tie.
        if agreeing[False] + self._is_described <= agreeing[True]:
            raise InputError(
                path,
                "it may be flipped or turned against its mask, as nnU-Net's reorienting readers "
                "leave it, and nothing beside it names the reader.",
                f"Put the model's plans.json, or nnU-Net's {path.stem}.pkl, beside it.",
            )

    def _stored(self, path: Path, shapes: list[tuple[int, ...]]) -> dict[str, Array]:
        """Each region's, with NIfTI's axes."""
        task, classes = self._task, {0: 0, **self._scheme.meaning}
        heads = _loaded(path, shapes, max(len(task.labels), len(task.regions)) + _SPARE_HEADS)
        regions, wanted = self._regions, [set(labels) for labels in task.region_labels.values()]
        if not self._is_described and len(heads) == len(task.regions) != len(task.labels) + 1:
            regions = wanted
        if regions:
            fits = len(heads) == len(regions) and all(own in regions for own in wanted)
        else:
            is_whole = task.has_schemes or len(heads) == len(classes)
            fits = is_whole and classes.keys() >= {*range(len(heads))}
        if not fits:
            cause = f"its {len(heads)} outputs are not those of the labels {self._scheme}."
            raise InputError(path, cause, "Put the model's own dataset.json beside it.")

        def of_region(labels: set[int]) -> Array:
            if regions:
                return np.asarray(heads[regions.index(labels)])
            inside = [value for value in range(len(heads)) if classes[value] in labels]
            return np.asarray(heads[inside].sum(axis=0).clip(max=1))

        return {region: of_region(set(labels)).T for region, labels in task.region_labels.items()}


def _loaded(path: Path, shapes: list[tuple[int, ...]], most_heads: int) -> Array:
    try:
        require_plain_file(path)
        with zipfile.ZipFile(path) as archive, archive.open(_ENTRY) as entry:
            # Before any memory is spent on what the header claims.
            np.lib.format.read_magic(entry)
            claimed, _, dtype = np.lib.format.read_array_header_1_0(entry)
            if claimed[1:] not in shapes or not 0 < claimed[0] <= most_heads or dtype.kind != "f":
                shape = f"{shapes[0]} (z, y, x)"
                cause = f"it holds {dtype} of the shape {claimed}, and its mask has {shape}."
                raise InputError(path, cause, _PREDICT_AGAIN)
            entry.seek(0)
            wide = np.promote_types(dtype, np.float32)
            heads: Array = np.lib.format.read_array(entry).astype(wide, copy=False)
    except FileNotFoundError as error:
        cause = "it is missing, though other masks have one."
        raise InputError(path, cause, _PREDICT_AGAIN) from error
    except _DAMAGE as error:
        raise InputError(path, f"it cannot be read ({error}).", _PREDICT_AGAIN) from error
    if not -_RANGE_TOLERANCE <= heads.min() <= heads.max() <= 1 + _RANGE_TOLERANCE:
        raise InputError(path, "it holds NaN, or values outside 0 to 1.", _PREDICT_AGAIN)
    return heads.clip(0, 1, out=heads)
