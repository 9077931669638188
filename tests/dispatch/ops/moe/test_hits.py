"""Hits through `dispatch.moe` and `dispatch.grouped_mm`: on a GPU, and on the CPU standing in for one."""

import logging

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dispatch
from dispatch.backends import get_backend
from dispatch.backends.activations import Activation
from dispatch.errors import CudaError
from dispatch.ops.moe.fallback import ExpertWeights
from tests.dispatch import tensors
from tests.dispatch.expert_rows import K, N, layer, tune
from tests.dispatch.experts import Routed, assert_right, call_moe, make_experts, make_tokens
from tests.dispatch.tensors import close, counts, normal
from tuning_tables import Op, TorchConfig
from tuning_tables.families import MOE, Routing
from tuning_tables.ops import ops_of

pytestmark = pytest.mark.usefixtures("hopper_or_stand_in")
GROUPS = (("experts", 4),)


def on_device(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=tensors.DEVICE)


def check(experts, routed, **options):
    assert_right(result := call_moe(experts, routed, **options), experts, routed)
    return result


@pytest.mark.parametrize("op", list(ops_of(MOE)))
def test_every_format_and_activation_hits_in_each_row(op):
    tune(op)
    for m, activation in zip((1, 33, 200), Activation, strict=True):
        check(*layer(op, m, dtype=torch.float16 if m == 33 and op.is_fp8 else torch.bfloat16, activation=activation))
    assert (counts(), [use.calls for use in dispatch.stats().by_row]) == ((3, 0), [2, 1])


@pytest.mark.parametrize("op", [Op.MOE_FP8_TENSOR_FAST, Op.MOE_FP8_ROW_FAST, Op.MOE_FP8_BLOCK])
def test_fixed_scales_clip_as_in_the_fallback_and_blocks_ignore_them(op):
    tune(op)
    experts, routed = layer(op, a1_scale=on_device(0.003), a2_scale=on_device([0.001]))
    hit, unclipped = call_moe(experts, routed), call_moe(experts, routed, a1_scale=None, a2_scale=None)
    call_moe(experts, routed, a2_scale=None)
    assert counts() == ((3, 0) if op.is_blockwise else (2, 1))
    dispatch.configure(disable=True)
    plain = call_moe(experts, routed).float()
    assert (hit - plain).norm() < 0.05 * plain.norm()
    assert torch.equal(hit, unclipped) if op.is_blockwise else (unclipped - plain).norm() > 0.2 * plain.norm()


@pytest.mark.parametrize("op", [Op.MOE_BF16, Op.MOE_FP8_BLOCK])
@pytest.mark.parametrize("m", [5, 300])
def test_idle_experts_a_crowded_one_padding_and_ids_out_of_range(op, m):
    tune(op)
    experts, routed = layer(op, m)
    routed.topk_ids[:] = on_device([4, 1])
    check(experts, routed)
    routed.topk_ids[:] = 3
    check(experts, routed)
    routed.x[:2] = torch.nan
    routed.topk_weights[1] = torch.nan
    routed.topk_ids[1:4] = on_device([[-1, -1], [6, 2**31 - 1], [-(2**31), 0]])
    result = check(experts, routed)
    assert result[1:3].count_nonzero() == 0
    assert call_moe(experts, Routed(*(each[:0] for each in routed))).shape == (0, K)
    assert counts() == (3, 0)


def test_an_expert_map_picks_its_own_rows_and_drops_other_ranks_experts():
    spread = Routing(3, 2, 8)
    experts, routed = layer(routing=spread, expert_map=on_device([-1, 2, -1, -1, 0, 77, 1, -1], torch.int32))
    routed.topk_ids[0] = on_device([8, -1])
    tune(Op.MOE_BF16, Routing(3, 2, 3).dims)
    check(experts, routed)
    tune(Op.MOE_BF16, spread.dims)
    check(experts, routed, global_num_experts=8)
    check(experts._replace(expert_map=experts.expert_map.long()), routed)
    assert counts() == (2, 1)


def test_the_routers_tensors_may_have_any_dtype_and_layout():
    tune(Op.MOE_BF16)
    experts, (x, weights, ids) = layer()
    weights = weights.bfloat16().float()
    expected = check(experts, Routed(x, weights, ids))
    for dtype in (torch.int64, torch.uint32, torch.uint8):
        assert torch.equal(call_moe(experts, Routed(x, weights.bfloat16(), ids.to(dtype))), expected)
    assert torch.equal(call_moe(experts, Routed(x, weights.T.contiguous().T, ids.T.contiguous().T)), expected)
    assert not call_moe(experts, Routed(x, weights, ids.long() + 2**32)).any()
    assert counts() == (6, 0)


