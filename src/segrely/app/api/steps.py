"""The public functions that run a study in steps: `prepare`, `predict` and `evaluate`."""

from collections.abc import Sequence
from pathlib import Path

from segrely.app.api import Models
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
    models: Models,
    out: PathLike,
    study: PathLike = "standard",
    pred_scheme: str | None = None,
    mirroring: bool = False,
    average: str = "probabilities",
    variant: str = "auto",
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
    models : path, callable, or sequence of them
        nnU-Net results folders, folders above them or exported zips, ONNX files with a card, or
        Python files. Each fold, network or function is a member.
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
    variant : str
        How the network is run. On a CPU, `auto` takes `bfloat16` if the processor has it and the
        network is wide, and `float32` is the exact way. On a GPU it takes `lean`, and `eager` is
        plain torch in float16.
    stock : bool
        Use nnU-Net's own predictor. It unpickles the checkpoints, which runs any code in them.
    masks_only : bool
        Write nothing but masks, as the BraTS metrics container demands.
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
    from segrely.app.pipeline.options import model_options, model_reader, runnable
    from segrely.app.pipeline.predict import as_prepared, predict_folder
    from segrely.app.pipeline.training_cases import splits_of
    from segrely.schemas.parameters import OF_MODELS, RunOptions, allowed
    from segrely.schemas.study import read_draft
    from segrely.schemas.tasks import resolve_task

    run_options = RunOptions(mirroring, average, variant, allowed(allow, OF_MODELS))
    models = runnable(models)
    draft, reader = read_draft(study), model_reader(models, Path(data))
    settled = resolve_task(task, draft.named_task, cases=[Path(data)], read_model=reader)
    settled = as_prepared(draft.for_task(settled).task, Path(data))
    model = model_options(
        models, run_options, settled, device=device, pred_scheme=pred_scheme, stock=stock
    )
    predict_folder(
        Path(data),
        Path(out),
        model.opener(draft.for_task(settled).predictor_settings),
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
    convention, min_cases, workers
        How the cases are scored, as in `prepare`.
    held_out, allow_training_cases : bool
        What to do about the model's training cases, as in `study`.
    allow : str or sequence of str
        The stops to lift: `unfit-labels` or `voxel-units`.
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
    from segrely.app.pipeline.training_cases import one_choice
    from segrely.schemas.parameters import OF_SCORES, allowed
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
    settled = given.task if given else settled
    declared = scheme_option(scheme) or scheme_in_task_file(task)
    label_set = open_labels(Path(labels), given, declared, settled, workers)
    return evaluate_folder(
        Path(predictions),
        label_set,
        ResultsFolder(Path(out)),
        label_set.study.with_options(convention=convention, min_cases=min_cases),
        pred_scheme=scheme_option(pred_scheme, "--pred-scheme"),
        workers=workers,
        training_cases=one_choice(held_out=held_out, allowed=allow_training_cases),
        allow=allowed(allow, OF_SCORES),
    )
