"""Running a module that computes `down(activation(gate(x)) * up(x))` through `gated_linear`.

The module keeps its class, its layers and its state-dict keys. Gate's and up's tensors become the two halves of one.
"""

import inspect
import operator
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module
from torch.nn.modules import module as all_modules

from tuning_tables import WeightKey
from tuning_tables.ops import gated_op, shape_fault

from ..backends.activations import Activation
from ..ops.dense.fp8_input import quantize_activations
from ..ops.dense.scaled import scaled_gemm
from ..ops.elementwise import ACTIVATIONS
from ..ops.gated.fused import gated_linear
from ..tensors.layouts import HALF_OPS
from ..tensors.observers import PLAIN_TYPES, is_observed
from .fp8_linear import Fp8Linear
from .linear import Linear


class GatedForward:
    """A replacement for a gated MLP's `forward`. It calls the original whenever the fused result could differ."""

    def __init__(self, module: Module, names: tuple[str, ...], activation: Activation) -> None:
        self.module, self.names, self.activation = module, names, activation
        self.parts: list[Any] = [getattr(module, name) for name in names]
        """Gate, up, down, and the activation's module."""

    @property
    def weight(self) -> WeightKey | None:
        """The key of the fused gate-up weight, or None if these layers cannot share a GEMM."""
        gate, up, down, _ = self.parts
        if type(gate) is type(up) is Linear:
            op = HALF_OPS.get(gate.weight.dtype)
        elif all(type(each) is Fp8Linear and each.input_scale is None for each in (gate, up, down)):
            op = gate.op if gate.op is up.op is down.op and "tensor" not in (gate.scaling, up.scaling) else None
        else:
            return None
        gated, (n, k) = op and gated_op(op), gate.weight.shape
        return WeightKey(gated, 2 * n, k) if gated and not shape_fault(gated, 2 * n, k) else None

    @property
    def __signature__(self) -> inspect.Signature:
        """The original `forward`'s signature. `torch.export` reads this and `__code__`."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> CodeType:
        return type(self.module).forward.__code__

    def __call__(self, *given: Any, **named: Any) -> Any:
        usual = len(given) == 1 and not named and not torch.compiler.is_compiling() and self._is_unwatched(given[0])
        if usual and self.weight and (whole := _fused_tensors(*self.parts[:2])):
            return self._run(given[0], *whole)
        return type(self.module).forward(self.module, *given, **named)

    def _is_unwatched(self, x: Tensor) -> bool:
        """Return whether no hook, autocast, autograd or tracer would notice that the separate layers are not called."""
        if self.module.training or torch._C._is_any_autocast_enabled() or type(x) is not Tensor:
            return False
        if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks or x.dtype not in HALF_OPS:
            return False
        for name, part in zip(self.names, self.parts, strict=True):
            hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
            if hooked or self.module._modules[name] is not part:
                return False
        return not any(is_observed(x, layer.weight, layer.bias) for layer in self.parts[:3])

    def _run(self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        gate, _, down, _ = self.parts
        if scales is None:
            out: Tensor = down(gated_linear(x, weight, bias, activation=self.activation.value))
            return out
        blocks = gate.scaling == "block"
        rows, x_scale, _ = quantize_activations(x.reshape(-1, x.shape[-1]), groups=blocks)
        gated, gated_scales = gated_linear(
            rows,
            weight,
            None if bias is None else bias.to(x.dtype),
            activation=self.activation.value,
            x_scale=x_scale,
            weight_scale=scales,
            out_dtype=x.dtype,
            use_fast_accum=gate.use_fast_accum,
            quantize="block" if blocks else "row",
        )
        operands = (gated, down.weight.t(), gated_scales, down.scales.t())
        down_bias = None if down.bias is None else down.bias.to(x.dtype)
        out = scaled_gemm(operands, down_bias, x.dtype, down.use_fast_accum, True)
        return out.view(*x.shape[:-1], down.out_features)


def fuse(module: Module) -> bool:
    """Make a module run through `gated_linear` if it is a gated MLP, and return whether it now does."""
    own = vars(module).get("forward")
    if (own and not isinstance(own, GatedForward)) or not (names := _pattern(module)):
        return False
    if not (activation := _activation_of(getattr(module, names[-1]))):
        return False
    forward = GatedForward(module, names, activation)
    pairs = list(_pairs(*forward.parts[:2])) if forward.weight else []
    if not pairs or not all(_are_alike(*pair) for pair in pairs):
        return False
    for first, second in pairs:
        if first is not None and second is not None:
            with torch.inference_mode(first.is_inference()):  # they stay the kind of tensor that they are
                first.data, second.data = torch.cat([first.detach(), second.detach()]).chunk(2)
    for layer in forward.parts[:2]:
        if _split_storages not in layer._state_dict_hooks.values():
            layer.register_state_dict_post_hook(_split_storages)
    module.forward = forward
    return True


def fused_forwards(model: Module) -> Iterator[GatedForward]:
    """Yield the `GatedForward` of each MLP in a model that `fuse` has changed."""
    return (each for module in model.modules() if isinstance(each := vars(module).get("forward"), GatedForward))


def _split_storages(layer: Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A state-dict hook that gives gate's and up's halves a storage each, over the same memory.

    accelerate would take the halves for tied weights and save only one, and safetensors would refuse them.
    """
    for name, own in (layer._parameters | layer._buffers).items():
        half = state.get(prefix + name)
        if half is own or type(half) is not Tensor or half.is_meta or not half.is_contiguous():
            continue
        if (storage := half.untyped_storage()).nbytes() == 2 * half.nbytes > 0:
            start = half.data_ptr() - storage.data_ptr()
            part = storage[start : start + half.nbytes]
            state[prefix + name] = half.new_empty(0).set_(part, 0, half.shape, half.stride())


