"""The commands that work on results."""

from pathlib import Path
from typing import Annotated

import typer

from segrely.app.cli_options import MinCases, Out
from segrely.app.federation import api
from segrely.app.scoring.printing import as_json

app = typer.Typer()


@app.command()
def pool(
    out: Out,
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Sites' results.yaml or comparison.yaml, or MedPerf's JSON."),
    ] = None,
    manifest: Annotated[
        Path | None, typer.Option(help="A CSV file with the columns file, site and model.")
    ] = None,
    show: Annotated[
        list[str] | None, typer.Option(help="A model to draw. Repeats. By default, the best three.")
    ] = None,
) -> None:
    """Pool many sites' results into pooled.yaml and a report."""
    print(api.pool(files or [], out=out, manifest=manifest, show=show or ()))


@app.command()
def compare(
    results: Annotated[list[Path], typer.Argument(help="A results folder for each model.")],
    out: Out,
    name: Annotated[list[str] | None, typer.Option(help="A model's name. Repeats.")] = None,
    min_cases: MinCases = None,
) -> None:
    """Test and rank separately run models on the same cases, at the site."""
    print(api.compare(results, out=out, names=name or (), min_cases=min_cases))


@app.command()
def gap(
    source: Annotated[Path, typer.Argument(help="A results folder, or its results.yaml.")],
    target: Annotated[Path | None, typer.Argument(help="Another. By default, the same.")] = None,
    source_group: Annotated[str | None, typer.Option(help="A group or population.")] = None,
    target_group: Annotated[str | None, typer.Option(help="A group or population.")] = None,
    condition: Annotated[str, typer.Option(help="The condition to compare.")] = "clean",
    json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """The generalisation gap: target minus source Dice, for two results or two groups."""
    from segrely.app.federation.gaps import gap_text

    found = api.gap(
        source, target, source_group=source_group, target_group=target_group, condition=condition
    )
    print(as_json(found) if json else gap_text(found))
