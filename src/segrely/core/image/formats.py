"""Reading an image, in the format that its name gives."""

import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from segrely.core.image import itk_files, nifti, photos
from segrely.core.image.boxes import Crop
from segrely.core.image.volume import Grid, Volume

SLICER_ENDING = ".seg.nrrd"
_ITK_ENDINGS = (SLICER_ENDING, ".nrrd", ".mha")
IMAGE_ENDINGS = (".nii.gz", ".nii", *_ITK_ENDINGS)
# Neither is read.
OTHER_VOLUME_ENDINGS = (".nhdr", ".mhd", ".mgz", ".mgh", ".hdr", ".mnc")
ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tbz2?|txz|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)


def image_stem(name: str, with_photos: bool = False) -> str | None:
    """A file name without its ending; None for other files and for hidden ones.

    2-D image files count only `with_photos`, since screenshots often lie beside volumes. To list
    a folder, give `task.is_of_photos`. For a file that is known to be an image, give True.
    """
    for ending in _endings(with_photos):
        if name.lower().endswith(ending) and not name.startswith("."):
            return name[: -len(ending)]
    return None


def image_named(folder: Path, stem: str, with_photos: bool = False) -> Path | None:
    """The folder's image of that name, in any format."""
    paths = (folder / (stem + ending) for ending in _endings(with_photos))
    return next((path for path in paths if path.is_file()), None)


def is_folder_of_images(path: Path) -> bool:
    """Whether a mask is a folder, with a file for each structure."""
    return image_stem(path.name) is None and path.is_dir()


def images_in(folder: Path) -> list[Path]:
    """The images at the top of a folder, by name."""
    return sorted(path for path in folder.glob("*") if image_stem(path.name))


def is_photo(path: Path) -> bool:
    """Whether it is named as a 2-D image file is."""
    return path.name.lower().endswith(photos.ENDINGS) and not path.name.startswith(".")


def is_nifti(path: Path) -> bool:
    """Whether an image is read as NIfTI, as all are but MetaImage, NRRD and 2-D image files."""
    return not (path.name.lower().endswith(_ITK_ENDINGS) or is_photo(path))


def without_originals(paths: Sequence[Path]) -> list[Path]:
    """The paths, but for files that lie beside their conversion to NIfTI."""
    names = {path: (path.parent, image_stem(path.name, True)) for path in paths}
    converted = {name for path, name in names.items() if is_nifti(path)}
    return [path for path in paths if is_nifti(path) or names[path] not in converted]


def read_grid(path: Path, *, volumes: int = 1) -> Grid:
    """The geometry alone, without reading the voxels."""
    path = _with_header(path)
    if is_photo(path):
        return photos.header_grid(path)
    return (nifti.header_grid if is_nifti(path) else itk_files.header_grid)(path, volumes)


def read_shape(path: Path) -> tuple[int, ...]:
    """The shape that the header claims, unchecked."""
    path = _with_header(path)
    if is_photo(path):
        return photos.header_grid(path).shape
    return nifti.claimed_shape(path) if is_nifti(path) else itk_files.claimed_shape(path)


def read_volume(path: Path) -> Volume:
    """The volume in the file's own axis order and data type."""
    return read_stack(path, 1)[0]


def read_stack(path: Path, volumes: int) -> list[Volume]:
    """The volumes of a 4-D file or the colours of a 2-D one, which must number `volumes`."""
    if is_photo(path):
        return photos.stack(path, volumes)
    return nifti.stack(path, volumes) if is_nifti(path) else itk_files.stack(path, volumes)


def read_occupied(path: Path) -> tuple[Crop, Grid]:
    """A crop around the values that are not zero, and the whole grid."""
    if is_nifti(path):
        return nifti.occupied(path)
    if is_photo(path):
        pixels = photos.read_pixels(path)
        return Crop(reduce(np.maximum, pixels.colours)).trimmed(), pixels.grid
    volume = read_volume(path)
    return Crop(volume.stored).trimmed(), volume.grid


def _endings(with_photos: bool) -> tuple[str, ...]:
    return (*IMAGE_ENDINGS, *photos.ENDINGS) if with_photos else IMAGE_ENDINGS


def _with_header(path: Path) -> Path:
    """The structures in a folder must all share the grid of its first image."""
    return next(iter(images_in(path)), path) if is_folder_of_images(path) else path
