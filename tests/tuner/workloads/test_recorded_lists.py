"""Lists that other programs record, and several lists together."""

import gzip
import json

import pytest
import torch
import typer.main
from torch.nn import functional

from tests.tuner.workloads.sample_lists import TUNABLEOP, call, read
from tuner.cli.app import app
from tuning_tables import InputError, Op

PLAIN = "GemmTunableOp_Half_TN,tn_512_8_1024_ld_1024_1024_512\n"
SCALED = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_{}_TN,tn_512_8_1024_ld_1024_1024_512_rw_1_bias_None\n"


@pytest.mark.parametrize(
    ("start", "line"),
    [
        ("", PLAIN),
        ("", SCALED.format("Half")),
        ("M,N,K,dtype\n", "8,512,1024,half\n"),
        ("", '{"m": 8, "n": 512, "k": 1024, "dtype": "half"}\n'),
    ],
)
def test_no_cut_of_the_last_line_invents_a_shape(tmp_path, start, line):
    ((*whole, _),), _ = read(tmp_path, start + line)
    for kept in range(1, len(line)):
        shapes, skipped = read(tmp_path, start + line + line[:kept])
        assert [list(shape[:4]) for shape in shapes] == [whole]
        assert shapes[0][4] + sum(skipped.values()) == 2


def test_a_cut_that_cannot_be_proved_is_pointed_out(cli, tmp_path):
    (tmp_path / "list").write_text("M,N,K\n8,512,14336\n8,512,143")
    assert "line 3 has no line ending" in cli("shapes", tmp_path / "list", "--op", "bf16").err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SCALED.format("Float"), "fp32 output"),
        (SCALED.format("Float8_e4m3fn"), "fp8 output"),
        ("M,N,K,dtype,outdtype\n1,8,8,torch.bfloat16,torch.float32\n", "fp32 output"),
        ('[{"n": 8, "k": 8, "op": "fp8_row", "out_dtype": "float8_e4m3fn"}]', "fp8 output"),
        (call("R_16BF", 64, 2).replace("Ddesc=[type=R_16BF", "Ddesc=[type=R_32F"), "fp32 output"),
        (call("R_8F_E4M3", 64, 2).replace("Ddesc=[type=R_16BF", "Ddesc=[type=R_8F_E4M3"), "fp8 output"),
        ('[{"curable": false, "k": 8, "m": 1, "n": 8, "op": "bf16"}]', "no row could cover it"),
        ("Trans A,Trans B,M,N,K,A type,Grouped gemm\nT,N,8,8,8,f16_r,1.0\n", "batched"),
        (PLAIN.replace("tn_512", "tn_*"), "a wildcard for N or K"),
    ],
)
def test_a_gemm_that_is_not_ours_is_named(tmp_path, content, cause):
    assert read(tmp_path, content) == ([], {cause: 1})


def test_a_tunableop_wildcard_is_any_m(tmp_path):
    assert read(tmp_path, PLAIN.replace("_8_", "_*_"))[0] == [("fp16", None, 512, 1024, 1)]


def test_scientific_numbers_are_read_only_with_all_their_digits(tmp_path):
    assert read(tmp_path, "M;N;K\n1.60E+01;4,096E+03;8e0\n", ops=[Op.BF16])[0] == [("bf16", 16, 4096, 8, 1)]
    with pytest.raises(InputError, match=r"N is 1.28E\+05, which a spreadsheet may have rounded"):
        read(tmp_path, "M,N,K\n1,1.28E+05,8\n", ops=[Op.BF16])


def test_hipblaslt_bench_is_in_blas_order(tmp_path):
    header = "[0]:transA,transB,batch_count,m,n,k,lda,a_type,b_type,d_type,us\n"
    rows = ["T,N,1,512,3,64,64,f16_r,f16_r,f16_r,2", "N,N,1,8,8,8,8,bf16_r,bf16_r,bf16_r,2"]
    rows += ["T,N,1,8,8,8,8,f32_r,f32_r,f32_r,2", "T,N,4,8,8,8,8,f16_r,f16_r,f16_r,2"]
    shapes, skipped = read(
        tmp_path, "".join(f"Is supported 1 / Total solutions: 1\n{header}    {row}\n" for row in rows)
    )
    assert shapes == [("fp16", 3, 512, 64, 1)]
    assert [cause.split()[0] for cause in skipped] == ["layout", "fp32", "batched"]


