// A quantized weight's layout, and its dequantization. quant/mod.rs has the scheme.
//
// A tile has 16 outputs and a chunk four blocks of 32 inputs. Lane 4g + t owns block t of outputs
// 2g and 2g + 1, so it needs few factors. Codes lie as [tile][chunk][PIECES][lane], in 16 bytes:
//   eight bits    each output's codes, in two pieces;
//   fewer         each output's low four bits, and then, if there are more, a piece with each
//                 output's high two bits, in two words.
// A word has its even inputs in the low half and its odd inputs in the high half, so one shift and
// one mask give two neighbours, placed as an mma wants them.
// Factors lie by tile, with the 16 outputs' numbers side by side.
//
// For each part of the scheme the host defines NUMBER_<part>, which is ABSENT if it lacks that
// part, and SHIFT_<part>, the logarithm of its span.
#pragma once
#include "common.cuh"

#define PIECES (BITS == 8 ? 4 : BITS == 4 ? 2 : 3)
#define NUMBER_BYTES(number) (number == NUMBER_F32 ? 4 : number == NUMBER_F16 || number == NUMBER_BF16 ? 2 : 1)
// A warp's codes and factors for one tile and chunk in shared memory, in units of 16 bytes.
#define TILE_CHUNK (32 * PIECES + 8 * FACTOR_WORDS)

// Chunk c belongs to split c % QUANTIZED_SPLITS. A split is summed from zero, and the splits are
// added in order, to the old output or to zero. So every tiling gives the same bits.

// Whether a weight is a small whole number times a 16-bit scale, which bfloat16 arithmetic rounds
// exactly as fp32 would.
#define IS_EXACT_IN_BF16                                                                     \
  (!IS_FLOAT && BITS < 8 && NUMBER_BYTES(NUMBER_SCALE) == 2 && NUMBER_MULTIPLIER == ABSENT && \
   NUMBER_DIVISOR == ABSENT && NUMBER_MINIMUM == ABSENT)

// A weight on the device.
struct Quantized {
  const uint4* codes;
  const unsigned char* factors;
  u32 factor_bytes, blocks;

  DEVICE u32 chunks() const { return (blocks + 3) / 4; }

  // Calls `piece(i, address)` for the codes of one block of the tile's outputs 2 pair and 2 pair + 1,
  // and `word(i, address)` for the words that hold its factors. Past the last block those are the
  // last one's.
  template <typename Piece, typename Word>
  DEVICE void locate(u32 tile, u32 pair, u32 chunk, u32 within, Piece piece, Word word) const {
    const uint4* first = codes + (u64)tile * chunks() * PIECES * 32 + 4 * pair + within;
    UNROLL for (u32 i = 0; i < PIECES; i++) piece(i, first + chunk * PIECES * 32 + i * 32);

    const unsigned char* of_tile = factors + (u64)tile * 16 * factor_bytes;
    const u32 input = 32 * min(4 * chunk + within, blocks - 1);
    u32 start = 0, index = 0;
    auto part = [&](u32 number, u32 shift) {
      if (number == ABSENT) return;
      const u32 size = NUMBER_BYTES(number);
      UNROLL for (u32 half = 0; half < (shift < 5 ? 2 : 1); half++) {
        const u32 at = start + ((input >> shift) + half) * 16 * size + 2 * pair * size / 4 * 4;
        word(index++, (const u32*)(of_tile + at));
        if (size == 4) word(index++, (const u32*)(of_tile + at) + 1);
      }
      start += (((blocks * 32 - 1) >> shift) + 1) * 16 * size;
    };
    part(NUMBER_SCALE, SHIFT_SCALE);
    part(NUMBER_MULTIPLIER, SHIFT_MULTIPLIER);
    part(NUMBER_DIVISOR, SHIFT_DIVISOR);
    part(NUMBER_ZERO, SHIFT_ZERO);
    part(NUMBER_MINIMUM, SHIFT_MINIMUM);
    part(NUMBER_MINIMUMMULTIPLIER, SHIFT_MINIMUMMULTIPLIER);
  }

