// Brings one KV head's keys and values from their pages to shared memory, a tile at a time.
//
// A tile is named by its first key. Each of four warps copies a quarter of it, which lies in one page,
// unless keys of a tree are displaced.
// Two stages hold tiles in bfloat16, as panels of 64 values with a line for each key. If the pool is
// NARROW, its int8 codes first go to a ring of RAW_STAGES, and each thread converts what it copied.
#pragma once
#include "step.cuh"

// In units of 16 bytes.
#define PANEL (KEYS * 8)
#define KEY_PITCH (DIM / 8)
#define VALUE_PITCH (MIXED / 8)
#define STAGE (KEYS * (KEY_PITCH + VALUE_PITCH))
#define STAGE_SCALES (KEYS / 2)
#define RAW_STAGE (STAGE / 2 + 32)
#define KV_TILES_END (2 * STAGE + INT8_KV * (2 * STAGE_SCALES + RAW_STAGES * RAW_STAGE))

// The same 16 bytes of eight neighbouring keys fall in eight different groups of banks.
DEVICE u32 piece_at(u32 key, u32 piece) { return piece / 8 * PANEL + key * 8 + (piece % 8 ^ key % 8); }

DEVICE uint4* keys_of(u32 tile) { return shared_memory() + tile / KEYS % 2 * STAGE; }
DEVICE uint4* values_of(u32 tile) { return keys_of(tile) + KEYS * KEY_PITCH; }

// The fp32 scales of a tile's keys, and then of its values.
DEVICE u32* scales_of(u32 tile) { return (u32*)(shared_memory() + 2 * STAGE + tile / KEYS % 2 * STAGE_SCALES); }

// A tile's codes, in the order of the threads that copy them, and then a word of scales for each thread.
DEVICE u64* raw_keys_of(u32 tile) {
  return (u64*)(shared_memory() + 2 * (STAGE + STAGE_SCALES) + tile / KEYS % RAW_STAGES * RAW_STAGE);
}
DEVICE u64* raw_values_of(u32 tile) { return raw_keys_of(tile) + KEYS * KEY_PITCH; }
DEVICE u32* raw_scales_of(u32 tile) { return (u32*)(raw_keys_of(tile) + STAGE); }

// Slots past the task's end may hold anything, so only `keys` of them are read.
template <u32 PITCH>
DEVICE void copy_quarter(uint4* to, const u16* from, u32 pitch, u32 first_piece, u32 keys) {
  const u32 thread = here(threadIdx.x), piece = thread % PITCH;
  if (keys >= KEYS / 4 && pitch == DIM) {
    // The usual case, with constant strides and nothing to leave out.
    const u32 first_key = thread % 32 / PITCH;
    from += first_key * DIM + 8 * (first_piece + piece);
    to += thread / 32 * (KEYS / 4) * 8;
    UNROLL for (u32 key = 0; key < KEYS / 4; key += 32 / PITCH) {
      copy_async(to + piece_at(first_key + key, piece), from + key * DIM);
    }
    return;
  }
  ROLLED for (u32 i = 0; i < KEYS / 4 * PITCH / 32; i++) {
    const u32 key = 32 / PITCH * i + thread % 32 / PITCH;
    const bool exists = key < keys && 8 * (first_piece + piece) < pitch;
    copy_async_or_zero(to + piece_at(thread / 32 * (KEYS / 4) + key, piece),
                       from + (exists ? key * pitch + 8 * (first_piece + piece) : 0), exists);
  }
}

template <u32 PITCH>
DEVICE void copy_raw_quarter(u64* to, const signed char* from, u32 pitch, u32 first_piece, u32 keys) {
  const u32 thread = here(threadIdx.x), column = 8 * (first_piece + thread % PITCH);
  UNROLL for (u32 i = 0; i < KEYS / 4 * PITCH / 32; i++) {
    const u32 slot = 32 / PITCH * i + thread % 32 / PITCH;
    const bool is_stored = slot < keys && column < pitch;
    copy_word_async(to + 128 * i + thread, (const u64*)(from + (is_stored ? slot * pitch + column : 0)), is_stored);
  }
}

// Two bytes of `codes`, from byte `first` on, in bfloat16. The low seven bits go in the mantissa of 128,
// and the sign bit decides whether 128 or 256 is subtracted.
DEVICE u32 int8_to_bf16x2(u32 codes, u32 first) {
  const u32 both = __byte_perm(codes, 0, 0x4140 + 0x0101 * first);
  return fma_bf16x2(and_or(both, 0x007f007f, 0x43004300), 0x3f803f80, and_or(both, 0x00800080, 0xc300c300u));
}

template <u32 PITCH>
DEVICE void convert_quarter(uint4* to, const u64* raw) {
  const u32 thread = here(threadIdx.x);
  u64 codes[KEYS / 4 * PITCH / 32];
  UNROLL for (u32 i = 0; i < KEYS / 4 * PITCH / 32; i++) codes[i] = raw[128 * i + thread];
  UNROLL for (u32 i = 0; i < KEYS / 4 * PITCH / 32; i++) {
    const u32 low = (u32)codes[i], high = (u32)(codes[i] >> 32);
    const u32 key = thread / 32 * (KEYS / 4) + 32 / PITCH * i + thread % 32 / PITCH;
    to[piece_at(key, thread % PITCH)] =
        make_uint4(int8_to_bf16x2(low, 0), int8_to_bf16x2(low, 2), int8_to_bf16x2(high, 0), int8_to_bf16x2(high, 2));
  }
}

