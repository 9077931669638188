"""`Fp8Linear`, and the checkpoint layouts that it loads."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from tuning_tables import InputError, Op
from tuning_tables.ops import scaled_op
from tuning_tables.weight_formats import SCALE_BLOCK
from tuning_tables.weight_formats import Scaling as OpScaling

from ..formats.fp8.quantize import dequantize_weight, quantize_weight
from ..formats.fp8.scales import read_scales
from ..tensors.layouts import FP8
from .fp8_forward import fp8_forward
from .quantized import QuantizedLinear

torch.fx.wrap("fp8_forward")

Scaling = Literal["channel", "tensor", "block"]
_SCALINGS = {"channel": OpScaling.ROW, "tensor": OpScaling.TENSOR, "block": OpScaling.BLOCK}


class Fp8Linear(QuantizedLinear):
    """A linear layer with e4m3 weights, which takes and gives bf16 or fp16.

    `scaling` says what shares a weight scale. Each token gets a scale of its own (with "block", each 128 of its
    elements), unless there is an `input_scale`. Loading a checkpoint sets both from the tensors that it holds:
    `weight_scale` or `weight_scale_inv`, and `input_scale` or `activation_scale`.
    """

    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: Scaling = "channel",
        input_scale: float | None = None,
        use_fast_accum: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if scaling not in self._scale_shapes:
            raise InputError(f"scaling must be channel, tensor or block, not {scaling!r}")
        if input_scale is not None and (scaling == "block" or not input_scale > 0):
            raise InputError("input_scale must be positive, and does not go with block scaling")
        self.use_fast_accum = use_fast_accum
        self.register_buffer("weight", torch.zeros(out_features, in_features, device=device, dtype=FP8))
        self._use(scaling)
        static = None if input_scale is None else torch.tensor(float(input_scale), device=device, dtype=torch.float32)
        self.register_buffer("input_scale", static)

    @classmethod
    def from_linear(cls, source: torch.nn.Linear, *, scaling: Scaling = "channel", **options: Any) -> Self:
        """Return a quantised copy of a layer. `options` are `input_scale` and `use_fast_accum`."""
        weight = source.weight.detach()
        layer = cls(weight.shape[1], weight.shape[0], False, weight.device, scaling=scaling, **options)
        layer.weight, scales = quantize_weight(weight, _SCALINGS[scaling])
        layer.scales.copy_(scales)
        layer.bias = source.bias
        return layer

    @property
    def scales(self) -> Tensor:
        """The weight's scales, whichever name the checkpoint layout gives them."""
        scales: Tensor = getattr(self, _scale_name(self.scaling))
        return scales

    @property
    def op(self) -> Op:
        """The op that this layer's GEMM is looked up under."""
        if self.scaling == "block":
            return Op.FP8_BLOCK
        single = self.scaling == "tensor" and self.input_scale is not None
        return scaled_op(OpScaling.TENSOR if single else OpScaling.ROW, self.use_fast_accum)

    def forward(self, input: Tensor) -> Tensor:
        blocks = self.scaling == "block"
        return fp8_forward(input, self.weight, self.scales, self.input_scale, self.bias, blocks, self.use_fast_accum)

    def dequantized(self) -> Tensor:
        """Return the weight in fp32."""
        return self.dequantize_state(dict(self.named_buffers()))

    def dequantize_state(self, buffers: dict[str, Tensor]) -> Tensor:
        return dequantize_weight(buffers["weight"], buffers[_scale_name(self.scaling)], self.scaling == "block")

    @property
    def _scale_shapes(self) -> dict[str, tuple[int, ...]]:
        blocks = (-(-self.out_features // SCALE_BLOCK), -(-self.in_features // SCALE_BLOCK))
        return {"channel": (self.out_features, 1), "tensor": (), "block": blocks}

    def _use(self, scaling: Scaling) -> None:
        """Switch to a kind of scaling, with a new buffer of scales."""
        self.scaling = scaling
        for name in ("weight_scale", "weight_scale_inv"):
            self._buffers.pop(name, None)
        ones = torch.ones(self._scale_shapes[scaling], device=self.weight.device, dtype=torch.float32)
        self.register_buffer(_scale_name(scaling), ones)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load any supported checkpoint layout. Torch hands each module a copy of the state, so this may edit it."""
        try:
            self._adopt_form(state, prefix)
        except InputError as error:
            rest[-1].append(str(error))
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def _adopt_form(self, state: dict[str, Any], prefix: str) -> None:
        """Take the checkpoint's scaling, and give its scales our names, shapes and type."""
        if (weight := state.get(f"{prefix}weight")) is not None and weight.dtype != FP8:
            raise InputError(
                f"{prefix}weight is {weight.dtype}, not float8_e4m3fn; quantise it with Fp8Linear.from_linear"
            )
        key, scales = _pop_scales(state, prefix, "weight_scale_inv", "weight_scale")
        static_key, static = _pop_scales(state, prefix, "input_scale", "activation_scale")
        has_static = static is not None or self.input_scale is not None
        scaling = self.scaling if scales is None else self._scaling_of(key, scales, has_static)
        if (has_static and scaling == "block") or (static is not None and static.numel() != 1):
            raise InputError(f"{static_key} must be one number, and does not go with block scales")
        if scaling != self.scaling:
            self._use(scaling)
        if scales is not None:
            state[prefix + _scale_name(scaling)] = scales.reshape(self._scale_shapes[scaling])
        if static is not None:
            state[f"{prefix}input_scale"] = static.reshape(())
            if self.input_scale is None:
                self.input_scale = torch.ones((), device=self.weight.device, dtype=torch.float32)

    def _scaling_of(self, key: str, scales: Tensor, has_static: bool) -> Scaling:
        rows, columns = self._scale_shapes["block"]
        blocks = scales.shape in ((rows, columns), (rows, 1, columns, 1))  # the second is ModelOpt's
        if scales.numel() == 1:
            return "block" if blocks and not has_static and (key.endswith("_inv") or scales.dim() == 4) else "tensor"
        if blocks:
            return "block"
        if scales.squeeze().shape == (self.out_features,):
            return "channel"
        raise InputError(f"{key} has the shape {tuple(scales.shape)}, which is not per tensor, channel or block")


def _pop_scales(state: dict[str, Any], prefix: str, *names: str) -> tuple[str, Tensor | None]:
    """Remove the scales that the state has under one of `names`. Return their key, and their values in fp32."""
    key = next((prefix + name for name in names if prefix + name in state), prefix + names[0])
    scales = state.pop(key, None)
    return key, None if scales is None else read_scales(scales, key)


def _scale_name(scaling: str) -> str:
    """Return the scales' name. Checkpoints call block scales inverse, though they too multiply the weight."""
    return "weight_scale_inv" if scaling == "block" else "weight_scale"
