"""Reading 2-D image files with Pillow, as volumes of (column, row, 1), and writing masks as PNG."""

import io
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from segrely.core.errors import InputError
from segrely.core.image import headers
from segrely.core.image.volume import Array, Grid, Volume, photo_grid
from segrely.core.runtime.files import write_atomically

ENDINGS = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".gif", ".ppm", ".pgm", ".bmp")
MAX_PIXELS = 2**26
# Whatever its ending, a file is tried as these alone: some of Pillow's other readers run programs.
_FORMATS = ("PNG", "JPEG", "GIF", "PPM", "BMP", "TIFF")
_DAMAGE: Any = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, struct.error)
_SAVE_AGAIN = "Copy the file again, or save it as PNG."
# The numbers of TIFF's and EXIF's tags.
_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION = 256, 257, 258, 262, 274
# By EXIF orientation, the axes of (row, column) to flip. From 5 on, they are then swapped.
_FLIPS = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}


@dataclass(frozen=True, eq=False)
class Pixels:
    """A file's pixels, upright. Each plane is (column, row, 1)."""

    # One plane of grey, or three of red, green and blue that are not all equal.
    colours: list[Array]
    grid: Grid
    alpha: Array | None = None
    # Of a file with a palette: each pixel's place in it, and its (colour, 3) entries.
    indices: Array | None = None
    palette: Array | None = None
    # Pillow's name, such as GIF. A TIFF file that is compressed as JPEG counts as that.
    format: str = ""
    is_one_bit: bool = False
    # A TIFF file may declare that 0 is white. `colours` are then as they are shown.
    is_inverted: bool = False


def header_grid(path: Path) -> Grid:
    """Read the grid, whose pixel is 1 long: a file's dots per inch are meant for a printer."""
    with _opened(path) as image:
        return _grid_of(image)


def stack(path: Path, volumes: int) -> list[Volume]:
    """Read a file as so many channels: grey or colour, and with 2 or 4 its alpha too."""
    pixels = read_pixels(path)
    if len(pixels.colours) > volumes:
        fix = "Save it in grey or, if it is a scan, give the task `channels: rgb`."
        raise InputError(path, "it is in colour, and only grey is expected of it.", fix)
    planes = pixels.colours * 3 if len(pixels.colours) == 1 and volumes >= 3 else pixels.colours
    if len(planes) + 1 == volumes and pixels.alpha is not None:
        planes = [*planes, pixels.alpha]
    if len(planes) != volumes:
        fix = "Give the task `channels: rgb` or `channels: grey`, or each channel its own file."
        raise InputError(path, f"it does not hold the task's {volumes} channels.", fix)
    return [Volume(plane, pixels.grid) for plane in planes]


def read_pixels(path: Path) -> Pixels:
    """Decode a file, and turn it as its EXIF orientation says."""
    with _opened(path) as image:
        image.verify()  # Decoding alone passes over a PNG file's checksums.
    with _opened(path) as image:
        largest = _largest_value(image, path)
        grid, tags = _grid_of(image), getattr(image, "tag_v2", {})
        is_lossy = image.format == "MPO" or "jpeg" in str(image.info.get("compression"))
        about = Pixels([], grid, format="JPEG" if is_lossy else image.format)
        about = replace(
            about, is_one_bit=image.mode == "1", is_inverted=tags.get(_PHOTOMETRIC) == 0
        )
        # Pillow turns a TIFF file as it decodes it.
        turn = 1 if image.format == "TIFF" else grid.exif_orientation
        if image.mode == "P":
            indices, palette = _planes(image, turn)[0], np.reshape(image.getpalette(), (-1, 3))
            about = replace(about, indices=indices, palette=palette)
            image = image.convert("RGBA")
        elif image.mode[0] not in "IF" and image.mode not in ("L", "LA", "RGB", "RGBA"):
            image = image.convert({"1": "L", "PA": "RGBA"}.get(image.mode, "RGB"))
        planes = _planes(image, turn)
    if largest:
        # Pillow stretches a PPM file's values to all 8 or 16 bits.
        full, kind = (255, np.uint8) if largest <= 255 else (65535, np.uint16)
        planes = [np.rint(plane * (largest / full)).astype(kind) for plane in planes]
    alpha = planes.pop() if len(planes) in (2, 4) else None
    is_grey = all(np.array_equal(planes[0], plane) for plane in planes[1:])
    return replace(about, colours=planes[:1] if is_grey else planes, alpha=alpha)


