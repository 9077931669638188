"""Which rows of one key serve: precedence, borrowing, staleness, and races against an engine."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import H100, row, sm90, table
from tuning_tables import (
    KNOWN_LIMITS,
    Entry,
    Index,
    InputError,
    TorchConfig,
    device_slug,
    find_table,
    merge_table,
    write_table,
)
from tuning_tables.catalog import Tier
from tuning_tables.configs.cublaslt import CublasLtConfig
from tuning_tables.devices import gpu_slug
from tuning_tables.files import user_tables_dir
from tuning_tables.rivals import Rival


def winner(*entries, m=8, device="h100", **options):
    return Index(entries, device, **options).lookup(m, 512, 256, "fp8_row")


def entry(name, *rows, tier=Tier.USER, named=False, **fields):
    return Entry(table(*(rows or [row()]), name=name, **fields), name, tier, named=named)


@given(st.lists(st.integers(1, 60), min_size=2, max_size=12, unique=True), st.booleans(), st.integers(1, 70))
def test_lookup_agrees_with_a_plain_search(edges, open_ended, m):
    edges.sort()
    rows = [row(low, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=False)]
    rows[-1] = replace(rows[-1], m=None) if open_ended else rows[-1]
    assert winner(entry("a", *rows), m=m).row == next((each for each in rows if each.bucket.holds(m)), None)


def test_precedence_is_device_then_source_then_exactness_then_age():
    old, new = row(date="2020-01-01"), row(date="2026-06-01")
    order = [
        entry("configured wildcard", row(n=-1, k=-1), tier=Tier.CONFIGURED),
        entry("user new", new),
        entry("user old", old),
        entry("user wildcard", row(n=-1, k=-1, date="2027-01-01")),
        entry("shipped", new, tier=Tier.SHIPPED),
        entry("borrowed", new, tier=Tier.CONFIGURED, device="h200"),
    ]
    assert [match.entry for match in winner(*reversed(order)).matches] == order
    assert "borrowed from h200" in winner(order[-1]).reason


def test_a_row_that_cannot_run_falls_through():
    small = H100.model_copy(update={"shared_bytes": 100_000})
    deep = entry("deep", row(config=sm90(num_pipeline_stages=12)), tier=Tier.CONFIGURED)
    assert winner(deep, entry("shallow"), limits=small).table == "shallow"
    assert "bytes of shared memory" in winner(deep, limits=small).reason


def test_opt_in_tables_and_replayed_rows_serve_only_when_asked_for():
    assert "only when it is named" in winner(entry("a", opt_in=True)).reason
    assert winner(entry("a", opt_in=True, named=True)).hit
    assert not winner(entry("a", row(kind="replayed"))).hit
    assert winner(entry("a", row(kind="replayed")), allow_replayed=True).hit


def test_a_hopper_row_is_a_miss_on_ada_with_its_reason():
    for config in (sm90(), TorchConfig()):
        found = winner(entry("a", row(config=config)), device="NVIDIA L40S")
        assert (found.status, int(found)) == ("miss", 0)
        assert "is for h100-sxm (sm_90), and l40s is sm_89" in found.reason


def test_a_row_from_other_versions_serves_and_is_stale():
    found = winner(
        entry("a", row(versions={"driver": "570", "torch": "2.11"})), versions={"driver": "580", "torch": "2.11"}
    )
    assert (found.hit, found.stale) == (True, ("driver 570 is now 580",))


def test_batch_invariant_rows_are_apart_and_come_from_one_table():
    first = entry("first", row(1, 64, invariant=True), tier=Tier.CONFIGURED)
    index = Index([first, entry("second", row(1, None, invariant=True))], "h100")
    assert [index.lookup(m, 512, 256, "fp8_row", True).table for m in (64, 65)] == ["first", None]
    assert not index.lookup(8, 512, 256, "fp8_row").hit


def test_maxs_wildcards_admit_only_the_llama_8b_shapes():
    index = Index([find_table("max_llama_8b_fp8")], "h100")
    assert [index.lookup(m, 6144, 4096, "fp8_tensor").row.m for m in (128, 129, 1025)] == [128, 1024, None]
    assert not index.lookup(128, 5120, 4096, "fp8_tensor").hit


@pytest.mark.parametrize(
    ("name", "lender"),
    [
        ("NVIDIA H100 PCIe", "h100-sxm"),
        ("NVIDIA H100 NVL", "h100-sxm"),
        ("NVIDIA H800", "h100-sxm"),
        ("NVIDIA H200 NVL", "h200"),
        ("NVIDIA GH200 480GB", "h200"),
        ("gh200", "h200"),
        ("NVIDIA L40", "l40s"),
        ("NVIDIA RTX 6000 Ada Generation", "l40s"),
        ("NVIDIA H20", None),
    ],
)
def test_a_gpu_borrows_from_its_nearest_kin(name, lender):
    dated = {"h100-sxm": "2026-01-01", "h200": "2026-02-01", "l40s": "2026-01-01"}
    entries = [entry(device, row(config=TorchConfig(), date=date), device=device) for device, date in dated.items()]
    assert (device_slug(name) in KNOWN_LIMITS, winner(*entries, device=name).table) == (True, lender)


@pytest.mark.parametrize("name", ["NVIDIA H100 80GB HBM3 MIG 3g.40gb", "NVIDIA H100 80GB HBM3"])
def test_part_of_a_card_is_not_the_gpu(name):
    part, slug = H100.model_copy(update={"sm_count": 60}), gpu_slug(name, 60)
    assert slug != gpu_slug("NVIDIA H100 80GB HBM3", 132) == "h100-sxm"
    assert "is for 132 SMs" in winner(entry("whole"), device=slug, limits=part).reason
    assert "is for 60 SMs" in winner(entry("part", limits=part)).reason
    write_table(table(row()), user_tables_dir())
    with pytest.raises(InputError, match="132 SMs, and the new rows for 60"):
        merge_table(table(row(), limits=part), user_tables_dir())


def test_a_cublaslt_algorithm_serves_only_under_the_release_that_made_it():
    mine = entry("a", row(config=CublasLtConfig(library_version=130100, algorithm=66)))
    assert winner(mine, versions={"cublaslt": "13.1.0"}).hit
    elsewhere = winner(mine, versions={"cublaslt": "12.8.4"})
    assert "from cuBLASLt 13.1.0, and 12.8.4 is loaded" in elsewhere.reason
    assert elsewhere.row.config == TorchConfig()


@pytest.mark.parametrize(
    ("rivals_us", "hit", "lost"),
    [
        ({"vllm": 11.0}, True, False),
        ({"vllm": 9.0, "tensorwise": 11.0}, False, True),
        ({"sglang": 11.0}, False, False),
        ({"tensorwise": 11.0}, True, False),
        ({"tensorwise": 9.0}, False, True),
    ],
)
def test_in_an_engine_a_row_serves_only_if_it_beat_that_engine(rivals_us, hit, lost):
    found = Index([entry("a", row(op="fp8_row_fast", rivals_us=rivals_us))], "h100", rival="vllm").lookup(
        8, 512, 256, "fp8_row_fast"
    )
    assert (found.hit, found.lost) == (hit, lost)


@pytest.mark.parametrize(
    ("rivals_us", "chosen", "few", "many"),
    [
        ({"vllm": 11.0}, None, "has not raced vllm's kernel, flashinfer", "covers"),
        ({"vllm": 11.0}, "vllm/deep_gemm", "covers", "covers"),
        ({"vllm": 11.0}, "vllm/cutlass", "has not raced vllm's kernel, cutlass", "has not raced"),
        ({"vllm/flashinfer": 11.0}, None, "covers", "has not raced vllm's kernel, deep_gemm"),
        ({"vllm/flashinfer": 9.0, "vllm/deep_gemm": 11.0}, None, "slower than vllm's kernel, flashinfer", "covers"),
        ({"vllm/cutlass": 11.0, "vllm/deep_gemm": 9.0}, "vllm/cutlass", "covers", "covers"),
        ({"tensorwise": 11.0}, "vllm/deep_gemm", "has not raced", "has not raced"),
    ],
)
def test_a_row_displaces_only_a_kernel_that_it_beat(rivals_us, chosen, few, many):
    block = row(op="fp8_block", rivals_us=rivals_us)
    index = Index([entry("a", block)], "h100", rival="vllm", layer_rivals=chosen and {block.key: (Rival(chosen),)})
    for m, expected in ((31, few), (32, many)):
        decision = index.decide(block.key, m)
        assert expected in decision.reason
        assert (decision.hit, decision.lost) == (expected == "covers", "slower" in expected)


def test_a_loss_on_this_gpu_is_not_undone_by_a_win_on_another():
    won = entry("won", row(rivals_us={"vllm": 11.0}), device="h200")
    assert winner(entry("lost", row(rivals_us={"vllm": 9.0})), won, rival="vllm").lost


def test_an_op_that_no_engine_calls_needs_no_race():
    assert winner(entry("a"), rival="vllm").hit


def test_a_row_that_lost_to_the_engine_hides_none_that_won():
    lost = entry("lost", row(config=TorchConfig(), rivals_us={"vllm": 9.0}), tier=Tier.CONFIGURED)
    assert winner(lost, entry("won", row(rivals_us={"vllm": 11.0})), rival="vllm").table == "won"
