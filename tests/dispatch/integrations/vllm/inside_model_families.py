"""Models as vLLM itself chooses to build them, through its compiler with fusion, against the same weights without.

Newer releases build many families, Llama among them, from `transformers`' code. There the tokens are a batch of one,
and a residual add is a step of its own.
"""

import pytest
import torch
import transformers

from tests.dispatch.integrations.vllm.workers import COMPILED, forward

# isort: split
from vllm.config import set_current_vllm_config
from vllm.model_executor.models import registry
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

import dispatch
from dispatch.integrations import coverage
from tests.dispatch import stand_in
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, LAYERS, assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.vllm.random_models import SIZES, attention, with_random_weights
from tuner.workloads import from_model
from tuning_tables.models.presets import PRESETS
from tuning_tables.rivals import MACHETE
from tuning_tables.workload import with_fusion

IN_16_BITS = {"norm": 1, "add+norm": 2 * LAYERS, "product+silu": LAYERS}
IN_FP8 = {"norm+quantise": 1, "add+norm+quantise": 2 * LAYERS - 1, "add+norm": 1}
IN_FP8 |= {"quantise": LAYERS, "product+silu+quantise": LAYERS}
NORMS_STAY = {"quantise": LAYERS, "product+gelu_tanh+quantise": LAYERS}
"""Only attention's output has a kernel that does nothing but quantise."""
SUMS_STAY = {"norm": 1, "product+silu": LAYERS}
"""Granite scales what it adds to the residual."""


def logits(folder, **options):
    torch._dynamo.reset()
    worker = with_random_weights(folder, **options)
    with set_current_vllm_config(worker.vllm_config):
        return forward(worker, 7)


@pytest.mark.parametrize(
    ("family", "quantization", "fused"),
    [
        ("Qwen2", None, IN_16_BITS),
        ("Qwen2", "fp8", IN_FP8),
        ("Qwen2", "int4", IN_16_BITS),
        ("Gemma2", "fp8", NORMS_STAY),
        ("Granite", None, SUMS_STAY),
    ],
)
def test_a_fused_model_gives_vllms_logits(tmp_path, monkeypatch, family, quantization, fused):
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda call: call())
    monkeypatch.setattr(TritonAttentionImpl, "forward", attention)
    config = transformers.AutoConfig.for_model(family.lower(), architectures=[f"{family}ForCausalLM"], **SIZES)
    config.residual_multiplier = 0.22
    backend, rival = "cutlass", "vllm"
    if quantization == "int4":
        config.quantization_config = PRESETS["llama-8b-int4"].config["quantization_config"]
        quantization, backend, rival = None, "machete", MACHETE
    config.save_pretrained(tmp_path)
    theirs = logits(tmp_path, quantization=quantization, linear_backend=backend)
    assert not coverage.report()["hits"]
    for shape in with_fusion(from_model(str(tmp_path), engine="vllm", quantization=quantization)).shapes:
        tune([(shape.op, shape.n, shape.k)], "vllm" if shape.label == "head" else rival, dims=shape.weight.dims)
    dispatch.configure(fusion=True)
    assert_close(logits(tmp_path, quantization=quantization, compilation_config=COMPILED), theirs, 0.02)
    assert (coverage.report()["fused"], coverage.report()["hits"]) == (fused, DENSE_LAYERS)
    assert stand_in.residual_adds() == [(2, False), (3, True)] * LAYERS * (family == "Qwen2")
