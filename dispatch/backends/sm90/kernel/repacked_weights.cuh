// The weight-only main loop's reader of repacked weights. Their scales are in the same stage, so consumers read
// nothing from global memory.
//
// The format's decode.cuh defines:
//   PackedPart(atom, scales, index)    Loads a thread's share of the first or second part of a slice, given the places
//                                      of its 16 bytes of codes and of its ldmatrix row of the slice's first scales.
//   PartDecoder                        Its decode(part, packed, index) gets each slice's two parts in order.
//   float DECODED_TO_TRUE              A power of two by which the decoded weights are too small.
#pragma once
#include "repacked_loader.cuh"
#include "decode.cuh"  // from the format's folder in dispatch/formats/

static_assert(WIDENING == 2, "a slice has two parts");

// A part that is loaded a turn early is decoded between the wgmmas of the one before, which takes up to 32 more
// registers. Blocks of three or four warpgroups lack those, and have enough warps to hide the latency.
constexpr bool LOADS_AHEAD = CONSUMERS <= 2 && BANDS * TILE_Q <= 256;

#if MARLIN
#include "marlin_parts.cuh"
using PartReader = MarlinPartReader;
#else
// In Machete's layout each warp reads one atom of each part and band.
struct PartReader {
  u32 first_codes, first_scales;  // this thread's, in the first slice of its share of the first stage

  DEVICE explicit PartReader(const Mainloop& loop) {
    const u32 lane = threadIdx.x % 32, atom = loop.member * OUT_BANDS * 4 + threadIdx.x % 128 / 32;
    const u32 part = loop.k_share * OWN_PARTS;
    first_codes = loop.shared.base + CODES_AT + part * part_bytes(loop.p) + atom * ATOM_BYTES + 16 * lane;
    // Even lanes point at the upper rows' scales, and odd lanes at the lower rows'.
    first_scales = loop.shared.base + part / 2 * SLICE_GROUPS * GROUP_BYTES + 2 * ATOM_ROWS * atom + lane % 2 * 16;
  }

  DEVICE PackedPart load(const Mainloop& loop, int turn) const {
    const PartCoord at(turn, 0);
    const u32 stage = loop.at.stage * SLICES * loop.p.slice_stride;
    const u32 codes = GATED_BANDS ? (at.band * BOX_PARTS + at.own) * part_bytes(loop.p)
                                  : at.own * part_bytes(loop.p) + at.band * 4 * ATOM_BYTES;
    const u32 scales = at.slice * SLICE_GROUPS * GROUP_BYTES + at.band * (GATED_BANDS ? SCALE_BOX_BYTES : 2 * 64);
    return PackedPart(first_codes + stage + codes, first_scales + stage + scales, at.index);
  }
};
#endif

struct WeightReader : PartReader {
  static constexpr bool READS_DEVICE_MEMORY = false;

  struct Held {
    PackedPart next;
    PartDecoder decoders[BANDS];
  };

  DEVICE WeightReader(const Mainloop& loop, int) : PartReader(loop) {}

  DEVICE static void before_stage() {}

  DEVICE void decode(Part& part, Held& held, const Mainloop& loop, int, PartCoord at) const {
    const PackedPart packed = LOADS_AHEAD && at.turn ? held.next : load(loop, at.turn);
    if (LOADS_AHEAD && at.turn + 1 < TURNS) held.next = load(loop, at.turn + 1);
    held.decoders[at.band].decode(part, packed, at.index);
  }

  DEVICE static void finish(Accumulators& accum) {
    UNROLLED for (int band = 0; band < BANDS; ++band)
      UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) accum[band][i] *= DECODED_TO_TRUE;
  }
};
