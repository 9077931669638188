"""The config and the tensors of a layer in AWQ, GPTQ and compressed-tensors checkpoints."""

from typing import NamedTuple

import torch

from tuning_tables.keys import canonical_dims


class Scheme(NamedTuple):
    method: str
    dtype: torch.dtype
    group_size: int
    zero_points: bool = False
    bits: int = 4
    act_order: bool = False
    marlin: bool = False

    @property
    def op(self):
        return "int4_" + "marlin_" * self.marlin + ("fp16" if self.dtype == torch.float16 else "bf16")

    @property
    def dims(self):
        return canonical_dims(
            {"group_size": self.group_size if self.group_size > 0 else None, "zero_points": +self.zero_points}
        )

    @property
    def config(self):
        own = {"quant_method": self.method, "bits": self.bits, "group_size": self.group_size}
        if self.method == "awq":
            return own | {"version": "gemm", "zero_point": True}
        if self.method == "gptq":
            return own | {"sym": True, "desc_act": self.act_order}
        grouping = {"strategy": "group", "group_size": self.group_size}
        weights = {"type": "int", "num_bits": self.bits, "symmetric": not self.zero_points}
        weights |= grouping if self.group_size > 0 else {"strategy": "channel"}
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": self.method, "format": "pack-quantized", "config_groups": groups, "ignore": ["lm_head"]}

    def layer_tensors(self, n, k):
        """Return a random layer's stored tensors, and its weight in fp32."""
        size, middle = k if self.group_size < 0 else self.group_size, 1 << (self.bits - 1)
        codes = torch.randint(2 * middle, (n, k))
        scales = ((0.25 + torch.rand(n, k // size)) / (8 * middle)).to(self.dtype)
        zeros = middle + torch.randint(-3, 4, scales.shape) * self.zero_points
        weight = (codes - zeros.repeat_interleave(size, 1)) * scales.float().repeat_interleave(size, 1)
        if self.method == "awq":
            order = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            tensors = {
                "qweight": self._words(codes[order].T),
                "qzeros": self._words(zeros[order].T),
                "scales": scales.T,
            }
        elif self.method == "gptq":
            tensors = {"qweight": self._words(codes).T, "qzeros": self._words(zeros.T - 1), "scales": scales.T}
            tensors["g_idx"] = torch.arange(k, dtype=torch.int32) // size
        else:
            tensors = {
                "weight_packed": self._words(codes),
                "weight_scale": scales,
                "weight_shape": torch.tensor([n, k]),
            }
            tensors |= {"weight_zero_point": self._words(zeros.T).T} if self.zero_points else {}
        return {name: each.contiguous() for name, each in tensors.items()}, weight

    def _words(self, codes):
        shifts = torch.arange(0, 32, self.bits)
        return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(2).int()


SERVED = {
    "int4": Scheme("compressed-tensors", torch.bfloat16, 128),
    "int4-zero-points": Scheme("compressed-tensors", torch.bfloat16, 128, zero_points=True),
    "awq": Scheme("awq", torch.float16, 64, zero_points=True),
    "gptq": Scheme("gptq", torch.float16, -1),
}
IN_MARLIN = {f"{name}-marlin": each._replace(marlin=True) for name, each in SERVED.items()}
"""The same checkpoints, where the engine gives them to Marlin."""
GROUPS_OF_32 = {
    "groups-of-32": Scheme("compressed-tensors", torch.bfloat16, 32, marlin=True),
    "awq-32": Scheme("awq", torch.float16, 32, zero_points=True, marlin=True),
}
SCHEMES = (
    SERVED
    | IN_MARLIN
    | GROUPS_OF_32
    | {
        "int8": Scheme("compressed-tensors", torch.bfloat16, 128, bits=8),
        "act-order": Scheme("gptq", torch.float16, 128, act_order=True),
    }
)
