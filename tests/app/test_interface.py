"""Today's interface includes that of release 1, and the client uses all of it."""

import ast
import json
import shlex
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from segrely.core.task.brats import BRATS
from segrely.metrics.scores.qu_brats import qu_brats
from segrely.metrics.scores.segmentation import scores_for_tables
from tests.release1 import client, interface

RECORDED = json.loads(Path(__file__).with_name("interface.json").read_text())
CALLS = [
    node
    for node in ast.walk(ast.parse(Path(client.__file__).read_text()))
    if type(node) is ast.Call
]
POSITIONAL = "POSITIONAL_OR_KEYWORD"
# CHANGELOG.md gives the upgrade step for each.
NEW_DEFAULTS = {
    ("score", "convention"): None,
    ("benchmark.register", "description"): "Does a segmentation model know when it is wrong?",
}
for (command, name), default in NEW_DEFAULTS.items():
    parameters = RECORDED["functions"][f"segrely.app.{command}"]
    options = RECORDED["commands"][f"segrely {command.replace('.', ' ')}"]["options"]
    next(each for each in parameters if each["name"] == name)["default"] = default
    next(each for each in options if f"--{name}" in each["spellings"])["default"] = default


@pytest.fixture(scope="module")
def today():
    return interface.describe()


@pytest.mark.usefixtures("in_copy")
@pytest.mark.parametrize("step", client.STEPS, ids=lambda step: step.__name__)
def test_the_client_runs(step, monkeypatch):
    # The client stays as it was written, so the steps of CHANGELOG.md are taken here.
    if step in (client.evaluate_masks, client.study_a_cohort):
        read = client.read
        moved = {f"{out}/results.yaml": f"{out}/local/results.yaml" for out in "ab"}
        monkeypatch.setattr(client, "read", lambda path: read(moved.get(path, path)))
    if step is client.predict_with_functions:
        predict = partial(client.adapter.predict, log_odds=False)
        monkeypatch.setattr(client.adapter, "predict", predict)
    step()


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


@pytest.mark.parametrize("name", RECORDED["functions"])
def test_the_client_gives_a_function_every_argument(name):
    parameters = [each["name"] for each in RECORDED["functions"][name]]
    written = ".".join(name.split(".")[-2:])
    given = set()
    for call in (call for call in CALLS if ast.unparse(call.func) == written):
        given |= {*parameters[: len(call.args)], *(keyword.arg for keyword in call.keywords)}
    assert given == set(parameters)


@pytest.mark.parametrize("name", RECORDED["commands"])
def test_the_client_gives_a_command_every_flag(name):
    lines = [
        ["segrely", *shlex.split(call.args[0].value)]
        for call in CALLS
        if ast.unparse(call.func) == "segrely"
    ]
    own = [line[len(name.split()) :] for line in lines if _command_of(line) == name]
    given = {word.partition("=")[0] for words in own for word in words}
    # One step of the client asks every command for its help.
    given |= {"-h", "--help"} if name in client.COMMANDS else set()
    recorded = RECORDED["commands"][name]
    assert _by_spelling(recorded).keys() - given == set()
    counts = [len([*takewhile(lambda word: word[0] != "-", words)]) for words in own]
    assert max(counts, default=0) >= len(recorded["arguments"])


def _by_spelling(command):
    """An option may gain spellings."""
    facts = ("required", "multiple", "default", "is_flag")
    return {
        spelling: {"among": among} | {fact: option[fact] for fact in facts}
        for option in command["options"]
        for among in ("spellings", "negations")
        for spelling in option[among]
    }


def _command_of(line):
    return max((n for n in RECORDED["commands"] if line[: len(n.split())] == n.split()), key=len)


def test_functions_on_arrays_refuse_other_shapes():
    random = np.random.RandomState(0)
    true, predicted, foreground = random.uniform(size=(3, 4, 5, 6)) < 0.5
    arrays = true, predicted, random.uniform(0, 100, true.shape), foreground
    for shape in ((120,), (20, 6), (2, 2, 5, 6)):
        with pytest.raises(ValueError, match="not 3-D"):
            qu_brats(*(each.reshape(shape) for each in arrays))
    settings = {"spacing_mm": (1, 1, 1), "convention": "brats2023", "population": "gli"}
    with pytest.raises(ValueError, match="not one 3-D shape"):
        scores_for_tables(true, predicted[1:], **settings, task=BRATS)
