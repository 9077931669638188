"""The configs of the engines' own MoE kernels, and the rows that hold them."""

from dataclasses import replace

import pytest

from dispatch.backends import best_guess
from tests.builders import H100, L40S, row, table
from tests.engine_rows import engine_rows, layer, tiles
from tuning_tables import Entry, Index, Op, Problem, TableError, TorchConfig, codec
from tuning_tables.configs.engine_moe import MoeTiles
from tuning_tables.file_formats.engine_moe import engine_files


@pytest.mark.parametrize(
    ("config", "op", "limits", "cause"),
    [
        (tiles("sglang", k=256), Op.MOE_FP8_BLOCK, H100, "one scale to each tile"),
        (tiles("vllm", k=256), Op.MOE_FP8_BLOCK, H100, "one scale to each tile"),
        (tiles("sglang", down=MoeTiles(block_tile_shape=(16, 64, 256))), Op.MOE_FP8_BLOCK, H100, "one scale"),
        (tiles("sglang", down=MoeTiles(block_tile_shape=(32, 64, 128))), Op.MOE_BF16, H100, "same M tile"),
        (tiles("sglang", tma=True), Op.MOE_FP8_ROW_FAST, H100, "needs block scales"),
        (tiles("sglang", tma=True), Op.MOE_FP8_BLOCK, L40S, "TMA needs sm_90"),
        (tiles("vllm", 128, 128, num_stages=3), Op.MOE_BF16, L40S, "131072 bytes of shared memory"),
        (tiles("vllm", 48), Op.MOE_BF16, H100, "powers of two"),
        (tiles("vllm", k=16), Op.MOE_FP8_ROW_FAST, H100, "powers of two"),
        (tiles("vllm"), Op.BF16, H100, "no kernel for bf16"),
    ],
)
def test_a_config_that_is_wrong_or_too_large_is_refused(config, op, limits, cause):
    assert cause in config.illegal_reason(op, limits)


def test_a_config_and_its_key_name_the_same_engine():
    (ours,) = engine_rows(layer("vllm"), {None: tiles("vllm")})
    for changes in ({"config": tiles("sglang")}, {"config": TorchConfig()}, {"dims": layer(None).dims}):
        with pytest.raises(TableError, match="row must have"):
            table(replace(ours, **changes)).check()


def test_a_row_serves_only_its_own_engine_and_gpu():
    entries = [Entry(table(*engine_rows(layer("vllm"))), "mine")]
    assert Index(entries, "h100", rival="vllm").decide(layer("vllm"), 5).hit
    assert not Index(entries, "h100").decide(layer(None), 5).hit
    assert "better config of its own" in Index(entries, "h200", rival="vllm").decide(layer("vllm"), 5).reason


def test_our_kernel_gives_way_where_the_engines_tuned_one_gains_more():
    config = best_guess(Problem.of(layer(None), 8), H100)
    ours = row(1, 500, 768, 2048, Op.MOE_FP8_BLOCK, config, dims=layer(None).dims, rivals_us={"vllm": 12.0})
    theirs = engine_rows(layer("vllm"), dict.fromkeys((16, 100, None), tiles("vllm")))  # each gains 1.25
    entries = [Entry(table(ours, theirs[0], replace(theirs[1], time_us=12.0), theirs[2]), "mine")]
    found = [Index(entries, "h100", rival="vllm").decide(layer(None), m) for m in (16, 17, 100, 101, 501)]
    assert [(each.hit, each.lost) for each in found] == [(0, 1), (1, 0), (1, 0), (0, 1), (0, 0)]
    assert found[0].reason == "its row was slower than vllm's kernel with its config from mine"
    assert Index(entries, "h100").decide(layer(None), 16).hit


def test_a_later_releases_field_for_the_second_gemm_is_kept():
    config = tiles("sglang", down=MoeTiles(block_tile_shape=(16, 64, 128)))
    stored = codec.to_json(table(*engine_rows(layer("sglang"), {None: config})))
    stored["rows"][0]["config"]["down"]["split_k"] = 2
    read = codec.from_json(stored)
    assert (read.rows, read.foreign_rows[0].unknown, codec.to_json(read)) == ((), "field 'split_k'", stored)


def test_a_row_with_a_key_that_an_older_engine_rejects_does_not_serve_there():
    entries = [Entry(table(*engine_rows(layer("vllm"), {None: tiles("vllm", tma=False)})), "mine")]
    assert Index(entries, "h100", versions={"vllm": "0.35.0"}).decide(layer("vllm"), 5).hit
    assert "needs vllm 0.35" in Index(entries, "h100", versions={"vllm": "0.26.0"}).decide(layer("vllm"), 5).reason
    assert "needs vllm 0.35" in engine_files(entries[0].table, "vllm").notes[0]
