"""The public calls that launch nothing: `configure`, `reload`, `stats` and `lookup`."""

import sys
from typing import Any

from tuning_tables import Decision, Index, InputError, Op, WeightKey, parse_op, policy
from tuning_tables.families import DENSE
from tuning_tables.keys import CHAINED, Dims, canonical_dims, with_dim
from tuning_tables.ops import dims_fault, ops_of

from ..cuda import driver
from ..settings import Settings
from ..telemetry.records import Stats
from . import state
from .state import INDEXES

_DENSE_OPS = {op.value: op for op in ops_of(DENSE)}


def configure(**options: Any) -> Settings:
    """Set options, which win over their environment variables, and give all the settings now in force.

    None takes an option back. Tables are read again on the next call. docs/dispatch.md lists the options.
    """
    merged = (state.options() | options).items()
    kept = {name: value for name, value in merged if value is not None or name not in Settings.model_fields}
    return state.replace(kept).settings


def reload() -> None:
    """Read the tables again. Graphs that were captured before stay valid, and keep their kernels."""
    state.current().reload()


def stats() -> Stats:
    """Return the hits and misses of this process."""
    return state.current().records.stats()


def reset_stats() -> None:
    """Count from zero again. What was counted so far is first written to the miss file or reported."""
    state.replace(state.options(), keep_records=False)


def lookup(
    m: int,
    n: int,
    k: int,
    op: Op | str = "fp8_row",
    device: Any = None,
    *,
    experts: int | None = None,
    top_k: int | None = None,
    global_experts: int | None = None,
    chained: bool = False,
    loras: int | None = None,
    lora_rank: int | None = None,
    lora_slices: int | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
) -> Decision:
    """Return what dispatch would do with D[m, n] = A[m, k] . W[n, k]^T, and why.

    `device` is a name such as "h100", a GPU's number or a `torch.device`. The default is the current GPU.
    A layer of experts also needs `experts` and `top_k`, and with expert parallelism `global_experts`.
    `chained` asks for the rows of `tuner sweep --fusion`, which an engine with fusion tries first.
    A LoRA op needs `loras` and `lora_rank`, and for a fused weight `lora_slices`.
    An int4 op takes `group_size`, if that is not 128, and `zero_points`.
    """
    if m < 0 or n < 1 or k < 1:
        raise InputError(f"M must not be negative, and N and K must be positive: got {m}, {n} and {k}")
    dims: Dims = ()
    plain = (
        experts is top_k is global_experts is loras is lora_rank is lora_slices is group_size is None
        and not zero_points
    )
    if (known := _DENSE_OPS.get(op)) is None or not plain:
        routing = {"experts": experts, "top_k": top_k, "global_experts": global_experts}
        adapters = {"loras": loras, "lora_rank": lora_rank, "lora_slices": lora_slices}
        grouping = {"group_size": group_size, "zero_points": int(bool(zero_points))}
        known, dims = parse_op(op), canonical_dims(routing | adapters | grouping)
        if fault := dims_fault(known, dims):
            raise InputError(fault)
    if chained and (fault := dims_fault(known, dims := with_dim(dims, *CHAINED))):
        raise InputError(fault)
    index = INDEXES.get(device) or _index(device)
    if index is _ASK_RUNTIME:
        now = state.current()
        _, choice = now.choose(resolve_device(device), WeightKey(known, n, k, now.settings.batch_invariant, dims), m)
        return Decision("dispatch is disabled") if now.settings.disable else choice.decision
    return policy.look_up(index, WeightKey(known, n, k, dims=dims), m) if dims else index.lookup(m, n, k, known)


_ASK_RUNTIME = Index((), "none")


def resolve_device(device: Any) -> str | int:
    """Return a GPU's number, or the name of a device that need not be present."""
    name = str(device)
    current = device is None or name == "cuda"
    if not (current or (number := name.removeprefix("cuda:")).isdecimal()):
        return name
    gpus, torch = driver.gpu_count(), sys.modules.get("torch")
    if gpus and torch and torch.version.cuda:
        torch.cuda.init()  # asking has started the driver, and torch must know that before anything forks
    if current:
        return "cpu" if not gpus else int(torch.cuda.current_device()) if torch and torch.version.cuda else 0
    if int(number) >= gpus:
        raise InputError(f"there is no GPU {number} here; name a device, such as h100-sxm")
    return int(number)


def _index(device: Any) -> Index:
    now = state.current()
    with now.lock:
        index = now.library.index(resolve_device(device))
        # The current GPU can change, which matters only on a host with unlike GPUs.
        movable = str(device) in ("None", "cuda") and len({gpu.slug for gpu in driver.present_gpus()}) > 1
        special = now.settings.batch_invariant or now.settings.disable
        index = _ASK_RUNTIME if movable or special else index
        now.remember(INDEXES, device, index)
        return index
