"""Tiny models of any family in a vLLM worker, with random weights and a stand-in for attention."""

import torch

from tests.dispatch.integrations.checkpoints import LAYERS
from tests.dispatch.integrations.vllm.workers import start
from tuner.engines.weights import fill_randomly

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": LAYERS, "vocab_size": 512, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 256, "dtype": "bfloat16"}


def attention(_, layer, query, key, value, *others, output, **named):
    """It needs no cache, and depends on all three."""
    output.copy_((value * (query * key).sigmoid()).view_as(output))


def with_random_weights(folder, **options):
    worker = start(folder, load_format="dummy", **options)
    fill_randomly(model := worker.get_model())
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
    return worker
