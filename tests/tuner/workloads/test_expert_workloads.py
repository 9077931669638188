"""Layers of experts in models, shape lists, misses and the options of commands."""

import json
import shlex

import pandas as pd
import pytest

from tests.tuner.workloads.model_configs import BLOCK, EXPERTS, LATENT, compressed, saved
from tuner.cli.workload_options import WorkloadOptions
from tuner.sweep.moe_backends import for_backends
from tuner.workloads import from_file, from_misses, from_model
from tuning_tables import KNOWN_LIMITS, InputError, Op
from tuning_tables.keys import parse_dims
from tuning_tables.miss_file import append_misses
from tuning_tables.misses import Miss
from tuning_tables.models.presets import PRESETS
from tuning_tables.workload import tunable

SIZES = {"device": "h100", "m": 16, "n": 768, "k": 512}
EVERY_KIND = [
    Miss(**SIZES, op="fp8_row_fast", count=1),
    Miss(**SIZES, op="fp8_row_fast", count=2, chained=1),
    Miss(**SIZES, op="gated_fp8_row_fast", count=4),
    Miss(**SIZES, op="gated_fp8_row_fast", count=8, chained=1),
    Miss(**SIZES, op="lora_fp8_row_fast", count=16, loras=4, lora_rank=16, lora_slices=3),
    Miss(**SIZES, op="moe_fp8_row_fast", count=32, experts=8, top_k=2),
    Miss(**SIZES, op="moe_fp8_row_fast", count=64, experts=8, top_k=2, engine="vllm"),
]


def layers(model, **options):
    return {str(each.weight): each.count for each in from_model(model, **options).shapes if each.op.has_experts}


@pytest.mark.parametrize("engine", [None, "vllm"])
@pytest.mark.parametrize(
    ("preset", "layer", "count"),
    [
        ("qwen3-30b-a3b-fp8", "moe_fp8_block N=768 K=2048 experts=128 top_k=8", 48),
        ("qwen3-30b-a3b-bf16", "moe_bf16 N=768 K=2048 experts=128 top_k=8", 48),
        ("qwen3-235b-fp8", "moe_fp8_block N=384 K=4096 experts=128 top_k=8", 94),
        ("deepseek-v3", "moe_fp8_block N=256 K=7168 experts=256 top_k=8", 58),
        ("mixtral-8x7b-fp8", "moe_fp8_tensor_fast N=7168 K=4096 experts=8 top_k=2", 32),
        ("mixtral-8x7b-bf16", "moe_bf16 N=7168 K=4096 experts=8 top_k=2", 32),
        ("gpt-oss-20b", "moe_mxfp4 N=2880 K=2880 experts=32 top_k=4", 24),
        ("gpt-oss-120b", "moe_mxfp4 N=2880 K=2880 experts=128 top_k=4", 36),
    ],
)
def test_a_preset_has_one_layer_of_experts_and_no_single_ones(preset, layer, count, engine):
    assert layers(preset, engine=engine) == {layer: count}
    assert not any(each.is_one_expert for each in from_model(preset, engine=engine).shapes)


def test_sglang_routes_every_token_to_deepseeks_shared_expert_unless_experts_are_spread():
    def shared(**options):
        return [each.n for each in from_model("deepseek-v3", **options).shapes if each.label == "shared expert gate_up"]

    assert layers("deepseek-v3", engine="sglang") == {"moe_fp8_block N=256 K=7168 experts=257 top_k=9": 58}
    assert (shared(engine="sglang"), shared(engine="sglang", ep=8), shared(engine="vllm")) == ([], [512], [512])


@pytest.mark.parametrize(("engine", "routing"), [("sglang", (257, 9)), ("vllm", (256, 8)), (None, (256, 8))])
@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ("moe_fp8_block", ["moe_fp8_block"]),
        ("fp8_block moe_fp8_block", ["moe_fp8_block"]),
        ("moe_bf16 moe_fp8_block", ["moe_bf16", "moe_fp8_block"]),
        ("bf16 fp8_block", ["moe_bf16", "moe_fp8_block"]),
        ("gated_bf16 moe_fp8_block", ["moe_fp8_block"]),
    ],
)
def test_each_chosen_op_has_the_layer_of_experts_that_the_engine_runs(engine, routing, ops, expected):
    workload = from_model("deepseek-v3", engine=engine, ops=[Op(op) for op in ops.split()])
    found = [(each.op, each.experts, each.top_k, each.count) for each in workload.shapes if each.experts]
    assert (found, dict(workload.skipped)) == ([(op, *routing, 58) for op in expected], {})


