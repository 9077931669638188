import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from dispatch.cuda import driver
from tests.builders import H100, row, sm90, table
from tests.tuner.synthetic import ENVIRONMENT, SyntheticMeasurer, true_us
from tuner.measure import Status
from tuner.sweep.venue import Venue
from tuning_tables import TorchConfig, codec, find_table, read_table, write_table
from tuning_tables.files import user_tables_dir

BAD = sm90(64, 8)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    measurer = SyntheticMeasurer(lambda _: 1e9, lambda _, config: Status.WRONG if config == BAD else Status.OK)
    monkeypatch.setattr("tuner.measure.cards.usable_cards", lambda: [driver.Card(0, "H100", "h100-sxm", H100, "")])
    monkeypatch.setattr("tuner.sweep.venue.open_venue", lambda _: nullcontext(Venue([measurer])))
    return measurer


def statuses(cli, name):
    return [cli("verify", name, "--device", "h100", *flags).status for flags in ([], ["--fix"], [])]


def test_fix_retunes_only_the_bad_row_and_in_its_own_file(cli, tmp_path, monkeypatch):
    (path := tmp_path / "anywhere.json").write_text(codec.dumps(table(row(1, 8), row(9, 40, config=BAD))))
    monkeypatch.setenv("DISPATCH_TABLES", str(path))
    assert statuses(cli, "mine") == [1, 0, 0]
    kept, *mended = read_table(path).rows
    assert (kept, mended[0].m_min, mended[-1].m, user_tables_dir().exists()) == (row(1, 8), 9, 40, False)


@pytest.mark.parametrize(("shapes", "expected"), [((), [1, 1, 1]), (((512, 256), (1024, 256)), [1, 0, 0])])
def test_a_wildcard_row_is_mended_only_if_no_shape_is_left_to_it(cli, tmp_path, shapes, expected):
    path = write_table(table(row(1, 8, -1, -1, config=BAD), shapes=shapes, opt_in=True), tmp_path)
    assert statuses(cli, path) == expected


def test_a_servers_row_is_not_mended_until_it_is_pushed(cli, monkeypatch):
    monkeypatch.setenv("DISPATCH_TABLES", "http://127.0.0.1:1")
    monkeypatch.setattr("tuner.cli.options.fetch_tables", lambda _: [table(row(1, 8, config=BAD))])
    status, _, err = cli("verify", "mine", "--fix")
    assert (status, "tuner push" in err) == (1, True)


def test_a_name_stands_for_every_row_that_serves_under_it(cli):
    shipped = find_table("max_llama_405b_fp8").table
    write_table(replace(shipped, rows=(shipped.rows[0], row()), opt_in=False), user_tables_dir())
    report = json.loads(cli("verify", shipped.name, "--json").out)
    assert report["counts"] == {"ok": len(shipped.rows) + 1}


def test_a_loss_inside_a_rows_range_is_found(cli, card, tmp_path):
    card.torch_us = lambda problem: true_us(problem._replace(m=256), sm90()) * (0.5 if problem.m == 208 else 1.01)
    status, out, _ = cli("verify", write_table(table(row(129, 256)), tmp_path), "--json")
    assert (status, json.loads(out)["rows"][0]["message"][:8]) == (1, "at M=208")


def test_renewed_rows_are_not_stale_and_hide_no_newer_row(cli, tmp_path, monkeypatch):
    old = {"versions": {"driver": "0"}}
    ours = write_table(table(row(1, 8, **old), row(9, 64, **old)), tmp_path / "under")
    theirs = write_table(table(row(20, 30, config=TorchConfig(), **old)), tmp_path / "over")
    monkeypatch.setenv("DISPATCH_TABLES", f"{theirs},{ours}")
    before = read_table(theirs)
    assert cli("verify", "mine", "--renew").status == 0
    renewed, cut_into = read_table(ours).rows
    assert (renewed.bucket, renewed.config, renewed.origin.changes(ENVIRONMENT.versions)) == ((1, 8), sm90(), ())
    assert (cut_into, read_table(theirs)) == (row(9, 64, **old), before)
