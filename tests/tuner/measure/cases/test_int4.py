"""Tuning int4 weights, whose grouping is part of their key."""

import json
from functools import partial

import pytest

import dispatch
from tests.builders import sm90
from tests.dispatch import stand_in
from tests.tuner.cpu_measurer import measure_on_cpu
from tests.tuner.cpu_racer import Graph, compare_in_torch
from tuner.cli.options import dims_for
from tuner.measure import Status
from tuner.workloads import from_misses, from_model
from tuning_tables import Op, Problem, WeightKey
from tuning_tables.keys import CHAINED
from tuning_tables.misses import Miss
from tuning_tables.workload import with_fusion

AWQ_32 = (("group_size", 32), ("zero_points", 1))


@pytest.mark.parametrize("op", [Op.INT4_FP16, Op.GATED_INT4_BF16])
def test_a_race_has_weights_that_are_grouped_as_the_problem_says(racer, monkeypatch, op):
    compare_in_torch(monkeypatch)
    for dims in ((), AWQ_32):
        (outcome,) = racer.race(Problem(op, 20, 512, 256, dims), [sm90(24, 128, op, swap_operands=True)], 2)
        assert outcome.status is Status.OK, outcome.message
        assert [each.dims for each in stand_in.launched if getattr(each, "op", None) is op][-1] == dims


@pytest.mark.parametrize(("op", "flags"), [("int4_fp16", []), ("gated_int4_bf16", []), ("int4_bf16", ["--fusion"])])
def test_a_sweep_gives_rows_for_its_own_grouping(cli, racer, monkeypatch, op, flags):
    measure_on_cpu(racer, monkeypatch)
    racer.timer.capture = lambda gemm, steps, before=None: Graph(gemm, steps)
    workload = ("--weight", "256x192", "--op", op, "--dims", "group_size=32,zero_points=1", "--m", 8)
    result = cli("sweep", *workload, "--trials", 2, *flags)
    assert result.status == 0, result.err
    dispatch.reload()
    look_up = partial(dispatch.lookup, 8, 256, 192, op, "h100", chained=bool(flags))
    assert (look_up(**dict(AWQ_32)).row.config.backend, look_up().hit) == ("sm90", False)


def test_traffic_counts_the_scales_and_zero_points():
    bits = [
        8 * Op.INT4_BF16.family.weight_traffic(Problem(Op.INT4_BF16, 1, 16, 128, dims)) / 2048 for dims in ((), AWQ_32)
    ]
    assert bits == [4 + 16 / 128, 4 + 32 / 32]


def test_a_grouping_has_one_spelling_from_options_lists_and_misses(cli, tmp_path):
    def listed(*arguments):
        shapes = json.loads(cli("shapes", *arguments, "--json").out)
        return [(each.get("group_size"), each.get("zero_points")) for each in shapes]

    assert dims_for(Op.INT4_BF16, "group_size=128,zero_points=0") == ()
    assert dims_for(Op.INT4_BF16, "zero_points=1,group_size=32") == AWQ_32
    (path := tmp_path / "list.csv").write_text("op,m,n,k,group_size,zero_points\nint4_fp16,8,512,512,32,1\n")
    miss = Miss.of(WeightKey(Op.INT4_BF16, 512, 512, dims=AWQ_32), device="h100-sxm", m=8, reason="", curable=True)
    assert listed(path) == [(32, 1)]
    assert [each.weight.dims for each in from_misses([miss]).shapes] == [AWQ_32]


@pytest.mark.parametrize(
    ("op", "dims", "why"),
    [
        ("int4_bf16", "group_size=16", "32 or 64"),
        ("int4_bf16", "zero_points=2", "must be 1"),
        ("mxfp4", "group_size=32", "mxfp4 has no group_size"),
    ],
)
def test_a_grouping_that_no_weight_has_is_refused(cli, op, dims, why):
    refused = cli("sweep", "--weight", "512x512", "--op", op, "--dims", dims)
    assert (refused.status, why in refused.err) == (2, True)


def test_fusion_chains_int4_weights_and_gates_the_gate_up():
    shapes = with_fusion(from_model("llama-8b-bf16", ops=[Op.INT4_BF16])).shapes
    assert {each.weight.dims for each in shapes} == {(CHAINED,)}
    assert [(each.op, each.n) for each in shapes if each.op.is_gated] == [("gated_int4_bf16", 28672)]
