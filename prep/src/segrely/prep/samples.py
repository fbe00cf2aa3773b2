"""Naming samples, and writing a case in the prepared format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from segrely.core.nifti import write_volume
from segrely.core.regions import CHANNELS
from segrely.core.scans import checksum_of
from segrely.core.seeds import random_stream
from segrely.core.volume import Volume
from segrely.prep.corruptions import corrupt
from segrely.prep.display import display_scans
from segrely.prep.intake import RawCase
from segrely.schemas import prepared
from segrely.schemas.study import Study


def sample_names(case_count: int, study: Study) -> list[list[str]]:
    """Per case and condition, a name that tells a model neither.

    Its ending varies with the study and the cohort's size, so that other masks do not pair up.
    """
    count = case_count * len(study.conditions)
    numbers = random_stream(study.seed, "sample names").permutation(count).reshape(case_count, -1)
    first = int(study.preparation_hash, 16) + case_count
    return [
        [f"BraTS-REL-{n % 10**5:05d}-{(first + n // 10**5) % 1000:03d}" for n in row]
        for row in numbers.tolist()
    ]


def write_case(
    raw_case: RawCase, names: Sequence[str], study: Study, *, data: Path, labels: Path
) -> Iterator[prepared.Sample]:
    """Write the case under each condition in turn. `names[0]` is the clean sample."""
    case = raw_case.load()
    grid = case.reference.grid
    write_volume(prepared.brain_path(labels, names[0]), Volume(case.brain.view(np.uint8), grid))
    if case.second_rater:
        write_volume(prepared.second_rater_path(labels, names[0]), case.second_rater)
    for channel, picture in display_scans(case.scans, case.brain).items():
        write_volume(prepared.display_path(labels, names[0], channel), Volume(picture, grid))
    for name, condition in zip(names, study.conditions, strict=True):
        scans, strength = corrupt(case.scans, case.brain, condition, seed=study.seed)
        for channel, scan in zip(CHANNELS, scans, strict=True):
            write_volume(prepared.scan_path(data, name, channel), scan)
        write_volume(prepared.reference_path(labels, name), case.reference)
        yield prepared.Sample(name, condition, raw_case.info, strength, checksum_of(scans))
