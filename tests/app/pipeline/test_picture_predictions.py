"""Predictions that are 2-D image files: masks, maps, plain probabilities, and nnU-Net's."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage, special
from sklearn.metrics import f1_score, roc_auc_score

from segrely import app
from segrely.app import adapter
from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid
from segrely.core.image.probability_codes import as_fractions
from segrely.schemas.predictions.folder import PredictionFolder
from segrely.schemas.prepared import read_index
from segrely.schemas.tasks import read_task
from tests.photos import RGB_TASK, draw_photo, save, write_photos

CASES = ["eye00", "eye01", "eye02"]


def counts_of(number):
    """A model's 8-bit probabilities by (row, column), which reach beyond the field of view."""
    blurred = ndimage.gaussian_filter(np.float64(draw_photo(number)[1]), 1)
    noise = np.random.RandomState(number).normal(0, 1.5, blurred.shape)
    return np.rint(255 * special.expit(12 * (blurred - 0.5) + noise)).astype(np.uint8)


def dice_of(number, *, in_view):
    _, true, view = draw_photo(number)
    view |= not in_view
    return f1_score(true[view], counts_of(number)[view] > 127)


def with_palette(counts):
    """The same shades under other numbers."""
    image = Image.fromarray(255 - counts)
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    return image


def as_probabilities(root, stored=np.asarray, ending="png"):
    for number, case in enumerate(CASES):
        save(root / f"{case}.{ending}", stored(counts_of(number)))
    return root


def as_masks(root):
    return as_probabilities(root, lambda counts: counts > 127)


def in_the_contract(root):
    for number, case in enumerate(CASES):
        save(root / f"maps/single/{case}-probability-vessel.png", counts_of(number))
    return as_masks(root)


def as_nnunet(root):
    for number, case in enumerate(CASES):
        save(root / f"{case}.png", np.uint8(counts_of(number) > 127))
        heads = np.float32([255 - counts_of(number), counts_of(number)]) / 255
        np.savez(root / f"{case}.npz", probabilities=heads[:, None])
    described = {"channel_names": dict(enumerate("RGB")), "labels": {"background": 0, "vessel": 1}}
    (root / "dataset.json").write_text(json.dumps(described | {"file_ending": ".png"}))
    return root


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = write_photos(tmp_path_factory.mktemp("site"))
    (root / "site.yaml").write_text("accept: [misplaced_references]\n")  # Beyond the field of view.
    return root


@pytest.mark.parametrize("write", [as_masks, as_probabilities, in_the_contract])
def test_score_needs_no_task_and_keeps_to_the_field_of_view(write, tmp_path):
    site, predictions = write_photos(tmp_path / "site", task=False), write(tmp_path / "pred")
    for references, in_view in ((site, True), (site / "labels", False)):
        rows = app.score(references, predictions, workers=1)["cases"]
        expected = [dice_of(number, in_view=in_view) for number in range(3)]
        assert [row["dice"] for row in rows] == pytest.approx(expected)
    (scores,) = app.score(site / "labels/eye01.png", predictions / "eye01.png").values()
    assert scores["dice"] == pytest.approx(dice_of(1, in_view=False))
    assert scores["volume_error_px"] == (counts_of(1) > 127).sum() - draw_photo(1)[1].sum()
    assert not [name for name in (*scores, *rows[0]) if "mm" in name]


def test_score_gives_sizes_in_the_pixel_size_of_the_task(site, tmp_path):
    (task := tmp_path / "task.yaml").write_text(RGB_TASK + "pixel_mm: 0.5\n")
    pair = site / "labels/eye00.png", as_probabilities(tmp_path / "pred") / "eye00.png"
    in_px, in_mm = (app.score(*pair, task=each)["vessel"] for each in (site, task))
    assert in_mm["volume_error_mm2"] == in_px["volume_error_px"] / 4
    assert in_mm["hd95"] == in_px["hd95"] / 2


