// The main loop of the GEMMs that use mma and cp.async with weights of any format.
//
// A block has WAYS teams of WARPS_ACROSS warps, and each team sums a run of chunks of its own. A warp has TILES tiles
// and all ROWS rows. Each of STAGES stages of shared memory holds STEP chunks of every run, with the rows' inputs.
#pragma once
#include "gemm.cuh"

#define WARPS (WAYS * WARPS_ACROSS)
#define TEAM_THREADS (32 * WARPS_ACROSS)
#define ROW_TILES ((ROWS + 7) / 8)
#define PANELS (STEP * CHUNK_PANELS)
// In units of 16 bytes.
#define PANEL (ROWS * 8)
#define ROW_PIECES (8 * PANELS)
#define WARP_WEIGHTS (TILES * STEP * TILE_CHUNK)
#define STAGE (WARPS * WARP_WEIGHTS + WAYS * ROWS * ROW_PIECES)
// Eight threads copy a line of a panel. So a team copies some rows of one panel at once, or all rows of several.
#define COPIED_ROWS (TEAM_THREADS / 8 < ROWS ? TEAM_THREADS / 8 : ROWS)
#define COPIED_PANELS (TEAM_THREADS / 8 / COPIED_ROWS)
#define ROW_COPIES (ROWS / COPIED_ROWS)

static_assert(ROWS % COPIED_ROWS == 0 && TEAM_THREADS / 8 % COPIED_ROWS == 0, "each line has its eight threads");

typedef float4 Sums[TILES][ROW_TILES];

DEVICE u32 team() { return WAYS == 1 ? 0 : warp() / WARPS_ACROSS; }
DEVICE u32 thread_in_team() { return threadIdx.x % TEAM_THREADS; }
// The row of this thread's copy number `n`.
DEVICE u32 copied_row(u32 n) { return n * COPIED_ROWS + thread_in_team() / 8 % COPIED_ROWS; }

// Gives `x` back from a shuffle. The assembler then keeps it in a register, where it would compute it anew in each round.
DEVICE u32 in_register(u32 x) { return __shfl_sync(ALL_LANES, x, lane(), 32); }

struct MmaPipeline {
  // Where this thread's next copies come from.
  const uint4 *tiles[TILES], *rows[ROW_COPIES];
  // What is left of the team's run from there on: chunks, and pieces of a row.
  int chunks_left, pieces_left;
  // In bytes: the stage that is multiplied next, and this thread's places in any stage.
  u32 stage = 0, warp_weights, weights_to, rows_to[2], rows_from[2];

  DEVICE MmaPipeline() {
    const u32 team_rows = WARPS * WARP_WEIGHTS + team() * ROWS * ROW_PIECES;
    warp_weights = in_register(16 * warp() * WARP_WEIGHTS);
    weights_to = in_register(warp_weights + 16 * lane());
    UNROLL for (u32 i = 0; i < 2; i++) {
      // The swizzle repeats after eight rows, which take one copy or two.
      if (i * COPIED_ROWS < min(ROWS, 8)) {
        rows_to[i] = in_register(16 * (team_rows + own_panel() * PANEL + swizzled(copied_row(i), lane() % 8)));
      }
      rows_from[i] = in_register(16 * (team_rows + swizzled(lane() % 8 % ROWS, 4 * i + lane() / 8)));
    }
  }

  DEVICE static u32 own_panel() { return thread_in_team() / 8 / COPIED_ROWS; }
  DEVICE static u32 own_piece() { return 8 * own_panel() + lane() % 8; }

  // `first` is the start of the run in tile `i`, or in the row of copy `n`.
  DEVICE void set_tile(u32 i, const uint4* first) { tiles[i] = first + lane(); }
  DEVICE void set_row(u32 n, const uint4* first) { rows[n] = first + own_piece(); }
  DEVICE void set_run(u32 chunks, u32 pieces) {
    chunks_left = chunks;
    pieces_left = min(pieces, chunks * CHUNK_PANELS * 8) - own_piece();
  }

  // `own` is one of the places above, and `fixed` a constant number of pieces.
  DEVICE static uint4* in_stage(u32 stage, u32 own, u32 fixed) {
    return plus_bytes(shared_memory(), own + stage) + fixed;
  }

