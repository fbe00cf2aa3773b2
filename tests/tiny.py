"""Cases of 20×24×19 voxels and a model for them, for tests that need many runs."""

from contextlib import contextmanager
from functools import cache

import numpy as np
from scipy import special

from segrely.core.task.brats import BRATS
from segrely.model.opening import open_engine
from segrely.prep.phantoms import make_phantom
from tests.helpers import save

ROLES = ("t1n", "t1c", "t2w", "t2f", "seg")
AFFINE = np.diag([-8.0, -8.0, 8.0, 1.0])


@cache
def _arrays(number):
    phantom = make_phantom(7, number, spacing_mm=8.0)
    return [volume.stored for volume in (*phantom.scans, phantom.reference)]


def arrays(number=0):
    return {role: array.copy() for role, array in zip(ROLES, _arrays(number), strict=True)}


def write_case(root, template, number=0, endings=ROLES, **changed):
    """`template` is a path with `{}` for the ending. A role that is None is left out."""
    volumes = arrays(number) | changed
    return {
        role: save(root / template.replace("{}", ending), volumes[role], AFFINE)
        for role, ending in zip(volumes, endings, strict=False)
        if ending is not None and volumes[role] is not None
    }


def write_cohort(root, count=3):
    for number in range(count):
        write_case(root, f"P{number}/P{number}-{{}}.nii.gz", number)
    return root


class CountingModel:
    """An opener of a two-member model that notes the samples it is asked for."""

    def __init__(self, level=0.7):
        self.level, self.asked = level, []

    @contextmanager
    def __call__(self, times, first):
        members = [self._member(self.level), self._member(self.level + 0.05)]
        with open_engine(members, task=BRATS, times=times, first=first) as model:
            model.fingerprint = model.trial = str(self.level)
            predict = model.predict
            model.predict = lambda scans, name: self.asked.append(name) or predict(scans, name)
            yield model

    @staticmethod
    def _member(level):
        return lambda scans, _: special.expit(20 * (scans[[3, 3, 3]] / scans[3].max() - level))
