"""The links from which sites download a kit's files."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import cast
from urllib.parse import urljoin, urlsplit
from urllib.request import Request, urlopen

from segrely.app.benchmark.kit import KEYS, UPLOAD
from segrely.core import VERSION
from segrely.core.errors import InputError

_MAX_LINK_LENGTH, _TIMEOUT_SECONDS = 256, 30


def resolve_links(
    files: Sequence[str], url: str | None, given: Mapping[str, str]
) -> dict[str, str]:
    """Give each file's link: the one `given` for it, or else its name under `url`."""
    if unknown := sorted(given.keys() - set(files)):
        cause = f"the kit submits no file {unknown[0]}."
        raise InputError("--link", cause, f"Name one of {', '.join(files)}.")
    links = {}
    for file in files:
        if file not in given and url is None:
            raise InputError("--url", f"{file} has no link.", "Say where KIT/upload is hosted.")
        links[file] = link = given.get(file) or f"{(url or '').rstrip('/')}/{file}"
        if not re.fullmatch(r"https?://[\w.:@\[\]-]+/\S+|synapse:syn\d+", link):
            fix = "Give an http or https URL without spaces, or synapse:ID."
            raise InputError(link, "MedPerf cannot download from it.", fix)
        if len(link) > _MAX_LINK_LENGTH:
            cause = f"MedPerf stores only {_MAX_LINK_LENGTH} characters of a link."
            raise InputError(link, cause, "Host the file at a shorter address.")
    return links


def is_loopback(url: str) -> bool:
    """Whether only this machine can reach the URL."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_link(link: str) -> HTTPResponse:
    """Start to download from an http or https URL."""
    request = Request(link, headers={"User-Agent": f"segrely/{VERSION}"})
    return cast(HTTPResponse, urlopen(request, timeout=_TIMEOUT_SECONDS))


def require_hosted(path: Path, link: str) -> None:
    """Refuse a dead link, which MedPerf would accept for a file that it has cached."""
    if link.startswith("synapse:"):
        return
    fix = f"Upload {path} there, for anyone to download."
    try:
        with open_link(link) as response:
            size = response.headers.get("Content-Length")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(link, f"it cannot be downloaded ({error}).", fix) from error
    if size not in (None, str(path.stat().st_size)):
        raise InputError(link, f"it is another file, of {size} bytes.", fix)


def require_unhosted(key: Path, image_link: str) -> None:
    """Stop if the whole kit was put on the web, and so the key beside the encrypted image."""
    if image_link.startswith("synapse:"):
        return
    link, secret = urljoin(image_link, f"../{KEYS}/{key.name}"), key.read_bytes()
    with suppress(OSError, HTTPException, ValueError), open_link(link) as response:
        if response.read(len(secret)) == secret:
            fix = f"Take the kit off the host, build into a new folder, and host {UPLOAD} alone."
            raise InputError(link, "anyone can download the model's key there.", fix)
