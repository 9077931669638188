"""The Hopper kernel behind the backend interface."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from tuning_tables import DeviceLimits, Op, Problem, Sm90Config
from tuning_tables.keys import is_chained

from ...cuda import cache, nvrtc
from ...errors import ResourceError, UnsupportedCallError
from ..base import SPACE_SIZE, Backend, Call, Candidate, Launch, Recipe
from ..quantization import ScaleMode
from . import space
from .launch import Sm90Launch
from .lora import programs as lora
from .lora.launch import LoraLaunch, plan_expand, plan_shrink
from .pipeline_depth import with_deepest_pipeline
from .plan import plan, quantizes_in_tile
from .program import Variant, kernel_version, program
from .quantizing_launch import in_tile, in_two_steps


class Sm90Backend(Backend[Sm90Config]):
    libraries, sources = ("nvrtc",), ("sm90", "sm90_lora")

    def versions(self) -> Mapping[str, str]:
        return {"sm90": kernel_version(), "sm90_lora": lora.kernel_version(), "nvrtc": nvrtc.version()}

    def version_names(self, op: Op) -> tuple[str, ...]:
        return (*self.libraries, *self.sources[: 1 + op.is_lora])

    def preferred_on(self, limits: DeviceLimits) -> bool:
        return limits.arch == 90

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        return space.candidates(problem, limits, size)

    def assess(self, configs: Sequence[Sm90Config], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return space.assess(configs, problem, limits)

    def build_key(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Variant | lora.LoraVariant:
        return (lora.LoraVariant if call.op.is_lora else Variant).for_call(config, call, limits)

    def build(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> cache.Binary:
        binary, *others = (each.build() for each in _programs(self.build_key(config, call, limits)))
        if spilt := max(each.spill_bytes for each in (binary, *others)):
            raise ResourceError(f"{config.summary()} spills {spilt} bytes of registers")
        binary = replace(binary, shared_bytes=config.layout(call.op).offsets(limits.shared_bytes).end)
        return cache.Chain(**vars(binary), links=(binary, *others)) if others else binary

    def is_built(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> bool:
        return all(cache.peek(each.key) is not None for each in _programs(self.build_key(config, call, limits)))

    def recipe(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Recipe:
        params, *launch = plan(config, call, limits, max(1, limits.sm_count // config.cluster_blocks))
        used = bytes(params).rstrip(b"\0").hex()  # a field that is added for other kernels changes nothing
        if isinstance(variant := self.build_key(config, call, limits), Variant):
            return Recipe(program(variant).source_digest, cache.digest(used, *launch))
        first, *grid = plan_shrink(variant, call, limits)
        if variant.expands_after:
            last, blocks = plan_expand(call)
            used += f"{bytes(last).hex()} {blocks}"
        return Recipe(lora.source_digest(variant), cache.digest(used, *launch, bytes(first).hex(), *grid))

    def prepare(self, config: Sm90Config, call: Call, index: int, limits: DeviceLimits) -> Launch:
        if reason := config.illegal_reason(call.op, limits, call.n, call.k):
            raise UnsupportedCallError(reason)
        if call.op.is_lora:
            return cast(Launch, LoraLaunch(self.build(config, call, limits), config, call, index, limits))
        if call.constant_weights and not is_chained(call.dims):  # a chained row has its depth from a race
            config = with_deepest_pipeline(config, call.op, call.m, call.n, limits)
        product = Sm90Launch(self.build(config, call, limits), config, call, index, limits)
        if call.quantizing.scales is ScaleMode.NONE:
            return product.run
        return in_tile(product) if quantizes_in_tile(config, call) else in_two_steps(product, call, index)


def _programs(variant: Variant | lora.LoraVariant) -> tuple[nvrtc.Program, ...]:
    """The product's comes first."""
    return (program(variant),) if isinstance(variant, Variant) else lora.programs(variant)