def test_an_engines_warnings_name_its_weights(tmp_path):
    warning = "[2026-01-01 10:00:00 TP{}] Config file not found at /x/{},device_name=H100,dtype=fp8_w8a8{}.json\n"
    log = "starting\n" + "".join(warning.format(rank, "N=576,K=1024", ",block_shape=[128, 128]") for rank in (0, 1))
    shapes, skipped = read(tmp_path, log + "ready\n" * 99 + warning.format(0, "E=8,N=512", ""))
    assert (shapes, list(skipped.values())) == ([("fp8_block", None, 576, 1024, 1)], [1])


def trace(path, **options):
    x, weight, fp8 = torch.ones(4, 64).bfloat16(), torch.ones(32, 64).bfloat16(), torch.float8_e4m3fn
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as profile:
        functional.linear(x, weight, weight[:, 0])
        functional.linear(x[None], weight)
        x @ weight.t().contiguous()
        torch.bmm(x[None], weight.t()[None])
        for out in (torch.bfloat16, torch.float32):
            scales = torch.ones(4, 1), torch.ones(1, 32)
            torch._scaled_mm(x.to(fp8), weight.to(fp8).t(), *scales, out_dtype=out, use_fast_accum=True)
    profile.export_chrome_trace(str(path))
    return path.read_bytes()


def test_a_profiler_trace_gives_counts(tmp_path):
    shapes, skipped = read(tmp_path, gzip.compress(trace(tmp_path / "trace.json", record_shapes=True)))
    assert shapes == [("bf16", 4, 32, 64, 2), ("fp8_row_fast", 4, 32, 64, 1)]
    assert {"layout", "batched"} <= {cause.split()[0] for cause in skipped} and skipped["fp32 output"] == 1
    with pytest.raises(InputError, match="record_shapes=True"):
        read(tmp_path, trace(tmp_path / "trace.json"))


def test_files_and_folders_add_up(cli, tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    for name, text in {"0.csv": PLAIN, "1.csv": PLAIN, "2.csv": "", "README": "Our shapes\n"}.items():
        (folder / name).write_text(text)
    (other := tmp_path / "other.csv").write_text(PLAIN.replace("512", "256"))
    status, out, err = cli("shapes", folder, other, folder / "0.csv", "--json")
    assert (status, [(each["n"], each["count"]) for each in json.loads(out)]) == (0, [(512, 2), (256, 1)])
    assert err.count("left out") == 2
    (folder / "3.csv").write_text(TUNABLEOP + "junk\n")
    assert "3.csv: line 10" in cli("shapes", folder).err


def test_a_sweep_takes_every_list(cli, tmp_path):
    for n in (4096, 6144):
        (tmp_path / f"{n}.csv").write_text(f"M,N,K,op\n1,{n},4096,fp8_row\n")
    lists = ("--shapes", tmp_path / "4096.csv", "--shapes", tmp_path / "6144.csv")
    report = json.loads(cli("sweep", *lists, "--trials", 2, "--out", tmp_path, "--json").out)
    assert report["buckets"] == 2


def test_format_overrules_the_guess(cli, tmp_path):
    (path := tmp_path / "list").write_text("transA,lda,m,n,k\nT,8,1,16,8\n")
    assert json.loads(cli("shapes", path, "--op", "bf16", "--format", "csv", "--json").out)[0]["n"] == 16
    assert "choose from csv" in cli("shapes", path, "--format", "xml").err


@pytest.mark.parametrize("name", [command.name for command in app.registered_commands])
def test_an_option_that_takes_one_value_is_refused_twice(cli, name):
    options = [each for each in typer.main.get_command(app).commands[name].params if each.opts[0].startswith("--")]
    for option in (each for each in options if not each.multiple and not each.is_flag):
        refusal = (2, "", f"error: {option.opts[0]} takes one value, but is given 2 times\n")
        assert cli(name, option.opts[0], "1", f"{option.opts[-1]}=2") == refusal
