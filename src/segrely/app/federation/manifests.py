"""The manifest of `pool`: a table that names the site and model of each file or record."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrely.app.federation.exports import Names, Run
from segrely.core.errors import InputError, listed
from segrely.schemas.results import sections
from segrely.schemas.results.sections import COMPARISON_FILE
from segrely.schemas.results.submission import SUBMISSION_FILE
from segrely.schemas.tables import read_table

# For a site and a model: what it is called, the column of its id, and what MedPerf calls it.
_SIDES = (("site", "dataset", "dataset"), ("model", "model_id", "model"))


@dataclass(frozen=True)
class _Row:
    """A site and a model, with their file, or their ids on a MedPerf server, or both."""

    file: Path | None
    names: tuple[str, str]
    ids: Run


@dataclass(frozen=True)
class Manifest:
    """The rows of a manifest."""

    path: Path
    rows: Sequence[_Row]

    @property
    def files(self) -> list[Path]:
        """The files that it lists, resolved."""
        return list(dict.fromkeys(row.file for row in self.rows if row.file))

    def names_of(self, file: Path) -> tuple[str, str]:
        """Give the site and model of a site's own file."""
        resolved = file.resolve()
        rows = [row for row in self.rows if row.file == resolved]
        if not rows:
            raise InputError(file, f"{self.path} does not list it.", "Add a row for it.")
        if rows[1:]:
            raise InputError(self.path, f"it lists {file} twice.", "Keep one row.")
        if not rows[0].names[0]:
            raise InputError(self.path, f"the row of {file} lacks its site.", "Fill it in.")
        return rows[0].names

    def names_in(self, runs_in: Mapping[Path, Collection[Run]]) -> Names:
        """Name the sites and models of MedPerf's exports, given the runs in each resolved file."""
        named: tuple[dict[str, str], ...] = ({}, {})
        for row in (row for row in self.rows if row.file is None or row.file in runs_in):
            runs = [
                run
                for file in ([row.file] if row.file else runs_in)
                for run in runs_in[file]
                if all(wanted in ("", found) for wanted, found in zip(row.ids, run, strict=True))
            ]
            if not runs:
                called = " at ".join(filter(None, row.names[::-1]))
                cause = f"no result has the ids given for {called}."
                raise InputError(self.path, cause, "Correct them, or remove the row.")
            for side in (side for side, name in enumerate(row.names) if name):
                self._name(side, {run[side] for run in runs}, row.names[side], named[side])
        return Names(*named)

    def _name(self, side: int, ids: Collection[str], name: str, named: dict[str, str]) -> None:
        what, column, kind = _SIDES[side]
        if len(ids) > 1:
            cause = f"the {what} {name!r} could be any of the {kind}s {listed(sorted(ids))}."
            fix = f"Give each {what} a row, with its id in the column `{column}`."
            raise InputError(self.path, cause, fix)
        (number,) = ids
        if (earlier := named.setdefault(number, name)) != name:
            cause = f"it calls the {kind} {number} both {earlier!r} and {name!r}."
            raise InputError(self.path, cause, "Keep one name.")
        if twins := [other for other in named if other != number and named[other] == name]:
            cause = f"it calls the {kind}s {twins[0]} and {number} both {name!r}."
            raise InputError(self.path, cause, "Name them apart.")


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, whose files are found from its own folder."""
    rows = []
    for row in read_table(path, ["site"], is_user_written=True):
        site, model = (row.get(what) or "" for what, _, _ in _SIDES)
        dataset, model_id = (
            (row.get(column) or "").lower().removeprefix(f"{kind}-") for _, column, kind in _SIDES
        )
        if not ((row.get("file") or dataset) and site) and not (model_id and model):
            fix = "Fill in the columns `file` and `site`. For MedPerf's export, add `dataset`."
            raise InputError(path, f"a row lacks its file or site: {row}.", fix)
        file = _listed_file(row["file"], path) if row.get("file") else None
        rows.append(_Row(file, (site, model), (dataset, model_id)))
    for side, (what, _, _) in enumerate(_SIDES):
        spellings = {row.names[side] for row in rows}
        for name, count in Counter(each.casefold() for each in spellings).items():
            if count > 1:
                cause = f"two of its {what}s are {name!r} in different letter case."
                raise InputError(path, cause, "Spell them alike, or name them apart.")
    return Manifest(path, rows)


def _listed_file(cell: str, manifest: Path) -> Path:
    written = Path(cell.replace("\\", "/"))
    beside = manifest.parent / written
    return file_in(beside if beside.exists() or not written.exists() else written).resolve()


def file_in(path: Path) -> Path:
    """The file of results that a path stands for, which may be a folder."""
    if not path.is_dir():
        return path
    files = path / COMPARISON_FILE, sections.results_file_in(path), path / SUBMISSION_FILE
    return next(filter(Path.exists, files), files[-1])
