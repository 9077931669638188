"""An engine's Triton MoE kernel behind the backend interface."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from importlib import import_module, metadata
from itertools import groupby
from typing import TYPE_CHECKING

from tuning_tables import Bucket, DeviceLimits, Problem
from tuning_tables.configs.engine_moe import ENGINE_CONFIGS, EngineMoeConfig
from tuning_tables.keys import engine_of

from ...cuda.cache import Binary
from ...errors import BuildError, ResourceError
from .. import get_backend
from ..base import SPACE_SIZE, Backend, Candidate, Launch, require_legal, require_op
from ..call import Call
from ..triton.program import triton_version
from . import space

if TYPE_CHECKING:
    from .engine import Engine

_LAST_ASKED_M = 16384
"""The largest M for which the engine is asked its own config. That config is taken to hold for all larger M."""


class EngineMoeBackend(Backend[EngineMoeConfig]):
    """The backend for keys that name its engine. Only the tuner launches it: a plugin hands the engine the config."""

    def __init__(self, kind: type[EngineMoeConfig]) -> None:
        self.kind, self.libraries = kind, (kind.engine, "triton")

    @cached_property
    def engine(self) -> "Engine":
        """The engine's adapter. Reading this imports the engine."""
        self.versions()
        engine: Engine = import_module(f"...{self.kind.backend}.engine", __name__).ENGINE
        return engine

    def versions(self) -> Mapping[str, str]:
        try:
            return {self.kind.engine: metadata.version(self.kind.engine), "triton": triton_version()}
        except metadata.PackageNotFoundError:
            raise BuildError(f"{self.kind.engine} is not installed, so its kernel cannot be tuned here") from None

    def preferred_on(self, limits: DeviceLimits) -> bool:
        return False

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        if problem.op not in self.kind.ops or engine_of(problem.dims) != self.kind.engine:
            return ()
        return space.candidates(self.kind, problem, limits)[:size]

    def assess(self, configs: Sequence[EngineMoeConfig], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return space.assess(configs, problem, limits)

    def build_key(self, config: EngineMoeConfig, call: Call, limits: DeviceLimits) -> Hashable:
        """Return a key for each call, since only the engine knows which M share a binary. Triton caches those."""
        return config, call, limits

    def build(self, config: EngineMoeConfig, call: Call, limits: DeviceLimits) -> Binary:
        """Compile both GEMMs into Triton's cache, and return the one that needs more shared memory."""
        from .program import compile_gemms

        require_op(config, call.op)
        if reason := config.illegal_reason(call.op, limits, call.n, call.k):
            raise ResourceError(f"{config.summary()}: {reason}")
        larger = max(compile_gemms(self.engine, config, call, limits), key=lambda each: int(each.metadata.shared))
        if larger.metadata.shared > limits.shared_bytes:
            raise ResourceError(f"{config.summary()} needs {larger.metadata.shared} bytes of shared memory")
        return Binary(larger.asm["cubin"], larger.metadata.name, larger.metadata.shared)

    def is_built(self, config: EngineMoeConfig, call: Call, limits: DeviceLimits) -> bool:
        return False

    def prepare(self, config: EngineMoeConfig, call: Call, index: int, limits: DeviceLimits) -> Launch:
        import torch

        from .launch import EngineLaunch

        require_legal(config, call, limits)
        return EngineLaunch(self.engine, config, call, torch.device("cuda", index))

    def own_configs(self, problem: Problem, bucket: Bucket) -> list[tuple[Bucket, EngineMoeConfig]]:
        """Return the configs that the engine chooses by itself on this GPU, for each part of a range of M in order."""
        with self.engine.own_choice(problem) as choose:
            ms = range(bucket.m_min, (bucket.m or max(bucket.m_min, _LAST_ASKED_M)) + 1)
            starts = [(next(run), self.kind.of_entries(*entries, problem.op)) for entries, run in groupby(ms, choose)]
        starts = [next(run) for _, run in groupby(starts, lambda start: start[1])]
        ends = [*(m - 1 for m, _ in starts[1:]), bucket.m]
        return [(Bucket(m, end), config) for (m, config), end in zip(starts, ends, strict=True)]


def engine_backend(engine: str) -> EngineMoeBackend:
    """Return the backend that tunes the named engine's MoE kernel."""
    backend = get_backend(ENGINE_CONFIGS[engine].backend)
    assert isinstance(backend, EngineMoeBackend)
    return backend


def own_configs(problem: Problem, bucket: Bucket) -> list[tuple[Bucket, EngineMoeConfig]]:
    """Return the default configs of the engine that a problem's key names. A key with no engine has none."""
    engine = engine_of(problem.dims)
    return engine_backend(engine).own_configs(problem, bucket) if engine else []
