"""In either engine's Python: its own loader reads our files, and its own kernel is built with no GPU."""

import json
import logging
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from dispatch.backends import Call
from dispatch.backends.engine_moe.backend import engine_backend
from dispatch.backends.engine_moe.operands import block_shape
from tests.builders import H100, L40S, table
from tests.engine_rows import CARD, config_at, engine_rows, layer, tiles
from tuner.workloads import from_file
from tuning_tables import Bucket, Op, Problem
from tuning_tables.configs.engine_moe import EngineMoeConfig, MoeTiles
from tuning_tables.families import Routing
from tuning_tables.file_formats import import_tables
from tuning_tables.store import write_table

ENGINE = "vllm" if find_spec("vllm") else "sglang"
BACKEND = engine_backend(ENGINE)
KERNELS = BACKEND.engine.kernels
LOADER = (
    KERNELS
    if ENGINE == "vllm"
    else import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config")
)


@contextmanager
def on_gpu(name):
    """The engine takes the GPU for one of this name."""
    with pytest.MonkeyPatch.context() as patch:
        if ENGINE == "vllm":
            patch.setattr(type(LOADER.current_platform), "get_device_name", staticmethod(lambda *_: name))
            import_module("vllm.utils.platform_utils").get_device_name_as_file_name.cache_clear()
        else:
            patch.setattr(LOADER, "get_device_name", lambda *_: name)
            patch.setattr(LOADER, "get_exec", lambda: import_module("dispatch.backends.sglang_moe.engine")._DEFAULTS)
        LOADER.get_moe_configs.cache_clear()
        yield


def loaded(key, m):
    """The entries for both GEMMs, as a running engine asks for them."""
    (op, _, n, k), (experts, top_k, _) = (problem := Problem.of(key, m)), problem.routing
    arguments = ((experts, 2 * n, k), (experts, k, n), top_k, "fp8_w8a8" if op.is_fp8 else None, m)
    if ENGINE == "vllm":
        return (LOADER.try_get_optimal_moe_config(*arguments, block_shape(op)),) * 2
    options = {"block_shape": block_shape(op), "per_channel_quant": op.is_rowwise, "return_down_config": True}
    up, (down, _) = LOADER.try_get_optimal_moe_config(*arguments, **options)
    return up, down


def export(cli, rows, folder, monkeypatch):
    path = write_table(table(*rows), folder / "tables")
    status, out, err = cli("export", path, "--format", f"{ENGINE}-moe", "--out", folder / "files")
    assert status == 0, err
    monkeypatch.setenv(*out.splitlines()[-1].removeprefix("export ").split("=", 1))


@pytest.mark.parametrize(
    ("op", "gpu"),
    [*((op, CARD) for op in EngineMoeConfig.ops), (Op.MOE_BF16, "NVIDIA L40S"), (Op.MOE_BF16, "NVIDIA H200 NVL")],
)
def test_the_engine_gives_every_m_the_config_of_its_row(cli, tmp_path, monkeypatch, op, gpu):
    rows = engine_rows(key := layer(ENGINE, op), card=gpu)
    if ENGINE == "sglang":
        down = MoeTiles(block_tile_shape=(16, 32, 128))
        rows = engine_rows(key, {7: tiles(ENGINE, down=down), 8: tiles(ENGINE, 32), None: tiles(ENGINE, 64)}, card=gpu)
    export(cli, rows, tmp_path, monkeypatch)
    with on_gpu(gpu):
        for m in [*range(1, 1100), 10**6]:
            assert loaded(key, m) == tuple(each.entry() for each in config_at(rows, m).gemms)


def shipped_layer():
    """One that both engines ship a file for."""
    return layer(ENGINE, n=256, k=7168, routing=Routing(256, 8, 256))


def test_an_export_hides_none_of_the_engines_own_files(cli, tmp_path, monkeypatch):
    with on_gpu("NVIDIA H200"):
        before = [loaded(shipped_layer(), m) for m in (1, 64, 4096)]
        assert LOADER.get_moe_configs(256, 256, "fp8_w8a8", 128, 128)
    export(cli, engine_rows(layer(ENGINE)), tmp_path, monkeypatch)
    with on_gpu("NVIDIA H200"):
        assert [loaded(shipped_layer(), m) for m in (1, 64, 4096)] == before


def test_the_tuners_rival_is_the_engines_own_choice_whatever_files_the_user_has(cli, tmp_path, monkeypatch):
    key, ms = shipped_layer(), range(1, 5000, 7)
    with on_gpu("NVIDIA H200"):
        expected = [BACKEND.kind.of_entries(*loaded(key, m), key.op) for m in ms]
    export(cli, engine_rows(key, card="NVIDIA H200"), tmp_path, monkeypatch)
    with on_gpu("NVIDIA H200"):
        own = BACKEND.own_configs(Problem.of(key, 1), Bucket(1, None))
    assert len(own) > 3
    assert [next(config for bucket, config in own if bucket.holds(m)) for m in ms] == expected


def test_the_engines_own_warning_names_the_layer_to_tune(tmp_path, caplog):
    LOADER.logger.addHandler(caplog.handler)
    with on_gpu("A GPU"), caplog.at_level(logging.INFO, LOADER.logger.name):
        loaded(key := layer(ENGINE, n=384), 1)
    (path := tmp_path / "engine.log").write_text(caplog.text)
    assert [each.weight for each in from_file(path, model="qwen3-30b-a3b-fp8").shapes] == [key]


def test_the_files_that_the_engine_ships_for_the_h100_import(tmp_path):
    def find(name):
        return layer(ENGINE, name.ops[0], name.n, 4096, Routing(name.experts, 1, name.experts))

    files = sorted(Path(LOADER.__file__).parent.rglob("E=*device_name=NVIDIA_H100_80GB_HBM3*.json"))
    ours = [path for path in files if "int" not in path.name and not path.name.endswith("_down.json")]
    tables = [import_tables(path, find_layer=find, skip_illegal=True).tables[0] for path in ours]
    assert len(tables) > 30
    for path, found in zip(ours, tables, strict=True):
        entry = json.loads(path.read_text()).get("16")
        if entry and (config := next((each.config for each in found.rows if each.bucket.holds(16)), None)):
            assert config.block_tile_shape[:2] == (entry["BLOCK_SIZE_M"], entry["BLOCK_SIZE_N"]), path


@pytest.mark.parametrize("limits", [H100, L40S], ids=["sm_90", "sm_89"])
@pytest.mark.parametrize(("op", "m"), [(Op.MOE_FP8_BLOCK, 4), (Op.MOE_FP8_ROW_FAST, 4096), (Op.MOE_BF16, 4096)])
def test_the_kernel_builds_with_no_gpu_and_takes_no_less_memory_than_was_foreseen(limits, op, m):
    problem = Problem.of(layer(ENGINE, op), m)
    (best,) = BACKEND.space(problem, limits, 1)
    binary = BACKEND.build(best.config, Call.contiguous(problem), limits)
    assert f"sm_{limits.arch}".encode() in binary.image
    assert max(each.shared_bytes(op, limits) for each in best.config.gemms) <= binary.shared_bytes
    assert binary.shared_bytes <= limits.shared_bytes


def test_a_sweep_compiles_the_engines_kernel_for_ada_by_default(cli):
    words = f"sweep --model qwen3-30b-a3b-fp8 --engine {ENGINE} --op moe_fp8_block --m 16 --trials 2 --device l40s"
    status, out, err = cli(*words.split(), "--compile-only", "--json")
    assert (status, json.loads(out)["compiled"]) == (0, 2), err
