"""What hosts report, and what is made of it."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from tuning_tables.misses import Miss

from ..schemas import Device, Host, RankedMiss, Receipt, Report
from ..settings import MAX_BATCH, MAX_PAGE
from .common import TOKEN, Limit, Offset, State, page

router = APIRouter(prefix="/v1", tags=["fleet"])


@router.post("/misses", dependencies=TOKEN)
def report(service: State, report: Report | Annotated[list[Miss], Field(max_length=MAX_BATCH)]) -> Receipt:
    """Add a host's counts, or a plain list of misses such as the lines of a miss file."""
    whole = report if isinstance(report, Report) else Report(host=None, misses=report)
    return Receipt(accepted=service.reports.add(whole, service.views["stable"].cures))


@router.get("/misses")
def list_misses(
    service: State,
    response: Response,
    device: Device | None = None,
    op: str | None = None,
    captured: Annotated[bool, Query(description="The list of those met during CUDA graph capture.")] = False,
    limit: Limit = 100,
    offset: Offset = 0,
) -> list[RankedMiss]:
    """The misses that no table on stable cures, costliest first."""
    shown = page(service.open_misses(captured, device, op), limit, offset, response)
    return [RankedMiss.model_validate(each.to_json() | {"cost_us": each.cost_us, "cure": each.cure}) for each in shown]


@router.get("/hosts")
def list_hosts(service: State, response: Response, limit: Limit = MAX_PAGE, offset: Offset = 0) -> list[Host]:
    """Those that reported in the last hour."""
    return page(service.hosts(), limit, offset, response)
