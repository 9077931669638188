"""The format of each weight of a checkpoint, and the ops that it is multiplied in."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from ..keys import DEFAULT_GROUP_SIZE, Dims, canonical_dims
from ..ops import Op
from ..weight_formats import GROUP_SIZES
from .config import ModelConfig, StoredWeight
from .layer_lists import LayerList, first_lists, layer_list

_WIDTH_IN_NAME = re.compile(r"16|[2-8]")
WHOLE_CHANNEL = -1
"""The group size of a weight that has one scale for each output channel."""


class CheckpointFormat(NamedTuple):
    """How a checkpoint stores a weight, and the op that each kind of caller multiplies it in."""

    name: str
    own: tuple[Op, ...] = ()
    """The ops that `dispatch.nn`'s layers use for it. With none, we have no kernel for the format."""
    vllm: Op | None = None
    sglang: Op | None = None
    lone_token: bool = False
    """Whether the weight has a single scale in vLLM, so that a step of one token has a single one on each side."""
    packed_bits: int | None = None
    """The bits of each weight, where the format's name does not give them."""
    group_size: int | None = None
    """How many weights of a row share a scale, or `WHOLE_CHANNEL`, where the checkpoint chooses that."""
    zero_points: bool = False
    marlin_experts: bool = False
    """Whether vLLM gives experts in this format to Marlin even on Hopper."""

    @property
    def dims(self) -> Dims:
        """The dimensions that its grouping adds to a weight's key."""
        size = None if self.group_size == WHOLE_CHANNEL else self.group_size
        return canonical_dims({"group_size": size, "zero_points": int(self.zero_points)})

    def stored_for(self, k: int) -> "CheckpointFormat":
        """Return the format in which `dispatch.int4` stores a weight. A short last group makes all groups smaller."""
        size = self.group_size and self.group_size != WHOLE_CHANNEL and math.gcd(self.group_size, k)
        return self._replace(group_size=size) if size in GROUP_SIZES else self

    @property
    def bits(self) -> int:
        """The bits of each weight. A format that names no width is taken to have 4, as most do."""
        named = _WIDTH_IN_NAME.search(self.name)
        return self.packed_bits or (int(named[0]) if named else 4)

    @property
    def has_fixed_input_scale(self) -> bool:
        """Whether the checkpoint stores one scale for the layer's input, so that an engine computes none."""
        return self.vllm is Op.FP8_TENSOR_FAST

    def ops(self, engine: str | None) -> tuple[Op, ...]:
        """Return the op that an engine calls for this format. With no engine, return those of every caller."""
        called = {"vllm": self.vllm, "sglang": self.sglang}
        return tuple(dict.fromkeys(filter(None, [called[engine]] if engine else [*self.own, *called.values()])))


# Both engines accumulate fast in CUTLASS. SGLang spreads a single scale over the channels first.
_ROW = CheckpointFormat("FP8", (Op.FP8_ROW,), Op.FP8_ROW_FAST, Op.FP8_ROW_FAST)
_STATIC = CheckpointFormat("FP8", (Op.FP8_TENSOR,), Op.FP8_TENSOR_FAST, Op.FP8_ROW_FAST)
_DYNAMIC = _ROW._replace(own=(Op.FP8_TENSOR, Op.FP8_ROW), lone_token=True)
_COMPRESSED_TENSOR = _STATIC._replace(sglang=Op.FP8_TENSOR)
"""Only in compressed-tensors checkpoints does SGLang leave the scale single, and then it calls torch."""


def format_for_op(op: Op) -> CheckpointFormat:
    """Return the checkpoint format that an op stands for, which says what op each engine calls in its place."""
    if not op.weight_format.in_engines:
        return CheckpointFormat(op.upper(), (op,))
    if op.weight_format.repacked:
        return CheckpointFormat(op.weight_format.title, (op,), op, op)
    return {Op.FP8_ROW: _ROW, Op.FP8_TENSOR: _STATIC}.get(op) or CheckpointFormat(op, (op,), op, op)


_NAMED = {
    "fbgemm_fp8": _ROW,
    "w8a8_fp8": _ROW,
    "fp8": _STATIC,
    "fp8_per_channel_per_token": _ROW,
    "fp8_pb_wo": format_for_op(Op.FP8_BLOCK),
    "mxfp8": format_for_op(Op.MXFP8),
    "mxfp4": format_for_op(Op.MXFP4),
}
"""Formats by `quant_method`, or by ModelOpt's `quant_algo`."""
ON_LOAD = {"fp8": _DYNAMIC}
"""The format that an engine gives a 16-bit checkpoint as it loads, by the value of its `--quantization`."""
_DTYPES = {"bfloat16": Op.BF16, "float16": Op.FP16, "half": Op.FP16}
_EXEMPT = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude", "llm_int8_skip_modules")
_MAX_GROUPS = 100
_EXPERTS_FORMAT = ("store_dtype", "expert_dtype", "routed_experts_quant_method")
"""Under any of these keys, an FP8 checkpoint may say that its routed experts are MXFP4."""

