"""Folders of 2-D images as cohorts: layouts, tasks, fields of view, and stray screenshots."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from segrely import app
from segrely.app.pipeline.options import cohort_and_study
from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.core.task.descriptions import differences, document_of, task_of
from segrely.prep.intake.cohort import examine_cohort
from segrely.schemas.tasks import resolve_task
from tests import helpers
from tests.photos import draw_photo, save, write_photos

NAMES = ["a1", "b2", "c3"]
DRAWN = [draw_photo(seed) for seed in range(3)]


def opened(root, labels=None, references="needed", **options):
    cohort, _ = cohort_and_study(root, labels, **options)
    return examine_cohort(cohort, 1, references).accept()


def write(root, *templates):
    """Write each case's image, reference, field of view and second rater, as far as named."""
    for name, (rgb, vessels, view) in zip(NAMES, DRAWN, strict=True):
        for template, pixels in zip(templates, (rgb, vessels, view, vessels[::-1]), strict=False):
            if template:
                save(root / template.format(name), pixels)
    return root


def assert_as_drawn(cases, *, has_view=False, has_second=False):
    assert len(cases) == len(DRAWN)
    for raw, (rgb, vessels, view) in zip(cases, DRAWN, strict=True):
        case, view = raw.load(), view | (not has_view)
        scans = np.dstack([scan.values() for scan in case.scans]).swapaxes(0, 1)
        assert np.array_equal(scans, rgb * view[..., None])
        assert np.array_equal(case.reference.stored[..., 0].T, vessels & view)
        assert [*case.further_raters] == [2] * has_second
        if has_second:
            assert np.array_equal(case.further_raters[2].stored[..., 0].T, vessels[::-1] & view)


@pytest.mark.parametrize(
    "templates",
    [
        ("images/{}.png", "labels/{}.png"),
        ("Images/{}.TIF", "Masks/{}_mask.gif"),
        ("img/train/{}.bmp", "annotations/train/{}.png", "FOV/{}_mask.png"),
        ("images/{}.png", "1st_manual/{}.png", "field_of_view/{}.png", "2nd_manual/{}.png"),
        ("{}.png", "{}_mask.png", "{}_fov.png", "{}_seg2.png"),
        ("{}/image.ppm", "{}/mask.png", "{}/fov.png"),
        ("imagesTr/{}_0000.png", "labelsTr/{}.png"),
    ],
    ids=" ".join,
)
def test_each_layout_opens_with_no_task_file(tmp_path, templates, caplog):
    cases = opened(write(tmp_path, *templates))
    assert [case.info.case for case in cases] == NAMES
    assert cases[0].files.task.labels == {1: "foreground"}
    assert_as_drawn(cases, has_view=len(templates) > 2, has_second=len(templates) > 3)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("folder", ["drawn", "labels2", "../elsewhere"])
def test_any_folder_may_be_given_as_the_labels(tmp_path, folder):
    root = write(tmp_path / "raw", "images/{}.png", folder + "/{}.png", "fov/{}.png")
    assert_as_drawn(opened(root, root / folder), has_view=True)


@pytest.mark.parametrize("templates", [("{}.png", "{}_mask.png"), ("images/{}.png", "gt/{}.png")])
def test_a_container_may_see_one_folder_as_data_and_as_labels(tmp_path, templates):
    roots = (write(tmp_path / name, *templates) for name in ("data", "labels"))
    assert_as_drawn(opened(*roots))


def test_numbers_of_cases_are_not_taken_for_channels(tmp_path):
    for number, (rgb, vessels, _) in enumerate(DRAWN):
        save(tmp_path / f"images/eye_000{number}.png", rgb)
        save(tmp_path / f"labels/eye_000{number}.png", vessels)
    assert_as_drawn(opened(tmp_path))


def describe(root, names, ending=".png"):
    channels, labels = dict(enumerate(names)), {"background": 0, "vessel": 1}
    dataset = {"channel_names": channels, "labels": labels, "file_ending": ending}
    root.mkdir(exist_ok=True)
    (root / "dataset.json").write_text(json.dumps(dataset))
    return root / "dataset.json"


