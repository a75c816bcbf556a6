// A quantized weight's layout, and how its codes become weights. quant/mod.rs has the scheme.
//
// A tile has 16 outputs and a chunk four blocks of 32 inputs. Lane 4g + t owns block t of outputs
// 2g and 2g + 1, so it needs few factors. Codes lie as [tile][chunk][PIECES][lane], in 16 bytes:
//   eight bits    each output's bytes, in two pieces;
//   fewer         each output's low four bits, and then, if there are more, a piece with a word for
//                 each output's fifth bits and one for each output's sixth.
// Factors lie by tile, with the 16 outputs' numbers side by side.
//
// For each part of the scheme the host defines NUMBER_<part>, which is ABSENT if it lacks that
// part, and SHIFT_<part>, the logarithm of its span.
#pragma once
#include "common.cuh"

#define PIECES (BITS == 8 ? 4 : BITS == 4 ? 2 : 3)

DEVICE float widen_e4m3(u32 byte) { return widen_f16((u16)((byte & 0x80) << 8 | (byte & 0x7f) << 7)) * 256.0f; }

// The two outputs' factors, from the start of a part on.
struct Factors {
  const unsigned char* part;
  u32 blocks, pair;

  // Reads those for one input, and moves on to the next part.
  template <u32 NUMBER, u32 SHIFT>
  DEVICE float2 next(u32 input, float absent) {
    if (NUMBER == ABSENT) return make_float2(absent, absent);
    const u32 size = NUMBER == NUMBER_F32 ? 4 : NUMBER == NUMBER_F16 || NUMBER == NUMBER_BF16 ? 2 : 1;
    const unsigned char* at = part + (input >> SHIFT) * 16 * size;
    part += (((blocks * 32 - 1) >> SHIFT) + 1) * 16 * size;
    return read<NUMBER>(at);
  }

  template <u32 NUMBER>
  DEVICE float2 read(const unsigned char* at) const {
    if (NUMBER == NUMBER_F32) return ((const float2*)at)[pair];
    if (NUMBER == NUMBER_F16 || NUMBER == NUMBER_BF16) {
      const u32 bits = ((const u32*)at)[pair];
      if (NUMBER == NUMBER_F16) return make_float2(widen_f16((u16)bits), widen_f16((u16)(bits >> 16)));
      return make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u));
    }
    const u32 bits = ((const u16*)at)[pair];
    if (NUMBER == NUMBER_E4M3) return make_float2(widen_e4m3(bits), widen_e4m3(bits >> 8));
    if (NUMBER == NUMBER_I8) return make_float2((float)(signed char)bits, (float)(signed char)(bits >> 8));
    return make_float2((float)(bits & 0xff), (float)(bits >> 8));
  }
};

// A weight on the device.
struct Quantized {
  const uint4* codes;
  const unsigned char* factors;
  u32 factor_bytes, blocks;
};

// One block of two neighbouring outputs.
struct Block {
  uint4 pieces[PIECES];
  // For each half of the block.
  float2 scale[2];
  float2 zero, minimum;

  // Past the last block it has the last one's factors.
  DEVICE void load(const Quantized& weight, u32 tile, u32 pair, u32 block) {
    const u64 chunk = (u64)tile * ((weight.blocks + 3) / 4) + block / 4;
    UNROLL for (u32 i = 0; i < PIECES; i++) pieces[i] = weight.codes[(chunk * PIECES + i) * 32 + 4 * pair + block % 4];
    Factors factors = {weight.factors + (u64)tile * 16 * weight.factor_bytes, weight.blocks, pair};
    const u32 input = 32 * min(block, weight.blocks - 1);
    scale[1] = Factors(factors).next<NUMBER_SCALE, SHIFT_SCALE>(SHIFT_SCALE < 5 ? input + 16 : input, 1.0f);
    scale[0] = factors.next<NUMBER_SCALE, SHIFT_SCALE>(input, 1.0f);
    const float2 times = factors.next<NUMBER_MULTIPLIER, SHIFT_MULTIPLIER>(input, 1.0f);
    const float2 over = factors.next<NUMBER_DIVISOR, SHIFT_DIVISOR>(input, 1.0f);
    UNROLL for (u32 h = 0; h < 2; h++) {
      scale[h] = make_float2(scale[h].x * times.x / over.x, scale[h].y * times.y / over.y);
    }
    zero = factors.next<NUMBER_ZERO, SHIFT_ZERO>(input, NUMBER_MINIMUM == ABSENT ? 1 << (BITS - 1) : 0);
    minimum = factors.next<NUMBER_MINIMUM, SHIFT_MINIMUM>(input, 0.0f);
    const float2 by = factors.next<NUMBER_MINIMUMMULTIPLIER, SHIFT_MINIMUMMULTIPLIER>(input, 1.0f);
    minimum = make_float2(minimum.x * by.x, minimum.y * by.y);
  }

  DEVICE static u32 word(uint4 v, u32 i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

  DEVICE u32 code(u32 output, u32 i) const {
    if (BITS == 8) return word(pieces[(2 * output + i / 16) % PIECES], i / 4 % 4) >> i % 4 * 8 & 0xff;
    u32 code = word(pieces[output], i / 8) >> i % 8 * 4 & 15;
    UNROLL for (u32 bit = 4; bit < BITS; bit++) {
      code |= (word(pieces[PIECES - 1], 2 * (bit - 4) + output) >> i & 1) << bit;
    }
    return code;
  }

  DEVICE float weight(u32 output, u32 i) const {
    auto own = [&](float2 both) { return output ? both.y : both.x; };
    const u32 bits = code(output, i);
    float value;
    if (!IS_FLOAT) {
      // 2^23 plus a whole number has that number in its low bits.
      value = __uint_as_float(0x4b000000 | bits) - (8388608.0f + own(zero));
    } else if (BITS == 8) {
      value = widen_e4m3(bits);
    } else {
      value = widen_f16((u16)((bits & 8) << 12 | (bits & 7) << 9)) * 16384.0f;
    }
    return fmaf(value, own(scale[i / 16]), -own(minimum));
  }

  // Operand a of an mma, from this lane's four inputs from `first` on.
  DEVICE uint4 operand(u32 first) const {
    auto two = [&](u32 output, u32 i) { return pack_bf16(weight(output, i), weight(output, i + 1)); };
    return make_uint4(two(0, first), two(1, first), two(0, first + 2), two(1, first + 2));
  }
};
