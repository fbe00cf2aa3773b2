"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_SCHEMES = "brats2021, brats2023, brats2024, ped2024, msd, or core=2,oedema=3,enhancing=1"
STUDIES = "standard, paper, quick, clean, extended, mirroring, or a study file."
CONVENTIONS = "How masks are scored: brats2023, leaderboard or paper."

Raw = Annotated[Path, typer.Argument(help="A folder with BraTS cases at any depth.")]
Labels = Annotated[
    Path | None, typer.Option(help="The folder of the references, if it is not RAW.")
]
SkipBad = Annotated[
    bool, typer.Option("--skip-bad", help="Leave out bad cases. The results count them.")
]
Out = Annotated[Path, typer.Option(help="The folder to write.")]
Models = Annotated[
    list[Path],
    typer.Option(help="An nnU-Net results folder, a folder above one, or a zip. Repeats."),
]
Study = Annotated[str, typer.Option(help=STUDIES)]
Scheme = Annotated[str | None, typer.Option(help=f"The references' labels: {_SCHEMES}.")]
PredScheme = Annotated[str | None, typer.Option(help=f"The model's labels: {_SCHEMES}.")]
Convention = Annotated[str | None, typer.Option(help=CONVENTIONS)]
MinCases = Annotated[
    int | None, typer.Option(min=1, help="results.yaml withholds groups of fewer patients.")
]
Mirroring = Annotated[bool, typer.Option(help="Average over flips, at eight times the cost.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda (all GPUs) or cuda:0,1.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Cases in memory at once. It never changes a result.")
]
MasksOnly = Annotated[
    bool, typer.Option(help="Write nothing but masks, as the BraTS metrics container demands.")
]
Average = Annotated[str, typer.Option(help="What an ensemble averages: probabilities or logits.")]
Variant = Annotated[str, typer.Option(help="eager, graphs, compiled or compiled-channels-last.")]
Stock = Annotated[
    bool, typer.Option("--stock", help="Use nnU-Net's own predictor. It unpickles checkpoints.")
]
