//! A cache group's pages, as transfers see them.

use std::sync::Arc;

use tandem_kernels::{KvShard, KvStore};
use tandem_proto::internal::{Group, Layout};

/// The pages of one cache group.
#[derive(Clone)]
pub struct Pool {
    /// KV moves only between pools of one revision.
    pub revision: String,
    /// Each rank's pages. Ranks may have copies of the same head.
    pub shards: Vec<KvShard>,
    /// Whether a transfer is of no use without this group.
    pub is_required: bool,
}

impl Pool {
    /// A required group of a node with one rank.
    pub fn whole(revision: &str, store: Arc<dyn KvStore>) -> Self {
        Self { revision: revision.into(), shards: vec![KvShard::whole(store)], is_required: true }
    }

    /// The layers, which all ranks have.
    pub fn layers(&self) -> usize {
        self.shards[0].store.shape().layers
    }

    /// The different heads of all ranks.
    pub(crate) fn heads(&self) -> usize {
        self.shards.iter().map(|shard| shard.heads().end).fold(0, usize::max)
    }

    /// The pool as a peer is told of it, which is the same at every width.
    pub(crate) fn describe(&self) -> Group {
        let first = &self.shards[0];
        let page_bytes = (first.store.page_bytes() / first.heads().len() * self.heads()) as u64;
        let [layers, kv_heads, head_dim] =
            [self.layers(), self.heads(), first.store.shape().heads.dim].map(|n| n as u32);
        Group {
            revision: self.revision.clone(),
            layout: Some(Layout { layers, kv_heads, head_dim, page_bytes }),
        }
    }
}
