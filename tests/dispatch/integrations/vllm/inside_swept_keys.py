"""The keys that a sweep plans for a checkpoint, against those that the plugin asks for as vLLM runs it."""

import pytest
import torch

from tests.dispatch.integrations.vllm import moe_workers  # before Triton, and before vLLM chooses a platform

# isort: split
import dispatch
from tests.dispatch.integrations import checkpoints
from tests.dispatch.integrations.swept_keys import planned_keys, tune_adapters, watch_lookups
from tests.dispatch.integrations.vllm import inside_lora, vllm_hand_fused, vllm_on_cpu
from tests.dispatch.integrations.vllm.inside_eager_fusion import (
    EXPERTS,
    logits,
    models_on_the_cpu,  # noqa: F401
    random_model,
    save,
)
from tests.dispatch.integrations.vllm.inside_lora import with_lora  # noqa: F401
from tests.dispatch.integrations.vllm.workers import COMPILED, EAGER, start


@pytest.fixture(autouse=True)
def with_fusion(monkeypatch, with_lora):  # noqa: F811
    monkeypatch.setattr(vllm_on_cpu.Worker, "with_lora_layers", False)
    torch._dynamo.reset()
    dispatch.configure(fusion=True)


def asked_in_steps(monkeypatch, worker):
    asked = watch_lookups(monkeypatch)
    for m in (7, 1):
        logits(worker, m)
    return asked


@pytest.mark.parametrize(
    ("form", "quantization", "compilation"),
    [*((form, None, EAGER) for form in checkpoints.FORMATS), ("bf16", "fp8", EAGER), ("tensor", None, COMPILED)],
)
def test_a_dense_model(tmp_path, monkeypatch, form, quantization, compilation):
    checkpoints.write(tmp_path, form)
    asked = asked_in_steps(monkeypatch, start(tmp_path, quantization=quantization, compilation_config=compilation))
    assert asked == planned_keys(tmp_path, engine="vllm", quantization=quantization)
    assert asked < planned_keys(tmp_path, ["vllm"], quantization=quantization)


def test_without_fusion(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "row")
    dispatch.configure(fusion=False)
    assert asked_in_steps(monkeypatch, start(tmp_path)) == planned_keys(tmp_path, fusion=False, engine="vllm")


def test_adapters_and_the_steps_that_have_none(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "row")
    monkeypatch.setattr(vllm_on_cpu.Worker, "with_lora_layers", True)
    planned = planned_keys(tmp_path, engine="vllm", loras=inside_lora.SLOTS, lora_rank=inside_lora.RANK)
    tune_adapters(planned, "vllm")
    worker, asked = start(tmp_path, **inside_lora.OPTIONS), watch_lookups(monkeypatch)
    for ids in ([1, 0, 2], [0, 0, 0]):
        inside_lora.assign(worker, tmp_path, ids)
        logits(worker, len(ids))
    assert asked == planned


def test_experts_with_their_router_and_a_shared_expert(tmp_path, monkeypatch):
    vllm_hand_fused.split_gates_from_quantizing(monkeypatch)
    sizes = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 512, "num_hidden_layers": 1}
    save(tmp_path, "qwen2_moe", "Qwen2MoeForCausalLM", **sizes)
    moe_workers.workspace.init_workspace_manager(torch.device("cpu"))
    asked = asked_in_steps(monkeypatch, random_model(tmp_path, moe_backend="triton"))
    assert asked == planned_keys(tmp_path, engine="vllm")
    assert {"moe_bf16", "gated_bf16"} < {key.op for key in asked}
