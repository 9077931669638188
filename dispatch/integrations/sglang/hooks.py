"""Where the plugin enters an SGLang worker: after a model has loaded, and after warm-up.

Every process of SGLang imports this module, so heavy imports are inside the functions.
"""

import logging
import pkgutil
from functools import cache, partial
from importlib import import_module
from typing import Any

from ...logs import log
from ..preconditions import is_fleet_on, warn_if_incompatible
from . import RIVAL

_log = logging.getLogger("sglang.gemm_dispatch")
_USUAL_REQUESTS = 512


@cache
def install() -> None:
    """Register our hooks with SGLang, once in each process. An incompatible release gets a warning."""
    if not is_fleet_on(_log):
        return
    hooks = {
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model": _serve,
        "sglang.srt.managers.scheduler.Scheduler.get_init_info": _report,
    }
    with warn_if_incompatible(_log):
        registry = import_module("sglang.srt.plugins.hook_registry")
        for target in hooks:
            pkgutil.resolve_name(target)  # a release without it fails here, before any change
        for target, hook in hooks.items():
            registry.HookRegistry.register(target, hook, registry.HookType.AFTER)


def _serve(_: object, runner: Any) -> None:
    """Take over the layers of a runner's loaded model. A part that does not fit this release stays with SGLang."""
    from .. import coverage, traffic
    from ..collectives import check_collectives
    from ..layer_plans import should_fuse
    from ..startup.tuning import tune_missing
    from ..worker import WORKER

    log.setLevel(log.level or logging.WARNING)  # or SGLang's root logger would print each row's first hit
    if not getattr(runner, "is_draft_worker", False):  # a draft model has a runner of its own, which loads second
        WORKER.coverage.clear()
    plans, expert_plans, patches = None, [], []
    with warn_if_incompatible(_log):
        from . import dense_layers

        plans = dense_layers.plan_layers(runner.model)
    if plans is None:
        return
    with warn_if_incompatible(_log, "its expert layers"):
        from . import experts

        expert_plans = experts.plan_layers(runner.model)
    with warn_if_incompatible(_log, "its /metrics"):
        traffic.start_counting(RIVAL, runner.server_args.served_model_name or runner.server_args.model_path)
    check_collectives([runner.model], partial(_unknown_collectives, runner), _log)
    served, served_experts = coverage.take_over(RIVAL, plans, expert_plans)
    tune_missing(lambda: _needs(runner.model, served, served_experts), _log)
    coverage.warm_up([*served.values(), *served_experts])
    if should_fuse(dense_layers.capability()):
        WORKER.declare_constant_weights([runner.model])
        with warn_if_incompatible(_log, "its norms, activations and quantization"):
            from . import fusion

            patches = fusion.plan_patches(runner.model, served)
    for patch in patches:
        patch()
    if hasattr(runner, "init_lora_manager"):
        runner.init_lora_manager = partial(_serve_lora, runner, served)


def _unknown_collectives(runner: Any) -> Any:
    from .collectives import find_unknown

    return find_unknown(runner.server_args)


def _needs(model: Any, served: Any, served_experts: Any) -> Any:
    """Return the rows that the served layers will look up."""
    from sglang.srt.layers.activation import GeluAndMul, SiluAndMul

    from ..layer_plans import should_fuse
    from ..startup.needs import model_needs
    from .dense_layers import capability

    gates = (SiluAndMul, GeluAndMul) if should_fuse(capability()) else None
    return model_needs([model], served, served_experts, gates, _step_limits())


def _step_limits() -> Any:
    """Return the size of the largest step. Unless the user limits the requests, SGLang does so only later."""
    from sglang.srt.runtime_context import get_schedule

    from ..startup.needs import StepLimits

    schedule = get_schedule()
    tokens = schedule.chunked_prefill_size if (schedule.chunked_prefill_size or 0) > 0 else schedule.max_prefill_tokens
    return StepLimits(tokens, schedule.max_running_requests or _USUAL_REQUESTS)


def _serve_lora(runner: Any, served: Any, *arguments: Any, **options: Any) -> None:
    """Run SGLang's `init_lora_manager`, which wraps the loaded layers, and take over those that have a row."""
    from ..lora import lora_needs, with_rows
    from ..startup.tuning import tune_missing

    type(runner).init_lora_manager(runner, *arguments, **options)
    plans = None
    with warn_if_incompatible(_log, "its LoRA layers"):
        from . import lora

        limits, plans = _step_limits(), lora.plan_layers(runner.lora_manager, served)
    if plans is not None:
        tune_missing(partial(lora_needs, plans, limits), _log)
        lora.serve(runner.lora_manager, with_rows(plans, limits))


def _report(_: object, scheduler: Any) -> None:
    """Log the report once the scheduler is ready. If no layer has run yet, log it after the first batch."""
    from .. import coverage

    def run_batch_and_report(*arguments: Any, **options: Any) -> Any:
        del scheduler.run_batch
        result = scheduler.run_batch(*arguments, **options)
        coverage.log_report(_log)
        return result

    found = coverage.report()
    if found["weights"] and not found["hits"] + found["misses"]:
        scheduler.run_batch = run_batch_and_report
    else:
        coverage.log_report(_log)
