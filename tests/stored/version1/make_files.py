"""Writes `files/`, from phantoms and through the public API alone.

Run `python -m tests.stored.version1.make_files` with commit a791722 on the path. What other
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

from segrely import app
from segrely.app import benchmark
from segrely.prep.phantoms import write_phantoms
from tests.stored.programs import cube
from tests.stored.unpacking import ARCHIVE, copy_demo_ensemble

FILES = Path(__file__).with_name("files")

TYPED = {
    "study.yaml": """\
preset: quick
conditions: [bias-0.8]
seed: 3
convention: brats2023
predictors: [single, ensemble]
mutual_information: true
voxels: all
decisions: minimum
budgets: [0.05, 0.2]
failed_below: 0.6
groups: [old, new]
min_cases: 2
""",
    "every-kind.yaml": """\
conditions: [noise-0.1, bias-0.8, blur-1.0, gamma-1.25, rician-0.5, motion-4, ghosting-0.2,
             spike-0.5, thick-20, misalign-4, rangenoise-0.02, missing-t1c]
draws: {bias-0.8: 2}
voxels: 20000
decisions: full
""",
    "plain.yaml": "preset: clean\ndecisions: none\ngroups: [old, new]\nmin_cases: 2\n",
    "cluster.yaml": """\
account: my-lab
partition: gpu
time: 12h
gpus: 1
cpus: 4
memory_gb: 16
at_once: 2
retries: 1
setup: [module load cuda]
sbatch: {constraint: a100, qos: long}
""",
    "sites.csv": """\
file,site,model
results/results.yaml,lyon,pair
studied/results.yaml,lyon,third
compared/comparison.yaml,lyon,
lagos.yaml,lagos,pair
""",
}
SITE = "synthetic: true\nscheme: brats2023\nskip_bad: false\nmin_cases: 2\n"
COHORT = """\
case,patient,group,population
Phantom-00000,a,old,gli
Phantom-00001,b,old,gli
Phantom-00002,c,new,gli
Phantom-00003,d,new,gli
Phantom-00004,d,new,gli
"""
PLAIN_RUNS = (("pair", "raw", "pair"), ("third", "raw", "third"), ("lagos", "raw-lagos", "pair"))
# Left outside the archive, since people read and edit them.
UNPACKED = (*TYPED, "kit/kit.json", "kit/*/workspace/parameters.yaml", "trained/model_card.json")
UNPACKED += ("trained/local/splits.json",)
# Large, or holding the paths of the machine, and read by no command.
LEFT_OUT = ("bin", "pair", "third", "raw-lagos", "lagos", "kit/upload", "**/figures", "**/*.html")
LEFT_OUT += ("trained/local/nnUNet_raw", "trained/**/*.txt", "trained/**/debug.json")
LEFT_OUT += ("trained/**/TinyPlans_3d_fullres", "trained/**/gt_segmentations")
# Builds nothing, and saves an image's name as its archive.
STAND_IN_ENGINE = '#!/bin/sh\nif [ "$1" = save ]; then echo "$3" > "${2#--output=}"; fi\n'
STAND_IN_CONVERTER = '#!/bin/sh\nif [ "$1" = build ]; then echo sif > "$3"; fi\n'


def run_program():
    for name, text in TYPED.items():
        Path(name).write_text(text)
    for raw, seed in ((Path("raw"), 7), (Path("raw-lagos"), 8)):
        write_phantoms(raw, 5, seed=seed, spacing_mm=8.0)
        (raw / "site.yaml").write_text(SITE)
        (raw / "cohort.csv").write_text(COHORT)
    copy_demo_ensemble(".")
    running = {"study": "study.yaml", "device": "cpu"}

    app.prepare("raw", out="site", study="study.yaml")
    cube(
        "prep statistics --data_path=site/data --labels_path=site/labels "
        "--parameters_file=study.yaml --output_path=statistics.yaml"
    )
    app.predict("site/data", models="pair", out="predictions", **running)
    app.evaluate("predictions", labels="site/labels", out="results")
    app.study("raw", models="third", out="studied", **running)
    app.study("raw-lagos", models="pair", out="lagos", **running)
    shutil.copy("lagos/results.yaml", "lagos.yaml")
    app.prepare("raw/Phantom-00001", out="site-every-kind", study="every-kind.yaml")
    # Results of masks alone are small, and so quick to read.
    for name, raw, model in PLAIN_RUNS:
        app.predict(raw, models=model, out=f"plain/masks-{name}", masks_only=True, device="cpu")
        app.evaluate(f"plain/masks-{name}", labels=raw, out=f"plain/{name}", study="plain.yaml")
    app.pool(["plain/pair/results.yaml", "plain/lagos/results.yaml"], out="plain/pooled")
    app.compare(["results", "studied"], out="compared")
    app.pool(manifest="sites.csv", out="pooled")
    app.flag("predictions", calibration="results", out="flags.csv", false_alarms=0.4, good_dice=0.3)
    gaps = {
        "groups": app.gap("studied", source_group="old", target_group="new"),
        "sites": app.gap("studied/results.yaml", "lagos.yaml"),
    }
    Path("gaps.json").write_text(json.dumps(gaps))
    app.train(
        "raw",
        out="trained",
        recipe="tiny",
        seed=5,
        heads="regions",
        dropout=0.1,
        epochs=1,
        steps_per_epoch=2,
        device="cpu",
    )

    Path("bin").mkdir()
    for name, script in (("podman", STAND_IN_ENGINE), ("apptainer", STAND_IN_CONVERTER)):
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    os.environ["PATH"] = str(Path("bin").resolve())
    benchmark.build(
        models="pair", out="kit", study="study.yaml", demo_cases=1, sif=True, engine="podman"
    )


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
