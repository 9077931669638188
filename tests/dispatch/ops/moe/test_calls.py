"""`dispatch.moe` and `dispatch.grouped_mm` where no kernel runs."""

import logging

import pytest
import torch
from torch.nn import functional

import dispatch
from tests.builders import row, table
from tests.dispatch.experts import assert_right, call_moe, exact_moe, make_experts, make_tokens, tokens_dtype
from tests.dispatch.tensors import counts
from tuning_tables import Op, TorchConfig, merge_table
from tuning_tables.families import MOE, Routing
from tuning_tables.files import user_tables_dir
from tuning_tables.ops import ops_of

MAP = torch.tensor([-1, 1, -1, 0, 2, 3], dtype=torch.int32)


@pytest.mark.parametrize("op", list(ops_of(MOE)))
def test_the_op_is_told_from_the_tensors_and_a_miss_has_its_dims(op, caplog):
    caplog.set_level(logging.INFO, "dispatch")
    experts = make_experts(op, 4, 128, 256, expert_map=MAP)
    routed = make_tokens(5, 256, 6, 2, dtype=tokens_dtype(op))
    assert_right(call_moe(experts, routed, block_shape=None, global_num_experts=6), experts, routed)
    (miss,) = dispatch.stats().by_miss
    assert (miss.op, miss.m, miss.n, miss.k, miss.weight.dims) == (op, 5, 128, 256, Routing(4, 2, 6).dims)
    problem = f"{op} M=5 N=128 K=256 experts=4 global_experts=6 top_k=2"
    assert problem in caplog.text
    dispatch.configure(on_miss="error")
    with pytest.raises(dispatch.MissError, match=problem):
        call_moe(experts, routed)


@pytest.mark.parametrize(("m", "top_k"), [(0, 2), (3, 0)])
def test_no_tokens_and_no_choices_give_zeros_and_are_not_counted(m, top_k):
    result = call_moe(make_experts(Op.MOE_FP8_BLOCK, 4, 128, 256), make_tokens(m, 256, 4, top_k))
    assert (result.shape, result.count_nonzero(), counts()) == ((m, 256), 0, (0, 0))


def test_fp32_autocast_gradients_and_out():
    experts, routed = make_experts(Op.MOE_BF16, 4, 16, 32, dtype=torch.float32), make_tokens(5, 32, 4, 2)
    routed = routed._replace(x=routed.x.float().requires_grad_())
    with torch.autocast("cpu", torch.bfloat16):
        result = call_moe(experts, routed)
    exact = exact_moe(experts, routed)
    torch.testing.assert_close(result, exact.float())
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), routed.x) for each in (result, exact)))
    x = routed.x.detach().clone()
    assert call_moe(experts, routed._replace(x=x), out=x) is x
    assert torch.equal(x, result)
    assert [(miss.op, miss.curable) for miss in dispatch.stats().by_miss] == [("float32", False)]


