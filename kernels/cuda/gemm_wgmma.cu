// A GEMM on Hopper's wgmma, fed by TMA.
//
// Each block takes one place in the output after another. One thread after the consumers, the producer, copies a chunk of
// the weight and of the rows to each stage. WARPGROUPS consumers multiply, each 64 outputs by ROW_TILES x 8 rows.
//
// The weights are operand a. Plain ones are read from shared memory. Quantized ones are dequantized in two sets of
// registers, so that half a chunk is prepared while the tensor cores work on the other.
#include "gemm.cuh"
#include "wgmma.cuh"

#define CONSUMER_WARPS (4 * WARPGROUPS)
// Of each warp, and of the block.
#define TILES 1
#define BLOCK_TILES CONSUMER_WARPS
#define BLOCK_ROWS (8 * ROW_TILES)
// In units of 16 bytes.
#define PANEL (BLOCK_ROWS * 8)
#define STAGE_ROWS (CHUNK_PANELS * PANEL)
#define STAGE_WEIGHTS (BLOCK_TILES * TILE_CHUNK)
// Whether registers have room for the total of the splits. Otherwise the output holds it.
#define KEEPS_TOTAL (ROW_TILES <= 16)

typedef float4 Sums[TILES][ROW_TILES];

struct TensorMaps {
  TensorMap weight, x;
};

DEVICE uint4* rows_in(u32 stage) { return shared_memory() + stage * STAGE_ROWS; }
DEVICE uint4* weights_in(u32 stage) { return rows_in(STAGES) + stage * STAGE_WEIGHTS; }

// Neighbouring places share their weights, which so cross the memory bus once.
struct Places {
  u32 row_blocks, count;

  DEVICE Places(u32 rows, u32 outputs)
      : row_blocks((rows + BLOCK_ROWS - 1) / BLOCK_ROWS),
        count(row_blocks * ((outputs + 16 * BLOCK_TILES - 1) / (16 * BLOCK_TILES))) {}

  DEVICE u32 first_tile(u32 place) const { return place / row_blocks * BLOCK_TILES; }
  DEVICE u32 first_row(u32 place) const { return place % row_blocks * BLOCK_ROWS; }
};

DEVICE void produce(Ring<STAGES> ring, const TensorMaps& maps, Places places, u32 chunks) {
  auto copy_weights = [&](const Ring<STAGES>& to, u32 first_tile, u32 chunk) {
    mbarrier_arrive_expecting(to.full(), 16 * (STAGE_ROWS + STAGE_WEIGHTS));
    // The map has a chunk as two halves, since a box is at most 256 wide.
    tma_copy_box(weights_in(to.stage), maps.weight, 0, 2 * chunk, first_tile, to.full());
  };
  tma_prefetch_map(maps.x);
  u32 early_chunks = min(STAGES, chunks);
  ROLLED for (u32 chunk = 0; chunk < early_chunks; chunk++) {
    copy_weights({ring.mbarriers, chunk}, places.first_tile(blockIdx.x), chunk);
  }
  await_prerequisite();  // The rows are there.
  ROLLED for (u32 place = blockIdx.x; place < places.count; place += gridDim.x) {
    const u32 first_tile = places.first_tile(place), first_row = places.first_row(place);
    ROLLED for (u32 chunk = 0; chunk < chunks; chunk++) {
      ring.await_empty();
      if (chunk >= early_chunks) copy_weights(ring, first_tile, chunk);
      UNROLL for (u32 p = 0; p < CHUNK_PANELS; p++) {
        tma_copy_box(rows_in(ring.stage) + p * PANEL, maps.x, 64 * (chunk * CHUNK_PANELS + p), first_row, 0, ring.full());
      }
      ring.advance();
    }
    early_chunks = 0;
  }
}

