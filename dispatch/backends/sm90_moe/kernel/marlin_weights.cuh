// The weight-only main loop's reader of experts in Marlin's tiles. Each format's header defines:
//   PART_GROUPS, starts_group(index)   How many groups a part has, and whether it has scales of its own.
//   RowsDecoder                        Its decode(part, stored, index) gets each slice's two parts in order.
//   DECODED_TO_TRUE                    A power of two by which the decoded weights are too small.
#pragma once
#include "marlin_layout.cuh"
#if MXFP4
#include "marlin_mxfp4.cuh"
#else
#include "marlin_int4.cuh"
#endif

// As in repacked_weights.cuh: larger blocks lack the registers, and have enough warps to hide the latency.
constexpr bool LOADS_AHEAD = CONSUMERS <= 2 && BANDS * TILE_Q <= 128;

struct WeightReader {
  static constexpr bool READS_DEVICE_MEMORY = false;
  static constexpr int ZERO_POINT_BYTES = MARLIN_ZERO_POINTS ? 4 : 1;  // that a thread loads for a group

  struct Stored {
    u32 codes[STEPS], scales[PART_GROUPS], zero_points[PART_GROUPS];
  };

  struct Held {
    Stored next;
    RowsDecoder decoders[BANDS];
  };

  u32 first_codes, first_scales, first_zero_points;  // this thread's, in the first stage

  // Where a band of the tile starts, given the bytes of one box and of 64 rows in one of its lines.
  DEVICE static u32 band_at(u32 band, u32 box_bytes, u32 band_bytes) {
    return band / (WIDTH / 64) * box_bytes + band % (WIDTH / 64) * band_bytes;
  }

  DEVICE WeightReader(const Mainloop& loop, int) {
    const u32 lane = threadIdx.x % 32, atom = atom_of(lane / 8), band = loop.member * BANDS, base = loop.shared.base;
    first_codes = base + CODES_AT + band_at(band, CODE_BOX_BYTES, 512) + 4 * (4 * lane + atom);
    first_scales = base + band_at(band, SCALE_BOX_BYTES, 64 * SCALE_BYTES) + 4 * (lane / 4 * 4 + atom >> MXFP4);
    first_zero_points = base + OFFSETS_AT + band_at(band, SCALE_BOX_BYTES, 32) + lane / 4 * 4 + atom * !MARLIN_ZERO_POINTS;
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
        stored.scales[i] = load_shared_bytes<4>(first_scales + stage + band_at(at.band, SCALE_BOX_BYTES, 64 * SCALE_BYTES) +
                                                group * GROUP_BYTES);
        if (ZERO_POINTS)
          stored.zero_points[i] = load_shared_bytes<ZERO_POINT_BYTES>(
              first_zero_points + stage + band_at(at.band, SCALE_BOX_BYTES, 32) + group * ZERO_POINT_GROUP_BYTES);
      }
    return stored;
  }

  DEVICE void decode(Part& part, Held& held, const Mainloop& loop, int, PartCoord at) const {
    const Stored stored = LOADS_AHEAD && at.turn ? held.next : load(loop, at.turn);
    if (LOADS_AHEAD && at.turn + 1 < TURNS) held.next = load(loop, at.turn + 1);
    held.decoders[at.band].decode(part, stored, at.index);
  }

  DEVICE static void finish(Accumulators& accum) {
    UNROLLED for (int band = 0; band < BANDS; ++band)
      UNROLLED for (int i = 0; i < TILE_Q / 2; ++i) accum[band][i] *= DECODED_TO_TRUE;
  }
};