// The tiles of one task.
struct KvTiles {
  // How many tiles are in flight.
  static constexpr u32 AHEAD = INT8_KV ? RAW_STAGES : 1;

  Pages pages;
  const Step* step;
  const Task& task;
  const u32* table;
  u32 kv_head, first_value, end_key;

  DEVICE void start(u32 first_tile) const {
    ROLLED for (u32 i = 0; i < AHEAD; i++) copy(first_tile + i * KEYS);
  }

  // Waits until this thread's part of a tile is in its stage.
  DEVICE void await(u32 tile) const {
    await_copies<AHEAD - 1>();
    if (!INT8_KV) return;
    convert_quarter<KEY_PITCH>(keys_of(tile), raw_keys_of(tile));
    convert_quarter<VALUE_PITCH>(values_of(tile), raw_values_of(tile));
    const u32 own = here(lane()) % 16, key = warp() * KEYS / 4 + own;
    const bool is_seen = tile + key < end_key;
    const u32 half = (is_seen && tile + key >= task.in_place ? slot_of(tile + key) : own) % 2;
    const u32 bits = is_seen ? raw_scales_of(tile)[threadIdx.x] >> half * 16 : 0;
    if (own < KEYS / 4) scales_of(tile)[here(lane()) / 16 * KEYS + key] = bits << 16;
  }

  // Called once every thread has awaited `tile`.
  DEVICE void prefetch_after(u32 tile) const { copy(tile + AHEAD * KEYS); }

  DEVICE u32 slot_of(u32 key) const {
    if (key >= task.in_place) return step->table(task.displaced)[key - task.in_place];
    return table[key / BLOCK_TOKENS] * BLOCK_TOKENS + key % BLOCK_TOKENS;
  }

  // As copy_quarter and copy_raw_quarter, with a slot for each key. `offset` is zero for keys, and
  // BLOCK_TOKENS for values.
  template <u32 PITCH>
  DEVICE void gather_quarter(u32 tile, u32 offset, u32 first_column) const {
    const u32 thread = here(threadIdx.x), column = first_column + 8 * (thread % PITCH);
    ROLLED for (u32 i = 0; i < KEYS / 4 * PITCH / 32; i++) {
      const u32 key = thread / 32 * (KEYS / 4) + 32 / PITCH * i + thread % 32 / PITCH;
      const bool exists = tile + key < end_key && column < pages.pitch;
      const u32 slot = slot_of(min(tile + key, end_key - 1));
      const u32 block = slot / BLOCK_TOKENS, in_page = offset + slot % BLOCK_TOKENS;
      if (INT8_KV) {
        const signed char* from = Int8Pages(pages).of(block, kv_head, in_page) + (exists ? column : 0);
        copy_word_async((offset ? raw_values_of(tile) : raw_keys_of(tile)) + 128 * i + thread, (const u64*)from, exists);
      } else {
        const u16* from = pages.key(block, kv_head, in_page) + (exists ? column : 0);
        copy_async_or_zero((offset ? values_of(tile) : keys_of(tile)) + piece_at(key, thread % PITCH), from, exists);
      }
    }
  }

  DEVICE void gather(u32 tile) const {
    gather_quarter<KEY_PITCH>(tile, 0, 0);
    gather_quarter<VALUE_PITCH>(tile, BLOCK_TOKENS, first_value);
    if (!INT8_KV) return;
    const u32 slot = slot_of(min(tile + warp() * KEYS / 4 + here(lane()) % (KEYS / 4), end_key - 1));
    const u32 scale = here(lane()) / 16 * BLOCK_TOKENS + slot % BLOCK_TOKENS / 2 * 2;
    copy_word_async(raw_scales_of(tile) + threadIdx.x,
                    (const u32*)Int8Pages(pages).scale(slot / BLOCK_TOKENS, kv_head, scale));
  }

  DEVICE void copy(u32 tile) const {
    if (tile < end_key && tile + KEYS > task.in_place) {
      gather(tile);
    } else if (tile < end_key) {
      const u32 first = tile + warp() * KEYS / 4, keys = first < end_key ? end_key - first : 0;
      const u32 block = table[min(first, end_key - 1) / BLOCK_TOKENS], slot = first % BLOCK_TOKENS;
      if (INT8_KV) {
        const Int8Pages int8(pages);
        copy_raw_quarter<KEY_PITCH>(raw_keys_of(tile), int8.of(block, kv_head, slot), pages.pitch, 0, keys);
        copy_raw_quarter<VALUE_PITCH>(raw_values_of(tile), int8.of(block, kv_head, BLOCK_TOKENS + slot),
                                      pages.pitch, first_value / 8, keys);
        // Half the lanes take the keys' scales and half the values', each with its neighbour's.
        const u32 scale = here(lane()) / 16 * BLOCK_TOKENS + slot + here(lane()) % (KEYS / 4) / 2 * 2;
        copy_word_async(raw_scales_of(tile) + threadIdx.x, (const u32*)int8.scale(block, kv_head, scale));
      } else {
        const u16* from = pages.key(block, kv_head, slot);
        copy_quarter<KEY_PITCH>(keys_of(tile), from, pages.pitch, 0, keys);
        copy_quarter<VALUE_PITCH>(values_of(tile), from + pages.key_to_value(), pages.pitch, first_value / 8, keys);
      }
    }
    commit_copies();
  }
};
