import gzip
import hashlib
import io
import json
import os
import tarfile
from functools import partial

import pytest

from segrely.app.benchmark.archives import add_files, name_in
from segrely.core.errors import InputError
from tests.app.benchmark.stand_in_engine import archive_of, tar_of

NAME = "localhost/image:1"
BASE, EMPTY = tar_of({"bin/sh": b"base"}, mtime=77), tar_of({})
LAYOUTS = [
    {},
    {"place": "{}/layer.tar"},
    {"place": "blobs/sha256/{}"},
    {"place": "blobs/sha256/{}", "pack": partial(gzip.compress, mtime=0)},
]


def read(archive):
    """Give an archive's names, configuration and layers, after checking each hash."""
    with tarfile.open(archive) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}
        assert len(files) == len(tar.getnames())
    (manifest,) = json.loads(files["manifest.json"])
    config, layers = json.loads(files[manifest["Config"]]), [files[n] for n in manifest["Layers"]]
    assert manifest["Config"] == f"{hashlib.sha256(files[manifest['Config']]).hexdigest()}.json"
    digests = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
    assert config["rootfs"]["diff_ids"] == digests
    assert len(config["history"]) == len(layers)
    return manifest["RepoTags"], config, layers


def test_added_files_are_one_more_layer_whatever_the_layout_and_their_times(tmp_path):
    source, weights, out = (tmp_path / name for name in ("source", "weights", "out"))
    weights.write_bytes(b"\x01" * 700)
    weights.chmod(0o600)
    written = set()
    for number, layout in enumerate(LAYOUTS):
        os.utime(weights, (number, number))
        source.write_bytes(archive_of(NAME, [BASE, EMPTY, EMPTY], **layout))
        assert name_in(source) == NAME
        add_files(source, "localhost/new:2", {"model/b/w": weights, "model/a": weights}, out)
        written.add(out.read_bytes())
    assert len(written) == 1
    names, config, layers = read(out)
    assert (names, config["config"]) == (["localhost/new:2"], {"Entrypoint": ["sh"]})
    assert layers[:-1] == [BASE, EMPTY, EMPTY]
    with tarfile.open(fileobj=io.BytesIO(layers[-1])) as tar:
        assert [(e.name, e.isdir(), e.mode, e.uid, e.mtime) for e in tar] == [
            ("model", True, 0o755, 0, 0),
            ("model/a", False, 0o644, 0, 0),
            ("model/b", True, 0o755, 0, 0),
            ("model/b/w", False, 0o644, 0, 0),
        ]
        assert tar.extractfile("model/b/w").read() == weights.read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"text", "no whole Docker archive"),
        (BASE, "no whole Docker archive"),
        (tar_of({"manifest.json": b"[]"}), "no whole Docker archive"),
        (archive_of(NAME, [BASE])[:5000], "no whole Docker archive"),
        (archive_of(None, [BASE]), "has no name"),
    ],
    ids=["missing", "text", "tar", "no-image", "cut", "nameless"],
)
def test_a_file_that_is_no_image_archive_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "image.tar").write_bytes(content)
    with pytest.raises(InputError, match=rf"image\.tar.*{cause}"):
        name_in(tmp_path / "image.tar")


def test_a_damaged_layer_gets_no_new_hash(tmp_path):
    (tmp_path / "in").write_bytes(archive_of(NAME, [BASE]).replace(b"base", b"case"))
    with pytest.raises(InputError, match="is damaged"):
        add_files(tmp_path / "in", NAME, {}, tmp_path / "out")
