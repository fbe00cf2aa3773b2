"""The `calibrate` command."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from segrely.app.commands.calibration.labelled import LabelledCohort
from segrely.app.commands.federation.origins import origin_of_results
from segrely.app.pipeline.publish import write_frame
from segrely.core.errors import InputError
from segrely.core.runtime.allocator import without_cycle_search
from segrely.core.runtime.files import write_atomically
from segrely.core.runtime.outputs import OutputFolder, locked
from segrely.core.task.descriptions import task_field
from segrely.core.version import VERSION
from segrely.metrics.decisions.warning import fewest_for, sample_signals
from segrely.metrics.recalibration.fitting import fit_region, signal_summaries
from segrely.metrics.recalibration.stress import stress_table
from segrely.report.common.drawing import file_names
from segrely.report.common.guarantees import (
    log_statements,
    measured_widths,
    weaknesses,
    with_statements,
)
from segrely.report.common.rendering import REPORT_FILE
from segrely.report.site.calibration import STRESS_FIGURE, STRESS_FILE, render_calibration
from segrely.schemas.calibration import (
    CALIBRATION_FILE,
    SITE,
    Calibration,
    calibration_text,
    require_risk,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.results import COMPARISON_FILE, POOLED_FILE
from segrely.schemas.submission import SUBMISSION_FILE

_ENTRIES = (CALIBRATION_FILE, REPORT_FILE, STRESS_FILE, *file_names([STRESS_FIGURE]))


@without_cycle_search()
def calibrate_results(
    folders: Sequence[Path],
    out: Path,
    *,
    alpha: float,
    conditions: Sequence[str],
    good_dice: float | None,
) -> Path:
    """Returns the path of the report."""
    require_risk(alpha)
    if good_dice is not None and not 0 <= good_dice <= 1:
        raise InputError("--good-dice", f"{good_dice} is no Dice.", "Give one such as 0.7.")
    _require_staying(out)
    cohort = LabelledCohort(folders)
    origin = origin_of_results(cohort.results, is_one_model=True)
    output = OutputFolder(out, ".written-calibration.json", origin, headline=CALIBRATION_FILE)
    output.check(_ENTRIES)
    chosen = cohort.among_conditions(conditions or [CLEAN.name])
    _require_enough(folders[0], cohort.patient_count, alpha)
    losses, first = cohort.losses(*chosen), cohort.results[0]
    good_dice = cohort.study.failed_below if good_dice is None else good_dice
    samples = pd.concat(sample_signals(each.cases) for each in cohort.results)
    calibration = with_statements(
        Calibration(
            about=(),
            segrely_version=VERSION,
            guarantee=SITE,
            alpha=alpha,
            patients=cohort.patient_count,
            sites=1,
            synthetic=first.sent.about["synthetic"],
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
        )
    )
    trials = stress_table(losses, cohort.losses, cohort.conditions, cohort.unit, alpha)
    widths = measured_widths(calibration, losses)
    pages, text = render_calibration(calibration, widths, trials), calibration_text(calibration)
    with locked(out):
        output.claim(_ENTRIES)
        write_frame(out / STRESS_FILE, trials)
        for name, content in pages.items():
            write_atomically(out / name, content)
        write_atomically(out / CALIBRATION_FILE, text)
    log_statements(calibration, weaknesses(widths))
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
