import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from segrely.app.benchmark.demo_data import demo_size, first_phantom, write_demo
from segrely.app.benchmark.tarballs import unpack
from segrely.app.pipeline.options import model_reader
from segrely.core.task.descriptions import task_of
from segrely.prep.intake.search import find_cases
from segrely.prep.phantoms import PhantomSize
from segrely.schemas.tasks import resolve_task
from tests.carded import write_onnx
from tests.model.stock import FLAT, random_model

SPACING = (3.0, 0.5, 0.75)
TURNED = {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]}


@pytest.mark.parametrize(
    ("median", "labels", "reader", "expected"),
    [
        ([17, 30.4, 41], 2, "SimpleITKIO", (17, 30, 41)),
        ([17, 30.4, 41], 2, "NibabelIOWithReorient", (17, 30, 41)),
        ([20, 512, 512], 2, "NibabelIO", (20, 32, 24)),
        ([5, 30, 41], 100, "NibabelIO", (24, 30, 41)),
        (None, 2, "NibabelIO", (24, 32, 24)),
    ],
    ids=["median", "reoriented", "one-patch", "room-for-labels", "no-median"],
)
def test_nnunet_sees_a_phantom_of_the_planned_size_and_spacing(
    tmp_path, median, labels, reader, expected
):
    dataset = {"labels": {"background": 0, **{f"organ {n}": n for n in range(1, labels + 1)}}}
    planned = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False]}
    planned |= {"spacing": SPACING, "median_image_size_in_voxels": median}
    plans = TURNED | {"image_reader_writer": reader}
    model = random_model(tmp_path / "m", dataset, channels="CT", inputs=1, plans=plans, **planned)
    task = resolve_task(cases=[], read_model=model_reader(model, tmp_path))
    write_demo(tmp_path / "demo.tar.gz", 1, task, demo_size(model, task))
    unpack(tmp_path / "demo.tar.gz", tmp_path / "demo")
    image = nib.load(next(tmp_path.glob("demo/cases/*/*_seg.nii.gz")))
    # nnU-Net's readers reverse the axes, and its preprocessor then transposes them.
    forward = TURNED["transpose_forward"]
    assert image.get_fdata().T.transpose(forward).shape == expected
    assert tuple(image.header.get_zooms()[::-1][axis] for axis in forward) == SPACING
    assert len(np.unique(image.get_fdata())) == labels + 1


def test_a_2d_model_gets_a_phantom_of_as_many_slices_as_its_cases(tmp_path):
    planned = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False]}
    planned |= {"spacing": SPACING[1:], "patch_size": [32, 32], "network": FLAT}
    planned |= {"median_image_size_in_voxels": [30, 41], "channels": "CT", "inputs": 1}
    dataset = {"labels": {"background": 0, "organ": 1}}
    plans = {"original_median_shape_after_transp": [17, 30, 41]}
    model = random_model(tmp_path / "m", dataset, plans=plans, **planned)
    task = resolve_task(cases=[], read_model=model_reader(model, tmp_path))
    write_demo(tmp_path / "demo.tar.gz", 1, task, demo_size(model, task))
    unpack(tmp_path / "demo.tar.gz", tmp_path / "demo")
    image = nib.load(next(tmp_path.glob("demo/cases/*/*_seg.nii.gz")))
    assert (image.shape, image.header.get_zooms()) == ((41, 30, 17), (0.75, 0.5, 0.75))


@pytest.mark.parametrize(
    ("card", "shape", "expected"),
    [
        ({"patch": [20, 30, 40], "spacing": [1, 2, 3]}, None, ((20, 30, 40), (1, 2, 3))),
        ({"patch": [20, 30, 40], "axes": "czyx"}, None, ((40, 30, 20), (1, 1, 1))),
        ({"orientation": "ASR"}, [20, 30, "free"], ((67, 20, 30), (1, 1, 1))),
    ],
)
def test_a_card_gets_a_phantom_of_its_size(tmp_path, card, shape, expected):
    net = write_onnx(tmp_path / "net.onnx", np.ones((1, 1, 1, 1, 1)), shape=shape, **card)
    task = task_of({"channels": ["CT"], "labels": {"organ": 1}}, "task")
    assert demo_size(net, task) == PhantomSize(*expected)


@pytest.mark.parametrize(("channels", "labels"), [(1, 1), (2, 40), (3, 2)])
def test_a_task_of_photographs_gets_pictures_with_every_label(tmp_path, channels, labels):
    names = {f"part {n}": n for n in range(1, labels + 1)}
    task = task_of({"channels": [f"{n}=photo" for n in "abc"[:channels]], "labels": names}, "task")
    net = write_onnx(tmp_path / "net.onnx", np.ones((1, channels, 1, 1)), size=[130, 50])
    write_demo(tmp_path / "demo.tar.gz", 1, task, size := demo_size(net, task))
    unpack(tmp_path / "demo.tar.gz", tmp_path / "demo")
    (case,) = find_cases(tmp_path / "demo/cases", task, references="needed").complete_cases()
    assert np.unique(Image.open(case.reference)).tolist() == [*range(labels + 1)]
    scans = first_phantom(task, size)
    assert (scans.grid.shape, len(scans.channels)) == ((50, 130, 1), channels)


def test_a_2d_model_of_photographs_gets_a_picture_of_its_median_size(tmp_path):
    planned = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False]}
    planned |= {"spacing": [1, 1], "patch_size": [32, 32], "network": FLAT}
    planned |= {"median_image_size_in_voxels": [30, 41], "channels": "grey", "inputs": 1}
    dataset = {"labels": {"background": 0, "organ": 1}, "file_ending": ".png"}
    plans = {"image_reader_writer": "NaturalImage2DIO"}
    model = random_model(tmp_path / "m", dataset, plans=plans, **planned)
    task = resolve_task(read_model=model_reader(model))
    assert first_phantom(task, demo_size(model, task)).grid.shape == (41, 30, 1)
