// Makes head rows of the two parts of each query, rotates the second, and plans the grouped GEMMs whose experts are
// the heads. One warp for each row and head. The rows of `angles` are as far apart as those of `rotated`.
#include "latent.cuh"
#include "routing.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const float* queries, u32 stride, u32 heads,
                                  u32 nope_dim, u32 rope_dim, const float* __restrict__ angles, u32 is_interleaved,
                                  void* unrotated, u32 unrotated_stride, u32 dtype, float* rotated, u32 rotated_stride,
                                  u32 tile_rows, Plan* plan, u32* sorted) {
  await_earlier_kernels();
  const u32 head_row = blockIdx.x * (blockDim.x / 32) + warp(), row = head_row / heads, head = head_row % heads;
  const u32 rows = step->rows;
  if (row >= rows) return;
  const float* query = queries + (u64)row * stride + head * (nope_dim + rope_dim);
  const float* own_angles = angles + (u64)step->row(row).position * rotated_stride;
  for (u32 i = lane(); i < nope_dim; i += 32) Rows{unrotated, unrotated_stride, dtype}.store(head_row, i, query[i]);
  for (u32 i = lane(); i < rope_dim; i += 32) {
    rotated[(u64)head_row * rotated_stride + i] = rotated_value(query + nope_dim, own_angles, rope_dim, is_interleaved, i);
  }

  if (lane() > 0) return;
  const u32 place = head * rows + row, head_tiles = (rows + tile_rows - 1) / tile_rows;
  sorted[place] = head_row;
  if (row % tile_rows == 0) plan->tile(head * head_tiles + row / tile_rows) = {head, place, min(tile_rows, rows - row)};
  if (head_row == 0) *plan = {rows, heads * head_tiles};
}
