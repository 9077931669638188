"""Calling SGLang's kernel, and asking SGLang for its own config."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import Tensor

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.file_formats.engine_moe.names import FP8, VARIABLES

from ..engine_moe.engine import Engine, Entries, nothing, replaced
from ..engine_moe.operands import EngineOperands, block_shape, quantized_like

_DEFAULTS = SimpleNamespace(
    deterministic=SimpleNamespace(enable_deterministic_inference=False),
    moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
)
"""The server options that SGLang's MoE layer reads, at their defaults."""


@cache
def _part(name: str) -> ModuleType:
    return import_module(f"sglang.srt.layers.moe.moe_runner.triton_utils.{name}")


class Sglang(Engine):
    @cached_property
    def kernels(self) -> ModuleType:
        return import_module(_part("fused_moe").invoke_fused_moe_kernel.__module__)

    def run(self, layer: EngineOperands, out: Tensor) -> None:
        """Run the layer in place, since SGLang allocates any other output through a running server."""
        module, spread = _part("fused_moe"), layer.expert_map is not None
        ids = layer.topk_ids if layer.expert_map is None else layer.expert_map[layer.topk_ids]
        tensors = (out.copy_(layer.x), layer.w13, layer.w2, layer.topk_weights, ids)
        with replaced(module, get_exec=lambda: _DEFAULTS):
            module.fused_experts_impl(*tensors, **layer.keywords, inplace=True, filter_expert=spread)

    def using(self, config: EngineMoeConfig) -> AbstractContextManager[object]:
        """Patch the config lookup, since `override_config` has no config for the second GEMM in older releases."""
        up, down = config.gemms

        def choice(*_: object, **__: object) -> Any:
            return up.entry(), (down.entry(), down.block_tile_shape[0])

        return replaced(_part("fused_moe"), try_get_optimal_moe_config=choice)

    @contextmanager
    def own_choice(self, problem: Problem) -> Iterator[Callable[[int], Entries]]:
        (op, _, n, k), (experts, top_k, _) = problem, problem.routing
        layer = ((experts, 2 * n, k), (experts, k, n), top_k, FP8 if op.is_fp8 else None)
        options = {"block_shape": block_shape(op), "per_channel_quant": op.is_rowwise, "return_down_config": True}
        module = _part("fused_moe_triton_config")

        def choose(m: int) -> Entries:
            up, (down, _) = module.try_get_optimal_moe_config(*layer, m, **options)
            return up, down

        module.get_moe_configs.cache_clear()
        try:
            quiet = SimpleNamespace(info=nothing, warning=nothing, warning_once=nothing)
            with patch.dict(os.environ), replaced(module, get_exec=lambda: _DEFAULTS, logger=quiet):
                os.environ.pop(VARIABLES["sglang"], None)
                yield choose
        finally:
            module.get_moe_configs.cache_clear()

    @contextmanager
    def traced_for(self, limits: DeviceLimits) -> Iterator[None]:
        def quantized(x: Tensor, fixed: Tensor | None, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
            return quantized_like(x, fixed, use_per_token_if_dynamic, None)

        def quantized_in_groups(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
            return quantized_like(x, None, True, block)

        module, hopper = self.kernels, limits.arch // 10 == 9
        with (
            replaced(module, _is_cuda=True, should_enable_swap_ab=module.should_enable_swap_ab.__wrapped__),
            replaced(module, is_sm90_supported=lambda: hopper, is_arch_support_pdl=lambda: limits.arch >= 90),
            replaced(module, scaled_fp8_quant=quantized, sglang_per_token_group_quant_fp8=quantized_in_groups),
            replaced(module, _set_triton_tma_allocator=nothing),
            replaced(_part("fused_moe"), _is_cuda=False, _has_vllm_ops=False),  # so that torch does the activation
            replaced(_part("moe_align_block_size"), _is_cuda=False, sgl_moe_align_block_size=nothing),
        ):
            yield


ENGINE = Sglang()