@pytest.mark.parametrize(("ep", "labels"), [(1, ["gate_up"]), (8, ["gate_up", "shared expert gate_up"])])
def test_a_gated_op_leaves_out_a_shared_expert_that_sglang_fuses(ep, labels):
    shapes = from_model("deepseek-v3", engine="sglang", ep=ep, ops=[Op.GATED_FP8_BLOCK]).shapes
    assert [each.label for each in shapes] == labels


DEEPSEEK = LATENT | {"model_type": "deepseek_v3", "n_routed_experts": 256, "n_shared_experts": 1}
DEEPSEEK |= {"first_k_dense_replace": 0, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
QWEN_NEXT = EXPERTS | {"model_type": "qwen3_next", "layer_types": ["full_attention"] * 3}
QWEN_NEXT |= {"shared_expert_intermediate_size": 384}


@pytest.mark.parametrize(
    ("architecture", "config", "ep", "routing"),
    [
        ("DeepseekV3", DEEPSEEK, 1, (257, 9, 257)),
        ("DeepseekV3", DEEPSEEK, 2, (128, 8, 256)),
        ("DeepseekV3", DEEPSEEK | {"n_routed_experts": 384}, 1, (384, 8, 384)),
        ("DeepseekV3", DEEPSEEK | {"n_shared_experts": 2}, 1, (256, 8, 256)),
        ("DeepseekV3", DEEPSEEK | {"quantization_config": compressed(ignore=["re:.*shared.*up"])}, 1, (256, 8, 256)),
        ("DeepseekV32", DEEPSEEK, 1, (256, 8, 256)),
        ("Glm4Moe", DEEPSEEK | {"n_routed_experts": 160}, 1, (161, 9, 161)),
        ("Glm4MoeLite", DEEPSEEK | {"n_routed_experts": 64}, 1, (65, 9, 65)),
        ("Qwen3Next", QWEN_NEXT, 1, (13, 3, 13)),
        ("Qwen3Next", QWEN_NEXT, 2, (7, 3, 13)),
        ("Qwen3Next", QWEN_NEXT | {"shared_expert_intermediate_size": 768}, 1, (12, 2, 12)),
    ],
)
def test_shared_experts_join_the_routed_ones_just_where_sglang_does_it(tmp_path, architecture, config, ep, routing):
    model = saved(tmp_path, architectures=[f"{architecture}ForCausalLM"], **config)
    shapes = from_model(model, engine="sglang", tp=ep, ep=ep).shapes
    assert [(each.experts, each.top_k, each.global_experts or each.experts) for each in shapes if each.experts] == [
        routing
    ]
    assert any(each.label == "shared expert down" for each in shapes) == (routing[1] == config["num_experts_per_tok"])


@pytest.mark.parametrize(
    ("model", "engine", "served"),
    [("deepseek-v3", "sglang", False), ("deepseek-v3", "vllm", True), ("qwen3-30b-a3b-fp8", "sglang", True)],
)
def test_a_router_that_the_plugin_never_sees_is_not_tuned(model, engine, served):
    assert any(each.label == "router" for each in tunable(from_model(model, engine=engine)).shapes) == served


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
@pytest.mark.parametrize(
    ("scheme", "op"),
    [
        (compressed(), "moe_fp8_row_fast"),
        (compressed("tensor", "tensor"), "moe_fp8_tensor_fast"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "moe_fp8_tensor_fast"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "moe_fp8_tensor_fast"),
        (BLOCK, "moe_fp8_block"),
    ],
)
def test_the_op_of_experts_follows_their_weights_scales(tmp_path, scheme, op, engine):
    model = saved(tmp_path, quantization_config=scheme, **EXPERTS)
    assert layers(model, engine=engine) == {f"{op} N=384 K=256 experts=12 top_k=2": 3}


def test_each_layer_has_its_own_format(tmp_path):
    scheme = BLOCK | {"modules_to_not_convert": ["model.layers.0.mlp.experts"]}
    found = layers(saved(tmp_path, quantization_config=scheme, **EXPERTS), engine="vllm")
    assert {name.split()[0]: count for name, count in found.items()} == {"moe_bf16": 1, "moe_fp8_block": 2}


def test_op_gives_experts_their_form_of_it_or_chooses_them_alone(tmp_path):
    model = saved(tmp_path, **EXPERTS)
    assert layers(model, ops=[Op.FP8_ROW, Op.FP8_ROW_FAST]) == {"moe_fp8_row_fast N=384 K=256 experts=12 top_k=2": 3}
    assert [each.label for each in from_model(model, ops=[Op.MOE_FP16]).shapes] == ["experts"]
    assert list(layers(model, ops=[Op.GROUPED_BF16])) == [
        "grouped_bf16 N=768 K=256 experts=12",
        "grouped_bf16 N=256 K=384 experts=12",
    ]
    with pytest.raises(InputError, match="--op moe_bf16 goes with a model that has experts"):
        from_model("llama-8b-bf16", ops=[Op.MOE_BF16])


@pytest.mark.parametrize("engine", [(), ("--engine", "vllm")])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gpt_oss"}, "biases and a clamped SwiGLU"),
        ({"swiglu_limit": 10.0}, "SwiGLU is clamped"),
        ({"hidden_act": "relu2"}, "activation is 'relu2'"),
        ({"num_experts_per_tok": None}, "no num_experts_per_tok"),
        ({"num_experts_per_tok": 13}, "top_k must be"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "MXFP4"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ layers are not served"),
        ({"quantization_config": BLOCK | {"modules_to_not_convert": ["down_proj"]}}, "different formats"),
        (
            {"model_type": "nemotron_h", "hybrid_override_pattern": "E*E", "moe_shared_expert_intermediate_size": 64},
            "no gate",
        ),
    ],
)
def test_experts_that_cannot_be_served_are_named(cli, tmp_path, config, cause, engine):
    status, out, err = cli("shapes", "--model", saved(tmp_path, **EXPERTS | config), *engine, "--json")
    assert (status, [each for each in json.loads(out) if each["op"].startswith("moe")]) == (0, [])
    assert cause in err


