"""gpt-oss's experts through `dispatch.moe`, and packing their weights."""

import pytest
import torch

import dispatch
from tests.dispatch import tensors
from tests.dispatch.expert_rows import ROUTING, layer, tune
from tests.dispatch.experts import (
    assert_right,
    call_moe,
    exact_moe,
    in_marlins_layout,
    make_experts,
    make_tokens,
    with_padded_swizzle,
)
from tests.dispatch.tensors import counts
from tuning_tables import Op
from tuning_tables.ops import dims_fault

OP = Op.MOE_MXFP4


def checkpoint(rows, k):
    generator = torch.Generator().manual_seed(rows)
    blocks = torch.randint(256, (3, rows, k // 32, 16), dtype=torch.uint8, generator=generator)
    return blocks, torch.randint(122, 126, (3, rows, k // 32), dtype=torch.uint8, generator=generator)


def test_a_packed_checkpoint_gives_the_result_of_transformers_gpt_oss():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss import modeling_gpt_oss

    config = modeling_gpt_oss.GptOssConfig(hidden_size=192, intermediate_size=64, num_local_experts=3)
    theirs, (x, weights, ids) = modeling_gpt_oss.GptOssExperts(config).requires_grad_(False), make_tokens(7, 192, 3, 2)
    arguments = {"activation": "swigluoai"}
    for ours, name, sizes in (("w13", "gate_up_proj", (128, 192)), ("w2", "down_proj", (192, 64))):
        getattr(theirs, name).copy_(convert_moe_packed_tensors(*checkpoint(*sizes)))
        arguments[ours], arguments[f"{ours}_scale"] = dispatch.mx.pack_experts(*checkpoint(*sizes))
        arguments[f"{ours}_bias"] = getattr(theirs, f"{name}_bias").normal_()
    result = dispatch.moe(x.float(), topk_weights=weights, topk_ids=ids, **arguments)
    torch.testing.assert_close(result, theirs(x.float(), ids.long(), weights), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("rows", "k"), [(64, 64), (320, 448)])
def test_unpacking_undoes_packing(rows, k):
    blocks, scales = checkpoint(rows, k)
    packed = dispatch.mx.pack_experts(blocks, scales.view(torch.float8_e8m0fnu))
    assert all(map(torch.equal, packed, dispatch.mx.pack_experts(blocks.flatten(2).mT.contiguous().mT, scales)))
    assert all(map(torch.equal, dispatch.mx.unpack_experts(*packed), (blocks.flatten(2), scales)))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (checkpoint(96, 64), "multiples of 64, and are 96 and 64"),
        (checkpoint(64, 96), "multiples of 64, and are 64 and 96"),
        ((checkpoint(64, 64)[0], checkpoint(64, 128)[1]), r"elements must be \[3, 64, 64\] or"),
        ((checkpoint(64, 64)[0], torch.ones(3, 64, 2)), "uint8 or E8M0 scales"),
        ([each[0] for each in checkpoint(64, 64)], "three dimensions"),
    ],
)
def test_what_cannot_be_packed_gets_a_clear_error(parts, message):
    with pytest.raises(dispatch.InputError, match=message):
        dispatch.mx.pack_experts(*parts)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (OP, {"activation": "silu"}, "need activation='swigluoai'"),
        (OP, {"w2_scale": None}, "need w13_scale and w2_scale"),
        (OP, {"a1_scale": torch.ones(1)}, "are for float8_e4m3fn weights"),
        (OP, {"w13": checkpoint(128, 128)[0].flatten(2), "w13_scale": checkpoint(128, 128)[1]}, "not from dispatch.mx"),
        (OP, {"x": torch.ones(5, 64).bfloat16()}, r"w13 must be packed from \[experts, 2 N, 64\]"),
        (OP, {"w13_bias": torch.ones(3, 64)}, r"w13_bias must hold floats \[3, 128\]"),
        (Op.MOE_BF16, {"w2_bias": torch.ones(3, 128)}, "are for MXFP4 weights"),
        (Op.MOE_BF16, {"activation": "swigluoai"}, "are for MXFP4 weights"),
    ],
)
def test_arguments_that_make_no_layer_get_one_clear_error(op, changes, message):
    with pytest.raises(dispatch.InputError, match=message):
        call_moe(make_experts(op, 3, 64, 128), make_tokens(5, 128, 3, 2), **changes)


def test_no_key_names_an_engines_config():
    assert "moe_mxfp4 has no engine" in dims_fault(OP, (("engine", "vllm"), ("experts", 4), ("top_k", 2)))


def test_it_compiles_and_has_gradients_for_the_tokens_and_biases():
    experts, routed = make_experts(OP, 3, 64, 128), make_tokens(5, 128, 3, 2)
    torch._dynamo.reset()
    compiled = torch.compile(call_moe, fullgraph=True, backend="eager")
    assert torch.equal(compiled(experts, routed), call_moe(experts, routed))
    routed = routed._replace(x=routed.x.double())
    leaves = [each.requires_grad_() for each in (routed.x, experts.w13_bias, experts.w2_bias)]
    ours, exact = (torch.autograd.grad(run(experts, routed).sum(), leaves) for run in (compiled, exact_moe))
    torch.testing.assert_close(ours, exact)


def test_a_call_hits_without_biases_and_misses_with_what_the_kernel_cannot_read(hopper_or_stand_in):
    tune(OP)
    experts, routed = layer(OP)
    plain = experts._replace(w13_bias=None, w2_bias=None)
    assert_right(call_moe(plain, routed), plain, routed)
    assert counts() == (1, 0)
    scale = experts.w2_scale
    odd = [
        {"w2_bias": experts.w2_bias.bfloat16()},
        {"w13_bias": experts.w13_bias.T.contiguous().T},
        {"w2_scale": scale.mT.contiguous().mT},
        {"w2_scale": scale.new_empty(scale.numel() + 4)[4:].view(scale.shape).copy_(scale)},
    ]
    for changed in (experts._replace(**each) for each in odd):
        assert_right(call_moe(changed, routed), changed, routed)
    assert_right(call_moe(experts, routed._replace(x=routed.x.half())), experts, routed)
    assert counts() == (1, 5)


def test_views_of_padded_elements_hit_only_if_both_weights_are_padded(hopper_or_stand_in):
    tune(OP, n=192, k=320)
    experts = make_experts(OP, ROUTING.experts, 192, 320, device=tensors.DEVICE)
    routed, padded = (
        make_tokens(5, 320, ROUTING.experts, ROUTING.top_k, device=tensors.DEVICE),
        with_padded_swizzle(experts),
    )
    assert_right(call_moe(padded, routed), experts, routed)
    assert counts() == (1, 0)
    assert_right(call_moe(padded._replace(w2=experts.w2), routed), experts, routed)
    assert counts() == (1, 1)


def test_marlins_layout_holds_the_same_layer_and_hits_only_with_bf16_biases(hopper_or_stand_in):
    tune(Op.MOE_MXFP4_MARLIN)
    swizzled, routed = layer(OP)
    experts = in_marlins_layout(swizzled)
    assert_right(call_moe(experts, routed), swizzled, routed)
    assert_right(call_moe(experts._replace(w2_bias=experts.w2_bias.float()), routed), swizzled, routed)
    assert counts() == (1, 1)
    with pytest.raises(dispatch.InputError, match="not in Marlin's layout"):
        call_moe(experts._replace(w2_scale=experts.w2_scale[:, 1:]), routed)
