"""Inside a serving engine, the kernel to beat is the engine's own."""

from collections.abc import Iterable

from .configs.engine_moe import engine_of
from .keys import Dims, WeightKey
from .ops import GATED_OPS, HALF_OPS, LORA_OPS, MOE_OPS, Op, routing_fault
from .rows import Row

ENGINES = ("vllm", "sglang")

OWN_KERNEL_OPS = frozenset(
    {Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST, Op.FP8_BLOCK, *MOE_OPS, Op.GATED_FP8_ROW_FAST, Op.GATED_FP8_BLOCK}
).union(LORA_OPS)
"""The engines have kernels of their own for these."""
TORCH_OPS = frozenset({*HALF_OPS, Op.FP8_TENSOR, Op.GATED_BF16, Op.GATED_FP16})
"""For these they call torch, which every measured row has raced."""
ENGINE_OPS = OWN_KERNEL_OPS | TORCH_OPS

STAND_IN = "tensorwise"
"""cuBLASLt with one scale on each side. A sweep races it in the engines' place where neither is installed."""


def dims_fault(op: Op, dims: Dims) -> str | None:
    """As `routing_fault`, and the engine that they name must be one whose kernel for experts we tune."""
    if (engine := engine_of(dims)) and not op.is_moe:
        return f"{op} has no engine"
    if engine not in (None, *ENGINES):
        return f"this release does not know the engine {engine!r:.40}"
    return routing_fault(op, dims)


def baseline_name(key: WeightKey) -> str:
    """What the `baseline_us` of this weight's rows is the time of."""
    if engine := engine_of(key.dims):
        return f"{engine}'s own config"
    if key.op in GATED_OPS:
        return "the separate steps"
    return "the plain path" if key.op in (*MOE_OPS, *LORA_OPS) else "torch"


def baseline_names(keys: Iterable[WeightKey]) -> str:
    return " or ".join(sorted({baseline_name(key) for key in keys}))


def rival_us(row: Row, engine: str) -> float | None:
    """The time of the engine's kernel in the row's own race, or None if they never raced."""
    if engine_of(row.dims) == engine:
        return row.baseline_us
    if engine in ENGINES and row.op in TORCH_OPS:
        return row.origin.rivals_us.get(engine, row.baseline_us)
    return row.origin.rivals_us.get(engine)


def speedup_over(row: Row, engine: str) -> float | None:
    """The engine's time over the row's, or else the stand-in's. None if the row raced neither."""
    theirs = rival_us(row, engine) or (row.origin.rivals_us.get(STAND_IN) if engine in ENGINES else None)
    return theirs / row.time_us if theirs and row.time_us else None


def loss_reason(engine: str | None) -> str:
    return f"its row was slower than {engine}'s kernel"
