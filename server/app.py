"""The FastAPI application: its routes, pages, error handlers and middleware."""

import gc
import inspect
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from .admission import Admission
from .error_responses import HANDLED, refuse
from .routes import estimate, fleet, lookup, status, tables
from .routes.common import REFUSALS, AsciiJson
from .service import Service
from .settings import Settings
from .web import api_docs, overview, table_page
from .web import estimate as estimate_page


def create_app(settings: Settings) -> FastAPI:
    """Return the application for these settings. This opens the database and loads the tables."""
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # A full collection walks every row, which stalls requests for a fifth of a second. Rows hold no cycles.
        gc.set_threshold(2000, 5, 100_000)
        sys.setswitchinterval(0.0005)  # or each lookup waits several times 5 ms while an upload is checked
        yield
        service.close()

    # FastAPI's own pages load scripts from elsewhere, and its later releases export telemetry if OTEL_* is set.
    quiet: dict[str, Any] = {"docs_url": None, "redoc_url": None}
    if "telemetry" in inspect.signature(FastAPI.__init__).parameters:
        quiet["telemetry"] = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(
        title="gemm-dispatch",
        version="1",
        lifespan=lifespan,
        redirect_slashes=False,
        default_response_class=AsciiJson,
        **quiet,
    )
    app.state.service = service
    for part in (tables, lookup, estimate, fleet, status):
        app.include_router(part.router, responses=REFUSALS)
    for page in (overview, table_page, estimate_page, api_docs):
        app.include_router(page.router, include_in_schema=False)
    for kind in HANDLED:
        app.add_exception_handler(kind, refuse)
    app.add_middleware(lookup.PlainLookups, service=service)
    app.add_middleware(Admission, settings=settings)
    return app


def from_environment() -> FastAPI:
    """Return the application of a worker process, which gets its settings from its parent's environment."""
    return create_app(Settings())
