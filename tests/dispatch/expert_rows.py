"""A small MoE layer, and table rows for it, on whichever device the `hopper_or_stand_in` fixture chose."""

import torch

import dispatch
from dispatch.backends import best_guess
from dispatch.cuda import driver
from tests.builders import row, table
from tests.dispatch import tensors
from tests.dispatch.experts import make_experts, make_tokens, tokens_dtype
from tuning_tables import Op, Problem, merge_table
from tuning_tables.families import Routing
from tuning_tables.files import user_tables_dir

N, K, ROUTING = 128, 256, Routing(6, 2, 6)


def tune(op, dims=ROUTING.dims, n=N, k=K, *, config=None, invariant=False):
    """Two rows, split at M=64."""
    gpu = driver.gpu(0)
    rows = [
        row(*ms, n, k, op, config or best_guess(Problem(op, m, n, k, dims), gpu.limits), 1.25, invariant, dims)
        for ms, m in (((1, 64), 4), ((65, None), 2048))
    ]
    merge_table(table(*rows, device=gpu.slug, limits=gpu.limits), user_tables_dir())
    dispatch.reload()


def layer(op=Op.MOE_BF16, m=20, routing=ROUTING, dtype=torch.bfloat16, **options):
    place = {"dtype": tokens_dtype(op, dtype), "device": tensors.DEVICE}
    experts = make_experts(op, routing.experts, N, K, **place, **options)
    return experts, make_tokens(m, K, routing.global_experts, routing.top_k, **place)
