// Copies slots within a pool, one after another. One block for each layer and head.
//
// A thread has the same values of every slot, so a move may read what an earlier one wrote, or write what it read.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, u32 from_list, u32 to_list, u16* pool,
                                  u32 blocks, u32 heads, u32 dim, u32 is_int8) {
  await_earlier_kernels();
  const Pages pages(pool, heads, dim);
  const Int8Pages int8(pages);
  const u32 first_block = blockIdx.x / heads * blocks, head = blockIdx.x % heads;
  // A key or a value, in units of two bytes. With eight bits its scale comes last.
  const u32 units = is_int8 ? pages.pitch / 2 + 1 : pages.pitch;
  auto unit = [&](u32 slot, u32 index) {
    const u32 block = first_block + slot / BLOCK_TOKENS, at = index % units;
    const u32 in_page = index / units * BLOCK_TOKENS + slot % BLOCK_TOKENS;
    if (!is_int8) return pages.key(block, head, in_page) + at;
    return at + 1 < units ? (u16*)int8.of(block, head, in_page) + at : int8.scale(block, head, in_page);
  };
  for (u32 index = threadIdx.x; index < 2 * units; index += blockDim.x) {
    for (u32 move = 0; step->state_slot(from_list, move) != NO_SLOT; move++) {
      *unit(step->state_slot(to_list, move), index) = *unit(step->state_slot(from_list, move), index);
    }
  }
}
