"""The overview at `/`, and a page for each table."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from tuning_tables import Decision, GemmDispatchError, InputError, Op, Row, parse_op
from tuning_tables.diff import diff_tables
from tuning_tables.ops import MAX_DIMENSION

from ..routes.common import Offset, State
from ..schemas import Device, Host, Name, Number
from ..service import Service
from . import chart

router = APIRouter()

_ROWS, _MISSES, _HOSTS, _TABLES = 500, 20, 100, 100
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"charts": chart.charts, "width": chart.WIDTH, "height": chart.HEIGHT}
_templates.filters["when"] = lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


@router.get("/")
def overview(service: State, request: Request, offset: Offset = 0) -> HTMLResponse:
    stable, canary, hosts = service.views["stable"], service.views["canary"], service.hosts()
    listing = {(info.device, info.name): info for view in (canary, stable) for info in view.listing}
    ordered = sorted(listing.values(), key=lambda info: (info.device, info.opt_in, info.name))
    tables = []
    for info in ordered[offset : offset + _TABLES]:
        table = stable.tables.get(info.digest) or canary.tables.get(info.digest)
        rows, staleness = table.rows if table else (), _staleness(hosts, info.device)
        tables.append(
            {"device": info.device, "info": info, "rows": rows, "stale": sum(map(bool, map(staleness, rows)))}
        )
    form = {"m": "", "n": "", "k": "", "op": "fp8_row", "device": "h100-sxm"} | dict(request.query_params)
    answer, fault = None, None
    try:
        answer = _look_up(service, form) if form["m"] or form["n"] or form["k"] else None
    except GemmDispatchError as error:
        fault = str(error)
    return _render(
        "overview.html",
        root="",
        tables=tables,
        more=offset + _TABLES if offset + _TABLES < len(ordered) else None,
        form=form,
        ops=list(Op),
        answer=answer,
        fault=fault,
        misses={captured: service.open_misses(captured)[:_MISSES] for captured in (False, True)},
        host_count=len(hosts),
        hosts=sorted(hosts, key=lambda host: not (host.behind or host.graphs_behind))[:_HOSTS],
    )


@router.get("/tables/{device}/{name}")
def table_page(
    service: State,
    device: Device,
    name: Name,
    revision: Number | None = None,
    against: Number | None = None,
    offset: Offset = 0,
) -> HTMLResponse:
    history = service.tables.history(device, name, limit=100)
    usual = next((each for each in history if "stable" in each.channels), history[0])
    info = service.tables.find(device, name, revision=revision or usual.revision)
    table = service.table(info)
    older = service.table(service.tables.find(device, name, revision=against)) if against else None
    changes = diff_tables(older, table) if older else []
    return _render(
        "table.html",
        root="../../",
        info=info,
        table=table,
        history=history,
        against=against,
        counts=Counter(change.kind for change in changes),
        changes=[change for change in changes if change.kind != "noise"][:_ROWS],
        rows=table.rows[offset : offset + _ROWS],
        more=offset + _ROWS if offset + _ROWS < len(table.rows) else None,
        staleness=_staleness(service.hosts(), device),
    )


def _look_up(service: Service, form: Mapping[str, str]) -> Decision:
    sizes = [form[name].strip() for name in "mnk"]
    if not all(
        size.isascii() and size.isdecimal() and len(size) < 11 and 0 < int(size) <= MAX_DIMENSION for size in sizes
    ):
        raise InputError(f"M, N and K must be whole numbers from 1 to {MAX_DIMENSION}")
    m, n, k = map(int, sizes)
    return service.views["stable"].index(form["device"]).lookup(m, n, k, parse_op(form["op"]))


def _staleness(hosts: Sequence[Host], device: str) -> Callable[[Row], list[str]]:
    """The server has no card, so a row is stale where a host with that device runs other versions."""
    running = [dict(each) for each in {tuple(host.versions.items()) for host in hosts if device in host.devices}]
    return lambda row: sorted({change for versions in running for change in row.origin.changes(versions)})


def _render(template: str, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), headers={"Content-Security-Policy": _POLICY})
