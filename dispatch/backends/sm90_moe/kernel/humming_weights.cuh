// The weight-only main loop's reader of int4 experts. It feeds the dense kernel's decode step.
//
// That step expects a byte to hold two rows' codes for one half of a wgmma's K. Here a byte holds one row's codes for
// both halves. So each row has a decoder of its own, which is given that row's scale twice. The compiler drops the
// half of each decoder's work that is for the other row's bytes.
#pragma once
#include "humming_layout.cuh"
#include "decode.cuh"  // from dispatch/formats/int4/

// As in repacked_weights.cuh: larger blocks lack the registers, and have enough warps to hide the latency.
constexpr bool LOADS_AHEAD = CONSUMERS <= 2 && BANDS * TILE_Q <= 128;

// Returns -scale * zero point for both rows, as the decode step takes them. `byte` has the two zero points.
DEVICE u32 offsets_of(u32 scales, u32 byte) {
  constexpr u32 UNITS = twice(two_to_the(FP16 ? 10 : 7));  // the last bit of this float counts 1
  return multiply(scales, multiply_add(byte * 0x1001 & twice(15) | UNITS, twice(MINUS | two_to_the(0)), UNITS));
}

struct WeightReader {
  static constexpr bool READS_DEVICE_MEMORY = false;

  struct Stored {
    u32 codes[STEPS], scales[PART_GROUPS], zero_points[PART_GROUPS];
  };

  struct Held {
    Stored next;
    PartDecoder decoders[BANDS][2];
  };

  u32 first_codes, first_scales, first_zero_points;  // this thread's, in the first stage

  // Where a band of the tile starts, given the bytes of one box and of 64 rows in one of its lines.
  DEVICE static u32 band_at(u32 band, u32 box_bytes, u32 band_bytes) {
    return band / (WIDTH / 64) * box_bytes + band % (WIDTH / 64) * band_bytes;
  }

  DEVICE WeightReader(const Mainloop& loop, int) {
    const u32 lane = threadIdx.x % 32, atom = atom_of(lane / 8), band = loop.member * BANDS, base = loop.shared.base;
    first_codes = base + CODES_AT + band_at(band, CODE_BOX_BYTES, 512) + 4 * (4 * lane + atom);
    first_scales = base + band_at(band, SCALE_BOX_BYTES, 128) + 4 * (lane / 4 * 4 + atom);
    first_zero_points = base + OFFSETS_AT + band_at(band, SCALE_BOX_BYTES, 32) + lane / 4 * 4 + atom;
  }

  DEVICE static void before_stage() {}

  DEVICE Stored load(const Mainloop& loop, int turn) const {
    const PartCoord at(turn, 0);
    const u32 stage = loop.at.stage * SLICES * loop.p.slice_stride;
    Stored stored{};
    UNROLLED for (int step = 0; step < STEPS; ++step)
      stored.codes[step] = load_shared_bytes<4>(first_codes + stage + band_at(at.band, CODE_BOX_BYTES, 512) +
                                                (STEPS * at.own + step) * STEP_BYTES);
    if (starts_group(at.index))
      UNROLLED for (int i = 0; i < PART_GROUPS; ++i) {
        const u32 group = at.own * 64 / GROUP_SIZE + i;
        stored.scales[i] =
            load_shared_bytes<4>(first_scales + stage + band_at(at.band, SCALE_BOX_BYTES, 128) + group * GROUP_BYTES);
        if (ZERO_POINTS)
          stored.zero_points[i] = load_shared_bytes<1>(first_zero_points + stage + band_at(at.band, SCALE_BOX_BYTES, 32) +
                                                       group * ZERO_POINT_GROUP_BYTES);
      }
    return stored;
  }

  DEVICE void decode(Part& part, Held& held, const Mainloop& loop, int, PartCoord at) const {
    const Stored stored = LOADS_AHEAD && at.turn ? held.next : load(loop, at.turn);
    if (LOADS_AHEAD && at.turn + 1 < TURNS) held.next = load(loop, at.turn + 1);
    UNROLLED for (int row = 0; row < 2; ++row) {
      PackedPart packed;
      UNROLLED for (int step = 0; step < STEPS; ++step) packed.codes[step] = stored.codes[step];
      UNROLLED for (int i = 0; i < PART_GROUPS; ++i) {
        packed.scales[i] = broadcast_half(stored.scales[i], row);
        packed.offsets[i] = ZERO_POINTS ? broadcast_half(offsets_of(stored.scales[i], stored.zero_points[i]), row) : 0;
      }
      Part decoded;
      held.decoders[at.band][row].decode(decoded, packed, at.index);
      UNROLLED for (int step = 0; step < STEPS; ++step)
        UNROLLED for (int half = 0; half < 2; ++half) part[step][2 * half + row] = decoded[step][2 * row + half];
    }
  }

  DEVICE static void finish(Accumulators& accum) {
    UNROLLED for (int band = 0; band < BANDS; ++band)
      UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) accum[band][i] *= DECODED_TO_TRUE;
  }
};
