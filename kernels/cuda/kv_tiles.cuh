// Brings one KV head's keys and values from their pages to shared memory, a tile of KEYS at a time.
//
// A tile is named by its first key. Each of four warps copies a quarter of it. A stage holds a tile in bfloat16, as
// swizzled panels of 64 values with a line for each key. With INT8_KV the codes first go to a raw stage, and the
// warp that copied them converts them. Values are multiplied by their scales there. Keys stay whole numbers and their
// scales go to the scores, in which a rounding error would grow.
#pragma once
#include "key_panels.cuh"
#include "step.cuh"

#define QUARTER (KEYS / 4)
// In units of 16 bytes.
#define STAGE_KEYS (KEYS * DIM / 8)
#define STAGE (STAGE_KEYS + KEYS * MIXED / 8)

// One warp's part of a raw stage.
struct RawQuarter {
  uint4 keys[QUARTER * DIM / 16], values[QUARTER * MIXED / 16];
  // The first 16 lanes have the keys' scales and the others the values', each in one half of a word.
  u32 scales[32];
};

// Where one task's keys and values lie, for one KV head.
struct KvSource {
  Pages pages;
  const Step* step;
  const Task& task;
  u32 kv_head, first_value;

  DEVICE u32 block_of(u32 key) const { return step->table(task.table)[key / BLOCK_TOKENS]; }

  DEVICE u32 slot_of(u32 key) const { return step->slot_of(task, key); }

  // Starts to bring the pages of a split to the L2 cache, which needs no wait for the kernels that write them.
  DEVICE void prefetch(u32 first_key) const {
    const u32 key = first_key + lane() * BLOCK_TOKENS;
    if (key >= min(first_key + SPLIT_KEYS, task.end_key)) return;
    const void* page = INT8_KV ? (void*)Int8Pages(pages).start(block_of(key), kv_head) : pages.key(block_of(key), kv_head, 0);
    prefetch_to_l2(page, 2 * BLOCK_TOKENS * (INT8_KV ? pages.pitch + 2 : 2 * pages.pitch));
  }

  // The slot of this lane's key in the quarter from key `first` on. Past the task's end it is the last key's.
  DEVICE u32 own_slot(u32 first) const { return slot_of(min(first + here(lane()) % QUARTER, task.end_key - 1)); }

  // Calls `copy(key, unit, from, exists)` for each of UNITS units of BYTES bytes in each of a quarter's keys or values.
  // Slots past the task's end may hold anything, and do not exist. Nor do units from `units` on.
  template <u32 UNITS, u32 BYTES, typename Copy>
  DEVICE void each_unit(u32 first, const void* own_row, u32 units, Copy copy) const {
    const u32 own = here(lane()), unit = own % UNITS;
    _Pragma("unroll 4") for (u32 i = 0; i < QUARTER * UNITS / 32; i++) {
      const u32 key = 32 / UNITS * i + own / UNITS;
      const char* row = (const char*)__shfl_sync(ALL_LANES, (u64)own_row, key, 32);
      copy(key, unit, row + (unit < units ? unit * BYTES : 0), unit < units && first + key < task.end_key);
    }
  }

  DEVICE void copy_quarter(uint4* stage, u32 tile, u32 quarter) const {
    const u32 first = tile + quarter * QUARTER, slot = own_slot(first);
    const u16* row = pages.key(slot / BLOCK_TOKENS, kv_head, slot % BLOCK_TOKENS);
    auto into = [=](uint4* to) {
      return [=](u32 key, u32 unit, const void* from, bool exists) {
        copy_async_or_zero(to + piece_at(quarter * QUARTER + key, unit), from, exists);
      };
    };
    each_unit<DIM / 8, 16>(first, row, pages.pitch / 8, into(stage));
    each_unit<MIXED / 8, 16>(first, row + pages.key_to_value() + first_value, (pages.pitch - first_value) / 8,
                             into(stage + STAGE_KEYS));
  }

