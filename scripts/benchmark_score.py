#!/usr/bin/env python
"""Time `segrely score` beside brats-evaluation and surface-distance, and compare their values.

    python -m venv peers && peers/bin/pip install brats-evaluation surface-distance nibabel
    .venv/bin/python scripts/benchmark_score.py PAIRS.tsv --peers peers/bin/python

PAIRS.tsv has the columns reference and prediction (paths from the folder above its own), and
ref_labels_core_oedema_et and pred_labels_core_oedema_et. It exits with 1 if a value differs.
"""

import argparse
import csv
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from isal import isal_zlib
from scipy import ndimage

from segrely import app
from segrely.core.image.boxes import Crop
from segrely.core.runtime.resources import reuse_freed_memory
from segrely.core.task.brats import BRATS
from segrely.core.task.labels import read_labels
from segrely.core.task.schemes import BRATS2023
from segrely.metrics.case.scorer import score_sample
from segrely.metrics.scores.masks import region_masks
from segrely.metrics.scores.segmentation import segmentation_scores
from segrely.schemas.predictions.records import Prediction
from segrely.schemas.study import PRESETS

TOLERANCE = 1e-6
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"), "1"
)
SCHEMES = {"scheme": "brats2023", "pred_scheme": "brats2023"}
SEGRELY = Path(sys.executable).with_name("segrely")


def in_2023_labels(source, labels, target):
    """The peers know only those labels. The copy keeps the file's data type and header."""
    if labels == "1,2,3":
        return source
    image = nib.load(source)
    table = np.zeros(5, image.get_data_dtype())
    table[[int(value) for value in labels.split(",")]] = 1, 2, 3
    values = table[np.rint(np.asarray(image.dataobj)).astype(int)]
    nib.save(nib.Nifti1Image(values, image.affine, image.header), target)
    return target


def timed(work, repeats):
    """The least CPU time, and the result."""
    seconds = []
    for _ in range(repeats):
        started = time.process_time()
        result = work()
        seconds.append(time.process_time() - started)
    return min(seconds), result


def decompress(paths):
    for path in paths:
        packed = path.read_bytes()
        isal_zlib.decompress(packed, 31, int.from_bytes(packed[-4:], "little") + 1)


def read(path):
    return read_labels(path, (BRATS2023,), option="")[0]


def without_lesions(paths):
    reference, prediction = map(read, paths)
    spacing = reference.grid.spacing_mm
    return segmentation_scores(
        reference.stored, prediction.stored, spacing_mm=spacing, lesions=False
    )


def with_made_up_maps(path):
    """A prediction whose maps blur its mask, and a ball of a brain's volume around it."""
    mask = read(path)
    probabilities, disagreement_sd = {}, {}
    for region in BRATS.regions:
        soft = ndimage.gaussian_filter(BRATS.mask(mask.stored, region).T.astype(np.float32), 1).T
        probabilities[region] = Crop(np.rint(soft * 65535).astype(np.uint16))
        disagreement_sd[region] = Crop(np.rint(soft * (1 - soft) * 65535).astype(np.uint16))
    centre, spacing = ndimage.center_of_mass(mask.stored > 0), mask.grid.spacing_mm
    axes = zip(np.ix_(*map(np.arange, mask.grid.shape)), centre, spacing, strict=True)
    foreground = np.asfortranarray(
        sum(((axis - at) * step) ** 2 for axis, at, step in axes) < 70**2
    )
    return Prediction(Crop(mask.stored), probabilities, disagreement_sd), Crop(foreground).trimmed()


def all_scores(paths, prediction, foreground):
    reference, _ = map(read, paths)
    true = region_masks(
        Crop(reference.stored), reference.grid.shape, reference.grid.spacing_mm, BRATS
    )
    return score_sample(
        true, prediction, PRESETS["standard"], population="gli", foreground=foreground
    )


def difference(ours, theirs):
    def gap(own, other):
        if own is None or not math.isfinite(own):
            return 0.0 if not math.isfinite(other) else math.inf
        return abs(own - other) if math.isfinite(other) else math.inf

    return max(gap(ours[r][key], value) for r in theirs for key, value in theirs[r].items())


