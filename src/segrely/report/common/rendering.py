"""Filling the HTML templates, and the tables and findings that they show. All is escaped."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from segrely.core.errors import listed
from segrely.core.task.task import Task
from segrely.core.task.units import OF_VOLUMES
from segrely.metrics.summaries.describe import ALL_REGIONS, SMALL_COHORT
from segrely.report.common import wording

REPORT_FILE = "report.html"
# Code, and tags but for the texts that stand in for pictures.
_NO_PROSE = re.compile(
    "("
    + "".join(f"<{tag}\\b.*?</{tag}>|" for tag in ("script", "style", "pre", "code"))
    + r'<[^>]*?(?: alt="| aria-label="|>))',
    re.DOTALL,
)
# A cell's first line is its value. Further lines are small print.
Cell = Sequence[str]


@dataclass(frozen=True)
class Table:
    """A table of texts. Each row's first cell is its heading."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    # For each row, the reader's choices under which it shows. Without them, all rows do.
    shown_for: Sequence[Mapping[str, Sequence[str]]] = ()


@dataclass(frozen=True)
class Finding:
    """One of the cards that a page opens with: a question, its short answer, and the reasons."""

    question: str
    answer: str
    detail: str = ""
    # For advice, the numbered steps that stand in place of `detail`.
    steps: Sequence[str] = ()
    # The corruptions under which Dice fell, which say more than a yes.
    where: str = ""
    # What it adds to an audit's verdict, if it is a warning sign.
    sign: str = ""


def rendered(template: str, **values: object) -> bytes:
    """The page that a template gives with these values."""
    return _environment().get_template(template).render(**values).encode()


def rendered_for(task: Task, names: Iterable[str], template: str, /, **values: object) -> bytes:
    """The page in the words and units of a task. Users' `names`, and code, stay as they are."""
    page = rendered(template, task=task, **values)
    if task.units == OF_VOLUMES:
        return page
    own = [str(escape(name)) for name in (*names, *task.regions, *task.labels.values())]
    # Most names hold none of the words, and a page has thousands of parts.
    own = [name for name in set(own) if task.units.worded(name) != name]
    parts = _NO_PROSE.split(page.decode())
    parts[::2] = [task.worded(part, own) for part in parts[::2]]
    return "".join(parts).encode()


def _unbroken(text: str) -> str:
    """A text escaped, with each interval marked so that a narrow column breaks around it."""
    return re.sub(r"\S*\d%? to [+−]?\d\S*", r"<span>\g<0></span>", html.escape(text))


def _with_code(text: str) -> Markup:
    """A message escaped, with what stands in backticks set as code."""
    parts = enumerate(re.split(r"`([^`]+)`", text))
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in parts)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("segrely.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "all_regions": ALL_REGIONS}
    environment.globals |= {"small_cohort": SMALL_COHORT, "listed": listed}
    environment.filters["unbroken"] = _unbroken
    environment.filters["with_code"] = _with_code
    return environment