_Rules = list[tuple[LayerList, CheckpointFormat | None]]
"""Lists of layers, each with its format. A format of None means 16 bits."""


def half_op(config: ModelConfig, engine: str | None, quantised: bool) -> tuple[Op, str | None]:
    """Return the op of the weights that are not quantised, and a note if that op is a guess."""
    dtype = config.fields.get("dtype") or config.fields.get("torch_dtype")
    if op := _DTYPES.get(str(dtype).removeprefix("torch.")):
        return op, None
    fact = f"the checkpoint is stored as {dtype!s:.40}" if dtype else "the checkpoint names no dtype"
    if not engine and not quantised:
        raise InputError(f"{fact}, so no op follows from it; choose one with --op, such as --op bf16")
    op = Op.FP16 if engine == "sglang" and not quantised else Op.BF16  # what each engine casts fp32 to
    return op, f"{fact}, so {op} is a guess for its 16-bit layers"


def checkpoint_formats(
    config: ModelConfig, modelopt: Mapping[str, Any], weights: Sequence[StoredWeight]
) -> list[CheckpointFormat | None] | None:
    """Return each weight's format, with None for one that stays in 16 bits; or None if nothing is quantised.

    `modelopt` is the checkpoint's hf_quant_config.json, or empty.
    """
    scheme = _section(config.fields, "quantization_config") or _section(config.fields, "compression_config")
    sources = (_section(modelopt, "quantization"), _section(scheme, "quantization"), scheme)
    method = str(scheme.get("quant_method")).lower().replace("_tensors", "-tensors")
    exact = method == "compressed-tensors"
    if source := next((each for each in sources if each.get("quant_algo")), None):
        groups, rest = _modelopt(source)
    elif not scheme or method == "modelopt":  # only its KV cache is quantised
        return None
    elif exact:
        groups, rest = _by_groups(_section(scheme, "config_groups"))
    else:
        groups, rest = _overrides(method, scheme), _by_method(method, scheme)
    if len(groups) > _MAX_GROUPS:
        raise InputError(f"more groups of quantised layers than the limit of {_MAX_GROUPS}")
    exempt = [layer_list(each[key], key, exact=exact) for each in sources for key in _EXEMPT if each.get(key)]
    if skipped := [f"re:{rule[2:]}" for rule in _section(scheme, "dynamic") if rule.startswith("-:")]:  # GPTQ's
        exempt.append(layer_list(skipped, "dynamic"))
    rules: _Rules = [*((layers, None) for layers in exempt), *groups]
    of_experts = format_for_op(Op.MXFP4) if method == "fp8" and _has_mxfp4_experts(config, scheme) else rest
    places = zip(weights, first_lists([layers for layers, _ in rules], weights), strict=True)
    return [rules[at][1] if at is not None else of_experts if weight.experts else rest for weight, at in places]


def with_activations(form: CheckpointFormat, half: Op) -> CheckpointFormat:
    """Return a format for a model whose 16-bit layers have the op `half`. Only int4's ops depend on that."""
    if form.own != (Op.INT4_BF16,) or half is not Op.FP16:
        return form
    return form._replace(own=(Op.INT4_FP16,), vllm=form.vllm and Op.INT4_FP16, sglang=form.sglang and Op.INT4_FP16)


def _has_mxfp4_experts(config: ModelConfig, scheme: Mapping[str, Any]) -> bool:
    """Return whether an FP8 checkpoint's routed experts are MXFP4, as DeepSeek-V4's are by default."""
    named = [str(each[key]).lower() for each in (scheme, config.fields) for key in _EXPERTS_FORMAT if each.get(key)]
    return named[0] in ("fp4", "mxfp4") if named else config.kind.startswith("deepseek_v4")


def _named(name: object) -> CheckpointFormat:
    return _NAMED.get(str(name).lower()) or CheckpointFormat(f"{name!s:.40}".upper())


def _modelopt(source: Mapping[str, Any]) -> tuple[_Rules, CheckpointFormat | None]:
    """Return the rules, and the format of the layers that none of them names."""
    if not (layers := _section(source, "quantized_layers")):
        return [], _named(source["quant_algo"])
    groups: dict[CheckpointFormat, list[str]] = {}
    for name in layers:
        groups.setdefault(_named(_section(layers, name).get("quant_algo")), []).append(name)
    return [(layer_list(names, "quantized_layers"), form) for form, names in groups.items()], None


