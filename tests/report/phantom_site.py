"""A site of phantoms whose predictions a test can work out, for the browser's tests."""

import numpy as np
from scipy import ndimage

from segrely import app
from segrely.app import adapter
from segrely.prep.phantoms import write_phantoms
from tests.helpers import drawing_figures


def probabilities(scans):
    flair = scans[3] / np.median(scans[3][scans[3] > 0])
    smooth = ndimage.gaussian_filter(flair, 0.7)
    return np.stack([np.clip(smooth - limit, 0, 1) for limit in (0.9, 1.2, 1.3)])


def member(lean):
    """Members must differ. The mean of two that lean opposite ways is `probabilities`."""
    return lambda scans, _: (likely := probabilities(scans)) + lean * likely * (1 - likely)


def write_site(folder):
    write_phantoms(folder / "raw", 10, seed=3, spacing_mm=4.0)
    app.prepare(folder / "raw", out=folder / "site", study="quick")
    members = [member(-0.1), member(0.1)]
    adapter.predict(folder / "site/data", members=members, out=folder / "pred")
    with drawing_figures():
        app.evaluate(folder / "pred", labels=folder / "site/labels", out=folder / "res")
    return folder
