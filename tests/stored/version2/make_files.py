"""Writes `files/`, from phantoms and through the public API alone.

Run `python -m tests.stored.version2.make_files` with commit cd37583 on the path. What other
code writes proves nothing, so never run it to make a test pass.
"""

import json
import os
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import pandas as pd

from segrely import app
from segrely.app import benchmark
from segrely.prep.phantoms import write_phantoms
from tests.app.conversion import hospital
from tests.stored.programs import cube
from tests.stored.unpacking import ARCHIVE, copy_demo_ensemble
from tests.stored.version1.make_files import STAND_IN_ENGINE

FILES = Path(__file__).with_name("files")

TYPED = {
    "study.yaml": """\
conditions: [bias-0.8, motion-4, spike-0.5, misalign-4]
seed: 3
groups: [old, new]
min_cases: 2
calibration_curves: true
""",
    "organ.yaml": """\
conditions: [noise-0.2, bias-0.8, misalign-2]
draws: {bias-0.8: 2}
min_cases: 2
""",
    "sites.csv": """\
file,site,model
lyon/submission.yaml,lyon,pair
lagos/submission.yaml,lagos,pair
oslo/submission.yaml,oslo,pair
lyon-third/submission.yaml,lyon,third
compared/comparison.yaml,lyon,
""",
}
ORGAN = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "rim": 1, "core": 2}}
SITES, PATIENTS = {"lyon": 7, "lagos": 8, "oslo": 9}, 10
CPU = {"device": "cpu"}
# Left outside the archive, since people read and edit them.
UNPACKED = (*TYPED, "kit/kit.json", "kit/*/workspace/parameters.yaml")
# Large, or holding the paths of the machine, and read by no command.
LEFT_OUT = ("bin", "pair", "third", "scratch", "kit/upload", "**/figures", "**/tables", "**/*.html")
LEFT_OUT += ("raw-lagos", "raw-oslo", "**/*.film", "site-paper/data", "site-standard/data")
# One store of each kind is enough.
LEFT_OUT += tuple(
    f"{name}/local/.work" for name in (*SITES, "lyon-third", "paper", "organ/results")
)


def write_cohorts():
    for name, seed in SITES.items():
        write_phantoms(raw := Path(f"raw-{name}"), PATIENTS, seed=seed, spacing_mm=8.0)
        rows = (f"Phantom-{n:05d},p{n},{'old' if n % 2 else 'new'}\n" for n in range(PATIENTS))
        (raw / "cohort.csv").write_text("case,patient,group\n" + "".join(rows))
    write_phantoms(Path("raw"), 2, seed=10, spacing_mm=8.0)


def run_three_steps():
    """`site`, `predictions` and `results` are of the two cases in `raw`."""
    app.prepare("raw", out="site", study="study.yaml")
    cube(
        "prep statistics --data_path=site/data --labels_path=site/labels "
        "--parameters_file=study.yaml --output_path=statistics.yaml"
    )
    app.predict("site/data", models="pair", out="predictions", study="study.yaml", **CPU)
    app.evaluate("predictions", labels="site/labels", out="results")
    # Their labels hold each sample's name and checksum.
    for preset in ("paper", "standard"):
        app.prepare("raw/Phantom-00000", out=f"site-{preset}", study=preset)
    app.study("raw", models="third", out="studied", study="study.yaml", **CPU)


def run_federation():
    """Three sites of ten patients. One of oslo's masks under `bias-0.8` is missing."""
    for out, model in (("lyon", "pair"), ("lagos", "pair"), ("lyon-third", "third")):
        app.study(f"raw-{out.split('-')[0]}", models=model, out=out, study="study.yaml", **CPU)
    site = app.prepare("raw-oslo", out="scratch/site", study="study.yaml")
    masks = app.predict(site / "data", models="pair", out="scratch/p", study="study.yaml", **CPU)
    lost = pd.read_csv(site / "labels/samples.csv").query("condition == 'bias-0.8'")["sample"].min()
    (masks / f"{lost}.nii.gz").unlink()
    app.evaluate(masks, labels=site / "labels", out="oslo")
    app.study("raw", models="pair", out="paper", study="paper", min_cases=2, **CPU)
    app.compare(["lyon", "lyon-third"], out="compared", names=["pair", "third"])
    app.pool(manifest="sites.csv", out="pooled", alpha=0.2)
    app.pool([f"{site}/results.yaml" for site in SITES], out="pooled-results", alpha=0.2)
    gaps = {
        "groups": app.gap("lyon", source_group="old", target_group="new"),
        "sites": app.gap("lyon/results.yaml", "lagos/results.yaml", condition="bias-0.8"),
    }
    Path("gaps.json").write_text(json.dumps(gaps))


