"""Reading each format of shape list."""

import gzip
import json
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tuner.workloads.sample_lists import TUNABLEOP, call, read
from tuner.workloads.lists import reading
from tuning_tables import InputError, Op

RECORDS = [{"M": 16, "N": 4096, "K": 1024}, {"M": 1, "N": 512, "K": 2048}]
MISSES = (Path(__file__).parents[2] / "fixtures" / "misses_format_1.jsonl").read_text()
CUBLASLT = (
    "loading the model\n[cublasLt][77][Api][cublasLtMatmul] A=0X1\n"
    + call("R_16BF", 4096, 16, stamp="[2026-01-01 10:00:00]") * 3
    + call("R_8F_E4M3", 512, 2, " fastAccumulationMode=1")
    + call("R_32F", 8, 8)
)


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n16,4096,1024\n1,512,2048",
        "\ufeffOur shapes\r\n\r\nk;n;m;note\r\n1024;4096.0;16;a\r\n;;;\r\n2048; 512;1;\r\n",
        'M\tN\tK\n16\t"4,096"\t1024\t\n\n1\t512\t2048\n'.encode("utf-16"),
        gzip.compress(b"M,N,K\n16,4096,1024\n1,512,2048"),
        json.dumps(RECORDS),
        json.dumps({"shapes": RECORDS}, indent=2),
        "\n".join(map(json.dumps, RECORDS)),
        pd.DataFrame(RECORDS).to_parquet(),
        pd.DataFrame(RECORDS).to_json(),
        json.dumps(pd.DataFrame(RECORDS).to_dict("list") | {"notes": ["x"]}),
        "op,batch_size,M,N,K\nqkv_proj,8,16,4096,1024\nfc1,1,1,512,2048",
    ],
    ids=range(11),
)
def test_a_plain_table_in_any_form(tmp_path, content):
    assert read(tmp_path, content, ops=[Op.BF16]) == ([("bf16", 16, 4096, 1024, 1), ("bf16", 1, 512, 2048, 1)], {})
    with pytest.raises(InputError, match="--op"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "shapes", "skipped"),
    [
        (json.dumps({"dtype": "int8", "shapes": RECORDS}), [], {"int8": 2}),
        ('{"m": [1], "n": [8], "k": [8], "dtype": "fp32"}', [], {"fp32": 1}),
        ('{"m": 16, "n": [8, 24], "k": 32}', [("bf16", 16, 8, 32, 1), ("bf16", 16, 24, 32, 1)], {}),
        ("op,M,N,K,dtype\nqkv,1,8,8,bf16\nint8,1,8,8,bf16", [("bf16", 1, 8, 8, 1)], {"int8": 1}),
        ("M,N,K,count\n1,8,8,0\n2,8,8,3", [("bf16", 2, 8, 8, 3)], {"a count of 0": 1}),
        ("M,N,K,dtype\n1,8,8,\x1b[2j", [], {"'\\x1b[2j'": 1}),
    ],
    ids=range(6),
)
def test_nothing_that_a_list_says_of_a_shape_is_dropped(tmp_path, content, shapes, skipped):
    assert read(tmp_path, content, ops=[Op.BF16]) == (shapes, skipped)


@pytest.mark.parametrize("kept", [60, 150, -30, -2])
def test_a_log_that_a_kill_cut_short_keeps_its_whole_lines(tmp_path, kept):
    line = call("R_16BF", 4096, 16)
    expected = ([("bf16", 16, 4096, 1024, 2)], {"the last line, which is cut short": 1})
    assert read(tmp_path, line * 2 + line[:kept]) == expected


def test_a_log_may_start_with_much_other_output(tmp_path):
    assert read(tmp_path, "loading a shard\n" * 100_000 + CUBLASLT) == read(tmp_path, CUBLASLT)


def test_a_miss_file_is_known_though_its_first_line_is_torn(tmp_path):
    assert read(tmp_path, MISSES[:30] + "\n" + MISSES) == read(tmp_path, MISSES)


