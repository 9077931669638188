// Reading a part of a weight in Marlin's layout from a pipeline stage. marlin_rows.cuh says which rows a thread has,
// and dispatch/formats/int4/marlin.py gives the order of the bytes. No load here has a bank conflict.
#pragma once
#include "marlin_rows.cuh"

struct MarlinPartReader {
  u32 first_codes, first_scales, first_zero_points;  // this thread's, in the first slice of its share of stage 0
  u32 scale_bytes;                                    // selects its two scales from the eight bytes that it loads
  u32 upper_shift, lower_shift;                       // bring its two zero points to the low bits of their word

  DEVICE explicit MarlinPartReader(const Mainloop& loop) {
    const u32 lane = threadIdx.x % 32, pair = lane / 4, row = marlin_row(threadIdx.x % 128 / 32 * 16 + pair);
    const u32 block = row / 16, atom = loop.member * OUT_BANDS, part = loop.k_share * OWN_PARTS;
    const u32 group = part / 2 * SLICE_GROUPS, base = loop.shared.base;
    first_codes = base + CODES_AT + part * part_bytes(loop.p) + atom * ATOM_BYTES + 16 * lane + 4 * block;
    const u32 upper = loop.p.whole_channels ? marlin_channel_place(row) : 8 * pair + 2 * block;
    first_scales = base + group * GROUP_BYTES + 2 * (ATOM_ROWS * atom + (upper & ~3));
    scale_bytes = (loop.p.whole_channels ? 0x5410 : 0x3210) + upper % 4 * 0x2222;
    first_zero_points = base + OFFSETS_AT + group * loop.p.zero_point_step + ATOM_ROWS / 2 * atom + 4 * pair;
    upper_shift = loop.p.humming_zero_points ? 8 * block : 4 * block;
    lower_shift = upper_shift + (loop.p.humming_zero_points ? 4 : 16);
  }

  DEVICE PackedPart load(const Mainloop& loop, int turn) const {
    const PartCoord at(turn, 0);
    const u32 stage = loop.at.stage * SLICES * loop.p.slice_stride, part = part_bytes(loop.p);
    const u32 codes = stage + at.own * part + at.band * (GATED_BANDS ? BOX_PARTS * part : ATOM_BYTES);
    const u32 scales = stage + at.band * (GATED_BANDS ? SCALE_BOX_BYTES : 2 * ATOM_ROWS);
    const u32 zero_points = stage + at.band * (GATED_BANDS ? SCALE_BOX_BYTES : ATOM_ROWS / 2);
    PackedPart packed;
    UNROLLED for (int step = 0; step < STEPS; ++step)
      packed.codes[step] = load_shared_bytes<4>(first_codes + codes + step * (part / STEPS));
    if (starts_group(at.index))
      UNROLLED for (int i = 0; i < PART_GROUPS; ++i) {
        const u32 group = at.own * 64 / GROUP_SIZE + i;
        const float2 four = load_shared2(first_scales + scales + group * GROUP_BYTES);
        packed.scales[i] = __byte_perm(__float_as_uint(four.x), __float_as_uint(four.y), scale_bytes);
        const u32 word = ZERO_POINTS ? load_shared_bytes<4>(first_zero_points + zero_points + group * loop.p.zero_point_step) : 0;
        packed.offsets[i] = __byte_perm(word >> upper_shift, word >> lower_shift, 0x0400);
      }
    return packed;
  }
};
