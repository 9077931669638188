"""`configure`, `lookup` and the environment variables."""

import pytest
import torch

import dispatch
import dispatch.nn
from dispatch.errors import MissError
from dispatch.runtime.state import Runtime
from tests.builders import row, table
from tests.waiting import wait_until
from tuning_tables import InputError, write_table
from tuning_tables.files import user_tables_dir


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def test_options_win_over_the_environment_and_bad_ones_change_nothing(monkeypatch):
    monkeypatch.setenv("DISPATCH_ON_MISS", "Error")
    with pytest.raises(MissError, match="tuner sweep --weight 8x16"):
        dispatch.linear(normal(2, 16), normal(8, 16))
    dispatch.configure(disable=True)
    for bad in ({"on_miss": "guess"}, {"table": "x"}, {"tables": "http://host?channel=beta"}, {"tables": 5}):
        with pytest.raises(InputError):
            dispatch.configure(**bad)
    dispatch.linear(normal(2, 16), normal(8, 16))
    assert dispatch.stats().misses == 1
    assert dispatch.configure(disable=None, on_miss="torch").disable is False
    monkeypatch.setenv("DISPATCH_DISABLE", "maybe")
    with pytest.raises(InputError, match="DISPATCH_DISABLE"):
        dispatch.configure()


def test_a_refused_token_leaves_the_miss_file_in_use(tmp_path):
    dispatch.configure(miss_file=tmp_path / "misses")
    with pytest.raises(InputError, match="ASCII"):
        dispatch.configure(tables="http://127.0.0.1:1", token="é")
    dispatch.linear(normal(2, 16), normal(8, 16))
    wait_until((tmp_path / "misses").exists)


def test_the_off_switch_works_beside_a_mistyped_variable(monkeypatch):
    monkeypatch.setenv("DISPATCH_LOG", "loud")
    monkeypatch.setenv("DISPATCH_DISABLE", "1")
    assert dispatch.linear(normal(2, 16), normal(8, 16)).shape == (2, 8)


def test_a_decision_made_under_replaced_options_is_not_kept(monkeypatch):
    choose = Runtime.choose

    def overtaken(self, *arguments):
        monkeypatch.setattr(Runtime, "choose", choose)
        dispatch.configure(on_miss="error")
        return choose(self, *arguments)

    monkeypatch.setattr(Runtime, "choose", overtaken)
    dispatch.linear(normal(2, 16), normal(8, 16))
    with pytest.raises(MissError):
        dispatch.linear(normal(2, 16), normal(8, 16))


def test_lookup_knows_of_the_off_switch_and_of_rivals():
    write_table(table(row(rivals_us={"vllm": 9.0})), user_tables_dir())
    verdicts = []
    for options in ({}, {"rival": "vllm"}, {"rival": "other"}, {"disable": True}):
        dispatch.configure(**options)
        verdicts.append(dispatch.lookup(8, 512, 256, device="h100").hit)
    assert verdicts == [True, False, True, False]


def test_lookup_follows_the_tables_and_the_settings(tmp_path, caplog):
    assert int(dispatch.lookup(8, 512, 256, device="h100")) == dispatch.DISPATCH_MISS
    write_table(table(row(), row(n=64, invariant=True)), user_tables_dir())
    (user_tables_dir() / "h100-sxm" / "broken.json").write_text("[")
    dispatch.reload()
    assert int(dispatch.lookup(8, 512, 256, "FP8_ROW", "h100")) == dispatch.DISPATCH_HIT
    dispatch.configure(tables=write_table(table(row(), name="first"), tmp_path))
    assert dispatch.lookup(8, 512, 256, device="h100").table == "first"
    assert len(caplog.records) == 1
    dispatch.configure(batch_invariant=True)
    assert [dispatch.lookup(8, n, 256, device="h100").hit for n in (512, 64)] == [False, True]
    write_table(table(), user_tables_dir())
    dispatch.reload()
    assert dispatch.lookup(8, 64, 256, device="h100").hit
    for bad in ((1, 0, 8), (1, 8, 8, "int8"), (1, 8, 8, "bf16", "cuda:99")):
        with pytest.raises(InputError):
            dispatch.lookup(*bad)
