"""Adding larger CUDA graphs to vLLM's, so that prefill steps are replayed and not launched kernel by kernel.

vLLM captures steps of up to 512 tokens. The CPU is the bottleneck in larger ones up to a few thousand, so faster
kernels gain nothing there. The added graphs are piecewise: attention still runs outside them.
"""

import logging
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple

from ...settings import Settings, read_settings
from ..preconditions import is_enabled, wants_fusion
from .patching import run_after

DEFAULT_TOKENS = 4096
_FINE_UP_TO, _FINE_STEP, _COARSE_STEP = 2048, 64, 128
"""A step is padded to the next graph's size. A GEMM's tiles have about as many rows, so the padding costs it little."""
_HOST_BOUND_BELOW = 2048
"""Below this many tokens, the CPU takes longer to launch a step of an 8B model than the GPU takes to run it."""
_BYTES_PER_GRAPH = 8 << 20
"""An allowance for the memory that the driver takes for each graph."""
_SIZE_OPTIONS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)
_WIDENING = "gemm_dispatch_widening"
"""The attribute of `CompilationConfig` that holds our `Widening`. It reaches the workers, but vLLM does not hash it."""

_log = logging.getLogger("vllm.gemm_dispatch")


class Widening(NamedTuple):
    """The sizes of the CUDA graphs that the plugin added to a config."""

    added: list[int]
    attention_tokens: int
    """The size of the largest graph that captures attention."""


def widen_by_default(config_class: Any) -> None:
    """Patch `VllmConfig` to add our graph sizes whenever the user has left the sizes to vLLM."""
    choose = config_class._set_cudagraph_sizes

    @wraps(choose)
    def choose_and_widen(config: Any) -> None:
        is_given = any(getattr(config.compilation_config, name, None) is not None for name in _SIZE_OPTIONS)
        choose(config)
        settings = read_settings({})
        if not is_given:
            _widen(config, settings)
        _split_compile_range(config, settings)

    config_class._set_cudagraph_sizes = choose_and_widen


def limit_graph_memory(worker_class: Any) -> None:
    """Patch a worker class so that the added graphs take little memory, and the KV cache leaves room for them."""
    groups = import_module("vllm.v1.worker.utils").AttentionGroup
    if not hasattr(groups, _WIDENING):
        run_after(groups, "create_metadata_builders", _limit_attention_graphs)
        setattr(groups, _WIDENING, True)
    worker_class.determine_available_memory = _reserving_graph_memory(worker_class.determine_available_memory)


def host_bound_above(compilation: Any) -> int | None:
    """Return the size of the largest graph if the CPU is the bottleneck in steps just above it, and else None."""
    largest = compilation.max_cudagraph_capture_size or 0
    return largest if largest < _HOST_BOUND_BELOW else None


def added_sizes(above: int, up_to: int) -> list[int]:
    """Return the token counts of the graphs to add, which are more than `above` and at most `up_to`."""
    grid = {*range(0, _FINE_UP_TO, _FINE_STEP), *range(_FINE_UP_TO, up_to, _COARSE_STEP), up_to}
    return sorted(size for size in grid if above < size <= up_to)