@pytest.mark.parametrize(
    ("write", "has_8_bits"),
    [
        (as_probabilities, True),
        (lambda root: as_probabilities(root, with_palette), True),
        (lambda root: as_probabilities(root, lambda c: np.dstack([c] * 3), "BMP"), True),
        (lambda root: as_probabilities(root, lambda c: c * np.uint16(257)), False),
        (lambda root: as_probabilities(root, lambda c: np.float32(c / 255), "tif"), False),
        (in_the_contract, True),
        (as_nnunet, False),
    ],
    ids=["grey", "palette", "rgb", "16 bits", "float", "contract", "nnunet"],
)
def test_each_form_gives_the_same_mask_and_map(write, has_8_bits, site, tmp_path):
    folder = PredictionFolder(write(tmp_path), ["single"], None, read_task(site))
    reference = site / "labels/eye01.png"
    found = folder.read("eye01", grid := read_grid(reference), reference)["single"]
    assert ((counts_of(1) > 127) == found.labels.on_grid(grid.shape)[..., 0].T).all()
    probability = as_fractions(found.probabilities["vessel"].values)
    assert pytest.approx(counts_of(1) / 255, abs=1e-6) == probability[..., 0].T
    assert folder.has_8_bit_maps == has_8_bits
    if has_8_bits:
        assert "3 masks, with maps of probability" in app.check(tmp_path, data=site, workers=1)
    else:
        with pytest.raises(InputError, match=r"(?s)3 problems.*8 bits, which its type hides"):
            app.check(tmp_path, data=site, workers=1)


def test_evaluate_scores_a_plain_folder_of_probabilities(site, tmp_path, caplog):
    predictions = as_probabilities(tmp_path / "pred")
    report = app.evaluate(predictions, labels=site, out=tmp_path / "res", workers=1)
    assert "The maps have 8 bits" in report.read_text()
    assert "3 masks reach beyond their field of view" in caplog.text
    for number, row in pd.read_csv(report.with_name("cases.csv")).iterrows():
        _, true, view = draw_photo(number)
        true, counts = true & view, counts_of(number) * view
        near = ndimage.binary_dilation(true | (counts > 127), iterations=2)
        wrong, doubt = ((counts > 127) != true)[near], np.minimum(counts, 255 - counts)[near]
        assert row["auroc"] == pytest.approx(roc_auc_score(wrong, doubt), abs=1e-12)
        assert row["dice"] == pytest.approx(dice_of(number, in_view=True))


@pytest.mark.slow
def test_pictures_pair_with_prepared_samples_and_a_changed_map_is_scored_again(site, tmp_path):
    prepared = app.prepare(site, out=tmp_path / "site", study="clean", workers=1)
    index = {clean.info.case: clean.name for (clean,) in read_index(prepared / "labels")[1]}
    predictions = in_the_contract(tmp_path / "pred")
    for path in [*predictions.rglob("*.png")]:
        path.rename(path.with_name(index[path.name[:5]] + path.name[5:]))
    expected = [dice_of(number, in_view=True) for number in range(3)]
    rows = app.score(prepared / "labels", predictions, workers=1)["cases"]
    assert sorted(row["dice"] for row in rows) == pytest.approx(sorted(expected))
    assert app.check(predictions, data=prepared / "data", workers=1).startswith("No problem")

    def evaluated():
        report = app.evaluate(predictions, labels=prepared, out=tmp_path / "res", workers=1)
        return pd.read_csv(report.with_name("cases.csv"))

    assert [*(first := evaluated())["dice"]] == pytest.approx(expected)
    save(predictions / f"maps/single/{index['eye00']}-probability-vessel.png", counts_of(0) | 15)
    assert [*(evaluated()["ece"] != first["ece"])] == [True, False, False]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (lambda counts: np.uint8(counts / 2.55), "passes 100"),
        (lambda counts: counts * np.uint16(16), "nothing shows that 65535 stands for 1"),
        (lambda counts: np.dstack([counts, 255 - counts, counts]), "in colour"),
        (lambda counts: np.dstack([counts, counts]), "transparency"),
    ],
)
def test_pictures_of_an_unclear_scale_are_refused(stored, cause, site, tmp_path):
    with pytest.raises(InputError, match=cause):
        app.score(site, as_probabilities(tmp_path, stored), workers=1)


