"""Which residual sums the compiler's pass leaves unrounded: on a GPU, and on the CPU standing in for one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dispatch.integrations.fusion import elementwise_ops
from dispatch.integrations.fusion.graph_passes import fuse_steps
from dispatch.ops.library import TORCH_OPS
from tests.dispatch.tensors import normal

pytestmark = pytest.mark.usefixtures("gpu_or_stand_in")


def add_norm(x, residual, weight):
    return TORCH_OPS.engine_step.default(x, residual, weight, 1e-5, None, *elementwise_ops.NOT_QUANTIZED)


def in_a_row(count, swapped=False):
    def layers(one, total, weight):
        for _ in range(count):
            _, total = add_norm(*(total, one) if swapped else (one, total), weight)
        return total

    return layers


def read_twice(one, total, weight):
    _, total = add_norm(one, total, weight)
    return add_norm(one, total, weight)[1] + total


def added_to_itself(one, total, weight):
    _, total = add_norm(one, total, weight)
    return add_norm(total, total, weight)[1]


def only_normed(one, total, weight):
    return add_norm(add_norm(one, total, weight)[1], None, weight)[0]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (in_a_row(2), 258),
        (in_a_row(2, swapped=True), 258),
        (in_a_row(4), 260),
        (in_a_row(5), 260),
        (read_twice, 512),
        (added_to_itself, 512),
        (only_normed, 1),
    ],
)
def test_a_sum_that_only_the_next_add_reads_is_not_rounded(layers, expected):
    """In bf16, 256 + 1 is 256."""
    ones = torch.ones_like(normal(3, 128))
    operands = (ones, 256 * ones, ones[0].clone())
    traced = make_fx(layers, tracing_mode="fake")(*operands)
    fuse_steps(traced.graph, ())
    traced.graph.lint()
    traced.recompile()
    assert traced(*operands).unique().tolist() == [expected]