  // Past the end of the run, weights and inputs are zeros.
  DEVICE void copy_weights(u32 to_stage) {
    EACH_TILE {
      UNROLL for (int s = 0; s < STEP; s++) UNROLL for (u32 piece = 0; piece < TILE_CHUNK; piece += 32) {
        if (piece + 32 > TILE_CHUNK && (int)lane() >= TILE_CHUNK % 32) continue;
        copy_async_or_zero(in_stage(to_stage, weights_to, (i * STEP + s) * TILE_CHUNK + piece),
                           tiles[i] + s * TILE_CHUNK + piece, s < chunks_left);
      }
      tiles[i] += STEP * TILE_CHUNK;
    }
    chunks_left -= STEP;
  }

  template <u32 USED_ROWS = ROWS>
  DEVICE void copy_rows(u32 to_stage) {
    UNROLL for (u32 n = 0; n * COPIED_ROWS < USED_ROWS; n++) {
      const u32 eights = n * COPIED_ROWS / 8 * 8, own = rows_to[n * COPIED_ROWS % 8 > 0];
      UNROLL for (int p = 0; p < PANELS; p += COPIED_PANELS) {
        if (PANELS % COPIED_PANELS != 0 && p + own_panel() >= PANELS) continue;
        copy_async_or_zero(in_stage(to_stage, own, p * PANEL + 8 * eights), rows[n] + 8 * p, 8 * p < pieces_left);
      }
      rows[n] += ROW_PIECES;
    }
    pieces_left -= ROW_PIECES;
  }

  // Weights need not wait for earlier kernels, so the stages are first filled in two parts.
  DEVICE void start_weights(u32 rounds) {
    ROLLED for (u32 round = 0; round < min(STAGES, rounds); round++) copy_weights(16 * STAGE * round);
  }

  DEVICE void start_rows(u32 rounds) {
    ROLLED for (u32 round = 0; round < STAGES; round++) {
      if (round < rounds) copy_rows(16 * STAGE * round);
      commit_copies();
    }
  }

  DEVICE void await_first_stage() const {
    await_copies<STAGES - 1>();
    __syncthreads();  // The first stage has arrived.
  }

  template <u32 USED_ROWS>
  DEVICE void multiply_stage(Sums& sums) const {
    Chunk chunks[STEP][TILES];
    UNROLL for (u32 s = 0; s < STEP; s++) {
      EACH_TILE chunks[s][i].load(in_stage(stage, warp_weights, (i * STEP + s) * TILE_CHUNK));
    }
    // One ldmatrix brings operand b of two mmas.
    UNROLL for (u32 pair = 0; pair < 2 * PANELS; pair++) {
      const u32 s = pair / (2 * CHUNK_PANELS), m = pair % (2 * CHUNK_PANELS) * 2;
      uint4 a[TILES][2];
      EACH_TILE {
        a[i][0] = chunks[s][i].operand(m);
        a[i][1] = chunks[s][i].operand(m + 1);
      }
      UNROLL for (u32 j = 0; 8 * j < USED_ROWS; j++) {
        const uint4 b = load_matrices(in_stage(stage, rows_from[pair % 2], pair / 2 * PANEL + 64 * j));
        EACH_TILE multiply(sums[i][j], a[i][0], b.x, b.y);
        EACH_TILE multiply(sums[i][j], a[i][1], b.z, b.w);
      }
    }
  }

  // Adds the next `rounds` stages to the sums of the first USED_ROWS rows.
  template <u32 USED_ROWS = ROWS>
  DEVICE void multiply_rounds(u32 rounds, Sums& sums) {
    ROLLED for (; rounds > 0; rounds--) {
      multiply_stage<USED_ROWS>(sums);
      await_copies<STAGES - 2>();
      __syncthreads();  // The next stage has arrived, and this one is free.
      copy_weights(stage);
      copy_rows<USED_ROWS>(stage);
      commit_copies();
      stage = stage == 16 * STAGE * (STAGES - 1) ? 0 : stage + 16 * STAGE;
    }
  }
};