def run_deployment():
    app.calibrate("lyon", out="calibration", alpha=0.2, good_dice=0.2)
    options = {"models": "pair", "calibration": "calibration", "study": "quick"}
    app.audit("raw", out="audited", false_alarms=0.2, **options, **CPU)
    app.apply("audited/predictions", calibration="calibration", out="applied")
    app.flag("audited/predictions", calibration="calibration", out="flags.csv", false_alarms=0.2)


def run_another_task():
    """Two MR channels, stored in RAS order. The masks are thresholds of the second."""
    for folder in ("raw/imagesTr", "raw/labelsTr", "masks"):
        Path("organ", folder).mkdir(parents=True)
    Path("organ/raw/dataset.json").write_text(json.dumps(ORGAN | {"file_ending": ".nii.gz"}))
    for number in range(2):
        random = np.random.RandomState(number)
        radius = np.linalg.norm(np.indices((14, 12, 10)) - random.uniform(4, 6, (3, 1, 1, 1)), 2, 0)
        labels = (radius < 4).astype(np.uint8) + (radius < 2.5)
        arrays = {f"labelsTr/organ_{number}": labels}
        for channel in range(2):
            scan = 200 + 100.0 * labels + random.normal(0, 10, labels.shape)
            arrays[f"imagesTr/organ_{number}_000{channel}"] = scan.astype(np.int16)
        for name, array in arrays.items():
            nib.save(nib.Nifti1Image(array, np.diag([1.0, 1, 2, 1])), f"organ/raw/{name}.nii.gz")
    app.prepare("organ/raw", out="organ/site", study="organ.yaml")
    for path in Path("organ/site/data").glob("*/*_0001.nii.gz"):
        image = nib.load(path)
        mask = np.digitize(image.get_fdata(), (250, 350)).astype(np.uint8)
        nib.save(nib.Nifti1Image(mask, image.affine), f"organ/masks/{path.parent.name}.nii.gz")
    app.evaluate("organ/masks", labels="organ/site/labels", out="organ/results")


def run_conversion():
    head, spacing_mm = hospital.phantom_head(spacing_mm=8.0), (8, 8, 8)
    study = hospital.write_study(Path("hospital/pacs/study"), head, spacing_mm)
    for name, array in (("brain_mask", "brain"), ("tumour-seg", "seg")):
        hospital.save_native(study / f"{name}.nii.gz", *head.native("t1c", spacing_mm, array))
    with chdir("hospital"):
        app.convert("pacs", out="raw", atlas=head.save_atlas(Path("atlas.nii.gz")), workers=1)
    # The key names the export's folder in full. No other file is edited.
    key = Path("hospital/raw-key.csv")
    key.write_bytes(key.read_bytes().replace(os.fsencode(Path.cwd()), b""))


def build_kit():
    Path("bin").mkdir()
    Path("bin/podman").write_text(STAND_IN_ENGINE)
    Path("bin/podman").chmod(0o755)
    os.environ["PATH"] = str(Path("bin").resolve())
    benchmark.build(models="pair", out="kit", study="study.yaml", demo_cases=1, engine="podman")


def run_program():
    for name, text in TYPED.items():
        Path(name).write_text(text)
    copy_demo_ensemble(".")
    run_another_task()
    run_conversion()
    write_cohorts()
    run_three_steps()
    run_federation()
    run_deployment()
    build_kit()


def store(work):
    for path in [path for pattern in LEFT_OUT for path in work.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    shutil.rmtree(FILES, ignore_errors=True)
    for path in [path for pattern in UNPACKED for path in work.glob(pattern)]:
        (FILES / path.relative_to(work)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, FILES / path.relative_to(work))
    with tarfile.open(FILES / ARCHIVE, "w:xz") as archive:
        for path in sorted(path for path in work.rglob("*") if path.is_file()):
            if any(os.fsencode(place) in path.read_bytes() for place in (work, sys.prefix)):
                sys.exit(f"{path} holds a path of this machine")
            # A fresh entry has no owner and no time.
            entry = tarfile.TarInfo(path.relative_to(work).as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        with chdir(scratch):
            run_program()
        store(Path(scratch))
