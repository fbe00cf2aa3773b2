"""A file is hashed once, and again if it may have changed."""

import hashlib
import os
import time
from unittest import mock

import pytest

from segrely.core.runtime.files import sha256_of


@pytest.mark.parametrize(("age", "reads"), [(0, 2), (2, 2), (60, 1)])
def test_only_a_settled_file_is_remembered(tmp_path, age, reads):
    (path := tmp_path / "weights").write_bytes(b"old")
    with (
        mock.patch("time.time", return_value=path.stat().st_ctime + age),
        mock.patch("hashlib.file_digest", wraps=hashlib.file_digest) as digest,
    ):
        assert sha256_of(path) == sha256_of(path) == hashlib.sha256(b"old").hexdigest()
    assert digest.call_count == reads


def test_a_change_that_keeps_the_size_and_the_date_is_noticed(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    before = path.stat()
    with mock.patch("time.time", return_value=time.time() + 60):
        sha256_of(path)
        while path.stat().st_ctime_ns == before.st_ctime_ns:
            path.write_bytes(b"new")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert sha256_of(path) == hashlib.sha256(b"new").hexdigest()
