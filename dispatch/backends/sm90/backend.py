"""The Hopper kernel behind the backend interface."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tuning_tables import DeviceLimits, Problem, Sm90Config

from ...cuda import cache, nvrtc
from ...errors import ResourceError, UnsupportedCallError
from ..base import SPACE_SIZE, Backend, Call, Candidate, Launch, Recipe
from . import space
from .launch import Sm90Launch
from .plan import plan
from .program import Variant, kernel_version, program, source_digest


class Sm90Backend(Backend[Sm90Config]):
    libraries, sources = ("nvrtc",), ("sm90",)

    def versions(self) -> Mapping[str, str]:
        return {"sm90": kernel_version(), "nvrtc": nvrtc.version()}

    def preferred_on(self, limits: DeviceLimits) -> bool:
        return limits.arch == 90

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        return space.candidates(problem, limits, size)

    def assess(self, configs: Sequence[Sm90Config], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return space.assess(configs, problem, limits)

    def build_key(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Variant:
        return Variant.of(config, call.op, call.half_out, limits)

    def build(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> cache.Binary:
        binary = program(self.build_key(config, call, limits)).build()
        if binary.spill_bytes:
            raise ResourceError(f"{config.summary()} spills {binary.spill_bytes} bytes of registers")
        return replace(binary, shared_bytes=config.layout(call.op).offsets(limits.shared_bytes).end)

    def is_built(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> bool:
        return cache.peek(program(self.build_key(config, call, limits)).key) is not None

    def recipe(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Recipe:
        params, *launch = plan(config, call, limits, max(1, limits.sm_count // config.cluster_blocks))
        used = bytes(params).rstrip(b"\0").hex()  # a field that is added for other kernels changes nothing
        return Recipe(source_digest(self.build_key(config, call, limits)), cache.digest(used, *launch))

    def prepare(self, config: Sm90Config, call: Call, index: int, limits: DeviceLimits) -> Launch:
        if reason := config.illegal_reason(call.op, limits, call.n, call.k):
            raise UnsupportedCallError(reason)
        return Sm90Launch(self.build(config, call, limits), config, call, index, limits).run
