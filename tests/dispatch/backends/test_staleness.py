"""A row is stale when its own code or launch changes, and for no other edit to the backend."""

import pytest

from dispatch.backends.sm90 import plan, program
from dispatch.backends.staleness import kernel_changes, kernel_versions, stale_rows
from dispatch.cuda.nvrtc import shared_headers
from tests.builders import H100, row, sm90, table
from tuning_tables import Entry, Match

CODE = ("its kernel's code has changed",)


def clear_caches():
    for cached in (program.program, program.kernel_version):
        cached.cache_clear()


@pytest.fixture
def matches(monkeypatch, tmp_path):
    """A plain row and one that splits K. Their cache is empty, since it decides what can be known without a build."""
    monkeypatch.setenv("DISPATCH_CACHE_DIR", str(tmp_path))
    rows = [row(config=config) for config in (sm90(), sm90(splits=2))]
    rows = [row(config=each.config, versions=kernel_versions(each.config, each.problem, H100)) for each in rows]
    yield [Match(each, Entry(table(each), "here")) for each in rows]
    clear_caches()


@pytest.fixture
def edit(monkeypatch):
    def replace(name, old, new):
        sources = program.sources() if name in program.sources() else shared_headers()
        assert old in sources[name]
        monkeypatch.setitem(sources, name, sources[name].replace(old, new))
        clear_caches()

    return replace


def test_comments_and_other_ops_headers_change_nothing(matches, edit):
    edit("ptx.cuh", "#pragma once", "#pragma once\n/* A\nremark. */ // Another.")
    edit("weight_only_mainloop.cuh", "int previous = -1;", "int previous = -2;")
    assert [kernel_changes(match) for match in matches] == [(), ()]


def test_new_code_that_a_row_does_not_run_leaves_it_fresh(matches, edit):
    edit("split_k.cuh", "float total[8] = {};", "float total[8] = {1};")
    assert kernel_changes(matches[0]) == ("its kernel's source has changed",)
    assert stale_rows(matches, {}) == [(), CODE]
    assert [kernel_changes(match) for match in matches] == [(), CODE]


def test_a_change_to_the_plan_outdates_the_rows_that_it_launches_otherwise(matches, monkeypatch):
    monkeypatch.setattr(plan, "_EVICT_FIRST", 1)
    assert stale_rows(matches, {}) == [(), ()]
    monkeypatch.setattr(plan, "_EVICT_NORMAL", 1)
    assert stale_rows(matches, {}) == [("its launch has changed",)] * 2