def test_gpt_osss_experts_are_padded_as_in_each_engine_and_only_our_kernels_are_tuned_for_them(tmp_path):
    model = saved(tmp_path, **PRESETS["gpt-oss-20b"].config | {"swiglu_limit": 7.0, "num_key_value_heads": 8})
    assert layers(model, engine="vllm", tp=2) == {"moe_mxfp4 N=1472 K=2880 experts=32 top_k=4": 24}
    assert layers(model, engine="sglang") == {"moe_mxfp4_marlin N=2944 K=3072 experts=32 top_k=4": 24}
    assert layers(model, engine="sglang", tp=4) == {"moe_mxfp4_marlin N=768 K=3072 experts=32 top_k=4": 24}
    assert layers(model, engine="sglang", ops=[Op.MOE_MXFP4]) == {"moe_mxfp4 N=2880 K=2880 experts=32 top_k=4": 24}
    workload = from_model(model, engine="vllm", ops=[Op.MOE_MXFP4])
    assert (len(workload.shapes), dict(workload.skipped)) == (1, {})
    assert for_backends(workload, [], KNOWN_LIMITS["l40s"]).shapes == workload.shapes
    with pytest.raises(InputError, match="needs a workload with a layer of experts"):
        for_backends(workload, ["vllm_moe"], KNOWN_LIMITS["l40s"])


def test_int4_experts_are_a_layer_with_its_grouping_where_our_kernels_read_the_engines_tensors(tmp_path):
    preset, awq = PRESETS["qwen3-30b-a3b-int4"].config, {"quant_method": "awq", "bits": 4, "group_size": 64}
    assert layers(saved(tmp_path, **preset), engine="vllm") == {"moe_int4_bf16 N=768 K=2048 experts=128 top_k=8": 48}
    model = saved(tmp_path, **preset | {"quantization_config": awq, "dtype": "float16"})
    served = {"moe_int4_fp16 N=384 K=2048 experts=128 group_size=64 top_k=8 zero_points=1": 48}
    assert layers(model, engine="vllm", tp=2) == layers(model, engine="sglang", tp=2) == served
    for options, cause in (
        ({"engine": "vllm", "tp": 4}, "N to be a multiple of 128"),
        ({"engine": "sglang", "tp": 4}, "N to be a multiple of 128"),
    ):
        experts = [each for each in from_model(model, **options).shapes if each.experts]
        assert experts and all(cause in each.not_served for each in experts)


