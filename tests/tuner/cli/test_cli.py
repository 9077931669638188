"""The commands that need no sweep, and the reports of `tuner bench`."""

import json
import random
from pathlib import Path

import pytest

from tests.builders import raced, row, table
from tuner.measure.replay import RECORDINGS
from tuner.reports.bench_results import BenchResult, off_edge_ms, summarise
from tuner.reports.summary import by_shape
from tuning_tables import Index, Op, Problem, codec, find_table, load_catalog, write_table
from tuning_tables.buckets import STANDARD_EDGES
from tuning_tables.configs.engine_moe import VllmMoeConfig
from tuning_tables.devices import KNOWN_PEAKS
from tuning_tables.files import user_tables_dir
from tuning_tables.keys import parse_dims

FIXTURES = Path(__file__).parents[2] / "fixtures"


def answer(cli, *arguments):
    status, out, _ = cli(*arguments, "--json")
    assert status == 0
    return json.loads(out)


def test_lookup_gives_hits_and_misses_alike(cli):
    hit = answer(
        cli, "lookup", 256, 13312, 16384, "--op", "fp8_tensor", "--device", "h100", "--table", "max_llama_405b_fp8"
    )
    assert (hit["status"], hit["table"], hit["row"]["config"]["block_tile_shape"]) == (
        "hit",
        "max_llama_405b_fp8",
        [128, 208, 128],
    )
    assert answer(cli, "lookup", 16, 4096, 4096, "--device", "h100")["table"] == "llama_8b_fp8"
    miss = answer(cli, "lookup", 16, 4096, 4096, "--device", "l40s")
    assert (miss["status"], miss["table"], miss["row"], "sm_89" in miss["reason"]) == ("miss", None, None, True)


def test_show_and_tables(cli):
    write_table(mine := table(row(card="[bold]x[/]")), user_tables_dir())
    assert answer(cli, "show", "mine") == codec.to_json(mine)
    assert "sm90 64x64x128" in cli("show", "mine").out
    assert answer(cli, "tables")[0].items() >= {("name", "mine"), ("source", "user")}
    assert {each["device"] for each in answer(cli, "tables", "--device", "h200")} == {"h200"}


def test_doctor_counts_stale_and_hidden_rows_and_names_faults(cli):
    write_table(table(row(date="2020-01-01"), row(65, 99, versions={"torch": "1.0"}), name="old"), user_tables_dir())
    write_table(table(row(), name="new"), user_tables_dir()).with_name("bad.json").write_text("{}")
    status, out, _ = cli("doctor", "--device", "h100", "--json")
    report = json.loads(out)
    health = {each["name"]: (each["serving"], each["hidden"], each["stale"]) for each in report["tables"]}
    assert (health["new"], health["old"], health["max_llama_8b_fp8"]) == ((1, 0, 0), (1, 1, 1), (0, 6, 0))
    assert ["bad.json" in fault for fault in report["faults"]] == [True]
    assert "torch 1.0 is now" in cli("doctor", "--device", "h100").out
    (user_tables_dir() / "h100-sxm" / "bad.json").unlink()
    assert (status, cli("doctor", "--device", "h100").status) == (1, 0)


@pytest.mark.parametrize("format", ["mojo", "csv", "parquet"])
def test_export_then_import_changes_nothing(cli, tmp_path, format):
    assert cli("export", "max_llama_405b_fp8", "--format", format, "--out", tmp_path / "rows").status == 0
    (written,) = answer(cli, "import", tmp_path / "rows", "--out", tmp_path)
    same = {"counts": {}, "changes": []}
    engines = dict.fromkeys(("vllm", "sglang", "direct"), same)
    assert answer(cli, "diff", "max_llama_405b_fp8", written["path"]) == same | {"header": [], "engines": engines}


