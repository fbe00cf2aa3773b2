"""A small cohort of photographs with thin lines, and a model that finds them."""

import numpy as np
import yaml
from scipy import ndimage, special

from segrely import app
from segrely.app import adapter
from tests.photos import save

WIDTH, HEIGHT = 72, 56
TISSUE, LINE, CORNER = (200, 120, 40), (150, 50, 30), (30, 200, 250)


def write_cohort(raw, count, seed, **task):
    """Each has dark lines on orange, and a blue patch at its top left."""
    random = np.random.default_rng(seed)
    for number in range(count):
        mask = np.zeros((HEIGHT, WIDTH), bool)
        for _ in range(3):
            row, column = random.integers(14, HEIGHT - 6), random.integers(14, WIDTH - 6)
            mask[row : row + random.integers(2, 5), 14 : random.integers(40, WIDTH)] = True
            mask[14 : random.integers(30, HEIGHT), column] = True
        pixels = np.where(mask[..., None], LINE, TISSUE).astype(float)
        pixels = ndimage.gaussian_filter(pixels, (0.6, 0.6, 0)) + random.normal(0, 9, pixels.shape)
        pixels[:10, :10] = CORNER
        name = f"eye{seed}{number:02}"
        save(raw / f"images/{name}.png", pixels.clip(1, 255).astype(np.uint8))
        save(raw / f"labels/{name}.png", mask)
    described = {"channels": ["R=photo", "G=photo", "B=photo"], "labels": {"vessel": 1}, **task}
    (raw / "task.yaml").write_text(yaml.safe_dump(described))
    return raw


def members(darker_than=(92, 98)):
    def member(limit):
        return lambda scans, _: special.expit((limit - scans[1:2]) / 6)

    return list(map(member, darker_than))


def write_results(raw, out, study, *, masks_only=False, model=None):
    """Prepare, predict and evaluate into `out`."""
    app.prepare(raw, out=out / "site", study=study, workers=1)
    adapter.predict(
        out / "site/data",
        members=model or members(),
        out=out / "pred",
        masks_only=masks_only,
        workers=1,
    )
    app.evaluate(out / "pred", labels=out / "site/labels", out=out / "res", workers=1)
    return out / "res"
