"""The keys that a sweep plans for a checkpoint, against those that the plugin asks for as SGLang runs its layers."""

import pytest
import torch

from tests.dispatch.integrations.sglang import inside_lora  # before Triton

# isort: split
import dispatch
from tests.dispatch.integrations import checkpoints
from tests.dispatch.integrations.sglang.inside_lora import with_lora  # noqa: F401
from tests.dispatch.integrations.sglang.models import call
from tests.dispatch.integrations.sglang.sglang_on_cpu import start
from tests.dispatch.integrations.swept_keys import planned_keys, watch_lookups


@pytest.fixture(autouse=True)
def with_fusion():
    dispatch.configure(fusion=True)


def run_layers(model, m):
    """Attention does not run here, so its two linear layers are called by themselves. The MLP runs whole."""
    layer, dtype = model.model.layers[0], model.lm_head.weight.dtype
    x = torch.randn(m, checkpoints.HIDDEN).to(dtype)
    layer.self_attn.qkv_proj(x)
    layer.self_attn.o_proj(torch.randn(m, checkpoints.SHAPES["self_attn.o_proj"][1]).to(dtype))
    call(model, "lm_head", layer.mlp(x))


@pytest.mark.parametrize(("form", "quantization"), [*((form, None) for form in checkpoints.FORMATS), ("bf16", "fp8")])
def test_a_dense_model(tmp_path, monkeypatch, form, quantization):
    checkpoints.write(tmp_path, form)
    model, asked = start(tmp_path, quantization=quantization), watch_lookups(monkeypatch)
    for m in (7, 1):
        run_layers(model, m)
    assert asked == planned_keys(tmp_path, engine="sglang", quantization=quantization)
    assert asked < planned_keys(tmp_path, ["sglang"], quantization=quantization)


def test_adapters_and_an_m_that_their_rows_do_not_cover(tmp_path, monkeypatch):
    manager, _ = inside_lora.start(tmp_path, "row")
    asked = watch_lookups(monkeypatch)
    for m in (3, 65):
        inside_lora.assign(manager, ["low"], [m])
        run_layers(manager.base_model, m)
    assert asked == planned_keys(tmp_path, engine="sglang", loras=inside_lora.SLOTS, lora_rank=inside_lora.RANK)
