"""Whether a row still runs what was measured: the same instructions, launched in the same way.

A row records three digests. The source's is only a short cut: while it holds, nothing need be compiled to know.
"""

from tuning_tables import Config, DeviceLimits, GemmDispatchError, Match, Problem

from . import BACKEND_NAMES, Call, get_backend

SOURCE, CODE, LAUNCH = "kernel_source", "kernel_code", "kernel_launch"


def kernel_versions(config: Config, problem: Problem, limits: DeviceLimits) -> dict[str, str]:
    """What a row records of its kernel, which is built if need be. A library's kernel has nothing to record."""
    if config.backend not in BACKEND_NAMES:
        return {}
    backend, job = get_backend(config.backend), (config, Call.dense(problem), limits)
    if not (recipe := backend.recipe(*job)) or not (binary := backend.build(*job)):
        return {}
    return {SOURCE: recipe.source, CODE: binary.code_digest, LAUNCH: recipe.launch}


def kernel_changes(match: Match, *, build: bool = False) -> tuple[str, ...]:
    """Why the row is stale, if its kernel makes it so. Without `build`, only a cached kernel can clear a new source."""
    row, recorded = match.row, match.row.origin.versions
    if CODE not in recorded or row.is_wildcard or row.config.backend not in BACKEND_NAMES:
        return ()
    backend, job = get_backend(row.config.backend), (row.config, Call.dense(row.problem), match.entry.table.limits)
    try:
        if not (recipe := backend.recipe(*job)):
            return ()
        if recipe.launch != recorded.get(LAUNCH):
            return ("its launch has changed",)
        if recipe.source == recorded.get(SOURCE):
            return ()
        if not (build or backend.is_built(*job)):
            return ("its kernel's source has changed",)
        binary = backend.build(*job)
    except GemmDispatchError:
        return ("its kernel cannot be built",)
    return () if binary and binary.code_digest == recorded[CODE] else ("its kernel's code has changed",)
