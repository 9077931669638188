// The weight-only main loop's reader of repacked weights. Each warp decodes one atom of each slice and band. Atoms
// hold their own scales, so consumers read nothing from global memory.
//
// The format's decode.cuh defines:
//   PackedPart(atom, index)     Loads a thread's share of the first or second part of an atom in shared memory.
//   PartDecoder                 Its decode(part, packed, index) gets each atom's two parts in order.
//   float DECODED_TO_TRUE       A power of two by which the decoded weights are too small.
#pragma once
#include "decode.cuh"  // from the format's folder in dispatch/formats/
#include "repacked_loader.cuh"

static_assert(WIDENING == 2, "an atom has two parts");

// A part that is loaded a turn early is decoded between the wgmmas of the one before, which takes up to 32 more
// registers. Blocks of three or four warpgroups lack those, and have enough warps to hide the latency.
constexpr bool LOADS_AHEAD = CONSUMERS <= 2 && BANDS * TILE_Q <= 256;

struct WeightReader {
  static constexpr bool READS_DEVICE_MEMORY = false;

  u32 first_atom;  // this warp's, in the first slice of its share of the first stage

  struct Held {
    PackedPart next;
    PartDecoder decoders[BANDS];
  };

  DEVICE WeightReader(const Mainloop& loop, int) {
    const u32 slice = loop.shared.slice(0, loop.k_share * OWN_PARTS / 2);
    first_atom = slice + (loop.member * OUT_BANDS * 4 + threadIdx.x % 128 / 32) * ATOM_BYTES;
  }

  DEVICE static void before_stage() {}

  DEVICE PackedPart load(const Mainloop& loop, int turn) const {
    const PartCoord at(turn, 0);
    const u32 slice = (loop.at.stage * SLICES + at.slice) * loop.p.slice_stride;
    const u32 band_bytes = GATED_BANDS ? up_atoms_offset(loop.p) : 4 * ATOM_BYTES;
    return PackedPart(first_atom + slice + at.band * band_bytes, at.index);
  }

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
