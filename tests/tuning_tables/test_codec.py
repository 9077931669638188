"""The stored form of a table: what opens, what is refused, and what is kept on rewrite."""

import json
from pathlib import Path

import pytest

from tests.builders import row, sm90, table
from tuning_tables import TableError, codec, read_table
from tuning_tables.configs import CONFIG_TYPES
from tuning_tables.files import SHIPPED_TABLES

FIXTURE = Path(__file__).parents[1] / "fixtures" / "table_format_1.json"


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


def test_the_fixture_holds_every_field_of_every_config():
    stored = [each.config.to_json() for each in read_table(FIXTURE).rows]
    held = {(config["backend"], name) for config in stored for name in config}
    assert {(backend, name) for backend, kind in CONFIG_TYPES.items() for name in kind.model_fields} <= held