def test_with_no_engine_each_expert_is_still_listed_and_the_listing_reads_back(cli, tmp_path):
    model = saved(tmp_path, **EXPERTS)
    (listing := tmp_path / "shapes.json").write_text(cli("shapes", "--model", model, "--ep", 2, "--json").out)
    by_label = {each["label"]: each for each in json.loads(listing.read_text())}
    assert [by_label["expert down"][name] for name in ("op", "n", "k", "count")] == ["bf16", 256, 384, 18]
    listed, made = from_file(listing).shapes, from_model(model, ep=2).shapes
    assert [(each.weight, each.count) for each in listed] == [(each.weight, each.count) for each in made]
    assert not layers(model, unfused=True)


def test_a_table_names_a_layer_in_columns(tmp_path):
    rows = ["Op,M,N,K,Experts,Top-K,Global experts", "moe_bf16,4,128,256,8,2,8", "moe_bf16,4,128,256,4,2,"]
    (path := tmp_path / "list.csv").write_text("\n".join([*rows, "moe_bf16,4,128,256,,,", "fp8_row,4,128,256,8,2,\n"]))
    workload = tunable(from_file(path))
    assert [each.weight.dims for each in workload.shapes] == [
        (("experts", 8), ("top_k", 2)),
        (("experts", 4), ("top_k", 2)),
        (),
    ]
    assert "needs experts and top_k" in next(iter(workload.skipped))
    assert [each.op for each in from_file(path, ops=[Op.MOE_FP8_BLOCK, Op.FP8_BLOCK]).shapes] == [Op.FP8_BLOCK]


@pytest.mark.parametrize("command", ["shapes", "misses"])
@pytest.mark.parametrize("form", ["json", "csv", "parquet"])
def test_a_listing_of_every_kind_of_weight_reads_back(cli, tmp_path, command, form):
    append_misses(tmp_path / "misses.jsonl", EVERY_KIND)
    (listing := tmp_path / "listing").write_text(cli(command, tmp_path / "misses.jsonl", "--json").out)
    if form != "json":
        getattr(pd.read_json(listing), f"to_{form}")(listing, index=False)
    found = {each.weight: each.count for each in from_file(listing).shapes}
    assert found == {miss.weight: miss.count for miss in EVERY_KIND}


@pytest.mark.parametrize(
    ("op", "counts"),
    [("fp8_row", [1, 2]), ("gated_fp8_row", [4, 8]), ("lora_fp8_block", [16]), ("moe_fp8_block", [32, 64])],
)
def test_op_changes_the_scales_of_a_miss_and_never_its_call(op, counts):
    shapes = tunable(from_misses(EVERY_KIND, ops=[Op(op)])).shapes
    assert [(each.op, each.count) for each in shapes] == [(op, count) for count in counts]


def test_a_table_with_no_op_gives_each_op_its_own_columns(tmp_path):
    (path := tmp_path / "list.csv").write_text("M,N,K,experts,top_k,loras,lora_rank\n4,128,256,8,2,4,16\n")
    shapes = from_file(path, ops=[Op.BF16, Op.MOE_BF16, Op.LORA_BF16]).shapes
    assert [(dict(each.weight.dims), each.is_one_expert) for each in shapes] == [
        ({}, False),
        ({"experts": 8, "top_k": 2}, False),
        ({"lora_rank": 16, "loras": 4}, False),
    ]


@pytest.mark.parametrize(("last", "ops"), [("bf16,4,128,256,,", ["moe_bf16", "bf16"]), ("bf16,4,128,25", ["moe_bf16"])])
def test_a_last_line_with_empty_dimensions_is_not_cut_short(tmp_path, last, ops):
    (path := tmp_path / "list.csv").write_text(f"op,M,N,K,experts,top_k\nmoe_bf16,4,128,256,8,2\n{last}")
    assert [each.op for each in from_file(path).shapes] == ops


def test_a_gated_op_leaves_experts_alone():
    assert [each.label for each in from_model("deepseek-v3", ops=[Op.GATED_FP8_BLOCK]).shapes] == [
        "gate_up",
        "shared expert gate_up",
    ]
    for model, unfused in (("qwen3-30b-a3b-bf16", False), ("llama-8b-bf16", True)):
        with pytest.raises(InputError, match="needs a fused gate-up weight"):
            from_model(model, ops=[Op.GATED_BF16], unfused=unfused)


