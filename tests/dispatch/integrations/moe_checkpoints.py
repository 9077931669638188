"""A tiny Qwen3-MoE on disk in each format, and what its one block of routed and shared experts should compute."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn import functional

from dispatch.ops.moe.fallback import ExpertWeights
from tests.dispatch.experts import Routed, exact_moe
from tests.dispatch.integrations.checkpoints import QUANTIZATION, dtype_of, layer_tensors
from tests.dispatch.integrations.int4_checkpoints import SCHEMES
from tuning_tables import Op
from tuning_tables.families import Routing

N, K, ROUTING = 128, 256, Routing(4, 2, 4)
OPS = {
    "bf16": Op.MOE_BF16,
    "fp16": Op.MOE_FP16,
    "row": Op.MOE_FP8_ROW_FAST,
    "tensor": Op.MOE_FP8_TENSOR_FAST,
    "block": Op.MOE_FP8_BLOCK,
}
BLOCK = "model.layers.0.mlp"


class Block(NamedTuple):
    """In fp32."""

    router: torch.Tensor
    experts: ExpertWeights
    shared: ExpertWeights

    def routed(self, x, routed_by=None):
        weights, ids = routed_by or (x @ self.router.to(x.dtype).T).float().softmax(1).topk(ROUTING.top_k)
        return exact_moe(self.experts, Routed(x, weights, ids))

    def __call__(self, x):
        """The shared expert's gate has zero weights, and so halves it."""
        gate, up = (x.float() @ self.shared.w13[0].T).chunk(2, 1)
        return self.routed(x) + (functional.silu(gate) * up) @ self.shared.w2[0].T / 2


def write(folder, form, seed=0):
    torch.manual_seed(seed)
    dtype = dtype_of(form)
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": K,
        "intermediate_size": 256,
        "moe_intermediate_size": N,
        "shared_expert_intermediate_size": 256,
        "num_experts": ROUTING.experts,
        "num_experts_per_tok": ROUTING.top_k,
        "norm_topk_prob": False,
        "vocab_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "dtype": str(dtype).removeprefix("torch."),
    }
    routers = [f"{BLOCK}.gate", f"{BLOCK}.shared_expert_gate", "lm_head"]
    if form in SCHEMES:
        scheme = SCHEMES[form].config
        if SCHEMES[form].method == "gptq":
            scheme |= {"modules_in_block_to_quantize": ["self_attn", "shared_expert.", "mlp.experts.0.down_proj"]}
        config["quantization_config"] = scheme | {"ignore" if "ignore" in scheme else "modules_to_not_convert": routers}
    if form in QUANTIZATION:
        skipped = "ignore" if "ignore" in QUANTIZATION[form] else "ignored_layers"
        config["quantization_config"] = QUANTIZATION[form] | {skipped: routers}
    stored = {f"{name}.weight": torch.randn(128, K).to(dtype) for name in ("model.embed_tokens", "lm_head")}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        stored[f"model.{norm}.weight"] = torch.ones(K, dtype=dtype)

    def store(name, n, k):
        tensors, weight = layer_tensors(form, dtype, n, k)
        stored.update({f"{name}.{part}": tensor for part, tensor in tensors.items()})
        return weight

    def experts(names, n):
        w13 = [torch.cat([store(f"{name}.{part}_proj", n, K) for part in ("gate", "up")]) for name in names]
        return ExpertWeights(
            Op.MOE_BF16, torch.stack(w13), torch.stack([store(f"{name}.down_proj", K, n) for name in names])
        )

    for part in "qkvo":
        store(f"model.layers.0.self_attn.{part}_proj", K, K)
    stored |= {f"model.layers.0.self_attn.{part}_norm.weight": torch.ones(128, dtype=dtype) for part in "qk"}
    router = stored[f"{BLOCK}.gate.weight"] = (torch.randn(ROUTING.experts, K) / 16).to(dtype)
    stored[f"{BLOCK}.shared_expert_gate.weight"] = torch.zeros(1, K, dtype=dtype)
    routed = experts([f"{BLOCK}.experts.{at}" for at in range(ROUTING.experts)], N)
    block = Block(router.float(), routed, experts([f"{BLOCK}.shared_expert"], 256))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return block


def tokens(m, form="bf16"):
    return torch.randn(m, K, generator=torch.Generator().manual_seed(m)).to(dtype_of(form))


def expert_counts(report):
    """The hits and misses of the layers of experts."""
    return [(each["hits"], each["misses"]) for each in report["weights"] if "experts" in each]
