"""vLLM's own Triton kernel for experts, with a config of ours."""

from tuning_tables.configs.engine_moe import VllmMoeConfig

from ..engine_moe.backend import EngineMoeBackend

BACKEND = EngineMoeBackend(VllmMoeConfig)
