"""The keys of nnU-Net's and the Decathlon's `dataset.json`."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from segrely import app
from segrely.core.errors import InputError
from segrely.core.task.descriptions import task_of
from segrely.model.nnunet.heads import read_task_heads
from tests.helpers import save

REGIONS = {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumour": 2}
TRUE = np.repeat([0, 1, 1, 3, 3, 2, 2, 0], 16).reshape(8, 4, 4).astype(np.uint8)


def describe(folder, **keys):
    dataset = {"channel_names": {"0": "CT"}, "labels": REGIONS, **keys}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return dataset


def write_flawless_prediction(root, order):
    """As nnU-Net paints it."""
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    heads = np.array([np.isin(TRUE, labels) for labels in list(REGIONS.values())[1:]], float)
    mask = LabelManager(REGIONS, order).convert_probabilities_to_segmentation(heads)
    save(root / "raw/labelsTr/a.nii.gz", TRUE)
    save(root / "pred/a.nii.gz", mask.astype(np.uint8))
    describe(root / "raw", regions_class_order=[1, 3, 2])
    return describe(root / "pred", regions_class_order=order)


@pytest.mark.parametrize(
    "order", [*map(list, itertools.permutations([1, 2, 3])), [9, 1, 5]], ids=str
)
def test_a_mask_is_read_by_its_models_regions_class_order(tmp_path, order):
    dataset = write_flawless_prediction(tmp_path, order)
    rows = app.score(tmp_path / "raw/labelsTr", tmp_path / "pred", workers=1)["cases"]
    assert [row["dice"] for row in rows] == [1, 1, 1]
    assert read_task_heads(dataset, task_of(dataset, "t"), tmp_path)[0].labels == (1, 3, 2)


def test_evaluate_follows_it_too(tmp_path):
    write_flawless_prediction(tmp_path, [1, 2, 3])
    report = app.evaluate(tmp_path / "pred", labels=tmp_path / "raw/labelsTr", out=tmp_path / "res")
    assert pd.read_csv(report.with_name("cases.csv"))["dice"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("order", [[1, 2, 2], [1, 2], [0, 3, 2]], ids=str)
def test_an_order_that_loses_a_region_stops(tmp_path, order):
    write_flawless_prediction(tmp_path, [1, 3, 2])
    describe(tmp_path / "pred", regions_class_order=order)
    with pytest.raises(InputError, match=r"(?s)regions_class_order.*Set it to \[1, 3, 2\]"):
        app.score(tmp_path / "raw/labelsTr", tmp_path / "pred", workers=1)


def test_only_the_order_of_the_channels_numbers_counts():
    task = task_of({"modality": {"10": "ADC", "2": "T2", "1": "CT"}, "labels": {"a": 1}}, "t")
    assert [channel.name for channel in task.channels] == ["CT", "T2", "ADC"]
