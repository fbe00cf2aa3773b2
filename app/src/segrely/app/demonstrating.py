"""The `demo` command."""

from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.options import model_options
from segrely.app.publishing import ResultsFolder
from segrely.app.studying import run_study
from segrely.core.errors import InputError
from segrely.prep.phantoms import write_phantoms
from segrely.schemas.parameters import Running
from segrely.schemas.study import Study

# The bundled ensemble was trained on the cohort of another seed.
COHORT_SEED = 0


def run_demo(out: Path, study: Study, *, cases: int, device: str, workers: int | None) -> Path:
    ensemble = str(resources.files("segrely.model") / "demo_ensemble")
    model = model_options(ensemble, Running(), device=device)
    if cases < 1:
        raise InputError("--cases", f"{cases} is too few.", "Give 1 or more.")
    with ResultsFolder(out).held():
        pass  # Refuse a bad folder before the phantoms are made.
    with TemporaryDirectory(prefix="segrely-demo-") as raw:
        write_phantoms(Path(raw), cases, seed=COHORT_SEED, workers=workers)
        return run_study(Path(raw), out, model, study, scheme=None, workers=workers)
