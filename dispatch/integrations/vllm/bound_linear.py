"""vLLM's linear layers bound directly to our ops, for models that vLLM does not compile.

In such a model Python runs for each layer of each step outside a CUDA graph, and vLLM's wrappers cost as much as our
launch. An unusual call still goes through those wrappers, and reaches our op at their end.
"""

from collections.abc import Callable
from functools import partial
from operator import is_not
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, ReplicatedLinear, RowParallelLinear

from ...backends.elementwise.program import ElementwiseSpec
from ...backends.engine_moe.engine import replaced
from ...backends.quantization import Quantization, ScaleMode
from .. import gemm_ops
from ..engine_ops import ENGINE_OPS, plain_tensor
from ..fusion import elementwise_ops, gated_op
from ..fusion.mlp import output_of
from ..fusion.module_forwards import is_batch, is_token_matrix
from ..layer_plans import ServedLayers
from . import int4_layers
from .dense_layers import fp8_kernel, fp8_operands, weight_only_kernel
from .gemm_replacements import replacement_for
from .kernel_classes import CUTLASS
from .quantizers import bind_vllm_quantizer, quantization_of

_FORWARDS = (ColumnParallelLinear.forward, RowParallelLinear.forward, ReplicatedLinear.forward)
_address, _is_given = Tensor.data_ptr, partial(is_not, None)


def bind_linears(served: ServedLayers, fuses: bool) -> dict[Any, "BoundLinear"]:
    """Return a `BoundLinear` for each served layer that can be bound. With `fuses`, our kernel quantizes its input."""
    return {layer: BoundLinear(layer, plan.out_dtype, fuses) for layer, plan in served.items() if _can_bind(layer)}


def _can_bind(layer: Any) -> bool:
    if not isinstance(layer, LinearBase):
        return False
    if kernel := weight_only_kernel(layer):
        operands: tuple[Any, ...] = int4_layers.operands(layer, kernel)
    else:
        operands = fp8_operands(layer, kernel) if (kernel := fp8_kernel(layer)) else (layer.weight,)
    parameters = {id(each) for each in (None, *layer._parameters.values())}
    if not parameters.issuperset(map(id, (*operands, layer.bias))):
        return False  # we can only notice that a tensor has moved if it is a parameter
    return kernel is None or _only_calls(layer, kernel)


def _only_calls(layer: Any, kernel: Any) -> bool:
    """Return whether the layer's quantization method only calls its kernel. Some rotate the input first."""
    given, out = (layer, object(), object()), object()

    def stub(layer: Any, x: object, bias: object = None) -> object:
        return out if (layer, x, bias) == given else None

    with replaced(kernel, apply_weights=stub):
        try:
            return layer.quant_method.apply(*given) is out
        except Exception:  # any other method may fail on markers in any way
            return False


