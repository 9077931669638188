"""An SGLang linear layer as its two steps, quantising and the product, so that fusion can take them apart."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from torch import Tensor

from tuning_tables.weight_formats import SCALE_PADDING

from ...backends.quantization import ScaleMode
from .. import gemm_ops
from ..fusion import elementwise_ops, gated_op
from ..fusion.module_forwards import is_tokens
from ..layer_plans import Served
from . import methods


class Linear(NamedTuple):
    layer: Any
    product: str
    """The name of its op."""
    rounding: tuple[Any, ...] = elementwise_ops.NOT_QUANTIZED
    """Of its input, as `QUANTIZATION_SCHEMA` has it."""
    scaled_mm: Callable[..., Tensor] | None = None
    """The GEMM of a layer with row-wise scales."""

    @classmethod
    def of(cls, layer: Any, plan: Served) -> Self | None:
        """None for the head, and where SGLang keeps the quantising: with a fixed scale, or in another method."""
        ops, n, k, _ = plan.weight
        if not isinstance(layer, LinearBase):
            return None
        if ops in gemm_ops.HALF.values():
            return cls(layer, "engine_linear")
        holder = getattr(layer, "scheme", None) or layer.quant_method
        known = type(holder) in (Fp8LinearMethod, CompressedTensorsW8A8Fp8)
        if not known or getattr(layer, "input_scale", None) is not None:
            return None
        if ops == gemm_ops.FP8_BLOCK:
            options = getattr(holder.w8a8_block_fp8_linear, "keywords", {})
            rounding = (ScaleMode.GROUP.value, bool(options.get("act_scale_ue8m0")), SCALE_PADDING, None)
            return cls(layer, methods.BLOCK_PRODUCT, rounding)
        if ops not in methods.ROW_WISE_PRODUCTS or n % 16 or k % 16 or fp8_utils.use_triton_w8a8_fp8_kernel:
            return None
        return cls(
            layer, methods.ROW_WISE_PRODUCTS[ops], (ScaleMode.TOKEN.value, False, 1, None), methods.FP8_SCALED_MM[ops]
        )

    @property
    def quantizes(self) -> bool:
        return self.product != "engine_linear"

    def take_quantizing(self) -> None:
        method = self.layer.quant_method
        method.apply = partial(self._apply, method.apply)

    def quantize(self, x: Any) -> list[Tensor] | None:
        """Return the input as the GEMM takes it: the values, and then any scales. None leaves the call to SGLang."""
        if not is_tokens(x, self.layer.params_dtype):
            return None
        return elementwise_ops.step(x, None, None, 0.0, None, *self.rounding, True) if self.quantizes else [x]

    def join(self, activation: str, down: "Linear") -> Callable[[list[Tensor]], Tensor]:
        """Return this layer's GEMM, the gate and the layer `down`, as a function of what `quantize` gives."""
        options = (self.layer.params_dtype, None, activation, *down.rounding)
        return lambda quantized: down.multiply(
            gated_op.gated_gemm(self.product, *self.operands(quantized), *options), None
        )

    def operands(self, rounded: list[Tensor]) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """As its op takes them."""
        if not self.quantizes:
            return rounded[0], self.layer.weight, None, None
        if self.scaled_mm:
            return rounded[0], self.layer.weight, rounded[1], self.layer.weight_scale
        return rounded[0], self.layer.weight.t(), rounded[1], self._block_scales().t()

    def multiply(self, rounded: list[Tensor], bias: Tensor | None) -> Tensor:
        layer, dtype = self.layer, self.layer.params_dtype
        if not self.quantizes:
            return gemm_ops.linear(rounded[0], layer.weight, bias)
        if self.scaled_mm:
            return self.scaled_mm(rounded[0], layer.weight, rounded[1], layer.weight_scale, dtype, bias)
        out = methods.block_matmul(rounded[0], layer.weight, rounded[1], self._block_scales(), methods.BLOCK, dtype)
        return out if bias is None else out.add_(bias)

    def _block_scales(self) -> Tensor:
        layer = self.layer
        scales: Tensor = layer.weight_scale if getattr(layer, "scheme", None) else layer.weight_scale_inv
        return scales

    def _apply(self, own: Callable[..., Tensor], layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if layer is self.layer and (quantized := self.quantize(x)) is not None:
            return self.multiply(quantized, bias)
        return own(layer, x, bias)
