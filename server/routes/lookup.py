"""The routes for lookups, one at a time and in batches."""

import re
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Body, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tuning_tables import InputError, Op
from tuning_tables.keys import Dims, WeightKey, parse_dims
from tuning_tables.ops import OpSet, dims_fault
from tuning_tables.policy import look_up

from ..schemas import Answer, Batch, BatchBody, Channel, Device, DimsText, Engine, Name, Number
from ..service import Service
from .common import JsonRoute, State

router = APIRouter(prefix="/v1/lookup", tags=["lookup"], route_class=JsonRoute)

_PLAIN = re.compile(
    r"(?:(?:m=(?P<m>[1-9]\d{0,8})|n=(?P<n>[1-9]\d{0,8})|k=(?P<k>[1-9]\d{0,8})|op=(?P<op>\w+)"
    r"|device=(?P<device>[a-z]\d[a-z0-9-]{0,40}))(?:&|$)){5}",
    re.ASCII,
)
_NEED_NO_DIMS = OpSet(lambda op: not dims_fault(op, ()))


@router.get("", response_model=Answer)
async def lookup(
    service: State,
    m: Number,
    n: Number,
    k: Number,
    op: Op = Op.FP8_ROW,
    device: Device = "h100-sxm",
    table: Name | None = None,
    channel: Channel = "stable",
    batch_invariant: bool = False,
    dims: DimsText = "",
    cublaslt: str | None = None,
    engine: Engine | None = None,
) -> Response:
    """The same answer as `tuner lookup`. With `table`, only that one is searched, even if it is opt-in."""
    view = service.views[channel]
    weight = WeightKey(op, n, k, batch_invariant, _dims(op, dims))
    decision = look_up(view.index(device, table, cublaslt, engine), weight, m)
    return Response(view.answer(decision), media_type="application/json")


@router.post("", response_model=list[Answer])
def lookup_batch(
    service: State,
    batch: Annotated[BatchBody, Body()],
    table: Name | None = None,
    channel: Channel = "stable",
    cublaslt: str | None = None,
    engine: Engine | None = None,
) -> Response:
    """One answer for each problem, in order."""
    view, questions = service.views[channel], batch.problems if isinstance(batch, Batch) else batch
    decisions = (
        look_up(
            view.index(q.device, table, cublaslt, engine),
            WeightKey(q.op, q.n, q.k, q.batch_invariant, _dims(q.op, q.dims)),
            q.m,
        )
        for q in questions
    )
    return Response(b"[%b]" % b",".join(map(view.answer, decisions)), media_type="application/json")


@lru_cache(maxsize=1024)
def _dims(op: Op, text: str) -> Dims:
    """Parse dimensions and check that they suit the op. One from a later release is let through, and misses."""
    dims = parse_dims(text)
    if not WeightKey(op, 1, 1, dims=dims).unknown_dims and (fault := dims_fault(op, dims)):
        raise InputError(f"dims: {fault}; they are written as dims=experts=8,top_k=2")
    return dims


class PlainLookups:
    """Middleware that answers the usual single lookup ahead of the router, whose parsing is most of the cost."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_lookup = scope.get("path") == router.prefix and scope.get("method") == "GET"
        asked = _PLAIN.fullmatch(scope["query_string"].decode("latin-1")) if is_lookup else None
        if not asked or not all(asked.groups()) or asked["op"] not in _NEED_NO_DIMS:
            return await self._app(scope, receive, send)
        view, (m, n, k, op, device) = self._service.views["stable"], asked.groups()
        body = view.answer(look_up(view.index(device), WeightKey(op, int(n), int(k)), int(m)))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": body})