def test_an_import_keeps_later_measurements_unless_told_to_replace(cli, tmp_path):
    old = write_table(table(row(date="2020-01-01"), row(65, 99)), tmp_path)
    write_table(table(row()), user_tables_dir())
    assert "keeps later measurements in place of 1 rows" in cli("import", old).err
    assert find_table("mine").table == table(row(), row(65, 99))
    assert cli("import", old, "--replace").status == 0
    assert find_table("mine").table == find_table(str(old)).table


def test_a_name_in_two_places_is_pointed_out_and_both_serve(cli, monkeypatch):
    write_table(table(row(), name="max_llama_8b_fp8"), user_tables_dir())
    assert "also in" in cli("show", "max_llama_8b_fp8").err
    monkeypatch.setenv("DISPATCH_TABLES", "max_llama_8b_fp8")
    assert answer(cli, "lookup", 1, 512, 256)["table"] == "max_llama_8b_fp8"
    shipped = [each for each in load_catalog().entries if each.table.name == "max_llama_8b_fp8"][-1]
    assert Index([shipped], "h100").lookup(1, 4096, 4096, "fp8_row").hit


def test_an_import_does_not_replace_tuned_rows(cli):
    path = write_table(mine := table(row(), name="example_fp8"), user_tables_dir())
    assert cli("import", FIXTURES / "reference_page.txt").status == 2
    assert find_table(str(path)).table == mine


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("html", b"<!doctype html>")])
def test_plot_draws_all_three_kinds(cli, tmp_path, suffix, start):
    out = tmp_path / f"plot.{suffix}"
    assert cli("plot", "llama_8b_fp8", "--device", "h200", "--op", "fp8_row", "--out", out).err == ""
    assert out.read_bytes().startswith(start)
    assert suffix == "png" or all(title in out.read_text() for title in ("speed-up over torch", "roofline", "trials"))


def test_plot_draws_only_the_trials_of_the_tables_own_weights(cli, tmp_path):
    """The recordings have this op, N and K with other adapters."""
    dims = parse_dims("loras=3,lora_rank=24")
    write_table(table(row(n=4096, k=4096, op="lora_fp8_row_fast", dims=dims)), user_tables_dir())
    drawn = cli("plot", "mine", "--trials", RECORDINGS / "h100-sxm.parquet", "--out", tmp_path / "plot.svg")
    assert "No trials of this table" in drawn.err


@pytest.mark.parametrize(
    ("op", "dims", "config", "baseline"),
    [
        ("lora_bf16", "loras=2,lora_rank=8", None, "the PyTorch fallback"),
        ("gated_bf16", "", None, "the separate steps"),
        (
            "moe_bf16",
            "engine=vllm,experts=8,top_k=2",
            VllmMoeConfig(block_tile_shape=(16, 64, 64)),
            "vllm's own config",
        ),
    ],
)
def test_a_speed_up_names_what_it_is_over(cli, tmp_path, op, dims, config, baseline):
    write_table(table(row(op=op, config=config, dims=parse_dims(dims))), user_tables_dir())
    assert f"1.25 times {baseline}" in cli("lookup", 8, 512, 256, "--op", op, "--dims", dims).out
    cli("plot", "mine", "--kind", "speedup", "--out", tmp_path / "plot.svg")
    assert f"speed-up over {baseline}" in (tmp_path / "plot.svg").read_text()


def test_import_names_the_rows_that_cannot_be_used(cli, tmp_path):
    text = codec.dumps(table(row(op="lora_bf16", dims=parse_dims("loras=2,lora_rank=8"))))
    (tmp_path / "mine.json").write_text(text.replace('"lora_rank": 8, ', ""))
    said = cli("import", tmp_path / "mine.json").err
    assert ("mine keeps 1 rows" in said, "needs loras and lora_rank" in said) == (True, True)


def test_a_path_under_no_users_home_is_a_missing_file(cli):
    for command in ("shapes", "import", "misses"):
        assert cli(command, "~no_such_user/list").status == 2


