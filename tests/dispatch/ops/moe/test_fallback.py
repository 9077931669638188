import pytest
import torch

from dispatch.backends.activations import Activation
from dispatch.ops.moe import sorting
from dispatch.ops.moe.fallback import ExpertWeights, grouped_mm_fallback, moe_fallback
from tests.dispatch.experts import assert_right, make_experts, make_tokens, tokens_dtype
from tuning_tables import Op
from tuning_tables.families import MOE
from tuning_tables.ops import ops_of


@pytest.fixture(autouse=True, params=["this routing", "any routing"])
def each_way_of_sorting(request, monkeypatch):
    """The second is what runs on a GPU and under a tracer."""
    monkeypatch.setattr(sorting, "is_traced", lambda: request.param == "any routing")


@pytest.mark.parametrize("op", list(ops_of(MOE)))
@pytest.mark.parametrize("m", [0, 1, 5, 70])
def test_every_format_agrees_with_float64(op, m):
    n, k = (192, 320) if op.has_swizzled_experts else (128, 256) if op.has_tiled_experts else (144, 272)
    experts = make_experts(op, 6, n, k, activation=list(Activation)[m % 3])
    routed = make_tokens(m, k, 6, 3, dtype=tokens_dtype(op))
    assert_right(moe_fallback(routed.x, experts, *routed[1:]), experts, routed)


@pytest.mark.parametrize("op", [Op.MOE_BF16, Op.MOE_FP8_TENSOR_FAST])
def test_ids_of_other_ranks_or_out_of_range_add_nothing_and_nan_stays_in_its_token(op):
    experts = make_experts(op, 2, 64, 128, expert_map=torch.tensor([-1, 1, -1, 0, 9], dtype=torch.int32))
    routed = make_tokens(20, 128, 5, 2)
    routed.topk_ids[:3] = torch.tensor([[1, 3], [-1, 5], [2**31 - 1, -7]])
    routed.x[:2] = torch.nan
    result = moe_fallback(routed.x, experts, *routed[1:])
    assert_right(result, experts, routed)
    assert (result[0].isnan().all(), result[1:3].count_nonzero()) == (True, 0)


def test_a_rank_that_no_token_goes_to_gives_zeros():
    experts, routed = make_experts(Op.MOE_BF16, 2, 64, 128), make_tokens(3, 128, 2, 2)
    assert moe_fallback(routed.x, experts, routed.topk_weights, routed.topk_ids + 2).equal(torch.zeros_like(routed.x))


def test_the_fallback_needs_no_values_so_it_never_waits_for_a_gpu():
    experts, routed = (
        make_experts(Op.MOE_FP8_BLOCK, 4, 128, 256, device="meta"),
        make_tokens(9, 256, 4, 2, device="meta"),
    )
    assert moe_fallback(routed.x, experts, *routed[1:]).shape == (9, 256)


def test_a_grouped_gemm_agrees_with_torchs():
    a, weights = torch.randn(40, 32).bfloat16(), torch.randn(4, 16, 32).bfloat16()
    offsets = torch.tensor([7, 7, 30, 33], dtype=torch.int32)
    result = grouped_mm_fallback(a, weights, offsets)
    torch.testing.assert_close(result[:33], torch._grouped_mm(a, weights.mT, offsets)[:33])
    assert not result[33:].any()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("w13", "w2", "router_weight"), [(2**-5, 2**-10, 1), (2**-7, 4, 2**-8)], ids=["gate times up", "down"]
)
def test_fp16_overflows_only_if_the_result_does(fp8, w13, w2, router_weight):
    """In the first case the gated values pass 65504, and in the second the expert's output before its weight."""
    x, gate = torch.eye(1, 64).half() * 8192, 8192 * w13
    weights = [torch.full(shape, value).half() for shape, value in (((1, 32, 64), w13), ((1, 64, 16), w2))]
    experts = ExpertWeights(Op.MOE_FP16, *weights)
    if fp8:
        ones = (torch.ones_like(each).to(torch.float8_e4m3fn) for each in weights)
        experts = ExpertWeights(Op.MOE_FP8_TENSOR_FAST, *ones, torch.tensor([w13]), torch.tensor([float(w2)]))
    out = moe_fallback(x, experts, torch.full((1, 1), router_weight).float(), torch.tensor([[0]]))
    assert (out.dtype, out.unique().tolist()) == (torch.float16, [16 * gate * gate * w2 * router_weight])
