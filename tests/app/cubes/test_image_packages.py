"""The small images leave packages out. No input may make their cubes import one of those."""

import ast
import inspect
import subprocess
import sys
from importlib.metadata import packages_distributions

import grimp
import numpy as np
import pytest
from packaging.utils import canonicalize_name

from segrely.app.cubes import tasks
from segrely.app.cubes.description import METRICS, MODEL, PREP
from tests.carded import write_onnx
from tests.helpers import pinned_packages
from tests.photos import write_photos

PACKAGES = ("app", "core", "metrics", "model", "prep", "report", "schemas")
# Only a task that runs a network follows these, and they are in neither small image.
OF_NETWORKS = {
    "dynamic_network_architectures",
    "nnunetv2",
    "onnx",
    "onnxruntime",
    "torch",
    "triton",
}
IMPORT_WITHOUT = """
import pkgutil, sys

LACKING = sys.argv[1].split()

class Refusal:
    def find_spec(name, *_):
        if name in LACKING:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Refusal)
for name in sys.argv[2:]:
    pkgutil.resolve_name(name)
"""


def imported_by(functions):
    """Name what the tasks' module imports at its top, and within those of its functions."""
    for node in ast.parse(inspect.getsource(tasks)).body:
        if not isinstance(node, ast.FunctionDef) or node.name in functions:
            for found in ast.walk(node):
                if isinstance(found, ast.Import):
                    yield from (alias.name for alias in found.names)
                elif isinstance(found, ast.ImportFrom):
                    yield from (found.module, *(f"{found.module}.{a.name}" for a in found.names))


def pins_of(cube):
    own = pinned_packages("metrics/requirements.txt") if cube == METRICS else {}
    if cube == MODEL:  # Without torch.
        own = pins_of(METRICS) | pinned_packages("model/onnx.txt")
    return pinned_packages("requirements.txt") | own


def lacking_in(cube):
    pins = pins_of(cube).keys()
    return {
        module
        for module, distributions in packages_distributions().items()
        if module != "segrely" and not pins & set(map(canonicalize_name, distributions))
    } - sys.stdlib_module_names


@pytest.mark.parametrize("cube", [PREP, METRICS], ids=lambda cube: cube.name)
def test_no_chain_of_imports_leads_from_a_cube_to_a_package_that_its_image_lacks(cube):
    graph = grimp.build_graph(
        *(f"segrely.{name}" for name in PACKAGES),
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )
    # The tasks share a module, so each of the others' imports is taken out.
    own = set(imported_by({task.name for task in cube.tasks}))
    for module in graph.find_modules_directly_imported_by(tasks.__name__) - own:
        graph.remove_import(importer=tasks.__name__, imported=module)
    roots = ["segrely.app.cubes.__main__", tasks.__name__]
    # Other people's models build on the prep image.
    roots += ["segrely.app.adapter"] if cube == PREP else []
    reached = set().union(*map(graph.find_upstream_modules, roots))
    assert {"SimpleITK", "scipy"} <= reached
    assert ("pandas" in reached) == (cube == METRICS)
    lacking = lacking_in(cube)
    assert not [
        graph.find_shortest_chain(root, package)
        for package in sorted(reached & lacking - OF_NETWORKS)
        for root in roots
    ]


@pytest.mark.parametrize("cube", [PREP, METRICS], ids=lambda cube: cube.name)
def test_a_cube_starts_without_the_packages_that_its_image_lacks(cube):
    """The graph does not hold what a module's parent packages import, such as all commands."""
    names = filter(str.islower, imported_by({task.name for task in cube.tasks}))
    names = ["segrely.app.adapter", tasks.__name__, *sorted(names)]
    lacking = " ".join(lacking_in(cube))
    subprocess.run([sys.executable, "-c", IMPORT_WITHOUT, lacking, *names], check=True)


@pytest.mark.slow
def test_the_model_cube_runs_an_onnx_file_without_torch(tmp_path):
    write_onnx(tmp_path / "weights/member-1-net.onnx/net.onnx", np.ones((1, 3, 1, 1)))
    (tmp_path / "parameters.yaml").write_text("predictors: [tta-2]")
    write_photos(tmp_path / "data", 1)
    program = IMPORT_WITHOUT + (
        "sys.argv[1:] = 'model infer --data_path=data --parameters_file=parameters.yaml "
        "--additional_files=weights --output_path=out'.split()\n"
        "import segrely.app.cubes.__main__"
    )
    lacking = " ".join(lacking_in(MODEL))
    subprocess.run([sys.executable, "-c", program, lacking], check=True, cwd=tmp_path)
    assert (tmp_path / "out/eye00.png").is_file()
