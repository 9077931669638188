"""What serves the range of a cuBLASLt row under another release of the library."""

from dataclasses import replace

import pytest

from tests.builders import CUBLASLT_13_1_0, row, sm90, table
from tuning_tables import Entry, Index, TorchConfig, codec, load_catalog
from tuning_tables.catalog import Tier
from tuning_tables.errors import TableError
from tuning_tables.fallback_rows import needs_fallback
from tuning_tables.file_formats import tabular
from tuning_tables.keys import CHAINED, DIMENSIONS, FALLBACK

TIED = row(config=CUBLASLT_13_1_0)
SPARE = row(config=sm90(64, 32), dims=(FALLBACK,))


def index(*tables, release="13.1.1", rival=None):
    entries = [Entry(each, each.name, Tier.USER, position=at) for at, each in enumerate(tables)]
    return Index(entries, "h100", versions={"cublaslt": release}, rival=rival)


def decide(*tables, m=8, dims=(), **host):
    return index(*tables, **host).lookup(m, 512, 256, "fp8_row", dims=dims)


def test_a_fallback_serves_only_while_its_cublaslt_row_cannot_run():
    both = table(TIED, SPARE)
    assert [match.row for match in index(both, release="13.1.0").serving()] == [TIED]
    assert [match.row for match in index(both).serving()] == [SPARE]
    assert "13.1.0, and 13.1.1 is loaded, so its fallback serves" in decide(both).reason
    assert not decide(table(SPARE)).hit


def test_a_fallback_has_the_place_of_its_cublaslt_row_and_may_be_in_another_table_of_that_name():
    other = table(row(), name="other")
    assert decide(table(TIED), other, table(SPARE)).row == SPARE
    assert decide(table(SPARE), other, table(TIED)).table == "other"
    assert decide(table(TIED), table(SPARE, name="other")).row.config == TorchConfig()


def test_without_a_fallback_another_row_serves_and_then_torch():
    tables = table(TIED, replace(SPARE, m=8)), table(row(1, 16), name="other")
    rows = [decide(*tables, m=m).row for m in (8, 9, 17, 65)]
    assert rows == [replace(SPARE, m=8), row(1, 16), replace(TIED, config=TorchConfig(), time_us=12.5), None]


@pytest.mark.parametrize(("vllm_us", "fallback_hits", "torch_hits"), [(9, 0, 0), (11, 1, 0), (13, 1, 1)])
def test_in_an_engine_each_must_beat_its_kernel(vllm_us, fallback_hits, torch_hits):
    tied, spare = (
        row(config=each.config, dims=each.dims, rivals_us={"vllm": float(vllm_us)}) for each in (TIED, SPARE)
    )
    for rows, hits in (((tied, spare), fallback_hits), ((tied,), torch_hits)):
        decision = decide(table(*rows), rival="vllm")
        assert (decision.hit, decision.lost) == (hits, not hits)


def test_a_chained_row_falls_to_its_fallback_then_to_our_plain_row_then_to_torch():
    tied, spare = replace(TIED, dims=(CHAINED,)), replace(SPARE, m=4, dims=(CHAINED, FALLBACK))
    mine = table(tied, spare, row(1, 16), row(17, 64, config=TorchConfig()))
    first, second, third = (decide(mine, m=m, dims=(CHAINED,)).row for m in (4, 16, 17))
    assert (first, second, third.config, third.dims) == (spare, row(1, 16), TorchConfig(), (CHAINED,))


def test_a_range_keeps_its_fallback_only_while_it_goes_to_cublaslt():
    merged = table(TIED, SPARE).with_rows([replace(TIED, m=8), row(9, 32)])
    assert [each.bucket for each in merged.rows if each.is_fallback] == [(1, 8), (33, 64)]


def test_fallbacks_are_exported_and_a_release_without_them_skips_and_keeps_them(monkeypatch):
    both = table(TIED, SPARE)
    assert tabular.from_records(enumerate(tabular._records(both)))[0].rows == both.rows
    text = codec.dumps(both)
    monkeypatch.delitem(DIMENSIONS, "fallback")
    older = codec.loads(text.encode(), "mine")
    assert (older.rows, [each.to_json() for each in older.foreign_rows]) == ((TIED,), [SPARE.to_json()])


def test_a_fallback_cannot_be_a_cublaslt_row():
    with pytest.raises(TableError, match="must not need one release"):
        table(replace(TIED, dims=(FALLBACK,))).check()


@pytest.mark.parametrize("device", ["h100-sxm", "h200"])
def test_no_shipped_range_is_a_miss_under_another_release(device):
    entries = load_catalog().entries
    tied = [each for entry in entries if entry.table.device == device for each in entry.table.rows]
    tied = [each for each in tied if needs_fallback(each.config)]
    anywhere, in_vllm = (Index(entries, device, versions={"cublaslt": "1.0.0"}, rival=name) for name in (None, "vllm"))
    as_tuned = Index(entries, device, rival="vllm")
    assert tied
    for each in tied:
        assert all(d.hit and not needs_fallback(d.row.config) for d in anywhere.across(each.key, each.bucket)), each
        if all(d.row is each for d in as_tuned.across(each.key, each.bucket)):
            assert all(d.hit or d.lost for d in in_vllm.across(each.key, each.bucket)), each
