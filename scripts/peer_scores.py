"""The peers' side of benchmark_score.py, which runs it in their own environment.

It reads a JSON pair of paths a line, and answers with each peer's CPU time and values.
"""

import contextlib
import json
import sys
import time
import warnings

import nibabel as nib
import numpy as np
import surface_distance
from brats_evaluation import config_path, evaluate_single_exam
from panoptica import Panoptica_Evaluator

LABELS = {"WT": (1, 2, 3), "TC": (1, 3), "ET": (3,)}
OFFICIAL_NAMES = {
    **{"dice": "global_bin_dsc", "hd95": "global_bin_hd95", "nsd": "global_bin_nsd"},
    **{"tp": "tp", "fp": "fp", "fn": "fn", "f1": "rq"},
    **{"lesion_dice": "sq_dsc", "lesion_hd95": "sq_hd95", "lesion_nsd": "sq_nsd"},
}


def official(reference, prediction):
    found = evaluate_single_exam(prediction, reference, "case", EVALUATOR)
    return {
        region: {ours: float(found[region.lower()][name]) for ours, name in OFFICIAL_NAMES.items()}
        for region in LABELS
    }


def deepmind(*paths):
    images = [nib.load(path) for path in paths]
    arrays = [np.asarray(image.dataobj) for image in images]
    values = {}
    for region, labels in LABELS.items():
        masks = [np.logical_or.reduce([array == label for label in labels]) for array in arrays]
        if not all(mask.any() for mask in masks):
            continue  # It raises under NumPy 2.
        spacing = [float(step) for step in images[0].header.get_zooms()]
        found = surface_distance.compute_surface_distances(*masks, spacing)
        values[region] = {
            "dice": surface_distance.compute_dice_coefficient(*masks),
            "hd95": surface_distance.compute_robust_hausdorff(found, 95),
            "nsd_1": surface_distance.compute_surface_dice_at_tolerance(found, 1),
            "nsd_0.5": surface_distance.compute_surface_dice_at_tolerance(found, 0.5),
        }
    return values


def timed(peer, paths):
    seconds = []
    for _ in range(int(sys.argv[1])):
        started = time.process_time()
        values = peer(*paths)
        seconds.append(time.process_time() - started)
    return {"seconds": min(seconds), "values": values}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    answers = sys.stdout
    with contextlib.redirect_stdout(None):
        EVALUATOR = Panoptica_Evaluator.load_from_config(str(config_path("GoAT")))
        for line in sys.stdin:
            peers = {"brats-evaluation": official, "surface-distance": deepmind}
            found = {name: timed(peer, json.loads(line)) for name, peer in peers.items()}
            print(json.dumps(found), file=answers, flush=True)