def test_padded_rows_and_out_in_place():
    tune(Op.MOE_FP8_ROW_FAST)
    experts, routed = layer(Op.MOE_FP8_ROW_FAST)
    expected, wide = check(experts, routed), routed.x.new_zeros(2, 20, K + 8)
    x, out = wide[0, :, :K].copy_(routed.x), wide[1, :, 8:]
    assert call_moe(experts, routed._replace(x=x), out=out) is out
    assert (torch.equal(out, expected), wide[1, :, :8].any(), torch.equal(x, routed.x)) == (True, False, True)
    version = routed.x._version
    assert torch.equal(call_moe(experts, routed, out=routed.x), expected)
    assert (routed.x._version > version, counts()) == (True, (3, 0))


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def test_what_the_kernel_cannot_read_takes_the_fallback():
    class Marked(torch.Tensor):
        pass

    tune(Op.MOE_FP8_ROW_FAST)
    experts, routed = layer(Op.MOE_FP8_ROW_FAST)
    check(experts, routed)
    odd_experts = [
        {"w2": shifted(experts.w2)},
        {"w13": shifted(experts.w13)},
        {"w2": experts.w2.mT.contiguous().mT},
        {"w2_scale": experts.w2_scale.bfloat16()},
        {"w13_scale": experts.w13_scale.repeat(1, 1, 2)[..., :1]},
        {"w2_scale": torch._neg_view(experts.w2_scale)},
    ]
    odd_tokens = [
        {"x": shifted(routed.x)},
        {"x": routed.x.T.contiguous().T},
        {"topk_weights": torch._neg_view(routed.topk_weights)},
        {"topk_weights": routed.topk_weights.as_subclass(Marked)},
    ]
    for changes in odd_experts:
        check(experts._replace(**changes), routed)
    for changes in odd_tokens:
        check(experts, routed._replace(**changes))
    check(experts, routed, out=shifted(routed.x))
    assert counts() == (1, len(odd_experts) + len(odd_tokens) + 1)
    assert not any(miss.curable for miss in dispatch.stats().by_miss)


def test_gradients_and_tracers_see_the_fallback():
    tune(Op.MOE_BF16)
    experts, routed = layer()
    traced = make_fx(lambda ids: call_moe(experts, routed._replace(topk_ids=ids)))(routed.topk_ids.flip(0))
    assert_right(traced(routed.topk_ids), experts, routed)
    for learnt in (experts.w2, routed.topk_weights):
        learnt.requires_grad_()
        assert call_moe(experts, routed).requires_grad
        with torch.no_grad():
            check(experts, routed)
        learnt.requires_grad_(False)
    assert counts() == (2, 3)


@pytest.mark.parametrize("top_k", [1, 2])
def test_weights_on_the_input_hit_with_one_expert_for_each_token(top_k):
    tune(Op.MOE_BF16, Routing(6, top_k, 6).dims)
    experts, (x, weights, ids) = layer(routing=Routing(6, top_k, 6))
    weights = weights[:, :1].expand(-1, top_k) / 2
    result = call_moe(experts, Routed(x, weights, ids), apply_router_weight_on_input=True)
    assert_right(result, experts, Routed(x * weights[:, :1], torch.ones_like(weights), ids))
    assert counts() == (top_k == 1, top_k > 1)


@pytest.mark.parametrize("hit", [True, False])
def test_a_fixed_scale_is_for_the_token_times_its_weight(hit):
    op, routing = Op.MOE_FP8_TENSOR_FAST, Routing(6, 1, 6)
    if hit:
        tune(op, routing.dims)
    experts, (x, weights, ids) = layer(op, routing=routing, a1_scale=on_device(0.02), a2_scale=on_device(0.5))
    result = call_moe(experts, Routed(16 * x, weights / 16, ids), apply_router_weight_on_input=True)
    assert_right(result, experts, Routed(x * weights, torch.ones_like(weights), ids))
    assert counts() == (hit, not hit)


def test_a_torch_row_and_the_heuristic():
    tune(Op.MOE_BF16, config=TorchConfig())
    check(*layer())
    dispatch.configure(on_miss="heuristic")
    check(*layer(Op.MOE_FP16))
    stats = dispatch.stats()
    assert (stats.torch_hits, [miss.reason.startswith("an untuned kernel") for miss in stats.by_miss]) == (1, [True])


def test_batch_invariant_rows_give_a_token_the_same_bits_in_any_batch():
    tune(Op.MOE_FP8_TENSOR_FAST, invariant=True)
    dispatch.configure(batch_invariant=True)
    experts, routed = layer(Op.MOE_FP8_TENSOR_FAST, 100)
    whole, few = call_moe(experts, routed), call_moe(experts, Routed(*(each[:3] for each in routed)))
    torch.testing.assert_close(few, whole[:3], **({"rtol": 0, "atol": 0} if few.is_cuda else {"rtol": 0, "atol": 0.1}))
    assert counts() == (2, 0)
    with pytest.raises(dispatch.MissError, match="no batch-invariant row"):
        call_moe(*layer())


