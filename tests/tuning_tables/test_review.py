"""What a change of tables does to each engine."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import CUBLASLT_13_1_0, raced, row, sm90, table
from tests.engine_rows import layer, tiles
from tuning_tables import Entry, Index, Op, policy, read_table
from tuning_tables.gains import gain_text
from tuning_tables.keys import CHAINED, FALLBACK
from tuning_tables.review import Side, regressions, review

FIXTURES = Path(__file__).parents[1] / "fixtures"
WIDE = sm90(64, 128, op=Op.FP8_ROW_FAST)


def side(own, *others):
    return Side(Index([Entry(each, "") for each in (own, *others)], "h100"), [own])


def told(old, new, *others, caller="vllm"):
    effects = review(*(side(table(*rows), *others) for rows in (old, new)))[caller]
    return [(str(each.bucket), each.kind) for each in effects]


@pytest.mark.parametrize(
    ("new", "kind"),
    [
        (raced(vllm=9), "lost"),
        (raced(sglang=12), "lost"),
        (raced(vllm=11), "retimed"),
        (raced(vllm=12.1), "noise"),
        (raced(vllm=12, time_us=11), "slower"),
        (raced(vllm=11, config=WIDE), "slower"),
        (raced(vllm=12, time_us=8), "faster"),
    ],
)
def test_each_kind_of_effect(new, kind):
    assert told([raced(vllm=12)], [new]) == [("1..64", kind)]
    assert bool(regressions(side(table(raced(vllm=12))), side(table(new)))) == (kind in ("lost", "slower"))


def test_races_at_different_m_are_slower_only_by_a_wide_margin():
    def at_8(vllm):
        return [raced(1, 8, config=WIDE, vllm=vllm), raced(9, 64, vllm=20)]

    assert [told([raced(vllm=20)], at_8(vllm)) for vllm in (18, 12)] == [[("1..8", "unmeasured")], [("1..8", "slower")]]


def test_a_range_that_another_table_takes_over_is_not_lost():
    other = table(raced(1, 64, vllm=12), name="other")
    assert told([raced(1, 64, vllm=12), raced(65, 128, vllm=12)], [], other) == [("65..128", "lost")]


def test_chained_rows_and_their_ordinary_rows_are_each_told_once():
    def both(vllm):
        return [raced(1, 64, vllm=vllm), replace(raced(1, 8, vllm=vllm), dims=(CHAINED,))]

    assert told(both(12), both(9)) == [("1..64", "lost"), ("1..8", "lost")]


def test_a_fallback_row_counts_for_hosts_with_another_cublaslt():
    tied, spare = row(op="bf16", config=CUBLASLT_13_1_0), row(op="bf16", dims=(FALLBACK,))
    assert told([tied, spare], [tied]) == [("1..64", "lost")]


def test_a_config_for_an_engines_own_kernel_counts_for_that_engine_alone():
    key = layer("sglang")
    tuned = row(1, 64, key.n, key.k, key.op, tiles("sglang"), dims=key.dims)
    found = [told([tuned], [], caller=caller) for caller in ("sglang", "vllm", "direct")]
    assert found == [[("1..64", "lost")], [], []]


def test_a_wildcard_for_every_weight_is_reviewed():
    assert told([row(n=-1, k=-1, op="bf16")], []) == [("1..64", "lost")]


def test_deepseeks_renewed_rows_are_told_as_vllm_will_use_them():
    """Against torch these read as noise or slower. Only the later ones raced vLLM, and some lost to it."""
    unraced, renewed = (read_table(FIXTURES / f"deepseek_{name}.json") for name in ("unraced", "raced"))
    wins = {each.bucket for each in renewed.rows if each.origin.rivals_us.get("vllm", 0) >= each.time_us}
    assert 0 < len(wins) < len(renewed.rows)
    forward, back = (review(side(old), side(new))["vllm"] for old, new in ((unraced, renewed), (renewed, unraced)))
    assert {each.bucket for each in forward if each.kind == "gained"} == wins
    assert {each.bucket for each in back if each.kind == "lost"} == wins
    assert any("slower than vllm's kernel" in each.why for each in forward if each.kind == "unused")


RACES = st.lists(st.sampled_from([None, {}, {"vllm": 9}, {"vllm": 12}, {"vllm": 12, "sglang": 12}]), min_size=3)


@given(old=RACES, new=RACES, other=RACES, engine=st.sampled_from(["vllm", "sglang"]))
def test_lost_and_gained_are_exactly_where_the_policy_changes_its_answer(old, new, other, engine):
    def rows(races, *buckets):
        return [raced(*bucket, **race) for bucket, race in zip(buckets, races, strict=False) if race is not None]

    rest = table(*rows(other, (1, 2), (3, 9), (10, 12)), name="other")
    sides = [
        side(table(*each), rest) for each in (rows(old, (1, 4), (5, 8), (9, 16)), rows(new, (1, 6), (8, 8), (9, 20)))
    ]
    effects, indexes = review(*sides)[engine], [each.everything.against(engine, ()) for each in sides]
    for m in range(1, 22):
        runs = tuple(policy.choose(index, raced().key, m).runs_kernel for index in indexes)
        kinds = [each.kind for each in effects if each.bucket.holds(m) and each.kind in ("lost", "gained")]
        assert kinds == {(True, False): ["lost"], (False, True): ["gained"]}.get(runs, [])


def test_a_gain_leads_with_the_engines_and_names_a_stand_in():
    assert (
        gain_text(raced(vllm=11.5, sglang=12), 90, "sglang") == "1.20 times sglang, 1.15 times vllm, 1.25 times torch"
    )
    assert gain_text(row(op="fp8_row_fast", rivals_us={"tensorwise": 11.0}), 90).startswith(
        "1.10 times vllm's stand-in"
    )
    assert gain_text(row(rivals_us={"vllm": 11.0}), 90) == "1.25 times torch"  # on Hopper no engine calls fp8_row
