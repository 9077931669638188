"""Registering our calls as torch custom ops. `torch.compile` cannot see into them, so rows are chosen at run time."""

from collections.abc import Callable
from typing import Any

import torch

# A plain Library op costs 2 µs a call, and `custom_op` 11.
LIBRARY = torch.library.Library("gemm_dispatch", "FRAGMENT")
TORCH_OPS = torch.ops.gemm_dispatch


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    layout: torch.Tag = torch.Tag.needs_fixed_stride_order,
) -> str:
    """Register a custom op. Its inputs keep their eager strides when compiled, which `torch._scaled_mm` needs."""
    name = LIBRARY.define(schema, tags=(layout, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm_dispatch::{name}", fake, lib=LIBRARY)
    return str(name)
