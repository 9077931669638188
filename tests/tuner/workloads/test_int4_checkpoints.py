"""AWQ, GPTQ and compressed-tensors configs in `tuner shapes`, sweeps and estimates."""

import json

import pytest
import torch

from dispatch import int4
from tests.builders import H100, row, table
from tests.dispatch.integrations.swept_keys import planned_keys
from tests.tuner.workloads.model_configs import EXPERTS, saved
from tuner.workloads import from_model
from tuning_tables import Entry, InputError, Op, WeightKey
from tuning_tables.estimate import estimate
from tuning_tables.keys import CHAINED
from tuning_tables.rivals import HUMMING, MACHETE, engine_calls, raced_rivals

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
ZERO_POINTS, GROUPS_OF_64 = ("zero_points", 1), ("group_size", 64)
SIZES = {"hidden_size": 512, "intermediate_size": 640, "num_attention_heads": 4, "num_key_value_heads": 4}


def compressed(inputs=None, **weights):
    group = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group | {"input_activations": inputs}}}


def model(folder, scheme, **config):
    return saved(folder, quantization_config=scheme, **SIZES | config)


@pytest.mark.parametrize(
    ("scheme", "dims"),
    [
        (AWQ, (ZERO_POINTS,)),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 64}, (GROUPS_OF_64, ZERO_POINTS)),
        (GPTQ, ()),
        (GPTQ | {"group_size": -1, "desc_act": True}, ()),
        (compressed(actorder="weight"), ()),
        (compressed(group_size=64, symmetric=False), (GROUPS_OF_64, ZERO_POINTS)),
        (compressed(strategy="channel", group_size=None), ()),
    ],
)
@pytest.mark.parametrize(("dtype", "half"), [("bfloat16", "bf16"), ("float16", "fp16")])
def test_a_checkpoint_gives_its_grouping_and_the_op_of_its_dtype(tmp_path, scheme, dims, dtype, half):
    shapes = from_model(model(tmp_path, scheme, dtype=dtype), engine="vllm").shapes
    found = [(each.op, each.weight.dims, each.not_served) for each in shapes]
    assert found == [(f"int4_{half}", dims, "")] * 4 + [(half, (), "")]


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [
        (GPTQ | {"desc_act": True}, ("--engine", "sglang"), "int4 act-order layers are not served"),
        (AWQ | {"version": "gemv"}, (), "AWQ layers are not served"),
        (GPTQ | {"desc_act": True}, (), "int4 act-order layers are not served"),
        (GPTQ | {"sym": False}, (), "asymmetric GPTQ layers are not served in vllm"),
        (GPTQ | {"group_size": 256}, (), "int4 in groups of 256 layers"),
        (compressed(actorder="group"), (), "int4 act-order"),
        (compressed({"type": "float", "num_bits": 8}), (), "int4 with quantised activations"),
    ],
)
def test_layers_that_stay_with_the_engine_are_named(cli, tmp_path, scheme, options, cause):
    arguments = ("--model", model(tmp_path, scheme), *(options or ("--engine", "vllm")), "--json")
    listed, estimated = cli("shapes", *arguments), json.loads(cli("estimate", *arguments, "--m", 1).out)
    served = [each["label"] for each in json.loads(listed.out) if "not_served" not in each]
    assert (served, cause in listed.err) == (["head"], True)
    assert [each["timings"][0]["status"] for each in estimated["layers"] if each["label"] != "head"] == [
        "not served"
    ] * 4
    assert any(cause in note for note in estimated["notes"])


@pytest.mark.parametrize(
    ("device", "tp", "left", "cause"),
    [
        ("l40s", 1, ["qkv", "o", "gate_up", "down"], "any GPU but Hopper"),
        ("h100", 4, ["gate_up", "down"], "pads or refuses"),
    ],
)
def test_the_gpu_and_a_shards_shape_can_leave_layers_to_the_engine(tmp_path, device, tp, left, cause):
    result = estimate(from_model(model(tmp_path, GPTQ | {"group_size": -1}), engine="vllm", tp=tp), [], device, [1])
    assert [each.label for each in result.layers if each.timings[0].status == "not served"] == left
    assert any(cause in note and "Marlin" in note for note in result.notes)


