"""The `calibrate` command: one calibration from the labelled patients of some results folders."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from segrely.app.federation.local_results import LocalResults, origin_of_results, read_local
from segrely.app.pipeline.publish import write_frame
from segrely.core import VERSION
from segrely.core.errors import InputError, listed
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.runtime.resources import without_cycle_search
from segrely.core.task.descriptions import task_field
from segrely.core.task.unlabelled import UNLABELLED
from segrely.metrics.decisions.warning import fewest_for, sample_signals, signal_summaries
from segrely.metrics.recalibration.drift import fit_signal_baseline
from segrely.metrics.recalibration.fitting import fit_region
from segrely.metrics.recalibration.losses import PatientLosses, losses_by_region
from segrely.metrics.recalibration.stress import stress_table
from segrely.metrics.scores.segmentation import NO_PREDICTION, mean_of_defined
from segrely.metrics.summaries.audit import CaseStability, corruption_patterns, fit_baseline
from segrely.report.common import guarantees
from segrely.report.common.drawing import file_names
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.common.wording import counted
from segrely.report.site.calibration import STRESS_FIGURE, STRESS_FILE, render_calibration
from segrely.schemas.conditions import CLEAN, parse_condition
from segrely.schemas.predictions.records import differences
from segrely.schemas.results.calibration import (
    CALIBRATION_FILE,
    COUNTS_FILE,
    SITE,
    Baseline,
    Calibration,
    VoxelCounts,
    calibration_text,
    read_counts,
    require_risk,
)
from segrely.schemas.results.run_records import STABILITY_COLUMNS, STABILITY_FILE
from segrely.schemas.results.sections import COMPARISON_FILE, POOLED_FILE
from segrely.schemas.results.submission import SUBMISSION_FILE
from segrely.schemas.tables import read_table

_ENTRIES = (CALIBRATION_FILE, REPORT_FILE, STRESS_FILE, *file_names([STRESS_FIGURE]))

log = logging.getLogger(__name__)


class LabelledCohort:
    """The patients of some results folders. A name means the same person in every folder."""

    def __init__(self, folders: Sequence[Path]) -> None:
        if not folders:
            raise InputError("calibrate", "it was given no results.", "Give a results folder.")
        self.results = [read_local(each) for each in {f.resolve(): f for f in folders}.values()]
        self._counts = [_counts_of(each) for each in self.results]
        self.study, self.unit = self.results[0].sent.study, self._counts[0].unit
        for other, counts in zip(self.results, self._counts, strict=True):
            _require_held_out(other)
            other.require_whole_references()
            _require_alike(self.results[0], other, is_same_unit=counts.unit == self.unit)
        self.conditions = [
            condition.name
            for condition in self.study.conditions
            if all(condition in each.sent.study.conditions for each in self.results)
        ]
        cases = pd.concat(
            each.cases.drop_duplicates("case").set_index("case").loc[counts.cases, "patient"]
            for each, counts in zip(self.results, self._counts, strict=True)
        )
        _require_known_patients(self.results)
        self._patients, names = pd.factorize(cases, sort=True)
        self.patient_count = len(names)

    def among_conditions(self, names: Sequence[str]) -> tuple[str, ...]:
        """The conditions of these names, in the study's order. All results must hold them."""
        asked = {parse_condition(name, "--condition").name for name in names}
        if lacking := sorted(asked - set(self.conditions)):
            cause = f"not all of the results hold {lacking[0]}."
            raise InputError("--condition", cause, f"Give one of {listed(self.conditions, 40)}.")
        return tuple(name for name in self.conditions if name in asked)

    def losses(self, *conditions: str) -> dict[str, PatientLosses]:
        """Each region's losses, over each patient's scans under all these conditions."""
        return losses_by_region(
            np.concatenate([each.under(name) for name in conditions for each in self._counts]),
            np.concatenate([each.voxel_mm3 for each in self._counts] * len(conditions)),
            np.tile(self._patients, len(conditions)),
            self.unit,
            self.study.task,
        )

    def baseline(self, alpha: float) -> Baseline | None:
        """Fit the baseline of stability, or log why these results give none."""
        corruptions = [name for name in self.conditions if name != CLEAN.name]
        lacking = [r.folder for r in self.results if not (r.local / STABILITY_FILE).exists()]
        if not corruptions:
            why = "the results share no corruption. For one, run a study with corruptions"
        elif lacking:
            why = f"{lacking[0]} lacks {STABILITY_FILE}. For one, run `study` or `evaluate` again"
        elif len({corruption_patterns(each.sent.study) for each in self.results}) > 1:
            why = "the results differ in seed or corruptions_version. For one, use one study"
        else:
            cases = [case for each in self.results for case in read_stability(each).values()]
            if baseline := fit_baseline(cases, corruptions, self.study, alpha):
                return baseline
            why = "every mask is empty"
        message = "`audit` cannot judge stability by this calibration. It has no baseline, as %s."
        log.info(message, why)
        return None


