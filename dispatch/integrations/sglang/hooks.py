"""Where the plugin enters an SGLang worker: after a model has loaded, and after warm-up."""

import logging
import pkgutil
from functools import cache, partial
from importlib import import_module
from typing import Any

from ..preconditions import warn_unfit
from . import RIVAL

_log = logging.getLogger("sglang.gemm_dispatch")


@cache
def install() -> None:
    hooks = {
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model": _serve,
        "sglang.srt.managers.scheduler.Scheduler.get_init_info": _report,
    }
    try:
        registry = import_module("sglang.srt.plugins.hook_registry")
        register, after = registry.HookRegistry.register, registry.HookType.AFTER
        for target in hooks:
            pkgutil.resolve_name(target)
    except Exception as error:  # another release may differ in any way
        warn_unfit(_log, error)
        return
    for target, hook in hooks.items():
        register(target, hook, after)


def _serve(_: object, runner: Any) -> None:
    """A draft model has a runner of its own, which comes second."""
    from .. import coverage
    from ..layer_plans import fuses
    from ..worker import WORKER

    if not getattr(runner, "is_draft_worker", False):
        WORKER.coverage.clear()
    try:
        from .layers import capability, plan_layers

        plans = plan_layers(runner.model)
    except Exception as error:
        warn_unfit(_log, error)
        return
    coverage.serve(RIVAL, plans.values(), _plan_experts(runner.model))
    if fuses(capability()):
        _fuse(runner.model, plans)
    if hasattr(runner, "init_lora_manager"):
        runner.init_lora_manager = partial(_serve_adapters, runner, plans)


def _fuse(model: Any, plans: dict[Any, Any]) -> None:
    """A release that fusion does not fit still gets the rest."""
    from ..worker import WORKER

    WORKER.declare_constant_weights([model])
    try:
        from . import fusion

        changes = fusion.plan_changes(model, plans)
    except Exception as error:
        warn_unfit(_log, error, "its norms, activations and quantising")
        return
    for change in changes:
        change()


def _serve_adapters(runner: Any, plans: dict[Any, Any], *arguments: Any, **options: Any) -> None:
    """SGLang wraps the layers after the model has loaded, and only if LoRA is on."""
    type(runner).init_lora_manager(runner, *arguments, **options)
    try:
        from . import lora

        changes = lora.plan_changes(runner.lora_manager, plans)
    except Exception as error:
        warn_unfit(_log, error, "its LoRA layers")
        return
    lora.serve(runner.lora_manager, changes)


def _report(_: object, scheduler: Any) -> None:
    """The scheduler is ready. With CUDA graphs off no layer has run yet, so the report waits for the first batch."""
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


def _plan_experts(model: Any) -> list[Any]:
    """A release whose experts do not fit still gets its dense layers served."""
    try:
        from .experts import plan_layers

        return plan_layers(model)
    except Exception as error:
        warn_unfit(_log, error, "its expert layers")
        return []
