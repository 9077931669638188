"""Parts of Hugging Face configs, for tests of workloads."""

import json

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 1024, "pad_token_id": 0}
LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
EXPERTS |= {"head_dim": 128}


def compressed(weights="channel", inputs="token", **rest):
    group = {
        "weights": {"type": "float", "num_bits": 8, "strategy": weights},
        "targets": rest.pop("targets", ["Linear"]),
    }
    group["input_activations"] = {"type": "float", "num_bits": 8, "strategy": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **rest}


def saved(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": "bfloat16"} | SIZES | config))
    return str(folder)
