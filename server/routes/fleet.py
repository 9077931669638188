"""The routes on which hosts report, that list their misses, state and traffic, and the fleet's switch."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response

from ..schemas import Device, Engine, Host, RankedMiss, Receipt, Report, ReportBody, Switch, SwitchChange, Traffic
from ..settings import MAX_PAGE
from ..traffic import by_channel
from .common import TOKEN, JsonRoute, Limit, Offset, State, page, server_url

router = APIRouter(prefix="/v1", tags=["fleet"], route_class=JsonRoute)


@router.post("/misses", dependencies=TOKEN)
def report(service: State, report: Annotated[ReportBody, Body()]) -> Receipt:
    """Add a host's counts, or a plain list of misses such as the lines of a miss file."""
    whole = report if isinstance(report, Report) else Report(host=None, misses=report)
    return Receipt(accepted=service.reports.add(whole, service.views["stable"].cures))


@router.get("/misses")
def list_misses(
    service: State,
    request: Request,
    response: Response,
    device: Device | None = None,
    op: str | None = None,
    engine: Engine | None = None,
    captured: Annotated[bool, Query(description="The list of those met during CUDA graph capture.")] = False,
    limit: Limit = 100,
    offset: Offset = 0,
) -> list[RankedMiss]:
    """The misses that no table on stable cures for their engine, costliest first."""
    chosen = [each for each in service.open_misses(device, op, engine) if each.captured == captured]
    shown, url = page(chosen, limit, offset, response), server_url(request)
    channels = {name: service.cure_channel(name) for name in {each.device for each in shown}}
    listed = (
        each.to_json() | {"cost_us": each.cost_us, "cure": each.cure_on(url, channels[each.device])} for each in shown
    )
    return list(map(RankedMiss.model_validate, listed))


@router.get("/hosts")
def list_hosts(service: State, response: Response, limit: Limit = MAX_PAGE, offset: Offset = 0) -> list[Host]:
    """The hosts that reported in the last hour."""
    return page(service.hosts(), limit, offset, response)


@router.get("/traffic")
def list_traffic(service: State, response: Response, limit: Limit = MAX_PAGE, offset: Offset = 0) -> list[Traffic]:
    """The hits, misses and saved GPU time of those hosts, by model and engine, with canary beside stable."""
    return page(by_channel(service.hosts()), limit, offset, response)


@router.get("/switch")
async def get_switch(service: State) -> Switch:
    """Whether hosts start with gemm-dispatch on."""
    return service.switch


@router.put("/switch", dependencies=TOKEN)
def put_switch(service: State, change: SwitchChange) -> Switch:
    """Turn gemm-dispatch off or on for each host, from its next start."""
    return service.set_switch(change)