class BoundLinear:
    """A served layer as two steps, quantization and the GEMM, each bound to the layer's parameters.

    Once a parameter has moved, as when vLLM offloads it, the binding is dropped for good and vLLM's code runs.
    """

    def __init__(self, layer: Any, dtype: torch.dtype, fuses: bool) -> None:
        self.layer, self.kernel, self.dtype = layer, fp8_kernel(layer), dtype
        self._int4_kernel = weight_only_kernel(layer)
        self._method, self._parameters = layer.quant_method, layer._parameters.values()
        self._addresses: set[int] | None = {*map(_address, filter(_is_given, self._parameters))}
        self._bound: dict[str, Callable[..., Any]] = {}
        """The bound ops. Nothing else here keeps the weights' memory alive."""
        self._skips_bias = layer.skip_bias_add
        self._has_usual_forward = type(layer).forward in _FORWARDS and "forward" not in vars(layer)
        has_collective = isinstance(layer, RowParallelLinear) or getattr(layer, "gather_output", False)
        self._may_communicate: bool = has_collective and layer.tp_size > 1
        is_later_shard = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0  # only the first adds the bias
        self._bias = None if layer.skip_bias_add or is_later_shard else layer.bias
        self.quantization: tuple[Any, ...] | None = elementwise_ops.NOT_QUANTIZED
        """The arguments of `QUANTIZATION_SCHEMA` for the layer's input. None if only vLLM can quantize it."""
        self._fixed_scale: list[Tensor] = []
        self._quant_key = self.kernel and getattr(self.kernel, "input_quant_key", lambda: None)()
        if self._int4_kernel:
            tensors = (*self._int4_operands(), plain_tensor(self._bias))
            self._bound["gemm"] = int4_layers.GEMMS[type(self._int4_kernel)].bind(..., *tensors)
        elif self.kernel is None:
            weight, bias = plain_tensor(layer.weight), plain_tensor(self._bias)
            self._bound["gemm"] = gemm_ops.LINEAR.bind(
                ..., weight, bias, on_miss=lambda x: functional.linear(x, weight, bias)
            )
        else:
            self._bind_fp8(fuses)

    def _bind_fp8(self, fuses: bool) -> None:
        name, *operands = self._gemm_arguments()
        fixed, upper_bound = map(plain_tensor, fp8_operands(self.layer, self.kernel)[2:])
        bias, quantizer = plain_tensor(self._bias), self.kernel.quant_fp8
        if type(self.kernel) is CUTLASS or bias is None:
            self._bound["gemm"] = ENGINE_OPS[name].bind(*operands, self.dtype, bias)
        else:
            gemm = ENGINE_OPS[name].bind(*operands, self.dtype, None)
            self._bound["gemm"] = lambda *quantized: gemm(*quantized).add_(bias)
        form = fuses and upper_bound is None and (fixed is not None) == quantizer.static and quantization_of(quantizer)
        if form and ElementwiseSpec(quantization=Quantization(ScaleMode(form[0]))).fits(operands[1].shape[0]):
            self.quantization, self._fixed_scale = (*form, fixed), [] if fixed is None else [fixed]
            self._bound["quantize"] = elementwise_ops.bind(None, self.quantization, True)
        else:
            self.quantization, self._bound["quantize"] = None, bind_vllm_quantizer(quantizer, fixed, upper_bound)

    def _int4_operands(self) -> list[Any]:
        return [*map(plain_tensor, int4_layers.operands(self.layer, self._int4_kernel))]

    def _gemm_arguments(self) -> tuple[Any, ...]:
        """Return the name of the GEMM's op, and its operands and scales with `...` for those of the input."""
        if self.kernel is None:
            return "engine_linear", ..., plain_tensor(self.layer.weight), None, None
        weight, scales = map(plain_tensor, fp8_operands(self.layer, self.kernel)[:2])
        if type(self.kernel) is not CUTLASS:
            weight, scales = weight.t(), scales.t()
        return replacement_for(self.kernel).name, ..., weight, ..., scales

    @property
    def is_gemm_only(self) -> bool:
        """Whether the layer's `forward` is its GEMM alone, with no communication and no code of the model's."""
        return self._has_usual_forward and not self._may_communicate

    @property
    def takes_own_shard(self) -> bool:
        """Whether the layer's `forward` is its GEMM on the input as given, and then at most an all-reduce."""
        return self.is_gemm_only or (self._has_usual_forward and getattr(self.layer, "input_is_parallel", False))

    def attach(self) -> None:
        """Patch the layer so that its calls go through the binding."""
        self._method.apply = partial(self._apply, self._method.apply)
        if self.is_gemm_only:
            self.layer.forward = self._forward

    def accept_quantized(self, key: Any) -> None:
        """Tell the model that it may quantize this layer's input in its own fused kernels, in the form `key`."""
        self._quant_key = self.layer._input_quant_key = key
        self.kernel.input_quant_key = lambda: key

    def _is_bound(self) -> bool:
        """Return whether the binding may be used, and drop it if a parameter has moved."""
        if is_dynamo_compiling():
            return False
        with DisableTorchFunctionSubclass():  # with it on, each of vLLM's parameter subclasses costs several µs
            addresses = {*map(_address, filter(_is_given, self._parameters))}
        if addresses == self._addresses and self.layer.quant_method is self._method:
            return True
        self._addresses = None
        self._bound.clear()
        return False

    def quantize(self, x: Any) -> list[Tensor] | None:
        """Return the input as the GEMM takes it: the values, and then any scales. None leaves the call to vLLM."""
        if not self._is_bound():
            return None
        if is_token_matrix(x, self.dtype):
            return [x] if self.kernel is None else self._bound["quantize"](x) + self._fixed_scale
        if type(x) is QuantizedActivation and x.quant_key == self._quant_key and x.data.dim() == 2:
            return [x.data, x.scale]
        return None

    def fuse_mlp(self, activation: str, down: "BoundLinear") -> Callable[[list[Tensor]], Tensor] | None:
        """Return this layer's GEMM, the activation and the layer `down`, as a function of `quantize`'s result."""
        if down.quantization is None or down.dtype != self.dtype or self._may_communicate:
            return None
        bound, reduces = self._bound, down._may_communicate
        bound["gated"] = self._bind_gated(activation, down.quantization)

        def run(quantized: list[Tensor]) -> Tensor:
            if down._is_bound():
                gemm = down._gemm_and_reduce if reduces else down._bound["gemm"]
                out = gemm(*bound["gated"](*quantized), *down._fixed_scale)
            else:
                activated = elementwise_ops.gate(activation, bound["gemm"](*quantized))
                layer = down.layer
                out = output_of(layer, activated) if reduces else layer.quant_method.apply(layer, activated, None)
            return cast(Tensor, out)

        return run

    def _gemm_and_reduce(self, values: Tensor, scales: Tensor | None = None) -> Tensor:
        """Run the GEMM from inside the layer's own `forward`, which has the all-reduce."""
        if scales is None:
            return output_of(self.layer, values)
        return output_of(self.layer, QuantizedActivation(values, scales, self.dtype, values.shape, self._quant_key))

    def _bind_gated(self, activation: str, quantization: tuple[Any, ...]) -> Callable[..., Any]:
        """Return this layer's GEMM, the activation and any quantization of the result, as one function."""
        gemm, gate = self._bound["gemm"], elementwise_ops.bind(activation, quantization, True)

        def unfused(*quantized: Tensor) -> list[Tensor]:
            return gate(gemm(*quantized))

        if not self._int4_kernel:
            arguments = (*self._gemm_arguments(), self.dtype, None, activation, *quantization)
            return gated_op.GATED.bind(*arguments, on_miss=unfused)
        if quantization[0] != ScaleMode.NONE:
            return unfused
        arguments = (int4_layers.GEMMS[type(self._int4_kernel)].name, ..., *self._int4_operands(), None, activation)
        return gated_op.GATED_INT4.bind(*arguments, on_miss=unfused)

    def _apply(self, original: Callable[..., Tensor], layer: Any, x: Any, bias: Tensor | None = None) -> Any:
        if layer is self.layer and bias is self._bias and (quantized := self.quantize(x)) is not None:
            return self._bound["gemm"](*quantized)
        return original(layer, x, bias)

    def _forward(self, *given: Any, **named: Any) -> Any:
        layer = self.layer
        if named or len(given) != 1 or layer.skip_bias_add is not self._skips_bias:
            return type(layer).forward(layer, *given, **named)
        (x,) = given
        if self.kernel is None and type(x) is Tensor and self._is_bound():  # the other ops take any tensor
            out = self._bound["gemm"](x)
        elif (quantized := self.quantize(x)) is not None:
            out = self._bound["gemm"](*quantized)
        elif is_batch(x) and (quantized := self.quantize(x.flatten(0, 1))) is not None:
            out = self._bound["gemm"](*quantized).unflatten(0, x.shape[:2])
        else:
            return type(layer).forward(layer, x)
        return (out, layer.bias if self._skips_bias else None) if layer.return_bias else out
