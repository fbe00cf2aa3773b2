"""Reading and writing Docker archives as streams, without a container engine."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any, cast

from zlib_ng import zlib_ng

from segrely.core.errors import InputError

_MANIFEST, _CHUNK = "manifest.json", 2**20
_CREATED = "1970-01-01T00:00:00Z"
_GZIP_START, _GZIP_BITS, _LEVEL = b"\x1f\x8b", 31, 2
# What an engine notes of itself and of the build's container.
_ENGINE_SETTINGS, _ENGINE_LABEL = ("Hostname", "Image"), "io.buildah.version"
_FIX = "Give a file that `podman save` or `docker save` wrote, or build the kit again."
_Content = Callable[[IO[bytes]], object]
# Writes a compressed layer, and returns the digest of its plain content.
_Layer = Callable[[IO[bytes]], str]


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
        _write(out, name, image.config, [*layers, partial(_compress, partial(_pack, files))])


def write_repeatably(archive: Path, name: str, folders: Collection[str], out: Path) -> None:
    """Write the image in `archive` to `out` as `name`, without the times and order of its build.

    Layers that hold none of `folders` are the base image's, and stay as they are: its compiled
    Python is valid only for the times of its source files.
    """

    def layer(number: int, file: IO[bytes]) -> str:
        with image.plain_layer(number, scratch=out.parent) as plain:
            tar = tarfile.TarFile(fileobj=plain, encoding="utf-8")
            if any(f"{e.name}/".startswith(f"{folder}/") for e in tar for folder in folders):
                return _compress(partial(_repack, tar), file)
            plain.seek(0)
            return _compress(partial(_copy, plain), file)

    with _opened(archive) as image:
        _write(out, name, image.config, [partial(layer, n) for n in range(len(image.layers))])


@dataclass(frozen=True)
class _Image:
    """The first image of an open archive."""

    tar: tarfile.TarFile
    names: list[str]
    config: dict[str, Any]
    # Each layer's file in the archive, and the digest of its plain content.
    layers: list[tuple[str, str]]

    @contextmanager
    def plain_layer(self, number: int, *, scratch: Path) -> Iterator[IO[bytes]]:
        """Open a layer to be read in any order. Docker's containerd store saves it compressed."""
        file = _member(self.tar, self.layers[number][0])
        with ExitStack() as stack:
            if _is_compressed(file):
                packed = cast(IO[bytes], gzip.GzipFile(fileobj=file))
                _copy(packed, file := stack.enter_context(TemporaryFile(dir=scratch)))
                file.seek(0)
            yield file

    def copy_layer(self, number: int, out: IO[bytes]) -> str:
        """Copy a layer with the digest that it had, so that an engine would notice damage."""
        name, digest = self.layers[number]
        if _is_compressed(file := _member(self.tar, name)):
            _copy(file, out)
        else:
            _compress(partial(_copy, file), out)
        return digest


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
            yield _Image(tar, manifest.get("RepoTags") or [], config, layers)
    except (tarfile.ReadError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(archive, "it is no whole Docker archive.", _FIX) from error


def _member(tar: tarfile.TarFile, name: str) -> IO[bytes]:
    if name not in tar.getnames() or (file := tar.extractfile(name)) is None:
        raise tarfile.ReadError(name)
    return file


def _is_compressed(file: IO[bytes]) -> bool:
    start = file.read(len(_GZIP_START))
    file.seek(0)
    return start == _GZIP_START


def _copy(source: IO[bytes], out: IO[bytes]) -> None:
    shutil.copyfileobj(source, out, _CHUNK)


class _Hashing(io.RawIOBase):
    """Passes bytes on, and hashes and counts them."""

    def __init__(self, receive: Callable[[bytes], object]) -> None:
        self._receive, self._size, self.sha256 = receive, 0, hashlib.sha256()

    def write(self, data: Any) -> int:
        """Pass `data` on."""
        self.sha256.update(data)
        self._size += len(data)
        self._receive(data)
        return len(data)

    def tell(self) -> int:
        """Count the bytes so far."""
        return self._size


def _compress(content: _Content, out: IO[bytes]) -> str:
    """Write `content` as a layer. All are compressed, as a reader may look only at the first."""
    packer = zlib_ng.compressobj(_LEVEL, wbits=_GZIP_BITS)
    content(cast(IO[bytes], plain := _Hashing(lambda data: out.write(packer.compress(data)))))
    out.write(packer.flush())
    return f"sha256:{plain.sha256.hexdigest()}"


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


def _repack(layer: tarfile.TarFile, out: IO[bytes]) -> None:
    with tarfile.TarFile(fileobj=out, mode="w", encoding="utf-8") as tar:
        for old in sorted(layer, key=lambda entry: entry.name.split("/")):
            entry = tarfile.TarInfo(old.name)
            entry.mode, entry.uid, entry.gid = old.mode & 0o7777, old.uid, old.gid
            # A hard link becomes a copy, since it may now come before its target.
            if old.isfile() or old.islnk():
                entry.size = (layer.getmember(old.linkname) if old.islnk() else old).size
                tar.addfile(entry, layer.extractfile(old))
            else:
                entry.type, entry.linkname = old.type, old.linkname
                entry.devmajor, entry.devminor = old.devmajor, old.devminor
                tar.addfile(entry)


def _write(out: Path, name: str, config: Mapping[str, Any], layers: Sequence[_Layer]) -> None:
    """Write an archive that depends only on the layers and on how the image runs."""
    with out.open("wb") as file:
        names: list[str] = []
        digests: list[str] = []
        for layer in layers:
            start = file.tell()
            layer_name, digest = _append(file, "{}.tar.gz", layer)
            if layer_name in names:
                file.seek(file.truncate(start))
            names.append(layer_name)
            digests.append(digest)
        config_name, _ = _append(file, "{}.json", _as_json(_timeless(config, digests)))
        manifest = [{"Config": config_name, "RepoTags": [name], "Layers": names}]
        _append(file, _MANIFEST, _as_json(manifest))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _timeless(config: Mapping[str, Any], digests: Sequence[str]) -> dict[str, Any]:
    """Keep of a configuration what does not tell when, where or by which engine it was built."""
    settings = {k: v for k, v in config.get("config", {}).items() if k not in _ENGINE_SETTINGS}
    labels = {k: v for k, v in (settings.get("Labels") or {}).items() if k != _ENGINE_LABEL}
    return {key: config[key] for key in ("architecture", "os", "variant") if key in config} | {
        "config": settings | ({"Labels": labels} if "Labels" in settings else {}),
        "rootfs": {"type": "layers", "diff_ids": digests},
        "created": _CREATED,
        "history": [{"created": _CREATED}] * len(digests),
    }


def _append(file: IO[bytes], pattern: str, content: Callable[[IO[bytes]], Any]) -> tuple[str, Any]:
    """Add a file to an archive. Return `pattern` with the file's hash, and what `content` did."""
    start = file.tell()
    file.write(bytes(tarfile.BLOCKSIZE))
    result = content(cast(IO[bytes], hashed := _Hashing(file.write)))
    file.write(bytes(-hashed.tell() % tarfile.BLOCKSIZE))
    entry = tarfile.TarInfo(pattern.format(hashed.sha256.hexdigest()))
    entry.size = hashed.tell()
    file.seek(start)
    # Only GNU's header stays one block long for a file of over 8 GB.
    file.write(entry.tobuf(tarfile.GNU_FORMAT))
    file.seek(0, io.SEEK_END)
    return entry.name, result


def _as_json(document: object) -> _Content:
    return lambda out: out.write(json.dumps(document, sort_keys=True).encode())
