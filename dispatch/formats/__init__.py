"""Weight formats, one folder each. Importing this package imports every folder, and so registers its formats.

A folder has:

- `__init__.py`, which calls `register`. It must not import torch, since compiler processes and `lookup` import it.
- `tensors.py`, which exports a `TensorFormat` subclass as `FORMAT`: quantising, packing and the float64 reference.
- For a weight-only format, `decode.cuh`: the step that turns packed weights into 16 bits inside the GEMM kernel.
"""

import pkgutil
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module, resources
from typing import TYPE_CHECKING, NamedTuple

from tuning_tables import Op
from tuning_tables.keys import Dims
from tuning_tables.weight_formats import WeightFormat

from ..cuda.nvrtc import Program

if TYPE_CHECKING:
    from .base import TensorFormat

KernelLister = Callable[[Op, int], list[Program]]
"""Lists kernels for a dense op and a GPU architecture, such as 90."""


class _Folder(NamedTuple):
    package: str
    fallback_kernels: KernelLister | None


_FOLDERS: dict[str, _Folder] = {}
"""By the weight format's name."""


def register(package: str, formats: Iterable[WeightFormat], fallback_kernels: KernelLister | None = None) -> None:
    """Record that `package` implements these formats. Warm-up builds any `fallback_kernels` that their misses run."""
    _FOLDERS.update((each.name, _Folder(package, fallback_kernels)) for each in formats)


@cache
def format_of(op: Op, dims: Dims = ()) -> "TensorFormat":
    """Return the tensor operations of an op's weight format, for a weight with these dimensions. This imports torch."""
    module = import_module(f"{_FOLDERS[op.weight_format.name].package}.tensors")
    tensor_format: TensorFormat = module.FORMAT(op.dense, dims)
    return tensor_format


def decode_step(format_name: str) -> str:
    """Return the CUDA source of a weight-only format's decode step."""
    return resources.files(_FOLDERS[format_name].package).joinpath("decode.cuh").read_text()


def fallback_kernels(op: Op, arch: int) -> list[Program]:
    """Return the kernels that a miss in an op's weight format runs on this architecture."""
    lister = _FOLDERS[op.weight_format.name].fallback_kernels
    return lister(op.dense, arch) if lister else []


for _module in pkgutil.iter_modules(__path__):
    if _module.ispkg:
        import_module(f"{__name__}.{_module.name}")
