"""The routes that estimate what this server's tables would save on a model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from tuning_tables import InputError, Op
from tuning_tables.estimate import DEFAULT_CONTEXT, DEFAULT_MS, MAX_MS, MAX_SHAPES, Estimate, estimate
from tuning_tables.models.presets import PRESETS, find_preset
from tuning_tables.models.serving import Serving, config_workload, preset_workload
from tuning_tables.rows import Text
from tuning_tables.table import name_from
from tuning_tables.workload import Shape, Workload

from ..errors import RefusalError
from ..schemas import Channel, Device, Engine, Number
from ..service import Service
from ..settings import MAX_WAITING_ESTIMATES
from .common import JsonRoute, State

router = APIRouter(prefix="/v1/estimate", tags=["estimate"], route_class=JsonRoute)

_places, _running = threading.Semaphore(MAX_WAITING_ESTIMATES), threading.Lock()


class ListedShape(BaseModel):
    op: Op
    n: Number
    k: Number
    m: Number | None = None
    count: Number = 1
    label: Text = ""
    experts: Number | None = None
    top_k: Number | None = None
    global_experts: Number | None = None
    not_served: Text = ""
    loras: Number | None = None
    lora_rank: Number | None = None
    lora_slices: Number | None = None
    group_size: Number | None = None
    zero_points: Number | None = None


class EstimateRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: Text | None = Field(None, description="A preset.", examples=["llama-8b-fp8"])
    tp: Number | None = None
    ep: Number | None = None
    redundant_experts: Number | None = Field(None, description="Copies that the engine's load balancer adds.")
    quantization: Literal["fp8"] | None = Field(None, description="As the engines' flag, for a 16-bit checkpoint.")
    engine: Engine = "vllm"
    device: Device = "h100-sxm"
    m: Annotated[list[Number], Field(min_length=1, max_length=MAX_MS)] = list(DEFAULT_MS)
    channel: Channel = "stable"
    fusion: bool = Field(True, description="False for an engine that runs with DISPATCH_FUSION=0.")
    context: Number = Field(DEFAULT_CONTEXT, description="Each request's tokens in the KV cache.")


class PostedEstimateRequest(EstimateRequest):
    config: dict[str, Any] | None = Field(None, description="A model's config.json.")
    shapes: Annotated[list[ListedShape], Field(max_length=MAX_SHAPES, fail_fast=True)] | None = Field(
        None, description="What `tuner shapes --model ... --engine ... --json` prints."
    )


@router.get("")
def estimate_preset(service: State, question: Annotated[EstimateRequest, Query()]) -> Estimate:
    """The same answer as `tuner estimate`, for a preset."""
    return answer(service, PostedEstimateRequest(**dict(question)))


@router.post("")
def estimate_posted(service: State, question: PostedEstimateRequest) -> Estimate:
    """Estimate for a preset, a config or a list of shapes. The server reads no file and fetches no model."""
    return answer(service, question)


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Queue estimates, so that however many arrive, they leave the worker's memory and threads to the other routes."""
    if not _places.acquire(blocking=False):
        raise RefusalError(
            429, f"more than the limit of {MAX_WAITING_ESTIMATES} estimates at once", {"Retry-After": "5"}
        )
    try:
        with _running:
            yield
    finally:
        _places.release()


def _name_in(config: dict[str, Any]) -> str:
    """Return a name for the model of a config.json, which can also name its table."""
    names = (config.get(field) for field in ("_name_or_path", "model_type"))
    name = next((each for each in names if isinstance(each, str) and each), "model")
    return name_from(name.rstrip("/").rpartition("/")[2])


@_one_at_a_time()
def answer(service: Service, question: PostedEstimateRequest) -> Estimate:
    """Return the estimate for a request. The web page calls this too."""
    if sum(each is not None for each in (question.model, question.config, question.shapes)) != 1:
        raise InputError("give one of a preset's name, a config and a list of shapes")
    redundant, words = question.redundant_experts or 0, []
    serving = Serving(
        question.tp, question.ep, question.engine, quantization=question.quantization, redundant_experts=redundant
    )
    if question.shapes is not None:
        if question.tp or question.quantization or redundant:
            raise InputError(
                "a list of shapes is already one rank's, so it takes no tp, quantization or redundant_experts"
            )
        shapes = tuple(Shape(**dict(shape)) for shape in question.shapes)
        workload = Workload("model", shapes, engine=question.engine)
    elif question.config is not None:
        workload, words = (
            config_workload(_name_in(question.config), question.config, serving),
            ["--model", "config.json"],
        )
    elif preset := find_preset(question.model or ""):
        workload, words = preset_workload(preset, serving), ["--model", preset.name]
    else:
        raise InputError(f"the presets are {', '.join(PRESETS)}; for another model, give its config")
    given = {"--tp": question.tp, "--ep": question.ep, "--quantization": question.quantization}
    given |= {"--redundant-experts": redundant}
    words += [str(word) for option in given.items() if words and option[1] for word in option]
    entries = service.views[question.channel].entries
    ep, fusion, context = question.ep or 1, question.fusion, question.context
    return estimate(
        workload, entries, question.device, question.m, ep=ep, model_options=words, fusion=fusion, context=context
    )
