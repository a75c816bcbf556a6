// The attention of attention.cu on Hopper's wgmma, fed by TMA. It gives the same bits.
//
// Each block takes one job after another. Its last warpgroup, the producer, fills a ring of stages, one page for each
// warp. Two consumer warpgroups have 64 queries each. Jobs with no more than 64 go to each of them in turn.
#include "flash.cuh"
#include "kv_tiles.cuh"
#include "wgmma.cuh"

#define CONSUMER_WARPS 8

static_assert(QUARTER == BLOCK_TOKENS && SLICES == 1, "a warp copies whole pages");

DEVICE uint4* stage_at(const Ring<STAGES>& ring) { return shared_memory() + ring.stage * STAGE; }
DEVICE float* key_scales(u32 stage) { return (float*)(shared_memory() + STAGES * STAGE) + INT8_KV * KEYS * stage; }
DEVICE RawQuarter* raw_quarters() { return (RawQuarter*)key_scales(STAGES); }

// The map has a box for each run of 16 rows in the layer's pages, and a box that starts at its own line n ends with n
// lines of zeros. Those stand for slots past the task's end, whose values could be NaN. Their keys are masked.
DEVICE void copy_page(const KvSource& source, const TensorMap& map, const Ring<STAGES>& ring, u32 first, u32 quarter) {
  const u32 end_key = source.task.end_key, missing = BLOCK_TOKENS - min(end_key - min(first, end_key), BLOCK_TOKENS);
  const u32 row = (source.block_of(min(first, end_key - 1)) * source.pages.heads + source.kv_head) * 2 * BLOCK_TOKENS;
  ring.await_empty();
  mbarrier_arrive_expecting(ring.full(), 16 * STAGE / 4);
  UNROLL for (u32 p = 0; p < DIM / 64; p++) {
    uint4* keys = stage_at(ring) + p * PANEL + quarter * QUARTER * 8;
    tma_copy_box(keys, map, 64 * p, missing == BLOCK_TOKENS ? missing : 0, row, ring.full());
    tma_copy_box(keys + STAGE_KEYS, map, 64 * p, missing, row + BLOCK_TOKENS - missing, ring.full());
  }
}

DEVICE void produce(const Attention& attention, Pages pages, const TensorMap& map, Ring<STAGES> ring, u32 quarter) {
  RawRing raw = {raw_quarters() + quarter * RAW_STAGES};
  auto publish = [&] {
    fence_async_proxy();  // wgmma may read what this thread wrote.
    arrive_as_warp(ring.full());
  };
  auto dequantize = [&] {
    ring.await_empty();
    raw.dequantize(stage_at(ring), key_scales(ring.stage), quarter);
    publish();
    ring.advance();
  };
  if (!INT8_KV && lane() == 0) tma_prefetch_map(map);
  ROLLED for (u32 round = 0; Attention::job_in(round) < attention.jobs(); round++) {
    const u32 job = Attention::job_in(round);
    const Task& task = attention.task(job);
    const KvSource source = {pages, attention.step, task, attention.kv_head(job), 0};
    if (round == 0 && quarter == 0) source.prefetch(attention.first_key(task));
    await_prerequisite();  // The step's own keys are in their pages.
    ROLLED for (u32 tile = attention.first_key(task); tile < task.end_key; tile += KEYS) {
      const u32 first = tile + quarter * QUARTER;
      if (INT8_KV) {
        raw.copy(source, tile, quarter);
        commit_copies();
        await_copies<RAW_STAGES - 1>();
        if (raw.copied - raw.converted == RAW_STAGES) dequantize();
        continue;
      }
      if (first + QUARTER <= task.in_place || first >= task.end_key) {
        if (lane() == 0) copy_page(source, map, ring, first, quarter);
        __syncwarp();
      } else {
        ring.await_empty();
        source.copy_quarter(stage_at(ring), tile, quarter);
        commit_copies();
        await_copies<0>();  // The displaced keys have arrived.
        publish();
      }
      ring.advance();
    }
  }
  await_copies<0>();  // The last codes have arrived.
  ROLLED while (INT8_KV && raw.converted < raw.copied) dequantize();
}

