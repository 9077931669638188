"""The page that estimates what the tables would save on a model."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from pydantic import ValidationError

from tuning_tables import KNOWN_LIMITS, InputError
from tuning_tables.codec import explain
from tuning_tables.estimate import DEFAULT_CONTEXT
from tuning_tables.keys import ENGINES
from tuning_tables.models.config import parse_config
from tuning_tables.models.presets import PRESETS

from ..routes.common import State
from ..routes.estimate import PostedEstimateRequest, answer
from ..service import Service
from .rendering import render

router = APIRouter()

_MAX_FIELDS = 100
_BLANK = {"model": "llama-8b-fp8", "config": "", "tp": "", "ep": "", "engine": "vllm", "device": "h100-sxm"}
_BLANK |= {"context": str(DEFAULT_CONTEXT)}


@router.get("/estimate")
def estimate_page(service: State, request: Request) -> HTMLResponse:
    return _page(service, request, request.query_params)


@router.post("/estimate")
async def posted_estimate_page(service: State, request: Request) -> HTMLResponse:
    """Return the estimate page for a posted form. A model's config may be longer than a URL can be."""
    try:
        fields = parse_qsl((await request.body()).decode(), max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise InputError(f"the form must be URL-encoded, with up to {_MAX_FIELDS} fields") from None
    return await run_in_threadpool(_page, service, request, dict(fields))


def _page(service: Service, request: Request, given: Mapping[str, str]) -> HTMLResponse:
    form = {name: given.get(name, blank).strip() for name, blank in _BLANK.items()}
    result, fault = None, None
    try:
        result = answer(service, _question(form))
    except (InputError, ValidationError) as error:
        fault = explain(error) if isinstance(error, ValidationError) else str(error)
    choices = {"model": list(PRESETS), "engine": ENGINES, "device": list(KNOWN_LIMITS)}
    return render(request, "estimate.html", form=form, choices=choices, result=result, fault=fault)


def _question(form: Mapping[str, str]) -> PostedEstimateRequest:
    given: dict[str, object] = {name: value for name, value in form.items() if value}
    if form["config"]:
        given |= {"model": None, "config": parse_config(form["config"])}
    return PostedEstimateRequest.model_validate(given)
