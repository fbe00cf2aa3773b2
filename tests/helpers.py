import copy
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import ndimage, special

from segrely.core.image.boxes import Crop
from segrely.core.image.foreground import cropped
from segrely.core.image.volume import Grid, Volume
from segrely.core.task.brats import BRATS
from segrely.metrics.case.records import BIN_COLUMNS
from segrely.metrics.disclosure.results_document import disclose
from segrely.metrics.disclosure.submission import submission_document
from segrely.metrics.pooling.federation import pool_results
from segrely.metrics.pooling.reading import site_file_of
from segrely.metrics.scores.masks import RegionMask
from segrely.metrics.summaries.cohort import summarise_cohort
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.schemas.conditions import CORRUPTIONS_VERSION, parse_condition
from segrely.schemas.results.metrics import INFORMATION_METRICS, MASK_METRICS, METRICS
from segrely.schemas.results.sections import BINS, MOMENTS, RATIO, RESULT_SECTIONS, Provenance, put
from segrely.schemas.results.submission import cells_in
from segrely.schemas.study import Study

DEMO_ENSEMBLE = Path(str(resources.files("segrely.model") / "demo_ensemble"))
MLCUBES = Path(__file__).parents[1] / "mlcubes"
EXACT_POOLING = (MOMENTS, BINS, RATIO)
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def volume(array, spacing=(1.0, 1.0, 1.0)):
    return Volume(array, Grid(array.shape, LPS @ np.diag([*spacing, 1]), spacing))


def open_cohort(raw, *, workers=1, task=BRATS, **options):
    return examine_cohort(RawCohort(raw, task=task, **options), workers).accept()


def corrupt(scans, condition, seed=0, version=CORRUPTIONS_VERSION):
    corrupter = Corrupter(scans, cropped(scans), seed=seed, version=version, task=BRATS)
    return corrupter.on_grid(condition)


def region_of(mask, spacing=(1.0, 1.0, 1.0)):
    return RegionMask(Crop(mask), mask.shape, spacing)


def save(path, array, affine=LPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)
    return path


def load(path):
    return nib.load(path).get_fdata()


def rewrite(path, change):
    image = nib.load(path)
    save(path, change(np.asarray(image.dataobj).copy()), image.affine)


def reorient(path, axis_codes):
    image = nib.load(path, mmap=False)
    turn = nib.orientations.ornt_transform(
        nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(axis_codes)
    )
    nib.save(image.as_reoriented(turn), path)


def blobs(seed, shape=(18, 15, 12), share=0.15):
    field = ndimage.gaussian_filter(np.random.RandomState(seed).standard_normal(shape), 1.2)
    return field > np.quantile(field, 1 - share)


def file_bytes(folder):
    """All but the timings and the stored cases, which alone differ between runs."""
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != "timings.json")
    files = (path for path in files if path.suffix not in (".case", ".film"))
    found = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    # A journal holds a checksum of the timings, and the store lists its cases.
    return {
        name: content
        for name, content in found.items()
        if not name.endswith(".keys")
        and not (name.endswith(".written.json") and b"timings.json" in content)
    }


def score_rows(
    cases=12,
    conditions=("clean", "blur-1.0"),
    change=None,
    seed=0,
    predictors=("single", "ensemble"),
):
    """Rows of made-up scores. `change(row, number)` may alter each."""
    random = np.random.RandomState(seed)
    rows = []
    for number in range(cases):
        for region in ("WT", "TC", "ET"):
            level = dict(zip(METRICS, random.uniform(0.4, 0.8, len(METRICS)), strict=True))
            for condition in conditions:
                for predictor in predictors:
                    bins = {
                        "voxels 13": 100,
                        "confidence 13": 90,
                        "correct 13": random.randint(70, 100),
                    }
                    row = {
                        "case": f"case-{number:02d}",
                        "patient": f"patient-{number:02d}",
                        "condition": condition,
                        "predictor": predictor,
                        "region": region,
                        "status": "ok",
                        "population": "gli",
                        "reference_volume_mm3": 1000.0,
                        "relevant_voxels": 100,
                        **{
                            "group": "",
                            "fold": "",
                            "seen_in_training": False,
                            "member_dice": np.nan,
                        },
                        **{"predicted_volume_mm3": 900.0, "reference_components": 1},
                        "reference_largest_share": 1.0,
                        **dict.fromkeys(BIN_COLUMNS, 0) | bins,
                        **{name: mean + random.normal(0, 0.004) for name, mean in level.items()},
                    }
                    if predictor.startswith("single"):
                        row |= {name: np.nan for name in METRICS if "disagreement" in name}
                    row |= dict.fromkeys(INFORMATION_METRICS, np.nan)
                    if change:
                        change(row, number)
                    rows.append(row)
    return rows


