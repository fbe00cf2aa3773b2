"""The public functions that study a model: `demo`, `check`, `study`, `preview` and `score`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segrely.app.api import Models, optional_path
from segrely.core.errors import InputError
from segrely.core.runtime.files import PathLike


def demo(
    *,
    out: PathLike,
    cases: int | None = None,
    sites: int | None = None,
    study: PathLike = "standard",
    device: str = "auto",
    workers: int | None = None,
) -> Path:
    """Run the whole study on synthetic brains with the bundled ensemble.

    Parameters
    ----------
    out : path
        The folder for the results.
    cases : int, optional
        How many phantoms. By default 12, at each site.
    sites : int, optional
        Run two models at this many synthetic sites, and pool their results.
    study : str or path
        A preset's name, or a study file.
    device : str
        `auto`, `cpu`, `cuda` for all GPUs, or a list such as `cuda:0,1`.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.

    Returns
    -------
    report : Path
        The site's report or, with `sites`, the pooled one.

    Examples
    --------
    >>> from segrely import app
    >>> print(app.demo(cases=1, study="clean", out="demo"))
    demo/local/report.html
    """
    from segrely.app.checks.demo import run_demo
    from segrely.schemas.study import load_study

    return run_demo(
        Path(out), load_study(study), cases=cases, sites=sites, device=device, workers=workers
    )


def check(
    folder: PathLike,
    *,
    data: PathLike | None = None,
    scheme: str | None = None,
    pred_scheme: str | None = None,
    study: PathLike = "standard",
    labels: PathLike | None = None,
    skip_bad: bool = False,
    allow: str | Sequence[str] = (),
    workers: int | None = None,
    task: PathLike | None = None,
) -> str:
    """List the problems of a cohort or of a model's predictions, each with its fix.

    Parameters
    ----------
    folder : path
        A raw cohort, with or without references, or a folder of predictions.
    data : path, optional
        The scans behind the predictions, to check them against.
    pred_scheme : str, optional
        The label scheme of the predicted masks, if their folder does not declare it.
    study : str or path
        The preset or study file whose time and disk are estimated.
    scheme, labels, skip_bad, workers, task
        How a cohort is read, as in `prepare`. Predictions are checked against the references in
        `labels`, or else those with `data`.
    allow : str or sequence of str
        `unfit-labels` lets masks pass whose labels do not fit the references.

    Returns
    -------
    summary : str
        What was checked, if there is no problem.

    Raises
    ------
    InputError
        With all the problems together.

    Examples
    --------
    >>> from segrely import app
    >>> print(app.check("site-a"))
    No problem in 10 cases.
    Estimated time and disk for 120 samples: ...
    """
    from segrely.app.checks.inputs import check_cohort, check_predictions, holds_predictions
    from segrely.app.pipeline.options import cohort_and_study, scheme_option
    from segrely.schemas.parameters import UNFIT_LABELS, allowed

    cohort, resolved = cohort_and_study(folder, labels, scheme, task, study, skip_bad=skip_bad)
    lifted = allowed(allow, [UNFIT_LABELS])
    model_scheme = scheme_option(pred_scheme, "--pred-scheme")
    if data is None and not holds_predictions(Path(folder), resolved.task, bool(labels)):
        return check_cohort(cohort, resolved, workers)
    return check_predictions(
        Path(folder),
        optional_path(data),
        model_scheme,
        workers,
        task,
        labels=cohort.labels,
        scheme=cohort.scheme,
        allow=lifted,
    )


def study(
    raw: PathLike,
    *,
    models: Models,
    out: PathLike,
    study: PathLike = "standard",
    scheme: str | None = None,
    pred_scheme: str | None = None,
    convention: str | None = None,
    min_cases: int | None = None,
    mirroring: bool = False,
    average: str = "probabilities",
    variant: str = "auto",
    stock: bool = False,
    device: str = "auto",
    labels: PathLike | None = None,
    skip_bad: bool = False,
    out_of_fold: bool = False,
    held_out: bool = False,
    allow_training_cases: bool = False,
    allow: str | Sequence[str] = (),
    cluster: str | None = None,
    cluster_file: PathLike | None = None,
    account: str | None = None,
    partition: str | None = None,
    time: str | None = None,
    gpus: int | None = None,
    shards: int | None = None,
    workers: int | None = None,
    task: PathLike | None = None,
) -> Path:
    """Corrupt, predict and score labelled cases in one pass, and write the report.

    It gives the results of `prepare`, `predict` and `evaluate`, but writes no volumes. After an
    interruption, call it again to go on.

    Parameters
    ----------
    raw : path
        A folder with labelled cases, at any depth. It is never changed.
    models : path, callable, or sequence of them
        nnU-Net results folders, folders above them or exported zips, ONNX files with a card, or
        Python files. Each fold, network or function is a member.
    out : path
        The folder for `submission.yaml`, which is the file to send, and `local`, which stays.
    study, scheme, convention, min_cases, labels, skip_bad, workers, task
        How the cohort is read and scored, as in `prepare`.
    pred_scheme, mirroring, average, variant, stock, device
        How the model runs, as in `predict`.
    out_of_fold : bool
        Predict each case by the fold that held it out.
    held_out : bool
        Score only the cases that no member was trained on.
    allow_training_cases : bool
        Score training cases too, and mark them. Give at most one choice about training cases.
    allow : str or sequence of str
        The stops to lift: those of `predict` and of `evaluate`.
    cluster, cluster_file, account, partition, time, gpus
        Run as jobs, as in `train`.
    shards : int, optional
        How many jobs. By default, one for every 25 cases.

    Returns
    -------
    report : Path
        That of `local/report.html`.

    Raises
    ------
    InputError
        If a case is bad, the model cannot be read, or it was trained on one of the cases.

    Examples
    --------
    >>> import pandas as pd
    >>> from segrely import app
    >>> report = app.study("site-b", models="model/seed1", study="clean", out="single")
    >>> cases = pd.read_csv(report.parent / "cases.csv")
    >>> print(cases.groupby("region")["dice"].mean().max() > 0.9)
    True
    """
    from segrely.app.cluster.settings import cluster_option
    from segrely.app.pipeline.options import cohort_and_study, model_options, runnable
    from segrely.app.pipeline.study import run_study
    from segrely.app.pipeline.training_cases import one_choice
    from segrely.schemas.parameters import OF_MODELS, OF_SCORES, RunOptions, allowed

    run_options = RunOptions(mirroring, average, variant, allowed(allow, (*OF_MODELS, *OF_SCORES)))
    models = runnable(models)
    cohort, resolved = cohort_and_study(raw, labels, scheme, task, study, skip_bad=skip_bad)
    resolved = resolved.with_options(convention=convention, min_cases=min_cases)
    model = model_options(
        models, run_options, cohort.task, device=device, pred_scheme=pred_scheme, stock=stock
    )
    chosen = one_choice(out_of_fold=out_of_fold, held_out=held_out, allowed=allow_training_cases)
    if shards is not None and (cluster is None or shards < 1):
        raise InputError("--shards", "it needs a cluster.", "Give 1 or more, with --cluster slurm.")
    defaults = {"time": "4h", "gpus": int(device.startswith("cuda"))}
    given = {"account": account, "partition": partition, "time": time, "gpus": gpus}
    on_cluster = cluster_option(cluster, cluster_file, defaults=defaults, **given)
    return run_study(
        cohort,
        Path(out),
        model,
        resolved,
        training_cases=chosen,
        cluster=on_cluster,
        shards=shards,
        workers=workers,
    )


def preview(
    raw: PathLike,
    *,
    out: PathLike,
    case: str | None = None,
    study: PathLike = "extended",
    labels: PathLike | None = None,
    scheme: str | None = None,
    task: PathLike | None = None,
) -> Path:
    """Draw one case under every condition, to judge the severities.

    Parameters
    ----------
    raw : path
        A folder with cases at any depth. They need no references.
    out : path
        A PNG or PDF file, or a folder.
    case : str, optional
        The case's name. By default, the first case.
    study : str or path
        A preset's name, or a study file.
    labels, scheme, task
        How the cohort is read, as in `prepare`.

    Returns
    -------
    picture : Path
        The file that was written.

    Examples
    --------
    >>> from segrely import app
    >>> print(app.preview("cases", study="quick", out="preview.png"))
    preview.png
    """
    from segrely.app.checks.preview import preview_case
    from segrely.app.pipeline.options import cohort_and_study

    cohort, resolved = cohort_and_study(raw, labels, scheme, task, study)
    return preview_case(cohort, Path(out), resolved, case)


def score(
    reference: PathLike,
    prediction: PathLike,
    *,
    scheme: str | None = None,
    pred_scheme: str | None = None,
    convention: str | None = None,
    population: str | None = None,
    out: PathLike | None = None,
    allow_training_cases: bool = False,
    allow: str | Sequence[str] = (),
    workers: int | None = None,
    task: PathLike | None = None,
) -> dict[str, Any]:
    """Score a mask against its reference, or a folder of masks against theirs.

    Parameters
    ----------
    reference : path
        The reference mask, or a folder of them.
    prediction : path
        The predicted mask, or a folder of them, which are paired with the references by name.
    scheme : str, optional
        The references' label scheme, such as `brats2021`. By default, it is inferred for each case.
    pred_scheme : str, optional
        The predictions' label scheme. By default, that too is inferred.
    convention : {"brats2023", "leaderboard", "paper", "plain"}, optional
        How masks are scored. By default, `brats2023` for BraTS, and `plain` for other tasks.
    population : {"gli", "ssa", "ped", "men", "met"}, optional
        It picks the lesion rule. By default, the cohort's or the name's, or else `gli`.
    out : path, optional
        For folders, a CSV file of all cases.
    allow_training_cases : bool
        Score the masks too that `predict` has marked as of training cases.
    allow : str or sequence of str
        The stops to lift: `unfit-labels`, `loose-pairs` or `map-scale`.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.
    task : path, optional
        A `dataset.json` or a task file. By default, the one with the cases, or else BraTS.

    Returns
    -------
    scores : dict
        For two files, each region's scores. For two folders, a `summary` by region, the rows of
        all `cases`, and the counts `n`, `missing`, `unreadable` and `unpaired`.

    Raises
    ------
    InputError
        If two files differ in their grids, or the labels' meaning is unclear.

    Examples
    --------
    >>> from segrely import app
    >>> reference = "cases/Phantom-00000/Phantom-00000-seg.nii.gz"
    >>> scores = app.score(reference, reference)
    >>> {(own["dice"], own["hd95"]) for own in scores.values()}
    {(1.0, 0.0)}
    """
    from segrely.app.scoring.mask_pairs import Scoring, may_tell_task, require_held_out, score_pair
    from segrely.core.cases.photo_folders import photos_in
    from segrely.core.task.brats import BRATS
    from segrely.core.task.datasets import folder_of_cases
    from segrely.core.task.schemes import parse_scheme, schemes_of_edition
    from segrely.schemas.parameters import OF_FILES, UNFIT_LABELS, allowed

    paths, table = (Path(reference), Path(prediction)), optional_path(out)
    folders = [path if path.is_dir() else folder_of_cases(path) for path in paths]
    settled, declared = BRATS, None
    # Only then, so that two plain files are scored without importing a schema's validator.
    if (photos := photos_in(paths[0])) or task is not None or may_tell_task(folders):
        from segrely.app.pipeline.label_sets import prepared_task
        from segrely.schemas.tasks import resolve_task, scheme_in_task_file, task_of_folders

        # Whatever else lies around a lone picture, only a task file says what it is.
        is_lone = photos == [paths[0]]
        settled = resolve_task(
            task,
            task_of_folders(folders[:1], None, has_scans=False) if is_lone and not task else None,
            prepared=prepared_task(folders[0]),
            references=paths[0] if is_lone else folders[0],
            predictions=folders[1],
            has_scheme=bool(scheme or pred_scheme or population or schemes_of_edition(paths[0])),
        )
        declared = scheme_in_task_file(task)
    scoring = Scoring(
        settled.convention if convention is None else convention,
        population and population.lower(),
        declared if scheme is None else parse_scheme(scheme),
        None if pred_scheme is None else parse_scheme(pred_scheme, "--pred-scheme"),
        task=settled,
        allow=allowed(allow, (UNFIT_LABELS, *OF_FILES)),
    )
    if paths[0].is_dir():
        from segrely.app.scoring.mask_folders import score_folders

        return score_folders(
            *paths, scoring, out=table, workers=workers, allow_training_cases=allow_training_cases
        )
    if paths[0].exists() and paths[1].is_dir():
        raise InputError(paths[1], "it is a folder.", "Give two files, or two folders.")
    if paths[0].exists() and table:
        raise InputError("--out", "it is for two folders.", "For two files, use --json.")
    if not allow_training_cases:
        require_held_out(paths[1].parent, [paths[1]])
    return score_pair(*paths, scoring)
