"""The command-line options that `cluster_option` reads."""

from pathlib import Path
from typing import Annotated

import typer

_PANEL = "Cluster"

Kind = Annotated[
    str | None,
    typer.Option(help="slurm, or local for processes on this machine.", rich_help_panel=_PANEL),
]
File = Annotated[
    Path | None,
    typer.Option(help="A YAML file with the settings below, and more.", rich_help_panel=_PANEL),
]
Account = Annotated[str | None, typer.Option(help="The account to charge.", rich_help_panel=_PANEL)]
Partition = Annotated[str | None, typer.Option(help="The partition.", rich_help_panel=_PANEL)]
Time = Annotated[
    str | None,
    typer.Option(help="A job's limit, such as 36h. It then resumes.", rich_help_panel=_PANEL),
]
Gpus = Annotated[int | None, typer.Option(min=0, help="GPUs per job.", rich_help_panel=_PANEL)]
Shards = Annotated[
    int | None,
    typer.Option(min=1, help="Jobs. By default, one for 25 cases.", rich_help_panel=_PANEL),
]
