//! How much recurrent state a node keeps beside its KV.
//!
//! Replay logs and snapshots together get as much memory as bfloat16 KV does, on top of a least size.

use tandem_domain::{BLOCK_TOKENS, Blocks, LOG_ENTRIES, RecurrentPools};
use tandem_kernels::DeltaHeads;

use crate::{ModelSpec, Rank};

/// The memory of a rank's recurrent state, in all layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentBytes {
    /// One snapshot.
    pub snapshot: usize,
    /// One replay log.
    pub log: usize,
    /// For so many blocks of KV, a node has one more log. That does not depend on the width.
    pub blocks_for_each_log: usize,
}

impl RecurrentBytes {
    /// What one more log adds to the pools, with its snapshots.
    pub fn for_each_log(self) -> usize {
        self.log + RecurrentPools::SNAPSHOTS_FOR_EACH_LOG * self.snapshot
    }

    /// The least pools.
    pub fn least(self) -> usize {
        RecurrentPools::FEWEST_LOGS * self.for_each_log()
    }

    /// What each block of KV adds to those.
    pub fn for_each_block(self) -> usize {
        self.for_each_log().div_ceil(self.blocks_for_each_log)
    }
}

impl ModelSpec {
    /// The memory of a rank's recurrent state, if the model has any.
    pub fn recurrent_bytes(&self, rank: Rank) -> Option<RecurrentBytes> {
        let layers = self.recurrent_layers();
        let of_heads = |heads: DeltaHeads, blocks_for_each_log| RecurrentBytes {
            snapshot: layers * heads.snapshot_bytes(),
            log: layers * LOG_ENTRIES * heads.log_width() * size_of::<f32>(),
            blocks_for_each_log,
        };
        let whole = self.delta_heads()?;
        let kv = self.heads();
        let block_bytes = self.kv_layers() * BLOCK_TOKENS * 2 * kv.kv * kv.dim * size_of::<u16>();
        let blocks_for_each_log = of_heads(whole, 1).for_each_log().div_ceil(block_bytes);
        Some(of_heads(rank.delta_heads(whole), blocks_for_each_log))
    }

    /// The pools that go with so many `blocks` of KV, if the model has recurrent state.
    pub fn recurrent_pools(&self, blocks: Blocks) -> Option<RecurrentPools> {
        let bytes = self.recurrent_bytes(Rank::ONLY)?;
        Some(RecurrentPools::beside(blocks, bytes.blocks_for_each_log))
    }
}
