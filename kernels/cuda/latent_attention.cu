// Flash attention over latents, for prefill, decoding and verification alike, on mma and cp.async.
//
// A block takes BLOCK_QUERIES queries of a task at a time, and SLICES warps share each 16 of them. Each of those warps
// scores a slice of the latents' columns. The slices' scores are added in order, and each warp then mixes MIXED values
// of the compressed KV. A tile of latents is thus in shared memory once, as both keys and values.
//
// A stage has the compressed KV, padded with zeros to DIM values, and then the rotated key. After the stages come the
// warps' scores, some of their queries, and with INT8_LATENTS the codes of the next tile.
#include "flash_mma.cuh"
#include "latent.cuh"

#define COLUMNS (DIM + ROPE_DIM)
// In units of 16 bytes.
#define LATENT_STAGE (KEYS * COLUMNS / 8)
// A warp scores so many runs of 16 columns.
#define OWN_RUNS (COLUMNS / 16 / SLICES)
// A thread copies eight values of each panel.
#define EACH_PANEL _Pragma("unroll 3") for (u32 panel = 0; panel < COLUMNS / 64; panel++)

// In units of 16 bytes.
#define SCORES_AT (STAGES * LATENT_STAGE)
#define QUERIES_AT (SCORES_AT + THREADS * KEYS / 8)
#define CODES_AT (QUERIES_AT + THREADS * SHARED_RUNS)

// This lane's part of its warp's queries. The registers have no room for the first SHARED_RUNS runs.
struct QueryOperands {
  uint4 held[OWN_RUNS];

  DEVICE uint4& operator[](u32 run) {
    return run < SHARED_RUNS ? shared_memory()[QUERIES_AT + run * THREADS + threadIdx.x] : held[run];
  }
};

DEVICE u32 slice() { return here(warp()) % SLICES; }
DEVICE uint4* stage_of(u32 tile) { return shared_memory() + tile / KEYS % STAGES * LATENT_STAGE; }

// This lane's scores `k` from one slice of its queries' columns.
DEVICE float4& slice_scores(u32 of_slice, u32 k) {
  const u32 owner = here(warp()) / SLICES * SLICES + of_slice;
  return ((float4*)shared_memory())[SCORES_AT + (owner * KEYS / 8 + k) * 32 + lane()];
}

DEVICE u64& own_codes(u32 panel) { return ((u64*)(shared_memory() + CODES_AT))[panel * THREADS + threadIdx.x]; }

// Brings a task's latents to shared memory. Eight threads share each.
struct LatentLoader {
  const Step* step;
  const Task& task;
  Pages pages;
  u32 rope_at, rope_dim;
  // With INT8_LATENTS, those of the codes that this thread copied last.
  u16 compressed_scale = 0, rotated_scale = 0;

  DEVICE static uint4* own_piece(u32 tile, u32 panel) {
    const u32 own = here(threadIdx.x);
    return stage_of(tile) + panel * PANEL + swizzled(own / 8, own % 8);
  }

  // Slots past the task's end may hold anything, and count as zeros.
  DEVICE void start_copy(u32 tile) {
    const u32 own = here(threadIdx.x), key = tile + own / 8, first = own % 8 * 8, end_key = task.end_key;
    if (tile >= end_key) return;
    const StoredLatent latent(pages, step->slot_of(task, min(key, end_key - 1)));
    EACH_PANEL {
      const bool is_rotated = 64 * panel == DIM;
      const bool exists = key < end_key && (is_rotated ? first < rope_dim : 64 * panel + first < rope_at);
      const u32 column = !exists ? 0 : is_rotated ? rope_at + first : 64 * panel + first;
      if (INT8_LATENTS) {
        copy_word_async(&own_codes(panel), (const u64*)latent.code(column), exists);
      } else {
        copy_async_or_zero(own_piece(tile, panel), latent.value(column), exists);
      }
    }
    commit_copies();
    if (!INT8_LATENTS) return;
    compressed_scale = *latent.scale(false);
    rotated_scale = *latent.scale(true);
  }