  template <u32 WIDTH>
  DEVICE void copy_codes(uint4* to, u32 first, const signed char* row, u32 width) const {
    if (pages.pitch % 16 == 0) {
      each_unit<WIDTH / 16, 16>(first, row, width / 16, [=](u32 key, u32 unit, const void* from, bool exists) {
        copy_async_or_zero(to + key * (WIDTH / 16) + unit, from, exists);
      });
    } else {
      each_unit<WIDTH / 8, 8>(first, row, width / 8, [=](u32 key, u32 unit, const void* from, bool exists) {
        copy_word_async((u64*)to + key * (WIDTH / 8) + unit, (const u64*)from, exists);
      });
    }
  }

  // Returns which half of its word this lane's scale is in.
  DEVICE u32 copy_raw_quarter(RawQuarter& to, u32 tile, u32 quarter) const {
    const u32 first = tile + quarter * QUARTER, slot = own_slot(first);
    const u32 block = slot / BLOCK_TOKENS, in_page = slot % BLOCK_TOKENS;
    const Int8Pages int8(pages);
    copy_codes<DIM>(to.keys, first, int8.of(block, kv_head, in_page), pages.pitch);
    copy_codes<MIXED>(to.values, first, int8.of(block, kv_head, BLOCK_TOKENS + in_page) + first_value,
                      pages.pitch - first_value);
    const u32 own = here(lane());
    copy_word_async(to.scales + own, (const u32*)int8.scale(block, kv_head, own / 16 * BLOCK_TOKENS + in_page / 2 * 2));
    return in_page % 2;
  }
};

// Each code over 64, or if it SCALES times its scale. quantized.cuh explains how a byte counts as a bfloat16.
template <u32 WIDTH, bool SCALES>
DEVICE void convert_rows(uint4* to, const uint4* codes, u32 first_key, u32 own_scale) {
  constexpr u32 UNITS = WIDTH / 8;
  const u32 own = here(lane());
  _Pragma("unroll 4") for (u32 i = 0; i < QUARTER * UNITS / 32; i++) {
    const u32 key = 32 / UNITS * i + own / UNITS;
    const u32 scale = SCALES ? __shfl_sync(ALL_LANES, own_scale, 16 + key, 32) : 0;
    const u64 biased = ((const u64*)codes)[32 * i + own] ^ 0x8080808080808080ull;
    auto pair = [&](u32 word, u32 selectors) {
      const u32 over_64 = fma_bf16x2(__byte_perm(word, 0, selectors), 0x7f007f00, 0xc000c000u);
      return SCALES ? fma_bf16x2(over_64, scale, 0x80008000u) : over_64;
    };
    const u32 low = (u32)biased, high = (u32)(biased >> 32);
    to[piece_at(first_key + key, own % UNITS)] =
        make_uint4(pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342));
  }
}

// A warp's ring of RAW_STAGES raw quarters.
struct RawRing {
  RawQuarter* quarters;
  u32 copied = 0, converted = 0;
  // For each stage, which half of its word this lane's scale is in.
  u32 halves = 0;

  DEVICE void copy(const KvSource& source, u32 tile, u32 quarter) {
    const u32 stage = copied++ % RAW_STAGES;
    halves = (halves & ~(1u << stage)) | source.copy_raw_quarter(quarters[stage], tile, quarter) << stage;
  }

  // The copies of the oldest quarter have to be complete.
  DEVICE void dequantize(uint4* to, float* key_scales, u32 quarter) {
    const u32 stage = converted++ % RAW_STAGES;
    const RawQuarter& raw = quarters[stage];
    __syncwarp();  // Each lane's codes have arrived.
    const u32 scale = __byte_perm(raw.scales[here(lane())], 0, halves >> stage & 1 ? 0x3232 : 0x1010);
    const u32 times_64 = fma_bf16x2(scale, 0x42804280, 0x80008000u);
    if (lane() < QUARTER) key_scales[quarter * QUARTER + lane()] = __uint_as_float(times_64 << 16);
    convert_rows<DIM, false>(to, raw.keys, quarter * QUARTER, times_64);
    convert_rows<MIXED, true>(to + STAGE_KEYS, raw.values, quarter * QUARTER, times_64);
    __syncwarp();  // The raw stage is free.
  }
};