def read_stability(results: LocalResults) -> dict[str, CaseStability]:
    """Read each case's patient and stabilities from a results folder."""
    path, study = results.local / STABILITY_FILE, results.sent.study
    patients = dict(zip(results.cases["case"], results.cases["patient"], strict=True))
    corruptions = [condition.name for condition in study.conditions if condition != CLEAN]
    rows, regions = read_table(path, STABILITY_COLUMNS), results.cases["region"].unique()
    try:
        keys = ((row["case"], row["condition"], row["region"]) for row in rows)
        dice = dict(zip(keys, (float(row["stability"] or "nan") for row in rows), strict=True))
        expected = set(product(patients, corruptions, regions))
        if len(rows) != len(dice) or dice.keys() != expected:
            raise ValueError("its rows do not fit the results beside it")
        if any(value < 0 or value > 1 for value in dice.values()):
            raise ValueError("a stability is no Dice")
    except ValueError as error:
        fix = "Run the command that wrote it again; it keeps finished work."
        raise InputError(path, f"it is damaged ({error}).", fix) from error
    return {
        case: (who, {c: mean_of_defined(dice[case, c, r] for r in regions) for c in corruptions})
        for case, who in patients.items()
    }


def _counts_of(results: LocalResults) -> VoxelCounts:
    if not (path := results.local / COUNTS_FILE).exists():
        is_old = results.sent.format_version == 1
        raise InputError(
            results.folder,
            ("it is of format version 1, so " if is_old else "")
            + f"it lacks {COUNTS_FILE}, which a calibration is fitted on.",
            "Run `segrely evaluate` on the same predictions again, or `segrely study`.",
        )
    regions = len(results.sent.study.regions)
    if missing := int(results.cases["status"].isin(NO_PREDICTION).sum()) // regions:
        message = "%s: %d predictions are missing. Each fails every bound."
        log.warning(message, results.folder, missing)
    undrawn = results.cases[results.cases["status"] == UNLABELLED]
    if len(undrawn):
        counts = undrawn.groupby("region")["case"].nunique()
        log.warning(
            "%s: not contoured: %s. A region's bounds rest on its other cases alone, and `flag` "
            "and the test for drift on the %d with every region.",
            results.folder,
            listed([f"{region} in {counted(n, 'case')}" for region, n in counts.items()]),
            results.cases["case"].nunique() - undrawn["case"].nunique(),
        )
    return read_counts(path, results.cases["case"], regions)


def _require_held_out(results: LocalResults) -> None:
    if (results.cases["seen_in_training"] == "True").any():
        cause = "the model was trained on some of its cases, which would void every guarantee."
        raise InputError(results.folder, cause, "Calibrate on held-out cases.")


def _require_alike(first: LocalResults, other: LocalResults, *, is_same_unit: bool) -> None:
    has_settings = first.inference or other.inference
    unlike = {
        "task": first.sent.study.task != other.sent.study.task,
        "predictor": first.predictor != other.predictor,
        "probabilities": not is_same_unit,
        "8-bit maps": first.has_8_bit_maps != other.has_8_bit_maps,
        "synthetic": first.sent.head.synthetic != other.sent.head.synthetic,
    }
    names = [name for name, differs in unlike.items() if differs]
    names += differences(first.inference, other.inference, first.predictor) if has_settings else []
    if names:
        cause = f"it is of another model or task than {first.folder} ({', '.join(names)})."
        raise InputError(other.folder, cause, "Give the results of one model only.")


