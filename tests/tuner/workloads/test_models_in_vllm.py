"""The shapes of many families, against the layers that vLLM's own model code builds."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import transformers
from transformers.models.auto import modeling_auto

from tuner.workloads import from_model
from tuner.workloads.verified_models import CHECKED_IN_VLLM
from tuning_tables import InputError, Op
from tuning_tables.families import Adapters
from tuning_tables.families.lora import MAX_SLICES
from tuning_tables.lora_workload import with_adapters
from tuning_tables.models.config import ModelConfig

LAYERS = {"num_hidden_layers": 6}
GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2, "moe_intermediate_size": 704}
STEP = {"architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5", "hidden_size": 1024, "vocab_size": 4096}
STEP |= {"num_hidden_layers": 3, "layer_types": ["full_attention"] + ["sliding_attention"] * 2, "sliding_window": 64}
STEP |= {"num_attention_heads": 8, "num_attention_groups": 2, "head_dim": 128, "use_head_wise_attn_gate": True}
STEP |= {"attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 12}}
STEP |= {"intermediate_size": 1536, "moe_intermediate_size": 256, "share_expert_dim": 384, "moe_layers_enum": "1,2"}
STEP |= {"moe_num_experts": 16, "moe_top_k": 4, "norm_expert_weight": True}
STEP |= {"use_moe_router_bias": True, "need_fp32_gate": True}
VISION = {"vision_config": {"depth": 1, "num_heads": 16, "hidden_size": 1024, "intermediate_size": 1024}}

# Each has its class's defaults and few layers. The other fields choose a variant, or are ones that only vLLM reads.
PLAIN = """
    llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 mixtral qwen2_moe qwen3_moe deepseek_v3 deepseek_v32
    glm_moe_dsa cohere cohere2 ernie4_5_moe exaone4 falcon_h1 glm4 gpt_oss granite granitemoe llama4_text ministral3
    qwen3_next gemma4_text qwen3_5_text qwen3_5_moe_text
"""
FAMILIES = {
    **dict.fromkeys(PLAIN.split(), LAYERS),
    "llama4_text/interleaved": LAYERS | {"interleave_moe_layer_step": 2},
    "gemma4_text/experts": LAYERS | GEMMA4,
    "gemma4_text/shared_kv": {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "use_double_wide_mlp": True},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "nemotron_h": {},
    "nemotron_h/latent": {"moe_latent_size": 1024},
    "nemotron_h/pattern": {"moe_latent_size": 1024, "hybrid_override_pattern": "M*E-M", "num_hidden_layers": 5},
    "glm4_moe": LAYERS | {"head_dim": 128},
    "glm4_moe_lite": LAYERS | {"first_k_dense_replace": 1},
    "minimax_m2": LAYERS | {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "step3p5": STEP,
    "qwen2_vl": {"text_config": LAYERS},
    "qwen2_5_vl": {"text_config": LAYERS} | VISION,
    "qwen3_vl": {"text_config": LAYERS} | VISION,
    "qwen3_vl_moe": {"text_config": LAYERS | {"norm_topk_prob": True, "head_dim": 128}} | VISION,
}
SPLITS = [(1, 1), (2, 1), (8, 1)]
CASES = [(name, *split) for name in FAMILIES for split in SPLITS] + [
    ("qwen3_moe", 8, 8),
    ("qwen2_moe", 2, 2),
    ("gpt_oss", 8, 8),
]
ONLY_LOADED = ("indexer.wk", "indexer.weights_proj")
"""vLLM loads these and then runs their fused form."""
WITHOUT_LORA, STORED_FUSED = ("gpt2", "step3p5"), ("phi3", "granitemoehybrid")
"""For the second kind, only the worker's log names the slices."""


def save(name, folder):
    kind = name.partition("/")[0]
    if "model_type" in FAMILIES[name]:  # a whole config, of a family that transformers builds only inside another
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(FAMILIES[name]))
        return str(folder / name)
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    fields = json.loads(json.dumps(FAMILIES[name]))
    transformers.AutoConfig.for_model(kind, architectures=[names[kind]], **fields).save_pretrained(folder / name)
    if "hybrid_override_pattern" in fields:  # as NVIDIA publishes it; transformers saves a list in its place
        config = json.loads((path := folder / name / "config.json").read_text())
        path.write_text(json.dumps({key: config[key] for key in config if key != "layers_block_type"} | FAMILIES[name]))
    return str(folder / name)


def test_every_family_that_is_called_checked_is_compared_here(tmp_path):
    configs = (json.loads(Path(save(name, tmp_path), "config.json").read_text()) for name in FAMILIES)
    assert {ModelConfig(config).kind for config in configs} >= CHECKED_IN_VLLM


@pytest.mark.parametrize("name", [name for name in FAMILIES if "model_type" not in FAMILIES[name]])
def test_a_described_family_has_the_layers_that_transformers_builds(tmp_path, monkeypatch, name):
    def shapes():
        found = from_model(path, tp=2, ops=[Op.BF16], engine="vllm").shapes
        return {(each.n, each.k, each.count, each.experts, each.top_k) for each in found}

    path = save(name, tmp_path)
    described = shapes()
    monkeypatch.setattr("tuning_tables.models.architectures.described_type", lambda _: None)
    assert described == shapes()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (python := os.environ.get("TEST_VLLM_PYTHON")):
        pytest.skip("needs TEST_VLLM_PYTHON")
    folder = tmp_path_factory.mktemp("models")
    paths = {name: save(name, folder) for name in FAMILIES}
    (folder / "cases").write_text(json.dumps([[paths[name], tp, ep > 1] for name, tp, ep in CASES]))
    offline = {
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": str(folder),
    }
    script = Path(__file__).with_name("layers_in_vllm.py")
    subprocess.run([python, script, folder / "cases", folder / "answers"], env=os.environ | offline, check=True)
    answers = [json.loads(line)[1] for line in (folder / "answers").read_text().splitlines()]
    return paths, dict(zip(CASES, answers, strict=True))


@pytest.mark.parametrize(("name", "tp", "ep"), CASES)
def test_shapes_match_vllms_layers(built, name, tp, ep):
    path, theirs = built[0][name], built[1][name, tp, ep]
    try:
        workload = from_model(path, tp=tp, ep=ep, ops=[Op.BF16], engine="vllm")
    except InputError as error:
        assert (tp > 1, "does not divide" in str(error), type(theirs)) == (True, True, str)
        return
    assert not isinstance(theirs, str), theirs
    ours, expected = Counter(), Counter()
    for shape in workload.shapes:
        if shape.op.is_moe:
            ours[2 * shape.n, shape.k] += shape.count * shape.experts
            ours[shape.k, shape.n] += shape.count * shape.experts
        else:
            ours[shape.n, shape.k] += shape.count
    for layer, n, k, _, count in theirs:
        expected[n, k] += count * (not layer.endswith(ONLY_LOADED))
    assert (+ours, workload.notes) == (+expected, ())


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in (*WITHOUT_LORA, *STORED_FUSED)])
def test_adapters_have_the_slices_that_vllm_gives_them(built, name):
    workload = with_adapters(from_model(built[0][name], ops=[Op.BF16], engine="vllm"), Adapters(8, 16))
    ours = {(shape.n, shape.k, shape.lora_slices or 1) for shape in workload.shapes if shape.op.is_lora}
    theirs = (each for layer, *each in built[1][name, 1, 1] if not layer.endswith(ONLY_LOADED))
    assert ours == {(n, k, slices) for n, k, slices, _ in theirs if 1 <= slices <= MAX_SLICES}
