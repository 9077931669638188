"""Finding tables."""

from tests.builders import row, table
from tuning_tables import (
    load_catalog,
    write_table,
)
from tuning_tables.catalog import split_sources
from tuning_tables.files import user_tables_dir


def test_the_search_order_and_its_faults(tmp_path):
    write_table(table(row(), name="given"), tmp_path)
    write_table(table(row(), name="own"), user_tables_dir())
    (tmp_path / "h100-sxm" / "broken.json").write_text("{")
    catalog = load_catalog(split_sources(f"{tmp_path}:max_llama_8b_fp8, nowhere"))
    assert [each.table.name for each in catalog.entries[:3]] == ["given", "max_llama_8b_fp8", "own"]
    assert [fault.partition(":")[0].rpartition("/")[2] for fault in catalog.faults] == ["broken.json", "nowhere"]
    assert split_sources("http://127.0.0.1:1?channel=canary,/a b") == ["http://127.0.0.1:1?channel=canary", "/a b"]
