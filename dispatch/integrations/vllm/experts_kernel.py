"""vLLM's MoE kernels, built as its model loader builds them, for the tuner to race.

No engine need be running. vLLM's own functions choose the kernel's class and rearrange the weights for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, unquantized
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.v1.worker import workspace

from tuning_tables.weight_formats import SCALE_BLOCK

from ...backends.engine_moe.engine import replaced
from ...formats.mx.swizzle import unpack_experts
from ...ops.moe.fallback import ExpertWeights
from ..marlin_experts import sizes_fault
from . import experts_int4, experts_marlin
from .experts_mxfp4 import EXPERTS_CLASS, choose_experts

_MAX_BATCHED_TOKENS = 8192
"""The default of `vllm serve` on an H100, up to which it autotunes FlashInfer."""
_CUTEDSL_INTERLEAVE = 32

_workspaces = WeakIdKeyDictionary()
"""For each tensor of tokens, vLLM's workspace for each kernel.

A workspace frees its memory as it grows, and CUDA graphs hold its address. So no two problems may share one.
"""


class LoadedLayer:
    """A layer's `FusedMoEKernel`, with its weights in that kernel's layout."""

    def __init__(self, name: str, kernel: Any, w13: Tensor, w2: Tensor, expert_map: Tensor | None) -> None:
        self.name, self.kernel, self.w13, self.w2, self._expert_map = name, kernel, w13, w2, expert_map

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Run the layer. The first call with each `x` is vLLM's warm-up, and so cannot be captured in a graph."""
        managers, config = _workspaces.setdefault(x, {}), self.kernel.moe_config
        autotunes = self.name not in managers and self.name.startswith("flashinfer")
        if self.name not in managers:
            managers[self.name] = workspace.WorkspaceManager(x.device)
        with replaced(workspace, _manager=managers[self.name]), _autotuning(len(x)) if autotunes else nullcontext():
            out: Tensor = self.kernel.apply(
                x,
                self.w13,
                self.w2,
                topk_weights,
                topk_ids,
                activation=config.activation,
                global_num_experts=config.num_experts,
                expert_map=self._expert_map,
                apply_router_weight_on_input=False,
            )
        return out


class HummingLayer(LoadedLayer):
    """A layer of int4 experts. Its kernel asks vLLM's forward context whether there is data parallelism."""

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        with override_forward_context(ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})):
            return super().__call__(x, topk_weights, topk_ids)