@pytest.mark.parametrize(("engine", "group_size"), [("sglang", 128), ("sglang", 32), ("vllm", 32)])
def test_layers_that_the_engine_gives_to_marlin_are_swept_and_estimated_in_its_layout(tmp_path, engine, group_size):
    folder = model(tmp_path, AWQ | {"group_size": group_size})
    rival, *_ = rivals = [HUMMING, "vllm/marlin"] if engine == "vllm" else ["sglang/marlin"]
    keys = {key for key in planned_keys(folder, engine=engine) if key.op != "bf16"}
    assert sorted(key.op for key in keys) == ["gated_int4_marlin_bf16", *["int4_marlin_bf16"] * 4]
    for key in keys:
        assert (raced_rivals(engine, key, 1), engine_calls(engine, key, 90)) == (rivals, True)
        assert not engine_calls(engine, key, 89)
    rows = table(row(1, 64, 512, 512, "int4_marlin_bf16", dims=next(iter(keys)).dims, rivals_us={rival: 25.0}))
    result = estimate(from_model(folder, engine=engine), [Entry(rows, "user")], "h100", [64])
    statuses = [each.timings[0].status for each in result.layers][:4]
    assert statuses == ["untuned", "hit", "untuned", "untuned"]


def test_an_estimate_leaves_out_the_weights_that_vllm_pads_for_humming(tmp_path):
    folder = model(tmp_path, AWQ | {"group_size": 32}, intermediate_size=704)
    result = estimate(from_model(folder, engine="vllm"), [], "h100", [1])
    assert [each.label for each in result.layers if each.timings[0].status == "not served"] == ["gate_up", "down"]
    assert any("Humming" in note for note in result.notes)


def test_a_short_last_group_gets_the_key_of_the_weight_that_is_read(tmp_path):
    folder = model(tmp_path, GPTQ, intermediate_size=576)
    down = from_model(folder).shapes[3]
    assert down.weight == int4.quantize(torch.randn(down.n, down.k), 128).key
    assert [each.label for each in from_model(folder, engine="vllm").shapes if each.not_served] == ["down"]


def test_ranks_must_hold_whole_groups_of_the_checkpoints_own_size(tmp_path):
    assert from_model(model(tmp_path, AWQ | {"group_size": 64}), engine="vllm", tp=2).shapes[3].k == 320
    with pytest.raises(InputError, match="splits a scale block of 128"):
        from_model(model(tmp_path, AWQ), engine="vllm", tp=2)


def test_gptqs_rules_give_some_layers_another_format(tmp_path):
    rules = {"-:.*o_proj": {}, "+:.*down_proj": {"group_size": 64}, r".*\.0\.mlp\.(gate|up)_proj": {"bits": 8}}
    workload = from_model(model(tmp_path, GPTQ | {"dynamic": rules}), engine="vllm")
    assert {each.label: (each.op, each.group_size, each.count) for each in workload.shapes} == {
        "qkv": ("int4_bf16", None, 3),
        "o": ("bf16", None, 3),
        "gate_up": ("int4_bf16", None, 2),
        "down": ("int4_bf16", 64, 3),
        "head": ("bf16", None, 1),
    }
    assert workload.skipped == {"GPTQ layers are not served": 2}


def test_the_attention_of_a_model_with_int4_experts_is_tuned(tmp_path):
    keys = planned_keys(model(tmp_path, AWQ, **EXPERTS), engine="vllm")
    assert {key.shape for key in keys if key.op == "int4_bf16"} == {(1536, 512), (512, 512)}


def test_the_presets_sweep_has_the_chained_and_gated_rows_and_races_only_machete():
    keys = planned_keys("llama-8b-int4", engine="vllm")
    assert {key.dims for key in keys} == {(CHAINED,)}
    assert sorted(key.op for key in keys) == ["bf16", "gated_int4_bf16", *["int4_bf16"] * 4]
    for key in (key for key in keys if key.op != "bf16"):
        assert (raced_rivals("vllm", key, 1), raced_rivals("sglang", key, 1)) == ([MACHETE], [])
        assert [engine_calls(engine, key, H100.arch) for engine in ("vllm", "sglang")] == [True, False]
    assert not engine_calls("vllm", WeightKey(Op.INT4_BF16, 4096, 4096), 89)


@pytest.mark.parametrize(
    ("race", "status", "rival_us"),
    [
        ({MACHETE: 25.0}, "hit", 25),
        ({MACHETE: 5.0}, "slower", 5),
        ({"vllm": 25.0, "tensorwise": 25.0}, "untuned", None),
    ],
)
def test_an_estimate_counts_only_a_race_against_machete(tmp_path, race, status, rival_us):
    rows = table(row(1, 64, 512, 512, "int4_bf16", dims=(CHAINED, ZERO_POINTS), rivals_us=race))
    result = estimate(from_model(model(tmp_path, AWQ), engine="vllm"), [Entry(rows, "user")], "h100", [64])
    (timing,) = next(each for each in result.layers if each.label == "o").timings
    assert (timing.status, timing.rival_us if timing.measured else None) == (status, rival_us)
    assert ("512x512 --op int4_bf16 --dims zero_points=1" in result.command) == (status == "untuned")
