"""The routes for tables, their revisions and their channels."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from tuning_tables import InputError
from tuning_tables.file_formats import export_table
from tuning_tables.file_formats.engine_moe import ENGINE_FORMATS, engine_files
from tuning_tables.review import counts

from .. import publishing
from ..errors import RefusalError
from ..schemas import (
    FORCE,
    Channel,
    Device,
    Difference,
    Effects,
    Name,
    Number,
    Promotion,
    RevisionInfo,
    Rollback,
    StoredTable,
)
from ..settings import MAX_PAGE
from .common import TOKEN, JsonRoute, Limit, Offset, State, matches, page

router = APIRouter(prefix="/v1/tables", tags=["tables"], route_class=JsonRoute)

Condition = Annotated[str | None, Header()]
_PRINTABLE = r"^[^\x00-\x1f\x7f-\x9f]*$"
_MEDIA = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet", "mojo": "text/plain"}
_MEDIA |= dict.fromkeys(ENGINE_FORMATS, "application/zip")
_UNCHANGED: dict[int | str, dict[str, Any]] = {304: {"description": "It still has the ETag in If-None-Match."}}
_TABLE_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/StoredTable"}}},
}


@router.get("", response_model=list[RevisionInfo], responses=_UNCHANGED)
async def list_tables(
    service: State,
    response: Response,
    device: Device | None = None,
    name: Name | None = None,
    channel: Channel = "stable",
    limit: Limit = MAX_PAGE,
    offset: Offset = 0,
    if_none_match: Condition = None,
) -> Any:
    """The revision that a channel has of each table."""
    listing = [
        each for each in service.views[channel].listing if device in (None, each.device) and name in (None, each.name)
    ]
    facts = [(each.digest, each.revision, each.channels) for each in listing[offset : offset + limit]]
    tag = hashlib.sha256(json.dumps([facts, limit, offset, len(listing)]).encode()).hexdigest()[:32]
    response.headers["ETag"] = f'"{tag}"'
    if matches(if_none_match, tag):
        return Response(status_code=304, headers=response.headers)
    return page(listing, limit, offset, response)


@router.get(
    "/{device}/{name}",
    response_model=StoredTable,
    responses=_UNCHANGED | {200: {"content": {media: {} for media in _MEDIA.values()}}},
)
def get_table(
    service: State,
    request: Request,
    device: Device,
    name: Name,
    channel: Channel = "stable",
    revision: Number | None = None,
    format: Literal["json", "csv", "parquet", "mojo", "vllm-moe", "sglang-moe"] = "json",
    if_none_match: Condition = None,
) -> Response:
    """A table as it is stored, or in another format. X-Rows-Left-Out counts the rows that Mojo cannot express.

    If it can express none, the answer is 409. The engines' formats are a zip of their MoE config files; there the
    header counts layers, and 409 says why no file can be made.
    """
    info = service.tables.find(device, name, channel, revision)
    tag = info.digest if format == "json" else f"{info.digest}-{format}"
    headers = {"ETag": f'"{tag}"', "X-Revision": str(info.revision), "X-Content-Type-Options": "nosniff"}
    if format != "json" or "format" in request.query_params:
        ending = f"{format}.zip" if format in ENGINE_FORMATS else format
        headers["Content-Disposition"] = f'attachment; filename="{name}.{ending}"'
    if matches(if_none_match, tag):
        return Response(status_code=304, headers=headers)
    if format == "json":
        stored = _unpacked(service.tables.compressed(info))
        return StreamingResponse(stored, headers=headers, media_type="application/json")
    table = service.table(info)
    if format in ENGINE_FORMATS:
        try:
            files = engine_files(table, ENGINE_FORMATS[format])
        except InputError as error:
            raise RefusalError(409, str(error)) from None
        content, left_out = files.archive(), files.left_out
    else:
        content, left_out = export_table(table, format)
        if left_out and len(left_out) == info.rows:
            raise RefusalError(409, f"no row of {info.path} can be written as {format}; for one, {left_out[0]}")
    return Response(content, headers=headers | {"X-Rows-Left-Out": str(len(left_out))}, media_type=_MEDIA[format])


@router.put(
    "/{device}/{name}",
    dependencies=TOKEN,
    responses={201: {"model": RevisionInfo}},
    openapi_extra={"requestBody": _TABLE_BODY},
)
def put_table(
    service: State,
    request: Request,
    response: Response,
    device: Device,
    name: Name,
    channel: Channel = "stable",
    message: Annotated[str, Query(max_length=200, pattern=_PRINTABLE, description="Why it is published.")] = "",
    publisher: Annotated[str, Query(max_length=100, pattern=_PRINTABLE, description="Who publishes it.")] = "",
    force: Annotated[bool, Query(description=FORCE)] = False,
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> RevisionInfo:
    """Publish a revision: 201 if it is new, and 200 if the channel has this very table already.

    409 says that it would make an engine slower, or displace a waiting canary.
    """

    def agreed(present: RevisionInfo | None) -> bool:
        if present is None:
            return if_match is None
        return (if_match is None or matches(if_match, present.digest)) and not matches(if_none_match, present.digest)

    table = service.checked(request.scope.pop("table"), device, name)
    publisher = publisher or (request.client.host[:100] if request.client else "")
    info, created = publishing.push(service, table, channel, agreed, force=force, message=message, publisher=publisher)
    response.status_code, response.headers["ETag"] = 201 if created else 200, f'"{info.digest}"'
    return info


@router.get("/{device}/{name}/revisions")
def list_revisions(
    service: State, response: Response, device: Device, name: Name, limit: Limit = 100, offset: Offset = 0
) -> list[RevisionInfo]:
    """A table's revisions, newest first."""
    response.headers["X-Total-Count"] = str(service.tables.count_revisions(device, name))
    return service.tables.history(device, name, limit, offset)


