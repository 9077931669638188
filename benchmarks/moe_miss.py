"""Times a miss of `dispatch.moe` on the CPU against a plain loop over the experts: `python -m benchmarks.moe_miss`."""

import resource
import timeit
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import dispatch

EXPERTS, TOP_K, N, K, BLOCK = 32, 8, 768, 2048, 128
"""A quarter of one layer of Qwen3-30B-A3B, in block FP8."""


def random_weight(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    values = torch.empty(EXPERTS, rows, columns, dtype=torch.float8_e4m3fn)
    for each in values:
        each.copy_(torch.randn(rows, columns))
    return values, torch.rand(EXPERTS, rows // BLOCK, columns // BLOCK) / 16


def by_loop(x: Tensor, layer: dict[str, Tensor], weights: Tensor, ids: Tensor) -> Tensor:
    """Return the layer's output as a short program would, which does not quantise the activations."""

    def matrix(name: str, expert: int) -> Tensor:
        values, scales = layer[name][expert].float(), layer[f"{name}_scale"][expert]
        return (values.view(len(scales), BLOCK, -1, BLOCK) * scales[:, None, :, None]).view_as(values).to(x.dtype)

    out = torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero().unbind(1)
        gate, up = functional.linear(x[tokens], matrix("w13", expert)).chunk(2, 1)
        rows = functional.linear(functional.silu(gate) * up, matrix("w2", expert))
        out.index_add_(0, tokens, rows * weights[tokens, slots, None])
    return out.to(x.dtype)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    names = ("w13", "w13_scale", "w2", "w2_scale")
    layer = dict(zip(names, (*random_weight(2 * N, K), *random_weight(K, N)), strict=True))
    print(f"The weights take {sum(each.nbytes for each in layer.values()) / 2**20:.0f} MB.")
    before = peak_megabytes()
    for m in (1, 7, 64, 512):
        x, (weights, ids) = torch.randn(m, K).bfloat16(), torch.rand(m, EXPERTS).softmax(1).topk(TOP_K)
        ours = partial(dispatch.moe, x, topk_weights=weights, topk_ids=ids, **layer)
        calls = (ours, partial(by_loop, x, layer, weights, ids))
        miss, loop = (min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
        grown = peak_megabytes() - before
        print(f"M={m}: a miss takes {miss:.2f} s, and the loop {loop:.2f} s. Peak memory has grown by {grown:.0f} MB.")


if __name__ == "__main__":
    main()