@pytest.mark.parametrize("is_split", [False, True])
def test_nnunets_layout_gives_what_its_own_reader_does(tmp_path, is_split):
    reader = pytest.importorskip("nnunetv2.imageio.natural_image_reader_writer").NaturalImage2DIO()
    describe(tmp_path, ["rgb_to_0_1"] * 3)
    for name, (rgb, vessels, _) in zip(NAMES, DRAWN, strict=True):
        for number, pixels in enumerate(np.moveaxis(rgb, 2, 0) if is_split else [rgb]):
            save(tmp_path / f"imagesTr/{name}_000{number}.png", pixels)
        save(tmp_path / f"imagesTr/{name}_0000.jpg", rgb)
        save(tmp_path / f"labelsTr/{name}.png", vessels.astype(np.uint8))
    assert_as_drawn(cases := opened(tmp_path))
    theirs, _ = reader.read_images(sorted(map(str, tmp_path.glob("imagesTr/a1*.png"))))
    assert np.array_equal([scan.values().T for scan in cases[0].load().scans], theirs)


AS_PUBLISHED = {
    "drive": ("images/{}_test.tif", "1st_manual/{}_manual1.gif", "mask/{}_test_mask.gif"),
    "stare": ("stare-images/im{}.ppm", "labels-ah/im{}.ah.ppm", "masks/mask_{}.png"),
    "chase": ("images/Im_{}.png", "labels1/Im_{}_1stHO.png", "masks/mask_{}.png"),
}


@pytest.mark.parametrize("site", AS_PUBLISHED)
def test_published_layouts_open_with_the_line_that_is_offered(tmp_path, site, caplog):
    templates = AS_PUBLISHED[site] + ("labels2/Im_{}_2ndHO.png",) * (site == "chase")
    write(tmp_path, *templates)
    for folder, template in zip(("Images", "Labels", "Masks"), templates, strict=False):
        shutil.copytree(tmp_path / template.split("/")[0], tmp_path / "Fold_1" / folder)
    with pytest.raises(InputError, match="do not tell which masks") as stop:
        opened(tmp_path, skip_bad=True)
    (tmp_path / "site.yaml").write_text(stop.value.fix.splitlines()[-1].strip())
    assert_as_drawn(opened(tmp_path), has_view=True, has_second=site == "chase")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_field_of_view_is_never_taken_for_the_reference(tmp_path):
    root = write(tmp_path / "raw", "images/{}.png", "", "masks/{}.png")
    masks = write(tmp_path / "out", "", "{}.png")
    with pytest.raises(InputError, match="seems to be the field of view"):
        opened(root, skip_bad=True)
    with pytest.raises(InputError, match="seems to be the field of view"):
        app.evaluate(masks, labels=root / "masks", out=tmp_path / "results")
    (root / "site.yaml").write_text("accept: [large_references]")
    assert len(opened(root)) == 3
    with pytest.raises(InputError, match='fov: "masks/'):
        opened(write(root, "", "labels/{}.png"))


@pytest.mark.parametrize(("folder", "given"), [("masks", "."), ("fov", "images")])
def test_an_unread_field_of_view_stops_its_own_cohort(tmp_path, folder, given, caplog):
    write(tmp_path, "images/{}.png", "", folder + "/{}.png")
    if given == ".":
        with pytest.raises(InputError, match=r"accept: \[unread_field_of_view\]"):
            opened(tmp_path, references="unread")
        (tmp_path / "site.yaml").write_text("accept: [unread_field_of_view]")
    assert len(opened(tmp_path / given, references="unread")) == 3
    assert "seems to be a field of view, and is not read" in caplog.text


