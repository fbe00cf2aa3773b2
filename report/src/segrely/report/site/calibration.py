"""The page of `segrely calibrate`."""

import pandas as pd

from segrely.metrics.recalibration.conformal import unlucky_coverage
from segrely.report import bound_widths, guarantees
from segrely.report.drawing import figure_files
from segrely.report.rendering import REPORT_FILE, rendered
from segrely.report.site import stress
from segrely.schemas.calibration import Calibration


def render_calibration(
    calibration: Calibration, widths: bound_widths.Widths, trials: pd.DataFrame
) -> dict[str, bytes]:
    """The content of each file, by its path. `trials` is the table of the stress test."""
    document = calibration.as_document()
    fitted = "about", "regions", "signals", "stability"
    about = {key: document[key] for key in document if key not in fitted}
    files, shown = figure_files([stress.stress_plot(trials, calibration.alpha)], about)
    page = rendered(
        "calibration.html",
        calibration=calibration,
        guarantees=guarantees,
        bound_widths=bound_widths,
        widths=widths,
        stress=stress,
        trials=trials,
        figure=next(iter(shown.values())),
        unlucky=unlucky_coverage(calibration.patients, calibration.alpha),
    )
    return {REPORT_FILE: page, **files}
