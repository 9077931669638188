"""The serving engines' kernels, which a row must beat before it displaces one.

A rival is such a baseline kernel, named by engine and kernel, such as "vllm/flashinfer". A row stores each one's time
under that name.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .buckets import Bucket
from .configs.engine_moe import EngineMoeConfig
from .families import LORA
from .keys import ENGINES, WeightKey, engine_of
from .ops import HALF_OPS, Op, marlin_op, ops_of, precise_op
from .rows import Row
from .weight_formats import SCALE_BLOCK

MACHETE_OPS = frozenset({Op.INT4_BF16, Op.INT4_FP16, Op.GATED_INT4_BF16, Op.GATED_INT4_FP16})
"""The ops whose kernels read the weights of vLLM's Machete kernel. They can displace no other kernel."""
MARLIN_OPS = frozenset(map(marlin_op, MACHETE_OPS))
"""The same for the Marlin kernel, which both engines have, and for vLLM's Humming."""
TILED_EXPERT_OPS = frozenset(op for op in Op if op.has_tiled_experts)
"""The ops whose kernels read the experts of Marlin, and in int4 those of vLLM's Humming too."""
OWN_KERNEL_OPS = frozenset(
    {Op.FP8_ROW_FAST, Op.FP8_TENSOR_FAST, Op.FP8_BLOCK, Op.GATED_FP8_ROW_FAST, Op.GATED_FP8_BLOCK}
).union(MACHETE_OPS, MARLIN_OPS, TILED_EXPERT_OPS, EngineMoeConfig.ops, ops_of(LORA), [Op.MOE_MXFP4])
"""The ops for which the engines have kernels of their own."""
TORCH_OPS = frozenset({*HALF_OPS, Op.FP8_TENSOR, Op.GATED_BF16, Op.GATED_FP16})
"""The ops for which the engines call torch, which every measured row has raced."""
ENGINE_OPS = OWN_KERNEL_OPS | TORCH_OPS

STAND_IN = "tensorwise"
"""cuBLASLt with one scale on each side. A sweep races it in CUTLASS's place where neither engine is installed."""

FLASHINFER_UP_TO = 31
"""Where FlashInfer is present, vLLM gives it the block FP8 GEMMs of up to this many tokens, and DeepGEMM the rest."""
MACHETE = "vllm/machete"
HUMMING = "vllm/humming"
VLLM_MARLIN, SGLANG_MARLIN = "vllm/marlin", "sglang/marlin"
_MACHETE_N, _MACHETE_K = 128, 64
"""Machete takes a weight whose N and K are multiples of these, and whose groups are no shorter than the second."""
_MARLIN_SHAPES = {"vllm": ((64, 128), (128, 64)), "sglang": ((64, 128),)}
"""An engine's Marlin takes a weight as it is if N and K are multiples of one of these pairs."""
HUMMING_N, HUMMING_K = 256, 128
"""vLLM pads a dense weight for Humming until its N and K are multiples of these."""
_HOPPER = 90
_KERNEL_LIBRARIES = ("flashinfer", "deep_gemm", "humming")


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
    """Return the engine that a rival's name starts with, or None for another library's kernel."""
    return engine if (engine := name.partition("/")[0]) in ENGINES else None


def packages_of(rivals: Iterable[str]) -> set[str]:
    """Return the engines and libraries that these rivals come from. A row records their releases."""
    parts = [name.partition("/") for name in rivals]
    libraries = {library for *_, kernel in parts for library in _KERNEL_LIBRARIES if kernel.startswith(library)}
    return {owner for owner, *_ in parts} | libraries


def layer_key(key: WeightKey) -> WeightKey:
    """Return the key of the engine's layer that a row is for. Gated, LoRA and chained rows have the dense GEMM's."""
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


def runs_machete(engine: str, key: WeightKey, arch: int = _HOPPER) -> bool:
    """Return whether an engine runs a dense int4 weight in Machete."""
    fits = key.n % _MACHETE_N == key.k % _MACHETE_K == 0 and dict(key.dims).get("group_size", _MACHETE_K) >= _MACHETE_K
    return engine == "vllm" and arch == _HOPPER and fits


def marlin_fault(engine: str, key: WeightKey, arch: int = _HOPPER) -> str | None:
    """Return why a plugin cannot serve a dense int4 weight that its engine gives to Marlin, or None."""
    if arch != _HOPPER:
        return f"{engine} keeps its int4 layers in Marlin on any GPU but Hopper"
    if all(key.n % n or key.k % k for n, k in _MARLIN_SHAPES[engine]):
        shapes = ", or of ".join(f"{n} and {k}" for n, k in _MARLIN_SHAPES[engine])
        return f"{engine}'s Marlin pads or refuses a weight unless N and K are multiples of {shapes}"
    return None


def humming_pads(key: WeightKey) -> bool:
    """Return whether vLLM pads a dense int4 weight that it gives to Humming. Our kernel cannot read it then."""
    return bool(key.n % HUMMING_N or key.k % HUMMING_K)


def tiled_experts_fault(engine: str, op: Op, arch: int = _HOPPER) -> str | None:
    """Return why a plugin cannot serve the layers of one of `TILED_EXPERT_OPS`, or None."""
    if arch != _HOPPER:
        return f"{engine} keeps its 4-bit experts in Marlin on any GPU but Hopper"
    return "vllm's plugin serves MXFP4 experts only as moe_mxfp4" if op.is_mx and engine == "vllm" else None


