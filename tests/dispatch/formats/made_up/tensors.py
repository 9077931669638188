import torch

from dispatch.formats.base import Quantized, WeightOnlyFormat


class MadeUpFormat(WeightOnlyFormat):
    def quantize_weight(self, weight):
        groups = weight.float().unflatten(1, (-1, 64))
        scales = (groups.abs().amax(2).clamp(min=1e-12) / 127).bfloat16()
        return Quantized((groups / scales[..., None]).round().clamp(-127, 127).flatten(1).to(torch.int8), scales)

    def dequantize_reference(self, values, scales, dtype):
        return (values.float() * scales.float().repeat_interleave(64, 1)).to(dtype)


FORMAT = MadeUpFormat