def test_probabilities_are_never_read_as_labels_nor_masks_as_probabilities(site, tmp_path):
    labels = {f"part{value}": value for value in range(1, 121)}
    (task := tmp_path / "task.json").write_text(json.dumps({"channels": "rgb", "labels": labels}))
    predictions = as_probabilities(tmp_path / "pred")
    with pytest.raises(InputError, match="the task has several labels"):
        app.score(save(tmp_path / "a.png", counts_of(0) >> 7), predictions / "eye00.png", task=task)
    for odd, cause in (("eye00", "only 0 and 1"), ("eye01", "eye02.png: it has .* shades")):
        save(predictions / f"{odd}.png", np.uint8(counts_of(0) > 127))
        with pytest.raises(InputError, match=cause):
            app.score(site, predictions, workers=1)


def test_check_names_a_second_and_a_misplaced_picture(site, tmp_path):
    predictions = in_the_contract(tmp_path)
    assert "with maps of probability" in app.check(predictions, labels=site, workers=1)
    save(predictions / "maps/single/eye00-vessel.png", counts_of(0))
    save(predictions / "maps/single/eye01-probability-vessel.tif", counts_of(1))
    save(predictions / "maps/single/eye02-probability-vessel.png", counts_of(2)[:, ::-1])
    faults = "eye00-vessel.png: it would not be read.*holds the same map.*flipped left to right"
    with pytest.raises(InputError, match=f"(?s){faults}"):
        app.check(predictions, data=site, workers=1)


def member(scans, _):
    return special.expit((95 - scans[1:2]) / 15) * (scans[:1] > 100)


def test_masks_of_raw_pictures_are_png_and_those_of_samples_nifti(site, tmp_path):
    for _ in range(2):  # The second run finds its own files.
        out = adapter.predict(site, members=[member], out=tmp_path / "raw", workers=1)
    assert sorted(path.name for path in out.glob("*.*")) == [f"{case}.png" for case in CASES]
    _, true, view = draw_photo(1)
    assert (np.asarray(Image.open(out / "eye01.png")) == true & view).all()
    assert "with maps of probability" in app.check(out, data=site, workers=1)
    prepared = app.prepare(site, out=tmp_path / "site", study="clean", workers=1)
    out = adapter.predict(prepared / "data", members=[member], out=tmp_path / "pred", workers=1)
    assert (len([*out.glob("*.nii.gz")]), [*out.rglob("*.png")]) == (3, [])


@pytest.mark.slow
def test_apply_writes_png_masks_and_sizes_in_the_pixel_size_of_the_task(tmp_path):
    site = write_photos(tmp_path / "site", 4, fov=False)
    (site / "task.yaml").write_text(RGB_TASK + "pixel_mm: 0.5\n")
    predictions = adapter.predict(site, members=[member], out=tmp_path / "pred", workers=1)
    app.evaluate(predictions, labels=site, out=tmp_path / "res", workers=1)
    app.calibrate([tmp_path / "res"], out=tmp_path / "fit", alpha=0.4)
    app.apply(predictions, calibration=tmp_path / "fit", out=(out := tmp_path / "out"), workers=1)
    mask, inner, outer, layers = (
        np.asarray(Image.open(out / f"{name}.png"))
        for name in ("calibrated/eye00", "inner/eye00", "outer/eye00", "regions/eye00-vessel")
    )
    assert (mask == np.asarray(Image.open(predictions / "eye00.png"))).all()
    assert (layers == inner + mask + outer).all()
    assert Image.open(out / "outer/eye00.png").text["Description"].startswith("Outer bound")
    assert pd.read_csv(out / "ranges.csv")["volume_mm2"][0] == mask.sum() / 4
