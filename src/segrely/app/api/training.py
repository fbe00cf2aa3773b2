"""The public functions that train a model and check a GPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segrely.core.runtime.files import PathLike


def train(
    raw: PathLike,
    *,
    out: PathLike,
    recipe: str = "paper",
    configuration: str | None = None,
    folds: int | None = None,
    seeds: int = 1,
    seed: int = 1,
    heads: str = "softmax",
    dropout: float = 0.0,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    plan_only: bool = False,
    labels: PathLike | None = None,
    scheme: str | None = None,
    skip_bad: bool = False,
    device: str = "auto",
    workers: int | None = None,
    cluster: str | None = None,
    cluster_file: PathLike | None = None,
    account: str | None = None,
    partition: str | None = None,
    time: str | None = None,
    gpus: int | None = None,
    task: PathLike | None = None,
) -> Path:
    """Train nnU-Net folds and seeded ensembles. Repeat the command to resume.

    Parameters
    ----------
    raw : path
        A folder with labelled cases, at any depth.
    out : path
        The folder for the weights. Give it to other commands as their model.
    recipe : {"paper", "tiny"}
        `paper` is nnU-Net's ResEnc-L, and needs a GPU. `tiny` takes minutes on a CPU.
    configuration : {"3d_fullres", "2d"}, optional
        `2d` learns from single slices. It is the default where each case is a 2-D image.
    folds : int, optional
        How many cross-validation folds. Without it, a fifth of the patients are held out.
    seeds : int
        How many members to train on fold 0's split, each with its own seed.
    seed : int
        The seed of every fold. Further seeds count up from it.
    heads : {"softmax", "regions"}
        A softmax over the labels, or a sigmoid for each region.
    dropout : float
        The share of channels to drop in every stage, for MC dropout, the predictor `dropout`.
    epochs : int, optional
        How many epochs, in place of the recipe's.
    steps_per_epoch : int, optional
        How many steps an epoch has, in place of the recipe's.
    plan_only : bool
        Stop once the network is planned.
    labels, scheme, workers, task
        How the cohort is read, as in `prepare`.
    skip_bad : bool
        Leave out bad cases, where they would stop the run.
    device : str
        `auto`, `cpu`, `cuda` or `cuda:1`. Members train in turn, on one device.
    cluster : {"slurm", "local"}, optional
        Run as jobs, on SLURM or as processes of this machine.
    cluster_file : path, optional
        A YAML file with the cluster's settings.
    account : str, optional
        The account to charge, in place of the cluster file's.
    partition : str, optional
        The partition to run on, in place of the cluster file's.
    time : str, optional
        A job's limit, such as `36h`, in place of the cluster file's. The job then resumes.
    gpus : int, optional
        GPUs for each job.

    Returns
    -------
    path : Path
        `out`, or with `plan_only` the file of the plans.

    Raises
    ------
    InputError
        If a case is bad, or `out` holds a training with other options or cases.

    Examples
    --------
    Without `plan_only`, this trains for some minutes.

    >>> from segrely import app
    >>> app.train("site-a", recipe="tiny", out="trained", plan_only=True).suffix
    '.json'
    """
    from segrely.app.cluster.settings import cluster_option
    from segrely.app.pipeline.options import cohort_and_study, require_model_extra
    from segrely.app.training.train import job_defaults, train_cohort
    from segrely.model.training.workspace import training_settings
    from segrely.schemas.cohort.training import FULL_3D

    require_model_extra()
    settings = training_settings(
        recipe,
        heads=heads,
        dropout=dropout,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        folds=folds,
        seeds=seeds,
        seed=seed,
        configuration=configuration or FULL_3D,
    )
    given = {"account": account, "partition": partition, "time": time, "gpus": gpus}
    defaults = job_defaults(recipe, device)
    on_cluster = cluster_option(cluster, cluster_file, defaults=defaults, **given)
    return train_cohort(
        cohort_and_study(raw, labels, scheme, task, skip_bad=skip_bad)[0],
        Path(out),
        settings,
        device=device,
        workers=workers,
        cluster=on_cluster,
        plan_only=plan_only,
        has_configuration=bool(configuration),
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
    from segrely.schemas.predictions.records import VARIANTS

    require_model_extra()
    from segrely.app.checks.gpu import check_device

    chosen = [RunOptions(variant=variant).variant for variant in variants or VARIANTS]
    return check_device(
        device, small=small, variants=chosen, time_stock=time_stock, workers=workers
    )
