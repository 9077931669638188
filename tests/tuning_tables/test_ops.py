"""Ops as a family and a weight format, and adding a weight format with no edit to the package."""

import copy
import json
import pickle

import pytest
from pydantic import TypeAdapter

from tests.builders import H100, row, sm90, table
from tuning_tables import Entry, Index, InputError, Op, Problem, TorchConfig, codec, ops, parse_op
from tuning_tables.configs.triton import TritonConfig
from tuning_tables.estimate import estimate
from tuning_tables.families import GATED, MOE, Routing
from tuning_tables.file_formats import export_table, import_tables
from tuning_tables.misses import Miss
from tuning_tables.models.presets import find_preset
from tuning_tables.models.serving import Serving, preset_workload
from tuning_tables.ops import TUNABLE_OPS, gated_op, lora_op, register_format, shape_fault
from tuning_tables.weight_formats import BF16, DType, Groups, Scaling, WeightFormat

MADE_UP = WeightFormat(
    "made_up",
    "Made-up",
    input=DType.BF16,
    weight=DType.INT4,
    outputs=(DType.BF16,),
    scaling=Scaling.GROUP,
    groups=Groups(128, DType.BF16, zero_point=DType.INT4),
    k_multiple=128,
    backends=("sm90",),
    in_engines=True,
)


@pytest.fixture
def made_up():
    """The made-up format's dense op. The format also has an MoE op."""
    registered = register_format(MADE_UP, MOE)
    yield registered[0]
    for op in registered:
        del ops._OPS[op]


def kernel_row(op, n=512, k=256, **origin):
    return row(n=n, k=k, op=op, config=sm90(op=op, swap_operands=True), **origin)


def assert_works_as_a_member(op):
    name = str(op)
    assert Op(name) is parse_op(name.upper()) is pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
    assert TypeAdapter(Op).validate_json(TypeAdapter(Op).dump_json(op)) is op
    assert (op.value, {name: 1}[op], name in TUNABLE_OPS, op in list(Op)) == (name, 1, True, True)
    assert pickle.loads(pickle.dumps(op.family)) is op.family
    in_rows = op.weight_format.in_rows  # a layout that only experts have shares its dense op
    assert op.dense.weight_format is (in_rows or op.weight_format)
    assert (op if in_rows else op.dense).in_family(op.family) is op


@pytest.mark.parametrize("op", Op)
def test_each_op_is_its_name_and_has_a_dense_op(op):
    assert_works_as_a_member(op)
    assert op.name == op.upper()


def test_a_registered_formats_ops_work_as_members(made_up):
    experts = made_up.in_family(MOE)
    assert (list(Op)[-2:], experts.dense) == (["made_up", "moe_made_up"], made_up)
    assert (made_up.in_family(GATED), gated_op(made_up), lora_op(made_up)) == (None, None, None)
    assert_works_as_a_member(made_up)
    assert_works_as_a_member(experts)


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(InputError, match="already an op named bf16"):
        register_format(BF16)


def test_a_format_gives_its_own_shape_rules_and_bytes(made_up):
    assert (shape_fault(made_up, 512, 256), shape_fault(made_up, 512, 64)) == (
        None,
        "Made-up needs K to be a multiple of 128",
    )
    weight = 512 * 256 // 2 + 512 * 2 * (16 + 4) // 8
    assert Problem(made_up, 1, 512, 256).traffic_bytes == weight + 2 * (512 + 256)
    layer = Problem(made_up.in_family(MOE), 1, 512, 256, Routing(8, 1, 8).dims)
    assert layer.traffic_bytes == 3 * weight + 2 * 2 * 256


def test_only_the_backends_that_a_format_names_take_it(made_up):
    assert kernel_row(made_up).config.illegal_reason(made_up, H100) is None
    assert TorchConfig().illegal_reason(made_up, H100) is None
    triton = TritonConfig(block_tile_shape=(64, 64, 64))
    assert triton.illegal_reason(made_up, H100) == "the triton backend has no kernel for made_up"


@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
def test_a_registered_formats_rows_are_stored_and_looked_up(made_up, tmp_path, format):
    mine = table(row(op=made_up, config=TorchConfig()), kernel_row(made_up, n=1024))
    (path := tmp_path / "table").write_bytes(export_table(mine, format).content)
    index = Index([Entry(each, "here") for each in import_tables(path).tables], "h100")
    assert tuple(index.lookup(8, n, 256, "made_up").row for n in (512, 1024)) == mine.rows
    assert "--op made_up" in Miss(device="h100", op="made_up", m=100, n=512, k=256).cure


def test_a_registered_format_is_estimated(made_up):
    workload = preset_workload(find_preset("llama-8b-bf16"), Serving(engine="vllm", ops=[made_up]))
    raced = kernel_row(made_up, 4096, 4096, rivals_us={"vllm": 14.0})
    found = estimate(workload, [Entry(table(raced), "here")], ms=[64])
    assert {layer.label: layer.timings[0].status for layer in found.layers} == {
        "qkv": "untuned",
        "o": "hit",
        "gate_up": "untuned",
        "down": "untuned",
    }
    assert (found.steps[0].saved_measured_us, "--op made_up" in found.command) == (32 * 4.0, True)


def test_a_format_that_no_plugin_runs_is_not_served():
    workload = preset_workload(find_preset("llama-8b-bf16"), Serving(engine="vllm", ops=[Op.MXFP4]))
    found = estimate(workload, [Entry(table(kernel_row(Op.MXFP4, 4096, 4096)), "here")], ms=[64])
    assert {layer.timings[0].status for layer in found.layers} == {"not served"}


def test_a_process_without_the_format_keeps_its_rows_and_serves_none():
    stored = codec.to_json(table(row()))
    stored["rows"][0]["op"] = "made_up"
    read = codec.loads(json.dumps(stored))
    assert (read.rows, read.foreign_rows[0].unknown, codec.to_json(read)) == ((), "op 'made_up'", stored)
