"""Fusion through the modules of models that vLLM does not compile: its own model code, with our stand-in launches."""

import gc
import weakref

import pytest
import torch

from tests.dispatch.integrations.vllm.workers import EAGER, check_layers, forward, start

# isort: split
import transformers
from torch.utils.flop_counter import FlopCounterMode
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.models import llama, registry
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

import dispatch
from dispatch.backends import Call
from dispatch.integrations import coverage
from dispatch.integrations.vllm import eager_fusion
from dispatch.integrations.worker import WORKER
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, engine_kernels
from tests.dispatch.integrations.checkpoints import DENSE_LAYERS, HIDDEN, LAYERS, QUANTIZATION, assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.vllm import vllm_hand_fused
from tests.dispatch.integrations.vllm.random_models import SIZES, attention, with_random_weights
from tuner.workloads import from_model
from tuning_tables import Op
from tuning_tables.keys import CHAINED
from tuning_tables.ops import gated_op
from tuning_tables.workload import with_fusion

NORMS = {"norm": 1, "add+norm": 2 * LAYERS}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
DEEPSEEK = {"q_lora_rank": 256, "kv_lora_rank": 192, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK |= {"first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, **EXPERTS}


@pytest.fixture(autouse=True)
def models_on_the_cpu(monkeypatch):
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda call: call())
    monkeypatch.setattr(TritonAttentionImpl, "forward", attention)
    monkeypatch.setattr(TritonExperts, "_supports_current_device", staticmethod(lambda: True))


def fused_llama(folder, form, **options):
    expected = checkpoints.write(folder, form)
    tune(checkpoints.weights_of(form), "vllm")
    dispatch.configure(fusion=True)
    return start(folder, **options), expected


def ran(call, *arguments):
    """Return the call's result, and the fused calls that it made."""
    WORKER.coverage.fused.clear()
    for record in (stand_in.launched, stand_in.released_early, engine_kernels.ran):
        record.clear()
    return call(*arguments), dict(WORKER.coverage.fused)


def logits(worker, m):
    with set_current_vllm_config(worker.vllm_config):
        return forward(worker, m)


def tokens(*shape):
    return torch.randn(*shape or (7,), HIDDEN).bfloat16()


def save(folder, kind, architecture, form="bf16", **fields):
    config = transformers.AutoConfig.for_model(kind, architectures=[architecture], **SIZES | fields)
    if form in QUANTIZATION:
        bf16 = ["model.layers.0.linear_attn.in_proj_b", "model.layers.0.linear_attn.in_proj_a", "lm_head"]
        config.quantization_config = QUANTIZATION[form] | {
            "modules_to_not_convert" if form == "block" else "ignore": bf16
        }
    config.save_pretrained(folder)


def random_model(folder, **options):
    destroy_model_parallel()  # only a model with experts gets their group
    worker = with_random_weights(folder, **options)
    for name, parameter in worker.get_model().named_parameters():
        if "embed_tokens" in name:
            parameter.mul_(0.02)  # so that the layers, and not the embedding, make the logits
    return worker


def stock_and_fused(folder, monkeypatch, quantization=None, **options):
    """Return a worker whose layers vLLM keeps, and one with fusion and a row for each weight."""
    with monkeypatch.context() as patch:
        patch.setattr("dispatch.integrations.vllm.dense_layers.worker_skip_reason", lambda: "it is the reference")
        stock = random_model(folder, quantization=quantization, **options)
    for shape in with_fusion(from_model(str(folder), engine="vllm", quantization=quantization)).shapes:
        if not shape.experts and not shape.n % 8:
            tune([(shape.op, shape.n, shape.k)], "vllm", dims=shape.weight.dims)
    dispatch.configure(fusion=True)
    return stock, random_model(folder, quantization=quantization, **options)


@pytest.mark.parametrize("form", checkpoints.FORMATS)
def test_norms_gates_and_quantization_are_ours_on_hits_and_misses(tmp_path, monkeypatch, form):
    worker, expected = fused_llama(tmp_path, form)
    fp8 = form in QUANTIZATION
    before, gate = NORMS | ({"quantise": 3 * LAYERS} if fp8 else {}), "silu" + "+quantise" * fp8
    missed, calls = ran(logits, worker, 70)
    assert calls == before | {gate: LAYERS}
    assert "quantize" not in engine_kernels.ran
    steps = [each for each in stand_in.launched if not isinstance(each, Call)]
    assert stand_in.released_early == [not each.norm for each in steps]
    op, n, k = checkpoints.weights_of(form)[3]
    tune([(gated_op(Op(op)), n, k)], "vllm", dims=(CHAINED,))
    hit, calls = ran(logits, worker, 7)
    assert calls == before | {f"product+{gate}": LAYERS}
    assert [each.constant_weights for each in stand_in.launched if isinstance(each, Call)] == [True] * DENSE_LAYERS
    assert_close(hit, missed[:7], 0.1)
    again, same_calls = ran(logits, worker, 7)
    assert (torch.equal(again, hit), same_calls) == (True, calls)
    check_layers(worker, expected)
    vllm_hand_fused.split_gates_from_quantizing(monkeypatch)
    assert_close(hit, logits(start(tmp_path, linear_backend="cutlass"), 7), 0.15)


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_without_fusion_a_bound_layer_gives_what_vllms_wrappers_give(tmp_path, form):
    checkpoints.write(tmp_path, form)
    tune(checkpoints.weights_of(form), "vllm")
    layer = (
        start(tmp_path, compilation_config=EAGER | {"custom_ops": ["none", "+quant_fp8"]})
        .get_model()
        .model.layers[0]
        .self_attn.qkv_proj
    )
    assert "forward" in vars(layer)
    for x in (tokens(7), tokens(70), tokens(1, 7)):
        (out, _), calls = ran(layer, x)
        assert (calls, len(stand_in.launched)) == ({}, x.shape[-2] == 7)
        assert torch.equal(out, layer.quant_method.apply.args[0](layer, x, layer.bias))


def test_a_dispatch_mode_sees_torchs_ops_even_after_a_launch_was_cached(tmp_path):
    mlp, x = fused_llama(tmp_path, "bf16")[0].get_model().model.layers[0].mlp, tokens()
    out = [mlp(x) for _ in range(2)][-1]
    with FlopCounterMode(display=False) as counter:
        assert_close(ran(mlp, x)[0], out, 0.02)
    assert (stand_in.launched, counter.get_total_flops()) == ([], 6 * len(x) * HIDDEN * checkpoints.INTERMEDIATE)
    assert (torch.equal(ran(mlp, x)[0], out), len(stand_in.launched)) == (True, 3)


def test_a_weight_that_moves_is_let_go_and_its_new_values_are_used(tmp_path):
    mlp = fused_llama(tmp_path, "block")[0].get_model().model.layers[0].mlp
    out = mlp(x := tokens())
    for factor, layer in ((2, mlp.down_proj), (0, mlp.gate_up_proj)):
        memory = weakref.ref(layer.weight_scale_inv.untyped_storage())
        layer.weight_scale_inv.data = factor * layer.weight_scale_inv.data
        assert_close(mlp(x), factor * out)
        gc.collect()
        assert memory() is None


def test_a_method_that_does_more_than_call_its_kernel_still_runs(tmp_path, monkeypatch):
    own = Fp8LinearMethod.apply
    monkeypatch.setattr(Fp8LinearMethod, "apply", lambda self, layer, x, bias=None: own(self, layer, 0 * x, bias))
    assert not fused_llama(tmp_path, "block")[0].get_model().model.layers[0].mlp(tokens()).any()


def test_a_hook_on_a_part_of_an_mlp_still_runs(tmp_path):
    mlp = fused_llama(tmp_path, "bf16")[0].get_model().model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda _, __, out: 0 * out)
    assert not mlp(tokens()).any()


