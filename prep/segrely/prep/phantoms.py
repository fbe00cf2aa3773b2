"""Synthetic cases: brains with nested tumours, or blobs for any task. No patient data goes in."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage, special

from segrely.core.cases.case_files import REFERENCE
from segrely.core.image.nifti import write_volume
from segrely.core.image.volume import Array, Grid, Mask, Volume
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.seeds import random_stream
from segrely.core.runtime.workers import map_cases
from segrely.core.task.brats import CHANNELS, CORE, ENHANCING, OEDEMA
from segrely.core.task.task import CT, LARGEST_LABEL, Task
from segrely.schemas.cohort.site_files import SITE_FILE
from segrely.schemas.tasks import TASK_FILE, task_text

_FIELD_OF_VIEW_MM = (160.0, 192.0, 152.0)
BRATS_SHAPE = (240, 240, 155)

# Typical brightness in t1n, t1c, t2w and t2f, with white matter near 1.
_CONTRASTS = {
    "white": (1.00, 1.00, 0.80, 0.85),
    "grey": (0.76, 0.82, 1.10, 1.08),
    "fluid": (0.32, 0.36, 2.10, 0.35),
    "vessel": (0.70, 1.60, 0.75, 0.80),
    "oedema": (0.80, 0.84, 1.48, 1.50),
    "core": (0.58, 0.60, 1.85, 1.25),
    "enhancing": (0.76, 1.50, 1.35, 1.42),
}

# Of the phantoms of other tasks, in which each label has a cell.
_CELL_VOXELS, _LEAST_CELL_VOXELS, _LEAST_CELLS = 10, 4, 3
_PHOTO_SHAPE, _LEAST_PIXELS = (64, 48), 16


@dataclass(frozen=True)
class PhantomSize:
    """The grid of a task's phantoms. It grows where their labels would lack room."""

    shape: tuple[int, ...] | None = None
    spacing_mm: tuple[float, ...] = (2.0, 2.0, 2.0)


_SMALL = PhantomSize()


@dataclass(frozen=True)
class Phantom:
    """One synthetic case.

    Attributes
    ----------
    scans : tuple of Volume
        T1, contrast T1, T2 and FLAIR. A volume's voxels are its `stored` array.
    reference : Volume
        The labels: 1 for the core, 2 for oedema and 3 for enhancing tumour.
    """

    scans: tuple[Volume, ...]
    reference: Volume


def make_phantom(seed: int, index: int, *, spacing_mm: float = 2.0) -> Phantom:
    """Make one synthetic brain with a tumour.

    Parameters
    ----------
    seed : int
        Which cohort. The bundled ensemble was trained on that of the seed 1.
    index : int
        Which case of it. A third of the cases are multifocal, and a fifth do not enhance.
    spacing_mm : float
        The size of a voxel.

    Returns
    -------
    phantom : Phantom
        Its four scans and its reference.

    Examples
    --------
    >>> from segrely.prep.phantoms import make_phantom
    >>> phantom = make_phantom(0, 0, spacing_mm=4.0)
    >>> len(phantom.scans), phantom.reference.stored.shape
    (4, (40, 48, 38))
    """
    space = _Space(random_stream(seed, f"phantom {index}"), spacing_mm)
    depth_mm, image = _healthy_brain(space)
    brain = depth_mm > 0
    labels = np.zeros(space.shape, np.uint8)
    radii_mm = [space.random.uniform(19, 33)]
    if index % 3 == 1:
        radii_mm += list(space.random.uniform(8, 14, space.random.randint(1, 3)))
    for radius_mm in radii_mm:
        _add_tumour(space, image, labels, depth_mm, radius_mm, enhances=index % 5 != 3)
    affine = np.diag([-spacing_mm, -spacing_mm, spacing_mm, 1.0])
    grid = Grid(space.shape, affine, (spacing_mm,) * 3)
    scans = tuple(Volume(_scan(space, channel, brain), grid) for channel in image)
    return Phantom(scans, Volume(labels * brain, grid))


