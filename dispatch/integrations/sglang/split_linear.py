"""An SGLang linear layer split into quantization and the GEMM, so that fusion can run the two separately."""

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
from ..fusion.mlp import output_of
from ..fusion.module_forwards import is_token_matrix
from ..layer_plans import ServedLayer
from ..worker import WORKER
from . import int4_layers
from .gemm_replacements import GEMMS, OP_NAMES


class _Quantized(NamedTuple):
    """An input that our gated GEMM has quantized, on its way through a layer's own `forward`."""

    values: Tensor
    scales: Tensor


class SglangLinear(NamedTuple):
    """A served layer as two steps, quantization and the GEMM. It follows the protocol `SplitLinear`."""

    layer: Any
    op_name: str = "engine_linear"
    quantization: tuple[Any, ...] = elementwise_ops.NOT_QUANTIZED
    """The arguments of `QUANTIZATION_SCHEMA` for the layer's input."""
    fp8_gemm: Callable[..., Tensor] | None = None
    is_blockwise: bool = False

    @classmethod
    def of(cls, layer: Any, plan: ServedLayer) -> Self | None:
        """Return the split layer, or None for the LM head and where SGLang must quantize, as with a fixed scale."""
        ops, n, k, _ = plan.key
        if not isinstance(layer, LinearBase):
            return None
        if ops in gemm_ops.HALF.values():
            return cls(layer)
        if int4_layers.runs_marlin(layer):
            return cls(layer, int4_layers.GEMM.name)
        method = getattr(layer, "scheme", None) or layer.quant_method
        known = type(method) in (Fp8LinearMethod, CompressedTensorsW8A8Fp8) and ops in GEMMS
        if not known or getattr(layer, "input_scale", None) is not None:
            return None
        if ops == gemm_ops.FP8_BLOCK:
            power_of_two = bool(getattr(method.w8a8_block_fp8_linear, "keywords", {}).get("act_scale_ue8m0"))
            quantization = (ScaleMode.GROUP.value, power_of_two, SCALE_PADDING, None)
            return cls(layer, OP_NAMES[ops], quantization, GEMMS[ops], is_blockwise=True)
        if n % 16 or k % 16 or fp8_utils.use_triton_w8a8_fp8_kernel:
            return None
        return cls(layer, OP_NAMES[ops], (ScaleMode.TOKEN.value, False, 1, None), GEMMS[ops])

    @property
    def _is_int4(self) -> bool:
        return self.op_name == int4_layers.GEMM.name

    @property
    def _keeps_shards(self) -> bool:
        """Whether the layer neither gathers its output from all ranks nor splits its input among them."""
        return not getattr(self.layer, "gather_output", False) and getattr(self.layer, "input_is_parallel", True)

    def attach(self) -> None:
        """Patch the layer so that our kernel quantizes its input."""
        method = self.layer.quant_method
        method.apply = partial(self._apply, method.apply)

    def quantize(self, x: Any) -> list[Tensor] | None:
        """Return the input as the GEMM takes it: the values, and then any scales. None leaves the call to SGLang."""
        if not is_token_matrix(x, self.layer.params_dtype):
            return None
        return elementwise_ops.step(x, None, None, 0.0, None, *self.quantization, True) if self.fp8_gemm else [x]

    def fuse_mlp(self, activation: str, down: "SglangLinear") -> Callable[[list[Tensor]], Tensor] | None:
        """Return this layer's GEMM, the activation and the layer `down`, as a function of `quantize`'s result."""
        finish = down._gemm if WORKER.is_single_rank else down._gemm_and_reduce
        if not WORKER.is_single_rank and not (self._keeps_shards and down._keeps_shards):
            return None
        if self._is_int4:
            if down.fp8_gemm:  # the gated op of an int4 weight does not quantize
                return None
            gated, layer = partial(gated_op.GATED_INT4.call, self.op_name), self.layer
            return lambda quantized: finish(gated(*quantized, *int4_layers.operands(layer), None, activation))
        options = (self.layer.params_dtype, None, activation, *down.quantization)
        return lambda quantized: finish(gated_op.gated_gemm(self.op_name, *self._operands(quantized), *options))

    def _operands(self, quantized: list[Tensor]) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return the input, the weight and their scales, in the layout that the layer's op takes."""
        layer = self.layer
        if self.fp8_gemm is None:
            return quantized[0], layer.weight, None, None
        if not self.is_blockwise:
            return quantized[0], layer.weight, quantized[1], layer.weight_scale
        scales = layer.weight_scale if getattr(layer, "scheme", None) else layer.weight_scale_inv
        return quantized[0], layer.weight.t(), quantized[1], scales.t()

    def _gemm(self, quantized: list[Tensor], bias: Tensor | None = None) -> Tensor:
        if self._is_int4:
            return int4_layers.apply_weights(self.layer, quantized[0], bias)
        if self.fp8_gemm is None:
            return gemm_ops.linear(quantized[0], self.layer.weight, bias)
        if self.is_blockwise and bias is not None:
            return self._gemm(quantized).add_(bias)
        return self.fp8_gemm(*self._operands(quantized), self.layer.params_dtype, bias)

    def _gemm_and_reduce(self, quantized: list[Tensor]) -> Tensor:
        """Run the GEMM from inside the layer's own `forward`, which decides in each step whether to all-reduce."""
        return output_of(self.layer, _Quantized(*quantized) if self.fp8_gemm else quantized[0])

    def _apply(self, original: Callable[..., Tensor], layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if layer is self.layer and type(x) is _Quantized:
            return self._gemm([*x], bias)
        if layer is self.layer and (quantized := self.quantize(x)) is not None:
            return self._gemm(quantized, bias)
        return original(layer, x, bias)
