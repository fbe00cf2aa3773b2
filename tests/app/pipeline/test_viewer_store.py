import gzip
import json
import re
import shutil
import zipfile
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrely import app
from segrely.app import adapter
from segrely.app.pipeline.case_store import ViewerStore
from segrely.core.image.boxes import Crop
from segrely.core.task.brats import BRATS
from segrely.core.task.task import Task, TaskChannel
from segrely.metrics.case import viewer_data
from segrely.metrics.case.records import GroundTruth
from segrely.metrics.case.viewer_data import (
    MOST_BYTES,
    Grain,
    ViewerCaseBuilder,
    packed_smooth,
    unpacked_smooth,
)
from segrely.metrics.case.worst_cases import Rank, in_the_running, shown_cases, worst_slice
from segrely.prep.phantoms import write_phantoms
from segrely.report.viewer.page import caveats, viewer_page
from segrely.report.viewer.slices import draw_slice
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.study import PRESETS
from tests.helpers import drawing_figures, volume

SCORE = st.sampled_from([0.1, 0.2, 0.3, 0.4, 0.5])
SCORED = {"predictor": "ensemble", "region_dice": [0.123456] * 3}


def voxels(packed):
    return np.asarray(nib.Nifti1Image.from_bytes(gzip.decompress(packed.tobytes())).dataobj)


def shelved(results):
    folder = results / "local/.work"
    return ViewerStore(folder, [path.stem for path in folder.glob("*.case")]).shown()


@given(st.lists(st.tuples(SCORE, st.integers(0, 1), SCORE), max_size=40))
def test_dropping_cases_on_the_way_loses_none_that_is_shown(scores):
    ranks, kept = [Rank(s[0], s[1:], "clean", str(n)) for n, s in enumerate(scores)], set()
    for rank in ranks:
        kept = in_the_running([*kept, rank])
    assert len(kept) <= 9
    assert shown_cases(list(kept)) == shown_cases(ranks)


def test_the_surest_failure_is_the_one_that_a_case_opens_on():
    labels = np.ones((3, 3, 3), np.uint8)
    builder = ViewerCaseBuilder(
        "a", GroundTruth(Crop(labels), volume(labels).grid), PRESETS["standard"]
    )
    samples = [("clean", 0.9, 0.01), ("blur", 0.1, 0.3), ("bias", 0.4, 0.02), ("noise", 0.8, 0.0)]
    for condition, dice, uncertainty in samples:
        builder.add(condition, Prediction(Crop(labels)), dice, uncertainty, **SCORED)
    assert builder.rank() == Rank(0.9, (0, 0.02), "bias", "a")


def size_of(viewer_case):
    volumes = [file for frame in viewer_case["frames"] for file in frame["volumes"].values()]
    return sum(
        file.size for file in [viewer_case["reference"], *viewer_case["scans"].values(), *volumes]
    )


def case_of_noise(side):
    """Nothing packs worse: the `extended` preset with 16 channels and 100 labels, all noise."""
    channels = tuple(TaskChannel(f"{n:04d}", f"scan {n}") for n in range(16))
    names = {n: f"structure number {n}" for n in range(1, 101)}
    task = Task(channels, names, {name: (n,) for n, name in names.items()})
    study = replace(PRESETS["extended"], task=task)
    noise = Crop(np.random.default_rng(0).integers(256, size=(side,) * 3, dtype=np.uint8))
    labels, maps = Crop(noise.values % 101), {"": Crop(noise.values / np.float32(255))}
    scans = dict.fromkeys(task.roles, noise)
    truth = GroundTruth(labels, volume(noise.values).grid, all_scans=lambda: scans)
    builder, scored = (
        ViewerCaseBuilder("a", truth, study),
        {**SCORED, "region_dice": [0.123456] * 100},
    )
    for condition in study.conditions:
        builder.add(condition.name, Prediction(labels, maps), 0.1, 0.1, **scored)
    return builder.viewer_case(builder.rank()), study, labels.values


