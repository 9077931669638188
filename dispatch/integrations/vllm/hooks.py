"""Where the plugin enters vLLM: as it chooses its CUDA graphs, after the model has loaded, and after warm-up.

vLLM first chooses each layer's kernel and prepares its weights, just as it does without us. So its options keep their
meaning, and so do its checks of a kernel's class. We do not use its registry of kernels, which would rank ours last and
never sees bf16 layers. Every process of vLLM imports this module, so heavy imports are inside the functions.
"""

import logging
from functools import cache
from importlib import import_module
from typing import Any

from ..preconditions import gpu_skip_reason, is_enabled, is_fleet_on, warn_if_incompatible
from . import RIVAL, graph_sizes
from .patching import run_after

_log = logging.getLogger("vllm.gemm_dispatch")  # under vLLM's own handlers


@cache
def install() -> None:
    """Hook into vLLM's config and workers, once in each process. An incompatible release gets a warning."""
    if not is_fleet_on(_log):
        return
    with warn_if_incompatible(_log):
        base, ray = import_module("vllm.v1.worker.worker_base").WorkerBase, import_module("vllm.ray.ray_env")
        _ = base.load_model, base.compile_or_warm_up_model  # a release without them fails here, before any change
        prefixes, names = ray.DEFAULT_ENV_VAR_PREFIXES | {"DISPATCH_"}, ray.DEFAULT_EXTRA_ENV_VARS | {"TUNER_TOKEN"}
        with warn_if_incompatible(_log, "its CUDA graphs"):
            _widen_graphs()
        with warn_if_incompatible(_log, "its streaming"):
            _hold_streams()
        with warn_if_incompatible(_log, "its /metrics"):
            from ...telemetry.engine_metrics import serve_workers_files

            serve_workers_files()
        run_after(base, "__init__", lambda worker, *_, **__: _hook_worker(type(worker)))
        # Local workers inherit the environment. Ray's get these, which stay out of the compile cache's key.
        vars(ray).update(DEFAULT_ENV_VAR_PREFIXES=prefixes, DEFAULT_EXTRA_ENV_VARS=names)


def _widen_graphs() -> None:
    """Add our CUDA graph sizes where the plugin may serve layers. The GPU is queried by NVML, without starting CUDA."""
    from vllm import config, envs, platforms

    platform = platforms.current_platform
    if platform.is_cuda() and not gpu_skip_reason(platform.get_device_capability()) and not envs.VLLM_BATCH_INVARIANT:
        graph_sizes.widen_by_default(config.VllmConfig)


def _hold_streams() -> None:
    """Let a busy API process merge the tokens that it streams."""
    from ...settings import read_settings
    from .streaming import StreamHold, hold_when_busy

    if is_enabled() and (settings := read_settings({})).stream_hold_ms and not settings.disable:
        collector = import_module("vllm.v1.engine.output_processor").RequestOutputCollector
        hold_when_busy(collector, StreamHold(settings.stream_hold_ms / 1e3))


def _hook_worker(worker_class: Any) -> None:
    """Hook a worker class's loading and warm-up. The class is known only once a worker exists: users may name one."""
    if hasattr(worker_class, "gemm_dispatch_report"):
        return
    from .. import coverage

    worker_class.gemm_dispatch_report = coverage.report
    with warn_if_incompatible(_log, "its attention and the size of its KV cache"):
        graph_sizes.limit_graph_memory(worker_class)
    if is_enabled():
        run_after(worker_class, "load_model", lambda worker, *_, **__: _serve(worker))
        run_after(worker_class, "compile_or_warm_up_model", lambda *_, **__: coverage.log_report(_log))


def _serve(worker: Any) -> None:
    """Take over the layers of a worker's loaded models. A part that does not fit this release stays with vLLM."""
    from .. import coverage, traffic
    from ..collectives import check_collectives
    from ..startup.tuning import tune_missing
    from ..worker import WORKER

    WORKER.coverage.clear()
    plans, expert_plans, config = None, [], worker.vllm_config
    with warn_if_incompatible(_log):
        from . import dense_layers

        draft = worker.get_draft_model() if config.speculative_config else None
        models = [each for each in (worker.get_model(), draft) if each is not None]
        cache_factors = import_module("vllm.envs").environment_variables
        plans = dense_layers.plan_layers(models, config)
    if plans is None:
        return
    with warn_if_incompatible(_log, "its expert layers"):
        from . import experts

        expert_plans = experts.plan_layers(models)
    with warn_if_incompatible(_log, "its /metrics"):
        traffic.start_counting(RIVAL, config.model_config.served_model_name)
    check_collectives(models, lambda: _unknown_collectives(models, config), _log)
    served, served_experts = coverage.take_over(RIVAL, plans, expert_plans)
    lora_plans = _plan_lora(models, served) if config.lora_config else None
    tune_missing(lambda: _needs(models, served, served_experts, lora_plans, config), _log)
    coverage.warm_up([*served.values(), *served_experts])
    if served:
        factor = str(sorted({plan.key for plan in served.values()})) + _fuse(models, served, config)
        factor += "" if lora_plans is None else _serve_lora(models, lora_plans, config)
        cache_factors["DISPATCH_ENABLE"] = lambda: factor  # a graph with our ops must not be taken for one without


def _unknown_collectives(models: Any, config: Any) -> Any:
    from .collectives import find_unknown

    return find_unknown(models, config)


def _fuse(models: Any, served: Any, config: Any) -> str:
    """Put our fused kernels into the models, and return what that adds to the key of vLLM's compile cache."""
    from ..layer_plans import should_fuse
    from ..worker import WORKER
    from .dense_layers import capability

    if fuses := should_fuse(capability()):
        WORKER.declare_constant_weights(models)
    patches, version = [], ""
    with warn_if_incompatible(_log, "its norms, activations and quantization"):
        from . import eager_fusion

        if eager_fusion.applies(config):
            patches = eager_fusion.plan_patches(models, served, config, fuses)
        elif fuses:
            from . import compiled_fusion

            patches, version = compiled_fusion.plan_patches(models, served, config), compiled_fusion.version()
    for patch in patches:
        patch()
    return f" fusion {version}" if version else ""


def _needs(models: Any, served: Any, served_experts: Any, lora_plans: Any, config: Any) -> Any:
    """Return the rows that the served layers will look up."""
    from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

    from ..layer_plans import should_fuse
    from ..lora import lora_needs
    from ..startup.needs import model_needs
    from .dense_layers import capability

    gates, limits = (SiluAndMul, GeluAndMul) if should_fuse(capability()) else None, _step_limits(config)
    return model_needs(models, served, served_experts, gates, limits) + lora_needs(lora_plans or {}, limits)


def _step_limits(config: Any) -> Any:
    from ..startup.needs import StepLimits

    scheduler = config.scheduler_config
    return StepLimits(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * (1 + config.num_speculative_tokens))


def _plan_lora(models: Any, served: Any) -> Any:
    """Return the plans of the LoRA layers, or None if this release's cannot be served."""
    with warn_if_incompatible(_log, "its LoRA layers"):
        from . import lora

        return lora.plan_layers(models, served)
    return None


def _serve_lora(models: Any, plans: Any, config: Any) -> str:
    """Take over the LoRA layers that have a row, and return what that adds to the key of vLLM's compile cache."""
    from ..lora import with_rows
    from . import lora

    return lora.serve(models, with_rows(plans, _step_limits(config)))
