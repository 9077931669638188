"""The names of the engines' MoE config files. An engine finds a layer's file by its name alone."""

import re
from typing import NamedTuple

from ...configs.engine_moe import EngineMoeConfig
from ...errors import InputError
from ...families import Routing
from ...keys import WeightKey, engine_of
from ...ops import Op
from ...weight_formats import SCALE_BLOCK

VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
"""For each engine, the environment variable that names a folder of such files."""
FP8 = "fp8_w8a8"
NAME = re.compile(
    r"\bE=(\d{1,10}),N=(\d{1,10}),device_name=([^,/\\\n]{0,100}?)(?:,dtype=(\w{1,40}?))?"
    r"(?:,block_shape=\[(\d{1,10}),( ?)(\d{1,10})\])?(,per_channel_quant=True)?(_down)?\.json",
    re.I,
)
_OTHER_SPELLINGS = {"bf16": None, "bfloat16": None, "fp16": None, "float16": None, "float8": FP8}
"""Dtypes that some shipped files have in their names, but that no engine looks for."""
_GPU_NAME = re.compile(r"[\w ().+-]{1,100}", re.A)


class FileName(NamedTuple):
    """The parts of a file's name, which lacks the hidden size and top-k. `engine` is None if both spell it alike."""

    engine: str | None
    experts: int
    n: int
    device_name: str
    dtype: str | None = None
    block: tuple[int, int] | None = None
    per_channel: bool = False
    down: bool = False

    @classmethod
    def of(cls, key: WeightKey, gpu_name: str) -> "FileName":
        """Return the name of a layer's file. `gpu_name` is as the driver gives it."""
        op, engine = Op(key.op), engine_of(key.dims)
        if not _GPU_NAME.fullmatch(gpu_name):
            raise InputError(f"the name of its GPU, {gpu_name!r}, cannot be part of a file's name")
        device_name = re.sub(" +" if engine == "vllm" else " ", "_", gpu_name)
        if engine == "vllm" and "H200" in device_name.split("_"):  # vLLM has one file for the whole family
            device_name = "NVIDIA_H200"
        block = (SCALE_BLOCK, SCALE_BLOCK) if op.is_blockwise else None
        experts, per_channel = Routing.of(key.dims).experts, engine == "sglang" and op.is_rowwise
        return cls(engine, experts, key.n, device_name, FP8 if op.is_fp8 else None, block, per_channel)

    @classmethod
    def parse(cls, found: re.Match[str]) -> "FileName":
        """Return the name in a match of `NAME`."""
        experts, n, device_name, dtype, block_n, space, block_k, per_channel, down = found.groups()
        block = (int(block_n), int(block_k)) if block_n else None
        engine = "sglang" if space or per_channel else "vllm" if block else None
        dtype = dtype and _OTHER_SPELLINGS.get(dtype.lower(), dtype.lower())
        return cls(engine, int(experts), int(n), device_name, dtype, block, bool(per_channel), bool(down))

    @property
    def ops(self) -> list[Op]:
        """The ops whose layers would read this file."""
        if self.dtype not in (None, FP8) or self.block not in (None, (SCALE_BLOCK, SCALE_BLOCK)):
            return []
        alike = [
            op for op in EngineMoeConfig.ops if (op.is_fp8, op.is_blockwise) == (bool(self.dtype), bool(self.block))
        ]
        return [op for op in alike if self.engine != "sglang" or op.is_rowwise == self.per_channel]

    def __str__(self) -> str:
        parts = [f"E={self.experts}", f"N={self.n}", f"device_name={self.device_name}"]
        parts += [f"dtype={self.dtype}"] * bool(self.dtype)
        if self.block:
            parts.append(f"block_shape=[{(', ' if self.engine == 'sglang' else ',').join(map(str, self.block))}]")
        return ",".join(parts + ["per_channel_quant=True"] * self.per_channel) + "_down" * self.down + ".json"
