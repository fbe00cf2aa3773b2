"""The site: it builds with no warning, and needs no network."""

import re
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

from tests.docs.pages import DOCS

pytestmark = pytest.mark.manual

SITE = DOCS / "_build"


@pytest.fixture(scope="module")
def pages():
    shutil.rmtree(SITE, ignore_errors=True)
    options = ["--quiet", "--fail-on-warning", "--nitpicky"]
    built = subprocess.run(
        [sys.executable, "-m", "sphinx", *options, DOCS, SITE], capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return {
        path: BeautifulSoup(path.read_text(), "html.parser")
        for path in SITE.rglob("*.html")
        if "_static" not in path.parts
    }


def test_every_link_within_the_site_leads_to_a_file_and_an_anchor(pages):
    anchors = {
        path: {"", *(tag["id"] for tag in page.select("[id]"))} for path, page in pages.items()
    }
    broken = []
    for path, page in pages.items():
        for link in (urlsplit(tag["href"]) for tag in page.select("article a[href]")):
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not link.scheme and not (
                target.is_file() and link.fragment in anchors.get(target, {""})
            ):
                broken.append((path.name, link.geturl()))
    assert SITE / "index.html" in pages
    assert broken == []


def test_pages_load_only_files_of_the_site(pages):
    loaded = [
        (path, tag.get("src") or tag["href"])
        for path, page in pages.items()
        for tag in page.select("[src], link[href]:not([href='#'])")
    ]
    for path in SITE.rglob("*.css"):
        found = re.findall(r"(?:url\(|@import\s+['\"])\s*['\"]?([^'\")]+)", path.read_text())
        loaded += [(path, url) for url in found if not url.startswith("data:")]
    assert loaded
    assert [
        url for path, url in loaded if not (path.parent / url.partition("?")[0]).is_file()
    ] == []
