"""The dispatcher on the CPU, where every call is a miss."""

import pytest
import torch
from torch.nn import functional

import dispatch
import dispatch.nn
from dispatch.tensors.layouts import row_stride
from tuning_tables import Op

FP8 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_whatever_torch_takes_gives_torchs_result(dtype):
    for x, weight in [((16,), (8, 16)), ((2, 3, 16), (8, 16)), ((0, 16), (8, 16)), ((3, 16), (16,)), ((3, 0), (8, 0))]:
        x, weight = normal(*x, dtype=dtype), normal(*weight, dtype=dtype)
        assert torch.equal(dispatch.linear(x, weight), functional.linear(x, weight))
    for a, b in [((16,), (16,)), ((4, 16), (16, 8)), ((2, 4, 16), (2, 16, 8)), ((16,), (3, 16, 8))]:
        a, b = normal(*a, dtype=dtype), normal(*b, dtype=dtype)
        assert torch.equal(dispatch.matmul(a, b), a @ b)


def test_tensors_of_other_kinds_go_to_torch():
    weight = torch.randn(8, 16)
    sparse = torch.eye(16).to_sparse()
    assert torch.equal(dispatch.matmul(sparse, weight.t()), weight.t())
    assert torch.equal(dispatch.matmul(sparse.to_sparse_csr(), weight.t()), weight.t())
    assert dispatch.linear(torch.empty(3, 16, device="meta"), weight.to("meta")).shape == (3, 8)
    nested = torch.nested.nested_tensor([torch.ones(2, 16), torch.ones(3, 16)], layout=torch.jagged)
    assert torch.equal(dispatch.linear(nested, weight).values(), functional.linear(nested, weight).values())
    assert torch.allclose(
        torch.vmap(dispatch.linear, (0, None))(torch.ones(2, 3, 16), weight)[0, 0], weight.sum(1), atol=1e-5
    )


@pytest.mark.parametrize(
    "arguments", [(normal(2, 16), normal(8, 15)), (normal(2, 16), torch.ones(8, 16)), (normal(2, 16), None), (3, 4)]
)
def test_wrong_arguments_raise_what_torch_raises(arguments):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        functional.linear(*arguments)
    with pytest.raises(theirs.type) as ours:
        dispatch.linear(*arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("shape_a", "shape_b", "op"),
    [
        ((), (), "fp8_tensor"),
        ((5, 1), (1, 32), "fp8_row"),
        ((1,), (32,), "fp8_row"),
        ((5,), (32, 1), "fp8_row"),
        ((5, 1), (), "fp8_row"),
    ],
)
@pytest.mark.parametrize("fast", [False, True])
def test_scales_choose_the_op(shape_a, shape_b, op, fast):
    a, weight, bias = normal(5, 48, dtype=FP8), normal(32, 48, dtype=FP8), normal(32)
    scale_a, scale_b = torch.rand(shape_a) + 0.5, torch.rand(shape_b) + 0.5
    out = dispatch.scaled_mm(a, weight.t(), scale_a, scale_b, bias, use_fast_accum=fast)
    exact = (a.double() * scale_a.reshape(-1, 1)) @ (weight.double() * scale_b.reshape(-1, 1)).T + bias
    assert out.dtype == torch.bfloat16
    assert (out - exact).norm() < 0.005 * exact.norm()
    assert [miss.op for miss in dispatch.stats().by_miss] == [op + "_fast" * fast]


@pytest.mark.parametrize("extra", [{"bias": normal(5, 32)}, {"bias": normal(1)}, {"out": torch.empty(5, 32).int()}])
def test_adapted_scales_do_not_let_through_what_torch_refuses(extra):
    with pytest.raises(RuntimeError, match=next(iter(extra))):
        dispatch.scaled_mm(
            normal(5, 48, dtype=FP8), normal(32, 48, dtype=FP8).t(), torch.ones(5), torch.ones(32), **extra
        )


