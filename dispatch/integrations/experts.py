"""What both plugins do with an MoE layer. The engines call it inside a custom op, so we need none of our own."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tuning_tables import InputError, WeightKey
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.file_formats.engine_moe.names import VARIABLES
from tuning_tables.keys import with_dim
from tuning_tables.rivals import Rivals

from ..backends.engine_moe.backend import engine_backend
from ..ops.moe.fallback import ExpertWeights, stored_sizes
from ..ops.moe.layer import Route, try_moe
from ..ops.moe.operands import MoeOperands, MoeOptions, experts_of
from ..runtime.selection import Request, add_selector
from ..runtime.state import SELECTORS
from .engine_ops import plain_tensor
from .layer_plans import LayerPlan, ServedLayer
from .worker import WORKER, LayerKey

ACT_ORDER = "it has act-order"
BIASES = "its experts have biases"
CLAMPED = "its gating is clamped"
NOT_GPT_OSS = "it is MXFP4, with another activation than gpt-oss's"
UNCOMBINED = "the model reads each expert's output"


def plan_experts(
    weights: dict[str, Any],
    dtype: torch.dtype,
    top_k: int,
    options: MoeOptions,
    attach: Callable[[LayerKey], None],
    rivals: Rivals = (),
    layout_fault: Callable[[ExpertWeights], str | None] | None = None,
) -> LayerPlan:
    """Return the plan for an MoE layer. `weights` has the fields of `MoeOperands` that are the same in every call.

    `layout_fault` returns why the engine's tensors do not mean what their shapes suggest, or None.
    """
    if weights["w13"].dim() != 3:
        return "its experts are not a stack of matrices"
    _, _, k = stored_sizes(weights["w13"])
    sizes = {"x": k, "topk_weights": top_k, "topk_ids": top_k}
    dtypes = {"x": dtype, "topk_weights": torch.float32, "topk_ids": torch.int32}
    operands = MoeOperands(
        **weights, **{name: torch.empty(0, size, dtype=dtypes[name]) for name, size in sizes.items()}
    )
    try:
        experts = experts_of(operands, options)
    except InputError as error:
        return f"dispatch.moe does not take it: {error}"
    if layout_fault and (reason := layout_fault(experts)):
        return reason
    _, k, n = experts.sizes
    key = LayerKey((experts.op,), n, k, operands.routing.dims_with(experts.grouping))
    return ServedLayer(key, dtype, lambda: attach(key), experts=options.family_args(experts), rivals=rivals)


def try_experts(
    key: LayerKey,
    operands: MoeOperands,
    options: MoeOptions,
    factor: float = 1,
    route: Route | None = None,
) -> Tensor | None:
    """Run an MoE call on our kernel if a row says so. None means that the caller must run it, and count it.

    `factor` and `route` are those of `try_moe`.
    """
    try:
        out = try_moe(
            MoeOperands(*map(plain_tensor, operands)), options._replace(dependent=WORKER.may_overlap), factor, route
        )
    except InputError as error:
        WORKER.coverage.bypass_reasons[key] = f"dispatch.moe does not take it: {error}"
        return None
    WORKER.coverage.hits[key] += out is not None
    return out


def is_first_call(key: LayerKey) -> bool:
    """Return True once for each key. An engine's kernel that compiles at its first call must run then, even on a hit.

    Otherwise a request would wait for the compiler at the first miss.
    """
    is_first = key not in WORKER.compiled_fallbacks
    WORKER.compiled_fallbacks.add(key)
    return is_first


def tuned_engine_config(engine: str, key: LayerKey, x: Tensor) -> AbstractContextManager[object]:
    """Count a call of the engine's Triton MoE kernel, and return a context in which it uses its row's config."""
    config = None
    if not os.environ.get(VARIABLES[engine]):  # config files that the user named come first
        cache_key = (engine, key, len(x), x.device)
        config = (SELECTORS.get(cache_key) or add_selector(cache_key, _request(engine, key, x))).engine_config()
    counts = WORKER.coverage
    for counter in (counts.misses,) if config is None else (counts.hits, counts.engine_config_hits):
        counter[key] += 1
    return engine_backend(engine).engine.using(config) if isinstance(config, EngineMoeConfig) else nullcontext()


def _request(engine: str, key: LayerKey, x: Tensor) -> Request:
    """Return the lookup request for a tuned config of the engine's own MoE kernel."""
    (op,), n, k, dims = key
    return Request(WeightKey(op, n, k, dims=with_dim(dims, "engine", engine)), len(x), x.device)


def count_bypass(key: LayerKey, reason: str) -> None:
    """Count a miss for a call that must go straight to the engine, and record why."""
    WORKER.coverage.misses[key] += 1
    WORKER.coverage.bypass_reasons[key] = reason
