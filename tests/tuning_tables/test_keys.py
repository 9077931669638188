"""A weight's dimensions: one that this release is given, and one that only a later release knows."""

import json
from dataclasses import replace

import pytest

from tests.builders import row, table
from tuning_tables import Entry, Index, Op, Problem, TableError, codec, keys
from tuning_tables.families import Routing
from tuning_tables.file_formats import export_table, import_tables
from tuning_tables.miss_file import append_misses, read_misses
from tuning_tables.misses import Miss

PLAIN, EIGHT, SIXTY = (replace(row(), dims=dims) for dims in ((), (("later", 8),), (("later", 60),)))


@pytest.fixture
def dimension(monkeypatch):
    monkeypatch.setitem(keys.DIMENSIONS, "later", int)


@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
def test_one_line_adds_a_dimension_to_tables_and_lookups(dimension, tmp_path, format):
    (path := tmp_path / "table").write_bytes(export_table(table().with_rows([PLAIN, EIGHT, SIXTY]), format).content)
    (read,) = import_tables(path).tables
    index = Index([Entry(read, "here")], "h100")
    assert [index.decide(each.key, 8).row for each in (PLAIN, EIGHT, SIXTY)] == [PLAIN, EIGHT, SIXTY]
    other = index.lookup(8, 512, 256, "fp8_row", dims=(("later", 9),))
    assert other.reason == "no row for fp8_row N=512 K=256 later=9 on h100-sxm"


def test_a_release_without_the_dimension_keeps_its_rows_and_serves_none(monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(keys.DIMENSIONS, "later", int)
        text = codec.dumps(table(EIGHT, SIXTY))
    read = codec.loads(text).with_rows([PLAIN])
    assert (read.rows, [each.stored["later"] for each in read.foreign_rows]) == ((PLAIN,), [8, 60])
    with pytest.raises(TableError, match="later is not a dimension"):
        table(EIGHT).check()


def test_misses_with_unknown_dimensions_stay_apart_and_are_not_swept(tmp_path):
    usual = {"device": "h100-sxm", "op": "bf16", "m": 4, "n": 512, "k": 256}
    later = [{}, {"later": 8}, {"later": 60}, {"later": 8}, {"fused": "silu"}, {"cost_us": 7, "seen": [1.5]}]
    (path := tmp_path / "misses").write_text("".join(json.dumps(usual | fields) + "\n" for fields in later))
    append_misses(again := tmp_path / "again", read_misses(path).misses)
    assert {each.weight.dims: (each.count, each.tunable) for each in read_misses(again).misses} == {
        (): (2, True),
        (("later", 8),): (2, False),
        (("later", 60),): (1, False),
        (("fused", "silu"),): (1, False),
    }


def test_a_miss_carries_its_weights_key(dimension):
    miss = Miss.of(EIGHT.key, device="h100", m=3)
    assert (miss.weight, miss.tunable, miss.to_json()["later"]) == (EIGHT.key, True, 8)


def test_the_stored_key_of_a_plain_miss_is_that_of_the_first_release():
    key = Miss.of(PLAIN.key, device="h100", m=12).key
    assert json.dumps(key) == '["h100-sxm", "fp8_row", 512, 256, 9, true, false, false]'


def test_a_problem_unpacks_as_four_and_keeps_its_dimensions():
    plain, eight = Problem(Op.FP8_ROW, 4, 512, 256), Problem.of(EIGHT.key, 4)
    assert tuple(eight) == plain
    assert (plain != eight, len({plain, eight}), eight._replace(m=9).weight) == (True, 2, EIGHT.key)


def test_setting_or_removing_a_dimension_keeps_the_others_in_order():
    key = keys.WeightKey(Op.MOE_BF16, 512, 256, True, Routing(8, 2, 8).dims)
    tuned = key.with_dim("engine", "vllm")
    assert tuned == key._replace(dims=(("engine", "vllm"), ("experts", 8), ("top_k", 2)))
    assert tuned.with_dim("engine", None) == key.with_dim("engine", None) == key
    assert Problem.of(tuned, 4).with_dim("top_k", 1).dims == (("engine", "vllm"), ("experts", 8), ("top_k", 1))
