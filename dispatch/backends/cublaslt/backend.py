"""cuBLASLt behind the backend interface."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from ctypes import c_void_p

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.cublaslt import CublasLtConfig

from ...cuda import driver
from ...errors import UnsupportedCallError
from ..base import SPACE_SIZE, Backend, Candidate, Launch, require_op
from ..call import Call
from . import library as lt
from .description import Description


class CublasLtBackend(Backend[CublasLtConfig]):
    libraries = ("cublaslt",)

    def versions(self) -> Mapping[str, str]:
        return {"cublaslt": lt.release()}

    def space(self, problem: Problem, limits: DeviceLimits, size: int = SPACE_SIZE) -> Sequence[Candidate]:
        def is_legal(config: CublasLtConfig) -> bool:
            return not config.illegal_reason(problem.op, limits, problem.n, problem.k)

        if problem.op not in CublasLtConfig.ops or not driver.gpu_count():
            return []
        if not is_legal(CublasLtConfig(library_version=lt.version(), algorithm=0)):
            return []
        import torch

        index = torch.cuda.current_device()
        try:
            description, handle = Description(Call.contiguous(problem)), lt.handle(index)
        except UnsupportedCallError:
            return []
        configs = []
        with driver.on_gpu(index):
            for config in filter(is_legal, dict.fromkeys(description.suggestions(handle))):
                with suppress(UnsupportedCallError):
                    description.rebuild(config, handle)
                    configs.append(config)
        # The library gives an order and no times.
        return [Candidate(config, 1 + rank / 50, _axes(config)) for rank, config in enumerate(configs[:size])]

    def assess(self, configs: Sequence[CublasLtConfig], problem: Problem, limits: DeviceLimits) -> list[Candidate]:
        return [Candidate(config, 1.0, _axes(config)) for config in configs]

    def space_needs_gpu(self) -> bool:
        return True

    def build_key(self, config: CublasLtConfig, call: Call, limits: DeviceLimits) -> Hashable:
        return config.backend

    def build(self, config: CublasLtConfig, call: Call, limits: DeviceLimits) -> None:
        require_op(config, call.op)

    def is_built(self, config: CublasLtConfig, call: Call, limits: DeviceLimits) -> bool:
        return True

    def prepare(self, config: CublasLtConfig, call: Call, index: int, limits: DeviceLimits) -> Launch:
        from .launch import MatmulLaunch

        if reason := config.illegal_reason(call.op, limits, call.n, call.k) or config.version_fault(self.versions()):
            raise UnsupportedCallError(reason)
        description = Description(call)
        with driver.on_gpu(index):
            algorithm, workspace_bytes = _algorithm_for(description, config, lt.handle(index))
        return MatmulLaunch(description, algorithm, workspace_bytes, index).run


def _algorithm_for(description: Description, config: CublasLtConfig, handle: c_void_p) -> tuple[lt.Algorithm, int]:
    """Return a config's algorithm and workspace size for a call.

    Some algorithms take no bias, no fp16 output or no padded rows. Such a call gets the library's own first choice.
    """
    try:
        return description.rebuild(config, handle)
    except UnsupportedCallError:
        Description(Call.contiguous(description.call.problem)).rebuild(config, handle)  # it must run as it was tuned
        if not (suggested := description.suggestions(handle)):
            raise
        return description.rebuild(suggested[0], handle)


def _axes(config: CublasLtConfig) -> dict[str, int]:
    """Return a config's search coordinates. An id is a name and not a size, so each of its low bits is an axis."""
    ids = {"tile": config.tile_id, "cluster": config.cluster_shape_id}
    bits = {f"{name}_bit_{bit}": number >> bit & 1 for name, number in ids.items() for bit in range(3)}
    return bits | {"library_splits": abs(config.splits)}
