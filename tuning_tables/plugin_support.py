"""What an engine's plugin can serve on a GPU. Estimates and sweeps both ask, so that neither counts on more."""

from dataclasses import replace

from .devices import DeviceLimits
from .ops import SCALE_BLOCK
from .rivals import as_precise_as_cutlass
from .workload import Shape, Workload, distinct

_HOPPER = 90
_DEEP_GEMM_N = 64
_LORA_NEEDS_HOPPER = "our LoRA kernels need a Hopper GPU"


def as_served_on(workload: Workload, limits: DeviceLimits) -> Workload:
    """Return an engine's workload as its plugin sees it on this GPU. What stays with the engine is `not_served`."""
    if not (engine := workload.engine):
        return workload
    shapes, notes = workload.shapes, workload.notes
    if limits.arch != _HOPPER and workload.without_adapters:
        shapes = tuple(replace(shape, takes_adapters=True) for shape in workload.without_adapters)
        notes += (f"{_LORA_NEEDS_HOPPER}, so {engine} keeps its own, and only the base GEMMs count",)
    served = (_as_served(shape, engine, limits) for shape in shapes)
    return replace(workload, shapes=distinct(served, engine), notes=notes)


def _as_served(shape: Shape, engine: str, limits: DeviceLimits) -> Shape:
    if shape.not_served or shape.experts or shape.op.has_experts:
        return shape
    if limits.arch == _HOPPER:
        is_ragged = shape.n % _DEEP_GEMM_N or shape.k % SCALE_BLOCK
        if engine == "sglang" and shape.op.is_blockwise and is_ragged:
            return replace(shape, not_served="sglang does not give a block FP8 weight of this size to DeepGEMM")
        return shape
    if shape.op.is_lora:
        return replace(shape, not_served=_LORA_NEEDS_HOPPER)
    if shape.op.is_blockwise:
        return replace(shape, not_served=f"the plugin replaces {engine}'s block FP8 kernels only on a Hopper GPU")
    return replace(shape, op=as_precise_as_cutlass(shape.op, limits.arch))
