"""Operands for the dispatcher's tests, on whichever device the `gpu_or_stand_in` fixture chose."""

import torch

import dispatch
from dispatch.ops.dense.scaled import select_for_engine

FP8 = torch.float8_e4m3fn
DEVICE = "cuda"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def scales(*shape):
    return torch.rand(shape, device=DEVICE) + 0.5


def close(out, expected):
    torch.testing.assert_close(out.float(), expected.float(), rtol=0.02, atol=0.3, equal_nan=True)


def for_engine(a, b, scale_a, scale_b, bias=None, fast=True):
    """The result of an engine's FP8 call: from our kernel, from torch if that won, or else None."""
    handler, by_torch = select_for_engine((a, b, scale_a, scale_b), bias, torch.bfloat16, fast, False)
    outputs = handler.run(a, b, scale_a, scale_b, bias)
    return outputs[0] if outputs else by_torch and by_torch(a, b, scale_a, scale_b, torch.bfloat16, bias)


def counts():
    stats = dispatch.stats()
    return stats.hits, stats.misses


def dequantized(values, scales=None):
    """In float64, from one scale, one for each row, or one for each 128 values of a row."""
    if scales is None:
        return values.double()
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    return values.double() * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
