"""Humming with no GPU. Its repack kernel is the installed one, which g++ builds, with a thread for each lane."""

import ctypes
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import humming
import torch
from humming import device, ops

_CUDA = """
#include <barrier>
#include <cassert>
#include <cstdint>
#include <thread>
#include <vector>
#define __global__
#define __shared__ static
#define CUDA_INLINE inline
#define PRAGMA_UNROLL
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
constexpr uint32_t static_next_power_of_2(uint32_t bits) { return bits == 4 ? 4 : throw; }
struct Index { uint32_t x, y, z; };
thread_local Index threadIdx, blockIdx;
Index gridDim, blockDim{32};
std::barrier<> lanes(32);
void __syncthreads() { lanes.arrive_and_wait(); }
"""
_LAUNCH = """
#include <humming/kernel/process.cuh>
extern "C" void repack(const uint32_t* in, uint32_t* out, uint32_t experts, uint32_t n, uint32_t k, uint32_t mode) {
  gridDim = {n / 64, k / 64, experts};
  std::vector<std::jthread> threads;
  for (uint32_t lane = 0; lane < 32; ++lane)
    threads.emplace_back([=] {
      for (uint32_t block = 0; block < n / 64 * (k / 64) * experts; ++block, __syncthreads()) {
        threadIdx = {lane};
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        weight_repack_nk<4, 16, true, false, false, false, 0>(in, out, nullptr, n, k, n, k, mode);
      }
    });
}
"""
_SHIFTS = torch.arange(0, 32, 4)


def build_repack(folder):
    """Return `ops.repack_weight`, for 4-bit weights and 16-bit activations with none of its options."""
    (header := folder / "humming/utils/all.cuh").parent.mkdir(parents=True)
    header.write_text(_CUDA)
    includes = [f"-I{folder}", f"-I{Path(humming.__file__).with_name('include')}"]
    command = [
        "g++",
        "-std=c++20",
        "-O1",
        "-w",
        "-shared",
        "-fPIC",
        *includes,
        "-xc++",
        "-",
        "-o",
        folder / "repack.so",
    ]
    subprocess.run(command, input=_LAUNCH, text=True, check=True)
    library = ctypes.CDLL(str(folder / "repack.so"))

    def repack_weight(inputs, zero_point, weight_bits, activation_bits, is_weight_packed, interleave_mode, **options):
        assert (weight_bits, activation_bits, is_weight_packed, any(options.values())) == (4, 16, True, False)
        (count, n, words), inputs = inputs.shape, inputs.contiguous()
        out = inputs.new_empty(count, words // 2, 2 * n)
        library.repack(
            *(ctypes.c_void_p(each.data_ptr()) for each in (inputs, out)), count, n, 8 * words, interleave_mode
        )
        return out

    return repack_weight


def _unpack(words, _=4, dtype=torch.int32):
    return (words[..., None] >> _SHIFTS & 15).flatten(-2).to(dtype)


def _pack(codes, _=4):
    return (codes.unflatten(-1, (-1, 8)).long() << _SHIFTS).sum(-1).int()


def _to_sign_and_magnitude(words, source, target, check_only=False, inplace=False):
    assert (source, target) == ("uint4", "float4e0m3")
    values = _unpack(words) - 8
    return (values > -8).all() if check_only else _pack(values.abs() + 8 * (values < 0))


def install(monkeypatch, repack_weight):
    """Make Humming see an H100, and replace the CUDA ops that convert a checkpoint."""
    h100 = object.__new__(device.DeviceInfo)
    h100._index, h100._value = 0, SimpleNamespace(index=0, sm_version=90, sm_major=9, sm_minor=0, is_ppu=False)
    monkeypatch.setattr(device.DeviceInfo, "__new__", lambda *_, **__: h100)
    monkeypatch.setattr(device.DeviceInfo, "_get_value", lambda _: h100._value)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    monkeypatch.setattr(ops, "repack_weight", repack_weight)
    monkeypatch.setattr(ops, "convert_weight", _to_sign_and_magnitude)
    monkeypatch.setattr(ops, "pack_weight", _pack)
    monkeypatch.setattr(ops, "unpack_weight", _unpack)
