from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tuning_tables import InputError, miss_file
from tuning_tables.miss_file import append_misses, read_misses
from tuning_tables.misses import Miss


def miss(m=3, n=512, **fields):
    return Miss(**{"device": "h100", "op": "bf16", "m": m, "n": n, "k": 256} | fields)


def test_the_stored_form_opens_and_is_ranked_by_cost():
    misses, torn = read_misses(Path(__file__).parents[1] / "fixtures" / "misses_format_1.jsonl")
    assert [(each.op, each.m, each.count, each.curable) for each in misses] == [
        ("fp8_row", 16, 900, True),
        ("float32", 3, 2, False),
    ]
    assert (torn, misses[0].cure, misses[1].cure) == (0, "tuner sweep --weight 5120x8192 --op fp8_row --m 16", None)


def test_many_writers_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: append_misses(tmp_path / "m", [miss(n=8 * n) for n in range(1, 50)]), range(100)))
    assert [each.count for each in read_misses(tmp_path / "m").misses] == [100] * 49


@pytest.mark.parametrize("kept", [1, 5, 40])
def test_a_torn_line_costs_only_itself(tmp_path, kept):
    append_misses(path := tmp_path / "m", [miss()])
    path.write_text(path.read_text() + path.read_text()[:kept])
    append_misses(path, [miss(7)])
    assert read_misses(path) == ([miss(7, count=2, m_min=3)], 1)


@pytest.mark.parametrize("between", ['{"device": "h1', '{"', "\0" * 99 + "\n", '{"device": "h1\0\0'])
def test_what_a_crash_left_between_records_costs_only_itself(tmp_path, between):
    append_misses(path := tmp_path / "m", [miss(reason='{"device": 1')])
    path.write_text(path.read_text() + between + path.read_text())
    assert read_misses(path) == ([miss(reason='{"device": 1', count=2)], 1)


def test_another_kind_of_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "m").write_text("\nM,N,K\n")
    with pytest.raises(InputError, match="line 2: not a miss record"):
        read_misses(tmp_path / "m")


def test_the_file_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(miss_file, "MAX_FILE_BYTES", 300)
    assert [append_misses(tmp_path / "m", [miss()]) for _ in range(2)] == [True, False]