def test_misses_are_ranked(cli, monkeypatch):
    monkeypatch.setenv("DISPATCH_MISS_FILE", str(FIXTURES / "misses_format_1.jsonl"))
    assert [(each["count"], bool(each["cure"])) for each in answer(cli, "misses")] == [(900, True), (2, False)]
    assert "tuner sweep --weight 5120x8192" in cli("misses").out


@pytest.mark.parametrize(
    "arguments",
    [
        ("show", "nothing"),
        ("show", "llama_8b_fp8", "--device", "l40s"),
        ("show", FIXTURES / "rows.mojo"),
        ("lookup", 0, 8, 8),
        ("lookup", 1, 8, 8, "--device", "../x"),
        ("export", "max_llama_8b_fp8", "--out", "x.xlsx"),
        ("import", FIXTURES / "misses_format_1.jsonl"),
        ("export", "max_llama_8b_fp8", "--op", "bf16", "--out", "x.csv"),
        ("import", FIXTURES),
        ("plot", "max_llama_8b_fp8", "--out", "x.png"),
        ("diff", "max_llama_8b_fp8", "max_llama_8b_fp8", "--noise", "nan"),
        ("shapes", "--model", "llama-8b-fp8", FIXTURES / "rows.mojo"),
        ("misses",),
        ("warmup", "--device", "h1000"),
        ("pull", "--server", "ftp://x"),
        ("serve", "--private-reads"),
        ("serve", "--database", "mysql://secret@x", "--port", 0),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, private_home, monkeypatch, arguments):
    monkeypatch.chdir(private_home)
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n"), list(private_home.iterdir())) == (2, "", 1, [])
    assert "secret" not in err


def test_off_edge_values_are_spread_and_never_edges():
    for seed in range(50):
        drawn = off_edge_ms(11, 4096, random.Random(seed))
        assert not set(drawn) & set(STANDARD_EDGES)
        assert all(2 ** (at + 1) - 1 <= m <= 2 ** (at + 2) for at, m in enumerate(drawn))


def test_a_benchmarks_figures():
    def result(m, ratio, **fields):
        return BenchResult(Problem(Op.BF16, m, 1000, 1000), False, "x", 2.0, {"torch": ratio, "control": 1.0}, **fields)

    results = [
        result(1, 1.2),
        result(256, 1.2 * 1.21),
        result(512, 0.9, repeats=(0.9, 0.95, 0.96)),
        result(999, 9, fault="wrong"),
    ]
    summary = summarise(results)
    assert summary["means"][0] == {
        "op": "bf16",
        "phase": "decode",
        "cases": 2,
        "worst": 1.2,
        "torch": pytest.approx(1.32),
        "control": 1,
    }
    assert summary["fast_p"] == {"1.0": 0.5, "1.1": 0.5, "1.25": 0.25}
    assert (summary["wrong"], summary["repeated_losses"]) == (1, ["bf16 M=512 N=1000 K=1000"])
    case = results[0].to_json(KNOWN_PEAKS["h100-sxm"])
    assert (case["tflops"], case["gb_per_s"], case["roofline_share"]) == (1, 1002, pytest.approx(1002 / 3100))


def test_lookups_rows_plots_and_sweeps_lead_with_the_gain_over_the_engine(cli, tmp_path):
    write_table(table(mine := raced(vllm=11.5)), user_tables_dir())
    asked = ("lookup", 8, 512, 256, "--op", mine.op)
    assert cli(*asked).out.splitlines()[-1].startswith("1.15 times vllm, 1.25 times torch")
    assert answer(cli, *asked)["speedup_over"] == {"vllm": 1.15}
    assert cli("show", "mine").out.split()[-4:] == ["1.15", "-", "1.25", "measured"]
    cli("plot", "mine", "--kind", "speedup", "--out", tmp_path / "plot.svg")
    assert "speed-up over vllm" in (tmp_path / "plot.svg").read_text()
    (shape,) = by_shape([mine], 90)
    assert shape["engines"] == {"vllm": {"decode_speedup": pytest.approx(1.15), "prefill_speedup": None}}
