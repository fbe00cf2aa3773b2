"""Each finished case's scores on disk, so that a run resumes and its memory does not grow.

A case's file is named after all that went into it, so changed inputs never meet earlier work.
"""

import logging
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segrely.core.runtime.files import atomic_path
from segrely.core.runtime.fingerprints import fingerprint
from segrely.core.version import VERSION
from segrely.schemas.cohort import CaseInfo
from segrely.schemas.packing import packed, unpacked
from segrely.schemas.study import Study

# Raise this whenever the content changes. Older files are then made again.
_STORE_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredCase:
    info: CaseInfo
    key: str
    seen_in_training: bool = False


def stored_case(info: CaseInfo, study: Study, *inputs: object) -> StoredCase:
    """`inputs` are fingerprints. Of `cohort.csv`, only the population changes a case's scores."""
    settings = VERSION, _STORE_VERSION, study.preparation_hash, study.analysis_hash
    return StoredCase(info, fingerprint([], settings, info.case, info.population, inputs))


@dataclass(frozen=True)
class CaseStore:
    folder: Path

    def unfinished(self, cases: Collection[StoredCase]) -> set[str]:
        """The keys of those that have no whole file."""
        waiting = {case.key for case in cases if not self._is_whole(case.key)}
        if kept := len(cases) - len(waiting):
            log.info("Keeping %d of %d cases from an earlier run.", kept, len(cases))
        return waiting

    @contextmanager
    def writing(self, key: str) -> Iterator[Callable[[str, Mapping[str, Any]], None]]:
        """Gives a function that adds a named entry. The case counts once the block has ended."""
        with atomic_path(self._path(key)) as partial, zipfile.ZipFile(partial, "w") as archive:
            yield lambda name, tree: archive.writestr(zipfile.ZipInfo(name), packed(tree))

    def read(self, key: str, name: str) -> Any:
        with zipfile.ZipFile(self._path(key)) as archive:
            return unpacked(archive.read(name))

    def keep_only(self, cases: Collection[StoredCase]) -> None:
        wanted = {self._path(case.key) for case in cases}
        for path in {*self.folder.glob("*.case"), *self.folder.glob(".*.case.partial")} - wanted:
            path.unlink()

    def _is_whole(self, key: str) -> bool:
        try:
            with zipfile.ZipFile(self._path(key)) as archive:
                return archive.testzip() is None
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
            return False

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.case"