def _widen(config: Any, settings: Settings) -> None:
    """Add our graph sizes to a config in which vLLM has chosen its own."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    has_prefill_sizes = hasattr(compilation, "prefill_cudagraph_capture_token_sizes")
    sizes = getattr(compilation, "prefill_cudagraph_capture_token_sizes", compilation.cudagraph_capture_sizes)
    if not sizes or compilation.cudagraph_mode.mixed_mode().name != "PIECEWISE" or settings.disable:
        return
    tokens = DEFAULT_TOKENS if settings.graph_tokens is None else settings.graph_tokens
    longest_step = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * config.model_config.max_model_len)
    if not (added := added_sizes(max(sizes), min(tokens, longest_step))):
        return
    if settings.graph_tokens is None and (reason := _skip_reason(config, has_prefill_sizes)):
        _log.info("gemm-dispatch adds no CUDA graphs, since %s. DISPATCH_GRAPH_TOKENS=%d would", reason, tokens)
        return
    attention_tokens = compilation.max_cudagraph_capture_size
    if has_prefill_sizes:
        compilation.prefill_cudagraph_capture_token_sizes = [*sizes, *added]
        compilation.max_prefill_cudagraph_capture_tokens = added[-1]
        given = compilation.max_decode_cudagraph_capture_tokens
        compilation.max_decode_cudagraph_capture_tokens = min(given or attention_tokens, attention_tokens)
    else:  # older releases also capture whole decode steps at any size that one can have
        attention_tokens = max(attention_tokens, scheduler.max_num_seqs * (1 + config.num_speculative_tokens))
    compilation.cudagraph_capture_sizes = sorted({*compilation.cudagraph_capture_sizes, *added})
    compilation.max_cudagraph_capture_size = compilation.cudagraph_capture_sizes[-1]
    setattr(compilation, _WIDENING, Widening(added, attention_tokens))
    message = "gemm-dispatch adds %d CUDA graphs, for steps of %d to %d tokens. DISPATCH_GRAPH_TOKENS=0 turns that off"
    _log.info(message, len(added), max(sizes) + 1, added[-1])


def _split_compile_range(config: Any, settings: Settings) -> None:
    """Have vLLM compile steps outside its graphs separately, so that our pass can leave those to Inductor."""
    compilation = config.compilation_config
    if is_enabled() and wants_fusion(settings) and (largest := host_bound_above(compilation)):
        compilation.compile_ranges_endpoints = [*(compilation.compile_ranges_endpoints or ()), largest]


def _skip_reason(config: Any, has_prefill_sizes: bool) -> str | None:
    """Return why larger graphs are not a safe default for this config, or None if they are."""
    if config.cache_config.kv_cache_memory_bytes or config.cache_config.num_gpu_blocks_override:
        return "the KV cache has a fixed size, which may leave them no memory"
    if config.parallel_config.data_parallel_size > 1:
        return "data-parallel ranks exchange tokens in buffers that the graphs' sizes affect"
    if config.speculative_config and not has_prefill_sizes:
        return "this release would capture speculative decoding at those sizes too"
    return None


def _limit_attention_graphs(group: Any, vllm_config: Any, *_: Any, **__: Any) -> None:
    """Tell an attention group's builders that the added graphs do not capture attention.

    FlashAttention splits each batch that fits a graph 32 ways, into a buffer of gigabytes at 4096 tokens.
    """
    compilation = vllm_config.compilation_config
    if (widening := getattr(compilation, _WIDENING, None)) and compilation.cudagraph_mode.mixed_mode().name != "FULL":
        for builder in (each for each in group.metadata_builders if getattr(each, "max_cudagraph_size", None)):
            builder.max_cudagraph_size = min(builder.max_cudagraph_size, widening.attention_tokens)


def _reserving_graph_memory(determine: Callable[[Any], int]) -> Callable[[Any], int]:
    """Wrap `determine_available_memory` to reserve room for the added graphs, unless vLLM has measured them."""

    @wraps(determine)
    def determine_and_reserve(worker: Any) -> int:
        available, config = determine(worker), worker.vllm_config
        widening = getattr(config.compilation_config, _WIDENING, None)
        if not widening or config.cache_config.kv_cache_memory_bytes:
            return available
        measures = import_module("vllm.envs").VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
        if measures and getattr(worker, "cudagraph_memory_estimate", 0):
            message = "gemm-dispatch: all CUDA graphs take %d MiB, which vLLM keeps out of the KV cache"
            _log.info(message, worker.cudagraph_memory_estimate >> 20)
            return available
        # The graphs share one pool, which holds the activations of the largest.
        share = widening.added[-1] / config.scheduler_config.max_num_batched_tokens
        reserved = int(getattr(worker, "peak_activation_memory", 0) * share) + len(widening.added) * _BYTES_PER_GRAPH
        _log.info("gemm-dispatch keeps %d MiB out of the KV cache, for the CUDA graphs that it adds", reserved >> 20)
        return available - reserved

    return determine_and_reserve
