import errno
import json
import multiprocessing
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import H100, L40S, row, sm90, table
from tuning_tables import Op, TableError, TorchConfig, codec, illegal_reason, merge_table, read_table, write_table
from tuning_tables.configs import CONFIG_TYPES
from tuning_tables.diff import diff_tables, header_changes
from tuning_tables.files import SHIPPED_TABLES, write_atomically
from tuning_tables.miss_file import append_misses
from tuning_tables.store import merge_into

FIXTURE = Path(__file__).parents[1] / "fixtures" / "table_format_1.json"
ranges = st.tuples(st.integers(1, 30), st.none() | st.integers(0, 30)).map(
    lambda r: (r[0], (r[1] and r[0] + r[1] - 1) or None)
)


def stored(**changes):
    whole = codec.to_json(table(row(), row(65, 128)))
    whole["rows"][1] |= changes
    return whole


def test_format_1_opens_whole_and_is_written_back_unchanged():
    fixture = read_table(FIXTURE)
    assert {each.config.backend for each in fixture.rows} == set(CONFIG_TYPES)
    assert not fixture.foreign_rows
    assert codec.dumps(fixture) == FIXTURE.read_text()


@pytest.mark.parametrize("path", sorted(SHIPPED_TABLES.glob("*/*.json")), ids=lambda path: path.name)
def test_a_shipped_table_is_in_its_place_and_in_the_stored_form(path):
    shipped = read_table(path)
    assert (shipped.device, shipped.name) == (path.parent.name, path.stem)
    assert codec.dumps(shipped) == path.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_another_editor_reads_alike(tmp_path, encoding):
    (tmp_path / "t.json").write_text(json.dumps(stored(), indent=4), encoding, newline="\r\n")
    assert read_table(tmp_path / "t.json") == codec.from_json(stored())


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


@pytest.mark.parametrize(
    ("whole", "cause"),
    [
        (stored(m_min=60), "row 2 .* overlaps row 1"),
        (stored(m=3), "row 2 .*m_min is above m"),
        (stored(n="512"), "row 2: n: "),
        (stored(k=-1), "row 2 .*both"),
        (stored(time_us=-1.0), "row 2: time_us"),
        (stored(config=sm90(num_pipeline_stages=30).to_json()), "row 2 .*shared memory"),
        (stored(config=sm90().to_json() | {"schedule": "1; evil()"}), "row 2: config.schedule"),
        (stored(config=sm90().to_json() | {"schedule": "tile1d"}), "row 2: config.schedule"),
        (stored(config=5), "row 2: config"),
        (stored(config={"backend": "torch"}, batch_invariant=True), "cannot be batch-invariant"),
        (stored() | {"format": 2}, "format 2 is newer"),
        (stored() | {"name": "../x"}, "not a table name"),
        (stored() | {"more": json.loads("[" * 40 + "]" * 40)}, "nested deeper"),
        ([], "not a table"),
    ],
)
def test_a_bad_table_is_named_with_its_row_and_cause(whole, cause):
    with pytest.raises(TableError, match=f"^here: .*{cause}"):
        codec.loads(json.dumps(whole), "here")


@pytest.mark.parametrize(
    "changes",
    [
        *({"op": "nvfp4"}, {"config": {"backend": "sm100"}}, {"config": sm90().to_json() | {"new": 1}}, {"new": 1}),
        *({"config": sm90().to_json() | {"schedule": "STREAM_K"}}, {"origin": {"kind": "predicted"}}),
    ],
)
def test_what_a_later_release_wrote_is_kept_on_rewrite(changes):
    whole = stored(**changes) | {"note": {"like a row": row().to_json()}}
    again = codec.to_json(codec.loads(json.dumps(whole)).with_rows([row(200, 300)]))
    assert whole["rows"][1] in again["rows"]
    assert (len(again["rows"]), again["note"]) == (3, whole["note"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (sm90(mma_shape=(64, 64, 16)), "mma_shape must be"),
        (sm90(64, 72, mma_shape=(64, 48, 32)), "multiple of mma_shape"),
        (sm90(64, 64, num_consumer=2), "no rows"),
        (sm90(256, 256, num_consumer=2), "registers"),
        (sm90(cluster_shape=(2, 2, 1), splits=4), "8 blocks"),
        (sm90(splits=3), "K tiles"),
        (sm90(ping_pong=True), "two consumers"),
        (sm90(64, 40, cluster_shape=(1, 2, 1), partitioned_multicast=True), "multiple of 8 rows"),
    ],
)
def test_legality_names_its_cause(config, cause):
    assert cause in illegal_reason(config, Op.FP8_ROW, H100, 512, 256)


def test_legality_ignores_what_does_not_apply():
    config = sm90(grid_shape=(7, 3), cluster_shape=(2, 1, 1), overlap_promotion=True)
    assert illegal_reason(config, Op.FP8_ROW_FAST, H100, 520, 272) is None
    assert "Hopper" in illegal_reason(config, Op.FP8_ROW, L40S)


def test_a_diff_tells_change_from_noise():
    old = table(row(1, 8), row(9, 16), row(17, 32), row(33, 64), row(65, 128), row(129, 256))
    new = [row(1, 8), row(9, 16, speedup=1.27), row(17, 32, speedup=1.4), row(33, 64, speedup=1.1), row(257, None)]
    new.append(replace(row(65, 100), config=TorchConfig()))
    changes = [(str(change.bucket), change.kind) for change in diff_tables(old, table(*new))]
    assert changes == [
        ("9..16", "noise"),
        ("17..32", "faster"),
        ("33..64", "slower"),
        ("65..100", "unmeasured"),
        ("101..128", "removed"),
        ("129..256", "removed"),
        ("257..MAX_M", "added"),
    ]


def test_a_diff_sees_wildcards_as_the_shapes_that_they_serve():
    old = table(row(n=-1, k=-1), shapes=((512, 256), (1024, 256)), opt_in=True)
    new = table(row(), device="h200")
    assert [(change.key[1], change.kind) for change in diff_tables(old, new)] == [(1024, "removed")]
    assert header_changes(old, new) == [
        "device was h100-sxm, and is h200",
        "opt_in was True, and is False",
        "list of shapes was 512x256, 1024x256, and is empty",
    ]


def test_the_fixture_holds_every_field_of_every_config():
    stored = [each.config.to_json() for each in read_table(FIXTURE).rows]
    held = {(config["backend"], name) for config in stored for name in config}
    assert {(backend, name) for backend, kind in CONFIG_TYPES.items() for name in kind.model_fields} <= held


@pytest.mark.parametrize("failing", ["fsync", "write"])
def test_a_full_disk_is_named_by_the_file(tmp_path, monkeypatch, failing):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, failing, full)
    with pytest.raises(OSError) as caught:
        write_atomically(tmp_path / "file", b"x") if failing == "fsync" else append_misses(tmp_path / "file", [])
    assert caught.value.filename == str(tmp_path / "file")
