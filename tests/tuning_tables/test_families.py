"""Each family's dimensions and costs."""

import json
from dataclasses import replace

import pytest

from tests.builders import row, table
from tuning_tables import Op, Problem, codec, keys
from tuning_tables.families import Adapters, Routing
from tuning_tables.misses import Miss
from tuning_tables.ops import dims_fault

PLAIN, EIGHT, SIXTY = (replace(row(), dims=dims) for dims in ((), (("later", 8),), (("later", 60),)))


@pytest.mark.parametrize(
    ("op", "dims", "cause"),
    [
        ("moe_bf16", {"experts": 8}, "needs experts and top_k"),
        ("moe_bf16", {"experts": 8, "top_k": 9}, "top_k must be"),
        ("moe_bf16", {"experts": 0, "top_k": 0}, "experts must be"),
        ("grouped_bf16", {"experts": 8, "top_k": 2}, "has no top_k"),
        ("bf16", {"experts": 8}, "bf16 has no experts"),
    ],
)
def test_a_key_whose_routing_does_not_suit_its_op_is_kept_but_neither_served_nor_tuned(op, dims, cause):
    stored = json.loads(codec.dumps(table(PLAIN)))
    stored["rows"][0] |= {"op": op, **dims}
    read = codec.loads(json.dumps(stored))
    assert (read.rows, cause in read.foreign_rows[0].unknown) == ((), True)
    miss = Miss(device="h100", op=op, m=4, n=512, k=256, **dims)
    assert (cause in miss.obstacle, miss.cure, miss.cost_us > 0) == (True, None, True)


def test_an_expert_layer_costs_what_its_tokens_reach():
    def layer(m, *routing):
        return Problem(Op.MOE_FP8_BLOCK, m, 768, 2048, Routing(*routing).dims)

    expert = 3 * 768 * 2048
    assert layer(1, 128, 8, 128).traffic_bytes == 8 * expert + 2 * 4096
    assert layer(4096, 128, 8, 128).traffic_bytes == 128 * expert + 2 * 4096 * 4096
    assert layer(10, 16, 8, 128).flops == 2 * 10 * expert


@pytest.mark.parametrize(
    ("op", "dims", "cause"),
    [("bf16", {"engine": "vllm"}, "has no engine"), ("moe_bf16", {"experts": 8, "top_k": 2, "engine": "x"}, "'x'")],
)
def test_a_miss_has_no_cure_that_a_sweep_would_refuse(op, dims, cause):
    miss = Miss(device="h100", op=op, m=4, n=512, k=256, **dims)
    assert (cause in miss.obstacle, miss.cure) == (True, None)


@pytest.mark.parametrize(
    ("op", "dims", "width", "flops", "traffic"),
    [
        (Op.BF16, (), 512, 2 * 4 * 512 * 256, 2 * (4 * 256 + 512 * 256 + 4 * 512)),
        (Op.GATED_FP8_ROW, (), 256, 2 * 4 * 512 * 256, 4 * 256 + 512 * 256 + 2 * 4 * 256),
        (Op.LORA_BF16, Adapters(2, 8).dims, 512, 8 * (512 * 256 + 8 * 768), 2 * (4 * 768 + 512 * 256 + 2 * 8 * 768)),
        (Op.GROUPED_BF16, (("experts", 1),), 512, 2 * 4 * 512 * 256, 2 * (4 * 768 + 512 * 256)),
        (Op.MOE_BF16, Routing(2, 2, 2).dims, 256, 2 * 8 * 3 * 512 * 256, 2 * (2 * 3 * 512 * 256 + 2 * 4 * 256)),
    ],
)
def test_a_family_gives_the_width_and_the_cost_of_a_call(op, dims, width, flops, traffic):
    problem = Problem(op, 4, 512, 256, dims)
    assert (problem.output_width, problem.flops, problem.traffic_bytes) == (width, flops, traffic)


@pytest.mark.parametrize("op", Op)
def test_a_familys_example_dimensions_are_valid_and_required(op):
    dims = keys.parse_dims(op.family.example_dims)
    assert dims_fault(op, dims) is None
    assert (dims_fault(op, ()) is None) == (not dims)
