// A quantized weight's layout, and its dequantization. quant/mod.rs has the scheme.
//
// A chunk has 128 inputs of a tile, in TILE_CHUNK pieces of 16 bytes. Its codes come first, as [PIECES][lane], so
// that each lane has those of its part of the chunk's eight operands a. Then come the numbers of each part of the
// scheme that apply to the chunk, with those of the 16 outputs side by side.
//
// Codes are placed at load so that a mask turns two of them into bfloat16 values. The lowest eight bits of a
// bfloat16 count in equal steps of 2^-133, so one multiply-add turns those values into weights.
//
// For each part of the scheme the host defines NUMBER_<part>, which is ABSENT if it lacks that
// part, and SHIFT_<part>, the logarithm of its span. SHIFT_OF_SCALES is the least
// among the parts that make up a scale.
#pragma once
#include "math.cuh"

#define PIECES (BITS == 8 ? 4 : BITS == 4 ? 2 : 3)
#define CHUNK_PANELS 2
#define HAS_MINIMUM (NUMBER_MINIMUM != ABSENT)
// Whether a zero point is subtracted from the codes before they are scaled.
#define SUBTRACTS (NUMBER_ZERO != ABSENT || HAS_MINIMUM)
#define NUMBER_BYTES(number) (number == NUMBER_F32 ? 4 : number == NUMBER_F16 || number == NUMBER_BF16 ? 2 : 1)
// Weights reach the tensor cores too small by 2^32, without which their multipliers would not fit in bfloat16.
#define WEIGHT_EXPONENT -32
#define SUM_SCALE 4294967296.0f

static_assert(!HAS_MINIMUM || SHIFT_SCALE >= 5, "a block with a minimum has one scale");

DEVICE float power_of_two(int exponent) { return __uint_as_float((u32)(exponent + 127) << 23); }

