"""The MoE kernels behind the backend interface."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.sm90_moe import Sm90MoeConfig

from ...cuda import cache, nvrtc
from ...errors import ResourceError, UnsupportedCallError
from ..base import SPACE_SIZE, Backend, Candidate, Recipe
from ..call import Call
from . import space
from .launch import Sm90MoeLaunch
from .plan import plan
from .programs import KernelSpec, kernel_version, kernels, program


class Sm90MoeBackend(Backend[Sm90MoeConfig]):
    """The backend that runs an MoE layer or a grouped GEMM as a short chain of our Hopper kernels."""

    libraries, sources = ("nvrtc",), ("sm90_moe",)

    def versions(self) -> Mapping[str, str]:
        return {"sm90_moe": kernel_version(), "nvrtc": nvrtc.version()}

    def preferred_on(self, limits: DeviceLimits) -> bool:
        return limits.arch == 90

    def writes_output_early(self, config: Sm90MoeConfig) -> bool:
        return config.fuse_sum

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        return space.candidates(problem, limits)[:size]

    def assess(self, configs: Sequence[Sm90MoeConfig], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return [space.assess(config, problem, limits) for config in configs]

    def build_key(self, config: Sm90MoeConfig, call: Call, limits: DeviceLimits) -> tuple[KernelSpec, ...]:
        return kernels(config, call, limits)

    def build(self, config: Sm90MoeConfig, call: Call, limits: DeviceLimits) -> cache.Chain:
        links = tuple(program(kernel).build() for kernel in kernels(config, call, limits))
        if spilled := max(each.spill_bytes for each in links):
            raise ResourceError(f"{config.summary()} spills {spilled} bytes of registers")
        largest = max(links, key=lambda each: len(each.image))
        shared_bytes = max(end for _, end in config.shared_offsets(call.op, limits))
        return cache.Chain(largest.image, largest.entry, shared_bytes, largest.registers, links=links)

    def is_built(self, config: Sm90MoeConfig, call: Call, limits: DeviceLimits) -> bool:
        return all(cache.peek(program(kernel).key) for kernel in kernels(config, call, limits))

    def recipe(self, config: Sm90MoeConfig, call: Call, limits: DeviceLimits) -> Recipe:
        moe_params, _, planned = plan(config, call, limits)
        launches = [
            (each.blocks, each.threads, each.shared_bytes, bytes(each.params or b"").rstrip(b"\0").hex(), each.maps)
            for each in planned
        ]
        sources = cache.digest(*(program(each.kernel).source_digest for each in planned))
        return Recipe(sources, cache.digest(bytes(moe_params).hex(), launches))

    def prepare(self, config: Sm90MoeConfig, call: Call, index: int, limits: DeviceLimits) -> Any:
        """Return the launch for a call: a `MoeLaunch` for an MoE op, or a `GroupedLaunch` for a grouped one."""
        if reason := config.illegal_reason(call.op, limits, call.n, call.k):
            raise UnsupportedCallError(reason)
        planned = plan(config, call, limits)
        launch = Sm90MoeLaunch(self.build(config, call, limits).links, planned, call.op, index, call.dependent)
        return launch.moe if call.op.is_moe else launch.grouped
