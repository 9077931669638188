"""The plugin's wider CUDA graphs, in vLLM's own config, worker base and attention groups."""

import logging
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.dispatch.integrations.vllm import vllm_on_cpu
from tests.dispatch.integrations.vllm.workers import COMPILED, start

# isort: split
from vllm.config import CompilationConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.utils import AttentionGroup

from dispatch.integrations.vllm import graph_sizes
from tests.dispatch.integrations import checkpoints

SERVING = {"max_model_len": 256, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
HAS_PREFILL_SIZES = hasattr(CompilationConfig, "prefill_cudagraph_capture_token_sizes")
ADDED = [*range(576, 2048, 64), *range(2048, 4097, 128)]


@pytest.fixture(autouse=True)
def with_graphs(monkeypatch, tmp_path):
    checkpoints.write(tmp_path, "bf16")
    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "support_static_graph_mode", lambda _: True)
    monkeypatch.setattr(graph_sizes, "_log", logging.getLogger("plugin"))


def config_of(folder, **options):
    return EngineArgs(str(folder), skip_tokenizer_init=True, **SERVING | options).create_engine_config()


def sizes_of(folder, **options):
    return config_of(folder, **options).compilation_config.cudagraph_capture_sizes


def test_sizes_are_added_to_vllms_own_and_logged(tmp_path, monkeypatch, caplog):
    wide = config_of(tmp_path)
    assert f"adds {len(ADDED)} CUDA graphs, for steps of 513 to 4096 tokens" in caplog.text
    monkeypatch.setenv("DISPATCH_GRAPH_TOKENS", "0")
    stock = config_of(tmp_path).compilation_config
    for config in (wide, replace(pickle.loads(pickle.dumps(wide)))):  # a worker's copy may be resolved again
        compilation = config.compilation_config
        assert compilation.cudagraph_capture_sizes == [*stock.cudagraph_capture_sizes, *ADDED]
        assert (compilation.max_cudagraph_capture_size, stock.max_cudagraph_capture_size) == (4096, 512)
        if HAS_PREFILL_SIZES:
            assert compilation.prefill_cudagraph_capture_token_sizes[-len(ADDED) :] == ADDED
            assert compilation.decode_cudagraph_capture_request_sizes == stock.decode_cudagraph_capture_request_sizes
            assert compilation.max_decode_cudagraph_capture_tokens == 512


@pytest.mark.parametrize(
    ("options", "largest"),
    [
        ({"max_cudagraph_capture_size": 256}, 256),
        ({"cudagraph_capture_sizes": [1, 8]}, 8),
        ({"enforce_eager": True}, 0),
        ({"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}, 256 if HAS_PREFILL_SIZES else 512),
        ({"kv_cache_memory_bytes": 1 << 30}, 512),
        ({"max_num_batched_tokens": 1000}, 1000),
        ({"max_num_seqs": 4}, 1024),
        *[({"compilation_config": {"max_prefill_cudagraph_capture_tokens": 640}}, 640)] * HAS_PREFILL_SIZES,
    ],
)
def test_what_the_user_set_is_kept(tmp_path, options, largest):
    assert max(sizes_of(tmp_path, **options), default=0) == largest


def test_the_variable_asks_for_graphs_beside_a_fixed_kv_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCH_GRAPH_TOKENS", "2000")
    assert sizes_of(tmp_path, kv_cache_memory_bytes=1 << 30)[-2:] == [1984, 2000]


@pytest.mark.parametrize(("estimate", "kept"), [(1 << 30, 0), (0, (1 << 30) + len(ADDED) * (8 << 20))])
def test_memory_is_kept_for_the_graphs_where_vllm_does_not_measure_them(tmp_path, estimate, kept):
    worker = start(tmp_path, **SERVING, compilation_config=COMPILED | {"cudagraph_mode": "FULL_AND_PIECEWISE"})
    worker.cudagraph_memory_estimate, worker.peak_activation_memory = estimate, 2 << 30
    assert worker.determine_available_memory() == (10 << 30) - kept


def test_attention_outside_the_graphs_is_not_split_for_them(tmp_path):
    class Builder:
        """FlashAttention's builder needs a GPU. This one reads the config as that does."""

        requires_block_table_width = False

        def __init__(self, spec, names, config, device):
            self.max_cudagraph_size = config.compilation_config.max_cudagraph_capture_size

    worker = start(tmp_path, **SERVING, compilation_config=COMPILED | {"cudagraph_mode": "FULL_AND_PIECEWISE"})
    group = AttentionGroup(SimpleNamespace(get_builder_cls=lambda: Builder), [], None, 0)
    group.create_metadata_builders(worker.vllm_config, "cpu")
    assert (worker.compilation_config.max_cudagraph_capture_size, group.metadata_builders[0].max_cudagraph_size) == (
        4096,
        512,
    )
