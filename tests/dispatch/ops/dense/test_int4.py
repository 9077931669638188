"""`int4_linear`, `gated_linear` with an int4 weight, and `Int4Linear`."""

import pytest
import torch
from torch.nn import functional

import dispatch
from dispatch import InputError, int4
from dispatch.nn import Int4Linear
from dispatch.ops.dense.int4 import int4_gemm
from tests.dispatch import stand_in, tensors
from tests.dispatch.backends.gemms import relative_error
from tests.dispatch.tensors import counts, normal
from tuning_tables import Op
from tuning_tables.keys import CHAINED, with_dim

N, K = 512, 640
AWQ_64 = (("group_size", 64), ("zero_points", 1))


def operands(dtype=torch.bfloat16, group_size=128, zero_points=False):
    weight = int4.quantize(normal(N, K, dtype=dtype) / 24, group_size, zero_points=zero_points)
    return normal(2, 5, K, dtype=dtype), weight, normal(N, dtype=dtype)


def exact(x, weight, bias):
    return functional.linear(x.double(), int4.dequantize_reference(weight).double(), bias.double())


def exact_gated(*operands):
    gate, up = exact(*operands).chunk(2, -1)
    return functional.gelu(gate) * up


def gated(*operands):
    return dispatch.gated_linear(*operands, activation="gelu")


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")


@pytest.mark.parametrize(("op", "dtype"), [("int4_bf16", torch.bfloat16), ("int4_fp16", torch.float16)])
def test_a_row_serves_only_weights_that_are_grouped_as_its_key_says(hopper_or_stand_in, tuned, op, dtype):
    tuned(op, N, K, dims=AWQ_64)
    for grouping in ((64, True), (64, False), (-1, True)):
        call = operands(dtype, *grouping)
        assert relative_error(dispatch.int4_linear(*call), exact(*call)) < torch.finfo(dtype).eps / 2
    assert counts() == (1, 2)
    cures = sorted(miss.cure for miss in dispatch.stats().by_miss)
    assert ["--dims group_size=64" in cures[0], "--dims zero_points=1" in cures[1]] == [True, True]
    assert dispatch.lookup(10, N, K, op, 0 if tensors.DEVICE == "cuda" else "h100", group_size=64, zero_points=True).hit


def test_whole_channels_use_the_row_of_groups_of_128(hopper_or_stand_in, tuned):
    tuned("int4_bf16", N, K)
    for group_size in (128, -1):
        call = operands(group_size=group_size)
        assert relative_error(dispatch.int4_linear(*call), exact(*call)) < 0.004
    assert counts() == (2, 0)


def test_a_gated_call_is_one_kernel_with_a_row_and_two_without(hopper_or_stand_in, tuned):
    call = operands(torch.float16, 64, True)
    for op, hits_and_misses in ((Op.INT4_FP16, (1, 1)), (Op.GATED_INT4_FP16, (1, 0))):
        tuned(op, N, K, dims=AWQ_64)
        dispatch.reset_stats()
        assert relative_error(gated(*call), exact_gated(*call)) < 0.001
        assert (counts(), [use.row.op for use in dispatch.stats().by_row]) == (hits_and_misses, [op])


def test_operands_that_the_kernel_cannot_take_miss_and_are_still_right(hopper_or_stand_in, tuned):
    tuned("int4_bf16", N, K)
    x, weight, bias = operands()
    strided = weight._replace(scales=weight.scales.repeat(1, 2)[:, :N])
    for call in ((x.half(), weight, bias.half()), (x, strided, bias), (x.clone().requires_grad_(), weight, bias)):
        out = dispatch.int4_linear(*call)
        assert relative_error(out.detach(), exact(x, weight, bias)) < 0.004
    assert out.requires_grad
    assert counts() == (0, 3)


def test_a_chained_call_runs_its_own_row_with_early_weight_loads(on_cpu, monkeypatch, tuned):
    stand_in.install(monkeypatch)
    tuned("int4_bf16", N, K, dims=with_dim(AWQ_64, *CHAINED))
    call = operands(torch.bfloat16, 64, True)
    dispatch.int4_linear(*call), int4_gemm(*call, True, True)
    assert (counts(), [(each.dependent, each.constant_weights) for each in stand_in.launched]) == (
        (1, 1),
        [(True, True)],
    )


