"""All that knows vLLM. Its `vllm.general_plugins` entry point does nothing unless DISPATCH_ENABLE is set.

Our kernel class is vLLM's CUTLASS one with another product: a tuned row where there is one, and else CUTLASS.
"""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

RIVAL = "vllm"
_KERNELS = "vllm.model_executor.kernels.linear"
_ARGUMENTS = {"self", "A", "B", "out_dtype", "As", "Bs", "bias", "output_shape"}
_FAST_OPS = ("fp8_row_fast", "fp8_tensor_fast")

_log = logging.getLogger("vllm.gemm_dispatch")  # under vLLM's own handlers
_layers: Counter[tuple[str, int, int]] = Counter()


def register() -> None:
    """vLLM calls this in each of its processes."""
    if os.environ.get("DISPATCH_ENABLE", "").strip().lower() in ("1", "true", "yes", "on"):
        _install()


def engine_product() -> "Callable[..., Tensor]":
    """vLLM's own kernel. It takes A, B, their scales, the output's dtype and a bias."""
    product: Callable[..., Tensor] = import_module("vllm._custom_ops").cutlass_scaled_mm
    return product


@cache
def _install() -> None:
    try:
        kernels, envs = import_module(_KERNELS), import_module("vllm.envs")
        base = kernels.CutlassFP8ScaledMMLinearKernel
        choices = kernels._POSSIBLE_FP8_KERNELS[import_module("vllm.platforms").PlatformEnum.CUDA]
        variables, product = envs.environment_variables, list(inspect.signature(engine_product()).parameters)
        if set(inspect.signature(base.apply_scaled_mm).parameters) != _ARGUMENTS or base not in choices:
            raise TypeError("its CUTLASS kernel class has changed")
        if product[:6] != ["a", "b", "scale_a", "scale_b", "out_dtype", "bias"] or not callable(envs.compile_factors):
            raise TypeError("cutlass_scaled_mm has changed")
        ours = _kernel_class(base, envs)
    except Exception as error:  # another release may differ in any way
        _log.warning("gemm-dispatch does not fit this vLLM release, and leaves it unchanged: %s", error)
        return
    choices.insert(0, ours)  # `register_linear_kernel` would put it behind CUTLASS, which takes every layer
    variables["DISPATCH_ENABLE"] = lambda: True  # vLLM keys its compile cache on these


def _kernel_class(base: type, envs: Any) -> type:
    import torch

    from .ops import library, scaled

    def run(
        a: "Tensor", b: "Tensor", scale_a: "Tensor", scale_b: "Tensor", dtype: Any, bias: "Tensor | None"
    ) -> "Tensor":
        _summarise()
        out = scaled.try_scaled_mm(a, b, scale_a, scale_b, bias, dtype, True)
        return engine_product()(a, b, scale_a, scale_b, dtype, bias) if out is None else out

    library.define(
        "engine_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType dtype, Tensor? bias)"
        " -> Tensor",
        run,
        lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[1]), dtype=rest[2]),
    )

    class GemmDispatchFP8LinearKernel(base):  # type: ignore[misc]
        @classmethod
        def is_supported(cls, compute_capability: int | None = None) -> Any:
            if compute_capability not in (None, 89, 90) or getattr(envs, "VLLM_BATCH_INVARIANT", False):
                return False, "gemm-dispatch serves Ada and Hopper, outside vLLM's batch-invariant mode"
            return super().is_supported(compute_capability)

        def process_weights_after_loading(self, layer: Any) -> None:
            super().process_weights_after_loading(layer)
            weight, scale, input_scale, _ = self._get_layer_params(layer)
            single = scale.numel() == 1 and input_scale is not None
            k, n = weight.shape
            _layers[_FAST_OPS[single], n, k] += 1
            _prepare(n, k, weight.device, self.config.out_dtype == torch.float16)

        def apply_scaled_mm(
            self, *, A: Any, B: Any, out_dtype: Any, As: Any, Bs: Any, bias: Any, output_shape: list[int]
        ) -> Any:
            if B.shape[0] != A.shape[1] or B.shape[1] != getattr(self, "logical_output_size", B.shape[1]):  # padded
                own = {"A": A, "B": B, "As": As, "Bs": Bs, "bias": bias}
                return super().apply_scaled_mm(**own, out_dtype=out_dtype, output_shape=output_shape)
            out = torch.ops.gemm_dispatch.engine_scaled_mm.default(A, B, As, Bs, out_dtype, bias)
            return out.view(*output_shape[:-1], B.shape[1])

    return GemmDispatchFP8LinearKernel


@cache
def _prepare(n: int, k: int, device: Any, fp16_out: bool) -> None:
    """While weights load, and so before vLLM captures any graph. Both ops are built, since they share kernels."""
    from . import control, runtime, warming

    if runtime.current().settings.rival != RIVAL:
        control.configure(rival=RIVAL)
    warming.warmup(device=device, ops=_FAST_OPS, weights=[(n, k)], fp16_out=fp16_out)


@cache
def _summarise() -> None:
    """At a worker's first product, when all its layers are known."""
    from .control import lookup

    untuned = [f"{op} {n}x{k}" for op, n, k in _layers if not lookup(1, n, k, op).hit]
    rest = f"; these stay with vLLM's kernel until `tuner sweep` covers them: {', '.join(untuned)}" * bool(untuned)
    tuned = len(_layers) - len(untuned)
    _log.info(
        "gemm-dispatch serves %d FP8 layers, and %d of their %d shapes are tuned%s",
        _layers.total(),
        tuned,
        len(_layers),
        rest,
    )
