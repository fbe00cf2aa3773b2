import gc
import os
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from segrely.app.cli import main
from segrely.core.runtime.resources import reuse_freed_memory
from segrely.prep.phantoms import write_phantoms
from tests.helpers import drawing_figures

reuse_freed_memory()
# With torch loaded, each full collection takes a third of a second.
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


_LEFT_OUT = pytest.StashKey[dict]()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Count, by marker, the tests that `-m` or `-k` leave out."""
    collected = list(items)
    yield
    left_out = set(collected) - set(items)
    counts = Counter(name for item in left_out for name in {m.name for m in item.iter_markers()})
    config.stash[_LEFT_OUT] = dict(counts)
    # With xdist only the workers collect, and each of them collects everything.
    getattr(config, "workeroutput", {})["left out"] = dict(counts)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.stash[_LEFT_OUT] = getattr(node, "workeroutput", {}).get("left out", {})


def pytest_terminal_summary(terminalreporter, config):
    counts = config.stash.get(_LEFT_OUT, {})
    for line in tomllib.loads(config.inipath.read_text())["tool"]["pytest"]["ini_options"][
        "markers"
    ]:
        if count := counts.get(line.partition(":")[0]):
            terminalreporter.line(f"Left out {count} tests marked {line}")


def pytest_runtest_setup(item):
    if "test_data" in item.fixturenames and not item.get_closest_marker("real_cases"):
        pytest.fail("It reads real cases: mark it `real_cases`.")


@pytest.fixture(scope="session", autouse=True)
def _figures_are_built_but_not_saved():
    with drawing_figures(lambda figure, file, **options: None):
        yield


@pytest.fixture(scope="session")
def test_data():
    """Real cases and models, which cannot be part of the project."""
    folder = Path(os.environ.get("SEGRELY_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data" / "cases").is_dir():
        pytest.skip("no real BraTS cases: set SEGRELY_TEST_DATA to a folder with data/ and models/")
    return folder


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Five coarse phantoms. Number 1 is multifocal, and number 3 has no ET. Do not change them."""
    folder = tmp_path_factory.mktemp("cohort")
    write_phantoms(folder, 5, seed=7, spacing_mm=4.0)
    return folder


@pytest.fixture
def raw(cohort, tmp_path):
    """A copy of the cohort that a test may change."""
    return shutil.copytree(cohort, tmp_path / "raw")


@pytest.fixture
def cli(capsys):
    """Run the command line, and return its exit code, output and error text."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
