"""The public functions that fit and use a calibration. Each imports its step only when it runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from segrely.core.runtime.files import PathLike


def calibrate(
    results: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    alpha: float = 0.1,
    conditions: Sequence[str] = (),
    good_dice: float | None = None,
) -> Path:
    """Fit temperatures, and masks and ranges with a guarantee, to labelled results.

    Parameters
    ----------
    results : path or sequence of paths
        Folders that `study` or `evaluate` wrote, of one model. The model is not run again.
    out : path
        The folder for `calibration.yaml` and its report. They hold single patients' scores, and
        stay at the site.
    alpha : float
        The risk that each guarantee allows. It needs 1 / `alpha` − 1 patients.
    conditions : sequence of str
        The conditions to fit on. By default, clean scans.
    good_dice : float, optional
        For `flag`, a good case's least mean Dice. By default, the study's `failed_below`.

    Returns
    -------
    report : Path
        That of `report.html`, beside `calibration.yaml`.

    Raises
    ------
    InputError
        If the patients are too few, or the results are of several models or of release 1.

    Examples
    --------
    >>> from segrely import app
    >>> report = app.calibrate("results", alpha=0.2, out="calibration")
    >>> (report.parent / "calibration.yaml").is_file()
    True
    """
    from segrely.app.commands.calibration.calibrate import calibrate_results

    folders = [results] if isinstance(results, str | os.PathLike) else results
    names = [conditions] if isinstance(conditions, str) else conditions
    return calibrate_results(
        [*map(Path, folders)], Path(out), alpha=alpha, conditions=names, good_dice=good_dice
    )


def apply(
    predictions: PathLike,
    *,
    calibration: PathLike,
    out: PathLike,
    pred_scheme: str | None = None,
    workers: int | None = None,
) -> Path:
    """Give unlabelled predictions inner and outer masks, ranges and calibrated probabilities.

    Parameters
    ----------
    predictions : path
        A folder of masks, with their maps if the calibration was fitted on maps.
    calibration : path
        What `calibrate` or `pool` wrote: the folder, or its `calibration.yaml`.
    out : path
        The folder for `inner/`, `outer/`, `regions/`, `calibrated/` and `ranges.csv`.
    pred_scheme : str, optional
        The model's labels, where its folder does not declare them.
    workers : int, optional
        Cases in memory at once.

    Returns
    -------
    ranges : Path
        That of `ranges.csv`.

    Raises
    ------
    InputError
        If the calibration is of another model or task.

    Examples
    --------
    >>> import pandas as pd
    >>> from segrely import app
    >>> _ = app.calibrate("results", alpha=0.2, out="calibration")
    >>> ranges = pd.read_csv(app.apply("predictions", calibration="calibration", out="bounds"))
    >>> print(ranges.eval("volume_low_ml <= volume_ml <= volume_high_ml").all())
    True
    """
    from segrely.app.commands.calibration.apply import apply_calibration

    return apply_calibration(
        Path(predictions), Path(calibration), Path(out), pred_scheme=pred_scheme, workers=workers
    )
