"""Calls of vLLM's Humming kernel for dense int4 weights, which a miss falls back on and the tuner races.

Humming keeps its codes and scales as Marlin does. A config, which is the same for alike weights, chooses its kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from tuning_tables.weight_formats import MARLIN_K

from ...formats.int4.marlin import PER_WORD, WORDS_PER_ROW
from ...formats.int4.orders import Int4Orders
from ...formats.int4.packing import Int4Weight
from ...formats.int4.quantize import dequantize
from ...formats.int4.reordering import from_orders

ORDERS = Int4Orders(permuted_bias=True, humming_zero_points=True)
_UTILS = "vllm.model_executor.layers.quantization.utils.humming"
_PROBE_TOKENS, _PROBE_ERROR = 4, 0.02
"""Rounding gives a tenth of this error, and any wrong order many times as much."""

_locks: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""Each layer's own locks, by the address of its codes. Layers on two streams must not share them."""


@cache
def is_installed() -> bool:
    """Return whether this release of vLLM has Humming, in the form that it chooses by default."""
    return bool(find_spec(_UTILS) and find_spec("humming"))


def use_locks(packed: Tensor, locks: Tensor) -> None:
    """Have the calls on these codes use their layer's locks."""
    _locks[packed.data_ptr()] = locks


def gemm(x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor | None, bias: Tensor | None) -> Tensor:
    """Run Humming on the parameters of one of vLLM's layers. A weight that has moved gets locks for this call."""
    locks = _locks.get(packed.data_ptr())
    return _run(x, Int4Weight(packed, scales, zero_points), bias, _new_locks(x) if locks is None else locks)


def rival_gemm(x: Tensor) -> Callable[[Int4Weight], Tensor] | None:
    """Return Humming's GEMM of `x`, as a function of a weight in `ORDERS`. None means that vLLM has no Humming."""
    if not is_installed():
        return None
    locks = _new_locks(x)
    return lambda weight: _run(x, weight, None, locks)


def has_our_layout(config: Any, weight: Int4Weight) -> bool:
    """Return whether a weight with this `LayerConfig` is a plain int4 one, which Humming reads as our kernel does."""
    form = _form_of(weight, config.has_bias)
    return weight.is_marlin and config.to_str() == _config(*form).to_str() and _probe(*form)


def _run(x: Tensor, weight: Int4Weight, bias: Tensor | None, locks: Tensor) -> Tensor:
    out: Tensor = import_module("vllm.utils.humming").humming_forward(
        _config(*_form_of(weight, bias is not None)),
        inputs=x.reshape(-1, x.shape[-1]),
        weight=weight.codes,
        weight_scale=weight.scales,
        zero_point=weight.offsets,
        bias=bias,
        locks=locks,
        compute_config=_compute_config(),
    )
    return out.view(*x.shape[:-1], weight.n)


def _form_of(weight: Int4Weight, has_bias: bool) -> tuple[Any, ...]:
    """Return the arguments of `_config` and `_probe` for a weight."""
    return weight.n, weight.k, weight.group_size, weight.has_zero_points, has_bias, weight.dtype, weight.codes.device


@cache
def _config(
    n: int, k: int, group_size: int, has_zero_points: bool, has_bias: bool, dtype: torch.dtype, device: torch.device
) -> Any:
    """Return the config that vLLM gives Humming for such a layer, by having it convert a blank one."""
    if has_bias:
        return replace(_config(n, k, group_size, has_zero_points, False, dtype, device), has_bias=True)
    layer: Any = torch.nn.Module()
    layer.input_size, layer.output_partition_sizes, layer.params_dtype, layer.has_bias = k, [n], dtype, False
    stored = {"weight": (n, k // PER_WORD, torch.int32), "weight_scale": (n, k // group_size, dtype)}
    stored |= {"zero_point": (n // PER_WORD, k // group_size, torch.int32)} if has_zero_points else {}
    for name, (*shape, kind) in stored.items():
        layer.register_parameter(name, torch.nn.Parameter(torch.zeros(shape, dtype=kind, device=device), False))
    grouping = {"group_size": 0 if group_size == k else group_size, "has_zero_point": has_zero_points}
    scheme = {"quant_method": "humming", "dtype": "int4", **grouping}
    return import_module(_UTILS).prepare_humming_linear_layer_config(layer, scheme)


@cache
def _probe(
    n: int, k: int, group_size: int, has_zero_points: bool, has_bias: bool, dtype: torch.dtype, device: torch.device
) -> bool:
    """Return whether Humming reads random bytes of this form as our kernel does.

    The call also makes Humming compile its kernels for every M, so that no miss does so while a request waits.
    """
    generator, groups = torch.Generator(device).manual_seed(0), k // group_size

    def words(*shape: int) -> Tensor:
        return torch.randint(-(1 << 31), 1 << 31, shape, generator=generator, dtype=torch.int32, device=device)

    def values(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    zero_points = words(groups, n // PER_WORD) if has_zero_points else None
    weight = Int4Weight(words(k // MARLIN_K, WORDS_PER_ROW * n), values(groups, n) / 4 / k**0.5, zero_points)
    x, bias = values(_PROBE_TOKENS, k), values(n) if has_bias else None
    theirs, (weight, bias) = gemm(x, *weight, bias), from_orders(ORDERS, weight, bias)
    ours = functional.linear(x, dequantize(weight), bias).float()
    return bool((theirs - ours).norm() < _PROBE_ERROR * ours.norm())


@cache
def _compute_config() -> str:
    config: str = import_module(_UTILS).get_humming_linear_compute_config()
    return config


def _new_locks(x: Tensor) -> Tensor:
    locks: Tensor = import_module("vllm.utils.humming").create_humming_locks(x.device)
    return locks