def test_a_case_without_room_keeps_every_condition_and_scan_and_says_how_coarse_it_is(monkeypatch):
    monkeypatch.setattr(viewer_data, "MOST_BYTES", 400_000)
    viewer_case, study, labels = case_of_noise(30)
    assert size_of(viewer_case) < 400_000
    assert [frame["condition"] for frame in viewer_case["frames"]] == [
        c.name for c in study.conditions
    ]
    assert tuple(viewer_case["scans"]) == study.task.roles
    assert (voxels(viewer_case["frames"][-1]["volumes"]["mask"]) == labels[::2, ::2, ::2]).all()
    (said,) = caveats(viewer_case, study.task)
    assert "the masks show one voxel in 2 along each axis" in said


@pytest.mark.slow
def test_pure_noise_stays_within_the_size():
    viewer_case, study, _ = case_of_noise(160)
    assert size_of(viewer_case) < MOST_BYTES
    # The largest page: six cases, each padded to the limit.
    viewer_case["padding"] = np.zeros(MOST_BYTES - size_of(viewer_case), np.uint8)
    with drawing_figures():
        assert (
            30e6 < len(viewer_page({"All": [viewer_case] * 6}, study.task, synthetic=False)) < 40e6
        )


def test_a_case_is_stored_again_once_worse_ones_have_left(tmp_path):
    references, masks = tmp_path / "references", tmp_path / "masks"
    for folder in (references, masks):
        folder.mkdir()
    for number in range(8):
        for folder, length in ((references, 10), (masks, 2 + number)):
            labels = np.zeros((12, 6, 6), np.uint8)
            labels[:length, 1:4, 1:4] = 3
            nib.save(nib.Nifti1Image(labels, np.eye(4)), folder / f"case{number}.nii.gz")

    def shown():
        options = {"scheme": "brats2023", "pred_scheme": "brats2023", "workers": 1}
        app.evaluate(masks, labels=references, out=tmp_path / "out", **options)
        return [
            viewer_case["case"][-1]
            for viewer_cases in shelved(tmp_path / "out")
            for viewer_case in viewer_cases
        ]

    assert shown() == list("012")
    assert len(list(tmp_path.glob("out/local/.work/*.film"))) == 6
    for path in tmp_path.glob("*/case[0-4].nii.gz"):
        path.unlink()
    (masks / "case7.nii.gz").unlink()
    (tmp_path / "out/local/cases.csv").unlink()
    assert shown() == list("756")
    assert len(list(tmp_path.glob("out/local/.work/*.case"))) == 3


def test_all_of_many_conditions_are_kept():
    labels = np.ones((3, 3, 3), np.uint8)
    builder = ViewerCaseBuilder(
        "a", GroundTruth(Crop(labels), volume(labels).grid), PRESETS["standard"]
    )
    for number in range(50):
        builder.add(str(number), Prediction(Crop(labels)), 0.9 * (number != 45), **SCORED)
    assert builder.rank().condition == builder.rank_by_stability().condition == "45"
    frames = builder.viewer_case(builder.rank())["frames"]
    assert [frame["condition"] for frame in frames] == list(map(str, range(50)))


@pytest.mark.parametrize("grain", [Grain(), Grain(4), Grain(2, 2), Grain(4, 3)])
def test_a_packed_scan_is_within_its_grain_of_the_scan(grain):
    scan = np.random.default_rng(0).integers(256, size=(7, 8, 9), dtype=np.uint8)
    back = unpacked_smooth(packed_smooth(scan, grain), scan.shape, grain)
    kept = (slice(None, None, grain.stride),) * 3
    assert back.shape == scan.shape
    error = back[kept] - np.minimum(scan[kept], 256 - grain.unit).astype(int)
    assert np.abs(error).max() <= grain.unit / 2
    assert back[0, 0, 5] == back[0, 0, {1: 5, 2: 4, 3: 6}[grain.stride]]


