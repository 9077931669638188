"""Operands for the dispatcher's tests, on whichever device the `card` fixture chose."""

import torch

import dispatch

FP8 = torch.float8_e4m3fn
DEVICE = "cuda"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def scales(*shape):
    return torch.rand(shape, device=DEVICE) + 0.5


def close(out, expected):
    torch.testing.assert_close(out.float(), expected.float(), rtol=0.02, atol=0.3, equal_nan=True)


def counts():
    stats = dispatch.stats()
    return stats.hits, stats.misses
