"""The config of the cuBLASLt backend: one of the library's algorithms, as the numbers that describe it."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from ..devices import DeviceLimits
from ..families import DENSE
from ..ops import Op
from ..weight_formats import FP8_FORMATS, HALF_FORMATS
from .base import Config, Flag, kernel_ops

NO_REDUCTION = 0
FP32_REDUCTION = 2
"""The only split-K reduction that is allowed. The others round each partial sum to the output's type."""

_Id = Annotated[int, Field(strict=True, ge=0, lt=1 << 31)]
_ShortId = Annotated[int, Field(strict=True, ge=0, lt=1 << 16)]


def release_of(version: int) -> str:
    """Return a cuBLASLt version number as a release, such as "13.1.1" for 130101."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


class CublasLtConfig(Config):
    """A cuBLASLt algorithm. See docs/backends.md.

    The fields from `algorithm` on are those of `cublasLtMatmulAlgoConfigAttributes_t`.
    """

    backend = "cublaslt"
    ops = kernel_ops(backend, [DENSE], [*HALF_FORMATS, *FP8_FORMATS])

    library_version: _Id
    """`cublasLtGetVersion()` of the library that suggested it."""
    fast_accumulation: Flag = False
    """Whether the library suggested it for a `_fast` op."""

    algorithm: _Id
    tile_id: _Id = 0
    splits: Annotated[int, Field(strict=True, ge=-(1 << 31), lt=1 << 31)] = 1
    reduction_scheme: _Id = NO_REDUCTION
    swizzling: _Id = 0
    custom_option: _Id = 0
    stages_id: _Id = 0
    inner_shape_id: _ShortId = 0
    cluster_shape_id: _ShortId = 0

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        if limits.arch < (oldest := 89 if op.is_fp8 else 80):
            return f"the cublaslt backend needs sm_{oldest} or later for {op}, and this GPU is sm_{limits.arch}"
        if op.is_rowwise and (limits.arch != 90 or self.library_version < 12_09_00):
            return "cuBLASLt has row-wise scales only on Hopper, from version 12.9"
        if self.fast_accumulation and not op.is_fast:
            return f"{op} must not use an algorithm with fast accumulation"
        if self.reduction_scheme not in (NO_REDUCTION, FP32_REDUCTION):
            return "split-K partial sums must be reduced in fp32, not in the output's type"
        if op.is_fp8 and ((n or 0) % 8 or (k or 0) % 16):
            return f"N must be a multiple of 8 and K of 16 for {op}"
        return None

    def version_fault(self, versions: Mapping[str, str]) -> str | None:
        """Refuse any release but the one that suggested the algorithm, as NVIDIA requires."""
        own = release_of(self.library_version)
        loaded = versions.get("cublaslt", own)
        return None if loaded == own else f"its algorithm is from cuBLASLt {own}, and {loaded} is loaded"

    def summary(self) -> str:
        split = f", split {self.splits}" if self.splits not in (0, 1) else ""
        return f"cublaslt algorithm {self.algorithm}, tile {self.tile_id}, stages {self.stages_id}{split}"