#if QUANTIZED
// Adds the next `count` stages to the sums.
DEVICE void multiply_stages(Sums& sums, Ring<STAGES>& ring, u32 count, u32 own_warp) {
  uint4 a[2][4];
  const Descriptor b(rows_in(0));
  const uint4* own_weights = weights_in(0) + own_warp * TILE_CHUNK;
  u32 last_stage = 0;
  ROLLED for (u32 done = 0; done < count; done++) {
    ring.await_full();
    Chunk chunk;
    chunk.load(plus_bytes(own_weights, ring.stage * (16 * STAGE_WEIGHTS)));
    UNROLL for (u32 p = 0; p < 2; p++) {
      UNROLL for (u32 m = 0; m < 4; m++) a[p][m] = chunk.operand(4 * p + m);
      pin(a[p]);
      wgmma_fence();  // The weights are in their registers.
      UNROLL for (u32 m = 0; m < 4; m++) {
        wgmma<BF16, ROW_TILES>(sums[0], a[p][m], b.at(ring.stage * STAGE_ROWS + p * PANEL + 2 * m));
      }
      wgmma_commit();
      wgmma_wait<1>();  // The other set of registers is free.
      if (p == 0) arrive_as_warp(ring.empty(last_stage), done > 0);
    }
    last_stage = ring.stage;
    ring.advance();
  }
  wgmma_wait<0>();  // The split of quantized weights is summed.
  arrive_as_warp(ring.empty(last_stage));
}
#else
DEVICE void multiply_stages(Sums& sums, Ring<STAGES>& ring, u32 count, u32 own_warp) {
  const Descriptor a(weights_in(0) + own_warp / 4 * 4 * TILE_CHUNK), b(rows_in(0));
  u32 last_stage = 0;
  ROLLED for (u32 done = 0; done < count; done++) {
    ring.await_full();
    wgmma_fence();
    UNROLL for (u32 m = 0; m < 4; m++) {
      const u64 weights = a.at(ring.stage * STAGE_WEIGHTS + 2 * m);
      wgmma_from_shared<DTYPE, ROW_TILES>(sums[0], weights, b.at(ring.stage * STAGE_ROWS + 2 * m));
    }
    wgmma_commit();
    wgmma_wait<1>();  // The stage before this one has been read.
    arrive_as_warp(ring.empty(last_stage), done > 0);
    last_stage = ring.stage;
    ring.advance();
  }
  wgmma_wait<0>();  // The split is summed.
  arrive_as_warp(ring.empty(last_stage));
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(u32 outputs, u32 chunks, u32 splits, u32 rows, void* out, u32 out_stride, u32 out_dtype, u32 ending,
           const __grid_constant__ TensorMaps maps) {
  Ring<STAGES> ring = {(u64*)weights_in(STAGES)};
  ring.init(1, CONSUMER_WARPS);
  __syncthreads();  // The mbarriers are ready.
  const Places places(rows, outputs);
  const u32 own_warp = uniform_warp();
  if (own_warp >= CONSUMER_WARPS) {
#if CONSUMER_REGISTERS
    shrink_registers<PRODUCER_REGISTERS>();
#endif
    if (threadIdx.x == 32 * CONSUMER_WARPS) produce(ring, maps, places, chunks);
    return;
  }
#if CONSUMER_REGISTERS
  grow_registers<CONSUMER_REGISTERS>();
#endif
  await_earlier_kernels_as_gemm();  // The output may be read and written.

  const u32 length = split_length(chunks, splits);
  ROLLED for (u32 place = blockIdx.x; place < places.count; place += gridDim.x) {
    auto output = [&] {
      const u32 first_tile = places.first_tile(here(place)) + own_warp;
      return Output({out, out_stride, out_dtype}, rows, outputs, first_tile, places.first_row(place));
    };
    Sums sums, total;
    if (KEEPS_TOTAL) {
      const Output old = output();
      EACH_SUM total[i][j] = ending == ADD ? old.load(i, j) : zeros();
    }
    ROLLED for (u32 done = 0; done < chunks; done += length) {
      EACH_SUM sums[i][j] = zeros();
      pin(sums);
      multiply_stages(sums, ring, min(length, chunks - done), own_warp);
      pin(sums);
      EACH_SUM sums[i][j] = split_sum(sums[i][j]);
      const bool adds = ending == ADD || done > 0;
      if (KEEPS_TOTAL) {
        EACH_SUM total[i][j] = adds ? add(total[i][j], sums[i][j]) : sums[i][j];
      } else {
        output().finish(sums, adds ? ADD : ending);
      }
    }
    if (KEEPS_TOTAL) output().finish(total, ending == GATE ? GATE : SET);
  }
}
