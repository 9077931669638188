"""Calling vLLM's kernel, and asking vLLM for its own config."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig
from tuning_tables.file_formats.engine_moe.names import FP8

from ..engine_moe.engine import Engine, Entries, nothing, replaced
from ..engine_moe.operands import EngineOperands, block_shape, quantized_like

_PACKAGE = "vllm.model_executor.layers.fused_moe"


class Vllm(Engine):
    @cached_property
    def kernels(self) -> ModuleType:
        # With no GPU vLLM swaps Triton for a dummy, unless it is told that the GPUs are only hidden.
        with patch.dict(os.environ, {} if torch.cuda.is_available() else {"CUDA_VISIBLE_DEVICES": ""}):
            return import_module(f"{_PACKAGE}.fused_moe")

    def run(self, layer: EngineOperands, out: Tensor) -> None:
        everywhere = -1 if layer.expert_map is None else len(layer.expert_map)
        tensors = (layer.x, layer.w13, layer.w2, layer.topk_weights, layer.topk_ids)
        spread = {"global_num_experts": everywhere, "expert_map": layer.expert_map}
        out.copy_(self.kernels.fused_experts_impl(*tensors, **layer.keywords, **spread))

    def using(self, config: EngineMoeConfig) -> AbstractContextManager[object]:
        """Set the config as vLLM's `override_config` does, but also restore it after an error."""
        return replaced(import_module(self.kernels.__package__ or ""), _config=config.entry())

    @contextmanager
    def own_choice(self, problem: Problem) -> Iterator[Callable[[int], Entries]]:
        (op, _, n, k), (experts, top_k, _) = problem, problem.routing
        layer = ((experts, 2 * n, k), (experts, k, n), top_k, FP8 if op.is_fp8 else None)
        module = self.kernels
        module.get_moe_configs.cache_clear()
        try:
            with replaced(module.envs, VLLM_TUNED_CONFIG_FOLDER=None, VLLM_BATCH_INVARIANT=False):
                yield lambda m: (module.try_get_optimal_moe_config(*layer, m, block_shape(op)), None)
        finally:
            module.get_moe_configs.cache_clear()

    @contextmanager
    def traced_for(self, limits: DeviceLimits) -> Iterator[None]:
        gpu = SimpleNamespace(
            is_cuda=lambda: True,
            is_integrated_gpu=lambda *_: False,
            is_device_capability_family=lambda arch: arch // 10 == limits.arch // 10,
            is_device_capability=lambda arch: arch == limits.arch,
            fp8_dtype=lambda: torch.float8_e4m3fn,
        )
        module, utils = self.kernels, import_module(f"{_PACKAGE}.utils")
        swap = getattr(module.enable_swap_ab, "__wrapped__", module.enable_swap_ab)
        with (
            replaced(module, current_platform=gpu, enable_swap_ab=swap, resolve_moe_use_td=nothing),
            replaced(module, moe_kernel_quantize_input=_quantized, apply_moe_activation=nothing),
            replaced(module, set_triton_allocator=nothing),
            replaced(module.ops, moe_align_block_size=nothing),
            replaced(utils, current_platform=gpu),
        ):
            yield


def _quantized(**given: Any) -> tuple[Tensor, Tensor | None]:
    if given["quant_dtype"] is None:
        return given["A"], None
    block = given["block_shape"] and given["block_shape"][1]
    return quantized_like(given["A"], given["A_scale"], given["per_act_token_quant"], block)


ENGINE = Vllm()
