// The weight-only main loop's reader of weights that are stored in rows, with their scales in a tensor of their own.
// WIDENING is 2 for 8-bit weights and 4 for 4-bit ones. Each row has one 32-bit word of scales for every two parts.
//
// The format's decode.cuh defines:
//   u32 decode_pair(u32 packed)     Two neighbouring elements, from the low bits of `packed`, as bf16x2.
//   bool has_rare_scale(u32 word)   Whether a word of scales needs the slow path of scale_part.
//   void scale_part(Part& part, const u32 (&words)[2], int half, bool rare)
//                                   Scales the first or second part of a word. words[i % 2] goes with part[step][i].
#pragma once

constexpr int STAGE_WORDS = STAGE_PARTS / 2, OWN_WORDS = OWN_PARTS / 2;  // of each row's scales

#include "decode.cuh"  // from the format's folder in dispatch/formats/

// Decodes part `index` of a swizzled slice. `row` is the address of the thread's upper row in that slice.
DEVICE void decode_part(Part& part, u32 row, int index) {
  constexpr int PAIR_BYTES = 4 / WIDENING;
  const int lane = threadIdx.x % 32;
  const u32 start = row + lane / 4 * 16 + lane % 4 * PAIR_BYTES ^ 32 * index * PAIR_BYTES;
  UNROLLED for (int i = 0; i < 4 * STEPS; ++i) {
    const int offset = i / 2 * 4 * PAIR_BYTES;
    const u32 address = (start ^ offset / 16 * 16) + offset % 16 + i % 2 * 8 * SLICE_BYTES;
    part[i / 4][i % 4] = decode_pair(load_shared_bytes<PAIR_BYTES>(address));
  }
}

// The scales of one thread's rows, read a stage before they are needed. The four lanes of a row take a word each.
struct GroupScales {
  static constexpr int HELD = (OWN_WORDS + 3) / 4;

  const u32* rows[2 * BANDS];
  int word, last;
  u32 now[2 * BANDS][HELD], next[2 * BANDS][HELD];
  bool rare;

  DEVICE GroupScales(const Params& p, int first_row, int first_word)
      : word(first_word + threadIdx.x % 4 % OWN_WORDS), last(p.k_bytes / (256 / WIDENING) - 1) {
    UNROLLED for (int i = 0; i < 2 * BANDS; ++i) {
      const i64 row = min(first_row + i / 2 * 64 + i % 2 * 8, p.n - 1);
      rows[i] = reinterpret_cast<const u32*>(p.scale_w) + row * (p.scale_w_step / 4);
    }
    fetch();
  }

  DEVICE void fetch() {
    UNROLLED for (int i = 0; i < 2 * BANDS; ++i)
      UNROLLED for (int j = 0; j < HELD; ++j) next[i][j] = load_global(rows[i] + u32(min(word + 4 * j, last)));
    word += STAGE_WORDS;
  }

  DEVICE void advance() {
    rare = false;
    UNROLLED for (int i = 0; i < 2 * BANDS; ++i)
      UNROLLED for (int j = 0; j < HELD; ++j) rare |= has_rare_scale(now[i][j] = next[i][j]);
    rare = __any_sync(~0u, rare);
    fetch();
  }

  DEVICE u32 of(int row, int index) const {
    return OWN_WORDS == 1 ? now[row][0] : __shfl_sync(~0u, now[row][index / 4], index % 4, 4);
  }
};

struct WeightReader {
  static constexpr bool READS_DEVICE_MEMORY = true;

  GroupScales scales;

  struct Held {
    u32 words[BANDS][2];
  };

  DEVICE WeightReader(const Mainloop& loop, int row)
      : scales(loop.p, row, loop.coord.first_k_tile(loop.p) * STAGE_WORDS + loop.k_share * OWN_WORDS) {}

  DEVICE void before_stage() { scales.advance(); }

  DEVICE void decode(Part& part, Held& held, const Mainloop& loop, int first_row, PartCoord at) const {
    u32 (&words)[2] = held.words[at.band];
    if (at.own % 2 == 0)
      UNROLLED for (int row = 0; row < 2; ++row) words[row] = scales.of(2 * at.band + row, at.own / 2);
    decode_part(part, loop.shared.slice(loop.at.stage, at.slice) + (first_row + 64 * at.band) * SLICE_BYTES, at.index);
    scale_part(part, words, at.own % 2, scales.rare);
  }

  DEVICE static void finish(Accumulators&) {}
};
