// The arithmetic of mma, which the PTX manual leaves open. It follows the model that Microsoft's
// MMA-Sim publishes, and that its authors matched bit for bit with real GPUs:
//
// - A product is exact. Its exponent is the sum of its factors' exponents, and is not normalised.
// - The products and the addend are aligned to the largest exponent among them, and each is truncated
//   to 25 fractional bits. They are added exactly, and the sum is truncated to fp32.
// - Before Hopper there are 24 bits, and the two halves of the products are added one after the other.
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
  Floats significands;
  Ints exponents;
};

inline double power_of_two(int exponent) { return __builtin_bit_cast(double, (uint64_t)(exponent + 1023) << 52); }

// Splits eight values. One that is not finite counts as zero, and sets its lane of `not_finite`.
inline void split(const float* values, int subnormal_exponent, Parts& parts, Ints& not_finite) {
  Floats x;
  memcpy(&x, values, sizeof x);
  const Ints bits = (Ints)x, stored = (bits >> 23 & 255) - 127;
  const Floats of_normal = (Floats)((bits & ~(255 << 23)) | 127 << 23);
  const Floats of_subnormal = x * (float)power_of_two(-subnormal_exponent);
  const Ints is_normal = stored >= subnormal_exponent, is_zero = (x == 0) | (stored == 128);
  parts.significands = is_zero ? 0 : is_normal ? of_normal : of_subnormal;
  parts.exponents = is_zero ? LOWEST_EXPONENT : is_normal ? stored : subnormal_exponent;
  not_finite |= stored == 128;
}

inline bool is_any(const Ints& mask) {
  const Ints none = {};
  return memcmp(&mask, &none, sizeof mask) != 0;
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
  Parts b[16];
  Ints b_not_finite = {};
  for (unsigned k = first; k < end; k++) split(mma.b[k], mma.subnormal_exponent, b[k], b_not_finite);
  for (unsigned row = 0; row < 16; row++) {
    Parts addend, a[2];
    Ints not_finite = b_not_finite;
    split(mma.c[row], LOWEST_EXPONENT, addend, not_finite);
    for (unsigned half = first / 8; 8 * half < end; half++) split(mma.a[row] + 8 * half, mma.subnormal_exponent, a[half], not_finite);
    const bool is_finite = !is_any(not_finite);
    Ints exponents[16], largest = addend.exponents;
    for (unsigned k = first; k < end; k++) {
      exponents[k] = b[k].exponents + a[k / 8].exponents[k % 8];
      largest = exponents[k] > largest ? exponents[k] : largest;
    }

    // In units of the last fractional bit. Two sums, since one could overflow.
    Ints sums[2] = {};
    const auto add = [&](Ints& sum, const Floats& significands, const Ints& own_exponents) {
      const Ints shifts = own_exponents - largest + fractional_bits;
      const Ints scales = ((shifts > -8 ? shifts : -8) + 127) << 23;
      sum += __builtin_convertvector(significands * (Floats)scales, Ints);
    };
    const auto add_product = [&](Ints& sum, unsigned k) { add(sum, b[k].significands * a[k / 8].significands[k % 8], exponents[k]); };
    add(sums[0], addend.significands, addend.exponents);
    for (unsigned k = first; k < end; k += 2) {
      add_product(sums[0], k);
      add_product(sums[1], k + 1);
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

bool misrounds;

void multiply_and_add(MmaOperands& mma, int capability) {
  // Warps that only take part in a wgmma multiply zeros, which is worth a short cut.
  bool adds_nothing = true;
  for (unsigned k = 0; k < mma.depth && adds_nothing; k++) {
    for (unsigned i = 0; i < 16; i++) adds_nothing &= mma.a[i][k] == 0 && std::isfinite(mma.b[k][i % 8]);
  }
  for (unsigned i = 0; i < 128 && adds_nothing; i++) adds_nothing = __builtin_bit_cast(uint32_t, mma.c[i / 8][i % 8]) == 0;
  if (adds_nothing) return;
  if (capability >= 90) return add_products(mma, 0, mma.depth, 25 - misrounds);
  add_products(mma, 0, mma.depth / 2, 24);
  add_products(mma, mma.depth / 2, mma.depth, 24);
}
