"""Other people's 8-bit maps: their scores, what is said of their ties, and their guarantees."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import ndimage, special
from sklearn.metrics import roc_auc_score

from segrely import app
from segrely.app.cubes import tasks
from segrely.core.errors import InputError
from segrely.core.image.boxes import Crop
from segrely.metrics.case.viewer_data import _steps
from segrely.metrics.scores.qu_brats import qu_brats, qu_brats_of_probability
from segrely.metrics.scores.reliability import DISAGREEMENT, UNCERTAINTY, summed_values
from segrely.schemas.prepared import read_index
from tests.helpers import LPS, load, save

SHAPE, CASES = (16, 14, 10), [f"case{letter}" for letter in "abcdef"]
TASK = "channels: [T2]\nlabels: {organ: 1}\n"
STUDY = "preset: clean\nmin_cases: 3\ncalibration_curves: true\n"
ALPHA = 0.3


def unrounded(number, sureness=3):
    """A ball, and the probabilities and spreads of a model that misplaces it and is too sure."""
    random = np.random.RandomState(number)
    depths = [4 - np.linalg.norm(np.indices(SHAPE) - 5 - shift, axis=0) for shift in (0, 0.6)]
    probability = special.expit(sureness * (depths[1] + random.normal(0, 0.5, SHAPE)))
    spread = np.sqrt(probability * (1 - probability)) * random.uniform(0.2, 0.9, SHAPE)
    return depths[0] > 0, probability, spread


def in_8_bits(values):
    return np.rint(255 * values).astype(np.uint8)


def map_of(root, case, kind="probability"):
    return root / f"pred/maps/single/{case}-{kind}-organ.nii.gz"


def written(root, stored=in_8_bits, sureness=3, cases=CASES):
    for case in cases:
        true, probability, spread = unrounded(CASES.index(case), sureness)
        save(root / f"labels/{case}.nii.gz", np.uint8(true))
        save(root / f"pred/{case}.nii.gz", np.uint8(probability > 0.5))
        save(map_of(root, case), stored(probability))
        save(map_of(root, case, "disagreement"), stored(spread))
    for folder in ("labels", "pred"):
        (root / folder / "task.yaml").write_text(TASK)
    (root / "study.yaml").write_text(STUDY)
    return root


def evaluated(root):
    app.evaluate(root / "pred", labels=root / "labels", out=root / "res", study=root / "study.yaml")
    return root / "res"


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    return evaluated(written(tmp_path_factory.mktemp("rounded")))


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return evaluated(written(tmp_path_factory.mktemp("exact"), np.float32))


def cases_of(results):
    return pd.read_csv(results / "local/cases.csv", index_col="case")


def relevant(number):
    """At the relevant voxels: the errors, and the 8-bit uncertainty and spread."""
    true, probability, spread = unrounded(number)
    counts = in_8_bits(probability).astype(int)
    near = ndimage.binary_dilation(true | (counts > 127), iterations=2)
    doubt = np.minimum(counts, 255 - counts)
    return ((counts > 127) != true)[near], doubt[near], in_8_bits(spread)[near]


@pytest.mark.parametrize("number", [0, 1])
def test_scores_treat_ties_exactly(rounded, number):
    row, (wrong, doubt, spread) = cases_of(rounded).iloc[number], relevant(number)
    for end, signal in (("", doubt), ("_disagreement", spread)):
        assert row[f"auroc{end}"] == pytest.approx(roc_auc_score(wrong, signal), abs=1e-12)
        tied = np.mean(signal[wrong][:, None] == signal[~wrong])
        assert row[f"auroc{end}_tied_pairs"] == pytest.approx(tied, abs=1e-12)
        # Over all orders of a tie, each of its voxels is wrong at the tie's rate.
        rates = np.array([wrong[signal == value].mean() for value in np.sort(signal)])
        risks = rates.cumsum() / np.arange(1, rates.size + 1)
        assert row[f"aurc{end}"] == pytest.approx(risks.mean(), abs=1e-12)
        found = np.interp(0.2 * rates.size, range(rates.size + 1), [0, *rates[::-1].cumsum()])
        assert row[f"capture{end}"] == pytest.approx(found / wrong.sum(), abs=1e-12)
    bins = np.minimum((255 - doubt) // 17, 14)
    gaps = np.bincount(bins, 1 - doubt / 255 - ~wrong)
    assert row["ece"] == pytest.approx(np.abs(gaps).sum() / wrong.size, abs=1e-12)


def test_the_stated_range_is_that_of_all_ways_to_break_the_ties(rounded, exact):
    stated, true = cases_of(rounded), cases_of(exact)
    wrong, doubt, _ = relevant(0)
    for end, shift in (("low", -0.5), ("high", 0.5)):
        extreme = roc_auc_score(wrong, doubt + shift * wrong)
        assert stated[f"auroc_unrounded_{end}"].iloc[0] == pytest.approx(extreme, abs=1e-12)
    for name in ("auroc", "auroc_disagreement"):
        low, high = (stated[f"{name}_unrounded_{end}"] for end in ("low", "high"))
        assert true[name].between(low, high).all()
    assert set(stated["map_bits"]) == {8}
    assert not [name for name in true if "bits" in name or "tied" in name or "unrounded" in name]


def test_the_report_states_the_ties_and_only_a_mark_leaves(rounded, exact):
    means, page = cases_of(rounded).mean(numeric_only=True), (rounded / "local/report.html")
    assert (
        f"{means['auroc_tied_pairs']:.1%} of the pairs of a wrong and a right voxel tie, so an "
        f"AUROC of {means['auroc']:.3f} would lie from {means['auroc_unrounded_low']:.3f} to "
        f"{means['auroc_unrounded_high']:.3f}"
    ) in page.read_text()
    assert "8 bits" not in (exact / "local/report.html").read_text()
    ours, theirs = (yaml.safe_load((r / "submission.yaml").read_text()) for r in (rounded, exact))
    assert ours["cohort"] == theirs["cohort"] | {"eight_bit_maps": True}
    assert ours.keys() == theirs.keys()
    assert "tied" not in str(ours)
    assert "saved its maps in 8 bits" in (rounded / "local/privacy.html").read_text()


@pytest.mark.slow
def test_compare_and_pool_say_whose_maps_had_8_bits(rounded, exact, tmp_path):
    page = app.compare([rounded, exact], names=["coarse", "fine"], out=tmp_path / "c").read_text()
    assert "The maps of coarse have 8 bits" in page
    assert "The maps of fine" not in page
    alone = app.pool([tmp_path / "c/comparison.yaml"], out=tmp_path / "alone")
    assert "Maps of 8 bits were scored for a model compared at" in alone.read_text()
    other = evaluated(written(tmp_path / "b", np.float32, cases=CASES[:4]))
    page = app.pool([rounded / "submission.yaml", other / "submission.yaml"], out=tmp_path / "p")
    assert f"Maps of 8 bits were scored for model at {rounded.parent.name}." in page.read_text()
    assert "gets no calibration" in page.read_text()
    app.pool([rounded / "submission.yaml"], out=tmp_path / "own")
    assert "eight_bit_maps: true" in (tmp_path / "own/calibration.yaml").read_text()


@pytest.mark.slow
def test_the_metrics_cube_scores_them_and_sends_the_mark(tmp_path):
    written(tmp_path, cases=CASES[:3])
    (raw := tmp_path / "raw").mkdir()
    shutil.move(tmp_path / "labels", raw)
    (raw / "task.yaml").write_text(TASK)
    for number, case in enumerate(CASES[:3]):
        save(raw / f"images/{case}.nii.gz", np.float32(100 + 100 * unrounded(number)[1]))
    site = app.prepare(raw, out=tmp_path / "site", study=tmp_path / "study.yaml", workers=1)
    for (clean,) in read_index(site / "labels")[1]:
        for path in [*tmp_path.glob(f"pred/**/{clean.info.case}*")]:
            path.rename(path.with_name(path.name.replace(clean.info.case, clean.name)))
    (parameters := tmp_path / "metrics.yaml").write_text("")
    tasks.evaluate(
        predictions=tmp_path / "pred",
        labels=site / "labels",
        parameters_file=parameters,
        output_path=tmp_path / "sent.yaml",
        local_outputs_path=tmp_path / "local",
    )
    assert yaml.safe_load((tmp_path / "sent.yaml").read_text())["cohort"]["eight_bit_maps"]


def with_slope(path, slope):
    image = nib.Nifti1Image(load(path).astype(np.uint8), LPS)
    image.header.set_slope_inter(slope, 0)
    nib.save(image, path)


def test_check_takes_counts_with_or_without_their_slope(tmp_path):
    written(tmp_path, cases=CASES[:2])
    with_slope(map_of(tmp_path, CASES[1]), 1 / 255)
    assert app.check(tmp_path / "pred").endswith("8 bits, so `evaluate` reports their ties.")
    with_slope(map_of(tmp_path, CASES[0]), 1 / 256)
    with pytest.raises(InputError, match="no counts of 1/255"):
        app.check(tmp_path / "pred")


@pytest.mark.parametrize("top", [1, 100])
def test_masks_and_percents_are_not_read_as_counts(tmp_path, top):
    written(tmp_path, lambda values: np.rint(top * values).astype(np.uint8), cases=CASES[:2])
    with pytest.raises(InputError, match=f"no probability map of this model passes {top},"):
        evaluated(tmp_path)


def test_a_faint_map_takes_its_scale_from_the_others(tmp_path):
    written(tmp_path, cases=CASES[:2])
    save(tmp_path / f"pred/{CASES[0]}.nii.gz", np.zeros(SHAPE, np.uint8))
    for kind, count in (("probability", 40), ("disagreement", 3)):
        save(map_of(tmp_path, CASES[0], kind), np.full(SHAPE, count, np.uint8))
    assert app.check(tmp_path / "pred").startswith("No problem")


@pytest.mark.parametrize("case", CASES[:2])
def test_maps_of_8_and_of_more_bits_do_not_mix(tmp_path, case):
    path = map_of(written(tmp_path, cases=CASES[:2]), case)
    save(path, np.float32(load(path) / 255))
    with pytest.raises(InputError, match="Save all maps in 8 bits, or none"):
        evaluated(tmp_path)


def test_qu_brats_and_the_viewer_read_counts_as_their_values():
    true, probability, _ = unrounded(0)
    counts, brain = in_8_bits(probability), np.ones(SHAPE, bool)
    doubt = np.minimum(counts, 255 - counts)
    expected = qu_brats(true, counts > 127, np.rint(doubt / 255 * 200), brain)
    assert qu_brats_of_probability(true, counts > 127, Crop(counts), brain) == expected
    assert (_steps(doubt) == _steps(doubt / 255)).all()


@pytest.mark.parametrize("signal", [UNCERTAINTY, DISAGREEMENT])
def test_patches_of_equal_means_tie_in_any_order(signal):
    counts = np.random.RandomState(0).randint(0, 128, 500).astype(np.uint8)
    values = summed_values(signal, counts)
    assert values == pytest.approx((counts / 255) ** (1 + (signal == DISAGREEMENT)), rel=1e-5)
    assert len({np.random.RandomState(n).permutation(values).cumsum()[-1] for n in range(20)}) == 1


@pytest.mark.slow
def test_guarantees_hold_under_ties_and_only_for_maps_that_are_rounded_alike(
    rounded, exact, tmp_path
):
    for results in (rounded, exact):
        app.calibrate([results], out=tmp_path / results.parent.name, alpha=ALPHA, good_dice=0.5)
    coarse, fine = (tmp_path / results.parent.name for results in (rounded, exact))
    app.apply(rounded.parent / "pred", calibration=coarse, out=tmp_path / "out")
    missed, false = 0, 0
    for number, case in enumerate(CASES):
        true, probability, _ = unrounded(number)
        inner, outer = (load(tmp_path / f"out/{k}/{case}.nii.gz") > 0 for k in ("inner", "outer"))
        assert inner.any()
        assert not outer.all()
        missed += (true & ~outer).sum() / true.sum()
        false += (inner & ~true).sum() / (probability > 0.5).sum()
    assert (max(missed, false) + 1) / (len(CASES) + 1) <= ALPHA
    shutil.copy(rounded.parent / "pred/task.yaml", tmp_path / "out/calibrated")
    assert "They have 8 bits" in app.check(tmp_path / "out/calibrated")
    flags = app.flag(rounded.parent / "pred", calibration=coarse, false_alarms=0.5)
    stored = cases_of(rounded)["disagreement_near_prediction"].to_dict()
    assert {row["case"]: row["value"] for row in flags["cases"]} == pytest.approx(stored)
    for results, other in ((rounded, fine), (exact, coarse)):
        with pytest.raises(InputError, match="bits, and the calibration's had"):
            app.apply(results.parent / "pred", calibration=other, out=tmp_path / "no")
    for other in (fine, exact):
        with pytest.raises(InputError, match="bits, and the calibration's had"):
            app.flag(rounded.parent / "pred", calibration=other, false_alarms=0.5, good_dice=0.5)
    with pytest.raises(InputError, match="8-bit maps"):
        app.calibrate([rounded, exact], out=tmp_path / "no", alpha=ALPHA)


@pytest.mark.slow
def test_errors_at_a_saturated_0_leave_no_outer_mask_and_say_why(tmp_path):
    results = evaluated(written(tmp_path, sureness=60))
    app.calibrate([results], out=tmp_path / "fit", alpha=0.2)
    fitted = yaml.safe_load((tmp_path / "fit/calibration.yaml").read_text())
    assert fitted["regions"]["organ"]["outer"]["value"] is None
    assert "errors have the value 0 in its 8-bit maps" in " ".join(fitted["about"])
