"""Tiny Hugging Face models with random weights."""

import torch
import transformers

TOKENS = torch.tensor([[1, 2, 3, 4]])
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 96,
}


def build(kind="llama", **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
