import math

import pytest

from segrely.report.common.guarantees import weaknesses


@pytest.mark.parametrize(
    ("bound", "usable", "weak", "said"),
    [
        ("outer", 3, 20.1, "outer mask is of little use for b (20.1 times the prediction)."),
        ("inner", 0.34, 0.0197, "inner mask is of little use for b (2% of the prediction)."),
        ("volume", 2.9, math.e**2, "volume is of little use for b (a factor of 7.39 either way)."),
        ("dice", 0.34, 0, "Dice floor is of little use for b (0.00)."),
    ],
)
def test_only_a_bound_that_is_off_threefold_is_named(bound, usable, weak, said):
    (sentence,) = weaknesses({"a": {bound: usable}, "b": {bound: weak}, "c": {}})
    assert sentence.endswith(said)


def test_of_many_regions_the_worst_are_named_and_the_rest_counted():
    (sentence,) = weaknesses({f"r{n}": {"inner": (99 - n) / 100} for n in range(100)})
    assert "for r99 (0% of the prediction), r98 (1%" in sentence
    assert sentence.endswith("and 30 more.")
