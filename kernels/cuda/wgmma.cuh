// wgmma's operand b in shared memory.
//
// A panel has lines of 128 bytes, and starts at a multiple of 1,024 bytes. The 16 bytes at `piece` of
// a line lie at piece ^ line % 8, which is TMA's and wgmma's 128-byte swizzle.
//
// A wgmma has to give the bits of the mmas that it replaces. A node checks that at its start.
#pragma once
#include "common.cuh"
#include "ptx_hopper.cuh"

// The descriptor of a panel. Adding n to it moves its start by n x 16 bytes.
DEVICE u64 panel_descriptor(const uint4* panel) {
  const u64 swizzle_128_bytes = 1ull << 62;
  const u64 eight_lines_apart = (u64)(1024 / 16) << 32;
  const u64 unused_leading_offset = 1 << 16;
  return swizzle_128_bytes | eight_lines_apart | unused_leading_offset | (shared_address(panel) & 0x3ffff) / 16;
}

template <typename T, u32 COUNT>
DEVICE void pin(T (&registers)[COUNT]) {
  UNROLL for (u32 i = 0; i < COUNT; i++) pin(registers[i]);
}
