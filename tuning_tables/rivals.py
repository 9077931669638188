"""The serving engines' kernels, which a row must beat before it displaces one.

A rival is named by its engine and its kernel, such as "vllm/flashinfer". A row stores each one's time under that name.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .buckets import Bucket
from .configs.engine_moe import EngineMoeConfig
from .families import LORA, Routing
from .keys import ENGINES, WeightKey, engine_of
from .ops import HALF_OPS, Op, dims_fault, ops_of, precise_op  # noqa: F401 (OLD NAME: dims_fault)
from .rows import Row
from .weight_formats import SCALE_BLOCK

OWN_KERNEL_OPS = frozenset(
    {Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST, Op.FP8_BLOCK, Op.GATED_FP8_ROW_FAST, Op.GATED_FP8_BLOCK}
).union(EngineMoeConfig.ops, ops_of(LORA))
"""The engines have kernels of their own for these."""
TORCH_OPS = frozenset({*HALF_OPS, Op.FP8_TENSOR, Op.GATED_BF16, Op.GATED_FP16})
"""For these they call torch, which every measured row has raced."""
ENGINE_OPS = OWN_KERNEL_OPS | TORCH_OPS

STAND_IN = "tensorwise"
"""cuBLASLt with one scale on each side. A sweep races it in CUTLASS's place where neither engine is installed."""

FLASHINFER_UP_TO = 31
"""Where FlashInfer is present, vLLM gives it the block FP8 GEMMs of up to this many tokens, and DeepGEMM the rest."""
_HOPPER = 90
_KERNEL_LIBRARIES = ("flashinfer", "deep_gemm")


class Rival(NamedTuple):
    """One kernel of an engine, and the values of M for which a layer runs it."""

    name: str
    bucket: Bucket = Bucket(1, None)


Rivals = tuple[Rival, ...]
LayerRivals = Mapping[WeightKey, Rivals]
"""The kernels that a running engine chose, by `layer_key`."""

VLLM_FLASHINFER_THEN_DEEP_GEMM: Rivals = (
    Rival("vllm/flashinfer", Bucket(1, FLASHINFER_UP_TO)),
    Rival("vllm/deep_gemm", Bucket(FLASHINFER_UP_TO + 1, None)),
)


def engine_in(name: str) -> str | None:
    """The engine that a rival's name starts with, or None for another library's kernel."""
    return engine if (engine := name.partition("/")[0]) in ENGINES else None


def packages_of(rivals: Iterable[str]) -> set[str]:
    """The engines and libraries that these rivals come from, whose releases a row records."""
    parts = [name.partition("/") for name in rivals]
    libraries = {library for *_, kernel in parts for library in _KERNEL_LIBRARIES if kernel.startswith(library)}
    return {owner for owner, *_ in parts} | libraries


def layer_key(key: WeightKey) -> WeightKey:
    """The key of the engine's layer that a row is for. Gated, LoRA and chained rows have that of the plain GEMM."""
    op = Op(key.op)
    return op.family.layer_key(op, key)


def as_precise_as_cutlass(op: Op, arch: int) -> Op:
    """Return the form of a dense op that may displace an engine's CUTLASS FP8 kernel on this architecture.

    Both engines accumulate fast on Hopper. On Ada, SGLang always promotes to fp32, and vLLM does for some values of M.
    """
    return op if arch == _HOPPER else precise_op(op)


def cutlass_ops(arch: int) -> tuple[Op, Op]:
    """Return the row-wise and the per-tensor op that may displace an engine's CUTLASS FP8 kernel."""
    return as_precise_as_cutlass(Op.FP8_ROW_FAST, arch), as_precise_as_cutlass(Op.FP8_TENSOR_FAST, arch)


