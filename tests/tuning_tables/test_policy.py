"""The order in which a call tries rows and guesses. tests/server/test_one_policy.py holds its users to it."""

from dataclasses import replace

import pytest

from tests.builders import row, sm90, table
from tests.engine_rows import engine_rows, layer
from tuning_tables import Bucket, Entry, Index, Op, TorchConfig, WeightKey, policy
from tuning_tables.catalog import Tier
from tuning_tables.keys import CHAINED, DIMENSIONS

OP = Op.FP8_ROW_FAST
WEIGHT = WeightKey(OP, 512, 256)
CHAINED_CALL = policy.as_called(WEIGHT, chained=True)


def index(*rows, rival="vllm"):
    return Index([Entry(table(*rows), "here")], "h100", rival=rival)


def raced(m_min=1, m=64, vllm_us=20.0, **fields):
    return row(m_min, m, op=OP, rivals_us={"vllm": vllm_us} if vllm_us else {}, **fields)


@pytest.mark.parametrize(
    ("vllm_us", "key", "hit"), [(20.0, CHAINED_CALL, True), (5.0, CHAINED_CALL, False), (None, WEIGHT, True)]
)
def test_a_chained_row_decides_if_it_won_or_lost_its_race(vllm_us, key, hit):
    rows = index(raced(), raced(vllm_us=vllm_us, dims=(CHAINED,)))
    choice = policy.choose(rows, CHAINED_CALL, 8, "heuristic")
    assert (choice.weight, choice.decision.hit, choice.guess_m) == (key, hit, 8 if hit else None)
    assert policy.choose(rows, WEIGHT, 8).decision.row.dims == ()


@pytest.mark.parametrize(("name", "hit"), [("mine", False), ("other", True)])
def test_a_renewed_row_that_now_loses_takes_its_old_copy_out_of_use(name, hit):
    renewed = Entry(table(raced(vllm_us=5.0, date="2026-06-01T00:00:00+00:00"), name=name), "user", Tier.USER)
    rows = Index([renewed, Entry(table(raced()), "shipped", Tier.SHIPPED)], "h100", rival="vllm")
    assert policy.choose(rows, WEIGHT, 8).decision.hit == hit


def test_a_chained_call_keeps_its_other_dimensions(monkeypatch):
    monkeypatch.setitem(DIMENSIONS, "later", int)
    later = ("later", 8)
    rows = index(raced(dims=(CHAINED,)), raced(1, 8, dims=(CHAINED, later)), raced(dims=(later,)))
    called = policy.as_called(WEIGHT.with_dim(*later), chained=True)
    assert [policy.look_up(rows, called, m).row.dims for m in (8, 9)] == [(CHAINED, later), (later,)]


def test_a_range_is_covered_by_chained_and_ordinary_rows_together():
    rows = index(raced(1, 8, dims=(CHAINED,)), raced(9, 16, config=TorchConfig()))
    assert [policy.covers(rows, CHAINED_CALL, Bucket(1, m)) for m in (16, 17)] == [True, False]
    assert not policy.covers(rows, WEIGHT, Bucket(1, 16))
    assert (policy.has_kernel_row(rows, CHAINED_CALL), policy.has_kernel_row(rows, WEIGHT)) == (True, False)


def test_warm_up_builds_every_guess_that_a_call_can_get():
    neighbours = [raced(1, 64, n=n) for n in (384, 640)]
    rows = index(*neighbours, raced(13, 16, config=sm90(64, 32)), raced(17, 32, vllm_us=5.0))
    guessed = {policy.choose(rows, WEIGHT, m, "guarded").guess_m for m in range(1, 300)} - {None}
    assert policy.guesses_to_build(rows, WEIGHT, "guarded") == sorted(guessed) == [8, 16, 48, 64]
    assert policy.guesses_to_build(rows, WEIGHT, "torch") == []
    assert policy.choose(rows, WEIGHT._replace(batch_invariant=True), 8, "heuristic").guess_m is None


@pytest.mark.parametrize(
    ("engine", "op", "runs_triton"),
    [("vllm", Op.MOE_FP8_BLOCK, True), ("vllm", Op.MOE_FP8_ROW_FAST, False), ("sglang", Op.MOE_FP8_ROW_FAST, True)],
)
def test_a_config_for_an_engines_triton_kernel_counts_only_where_it_runs_that_kernel(engine, op, runs_triton):
    key = layer(engine, op)
    choice = policy.choose_in_engine(index(*engine_rows(key), rival=engine), key.with_dim("engine", None), 8)
    assert (choice.decision.hit, choice.weight == key) == (runs_triton, runs_triton)


def test_an_engine_keeps_its_kernel_where_that_won_or_is_the_rows_own_baseline():
    half = WEIGHT._replace(op=Op.BF16)
    torch_row = raced(config=TorchConfig())
    rows = index(torch_row, raced(65, 128, vllm_us=5.0), replace(torch_row, op=Op.BF16))
    calls = [(WEIGHT, 8), (WEIGHT, 65), (WEIGHT, 129), (half, 8)]
    assert [policy.stays_with_engine(rows, policy.choose(rows, *call)) for call in calls] == [False, True, False, True]
