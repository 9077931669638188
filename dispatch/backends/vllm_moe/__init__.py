"""The `vllm_moe` backend: vLLM's own Triton MoE kernel, with a tuned config."""

from tuning_tables.configs.engine_moe import VllmMoeConfig

from ..engine_moe.backend import EngineMoeBackend

BACKEND = EngineMoeBackend(VllmMoeConfig)