@pytest.mark.parametrize("op", [op for op in ops_of(MOE) if op.is_fp8])
def test_gradients_pass_through_the_quantising(op):
    experts, routed = make_experts(op, 4, 128, 256), make_tokens(5, 256, 4, 2)
    expected = call_moe(experts, routed)
    routed.x.requires_grad_()
    result, exact = call_moe(experts, routed), exact_moe(experts, routed)
    (ours,), (theirs,) = (torch.autograd.grad(each.mean(), routed.x) for each in (result, exact))
    assert torch.equal(result, expected)
    assert (ours - theirs).norm() < 0.06 * theirs.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(1, 5, 256).bfloat16()}, "x must be a matrix"),
        ({"x": torch.ones(5, 128).bfloat16()}, r"w13 must be \[experts, 2 N, 128\]"),
        ({"w2": torch.ones(4, 128, 256)}, r"w2 \[experts, 256, N\]"),
        ({"w2": torch.ones(4, 256, 128).bfloat16()}, "both be float8_e4m3fn"),
        ({"w13": torch.ones(4, 256, 256).bfloat16(), "w2": torch.ones(4, 256, 128).bfloat16()}, "scales and block"),
        ({"w13": None}, "w13 must be a tensor"),
        ({"a1_scale": 0.5}, "a1_scale must be a tensor"),
        ({"topk_ids": torch.ones(4, 2).int()}, r"must both be \[5, top_k\]"),
        ({"topk_ids": torch.ones(5, 2)}, "topk_ids integers"),
        ({"w2_scale": None}, "need w13_scale and w2_scale"),
        ({"w13_scale": torch.ones(4, 2)}, r"must be \[4\] and \[4\], or \[4, 256, 1\]"),
        ({"block_shape": [128, 128]}, r"must be \[4, 2, 2\] and \[4, 2, 1\]: got"),
        ({"block_shape": [64, 64]}, "block_shape must be"),
        ({"a2_scale": torch.ones(4)}, "one number"),
        ({"activation": "relu"}, "choose from silu, gelu, gelu_tanh"),
        ({"global_num_experts": 8}, "with no expert_map, has 4"),
        ({"global_num_experts": 8, "expert_map": MAP}, "expert_map has 6"),
        ({"expert_map": MAP.float()}, "expert_map must hold an integer"),
        ({"out": torch.ones(5, 256)}, r"out must be bfloat16 \[5, 256\]"),
    ],
)
def test_arguments_that_make_no_layer_get_one_clear_error(changes, message):
    arguments = make_experts(Op.MOE_FP8_TENSOR_FAST, 4, 128, 256)._asdict() | make_tokens(5, 256, 4, 2)._asdict()
    del arguments["op"]
    with pytest.raises(dispatch.InputError, match=message):
        dispatch.moe(**arguments | changes)
    assert counts() == (0, 0)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_compiled_layer_gives_the_eager_result(needs_grad):
    experts, routed = make_experts(Op.MOE_BF16, 4, 16, 32, expert_map=MAP), make_tokens(5, 32, 6, 2)
    routed.topk_weights.requires_grad_(needs_grad)
    torch._dynamo.reset()
    result = torch.compile(call_moe, fullgraph=True, backend="eager")(experts, routed, activation="gelu")
    assert (result.requires_grad, counts()) == (needs_grad, (0, int(not needs_grad)))
    assert torch.equal(result, call_moe(experts, routed, activation="gelu"))


def test_lookup_takes_the_dims():
    rows = [row(1, 64, 128, 256, "moe_bf16", TorchConfig(), dims=Routing(4, 2, each).dims) for each in (4, 6)]
    merge_table(table(*rows), user_tables_dir())

    def found(**dims):
        return dispatch.lookup(5, 128, 256, "moe_bf16", "h100", **{"experts": 4, "top_k": 2} | dims).row

    assert [found(), found(global_experts=4), found(global_experts=6), found(top_k=3)] == [rows[0], *rows, None]
    with pytest.raises(dispatch.InputError, match="needs experts and top_k"):
        found(top_k=None)
    with pytest.raises(dispatch.InputError, match="bf16 has no experts"):
        dispatch.lookup(5, 128, 256, "bf16", "h100", experts=4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("a", "b", "ends"),
    [
        ((24, 32), (3, 32, 16), [8, 8, 24]),
        ((0, 32), (3, 32, 16), [0, 0, 0]),
        ((3, 8, 32), (3, 32, 16), None),
        ((16, 32), (32, 16), [8, 16, 32]),
        ((3, 8, 32), (32, 24), [8, 16, 24]),
    ],
)
def test_every_grouped_form_gives_torchs_result(a, b, ends, dtype):
    a, b, offs = torch.randn(a).to(dtype), torch.randn(b).to(dtype), ends and torch.tensor(ends, dtype=torch.int32)
    assert torch.equal(dispatch.grouped_mm(a, b, offs=offs), functional.grouped_mm(a, b, offs=offs))
    assert counts() == (0, int(len(a) > 0))


def test_a_grouped_gemm_that_torch_refuses_gets_torchs_error():
    with pytest.raises(RuntimeError, match="offsets"):
        dispatch.grouped_mm(torch.ones(8, 32).bfloat16(), torch.ones(3, 32, 16).bfloat16())
