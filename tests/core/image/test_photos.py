"""2-D image files: each usual way to save one gives the same pixels, and any other a clear stop."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from segrely.core.errors import InputError
from segrely.core.image import formats, photos
from segrely.core.image.headers import odd_voxel_size, require_same_grid
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Volume, photo_grid
from segrely.core.task.photo_masks import read_photo_mask
from tests.photos import draw_photo, save

RGB, VESSELS, VIEW = draw_photo(0)
GREY = RGB[..., 1]
TWO_LABELS = (VESSELS * (1 + VIEW)).astype(np.uint8)
COLOURS = [0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0, 200]


def rows_of(volumes):
    return np.dstack([each.stored[:, :, 0].T for each in volumes]).squeeze()


def paletted(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return {"exif": exif}


@given(
    seed=st.integers(0, 2**16),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    mode=st.sampled_from(["L", "LA", "RGB", "RGBA", "P"]),
    kind=st.sampled_from(["PNG", "TIFF"]),
    ending=st.sampled_from([".png", ".TIF", ".Jpeg", ".bmp"]),
    orientation=st.integers(1, 8),
)
def test_any_file_is_read_as_a_viewer_shows_it_and_a_mask_is_written_to_match(
    tmp_path_factory, seed, size, mode, kind, ending, orientation
):
    folder, rng = tmp_path_factory.mktemp("any"), np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).convert(mode)
    path = save(folder / f"a{ending}", image, format=kind, dpi=(300, 300), **turned(orientation))
    image.getexif()[274] = orientation
    shown = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    channels = formats.read_stack(path, 3)
    grid = formats.read_grid(path)
    assert np.array_equal(np.dstack([each.stored for each in channels]), shown.swapaxes(0, 1))
    assert grid.shape == formats.read_shape(path) == (*shown.shape[1::-1], 1)
    assert (grid.axis_codes, grid.spacing_mm) == ("LPS", (1, 1, 1))
    photos.write_mask(folder / "mask.png", channels[0])
    assert np.array_equal(Image.open(folder / "mask.png"), np.asarray(image.convert("RGB"))[..., 0])
    require_same_grid(folder / "mask.png", formats.read_grid(folder / "mask.png"), path, grid)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        *((f"a.{end}", GREY) for end in ("gif", "pgm", "bmp")),
        *((f"a.{end}", GREY.astype(np.uint16) * 200) for end in ("png", "tif", "pgm")),
        ("a.tiff", GREY.astype(np.float32) / 7 - 3),
        ("a.ppm", np.dstack([GREY] * 3)),
    ],
    ids=lambda each: each if isinstance(each, str) else each.dtype.name,
)
def test_grey_values_stay_as_the_file_has_them(tmp_path, name, pixels):
    volume = formats.read_volume(save(tmp_path / name, pixels))
    assert volume.stored.dtype == pixels.dtype
    assert np.array_equal(rows_of([volume]), np.atleast_3d(pixels)[..., 0])


@pytest.mark.parametrize(("largest", "kind"), [(3, "u1"), (4095, ">u2")])
def test_a_pgm_file_is_not_stretched(tmp_path, largest, kind):
    values = np.array([[0, 1, 2, largest]], kind)
    (tmp_path / "a.pgm").write_bytes(b"P5 4 1 %d\n" % largest + values.tobytes())
    assert np.array_equal(rows_of([formats.read_volume(tmp_path / "a.pgm")]), values[0])


def test_jpeg_is_decoded_and_alpha_is_a_channel_only_where_asked_for(tmp_path):
    path = save(tmp_path / "a.jpg", RGB, quality=100, subsampling=0)
    assert np.abs(rows_of(formats.read_stack(path, 3)) - RGB.astype(int)).max() <= 5
    path = save(tmp_path / "a.png", rgba := np.dstack([RGB, GREY]))
    assert np.array_equal(rows_of(formats.read_stack(path, 4)), rgba)
    with pytest.raises(InputError, match="is in colour"):
        formats.read_volume(path)


def write_deep_colour(path):
    deep = SimpleITK.GetImageFromArray(RGB.astype(np.uint16) * 200, isVector=True)
    SimpleITK.WriteImage(deep, path)


def write_pages(path):
    save(path, GREY, save_all=True, append_images=[Image.fromarray(255 - GREY)])


def write_cut(path):
    path.write_bytes(save(path, RGB).read_bytes()[:-300])


def write_flipped_bit(path):
    content = bytearray(save(path, RGB, compress_level=0).read_bytes())
    content[-200] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.png", write_deep_colour, "16 bits"),
        ("a.tif", write_deep_colour, "16 bits"),
        ("a.ppm", lambda path: path.write_bytes(b"P6 1 1 65535\n" + bytes(6)), "16 bits"),
        ("a.tif", write_pages, "several pages"),
        ("a.gif", write_pages, "several pages"),
        *((f"a.{end}", write_cut, "cannot be read") for end in ("png", "jpg", "tif", "bmp", "ppm")),
        ("a.png", write_flipped_bit, "damaged"),
        ("a.png", lambda path: path.write_bytes(b""), "cannot be read"),
        ("a.png", lambda path: save(path, RGB, format="EPS"), "cannot be read as a grey or"),
        ("a.pgm", lambda path: path.write_bytes(b"P5 9000 9000 255\n"), "over the limit"),
        ("a.pgm", lambda path: path.write_bytes(b"P5 90000 9000 255\n"), "over the limit"),
        ("a.png", lambda path: None, "no such file"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(InputError, match=cause) as stop:
        formats.read_stack(tmp_path / name, 3)
    assert stop.value.source == tmp_path / name


@pytest.mark.parametrize(
    ("image", "mask", "orientation", "cause"),
    [
        (GREY, VESSELS.T, 6, None),
        (GREY, VESSELS, 6, "differs .* EXIF"),
        (GREY, VESSELS, 3, "may not line up"),
        (GREY[:, :48], VESSELS[:, :48], 8, "may not line up"),
        (GREY, VESSELS[1:], 1, r"\(56×47 pixels\) differs"),
    ],
)
def test_a_turned_image_needs_a_mask_that_shows_how_it_was_drawn(
    tmp_path, image, mask, orientation, cause
):
    paths = save(tmp_path / "m.png", mask), save(tmp_path / "a.jpg", image, **turned(orientation))
    pairs = [each for path in paths for each in (path, formats.read_grid(path))]
    if cause is None:
        return require_same_grid(*pairs)
    with pytest.raises(InputError, match=cause) as stop:
        require_same_grid(*pairs)
    assert "mm" not in stop.value.cause.replace(str(tmp_path), "").split()
    return None


@pytest.mark.parametrize("pixel_mm", [None, 0.004, 3])
def test_a_photograph_stays_one_as_nifti(tmp_path, pixel_mm, caplog):
    grid, path = photo_grid(2400, 3).with_pixel_mm(pixel_mm), tmp_path / "a.nii.gz"
    write_volume(path, Volume(np.ones(grid.shape, np.uint8), grid))
    read = formats.read_grid(path)
    assert (read.spacing_mm, str(read), caplog.text) == (grid.spacing_mm, "2400×3 pixels", "")
    assert np.array_equal(read.affine, grid.affine)
    require_same_grid(path, read, path, photo_grid(2400, 3))
    nib.save(nib.Nifti1Image(np.ones(grid.shape, np.uint8), np.eye(4)), path)
    with pytest.raises(InputError, match="mirrored"):
        require_same_grid(path, formats.read_grid(path), path, grid)


@pytest.mark.parametrize("writer", ["nibabel", "itk"])
def test_a_nifti_file_of_two_axes_is_one_slice(tmp_path, writer, caplog):
    path = tmp_path / "a.nii.gz"
    if writer == "itk":
        image = SimpleITK.GetImageFromArray(GREY)
        image.SetSpacing((0.005, 0.004))
        SimpleITK.WriteImage(image, path)
    else:
        nib.save(nib.Nifti1Image(GREY.T, np.diag([-0.005, -0.004, 999, 1])), path)
    volume = formats.read_volume(path)
    assert np.array_equal(volume.stored, GREY.T[..., None])
    assert volume.grid.spacing_mm[:2] == pytest.approx((0.005, 0.004))
    assert formats.read_occupied(path)[1].matches(volume.grid)
    assert not odd_voxel_size(volume.grid) + caplog.text


ONE_LABEL = {
    "labels.png": (VESSELS * np.uint8(3), {}),
    "white.png": (VESSELS, {}),
    "white16.png": (VESSELS * np.uint16(65535), {}),
    "white16.tif": (VESSELS * np.uint16(255), {}),
    "bit.png": (Image.fromarray(VESSELS), {}),
    "bit.tif": (Image.fromarray(VESSELS), {}),
    "white.gif": (VESSELS, {}),
    "rgb.bmp": (np.dstack([VESSELS] * 3), {}),
    "opaque.png": (np.dstack([VESSELS] * 3 + [VESSELS | True]), {}),
    "clear-around.png": (np.dstack([VESSELS] * 4), {}),
    "nearly-white.gif": (paletted(VESSELS, [4, 2, 4, 252, 254, 252, 0, 19, 0]), {}),
    "white-first.png": (paletted(~VESSELS, [255] * 3 + [0] * 3), {}),
    "fine.jpg": (VESSELS, {"quality": 98}),
}


@pytest.mark.parametrize("name", ONE_LABEL)
def test_masks_of_one_label_are_read_alike(tmp_path, name):
    pixels, options = ONE_LABEL[name]
    mask = read_photo_mask(save(tmp_path / name, pixels, **options), [3])
    assert np.array_equal(rows_of([mask]), 3 * VESSELS)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.png", TWO_LABELS),
        ("rgb.png", np.dstack([TWO_LABELS] * 3)),
        ("palette.png", paletted(TWO_LABELS, COLOURS)),
        ("renumbered.gif", TWO_LABELS // 2 * 2),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_masks_of_several_labels_keep_their_values(tmp_path, name, pixels):
    mask = read_photo_mask(save(tmp_path / name, pixels), [1, 2])
    assert np.array_equal(rows_of([mask]), np.atleast_3d(pixels)[..., 0])


def test_white_is_no_label_where_it_marks_what_nobody_annotated(tmp_path):
    mask = read_photo_mask(save(tmp_path / "a.png", VESSELS), [1], ignored=255)
    assert np.array_equal(rows_of([mask]), 255 * VESSELS)


SMOOTHED = Image.fromarray(VESSELS * np.uint8(255)).resize((90, 70), Image.Resampling.BILINEAR)
DOUBTFUL = {
    "smoothed.png": (SMOOTHED, [1], "shades"),
    "coarse.jpg": (VESSELS, [1], "JPEG"),
    "labels.jpg": (TWO_LABELS, [1, 2], "JPEG"),
    "of-ones.jpg": (VESSELS.astype(np.uint8), [1], "JPEG"),
    "red.png": (np.dstack([VESSELS, VESSELS & False, VESSELS & False]), [1], "in colour"),
    "bit.png": (Image.fromarray(VESSELS), [1, 2], "black and white"),
    "in-alpha.png": (np.dstack([VESSELS & False, VESSELS]), [1], "transparency"),
    "white-in-alpha.png": (np.dstack([VESSELS | True, VESSELS]), [1], "transparency"),
    "black-last.png": (paletted(2 - TWO_LABELS, COLOURS[8::-1]), [1, 2], "sorted"),
    "renumbered.gif": (paletted(TWO_LABELS // 2 * 2, COLOURS), [1, 2], "sorted"),
    "shortened.png": (paletted(VESSELS, COLOURS[:6]), [1, 2], "shortened"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_mask_whose_labels_are_in_doubt_is_refused(tmp_path, name):
    pixels, labels, cause = DOUBTFUL[name]
    with pytest.raises(InputError, match=cause):
        read_photo_mask(save(tmp_path / name, pixels), labels)


def test_a_mask_that_declares_0_white_is_refused(tmp_path):
    path = save(tmp_path / "a.tif", Image.fromarray(VESSELS), tiffinfo={262: 0})
    with pytest.raises(InputError, match="0 is white"):
        read_photo_mask(path, [1])


def test_pillow_is_imported_only_for_a_picture():
    program = "import sys, segrely.prep.intake.cohort; sys.exit('PIL' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
