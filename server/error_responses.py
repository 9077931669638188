"""Turning errors into responses: JSON on the API's routes, and an HTML page anywhere else."""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from tuning_tables import InputError

from .errors import RefusalError
from .routes.common import AsciiJson
from .storage.faults import report_fault
from .web.rendering import render

HANDLED = (RefusalError, InputError, RequestValidationError, HTTPException, DBAPIError, PoolTimeoutError)
_FOR_PROGRAMS = ("/v1/", "/healthz", "/metrics", "/openapi.json")


async def refuse(request: Request, error: Exception) -> Response:
    refusal = _as_refusal(error)
    detail = str(refusal).encode(errors="replace").decode()
    if request.scope["path"].startswith(_FOR_PROGRAMS):
        return AsciiJson({"detail": detail}, refusal.status, refusal.headers)
    page = render(request, "error.html", status=refusal.status, detail=detail)
    page.status_code = refusal.status
    page.headers.update(refusal.headers)
    return page


def _as_refusal(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        place = ".".join(str(part)[:60] for part in fault["loc"] if "[" not in str(part))
        return RefusalError(422, f"{place}: {fault['msg'].removeprefix('Value error, ')}")
    if isinstance(error, HTTPException):
        return RefusalError(error.status_code, error.detail, dict(error.headers or {}))
    if isinstance(error, InputError):
        return RefusalError(422, str(error))
    return RefusalError(503, report_fault(error), {"Retry-After": "5"})
