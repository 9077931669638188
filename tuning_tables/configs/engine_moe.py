"""The configs of vLLM's and SGLang's own Triton MoE kernels. docs/engine_moe_files.md has the fields."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from ..devices import DeviceLimits, shared_memory_fault
from ..families import MOE
from ..keys import Dims, engine_of
from ..ops import Op
from ..weight_formats import FP8_BLOCK, FP8_FORMATS, HALF_FORMATS, SCALE_BLOCK
from .base import Config, Count, Flag, kernel_ops

_BLOCK_NAMES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
_NAMES = {"group_m": "GROUP_SIZE_M", "num_warps": "num_warps", "num_stages": "num_stages", "tma": "USE_TMA"}
ENTRY_NAMES = (*_BLOCK_NAMES, *_NAMES.values())
_MAX_STAGES = 16


class MoeTiles(BaseModel):
    """One entry of an engine's config file: the tiling of one of the layer's two GEMMs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    block_tile_shape: tuple[Count, Count, Count]
    group_m: Count = 1
    num_warps: Count = 4
    num_stages: Count = 3
    tma: Flag | None = None
    """Whether to load with TMA. None leaves that to the engine."""

    @classmethod
    def of_entry(cls, entry: Mapping[str, Any], op: Op) -> Self:
        """Return the tiles in an entry of an engine's file. A bad value raises pydantic's ValidationError.

        With block scales, a K tile that spans several of them is cut down to one.
        """
        fields = {field: entry[name] for field, name in _NAMES.items() if name in entry}
        tiles = cls.model_validate({"block_tile_shape": [entry.get(name) for name in _BLOCK_NAMES], **fields})
        *area, tile_k = tiles.block_tile_shape
        return tiles.model_copy(
            update={"block_tile_shape": (*area, min(tile_k, SCALE_BLOCK))} if op.is_blockwise else {}
        )

    def entry(self) -> dict[str, int]:
        """Return these tiles as an entry of an engine's file."""
        rest = {name: value for field, name in _NAMES.items() if (value := getattr(self, field)) is not None}
        return dict(zip(_BLOCK_NAMES, self.block_tile_shape, strict=True)) | rest

    def uses_wgmma(self, op: Op, limits: DeviceLimits) -> bool:
        """Return whether Triton uses `wgmma`, which needs 64 rows. With FP8 the engines swap the sides to get them."""
        tile_m, tile_n, _ = self.block_tile_shape
        return limits.arch == 90 and self.num_warps >= 4 and max(tile_m, tile_n * op.is_fp8) >= 64

    def shared_bytes(self, op: Op, limits: DeviceLimits) -> int:
        """Return the least shared memory that it needs: its pipeline stages. `mma.sync` keeps one in registers."""
        tile_m, tile_n, tile_k = self.block_tile_shape
        buffers = max(1, self.num_stages - (not self.uses_wgmma(op, limits)))
        return buffers * (tile_m + tile_n) * tile_k * op.element_bytes

    def tile_fault(self, op: Op, limits: DeviceLimits) -> str | None:
        tile, least = self.block_tile_shape, (8, 16, 32 // op.element_bytes)
        if any(side & (side - 1) or not low <= side <= 512 for side, low in zip(tile, least, strict=True)):
            return f"the tile's sides must be powers of two from {'x'.join(map(str, least))} to 512"
        if op.is_blockwise and tile[2] > SCALE_BLOCK:
            return f"the tile's K must be at most {SCALE_BLOCK}, since the kernel applies one scale to each tile"
        if self.num_warps not in (1, 2, 4, 8, 16):
            return "num_warps must be 1, 2, 4, 8 or 16"
        if self.num_stages > _MAX_STAGES:
            return f"num_stages must be at most {_MAX_STAGES}"
        if self.tma and limits.arch < 90:
            return f"TMA needs sm_90, and this GPU is sm_{limits.arch}"
        return shared_memory_fault(self.shared_bytes(op, limits), limits.shared_bytes)

    def tile_summary(self) -> str:
        tile, tma = "x".join(map(str, self.block_tile_shape)), {None: "", True: ", TMA", False: ", no TMA"}[self.tma]
        return f"{tile}, {self.num_stages} stages, {self.num_warps} warps, groups of {self.group_m}{tma}"


class EngineMoeConfig(MoeTiles, Config):
    """The base of both engines' configs. Its own fields are for the first GEMM, and by default for both."""

    engine: ClassVar[str]
    tma_since: ClassVar[tuple[int, ...]]
    """The engine's first release that is known to take `tma` for the first GEMM. Older ones raise."""
    ops = kernel_ops("engine_moe", [MOE], [*HALF_FORMATS, *FP8_FORMATS, FP8_BLOCK])
    always_stored = frozenset({"num_warps", "num_stages"})

    @classmethod
    def of_entries(cls, up: Mapping[str, Any], down: Mapping[str, Any] | None, op: Op) -> Self:
        """Return the config in an engine's entries for the gate-up and the down GEMM."""
        return cls.of_entry(up, op)

    @property
    def gemms(self) -> tuple[MoeTiles, MoeTiles]:
        """The tiles of the gate-up GEMM and of the down GEMM."""
        return self, self

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        if limits.arch < (oldest := 89 if op.is_fp8 else 80):
            return f"the {self.backend} backend needs sm_{oldest} or later for {op}, and this GPU is sm_{limits.arch}"
        return next(filter(None, (tiles.tile_fault(op, limits) for tiles in self.gemms)), None)

    def version_fault(self, versions: Mapping[str, str]) -> str | None:
        release = tuple(map(int, re.findall(r"\d{1,9}", versions.get(self.engine, ""))[:3]))
        if self.tma is not None and release and release < self.tma_since:
            return f"its USE_TMA needs {self.engine} {'.'.join(map(str, self.tma_since))} or later"
        return None

    def summary(self) -> str:
        up, down = self.gemms
        return f"{self.backend} {up.tile_summary()}" + f"; down {down.tile_summary()}" * (down is not up)


class VllmMoeConfig(EngineMoeConfig):
    backend, engine, tma_since = "vllm_moe", "vllm", (0, 35)


class SglangMoeConfig(EngineMoeConfig):
    backend, engine, tma_since = "sglang_moe", "sglang", (1, 0, 1)

    down: MoeTiles | None = None
    """The tiles of the second GEMM, where they differ."""

    @classmethod
    def of_entries(cls, up: Mapping[str, Any], down: Mapping[str, Any] | None, op: Op) -> Self:
        """Give the second GEMM the first one's M tile, as SGLang does, since both read one sorting of the tokens."""
        up, down = ({**each, "USE_TMA": each.get("USE_TMA") or None} for each in (up, down or up))  # it is opt-in
        config, second = cls.of_entry(up, op), MoeTiles.of_entry({**down, "BLOCK_SIZE_M": up.get("BLOCK_SIZE_M")}, op)
        return config.model_copy(update={"down": None if second.entry() == config.entry() else second})

    @property
    def gemms(self) -> tuple[MoeTiles, MoeTiles]:
        return self, self.down or self

    def _fault(self, op: Op, limits: DeviceLimits, n: int | None, k: int | None) -> str | None:
        up, down = self.gemms
        if down.block_tile_shape[0] != up.block_tile_shape[0]:
            return "both GEMMs must have the same M tile"
        if down.tma and op.is_fp8 and not op.is_blockwise:
            return "with FP8, TMA in the second GEMM needs block scales"
        return super()._fault(op, limits, n, k)


ENGINE_CONFIGS: dict[str, type[EngineMoeConfig]] = {kind.engine: kind for kind in (VllmMoeConfig, SglangMoeConfig)}


def engine_fault(config: Config, dims: Dims) -> str | None:
    """Return why a config and a key disagree about the engine that a row is for, or None."""
    own = config.engine if isinstance(config, EngineMoeConfig) else None
    if own == engine_of(dims):
        return None
    return f"a {config.backend} row must have {f'the engine {own}' if own else 'no engine'} in its key"
