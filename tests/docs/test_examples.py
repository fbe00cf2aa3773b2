"""The example of each public function, in its own copy of the folder that docs/api.md sets up."""

import doctest
import inspect
import os
import runpy
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from segrely import app
from segrely.app import adapter, benchmark
from tests.app.conversion import hospital
from tests.docs.pages import DOCS, ROOT, blocks_of, documented_functions

pytestmark = pytest.mark.manual

FUNCTIONS = documented_functions()
# docs/development.md says why, and which other check runs each.
NOT_RUN = {"segrely.app.benchmark.rehearse", "segrely.app.benchmark.collect"}
# The second example goes on from the first, so the two are run as one.
CONVERT, EXPORT = "segrely.app.convert", "segrely.app.export"


@pytest.fixture(scope="module")
def practice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples") / "practice"
    runpy.run_path(ROOT / "examples/practice.py")["make_practice_folder"](folder)
    (set_up,) = (block for block in blocks_of(DOCS / "api.md") if block.language == "python")
    with chdir(folder):
        exec(set_up.text, {})
    return folder


def example_of(name):
    test = doctest.DocTestParser().get_doctest(FUNCTIONS[name].__doc__, {}, name, None, None)
    assert any(f"{name.rpartition('.')[2]}(" in example.source for example in test.examples)
    assert any(doctest.SKIP in example.options for example in test.examples) == (name in NOT_RUN)
    return test


@pytest.fixture
def run_examples(practice, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(practice, tmp_path / "practice"))
    monkeypatch.setattr(sys, "argv", [])

    def run(*names):
        runner, failures = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
        with mock.patch.dict(os.environ):
            for name in names:
                runner.run(example_of(name), out=failures.append)
        assert not failures, "".join(failures)

    return run


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in (CONVERT, EXPORT)])
def test_example(name, run_examples):
    run_examples(name)


def test_the_examples_on_dicom(run_examples):
    head, spacing_mm = hospital.phantom_head(spacing_mm=5.0), (5, 5, 8)
    study = hospital.write_study(Path("pacs/study"), head, spacing_mm)
    # A brain mask of its own spares the extraction, which scripts/check-clinical runs.
    hospital.save_native(study / "brain_mask.nii.gz", *head.native("t1c", spacing_mm, "brain"))
    run_examples(CONVERT, EXPORT)


@pytest.mark.parametrize("module", [app, adapter, benchmark], ids=lambda module: module.__name__)
def test_every_exported_function_is_in_the_reference(module):
    exported = {name for name in module.__all__ if inspect.isfunction(getattr(module, name))}
    assert exported
    assert {f"{module.__name__}.{name}" for name in exported} <= set(FUNCTIONS)
