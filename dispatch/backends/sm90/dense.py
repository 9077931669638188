"""The Hopper kernel for dense ops. Another family's module overrides the steps in which that family differs."""

from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Any

from tuning_tables import DeviceLimits, Problem, Sm90Config
from tuning_tables.configs.sm90_layout import Layout
from tuning_tables.families import Family
from tuning_tables.keys import is_chained

from ...cuda.cache import Binary
from ...cuda.nvrtc import Program
from ..building import Job
from ..call import Call
from .launch import Sm90Launch
from .params import MarlinParams, Params, ParamsType, RepackedParams
from .pipeline_depth import with_deepest_pipeline
from .program import Variant, program


class DenseKernels:
    """How the `sm90` backend searches, builds and launches the kernels of one family."""

    sources: tuple[str, ...] = ("sm90",)
    """The keys of the backend's `versions` that cover this family's source."""

    def can_run(self, problem: Problem) -> bool:
        """Return whether the family has a kernel for a problem that the dense kernel's own rules allow."""
        return True

    def layouts(self, dense: Iterable[Layout]) -> Iterable[Layout]:
        """Return the block layouts to search, given those of the dense op in the same format."""
        return dense

    def variant(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Any:
        """Return a hashable value that decides which binaries a call runs."""
        return Variant.of(config, call.op, call.half_out, limits, call.constant_weights, call.dims)

    def programs(self, variant: Any) -> tuple[Program, ...]:
        """Return a variant's kernels, with the GEMM first."""
        return (program(variant),)

    def params_type(self, config: Sm90Config, call: Call) -> ParamsType:
        """Return the constructor of the GEMM's `Params`, to which a family may add fields."""
        if call.op.weight_format.marlin:
            return MarlinParams
        return RepackedParams if call.op.weight_format.repacked else Params

    def recipe_parts(self, gemm: list[Any], variant: Any, call: Call, limits: DeviceLimits) -> list[Any]:
        """Return what a row's launch digest covers, given the GEMM's part. Changing this makes rows stale."""
        return gemm

    def launch_config(self, config: Sm90Config, call: Call, limits: DeviceLimits) -> Sm90Config:
        """Return the config to launch with. Early weight loads want a deeper pipeline, unless the row was tuned so."""
        untuned_depth = call.constant_weights and not is_chained(call.dims)
        return with_deepest_pipeline(config, call.op, call.m, call.n, limits) if untuned_depth else config

    def launch(self, gemm: Sm90Launch, binary: Binary, job: Job, index: int) -> Callable[..., None]:
        """Return the call's whole launch, given that of its GEMM."""
        return gemm.run


KERNELS = DenseKernels()


@cache
def kernels_of(family: Family) -> DenseKernels:
    """Return the `KERNELS` of the module in this folder that is named for a family."""
    kernels: DenseKernels = import_module(f"{__package__}.{family.name}").KERNELS
    return kernels
