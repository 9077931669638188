"""The `sglang_moe` backend: SGLang's own Triton MoE kernel, with a tuned config."""

from tuning_tables.configs.engine_moe import SglangMoeConfig

from ..engine_moe.backend import EngineMoeBackend

BACKEND = EngineMoeBackend(SglangMoeConfig)
