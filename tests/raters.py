"""Made-up rows with raters, and cohorts of photographs that several raters have drawn on."""

import itertools

import numpy as np
from scipy import ndimage

from segrely.schemas.results import raters as names
from tests.helpers import score_rows
from tests.photos import GREY_TASK, draw_photo, save


def rated_rows(cases=12, rated=None, *, gap=-0.03, between=0.7, change=None, seed=0, **options):
    """Rows of `score_rows`. `rated` has the number of raters by case, and else each has two."""
    random = np.random.RandomState(seed)

    def plant(row, number):
        count = 2 if rated is None else rated.get(number, 1)
        agreement = between + (1 - between) * random.uniform(-0.3, 0.3)
        row["dice"] = min(agreement - gap + random.normal(0, 0.03), 0.999)
        others = [min(agreement - gap + random.normal(0, 0.03), 0.999) for _ in range(count - 1)]
        row |= {names.COUNT: count, names.COPIES: 0}
        if count > 1:
            set_raters(row, agreement, [row["dice"], *others])
        if change:
            change(row, number)

    options = {"conditions": ["clean"], "predictors": ["single"], **options}
    return score_rows(cases, change=plant, seed=seed, **options)


def set_raters(row, between, with_each):
    row |= {names.WITH_RATER[n]: dice for n, dice in enumerate(with_each, start=1)}
    row |= {names.BETWEEN: between, names.WITH_ALL: np.mean(with_each)}
    row |= {names.WITH_FURTHER: np.mean(with_each[1:]), names.DELTA: between - np.mean(with_each)}


def redrawn(mask, seed, doubt=0.5):
    """Another opinion on a mask, which differs along its outline."""
    noise = np.random.RandomState(seed).standard_normal(mask.shape)
    return ndimage.gaussian_filter(mask + doubt * noise, 0.8) > 0.5


def write_rated_photos(root, raters, seed=0):
    """Write raw/ and pred/, with `raters` for each case. Gives the model's masks and theirs."""
    masks = {}
    for number, count in enumerate(raters):
        pixels, vessels, view = draw_photo(seed + number)
        name, draws = f"eye{number:02d}", 100 * (seed + number)
        own = [redrawn(vessels, draws + n, 0.6 if n else 0.3) for n in range(count + 1)]
        folders = ["pred", "raw/labels", *(f"raw/labels{n}" for n in range(2, count + 1))]
        for folder, values in (*zip(folders, own, strict=True), ("raw/fov", view)):
            save(root / folder / f"{name}.png", values)
        save(root / f"raw/images/{name}.png", pixels[..., 1])
        masks[name] = [each & view for each in own]
    (root / "raw/task.yaml").write_text(GREY_TASK)
    return masks


def dice(first, second):
    total = first.sum() + second.sum()
    return 2 * (first & second).sum() / total if total else 1.0


def delta(model, *raters):
    """The model's mean disagreement with the raters, less theirs with each other."""
    pairs = itertools.combinations(raters, 2)
    return np.mean([1 - dice(model, r) for r in raters]) - np.mean([1 - dice(*p) for p in pairs])
