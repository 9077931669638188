"""Random adapters, and what they add in float64."""

import math

import torch

from dispatch.backends.families.lora import A_NAMES, B_NAMES
from dispatch.ops.lora.fallback import LoraInputs


def random_lora(x, widths, slots=5, rank=16, *, ids_dtype=torch.int32, scaled=True, size=1.0):
    """Slot 1 is unused and full of NaN, slot 0 has half the rank, and some ids are out of range."""
    (m, k), generator = x.shape, torch.Generator(x.device).manual_seed(rank + len(x))

    def normal(factor, *shape):
        return (factor * torch.randn(shape, generator=generator, device=x.device)).to(x)

    a = [normal(k**-0.5, slots, rank, k) for _ in widths]
    b = [normal(size * rank**-0.5, slots, width, rank) for width in widths]
    scales = 0.5 + torch.rand(slots, generator=generator, device=x.device)
    for first, second in zip(a, b, strict=True):
        first[0, rank // 2 :] = second[0, :, rank // 2 :] = 0
        first[1] = second[1] = scales[1] = math.nan
    beyond = 1 << 32 if ids_dtype == torch.int64 else 2**31 - 1
    choices = torch.tensor([0, *range(2, slots), 0, *range(2, slots), -1, slots, -7, beyond], device=x.device)
    ids = choices[torch.randint(len(choices), (m,), generator=generator, device=x.device)]
    ids[0] = slots - 1
    return LoraInputs(x, a, b, ids.to(ids_dtype), scales if scaled else None)


def pack(lora, ranks):
    """As SGLang stores adapters of these ranks, with NaN in A's spare rows and other values in B's spare columns."""
    (slots, rank, k), slices = lora.a[0].shape, len(lora.a)
    a = lora.x.new_full((slots, slices * rank, k), math.nan)
    for slot, own in enumerate(ranks):
        a[slot, : slices * own] = torch.cat([each[slot, :own] for each in lora.a])
    return lora._replace(a=a.chunk(slices, 1), b=torch.cat(lora.b, 1).split([each.shape[1] for each in lora.b], 1))


def unpack(lora, ranks):
    whole, a = torch.cat(lora.a, 1), [torch.zeros_like(each) for each in lora.a]
    for slot, own in enumerate(ranks):
        for at, each in enumerate(a):
            each[slot, :own] = whole[slot, at * own : (at + 1) * own]
    return lora._replace(a=a)


def exact_update(lora):
    """And the size that each of its sums has when nothing cancels by chance."""
    x, all_a, all_b, ids, scales = lora
    update, size = torch.zeros(2, len(x), sum(b.shape[1] for b in all_b), dtype=torch.float64, device=x.device)
    for slot in set(ids.tolist()) & set(range(len(all_a[0]))):
        own, scale = ids == slot, 1 if scales is None else float(scales[slot])
        pairs = [
            (scale * x[own].double() @ a[slot].double().T, b[slot].double().T)
            for a, b in zip(all_a, all_b, strict=True)
        ]
        update[own] = torch.cat([shrunk @ b for shrunk, b in pairs], 1)
        size[own] = torch.cat([(shrunk.square() @ b.square()).sqrt() for shrunk, b in pairs], 1)
    return update, size


def by_launch_name(lora):
    stacks = dict(zip(A_NAMES, lora.a, strict=False)) | dict(zip(B_NAMES, lora.b, strict=False))
    return {"x": lora.x, "ids": lora.ids, "lora_scales": lora.scales, **stacks}
