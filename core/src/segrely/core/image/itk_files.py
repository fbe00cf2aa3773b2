"""Reading MetaImage and NRRD with SimpleITK, with the segments that 3D Slicer lists."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image.bodies import checked_values
from segrely.core.image.boxes import Crop
from segrely.core.image.headers import EXPORT_AGAIN, checked_grid, require_volumes
from segrely.core.image.text_headers import TextHeader, is_nrrd, read_text_header
from segrely.core.image.volume import Array, Grid, Volume

_MOST_OVERLAPPING = 8
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    value: int


def header_grid(path: Path, volumes: int) -> Grid:
    with _opened(path) as (reader, header):
        return _placed(reader, header, path, volumes)[0]


def claimed_shape(path: Path) -> tuple[int, ...]:
    with _opened(path) as (reader, _):
        return tuple(reader.GetSize())


def stack(path: Path, volumes: int) -> list[Volume]:
    with _opened(path) as (reader, header):
        grid, origin = _placed(reader, header, path, volumes)
        voxels = _voxels(reader, header, path)
        if reader.GetNumberOfComponents() > 1:
            voxels = np.moveaxis(voxels, 0, -1)
        layers = list(np.moveaxis(voxels.reshape(*voxels.shape[:3], -1), -1, 0))
        if len(layers) > volumes:
            layers = [_flattened(layers, _segments(reader))]
    return [Volume(Crop(each, origin).part(grid.box).values, grid) for each in layers]


def occupied(path: Path) -> tuple[Crop, Grid]:
    (volume,) = stack(path, 1)
    return Crop(volume.stored).trimmed(), volume.grid


def segment_names(path: Path) -> tuple[dict[int, str], bool]:
    """By the value that each is read as, and whether they were merged from several layers."""
    with _opened(path) as (reader, _):
        segments = _segments(reader)
        if reader.GetNumberOfComponents() > 1:
            return {2**number: each.name for number, each in enumerate(segments)}, True
        return {each.value: each.name for each in segments}, False


def _voxels(reader: Any, header: TextHeader, path: Path) -> Array:
    import SimpleITK

    dtype = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID())).dtype
    if dtype.kind not in "iuf":
        raise InputError(path, f"its voxels are {dtype}, not plain numbers.", EXPORT_AGAIN)
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    values = checked_values(path, header.body, math.prod(size) * components, dtype)
    # ITK moves an axis of channels, wherever the file has it.
    if values is None or len(size) > 3 or components > 1:
        return np.asarray(SimpleITK.GetArrayFromImage(reader.Execute()).T)
    return values.reshape(size, order="F")


def _segments(reader: Any) -> list[Segment]:
    """Before Slicer 4.11, each had a layer of its own, with the value 1."""
    segments: list[Segment] = []
    while reader.HasMetaDataKey(f"Segment{len(segments)}_ID"):
        name, layer, value = (
            _field(reader, f"Segment{len(segments)}_{key}")
            for key in ("Name", "Layer", "LabelValue")
        )
        segments.append(Segment(name, int(layer or len(segments)), int(value or 1)))
    return segments


def _flattened(layers: list[Array], segments: list[Segment]) -> Array:
    """Each segment sets one bit."""
    if len(segments) > _MOST_OVERLAPPING:
        raise ValueError(f"it has layers, and over {_MOST_OVERLAPPING} segments")
    bits = [(layers[each.layer] == each.value) * np.uint8(2**n) for n, each in enumerate(segments)]
    return np.asfortranarray(np.bitwise_or.reduce(bits))


@np.errstate(all="ignore")
def _placed(
    reader: Any, header: TextHeader, path: Path, volumes: int
) -> tuple[Grid, tuple[int, ...]]:
    """The grid, and where the file's first voxel lies on it: Slicer may crop a segmentation."""
    size, axes = tuple(reader.GetSize()), reader.GetDimension()
    components = 1 if _segments(reader) else reader.GetNumberOfComponents()
    require_volumes((*size, components) if components > 1 else size, volumes, path)
    spacing, affine = np.array(reader.GetSpacing()[:3]), np.eye(4)
    affine[:3, :3] = np.reshape(reader.GetDirection(), (axes, axes))[:3, :3] * spacing
    affine[:3, 3] = reader.GetOrigin()[:3]
    in_mm = affine * np.outer([*header.space_factors, 1], [*header.axis_factors, 1])
    spacing *= np.linalg.norm(in_mm[:3, :3], axis=0) / np.linalg.norm(affine[:3, :3], axis=0)
    affine, shape = _LPS_TO_RAS @ in_mm, size[:3]
    origin: tuple[int, ...] = (0, 0, 0)

    parameters = _field(reader, "Segmentation_ConversionParameters")
    drawn_on = re.search(r"Reference image geometry\|((?:[^;|]+;){22})", parameters)
    if drawn_on and (offset := _field(reader, "Segmentation_ReferenceImageExtentOffset")):
        numbers = np.array(drawn_on[1].split(";")[:-1], float)
        whole, first, last = numbers[:16].reshape(4, 4), numbers[16::2], numbers[17::2]
        # An empty segmentation is one voxel, whose own geometry means nothing.
        if shape == (1, 1, 1) or np.allclose(whole[:3, :3], affine[:3, :3], atol=1e-4):
            origin = tuple(map(int, np.array(offset.split(), float) - first))
            affine, shape = whole, tuple(map(int, last - first + 1))
            affine[:3, 3] += whole[:3, :3] @ first
            spacing = np.linalg.norm(affine[:3, :3], axis=0)
            require_volumes(shape, 1, path)
    grid = checked_grid(shape, affine, spacing, path)
    return replace(grid, lacks_orientation=header.lacks_orientation), origin


def _field(reader: Any, key: str) -> str:
    return str(reader.GetMetaData(key)) if reader.HasMetaDataKey(key) else ""


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, TextHeader]]:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    try:
        header = read_text_header(path)
        reader.SetImageIO("NrrdImageIO" if is_nrrd(path) else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        yield reader, header
    except (RuntimeError, IndexError, OverflowError, TypeError, ValueError) as error:
        said = " ".join(str(error).split())[-200:]
        raise InputError(path, f"it cannot be read ({said}).", EXPORT_AGAIN) from error
