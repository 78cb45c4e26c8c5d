"""Templates. Every value is escaped, and has its invisible characters spelt out."""

from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import urlencode

import jinja2
from aiohttp import web

from pgguard.approvals.marking import differences
from pgguard.approvals.text import visible
from pgguard.console import highlight, rows

UNITS: Final = (("day", 86400, 2), ("hour", 3600, 2), ("minute", 60, 1), ("second", 1, 0))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def distance(time: datetime) -> str:
    seconds = abs((datetime.now(UTC) - time).total_seconds())
    unit, size = next((unit, size) for unit, size, least in UNITS if seconds >= size * least)
    return count(round(seconds / size), unit)


def link(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


def _finalize(value: Any) -> Any:
    return visible(value) if type(value) is str else value


TEMPLATES: Final = jinja2.Environment(
    loader=jinja2.PackageLoader("pgguard.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals.update(link=link, now=lambda: datetime.now(UTC))
TEMPLATES.filters.update(
    counted=count,
    distance=distance,
    grouped="{:,}".format,
    utc=lambda time: f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    spans=highlight.spans,
    compared=rows.compared,
    differences=differences,
)


def render(root: str, template: str, status: int = 200, **values: object) -> web.Response:
    text = TEMPLATES.get_template(template).render(
        {"root": root, "visit": None, "notice": None} | values
    )
    return web.Response(text=text, status=status, content_type="text/html")
