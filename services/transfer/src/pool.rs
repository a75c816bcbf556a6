//! A cache group's pages, as transfers see them.

use std::sync::Arc;

use tandem_kernels::KvStore;
use tandem_proto::internal::{Group, Layout};

/// The pages of one cache group.
#[derive(Clone)]
pub struct Pool {
    /// KV moves only between pools of one revision.
    pub revision: String,
    /// The pages.
    pub store: Arc<dyn KvStore>,
    /// Whether a transfer is of no use without this group.
    pub is_required: bool,
}

impl Pool {
    /// The pool as a peer is told of it.
    pub(crate) fn describe(&self) -> Group {
        let shape = self.store.shape();
        let page_bytes = self.store.page_bytes() as u64;
        let [layers, kv_heads, head_dim] =
            [shape.layers, shape.heads.kv, shape.heads.dim].map(|n| n as u32);
        Group {
            revision: self.revision.clone(),
            layout: Some(Layout { layers, kv_heads, head_dim, page_bytes }),
        }
    }
}