def _require_known_patients(results: Sequence[LocalResults]) -> None:
    """Stop if cases of one name are unclear. The references' volumes tell if they are one scan."""
    seen: dict[str, list[tuple[LocalResults, str, tuple[float, ...]]]] = defaultdict(list)
    for each in results:
        clean = each.cases[each.cases["condition"] == CLEAN.name].sort_values("region")
        for (case, patient), rows in clean.groupby(["case", "patient"]):
            volumes = tuple(rows["reference_volume_mm3"].fillna(-1))
            for other, named, theirs in seen[str(case)]:
                if theirs == volumes and any(volumes) and named != patient:
                    cause = f"its case {case} is of another patient in {other.folder}."
                    fix = "Give both one patient in cohort.csv, or rename one."
                    raise InputError(each.folder, cause, fix)
                if theirs != volumes and named == patient == case:
                    raise InputError(
                        each.folder,
                        f"its case {case} has another reference than that of {other.folder}, and "
                        "nothing says whether they are one patient.",
                        "Name each case's `patient` in cohort.csv, by a name other than the "
                        "case's: one name for one person. Then score them again.",
                    )
            seen[str(case)].append((each, str(patient), volumes))


@without_cycle_search()
def calibrate_results(
    folders: Sequence[Path],
    out: Path,
    *,
    alpha: float,
    conditions: Sequence[str],
    good_dice: float | None,
) -> Path:
    """Fit, stress and write a calibration. Return the path of its report."""
    require_risk(alpha)
    if good_dice is not None and not 0 <= good_dice <= 1:
        raise InputError("--good-dice", f"{good_dice} is no Dice.", "Give one such as 0.7.")
    _require_staying(out)
    cohort = LabelledCohort(folders)
    origin = origin_of_results(cohort.results, is_one_model=True)
    output = OutputFolder(out, ".written-calibration.json", origin, main_file=CALIBRATION_FILE)
    output.check(_ENTRIES)
    chosen = cohort.among_conditions(conditions or [CLEAN.name])
    _require_enough(folders[0], cohort.patient_count, alpha)
    losses, first = cohort.losses(*chosen), cohort.results[0]
    good_dice = cohort.study.failed_below if good_dice is None else good_dice
    samples = pd.concat(sample_signals(each.cases) for each in cohort.results)
    calibration = guarantees.with_statements(
        Calibration(
            about=(),
            segrely_version=VERSION,
            guarantee=SITE,
            alpha=alpha,
            patients=cohort.patient_count,
            sites=1,
            synthetic=first.sent.head.synthetic,
            conditions=chosen,
            task=task_field(cohort.study.task),
            predictor=first.predictor,
            inference=first.inference,
            unit=cohort.unit,
            regions={name: fit_region(own, cohort.unit, alpha) for name, own in losses.items()},
            good_dice=good_dice,
            signals=signal_summaries(samples, good_dice, alpha),
            stability=cohort.baseline(alpha),
            volumes_where_present=True,
            eight_bit_maps=first.has_8_bit_maps,
            monitoring=fit_signal_baseline(samples, chosen),
        )
    )
    trials = stress_table(losses, cohort.losses, cohort.conditions, cohort.unit, alpha)
    widths = guarantees.measured_widths(calibration, losses)
    pages, text = render_calibration(calibration, widths, trials), calibration_text(calibration)
    with locked(out):
        output.claim(_ENTRIES)
        write_frame(out / STRESS_FILE, trials)
        for name, content in pages.items():
            write_atomically(out / name, content)
        write_atomically(out / CALIBRATION_FILE, text)
    guarantees.log_statements(calibration, guarantees.weaknesses(widths))
    return out / REPORT_FILE


def _require_staying(out: Path) -> None:
    for name in (SUBMISSION_FILE, COMPARISON_FILE, POOLED_FILE):
        if (out / name).exists():
            raise InputError(
                out,
                f"it holds {name}, which is meant to leave the site. A calibration holds single "
                "patients' scores, and must not lie beside it.",
                "Give the calibration a folder of its own.",
            )


def _require_enough(folder: Path, patients: int, alpha: float) -> None:
    if patients < (needed := fewest_for(alpha)):
        looser = math.ceil(100 / (patients + 1)) / 100
        raise InputError(
            folder,
            f"too few patients: there are {patients}, and an alpha of {alpha:g} needs {needed}. "
            "A patient's repeat scans count once.",
            f"Label at least {needed - patients} more, or give --alpha {looser:g}. Useful masks "
            "need about twice as many.",
        )