def write_mask(path: Path, mask: Volume) -> None:
    """Write a PNG file, as `packed` makes it."""
    write_atomically(path, packed(mask))


def packed(mask: Volume, texts: Mapping[str, str] | None = None) -> bytes:
    """A grey PNG file of labels or other 8-bit values. Equal masks give equal bytes.

    It is stored as its scan is, so the two line up whether or not a viewer heeds EXIF.
    """
    from PIL import Image, PngImagePlugin

    about = PngImagePlugin.PngInfo()
    for key, text in (texts or {}).items():
        about.add_text(key, text)
    rows, turn = mask.reoriented("LPS").stored[:, :, 0].T, mask.grid.exif_orientation or 1
    rows = np.flip(rows.T if turn >= headers.FIRST_TRANSPOSED else rows, _FLIPS[turn])
    exif, file = Image.Exif(), io.BytesIO()
    exif[_ORIENTATION] = turn
    image = Image.fromarray(np.ascontiguousarray(rows, np.uint8))
    image.save(
        file, "PNG", compress_level=3, pnginfo=about, exif=exif.tobytes() if turn > 1 else b""
    )
    return file.getvalue()


def _planes(image: Any, turn: int) -> list[Array]:
    rows = np.flip(np.atleast_3d(np.asarray(image)), _FLIPS[turn])
    columns = rows if turn >= headers.FIRST_TRANSPOSED else rows.swapaxes(0, 1)
    kind = columns.dtype.newbyteorder("=")
    return [np.array(columns[:, :, n : n + 1], kind, order="F") for n in range(columns.shape[2])]


def _grid_of(image: Any) -> Grid:
    tags = getattr(image, "tag_v2", None)
    size = (tags[_WIDTH], tags[_HEIGHT]) if tags else image.size
    turn = image.getexif().get(_ORIENTATION)
    turn = turn if isinstance(turn, int) and turn in _FLIPS else 1
    grid = photo_grid(*(size[::-1] if turn >= headers.FIRST_TRANSPOSED else size))
    return replace(grid, exif_orientation=turn)


def _largest_value(image: Any, path: Path) -> int:
    """That which a PPM file declares, or else 0. Colour that Pillow would cut is refused."""
    stored, largest = image.tile[0][3], 0
    if image.format == "PPM" and image.mode not in ("1", "F"):
        largest = stored[-1] if "ppm" in image.tile[0][0] else 65535 * (image.mode == "I")
    bits = np.max(getattr(image, "tag_v2", {}).get(_BITS, 8))
    is_deep = largest > 255 or bits > 8 or (image.format == "PNG" and ";16" in str(stored))
    if is_deep and len(image.getbands()) > 1:
        fix = "Save it with 8 bits, or each channel as a grey file: CASE_0000.png and so on."
        raise InputError(path, "it has several channels of 16 bits, which would be cut to 8.", fix)
    return int(largest)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open the file and read its header. Damage that the block meets is explained."""
    from PIL import Image, UnidentifiedImageError

    too_large = InputError(path, f"it is over the limit of {MAX_PIXELS:,} pixels.", "Crop it.")
    try:
        with headers.open_image(path) as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            # A phone's JPEG file may hold a preview or a depth map after the picture.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                fix = "Save each page as a case of its own, or a volume as NIfTI."
                raise InputError(path, "it has several pages or frames.", fix)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        cause = "it cannot be read as a grey or colour PNG, TIFF, JPEG, GIF, PPM or BMP image."
        raise InputError(path, cause, _SAVE_AGAIN) from error
    except _DAMAGE as error:
        cause = f"it cannot be read: it is damaged ({error})."
        raise InputError(path, cause, _SAVE_AGAIN) from error
