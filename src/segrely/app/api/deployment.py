"""The public functions for new cases: `calibrate`, `apply`, `flag` and `audit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segrely.app.api import Models, optional_path, path_list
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
        If the patients are too few, or the results are of several models or of format version 1.

    Examples
    --------
    >>> from segrely import app
    >>> report = app.calibrate("results", alpha=0.2, out="calibration")
    >>> (report.parent / "calibration.yaml").is_file()
    True
    """
    from segrely.app.deployment.calibrate import calibrate_results

    names = [conditions] if isinstance(conditions, str) else conditions
    return calibrate_results(
        path_list(results), Path(out), alpha=alpha, conditions=names, good_dice=good_dice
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

    From an alarm of the test for drift on, cases get no bound, and their `note` says so.

    Parameters
    ----------
    predictions : path
        The masks of unlabelled cases, with their maps if the calibration was fitted on maps.
    calibration : path
        What `calibrate` or `pool` wrote: the folder, or its `calibration.yaml`.
    out : path
        The folder for `inner/`, `outer/`, `regions/`, `calibrated/` and `ranges.csv`.
    pred_scheme : str, optional
        The model's labels, where its folder does not declare them.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.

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
    from segrely.app.deployment.apply import RANGES_FILE, apply_calibration

    apply_calibration(
        Path(predictions), Path(calibration), Path(out), pred_scheme=pred_scheme, workers=workers
    )
    return Path(out) / RANGES_FILE


def flag(
    predictions: PathLike,
    *,
    calibration: PathLike,
    out: PathLike | None = None,
    false_alarms: float = 0.1,
    signal: str | None = None,
    good_dice: float | None = None,
    pred_scheme: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Rank unlabelled cases for review, with a bound on false alarms.

    Parameters
    ----------
    predictions : path
        The masks and maps of unlabelled cases.
    calibration : path
        What `calibrate` wrote, or the results of the same model on labelled cases.
    out : path, optional
        A CSV file for the ranking.
    false_alarms : float
        The share of good cases that may be flagged, on average. The bound holds only for cases
        like the calibration's.
    signal : {"disagreement", "uncertainty", "member_dice"}, optional
        What cases are ranked by. By default, the first of these that the model gives.
    good_dice : float, optional
        A good case's least mean Dice. By default, the study's `failed_below`.
    pred_scheme : str, optional
        The label scheme of the predicted masks, if their folder does not declare it.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.

    Returns
    -------
    found : dict
        The `signal` and its `threshold`, and under `cases` a row for each case, the most suspect
        first. A row has the `case`, its signal's `value`, and whether it is `flagged`.
        `alarm` says where the test for drift raised one, or is None.

    Raises
    ------
    InputError
        If the calibration is of another model, or has too few good patients.

    Examples
    --------
    >>> from segrely import app
    >>> found = app.flag("predictions", calibration="results", false_alarms=0.2)
    >>> found["signal"], len(found["cases"])
    ('disagreement', 5)
    >>> to_review = [row["case"] for row in found["cases"] if row["flagged"]]
    """
    from segrely.app.deployment.flag import flag_cases
    from segrely.app.pipeline.options import scheme_option

    return flag_cases(
        Path(predictions),
        Path(calibration),
        optional_path(out),
        signal=signal,
        false_alarms=false_alarms,
        good_dice=good_dice,
        pred_scheme=scheme_option(pred_scheme, "--pred-scheme"),
        workers=workers,
    )


def audit(
    raw: PathLike,
    *,
    models: Models,
    out: PathLike,
    calibration: PathLike | None = None,
    study: PathLike = "standard",
    false_alarms: float = 0.1,
    site_false_alarms: float = 0.05,
    sample: int = 20,
    pred_scheme: str | None = None,
    mirroring: bool = False,
    average: str = "probabilities",
    variant: str = "auto",
    stock: bool = False,
    allow: str | Sequence[str] = (),
    device: str = "auto",
    skip_bad: bool = False,
    workers: int | None = None,
    task: PathLike | None = None,
) -> Path:
    """Look for signs that a model fails on unlabelled cases, and choose the cases to label.

    It cannot measure accuracy. Repeat the call to resume, or when the folder has grown: it predicts
    the new cases, and goes on with its test for drift.

    Parameters
    ----------
    raw : path
        A folder with cases of any task, at any depth. References are not read.
    models : path, callable, or sequence of them
        The members, as for `predict`.
    out : path
        The folder for ``report.html``, its tables, ``history.csv`` and ``predictions/``.
    calibration : path, optional
        What `calibrate` or `pool` wrote for this model. It adds ranges, flags, and baselines for
        drift and stability. By default it is the one that `out` last used. Without any, the first
        cases are the baseline for drift.
    study : path or preset, default "standard"
        Gives the corruptions and the seed. Give that of the calibration's results.
    false_alarms : float, default 0.1
        The share of good cases to flag, and of cases like the calibration's to call unstable.
    site_false_alarms : float, default 0.05
        Each test's chance of ever raising a false alarm. It is fixed by the first audit.
    sample : int, default 20
        How many patients to draw for labelling. A calibration needs at least 9.
    pred_scheme, mirroring, average, variant, stock, allow, device, workers, task
        As for `predict`. They must be those of the calibration.
    skip_bad : bool, default False
        Leave out the cases that `check` refuses. The page names them.

    Returns
    -------
    report : Path
        That of ``report.html``.

    Raises
    ------
    InputError
        For a bad case, or a calibration of another model or task.

    Examples
    --------
    >>> from segrely import app
    >>> app.audit("new-cases", models="model", study="quick", out="audit").name
    'report.html'
    """
    from segrely.app.deployment.audit import AuditOptions, audit_cohort
    from segrely.app.pipeline.options import model_options, model_reader, runnable
    from segrely.prep.intake.cohort import RawCohort
    from segrely.schemas.parameters import OF_MODELS, RunOptions, allowed
    from segrely.schemas.study import read_draft
    from segrely.schemas.tasks import resolve_task

    options = AuditOptions(optional_path(calibration), false_alarms, site_false_alarms, sample)
    run_options = RunOptions(mirroring, average, variant, allowed(allow, OF_MODELS))
    models = runnable(models)
    draft, reader = read_draft(study), model_reader(models, Path(raw))
    settled = resolve_task(task, draft.named_task, cases=[Path(raw)], read_model=reader)
    settled = (resolved := draft.for_task(settled)).task
    model = model_options(
        models, run_options, settled, device=device, pred_scheme=pred_scheme, stock=stock
    )
    cohort = RawCohort(Path(raw), skip_bad=skip_bad, task=settled)
    return audit_cohort(cohort, Path(out), model, resolved, options, workers)
