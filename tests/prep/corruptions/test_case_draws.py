"""Each case meets its own draw, which follows from its voxels alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segrely import app
from segrely.core.image.foreground import cropped
from segrely.core.task.brats import BRATS
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.corruptions.kinds import CORRUPTIONS, bias_field
from segrely.schemas.conditions import PER_CASE_KINDS, parse_condition
from tests import tiny
from tests.helpers import corrupt, reorient, rewrite, volume

IMAGE = np.asfortranarray(np.random.RandomState(0).randint(100, 200, (9, 16, 12)).astype(np.int16))
NAMES = ("bias-0.8", "motion-4.0", "spike-0.5", "misalign-4.0")


def voxels(images, name, **options):
    scans = corrupt([volume(each) for each in images], parse_condition(name), **options)[0]
    return np.array([scan.values() for scan in scans], float)


@pytest.mark.parametrize("kind", [kind for kind in CORRUPTIONS if kind != "missing"])
def test_only_the_kinds_with_few_random_numbers_follow_the_case(kind):
    """Two cases share their contrast T1, so all that can differ in it is the pattern."""
    name = f"{kind}-{2 if kind == 'thick' else 0.5}"
    cases = [IMAGE] * 4, [IMAGE + 1, *[IMAGE] * 3]
    shared, own = ([voxels(case, name, version=v)[1] for case in cases] for v in (1, 2))
    np.testing.assert_array_equal(*shared)
    if kind in PER_CASE_KINDS:
        assert np.abs(own[0] - own[1]).mean() > 0.2 * np.abs(own[0] - IMAGE).mean()
    else:
        np.testing.assert_array_equal(own, shared)


@pytest.mark.parametrize("kind", ["bias", "spike"])
def test_levels_scale_one_pattern_within_a_case(kind):
    weak, strong = (voxels([IMAGE] * 4, f"{kind}-{level}") - IMAGE for level in (0.2, 0.8))
    assert np.abs(weak).max() > 5
    np.testing.assert_allclose(strong, 4 * weak, atol=0.03)


def test_levels_of_a_misalignment_share_its_direction():
    dot = np.full((15, 15, 15), 1e-9, np.float32)
    dot[7, 7, 7] = 1
    moved = (voxels([dot] * 4, f"misalign-{level}")[1] for level in (1, 4))
    near, far = (np.subtract(ndimage.center_of_mass(m * (m > 1e-4)), 7) for m in moved)
    np.testing.assert_allclose(far, 4 * near, atol=0.01)


def test_the_fields_of_a_cohort_average_out_and_are_as_strong_as_in_version_1():
    fields = [voxels([IMAGE + n] * 4, "bias-0.5")[0] / (IMAGE + n) - 1 for n in range(64)]
    assert np.mean(fields, axis=0).std() < 0.25 * np.std(fields)
    for seed in range(3):
        fine, coarse = (bias_field(seed, IMAGE.shape, np.s_[:, :, :], v) for v in (1, 2))
        np.testing.assert_allclose(coarse, fine, atol=0.02)


@given(
    seed=st.integers(0, 2**31 - 1),
    name=st.sampled_from(NAMES),
    draw=st.integers(1, 20),
    storage=st.sampled_from(
        [("u2", 1, 0), ("i4", 0.5, 0), ("f4", 1, 0), (">f8", 1, 0), ("i2", 1, 7)]
    ),
    codes=st.sampled_from(["LPS", "RAS", "PIR", "SLA"]),
)
def test_the_draw_is_blind_to_storage_and_to_earlier_conditions(seed, name, draw, storage, codes):
    kind, slope, intercept = storage
    image = np.pad(IMAGE, 1)
    image[4, 5, 6] = 0
    stored = ((image - intercept) / slope).astype(kind)
    if stored.dtype.kind == "f":
        stored[image == 0] = -0.0
    scan = replace(volume(stored), slope=float(slope), intercept=float(intercept))
    scans = [scan.reoriented(codes).reoriented("LPS")] * 4
    corrupter = Corrupter(scans, cropped(scans), seed=seed, version=2, task=BRATS)
    for earlier in ("noise-0.1", "bias-0.3"):
        corrupter.under(parse_condition(earlier))
    found = corrupter.on_grid(parse_condition(f"{name}-draw{draw}"))[0]
    expected = voxels([image] * 4, f"{name}-draw{draw}", seed=seed)
    np.testing.assert_array_equal([each.values() for each in found], expected)
    assert not np.array_equal(voxels([image] * 4, f"{name}-draw{draw}", seed=seed ^ 1), expected)


def test_a_case_is_prepared_alike_under_any_name_format_reference_and_company(tmp_path):
    (study := tmp_path / "study.yaml").write_text(f"conditions: [{', '.join(NAMES)}]")
    tiny.write_cohort(tmp_path / "first", 3)
    tiny.write_case(tmp_path / "second", "Z/Z-{}.nii.gz", 4)
    paths = tiny.write_case(tmp_path / "second", "deep/A/A-{}.nii", 2)
    rewrite(paths["seg"], lambda labels: np.roll(labels, 1, 0))
    rewrite(paths["t1n"], lambda scan: scan.astype(np.float64))
    for path in paths.values():
        reorient(path, "PIR")
    SimpleITK.WriteImage(SimpleITK.ReadImage(paths["t2w"]), paths["t2w"].with_suffix(".nrrd"))
    paths["t2w"].unlink()

    def samples(cohort, case):
        site = app.prepare(tmp_path / cohort, out=tmp_path / f"{cohort}-site", study=study)
        table = pd.read_csv(site / "labels/samples.csv").set_index(["case", "condition"])
        return table.loc[case].sort_index()[["checksum", "change", "bias_swing"]]

    first = samples("first", "P2")
    assert first["checksum"].nunique() == 1 + len(NAMES)
    pd.testing.assert_frame_equal(first, samples("second", "A"), check_exact=True)
