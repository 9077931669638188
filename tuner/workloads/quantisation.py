"""The ops in which a checkpoint is served, from its dtype and its quantisation."""

from collections.abc import Mapping
from typing import Any, NoReturn

from tuning_tables import InputError, Op

_DTYPES = {"bfloat16": Op.BF16, "float16": Op.FP16, "half": Op.FP16}
_METHODS = {"fbgemm_fp8": Op.FP8_ROW, "mxfp8": Op.MXFP8, "mxfp4": Op.MXFP4}
_MODELOPT = {
    "fp8": Op.FP8_TENSOR,
    "fp8_per_channel_per_token": Op.FP8_ROW,
    "fp8_pb_wo": Op.FP8_BLOCK,
    "mxfp8": Op.MXFP8,
    "mxfp4": Op.MXFP4,
}


def checkpoint_ops(config: Mapping[str, Any], modelopt: Mapping[str, Any]) -> tuple[Op, ...]:
    """The ops of a model's layers. `modelopt` is its hf_quant_config.json, and empty where it has none."""
    scheme = _section(config, "quantization_config") or _section(config, "compression_config")
    for source in (_section(modelopt, "quantization"), _section(scheme, "quantization"), scheme):
        if algorithm := source.get("quant_algo"):
            return (_MODELOPT.get(str(algorithm).lower()) or _refuse(f"is quantised as {algorithm!s:.40}"),)
    if scheme:
        return _quantised(scheme)
    dtype = config.get("dtype") or config.get("torch_dtype") or _refuse("names no dtype")
    return (_DTYPES.get(str(dtype).removeprefix("torch.")) or _refuse(f"is stored as {dtype!s:.40}"),)


def _quantised(scheme: Mapping[str, Any]) -> tuple[Op, ...]:
    method = str(scheme.get("quant_method")).lower()
    if method == "fp8":
        if block := scheme.get("weight_block_size"):
            return (_blockwise(block),)
        # With scales made at run time, the engine chooses between one for the tensor and one for each token.
        return (Op.FP8_TENSOR,) if scheme.get("activation_scheme") == "static" else (Op.FP8_TENSOR, Op.FP8_ROW)
    if method in ("compressed-tensors", "compressed_tensors") and (groups := _section(scheme, "config_groups")):
        return tuple(dict.fromkeys(_compressed(_section(groups, name)) for name in groups))
    return (_METHODS.get(method) or _refuse(f"is quantised by {method:.40}"),)


def _compressed(group: Mapping[str, Any]) -> Op:
    weights, inputs = _section(group, "weights"), _section(group, "input_activations")
    kind = f"{weights.get('type')!s:.20}{weights.get('num_bits')!s:.20}"
    if kind in ("float8", "float4") and weights.get("group_size") == 32:
        return Op.MXFP8 if kind == "float8" else Op.MXFP4
    if kind != "float8":
        _refuse(f"has {kind} weights")
    if (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
        _refuse("has FP8 weights but no FP8 activations")
    strategies = (weights.get("strategy"), inputs.get("strategy"))
    if strategies[0] == "block":
        return _blockwise(weights.get("block_structure"))
    if strategies[0] not in ("tensor", "channel") or strategies[1] not in ("tensor", "token"):
        _refuse(f"has scales by {strategies[0]!s:.20} and {strategies[1]!s:.20}")
    return Op.FP8_TENSOR if strategies == ("tensor", "tensor") else Op.FP8_ROW


def _blockwise(block: object) -> Op:
    return Op.FP8_BLOCK if block in ([128, 128], "128x128") else _refuse(f"has scale blocks of {block!s:.40}")


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise InputError(f"{key:.60} must be a JSON object")
    return section


def _refuse(fact: str) -> NoReturn:
    raise InputError(f"the checkpoint {fact}, so no op follows from it; choose one with --op, such as --op bf16")
