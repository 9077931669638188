"""The Triton kernel behind the backend interface."""

from collections.abc import Mapping, Sequence
from functools import partial

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.triton import TritonConfig

from ...cuda import cache
from ...errors import ResourceError
from ..base import SPACE_SIZE, Backend, Candidate, Launch, Recipe, require_legal
from ..call import Call
from . import space
from .launch import TritonLaunch, grids, numbers
from .program import Variant, compile_binary, kernel_version, triton_version


class TritonBackend(Backend[TritonConfig]):
    libraries, sources = ("triton",), ("triton_kernel",)

    def versions(self) -> Mapping[str, str]:
        return {"triton": triton_version(), "triton_kernel": kernel_version()}

    def preferred_on(self, limits: DeviceLimits) -> bool:
        return limits.arch != 90

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        return space.candidates(problem, limits)[:size]

    def assess(self, configs: Sequence[TritonConfig], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return space.assess(configs, problem, limits)

    def build_key(self, config: TritonConfig, call: Call, limits: DeviceLimits) -> Variant:
        return Variant.of(config, call.op, call.half_out, limits)

    def build(self, config: TritonConfig, call: Call, limits: DeviceLimits) -> cache.Binary:
        variant = self.build_key(config, call, limits)
        binary = cache.cached(variant.key, partial(compile_binary, variant))
        if binary.spill_bytes:
            raise ResourceError(f"{config.summary()} spills {binary.spill_bytes} bytes of registers")
        if binary.shared_bytes > limits.shared_bytes:
            raise ResourceError(f"{config.summary()} needs {binary.shared_bytes} bytes of shared memory")
        return binary

    def is_built(self, config: TritonConfig, call: Call, limits: DeviceLimits) -> bool:
        return cache.peek(self.build_key(config, call, limits).key) is not None

    def recipe(self, config: TritonConfig, call: Call, limits: DeviceLimits) -> Recipe:
        source = cache.digest(kernel_version(), self.build_key(config, call, limits))
        return Recipe(source, cache.digest(numbers(config, call), grids(config, call)))

    def prepare(self, config: TritonConfig, call: Call, index: int, limits: DeviceLimits) -> Launch:
        require_legal(config, call, limits)
        return TritonLaunch(self.build(config, call, limits), config, call, index).run
