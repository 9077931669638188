"""The Hopper kernel behind the backend interface."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tuning_tables import DeviceLimits, Op, Problem, Sm90Config

from ...cuda import cache, nvrtc
from ...errors import ResourceError
from ..base import SPACE_SIZE, Backend, Candidate, Launch, Recipe, require_legal, require_op
from ..building import Job
from ..call import Call
from . import space
from .dense import DenseKernels, kernels_of
from .launch import Sm90Launch
from .lora.programs import kernel_version as lora_version
from .plan import plan
from .program import kernel_version


class Sm90Backend(Backend[Sm90Config]):
    libraries, sources = ("nvrtc",), ("sm90", "sm90_lora")

    def versions(self) -> Mapping[str, str]:
        return {"sm90": kernel_version(), "sm90_lora": lora_version(), "nvrtc": nvrtc.version()}

    def version_names(self, op: Op) -> tuple[str, ...]:
        return (*self.libraries, *(kernels_of(op.family).sources if op in Sm90Config.ops else DenseKernels.sources))

    def preferred_on(self, limits: DeviceLimits) -> bool:
        return limits.arch == 90

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        return space.candidates(problem, limits, size)

    def assess(self, configs: Sequence[Sm90Config], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return space.assess(configs, problem, limits)

    def build_key(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Hashable:
        require_op(config, call.op)
        variant: Hashable = kernels_of(call.op.family).variant(config, call, limits)
        return variant

    def build(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> cache.Binary:
        binary, *others = (each.build() for each in self._programs(config, call, limits))
        if spilled := max(each.spill_bytes for each in (binary, *others)):
            raise ResourceError(f"{config.summary()} spills {spilled} bytes of registers")
        binary = replace(binary, shared_bytes=config.layout(call.op).offsets(limits.shared_bytes).end)
        return cache.Chain(**vars(binary), links=(binary, *others)) if others else binary

    def is_built(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> bool:
        return all(cache.peek(each.key) is not None for each in self._programs(config, call, limits))

    def recipe(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Recipe:
        variant, kernels = self.build_key(config, call, limits), kernels_of(call.op.family)
        resident = max(1, limits.sm_count // config.cluster_blocks)
        params, *launch = plan(config, call, limits, resident, kernels.params_type(config, call))
        used = bytes(params).rstrip(b"\0").hex()  # so that a field added for other kernels changes nothing
        source = cache.digest(*(each.source_digest for each in kernels.programs(variant)))
        return Recipe(source, cache.digest(*kernels.recipe_parts([used, *launch], variant, call, limits)))

    def prepare(self, config: Sm90Config, call: Call, index: int, limits: DeviceLimits) -> Launch:
        require_legal(config, call, limits)
        kernels = kernels_of(call.op.family)
        config = kernels.launch_config(config, call, limits)
        binary = self.build(config, call, limits)
        gemm = Sm90Launch(binary, config, call, index, limits, kernels.params_type(config, call))
        return kernels.launch(gemm, binary, Job(config, call, limits), index)

    def _programs(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> tuple[nvrtc.Program, ...]:
        variant = self.build_key(config, call, limits)
        return kernels_of(call.op.family).programs(variant)
