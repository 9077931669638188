"""cuBLASLt behind the backend interface."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from tuning_tables import DeviceLimits, Problem
from tuning_tables.configs.cublaslt import CublasLtConfig

from ...cuda import driver
from ...errors import UnsupportedCallError
from ..base import Backend, Call, Candidate, Launch
from . import library as lt
from .description import Description


class CublasLtBackend(Backend[CublasLtConfig]):
    def versions(self) -> Mapping[str, str]:
        return {"cublaslt": lt.release()}

    def space(self, problem: Problem, limits: DeviceLimits) -> Sequence[Candidate]:
        def is_legal(config: CublasLtConfig) -> bool:
            return not config.illegal_reason(problem.op, limits, problem.n, problem.k)

        if not driver.card_count() or not is_legal(CublasLtConfig(library_version=lt.version(), algorithm=0)):
            return []
        import torch

        index = torch.cuda.current_device()
        try:
            description, handle = Description(Call.dense(problem)), lt.handle(index)
        except UnsupportedCallError:
            return []
        configs = []
        with driver.on_card(index):
            for config in filter(is_legal, dict.fromkeys(description.suggestions(handle))):
                with suppress(UnsupportedCallError):
                    description.rebuild(config, handle)
                    configs.append(config)
        # The library gives an order and no times.
        return [Candidate(config, 1 + rank / 50, {"rank": rank / 2}) for rank, config in enumerate(configs)]

    def space_needs_card(self) -> bool:
        return True

    def build_key(self, config: CublasLtConfig, call: Call, limits: DeviceLimits) -> Hashable:
        return config.backend

    def build(self, config: CublasLtConfig, call: Call, limits: DeviceLimits) -> None:
        return None

    def is_built(self, config: CublasLtConfig, call: Call, limits: DeviceLimits) -> bool:
        return True

    def prepare(self, config: CublasLtConfig, call: Call, index: int, limits: DeviceLimits) -> Launch:
        from .launch import MatmulLaunch

        if reason := config.illegal_reason(call.op, limits, call.n, call.k):
            raise UnsupportedCallError(reason)
        description = Description(call)
        with driver.on_card(index):
            algorithm, workspace_bytes = description.rebuild(config, lt.handle(index))
        return MatmulLaunch(description, algorithm, workspace_bytes, index)
