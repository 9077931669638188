"""Choosing whose kernel a sweep tunes for an MoE layer: ours, or an engine's own."""

from collections.abc import Sequence
from dataclasses import replace

from dispatch.backends import BACKEND_NAMES, get_backend
from tuning_tables import DeviceLimits, InputError, Op
from tuning_tables.configs import CONFIG_TYPES
from tuning_tables.configs.engine_moe import ENGINE_CONFIGS, EngineMoeConfig
from tuning_tables.workload import Workload, distinct, engine_only_note


def engines_named(backends: Sequence[str]) -> list[str]:
    """Return the engines whose own MoE kernels are among these backends."""
    return [engine for engine, kind in ENGINE_CONFIGS.items() if kind.backend in backends]


def for_backends(workload: Workload, backends: Sequence[str], limits: DeviceLimits) -> Workload:
    """Return the workload with its MoE layers keyed for the kernels that `backends` names.

    With none named, the engine's own kernel is tuned only on GPUs where ours cannot run.
    """
    engines = engines_named(backends)
    if not backends and workload.engine and (theirs := _without_our_kernel(workload, limits)):
        shapes = [replace(each, engine=workload.engine) if each.op in theirs else each for each in workload.shapes]
    elif engines:
        layers = [each for each in (*workload.shapes, *workload.engine_only) if each.op in EngineMoeConfig.ops]
        if not layers:
            backend = ENGINE_CONFIGS[engines[0]].backend
            raise InputError(f"--backend {backend} needs a workload with a layer of experts in 16 bits or FP8")
        ours = [each for each in workload.shapes if len(backends) > len(engines) and not each.engine]
        shapes = [*ours, *(replace(each, engine=engine, not_served="") for each in layers for engine in engines)]
        notes = dict.fromkeys(map(engine_only_note, workload.engine_only))
        workload = replace(workload, notes=(*workload.notes, *notes))
    else:
        return workload
    return replace(workload, shapes=distinct(shapes, workload.engine))


def _without_our_kernel(workload: Workload, limits: DeviceLimits) -> set[Op]:
    """Return the workload's ops that an engine has a tunable kernel for, and no backend that suits this GPU has."""
    ours = {op for name in BACKEND_NAMES if get_backend(name).preferred_on(limits) for op in CONFIG_TYPES[name].ops}
    return {each.op for each in workload.shapes if each.op in EngineMoeConfig.ops} - ours
