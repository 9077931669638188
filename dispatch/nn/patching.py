"""`dispatch.patch`, which swaps a model's linear layers for ours."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch.nn import Module

from tuning_tables import STANDARD_BUCKETS, Bucket, InputError, WeightKey
from tuning_tables.keys import Dims, dims_text
from tuning_tables.ops import TUNABLE_OPS
from tuning_tables.weight_formats import INT4_BF16, MX_BLOCK

from ..runtime.control import lookup
from ..tensors.layouts import HALF_OPS, dtype_name
from ..tensors.observers import PLAIN_TYPES
from . import gated_mlp
from .exemptions import exempt_layers, other_gemms
from .fp8_linear import Fp8Linear
from .int4_linear import Int4Linear
from .linear import Linear
from .mx_linear import MxLinear

_QUANTIZERS: dict[str, tuple[int, Callable[[torch.nn.Linear], Module]]] = {
    "fp8": (16, Fp8Linear.from_linear),
    "fp8_fast": (16, lambda layer: Fp8Linear.from_linear(layer, use_fast_accum=True)),
    "fp8_block": (16, lambda layer: Fp8Linear.from_linear(layer, scaling="block")),
    "mxfp8": (MX_BLOCK, lambda layer: MxLinear.from_linear(layer, format="mxfp8")),
    "mxfp4": (MX_BLOCK, lambda layer: MxLinear.from_linear(layer, format="mxfp4")),
    "int4": (INT4_BF16.k_multiple, Int4Linear.from_linear),
}
"""For each value of `quantize`: the number that K must be a multiple of, and the function that converts a layer."""


class PatchedLayer(NamedTuple):
    """One of our layers in a model, with the key that its GEMM is looked up under."""

    name: str
    weight: WeightKey
    device: torch.device
    fp16_out: bool


class Coverage(NamedTuple):
    """The layers of one op and size, and the standard buckets of M in which they miss."""

    op: str
    n: int
    k: int
    layers: tuple[str, ...]
    missing: tuple[Bucket, ...]
    reason: str
    dims: Dims = ()


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did to a model, and which of its layers will hit."""

    shapes: tuple[Coverage, ...]
    untouched: dict[str, str]
    """Layers that were not swapped, or not quantised, and why."""
    fused: tuple[str, ...] = ()
    """The gated MLPs that run through `gated_linear`."""

    @property
    def patched(self) -> int:
        return sum(len(shape.layers) for shape in self.shapes)

    @property
    def hits(self) -> int:
        """The number of layers that hit at every M."""
        return sum(len(shape.layers) for shape in self.shapes if not shape.missing)

    @property
    def misses(self) -> int:
        return self.patched - self.hits

    def __str__(self) -> str:
        lines = [f"{self.patched} layers patched: {self.hits} hit at every M, and {self.misses} may miss"]
        for op, n, k, layers, missing, reason, dims in self.shapes:
            where = "every M" if len(missing) == len(STANDARD_BUCKETS) else f"M={', '.join(map(str, missing))}"
            outcome = f"miss at {where}: {reason}" if missing else "hit"
            lines.append(f"  {len(layers)} x {op} N={n} K={k}{dims_text(dims)}: {outcome}")
        lines += [f"  {len(self.fused)} x gated MLP fused"] if self.fused else []
        return "\n".join(lines + [f"  {count} x {why}" for why, count in Counter(self.untouched.values()).items()])


def patch(model: Module, quantize: str | None = None, *, skip: Sequence[str] = (), fuse: bool = False) -> PatchReport:
    """Make the model's `torch.nn.Linear` layers call the dispatcher, in place, and say what will hit.

    Parameters, hooks, tied weights and state-dict keys stay as they are. `quantize` may be "fp8", "fp8_fast",
    "fp8_block", "mxfp8", "mxfp4" or "int4"; it adds a key for each layer's scales, and leaves the output head, adapters
    and tied weights as they are. `skip` holds patterns of layer names to leave alone, such as "*.gate".
    With `fuse`, each gated MLP runs its gate and up as one GEMM in inference, and their weights share one tensor.
    """
    if quantize is not None and quantize not in _QUANTIZERS:
        raise InputError(f"quantize must be one of {', '.join(_QUANTIZERS)}, not {quantize!r}")
    patterns = [skip] if isinstance(skip, str) else skip
    exempt = exempt_layers(model) if quantize else {}
    untouched = dict(other_gemms(model))
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, torch.nn.Linear):
            continue
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            untouched[name] = "skipped"
        elif type(layer) not in (torch.nn.Linear, Linear) or type(layer.weight) not in PLAIN_TYPES:
            untouched[name] = f"left alone: a {type(layer).__name__} may compute in a way of its own"
        elif "forward" in vars(layer):
            untouched[name] = "left alone: its forward is wrapped, as by device_map"
        else:
            layer.__class__ = Linear
            if quantize and (why := exempt.get(id(layer)) or _quantize(layer, quantize)):
                untouched[name] = f"not quantised: {why}"
    fused = tuple(name for name, module in model.named_modules() if fuse and gated_mlp.fuse(module))
    return PatchReport(tuple(_coverage(model)), untouched, fused)


def patched_layers(model: Module) -> Iterator[PatchedLayer]:
    """Yield each layer of a model that calls the dispatcher."""
    half = any(each.dtype == torch.float16 for each in model.parameters())
    for name, layer in model.named_modules():
        if isinstance(layer, Linear | Fp8Linear | MxLinear | Int4Linear):
            dtype = layer.weight.dtype
            op = HALF_OPS.get(dtype) or dtype_name(dtype) if isinstance(layer, Linear) else layer.op
            key = WeightKey(op, layer.out_features, layer.in_features, dims=getattr(layer, "dims", ()))
            yield PatchedLayer(name, key, layer.weight.device, half)


def _quantize(layer: torch.nn.Linear, form: str) -> str | None:
    """Quantise a layer in place, or return why not. The module changes class, so its references and hooks survive."""
    multiple, convert = _QUANTIZERS[form]
    if layer.in_features % multiple or layer.out_features % 16:
        return f"K is not a multiple of {multiple}, or N of 16"
    if layer.weight.is_meta or layer.weight.dtype.itemsize == 1:
        return "its weight is not loaded, or is quantised already"
    if "weight" not in layer._parameters:
        return "its weight is computed at each call, as by pruning"
    converted = convert(layer)
    kept_state = {name: value for name, value in vars(layer).items() if "hook" in name or name == "training"}
    vars(layer).update(vars(converted) | kept_state)
    layer.__class__ = type(converted)  # type: ignore[assignment]
    return None


def _coverage(model: Module) -> Iterator[Coverage]:
    groups: dict[tuple[WeightKey, torch.device], list[str]] = defaultdict(list)
    for layer in patched_layers(model):
        groups[layer.weight, layer.device].append(layer.name)
    for (weight, device), names in groups.items():
        op, (n, k) = weight.op, weight.shape
        if op not in TUNABLE_OPS or not n * k:
            yield Coverage(op, n, k, tuple(names), STANDARD_BUCKETS, f"there are no kernels for {op}")
            continue
        ends = ((bucket, m) for bucket in STANDARD_BUCKETS for m in (bucket.m_min, bucket.m or 1 << 30))
        decisions = ((bucket, lookup(m, n, k, op, device, **dict(weight.dims))) for bucket, m in ends)
        misses = {bucket: found.reason for bucket, found in decisions if not found.hit}
        yield Coverage(op, n, k, tuple(names), tuple(misses), next(iter(misses.values()), ""), weight.dims)
