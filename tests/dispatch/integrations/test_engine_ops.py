"""A repeated call of an engine's op gives what its first call would have: on a GPU, and on the CPU standing in."""

import copy
import operator
from concurrent.futures import Future
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import dispatch
from dispatch.errors import CudaError
from dispatch.integrations import engine_ops, gemm_ops
from dispatch.integrations.fusion import elementwise_ops, gated_op
from dispatch.integrations.worker import WORKER
from dispatch.ops.library import TORCH_OPS
from dispatch.runtime import selection
from dispatch.runtime.state import BINDINGS
from tests.dispatch.tensors import FP8, close, counts, normal, scales
from tuning_tables import TorchConfig

pytestmark = pytest.mark.usefixtures("gpu_or_stand_in")

scaled = gemm_ops.scaled_gemm("test_scaled_mm", gemm_ops.FP8_FAST, lambda *_: pytest.fail("it missed"))
BY_TOKEN, BY_GROUP = (("token", False, 1, None), ("group", False, 4, None))


@pytest.fixture(autouse=True)
def repeated(monkeypatch):
    """The bindings of the calls that found theirs, and so selected nothing."""
    run, known, found = engine_ops.Binding.run, [], []

    def run_and_note(binding, tensors):
        (found if any(binding is each for each in known) else known).append(binding)
        return run(binding, tensors)

    monkeypatch.setattr(engine_ops.Binding, "run", run_and_note)
    with torch.no_grad():
        yield found


def fp8_operands():
    return normal(5, 256, dtype=FP8), normal(512, 256, dtype=FP8).t(), scales(5, 1), scales(1, 512), torch.bfloat16


def bits(result):
    results = result if isinstance(result, list) else [result]
    return [(each.dtype, each.shape, each.stride(), each.float().tolist()) for each in results]


def outcome(call, arguments):
    """The bits of a call's result, and what it adds to each count."""
    WORKER.coverage.clear()
    before, result = counts(), bits(call(*arguments))
    return result, copy.deepcopy(WORKER.coverage), [*map(operator.sub, counts(), before)]


CALLS = {
    "linear": (gemm_ops.linear, "engine_linear", lambda: (normal(2, 3, 256), normal(512, 256), normal(512))),
    "scaled": (scaled, "test_scaled_mm", lambda: (*fp8_operands(), None)),
    "gated": (
        gated_op.gated_gemm,
        "engine_gated",
        lambda: ("test_scaled_mm", *fp8_operands(), None, "silu", *BY_TOKEN),
    ),
    "norm": (
        elementwise_ops.step,
        "engine_step",
        lambda: (normal(5, 256), normal(5, 256), normal(256), 1e-5, None, *BY_GROUP),
    ),
    "pair": (
        elementwise_ops.ADD_NORM.call,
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
    BINDINGS.clear()
    assert again == outcome(call, arguments)
    assert len(repeated) == 1


def test_tensors_of_another_form_are_selected_for_anew(tuned, repeated):
    tuned("bf16")
    x, weight = normal(5, 256), normal(512, 256)
    for other in (
        (normal(5, 264)[:, :256], weight),
        (x._neg_view(), weight),
        (x, weight._neg_view()),
        (x, normal(256, 512).t()),
        (x.half(), weight.half()),
    ):
        gemm_ops.linear(x, weight, None)
        close(gemm_ops.linear(*other, None), functional.linear(*other))
        assert not repeated
        BINDINGS.clear()
    gemm_ops.linear(x, weight, None)
    with torch.autocast(x.device.type, torch.float16):
        assert gemm_ops.linear(x, weight, None).dtype == torch.float16
    with torch.enable_grad():
        assert gemm_ops.linear(x, weight.clone().requires_grad_(), None).grad_fn
    traced = make_fx(partial(TORCH_OPS.engine_linear.default, bias=None))(x, weight)
    assert "engine_linear" in traced.code
    assert not repeated


def test_a_binding_from_shared_operands_serves_distinct_ones(repeated):
    x, residual, weight = normal(5, 256), normal(5, 256), normal(256)
    elementwise_ops.step(x, x, weight, 1e-5, None, *elementwise_ops.NOT_QUANTIZED)
    close(elementwise_ops.step(x, residual, weight, 1e-5, None, *elementwise_ops.NOT_QUANTIZED)[1], x + residual)
    assert len(repeated) == 1


def test_a_first_call_of_another_form_does_not_keep_later_ones_from_their_binding(repeated):
    x, weight = normal(5, 256), normal(256)
    for each in (weight, *[torch.nn.Parameter(weight)] * 5):
        elementwise_ops.step(x, None, each, 1e-5, None, *elementwise_ops.NOT_QUANTIZED)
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
    BINDINGS.clear()
    assert again == outcome(call, arguments)


def test_addresses_are_checked_at_each_call(tuned, repeated):
    tuned("bf16")
    weight = normal(512, 256)
    for x in [normal(5 * 256 + 1)[1:].view(5, 256), normal(5, 256)] * 2:
        close(gemm_ops.linear(x, weight, None), functional.linear(x, weight))
    assert (counts(), len(repeated)) == ((2, 2), 3)


def test_a_constant_weights_launch_is_not_repeated_for_another_weight(tuned, repeated):
    tuned("bf16")
    x, layer = normal(5, 256), torch.nn.Linear(1, 1)
    layer.weight = torch.nn.Parameter(normal(512, 256))
    WORKER.declare_constant_weights([layer])
    gemm_ops.linear(x, layer.weight, None)
    gemm_ops.linear(x, torch.nn.Parameter(normal(512, 256)), None)
    assert not repeated
    gemm_ops.linear(x, layer.weight, None)
    assert repeated


def test_new_tables_and_a_failed_launch_end_a_binding(tuned, repeated):
    tuned("bf16")
    x, weight = normal(5, 256), normal(512, 256)
    gemm_ops.linear(x, weight, None)

    def fail(*_, **__):
        raise CudaError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    (binding,) = BINDINGS.values()
    binding.handler.launch = fail
    close(gemm_ops.linear(x, weight, None), functional.linear(x, weight))
    assert (counts(), BINDINGS) == ((1, 1), {})
    dispatch.reload()
    gemm_ops.linear(x, weight, None)
    tuned("bf16", configs=[TorchConfig()] * 2)
    gemm_ops.linear(x, weight, None)
    assert (repeated, dispatch.stats().hits, dispatch.stats().torch_hits) == ([binding], 3, 1)


def test_a_kernel_that_was_still_being_built_runs_once_it_is_ready(tuned, monkeypatch):
    tuned("bf16")
    dispatch.configure(background_compile=True)
    x, weight, build = normal(5, 256), normal(512, 256), Future()
    monkeypatch.setattr(selection, "pending_build", lambda *_: None if build.done() else build)
    gemm_ops.linear(x, weight, None), gemm_ops.linear(x, weight, None)
    build.set_result(None)
    gemm_ops.linear(x, weight, None)
    assert counts() == (1, 2)


def test_alike_layers_share_a_binding_and_each_launches_on_its_own_weight(tuned, repeated):
    tuned("bf16")
    x, layers = normal(5, 256), [(normal(512, 256), normal(512)) for _ in range(3)]
    for layer in layers:
        close(gemm_ops.LINEAR.bind(..., *layer)(x), functional.linear(x, *layer))
    assert (counts(), len(repeated)) == ((3, 0), 2)
    dispatch.configure(disable=True)
    assert gemm_ops.LINEAR.bind(..., *layers[0], on_miss=lambda given: given)(x) is x
