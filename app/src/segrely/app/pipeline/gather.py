"""From the stored cases to the tables of the cohort."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from sys import intern

import numpy as np
import pandas as pd

from segrely.app.pipeline.case_store import CaseStore, StoredCase
from segrely.app.pipeline.scoring.mask_pairs import warn_of_labels
from segrely.core.image.volume import Array
from segrely.core.task.schemes import Scheme
from segrely.metrics.case.records import LEADERBOARD_NUMBERS, ROW_NUMBERS, Row
from segrely.metrics.case.snapshots import CaseSnapshot, select_worst_cases
from segrely.metrics.decisions.deferral import CaseEvidence
from segrely.metrics.decisions.warning import fewest_for
from segrely.metrics.recalibration.losses import PatientLosses, losses_by_region
from segrely.metrics.recalibration.stress import stress_table
from segrely.metrics.scores.relabelling import no_overlaps
from segrely.metrics.summaries.cohort import CohortTables, summarise_cohort
from segrely.metrics.summaries.shift import strength_table
from segrely.schemas.audit import STABILITY_COLUMNS
from segrely.schemas.calibration import ALPHA
from segrely.schemas.conditions import CLEAN
from segrely.schemas.metrics import LESION_COUNTS
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.results import IGNORED_VOXELS
from segrely.schemas.splits import UNKNOWN
from segrely.schemas.study import Study
from segrely.schemas.voxel_counts import LOG_ODDS, MM, VoxelCounts

_COUNTS = ("tp", "fp", "fn", *LESION_COUNTS, "relevant_voxels", "reference_components")


@dataclass(frozen=True, eq=False)
class Gathered:
    tables: CohortTables
    snapshots: list[CaseSnapshot]
    reference_checksums: list[int]
    counts: VoxelCounts
    # For each case of `counts`, the number of its patient.
    patients: Array

    def losses(self, regions: Sequence[str], condition: str) -> dict[str, PatientLosses]:
        own = self.counts
        return losses_by_region(
            own.under(condition), own.voxel_mm3, self.patients, own.unit, regions
        )


def stress_test(found: Gathered, study: Study) -> pd.DataFrame:
    """Empty without corruptions, or where no calibration could be valid with a patient left out."""
    is_enough = found.tables.patient_count > fewest_for(ALPHA) and len(study.conditions) > 1
    if not is_enough or found.tables.seen_in_training or found.tables.partly_annotated:
        return pd.DataFrame()
    under, conditions = partial(found.losses, study.regions), [c.name for c in study.conditions]
    return stress_table(under(CLEAN.name), under, conditions, found.counts.unit, ALPHA)


def summed_overlaps(store: CaseStore, cases: Sequence[StoredCase]) -> Array:
    return np.asarray(sum(store.result(case.key).label_overlaps for case in cases))


def gather(
    store: CaseStore, cases: Sequence[StoredCase], study: Study, source: Path, scheme: Scheme
) -> Gathered:
    """`source` and `scheme` are those of the predictions, for a warning about their labels."""
    cases = sorted(cases, key=lambda case: case.info.case)
    rows_each = len(store.result(cases[0].key).rows)
    # Filled in place and in order, so that the table is never held twice.
    numbers = np.empty((len(cases) * rows_each, len(ROW_NUMBERS)), order="F")
    names, leaderboard, checksums, voxel_mm3, stability, ignored = [], [], [], [], [], []
    snapshots: list[CaseSnapshot] = []
    strengths = defaultdict(list)
    overlaps = no_overlaps(study.task)
    for number, case in enumerate(cases):
        found = store.result(case.key)
        order = sorted(range(rows_each), key=found.rows.__getitem__)
        names += [tuple(map(intern, found.rows[row])) for row in order]
        numbers[number * rows_each : (number + 1) * rows_each] = found.numbers[order]
        leaderboard += [
            (case.info.case, *map(intern, r[:2]), *r.numbers) for r in found.leaderboard
        ]
        stability += [
            (case.info.case, intern(condition), region, dice)
            for condition, by_region in found.stability.items()
            for region, dice in zip(study.regions, by_region, strict=True)
        ]
        snapshots = select_worst_cases(snapshots + found.snapshots)
        for condition, strength in found.strengths.items():
            strengths[condition].append(strength)
        overlaps += found.label_overlaps
        ignored.append(found.ignored_voxels)
        checksums.append(found.reference_checksum)
        voxel_mm3.append(math.prod(found.spacing_mm))
    warn_of_labels(source, overlaps, scheme)
    facts = pd.DataFrame(asdict(case.info) for case in cases)
    facts["seen_in_training"] = [
        UNKNOWN if case.seen_in_training is None else case.seen_in_training for case in cases
    ]
    if any(ignored):
        facts[IGNORED_VOXELS] = ignored
    parts = [
        facts.loc[facts.index.repeat(rows_each)].reset_index(drop=True),
        pd.DataFrame(names, columns=Row._fields),
        pd.DataFrame(numbers, columns=ROW_NUMBERS, copy=False),
    ]
    del names, numbers
    table = pd.concat(parts, axis=1).astype(dict.fromkeys(_COUNTS, "Int64"))
    table = table.assign(convention=study.convention, format_version=FORMAT_VERSION)
    official = pd.DataFrame(
        leaderboard, columns=["case", "predictor", "region", *LEADERBOARD_NUMBERS]
    )
    del parts, leaderboard
    tables = summarise_cohort(table, study, partial(_evidence, store, cases))
    strength = strength_table(strengths, [case.info.patient for case in cases])
    counts = VoxelCounts(
        LOG_ODDS if table["relevant_voxels"].notna().any() else MM,
        [case.info.case for case in cases],
        np.array(voxel_mm3),
        lambda condition: np.array([store.voxel_counts(case.key, condition) for case in cases]),
    )
    stability_table = pd.DataFrame(stability, columns=STABILITY_COLUMNS)
    stability_table = stability_table.assign(format_version=FORMAT_VERSION)
    tables = replace(tables, leaderboard=official, strength=strength, stability=stability_table)
    return Gathered(
        tables, snapshots, checksums, counts, pd.factorize(facts["patient"], sort=True)[0]
    )


def _evidence(
    store: CaseStore, cases: Sequence[StoredCase], condition: str
) -> Iterator[CaseEvidence]:
    for case in sorted(cases, key=lambda case: case.info.patient):
        yield case.info.patient, store.evidence(case.key, condition)