DEVICE float2 widen_bf16x2(u32 pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

DEVICE float2 widen_f16x2(u32 pair) { return make_float2(widen_f16((u16)pair), widen_f16((u16)(pair >> 16))); }

DEVICE float2 times(float2 a, float2 b) { return make_float2(a.x * b.x, a.y * b.y); }

// A pipeline fills chunks past a run's end with zeros, which have to give finite weights.
DEVICE float reciprocal_or_zero(float x) { return x == 0.0f ? 0.0f : approximate_reciprocal(x); }

DEVICE u32 times_bf16x2(u32 a, u32 b) { return fma_bf16x2(a, b, 0x80008000u); }

// A lane's codes of one chunk.
struct Codes {
  uint4 pieces[PIECES];

  DEVICE void load(const uint4* chunk, u32 owner) {
    UNROLL for (u32 i = 0; i < PIECES; i++) pieces[i] = chunk[32 * i + owner];
  }

  DEVICE u32 word(u32 index) const {
    const uint4 piece = pieces[index / 4 % PIECES];
    return index % 4 == 0 ? piece.x : index % 4 == 1 ? piece.y : index % 4 == 2 ? piece.z : piece.w;
  }

  // `values` are too small by two to this power.
  DEVICE static int exponent(u32 output) {
    if (IS_FLOAT) return BITS == 8 ? 120 : 126;
    return output == 0 || BITS == 8 ? 133 : BITS == 4 ? 129 : 131;
  }

  // The values of the two codes that operand `m` has for one of the lane's outputs, in one half of its inputs.
  DEVICE u32 values(u32 m, u32 output, u32 half) const {
    if (BITS == 8) {
      const u32 codes = word(2 * m + half);
      if (!IS_FLOAT) return output == 0 ? codes & 0x00ff00ff : __byte_perm(codes, 0, 0x4341);
      const u32 high = output == 0 ? codes << 8 : codes;
      return and_or(high >> 4, 0x07f007f0, high & 0x80008000u);
    }
    const u32 codes = word(m);
    if (IS_FLOAT) {
      // Three of the four lie as in a bfloat16, three bits apart. The last fills the gaps.
      const u32 place = 2 * half + output;
      if (place < 3) return codes << 3 * place & 0x81c081c0u;
      return and_or(codes << 1, 0x80008000u, and_or(codes >> 5, 0x01000100, codes >> 4 & 0x00c000c0));
    }
    const u32 nibbles = codes >> 8 * half & (output == 0 ? 0x000f000f : 0x00f000f0);
    if (BITS == 4) return nibbles;
    // Two more bits go above the first output's nibble, and below the second's.
    const u32 rest = word(8 + m / 2), turn = 8 * (m % 2) + 4 * half;
    return and_or(__funnelshift_r(rest, rest, turn), output == 0 ? 0x00300030 : 0x000c000c, nibbles);
  }
};

// Reads a chunk's numbers, part after part, for a block of 32 inputs of outputs 2 pair and 2 pair + 1.
struct NumberReader {
  const unsigned char* part;
  u32 pair, block;

  DEVICE float2 peek(u32 number, u32 shift, u32 half) const {
    const u32 index = shift < 7 ? (32 * block + 16 * half) >> shift : 0;
    const unsigned char* at = part + (16 * index + 2 * pair) * NUMBER_BYTES(number);
    if (number == NUMBER_F32) return *(const float2*)at;
    if (number == NUMBER_F16) return widen_f16x2(*(const u32*)at);
    if (number == NUMBER_BF16) return widen_bf16x2(*(const u32*)at);
    const u32 bytes = *(const u16*)at;
    if (number == NUMBER_E4M3) {
      const u32 high = __byte_perm(bytes, 0, 0x1404);
      return times(widen_f16x2(and_or(high >> 1, 0x3f803f80u, high & 0x80008000u)), make_float2(256.0f, 256.0f));
    }
    if (number == NUMBER_E8M0) return make_float2(__uint_as_float((bytes & 0xff) << 23), __uint_as_float((bytes & 0xff00) << 15));
    if (number == NUMBER_I8) return make_float2((float)(signed char)bytes, (float)(signed char)(bytes >> 8));
    return make_float2((float)(bytes & 0xff), (float)(bytes >> 8));
  }

  DEVICE float2 next(u32 number, u32 shift, float absent) {
    if (number == ABSENT) return make_float2(absent, absent);
    const float2 numbers = peek(number, shift, 0);
    part += (shift < 7 ? 128 >> shift : 1) * 16 * NUMBER_BYTES(number);
    return numbers;
  }
};

// The factors of one block of two neighbouring outputs. Each has the first output's in x.
struct Factors {
  // For each half of the block.
  float2 scale[2];
  float2 zero, minimum;

  DEVICE Factors(const uint4* chunk, u32 pair, u32 block) {
    NumberReader reader = {(const unsigned char*)(chunk + 32 * PIECES), pair, block};
    scale[1] = reader.peek(NUMBER_SCALE, SHIFT_SCALE, SHIFT_SCALE < 5);
    scale[0] = reader.next(NUMBER_SCALE, SHIFT_SCALE, 1.0f);
    const float2 multiplier = reader.next(NUMBER_MULTIPLIER, SHIFT_MULTIPLIER, 1.0f);
    const float2 divisor = reader.next(NUMBER_DIVISOR, SHIFT_DIVISOR, 1.0f);
    UNROLL for (u32 half = 0; half < 2; half++) {
      scale[half] = times(scale[half], multiplier);
      if (NUMBER_DIVISOR == ABSENT) continue;
      scale[half] = times(scale[half], make_float2(reciprocal_or_zero(divisor.x), reciprocal_or_zero(divisor.y)));
    }
    zero = reader.next(NUMBER_ZERO, SHIFT_ZERO, IS_FLOAT || HAS_MINIMUM ? 0 : 1 << (BITS - 1));
    minimum = reader.next(NUMBER_MINIMUM, SHIFT_MINIMUM, 0.0f);
    minimum = times(minimum, reader.next(NUMBER_MINIMUMMULTIPLIER, SHIFT_MINIMUMMULTIPLIER, 1.0f));
  }

  // Moves whole multiples of the scale from the minimum to the zero point, which is subtracted exactly. Otherwise the
  // rounding of scale and minimum would shift all of a block's weights the same way.
  DEVICE void center() {
    auto move = [](float scale, float& zero, float& minimum) {
      const float steps = fminf(fmaxf(minimum * approximate_reciprocal(scale), 0.0f), (1 << BITS) - 1) + ROUNDER - ROUNDER;
      zero += steps;
      minimum = fmaf(-steps, scale, minimum);
    };
    move(scale[0].x, zero.x, minimum.x);
    move(scale[0].y, zero.y, minimum.y);
  }
};

// A warp's view of a chunk in shared memory. Scales are rounded to bfloat16, and so is each weight. A scale that a
// minimum offsets also keeps its remainder, since the difference of the two magnifies its error.
struct Chunk {
  Codes codes;
  // For each operand, or for each block. The first output's is in the low half.
  u32 multipliers[8], remainders[8], zeros[4], minimums[4];

  // Each number times two to the power of `exponent` plus `sign` x its output's own.
  DEVICE static float2 shifted(float2 numbers, int exponent, int sign) {
    return make_float2(numbers.x * power_of_two(exponent + sign * Codes::exponent(0)),
                       numbers.y * power_of_two(exponent + sign * Codes::exponent(1)));
  }

  DEVICE static u32 rounded(float2 numbers) { return pack_bf16(numbers.x, numbers.y); }

  // Lane 4g + t decodes the factors of block t for all four lanes. `shift` is the least among their parts.
  DEVICE static void share(u32 own, u32 shift, u32* of_blocks, u32 apart) {
    UNROLL for (u32 block = 0; block < 4; block++) {
      const bool is_new = shift <= 5 || (shift == 6 && block % 2 == 0);
      if (is_new) {
        of_blocks[block * apart] = __shfl_sync(ALL_LANES, own, block, 4);
      } else {
        of_blocks[block * apart] = shift == 6 ? of_blocks[block / 2 * 2 * apart] : own;
      }
    }
  }

  DEVICE void load(const uint4* chunk) {
    codes.load(chunk, lane());
    Factors factors(chunk, lane() / 4, lane() % 4);
    if (HAS_MINIMUM) factors.center();
    UNROLL for (u32 half = 0; half < (SHIFT_SCALE < 5 ? 2 : 1); half++) {
      const float2 scale = shifted(factors.scale[half], WEIGHT_EXPONENT - (SUBTRACTS ? 127 : 0), 1);
      share(rounded(scale), SHIFT_OF_SCALES, multipliers + half, 2);
      if (!HAS_MINIMUM) continue;
      const float2 coarse = widen_bf16x2(rounded(scale));
      share(pack_bf16(scale.x - coarse.x, scale.y - coarse.y), SHIFT_OF_SCALES, remainders + half, 2);
    }
    if (SUBTRACTS) share(rounded(shifted(factors.zero, 127, -1)) ^ 0x80008000u, HAS_MINIMUM ? 5 : SHIFT_ZERO, zeros, 1);
    if (HAS_MINIMUM) share(rounded(shifted(factors.minimum, WEIGHT_EXPONENT, 0)) ^ 0x80008000u, 5, minimums, 1);
  }

  DEVICE uint4 operand(u32 m) const {
    const u32 run = SHIFT_SCALE < 5 ? m : m / 2 * 2, multiplier = multipliers[run];
    u32 addend = 0x80008000u;
    if (HAS_MINIMUM) {
      addend = minimums[m / 2];
    } else if (!SUBTRACTS && !IS_FLOAT) {
      // The middle code is a power of two, so this product is exact.
      const u32 middle = 1 << (BITS - 1);
      addend = times_bf16x2(multiplier, 0x80008000u | middle | middle << (16 + 133 - Codes::exponent(1)));
    }
    auto weights = [&](u32 output, u32 half) {
      u32 values = codes.values(m, output, half);
      // A zero point times a scale would round, so it is subtracted first, from the values times 2^127.
      if (SUBTRACTS) values = fma_bf16x2(values, 0x7f007f00, broadcast_half(zeros[m / 2], output));
      u32 rest = broadcast_half(addend, output);
      if (HAS_MINIMUM) rest = fma_bf16x2(values, broadcast_half(remainders[run], output), rest);
      return fma_bf16x2(values, broadcast_half(multiplier, output), rest);
    };
    return make_uint4(weights(0, 0), weights(1, 0), weights(0, 1), weights(1, 1));
  }
};
