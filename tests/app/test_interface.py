"""The public functions and commands take all that `interface.json` records as promised."""

import json
from pathlib import Path

import numpy as np
import pytest

from segrely.core.task.brats import BRATS
from segrely.metrics.scores.qu_brats import qu_brats
from segrely.metrics.scores.segmentation import scores_for_tables
from tests.app import interface

RECORDED = json.loads(Path(__file__).with_name("interface.json").read_text())
POSITIONAL = "POSITIONAL_OR_KEYWORD"


@pytest.fixture(scope="module")
def today():
    return interface.describe()


def test_no_public_name_is_gone(today):
    assert set(RECORDED["names"]) <= set(today["names"])


@pytest.mark.parametrize("name", RECORDED["functions"])
def test_a_function_takes_what_it_took(today, name):
    before, now = RECORDED["functions"][name], today["functions"][name]
    assert [each for each in before if each not in now] == []
    assert [each for each in now if each["required"] and each not in before] == []
    in_order = [each for each in before if each["kind"] == POSITIONAL]
    assert now[: len(in_order)] == in_order


@pytest.mark.parametrize("name", RECORDED["commands"])
def test_a_command_takes_what_it_took(today, name):
    before, now = RECORDED["commands"][name], today["commands"][name]
    count = len(before["arguments"])
    assert now["arguments"][:count] == before["arguments"]
    assert not any(each["required"] for each in now["arguments"][count:])
    old, new = _by_spelling(before), _by_spelling(now)
    assert {spelling: new.get(spelling) for spelling in old} == old
    for option in (each for each in now["options"] if each["required"]):
        assert old.keys() & set(option["spellings"]), f"{option} is new, and required"


def _by_spelling(command):
    """An option may gain spellings."""
    facts = ("required", "multiple", "default", "is_flag")
    return {
        spelling: {"among": among} | {fact: option[fact] for fact in facts}
        for option in command["options"]
        for among in ("spellings", "negations")
        for spelling in option[among]
    }


def test_functions_on_arrays_refuse_other_shapes():
    random = np.random.RandomState(0)
    true, predicted, foreground = random.uniform(size=(3, 4, 5, 6)) < 0.5
    arrays = true, predicted, random.uniform(0, 100, true.shape), foreground
    for shape in ((120,), (2, 2, 5, 6)):
        with pytest.raises(ValueError, match="neither 2-D nor 3-D"):
            qu_brats(*(each.reshape(shape) for each in arrays))
    settings = {"spacing_mm": (1, 1, 1), "convention": "brats2023", "population": "gli"}
    with pytest.raises(ValueError, match="not one 3-D shape"):
        scores_for_tables(true, predicted[1:], **settings, task=BRATS)
