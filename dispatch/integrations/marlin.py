"""An engine's Marlin kernel for int4 weights, which a miss falls back on and the tuner races."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..formats.int4.orders import Int4Orders
from ..formats.int4.packing import LARGEST_CODE, Int4Weight, pack, to_marlin
from ..formats.int4.quantize import dequantize_reference
from ..formats.int4.reordering import to_orders

_NEEDED = frozenset({"input", "weight", "weight_scale", "weight_zp", "workspace", "wtype", "bias"})
_PROBE_SIDE = 256
"""An N and a K with several of Marlin's tiles and groups along each."""


class Marlin:
    """Calls an engine's `apply_gptq_marlin_linear`, which also runs AWQ's weights. Its parameters vary by release."""

    def __init__(
        self,
        utils: Any,
        scalar_types: Any,
        make_workspace: Callable[[torch.device], Tensor],
        *,
        permuted_bias: bool,
    ) -> None:
        """`utils` is the engine's module `marlin_utils`. `permuted_bias` says how its layers store their bias."""
        self._utils, self._scalar_types, self._make_workspace = utils, scalar_types, make_workspace
        self.orders = Int4Orders(permuted_bias)
        self._names = frozenset(inspect.signature(utils.apply_gptq_marlin_linear).parameters)
        self._workspaces: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Each layer's own workspace, by the address of its codes. Layers on two streams must not share one."""

    def check_release(self) -> None:
        """Raise TypeError if the engine's function no longer takes what we give it."""
        if missing := _NEEDED - self._names:
            raise TypeError(f"apply_gptq_marlin_linear no longer takes {', '.join(sorted(missing))}")

    def use_workspace(self, packed: Tensor, workspace: Tensor | None) -> None:
        """Have the calls on these codes use their layer's workspace, if it has one."""
        if workspace is not None:
            self._workspaces[packed.data_ptr()] = workspace

    def gemm(
        self, x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        """Run Marlin on the parameters of one of the engine's layers."""
        workspace = self._workspaces.get(packed.data_ptr())
        # Only a release without act-order finds a workspace by itself. A weight that has moved gets one for this call.
        if workspace is None and "g_idx" in self._names:
            workspace = self._make_workspace(x.device)
        return self._run(x, Int4Weight(packed, scales, zero_points), bias, workspace)

    def rival_gemm(self, x: Tensor) -> Callable[[Int4Weight], Tensor]:
        """Return Marlin's GEMM of `x`, as a function of one of our weights."""
        workspace = self._make_workspace(x.device)
        return lambda weight: self._run(x, weight, None, workspace)

    def has_our_layout(self, weight: Int4Weight) -> bool:
        """Return whether the installed Marlin reads a weight that is grouped like this one as our kernel does."""
        group_size = _PROBE_SIDE if len(weight.scales) == 1 else weight.group_size
        return weight.is_marlin and _probe(self, weight.dtype, group_size, weight.has_zero_points, weight.codes.device)

    def _run(self, x: Tensor, weight: Int4Weight, bias: Tensor | None, workspace: Tensor | None) -> Tensor:
        absent = _empty(x.device)
        act_order = {"g_idx": absent, "g_idx_sort_indices": absent, "is_k_full": True} if "g_idx" in self._names else {}
        out: Tensor = self._utils.apply_gptq_marlin_linear(
            input=x,
            weight=weight.codes,
            weight_scale=weight.scales,
            weight_zp=weight.offsets if weight.has_zero_points else absent,
            workspace=workspace,
            wtype=self._scalar_types.uint4 if weight.has_zero_points else self._scalar_types.uint4b8,
            output_size_per_partition=weight.n,
            input_size_per_partition=weight.k,
            bias=bias,
            **act_order,
        )
        return out


@cache
def _empty(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.int32, device=device)


@cache
def _probe(marlin: Marlin, dtype: torch.dtype, group_size: int, zero_points: bool, device: torch.device) -> bool:
    """Return whether Marlin multiplies the identity by a small weight of ours correctly.

    Every value is an integer that bf16 holds exactly. The call also makes SGLang compile Marlin before any request.
    """
    generator, groups = torch.Generator().manual_seed(0), _PROBE_SIDE // group_size

    def integers(least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, (_PROBE_SIDE, *shape), generator=generator, device="cpu")

    zeros = integers(0, LARGEST_CODE, groups) if zero_points else None
    weight = to_marlin(pack(integers(0, LARGEST_CODE, _PROBE_SIDE), integers(1, 8, groups).to(dtype), zeros))
    bias = integers(-100, 100).to(dtype)
    stored_bias = to_orders(marlin.orders, weight, bias.to(device))[1]
    out = marlin.gemm(torch.eye(_PROBE_SIDE, dtype=dtype, device=device), *weight.to(device), stored_bias)
    return torch.allclose(out.cpu(), dequantize_reference(weight).t() + bias, rtol=0, atol=0.5)
