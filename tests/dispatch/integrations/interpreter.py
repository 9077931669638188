"""The engines' Triton kernels on the CPU, and plain forms of the compiled helpers around the one for experts.

Import this before Triton. Its interpreter holds bf16 as bits, so the arithmetic that those kernels do in it is added.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy
import torch
from triton import language
from triton.runtime import interpreter

from dispatch.ops.elementwise import ACTIVATIONS
from tests.dispatch.integrations import engine_kernels

_TYPES = {language.bfloat16: (torch.bfloat16, numpy.int16), language.float8e4nv: (torch.float8_e4m3fn, numpy.uint8)}
_builder, _cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl


def _wide(handle):
    if handle.dtype.scalar not in _TYPES:
        return handle.data.astype(numpy.float32)
    dtype, bits = _TYPES[handle.dtype.scalar]
    return torch.from_numpy(handle.data.view(bits).copy()).view(dtype).float().numpy()


def _dot(_, a, b, total, *__):
    return interpreter.TensorHandle(_wide(a) @ _wide(b) + total.data, total.dtype.scalar)


def _rounding_cast(builder, source, dtype):
    if (source.dtype.scalar, dtype.scalar) != (language.float32, language.bfloat16):
        return _cast(builder, source, dtype)
    rounded = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(rounded.numpy(), language.bfloat16)


def _add(builder, a, b):
    if a.dtype.scalar != language.bfloat16:
        return builder.binary_op(a, b, numpy.add)
    return _rounding_cast(builder, interpreter.TensorHandle(_wide(a) + _wide(b), language.float32), a.dtype)


_builder.create_dot, _builder.cast_impl, _builder.create_fadd = _dot, _rounding_cast, _add


def align(ids, experts, size, sorted_ids, owners, total, expert_map=None):
    """Sorts the pairs of a token and a slot into blocks of `size` that each have one of `experts`."""
    ids, at = (ids if expert_map is None else expert_map[ids]).flatten(), 0
    sorted_ids.fill_(len(ids))
    owners.fill_(experts[0])
    for expert in experts:
        pairs = (ids == expert).nonzero()[:, 0]
        blocks = -(-len(pairs) // size)
        sorted_ids[at * size :][: len(pairs)], owners[at : at + blocks] = pairs, expert
        at += blocks
    total.fill_(at * size)


def gate(activation, out, first):
    """It runs once in each call of the engine's layer, and so notes that."""
    engine_kernels.ran.append("experts")
    gate, up = first.float().chunk(2, -1)
    out.copy_(ACTIVATIONS[activation](gate) * up)