def test_an_aiter_list_names_what_cannot_be_tuned(tmp_path):
    text = "M,N,K,dtype,q_dtype_w\n1, 64,32,torch.bfloat16,\n2,64,32,torch.bfloat16,torch.int8\t\n"
    text += "3,64,32,torch.float32,\n0,8,8,half,\n"
    assert read(tmp_path, text) == ([("bf16", 1, 64, 32, 1)], {"int8": 1, "fp32": 1, "empty": 1})


def test_tunableops_m_is_our_n(tmp_path):
    shapes, skipped = read(tmp_path, TUNABLEOP)
    assert [shape[:4] for shape in shapes] == [
        ("bf16", 16, 4096, 1024),
        ("fp16", 7, 512, 256),
        ("fp8_row", 3, 2048, 512),
        ("fp8_tensor", 3, 2048, 512),
    ]
    assert [cause.split()[0] for cause in skipped] == ["float8_e5m2", "batched", "fp32", "layout"]
    assert [shape[0] for shape in read(tmp_path, TUNABLEOP, ops=[Op.FP8_ROW_FAST])[0]] == ["fp8_row_fast"]


def test_a_cublaslt_log_gives_counts(tmp_path):
    assert read(tmp_path, CUBLASLT) == (
        [("bf16", 16, 4096, 1024, 3), ("fp8_tensor_fast", 2, 512, 1024, 1)],
        {"fp32": 1},
    )


def test_a_vllm_config_is_known_by_its_name(tmp_path):
    text = json.dumps({"triton_version": "3", "1": {"BLOCK_SIZE_M": 16}, "64": {"BLOCK_SIZE_M": 64}})
    name = "N=576,K=7168,device_name=NVIDIA_H100,dtype=fp8_w8a8,block_shape=[128, 128].json"
    assert read(tmp_path, text, name)[0] == [("fp8_block", m, 576, 7168, 1) for m in (1, 64)]
    with pytest.raises(InputError, match="renamed"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,age\nx,3", "line 1: not a shape list"),
        ("M,N,K\n1,2,3\n1,2.5,3", "line 3: N must be a whole number"),
        ("M,N,K\n1,2", "line 2"),
        ("M,N,K\n# fine\n#DIV/0!,2,3", "line 3: M must"),
        ("M;N;K\n#####;2;3", "line 2: M must"),
        ("M,N,K\n-1,2,3", "line 2"),
        ("M,N,K\n", "no GEMMs"),
        (TUNABLEOP + "GemmTunableOp_Half_TN,Float16 256x256\n", "line 10: not a TunableOp entry"),
        (CUBLASLT.replace("cols=2 ld=512", "ld=512"), "line 6"),
        ("[[1, 2, 3]]", "entry 1"),
        ("[" * 100_000, "not valid JSON"),
        ('{"n": [1, 2], "k": [3]}', "one length"),
        ('{"shapes": 4}', "not a shape list"),
        ('{"n": 1, "k": 1}\n{"n": ' + "9" * 5000 + "}", "line 2: not valid JSON"),
        ("", "empty"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=range(16),
)
def test_a_look_alike_is_refused_with_its_first_bad_line(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, ops=[Op.BF16])


def test_distinct_shapes_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_DISTINCT", 1)
    with pytest.raises(InputError, match="limit of 1"):
        read(tmp_path, json.dumps(RECORDS))


@pytest.mark.parametrize(
    "text",
    [
        *(TUNABLEOP, CUBLASLT, MISSES, json.dumps(RECORDS), "\n".join(map(json.dumps, RECORDS))),
        *(pd.DataFrame(RECORDS).to_json(), "M,N,K,dtype,count\n1,8,8,half,2\n", '{"1": {"BLOCK_SIZE_M": 16}}'),
    ],
    ids=range(8),
)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), st.text('[]{},_=";\n-09e.\x00²', max_size=4)), max_size=4
    )
)
def test_damaged_input_gives_sound_shapes_or_a_clear_error(tmp_path, text, edits):
    name = "N=8,K=8.json" if "BLOCK_SIZE" in text else "list"
    for share, cut, insert in edits:
        at = int(share * len(text))
        text = text[:at] + insert + text[at + cut :]
    with suppress(InputError):
        assert all(min(n, k, count) > 0 for _, _, n, k, count in read(tmp_path, text, name, [Op.BF16])[0])
