"""A model's workload when it is served with LoRA adapters."""

from dataclasses import replace

from .errors import InputError
from .families import Adapters
from .ops import Op, lora_op
from .workload import HEAD, Shape, Workload, distinct

_EXPERTS_WITH_LORA = "the plugin leaves experts to the engine when they can have LoRA adapters"
_LORA_SLICES = {"qkv": 3, "gate_up": 2, "qkv_a": 2, "qkv_z": 4, "b_a": 2}
_ONE_SLICE = (
    "only --model says which weights are fused, so these get one slice of adapters; "
    "in an engine, qkv needs a LoRA op with lora_slices=3, and gate-up with lora_slices=2"
)


def with_adapters(workload: Workload, adapters: Adapters) -> Workload:
    """Return the workload with a LoRA op for each dense weight but the head, and a slice for each fused part."""
    shapes, unnamed = [], False
    plain = tuple(_beside_adapters(shape, workload.engine) for shape in workload.shapes)
    for shape in plain:
        op = shape.op if shape.op.is_lora else lora_op(shape.op)
        if shape.experts or shape.label == HEAD or not shape.takes_adapters or not op:
            shapes.append(replace(shape, takes_adapters=True))
            continue
        unnamed |= not (shape.label or shape.op.is_lora)
        labels = shape.label.split(", ")
        for at, label in enumerate(labels):
            layer = replace(shape, label=label, count=(shape.count + at) // len(labels))
            if not shape.op.is_lora and _engine_runs_adapters(layer, workload):
                shapes.append(layer)
            elif not (shape.m and label):  # a model names an M only for another form of scales, which rows share
                dims = adapters._replace(lora_slices=_LORA_SLICES.get(label.rpartition(" ")[2], 1)).dims
                shapes.append(replace(layer, op=op, chained=None, **dict(dims)))
    if not any(
        (shape.op.is_lora or lora_op(shape.op)) and not shape.experts and shape.label != HEAD for shape in plain
    ):
        raise InputError("adapters need a dense weight in 16 bits or FP8")
    if not workload.engine and all(shape.label for shape in shapes):
        shapes = list(dict.fromkeys(shapes))  # a model lists a layer in each form of scales, and those share an op
    notes = workload.notes + (_ONE_SLICE,) * unnamed
    return replace(workload, shapes=distinct(shapes, workload.engine), notes=notes, without_adapters=plain)


def base_gemms(workload: Workload) -> list[Shape]:
    """Return the shapes that a workload with adapters runs wherever no LoRA row serves, as in a step with no adapter.

    An MLP is not fused if either of its layers has LoRA slots, so its gate-up has no gated op then.
    """
    plain = workload.without_adapters
    adapted = {label for shape in plain if shape.takes_adapters for label in shape.label.split(", ")}

    def keeps_gate(shape: Shape) -> bool:
        downs = (label.replace("gate_up", "down") for label in shape.label.split(", ") if "gate_up" in label)
        return shape.fuses_gate and not shape.takes_adapters and adapted.isdisjoint(downs)

    return [replace(shape, takes_adapters=True, fuses_gate=keeps_gate(shape)) for shape in plain]


def _beside_adapters(shape: Shape, engine: str | None) -> Shape:
    """Mark a layer of experts as not served if the engine gives it LoRA slots."""
    stays = engine and shape.op.is_moe and shape.takes_adapters
    return replace(shape, not_served=_EXPERTS_WITH_LORA) if stays else shape


def _engine_runs_adapters(layer: Shape, workload: Workload) -> bool:
    """Return whether the plugin leaves this layer's adapters to the engine, and so sees only its base GEMM."""
    label = layer.label
    if workload.engine and label in ("mamba in", "indexer k_weights"):
        return True
    kind = label.rpartition(" ")[2]
    is_replicated, is_summed = kind in ("router", "qkv_a"), workload.tp > 1 and kind in ("o", "down", "out")
    return workload.engine == "sglang" and (is_replicated or is_summed or layer.op is Op.FP8_TENSOR)