def study_of(rows, **settings):
    conditions = sorted(
        {parse_condition(row["condition"]) for row in rows}, key=lambda c: c.position
    )
    return Study(tuple(conditions), **settings)


def summarised(rows, **settings):
    return summarise_cohort(pd.DataFrame(rows), study_of(rows, **settings))


def results_of(rows, checksums=(), **settings):
    """The content of `results.yaml` for these rows."""
    provenance = Provenance(study_of(rows, **settings), None, False)
    return disclose(summarised(rows, **settings), provenance, checksums)[1]


def submission_of_rows(rows, checksums=(), **settings):
    """What a site with these rows would send."""
    provenance = Provenance(study_of(rows, **settings), None, False)
    tables, results = disclose(summarised(rows, **settings), provenance, checksums)
    return submission_document(results, tables, provenance.study)


def sections_of(submission):
    """A submission's cells, nested as `results.yaml` holds them."""
    trees = {}
    for name, cells in cells_in(submission).items():
        trees[name] = {}
        for place, cell in cells.items():
            put(trees[name], place, cell)
    return trees


def omit(row):
    """Make the row that of a missing prediction."""
    row |= dict.fromkeys(set(METRICS) - set(MASK_METRICS), np.nan)
    row |= {"status": "missing", "dice": 0.0, "hd95": 374.0, "relevant_voxels": np.nan}


def federation_of(documents, study):
    """`documents` are results or submissions, by (site, model)."""
    results = [site_file_of(copy.deepcopy(d), "test", *names) for names, d in documents.items()]
    return pool_results(results, {}, study)


def drawing_figures(save=Figure.savefig):
    """Saving figures takes most of a small run's time, so it happens only within this."""
    return mock.patch.object(Figure, "savefig", save)


def pinned_packages(name):
    lines = (MLCUBES / name).read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith(("#", "-r")))


@contextmanager
def hosting(folder):
    """Serve a folder on loopback, and give its URL."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        server.handle_error = lambda *_: None  # A check of a link hangs up after the headers.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def assert_results_agree(found, expected, place=()):
    """As results of two machines must: the same tree, with numbers within 1e-3."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), place
        for key in expected:
            assert_results_agree(found[key], expected[key], (*place, key))
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-3), place
    else:
        assert found == expected, place


def assert_pooled_exactly(pooled, whole):
    """In each cell that lacks no site. Returns how many numbers were compared."""
    exact = ("n", "mean", "sd", "ece", "percent", "histogram", "wins", "losses")
    compared = 0
    for name, section in RESULT_SECTIONS.items():
        cells = dict(section.cells(pooled[name]))
        for place, cell in section.cells(whole[name]) if section.pooling in EXACT_POOLING else ():
            if cell["n"] is None or "lacking" in cells[place]:
                continue
            fields = ("percent", "n") if name == "rise" else exact
            for field in (field for field in fields if cell.get(field) is not None):
                assert cells[place][field] == pytest.approx(cell[field], rel=1e-9, abs=1e-9), (
                    name,
                    place,
                    field,
                )
                compared += 1
    return compared


def map_values(path, mask):
    """A map of log-odds as values on the grid of `mask`, placed as a viewer places it."""
    image, whole = nib.load(path), nib.load(mask)
    assert image.get_data_dtype() == np.int16
    to_whole = np.linalg.inv(whole.affine) @ image.affine
    np.testing.assert_allclose(to_whole[:3, :3], np.eye(3), atol=1e-5)
    first, values = np.rint(to_whole[:3, 3]).astype(int), np.zeros(whole.shape)
    log_odds = image.get_fdata()
    box = tuple(map(slice, first, first + image.shape))
    values[box] = np.where(log_odds > -32, special.expit(log_odds), 0)
    return values


def as_plain_maps(folder):
    """Rewrite the maps as another model may write them: float32 on the whole grid."""
    for path in folder.glob("maps/*/*-logodds.nii.gz"):
        mask = folder / f"{path.name.rsplit('-', 3)[0]}.nii.gz"
        plain = path.with_name(path.name.replace("-logodds", ""))
        save(plain, map_values(path, mask).astype(np.float32), nib.load(mask).affine)
        path.unlink()
    return folder