class _Shallow(fx.Tracer):
    """A tracer that records each child module as one call."""

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True


def _pattern(module: Module) -> tuple[str, ...] | None:
    """Return the names of gate, up, down and the activation, if the module's `forward` is just those in inference."""
    children = dict(module.named_children())
    if sum(isinstance(each, Linear | Fp8Linear) for each in children.values()) != 3:
        return None
    training, module.training = module.training, False
    try:
        x, *calls, output = _Shallow().trace(module).nodes
    except Exception:  # any other forward may fail on symbols in any way
        return None
    finally:
        module.training = training

    def input_of(node: Any) -> Any:
        is_child = isinstance(node, fx.Node) and node.op == "call_module" and node.target in children
        return node.args[0] if is_child and len(node.args) == 1 and not node.kwargs else None

    multiplied = input_of(down := output.args[0])
    if len(calls) != 5 or getattr(multiplied, "target", None) is not operator.mul:
        return None
    for activated, up in (multiplied.args, multiplied.args[::-1]):
        if input_of(up) is x and input_of(gate := input_of(activated)) is x:
            names = tuple(each.target for each in (gate, up, down, activated))
            return names if len(set(names)) == 4 and isinstance(children[names[2]], Linear | Fp8Linear) else None
    return None


def _activation_of(module: Module) -> Activation | None:
    """Return which activation a module computes, judged by its values, since each library has its own classes."""
    if module.state_dict() or module._forward_hooks or module._forward_pre_hooks:
        return None
    points = torch.cat([torch.linspace(-8, 8, 65, device="cpu"), torch.tensor([-6e4, 6e4], device="cpu")]).double()
    try:
        values = module(points.clone())
        alike = (name for name, known in ACTIVATIONS.items() if torch.allclose(values, known(points), 1e-7, 1e-7))
        return next(alike, None) if values.shape == points.shape else None
    except Exception:  # one that needs its own width, dtype or device may fail in any way
        return None


def _pairs(gate: Any, up: Any) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    return ((getattr(gate, name, None), getattr(up, name, None)) for name in ("weight", "scales", "bias"))


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    plain = first is not second and {type(first), type(second)} <= PLAIN_TYPES and not first.is_meta
    return plain and (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _fused_tensors(gate: Module, up: Module) -> list[Any] | None:
    """Return the fused weight, scales and bias, or None if a move, cast or copy has separated gate's from up's."""
    found: list[Tensor | None] = []
    for first, second in _pairs(gate, up):
        if not _are_alike(first, second):
            return None
        if first is None or second is None:
            found.append(None)
            continue
        adjoin = (
            first.is_contiguous() and second.is_contiguous() and second.data_ptr() == first.data_ptr() + first.nbytes
        )
        if not adjoin or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
            return None
        found.append(first.detach().as_strided((2 * len(first), *first.shape[1:]), first.stride()))
    return found
