"""The application, put together."""

import gc
import inspect
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from tuning_tables import InputError

from .errors import RefusalError
from .gate import Gate
from .routes import estimate, fleet, lookup, status, tables
from .routes.common import REFUSALS
from .service import Service
from .settings import Settings
from .web import estimate as estimate_page
from .web import pages

SETTINGS_VARIABLE = "GEMM_DISPATCH_SERVER_SETTINGS"


def create_app(settings: Settings) -> FastAPI:
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # A full collection walks every row, which stalls requests for a fifth of a second. Rows hold no cycles.
        gc.set_threshold(2000, 5, 100_000)
        yield
        service.close()

    # FastAPI's own pages load scripts from elsewhere, and its later releases export telemetry if OTEL_* is set.
    quiet: dict[str, Any] = {"docs_url": None, "redoc_url": None}
    if "telemetry" in inspect.signature(FastAPI.__init__).parameters:
        quiet["telemetry"] = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(title="gemm-dispatch", version="1", lifespan=lifespan, redirect_slashes=False, **quiet)
    app.state.service = service
    for part in (tables, lookup, estimate, fleet, status):
        app.include_router(part.router, responses=REFUSALS)
    app.include_router(pages.router, include_in_schema=False)
    app.include_router(estimate_page.router, include_in_schema=False)
    for kind in (RefusalError, InputError, RequestValidationError, OperationalError, PoolTimeoutError):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(lookup.PlainLookups, service=service)
    app.add_middleware(Gate, settings=settings)
    return app


def from_environment() -> FastAPI:
    """For worker processes, which get their settings from the process that starts them."""
    return create_app(Settings.model_validate_json(os.environ[SETTINGS_VARIABLE]))


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        # Of a union's forms, the one that was meant gets furthest.
        fault = max(error.errors(), key=lambda each: (each["type"] == "too_long", len(each["loc"])))
        place = ".".join(str(part)[:60] for part in fault["loc"] if "[" not in str(part))
        limit = f"more than the limit of {fault['ctx']['max_length']} items" if fault["type"] == "too_long" else None
        error = RefusalError(422, f"{place}: {limit or fault['msg']}")
    elif isinstance(error, InputError):
        error = RefusalError(422, str(error))
    elif not isinstance(error, RefusalError):
        error = RefusalError(503, "the database does not answer", {"Retry-After": "5"})
    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, error.status, error.headers)
