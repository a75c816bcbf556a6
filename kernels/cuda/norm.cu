// RMS norm, fused with the rounding to the precision of the GEMM that follows. One block a row.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(1024)
    KERNEL(const float* x, const float4* __restrict__ weight, u32 width, float eps,
           void* out, u32 stride, u32 dtype) {
  // The weight comes from far memory, so its load starts first.
  const float4 first_weight = 4 * threadIdx.x < width ? weight[threadIdx.x] : make_float4(0, 0, 0, 0);
  await_earlier_kernels();
  const float4* row = (const float4*)(x + (u64)blockIdx.x * stride);
  float squares = 0.0f;
  for (u32 i = threadIdx.x; 4 * i < width; i += blockDim.x) {
    const float4 v = row[i];
    squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
  }
  const float scale = 1.0f / sqrtf(reduce_block(squares, 0.0f, Sum()) / (float)width + eps);

  const Rows normed = {out, stride, dtype};
  for (u32 i = threadIdx.x; 4 * i < width; i += blockDim.x) {
    const float4 v = row[i];
    const float4 w = i == threadIdx.x ? first_weight : weight[i];
    // The padding stays zero even where the scale is not finite.
    auto scaled = [&](u32 j, float v, float w) { return 4 * i + j < width ? v * scale * w : 0.0f; };
    normed.store(blockIdx.x, 4 * i, scaled(0, v.x, w.x), scaled(1, v.y, w.y));
    normed.store(blockIdx.x, 4 * i + 2, scaled(2, v.z, w.z), scaled(3, v.w, w.w));
  }
}