def stock_rivals(engine: str, key: WeightKey, arch: int = _HOPPER) -> Rivals:
    """The kernels that the engine's newest release chooses for a weight, with default flags and a CUDA toolkit."""
    layer = layer_key(key)
    kernel = _usual_kernel(layer)
    if engine == "vllm" and arch == _HOPPER and kernel == "deep_gemm":
        return VLLM_FLASHINFER_THEN_DEEP_GEMM
    if engine == "vllm" and arch == _HOPPER and Op(layer.op).is_moe and not engine_of(key.dims):
        kernel = _vllm_experts_kernel(layer)
    if engine == "vllm" and layer.op in cutlass_ops(arch):
        kernel = "cutlass"
    if Op(layer.op) is Op.FP8_BLOCK and arch != _HOPPER:
        kernel = "marlin" if engine == "vllm" else "triton"
    return (Rival(f"{engine}/{kernel}"),)


def raced_rivals(engine: str, key: WeightKey, m: int) -> list[str]:
    """The names of the engine's kernels that a sweep races: the stock ones, and those of other installs."""
    names = [each.name for each in stock_rivals(engine, key) if each.bucket.holds(m)]
    layer = layer_key(key)
    may_run_cutlass = engine == "vllm" and layer.op in (Op.FP8_BLOCK, Op.MOE_FP8_TENSOR_FAST)
    others = [_usual_kernel(layer), *["cutlass"] * may_run_cutlass]
    return list(dict.fromkeys([*names, *(f"{engine}/{kernel}" for kernel in others)]))


def _vllm_experts_kernel(layer: WeightKey) -> str:
    """vLLM's choice for a layer of experts on Hopper, by the name that `--moe-backend` gives it.

    Per-tensor FP8 is taken to have fixed input scales, as in the tuner's races. Without them vLLM runs Triton.
    """
    op, routing = Op(layer.op), Routing.of(layer.dims)
    if not op.is_fp8:
        return "flashinfer_cutedsl"
    if op.is_rowwise:
        return "cutlass"
    return "triton" if op.is_blockwise and routing.experts == routing.global_experts else "flashinfer_cutlass"


def _usual_kernel(layer: WeightKey) -> str:
    """The kernel that both engines have for a layer on Hopper. A time under an engine's bare name is this kernel's."""
    op = Op(layer.op)
    if op.is_moe:
        return "triton"
    if op.is_blockwise and layer.n % 64 == 0 and layer.k % SCALE_BLOCK == 0:
        return "deep_gemm"
    return "torch" if op in TORCH_OPS else "cutlass"


def rival_us(row: Row, rival: str, arch: int = _HOPPER) -> float | None:
    """A rival's time in the row's own race, or None if they never raced. An engine stands for its stock kernel."""
    times, name = row.origin.rivals_us, _resolved(row, rival, arch)
    if not (engine := engine_in(name)) or name != f"{engine}/{_usual_kernel(layer_key(row.key))}":
        return times.get(name)
    if engine_of(row.dims) == engine:
        return row.baseline_us
    return times.get(name) or times.get(engine) or (row.baseline_us if row.op in TORCH_OPS else None)


def speedup_over(row: Row, rival: str, arch: int = _HOPPER) -> float | None:
    """A rival's time over the row's, or None if they never raced. The stand-in counts for a CUTLASS kernel."""
    stands_in = _resolved(row, rival, arch).endswith("/cutlass") and not row.op.is_blockwise
    theirs = rival_us(row, rival, arch) or (row.origin.rivals_us.get(STAND_IN) if stands_in else None)
    return theirs / row.time_us if theirs and row.time_us else None


def _resolved(row: Row, rival: str, arch: int) -> str:
    if rival not in ENGINES:
        return rival
    return next(each.name for each in stock_rivals(rival, row.key, arch) if each.bucket.holds(row.problem.m))


def kernel_phrase(rival: str | None) -> str:
    """A rival as messages name it, such as "vllm's kernel, flashinfer"."""
    owner, _, kernel = str(rival).partition("/")
    return f"{owner}'s kernel" + f", {kernel}" * bool(kernel)


def loss_reason(rival: str | None) -> str:
    return f"its row was slower than {kernel_phrase(rival)}"


def baseline_name(key: WeightKey) -> str:
    """What the `baseline_us` of this weight's rows is the time of."""
    if engine := engine_of(key.dims):
        return f"{engine}'s own config"
    return Op(key.op).family.baseline


def baseline_names(keys: Iterable[WeightKey]) -> str:
    return " or ".join(sorted({baseline_name(key) for key in keys}))
