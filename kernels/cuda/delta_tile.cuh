// A tile of one value head's matrix in a block's registers: COLUMNS columns, and DIM keys' worth of lines.
//
// A thread holds 16 lines of two columns, and KEY_LANES neighbouring lanes hold all lines of those. So a product with
// a key needs shuffles alone, and what a thread reads of a key serves two columns.
//
// With IS_WHOLE, keys have just DIM values and all tiles are full, so that all moves 16 bytes at a time. Otherwise
// the lines and columns that a head lacks are zero.
#pragma once
#include "common.cuh"

#define THREADS DIM
#define PIECES 4
#define KEY_LANES (DIM / (4 * PIECES))

static_assert(COLUMNS == 2 * THREADS / KEY_LANES, "each group of lanes has two columns");

DEVICE u32 key_lane() { return threadIdx.x % KEY_LANES; }
DEVICE u32 lane_group() { return threadIdx.x / KEY_LANES; }

// The first of the four lines in one of a thread's pieces. Neighbouring lanes have neighbouring pieces.
DEVICE u32 first_line(u32 piece) { return 4 * (piece * KEY_LANES + key_lane()); }

DEVICE float sum_over_lines(float part) { return reduce_lanes<KEY_LANES>(part, Sum()); }

// A thread's lines of a key, a query or a column.
struct Lines {
  float values[4 * PIECES];

  DEVICE void set_piece(u32 piece, float4 v) {
    values[4 * piece] = v.x, values[4 * piece + 1] = v.y, values[4 * piece + 2] = v.z, values[4 * piece + 3] = v.w;
  }
  DEVICE float4 piece(u32 piece) const {
    return make_float4(values[4 * piece], values[4 * piece + 1], values[4 * piece + 2], values[4 * piece + 3]);
  }

  // From and to a vector of DIM values.
  DEVICE void load(const float* vector) {
    UNROLL for (u32 p = 0; p < PIECES; p++) set_piece(p, *(const float4*)(vector + first_line(p)));
  }
  DEVICE void store(float* vector) const {
    UNROLL for (u32 p = 0; p < PIECES; p++) *(float4*)(vector + first_line(p)) = piece(p);
  }

  // From and to `lines` values that lie `pitch` apart.
  DEVICE void load_each(const float* from, u32 pitch, u32 lines) {
    UNROLL for (u32 i = 0; i < 4 * PIECES; i++) {
      const u32 line = first_line(i / 4) + i % 4;
      values[i] = line < lines ? from[line * pitch] : 0.0f;
    }
  }
  DEVICE void store_each(float* to, u32 pitch, u32 lines) const {
    UNROLL for (u32 i = 0; i < 4 * PIECES; i++) {
      const u32 line = first_line(i / 4) + i % 4;
      if (line < lines) to[line * pitch] = values[i];
    }
  }

  // Over all lines. The whole warp calls it.
  DEVICE float dot(const Lines& other) const {
    float sum = 0.0f;
    UNROLL for (u32 i = 0; i < 4 * PIECES; i++) sum = fmaf(values[i], other.values[i], sum);
    return sum_over_lines(sum);
  }

  DEVICE void scale(float factor) {
    UNROLL for (u32 i = 0; i < 4 * PIECES; i++) values[i] *= factor;
  }
};

// Starts to copy a thread's lines of a vector of `lines` values into one of DIM values in shared memory.
DEVICE void copy_lines_async(float* to, const float* from, u32 lines) {
  UNROLL for (u32 p = 0; p < PIECES; p++) {
    const u32 first = first_line(p);
    if (IS_WHOLE) {
      copy_async((uint4*)(to + first), from + first);
    } else {
      UNROLL for (u32 line = first; line < first + 4; line++) copy_word_async(to + line, from + line, line < lines);
    }
  }
}

// A snapshot holds a matrix tile by tile. Whole tiles lie as threads hold them, and others as [line][column].
struct Tile {
  Lines columns[2];

  // `width` is how many columns the tile has.
  DEVICE void load(const float* from, u32 lines, u32 width) {
    UNROLL for (u32 c = 0; c < 2; c++) {
      const u32 column = 2 * lane_group() + c;
      if (IS_WHOLE) {
        UNROLL for (u32 p = 0; p < PIECES; p++) columns[c].set_piece(p, ((const float4*)from)[piece_at(c, p)]);
      } else {
        columns[c].load_each(from + column, width, column < width ? lines : 0);
      }
    }
  }

  DEVICE void store(float* to, u32 lines, u32 width) const {
    UNROLL for (u32 c = 0; c < 2; c++) {
      const u32 column = 2 * lane_group() + c;
      if (IS_WHOLE) {
        UNROLL for (u32 p = 0; p < PIECES; p++) ((float4*)to)[piece_at(c, p)] = columns[c].piece(p);
      } else {
        columns[c].store_each(to + column, width, column < width ? lines : 0);
      }
    }
  }

  static DEVICE u32 piece_at(u32 column, u32 piece) { return (column * PIECES + piece) * THREADS + threadIdx.x; }

  // The one update of prefill, decode, verification and replay.
  DEVICE void apply(const Lines& key, float2 delta, float decay) {
    UNROLL for (u32 i = 0; i < 4 * PIECES; i++) {
      columns[0].values[i] = fmaf(key.values[i], delta.x, decay * columns[0].values[i]);
      columns[1].values[i] = fmaf(key.values[i], delta.y, decay * columns[1].values[i]);
    }
  }
};
