"""What every page shares: the templates, links that keep the query, and cutting a list into pages."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from tuning_tables import review
from tuning_tables.errors import printable
from tuning_tables.gains import engine_speedups, gain_text
from tuning_tables.keys import ENGINES
from tuning_tables.misses import push_options

from ..routes.common import server_url
from . import chart, weight_labels

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,  # text may be pasted into a terminal
)
_templates.globals |= {"width": chart.WIDTH, "height": chart.HEIGHT, "weight_text": weight_labels.weight_text}
_templates.globals |= {"gain_text": gain_text, "engine_speedups": engine_speedups, "engines": ENGINES}
_templates.globals |= {"review": review, "push_options": push_options}
_templates.filters["quoted"] = shlex.quote
_templates.filters["when"] = lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


class Page(NamedTuple):
    """The part of a list that is shown."""

    items: Sequence[Any]
    offset: int
    size: int
    total: int
    parameter: str
    """The name of the query parameter that holds the offset."""

    @classmethod
    def of(cls, items: Sequence[Any], offset: int, size: int, parameter: str) -> "Page":
        """Return one page of a list. An offset past the end, as after the list has shrunk, gives the first page."""
        offset = offset if offset < len(items) else 0
        return cls(items[offset : offset + size], offset, size, len(items), parameter)


def render(request: Request, template: str, **values: Any) -> HTMLResponse:
    """Render a template. Its links are relative, so that the pages work under any prefix of a proxy."""

    def link(**changes: object) -> str:
        query = {**request.query_params, **changes}
        return f"?{urlencode({name: value for name, value in query.items() if value not in (None, '')})}"

    root = "../" * (request.scope["path"].count("/") - 1)
    text = _templates.get_template(template).render(values, root=root, link=link, server=server_url(request))
    return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY})
