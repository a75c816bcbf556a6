//! How much recurrent state a node keeps beside its KV.
//!
//! Each running sequence takes a replay log and a snapshot, whatever its length. There are as many snapshots again
//! for the prefix cache. Together they get as much memory as bfloat16 KV does, on top of a least size.

use tandem_domain::{BLOCK_TOKENS, Blocks, LOG_ENTRIES};
use tandem_kernels::DeltaHeads;

use crate::ModelSpec;

const SNAPSHOTS_FOR_EACH_LOG: usize = 2;

/// Even the smallest pool runs so many sequences. Their snapshots cover the most that one prompt holds.
const FEWEST_LOGS: usize = 4;

/// The sizes of a model's pools of recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentPools {
    /// The snapshots of running sequences and of the prefix cache.
    pub snapshots: Blocks,
    /// The replay logs, which limit the running sequences.
    pub logs: usize,
}

impl ModelSpec {
    /// The pools that go with so many `blocks` of KV, if the model has recurrent state. They do not depend on the width.
    pub fn recurrent_pools(&self, blocks: Blocks) -> Option<RecurrentPools> {
        let logs = FEWEST_LOGS + blocks.0 / self.blocks_for_each_log()?;
        Some(RecurrentPools { snapshots: Blocks(SNAPSHOTS_FOR_EACH_LOG * logs), logs })
    }

    /// The bytes of the least pools, on a rank with these `heads`.
    pub fn least_recurrent_bytes(&self, heads: Option<DeltaHeads>) -> usize {
        heads.map_or(0, |heads| FEWEST_LOGS * self.bytes_for_each_log(heads))
    }

    /// The bytes that each block of KV adds to the pools, on a rank with these `heads`.
    pub fn recurrent_block_bytes(&self, heads: Option<DeltaHeads>) -> usize {
        let share = |(heads, blocks)| self.bytes_for_each_log(heads).div_ceil(blocks);
        heads.zip(self.blocks_for_each_log()).map_or(0, share)
    }

    /// The bytes of one snapshot of all layers, on a rank with these `heads`.
    pub fn snapshot_bytes(&self, heads: DeltaHeads) -> usize {
        self.recurrent_layers() * heads.snapshot_bytes()
    }

    fn bytes_for_each_log(&self, heads: DeltaHeads) -> usize {
        let log = self.recurrent_layers() * LOG_ENTRIES * heads.log_width() * size_of::<f32>();
        log + SNAPSHOTS_FOR_EACH_LOG * self.snapshot_bytes(heads)
    }

    fn blocks_for_each_log(&self) -> Option<usize> {
        let bytes = self.bytes_for_each_log(self.delta_heads()?);
        let heads = self.heads();
        let token_bytes = self.kv_layers() * 2 * heads.kv * heads.dim * size_of::<u16>();
        Some(bytes.div_ceil(BLOCK_TOKENS * token_bytes))
    }
}
