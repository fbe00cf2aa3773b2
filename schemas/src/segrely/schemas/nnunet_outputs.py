"""The probabilities that `nnUNetv2_predict --save_probabilities` writes beside each mask."""

import logging
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.volume import Array, Grid, Volume
from segrely.core.runtime.files import require_plain_file
from segrely.core.task.datasets import description_of, region_heads
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.schemas.nnunet_readers import case_is_ras, folder_is_ras

_ENTRY, _ENTRY_OF_VERSION_1 = "probabilities.npy", "softmax.npy"
_SPARE_HEADS = 5
_PREDICT_AGAIN = (
    "Write it again with nnUNetv2_predict --save_probabilities, or remove all .npz files."
)

log = logging.getLogger(__name__)


def npz_path(folder: Path, sample: str) -> Path:
    return folder / f"{sample}.npz"


def has_probabilities(folder: Path, samples: Iterable[str]) -> bool:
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
    """`scheme` is that of the masks."""

    def __init__(self, folder: Path, scheme: Scheme, task: Task) -> None:
        description = description_of(folder)
        self._folder, self._scheme, self._task = folder, scheme, task
        self._regions = region_heads(description, task) if description else None
        self._is_described = description is not None
        self._is_ras = folder_is_ras(folder, description)

    def read(self, sample: str, mask_grid: Grid, mask: Callable[[], Volume]) -> dict[str, Array]:
        """Each region's, in LPS order. `mask_grid` is as that file stores it."""
        path, ras = npz_path(self._folder, sample), mask_grid.reoriented("RAS")
        is_ras = case_is_ras(path.with_suffix(".pkl"))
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
        regions = self._regions
        if not self._is_described and len(heads) == len(task.regions) != len(task.labels) + 1:
            regions = [set(labels) for labels in task.region_labels.values()]
        if regions:
            fits = len(heads) == len(regions) and all(
                {*own} in regions for own in task.region_labels.values()
            )
        else:
            fits = classes.keys() >= {*range(len(heads))} and (
                task.has_schemes or len(heads) == len(classes)
            )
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
            heads: Array = np.lib.format.read_array(entry).astype(
                np.promote_types(dtype, np.float32), copy=False
            )
    except FileNotFoundError as error:
        raise InputError(
            path, "it is missing, though other masks have one.", _PREDICT_AGAIN
        ) from error
    except (
        OSError,
        EOFError,
        KeyError,
        RuntimeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as e:
        raise InputError(path, f"it cannot be read ({e}).", _PREDICT_AGAIN) from e
    if not -1e-6 <= heads.min() <= heads.max() <= 1 + 1e-6:
        raise InputError(path, "it holds NaN, or values outside 0 to 1.", _PREDICT_AGAIN)
    return heads.clip(0, 1, out=heads)
