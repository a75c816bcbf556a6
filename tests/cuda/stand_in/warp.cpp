// Shuffles, ldmatrix, mma and conversions, with the fragment layouts of the PTX manual.
//
// The layouts are written in the manual's terms: lane = 4 * group + thread_in_group, and a
// fragment's elements are numbered from the low bits of its first register.
#include <cmath>
#include <cstring>
#include <initializer_list>

#include "machine.h"

namespace {

float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

void shuffle(WarpOperands* const* lanes) {
  unsigned values[32][2];
  for (unsigned lane = 0; lane < 32; lane++) memcpy(values[lane], lanes[lane]->a, 8);
  for (unsigned lane = 0; lane < 32; lane++) {
    if (lanes[lane]->b[1] != ~0u || lanes[lane]->b[0] > 31) fault("a shuffle with a partial mask");
    memcpy(lanes[lane]->a, values[lanes[lane]->b[0]], 8);
  }
}

void load_matrices(WarpOperands* const* lanes, bool transposes) {
  for (unsigned matrix = 0; matrix < 4; matrix++) {
    uint16_t values[8][8];
    const void* in_banks[8] = {};
    for (unsigned row = 0; row < 8; row++) {
      const void* address = lanes[8 * matrix + row]->row;
      read_for_warp(address);
      memcpy(values[row], address, 16);
      // The hardware would only be slower, but no other check would notice.
      const void*& other = in_banks[(uintptr_t)address / 16 % 8];
      if (other && other != address) fault("a bank conflict in ldmatrix");
      other = address;
    }
    for (unsigned lane = 0; lane < 32; lane++) {
      const unsigned group = lane / 4, at = lane % 4 * 2;
      lanes[lane]->a[matrix] = transposes ? values[at][group] | (uint32_t)values[at + 1][group] << 16
                                          : values[group][at] | (uint32_t)values[group][at + 1] << 16;
    }
  }
}

template <WarpOperation OPERATION>
float element(const unsigned* registers, unsigned i) {
  if (OPERATION == MMA_TF32) return from_bits(registers[i] & 0xffffe000);
  const uint16_t bits = registers[i / 2] >> 16 * (i % 2);
  return OPERATION == MMA_BF16 ? from_bits((uint32_t)bits << 16) : gpu_widen_f16(bits);
}

template <WarpOperation OPERATION>
void mma(WarpOperands* const* lanes, int capability) {
  constexpr unsigned K = OPERATION == MMA_TF32 ? 8 : 16;
  MmaOperands matrices;
  matrices.depth = K;
  matrices.subnormal_exponent = OPERATION == MMA_F16 ? -14 : -126;
  const auto c = [&](unsigned lane, unsigned i) -> float& { return matrices.c[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]; };
  for (unsigned lane = 0; lane < 32; lane++) {
    const unsigned group = lane / 4, thread = lane % 4;
    for (unsigned i = 0; i < K / 2; i++) {
      const unsigned row = K == 8 ? group + 8 * (i % 2) : group + 8 * (i / 2 % 2);
      const unsigned column = K == 8 ? thread + 4 * (i / 2) : 2 * thread + i % 2 + 8 * (i / 4);
      matrices.a[row][column] = element<OPERATION>(lanes[lane]->a, i);
    }
    for (unsigned i = 0; i < K / 4; i++) {
      const unsigned row = K == 8 ? thread + 4 * i : 2 * thread + i % 2 + 8 * (i / 2);
      matrices.b[row][group] = element<OPERATION>(lanes[lane]->b, i);
    }
    for (unsigned i = 0; i < 4; i++) c(lane, i) = lanes[lane]->c[i];
  }
  multiply_and_add(matrices, capability);
  for (unsigned lane = 0; lane < 32; lane++) {
    for (unsigned i = 0; i < 4; i++) lanes[lane]->c[i] = c(lane, i);
  }
}

}  // namespace

void run_warp_operation(WarpOperation operation, WarpOperands* const* lanes, int capability) {
  switch (operation) {
    case SYNC_WARP: return sync_warp();
    case SHUFFLE: return shuffle(lanes);
    case LOAD_MATRICES: return load_matrices(lanes, false);
    case LOAD_TRANSPOSED: return load_matrices(lanes, true);
    case MMA_BF16: return mma<MMA_BF16>(lanes, capability);
    case MMA_F16: return mma<MMA_F16>(lanes, capability);
    case MMA_TF32: return mma<MMA_TF32>(lanes, capability);
    case WGMMA_WAIT: return finish_wgmmas(lanes[0]->b[0], capability);
  }
}

// A GPU's own results differ from these in the last bit or two.
float gpu_approximate_exp2(float x) { return flushed(std::exp2(flushed(x))); }
float gpu_approximate_reciprocal(float x) { return flushed(1.0f / flushed(x)); }

unsigned short gpu_round_to_bf16(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned gpu_fma_bf16x2(unsigned a, unsigned b, unsigned c) {
  unsigned result = 0;
  for (unsigned shift : {0, 16}) {
    const auto half = [=](unsigned pair) { return (double)from_bits(pair >> shift << 16); };
    const double exact = half(a) * half(b) + half(c);
    // Rounding to an odd fp32 value keeps the second rounding right.
    const float nearest = exact;
    uint32_t bits = __builtin_bit_cast(uint32_t, nearest);
    if (std::isfinite(nearest) && nearest != exact) bits = (bits - (std::fabs(nearest) > std::fabs(exact))) | 1;
    result |= (unsigned)gpu_round_to_bf16(from_bits(bits)) << shift;
  }
  return result;
}

unsigned short gpu_round_to_f16(float x) {
  const unsigned sign = std::signbit(x) ? 0x8000 : 0;
  if (x != x) return 0x7fff;
  if (std::fabs(x) >= 65520.0f) return sign | 0x7c00;
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  return sign | (((exponent + 14) << 10) + (int)std::rint(std::ldexp(std::fabs(x), 10 - exponent)));
}

float gpu_widen_f16(unsigned short bits) {
  const uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = (uint32_t)(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return from_bits(sign | 0x7f800000 | rest);
  if (bits & 0x7c00) return from_bits(sign | (rest + (112u << 23)));
  return (sign ? -0x1p-24f : 0x1p-24f) * (bits & 0x3ff);
}
