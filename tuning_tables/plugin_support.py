"""Which layers an engine's plugin can serve on a GPU. Estimates and sweeps both ask here."""

from dataclasses import replace

from .devices import DeviceLimits
from .families import LORA
from .lora_workload import base_gemms
from .ops import marlin_op
from .rivals import (
    HUMMING_K,
    HUMMING_N,
    MACHETE_OPS,
    MARLIN_OPS,
    TILED_EXPERT_OPS,
    as_precise_as_cutlass,
    humming_pads,
    marlin_fault,
    runs_machete,
    tiled_experts_fault,
)
from .weight_formats import SCALE_BLOCK
from .workload import Shape, Workload, distinct, fused_shapes, is_chainable

_HOPPER = 90
_DEEP_GEMM_N = 64
_DATA_PARALLEL = "the plugin leaves experts to vllm when its ranks exchange tokens, as with data parallelism"
_PADDED = f"the newest vllm pads an int4 weight for Humming unless N and K are multiples of {HUMMING_N} and {HUMMING_K}"


def fusion_applies(arch: int, may_overlap: bool) -> bool:
    """Return whether a plugin can use fusion, which needs Hopper and only known collectives. `arch` is as in sm_90."""
    return arch == _HOPPER and may_overlap


def as_looked_up_on(workload: Workload, limits: DeviceLimits, *, fusion: bool = True) -> Workload:
    """Return an engine's workload with a shape for each key that its plugin looks up first on this GPU.

    Unlike `as_served_on`, it has the base GEMM of each LoRA layer too. Where fusion applies, its dense weights are
    chained, and each gate-up also has a gated op. So one layer may have several shapes.
    """
    if not (engine := workload.engine):
        return workload
    served = as_served_on(workload, limits)
    shapes = list(served.shapes)
    if workload.without_adapters:
        bases = (_as_served(shape, engine, limits) for shape in base_gemms(workload))
        shapes = [*bases, *(shape for shape in shapes if shape.loras)]
    if fusion and fusion_applies(limits.arch, workload.tp == 1 and not workload.data_parallel):
        shapes = [*fused_shapes(shapes), *(shape for shape in shapes if not is_chainable(shape))]
    return replace(served, shapes=distinct(shapes, engine))


def as_served_on(workload: Workload, limits: DeviceLimits) -> Workload:
    """Return an engine's workload as its plugin sees it on this GPU. What stays with the engine is `not_served`."""
    if not (engine := workload.engine):
        return workload
    shapes, notes = workload.shapes, workload.notes
    if limits.arch != _HOPPER and workload.without_adapters:
        shapes = tuple(replace(shape, takes_adapters=True) for shape in workload.without_adapters)
        notes += (f"{LORA.needs_hopper}, so {engine} keeps its own, and only the base GEMMs count",)
    served = (_as_served(shape, engine, limits) for shape in shapes)
    return replace(workload, shapes=distinct(served, engine), notes=notes)


def as_served_by_default(workload: Workload, limits: DeviceLimits) -> Workload:
    """Return `as_served_on`, with the layers that vLLM keeps under its default flags marked `not_served` too.

    Estimates use this. Sweeps still tune those layers, since other flags let the plugin serve them.
    """
    workload = as_served_on(workload, limits)
    if workload.engine != "vllm":
        return workload

    def by_default(shape: Shape) -> Shape:
        if workload.data_parallel and shape.op.family.engine_kernel:
            return replace(shape, not_served=_DATA_PARALLEL)
        is_padded = shape.op in MARLIN_OPS and humming_pads(shape.weight)
        return replace(shape, not_served=shape.not_served or _PADDED) if is_padded else shape

    return replace(workload, shapes=tuple(map(by_default, workload.shapes)))


def in_engine_layout(shape: Shape, engine: str | None, arch: int = _HOPPER) -> Shape:
    """Return a dense int4 shape with the op of the layout that its engine stores, or marked with why it is not served.

    Any other shape is returned as it is.
    """
    if not engine or shape.not_served or shape.experts:
        return shape
    if shape.op in MACHETE_OPS and not runs_machete(engine, shape.weight, arch):
        shape = replace(shape, op=marlin_op(shape.op))
    fault = shape.op in MARLIN_OPS and marlin_fault(engine, shape.weight, arch)
    return replace(shape, not_served=fault) if fault else shape


def _as_served(shape: Shape, engine: str, limits: DeviceLimits) -> Shape:
    """Return a shape with the op that the plugin would call on this GPU, or marked with why it is not served."""
    if shape.op in TILED_EXPERT_OPS and not shape.not_served:
        return replace(shape, not_served=tiled_experts_fault(engine, shape.op, limits.arch) or "")
    if shape.not_served or shape.experts:
        return shape
    if shape.op.weight_format.repacked:
        return in_engine_layout(shape, engine, limits.arch)
    if limits.arch == _HOPPER:
        is_ragged = shape.n % _DEEP_GEMM_N or shape.k % SCALE_BLOCK
        if engine == "sglang" and shape.op.is_blockwise and is_ragged:
            return replace(shape, not_served="sglang does not give a block FP8 weight of this size to DeepGEMM")
        return shape
    if reason := shape.op.family.needs_hopper:
        return replace(shape, not_served=reason)
    if shape.op.is_blockwise:
        return replace(shape, not_served=f"the plugin replaces {engine}'s block FP8 kernels only on a Hopper GPU")
    return replace(shape, op=as_precise_as_cutlass(shape.op, limits.arch))
