"""Reading and writing Docker archives as streams, without a container engine."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from segrely.core.errors import InputError

_MANIFEST, _CHUNK = "manifest.json", 2**20
_CREATED = "1970-01-01T00:00:00Z"
_GZIP = b"\x1f\x8b"
_FIX = "Give a file that `podman save` or `docker save` wrote, or build the kit again."
# Writes one file of an archive.
_Content = Callable[[IO[bytes]], object]


def name_in(archive: Path) -> str:
    """Read the name of the image in `archive`, with its tag."""
    with _opened(archive) as image:
        if not image.names:
            raise InputError(archive, "its image has no name.", "Save the image by its name.")
        return image.names[0]


def add_files(archive: Path, name: str, files: Mapping[str, Path], out: Path) -> None:
    """Write the image in `archive` to `out` as `name`, with one more layer that holds `files`.

    Their keys are paths from the image's root. Root owns them, and everyone may read them.
    """
    with _opened(archive) as image:
        layers = [partial(image.copy_layer, number) for number in range(len(image.layers))]
        _write(out, name, image.config, [*layers, partial(_pack, files)])


@dataclass(frozen=True)
class _Image:
    """The first image of an open archive."""

    path: Path
    tar: tarfile.TarFile
    names: list[str]
    config: dict[str, Any]
    # Each layer's file in the archive, and the digest of its plain content.
    layers: list[tuple[str, str]]

    def open_layer(self, number: int) -> IO[bytes]:
        """Open a layer's plain content. The containerd store saves it compressed."""
        file = _member(self.tar, self.layers[number][0])
        is_compressed = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_compressed else file

    def copy_layer(self, number: int, out: IO[bytes]) -> None:
        """Copy a layer's plain content. It is checked, as a new archive would vouch for damage."""
        name, digest = self.layers[number]
        shutil.copyfileobj(self.open_layer(number), hashed := _Hashing(out), _CHUNK)
        if f"sha256:{hashed.sha256.hexdigest()}" != digest:
            cause = f"its layer {name} is damaged, or compressed otherwise than with gzip."
            raise InputError(self.path, cause, _FIX)


@contextmanager
def _opened(archive: Path) -> Iterator[_Image]:
    if not archive.is_file():
        raise InputError(archive, "no such file.", _FIX)
    try:
        with tarfile.open(archive) as tar:
            try:
                manifest = json.load(_member(tar, _MANIFEST))[0]
                config = json.load(_member(tar, manifest["Config"]))
                layers = list(zip(manifest["Layers"], config["rootfs"]["diff_ids"], strict=True))
            except (LookupError, TypeError, ValueError) as error:
                raise tarfile.ReadError from error
            yield _Image(archive, tar, manifest.get("RepoTags") or [], config, layers)
    except (tarfile.ReadError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(archive, "it is no whole Docker archive.", _FIX) from error


def _member(tar: tarfile.TarFile, name: str) -> IO[bytes]:
    if name not in tar.getnames() or (file := tar.extractfile(name)) is None:
        raise tarfile.ReadError(name)
    return file


class _Hashing(io.RawIOBase):
    """Passes bytes on to a file, and hashes and counts them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self.sha256 = file, 0, hashlib.sha256()

    def write(self, data: Any) -> int:
        """Pass `data` on."""
        self.sha256.update(data)
        self._size += len(data)
        return self._file.write(data)

    def tell(self) -> int:
        """Count the bytes so far."""
        return self._size


def _pack(files: Mapping[str, Path], out: IO[bytes]) -> None:
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."}
    with tarfile.TarFile(fileobj=out, mode="w", encoding="utf-8") as tar:
        for name in sorted({*folders, *files}):
            # A fresh entry has no owner and no time, and everyone may read it.
            entry = tarfile.TarInfo(name)
            if name in folders:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(entry)
            else:
                entry.size = files[name].stat().st_size
                with files[name].open("rb") as content:
                    tar.addfile(entry, content)


def _write(out: Path, name: str, config: Mapping[str, Any], layers: Sequence[_Content]) -> None:
    """Write an archive that depends only on the layers and on how the image runs."""
    with out.open("wb") as file:
        names: list[str] = []
        for layer in layers:
            start = file.tell()
            names.append(_append(file, "{}.tar", layer))
            if names[-1] in names[:-1]:
                file.seek(file.truncate(start))
        # The rest of a configuration tells when, where and by which engine it was built.
        kept = {k: config[k] for k in ("architecture", "os", "variant", "config") if k in config}
        digests = [f"sha256:{layer.removesuffix('.tar')}" for layer in names]
        kept["rootfs"] = {"type": "layers", "diff_ids": digests}
        kept |= {"created": _CREATED, "history": [{"created": _CREATED}] * len(names)}
        config_name = _append(file, "{}.json", _as_json(kept))
        manifest = [{"Config": config_name, "RepoTags": [name], "Layers": names}]
        _append(file, _MANIFEST, _as_json(manifest))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _append(file: IO[bytes], pattern: str, content: _Content) -> str:
    """Add a file to an archive, and return its name: `pattern`, filled with the file's hash."""
    start = file.tell()
    file.write(bytes(tarfile.BLOCKSIZE))
    content(cast(IO[bytes], hashed := _Hashing(file)))
    file.write(bytes(-hashed.tell() % tarfile.BLOCKSIZE))
    entry = tarfile.TarInfo(pattern.format(hashed.sha256.hexdigest()))
    entry.size = hashed.tell()
    file.seek(start)
    # Only GNU's header stays one block long for a file of over 8 GB.
    file.write(entry.tobuf(tarfile.GNU_FORMAT))
    file.seek(0, io.SEEK_END)
    return entry.name


def _as_json(document: object) -> _Content:
    return lambda out: out.write(json.dumps(document, sort_keys=True).encode())
