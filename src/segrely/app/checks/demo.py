"""The `demo` command: a study of phantoms with the bundled ensemble, at one site or at several."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.federation.compare import compare_folders
from segrely.app.federation.pool import PoolOptions, pool_files
from segrely.app.pipeline.options import model_options
from segrely.app.pipeline.publish import ResultsFolder
from segrely.app.pipeline.study import run_study
from segrely.app.pipeline.training_cases import ALL_NEW
from segrely.core.cases.scans import read_scans
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.image.nifti import write_volume
from segrely.core.runtime.outputs import output_file
from segrely.core.runtime.resuming import Origin
from segrely.core.task.brats import BRATS
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import RawCohort
from segrely.prep.intake.search import find_cases
from segrely.prep.phantoms import write_phantoms
from segrely.schemas.conditions import CLEAN, SHARED_DRAWS, parse_condition
from segrely.schemas.parameters import RunOptions
from segrely.schemas.results.submission import SUBMISSION_FILE
from segrely.schemas.study import Study
from segrely.schemas.tables import write_table

# The bundled ensemble was trained on the cohort of the seed 1.
_COHORT_SEED, _FIRST_SITE_SEED = 0, 100
# Ten of them have enhancing tumour, so that its figures may leave too.
_DEFAULT_CASES = 12
# What each site's scanner does to its phantoms, in turn.
_SCANNERS = ("clean", "noise-0.2", "thick-7.0", "bias-0.5", "gamma-1.25")


def run_demo(
    out: Path,
    study: Study,
    *,
    cases: int | None,
    sites: int | None,
    device: str,
    workers: int | None,
) -> Path:
    """Run the study, and with `sites` compare two models at each and pool. Returns the report."""
    # Earlier results in `out` must not give some sites another version than the rest.
    study = study.in_version(study.corruptions_version)
    ensemble = Path(str(resources.files("segrely.model") / "demo_ensemble"))
    models = {"three-networks": ensemble, "one-network": max(ensemble.iterdir())}
    options = {m: model_options(models[m], RunOptions(), BRATS, device=device) for m in models}
    for option, count in (("--cases", cases), ("--sites", sites)):
        if count is not None and count < 1:
            raise InputError(option, f"{count} is too few.", "Give 1 or more.")
    with ResultsFolder(out).held():
        pass  # Refuse a bad folder before the phantoms are made.
    run = partial(run_study, training_cases=ALL_NEW, workers=workers)
    if sites is None:
        with _phantoms(cases or _DEFAULT_CASES, _COHORT_SEED, CLEAN.name, workers) as raw:
            return run(raw, out, options["three-networks"], study)
    rows, manifest = [], out / "manifest.csv"
    saving = output_file(manifest, Origin({f"site-{n + 1}": {} for n in range(sites)}))
    for number in range(sites):
        site, scanner = f"site-{number + 1}", _SCANNERS[number % len(_SCANNERS)]
        with _phantoms(cases or _DEFAULT_CASES, _FIRST_SITE_SEED + number, scanner, workers) as raw:
            for name, model in options.items():
                run(raw, out / site / name, model, study)
                file = f"{site}/{name}/{SUBMISSION_FILE}"
                rows.append({"file": file, "site": site, "model": name})
        compare_folders([out / site / m for m in models], out / site, names=(), min_cases=None)
        rows.append({"file": f"{site}/comparison.yaml", "site": site, "model": ""})
    with saving:
        write_table(manifest, list(rows[0]), rows)
    return pool_files([], out, PoolOptions(), manifest=manifest)


@contextmanager
def _phantoms(count: int, seed: int, scanner: str, workers: int | None) -> Iterator[RawCohort]:
    condition = parse_condition(scanner)
    with TemporaryDirectory(prefix="segrely-demo-") as folder:
        write_phantoms(Path(folder), count, seed=seed, workers=workers)
        found = find_cases(Path(folder), BRATS, references="unread")
        for case in found.complete_cases() if condition != CLEAN else ():
            crop = cropped(scans := read_scans(case))
            # One scanner gives all its cases the same field.
            corrupter = Corrupter(scans, crop, seed=seed, version=SHARED_DRAWS, task=BRATS)
            altered, _ = corrupter.on_grid(condition)
            for path, scan in zip(case.scans, altered, strict=True):
                write_volume(path, scan)
        yield RawCohort(Path(folder), task=BRATS)
