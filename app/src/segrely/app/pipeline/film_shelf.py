"""The viewer's films on disk. Only those of cases that may yet be among the worst are kept."""

import re
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrely.core.runtime.files import atomic_path
from segrely.metrics.case.films import FilmMaker, Rank, in_the_running, shown_cases
from segrely.schemas.packing import packed, unpacked

# Raise the number whenever the content of a film changes. Older ones are then made again.
_RANK, _FILM = "rank", "film 2"
_FILE_NAME = re.compile(r"\.?[0-9a-f]{32}\.film(\.partial)?")
Film = Mapping[str, Any]


@dataclass(frozen=True)
class FilmShelf:
    """`keys` are those of one run's cases. Other films in the folder are left alone."""

    folder: Path
    keys: Collection[str]

    def offer(self, key: str, rank: Rank, maker: FilmMaker) -> None:
        ranks = self.ranks() | {key: rank}
        running = in_the_running(list(ranks.values()))
        if rank in running:
            with atomic_path(self._path(key)) as partial, zipfile.ZipFile(partial, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_RANK), packed(list(rank)))
                archive.writestr(zipfile.ZipInfo(_FILM), packed(maker.film(rank)))
        for beaten in (each for each, own in ranks.items() if own not in running):
            self._path(beaten).unlink(missing_ok=True)

    def ranks(self) -> dict[str, Rank]:
        """Of the films that are whole. Another worker may remove one at any time."""
        present, found = {path.stem for path in self.folder.glob("*.film")}, {}
        for key in (key for key in self.keys if key[:32] in present):
            with (
                suppress(OSError, EOFError, ValueError, RuntimeError, KeyError, zipfile.BadZipFile),
                zipfile.ZipFile(self._path(key)) as archive,
            ):
                if _FILM in archive.namelist() and archive.testzip() is None:
                    found[key] = as_rank(unpacked(archive.read(_RANK)))
        return found

    def lacking(self, finished: Mapping[str, Rank]) -> list[str]:
        """The finished cases that need a film again, as once worse ones have left the cohort."""
        running, kept = in_the_running(list(finished.values())), self.ranks()
        return [key for key, rank in finished.items() if rank in running and key not in kept]

    def shown(self) -> tuple[list[Film], list[Film]]:
        """As in `shown_cases`."""
        keys = {rank: key for key, rank in self.ranks().items()}
        lowest, failures = shown_cases(list(keys))
        return [self._film(keys[r]) for r in lowest], [self._film(keys[r]) for r in failures]

    def remove(self) -> None:
        for key in self.keys:
            self._path(key).unlink(missing_ok=True)

    def remove_others(self) -> None:
        found = {p for p in self.folder.glob("*.film*") if _FILE_NAME.fullmatch(p.name)}
        for path in found - set(map(self._path, self.keys)):
            path.unlink()

    def _film(self, key: str) -> Film:
        with zipfile.ZipFile(self._path(key)) as archive:
            return dict(unpacked(archive.read(_FILM)))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.film"


def as_rank(stored: list[Any]) -> Rank:
    return Rank(stored[0], tuple(stored[1]), *stored[2:])
