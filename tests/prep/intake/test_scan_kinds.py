"""A channel's kind, against its voxels."""

import json
import re

import numpy as np
import pytest
from scipy import ndimage

from segrely import app
from segrely.core.errors import InputError
from segrely.core.task.descriptions import task_of
from segrely.schemas.tasks import read_task, require_same_outputs
from tests.helpers import load, open_cohort, save

SHAPE = (30, 28, 12)
RADIUS = np.hypot(*(np.indices(SHAPE)[:2] - 14.0))
BODY = RADIUS < 9


def scan(name, seed=0):
    noise = np.random.default_rng(seed).normal(0, 1, SHAPE)
    ct, mr = np.where(BODY, 40, -1000) + 12 * noise, np.abs(np.where(BODY, 600, 0) + 20 * noise)
    return {
        "ct": ct,
        "padded ct": np.where(RADIUS < 13, ct, -3024),
        "clipped ct": ct.clip(-175, 250),
        "windowed ct": ct.clip(-160, 240) + 161,
        "unscaled ct": ct + 1100,
        "mr": mr,
        "padded mr": np.where(RADIUS < 13, mr, -32768),
        "ringing mr": ndimage.shift(BODY * mr, 0.1, order=3, mode="nearest"),
        "ringing pet": ndimage.shift(BODY * mr * 20, 0.4, order=3, mode="nearest"),
        "z-scored mr": (mr - mr.mean()) / mr.std(),
        "pet": np.where(BODY, 1.5, 0.01) * np.exp(0.2 * noise),
    }[name].astype(np.float32)


def write(root, channels, *cases):
    for number, names in enumerate(cases):
        for place, name in enumerate(names):
            save(root / f"imagesTr/c{number}_{place:04d}.nii.gz", scan(name, 9 * number + place))
        save(root / f"labelsTr/c{number}.nii.gz", (RADIUS < 4).astype(np.uint8))
    dataset = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, "organ": 1}}
    (root / "dataset.json").write_text(json.dumps(dataset))
    return root


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "ct") for name in ("CT", "ct_arterial", "CBCT", "CTres")),
        *((name, "pet") for name in ("PET", "PT", "SUV", "fdg-pet", "CT=pet", {"CT": "PET"})),
        *((name, "mr") for name in ("T2", "zscore", "dixon_opt", "PET=mr", "rectum")),
    ],
    ids=repr,
)
def test_a_kind_is_stated_or_else_named(name, kind):
    assert task_of({"channels": [name], "labels": {"a": 1}}, "t").channels[0].kind == kind


@pytest.mark.parametrize(
    ("channel", "fitting", "others"),
    [
        ("CT", ["ct", "padded ct", "clipped ct"], ["pet", "mr", "padded mr", "windowed ct"]),
        ("CT", ["ct"], ["unscaled ct", "z-scored mr", "ringing pet", "ringing mr"]),
        ("zscore", ["mr", "padded mr", "ringing mr", "z-scored mr"], ["ct", "padded ct"]),
        ("PET", ["pet"], ["padded ct", "clipped ct"]),
    ],
)
def test_each_case_that_contradicts_the_kind_stops_the_run(tmp_path, channel, fitting, others):
    raw = write(tmp_path, [channel], *([name] for name in fitting + others))
    with pytest.raises(InputError, match="Hounsfield units") as stop:
        open_cohort(raw, task=read_task(raw))
    assert f"holds for {len(others)} of the {len(fitting + others)} cases" in str(stop.value)
    kept = open_cohort(raw, task=read_task(raw), skip_bad=True)
    assert [case.info.case for case in kept] == [f"c{n}" for n in range(len(fitting))]
    (raw / "site.yaml").write_text("accept: [scan_kind]")
    assert len(open_cohort(raw, task=read_task(raw))) == len(fitting + others)


def test_the_offered_line_gives_pet_its_own_noise_under_the_models_name(tmp_path):
    raw = write(tmp_path / "raw", ["CT", "CT"], ["padded ct", "pet"])
    (study := tmp_path / "study.yaml").write_text("conditions: [noise-0.1]")
    with pytest.raises(InputError) as stop:
        app.prepare(raw, out=tmp_path / "site", study=study, workers=1)
    (raw / "task.yaml").write_text(re.search("PET, give `(.*?)`", str(stop.value))[1])
    app.prepare(raw, out=tmp_path / "site", study=study, workers=1)
    pet = scan("pet", 1)
    spreads = sorted((load(p) - pet).std() for p in tmp_path.glob("site/data/*/*_0001.nii.gz"))
    assert spreads == pytest.approx([0, 0.1 * pet.std()], rel=0.03)
    require_same_outputs(raw, read_task(raw / "dataset.json"), read_task(raw / "task.yaml"))


def test_swapped_channels_are_named_as_such(tmp_path):
    raw = write(tmp_path, ["CT", "PET"], ["pet", "ct"])
    with pytest.raises(InputError, match="not swapped"):
        open_cohort(raw, task=read_task(raw))


def test_a_model_with_other_names_is_refused_with_a_line_that_it_takes(tmp_path):
    def task(channels):
        return task_of({"channels": channels, "labels": {"a": 1}}, "t")

    with pytest.raises(InputError, match=r"`channels: \[CT=ct, CT=pet\]`"):
        require_same_outputs(tmp_path, task(["CT", "CT"]), task(["CT", "PET"]))
    require_same_outputs(tmp_path, task(["CT", "CT"]), task(["CT=ct", "CT=pet"]))
