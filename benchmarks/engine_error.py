"""How far a live vLLM's log-probabilities are from an fp32 model's, without the plugin and with it.

`python -m benchmarks.engine_error MODEL LAYERS` needs the GPU and vLLM. MODEL is a Llama or a dense Qwen3, in 16 bits
or block FP8. The fp32 model has the engine's own random weights, and never quantises its activations.
"""

import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.engines.agreement import Scored
from tuner.engines.base import Load, Prompts
from tuner.engines.model_setup import setup_of
from tuner.engines.process import EngineProcess
from tuner.engines.vllm import VllmEngine
from tuning_tables.files import data_dir
from tuning_tables.weight_formats import SCALE_BLOCK

LOAD, TOKENS = Load(64), 8
_REQUESTS_AT_ONCE = 4


def product(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.data.float()
    if layer.weight.element_size() == 1:
        scales = (layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale).data
        weight.view(len(scales), SCALE_BLOCK, -1, SCALE_BLOCK).mul_(scales[:, None, :, None])
    return x @ weight.t()


def norm(layer: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], layer.weight.data.float(), layer.variance_epsilon) if layer else x


def attention(own: Any, x: Tensor) -> Tensor:
    parts = product(own.qkv_proj, x).split([own.q_size, own.kv_size, own.kv_size], -1)
    q, k, v = (each.unflatten(-1, (-1, own.head_dim)).transpose(1, 2) for each in parts)
    cos, sin = own.rotary_emb.cos_sin_cache[: x.shape[1]].float().chunk(2, -1)
    halves = (norm(getattr(own, name, None), each).chunk(2, -1) for name, each in (("q_norm", q), ("k_norm", k)))
    q, k = (torch.cat([low * cos - high * sin, high * cos + low * sin], -1) for low, high in halves)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return product(own.o_proj, heads.transpose(1, 2).flatten(2))


@torch.no_grad()
def log_probabilities(model: Any, sequences: Prompts) -> Tensor:
    """Return the fp32 model's log-probabilities for the token after each of a sequence's last TOKENS."""
    results = []
    for ids in torch.tensor(sequences, device=model.lm_head.weight.device).split(_REQUESTS_AT_ONCE):
        x = model.model.embed_tokens.weight.data[ids].float()
        for layer in model.model.layers:
            x += attention(layer.self_attn, norm(layer.input_layernorm, x))
            gate, up = product(layer.mlp.gate_up_proj, norm(layer.post_attention_layernorm, x)).chunk(2, -1)
            x += product(layer.mlp.down_proj, functional.silu(gate) * up)
        results.append(product(model.lm_head, norm(model.model.norm, x[:, -TOKENS:])).log_softmax(-1).cpu())
    return torch.cat(results)


class Engine(VllmEngine):
    def errors(self, prompts: Prompts, scores: list[Scored]) -> str:
        replies = [own[-TOKENS:] for own in scores]
        sequences = [prompt + [token for token, _ in own[:-1]] for prompt, own in zip(prompts, replies, strict=True)]
        (exact,) = self._llm.apply_model(partial(log_probabilities, sequences=sequences))
        torch.cuda.empty_cache()  # the other engine shares the GPU
        places = list(zip((each for own in replies for each in own), exact.flatten(0, 1), strict=True))
        squares = [(logprob - float(row[token])) ** 2 for (token, logprob), row in places]
        behind = [float(row.max() - row[token]) for (token, _), row in places]
        return (
            f"RMS error {statistics.mean(squares) ** 0.5:.4f}; the chosen token is fp32's in "
            f"{behind.count(0) / len(behind):.1%}, and at most {max(behind):.3f} behind it"
        )


start = Engine


def main(model: str, layers: str) -> None:
    (logs := data_dir() / "logs" / "engine_error").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        setup = setup_of(model, tp=1, layers=int(layers), batches=[LOAD.batch], prefill=0)
        begin = partial(EngineProcess, "benchmarks.engine_error", setup)
        engines = {
            name: stack.enter_context(closing(begin(plugin=plugin, log=logs / f"{name}.log")))
            for name, plugin in (("without", False), ("with", True))
        }
        prompts = LOAD.prompts(setup.vocabulary)
        for name, engine in engines.items():
            engine.wait_until_started()
            print(f"{name} the plugin: {engine.call('errors', prompts, engine.score(prompts, TOKENS, 0))}", flush=True)
        (report,) = engines["with"].on_workers("report")
        print(f"{report['hits']} hits and {report['misses']} misses")


if __name__ == "__main__":
    main(*sys.argv[1:])