def test_an_mlp_that_does_more_keeps_its_code_and_gets_our_gate(tmp_path, monkeypatch):
    own = llama.LlamaMLP.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda mlp, x: own(mlp, x) * torch.tensor(0))
    out, calls = ran(fused_llama(tmp_path, "bf16")[0].get_model().model.layers[0].mlp, tokens())
    assert (out.any(), calls) == (False, {"silu": 1})


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_model_built_from_transformers_code(tmp_path, monkeypatch, quantization):
    save(tmp_path, "qwen2", "Qwen2ForCausalLM")
    stock, fused = stock_and_fused(tmp_path, monkeypatch, quantization, model_impl="transformers")
    out, calls = ran(logits, fused, 7)
    assert coverage.report()["layers_hit"] == coverage.report()["layers"] >= DENSE_LAYERS
    assert_close(out, logits(stock, 7), 0.08 if quantization else 0.02)
    if not vllm_hand_fused.IS_PRESENT:
        return  # older releases keep `transformers`' own MLP, with two layers for gate and up
    assert calls.get("norm", 0) + calls.get("add+norm", 0) == 2 * LAYERS + 1
    assert calls["product+silu" + "+quantise" * bool(quantization)] == LAYERS


@pytest.mark.parametrize(
    ("form", "in_graphs", "ours", "by_hand"),
    [
        ("bf16", True, {"product+silu": 2}, 0),
        ("row", True, {"quantise": 2, "product+silu+quantise": 2}, 4),
        ("block", False, {"quantise": 6, "product+silu+quantise": 2}, 0),
        ("block", True, {"quantise": 1, "product+silu+quantise": 2}, 5),
    ],
)
@pytest.mark.usefixtures("flashinfer")
def test_qwen3_5_keeps_its_own_fused_norms_and_gets_the_rest(tmp_path, monkeypatch, form, in_graphs, ours, by_hand):
    vllm_hand_fused.install_qwen3_5(monkeypatch)
    save(tmp_path, "qwen3_5_text", "Qwen3_5ForCausalLM", form, **QWEN)
    if in_graphs:  # the stand-in platform turns them off
        plan = eager_fusion.plan_patches

        def with_graphs(models, plans, config, fuses):
            with monkeypatch.context() as patch:
                patch.setattr(config.compilation_config, "cudagraph_mode", CUDAGraphMode.PIECEWISE)
                return plan(models, plans, config, fuses)

        monkeypatch.setattr(eager_fusion, "plan_patches", with_graphs)
    stock, fused = stock_and_fused(tmp_path, monkeypatch, compilation_config={"custom_ops": ["none"]})
    tune([(Op.FP8_BLOCK, *each[1:3]) for each in WORKER.coverage.served if form == "block"], "vllm/flashinfer")
    tune([(Op.GATED_FP8_BLOCK, 768, 256)], "vllm/flashinfer", dims=(CHAINED,))
    out, calls = ran(logits, fused, 7)
    assert (calls, engine_kernels.ran) == (ours, ["quantize"] * by_hand)
    assert not coverage.report()["misses"]
    tolerance = 0.02 if form == "bf16" else 0.1
    assert_close(out, logits(stock, 7), tolerance)
    for m in (70, 5):  # misses, for DeepGEMM and then for FlashInfer
        assert_close(logits(fused, m), logits(stock, m), tolerance)
        dispatch.configure(disable=True)
    assert "flashinfer" in engine_kernels.ran or form != "block"


def test_qwen3_5s_shared_expert_is_fused_and_still_weighed(tmp_path, monkeypatch):
    vllm_hand_fused.install_qwen3_5(monkeypatch)
    sizes = QWEN | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 384}
    save(tmp_path, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", **sizes)
    stock, fused = (
        each.get_model().model.layers[0].mlp.shared_expert for each in stock_and_fused(tmp_path, monkeypatch)
    )
    out, calls = ran(fused, x := tokens())
    assert calls == {"product+silu": 1}
    assert_close(out, stock(x), 0.02)


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_deepseek_v3_2(tmp_path, monkeypatch, form):
    vllm_hand_fused.install_deepseek_v3_2(monkeypatch)
    save(tmp_path, "deepseek_v32", "DeepseekV32ForCausalLM", form, **DEEPSEEK)
    stock, fused = stock_and_fused(tmp_path, monkeypatch)
    out, calls = ran(logits, fused, 7)
    gated = {"quantise": 4 * LAYERS, "product+silu+quantise": 2} if form == "block" else {"product+silu": 2}
    assert calls == {"add+norm": 2 * LAYERS} | gated  # the model joins its first norm to the embedding
    assert_close(out, logits(stock, 7), 0.02 if form == "bf16" else 0.1)
