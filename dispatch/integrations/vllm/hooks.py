"""Where the plugin enters vLLM: as it chooses its CUDA graphs, after the model has loaded, and after warm-up.

vLLM first chooses each layer's kernel and prepares its weights, just as it does without us. So its switches keep their
meaning, and so do its checks of a kernel's class. Its registry of kernels would rank ours last, and never sees bf16.
"""

import logging
from functools import cache, wraps
from importlib import import_module
from typing import Any

from ..preconditions import gpu_objection, is_enabled, warn_unfit
from . import RIVAL, graph_sizes

_log = logging.getLogger("vllm.gemm_dispatch")  # under vLLM's own handlers


@cache
def install() -> None:
    try:
        base, ray = import_module("vllm.v1.worker.worker_base").WorkerBase, import_module("vllm.ray.ray_env")
        construct, _, _ = base.__init__, base.load_model, base.compile_or_warm_up_model
        prefixes, names = ray.DEFAULT_ENV_VAR_PREFIXES | {"DISPATCH_"}, ray.DEFAULT_EXTRA_ENV_VARS | {"TUNER_TOKEN"}
    except Exception as error:  # another release may differ in any way
        warn_unfit(_log, error)
        return

    @wraps(construct)
    def construct_and_follow(worker: Any, *arguments: Any, **options: Any) -> None:
        construct(worker, *arguments, **options)
        _follow(type(worker))

    try:
        _widen_graphs()
    except Exception as error:
        warn_unfit(_log, error, "its CUDA graphs")
    base.__init__ = construct_and_follow
    # Local workers inherit the environment. Ray's get these, which stay out of the compile cache's key.
    vars(ray).update(DEFAULT_ENV_VAR_PREFIXES=prefixes, DEFAULT_EXTRA_ENV_VARS=names)


def _widen_graphs() -> None:
    """Only where the plugin may serve layers. The GPU is asked through NVML, which does not start CUDA."""
    from vllm import config, envs, platforms

    platform = platforms.current_platform
    if platform.is_cuda() and not gpu_objection(platform.get_device_capability()) and not envs.VLLM_BATCH_INVARIANT:
        graph_sizes.widen_by_default(config.VllmConfig)


def _follow(worker_class: Any) -> None:
    """A worker's class is known only once it is made, since users may name their own."""
    if hasattr(worker_class, "gemm_dispatch_report"):
        return
    from .. import coverage

    worker_class.gemm_dispatch_report = coverage.report
    try:
        graph_sizes.follow_worker(worker_class)
    except Exception as error:
        warn_unfit(_log, error, "its attention and the size of its KV cache")
    if not is_enabled():
        return
    load, warm_up = worker_class.load_model, worker_class.compile_or_warm_up_model

    @wraps(load)
    def load_and_serve(worker: Any, *arguments: Any, **options: Any) -> Any:
        result = load(worker, *arguments, **options)
        _serve(worker)
        return result

    @wraps(warm_up)
    def warm_up_and_report(worker: Any, *arguments: Any, **options: Any) -> Any:
        result = warm_up(worker, *arguments, **options)
        coverage.log_report(_log)
        return result

    worker_class.load_model, worker_class.compile_or_warm_up_model = load_and_serve, warm_up_and_report


def _serve(worker: Any) -> None:
    from .. import coverage
    from ..worker import WORKER

    WORKER.coverage.clear()
    try:
        from .layers import plan_layers

        draft = worker.get_draft_model() if worker.vllm_config.speculative_config else None
        models = [each for each in (worker.get_model(), draft) if each is not None]
        plans = plan_layers(models, worker.vllm_config)
        cache_factors = import_module("vllm.envs").environment_variables
    except Exception as error:
        warn_unfit(_log, error)
        return
    coverage.serve(RIVAL, plans.values(), _plan_experts(models))
    if weights := coverage.served_weights():
        factor = str(weights) + _fuse(models, plans, worker.vllm_config)
        factor += _serve_adapters(models, plans) if worker.vllm_config.lora_config else ""
        cache_factors["DISPATCH_ENABLE"] = lambda: factor  # a graph with our ops must not be taken for one without


def _fuse(models: Any, plans: dict[Any, Any], config: Any) -> str:
    """Put our small kernels into the models, and return what that adds to the compile cache's key.

    A release that this does not fit still gets the rest.
    """
    from ..layer_plans import fuses
    from ..worker import WORKER
    from .layers import capability

    if is_fused := fuses(capability()):
        WORKER.declare_constant_weights(models)
    try:
        from . import uncompiled

        if uncompiled.applies(config):
            changes, factor = uncompiled.plan_changes(models, plans, config, is_fused), ""
        elif is_fused:
            from . import fusion

            served = {layer for layer, plan in plans.items() if not isinstance(plan, str)}
            changes, factor = fusion.plan_changes(models, served, config), f" fusion {fusion.version()}"
        else:
            return ""
    except Exception as error:
        warn_unfit(_log, error, "its norms, activations and quantising")
        return ""
    for change in changes:
        change()
    return factor


def _serve_adapters(models: Any, plans: dict[Any, Any]) -> str:
    """Likewise for the LoRA layers. It gives nothing if no layer has a row, and then changes nothing."""
    from .. import adapters

    try:
        from vllm.model_executor.layers.linear import LinearBase

        from . import lora

        changes = lora.plan_changes(models, plans)
    except Exception as error:
        warn_unfit(_log, error, "its LoRA layers")
        return ""
    adapters.serve(changes.values(), adapters.count_layers(models, LinearBase))
    return f" lora {list(changes)}" if changes else ""


def _plan_experts(models: Any) -> list[Any]:
    """A release whose experts do not fit still gets its dense layers served."""
    try:
        from .experts import plan_layers

        return plan_layers(models)
    except Exception as error:
        warn_unfit(_log, error, "its expert layers")
        return []