def test_block_scales_are_told_by_their_shapes():
    a, weight = normal(3, 256, dtype=FP8), normal(144, 256, dtype=FP8)
    out = dispatch.scaled_mm(
        a, weight.t(), torch.tensor([[1.0, 0]] * 3), torch.tensor([[1.0, 2], [5, 5]]), out_dtype=torch.float32
    )
    first_block = a[:, :128].float() @ weight[:, :128].float().T
    assert torch.allclose(out, first_block * torch.tensor([1.0] * 128 + [2] * 16), atol=1e-3)
    assert dispatch.stats().by_miss[0].op == Op.FP8_BLOCK
    with pytest.raises((RuntimeError, ValueError)):
        dispatch.scaled_mm(a, weight.t(), torch.ones(3, 3), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("make", "stride"),
    [
        (lambda x: x, 64),
        (lambda x: x[:, :, :32], 64),
        (lambda x: x[:, -1:], 320),
        (lambda x: x[0, 0], 64),
        (lambda x: x[:, :3], None),
        (lambda x: x[..., ::2], None),
        (lambda x: x.transpose(0, 1), None),
        (lambda x: x[0, :1].expand(4, 64), None),
        (lambda x: x.view(-1, 20), None),
    ],
)
def test_rows_must_be_evenly_spaced_and_aligned(make, stride):
    assert row_stride(make(normal(2, 5, 64))) == stride


def test_a_compiled_graph_has_no_break_and_chooses_at_run_time():
    layer = dispatch.nn.Fp8Linear.from_linear(torch.nn.Linear(32, 32, dtype=torch.bfloat16))
    weight, packed = normal(32, 32), dispatch.mx.quantize(normal(32, 32))

    def model(x):
        x = dispatch.mx_linear(dispatch.matmul(dispatch.linear(x, weight), weight.t()), *packed)
        return dispatch.scaled_mm(layer(x).to(FP8), weight.to(FP8).t(), torch.ones(()), torch.ones(()))

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for m, stance in ((8, "default"), (2048, "fail_on_recompile")):
            with torch.compiler.set_stance(stance):
                out = compiled(x := normal(m, 32) / 100)
            assert torch.equal(out, model(x))
    seen = {(miss.op, miss.m): miss.count for miss in dispatch.stats().by_miss}
    assert seen == {
        (op, m): 4 if op == "bf16" else 2 for op in ("bf16", "mxfp4", "fp8_row", "fp8_tensor") for m in (8, 2048)
    }


def test_a_compiled_call_takes_a_jagged_input():
    nested = torch.nested.nested_tensor([normal(2, 16), normal(3, 16)], layout=torch.jagged)
    compiled, weight = torch.compile(dispatch.linear, fullgraph=True, backend="aot_eager"), normal(8, 16)
    assert torch.equal(compiled(nested, weight).values(), functional.linear(nested, weight).values())


def test_gradients_flow_eagerly_and_compiled():
    for run in (dispatch.linear, torch.compile(dispatch.linear, fullgraph=True, backend="aot_eager")):
        x, weight = torch.ones(3, 8, dtype=torch.bfloat16, requires_grad=True), normal(8, 8).requires_grad_()
        run(x, weight).sum().backward()
        assert torch.equal(weight.grad, torch.full((8, 8), 3.0))


def test_the_ops_pass_opcheck():
    ops, x, weight, one = torch.ops.gemm_dispatch, normal(4, 32), normal(16, 32), torch.ones(1)
    # The schema check compares inputs before and after, which torch cannot do in FP8.
    in_fp8 = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = [
        torch.library.opcheck(ops.linear, (x, weight, normal(16))),
        torch.library.opcheck(ops.mx_linear, (x, *dispatch.mx.quantize(weight), None)),
        torch.library.opcheck(
            ops.scaled_mm, (x.to(FP8), weight.to(FP8).t(), one, one, None, None, x.dtype, False), test_utils=in_fp8
        ),
        torch.library.opcheck(
            ops.fp8_linear, (x, weight.to(FP8), torch.ones(16, 1), None, None, False, False), test_utils=in_fp8
        ),
    ]
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}
