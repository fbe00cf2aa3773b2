"""Filling the HTML templates. Every value is escaped."""

import html
import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from segrely.core.errors import listed
from segrely.metrics.summaries.describe import ALL_REGIONS, SMALL_COHORT
from segrely.report import wording

REPORT_FILE = "report.html"


def rendered(template: str, **values: object) -> bytes:
    return _environment().get_template(template).render(**values).encode()


def _unbroken(text: str) -> str:
    """Escaped, with each interval marked, so that a narrow column breaks the line around it."""
    return re.sub(r"\S*\d%? to [+−]?\d\S*", r"<span>\g<0></span>", html.escape(text))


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
    return environment
