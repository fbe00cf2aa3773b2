"""A model that is no nnU-Net: each voxel gets the tissue whose brightness is nearest to its own.

Its members differ in how much they smooth the scans. It shows a Python model, and is of no use on
real scans.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, special

from segrely.app import adapter

# The order of a softmax's classes, which are the labels 0 to 3.
CLASSES = ("healthy", "core", "oedema", "enhancing")


def classify(
    scans: np.ndarray,
    spacing_mm: tuple[float, ...],
    *,
    tissues: dict[str, Any],
    smoothing_mm: float,
) -> np.ndarray:
    foreground = scans.any(axis=0)
    smooth = ndimage.gaussian_filter(scans, [0, *(smoothing_mm / step for step in spacing_mm)])
    voxels = smooth[:, foreground] / np.median(scans[:, foreground], axis=1, keepdims=True)
    distances = [
        np.min([((voxels.T - typical) ** 2).sum(axis=1) for typical in tissues[name]], axis=0)
        for name in CLASSES
    ]
    probabilities = np.zeros((len(CLASSES), *foreground.shape), np.float32)
    probabilities[0] = 1
    probabilities[:, foreground] = special.softmax(-20 * np.array(distances), axis=0)
    return probabilities


def load_members(weights: Path, parameters: dict[str, Any]) -> list[adapter.MemberFunction]:
    tissues = json.loads((weights / "tissues.json").read_text())
    return [
        partial(classify, tissues=tissues, smoothing_mm=mm) for mm in parameters["smoothing_mm"]
    ]


if __name__ == "__main__":
    adapter.main(load_members)
