"""A repeated call of an engine's op gives what its first call would have: on a card, and on the CPU standing in."""

import operator
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import dispatch
from dispatch.errors import CudaError
from dispatch.integrations import constant_weights, gemm_ops, shortcuts
from dispatch.integrations.fusion import elementwise_ops, gated_op
from dispatch.ops.library import TORCH_OPS
from dispatch.runtime.state import SHORTCUTS
from tests.dispatch.tensors import FP8, close, counts, normal, scales
from tuning_tables import TorchConfig

pytestmark = pytest.mark.usefixtures("gpu_or_stand_in")

scaled = gemm_ops.scaled_product("test_scaled_mm", gemm_ops.FP8_FAST, lambda *_: pytest.fail("it missed"))
BY_TOKEN, BY_GROUP = (("token", False, 1, None), ("group", False, 4, None))


@pytest.fixture(autouse=True)
def repeated(monkeypatch):
    """The results of the calls that took a shortcut."""
    run, found = shortcuts._Shortcut.run, []

    def run_and_note(shortcut, tensors):
        if (result := run(shortcut, tensors)) is not None:
            found.append(result)
        return result

    monkeypatch.setattr(shortcuts._Shortcut, "run", run_and_note)
    with torch.no_grad():
        yield found


def fp8_operands():
    return normal(5, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), scales(5, 1), scales(1, 512), torch.bfloat16


def bits(result):
    results = result if isinstance(result, list) else [result]
    return [(each.dtype, each.shape, each.stride(), each.float().tolist()) for each in results]


def outcome(call, arguments):
    """The bits of a call's result, and what it adds to each count."""
    before = gemm_ops.CALLS + elementwise_ops.RAN, counts()
    result = bits(call(*arguments))
    return result, gemm_ops.CALLS + elementwise_ops.RAN - before[0], [*map(operator.sub, counts(), before[1])]


CALLS = {
    "linear": (gemm_ops.linear, "engine_linear", lambda: (normal(2, 3, 256), normal(512, 256), normal(512))),
    "scaled": (scaled, "test_scaled_mm", lambda: (*fp8_operands(), None)),
    "gated": (gated_op.product, "engine_gated", lambda: ("test_scaled_mm", *fp8_operands(), None, "silu", *BY_TOKEN)),
    "norm": (
        elementwise_ops.step,
        "engine_step",
        lambda: (normal(5, 256), normal(5, 256), normal(256), 1e-5, None, *BY_GROUP),
    ),
    "pair": (
        elementwise_ops.add_norm,
        "engine_add_norm",
        lambda: (*normal(3, 5, 256), normal(256), 1e-5, False, *BY_TOKEN),
    ),
    "fixed": (
        elementwise_ops.step,
        "engine_step",
        lambda: (normal(5, 256), None, None, 0.0, "gelu", "fixed", 0, 1, scales(1)),
    ),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_the_bits_and_the_counts_are_those_of_a_first_call(tuned, repeated, name, compiled):
    for op in ("bf16", "fp8_row_fast", "gated_fp8_row_fast"):
        tuned(op)
    eager, op, draw = CALLS[name]
    call, arguments = getattr(TORCH_OPS, op).default if compiled else eager, draw()
    call(*draw())
    again = outcome(call, arguments)
    assert len(repeated) == 1
    SHORTCUTS.clear()
    assert again == outcome(call, arguments)
    assert len(repeated) == 1


def test_tensors_of_another_form_take_the_usual_way(tuned, repeated):
    tuned("bf16")
    x, weight = normal(5, 256), normal(512, 256)
    gemm_ops.linear(x, weight, None)
    for other in (
        (normal(5, 264)[:, :256], weight),
        (normal(5 * 256 + 1)[1:].view(5, 256), weight),
        (x._neg_view(), weight),
        (x, weight._neg_view()),
        (x, normal(256, 512).t()),
        (x.half(), weight.half()),
    ):
        close(gemm_ops.linear(*other, None), functional.linear(*other))
    with torch.autocast(x.device.type, torch.float16):
        assert gemm_ops.linear(x, weight, None).dtype == torch.float16
    with torch.enable_grad():
        assert gemm_ops.linear(x, weight.clone().requires_grad_(), None).grad_fn
    traced = make_fx(partial(TORCH_OPS.engine_linear.default, bias=None))(x, weight)
    assert "engine_linear" in traced.code
    assert not repeated


def test_nothing_is_learnt_from_shared_operands(repeated):
    x, residual, weight = normal(5, 256), normal(5, 256), normal(256)
    elementwise_ops.step(x, x, weight, 1e-5, None, *elementwise_ops.NOT_ROUNDED)
    close(elementwise_ops.step(x, residual, weight, 1e-5, None, *elementwise_ops.NOT_ROUNDED)[1], x + residual)
    assert not repeated


def test_a_first_call_of_another_form_does_not_keep_later_ones_from_their_shortcut(repeated):
    x, weight = normal(5, 256), normal(256)
    for each in (weight, *[torch.nn.Parameter(weight)] * 5):
        elementwise_ops.step(x, None, each, 1e-5, None, *elementwise_ops.NOT_ROUNDED)
    assert len(repeated) == 4


@pytest.mark.parametrize(
    ("name", "op", "configs", "shortened"),
    [
        ("linear", "fp16", None, 1),
        ("linear", "bf16", [TorchConfig()] * 2, 1),
        ("scaled", "fp8_row_fast", [TorchConfig()] * 2, 1),
        ("gated", "fp8_row_fast", None, 3),
    ],
)
def test_a_miss_or_a_torch_row_is_handed_over_with_the_same_bits_and_counts(
    tuned, repeated, name, op, configs, shortened
):
    tuned(op, configs=configs)
    call, _, draw = CALLS[name]
    arguments = draw()
    call(*draw())
    again = outcome(call, arguments)
    assert len(repeated) == shortened
    SHORTCUTS.clear()
    assert again == outcome(call, arguments)


def test_a_refusal_for_an_address_is_not_repeated(tuned, repeated):
    tuned("bf16")
    weight = normal(512, 256)
    gemm_ops.linear(normal(5 * 256 + 1)[1:].view(5, 256), weight, None)
    gemm_ops.linear(normal(5, 256), weight, None)
    assert counts() == (1, 1)


def test_a_constant_weights_launch_is_not_repeated_for_another_weight(tuned, repeated):
    tuned("bf16")
    x, layer = normal(5, 256), torch.nn.Linear(1, 1)
    layer.weight = torch.nn.Parameter(normal(512, 256))
    constant_weights.declare([layer])
    gemm_ops.linear(x, layer.weight, None)
    gemm_ops.linear(x, torch.nn.Parameter(normal(512, 256)), None)
    assert not repeated
    gemm_ops.linear(x, layer.weight, None)
    assert repeated


def test_new_tables_and_a_failed_launch_end_a_shortcut(tuned, repeated):
    tuned("bf16")
    x, weight = normal(5, 256), normal(512, 256)
    gemm_ops.linear(x, weight, None)

    def fail(*_, **__):
        raise CudaError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    (shortcut,) = SHORTCUTS.values()
    shortcut._launch = fail
    close(gemm_ops.linear(x, weight, None), functional.linear(x, weight))
    SHORTCUTS.clear()
    gemm_ops.linear(x, weight, None)
    tuned("bf16", configs=[TorchConfig()] * 2)
    gemm_ops.linear(x, weight, None)
    assert (repeated, dispatch.stats().hits) == ([], 4)
