// The SiLU of a causal, depthwise convolution. A block takes THREAD_CHANNELS channels a thread of one row, and logs them.
//
// A stored snapshot may replace the one that rows read here, so gated_delta_rule.cu writes its channels.
#include "math.cuh"
#include "recurrent.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const Step* __restrict__ step, const float* projected, u32 projected_stride, const float* __restrict__ weight,
           const float* pool, float* log, u32 log_stride, float* out, u32 stride, u32 key_heads, u32 value_heads,
           u32 key_dim, u32 value_dim, u32 conv_size, u32 head_pitch) {
  const DeltaHeads heads = {key_heads, value_heads, key_dim, value_dim, conv_size, head_pitch};
  const u32 row_blocks = (heads.channels() - 1) / (THREADS * THREAD_CHANNELS) + 1, row = blockIdx.x / row_blocks;
  const RecurrentStep* plan = recurrent_part(step);
  if (row >= plan->rows) return await_earlier_kernels();
  const ConvRow& own = plan->row(row);
  const float* snapshot = own.initial == ABSENT ? nullptr : pool + heads.snapshot_at(own.initial);
  const Channels tokens = {projected, projected_stride, log, log_stride, snapshot, heads.head_channels()};
  const bool reads_snapshot = own.window[conv_size - 1] >> SOURCE_SHIFT == IN_SNAPSHOT;

  // A thread beyond the row's end repeats the last channel, and stores nothing.
  const u32 first = blockIdx.x % row_blocks * THREADS * THREAD_CHANNELS + threadIdx.x;
  u32 channels[THREAD_CHANNELS], places[THREAD_CHANNELS];
  UNROLL for (u32 i = 0; i < THREAD_CHANNELS; i++) {
    channels[i] = min(first + i * THREADS, heads.channels() - 1);
    places[i] = reads_snapshot ? heads.window_place(channels[i]) : 0;
  }
  await_earlier_kernels();

  float sums[THREAD_CHANNELS] = {}, latest[THREAD_CHANNELS] = {};
  _Pragma("unroll 4") for (u32 tap = 0; tap < conv_size; tap++) {
    const u32 source = own.window[conv_size - 1 - tap];
    UNROLL for (u32 i = 0; i < THREAD_CHANNELS; i++) {
      latest[i] = tokens.read(source, channels[i], places[i]);
      sums[i] = fmaf(weight[tap * stride + channels[i]], latest[i], sums[i]);
    }
  }
  UNROLL for (u32 i = 0; i < THREAD_CHANNELS; i++) {
    if (first + i * THREADS >= heads.channels()) break;
    out[(u64)row * stride + channels[i]] = sums[i] * approximate_sigmoid(sums[i]);
    if (own.entry != ABSENT) log[(u64)own.entry * log_stride + channels[i]] = latest[i];
  }
}