  // Starts to copy this lane's block to shared memory. No other lane reads it, so no barrier follows.
  DEVICE void copy_chunk(uint4* to, u32 tile, u32 chunk) const {
    u32* words = (u32*)(to + 32 * PIECES);
    locate(
        tile, lane() / 4, chunk, lane() % 4,
        [&](u32 i, const uint4* from) { copy_async(to + 32 * i + lane(), from); },
        [&](u32 i, const u32* from) { copy_word_async(words + 32 * i + lane(), from); });
  }
};

DEVICE float2 widen_bf16x2(u32 pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

DEVICE float2 widen_f16x2(u32 pair) { return make_float2(widen_f16((u16)pair), widen_f16((u16)(pair >> 16))); }

// Bytes 1 and 3 as E4M3 numbers, divided by 256.
DEVICE float2 widen_e4m3x2(u32 word) { return widen_f16x2(and_or(word >> 1, 0x3f803f80u, word & 0x80008000u)); }

DEVICE float2 times(float2 a, float2 b) { return make_float2(a.x * b.x, a.y * b.y); }

// One block of two neighbouring outputs.
struct Block {
  uint4 pieces[PIECES];
  // Each has the first output's in x. There is a scale for each half of the block.
  float2 scale[2];
  float2 zero, minimum;

  DEVICE void load(const Quantized& weight, u32 tile, u32 pair, u32 block) {
    u32 words[FACTOR_WORDS];
    weight.locate(
        tile, pair, block / 4, block % 4, [&](u32 i, const uint4* from) { pieces[i] = *from; },
        [&](u32 i, const u32* from) { words[i] = *from; });
    decode_factors(words, pair);
  }

  // Reads what `copy_chunk` has brought.
  DEVICE void load(const uint4* chunk) {
    u32 words[FACTOR_WORDS];
    UNROLL for (u32 i = 0; i < PIECES; i++) pieces[i] = chunk[32 * i + lane()];
    UNROLL for (u32 i = 0; i < FACTOR_WORDS; i++) words[i] = ((const u32*)(chunk + 32 * PIECES))[32 * i + lane()];
    decode_factors(words, lane() / 4);
  }

  DEVICE void decode_factors(const u32 (&words)[FACTOR_WORDS], u32 pair) {
    u32 index = 0;
    auto next = [&](u32 number, float absent) {
      if (number == ABSENT) return make_float2(absent, absent);
      const u32 bits = words[index++];
      if (number == NUMBER_F32) return make_float2(__uint_as_float(bits), __uint_as_float(words[index++]));
      if (number == NUMBER_F16) return widen_f16x2(bits);
      if (number == NUMBER_BF16) return widen_bf16x2(bits);
      const u32 bytes = bits >> pair % 2 * 16;
      if (number == NUMBER_E4M3) return times(widen_e4m3x2(__byte_perm(bytes, 0, 0x1100)), make_float2(256.0f, 256.0f));
      if (number == NUMBER_E8M0) return make_float2(__uint_as_float((bytes & 0xff) << 23), __uint_as_float((bytes & 0xff00) << 15));
      if (number == NUMBER_I8) return make_float2((float)(signed char)bytes, (float)(signed char)(bytes >> 8));
      return make_float2((float)(bytes & 0xff), (float)(bytes >> 8 & 0xff));
    };
    scale[0] = next(NUMBER_SCALE, 1.0f);
    scale[1] = SHIFT_SCALE < 5 ? next(NUMBER_SCALE, 1.0f) : scale[0];
    const float2 multiplier = next(NUMBER_MULTIPLIER, 1.0f);
    const float2 divisor = next(NUMBER_DIVISOR, 1.0f);
    // `values` leaves floating-point codes too small by this power of two.
    const float unit = !IS_FLOAT ? 1.0f : BITS == 8 ? 256.0f : 16384.0f;
    UNROLL for (u32 half = 0; half < 2; half++) {
      const float2 product = times(scale[half], multiplier);
      scale[half] = make_float2(product.x / divisor.x * unit, product.y / divisor.y * unit);
    }
    zero = next(NUMBER_ZERO, NUMBER_MINIMUM == ABSENT ? 1 << (BITS - 1) : 0);
    minimum = next(NUMBER_MINIMUM, 0.0f);
    minimum = times(minimum, next(NUMBER_MINIMUMMULTIPLIER, 1.0f));
  }

  DEVICE static u32 word(uint4 v, u32 i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
  DEVICE static float of(float2 both, u32 output) { return output ? both.y : both.x; }
  DEVICE static u32 twice(float x) { return pack_bf16(x, x); }

  // The codes of inputs 2 pair and 2 pair + 1 less the zero point, in bfloat16. For fewer than eight
  // bits, which fit in the mantissa of 128.
  DEVICE u32 centered_codes(u32 output, u32 pair) const {
    u32 biased = and_or(word(pieces[output], pair / 4) >> pair % 4 * 4, 0x000f000f, 0x43004300);
    if (BITS > 4) {
      const u32 high = word(pieces[PIECES - 1], 2 * output + pair / 8), at = pair % 8 * 2;
      biased = and_or(at < 4 ? high << (4 - at) : high >> (at - 4), 0x00300030, biased);
    }
    return fma_bf16x2(biased, 0x3f803f80, twice(-128.0f - of(zero, output)));
  }

  // What the scale multiplies, for inputs 2 pair and 2 pair + 1.
  DEVICE float2 values(u32 output, u32 pair) const {
    if (BITS == 8) {
      const u32 codes = word(pieces[(2 * output + pair / 8) % PIECES], pair / 2 % 4);
      if (IS_FLOAT) return widen_e4m3x2(pair % 2 ? codes : codes << 8);
      // 2^23 plus a whole number has that number in its low bits.
      auto value = [&](u32 byte) {
        return __uint_as_float(__byte_perm(codes, 0x4b000000, 0x7440 + byte)) - (8388608.0f + of(zero, output));
      };
      return make_float2(value(pair % 2), value(2 + pair % 2));
    }
    if (!IS_FLOAT) return widen_bf16x2(centered_codes(output, pair));
    const u32 codes = word(pieces[output], pair / 4) << (12 - pair % 4 * 4);
    return widen_f16x2(and_or(codes >> 3, 0x0e000e00, codes & 0x80008000u));
  }

  DEVICE float2 weights(u32 output, u32 pair) const {
    const float2 value = values(output, pair);
    const float by = of(scale[pair / 8], output), less = of(minimum, output);
    return make_float2(fmaf(value.x, by, -less), fmaf(value.y, by, -less));
  }

  // The `weights`, rounded to bfloat16.
  DEVICE u32 rounded_weights(u32 output, u32 pair) const {
    if (!IS_EXACT_IN_BF16) {
      const float2 exact = weights(output, pair);
      return pack_bf16(exact.x, exact.y);
    }
    const u32 codes = centered_codes(output, pair), minus_zero = 0x80008000u;
    const float by = of(scale[pair / 8], output);
    const u32 high = twice(by);
    if (NUMBER_SCALE == NUMBER_BF16) return fma_bf16x2(codes, high, minus_zero);
    // What bfloat16 misses of an f16 scale has two bits, so its product with a code is exact.
    const u32 low = twice(by - widen_bf16x2(high).x);
    return fma_bf16x2(codes, high, fma_bf16x2(codes, low, minus_zero));
  }

  // Operand a of the chunk's mma number `m`, to which each block gives its inputs 4m to 4m + 3.
  DEVICE uint4 operand(u32 m) const {
    return make_uint4(rounded_weights(0, 2 * m), rounded_weights(1, 2 * m), rounded_weights(0, 2 * m + 1),
                      rounded_weights(1, 2 * m + 1));
  }
};