DEVICE void multiply_keys(Scores& scores, const uint4 (&kept)[DIM / 16], const uint4* keys) {
  const Descriptor b(keys);
  // Where the queries take as many registers as the weights, NVRTC 13.0 gives both the same ones, and loses the
  // queries after one tile. So they are copied for each tile, by a zero that the assembler cannot see through.
  const u32 zero = DIM == KEYS ? here(shared_address(keys)) >> 31 : 0;
  uint4 queries[DIM / 16];
  UNROLL for (u32 d = 0; d < DIM / 16; d++) {
    queries[d] = make_uint4(kept[d].x ^ zero, kept[d].y ^ zero, kept[d].z ^ zero, kept[d].w ^ zero);
  }
  pin(scores);
  pin(queries);
  wgmma_fence();
  wgmma<BF16, KEYS / 8, false, false>(scores, queries[0], b.at(0));
  UNROLL for (u32 d = 1; d < DIM / 16; d++) wgmma<BF16, KEYS / 8>(scores, queries[d], b.at(d / 4 * PANEL + d % 4 * 2));
  wgmma_commit();
  wgmma_wait<0>();  // The scores are there.
  pin(scores);
}

DEVICE void multiply_values(Values& sums, const Scores& scores, const uint4* values) {
  uint4 weights[KEYS / 16];
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) weights[k] = weight_operand(scores, k);
  pin(weights);
  pin(sums);
  wgmma_fence();
  const Descriptor b(values, PANEL);
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) wgmma<BF16, MIXED / 8, true>(sums, weights[k], b.at(16 * k * 8));
  wgmma_commit();
  wgmma_wait<0>();  // The sums are there.
  pin(sums);
}

DEVICE void consume(const Attention& attention, Ring<STAGES> ring, u32 own_warp) {
  // The tiles of the other warpgroup's jobs, which this one has yet to pass in the ring.
  u32 foreign_tiles = 0;
  auto pass_foreign_tiles = [&] {
    ROLLED for (; foreign_tiles > 0; foreign_tiles--) {
      ring.await_full();
      arrive_as_warp(ring.empty());
      ring.advance();
    }
  };
  ROLLED for (u32 round = 0; Attention::job_in(round) < attention.jobs(); round++) {
    const u32 job = Attention::job_in(round);
    const Task& task = attention.task(job);
    const u32 first_key = attention.first_key(task), end_key = task.end_key;
    if (first_key >= end_key) continue;
    const bool is_shared = task.queries > 64;
    if (!is_shared && round % 2 != own_warp / 4) {
      foreign_tiles += (end_key - first_key + KEYS - 1) / KEYS;
      continue;
    }
    Queries queries(attention, job, 16 * (is_shared ? own_warp : own_warp % 4));
    await_prerequisite();  // The queries are there.
    uint4 operands[DIM / 16];
    queries.load([&](u32 d, uint4 operand) { operands[d] = operand; });
    pass_foreign_tiles();

    ROLLED for (u32 start = first_key; start < end_key; start += SPLIT_KEYS) {
      queries.split.start();
      ROLLED for (u32 tile = start; tile < min(start + SPLIT_KEYS, end_key); tile += KEYS) {
        ring.await_full();
        Scores scores;
        multiply_keys(scores, operands, stage_at(ring));
        queries.weigh(scores, tile, key_scales(ring.stage));
        multiply_values(queries.split.values, scores, stage_at(ring) + STAGE_KEYS);
        arrive_as_warp(ring.empty());
        ring.advance();
      }
      queries.end_split(start, attention.task(here(job)).is_partial);
    }
    queries.store();
  }
  pass_foreign_tiles();
}

extern "C" __global__ void __launch_bounds__(384, 1) KERNEL(ATTENTION_PARAMETERS, const __grid_constant__ TensorMap map) {
  const Attention attention = ATTENTION_ARGUMENTS;
  Ring<STAGES> ring = {(u64*)(raw_quarters() + (INT8_KV ? 4 * RAW_STAGES : 0))};
  ring.init(4, CONSUMER_WARPS);
  __syncthreads();  // The ring's mbarriers are ready.
  launch_dependents();
  const u32 own_warp = uniform_warp();
  if (own_warp >= CONSUMER_WARPS) {
    shrink_registers<40>();
    produce(attention, {layer, kv_heads, dim}, map, ring, own_warp - CONSUMER_WARPS);
    // The next kernel waits for this one alone, even if it had no job.
    if (blockIdx.x == 0) await_prerequisite();
  } else {
    grow_registers<232>();
    consume(attention, ring, own_warp);
  }
}
