"""The CPU standing in for Marlin's CUDA kernels. Every order comes from the engine's own reference packers."""

from functools import cache

import pytest
import torch

from dispatch import int4
from dispatch.formats.int4.marlin import permute_channels
from tests.dispatch.integrations import engine_kernels
from tests.dispatch.integrations.checkpoints import spread

each_grouping = pytest.mark.parametrize("group_size", [32, 64, 128, -1])


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)


class MarlinOnCpu:
    def __init__(self, utils, packers):
        """They are the engine's `marlin_utils`, and the module of its tests that has `marlin_weights`."""
        self.utils, self.packers, self.workspaces = utils, packers, []
        self.places = cache(self._places)

    def pack(self, codes):
        """`codes` is [K, N]."""
        return self.packers.marlin_weights(codes, *codes.shape, 4, self.packers.get_weight_perm(4))

    def gptq_repack(self, words, *_, num_bits=4, **__):
        return self.pack(nibbles(words.T).T) if num_bits == 4 else words

    def awq_repack(self, words, **_):
        return self.pack(nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1))

    def _places(self, k, n):
        places = self.packers.marlin_permute_weights(
            torch.arange(k * n).view(k, n), k, n, self.packers.get_weight_perm(4)
        )
        return places.flatten().argsort()

    def codes(self, packed):
        k, n = 16 * len(packed), packed.shape[1] // 2
        return nibbles(packed).flatten()[self.places(k, n)].view(k, n)

    def gemm(self, a, packed, scales, zero_points, code_bias, workspace, bias=None):
        """It has the real kernel's checks, and like it rounds each weight once. A bias is in vLLM's order."""
        engine_kernels.ran.append("marlin")
        self.workspaces.append(workspace)
        codes, (groups, n), k = self.codes(packed), scales.shape, a.shape[1]
        assert (codes.shape, scales.dtype, code_bias) == ((k, n), a.dtype, 0 if zero_points.numel() else 8)
        assert (n % 64, k % 128) == (0, 0) or (n % 128, k % 64) == (0, 0)
        assert len(workspace) >= 132 and not workspace.any()
        columns = torch.arange(n)[None]
        scales = scales[:, self.utils.marlin_permute_scales(columns, k, n, k // groups)[0].argsort()]
        if zero_points.numel():
            digits = [nibbles(self.utils.marlin_zero_points(columns >> at & 15, 1, n, 4))[0] << at for at in (0, 4, 8)]
            codes = codes - spread(nibbles(zero_points)[:, sum(digits).argsort()], k, n)
        out = a.float() @ ((codes - code_bias) * spread(scales, k, n).float()).to(a.dtype).float()
        return (out if bias is None else out + bias[self.utils.marlin_permute_bias(columns)[0].argsort()]).to(a.dtype)

    def experts_gemm(self, a, out, ids, topk_weights, given, multiply):
        """`ids` is each pair's expert, and `multiply` takes an expert and its rows. A layer counts as one call."""
        calls, rows = len(engine_kernels.ran), a.repeat_interleave(given["top_k"], 0)
        out.zero_()
        for at in set(ids.tolist()) - {-1}:
            out[ids == at] = multiply(at, rows[ids == at])
        engine_kernels.ran[calls:] = ["marlin"] * given["mul_topk_weights"]
        return out.mul_(topk_weights.view(-1, 1)) if given["mul_topk_weights"] else out

    def check_our_bytes(self, group_size, n=192, k=384):
        """`to_marlin` writes what the engine's packers write."""
        groups = k // group_size if group_size > 0 else 1
        codes, zeros, scales = (
            torch.randint(16, (k, n)),
            torch.randint(16, (groups, n)),
            torch.rand(groups, n).half() + 1,
        )
        ours = int4.to_marlin(int4.pack(codes.T, scales.T, zeros.T))
        assert torch.equal(ours.codes, self.pack(codes))
        assert torch.equal(ours.scales, self.utils.marlin_permute_scales(scales, k, n, group_size))
        assert torch.equal(ours.offsets, self.utils.marlin_zero_points(zeros, groups, n, 4))
        assert torch.equal(permute_channels(scales[0]), self.utils.marlin_permute_bias(scales[0]))
        assert all(map(torch.equal, int4.unpack(ours), (codes.T, scales.T, zeros.T)))