def write_phantoms(
    folder: Path,
    count: int,
    *,
    seed: int,
    spacing_mm: float = 2.0,
    brats_grid: bool = False,
    workers: int | None = None,
) -> None:
    """Write a raw cohort of phantoms in the BraTS 2023 layout, declared as synthetic.

    Parameters
    ----------
    folder : Path
        It gets a folder for each case, and a `site.yaml`.
    count : int
        How many cases.
    seed : int
        Which cohort. The same seed gives the same cases.
    spacing_mm : float
        The size of a voxel.
    brats_grid : bool
        Enlarge and pad the volumes to BraTS's 240×240×155 voxels of 1 mm.
    workers : int, optional
        How many cases are made at once.

    Examples
    --------
    >>> from pathlib import Path
    >>> from segrely.prep.phantoms import write_phantoms
    >>> write_phantoms(Path("phantoms"), 2, seed=0, spacing_mm=4.0)
    >>> sorted(path.name for path in Path("phantoms").iterdir())
    ['Phantom-00000', 'Phantom-00001', 'site.yaml']
    """

    def write(index: int) -> None:
        name = f"Phantom-{index:05d}"
        phantom = make_phantom(seed, index, spacing_mm=spacing_mm)
        volumes = (*phantom.scans, phantom.reference)
        for ending, volume in zip((*CHANNELS, REFERENCE), volumes, strict=True):
            path = folder / name / f"{name}-{ending}.nii.gz"
            write_volume(path, _on_brats_grid(volume) if brats_grid else volume)

    write_atomically(folder / SITE_FILE, "synthetic: true\n")
    map_cases("Making phantoms", write, range(count), workers)


def make_task_phantom(task: Task, seed: int, index: int, size: PhantomSize = _SMALL) -> Phantom:
    """Make a body with a blob for each label, of much the same place and brightness in all."""
    random = random_stream(seed, f"task phantom {index}")
    cells = max(math.ceil(len(task.labels) ** (1 / 3)), _LEAST_CELLS)
    wanted = size.shape or (_CELL_VOXELS * (cells + 1),) * 3
    shape = tuple(max(length, _LEAST_CELL_VOXELS * (cells + 1)) for length in wanted)
    stretch = np.divide(shape, _CELL_VOXELS * (cells + 1))
    axes, labels = np.ix_(*map(np.arange, shape)), np.zeros(shape, np.uint8, order="F")
    for number, value in enumerate(task.labels):
        cell = np.array(np.unravel_index(number, (cells,) * 3))
        centre = (cell + 1) * _CELL_VOXELS + random.uniform(-0.7, 0.7, 3)
        spans = zip(axes, centre * stretch, random.uniform(3, 4.3, 3) * stretch, strict=True)
        labels[sum(((axis - at) / radius) ** 2 for axis, at, radius in spans) <= 1] = value
    body = np.pad(np.ones(np.subtract(shape, 4), bool), 2)
    grid = Grid(shape, np.diag([*np.multiply(size.spacing_mm, (-1, -1, 1)), 1]), size.spacing_mm)
    scans = []
    for number, channel in enumerate(task.channels):
        levels = np.zeros(LARGEST_LABEL + 1)
        ranks = random_stream(0, f"contrast {number}").permutation(len(task.labels))
        levels[list(task.labels)] = 100 + 900 * (ranks + 0.5) / len(ranks)
        tissue = levels[labels] + random.normal(0, 3, shape)
        values = np.where(body, tissue, -1000) if channel.kind == CT else body * (tissue + 200)
        scans.append(Volume(np.asfortranarray(values.round(), np.int16), grid))
    return Phantom(tuple(scans), Volume(labels, grid))


def make_photo_phantom(task: Task, seed: int, index: int, size: PhantomSize) -> tuple[Array, Array]:
    """Draw 8-bit pixels by (row, column, channel), and their labels: a wavy band for each."""
    random, count = random_stream(seed, f"photo phantom {index}"), len(task.labels)
    width, height = (size.shape or _PHOTO_SHAPE)[:2]
    width, height = max(width, _LEAST_PIXELS), max(height, _LEAST_PIXELS, 3 * (count + 1))
    y, x = np.ogrid[:height, :width]
    wave = 0.2 * np.sin(x / width * random.uniform(6, 12) + random.uniform(0, 2 * math.pi))
    place = y / height * (count + 1) + wave
    band = np.where(abs(place - place.round()) < 0.2, place.round(), 0).astype(int) % (count + 1)
    ranks = (random_stream(0, f"contrast {n}").permutation(count) for n in range(len(task.roles)))
    colours = np.transpose([[180, *(30 + 100 * (own + 0.5) / count)] for own in ranks])
    pixels = colours[band] + random.normal(0, 3, (height, width, len(task.roles)))
    return pixels.round().astype(np.uint8), np.array([0, *task.labels], np.uint8)[band]


