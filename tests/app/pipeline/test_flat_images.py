"""Studies of scans of one slice, and of photographs, from their files to a pooled report."""

import numpy as np
import pytest
import surface_distance
import yaml
from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero
from nnunetv2.preprocessing.normalization.default_normalization_schemes import ZScoreNormalization

from segrely import app
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.image.formats import read_volume
from segrely.model.passes.preprocessing import Preprocessing, Resampling
from segrely.model.passes.samples import ScanArrays
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.schemas import prepared
from tests import tiny
from tests.helpers import DEMO_ENSEMBLE, blobs, open_cohort, save, volume
from tests.photos import write_photos

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance"),
]


def write_slice(root):
    arrays = tiny.arrays()
    k = np.count_nonzero(arrays["seg"], axis=(0, 1)).argmax()
    tiny.write_case(root, "P0/P0-{}.nii.gz", **{r: a[:, :, k : k + 1] for r, a in arrays.items()})
    return root


def test_score_measures_files_of_one_slice_in_their_plane(tmp_path):
    masks = blobs(0, (30, 25)), blobs(1, (30, 25))
    paths = [
        save(tmp_path / f"{name}.nii.gz", mask[:, None] * np.uint8(3), np.diag([-0.5, -4, 1, 1]))
        for name, mask in zip("ab", masks, strict=True)
    ]
    distances = surface_distance.compute_surface_distances(*masks, (0.5, 1))
    expected = surface_distance.compute_surface_dice_at_tolerance(distances, 1)
    assert app.score(*paths)["ET"]["nsd_1"] == pytest.approx(expected, abs=1e-6)


def test_one_slice_is_normalised_as_in_nnunet_which_fills_no_holes():
    scan = (blobs(0, (30, 25), 0.7) * np.random.RandomState(0).uniform(1, 9, (30, 25)))[..., None]
    crop = cropped([volume(scan)])
    assert crop.foreground.values.sum() > np.count_nonzero(scan)
    data, mask, _ = crop_to_nonzero(scan.T[None].astype(np.float32))
    expected = ZScoreNormalization(True, {}).run(data[0], mask[0])
    steps = Preprocessing((0,), (True,), (None,), (2, 1, 0), (1, 1, 1), Resampling(), Resampling())
    found = steps.network_input(ScanArrays.of(crop))[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_slices_pool_only_with_slices(tmp_path):
    (study := tmp_path / "study.yaml").write_text("conditions: [bias-0.8, blur-1.0]\nmin_cases: 1")
    raw, options = write_slice(tmp_path / "raw"), {"models": DEMO_ENSEMBLE, "workers": 1}
    app.study(raw, out=tmp_path / "host", study=study, **options)
    sent = yaml.safe_load((tmp_path / "host" / "submission.yaml").read_text())
    del sent["cohort"]["scored_in_2d"]
    (other := tmp_path / "other.yaml").write_text(yaml.safe_dump(sent))
    with pytest.raises(InputError, match=r"other.yaml.* scored in 3-D"):
        app.pool([tmp_path / "host" / "submission.yaml", other], out=tmp_path / "pooled")


def test_prepared_photographs_are_those_that_a_study_makes_in_memory(tmp_path):
    raw = write_photos(tmp_path / "raw", 1)
    site = app.prepare(raw, out=tmp_path / "site", workers=1)
    preparation, (samples,) = prepared.read_index(site / "labels")
    study = preparation.study
    case = open_cohort(raw, task=study.task)[0].load()
    corrupter = Corrupter.for_study(case.scans, case.crop, study)
    assert len(samples) == 12
    for sample in samples:
        paths = (prepared.scan_path(site / "data", sample.name, role) for role in study.task.roles)
        written, (made, strength) = (
            cropped([*map(read_volume, paths)]),
            corrupter.under(sample.condition),
        )
        assert (written.foreground.box, sample.strength) == (made.foreground.box, strength)
        for ours, theirs in zip(written.channels, made.channels, strict=True):
            np.testing.assert_array_equal(ours.stored, theirs.stored, strict=True)


def test_thick_slices_are_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match=r"P0-t1n.nii.gz.* one slice cannot be corrupted by thick"):
        app.prepare(write_slice(tmp_path / "raw"), out=tmp_path / "site", study="extended")
    assert not list(tmp_path.glob("site/data/*"))
