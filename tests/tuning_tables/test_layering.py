"""Users' rows over the shipped rows of another release."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import row, table
from tuning_tables import Index, load_catalog, write_table
from tuning_tables.layering import Served

OLD, NEW, MINE = 1.1, 1.2, 1.3
BASE = table(row(1, 8, speedup=OLD), row(9, 16, speedup=OLD), row(17, 32, speedup=OLD))
SHIPPED = table(row(1, 24, speedup=NEW), row(25, 64, speedup=NEW))


def spans(found):
    return found and [(each.m_min, each.m, round(each.speedup, 1)) for each in found.rows]


def test_what_users_replaced_or_withdrew_stays_so():
    served = Served(table(BASE.rows[0], row(17, 40, speedup=MINE)), BASE)
    assert spans(served.rebased(SHIPPED)) == [(1, 8, NEW), (17, 40, MINE), (41, 64, NEW)]
    assert spans(served.beneath(SHIPPED)) == [(1, 8, NEW), (41, 64, NEW)]
    assert spans(served.users_rows()) == [(17, 40, MINE)]


@pytest.mark.parametrize("own", [table(), table(row(1, 8, speedup=MINE)), replace(BASE, opt_in=True)])
def test_a_table_that_was_withdrawn_or_wholly_replaced_stands_alone(own):
    assert (Served(own, BASE).rebased(SHIPPED), Served(own, BASE).beneath(SHIPPED)) == (None, None)


def test_nothing_lies_beneath_the_table_of_the_same_release():
    assert Served(BASE, BASE).beneath(BASE) is None
    assert Served(BASE.with_rows([row(5, 12, speedup=MINE)]), BASE).beneath(BASE) is None


def test_a_batch_invariant_weight_is_never_mixed_from_two_releases():
    base, shipped = (
        table(row(1, 8, invariant=True, speedup=x), row(9, 16, invariant=True, speedup=x)) for x in (OLD, NEW)
    )
    served = Served(base.with_rows([row(1, 8, invariant=True, speedup=MINE)]), base)
    assert spans(served.rebased(shipped)) == [(1, 8, MINE), (9, 16, OLD)]


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(0, 20)), max_size=4))
def test_a_merge_and_an_upgrade_give_the_same_in_either_order(ranges):
    def merged(start):
        for m_min, width in ranges:
            start = start.with_rows([row(m_min, m_min + width, speedup=MINE)])
        return start

    assert Served(merged(BASE), BASE).rebased(SHIPPED) == merged(SHIPPED)


def test_a_host_keeps_its_own_rows_under_an_older_servers(tmp_path, monkeypatch):
    write_table(SHIPPED, tmp_path)
    monkeypatch.setattr("tuning_tables.catalog.SHIPPED_TABLES", tmp_path)
    served = Served(table(BASE.rows[0], row(17, 32, speedup=MINE)), BASE)
    index = Index(load_catalog(["http://127.0.0.1"], lambda _: [served]).entries, "h100")
    found = (index.lookup(m, 512, 256, "fp8_row").row for m in (8, 16, 32, 64))
    assert [each and round(each.speedup, 1) for each in found] == [OLD, None, MINE, NEW]
