"""A prediction against several raters, by plain counting and by shapes solved by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrely.core.image.boxes import Crop
from segrely.core.task.brats import BRATS
from segrely.core.task.raters import RaterMask
from segrely.metrics.scores.agreement import Panel
from tests.helpers import blobs, region_of, volume
from tests.raters import delta, dice

SHAPE = (18, 15, 12)
GRID, NOTHING = volume(np.zeros(SHAPE)).grid, np.zeros(SHAPE, bool)


def panel_of(*labels, ignored=()):
    masks = {
        n: RaterMask(Crop(each.astype(np.uint8)).trimmed()) for n, each in enumerate(labels, 1)
    }
    for n, voxels in dict(ignored).items():
        masks[n] = RaterMask(Crop(np.uint8(labels[n - 1] * ~voxels)), Crop(voxels).trimmed())
    return Panel(masks, GRID, BRATS)


def slab(start, stop):
    mask = NOTHING.copy()
    mask[start:stop] = True
    return mask


def test_three_slabs():
    found = panel_of(slab(0, 4), slab(2, 6), slab(0, 6)).scores("WT", region_of(slab(1, 5)))
    pairs = [found[f"dice_rater{a}_rater{b}"] for a, b in ("12", "13", "23")]
    assert pairs == pytest.approx([0.5, 0.8, 0.8])
    assert [found[f"dice_with_rater{n}"] for n in "123"] == pytest.approx([0.75, 0.75, 0.8])
    assert found["rater_delta"] == pytest.approx(0.7 - 2.3 / 3)
    assert found["dice_with_further_raters"] == pytest.approx(0.775)


@given(st.integers(2, 9), st.integers(0, 1000), st.booleans())
def test_any_number_of_raters_in_each_region_where_all_annotated(count, seed, is_partial):
    model, *labels = (blobs(seed + n, share=0.4) * (1 + 2 * blobs(n)) for n in range(count + 1))
    ignored = {1: slab(0, 2), count: slab(12, 15)} if is_partial else {}
    kept, panel = ~np.any([NOTHING, *ignored.values()], axis=0), panel_of(*labels, ignored=ignored)
    for region, least in (("WT", 1), ("ET", 3)):
        found = panel.scores(region, region_of(model >= least))
        masks = [(each >= least) & kept for each in (model, *labels)]
        assert found["rater_delta"] == pytest.approx(delta(*masks), abs=1e-12)
        assert found[f"dice_with_rater{count}"] == pytest.approx(dice(masks[0], masks[-1]))
    differs = np.any(
        [((x > 0) != (labels[0] > 0)) & ~ignored.get(n, NOTHING) for n, x in enumerate(labels, 1)],
        axis=0,
    )
    assert np.array_equal((panel.dissent("WT").on_grid(SHAPE) != (labels[0] > 0))[2:], differs[2:])


def test_the_raters_themselves_as_models_have_a_mean_gap_of_zero():
    masks = [blobs(seed, share=0.5) for seed in range(4)]
    gaps = [
        panel_of(*masks[:n], *masks[n + 1 :]).scores("WT", region_of(own))["rater_delta"]
        for n, own in enumerate(masks)
    ]
    assert sum(gaps) == pytest.approx(0, abs=1e-12)
    assert np.ptp(gaps) > 0.001


def test_an_invented_region_and_a_missing_mask_cost_and_an_absent_region_does_not_count():
    panel = panel_of(slab(0, 4), slab(2, 6))
    assert np.isnan(panel.scores("ET", region_of(NOTHING))["rater_delta"])
    assert panel.scores("ET", region_of(slab(0, 1)))["rater_delta"] == 1
    assert panel.scores("WT", region_of(NOTHING))["rater_delta"] == 0.5
    assert [panel.scores(region, "missing")["rater_delta"] for region in ("WT", "ET")] == [0.5, 1]


def test_a_copy_is_no_rater_but_two_may_mark_the_same_few_voxels():
    first, model = slab(0, 4), region_of(slab(1, 5))
    assert panel_of(first, first).scores("WT", model) == {"rater_count": 1, "rater_copies": 1}
    found = panel_of(first, first, slab(2, 6), slab(2, 6)).scores("WT", model)
    assert (found["rater_count"], found["rater_copies"], found["dice_between_raters"]) == (
        2,
        2,
        0.5,
    )
    speck = NOTHING.copy()
    speck[1, 1, 1:4] = True
    assert panel_of(speck, speck).scores("WT", model)["dice_between_raters"] == 1
