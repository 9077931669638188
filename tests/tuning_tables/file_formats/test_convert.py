import csv
import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import row, sm90, table
from tuning_tables import InputError, Op, RasterOrder, Schedule, TorchConfig, codec, find_table, read_table
from tuning_tables.file_formats import export_table, import_tables

FIXTURES = Path(__file__).parents[2] / "fixtures"
SOURCE = (FIXTURES / "rows.mojo").read_text()
PAGE = (FIXTURES / "reference_page.txt").read_text()


def imported(folder, content, name="in", **options):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return import_tables(path, **options)


@pytest.mark.parametrize("format", ["csv", "parquet", "json"])
def test_a_table_comes_back_whole(tmp_path, format):
    whole = codec.to_json(read_table(FIXTURES / "table_format_1.json")) | {"later": [1]}
    whole["rows"].append(row().to_json() | {"op": "nvfp4"})
    for original in (codec.from_json(whole), table(), find_table("max_llama_8b_fp8").table):
        assert imported(tmp_path, export_table(original, format).content).tables == (original,)


def test_a_csv_saved_by_a_spreadsheet_reads_alike_and_holds_no_formula(tmp_path):
    original = table(row(card="=cmd|' /C calc'!A0", source="+1"), row(65, None))
    cells = list(csv.reader(io.StringIO(export_table(original, "csv").content.decode())))
    assert not [cell for line in cells for cell in line if cell.startswith(("=", "+", "@"))]
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows(
        [["My table"], [], [title.upper() for title in cells[0]], *cells[1:], [""] * 5]
    )
    assert imported(tmp_path, text.getvalue().encode("utf-8-sig")).tables == (original,)


@pytest.mark.parametrize("name", ["max_llama_405b_fp8", "max_llama_8b_fp8"])
def test_maxs_rows_come_back_unchanged_from_mojo(tmp_path, name):
    original = find_table(name).table
    content, left_out = export_table(original, "mojo")
    (again,) = imported(tmp_path, content).tables
    assert (set(map(repr, again.rows)), again.shapes, left_out) == (set(map(repr, original.rows)), original.shapes, ())


def test_mojo_keeps_gaps_and_names_what_max_cannot_express(tmp_path):
    rows = [
        row(9, 16),
        row(17, 32, config=sm90(16, 64, swap_operands=True)),
        row(33, 64, config=TorchConfig()),
        row(65, None),
    ]
    content, left_out = export_table(table(*rows), "mojo")
    assert [each.reason for each in left_out] == ["MAX has no swap_operands", "MAX has no torch backend"]
    assert [each.bucket for each in imported(tmp_path, content).tables[0].rows] == [(9, 16), (65, None)]


def test_the_source_form(tmp_path):
    fp8, half = sorted(imported(tmp_path, SOURCE).tables, key=lambda each: each.rows[0].op is Op.BF16)
    assert {each.op for each in fp8.rows} == {Op.FP8_TENSOR, Op.FP8_ROW}
    assert (fp8.device, fp8.opt_in) == ("h100-sxm", True)
    small, large = (each for each in fp8.rows if each.op is Op.FP8_ROW)
    assert (small.bucket, small.config.grid_shape, small.config.schedule) == ((1, 64), (132, 1), Schedule.DS_SCHEDULER)
    assert (large.bucket, large.config.grid_shape, large.config.splits) == ((65, None), (8, 16), None)
    (only,) = half.rows
    expected = {"cluster_shape": (2, 2, 1), "splits": 2, "raster_order": RasterOrder.AlongM}
    assert only.config == sm90(64, 40, "bf16", **expected)


def test_the_reference_page_form(tmp_path):
    (page,) = imported(tmp_path, PAGE, ops=[Op.FP8_ROW]).tables
    wide = sm90(
        128,
        144,
        num_consumer=2,
        cluster_shape=(2, 1, 1),
        partitioned_multicast=True,
        grid_shape=(8, 16),
        schedule="TILE2D",
    )
    assert [replace(each, origin=None) for each in page.rows] == [
        replace(row(*bucket, 1536, 8192, config=config), origin=None, time_us=None, baseline_us=None)
        for bucket, config in (((1, 32), sm90(64, 48)), ((33, None), wide))
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("M=64", "M=__import__('os').getpid()", "line"),
        ("M=64", "M=64 // 0", "line"),
        ("M=64", "M=" + "(" * 5000 + "1" + ")" * 5000, "nest"),
        ("M=64", "M=64, M=64", "M"),
        ("num_pipeline_stages=8", "num_pipeline_stages=80", "num_pipeline_stages"),
    ],
)
def test_bad_source_is_refused_and_never_run(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        imported(tmp_path, SOURCE.replace(old, new, 1))


@pytest.mark.parametrize(
    "text",
    [SOURCE, PAGE, export_table(table(row(), row(65, None)), "csv").content.decode()],
    ids=["source", "page", "csv"],
)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), st.text('()[]{},=*/#"\n\\-09M\x00é', max_size=4)), max_size=4
    )
)
def test_damaged_input_gives_a_legal_table_or_a_clear_error(tmp_path, text, edits):
    for share, cut, insert in edits:
        at = int(share * len(text))
        text = text[:at] + insert + text[at + cut :]
    with suppress(InputError):
        assert all(codec.loads(codec.dumps(each)) == each for each in imported(tmp_path, text).tables)


def test_a_table_given_to_another_device_is_opt_in_and_may_leave_rows_out(tmp_path):
    content = export_table(table(row(), kept := row(65, None, config=TorchConfig())), "csv").content
    with pytest.raises(InputError, match="Hopper"):
        imported(tmp_path, content, device="l40s")
    (moved,), left_out = imported(tmp_path, content, device="l40s", skip_illegal=True)
    assert (moved.rows, moved.opt_in, len(left_out)) == ((kept,), True, 1)
