"""The engines' MoE config files. The tests inside each engine give them to its real loader."""

import json

import pytest

from tests.builders import table
from tests.engine_rows import config_at, engine_rows, layer, tiles
from tuning_tables import InputError, Op
from tuning_tables.configs.engine_moe import MoeTiles
from tuning_tables.families import Routing
from tuning_tables.file_formats import import_tables
from tuning_tables.file_formats.engine_moe import engine_files

H100_NAME = "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3"


VLLM_FILE = f"{H100_NAME},dtype=fp8_w8a8,block_shape=[128,128].json"


ENTRY = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


def imported(path, engine="vllm", **options):
    return import_tables(path, find_layer=lambda name: layer(name.engine or engine), **options)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_exported_files_import_as_the_same_configs(engine, tmp_path):
    down = {"down": MoeTiles(block_tile_shape=(64, 64, 128), tma=True)} if engine == "sglang" else {}
    rows = engine_rows(layer(engine), {1: tiles(engine), 2: tiles(engine, 32), None: tiles(engine, 64, **down)})
    files = engine_files(table(*rows), engine).files
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    for path in files:
        (found,) = imported(tmp_path / path).tables
        assert [(each.key, each.bucket, each.config) for each in found.rows] == [
            (r.key, r.bucket, r.config) for r in rows
        ]
        assert (found.device, found.opt_in) == ("h100-sxm", True)
        assert engine_files(found, engine).files == files


def test_a_layer_with_a_gap_is_left_out():
    whole, other = engine_rows(layer("vllm")), engine_rows(layer("vllm", n=384))
    for partial, m in ((other[1:], 1), (other[:3] + other[4:], 4), (other[:-1], 1000)):
        files = engine_files(table(*whole, *partial), "vllm")
        assert list(files.files) == [VLLM_FILE]
        assert f"M={m} has no row" in files.left_out[0].reason
    with pytest.raises(InputError, match="M=1 has no row"):
        engine_files(table(*other[1:]), "vllm")


@pytest.mark.parametrize(
    ("first", "second", "remedy"),
    [
        (layer("vllm", Op.MOE_FP8_ROW_FAST), layer("vllm", Op.MOE_FP8_TENSOR_FAST), "--op"),
        (layer("vllm"), layer("vllm", k=4096), "table of its own"),
        (layer("vllm"), layer("vllm", routing=Routing(128, 4, 128)), "table of its own"),
    ],
)
def test_two_layers_cannot_share_a_file(first, second, remedy):
    with pytest.raises(InputError, match=f"one file, E=128.* for both .*{remedy}"):
        engine_files(table(*engine_rows(first), *engine_rows(second)), "vllm")


@pytest.mark.parametrize("card", ["../../etc", "a/b", "a,dtype=x", None])
def test_a_gpus_name_never_leads_out_of_the_folder(card):
    with pytest.raises(InputError, match="cannot be part of a file's name"):
        engine_files(table(*engine_rows(layer("sglang"), card=card)), "sglang")


@pytest.mark.parametrize(("version", "folder"), [("3.6.0+git12ab", "3_6_0"), ("../x", "0_0_0")])
def test_the_folder_of_a_triton_has_only_numbers(version, folder):
    files = engine_files(table(*engine_rows(layer("sglang"), versions={"triton": version})), "sglang").files
    assert {path.rpartition("/")[0] for path in files} == {f"configs/triton_{folder}"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_import_gives_each_m_its_nearest_key(tmp_path, encoding):
    stored = {"triton_version": "3.4.0", "8": ENTRY | {"BLOCK_SIZE_M": 32, "SPLIT_K": 1}, "2": ENTRY}
    (tmp_path / VLLM_FILE).write_text(json.dumps(stored | {"16": ENTRY | {"BLOCK_SIZE_K": 256}}), encoding)
    rows = imported(tmp_path / VLLM_FILE).tables[0].rows
    assert [config_at(rows, m).block_tile_shape[0] for m in (1, 4, 5, 12, 13, 9999)] == [16, 16, 32, 32, 16, 16]
    assert config_at(rows, 16) == tiles("vllm")
    assert rows[0].origin.versions == {"triton": "3.4.0"}


@pytest.mark.parametrize(
    ("name", "stored", "cause"),
    [
        ("mine.json", {"1": ENTRY}, "needs its own name"),
        (f"{H100_NAME},dtype=int8_w8a16.json", {"1": ENTRY}, "number format"),
        (VLLM_FILE.replace(".json", "_down.json"), {"1": ENTRY}, "second GEMM only"),
        (VLLM_FILE, [ENTRY], "an object for each M"),
        (VLLM_FILE, {"one": ENTRY}, "whole number"),
        (VLLM_FILE, {"1": {"BLOCK_SIZE_M": 16}}, "M=1 has no BLOCK_SIZE_N"),
        (VLLM_FILE, {"1": ENTRY | {"waves_per_eu": 2}}, "waves_per_eu"),
        (VLLM_FILE, {"1": ENTRY | {"num_warps": 0}}, "num_warps"),
        (VLLM_FILE, {"1": ENTRY | {"num_stages": 16}}, "shared memory"),
        (VLLM_FILE, dict.fromkeys(range(1001), ENTRY), "limit of 1000"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, name, stored, cause):
    (tmp_path / name).write_text(json.dumps(stored))
    with pytest.raises(InputError, match=cause):
        imported(tmp_path / name)


@pytest.mark.parametrize("opened", [".json", "_down.json"])
@pytest.mark.parametrize(("engine", "down_n"), [("vllm", [128, 128, 128]), ("sglang", [128, 64, 128])])
def test_a_down_entry_takes_the_tile_sizes_that_it_lacks_from_the_first_file(tmp_path, engine, down_n, opened):
    up = {1: ENTRY, 256: ENTRY | {"BLOCK_SIZE_M": 64}}
    down = {1: {"USE_TMA": False}, 256: {"BLOCK_SIZE_N": 64}, 1024: {"USE_TMA": False}}
    for ending, entries in ((".json", up), ("_down.json", down)):
        (tmp_path / f"{H100_NAME}{ending}").write_text(json.dumps(entries))
    key = layer(engine, Op.MOE_BF16)
    rows = import_tables(tmp_path / f"{H100_NAME}{opened}", find_layer=lambda _: key).tables[0].rows
    found = [config_at(rows, m).gemms[1].block_tile_shape for m in (1, 256, 1024)]
    assert (found, len(rows)) == (list(zip([16, 64, 64], down_n, [128] * 3, strict=True)), 2 + (engine == "sglang"))