@router.get("/{device}/{name}/revisions/{revision}")
def get_revision(service: State, device: Device, name: Name, revision: Number) -> RevisionInfo:
    """When one revision was published, by whom and why."""
    return service.tables.find(device, name, revision=revision)


@router.get("/{device}/{name}/diff")
def diff(
    service: State,
    response: Response,
    device: Device,
    name: Name,
    old: Annotated[Number | None, Query(alias="from", description="By default the revision on stable.")] = None,
    new: Annotated[Number | None, Query(alias="to", description="By default the revision on canary.")] = None,
    limit: Limit = MAX_PAGE,
    offset: Offset = 0,
) -> Difference:
    """What changed between two revisions, as `tuner diff` tells it. With neither named, what promoting will change."""
    after = service.tables.find(device, name, "canary", new)
    before = service.tables.find(device, name, revision=old) if old else service.head(device, name, "stable")
    service.refresh()
    found = service.compare(before, after)
    shown = [change.to_json() for change in page(found.changes, limit, offset, response)]
    engines = {
        caller: Effects(counts=counts(effects), changes=[each.to_json() for each in effects[offset : offset + limit]])
        for caller, effects in service.review(before, after).items()
    }
    return Difference(engines=engines, counts=found.counts, header=found.settings, changes=shown)


@router.post("/{device}/{name}/promote", dependencies=TOKEN)
def promote(service: State, device: Device, name: Name, move: Promotion | None = None) -> RevisionInfo:
    """Point a channel at a revision. 409 says that it would make an engine slower, or displace a waiting canary."""
    move = move or Promotion(revision=None, force=False)
    return publishing.promote(service, device, name, move.channel, move.revision, force=move.force)


@router.post("/{device}/{name}/rollback", dependencies=TOKEN)
def rollback(service: State, device: Device, name: Name, move: Rollback | None = None) -> RevisionInfo:
    """Point a channel back at the revision that it had before."""
    info = service.tables.rollback(device, name, (move or Rollback()).channel)
    service.refresh()
    return info


def _unpacked(compressed: bytes) -> Iterator[bytes]:
    unpacker = zlib.decompressobj()
    while not unpacker.eof:
        yield unpacker.decompress(compressed, 1 << 20)
        compressed = unpacker.unconsumed_tail
