"""Made-up scores with further columns of `cohort.csv`."""

import numpy as np

from segrely.metrics.summaries.factors import FURTHER
from tests.helpers import score_rows

FACTORS = {"age": (40, 65), "scanner": ("a", "b"), "sex": ("f", "m")}


def ordinary_columns(cases, seed=0):
    random = np.random.RandomState(seed)
    return {
        "sex": random.choice(["F", "M"], cases),
        "age": np.array([f"{age:03d}Y" for age in random.randint(20, 90, cases)]),
        "scanner": random.choice(["a", "b"], cases).astype(object),
    }


def rows_with(columns, change=None, seed=0, conditions=("clean",), predictors=("single",)):
    """`score_rows`, with each case's cell of each column."""

    def plant(row, number):
        row |= {FURTHER + name: str(own[number]) for name, own in columns.items()}
        if change:
            change(row, number)

    return score_rows(len(next(iter(columns.values()))), conditions, plant, seed, predictors)
