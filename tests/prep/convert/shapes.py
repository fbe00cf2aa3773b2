"""Solids of known volume, cut into contours as a planning system would cut them."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from segrely.core.image.volume import Grid


def turn(*degrees):
    return Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()


def grid_of(spacing_mm=(0.98, 0.98, 2.5), degrees=(0, 0, 0), size_mm=90, shear=0.0):
    """Around the origin, where it has a voxel."""
    steps = turn(*degrees) @ np.array([[1, 0, 0], [0, 1, shear], [0, 0, 1]]) * spacing_mm
    shape = np.ceil(np.divide(size_mm, spacing_mm)).astype(int)
    return Grid(tuple(shape.tolist()), from_matvec(steps, -steps @ (shape // 2)), spacing_mm)


def circle(radius, height=0.0, centre=(0, 0), points=120):
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]) * radius + [
        *centre,
        height,
    ]


def sphere(radius, heights):
    """Gives the contours, the volume, and a test of points."""
    contours = [circle(np.sqrt(radius**2 - z**2), z) for z in heights if abs(z) < radius]
    return contours, 4 / 3 * np.pi * radius**3, lambda at: np.linalg.norm(at, axis=-1) < radius


def ring(major, minor, heights):
    """A torus, with a hole in every plane."""
    cuts = [(np.sqrt(minor**2 - z**2), z) for z in heights if abs(z) < minor]
    contours = [circle(major + side * half, z) for half, z in cuts for side in (-1, 1)]

    def holds(at):
        return np.hypot(np.hypot(at[..., 0], at[..., 1]) - major, at[..., 2]) < minor

    return contours, 2 * np.pi**2 * major * minor**2, holds


def centres(grid):
    return apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


def volume_of(mask, grid):
    return np.count_nonzero(mask) * abs(np.linalg.det(grid.affine))


# The scan's grid, and the contours' tilt in degrees, spacing in mm and offset in spacings.
OBLIQUE = (25, -35, 10)
SETTINGS = {
    "on the slices": (grid_of(), (0, 0, 0), 2.5, 0),
    "oblique series": (grid_of(degrees=OBLIQUE), OBLIQUE, 2.5, 0),
    "tilted gantry": (grid_of(degrees=(15, 0, 0), shear=0.27), (15, 0, 0), 2.5, 0),
    "halfway between slices": (grid_of(), (0, 0, 0), 2.5, 0.5),
    "finer planes": (grid_of(), (0, 0, 0), 1.0, 0.3),
    "coarser planes": (grid_of((0.98, 0.98, 1.25)), (0, 0, 0), 3.0, 0.3),
    "tilted planes": (grid_of(), OBLIQUE, 2.0, 0.3),
    "sagittal planes": (grid_of(), (0, 90, 0), 1.5, 0.3),
}
SOLIDS = {
    "sphere": lambda heights: sphere(25, heights),
    "ring": lambda heights: ring(26, 14, heights),
}


def phantom(solid, setting, centre=(0.37, -0.21, 0.83)):
    """The grid, the contours to 0.01 mm, the true volume and the true mask."""
    grid, degrees, step_mm, offset = SETTINGS[setting]
    contours, volume, holds = SOLIDS[solid]((np.arange(-50, 50) + offset) * step_mm - centre[2])
    placed = [((each + centre) @ turn(*degrees).T).round(2) for each in contours]
    return grid, placed, volume, holds(centres(grid) @ turn(*degrees) - centre)
