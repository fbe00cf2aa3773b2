"""The public functions: they settle the arguments, and import a step only when it runs.

So `score` starts without pandas, and all but the model's commands run without torch.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segrely.core.runtime.files import PathLike


def prepare(
    raw: PathLike,
    *,
    out: PathLike,
    study: PathLike = "standard",
    scheme: str | None = None,
    convention: str | None = None,
    min_cases: int | None = None,
    labels: PathLike | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    task: PathLike | None = None,
) -> Path:
    """Check a cohort, add the corruptions, and write OUT/data and OUT/labels.

    Parameters
    ----------
    raw : path
        A folder with labelled cases, at any depth. It is never changed.
    out : path
        The folder for `data`, which a model gets, and `labels`, which `evaluate` gets.
    study : str or path
        A preset's name, or a study file.
    scheme : str, optional
        The references' label scheme, such as `brats2021`. By default, it is inferred for each case.
    convention : {"brats2023", "leaderboard", "paper", "plain"}, optional
        How masks are scored. By default, as the study says.
    min_cases : int, optional
        Groups of fewer patients do not leave the site. By default, as the study says.
    labels : path, optional
        The folder of the references, if they do not lie with the scans.
    skip_bad : bool
        Leave out bad cases and count them, where they would stop the run.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.
    task : path, optional
        A `dataset.json` or a task file. By default, the one with the cases, or else BraTS.

    Returns
    -------
    site : Path
        The same as `out`.

    Raises
    ------
    InputError
        With all the cohort's problems, each with its fix.

    Examples
    --------
    Five cases under the three conditions of `quick` make 15 samples.

    >>> from segrely import app
    >>> site = app.prepare("site-a", study="quick", out="site")
    >>> len(list(site.glob("data/BraTS-REL-*")))
    30
    """
    from segrely.app.pipeline.options import cohort_and_study
    from segrely.app.pipeline.prepare import prepare_site
    from segrely.schemas.prepared import DATA, LABELS

    cohort, resolved = cohort_and_study(raw, labels, scheme, task, study, skip_bad=skip_bad)
    resolved = resolved.with_options(convention=convention, min_cases=min_cases)
    prepare_site(cohort, Path(out, DATA), Path(out, LABELS), resolved, workers=workers)
    return Path(out)


def predict(
    data: PathLike,
    *,
    models: PathLike | Sequence[PathLike],
    out: PathLike,
    study: PathLike = "standard",
    pred_scheme: str | None = None,
    mirroring: bool = False,
    average: str = "probabilities",
    variant: str = "eager",
    stock: bool = False,
    masks_only: bool = False,
    device: str = "auto",
    allow_training_cases: bool = False,
    allow: str | Sequence[str] = (),
    workers: int | None = None,
    task: PathLike | None = None,
) -> Path:
    """Write masks, region probabilities and disagreement maps.

    Parameters
    ----------
    data : path
        `SITE/data`, or any folder of cases. No references are needed.
    models : path or sequence of paths
        nnU-Net results folders, folders above them, or exported zips. Each fold is a member.
    out : path
        The folder for the masks and, under `maps`, the maps.
    study : str or path
        A preset's name, or a study file. It gives the predictors; nothing is corrupted here.
    pred_scheme : str, optional
        The model's label scheme. By default, it is read from the names of its labels.
    mirroring : bool
        Average each member over flips, at up to eight times the cost.
    average : {"probabilities", "logits"}
        What an ensemble averages.
    variant : {"eager", "lean", "graphs", "compiled", "compiled-channels-last"}
        How the network is run.
    stock : bool
        Use nnU-Net's own predictor. It unpickles the checkpoints, which runs any code in them.
    masks_only : bool
        Write nothing but masks.
    device : str
        `auto`, `cpu`, `cuda` for all GPUs, or a list such as `cuda:0,1`.
    allow_training_cases : bool
        With `masks_only`, which cannot mark them, predict training cases too.
    allow : str or sequence of str
        The stops to lift: `same-weights`, `custom-trainer`, `no-postprocessing`,
        `wrong-label-names` or `unrelated-names`.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.
    task : path, optional
        A `dataset.json` or a task file. By default, the one with the cases, or else the model's.

    Returns
    -------
    predictions : Path
        The same as `out`.

    Raises
    ------
    InputError
        If a case or the model cannot be read, or `out` holds predictions of other samples.

    Examples
    --------
    >>> from segrely import app
    >>> masks = app.predict("new-cases", models="model/seed1", masks_only=True, out="masks")
    >>> min(masks.iterdir()).name
    'Phantom-00000.nii.gz'
    """
    from segrely.app.pipeline.batches import splits_of
    from segrely.app.pipeline.options import model_options, model_reader, require_model_extra
    from segrely.app.pipeline.predict import predict_folder
    from segrely.schemas.allowances import OF_MODELS, allowed
    from segrely.schemas.parameters import RunOptions
    from segrely.schemas.study import read_draft
    from segrely.schemas.tasks import resolve_task

    running = RunOptions(mirroring, average, variant, allowed(allow, OF_MODELS))
    require_model_extra()
    draft, reader = read_draft(study), model_reader(models, Path(data))
    settled = resolve_task(task, draft.named_task, cases=[Path(data)], read_model=reader)
    model = model_options(
        models, running, settled, device=device, pred_scheme=pred_scheme, stock=stock
    )
    predict_folder(
        Path(data),
        Path(out),
        model.opener(draft.for_task(settled).estimation),
        masks_only=masks_only,
        workers=workers,
        splits=splits_of(model),
        refuses_training_cases=masks_only and not allow_training_cases,
        task=settled,
    )
    return Path(out)


def evaluate(
    predictions: PathLike,
    *,
    labels: PathLike,
    out: PathLike,
    study: PathLike | None = None,
    scheme: str | None = None,
    pred_scheme: str | None = None,
    convention: str | None = None,
    min_cases: int | None = None,
    held_out: bool = False,
    allow_training_cases: bool = False,
    allow: str | Sequence[str] = (),
    workers: int | None = None,
    task: PathLike | None = None,
) -> Path:
    """Score predictions, and write the statistics and the report.

    Parameters
    ----------
    predictions : path
        A folder of masks, with their maps if there are any.
    labels : path
        `SITE/labels`, or a plain folder of references, whose cases then count as `clean`.
    out : path
        The folder for `submission.yaml`, which is the file to send, and `local`, which stays.
    study : str or path, optional
        A preset's name, or a study file. By default, the study that the labels were prepared for.
    scheme : str, optional
        The label scheme of plain references. By default, it is inferred for each case.
    pred_scheme : str, optional
        The label scheme of the predicted masks, if their folder does not declare it.
    convention : {"brats2023", "leaderboard", "paper", "plain"}, optional
        How masks are scored. By default, as the study says.
    min_cases : int, optional
        Groups of fewer patients do not leave the site. By default, as the study says.
    held_out, allow_training_cases : bool
        What to do about the model's training cases, as in `study`.
    allow : str or sequence of str
        The stops to lift: `unfit-labels` or `voxel-units`.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.
    task : path, optional
        A `dataset.json` or a task file, if the labels and predictions do not carry their task.

    Returns
    -------
    report : Path
        That of `local/report.html`.

    Raises
    ------
    InputError
        If the predictions belong to other labels, are of training cases, or number their labels
        otherwise, or if their maps cannot belong to their masks. A missing mask is no error: it
        gets the worst scores.

    Examples
    --------
    >>> from segrely import app
    >>> site = app.prepare("site-b", study="clean", out="site")
    >>> masks = app.predict(site / "data", models="model/seed1", out="masks")
    >>> print(app.evaluate(masks, labels=site / "labels", out="scored"))
    scored/local/report.html
    """
    from segrely.app.pipeline.evaluate import evaluate_folder
    from segrely.app.pipeline.label_sets import open_labels, prepared_task
    from segrely.app.pipeline.options import scheme_option
    from segrely.app.pipeline.publish import ResultsFolder
    from segrely.app.pipeline.training_cases import ALLOWED, HELD_OUT, one_choice
    from segrely.schemas.allowances import OF_SCORES, allowed
    from segrely.schemas.study import read_draft
    from segrely.schemas.tasks import resolve_task, scheme_in_task_file

    draft = None if study is None else read_draft(study)
    settled = resolve_task(
        task,
        draft.named_task if draft else None,
        prepared=prepared_task(Path(labels)),
        references=Path(labels),
        predictions=Path(predictions),
        has_scheme=bool(scheme or pred_scheme),
    )
    given = draft.for_task(settled) if draft else None
    declared = scheme_option(scheme) or scheme_in_task_file(task)
    label_set = open_labels(Path(labels), given, declared, settled, workers)
    return evaluate_folder(
        Path(predictions),
        label_set,
        ResultsFolder(Path(out)),
        label_set.study.with_options(convention=convention, min_cases=min_cases),
        pred_scheme=scheme_option(pred_scheme, "--pred-scheme"),
        workers=workers,
        training_cases=one_choice({HELD_OUT: held_out, ALLOWED: allow_training_cases}),
        allow=allowed(allow, OF_SCORES),
    )


def study(
    raw: PathLike,
    *,
    models: PathLike | Sequence[PathLike],
    out: PathLike,
    study: PathLike = "standard",
    scheme: str | None = None,
    pred_scheme: str | None = None,
    convention: str | None = None,
    min_cases: int | None = None,
    mirroring: bool = False,
    average: str = "probabilities",
    variant: str = "eager",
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
    resident: bool | None = None,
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
    models : path or sequence of paths
        nnU-Net results folders, folders above them, or exported zips. Each fold is a member.
    out : path
        The folder for `submission.yaml`, which is the file to send, and `local`, which stays.
    study : str or path
        A preset's name, or a study file.
    scheme, convention, min_cases, labels, skip_bad, task
        How the cohort is read and scored, as in `prepare`.
    pred_scheme, mirroring, average, variant, stock, device
        How the model runs, as in `predict`.
    out_of_fold : bool
        Predict each case by the fold that held it out.
    held_out : bool
        Score only the cases that no member was trained on.
    allow_training_cases : bool
        Score training cases too, and mark them. Give at most one of these three.
    allow : str or sequence of str
        The stops to lift: those of `predict` and of `evaluate`.
    cluster, cluster_file, account, partition, time, gpus
        Run as jobs, as in `train`.
    shards : int, optional
        How many jobs. By default, one for every 25 cases.
    resident : bool, optional
        Corrupt and score on the model's device. By default, that is done on a GPU.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.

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
    from segrely.app.pipeline.options import cohort_and_study, model_options, require_model_extra
    from segrely.app.pipeline.study import run_study
    from segrely.app.pipeline.training_cases import ALLOWED, HELD_OUT, OUT_OF_FOLD, one_choice
    from segrely.core.errors import InputError
    from segrely.schemas.allowances import OF_MODELS, OF_SCORES, allowed
    from segrely.schemas.parameters import RunOptions

    running = RunOptions(mirroring, average, variant, allowed(allow, (*OF_MODELS, *OF_SCORES)))
    require_model_extra()
    cohort, resolved = cohort_and_study(raw, labels, scheme, task, study, skip_bad=skip_bad)
    resolved = resolved.with_options(convention=convention, min_cases=min_cases)
    model = model_options(
        models, running, cohort.task, device=device, pred_scheme=pred_scheme, stock=stock
    )
    choices = {OUT_OF_FOLD: out_of_fold, HELD_OUT: held_out, ALLOWED: allow_training_cases}
    chosen = one_choice(choices)
    if shards is not None and (cluster is None or shards < 1):
        raise InputError("--shards", "it needs a cluster.", "Give 1 or more, with --cluster slurm.")
    on_cluster = cluster_option(
        cluster,
        cluster_file,
        defaults={"time": "4h", "gpus": int(device.startswith("cuda"))},
        account=account,
        partition=partition,
        time=time,
        gpus=gpus,
    )
    return run_study(
        cohort,
        Path(out),
        replace(model, resident=resident),
        resolved,
        training_cases=chosen,
        cluster=on_cluster,
        shards=shards,
        workers=workers,
    )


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
    from segrely.app.commands.demo import run_demo
    from segrely.schemas.study import load_study

    return run_demo(
        Path(out), load_study(study), cases=cases, sites=sites, device=device, workers=workers
    )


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
    reference, prediction : path
        Two files, or two folders, whose files are paired by name.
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
    from segrely.app.pipeline.scoring.mask_pairs import (
        Scoring,
        may_tell_task,
        require_held_out,
        score_pair,
    )
    from segrely.core.errors import InputError
    from segrely.core.task.brats import BRATS
    from segrely.core.task.datasets import folder_of_cases
    from segrely.core.task.schemes import parse_scheme, schemes_of_edition
    from segrely.schemas.allowances import OF_FILES, UNFIT_LABELS, allowed

    paths, table = (Path(reference), Path(prediction)), None if out is None else Path(out)
    folders = [path if path.is_dir() else folder_of_cases(path) for path in paths]
    settled, declared = BRATS, None
    # Only then, so that two plain files are scored without importing a schema's validator.
    if task is not None or may_tell_task(folders):
        from segrely.app.pipeline.label_sets import prepared_task
        from segrely.schemas.tasks import resolve_task, scheme_in_task_file

        settled = resolve_task(
            task,
            prepared=prepared_task(folders[0]),
            references=folders[0],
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
        from segrely.app.pipeline.scoring.mask_folders import score_folders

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
    from segrely.app.commands.flag import flag_cases
    from segrely.app.pipeline.options import scheme_option

    return flag_cases(
        Path(predictions),
        Path(calibration),
        None if out is None else Path(out),
        signal=signal,
        false_alarms=false_alarms,
        good_dice=good_dice,
        pred_scheme=scheme_option(pred_scheme, "--pred-scheme"),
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
    from segrely.app.commands.preview import preview_case
    from segrely.app.pipeline.options import cohort_and_study

    cohort, resolved = cohort_and_study(raw, labels, scheme, task, study)
    return preview_case(cohort, Path(out), resolved, case)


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
    scheme, labels, skip_bad, task
        How a cohort is read, as in `prepare`. Predictions are checked against the references in
        `labels`, or else those with `data`.
    allow : str or sequence of str
        `unfit-labels` lets masks pass whose labels do not fit the references.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.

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
    from segrely.app.commands.check import check_cohort, check_predictions, holds_predictions
    from segrely.app.pipeline.options import cohort_and_study, scheme_option
    from segrely.schemas.allowances import UNFIT_LABELS, allowed

    cohort, resolved = cohort_and_study(folder, labels, scheme, task, study, skip_bad=skip_bad)
    lifted = allowed(allow, [UNFIT_LABELS])
    model_scheme = scheme_option(pred_scheme, "--pred-scheme")
    if data is None and not holds_predictions(Path(folder), resolved.task, bool(labels)):
        return check_cohort(cohort, resolved, workers)
    return check_predictions(
        Path(folder),
        None if data is None else Path(data),
        model_scheme,
        workers,
        task,
        labels=cohort.labels,
        scheme=cohort.scheme,
        allow=lifted,
    )


def check_gpu(
    *,
    device: str = "cuda",
    small: bool = False,
    variants: Sequence[str] | None = None,
    time_stock: bool = True,
    workers: int | None = None,
) -> dict[str, Any]:
    """Measure a GPU's parity, speed and memory, with no data or weights.

    Parameters
    ----------
    device : str
        `cuda`, a list such as `cuda:0,1`, or `cpu`.
    small : bool
        Use a size that a CPU can run.
    variants : sequence of str, optional
        The ways to run the network that are timed. By default, all.
    time_stock : bool
        Also time nnU-Net's own commands.
    workers : int, optional
        How many cases are in memory at once. It never changes a result.

    Returns
    -------
    found : dict
        The measurements, which the command prints as JSON. `passed` says whether the device's
        results agree with nnU-Net's.

    Examples
    --------
    On a GPU, call it with no arguments. This tries the check itself on a CPU.

    >>> from segrely import app
    >>> found = app.check_gpu(device="cpu", small=True, variants=["eager"], time_stock=False)
    >>> found["passed"]
    True
    """
    from segrely.app.pipeline.options import require_model_extra
    from segrely.schemas.parameters import RunOptions
    from segrely.schemas.predictions import VARIANTS

    require_model_extra()
    from segrely.app.commands.check_gpu import check_device

    chosen = [RunOptions(variant=variant).variant for variant in variants or VARIANTS]
    return check_device(
        device, small=small, variants=chosen, time_stock=time_stock, workers=workers
    )