def test_a_launch_that_fails_costs_one_warning(monkeypatch, caplog):
    def refuse(*_, **__):
        raise CudaError("planted")

    tune(Op.MOE_BF16)
    monkeypatch.setattr(get_backend("sm90_moe"), "prepare", lambda *_: refuse)
    check(*layer()), check(*layer())
    assert (counts(), [record.levelno for record in caplog.records]) == ((0, 2), [logging.WARNING])


def test_warmup_and_reload_build_the_kernels_that_calls_need(monkeypatch):
    backend, built = get_backend("sm90_moe"), []
    experts, routed = layer(activation=Activation.GELU)
    routed = routed._replace(topk_ids=routed.topk_ids.long())
    call_moe(experts, routed)
    build = backend.build
    monkeypatch.setattr(backend, "build", lambda *job: built.append(backend.build_key(*job)) or build(*job))
    tune(Op.MOE_BF16)
    (reloaded,) = built
    call_moe(experts, routed)
    assert built == [reloaded] * 2
    built.clear()
    assert dispatch.warmup(ops="moe_bf16", experts=6, top_k=3).kernels == 0
    dispatch.warmup(ops="moe_bf16", experts=6, top_k=2, global_experts=6, activation="gelu")
    assert reloaded in built


def test_one_compiled_graph_uses_the_row_of_each_m():
    tune(Op.MOE_FP8_BLOCK), tune(Op.GROUPED_BF16, GROUPS)
    (experts, _), weights = layer(Op.MOE_FP8_BLOCK), normal(4, N, K)

    def both(routed, ends):
        return dispatch.grouped_mm(call_moe(experts, routed), weights.mT, offs=ends)

    torch._dynamo.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="inductor" if weights.is_cuda else "aot_eager")
    for m, stance in ((9, "default"), (90, "fail_on_recompile")):
        arguments = layer(m=m)[1], on_device([1, 1, 5, m], torch.int32)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*arguments), both(*arguments))
    assert [use.calls for use in dispatch.stats().by_row] == [2] * 4
    x, *routing = arguments[0]
    operands = (x, experts.w13, experts.w2, *routing, experts.w13_scale, experts.w2_scale, None, None, None)
    torch.library.opcheck(
        torch.ops.gemm_dispatch.moe, (*operands, "silu", False, -1, [128, 128]), test_utils="test_faketensor"
    )


@pytest.mark.parametrize("ends", [[7, 7, 30, 40], [0, 0, 0, 40], [3, 9, 9, 33], [100, 100, 130, 300]])
def test_a_grouped_gemm_hits_with_torchs_result(ends):
    tune(Op.GROUPED_BF16, GROUPS)
    a, weights, offs = normal(max(40, ends[-1]), K + 8)[:, :K], normal(4, N, K), on_device(ends, torch.int32)
    expected = torch._grouped_mm(a, weights.mT, offs)[: ends[-1]]
    close(dispatch.grouped_mm(a, weights.mT, offs=offs)[: ends[-1]], expected)
    close(dispatch.grouped_mm(a, weights.mT.contiguous(), offs=offs)[: ends[-1]], expected)
    assert dispatch.grouped_mm(a, weights.requires_grad_().mT, offs=offs).requires_grad
    with pytest.raises(RuntimeError, match="int32"):
        dispatch.grouped_mm(a, weights.mT, offs=offs.long())
    assert counts() == (1, 3)


@pytest.mark.parametrize("hit", [True, False])
@pytest.mark.parametrize("op", [Op.MOE_BF16, Op.MOE_FP8_BLOCK])
def test_a_replayed_graph_follows_a_changed_routing(op, hit):
    if tensors.DEVICE == "cpu":
        pytest.skip("graphs need a GPU")
    if hit:
        tune(op)
    experts, routed = layer(op)
    call_moe(experts, routed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call_moe(experts, routed)
    for seed in (1, 2, 3):
        for held, new in zip(routed, make_tokens(20, K, 6 // seed, 2, seed=seed), strict=True):
            held.copy_(new)
        graph.replay()
        assert_right(result, experts, routed)
    assert counts() == ((2, 0) if hit else (0, 2))


def test_experts_past_two_to_the_31_bytes():
    """Only the experts that get tokens are filled, so the CPU never touches the rest."""
    n, k, routing = 512, 1024, Routing(2052, 2, 2052)
    tune(Op.MOE_BF16, routing.dims, n, k)
    last = make_experts(Op.MOE_BF16, 2, n, k, device=tensors.DEVICE)
    w13, w2 = (each.new_empty(routing.experts, *each.shape[1:]) for each in (last.w13, last.w2))
    w13[-2:], w2[-2:] = last.w13, last.w2
    assert w2[-2].data_ptr() - w2.data_ptr() > 2**31
    routed = make_tokens(3, k, 2, 2, device=tensors.DEVICE)
    result = call_moe(
        ExpertWeights(Op.MOE_BF16, w13, w2), routed._replace(topk_ids=routed.topk_ids + routing.experts - 2)
    )
    assert_right(result, last, routed)
    assert counts() == (1, 0)