@pytest.mark.parametrize(
    ("path", "pixels", "cause"),
    [
        ("fov/b2.png", None, "has no field of view"),
        ("fov/b2.png", ~DRAWN[1][2], "only the image's rim"),
        ("fov/b2.png", DRAWN[1][2] & False, "is empty"),
        ("fov/b2.png", DRAWN[1][2] * np.uint8(9), "Save a field of view with white"),
        ("fov/b2.png", DRAWN[1][2][1:], "its size"),
        ("labels/b2.png", ~DRAWN[1][2], "outside the field of view"),
        ("labels/b2.png", DRAWN[1][1] * np.uint8(128), "holds the value 128"),
        ("labels/b2.png", None, "has no reference"),
        ("images/b2.png", DRAWN[1][0] * 0, "all black"),
        ("images/b2.png", DRAWN[0][0], "duplicate of a1"),
        ("images/b2.tif", DRAWN[1][0], "has a second image"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_case_is_one_problem_in_the_words_of_pictures(tmp_path, path, pixels, cause):
    write(tmp_path, "images/{}.png", "labels/{}.png", "fov/{}.png")
    (tmp_path / path).unlink() if pixels is None else save(tmp_path / path, pixels)
    with pytest.raises(InputError, match=cause) as stop:
        opened(tmp_path)
    assert not any(word in str(stop.value) for word in ("problems", "voxel", " mm", ".nii"))
    assert len(opened(tmp_path, skip_bad=True)) == 2


def test_no_check_of_volumes_fires_on_plain_or_odd_pictures(tmp_path, caplog):
    wide = np.tile(DRAWN[0][0], (1, 42, 1))
    images = [wide * np.uint8([1, 0, 0]), wide * np.uint8([1, 1, 0]), wide[..., 1]]
    images.append(wide[..., 1].astype(np.float32) * 9 - 1000)
    for number, image in enumerate(images):
        save(tmp_path / f"images/{number}.tif", image)
        save(tmp_path / f"labels/{number}.png", np.tile(DRAWN[0][1], (1, 42)))
    assert len(opened(tmp_path)) == 4
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_two_eyes_of_a_patient_count_as_one(tmp_path):
    for seed, name in enumerate(["Im_01L", "Im_01R", "12_left", "12_right", "13_left", "13_right"]):
        save(tmp_path / f"{name}.png", draw_photo(seed)[0])
    patients = [case.info.patient for case in opened(tmp_path, references="unread")]
    assert patients == ["12", "12", "13", "13", "Im_01", "Im_01"]


@pytest.mark.parametrize(
    ("channels", "count"),
    [("rgb", 3), (["R", "G", "B"], 3), (["red", "green", "blue"], 3), ("grey", 1), (["Gray"], 1)],
)
def test_a_task_of_pictures_needs_no_word_for_their_kind(tmp_path, channels, count):
    task = task_of({"channels": channels, "labels": {"vessel": 1}}, "task")
    assert [channel.kind for channel in task.channels] == ["photo"] * count
    assert task_of(document_of(task), "stored") == task
    model = task_of(json.loads(describe(tmp_path, ["zscore"] * count).read_text()), "model")
    assert model.is_of_photos
    assert not list(differences(task, model))


def test_only_pictures_make_other_names_a_task_of_pictures(tmp_path):
    assert not task_of(
        json.loads(describe(tmp_path, "RGB", ".nii.gz").read_text()), ""
    ).is_of_photos
    assert not task_of({"channels": ["grey=mr"], "labels": {"a": 1}}, "").is_of_photos
    with pytest.raises(InputError, match="mixes photographs"):
        task_of({"channels": ["G=photo", "CT=ct"], "labels": {"a": 1}}, "")
    root = write_photos(tmp_path / "raw", grey=True, task=False)
    (file := tmp_path / "own.yaml").write_text("channels: [CT]\nlabels: {a: 1}")
    assert resolve_task(file, cases=[root]).is_of_photos
    assert resolve_task(cases=[shutil.copy(file, root / "task.yaml").parent]).is_of_photos


def test_grey_that_is_saved_in_colour_is_grey(tmp_path):
    root = write_photos(tmp_path, grey=True, task=False)
    before = [case.fingerprint for case in opened(root)]
    for path in root.glob("*/*.png"):
        Image.open(path).convert("RGB").save(path)
    assert [case.fingerprint for case in opened(root)] == before
    assert len(resolve_task(cases=[root]).channels) == 1


def test_a_task_of_pictures_refuses_volumes(tmp_path):
    for name in ("imagesTr/a_0000", "labelsTr/a"):
        helpers.save(tmp_path / f"{name}.nii.gz", np.ones((4, 4, 4), np.uint8))
    (tmp_path / "task.yaml").write_text("channels: grey\nlabels: {a: 1}")
    with pytest.raises(InputError, match="this is a volume"):
        opened(tmp_path)


@pytest.mark.parametrize("other", ["a.nii.gz", "a.mhd", "1.dcm", "all.zip"])
def test_a_screenshot_beside_volumes_is_no_cohort(tmp_path, other):
    save(tmp_path / "screenshot.png", DRAWN[0][0])
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / other).touch()
    assert resolve_task(cases=[tmp_path]) is BRATS


def test_patterns_may_leave_out_a_second_rater(tmp_path):
    root = write(
        tmp_path, "images/{}_a.png", "first/{}_b.png", "view/{}.png", "2nd_manual/{}_c.png"
    )
    (root / "site.yaml").write_text("patterns: {image: images/*_a, seg: first/*_b, fov: view/*}")
    assert_as_drawn(opened(root), has_view=True)
