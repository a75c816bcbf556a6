//! The programs of latent attention: their threads, shared memory and constants.

use super::program::Program;
use super::role::Role;
use crate::KvDtype;

/// The largest compressed KV that each attention kernel takes. Four warps hold 128 of its values each at most.
pub const RANKS: [usize; 2] = [64, 512];
/// The largest rotated key.
pub const ROPE_DIM: usize = 64;
/// The queries that a block takes at once.
pub const BLOCK_QUERIES: usize = 32;

/// The warps that share 16 queries.
const SLICES: usize = 4;
const THREADS: usize = BLOCK_QUERIES / 16 * SLICES * 32;
/// Eight threads copy each latent of a tile.
const KEYS: usize = THREADS / 8;
/// Of the runs of 16 query values that a warp scores, so many wait in shared memory.
const SHARED_RUNS: usize = 2;

impl Program {
    /// Those that store the latents, split the queries and join the heads.
    pub(super) fn latent_rows() -> [Self; 3] {
        [("latent_store", [256, 256]), ("split_queries", [128, 0]), ("concat_heads", [256, 0])]
            .map(|(stem, block)| Self::new(stem, "", block, &[]).with_role(Role::Rowwise))
    }

    /// `latent_attention.cu` has the layout of its shared memory.
    pub(super) fn latent_attention(rank: usize, dtype: KvDtype) -> Self {
        let is_int8 = dtype == KvDtype::Int8;
        let tile_values = KEYS * (rank + ROPE_DIM);
        let stages = if is_int8 { 1 } else { 2 };
        let score_bytes = SLICES * BLOCK_QUERIES * KEYS * size_of::<f32>();
        let code_bytes = if is_int8 { tile_values } else { 0 };
        let query_bytes = SLICES * BLOCK_QUERIES * SHARED_RUNS * 16 * size_of::<u16>();
        let stage_bytes = tile_values * size_of::<u16>();
        let shared_bytes = stages * stage_bytes + score_bytes + query_bytes + code_bytes;
        let defines = [
            ("DIM", rank),
            ("MIXED", rank / SLICES),
            ("ROPE_DIM", ROPE_DIM),
            ("KEYS", KEYS),
            ("THREADS", THREADS),
            ("BLOCK_QUERIES", BLOCK_QUERIES),
            ("SHARED_RUNS", SHARED_RUNS),
            ("STAGES", stages),
            ("INT8_LATENTS", is_int8.into()),
            // The scores need no scales, since a stage holds the latents' values.
            ("INT8_KV", 0),
        ];
        let variant = format!("_{rank}_{dtype:?}").to_lowercase();
        Self::new("latent_attention", &variant, [THREADS, shared_bytes], &defines)
            .with_role(Role::LatentAttention { kv_lora_rank: rank })
            .with_stages(2, if is_int8 { code_bytes } else { stage_bytes })
    }

    /// All that any latent attention can need.
    pub(super) fn latent() -> impl Iterator<Item = Self> {
        let of_rank =
            |rank| [KvDtype::Bf16, KvDtype::Int8].map(|dtype| Self::latent_attention(rank, dtype));
        Self::latent_rows().into_iter().chain(RANKS.into_iter().flat_map(of_rank))
    }
}
