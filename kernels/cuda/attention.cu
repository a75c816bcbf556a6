// Paged flash attention with grouped queries, for prefill, decoding and verification alike, on mma and cp.async.
//
// A block takes one job after another, and each of its four warps has 16 queries. Keys and values pass through two
// stages of shared memory, or with INT8_KV through the raw stages and one more.
#include "flash_mma.cuh"
#include "kv_tiles.cuh"

// How many tiles are in flight.
#define AHEAD (INT8_KV ? RAW_STAGES : 1)

DEVICE uint4* stage_of(u32 tile) { return shared_memory() + tile / KEYS % STAGES * STAGE; }

// This lane's part of its warp's queries, from value 16d on. The registers are needed for the sums.
DEVICE uint4& query_operand(u32 d) { return shared_memory()[STAGES * STAGE + 128 * d + threadIdx.x]; }

DEVICE void multiply_keys(Scores& scores, const uint4* keys) {
  const u32 own = here(threadIdx.x) % 32;
  clear(scores);
  UNROLL for (u32 d = 0; d < DIM / 16; d++) add_key_products(scores, query_operand(d), keys, own, d);
}

extern "C" __global__ void __launch_bounds__(128, 1) KERNEL(ATTENTION_PARAMETERS) {
  const Attention attention = ATTENTION_ARGUMENTS;
  float* const key_scales = (float*)(shared_memory() + STAGES * STAGE + 128 * DIM / 16);
  RawRing raw = {(RawQuarter*)(key_scales + KEYS) + warp() * RAW_STAGES};
  launch_dependents();
  ROLLED for (u32 round = 0; Attention::job_in(round) < attention.jobs(); round++) {
    const u32 job = Attention::job_in(round);
    const Task& task = attention.task(job);
    const u32 first_key = attention.first_key(task), end_key = task.end_key;
    if (first_key >= end_key) continue;
    const KvSource source = {{layer, kv_heads, dim}, step, task, attention.kv_head(job), Attention::first_value(job)};
    auto copy = [&](u32 tile) {
      if (tile < end_key && INT8_KV) raw.copy(source, tile, warp());
      if (tile < end_key && !INT8_KV) source.copy_quarter(stage_of(tile), tile, warp());
      commit_copies();
    };
    Queries queries(attention, job, 16 * warp());
    if (round == 0 && warp() == 3) source.prefetch(first_key);
    await_earlier_kernels();
    ROLLED for (u32 i = 0; i < AHEAD; i++) copy(first_key + i * KEYS);
    const bool is_busy = 16 * warp() < task.queries;
    if (is_busy) queries.load([](u32 d, uint4 operand) { query_operand(d) = operand; });

    ROLLED for (u32 start = first_key; start < end_key; start += SPLIT_KEYS) {
      queries.split.start();
      ROLLED for (u32 tile = start; tile < min(start + SPLIT_KEYS, end_key); tile += KEYS) {
        await_copies<AHEAD - 1>();
        if (INT8_KV) {
          __syncthreads();  // The stage is free for the next codes.
          raw.dequantize(stage_of(tile), key_scales, warp());
        }
        __syncthreads();  // This tile has arrived, and the last one's stage is free.
        copy(tile + AHEAD * KEYS);
        if (!is_busy) continue;
        Scores scores;
        multiply_keys(scores, stage_of(tile));
        queries.weigh(scores, tile, key_scales);
        multiply_values(queries.split.values, scores, stage_of(tile) + STAGE_KEYS, 0);
      }
      if (is_busy) queries.end_split(start, task.is_partial);
    }
    if (is_busy) queries.store();
    __syncthreads();  // The stages are free for the next job.
  }
  // The next kernel waits for this one alone, even if it had no job.
  if (blockIdx.x == 0) await_earlier_kernels();
}