def test_a_mask_outside_the_pictures_is_counted():
    foreground, mask = np.zeros((2, 20, 5, 5), np.uint8)
    foreground[:5], mask[6:10, 0, 0] = 1, 1
    inside = Crop(foreground).trimmed()
    builder = ViewerCaseBuilder(
        "a", GroundTruth(inside, volume(mask).grid, inside), PRESETS["clean"]
    )
    builder.add("clean", Prediction(Crop(mask)), 0.0, **SCORED)
    (frame,) = builder.viewer_case(builder.rank())["frames"]
    assert (voxels(frame["volumes"]["mask"]).sum(), frame["outside"]) == (1, 3)


def test_prepared_labels_show_every_scan_beside_their_data_and_else_name_what_they_lack(tmp_path):
    write_phantoms(tmp_path / "raw", 1, seed=0, spacing_mm=6.0)
    app.prepare(tmp_path / "raw", out=tmp_path / "site", study="clean", workers=1)
    adapter.predict(
        tmp_path / "site/data",
        members=[lambda scans, _: np.stack([0.9 * (scans[3] > scans[3].max() / 2)] * 3)],
        out=tmp_path / "pred",
    )

    def viewer_case(name):
        app.evaluate(tmp_path / "pred", labels=tmp_path / "site", out=tmp_path / name, workers=1)
        page = (tmp_path / name / "local/viewer.html").read_text()
        return json.loads(re.search('id="data">(.*?)</script>', page)[1])["films"][0]

    whole = viewer_case("whole")
    assert (set(whole["scans"]), whole["omissions"]) == (set(BRATS.roles), [])
    (t1,), (t2,) = (tmp_path.glob(f"site/data/*/*-{role}.nii.gz") for role in ("t1n", "t2w"))
    for name, spoil in [
        ("other", lambda: shutil.copy(t1, t2)),
        ("absent", lambda: shutil.rmtree(tmp_path / "site/data")),
    ]:
        spoil()
        partial = viewer_case(name)
        assert partial["scans"] == {role: whole["scans"][role] for role in ("t1c", "t2f")}
        assert partial["omissions"][0].startswith("Not available: T1, T2.")


def test_a_case_in_another_format_is_made_again(tmp_path):
    labels = np.ones((3, 3, 3), np.uint8)
    builder = ViewerCaseBuilder(
        "a", GroundTruth(Crop(labels), volume(labels).grid), PRESETS["clean"]
    )
    builder.add("clean", Prediction(Crop(labels)), 0.5, **SCORED)
    store, finished = ViewerStore(tmp_path, ["key"]), {"key": builder.rank()}
    store.offer("key", builder.rank(), builder)
    assert store.lacking(finished) == []
    with zipfile.ZipFile(tmp_path / "key.film") as archive:
        rank = archive.read("rank")
    with zipfile.ZipFile(tmp_path / "key.film", "w") as archive:
        archive.writestr("rank", rank)
        archive.writestr("film", b"")
    assert store.lacking(finished) == ["key"]


def test_a_still_picture_names_the_colour_of_each_label_in_it():
    reference, mask = np.zeros((2, 9, 9, 1), np.uint8)
    reference[1:4, 1:4], mask[5:8, 5:8] = 2, 3
    picture = worst_slice(Crop(reference), volume(mask).grid, Prediction(Crop(mask)), {})
    figure = draw_slice(picture, BRATS, heading="a $case$")
    (legend,), drawn = figure.legends, np.asarray(figure.axes[0].images[0].get_array())
    assert [text.get_text() for text in legend.get_texts()] == ["oedema", "enhancing"]
    for patch, pixel in zip(legend.get_patches(), (drawn[2, 2], drawn[6, 15]), strict=True):
        assert pixel == pytest.approx(0.7 * 255 * np.array(patch.get_facecolor()[:3]), abs=1)
    assert figure.texts[0].get_text() == "a $case$"
