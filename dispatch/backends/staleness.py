"""Telling whether a row still runs what was measured: the same machine code, launched in the same way.

A row records digests of its kernel's source, code and launch. The source's is only a shortcut: while it matches,
nothing has to be compiled to know that the code does.
"""

from collections.abc import Mapping, Sequence

from tuning_tables import Config, DeviceLimits, GemmDispatchError, Match, Problem

from . import BACKEND_NAMES, Call, get_backend
from .building import Job, build_all, distinct

SOURCE, CODE, LAUNCH = "kernel_source", "kernel_code", "kernel_launch"
_UNBUILT = ("its kernel's source has changed",)


def kernel_versions(config: Config, problem: Problem, limits: DeviceLimits) -> dict[str, str]:
    """Return the digests that a row records, building its kernel if need be. A library's kernel has none."""
    if config.backend not in BACKEND_NAMES:
        return {}
    backend, job = get_backend(config.backend), (config, Call.contiguous(problem), limits)
    if not (recipe := backend.recipe(*job)) or not (binary := backend.build(*job)):
        return {}
    return {SOURCE: recipe.source, CODE: binary.code_digest, LAUNCH: recipe.launch}


def kernel_changes(match: Match) -> tuple[str, ...]:
    """Return why a row's kernel makes it stale. This never compiles, so a changed source needs a cached binary."""
    recorded = match.row.origin.versions
    if CODE not in recorded or match.row.is_wildcard or match.row.config.backend not in BACKEND_NAMES:
        return ()
    job = job_of(match)
    backend = get_backend(job.config.backend)
    try:
        if not (recipe := backend.recipe(*job)):
            return ()
        if recipe.launch != recorded.get(LAUNCH):
            return ("its launch has changed",)
        if recipe.source == recorded.get(SOURCE):
            return ()
        if not job.is_built:
            return _UNBUILT
        binary = backend.build(*job)
    except GemmDispatchError:
        return ("its kernel cannot be built",)
    return () if binary and binary.code_digest == recorded[CODE] else ("its kernel's code has changed",)


def stale_rows(matches: Sequence[Match], versions: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Return, for each row, the reasons why it is stale. Kernels whose source has changed are compiled to compare."""
    changes = [match.row.origin.changes(versions) or kernel_changes(match) for match in matches]
    judged = list(zip(matches, changes, strict=True))
    build_all(distinct(job_of(match) for match, found in judged if found is _UNBUILT))
    return [kernel_changes(match) if found is _UNBUILT else found for match, found in judged]


def job_of(match: Match) -> Job:
    """Return the build job for the call that a row was measured on."""
    return Job(match.row.config, Call.contiguous(match.row.problem), match.entry.table.limits)
