"""The Hopper kernels for LoRA ops: a shrink kernel, and beside it the GEMM with an epilogue that adds the adapters."""

from collections.abc import Iterable
from typing import Any, cast

from tuning_tables import DeviceLimits, Problem, Sm90Config
from tuning_tables.configs.sm90_layout import Layout

from ....cuda.cache import Binary
from ....cuda.nvrtc import Program
from ...building import Job
from ...call import Call
from ..dense import DenseKernels
from ..launch import Sm90Launch
from .launch import LoraLaunch
from .params import LoraGemmParams
from .plan import plan_expand, plan_shrink
from .programs import LoraVariant, programs


class LoraKernels(DenseKernels):
    sources = ("sm90", "sm90_lora")

    def can_run(self, problem: Problem) -> bool:
        return not problem.adapters.fault and problem.n >= 8 * problem.adapters.lora_slices

    def layouts(self, dense: Iterable[Layout]) -> Iterable[Layout]:
        return (each._replace(has_adapters=True) for each in dense)

    def variant(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> LoraVariant:
        return LoraVariant.for_call(config, call, limits)

    def programs(self, variant: LoraVariant) -> tuple[Program, ...]:
        return programs(variant)

    def params_type(self, config: Sm90Config, call: Call) -> type[LoraGemmParams]:
        return LoraGemmParams

    def recipe_parts(self, gemm: list[Any], variant: LoraVariant, call: Call, limits: DeviceLimits) -> list[Any]:
        (params, *launch), (shrink, *grid) = gemm, plan_shrink(variant, call, limits)
        if variant.expands_after:
            expand, blocks = plan_expand(call)
            params += f"{bytes(expand).hex()} {blocks}"
        return [params, *launch, bytes(shrink).hex(), *grid]

    def launch_config(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Sm90Config:
        """Return the config unchanged, since the shrink kernel needs the shared memory that it leaves."""
        return config

    def launch(self, gemm: Sm90Launch, binary: Binary, job: Job, index: int) -> LoraLaunch:
        config, call, limits = job
        return LoraLaunch(gemm, binary, self.variant(cast(Sm90Config, config), call, limits), call, index, limits)


KERNELS = LoraKernels()
