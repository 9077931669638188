"""The shapes of each architecture, against `transformers` models built on the meta device."""

from collections import Counter

import huggingface_hub.constants
import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.tuner.workloads.model_configs import LATENT, SIZES, saved
from tuner.workloads import from_model, hub
from tuning_tables import InputError, Op

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi3"), SIZES),
    **dict.fromkeys(("qwen3", "gemma2", "gemma3_text"), SIZES | {"head_dim": 48}),
    "gpt2": {"n_embd": 256, "n_head": 8, "n_layer": 3, "vocab_size": 1024},
    "mixtral": SIZES | {"num_local_experts": 4},
    "qwen3_moe": SIZES | {"num_experts": 8, "moe_intermediate_size": 80, "mlp_only_layers": [1]},
    "deepseek_v3": SIZES
    | LATENT
    | {"n_routed_experts": 8, "moe_intermediate_size": 80, "first_k_dense_replace": 1, "num_key_value_heads": 8},
}


def weights_of(model):
    found = Counter()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() == 3:  # all of a layer's experts, with gate and up as one
                halves = 2 if "gate_up" in name else 1
                found[weight.shape[1] // halves, weight.shape[2]] += halves * len(weight)
            elif weight.dim() == 2 and not isinstance(module, torch.nn.Embedding):
                found[tuple(weight.t().shape if isinstance(module, Conv1D) else weight.shape)] += 1
    return found


def sizes(*arguments, **options):
    return [(shape.n, shape.k) for shape in from_model(*arguments, **options).shapes]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_shapes_match_the_real_layers(tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind])
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = weights_of(transformers.AutoModelForCausalLM.from_config(config))
    assert {
        (each.n, each.k): each.count for each in from_model(str(tmp_path), ops=[Op.BF16], unfused=True).shapes
    } == expected


def test_presets():
    assert sizes("llama-8b-bf16") == [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
    assert sizes("llama-405b-fp8") == [(2304, 16384), (16384, 2048), (13312, 16384), (16384, 6656)] * 4
    assert sizes("llama-405b-fp8", tp=16, ops=[Op.FP8_ROW])[0] == (8 * 128 + 2 * 128, 16384)


@pytest.mark.parametrize(
    ("config", "op"),
    [
        ({}, Op.BF16),
        ({"dtype": "float16"}, Op.FP16),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, Op.FP8_BLOCK),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, Op.FP8_ROW),
    ],
)
def test_the_op_follows_the_checkpoint(tmp_path, config, op):
    assert from_model(saved(tmp_path, **config)).shapes[0].op == op


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        ({}, 3, "does not divide"),
        ({"model_type": "new", "mamba_heads": 8}, 1, "unknown architecture"),
        ({"torch_dtype": "float32"}, 1, "--op"),
        ({"hidden_size": "big"}, 1, "whole number"),
    ],
)
def test_nothing_is_guessed(tmp_path, config, tp, cause):
    with pytest.raises(InputError, match=cause):
        from_model(saved(tmp_path, **config), tp=tp)


@pytest.mark.skipif(huggingface_hub.constants.HF_HUB_OFFLINE, reason="needs the Hugging Face Hub")
def test_a_model_on_the_hub_is_read_without_its_weights():
    try:
        workload = from_model(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError as error:
        pytest.skip(str(error))
    assert (workload.shapes[0].n, workload.shapes[0].k, workload.shapes[0].count) == (960, 576, 30)
    assert hub.tensor_headers(name)["model.layers.0.mlp.up_proj.weight"] == ([1536, 576], "BF16")
