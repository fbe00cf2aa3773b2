"""A study that stays on the device, against the one that numpy corrupts and scores."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from segrely import app
from segrely.core.image.foreground import cropped
from segrely.core.task.brats import BRATS
from segrely.model.passes.samples import ScanArrays
from segrely.model.resident import corrupted
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.phantoms import make_phantom
from segrely.schemas.study import PRESETS
from tests.helpers import DEMO_ENSEMBLE, rewrite
from tests.model.nnunet.test_results_folders import choose

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_z_scored", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_torch_gives_numpys_voxels_under_the_standard_conditions(is_z_scored, version):
    scans = make_phantom(0, 0, spacing_mm=4.0).scans
    if is_z_scored:
        foreground = scans[0].stored != 0
        scans = [
            replace(s, stored=foreground * (s.values() - s.values()[foreground].mean()))
            for s in scans
        ]
    crop = cropped(scans)
    on_host, for_device = (
        Corrupter(scans, crop, seed=3, version=version, task=BRATS) for _ in range(2)
    )
    draw = None
    for condition in PRESETS["standard"].conditions[1:]:
        (expected, strength), (corruption, known) = (
            on_host.under(condition),
            for_device.for_device(condition),
        )
        draw = draw if corruption.draw is None else torch.tensor(corruption.draw)
        found, change = corrupted(
            ScanArrays.of(crop, torch.device("cpu")), for_device.floors, corruption, draw
        )
        assert torch.equal(found.values, ScanArrays.of(expected, torch.device("cpu")).values), (
            condition
        )
        assert replace(known, change=round(float(change), 6)) == strength


@pytest.mark.parametrize(
    "study",
    [
        {"conditions": ["noise-0.2", "gamma-0.8", "missing-t2f"], "mutual_information": True},
        {"conditions": ["bias-0.8", "thick-9.0"], "voxels": 300, "decisions": "none"},
    ],
)
def test_the_devices_totals_give_the_hosts_tables(cohort, tmp_path, study):
    raw, model = tmp_path / "raw", shutil.copytree(DEMO_ENSEMBLE, tmp_path / "model")
    for case in ("Phantom-00001", "Phantom-00003"):
        shutil.copytree(cohort / case, raw / case)
    second = shutil.copy(raw / case / f"{case}-seg.nii.gz", raw / case / f"{case}-seg2.nii.gz")
    rewrite(second, lambda labels: np.roll(labels, 1, 0))
    # A reference that leaves the brain's box.
    rewrite(
        raw / case / f"{case}-seg.nii.gz",
        lambda a: a + np.pad([[[np.uint8(2)]]], [(0, n - 1) for n in a.shape]),
    )
    for results in model.glob("*/*") if "voxels" in study else ():
        choose(results, [1, 2, 3])
    (tmp_path / "study.yaml").write_text(yaml.dump(study))
    options = {"models": model, "study": tmp_path / "study.yaml", "min_cases": 1}
    host, device = (
        app.study(raw, out=tmp_path / str(each), resident=each, workers=1 + each, **options)
        for each in (False, True)
    )
    assert '"totals"' in device.with_name("timings.json").read_text()
    assert device.read_text() == host.read_text()
    assert len({each.with_name("voxel_counts.npz").read_bytes() for each in (host, device)}) == 1
    volumes = (
        re.findall('"H4sI[^"]*', e.with_name("viewer.html").read_text()) for e in (host, device)
    )
    assert len({tuple(each) for each in volumes} - {()}) == 1
    for table in host.parent.glob("*.csv"):
        found = pd.read_csv(device.with_name(table.name))
        pd.testing.assert_frame_equal(found, pd.read_csv(table), rtol=0, atol=1e-9, obj=table.name)
