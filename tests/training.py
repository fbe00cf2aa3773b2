"""A training of a few steps, which the tests of `train` and of the cluster share."""

import shutil
from functools import cache

from segrely import app

OPTIONS = {
    "recipe": "tiny",
    "folds": 2,
    "seeds": 2,
    "dropout": 0.1,
    "epochs": 2,
    "steps_per_epoch": 1,
    "device": "cpu",
}


@cache
def trained_once(cohort):
    """Do not change it."""
    return app.train(cohort, out=cohort.with_name(f"{cohort.name}-trained"), **OPTIONS)


def unfinished_copy(trained, out, *undone):
    """As a command leaves it that was stopped before it began the entries named `undone`."""
    shutil.copytree(trained / "local", out / "local", ignore=shutil.ignore_patterns(*undone))
    return out


def weights_in(out):
    paths = out.glob("[fs]*/**/checkpoint_final.pth")
    return {str(path.relative_to(out)): path.read_bytes() for path in paths}