def _write_photo_phantom(folder: Path, name: str, pixels: Array, labels: Array) -> None:
    from PIL import Image

    files = {f"images/{name}_{n:04d}.png": pixels[..., n] for n in range(pixels.shape[-1])}
    if len(files) in (1, 3):
        files = {f"images/{name}.png": pixels.squeeze()}
    for file, values in (files | {f"labels/{name}.png": labels}).items():
        Image.fromarray(np.ascontiguousarray(values)).save(content := io.BytesIO(), "PNG")
        write_atomically(folder / file, content.getvalue())


def write_task_phantoms(
    folder: Path, task: Task, count: int, *, seed: int, size: PhantomSize = _SMALL
) -> None:
    """Write a raw cohort with its task, declared as synthetic."""
    write_atomically(folder / SITE_FILE, "synthetic: true\n")
    write_atomically(folder / TASK_FILE, task_text(task))
    for index in range(count):
        name = f"Phantom-{index:05d}"
        if task.is_of_photos:
            _write_photo_phantom(folder, name, *make_photo_phantom(task, seed, index, size))
            continue
        phantom = make_task_phantom(task, seed, index, size)
        volumes = (*phantom.scans, phantom.reference)
        for role, volume in zip((*task.roles, REFERENCE), volumes, strict=True):
            write_volume(folder / name / f"{name}_{role}.nii.gz", volume)


