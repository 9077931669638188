"""Simulating tensor parallelism on one GPU: a model with one rank's share of each layer, and no communication."""

from collections.abc import Mapping
from typing import Any

from tuning_tables import InputError, WeightKey
from tuning_tables.estimate.rest_of_step import ALL_REDUCES_PER_LAYER, LINK_BYTES_PER_US, all_reduce_us
from tuning_tables.models.config import ModelConfig, parse_config
from tuning_tables.models.serving import Serving, config_workload
from tuning_tables.workload import HEAD, Workload

from ..workloads.model_folder import CONFIG
from .base import Setup

_DIVIDED = (
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
"""The sizes of a config that tensor parallelism divides. Where KV heads are fewer than ranks, each rank has one."""


def one_ranks_config(whole: Mapping[str, Any], tp: int, engine: str) -> dict[str, Any]:
    """Return the config of a model whose GEMMs on a single rank are those of one of `tp` ranks of this model."""
    sharded = config_workload("model", whole, Serving(tp, engine=engine))
    heads = (shape.n for shape in sharded.shapes if HEAD in shape.label.split(", "))
    share = _divided(whole, tp, next(heads, ModelConfig(whole).head.n // tp))
    if _weights(config_workload("model", share, Serving(engine=engine))) != _weights(sharded):
        raise InputError(f"one rank of this architecture cannot be simulated, so --tp {tp} needs {tp} GPUs")
    return share


def with_all_reduces(report: dict[str, Any], setup: Setup, start_us: float) -> dict[str, Any]:
    """Return a report of step times, marked as simulated, with each step's gain once all-reduces are added."""
    config = ModelConfig(parse_config((setup.folder / CONFIG).read_bytes()))
    count = ALL_REDUCES_PER_LAYER * config.layers

    def added(load: dict[str, Any]) -> dict[str, float]:
        each_us = all_reduce_us(load["tokens"], config.hidden, start_us)
        added_ms, own_ms = count * each_us / 1e3, load["with_ms"]
        # The measured speed-up pairs the rounds, so it is steadier than the ratio of the two medians.
        speedup = (load["speedup"] * own_ms + added_ms) / (own_ms + added_ms)
        times = {"without_ms": load["without_ms"] + added_ms, "with_ms": own_ms + added_ms}
        return {"each_us": each_us, **times, "speedup": speedup}

    assumed = {"all_reduces": count, "start_us": start_us, "gb_per_s": LINK_BYTES_PER_US / 1e3}
    loads = [load | {"with_all_reduces": added(load)} for load in report["loads"]]
    return report | {"simulated": {"tp": setup.simulated_tp, **assumed}, "loads": loads}


def _divided(config: Mapping[str, Any], tp: int, vocabulary: int) -> dict[str, Any]:
    """Return a config with one rank's sizes. Its special tokens become token 0, since the vocabulary shrinks."""
    share = {name: 0 for name, value in config.items() if name.endswith("_token_id") and value is not None}
    if isinstance(inner := config.get("text_config"), dict):
        return {**config, "text_config": _divided(inner, tp, vocabulary)}
    share |= {name: max(1, size // tp) for name in _DIVIDED if type(size := config.get(name)) is int and size > 0}
    if not config.get("kv_lora_rank"):  # or the engine would derive the heads' size from their new number
        share["head_dim"] = ModelConfig(config).head_dim
    return {**config, **share, "vocab_size": vocabulary}


def _weights(workload: Workload) -> set[WeightKey]:
    """Return a workload's weights except its head, whose N an engine pads to a multiple of 64."""
    return {shape.weight for shape in workload.shapes if shape.label != HEAD}
