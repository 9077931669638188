"""A table's page: a comparison, plots, revisions and rows."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from pydantic import BeforeValidator

from tuning_tables import Table
from tuning_tables.diff import Change
from tuning_tables.file_formats.engine_moe import ENGINE_FORMATS
from tuning_tables.file_formats.mojo import max_can_express
from tuning_tables.keys import engine_of
from tuning_tables.review import Effect, all_worst_first

from ..hosts import staleness
from ..routes.common import Offset, State
from ..routes.tables import get_table
from ..schemas import Device, Engine, Name, Number
from .canaries import rollout
from .chart import charts
from .rendering import Page, render
from .weight_labels import foreign_key, weight_filter, weight_text

router = APIRouter(prefix="/tables/{device}/{name}")
# Beneath the page's own path, since that is where a browser sends the password that it was given for the page.
router.add_api_route("/download", get_table, response_model=None)

_ROWS, _CHANGES, _REVISIONS, _HOSTS, _SUGGESTED_WEIGHTS = 200, 100, 10, 20, 200
_Filter = Annotated[str, Query(max_length=1000)]


@router.get("")
def table_page(
    service: State,
    request: Request,
    device: Device,
    name: Name,
    revision: Number | None = None,
    against: Number | None = None,
    op: _Filter = "",
    weight: _Filter = "",
    m: Annotated[Number | None, BeforeValidator(lambda text: text or None)] = None,
    engine: Annotated[Engine | None, BeforeValidator(lambda text: text or None)] = None,
    offset: Offset = 0,
    effects_offset: Offset = 0,
    changes_offset: Offset = 0,
    revisions_offset: Offset = 0,
    foreign_offset: Offset = 0,
    hosts_offset: Offset = 0,
) -> HTMLResponse:
    """Render a table. With no `against`, a revision that is not on stable is compared with the one that is."""
    stable, canary = service.head(device, name, "stable"), service.tables.find(device, name, "canary")
    info = service.tables.find(device, name, revision=revision) if revision else stable or canary
    table, hosts = service.table(info), service.hosts()
    base = service.tables.find(device, name, revision=against) if against else stable
    comparison = service.compare(base, info) if against or "stable" not in info.channels else None
    passes = weight_filter(table, op, weight)
    chosen = [row for row in table.rows if passes(row.key)]
    foreign = [(key, row) for row in table.foreign_rows if passes(key := foreign_key(row))]
    effects = service.review(base, info) if comparison else {}

    def filtered(listed: Iterable[Change | Effect]) -> list[Change | Effect]:
        return [each for each in listed if passes(each.key) and (m is None or each.bucket.holds(m))]

    changes = filtered(comparison.changes if comparison else ())
    shown = filtered(each for each in all_worst_first(effects) if engine in (None, each.caller))
    keys = dict.fromkeys([*(row.weight for row in table.rows), *map(foreign_key, table.foreign_rows)])
    history = service.tables.history(device, name, _REVISIONS, revisions_offset)
    total = service.tables.count_revisions(device, name)
    pending = rollout(service, info, hosts) if info.channels == ["canary"] and base == stable else None
    users = [*pending.on_canary, *pending.elsewhere, *pending.on_stable] if pending else []
    return render(
        request,
        "table.html",
        info=info,
        stable=stable,
        canary=canary,
        base=base,
        comparison=comparison,
        effects=effects,
        shown_effects=Page.of(shown, effects_offset, _CHANGES, "effects_offset"),
        arch=table.limits.arch,
        rollout=pending,
        hosts=Page.of(users, hosts_offset, _HOSTS, "hosts_offset"),
        changes=Page.of(changes, changes_offset, _CHANGES, "changes_offset"),
        chosen={"op": op, "weight": weight, "m": m or "", "engine": engine or ""},
        ops=sorted({key.op for key in keys}),
        weights=list(dict.fromkeys(map(weight_text, keys)))[:_SUGGESTED_WEIGHTS],
        charts=charts(table, chosen, engine),
        history=Page(history, revisions_offset, _REVISIONS, total, "revisions_offset"),
        rows=Page.of([row for row in chosen if m is None or row.bucket.holds(m)], offset, _ROWS, "offset"),
        foreign=Page.of(
            [each for each in foreign if m is None or each[1].bucket.holds(m)], foreign_offset, _ROWS, "foreign_offset"
        ),
        mojo_rows=_mojo_rows(table),
        engine_formats=[name for name, engine in ENGINE_FORMATS.items() if engine in {engine_of(k.dims) for k in keys}],
        staleness=staleness(hosts, device),
    )


def _mojo_rows(table: Table) -> int:
    configs = {id(row.config): row.config for row in table.rows}
    expressible = {place for place, config in configs.items() if max_can_express(config)}
    return sum(id(row.config) in expressible and not (row.batch_invariant or row.dims) for row in table.rows)