def test_compiled_calls_have_no_break_and_choose_at_run_time(hopper_or_stand_in, tuned):
    tuned("int4_bf16", N, K), tuned("gated_int4_bf16", N, K)
    _, weight, bias = operands()
    layer = Int4Linear.from_weight(weight, bias)

    def model(x):
        return torch.cat([layer(x), dispatch.int4_linear(x, weight), gated(x, weight, bias)], 1)

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for m, stance in ((8, "default"), (100, "fail_on_recompile")):
            with torch.compiler.set_stance(stance):
                out = compiled(x := normal(m, K))
            assert torch.equal(out, model(x))
    assert (counts(), len(dispatch.stats().by_row)) == ((12, 0), 4)


@pytest.mark.parametrize(("call", "reference"), [(dispatch.int4_linear, exact), (gated, exact_gated)])
def test_gradients_reach_the_input_eagerly_and_compiled(on_cpu, call, reference):
    x, weight, bias = operands()
    torch._dynamo.reset()
    (expected,) = torch.autograd.grad(reference(x.requires_grad_(), weight, bias).sum(), x)
    for run in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        assert relative_error(*torch.autograd.grad(run(x, weight, bias).sum(), x), expected.double()) < 0.01


def test_the_ops_pass_opcheck(on_cpu):
    ops, (x, weight, bias) = torch.ops.gemm_dispatch, operands()
    results = [
        torch.library.opcheck(ops.int4_linear, (x, *weight, bias)),
        torch.library.opcheck(ops.gated_int4_linear, (x[0], *weight, None, "silu")),
    ]
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("hits", [False, True])
def test_a_cuda_graph_replays_on_new_input(tuned, hits):
    if hits:
        tuned("int4_bf16", N, K), tuned("gated_int4_bf16", N, K)
    call, graph = operands(), torch.cuda.CUDAGraph()
    dispatch.int4_linear(*call), gated(*call)
    with torch.cuda.graph(graph):
        out, gated_out = dispatch.int4_linear(*call), gated(*call)
    call[0].normal_()
    graph.replay()
    assert max(relative_error(out, exact(*call)), relative_error(gated_out, exact_gated(*call)) / 2) < 0.004
    assert counts()[0] == 4 * hits


def test_bad_calls_get_clear_errors_and_empty_ones_an_empty_result(on_cpu):
    x, weight, _ = operands()
    for call in (dispatch.int4_linear, gated):
        assert call(x[:0], weight).shape == (0, 5, N // 2 if call is gated else N)
        with pytest.raises(InputError, match="5 groups"):
            call(x[..., :128], weight._replace(codes=weight.codes[:2]))
    with pytest.raises(InputError, match="must be an Int4Weight"):
        dispatch.int4_linear(x, weight.codes)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        dispatch.int4_linear(x[..., :512], weight)
    with pytest.raises(InputError, match="640"):
        gated(x[..., :512], weight)
    with pytest.raises(InputError, match="no x_scale"):
        dispatch.gated_linear(x[0], weight, quantize="row")


def test_a_patch_report_and_warm_up_know_a_layers_grouping(hopper_or_stand_in, tuned):
    tuned("int4_bf16", N, K, dims=AWQ_64)
    model = torch.nn.ModuleList(Int4Linear.from_weight(operands(group_size=64, zero_points=each)[1]) for each in (1, 0))
    report = dispatch.patch(model)
    assert (report.hits, report.misses) == (1, 1)
    assert "1 x int4_bf16 N=512 K=640 group_size=64 zero_points=1: hit" in str(report)
    assert [dispatch.warmup(part, device="h100").kernels > 0 for part in model] == [True, False]


def test_a_state_dict_loads_only_into_a_layer_that_reads_its_bytes_alike(on_cpu):
    x, weight, bias = operands(torch.float16, 32)
    state = Int4Linear.from_weight(weight, bias).state_dict()
    (layer := Int4Linear(K, N, dtype=torch.float16, group_size=32)).load_state_dict(state)
    assert torch.equal(layer(x), dispatch.int4_linear(x, weight, bias))
    for other, saved, why in (
        (Int4Linear(K, N, group_size=32), state, "not torch.bfloat16"),
        (Int4Linear(K, N, dtype=torch.float16), state, "size mismatch"),
        (layer, Int4Linear.from_weight(operands(torch.float16, 32, True)[1]).state_dict(), "zero_points=True"),
        (layer, torch.nn.Linear(K, N).state_dict(), "from_linear"),
    ):
        with pytest.raises(RuntimeError, match=why):
            other.load_state_dict(saved)
