"""Where jobs run and what each may use: a command's defaults, then a file, then the options."""

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from segrely.core.errors import InputError
from segrely.schemas.documents import read_settings, record_of, validate
from segrely.schemas.records import Count, Keywords, Positive, Record

SLURM, LOCAL = "slurm", "local"
_MINUTES_PER_UNIT = {"m": 1, "h": 60, "d": 24 * 60}
# SLURM may warn of the limit a minute early, and a job that is warned at once never gets on.
_LEAST_MINUTES = 2
_Option = Annotated[str, Keywords(pattern="^[a-z][a-z-]*$")]


@dataclass(frozen=True, kw_only=True)
class ClusterFile(Record):
    """The file of --cluster-file. What is None is left to the cluster's own defaults."""

    FORMAT, IS_USER_WRITTEN = "cluster", True
    account: str | None = None
    partition: str | None = None
    # Such as 90m, 36h or 2d. A bare number is refused.
    time: str | int = "4h"
    gpus: Count = 0
    cpus: Positive | None = None
    memory_gb: Positive | None = None
    at_once: Positive | None = None
    retries: Count = 2
    # Shell lines to run before each job.
    setup: Sequence[str] = ()
    # Further options of sbatch, by their long names.
    sbatch: Mapping[_Option, str | int] = field(default_factory=dict)


@dataclass(frozen=True)
class Cluster(ClusterFile):
    """The settings of the jobs, and the `kind` of cluster that runs them."""

    kind: str

    @property
    def minutes(self) -> int:
        """A job's time limit."""
        return _minutes(self.time, "--time")


def cluster_option(
    kind: str | None,
    file: str | os.PathLike[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    **options: Any,
) -> Cluster | None:
    """The cluster asked for, if any. Options have the file's keys, and are None if not given."""
    given = {key: value for key, value in options.items() if value is not None}
    if kind is None:
        if file is not None or given:
            option = f"--{next(iter(given), 'cluster-file')}"
            raise InputError(option, "it applies only to a cluster.", "Add --cluster slurm.")
        return None
    _require_usable(kind)
    in_file = {} if file is None else _read_file(Path(file))
    values = {**(defaults or {}), **in_file, **validate(given, "cluster", "the cluster's options")}
    cluster = record_of(values | {"kind": kind}, Cluster, "--cluster-file")
    _minutes(cluster.time, "--time" if "time" in given or file is None else Path(file))
    return cluster


def _read_file(path: Path) -> dict[str, Any]:
    document = read_settings(path, ClusterFile)
    texts = [document.get("account"), document.get("partition")]
    if any("\n" in str(text) for text in (*texts, *document.get("sbatch", {}).values())):
        raise InputError(path, "an option of sbatch has several lines.", "Write it on one.")
    return document


def _minutes(time: str | int, source: Path | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mhd])", str(time))
    minutes = math.ceil(float(match[1]) * _MINUTES_PER_UNIT[match[2]]) if match else 0
    if minutes < _LEAST_MINUTES:
        fix = f"Give at least {_LEAST_MINUTES} minutes, with a unit: 90m, 36h or 2d."
        raise InputError(source, f"{time!r} is no usable time limit.", fix)
    return minutes


def _require_usable(kind: str) -> None:
    if kind not in (SLURM, LOCAL):
        raise InputError("--cluster", f"{kind!r} is unknown.", f"Give {SLURM} or {LOCAL}.")
    if find_spec("submitit") is None:
        raise InputError(
            "submitit",
            "it is not installed, and --cluster needs it.",
            "Install the `cluster` extra, segrely[cluster]: in a checkout of segrely, run "
            '`pip install ".[model,cluster]"`.',
        )
    for program in ("sbatch", "srun", "squeue") if kind == SLURM else ():
        if shutil.which(program) is None:
            fix = "Run this on a login node of the cluster, or give --cluster local."
            raise InputError("--cluster slurm", f"there is no {program} on the PATH.", fix)
