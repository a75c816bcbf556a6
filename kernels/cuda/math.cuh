// Functions in which every instruction is named, so that no bit depends on the compiler's version. All but
// the gates and `weight_of` repeat those of math.rs, experts.rs and noise.rs, operation for operation.
#pragma once
#include "common.cuh"

#define LOG2_E 1.44269504088896340736f
#define LN2_HIGH (355.0f / 512.0f)
#define LN2_LOW -2.1219444e-4f
// Adding 1.5 x 2^23 rounds to a whole number and leaves it in the low bits.
#define ROUNDER 12582912.0f

// Zero below -80.
DEVICE float exponential(float x) {
  float clamped = x > 88.0f ? 88.0f : x;
  clamped = clamped < -80.0f ? -80.0f : clamped;
  const float shifted = fmaf(clamped, LOG2_E, ROUNDER);
  const float n = shifted - ROUNDER;
  const float r = fmaf(n, -(LN2_LOW), fmaf(n, -LN2_HIGH, clamped));
  float series = fmaf(1.0f / 5040.0f, r, 1.0f / 720.0f);
  series = fmaf(fmaf(fmaf(series, r, 1.0f / 120.0f), r, 1.0f / 24.0f), r, 1.0f / 6.0f);
  series = fmaf(fmaf(fmaf(series, r, 0.5f), r, 1.0f), r, 1.0f);
  const float result = series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
  return x < -80.0f ? 0.0f : result;
}

// For a positive, finite x.
DEVICE float logarithm(float x) {
  const bool is_denormal = x < 1.17549435e-38f;
  const u32 bits = __float_as_uint(is_denormal ? x * 16777216.0f : x);
  const int exponent = (int)(bits - __float_as_uint(0.70710678118654752440f)) >> 23;
  const float m = __uint_as_float(bits - ((u32)exponent << 23));
  const float s = (m - 1.0f) / (m + 1.0f), square = s * s;
  float series = fmaf(fmaf(2.0f / 9.0f, square, 2.0f / 7.0f), square, 2.0f / 5.0f);
  series = fmaf(fmaf(series, square, 2.0f / 3.0f), square, 2.0f);
  const float e = (float)(exponent - (is_denormal ? 24 : 0));
  return fmaf(e, LN2_HIGH, fmaf(e, LN2_LOW, s * series));
}

DEVICE float approximate_sigmoid(float x) { return approximate_reciprocal(1.0f + approximate_exp2(x * -LOG2_E)); }

DEVICE float gated(float gate, float up) { return gate * approximate_sigmoid(gate) * up; }

DEVICE float clamped_gated(float gate, float up, float alpha, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate * approximate_sigmoid(alpha * gate) * (up + 1.0f);
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

DEVICE float softplus(float x) {
  if (x > 20.0f) return x;
  const float power = exponential(x), sum = 1.0f + power;
  return sum == 1.0f ? power : logarithm(sum) * (power / (sum - 1.0f));
}

DEVICE float delta_decay(float rate, float time_step) {
  const float exponent = rate * softplus(time_step);
  return exponent > 40.0f ? 0.0f : exponential(-exponent);
}

// 2^x for x up to 0. It is exactly 1 at 0 and exactly 0 at minus infinity, so a masked key changes no bit.
DEVICE float weight_of(float x) { return approximate_exp2(x); }

// Eight-bit KV as activations.rs makes it. `reach` has the bits of the largest magnitude, and a scale those of a float
// that bfloat16 holds.
DEVICE u32 int8_scale(u32 reach) { return pack_bf16(0.0f, __uint_as_float(reach) / 127.0f); }
DEVICE float int8_gain(u32 scale) { return __uint_as_float(scale) > 1e-30f ? 1.0f / __uint_as_float(scale) : 0.0f; }
DEVICE u32 int8_code(float value, float gain) {
  return __float_as_uint(fminf(fmaxf(value * gain, -127.0f), 127.0f) + ROUNDER) & 0xff;
}

DEVICE u64 mass(float tempered) { return (u64)(exponential(tempered) * 4294967296.0f); }

DEVICE u64 mass_to_keep(float top_p, u64 total) { return (u64)ceil((double)top_p * (double)total); }

DEVICE u64 split_mix(u64 state, u64 counter) {
  u64 x = state + (counter + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

DEVICE float gumbel(u32 bits) {
  const float v = fminf(((float)bits + 0.5f) / 4294967296.0f, 0.99999994f);
  const float series = v * fmaf(v, fmaf(v, fmaf(v, 0.25f, 1.0f / 3.0f), 0.5f), 1.0f);
  return -logarithm(v < 1.0f / 64.0f ? series : -logarithm(1.0f - v));
}

DEVICE float gumbel_bound(u32 bits) { return (float)(__clz((int)bits) + 1) * 0.7f; }
