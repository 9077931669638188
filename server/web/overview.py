"""The overview at `/`: canaries in flight, traffic, a lookup, misses, hosts and tables."""

from functools import cache, lru_cache
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from tuning_tables import GemmDispatchError, Op

from ..hosts import staleness
from ..routes.common import Offset, State
from ..schemas import Host, RevisionInfo
from ..service import Service
from ..traffic import by_channel
from . import lookup_form
from .canaries import rollout
from .chart import Chart, charts
from .rendering import Page, render

router = APIRouter()

_CANARIES, _MISSES, _HOSTS, _TABLES, _TRAFFIC = 5, 20, 20, 20, 40


@router.get("/")
def overview(
    service: State,
    request: Request,
    offset: Offset = 0,
    canaries_offset: Offset = 0,
    eager_offset: Offset = 0,
    captured_offset: Offset = 0,
    hosts_offset: Offset = 0,
    traffic_offset: Offset = 0,
) -> HTMLResponse:
    hosts = sorted(service.hosts(), key=lambda host: (not (host.behind or host.graphs_behind), host.name))
    waiting = service.in_flight()
    canaries = Page.of(waiting, canaries_offset, _CANARIES, "canaries_offset")
    heads = service.views["canary"].heads | service.views["stable"].heads
    ordered = sorted(heads.values(), key=lambda info: (info.device, info.opt_in, info.name))
    tables, misses = Page.of(ordered, offset, _TABLES, "offset"), service.open_misses()
    form = lookup_form.BLANK | dict(request.query_params)
    found, fault = None, None
    try:
        found = lookup_form.look_up(service, form) if form["m"] or form["n"] or form["k"] else None
    except GemmDispatchError as error:
        fault = str(error)
    return render(
        request,
        "overview.html",
        canaries=canaries._replace(items=[rollout(service, info, hosts) for info in canaries.items]),
        upgrades=sum(info.upgrade for info in waiting),
        switch=service.switch,
        traffic=Page.of(by_channel(hosts), traffic_offset, _TRAFFIC, "traffic_offset"),
        form=form,
        ops={op: lookup_form.fields_of(op) for op in Op},
        dimensions=lookup_form.FIELDS,
        cure_channel=cache(service.cure_channel),
        devices=lookup_form.devices(service),
        found=found,
        fault=fault,
        eager=Page.of([miss for miss in misses if not miss.captured], eager_offset, _MISSES, "eager_offset"),
        captured=Page.of([miss for miss in misses if miss.captured], captured_offset, _MISSES, "captured_offset"),
        hosts=Page.of(hosts, hosts_offset, _HOSTS, "hosts_offset"),
        tables=tables._replace(items=[_summary(service, info, hosts) for info in tables.items]),
    )


def _summary(service: Service, info: RevisionInfo, hosts: list[Host]) -> dict[str, Any]:
    rows = table.rows if (table := service.views["canary"].table(info)) else ()
    stale = sum(map(bool, map(staleness(hosts, info.device), rows)))
    return {
        "device": info.device,
        "info": info,
        "charts": _charts(service, info.device, info.name, info.revision) if table else [],
        "stale": stale,
    }


@lru_cache(2 * _TABLES)
def _charts(service: Service, device: str, name: str, revision: int) -> list[Chart]:
    table = service.table(service.tables.find(device, name, revision=revision))
    return charts(table, table.rows)
