import gzip
import hashlib
import io
import json
import os
import tarfile
from functools import partial

import pytest

from segrely.app.benchmark.archives import add_files, name_in, write_repeatably
from segrely.app.benchmark.images import ImageOptions
from segrely.core.errors import InputError
from tests.app.benchmark.stand_in_engine import archive_of, entries_of, read_archive, tar_of
from tests.helpers import file_bytes

NAME = "localhost/image:1"
BASE, EMPTY = tar_of({"bin/sh": b"base"}, mtime=77), tar_of({})
LAYOUTS = {
    "podman": {},
    "docker-24": {"place": "{}/layer.tar"},
    "docker-25": {"place": "blobs/sha256/{}"},
    "containerd": {"place": "blobs/sha256/{}", "pack": partial(gzip.compress, mtime=0)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_added_files_are_one_more_layer_whatever_their_times(tmp_path, layout):
    source, weights, out = (tmp_path / name for name in ("source", "weights", "out"))
    weights.write_bytes(b"\x01" * 700)
    weights.chmod(0o600)
    source.write_bytes(archive_of(NAME, [BASE, EMPTY, EMPTY], **LAYOUTS[layout]))
    assert name_in(source) == NAME
    written = set()
    for time in (1, 2):
        os.utime(weights, (time, time))
        add_files(source, "localhost/new:2", {"model/b/w": weights, "model/a": weights}, out)
        written.add(out.read_bytes())
    assert len(written) == 1
    names, config, layers = read_archive(out)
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


def test_a_damaged_layer_keeps_the_digest_that_an_engine_will_check(tmp_path):
    (tmp_path / "in").write_bytes(archive_of(NAME, [BASE]).replace(b"base", b"case"))
    add_files(tmp_path / "in", NAME, {}, tmp_path / "out")
    with tarfile.open(tmp_path / "out") as tar:
        config = json.load(tar.extractfile(tar.getnames()[-2]))
    assert config["rootfs"]["diff_ids"][0] == f"sha256:{hashlib.sha256(BASE).hexdigest()}"


def test_builds_of_the_same_files_give_one_archive_and_the_base_keeps_its_times(tmp_path):
    files, written = [("opt/own/b", b"2" * 600), ("opt/own/a", b"1"), ("etc/hosts", b"")], set()
    base = tar_of({"opt/owner/z.py": b"", "opt/owner/a.py": b""}, mtime=77)
    for number, layout in enumerate(LAYOUTS.values()):
        traces = {"mtime": number + 0.5, "uname": f"user{number}", "pax_headers": {"atime": "1"}}
        layer = tar_of(dict(files[number:] + files[:number]), mode=0o755, uid=7, **traces)
        labels = {"io.buildah.version": str(number), "maintainer": "me"}
        config = {"created": str(number), "history": [{"comment": str(number)}]}
        config["config"] = {"Env": ["A=1"], "Labels": labels, "Hostname": str(number)}
        (tmp_path / "in").write_bytes(archive_of("other", [base, layer], **layout, **config))
        write_repeatably(tmp_path / "in", NAME, ["opt/own"], tmp_path / "out")
        written.add((tmp_path / "out").read_bytes())
    assert len(written) == 1
    names, config, layers = read_archive(tmp_path / "out")
    assert (names, layers[0]) == ([NAME], base)
    assert config["config"] == {"Env": ["A=1"], "Labels": {"maintainer": "me"}}
    assert layers[1] == tar_of(dict(sorted(files)), mode=0o755, uid=7)


def test_links_and_deletions_survive_the_new_order(tmp_path):
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        for name, kind, target in [
            ("own/z", tarfile.REGTYPE, ""),
            ("own/hard", tarfile.LNKTYPE, "own/z"),
            ("own/soft", tarfile.SYMTYPE, "/usr/bin/python3"),
            ("own/.wh.gone", tarfile.REGTYPE, ""),
            ("own", tarfile.DIRTYPE, ""),
        ]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.size = kind, target, 3 * (name == "own/z")
            tar.addfile(entry, io.BytesIO(b"abc"))
    (tmp_path / "in").write_bytes(archive_of(NAME, [layer.getvalue()]))
    write_repeatably(tmp_path / "in", NAME, ["own"], tmp_path / "out")
    (written,) = read_archive(tmp_path / "out")[2]
    assert [(e.name, e.type, e.linkname, e.size) for e in entries_of(written)] == [
        ("own", tarfile.DIRTYPE, "", 0),
        ("own/.wh.gone", tarfile.REGTYPE, "", 0),
        ("own/hard", tarfile.REGTYPE, "", 3),
        ("own/soft", tarfile.SYMTYPE, "/usr/bin/python3", 0),
        ("own/z", tarfile.REGTYPE, "", 3),
    ]
    assert written.count(b"abc") == 2


def test_a_kit_repeats_in_another_folder_and_under_another_umask(build, tmp_path):
    uploads = []
    for umask in (0o022, 0o077):
        before = os.umask(umask)
        try:
            uploads.append(file_bytes(build(out=tmp_path / str(umask)) / "upload"))
        finally:
            os.umask(before)
    assert uploads[0] == uploads[1]


def test_the_tag_follows_a_wheels_content(tmp_path):
    tags = []
    for content in ("1", "2", "1"):
        (tmp_path / "a-1-py3-none-any.whl").write_text(content)
        tags.append(ImageOptions(wheels=tmp_path).tag())
    assert tags[0] == tags[2] != tags[1]