def _by_method(method: str, scheme: Mapping[str, Any]) -> CheckpointFormat:
    if method != "fp8":
        bits = 8 if scheme.get("load_in_8bit") else scheme.get("bits", scheme.get("w_bit"))
        if bits == 4 and (form := _awq_or_gptq(method, scheme)):
            return form
        return _named(method)._replace(packed_bits=bits if type(bits) is int and 0 < bits <= 16 else None)
    if block := scheme.get("weight_block_size"):
        return _blockwise(block)
    return _STATIC if scheme.get("activation_scheme") == "static" else _DYNAMIC


def _overrides(method: str, scheme: Mapping[str, Any]) -> _Rules:
    """Return the rules of GPTQ's `dynamic` that give some layers other settings, such as more bits."""
    rules, patterns = _section(scheme, "dynamic"), dict[CheckpointFormat, list[str]]()
    for rule in (each for each in rules if not each.startswith("-:")):
        form = _by_method(method, {**scheme, **_section(rules, rule)})
        patterns.setdefault(form, []).append(f"re:{rule.removeprefix('+:')}")
    return [(layer_list(each, "dynamic"), form) for form, each in patterns.items()]


def _awq_or_gptq(method: str, scheme: Mapping[str, Any]) -> CheckpointFormat | None:
    """Return the format of a 4-bit AWQ or GPTQ checkpoint, or None for another method or packing."""
    size = scheme.get("group_size", scheme.get("q_group_size", DEFAULT_GROUP_SIZE))
    packing = str(scheme.get("checkpoint_format") or scheme.get("version") or "gemm").lower()
    if method == "awq" and packing == "gemm" and scheme.get("zero_point", True):
        return _int4(size, zero_points=True)
    if method != "gptq" or packing in ("marlin", "bitblas"):
        return None
    form = _int4(size, zero_points=not scheme.get("sym", True), act_order=bool(scheme.get("desc_act")))
    # The engines give a GPTQ layer to Machete or Marlin only if it is symmetric.
    return form._replace(name="asymmetric GPTQ", vllm=None, sglang=None) if form.zero_points else form


def _int4(group_size: object, *, zero_points: bool, act_order: bool = False) -> CheckpointFormat:
    """Return the format of int4 weights with 16-bit activations. Act-order changes nothing in a whole channel."""
    if type(group_size) is not int or group_size not in (*GROUP_SIZES, WHOLE_CHANNEL):
        return CheckpointFormat(f"int4 in groups of {group_size!s:.20}")
    if act_order and group_size != WHOLE_CHANNEL:
        return CheckpointFormat("int4 act-order")
    return format_for_op(Op.INT4_BF16)._replace(group_size=group_size, zero_points=zero_points)


def _by_groups(groups: Mapping[str, Any]) -> tuple[_Rules, CheckpointFormat | None]:
    """Return the rules and default format of compressed-tensors. A group that names layers beats one for `Linear`."""
    named, rest = [], None
    for name in groups:
        group = _section(groups, name)
        targets = group.get("targets") or ["Linear"]
        named.append((layer_list(targets, "targets", exact=True), form := _compressed(group)))
        rest = rest or (form if "Linear" in targets else None)
    return named, rest


def _compressed(group: Mapping[str, Any]) -> CheckpointFormat | None:
    weights, inputs = _section(group, "weights"), _section(group, "input_activations")
    if not weights:
        return None
    kind = f"{weights.get('type')!s:.20}{weights.get('num_bits')!s:.20}"
    if kind in ("float8", "float4") and weights.get("group_size") == 32:
        return format_for_op(Op.MXFP8 if kind == "float8" else Op.MXFP4)
    if kind == "int4" and not inputs:
        size = WHOLE_CHANNEL if weights.get("strategy") == "channel" else weights.get("group_size")
        reorders = weights.get("actorder") in (True, "group", "dynamic")  # the other kinds store no permutation
        form = _int4(size, zero_points=not weights.get("symmetric", True), act_order=reorders)
        return form._replace(marlin_experts=form.zero_points and size != 32)
    if kind == "int4":
        return CheckpointFormat("int4 with quantised activations")
    if kind != "float8":
        return CheckpointFormat("NVFP4" if kind == "float4" else kind)
    if (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
        return CheckpointFormat("FP8 with 16-bit activations")
    strategies = (weights.get("strategy"), inputs.get("strategy"))
    if strategies[0] == "block":
        return _blockwise(weights.get("block_structure"))
    if strategies[0] not in ("tensor", "channel") or strategies[1] not in ("tensor", "token"):
        return CheckpointFormat(f"FP8 with scales by {strategies[0]!s:.20} and {strategies[1]!s:.20}")
    if strategies[0] == "tensor":
        return _COMPRESSED_TENSOR if strategies[1] == "tensor" else _ROW._replace(lone_token=True)
    return _ROW


def _blockwise(block: object) -> CheckpointFormat:
    if block in ([128, 128], "128x128"):
        return format_for_op(Op.FP8_BLOCK)
    return CheckpointFormat(f"FP8 in blocks of {block!s:.40}")


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise InputError(f"{key:.60} must be a JSON object")
    return section
