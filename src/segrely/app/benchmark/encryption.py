"""Encrypting a private model's image with GnuPG, as MedPerf expects it."""

import logging
import secrets
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from segrely.app.benchmark.programs import run_quietly
from segrely.core.errors import InputError
from segrely.core.runtime.files import atomic_path

_KEY_BYTES = 32

log = logging.getLogger(__name__)


def require_gpg() -> None:
    """Stop unless GnuPG is installed."""
    if not shutil.which("gpg"):
        raise InputError(
            "gpg", "it is not installed, and a private model needs it.", "Install GnuPG."
        )


def make_key(path: Path) -> None:
    """Write a new key that only its owner can read, unless `path` holds one."""
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with atomic_path(path) as partial:
        partial.touch(mode=0o600)
        # As text, since gpg would end a key of raw bytes at the first newline among them.
        partial.write_text(secrets.token_hex(_KEY_BYTES))


def encrypt(plain: Path, key: Path, encrypted: Path) -> None:
    """Write `plain` encrypted. An image is compressed already."""
    log.info("Encrypting %s", encrypted.name)
    # A random key needs no stretching, and without a count gpg would ask its agent for one.
    options = ["--symmetric", "--cipher-algo=AES256", "--s2k-count=65536", "--compress-algo=none"]
    with atomic_path(encrypted) as partial:
        _run_gpg(options, plain, key, partial, fix="Make room.")
        partial.chmod(0o644)


def decrypt(encrypted: Path, key: Path, plain: Path) -> None:
    """Undo `encrypt`, as MedPerf does before each run."""
    log.info("Decrypting %s", encrypted.name)
    _run_gpg(["--decrypt"], encrypted, key, plain, fix="Make room, or build again.")


def _run_gpg(options: list[str], source: Path, key: Path, out: Path, *, fix: str) -> None:
    """Run it in a home of its own, so that no user's setting applies and no agent keeps the key."""
    with TemporaryDirectory(prefix="segrely-") as home:
        command = ["gpg", f"--homedir={home}", "--batch", "--no-autostart", *options]
        command += ["--pinentry-mode=loopback", f"--passphrase-file={key}", f"--output={out}"]
        run_quietly([*command, source.absolute()], source=source, fix=fix)
