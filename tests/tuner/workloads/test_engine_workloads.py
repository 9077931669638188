"""The ops and shapes of quantised and expert-parallel checkpoints, with and without an engine."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.tuner.workloads.model_configs import BLOCK, EXPERTS, LATENT, compressed, saved
from tuner.workloads import from_model
from tuning_tables import InputError, Op, find_table
from tuning_tables.workload import tunable


def layers(folder, scheme, engine="vllm", **config):
    workload = from_model(saved(folder, quantization_config=scheme, **config), engine=engine)
    return {(each.label, each.op): each.count for each in workload.shapes}


@pytest.mark.parametrize(
    ("scheme", "vllm", "sglang", "own"),
    [
        (compressed(), "fp8_row_fast", "fp8_row_fast", {"fp8_row"}),
        (compressed("tensor", "tensor"), "fp8_tensor_fast", "fp8_tensor", {"fp8_tensor"}),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_tensor_fast", "fp8_row_fast", {"fp8_tensor"}),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8_tensor_fast", "fp8_row_fast", {"fp8_tensor"}),
        (BLOCK, "fp8_block", "fp8_block", set()),
    ],
)
def test_an_engine_picks_the_op_and_no_engine_serves_them_all(tmp_path, scheme, vllm, sglang, own):
    for engine, op in (("vllm", vllm), ("sglang", sglang)):
        assert layers(tmp_path, scheme, engine) == {(name, op): 3 for name in ("qkv", "o", "gate_up", "down")} | {
            ("head", "bf16"): 1
        }
    assert {op for _, op in layers(tmp_path, scheme, None)} == {vllm, sglang, "bf16", *own}


def test_a_lone_token_with_one_weight_scale_is_a_gemm_by_tensor(tmp_path):
    workload = from_model(saved(tmp_path, quantization_config={"quant_method": "fp8"}), engine="vllm")
    assert [(each.op, each.m) for each in workload.shapes if each.label == "o"] == [
        ("fp8_row_fast", None),
        ("fp8_tensor_fast", 1),
    ]


def test_engine_goes_with_presets_ops_and_lists(cli):
    def ops(*arguments):
        return [each["op"] for each in json.loads(cli(*arguments, "--json").out)]

    assert ops("shapes", "--model", "llama-8b-fp8", "--engine", "vLLM") == ["fp8_row_fast"] * 4 + ["bf16"]
    assert (
        ops("shapes", "--model", "llama-8b-bf16", "--op", "fp8_row,fp8_tensor", "--engine", "sglang")
        == ["fp8_row_fast"] * 4
    )
    for wrong in (("--engine", "tgi"), ("--engine", "vllm", "--unfused"), ("--ep", 2), ("--ep", 0)):
        assert cli("shapes", "--model", "llama-8b-fp8", *wrong)[:2] == (2, "")


def test_a_sweep_for_an_engine_writes_its_op(cli, tmp_path):
    arguments = ("--weight", "4096x4096", "--op", "fp8_row", "--m", 1, "--trials", 2, "--out", tmp_path, "--json")
    report = json.loads(cli("sweep", *arguments, "--engine", "vllm").out)
    assert {row.op for row in find_table(report["path"]).table.rows} == {"fp8_row_fast"}


@pytest.mark.parametrize(
    ("scheme", "wide"),
    [
        (compressed(ignore=["re:.*self_attn.*"]), {"qkv": 3, "o": 3}),
        (compressed(ignore=["model.layers.0.mlp.down_proj", "model.layers.1"]), {"down": 1}),
        (compressed(targets=["re:.*(gate|up|down|o)_proj$"]), {"qkv": 3}),
        (
            BLOCK | {"ignored_layers": ["model.layers.1", "model.layers.0.mlp.gate"]},
            dict.fromkeys(("qkv", "o", "gate_up", "down"), 1),
        ),
        (BLOCK | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, {"qkv": 3, "o": 3}),
        (BLOCK | {"modules_to_not_convert": ["o_proj", "model.visual.layers.0.mlp.down_proj"]}, {"o": 3}),
        (BLOCK | {"modules_to_not_convert": ["model.language_model.layers.2.self_attn.qkv_proj"]}, {"qkv": 1}),
        (BLOCK | {"modules_to_not_convert": [".*down_proj", r"model\.layers\.[01]\..*o_proj"]}, {"down": 3, "o": 2}),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.2.mlp*"]}, {"gate_up": 1, "down": 1}),
    ],
)
def test_listed_layers_stay_in_16_bits(tmp_path, scheme, wide):
    assert {label: count for (label, op), count in layers(tmp_path, scheme).items() if op == "bf16"} == wide | {
        "head": 1
    }


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"quant_algo": "NVFP4"}, "NVFP4"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}},
            "int8",
        ),
    ],
)
def test_a_format_without_a_kernel_is_named(cli, tmp_path, scheme, name):
    model = saved(tmp_path, quantization_config=scheme | {"ignore": ["re:.*o_proj"]})
    status, out, err = cli("shapes", "--model", model, "--json")
    assert (status, [each["label"] for each in json.loads(out)]) == (0, ["o", "head"])
    assert err == f"skipped 18 that cannot be tuned: {name} layers are not served\n"


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("re:(", "in ignore is no regular expression"),
        (7, "ignore must be a list"),
        ("re:((a{999}){999}){999}", "ignore and targets take more than the limit of 1 s or 256 MB"),
        ("re:(?x)a{9 9 9 9 9 9 9 9}", "ignore and targets take more than the limit"),
        (r"re:(.|\w|\D)*\1\d\d\d", "ignore and targets take more than the limit"),
    ],
)
def test_a_bad_or_costly_pattern_is_refused(tmp_path, monkeypatch, pattern, cause):
    monkeypatch.setattr("tuning_tables.models.layer_lists._CPU_SECONDS", 1)
    with pytest.raises(InputError, match=cause):
        layers(tmp_path, compressed(ignore=[pattern]))


def test_a_pattern_is_never_compiled_in_the_callers_process(tmp_path, monkeypatch):
    monkeypatch.setattr("regex.compile", None)
    assert layers(tmp_path, compressed(ignore=["re:a{1000}", r"re:^(?!.*self_attn).*down"]))["down", "bf16"] == 3


def test_experts_are_spread_and_split(tmp_path):
    def experts(**options):
        (shape,) = (each for each in from_model(saved(tmp_path, **EXPERTS), **options).shapes if each.op.is_moe)
        return shape.count, str(shape.weight)

    assert experts(tp=4) == (3, "moe_bf16 N=96 K=256 experts=12 top_k=2")
    assert experts(tp=4, ep=4) == experts(ep=4) == (3, "moe_bf16 N=384 K=256 experts=3 global_experts=12 top_k=2")
    assert experts(tp=4, ep=2, engine="sglang") == (3, "moe_bf16 N=192 K=256 experts=6 global_experts=12 top_k=2")
    assert experts(tp=8, ep=8, redundant_experts=4) == (3, "moe_bf16 N=384 K=256 experts=2 global_experts=16 top_k=2")


@pytest.mark.parametrize("op", ["moe_bf16", "grouped_bf16"])
def test_an_uneven_split_in_vllm_has_both_counts_of_experts(tmp_path, op):
    shapes = from_model(saved(tmp_path, **EXPERTS), tp=8, ep=8, engine="vllm", ops=[Op(op)]).shapes
    assert {(each.experts, each.count) for each in shapes} == {(2, 3), (1, 3)}


@pytest.mark.parametrize(
    ("scheme", "config"),
    [
        ({"store_dtype": "mxfp4"}, {}),
        ({"expert_dtype": "fp4"}, {}),
        ({"routed_experts_quant_method": "mxfp4"}, {}),
        ({}, {"expert_dtype": "fp4"}),
    ],
)
def test_an_fp8_checkpoint_may_store_its_experts_in_mxfp4(tmp_path, scheme, config):
    model = saved(tmp_path, quantization_config=BLOCK | scheme, **EXPERTS | config)
    workload = from_model(model, engine="vllm")
    assert {each.op for each in workload.shapes} == {"fp8_block", "bf16"}
    assert workload.skipped == {"MXFP4 layers are not served in vllm": 3 * 3 * 12}
    assert {each.op for each in from_model(model).shapes if each.experts} == {"mxfp4"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, r"192 .* splits a scale block of 128; use expert parallelism \(--tp 2 --ep 2\), or --tp 1$"),
        ({"tp": 4, "ep": 2, "engine": "vllm"}, "vLLM .*--tp 4 --ep 4"),
        ({"tp": 8, "ep": 8, "engine": "sglang"}, "does not divide the 12 experts; use --tp 1 without --ep"),
        ({"ep": 3, "redundant_experts": 1, "engine": "vllm"}, "13 experts, of which 1 are redundant"),
        ({"tp": 2, "ep": 3}, "--ep 3 must divide --tp 2"),
    ],
)
def test_a_split_that_an_engine_refuses_says_what_to_use(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        from_model(saved(tmp_path, quantization_config=BLOCK, **EXPERTS), **options)


def test_a_sweep_for_an_engine_has_the_router_and_whole_layers_of_experts(tmp_path):
    folder = saved(tmp_path, quantization_config=BLOCK, **EXPERTS | {"num_experts": 16})
    workload = tunable(from_model(folder, engine="vllm"))
    assert [(each.label, each.op) for each in workload.shapes] == [
        ("qkv", "fp8_block"),
        ("o", "fp8_block"),
        ("router", "bf16"),
        ("head", "bf16"),
        ("experts", "moe_fp8_block"),
    ]


def test_a_declared_architecture_counts_and_remote_code_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, **LATENT}
    known = from_model(saved(tmp_path, architectures=["DeepseekV3ForCausalLM"], **remote))
    guessed = from_model(saved(tmp_path, architectures=["OwnForCausalLM"], **remote))
    assert (known.shapes, known.notes) == (guessed.shapes, ())
    assert "a guess" in guessed.notes[0]
    assert not (tmp_path / "ran").exists()


def test_an_unknown_model_is_read_from_its_tensors(tmp_path):
    shapes = {"attention.wqkv": (384, 256), "attention.wo": (256, 256), "novel": (48, 256)}
    shapes |= {f"moe.experts.{at}.{name}": (96, 256) for at in range(4) for name in ("w1", "w3")}
    tensors = {
        f"model.layers.{at}.{name}.weight": torch.zeros(shape) for name, shape in shapes.items() for at in (0, 9)
    }
    tensors = {
        name: each.to(torch.bfloat16 if ".wo." in name else torch.float8_e4m3fn) for name, each in tensors.items()
    }
    save_file(tensors | {"vision.layers.0.fc1.weight": torch.zeros(8, 8)}, tmp_path / "model.safetensors")
    workload = from_model(saved(tmp_path, model_type="own", quantization_config=compressed()), tp=2, engine="vllm")
    assert {each.label: (each.op, each.n, each.k, each.count) for each in workload.shapes} == {
        "qkv": ("fp8_row_fast", 192, 256, 1),
        "o": ("bf16", 256, 128, 1),
        "novel": ("fp8_row_fast", 48, 256, 1),
        "expert gate_up": ("fp8_row_fast", 96, 256, 4),
        "head": ("bf16", 512, 256, 1),
    }
    assert workload.notes[-1].endswith("whole and unfused: novel")


def test_the_common_families_need_no_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert not from_model(saved(tmp_path, **EXPERTS)).notes


def test_a_checkpoint_that_the_engine_quantises_has_fp8_ops_but_for_its_head_and_routers(cli):
    model = ("--model", "qwen3-30b-a3b-bf16", "--quantization", "fp8")
    listed = json.loads(cli("shapes", *model, "--engine", "vllm", "--json").out)
    assert {(each["label"], each["op"], each.get("m")) for each in listed} == {
        *((label, "fp8_row_fast", None) for label in ("qkv", "o")),
        *((label, "fp8_tensor_fast", 1) for label in ("qkv", "o")),
        *((label, "bf16", None) for label in ("router", "head")),
        ("experts", "moe_fp8_tensor_fast", None),
    }
    assert json.loads(cli("estimate", *model, "--json").out)["command"].split()[2:6] == [*model]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model llama-8b-fp8 --quantization fp8", "already quantised"),
        ("--model llama-8b-bf16 --quantization awq", "takes fp8"),
        ("--model llama-8b-bf16 --quantization fp8 --op bf16", "does not go with --op"),
        ("--weight 8x16 --op bf16 --quantization fp8", "go with --model"),
        ("--from-misses file --quantization fp8", "a whole workload"),
    ],
)
def test_quantization_is_refused_where_it_would_mean_nothing(cli, arguments, cause):
    status, _, err = cli("sweep", *arguments.split())
    assert (status, cause in err) == (2, True)
