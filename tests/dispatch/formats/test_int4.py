"""Packing, quantising and reading int4 weights. `inside_int4_packers.py` checks the readers against real packers."""

from itertools import product

import pytest
import torch

from dispatch import InputError, int4
from tests.dispatch.backends.gemms import relative_error

N, K = 32, 256


def integers(*shape):
    return torch.randint(16, shape, generator=torch.Generator().manual_seed(sum(shape)))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def words(codes, dim):
    """Eight codes in each int32, lowest first."""
    shifted = codes.movedim(dim, -1).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)
    return shifted.sum(-1).int().movedim(-1, dim)


def same(one, other):
    return all(a is b or torch.equal(a, b) for a, b in zip(one, other, strict=True))


def test_each_byte_is_where_the_documented_layout_puts_it():
    """Saved state dicts hold these bytes, so the layout may never change."""
    codes, scales, zeros = integers(N, K), normal(N, 4).half(), integers(N, 4)
    weight = int4.pack(codes, scales, zeros)
    assert (weight.codes.shape, weight.codes.dtype) == ((K // 64, 8 * N), torch.int32)
    atoms = weight.codes.view(torch.uint8).view(K // 64, N // 16, 512)
    for along_k, along_n in product(range(K // 64), range(N // 16)):
        own = codes[16 * along_n :, 64 * along_k :].tolist()
        places = [
            (pair, 16 * step + 8 * half + 2 * lane + element)
            for pair, lane, step, element, half in product(*map(range, (8, 4, 4, 2, 2)))
        ]
        assert atoms[along_k, along_n].tolist() == [own[pair][at] + 16 * own[pair + 8][at] for pair, at in places]
    assert torch.equal(weight.scales, scales.T)
    assert torch.equal(weight.offsets, (-scales.double() * zeros).half().T)
    assert all(each.is_contiguous() for each in weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_zero_point_is_recovered_from_its_rounded_offset_at_every_scale(dtype):
    scales = torch.arange(2**16, dtype=torch.int32).short().view(dtype)
    scales = scales[scales.float().abs() < (2.0**27 if dtype == torch.bfloat16 else 4096)].expand(16, -1)
    zeros = torch.arange(16)[:, None].expand_as(scales)
    weight = int4.pack(torch.zeros(16, 32 * scales.shape[1], dtype=torch.uint8), scales, zeros)
    assert torch.equal(int4.unpack(weight)[2].long(), zeros * (scales != 0))


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("k", "size", "stored"),
    [(64, 32, 32), (576, 64, 64), (576, 128, 64), (576, 384, 64), (768, 256, 256), (640, 256, 128), (192, -1, 192)],
)
def test_a_packed_weight_stands_for_its_codes_scales_and_zero_points(k, size, stored, with_zeros):
    group_of = torch.arange(k) // (k if size < 0 else size)
    codes, scales = integers(N, k), normal(N, int(group_of[-1]) + 1).bfloat16()
    zeros = integers(*scales.shape) if with_zeros else None
    weight = int4.pack(codes, scales, zeros, group_size=size)
    assert (weight.n, weight.k, weight.group_size, weight.has_zero_points) == (N, k, stored, with_zeros)
    exact = (codes - (zeros[:, group_of] if with_zeros else 8)) * scales[:, group_of].double()
    assert torch.equal(int4.dequantize(weight, torch.float64), exact)
    assert torch.equal(int4.dequantize(weight), exact.bfloat16())
    assert same(int4.pack(*int4.unpack(weight)), weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("size", "zero_points"), list(product((32, 64, 128, -1), (False, True))))
def test_quantising_is_off_by_little_more_than_half_a_step(dtype, size, zero_points):
    original = (normal(1040, K) * normal(1040, 1).exp() + normal(1040, 1)).to(dtype).double()
    original[3] = 0
    weight = int4.quantize(original.to(dtype), size, zero_points=zero_points)
    groups = original.unflatten(1, (-1, K if size < 0 else size))
    span = groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0) if zero_points else 2 * groups.abs().amax(2)
    off = (int4.dequantize(weight, torch.float64) - original).abs().view_as(groups).amax(2)
    assert weight.dtype == dtype
    assert (off <= span / 15 * (0.5 + 8 * torch.finfo(dtype).eps)).all()


def test_smaller_groups_and_zero_points_are_more_exact():
    original = normal(64, 1024) + 1
    choices = ((-1, False), (128, False), (128, True), (32, True))
    weights = [int4.quantize(original, size, zero_points=zeros) for size, zeros in choices]
    errors = [relative_error(int4.dequantize(each), original.double()) for each in weights]
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("zero_points", [False, True])
def test_joined_weights_have_their_rows_in_order(zero_points):
    parts = [int4.quantize(each, zero_points=zero_points) for each in normal(80, K).split([48, 16, 16])]
    assert same(int4.concatenate(parts), int4.quantize(normal(80, K), zero_points=zero_points))
    for size in (32, -1):
        with pytest.raises(InputError, match="same K, dtype, grouping"):
            int4.concatenate([parts[0], int4.quantize(normal(16, K), size, zero_points=zero_points)])


@pytest.mark.parametrize(("form", "offset"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptqs_zero_points_get_their_offset_and_are_dropped_if_symmetric(form, offset):
    codes, scales, zeros = integers(N, 192), normal(N, 2).half(), integers(N, 2).clamp(min=1)

    def read(zeros):
        tensors = (words(codes, 1).T, words(zeros - offset, 0).T, scales.T, torch.arange(192) // 128)
        return int4.from_gptq(*tensors, checkpoint_format=form)

    assert same(read(zeros), int4.pack(codes, scales, zeros, group_size=128))
    assert same(read(torch.full_like(zeros, 8)), int4.pack(codes, scales, group_size=128))


CODES, SCALES, SHUFFLED = integers(N, K), normal(N, 2).half(), torch.arange(K) % 2
GPTQ, WEIGHT = (words(CODES, 1).T, None, SCALES.T), int4.pack(CODES, SCALES)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: int4.from_gptq(*GPTQ, SHUFFLED), "act-order"),
        (lambda: int4.from_compressed_tensors(words(CODES, 1), SCALES, None, SHUFFLED), "act-order"),
        (lambda: int4.from_gptq(*GPTQ, torch.arange(128) // 64), "g_idx must have 256"),
        (lambda: int4.from_gptq(*GPTQ, checkpoint_format="marlin"), "gptq or gptq_v2"),
        (lambda: int4.from_gptq(GPTQ[0], torch.full((2, 4), -1, dtype=torch.int32), GPTQ[2]), "wrapped around"),
        (lambda: int4.from_gptq(GPTQ[0], words(integers(2, 64) // 2, 1), GPTQ[2]), r"zero points must be \[32, 2\]"),
        (lambda: int4.from_awq(GPTQ[0], GPTQ[0], GPTQ[2]), "AWQ's GEMM layout"),
        (lambda: int4.from_awq(CODES, CODES, SCALES), "qweight must be a matrix of int32"),
        (lambda: int4.from_compressed_tensors(words(CODES, 1), SCALES, weight_shape=torch.tensor([N, 128])), "4 bits"),
        (lambda: int4.pack(CODES + 1, SCALES), "0 to 15"),
        (lambda: int4.pack(CODES, SCALES, SCALES), "zero points of an int4 weight are integers"),
        (lambda: int4.pack(CODES, SCALES.float()), "torch.bfloat16 or torch.float16"),
        (lambda: int4.pack(CODES, SCALES * torch.nan), "finite"),
        (lambda: int4.pack(CODES, torch.full((N, 2), 2.0**27).bfloat16()), "below 2"),
        (lambda: int4.pack(CODES[:, :192], SCALES), "not 96"),
        (lambda: int4.pack(CODES, normal(N, 3).half()), "give group_size"),
        (lambda: int4.pack(CODES, SCALES, group_size=64), r"scales must be \[32, 4\]"),
        (lambda: int4.quantize(normal(24, K)), "N to be a multiple of 16"),
        (lambda: int4.quantize(normal(N, 96)), "K to be a multiple of 64"),
        (lambda: int4.quantize(normal(0, K)), "empty"),
        (lambda: int4.quantize(normal(N, K), 0), "not 0"),
        (lambda: int4.quantize(normal(N, K) / 0), "NaN or infinity"),
        (lambda: int4.quantize(CODES), "floating-point matrix"),
        (lambda: int4.dequantize(int4.pack(CODES, SCALES), torch.int8), "16 bits or more"),
        (lambda: int4.pack(CODES, torch.full((N, 2), 6e4).half(), torch.full((N, 2), 2)), "times its zero point"),
        (lambda: int4.dequantize(WEIGHT._replace(codes=WEIGHT.codes[:, :64])), r"int32 \[K / 64, 256\]"),
        (lambda: int4.dequantize(WEIGHT._replace(scales=normal(3, N).half())), "multiple of the 3 groups"),
        (lambda: int4.dequantize(WEIGHT._replace(scales=normal(16, N).half())), "not 16"),
        (lambda: int4.dequantize(WEIGHT._replace(scales=None)), "are matrices"),
        (lambda: int4.dequantize(WEIGHT._replace(offsets=SCALES)), "shape, dtype and device of its scales"),
        (lambda: int4.dequantize(CODES), "must be an Int4Weight"),
    ],
)
def test_bad_input_gets_a_clear_error(make, why):
    with pytest.raises(InputError, match=why):
        make()
