"""The engines' kernels for experts as rivals: their names, and the check of their results."""

import math
from types import SimpleNamespace

import pytest
import torch

from dispatch.ops.moe.fallback import local_ids
from tests.builders import H100
from tests.tuner.cpu_racer import CpuTimer, moe_by_loop
from tuner.measure.racer import Racer
from tuner.measure.rivals import installed
from tuner.measure.rivals import moe as rivals
from tuning_tables import Op, Problem
from tuning_tables.families import MOE, Routing
from tuning_tables.keys import ENGINES, with_dim
from tuning_tables.ops import ops_of
from tuning_tables.rivals import Rival, engine_calls, engine_in, layer_key, raced_rivals, stock_rivals

SPLIT = Problem(Op.MOE_BF16, 5, 64, 128, Routing(4, 2, 8).dims)
LAYERS = [
    Problem(op, 1, 512, 1024, each.dims) for op in ops_of(MOE) for each in (Routing(16, 4, 16), Routing(16, 4, 32))
]
LAYERS += [each.with_dim("group_size", 32).with_dim("zero_points", 1) for each in LAYERS if each.op.is_int4]


def test_sglang_and_ada_and_rows_for_the_engines_own_config_have_triton_as_their_rival():
    for key in (each.weight for each in LAYERS if not each.op.has_tiled_experts):
        assert stock_rivals("sglang", key) == (Rival("sglang/triton"),)
        assert stock_rivals("vllm", key, 89) == (Rival("vllm/triton"),)
        assert stock_rivals("vllm", key._replace(dims=with_dim(key.dims, "engine", "vllm"))) == (Rival("vllm/triton"),)


def test_int4_experts_race_the_kernels_whose_tensors_they_read():
    key = Problem(Op.MOE_INT4_FP16, 1, 512, 1024, Routing(16, 4, 16).dims_with((("group_size", 32),))).weight
    assert (stock_rivals("vllm", key), layer_key(key)) == ((Rival("vllm/humming"),), key)
    assert [raced_rivals(engine, key, 1) for engine in ("vllm", "sglang")] == [
        ["vllm/humming", "vllm/marlin"],
        ["sglang/marlin"],
    ]
    assert stock_rivals("sglang", key) == (Rival("sglang/marlin"),)
    assert [engine_calls(name, key, arch) for name, arch in (("vllm", 90), ("vllm", 89), ("sglang", 90))] == [1, 0, 1]


def test_mxfp4_in_marlins_layout_is_only_sglangs():
    key = Problem(Op.MOE_MXFP4_MARLIN, 1, 512, 1024, Routing(16, 4, 16).dims).weight
    assert [raced_rivals(engine, key, 1) for engine in ("vllm", "sglang")] == [[], ["sglang/marlin"]]
    assert [engine_calls(name, key, arch) for name, arch in (("vllm", 90), ("sglang", 89), ("sglang", 90))] == [0, 0, 1]


def races(monkeypatch, spoil=lambda out, ids: out):
    """Whether an engine races that maps ids before its layer, as SGLang does. `spoil` changes its result."""

    def load_layer(experts, *_):
        local = experts._replace(expert_map=None)
        return lambda x, weights, ids: spoil(moe_by_loop(x, local, weights, ids), ids)

    def router_ids(experts, ids):
        places = local_ids(ids, len(experts.w13), experts.expert_map)
        return torch.where(places < len(experts.w13), places, -1)

    engine = SimpleNamespace(load_layer=load_layer, router_ids=router_ids)
    monkeypatch.setattr(rivals, "import_module", lambda _: engine)
    monkeypatch.setattr(installed, "installed_engines", lambda: {"sglang": ""})
    racer = Racer(0, H100, CpuTimer())
    return bool(racer.rivals(racer.case(SPLIT)))


def test_a_rival_that_is_given_mapped_ids_passes_on_every_draw(monkeypatch):
    assert races(monkeypatch)


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_a_rival_that_is_wrong_for_one_expert_does_not_race(monkeypatch, factor):
    assert not races(monkeypatch, lambda out, ids: torch.where((ids == 2).any(1, keepdim=True), out * factor, out))


@pytest.mark.gpu
@pytest.mark.timeout(3600)  # FlashInfer may have to compile
@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize(
    ("name", "layer"),
    [(name, each) for each in LAYERS for engine in ENGINES for name in raced_rivals(engine, each.weight, 1)],
    ids=lambda each: each if isinstance(each, str) else f"{each.op}-of-{each.routing.global_experts}",
)
def test_each_of_the_engines_kernels_passes_the_check(monkeypatch, caplog, name, layer, m):
    pytest.importorskip(engine_in(name))
    racer = Racer(0)
    case = racer.case(layer._replace(m=m))
    make = case.rival_makers()[name]
    if not make() and name not in ("vllm/triton", "sglang/marlin"):
        pytest.skip("this install or this GPU lacks the kernel")
    monkeypatch.setattr(case, "rival_makers", lambda: {name: make})
    assert list(racer.rivals(case)) == [name], caplog.text