def test_a_miss_and_its_cure_name_the_same_layer():
    miss = Miss(device="h100", op="moe_fp8_block", m=5, n=768, k=2048, experts=32, top_k=8, global_experts=128)
    options = dict(zip(*[iter(shlex.split(miss.cure)[2:])] * 2, strict=True))
    named = {"weight": [options["--weight"]], "op": [options["--op"]], "dims": options["--dims"]}
    (cured,) = WorkloadOptions(**named).load().shapes
    assert cured.weight == from_misses([miss]).shapes[0].weight == miss.weight
    assert not from_misses([Miss(device="h100", op="bf16", m=5, n=768, k=2048, experts=32)]).shapes


@pytest.mark.parametrize("text", ["top_k=2,experts=8", " Experts = 8, top-k=2,", "experts=8 top_k=2 global_experts=8"])
def test_dims_are_read_as_people_write_them(text):
    assert parse_dims(text) == (("experts", 8), ("top_k", 2))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lookup 1 128 256 --op moe_bf16", "--dims experts=8,top_k=2"),
        ("lookup 1 128 256 --op bf16 --dims experts=8", "leave --dims out"),
        ("lookup 1 128 256 --op moe_bf16 --dims experts=8,top_k=9", "top_k must be"),
        ("lookup 1 128 256 --op moe_bf16 --dims experts=many,top_k=2", "check experts"),
        ("lookup 1 128 256 --op moe_bf16 --dims experts=8,topk=2", "check topk"),
        ("sweep --weight 128x256 --op moe_bf16 --dims experts=8,experts=4,top_k=2", "each once"),
        ("sweep --weight 128x256 --op moe_bf16 --dims experts=8,top_k=2,engine=other", "unknown engine"),
        ("sweep --weight 128x256 --op grouped_bf16", "--dims experts=8"),
        ("sweep --model deepseek-v3 --dims experts=8,top_k=2", "--dims goes with --weight"),
        ("bench --dims experts=8,top_k=2", "name one workload"),
    ],
)
def test_bad_dims_get_one_error(cli, words, cause):
    status, _, err = cli(*words.split())
    assert (status, cause in err) == (2, True), err


@pytest.mark.parametrize(
    ("rows", "ops"), [("op,M,N,K\nmoe_bf16,4,128,256\n", ()), ("M,N,K\n4,128,256\n", ("--op", "moe_bf16"))]
)
def test_an_expert_op_with_no_dimensions_is_named_and_not_listed(cli, tmp_path, rows, ops):
    (path := tmp_path / "list.csv").write_text(rows)
    _, out, err = cli("shapes", path, *ops, "--json")
    assert (json.loads(out), "moe_bf16 needs experts and top_k" in err) == ([], True)


@pytest.mark.parametrize("typo", ["moe_bf61", "meo_bf16", "moe_fp8", "fp8_rwo", "bf61", "bff16", "lora_int8"])
def test_a_mistyped_op_is_refused_with_its_line(tmp_path, typo):
    (path := tmp_path / "list.csv").write_text(f"op,M,N,K\nbf16,4,128,256\n{typo},4,128,256\n")
    with pytest.raises(InputError, match=f"line 3: unknown op {typo};"):
        from_file(path, ops=[Op.BF16])


def test_a_layers_name_or_another_format_in_the_op_column_is_no_typo(tmp_path):
    names = ("moe_gate", "gated_mlp", "lora_A", "fc1", "w13", "mxfp6", "fp8_e5m2")
    (path := tmp_path / "list.csv").write_text("op,M,N,K\n" + "".join(f"{name},4,128,256\n" for name in names))
    workload = from_file(path, ops=[Op.BF16])
    assert ([each.count for each in workload.shapes], {*workload.skipped}) == ([4], {"w13", "mxfp6", "fp8_e5m2"})


def test_a_layer_of_experts_with_no_op_is_not_advised_a_dense_one(tmp_path):
    (path := tmp_path / "list.csv").write_text("op,M,N,K,experts,top_k\nbf16,4,64,64,,\nmixture,4,128,256,8,2\n")
    with pytest.raises(InputError, match=r"no dtype for N=128 K=256 experts=8 top_k=2; .*--op moe_bf16"):
        from_file(path)
