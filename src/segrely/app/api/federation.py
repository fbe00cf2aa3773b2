"""The public functions that compare sites and models: `pool`, `compare` and `gap`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segrely.app.api import optional_path, path_list
from segrely.core.runtime.files import PathLike


def pool(
    files: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    manifest: PathLike | None = None,
    show: Sequence[str] = (),
    associations: PathLike | Sequence[PathLike] = (),
    alpha: float = 0.1,
    guarantee: str | None = None,
    all_approved: bool = False,
    allow_partial: bool = False,
    allow_unmatched: bool = False,
    allow_training_cases: bool = False,
    same_order: bool = False,
) -> Path:
    """Pool many sites' results into pooled.yaml and a report.

    Parameters
    ----------
    files : path or sequence of paths
        Sites' `submission.yaml`, `results.yaml` or `comparison.yaml`, or MedPerf's JSON.
    out : path
        The folder to write.
    manifest : path, optional
        A CSV file that lists the files, with the columns `file`, `site` and `model`. For MedPerf's
        JSON, `dataset` and `model_id` give the ids that those names stand for.
    show : sequence of str
        The models that get figures. By default, the best three.
    associations : path or sequence of paths
        What `medperf association ls` printed, by which rejected sites and models are left out.
        MedPerf's JSON needs it, or `all_approved`.
    alpha : float
        If the study asks for `calibration_curves`, a calibration is written too. This is the risk
        that each of its guarantees allows.
    guarantee : {"new-site", "mixture"}, optional
        Whom that calibration is for. By default, the numbers of sites and patients decide.
    all_approved : bool
        Count every site and model of MedPerf's JSON that no list of associations rules out.
    allow_partial : bool
        Count the results that MedPerf marks as partial, with their missing masks as failures.
    allow_unmatched : bool
        Pool results of different weights or settings as one model. It gets no calibration.
    allow_training_cases : bool
        Count results with cases that the model was trained on.
    same_order : bool
        For comparisons without their results: all sites listed the same models in the same order.

    Returns
    -------
    report : Path
        That of `report.html`.

    Raises
    ------
    InputError
        If the results are of different studies, one is given twice, one model's differ in weights
        or settings, or MedPerf's approvals are unknown.

    Examples
    --------
    >>> from segrely import app
    >>> sent = ["results/submission.yaml", "results-a/submission.yaml"]
    >>> print(app.pool(sent, out="pooled"))
    pooled/report.html
    """
    from segrely.app.federation.pool import PoolOptions, pool_files

    return pool_files(
        path_list(files),
        Path(out),
        PoolOptions(show, alpha, guarantee, allow_unmatched, allow_training_cases, same_order),
        manifest=optional_path(manifest),
        associations=path_list(associations),
        all_approved=all_approved,
        allow_partial=allow_partial,
    )


def compare(
    results: Sequence[PathLike],
    *,
    out: PathLike,
    names: Sequence[str] = (),
    min_cases: int | None = None,
) -> Path:
    """Test and rank separately run models on the same cases, at the site.

    Parameters
    ----------
    results : sequence of paths
        A results folder for each model. They must share their study and their cases.
    out : path
        The folder for `local`, and for `comparison.yaml`, which may leave the site.
    names : sequence of str
        The models' names, for the local files only.
    min_cases : int, optional
        Groups of fewer patients do not leave the site. By default, as the study says.

    Returns
    -------
    report : Path
        That of `local/report.html`.

    Raises
    ------
    InputError
        If the folders differ in their study or their cases.

    Examples
    --------
    >>> from segrely import app
    >>> _ = app.study("site-a", models="model/seed2", study="clean", out="single")
    >>> print(app.compare(["results-a", "single"], names=["three", "one"], out="compared"))
    compared/local/report.html
    """
    from segrely.app.federation.compare import compare_folders

    return compare_folders([*map(Path, results)], Path(out), names=names, min_cases=min_cases)


def gap(
    source: PathLike,
    target: PathLike | None = None,
    *,
    source_group: str | None = None,
    target_group: str | None = None,
    condition: str = "clean",
    allow_unmatched: bool = False,
) -> dict[str, Any]:
    """Give the change in Dice from one cohort, or one group, to another.

    Parameters
    ----------
    source : path
        A results folder, or its `submission.yaml` or `results.yaml`.
    target : path, optional
        Another. By default the same, for two groups within it.
    source_group : str, optional
        Only this population or `group` of the source, or a factor's level, such as sex:f.
    target_group : str, optional
        Only this population or `group` of the target, or a factor's level, such as sex:m.
    condition : str
        The condition to compare.
    allow_unmatched : bool
        Give the gap though the sides differ in their weights or in how they ran or were scored.

    Returns
    -------
    found : dict
        Under `regions`, each region's `source` and `target` Dice, and their `gap`, which is target
        minus source. `matched` says whether the model ran the same way on both sides, and
        `cautions` what else moves the gap.

    Raises
    ------
    InputError
        If a side lacks that group or condition, or the sides are of different models.

    Examples
    --------
    >>> from segrely import app
    >>> found = app.gap("results", "results-a")
    >>> found["matched"], min(abs(own["gap"]) for own in found["regions"].values()) < 0.05
    (True, True)
    """
    from segrely.app.federation.gap import gap_between

    paths = Path(source), Path(source if target is None else target)
    return gap_between(paths, (source_group, target_group), condition, allow_unmatched)
