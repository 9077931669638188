"""A tiny gpt-oss on disk, and what its one block of experts should compute."""

import json

import torch
from safetensors.torch import save_file

import dispatch
from tests.dispatch.experts import Routed, exact_moe, make_experts
from tests.dispatch.integrations.moe_checkpoints import BLOCK
from tuning_tables import Op
from tuning_tables.families import Routing

OP, N, K, ROUTING = Op.MOE_MXFP4, 192, 320, Routing(4, 2, 4)


def top_k(logits, count):
    chosen, ids = logits.float().topk(count)
    return chosen.softmax(1), ids


def write(folder):
    """Write a gpt-oss of one layer. Return its experts, and a function that computes its block in float64."""
    config = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "dtype": "bfloat16", "vocab_size": 128}
    config |= {"hidden_size": K, "intermediate_size": N, "num_local_experts": 4, "num_experts_per_tok": 2}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config |= {"swiglu_limit": 7.0}
    config |= {"layer_types": ["full_attention"], "quantization_config": {"quant_method": "mxfp4"}}
    generator, experts = torch.Generator().manual_seed(0), make_experts(OP, 4, N, K)
    experts = experts._replace(**{name: getattr(experts, name).bfloat16() for name in ("w13_bias", "w2_bias")})
    router = (torch.randn(4, K, generator=generator) / 16).bfloat16()
    stored = {f"{BLOCK}.router.weight": router, f"{BLOCK}.router.bias": torch.zeros(4).bfloat16()}
    for name, parts in (
        ("gate_up_proj", (experts.w13, experts.w13_scale, experts.w13_bias)),
        ("down_proj", (experts.w2, experts.w2_scale, experts.w2_bias)),
    ):
        elements, scales = dispatch.mx.unpack_experts(*parts[:2])
        tensors = {"blocks": elements.unflatten(2, (-1, 16)), "scales": scales, "bias": parts[2]}
        stored |= {f"{BLOCK}.experts.{name}_{kind}": each for kind, each in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return experts, lambda x: exact_moe(experts, Routed(x, *top_k(x @ router.T, 2)))


def tokens(m):
    return torch.randn(m, K, generator=torch.Generator().manual_seed(m)).bfloat16()
