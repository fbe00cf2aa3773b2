"""The hashes of a kit's files as they were made."""

from pathlib import Path

from segrely.core.runtime.files import read_text, sha256_of, write_atomically


class Ledger:
    """Each file's hash as it was made, which tells a later build what was damaged or edited."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def record(self, *paths: Path) -> None:
        """Note the hash of each file."""
        for path in paths:
            write_atomically(self._entry(path), sha256_of(path))

    def hash_of(self, path: Path) -> str:
        """Read the hash that was noted."""
        return read_text(self._entry(path))

    def is_unchanged(self, path: Path) -> bool:
        """Whether the file is there, and has the hash that was noted."""
        return path.is_file() and self.knows(path) and sha256_of(path) == self.hash_of(path)

    def knows(self, path: Path) -> bool:
        """Whether a hash was noted."""
        return self._entry(path).is_file()

    def knows_any_in(self, folder: Path) -> bool:
        """Whether a hash was noted for any file of the folder."""
        return self._entry(folder).is_dir()

    def _entry(self, path: Path) -> Path:
        return self._root / ".hashes" / path.relative_to(self._root)
