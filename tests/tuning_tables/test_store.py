"""Writing and merging table files."""

import errno
import multiprocessing
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import row, table
from tuning_tables import TableError, merge_table, read_table, write_table
from tuning_tables.files import write_atomically
from tuning_tables.miss_file import append_misses
from tuning_tables.store import merge_into

ranges = st.tuples(st.integers(1, 30), st.none() | st.integers(0, 30)).map(
    lambda r: (r[0], (r[1] and r[0] + r[1] - 1) or None)
)


@given(st.lists(ranges, min_size=1, max_size=6), st.integers(1, 70))
def test_a_merge_replaces_just_the_range_that_it_brings(buckets, m):
    merged = table()
    for at, bucket in enumerate(buckets, 1):
        merged = merged.with_rows([row(*bucket, speedup=at)])
    merged.check()
    latest = [at for at, (low, high) in enumerate(buckets, 1) if low <= m <= (high or m)][-1:]
    assert [each.speedup for each in merged.rows if each.bucket.holds(m)] == latest


def merge_many(folder, n):
    for m in range(1, 21):
        merge_table(table(row(m, m, n=n)), folder)


def test_writers_at_once_all_survive(tmp_path):
    workers = [
        multiprocessing.get_context("spawn").Process(target=merge_many, args=(tmp_path, 8 * n)) for n in (1, 2, 3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(read_table(tmp_path / "h100-sxm" / "mine.json").rows) == 60


def test_a_merge_may_keep_what_was_measured_later(tmp_path):
    path = write_table(table(later := row(9, 16, date="2027-01-01"), row(17, 32, date="2020-01-01")), tmp_path)
    assert merge_into(path, table(row(1, 64), row(65, 99)), keep_later=True).outdated == 1
    rows = read_table(path).rows
    assert ([each.bucket for each in rows], rows[1]) == ([(1, 8), (9, 16), (17, 64), (65, 99)], later)


@pytest.mark.parametrize(
    ("arriving", "cause"),
    [
        (table(row(), device="h200"), "holds h100-sxm/mine, and not h200/mine"),
        (table(row(), name="other"), "and not h100-sxm/other"),
        (table(row(), opt_in=True), "opt-in"),
        (table(row(64, 99, kind="replayed")), "replayed rows would replace"),
    ],
)
def test_a_merge_takes_no_row_out_of_service(tmp_path, arriving, cause):
    path = write_table(mine := table(row()), tmp_path)
    with pytest.raises(TableError, match=cause):
        merge_into(path, arriving)
    assert read_table(path) == mine


def test_a_write_keeps_a_files_mode_and_a_pipes_nature(tmp_path):
    write_table(table(row()), tmp_path).chmod(0o600)
    assert merge_table(table(row(65, 99)), tmp_path).stat().st_mode & 0o777 == 0o600
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, b"rows")
        assert (reader.read(), path.is_fifo()) == (b"rows", True)


def test_a_merge_leaves_a_damaged_file_alone(tmp_path):
    path = write_table(table(row()), tmp_path)
    path.write_text(text := path.read_text()[:-30])
    with pytest.raises(TableError, match=r"mine\.json: not valid JSON"):
        merge_table(table(row()), tmp_path)
    assert path.read_text() == text


@pytest.mark.parametrize("failing", ["fsync", "write"])
def test_a_full_disk_is_named_by_the_file(tmp_path, monkeypatch, failing):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, failing, full)
    with pytest.raises(OSError) as caught:
        write_atomically(tmp_path / "file", b"x") if failing == "fsync" else append_misses(tmp_path / "file", [])
    assert caught.value.filename == str(tmp_path / "file")
