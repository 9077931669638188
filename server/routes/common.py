"""What the routes share: JSON handling, paging, ETags and the service."""

import json
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic_core import from_json

from ..schemas import Refusal
from ..service import Service
from ..settings import MAX_BATCH, MAX_BODY_VALUES, MAX_PAGE

_Item = TypeVar("_Item")
_ADDED_BY_PROXY = re.compile(r"-(gzip|br|deflate|zstd)$")
"""The suffix that Apache adds to the ETag of a response that it has compressed."""


class AsciiJson(JSONResponse):
    """A JSON response in ASCII, so that a control character in a report cannot affect a curl user's terminal."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class _JsonRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        if body.count(b",") > MAX_BODY_VALUES:  # parsing that many would hold up lookups
            items = f"a batch or a report has a limit of {MAX_BATCH} items"
            raise HTTPException(422, f"more values than the limit of {MAX_BODY_VALUES}; {items}")
        try:
            return from_json(body.decode("utf-8-sig"))
        except ValueError as error:
            raise HTTPException(422, f"the body is not JSON within the limit of 200 levels: {error}") from None


class JsonRoute(APIRoute):
    """A route whose body is read by pydantic's parser, which limits nesting."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


State = Annotated[Service, Depends(_service)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Offset = Annotated[int, Query(ge=0, le=2**31)]
TOKEN = [Depends(HTTPBearer(auto_error=False))]
"""Marks a route as needing a token in the OpenAPI schema. The check itself is in `admission`."""
REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal} for status in (400, 401, 403, 404, 409, 412, 413, 422, 429, 503)
}


def page(items: Sequence[_Item], limit: int, offset: int, response: Response) -> list[_Item]:
    response.headers["X-Total-Count"] = str(len(items))
    return list(items[offset : offset + limit])


def server_url(request: Request) -> str:
    """Return this server's URL as the client reached it, for the commands that it suggests."""
    return str(request.base_url).rstrip("/")


def matches(header: str | None, tag: str) -> bool:
    """Return whether an If-Match or If-None-Match header names the tag."""
    named = (each.strip().removeprefix("W/").strip('"') for each in (header or "").split(","))
    return any(_ADDED_BY_PROXY.sub("", each) in ("*", tag) for each in named)
