"""The public functions that work on results. Each imports its step only when it runs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from segrely.app.api import PathLike


def pool(
    files: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    manifest: PathLike | None = None,
    show: Sequence[str] = (),
) -> Path:
    """Pool sites' results, and write `pooled.yaml`. Returns the report's path."""
    from segrely.app.federation.pooling import pool_files

    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    listed = None if manifest is None else Path(manifest)
    return pool_files(paths, Path(out), manifest=listed, show=show)


def compare(
    results: Sequence[PathLike],
    *,
    out: PathLike,
    names: Sequence[str] = (),
    min_cases: int | None = None,
) -> Path:
    """Test and rank models from their results folders. Returns the report's path."""
    from segrely.app.federation.comparing import compare_folders

    return compare_folders([*map(Path, results)], Path(out), names=names, min_cases=min_cases)


def gap(
    source: PathLike,
    target: PathLike | None = None,
    *,
    source_group: str | None = None,
    target_group: str | None = None,
    condition: str = "clean",
) -> dict[str, Any]:
    """Target minus source Dice under `regions`, and whether the two were `matched`."""
    from segrely.app.federation.gaps import gap_between

    paths = Path(source), Path(source if target is None else target)
    return gap_between(paths, (source_group, target_group), condition)
