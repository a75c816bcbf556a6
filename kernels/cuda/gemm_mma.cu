// A GEMM of few rows, which is bound by reading the weight. With quantized weights it also serves many rows.
//
// Each of WAYS splits has a team of warps, so that even a narrow weight keeps every multiprocessor busy. With
// SERIAL_SPLITS one team sums any number of them one after the other, and adds each to the output.
#include "mma_pipeline.cuh"

static_assert(!SERIAL_SPLITS || (WAYS == 1 && STEP == 1), "a split begins with a stage");

// `pieces` is the length of a row's inputs, in units of 16 bytes.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(const uint4* __restrict__ weight, u32 outputs, u32 chunks, u32 splits, const uint4* x, u32 x_pitch, u32 pieces,
           u32 rows, void* out, u32 out_stride, u32 out_dtype, u32 ending) {
  // Neighbouring blocks share their weights, which so cross the memory bus once.
  const u32 row_blocks = (rows + ROWS - 1) / ROWS;
  const u32 first_tile = (blockIdx.x / row_blocks * WARPS_ACROSS + warp() % WARPS_ACROSS) * TILES;
  const u32 first_row = blockIdx.x % row_blocks * ROWS;
  const u32 length = split_length(chunks, WAYS);
  const u32 first_chunk = team() * length, first_piece = first_chunk * CHUNK_PANELS * 8;
  const u32 rounds = (length + STEP - 1) / STEP;

  MmaPipeline pipeline;
  EACH_TILE {
    pipeline.set_tile(i, weight + ((u64)last_tile_or(first_tile + i, outputs) * chunks + first_chunk) * TILE_CHUNK);
  }
  UNROLL for (u32 n = 0; n < ROW_COPIES; n++) {
    pipeline.set_row(n, x + (u64)min(first_row + copied_row(n), rows - 1) * x_pitch + first_piece);
  }
  pipeline.set_run(min(length, chunks - first_chunk), pieces - first_piece);
  pipeline.start_weights(rounds);
  await_earlier_kernels_as_gemm();
  pipeline.start_rows(rounds);

  auto output = [&] {
    return Output({out, out_stride, out_dtype}, min(rows, first_row + ROWS), outputs, here(first_tile), first_row);
  };
  Sums sums, total;
  if (SERIAL_SPLITS) {
    pipeline.await_first_stage();
    const u32 split_chunks = split_length(chunks, splits);
    ROLLED for (u32 done = 0; done < chunks; done += split_chunks) {
      EACH_SUM sums[i][j] = zeros();
      pipeline.multiply_rounds(min(split_chunks, chunks - done), sums);
      EACH_SUM sums[i][j] = split_sum(sums[i][j]);
      output().finish(sums, done > 0 ? ADD : ending);
    }
    return;
  }

  const bool adds = ending == ADD && team() == 0;
  const Output old = output();
  EACH_SUM total[i][j] = adds ? old.load(i, j) : zeros();
  pipeline.await_first_stage();
  EACH_SUM sums[i][j] = zeros();
  pipeline.multiply_rounds(rounds, sums);
  EACH_SUM total[i][j] = adds ? add(total[i][j], split_sum(sums[i][j])) : split_sum(sums[i][j]);

  if (WAYS > 1) {
    auto of_team = [](u32 way, u32 i, u32 j) -> float4& {
      return ((float4*)shared_memory())[((way * TILES + i) * ROW_TILES + j) * TEAM_THREADS + thread_in_team()];
    };
    await_copies<0>();
    __syncthreads();  // The stages are free.
    EACH_SUM of_team(team(), i, j) = total[i][j];
    __syncthreads();  // Every split is there.
    if (team() > 0) return;
    UNROLL for (u32 way = 1; way < WAYS; way++) {
      EACH_SUM total[i][j] = add(total[i][j], of_team(way, i, j));
    }
  }
  output().finish(total, ending == GATE ? GATE : SET);
}
