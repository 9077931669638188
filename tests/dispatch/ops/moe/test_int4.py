"""int4 experts through `dispatch.moe`, and packing their weights."""

import pytest
import torch

import dispatch
from dispatch.formats.int4.packing import grouping_dims
from tests.dispatch.expert_rows import ROUTING, layer, tune
from tests.dispatch.experts import assert_right, call_moe, exact_moe, int4_weights, make_experts, make_tokens
from tests.dispatch.tensors import counts
from tuning_tables import Op
from tuning_tables.ops import dims_fault

OP = Op.MOE_INT4_BF16
WEIGHT = dispatch.int4.quantize(torch.ones(64, 128))


@pytest.mark.parametrize(("group_size", "zero_points"), [(32, True), (128, False), (256, True), (-1, False)])
def test_unpacking_undoes_packing_and_long_groups_become_groups_of_128(group_size, zero_points):
    weights, _ = int4_weights(2, 256, 512, torch.float16, group_size, zero_points)
    for ours, back in zip(weights, dispatch.int4.unpack_experts(*dispatch.int4.pack_experts(weights)), strict=True):
        assert (back.key, back.group_size) == (ours.key, min(ours.group_size, 128))
        assert torch.equal(*map(dispatch.int4.dequantize_reference, (ours, back)))


def test_an_expert_without_zero_points_can_join_one_with_them():
    weights = [int4_weights(1, 64, 128, zero_points=each)[0][0] for each in (False, True)]
    back = dispatch.int4.unpack_experts(*dispatch.int4.pack_experts(weights))
    assert all(torch.equal(*map(dispatch.int4.dequantize_reference, pair)) for pair in zip(weights, back, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size", "zero_points"), [(torch.bfloat16, 128, False), (torch.float16, 32, True)])
def test_pack_experts_gives_the_bytes_that_vllm_keeps_for_humming(dtype, size, zero_points):
    pytest.importorskip("vllm"), pytest.importorskip("humming")
    from dispatch.integrations.vllm.experts_int4 import _probe

    config_or_fault = _probe(dtype, size, zero_points, torch.device("cuda", 0))
    assert not isinstance(config_or_fault, str), config_or_fault


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHT, "takes a list"),
        ([], "takes a list"),
        ([torch.ones(64, 128)], "must be an Int4Weight"),
        ([WEIGHT, dispatch.int4.quantize(torch.ones(64, 128), 64)], "the same shape, dtype, group size"),
        ([dispatch.int4.quantize(torch.ones(48, 128))], "a multiple of 64, and are 48"),
    ],
)
def test_what_cannot_be_packed_gets_a_clear_error(weights, message):
    with pytest.raises(dispatch.InputError, match=message):
        dispatch.int4.pack_experts(weights)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (OP, {"w2_scale": None}, "need w13_scale and w2_scale"),
        (OP, {"block_shape": [0, 128]}, "are for float8_e4m3fn weights, and these are int4"),
        (OP, {"w13": torch.zeros(3, 256, 32).int()}, "not from dispatch.int4.pack_experts"),
        (OP, {"w2": torch.zeros(8, 512).int()}, "not from dispatch.int4.pack_experts"),
        (OP, {"w2_scale": torch.ones(3, 1, 256)}, "not from dispatch.int4.pack_experts"),
        (OP, {"w2_zero_points": torch.zeros(3, 1, 256).int()}, "not from dispatch.int4.pack_experts"),
        (OP, {"w2_zero_points": torch.zeros(3, 1, 32).int()}, "both or neither zero points"),
        (OP, {"w2_scale": torch.ones(3, 2, 256).bfloat16()}, "the same group size"),
        (OP, {"w2_scale": torch.ones(3, 1, 256).half()}, "type of scales"),
        (OP, {"x": torch.ones(5, 128).bfloat16()}, r"w13 must be packed from \[experts, 2 N, 128\]"),
        (OP, {"w2_bias": torch.ones(3, 256)}, "are for MXFP4 weights"),
        (Op.MOE_BF16, {"w2_zero_points": torch.zeros(3, 1, 32).int()}, "zero points are for int4 weights"),
    ],
)
def test_arguments_that_make_no_layer_get_one_clear_error(op, changes, message):
    with pytest.raises(dispatch.InputError, match=message):
        call_moe(make_experts(op, 3, 128, 256), make_tokens(5, 256, 3, 2), **changes)


def test_no_key_names_an_engines_config():
    assert "moe_int4_bf16 has no engine" in dims_fault(OP, (("engine", "vllm"), ("experts", 4), ("top_k", 2)))


def test_it_compiles_at_any_packed_size_and_has_gradients_for_the_tokens():
    experts, routed = make_experts(OP, 3, 64, 192, group_size=64, zero_points=True), make_tokens(5, 192, 3, 2)
    torch._dynamo.reset()
    compiled = torch.compile(call_moe, fullgraph=True, backend="eager")
    assert torch.equal(compiled(experts, routed), call_moe(experts, routed))
    routed = routed._replace(x=routed.x.double().requires_grad_())
    ours, exact = (torch.autograd.grad(run(experts, routed).sum(), routed.x) for run in (compiled, exact_moe))
    torch.testing.assert_close(ours, exact)


def test_a_row_serves_only_its_grouping_and_what_the_kernel_can_read(hopper_or_stand_in):
    tune(OP, ROUTING.dims_with(grouping_dims(32, True)))
    experts, routed = layer(OP, group_size=32, zero_points=True)
    assert_right(call_moe(experts, routed), experts, routed)
    assert counts() == (1, 0)
    zeros = experts.w2_zero_points
    others = [
        layer(OP, group_size=32)[0],
        layer(OP, group_size=64, zero_points=True)[0],
        experts._replace(w2_scale=experts.w2_scale.mT.contiguous().mT),
        experts._replace(w2_zero_points=zeros.mT.contiguous().mT),
        experts._replace(w2_zero_points=zeros.new_empty(zeros.numel() + 1)[1:].view(zeros.shape).copy_(zeros)),
    ]
    for other in others:
        assert_right(call_moe(other, routed), other, routed)
    assert_right(call_moe(experts, routed._replace(x=routed.x.half())), experts, routed)
    assert counts() == (1, 6)
