"""The dispatcher on the CPU, where every call is a miss."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import dispatch
import dispatch.nn
from dispatch import runtime
from dispatch.errors import MissError
from dispatch.runtime.state import Runtime
from dispatch.telemetry import records
from dispatch.tensors.layouts import row_stride
from tests.builders import row, table
from tests.waiting import wait_until
from tuning_tables import InputError, Op, write_table
from tuning_tables.files import user_tables_dir
from tuning_tables.miss_file import read_misses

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


def test_a_miss_is_counted_by_bucket_and_logged_once_with_its_cure(caplog):
    caplog.set_level(logging.INFO, "dispatch")
    for m in (9, 16, 12, 17):
        dispatch.linear(normal(m, 64), normal(32, 64))
    dispatch.matmul(normal(3, 64), normal(64, 32))
    stats = dispatch.stats()
    assert (stats.hits, stats.misses) == (0, 5)
    assert [(miss.m, miss.count, miss.curable) for miss in stats.by_miss] == [
        (16, 3, True),
        (17, 1, True),
        (3, 1, False),
    ]
    assert [message.rpartition("; ")[2] for message in caplog.messages] == [
        "tune it with: tuner sweep --weight 32x64 --op bf16 --m 9",
        "tune it with: tuner sweep --weight 32x64 --op bf16 --m 17",
        "no row can cover it",
    ]
    dispatch.reset_stats()
    assert dispatch.stats().misses == 0


def test_threads_lose_no_count():
    x, weight = normal(1, 8), normal(8, 8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [dispatch.linear(x, weight) for _ in range(2000)], range(8)))
    assert dispatch.stats().misses == 16_000


def test_distinct_misses_have_a_limit(monkeypatch):
    monkeypatch.setattr(records, "MAX_DISTINCT_MISSES", 2)
    for n in (8, 16, 24, 32):
        dispatch.linear(normal(1, 8), normal(n, 8))
    stats = dispatch.stats()
    assert (stats.misses, len(stats.by_miss), stats.dropped) == (4, 2, 2)


def test_options_win_over_the_environment_and_bad_ones_change_nothing(monkeypatch):
    monkeypatch.setenv("DISPATCH_ON_MISS", "Error")
    with pytest.raises(MissError, match="tuner sweep --weight 8x16"):
        dispatch.linear(normal(2, 16), normal(8, 16))
    dispatch.configure(disable=True)
    for bad in ({"on_miss": "guess"}, {"table": "x"}, {"tables": "http://host?channel=beta"}, {"tables": 5}):
        with pytest.raises(InputError):
            dispatch.configure(**bad)
    dispatch.linear(normal(2, 16), normal(8, 16))
    assert dispatch.stats().misses == 1
    assert dispatch.configure(disable=None, on_miss="torch").disable is False
    monkeypatch.setenv("DISPATCH_DISABLE", "maybe")
    with pytest.raises(InputError, match="DISPATCH_DISABLE"):
        dispatch.configure()


def test_a_refused_token_leaves_the_miss_file_in_use(tmp_path):
    dispatch.configure(miss_file=tmp_path / "misses")
    with pytest.raises(InputError, match="ASCII"):
        dispatch.configure(tables="http://127.0.0.1:1", token="é")
    dispatch.linear(normal(2, 16), normal(8, 16))
    wait_until((tmp_path / "misses").exists)


def test_the_off_switch_works_beside_a_mistyped_variable(monkeypatch):
    monkeypatch.setenv("DISPATCH_LOG", "loud")
    monkeypatch.setenv("DISPATCH_DISABLE", "1")
    assert dispatch.linear(normal(2, 16), normal(8, 16)).shape == (2, 8)


def test_a_decision_made_under_replaced_options_is_not_kept(monkeypatch):
    decide = Runtime.decide

    def overtaken(self, *arguments):
        monkeypatch.setattr(Runtime, "decide", decide)
        dispatch.configure(on_miss="error")
        return decide(self, *arguments)

    monkeypatch.setattr(Runtime, "decide", overtaken)
    dispatch.linear(normal(2, 16), normal(8, 16))
    with pytest.raises(MissError):
        dispatch.linear(normal(2, 16), normal(8, 16))


def test_lookup_knows_of_the_off_switch_and_of_rivals():
    write_table(table(row(rivals_us={"vllm": 9.0})), user_tables_dir())
    verdicts = []
    for options in ({}, {"rival": "vllm"}, {"rival": "other"}, {"disable": True}):
        dispatch.configure(**options)
        verdicts.append(dispatch.lookup(8, 512, 256, device="h100").hit)
    assert verdicts == [True, False, True, False]


def test_lookup_follows_the_tables_and_the_settings(tmp_path, caplog):
    assert int(dispatch.lookup(8, 512, 256, device="h100")) == dispatch.DISPATCH_MISS
    write_table(table(row(), row(n=64, invariant=True)), user_tables_dir())
    (user_tables_dir() / "h100-sxm" / "broken.json").write_text("[")
    dispatch.reload()
    assert int(dispatch.lookup(8, 512, 256, "FP8_ROW", "h100")) == dispatch.DISPATCH_HIT
    dispatch.configure(tables=write_table(table(row(), name="first"), tmp_path))
    assert dispatch.lookup(8, 512, 256, device="h100").table == "first"
    assert len(caplog.records) == 1
    dispatch.configure(batch_invariant=True)
    assert [dispatch.lookup(8, n, 256, device="h100").hit for n in (512, 64)] == [False, True]
    write_table(table(), user_tables_dir())
    dispatch.reload()
    assert dispatch.lookup(8, 64, 256, device="h100").hit
    for bad in ((1, 0, 8), (1, 8, 8, "int8"), (1, 8, 8, "bf16", "cuda:99")):
        with pytest.raises(InputError):
            dispatch.lookup(*bad)


def test_the_miss_file_survives_a_kill(tmp_path):
    code = "import dispatch, time, torch; x = torch.ones(4, 8).bfloat16()\n"
    code += "dispatch.linear(x, x.repeat(2, 1)); time.sleep(99)"
    path = tmp_path / "new folder" / "misses"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"DISPATCH_MISS_FILE": str(path)}) as child:
        wait_until(lambda: path.exists() and path.stat().st_size)
        child.send_signal(signal.SIGKILL)
    assert [(miss.m, miss.n, miss.count) for miss in read_misses(path).misses] == [(4, 8, 1)]


def test_a_forked_worker_writes_its_own_counts_and_not_its_parents(tmp_path):
    dispatch.configure(miss_file=tmp_path / "misses")
    x = normal(8, 8)
    dispatch.linear(x, x)

    def work():
        torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
        for _ in range(5):
            dispatch.linear(x, x)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    runtime.reset()
    assert [miss.count for miss in read_misses(tmp_path / "misses").misses] == [6]


def test_a_miss_file_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    dispatch.configure(miss_file=tmp_path)
    for m in (1, 99):
        dispatch.linear(normal(m, 8), normal(8, 8))
        runtime.current().writer.flush()
    assert len(caplog.records) == 1


def test_a_compiled_graph_has_no_break_and_decides_at_run_time():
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