def _on_brats_grid(volume: Volume) -> Volume:
    """Enlarge and pad to 240×240×155 voxels of 1 mm, which BraTS containers take for granted."""
    factors = volume.grid.spacing_mm
    fine = ndimage.zoom(volume.stored, factors, order=0, grid_mode=True, mode="nearest")
    margins = np.subtract(BRATS_SHAPE, fine.shape)
    padded = np.pad(fine, [(margin // 2, margin - margin // 2) for margin in margins])
    affine = np.diag([-1.0, -1.0, 1.0, 1.0])
    affine[1, 3] = BRATS_SHAPE[1] - 1
    return Volume(np.asfortranarray(padded), Grid(BRATS_SHAPE, affine, (1.0,) * 3))


class _Space:
    """The grid in millimetres from its centre, with a source of randomness."""

    def __init__(self, random: np.random.RandomState, spacing_mm: float) -> None:
        self.random, self.spacing_mm = random, spacing_mm
        self.shape = tuple(round(extent / spacing_mm) for extent in _FIELD_OF_VIEW_MM)
        self.axes = np.ix_(*((np.arange(n) - (n - 1) / 2) * spacing_mm for n in self.shape))

    def texture(self, scale_mm: float) -> Array:
        """Draw smooth noise of unit variance."""
        noise = self.random.standard_normal(self.shape).astype(np.float32)
        smooth: Array = ndimage.gaussian_filter(noise, scale_mm / self.spacing_mm, mode="wrap")
        smooth -= smooth.mean()
        smooth /= smooth.std()
        return smooth

    def radius(self, centre_mm: Array, half_axes_mm: Array) -> Array:
        """Give each voxel 1 on the surface of an ellipsoid, and 0 at its centre."""
        offsets = zip(self.axes, centre_mm, half_axes_mm, strict=True)
        return np.asarray(np.sqrt(sum(((axis - at) / half) ** 2 for axis, at, half in offsets)))

    def blend(self, image: Array, tissue: str, inside_mm: Array, *, edge_mm: float) -> None:
        """Paint a tissue where `inside_mm` is positive, fading over about `edge_mm`."""
        brightness = np.array(_CONTRASTS[tissue]) * self.random.normal(1, 0.07, len(CHANNELS))
        share = special.expit(inside_mm / edge_mm)
        image += share * (brightness.reshape(-1, 1, 1, 1) - image)


def _healthy_brain(space: _Space) -> tuple[Array, Array]:
    """Depth below the brain's surface in mm, and the four noiseless channels."""
    x, y, z = space.axes
    half_axes = np.array([63.0, 80.0, 60.0]) * space.random.uniform(0.93, 1.03, 3)
    narrowing = 1 - 0.08 * y / half_axes[1]  # The forehead is narrower than the back of the head.
    radius = np.sqrt(
        (x * narrowing / half_axes[0]) ** 2 + (y / half_axes[1]) ** 2 + (z / half_axes[2]) ** 2
    )
    depth = (1 - radius) * half_axes.mean() + 0.8 * space.texture(9)
    folds = np.abs(space.texture(4.5)) * 6
    to_sulcus = np.minimum(folds + np.maximum(depth - 12, 0) * 0.6, depth)
    to_fissure = np.abs(x) + np.maximum(depth - 30, 0)
    to_fluid = np.minimum(to_sulcus, to_fissure)

    image = np.ones((len(CHANNELS), *space.shape)) * np.reshape(_CONTRASTS["white"], (-1, 1, 1, 1))
    space.blend(image, "grey", 4.2 - to_fluid, edge_mm=0.7)
    space.blend(image, "fluid", 0.7 - to_fluid, edge_mm=0.5)
    ventricle_size = space.random.uniform(0.8, 1.3)
    for side in (-1, 1):
        nucleus = space.radius(np.array([side * 22, -2, -4]), np.array([9, 17, 10]))
        space.blend(image, "grey", (1 - nucleus) * 9, edge_mm=1.5)
        arch = np.hypot((x - side * (7 + y**2 / 110)) / 4.5, (z - 10 + y**2 / 90) / 8)
        ventricle = np.hypot(arch / ventricle_size, (y / 32) ** 2)
        space.blend(image, "fluid", (1 - ventricle) * 5, edge_mm=0.5)
    to_vessel = np.hypot(space.texture(8), space.texture(8)) * 11 + np.maximum(depth - 14, 0)
    space.blend(image, "vessel", 1.1 - to_vessel, edge_mm=0.4)
    return depth, image


def _add_tumour(
    space: _Space, image: Array, labels: Array, depth_mm: Array, radius_mm: float, *, enhances: bool
) -> None:
    sites = (depth_mm > 0.6 * radius_mm + 4) & (np.abs(space.axes[0]) > 12)
    if labels.any():
        clearance_mm = ndimage.distance_transform_edt(labels == 0) * space.spacing_mm
        sites &= clearance_mm > radius_mm + 16
    if not sites.any():
        return
    site = np.argwhere(sites)[space.random.randint(np.count_nonzero(sites))]
    centre = (site - (np.array(space.shape) - 1) / 2) * space.spacing_mm

    def inside_mm(size_mm: float, roughness: float) -> Array:
        """Depth inside a lumpy ellipsoid near the centre."""
        shifted = centre + space.random.normal(0, 0.08 * radius_mm, 3)
        radius = space.radius(shifted, size_mm * space.random.uniform(0.8, 1.2, 3))
        lumps = roughness * (space.texture(7) + 0.4 * space.texture(3))
        return np.asarray((1 - radius + lumps) * size_mm)

    whole = inside_mm(radius_mm, 0.13)
    core = np.minimum(inside_mm(radius_mm * space.random.uniform(0.5, 0.72), 0.11), whole - 1)
    space.blend(image, "oedema", whole, edge_mm=space.random.uniform(0.8, 2.2))
    labels[whole > 0] = OEDEMA
    if enhances:
        space.blend(image, "enhancing", core, edge_mm=0.7)
        labels[core > 0] = ENHANCING
        core = core - np.maximum(space.random.uniform(3, 6) + 1.3 * space.texture(4), 1)
    space.blend(image, "core", core, edge_mm=0.8 if enhances else 1.6)
    labels[core > 0] = CORE


def _scan(space: _Space, channel: Array, brain: Mask) -> Array:
    """Add tissue texture, a scanner's own scale and its noise, and strip the skull."""
    textured = channel * (1 + 0.04 * space.texture(4))
    noisy = textured + space.random.normal(0, space.random.uniform(0.03, 0.06), space.shape)
    counts = np.maximum(noisy * space.random.uniform(300, 900), 1)
    return np.asfortranarray(np.where(brain, counts, 0).astype(np.int16))