class MonolithicLayer(NamedTuple):
    """A layer whose `FusedMoEKernel` takes the router's logits, and chooses each token's experts itself."""

    kernel: Any
    w13: Any
    w2: Any
    expert_map: Tensor | None

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        config = self.kernel.moe_config
        routing = (router_logits, config.activation, config.num_experts, self.expert_map)
        apply = self.kernel.apply_monolithic
        sink = {"routing_sink": None} if "routing_sink" in signature(apply).parameters else {}  # by release
        out: Tensor = apply(x, self.w13, self.w2, *routing, apply_router_weight_on_input=False, **sink)
        return out

    def before_hit(self, router_logits: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
        """Run what the plugin does before our kernels when they take this layer's call. It fills the top-k tensors."""
        choose_experts(self.kernel.fused_experts, router_logits, topk_weights, topk_ids)


def load_layer(
    experts: ExpertWeights, dtype: torch.dtype, top_k: int, kernel: str
) -> LoadedLayer | MonolithicLayer | None:
    """Return the layer as `--moe-backend KERNEL` runs it, or None where this install cannot run it so.

    `dtype` is that of the tokens. A kernel with a weight layout of its own gets a copy of w13.
    """
    if not _fits(experts, kernel):
        return None
    if kernel == "marlin":
        return load_marlin(experts, dtype, top_k) if experts.op.is_int4 and not sizes_fault(experts) else None
    config = _layer_config(experts, dtype, top_k, kernel)
    if experts.op.is_mx:
        return _mxfp4_layer(experts, config) if kernel == "triton" and experts.op.has_swizzled_experts else None
    if experts.op.is_int4:
        return _int4_layer(experts, config) if kernel == "humming" else None
    try:
        backend, experts_class = _select_backend(experts, config)
    except ValueError:  # how vLLM refuses a backend that it lacks, or that does not take the layer
        return None
    layer: Any = torch.nn.Module()
    layer.moe_config, layer.activation, layer.expert_map = config, config.activation, experts.expert_map
    build = _fp8_kernel if experts.op.is_fp8 else _unquantized_kernel
    built, w13, w2 = build(experts, layer, backend, experts_class)
    built.fused_experts.process_weights_after_loading(layer)
    return LoadedLayer(kernel, built, w13, w2, experts.expert_map)


def load_marlin(experts: ExpertWeights, dtype: torch.dtype, top_k: int) -> LoadedLayer:
    """Return Marlin on our own int4 codes and scales. So its check also proves that this release has our layout."""
    kernel = experts_marlin.engine_kernel(experts, _layer_config(experts, dtype, top_k, "marlin"))
    return LoadedLayer("marlin", kernel, experts.w13, experts.w2, experts.expert_map)


def router_ids(experts: ExpertWeights, topk_ids: Tensor) -> Tensor:
    """Return the expert ids as vLLM passes them to its layer: unchanged, since the kernel applies the expert map."""
    return topk_ids


def _select_backend(experts: ExpertWeights, config: Any) -> Any:
    """Ask vLLM's oracle for the layer's backend and the class of its kernel."""
    op = experts.op
    if not op.is_fp8:
        return unquantized.select_unquantized_moe_backend(config)
    if op.is_blockwise:
        keys = quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym
    elif op.is_rowwise:
        keys = quant_utils.kFp8StaticChannelSym, quant_utils.kFp8DynamicTokenSym
    else:
        tokens = quant_utils.kFp8DynamicTensorSym if experts.a1_scale is None else quant_utils.kFp8StaticTensorSym
        keys = quant_utils.kFp8StaticTensorSym, tokens
    return fp8.select_fp8_moe_backend(config, *keys, allow_vllm_cutlass=True)


def _fits(experts: ExpertWeights, kernel: str) -> bool:
    """Return whether vLLM would give the kernel a layer of these sizes unpadded. Its oracle does not check that."""
    count, k, n = experts.sizes
    if experts.op.is_blockwise and (n % SCALE_BLOCK or k % SCALE_BLOCK):
        return False
    if kernel == "flashinfer_cutlass" and experts.expert_map is not None:  # it assumes equal shares of the experts
        return len(experts.expert_map) % count == 0
    return kernel != "flashinfer_cutedsl" or n % _CUTEDSL_INTERLEAVE == 0


def _layer_config(experts: ExpertWeights, dtype: torch.dtype, top_k: int, kernel: str) -> Any:
    (count, k, n), expert_map = experts.sizes, experts.expert_map
    total, ranks = count, moe_config.FusedMoEParallelConfig.make_no_parallel()
    if expert_map is not None:
        total, first = len(expert_map), int((expert_map >= 0).nonzero()[0])
        ranks = replace(ranks, use_ep=True, ep_size=-(-total // count), ep_rank=-(-first // count))
    return moe_config.FusedMoEConfig(
        num_experts=total,
        experts_per_token=top_k,
        hidden_dim=k,
        intermediate_size=n,
        num_local_experts=count,
        num_logical_experts=total,
        activation=MoEActivation(experts.activation_name),
        device=experts.w2.device,
        routing_method=moe_config.RoutingMethodType.Renormalize,
        moe_parallel_config=ranks,
        in_dtype=dtype,
        moe_backend=kernel,
        max_num_tokens=_MAX_BATCHED_TOKENS,
    )


def _unquantized_kernel(
    experts: ExpertWeights, layer: Any, backend: Any, experts_class: type
) -> tuple[Any, Tensor, Tensor]:
    w13, w2 = unquantized.convert_to_unquantized_kernel_format(backend, layer.moe_config, experts.w13, experts.w2)
    quantization = moe_config.FusedMoEQuantConfig.make()
    return unquantized.make_unquantized_moe_kernel(quantization, layer.moe_config, backend, experts_class), w13, w2


def _fp8_kernel(experts: ExpertWeights, layer: Any, backend: Any, experts_class: type) -> tuple[Any, Tensor, Tensor]:
    op, w13, w2, w13_scale, w2_scale, a1_scale, a2_scale, *_ = experts
    layer.weight_block_size = [SCALE_BLOCK, SCALE_BLOCK] if op.is_blockwise else None
    convert = fp8.convert_to_fp8_moe_kernel_format
    target = experts_class if "experts_cls" in signature(convert).parameters else backend  # by release
    w13, w2, *scales = convert(target, layer, w13, w2, w13_scale, w2_scale, a1_scale, a2_scale)
    quantization = fp8.make_fp8_moe_quant_config(
        backend,
        *scales,
        a1_scale,
        a2_scale,
        block_shape=layer.weight_block_size,
        per_act_token_quant=op.is_rowwise,
        per_out_ch_quant=op.is_rowwise,
    )
    return fp8.make_fp8_moe_kernel(quantization, layer.moe_config, experts_class, backend), w13, w2


def _int4_layer(experts: ExpertWeights, config: Any) -> HummingLayer | None:
    """Return Humming on our own tensors. So its check also proves that this release has our layout."""
    if not find_spec("humming"):
        return None
    kernel = experts_int4.engine_kernel(experts.int4_weights, config)
    return HummingLayer(config.moe_backend, kernel, experts.w13, experts.w2, experts.expert_map)


def _mxfp4_layer(experts: ExpertWeights, config: Any) -> MonolithicLayer | None:
    """Return OpenAI's Triton kernels, with weights that vLLM has swizzled for itself from a checkpoint's layout."""
    backend, (_, w13, w2, w13_scale, w2_scale, *_) = mxfp4.Mxfp4MoeBackend.TRITON, experts
    experts_class = next(each for each in mxfp4.backend_to_kernel_cls(backend) if each.__name__ == EXPERTS_CLASS)
    if w13_scale is None or w2_scale is None or not experts_class._supports_current_device():
        return None
    names = ("w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale")
    stored = dict(zip(names, (*unpack_experts(w13, w13_scale), *unpack_experts(w2, w2_scale)), strict=True))
    layer = torch.nn.ParameterDict({name: torch.nn.Parameter(each, False) for name, each in stored.items()})
    convert = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format
    w13, w2, *scales, w13_bias, w2_bias = convert(
        backend, layer, **stored, w13_bias=experts.w13_bias, w2_bias=experts.w2_bias
    )
    quantization = mxfp4.make_mxfp4_moe_quant_config(backend, *scales, w1_bias=w13_bias, w2_bias=w2_bias)
    kernel = mxfp4.make_mxfp4_moe_kernel(quantization, config, experts_class, backend)
    return MonolithicLayer(kernel, w13, w2, experts.expert_map)


@contextmanager
def _autotuning(m: int) -> Iterator[None]:
    """Run FlashInfer's autotuner as vLLM's warm-up does, but only for the bucket of tokens that holds `m`.

    The autotuner hides failures and keeps its default tactic. That would flatter our kernels, so here it raises.
    """
    flashinfer, autotuner = import_module("flashinfer"), import_module("flashinfer.autotuner")
    buckets = import_module("flashinfer.fused_moe.utils").get_hybrid_num_tokens_buckets(max(m, _MAX_BATCHED_TOKENS))
    tuner = autotuner.AutoTuner.get()
    tuner.reset_statistics()
    with (
        getattr(flashinfer, "autotune_v2", nullcontext)(),  # which keeps its results on disk
        autotuner.autotune(tuning_buckets=(min(each for each in buckets if each >= m),), round_up=True),
    ):
        yield
    for op, failures in tuner.stats.failed_profiling_count.items():
        if failures and not tuner.stats.tuned_op_successful_configs.get(op):
            raise RuntimeError(f"FlashInfer's autotuner could not time any tactic of {op}")