def _kernels_sharing_weights(engine: str, key: WeightKey, arch: int = _HOPPER) -> list[str] | None:
    """Return the engine's kernels whose repacked weights the op reads, or None if it needs no such kernel."""
    if key.op in MACHETE_OPS:
        return [MACHETE] if runs_machete(engine, key, arch) else []
    if key.op in MARLIN_OPS:
        humming = [HUMMING] if engine == "vllm" and not humming_pads(key) else []
        return [] if marlin_fault(engine, key, arch) else [*humming, f"{engine}/marlin"]
    if key.op in TILED_EXPERT_OPS:
        kernels = [HUMMING, VLLM_MARLIN] if engine == "vllm" else [SGLANG_MARLIN]
        return [] if tiled_experts_fault(engine, Op(key.op), arch) else kernels
    return None


def engine_calls(engine: str, key: WeightKey, arch: int) -> bool:
    """Return whether an engine's plugin ever asks for the rows of this key, on a GPU of this architecture."""
    if _kernels_sharing_weights(engine, key, arch) == []:
        return False
    is_its_op = key.op in ENGINE_OPS or key.op in cutlass_ops(arch)
    return is_its_op and not key.batch_invariant and engine_of(key.dims) in (None, engine)


def stock_rivals(engine: str, key: WeightKey, arch: int = _HOPPER) -> Rivals:
    """Return the kernels that the engine's newest release runs for a weight, with default flags and a CUDA toolkit."""
    layer = layer_key(key)
    op, kernel = Op(layer.op), _usual_kernel(layer)
    if op in MACHETE_OPS and runs_machete(engine, layer, arch):
        return (Rival(MACHETE),)
    if op in MARLIN_OPS and engine == "vllm" and arch == _HOPPER:  # older releases run Marlin
        return (Rival(HUMMING),)
    if engine == "vllm" and arch == _HOPPER and kernel == "deep_gemm":
        return VLLM_FLASHINFER_THEN_DEEP_GEMM
    if engine == "vllm" and arch == _HOPPER and not engine_of(key.dims):
        kernel = op.family.vllm_hopper_kernel(op, layer.dims) or kernel
    if engine == "vllm" and layer.op in cutlass_ops(arch):
        kernel = "cutlass"
    if op is Op.FP8_BLOCK and arch != _HOPPER:
        kernel = "marlin" if engine == "vllm" else "triton"
    return (Rival(f"{engine}/{kernel}"),)


def raced_rivals(engine: str, key: WeightKey, m: int) -> list[str]:
    """Return the names of the engine's kernels that a sweep races: the stock ones, and those of other installs."""
    if (sharing := _kernels_sharing_weights(engine, key)) is not None:
        return sharing
    names = [each.name for each in stock_rivals(engine, key) if each.bucket.holds(m)]
    layer = layer_key(key)
    may_run_cutlass = engine == "vllm" and layer.op in (Op.FP8_BLOCK, Op.MOE_FP8_TENSOR_FAST)
    others = [_usual_kernel(layer), *["cutlass"] * may_run_cutlass]
    return list(dict.fromkeys([*names, *(f"{engine}/{kernel}" for kernel in others)]))


def _usual_kernel(layer: WeightKey) -> str:
    """Return the kernel that both engines have for a layer on Hopper. A time under a bare engine name is its time."""
    op = Op(layer.op)
    if op in MACHETE_OPS or op in MARLIN_OPS or op in TILED_EXPERT_OPS:
        return "marlin"
    if op.family.engine_kernel:
        return op.family.engine_kernel
    if op.is_blockwise and layer.n % 64 == 0 and layer.k % SCALE_BLOCK == 0:
        return "deep_gemm"
    return "torch" if op in TORCH_OPS else "cutlass"


def rival_us(row: Row, rival: str, arch: int = _HOPPER) -> float | None:
    """Return a rival's time in the row's race, or None if they never raced. An engine's name means its stock kernel."""
    times, name = row.origin.rivals_us, _resolved(row, rival, arch)
    if not (engine := engine_in(name)) or name != f"{engine}/{_usual_kernel(layer_key(row.key))}":
        return times.get(name)
    if engine_of(row.dims) == engine:
        return row.baseline_us
    return times.get(name) or times.get(engine) or (row.baseline_us if row.op in TORCH_OPS else None)


def speedup_over(row: Row, rival: str, arch: int = _HOPPER) -> float | None:
    """Return a rival's time over the row's, or None if they never raced. `STAND_IN` counts for a CUTLASS kernel."""
    stands_in = _resolved(row, rival, arch).endswith("/cutlass") and not row.op.is_blockwise
    theirs = rival_us(row, rival, arch) or (row.origin.rivals_us.get(STAND_IN) if stands_in else None)
    return theirs / row.time_us if theirs and row.time_us else None


def _resolved(row: Row, rival: str, arch: int) -> str:
    """Return a rival's full name. An engine's bare name becomes that of its stock kernel for the row."""
    if rival not in ENGINES:
        return rival
    return next(each.name for each in stock_rivals(rival, row.key, arch) if each.bucket.holds(row.problem.m))


def kernel_phrase(rival: str | None) -> str:
    """Return a rival as messages name it, such as "vllm's kernel, flashinfer"."""
    owner, _, kernel = str(rival).partition("/")
    return f"{owner}'s kernel" + f", {kernel}" * bool(kernel)


def loss_reason(rival: str | None) -> str:
    return f"its row was slower than {kernel_phrase(rival)}"


def baseline_name(key: WeightKey) -> str:
    """Return what the `baseline_us` of this weight's rows is the time of."""
    if engine := engine_of(key.dims):
        return f"{engine}'s own config"
    return Op(key.op).family.baseline


def baseline_names(keys: Iterable[WeightKey]) -> str:
    return " or ".join(sorted({baseline_name(key) for key in keys}))
