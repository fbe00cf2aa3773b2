"""Finding the brain in a T1 scan, with deepbet's networks."""

import threading
import warnings

import nibabel as nib
import numpy as np

from segrely.core.image.volume import Mask, Volume

# A run takes over 1 GB, and all cores.
_one_at_a_time = threading.Lock()


def find_brain(scan: Volume) -> Mask | None:
    """The brain's mask on the scan's grid. None if nothing in it looks like a brain."""
    from deepbet.bet import BrainExtraction

    image = nib.Nifti1Image(scan.values(), scan.grid.affine)
    # torch deprecates the form in which the weights are stored.
    with _one_at_a_time, warnings.catch_warnings(action="ignore"):
        extraction = BrainExtraction(no_gpu=True)
        try:
            _, mask, _ = extraction.run(image)
        except (AssertionError, ValueError):  # deepbet's words for an empty mask.
            return None
    return np.asfortranarray(mask.dataobj, bool)