  DEVICE void dequantize(u32 tile) const {
    EACH_PANEL {
      const float scale = __uint_as_float((u32)(64 * panel == DIM ? rotated_scale : compressed_scale) << 16);
      const u64 codes = own_codes(panel);
      auto value = [&](u32 i) { return (float)(signed char)(codes >> 8 * i) * scale; };
      auto pair = [&](u32 i) { return pack_bf16(value(i), value(i + 1)); };
      *own_piece(tile, panel) = make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
  }
};

// The head rows of `absorbed` are attention.dim values apart, and those of `rotated` ROPE_DIM.
DEVICE void load_queries(QueryOperands& operands, const Queries& queries, const float* absorbed, const float* rotated) {
  const Attention& attention = queries.attention;
  u64 head_rows[2];
  UNROLL for (u32 h = 0; h < 2; h++) {
    const Query own = queries.query(h);
    head_rows[h] = (u64)own.row * attention.query_heads + own.head;
  }
  UNROLL for (u32 run = 0; run < OWN_RUNS; run++) {
    const u32 column = 16 * (slice() * OWN_RUNS + run) + lane() % 4 * 2;
    auto pair = [&](u32 h, u32 first) {
      if (column >= attention.dim && column < DIM) return 0u;
      const float* from = column < DIM ? absorbed + head_rows[h] * attention.dim + column
                                       : rotated + head_rows[h] * ROPE_DIM + (column - DIM);
      const float2 both = *(const float2*)(from + first);
      return pack_bf16(both.x, both.y);
    };
    operands[run] = make_uint4(pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8));
  }
}

DEVICE void score_own_slice(QueryOperands& operands, const uint4* latents) {
  const u32 own = here(threadIdx.x) % 32, first_run = slice() * OWN_RUNS;
  Scores scores;
  clear(scores);
  UNROLL for (u32 run = 0; run < OWN_RUNS; run++) {
    add_key_products(scores, operands[run], latents, own, first_run + run);
  }
  UNROLL for (u32 k = 0; k < KEYS / 8; k++) slice_scores(slice(), k) = scores[k];
}

DEVICE void add_slices(Scores& scores) {
  UNROLL for (u32 k = 0; k < KEYS / 8; k++) {
    scores[k] = slice_scores(0, k);
    UNROLL for (u32 other = 1; other < SLICES; other++) {
      const float4 sum = scores[k], more = slice_scores(other, k);
      scores[k] = make_float4(sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w);
    }
  }
}

// A task has up to `parts` times BLOCK_QUERIES queries. `window` is longer than any sequence.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const Step* __restrict__ step, u32 parts, const float* absorbed, const float* rotated, u32 heads, u32 dim,
           u16* layer, u32 pool_dim, u32 rope_at, u32 rope_dim, u32 window, float scale, void* out, u32 out_dtype,
           float2* partials) {
  const Attention attention = {step, nullptr, 0, heads, 1, dim, window, 0, scale, nullptr, {out, heads * dim, out_dtype}, partials};
  await_earlier_kernels();  // The queries and the latents are there.
  ROLLED for (u32 round = 0; Attention::job_in(round) < step->tasks * parts; round++) {
    // The parts that short tasks lack come last, so that every block gets some of the others.
    const u32 task_index = Attention::job_in(round) % step->tasks;
    const u32 block_query = Attention::job_in(round) / step->tasks * BLOCK_QUERIES;
    const Task& task = step->task(task_index);
    if (block_query >= task.queries || task.first_key >= task.end_key) continue;
    LatentLoader loader = {step, task, {layer, 1, pool_dim}, rope_at, rope_dim};
    loader.start_copy(task.first_key);
    const u32 first_query = block_query + warp() / SLICES * 16;
    const bool is_busy = first_query < task.queries;
    Queries queries(attention, task_index * SLICES + slice(), first_query);
    QueryOperands operands;
    load_queries(operands, queries, absorbed, rotated);

    ROLLED for (u32 start = task.first_key; start < task.end_key; start += SPLIT_KEYS) {
      queries.split.start();
      ROLLED for (u32 tile = start; tile < min(start + SPLIT_KEYS, task.end_key); tile += KEYS) {
        await_copies<0>();  // This thread's part of the latents has arrived.
        if (INT8_LATENTS) {
          __syncthreads();  // The stage is free for the next latents.
          loader.dequantize(tile);
        }
        __syncthreads();  // These latents are there, and the last ones' stage and scores are free.
        loader.start_copy(tile + KEYS);
        if (is_busy) score_own_slice(operands, stage_of(tile));
        __syncthreads();  // Every slice is scored.
        if (!is_busy) continue;
        Scores scores;
        add_slices(scores);
        queries.weigh(scores, tile, nullptr);
        multiply_values(queries.split.values, scores, stage_of(tile), slice() * MIXED / 16);
      }
      if (is_busy) queries.end_split(start, task.is_partial);
    }
    if (is_busy) queries.store();
    __syncthreads();  // The stages are free for the next part's latents.
  }
}
