"""What both plugins do with a layer of experts. The engines call theirs inside an opaque op, so ours needs none."""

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
from ..backends.families.moe import MoeArgs
from ..ops.moe.layer import try_moe
from ..ops.moe.operands import MoeOperands, MoeOptions, experts_of
from ..runtime.selection import Request, add_selector
from ..runtime.state import SELECTORS
from .engine_ops import plain
from .layer_plans import Plan, Served
from .worker import WORKER, Weight

BIASES = "its experts have biases"
CLAMPED = "its gating is clamped"


def plan_experts(
    layer: dict[str, Any],
    dtype: torch.dtype,
    top_k: int,
    options: MoeOptions,
    attach: Callable[[Weight], None],
    rivals: Rivals = (),
) -> Plan:
    """`layer` has the fields of `MoeOperands` that are the same in every call. `rivals` are as in `Served`."""
    sizes = {"x": layer["w13"].shape[-1], "topk_weights": top_k, "topk_ids": top_k}
    dtypes = {"x": dtype, "topk_weights": torch.float32, "topk_ids": torch.int32}
    operands = MoeOperands(**layer, **{name: torch.empty(0, size, dtype=dtypes[name]) for name, size in sizes.items()})
    try:
        experts = experts_of(operands, options)
    except InputError as error:
        return f"dispatch.moe does not take it: {error}"
    _, k, n = experts.w2.shape
    weight = Weight((experts.op,), n, k, operands.routing.dims)
    return Served(
        weight,
        dtype,
        lambda: attach(weight),
        experts=MoeArgs(experts.activation, w13_order=options.w13_order),
        rivals=rivals,
    )


def try_experts(weight: Weight, operands: MoeOperands, options: MoeOptions, factor: float = 1) -> Tensor | None:
    """Run the call if a row gives it to our kernel. None means that the caller must run it, and count it."""
    try:
        out = try_moe(MoeOperands(*map(plain, operands)), options._replace(dependent=WORKER.is_alone), factor)
    except InputError as error:
        WORKER.coverage.refusals[weight] = f"dispatch.moe does not take it: {error}"
        return None
    WORKER.coverage.hits[weight] += out is not None
    return out


def tuned_engine(engine: str, weight: Weight, x: Tensor) -> AbstractContextManager[object]:
    """Count a call of the engine's Triton kernel. Meanwhile that takes the config of its row, if it has one."""
    config = None
    if not os.environ.get(VARIABLES[engine]):  # or the user has chosen files for it
        key = (engine, weight, len(x), x.device)
        config = (SELECTORS.get(key) or add_selector(key, _request(engine, weight, x))).engine_config()
    counts = WORKER.coverage
    for counter in (counts.misses,) if config is None else (counts.hits, counts.engine_config_hits):
        counter[weight] += 1
    return engine_backend(engine).engine.using(config) if isinstance(config, EngineMoeConfig) else nullcontext()


def _request(engine: str, weight: Weight, x: Tensor) -> Request:
    (op,), n, k, dims = weight
    return Request(WeightKey(op, n, k, dims=with_dim(dims, "engine", engine)), len(x), x.device)


def refuse(weight: Weight, reason: str) -> None:
    """Count a call that must run just as it would without us."""
    WORKER.coverage.misses[weight] += 1
    WORKER.coverage.refusals[weight] = reason
