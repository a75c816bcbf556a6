// The arithmetic of mma, which the PTX manual leaves open. It follows the model that Microsoft's
// MMA-Sim publishes, and that its authors matched bit for bit with real GPUs:
//
// - A product is exact. Its exponent is the sum of its factors' exponents, and is not normalised.
// - The products and the addend are aligned to the largest exponent among them, and each is truncated
//   to 25 fractional bits. They are added exactly, and the sum is truncated to fp32.
// - Before Hopper there are 24 bits, and the two halves of the products are added one after the other.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"

namespace {

// One row of the result.
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));

// The exponent of zero in every precision, and of fp32's subnormal values.
constexpr int LOWEST_EXPONENT = -126;

// A finite value is significand * 2^exponent.
struct Parts {
  float significand;
  int exponent;
};

inline double power_of_two(int exponent) { return __builtin_bit_cast(double, (uint64_t)(exponent + 1023) << 52); }

inline Parts split(float x, int subnormal_exponent) {
  const int stored = (int)(__builtin_bit_cast(uint32_t, x) >> 23 & 255) - 127;
  if (x == 0 || stored == 128) return {0, LOWEST_EXPONENT};
  const int exponent = std::max(stored, subnormal_exponent);
  return {(float)(x * power_of_two(-exponent)), exponent};
}

inline float truncate_to_fp32(double x) {
  if (std::fabs(x) >= 0x1p128) return x < 0 ? -INFINITY : INFINITY;
  if (std::fabs(x) < 0x1p-126) return (int32_t)(x * 0x1p149) * 0x1p-149;
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) >> 29 << 29);
}

// Adds the products from `first` up to `end` to each value of c, in one step.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void add_products(MmaOperands& mma, unsigned first, unsigned end, int fractional_bits) {
  Floats b_significands[16];
  Ints b_exponents[16];
  bool is_b_finite = true;
  for (unsigned k = first; k < end; k++) {
    for (unsigned column = 0; column < 8; column++) {
      const Parts b = split(mma.b[k][column], mma.subnormal_exponent);
      b_significands[k][column] = b.significand;
      b_exponents[k][column] = b.exponent;
      is_b_finite &= std::isfinite(mma.b[k][column]);
    }
  }
  for (unsigned row = 0; row < 16; row++) {
    Floats c_significands;
    Ints c_exponents;
    bool is_finite = is_b_finite;
    for (unsigned column = 0; column < 8; column++) {
      const Parts c = split(mma.c[row][column], LOWEST_EXPONENT);
      c_significands[column] = c.significand;
      c_exponents[column] = c.exponent;
      is_finite &= std::isfinite(mma.c[row][column]);
    }
    Parts a[16];
    Ints largest = c_exponents;
    for (unsigned k = first; k < end; k++) {
      a[k] = split(mma.a[row][k], mma.subnormal_exponent);
      is_finite &= std::isfinite(mma.a[row][k]);
      const Ints exponents = b_exponents[k] + a[k].exponent;
      largest = exponents > largest ? exponents : largest;
    }

    // In units of the last fractional bit. Two sums, since one could overflow.
    Ints sums[2] = {};
    const auto add = [&](Ints& sum, const Floats& significands, const Ints& exponents) {
      const Ints shifts = exponents - largest + fractional_bits;
      const Ints scales = ((shifts > -8 ? shifts : -8) + 127) << 23;
      sum += __builtin_convertvector(significands * (Floats)scales, Ints);
    };
    add(sums[0], c_significands, c_exponents);
    for (unsigned k = first; k < end; k += 2) {
      add(sums[0], b_significands[k] * a[k].significand, b_exponents[k] + a[k].exponent);
      add(sums[1], b_significands[k + 1] * a[k + 1].significand, b_exponents[k + 1] + a[k + 1].exponent);
    }

    for (unsigned column = 0; column < 8; column++) {
      float& c = mma.c[row][column];
      double unrounded = c;
      for (unsigned k = first; k < end && !is_finite; k++) unrounded += (double)mma.a[row][k] * mma.b[k][column];
      if (std::isnan(unrounded)) {
        c = __builtin_bit_cast(float, 0x7fffffffu);
      } else if (std::isinf(unrounded)) {
        c = unrounded;
      } else {
        const double sum = (double)sums[0][column] + sums[1][column];
        c = truncate_to_fp32(sum * power_of_two(largest[column] - fractional_bits));
      }
    }
  }
}

}  // namespace

void multiply_and_add(MmaOperands& mma, int capability) {
  // Warps that only take part in a wgmma multiply zeros, which is worth a short cut.
  bool adds_nothing = true;
  for (unsigned k = 0; k < mma.depth && adds_nothing; k++) {
    for (unsigned i = 0; i < 16; i++) adds_nothing &= mma.a[i][k] == 0 && std::isfinite(mma.b[k][i % 8]);
  }
  for (unsigned i = 0; i < 128 && adds_nothing; i++) adds_nothing = __builtin_bit_cast(uint32_t, mma.c[i / 8][i % 8]) == 0;
  if (adds_nothing) return;
  if (capability >= 90) return add_products(mma, 0, mma.depth, 25);
  add_products(mma, 0, mma.depth / 2, 24);
  add_products(mma, mma.depth / 2, mma.depth, 24);
}
