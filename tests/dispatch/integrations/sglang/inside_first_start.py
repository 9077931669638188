"""Tests that run in SGLang's Python: a model that no table has is tuned as its worker starts."""

from tests.dispatch.integrations.sglang.models import call, check_layers  # before the rest of SGLang

# isort: split
import pytest
import torch

import dispatch
from tests.dispatch.integrations import checkpoints, first_start
from tests.dispatch.integrations.sglang.sglang_on_cpu import start


@pytest.mark.parametrize("form", ["bf16", "row"])
def test_every_call_of_an_untuned_model_hits(tmp_path, monkeypatch, form):
    starts, expected = first_start.install(monkeypatch, tmp_path), checkpoints.write(tmp_path, form)
    dispatch.configure(fusion=True)
    model = start(tmp_path, chunked_prefill_size=first_start.TOKENS)

    def run(m):
        check_layers(model, expected, m)
        call(model, "model.layers.0.mlp", torch.randn(m, checkpoints.HIDDEN).bfloat16())

    first_start.check_every_call_hits(run, starts, fused=True)
