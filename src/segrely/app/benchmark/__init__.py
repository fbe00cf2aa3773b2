"""The `segrely benchmark` commands, as Python functions. Each imports its work when it runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from segrely.app.api import optional_path
from segrely.core.errors import InputError
from segrely.core.runtime.files import PathLike

__all__ = ["build", "collect", "register", "rehearse"]


def build(
    *,
    models: PathLike | Sequence[PathLike],
    out: PathLike,
    study: PathLike = "standard",
    pred_scheme: str | None = None,
    convention: str | None = None,
    min_cases: int | None = None,
    mirroring: bool = False,
    average: str = "probabilities",
    variant: str = "auto",
    masks_only: bool = False,
    allow: str | Sequence[str] = (),
    max_cpu_hours: float = 2.0,
    demo_cases: int = 2,
    sif: bool = False,
    challenge: bool = False,
    engine: str | None = None,
    base_image: str | None = None,
    wheels: PathLike | None = None,
    torch: str | None = None,
    task: PathLike | None = None,
    private: bool = False,
    benchmark: int | str | None = None,
    medperf: PathLike = "medperf",
    orientation: str | None = None,
) -> Path:
    """Make the images, weights and demo data of a benchmark, or of a model that joins one.

    It needs Podman or Docker.

    Parameters
    ----------
    models : path or sequence of paths
        The model: nnU-Net's results folders or zips, ONNX files with cards, or Python files.
    out : path
        The folder to write, which is called the kit.
    study : str or path
        A preset's name, or a study file.
    convention : {"brats2023", "leaderboard", "paper", "plain"}, optional
        How masks are scored. By default, as the study says.
    min_cases : int, optional
        Groups of fewer patients do not leave a site. By default, the study file's value, or 10.
    pred_scheme, mirroring, average, variant, masks_only, allow
        How the model runs, as in `segrely.app.predict`.
    max_cpu_hours : float
        At a site without a GPU, the model stops if it would take longer.
    demo_cases : int
        How many phantoms MedPerf's compatibility test gets, from 1 to 100.
    sif : bool
        Also make SIF files, with Apptainer or Singularity.
    challenge : bool
        Also make a BraTS challenge image, which holds the weights.
    engine : {"podman", "docker"}, optional
        By default, the first that works.
    base_image : str, optional
        Any image with Python 3.11 and its `venv` module.
    wheels : path, optional
        Install from this folder of wheels, with no network.
    torch : str, optional
        Another build of torch for the model's image, as pip takes it.
    task : path, optional
        A `dataset.json` or a task file. By default, the study's task, or else an nnU-Net's,
        or else BraTS.
    private : bool
        Put the weights into the model's image, and encrypt it with GnuPG. The key is in `KIT/keys`.
    benchmark : int or str, optional
        Build the model alone, for the study and task of the benchmark with this id or name.
    medperf : path
        The `medperf` program, which is asked for that benchmark.
    orientation : str, optional
        How models get the volumes at every site: LPS, RAS, another such code, or `as stored`.
        By default, as the study says. One is needed unless every member declares its own.

    Returns
    -------
    kit : Path
        The same as `out`.

    Raises
    ------
    InputError
        If the model or the study is unusable, no engine works, or an image fails to build.

    Examples
    --------
    >>> from segrely.app import benchmark
    >>> kit = benchmark.build(models="model", out="kit", study="quick", demo_cases=1)
    >>> (kit / "upload" / "weights.tar.gz").is_file()
    True
    """
    from segrely.app.benchmark.building import build_kit
    from segrely.app.benchmark.client import Client
    from segrely.app.benchmark.image_plan import KitOptions
    from segrely.app.benchmark.images import ImageOptions
    from segrely.app.benchmark.joining import fetch_benchmark
    from segrely.app.benchmark.trial import Given
    from segrely.app.benchmark.weights import packable
    from segrely.app.pipeline.options import model_reader
    from segrely.core.task.descriptions import oriented
    from segrely.model.sources import unpacked
    from segrely.schemas.parameters import OF_MODELS, ModelParameters, RunOptions, allowed
    from segrely.schemas.study import read_draft
    from segrely.schemas.tasks import resolve_task

    paths, given = packable(models), Given(task=True, orientation=True)
    joining, reader = None, model_reader(paths, has_scheme=bool(pred_scheme))
    if benchmark is None:
        draft = read_draft(study)
        settled = resolve_task(task, draft.named_task, read_model=reader)
        resolved = draft.for_task(settled).with_options(convention=convention, min_cases=min_cases)
        resolved = replace(resolved, task=oriented(resolved.task, orientation, "--orientation"))
        has_orientation = orientation is not None or "orientation" in (draft.document or ())
        given = Given(bool(task or draft.named_task), has_orientation)
    elif (study, convention, min_cases, orientation) != ("standard", None, None, None):
        fix = "Leave out --study, --convention, --min-cases and --orientation."
        raise InputError("--benchmark", "the benchmark has its own study.", fix)
    else:
        joining = fetch_benchmark(benchmark, Client(os.fspath(medperf)))
        resolved, variant = joining.study(task, reader), joining.variant(variant)
    model = ModelParameters(
        **vars(resolved.predictor_settings)
        | vars(RunOptions(mirroring, average, variant, allowed(allow, OF_MODELS))),
        masks_only=masks_only,
        pred_scheme=pred_scheme,
        max_cpu_hours=max_cpu_hours,
    )
    image = ImageOptions(base_image, optional_path(wheels), torch)
    options = KitOptions(image, joining, demo_cases, private, sif, challenge, engine)
    with unpacked(paths) as opened:
        build_kit(Path(out), resolved, cast(list[Path], opened), model, options, given)
    return Path(out)


def rehearse(
    kit: PathLike,
    *,
    out: PathLike | None = None,
    data: PathLike | None = None,
    engine: str | None = None,
    gpus: bool = False,
) -> Path:
    """Run the five tasks in their containers as MedPerf would, with no server.

    A model that joins a benchmark is run between that benchmark's own two containers.

    Parameters
    ----------
    kit : path
        The kit's folder, which ``segrely benchmark build`` wrote.
    out : path, optional
        The folder for the tasks' outputs. By default, `KIT/rehearsal`.
    data : path, optional
        A raw cohort, in place of the kit's demo data.
    engine : {"podman", "docker", "apptainer", "singularity"}, optional
        By default, the first that works.
    gpus : bool
        Give the model all GPUs, and fail if it cannot use them.

    Returns
    -------
    report : Path
        The report that a site would get.

    Raises
    ------
    InputError
        If a file of the kit has changed, or a task fails.

    Examples
    --------
    This needs a container engine, and a kit from `build`.

    >>> from segrely.app import benchmark
    >>> benchmark.rehearse("kit", data="cases").name  # doctest: +SKIP
    'report.html'
    """
    from segrely.app.benchmark.rehearsing import rehearse_kit

    folder = Path(kit, "rehearsal") if out is None else Path(out)
    return rehearse_kit(Path(kit), folder, raw=optional_path(data), engine=engine, gpus=gpus)


def register(
    kit: PathLike,
    *,
    name: str,
    url: str | None = None,
    links: Mapping[str, str] | None = None,
    description: str = "Does a segmentation model know when it is wrong?",
    sif: bool = False,
    model_only: bool = False,
    gpus: bool = False,
    medperf: PathLike = "medperf",
    dry_run: bool = False,
    yes: bool = False,
) -> dict[str, int]:
    """Submit the containers, the model and the benchmark to the server of medperf's profile.

    A model that was built for a benchmark is submitted alone, and asks to join it.
    A registration is final, and a new client's profile is the public server. After a failure,
    call it again: it skips what the server has already.

    Parameters
    ----------
    kit : path
        The kit's folder, which ``segrely benchmark build`` wrote.
    name : str
        The name of the benchmark, or of a model that joins one. It must be unique on the server.
    url : str, optional
        Where `KIT/upload` is hosted.
    links : mapping of str to str, optional
        For a file that is hosted elsewhere, its name and its URL or `synapse:ID`.
    description : str
        One line about the benchmark.
    sif : bool
        Register the SIF files, which Docker cannot run.
    model_only : bool
        Submit the model alone, to associate it with another benchmark.
    gpus : bool
        Run MedPerf's compatibility test on the GPUs.
    medperf : path
        The `medperf` program.
    dry_run : bool
        Only print the plan. The server is not contacted.
    yes : bool
        Do not ask before contacting the server.

    Returns
    -------
    ids : dict of str to int
        The server's ids of `prep`, `metrics`, `model` and `benchmark`. A dry run gives none.

    Raises
    ------
    InputError
        If a hash or a link is wrong, a name is taken, or `medperf` fails.

    Examples
    --------
    >>> from segrely.app import benchmark
    >>> kit = benchmark.build(models="model", out="kit", study="quick", demo_cases=1)
    >>> benchmark.register(kit, name="Trial", url="https://example.org/kit-1", dry_run=True)
    Server: ...
    Sites will download:
      https://example.org/kit-1/...
    {}
    """
    from segrely.app.benchmark.client import Client
    from segrely.app.benchmark.entries import Registration
    from segrely.app.benchmark.kit import open_kit
    from segrely.app.benchmark.registering import register_kit

    registration = Registration(
        open_kit(Path(kit)), name, description, url, links or {}, sif=sif, model_only=model_only
    )
    client = Client(os.fspath(medperf), gpus)
    return register_kit(registration, client, dry_run=dry_run, yes=yes)


def collect(
    benchmark: int | str,
    *,
    out: PathLike,
    without: Sequence[int] = (),
    show: Sequence[str] = (),
    alpha: float = 0.1,
    guarantee: str | None = None,
    allow_partial: bool = False,
    allow_unmatched: bool = False,
    allow_training_cases: bool = False,
    medperf: PathLike = "medperf",
) -> Path:
    """Fetch the approved results of your benchmark from the server, and pool them.

    It says which requests await your answer, and which site still owes which result. It writes
    nothing to the server.

    Parameters
    ----------
    benchmark : int or str
        Its id or name, on the server of medperf's profile.
    out : path
        The folder to write.
    without : sequence of int
        The id of an approved dataset to leave out. The report names it.
    show, alpha, guarantee, allow_partial, allow_unmatched, allow_training_cases
        As in `segrely.app.pool`.
    medperf : path
        The `medperf` program.

    Returns
    -------
    report : Path
        That of `report.html`.

    Raises
    ------
    InputError
        If the benchmark is not yours, no result counts yet, or `pool` would refuse the results.

    Examples
    --------
    This needs a server, and a benchmark from `register`.

    >>> from segrely.app import benchmark
    >>> benchmark.collect(1, out="pooled").name  # doctest: +SKIP
    'report.html'
    """
    from segrely.app.benchmark.client import Client
    from segrely.app.benchmark.collecting import collect_benchmark
    from segrely.app.federation.pool import PoolOptions

    options = PoolOptions(show, alpha, guarantee, allow_unmatched, allow_training_cases)
    client = Client(os.fspath(medperf))
    return collect_benchmark(
        benchmark, Path(out), options, client, without=without, allow_partial=allow_partial
    )
