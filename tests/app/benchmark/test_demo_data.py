import nibabel as nib
import numpy as np
import pytest

from segrely.app.benchmark.demo_data import write_demo
from segrely.app.benchmark.tarballs import unpack
from segrely.app.pipeline.options import model_reader
from segrely.model.nnunet.folders import find_checkpoints
from segrely.schemas.tasks import resolve_task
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
    write_demo(tmp_path / "demo.tar.gz", 1, task, find_checkpoints([model]))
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
    write_demo(tmp_path / "demo.tar.gz", 1, task, find_checkpoints([model]))
    unpack(tmp_path / "demo.tar.gz", tmp_path / "demo")
    image = nib.load(next(tmp_path.glob("demo/cases/*/*_seg.nii.gz")))
    assert (image.shape, image.header.get_zooms()) == ((41, 30, 17), (0.75, 0.5, 0.75))
