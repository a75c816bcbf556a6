//! The speed of the network between prefill and decode nodes.

use crate::Profiles;

/// Bytes of KV a second. A handoff goes from rank to rank, so it has a link for each rank of the narrower node.
#[derive(Clone, Copy)]
pub struct Link {
    /// In one handoff.
    pub handoff_rate: f64,
    /// In all handoffs from one prefill node.
    pub sending_rate: f64,
    /// In all handoffs to one decode node.
    pub receiving_rate: f64,
}

impl Link {
    pub fn new(Profiles { prefill, decode }: Profiles<'_>, bytes_per_second: f64) -> Self {
        // Ranks that share a KV head each receive it.
        let each = bytes_per_second / decode.ranks.kv_copies as f64;
        Self {
            handoff_rate: each * prefill.ranks.count.min(decode.ranks.count) as f64,
            sending_rate: each * prefill.ranks.count as f64,
            receiving_rate: each * decode.ranks.count as f64,
        }
    }
}