def measure(paths, peers, repeats):
    print(json.dumps([str(path) for path in paths]), file=peers.stdin, flush=True)
    theirs = json.loads(peers.stdout.readline())
    row = {name: found["seconds"] for name, found in theirs.items()}
    row["decompression"], _ = timed(partial(decompress, paths), repeats)
    row["leaderboard"], official = timed(
        partial(app.score, *paths, convention="leaderboard", **SCHEMES), repeats
    )
    row["whole regions"], _ = timed(partial(without_lesions, paths), repeats)
    row["brats2023"], default = timed(partial(app.score, *paths, **SCHEMES), repeats)
    row["all scores"], _ = timed(partial(all_scores, paths, *with_made_up_maps(paths[1])), repeats)
    row["difference"] = max(
        difference(official, theirs["brats-evaluation"]["values"]),
        difference(default, theirs["surface-distance"]["values"]),
    )
    return row


def run_cost(*command):
    """Wall seconds and peak gigabytes. GNU time keeps this process's own memory out of it."""
    timer = ["/usr/bin/time", "--format", "%e %M"]
    done = subprocess.run([*timer, *command], capture_output=True, text=True, check=True)
    seconds, kilobytes = map(float, done.stderr.splitlines()[-1].split())
    return seconds, kilobytes / 1e6


def hard_predictions(reference):
    shape, random = reference.shape, np.random.RandomState(0)
    speckle = np.zeros(shape, np.uint8)
    speckle.flat[random.choice(speckle.size, 120_000, replace=False)] = 3
    yield f"speckle, {ndimage.label(speckle, np.ones((3, 3, 3)))[1]:,} components", speckle
    yield "full image", np.full(shape, 3, np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--peers", required=True, help="The Python that has the two peers.")
    parser.add_argument("--repeats", type=int, default=2, help="The fastest run counts.")
    options = parser.parse_args()
    reuse_freed_memory()  # As the command does.
    logging.disable(logging.WARNING)
    root = options.pairs.resolve().parents[1]
    server = [options.peers, Path(__file__).with_name("peer_scores.py"), str(options.repeats)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with TemporaryDirectory() as scratch, options.pairs.open() as table:
        rows, pairs = [], []
        with subprocess.Popen(server, env=os.environ | ONE_THREAD, **pipes) as peers:
            for number, line in enumerate(csv.DictReader(table, delimiter="\t")):
                paths = [
                    in_2023_labels(
                        root / line[side],
                        line[f"{short}_labels_core_oedema_et"],
                        Path(scratch, f"{number}-{short}.nii.gz"),
                    )
                    for side, short in (("reference", "ref"), ("prediction", "pred"))
                ]
                pairs.append(paths)
                rows.append(measure(paths, peers, options.repeats))
                print({key: float(f"{value:.3g}") for key, value in rows[-1].items()}, flush=True)

        print(f"\nCPU seconds for {len(rows)} pairs, reading included")
        totals = {key: sum(row[key] for row in rows) for key in rows[0] if key != "difference"}
        for name, seconds in totals.items():
            print(f"  {name:18}{seconds:8.2f}")
        for ours, theirs in (
            ("leaderboard", "brats-evaluation"),
            ("whole regions", "surface-distance"),
            ("brats2023", "surface-distance"),
            ("all scores", "brats-evaluation"),
        ):
            ratios = [row[theirs] / row[ours] for row in rows]
            print(
                f"{theirs} / {ours}: {totals[theirs] / totals[ours]:.1f} in total, "
                f"median {statistics.median(ratios):.1f}, least {min(ratios):.1f}"
            )
        largest = max(row["difference"] for row in rows)
        print(f"Largest difference: {largest:.2g}")

        starts = [
            (
                run_cost(SEGRELY, "score", *paths)[0],
                run_cost(options.peers, "-c", "import brats_evaluation")[0],
            )
            for paths in pairs[:: max(len(pairs) // 5, 1)]
        ]
        ours, theirs = map(statistics.median, zip(*starts, strict=True))
        print(f"`segrely score`: {ours:.2f} s; importing brats-evaluation: {theirs:.2f} s")
        reference = nib.load(pairs[-1][0])
        for name, labels in hard_predictions(reference):
            nib.save(nib.Nifti1Image(labels, reference.affine), hard := Path(scratch, "x.nii.gz"))
            for convention in ("brats2023", "leaderboard", "paper"):
                cost = run_cost(SEGRELY, "score", pairs[-1][0], hard, "--convention", convention)
                print(f"{name}, {convention}: {cost[0]:.1f} s, {cost[1]:.2f} GB")
    sys.exit(largest > TOLERANCE)


if __name__ == "__main__":
    main()
